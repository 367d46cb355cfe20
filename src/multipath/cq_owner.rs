//! How a multipath connection and the owners of its CQs call each other. The owner of a data QP's
//! CQ is the program's EVD, and that of a control QP's is the IA's `ControlCqs`.

use super::engine::QpId;
use crate::{
    queue::Direction,
    transport::{Adapter, Completion, CompletionQueue, Result},
};
use std::sync::{Arc, Weak};

/// A completion, and the CQ that it has come from.
pub struct Polled<'a> {
    pub completion: &'a Completion,
    pub cq: &'a Arc<dyn CompletionQueue>,
}

/// A multipath connection, as the owner of its CQs sees it.
pub trait Supervisor: Send + Sync {
    /// Takes a completion that has a `Tag`, or one of the work queue `direction` whose cursor could
    /// not be claimed. Then adds to `out` what has been completed for that work queue.
    fn exchange(
        &self,
        polled: Option<Polled<'_>>,
        direction: Option<Direction>,
        out: &mut Vec<Completion>,
    );
}

/// Provides and polls the CQs of one of a connection's work queues, on every rail.
pub trait CqOwner: Send + Sync {
    /// Makes room for `depth` completions on a CQ of `adapter`, and has those of `qp_id` go to
    /// `supervisor`. It may block in the driver, so the caller holds no connection's lock.
    fn lease(
        self: Arc<Self>,
        adapter: &Arc<dyn Adapter>,
        qp_id: QpId,
        depth: u32,
        supervisor: &Weak<dyn Supervisor>,
    ) -> Result<Box<dyn CqLease>>;

    /// Has the CQs polled soon, and `Supervisor::exchange` called.
    fn poll_soon(self: Arc<Self>) {}

    /// Says that the connection starts, or stops, to need completions whether or not the program
    /// polls.
    fn set_demand(&self, _is_demanded: bool) {}
}

/// One QP's share of a CQ. It must be dropped after the QP, and with no connection's lock held.
pub trait CqLease: Send {
    fn queue(&self) -> &Arc<dyn CompletionQueue>;

    /// Says that the QP starts, or stops, to have work outstanding. A CQ with no busy QP is not
    /// polled.
    fn set_busy(&mut self, _is_busy: bool) {}
}
