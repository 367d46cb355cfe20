//! How a multipath connection and the owners of its CQs call each other. The owner of a data QP's
//! CQ is the program's EVD, and that of a control QP's is the IA's `ControlCqs`.

use super::engine::QpId;
use crate::{
    queue::Direction,
    transport::{Adapter, Completion, CompletionQueue, Result, SharedQueue},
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

/// The SRQ of an endpoint.
pub trait SharedReceives: Send + Sync {
    fn queue(&self) -> &Arc<dyn SharedQueue>;
    /// Posts the receive with this `wr_id` again, after it was flushed. The program sees nothing.
    fn post_again(&self, id: u64) -> Result<()>;
}

/// What one work queue of a QP needs of a CQ.
pub struct LeaseSpec<'a> {
    pub adapter: &'a Arc<dyn Adapter>,
    pub qp_id: QpId,
    pub depth: u32,
    /// The QP takes the receives of the endpoint's SRQ.
    pub is_on_srq: bool,
    pub supervisor: &'a Weak<dyn Supervisor>,
}

/// Provides and polls the CQs of one of a connection's work queues, on every rail.
pub trait CqOwner: Send + Sync {
    /// Makes room for a QP's completions on a CQ. It may block in the driver, so the caller holds no
    /// connection's lock.
    fn lease(self: Arc<Self>, spec: LeaseSpec<'_>) -> Result<Box<dyn CqLease>>;

    /// Has the CQs polled until they are empty. Those of an EVD are when this returns. The caller holds
    /// no connection's lock.
    fn poll_now(self: Arc<Self>);

    /// Has the CQs polled soon, and `Supervisor::exchange` called.
    fn poll_soon(self: Arc<Self>) {}

    /// Says that the connection starts, or stops, to need completions whether or not the program
    /// polls.
    fn set_demand(&self, _is_demanded: bool) {}
}

/// One QP's share of a CQ. It must be dropped after the QP, and with no connection's lock held.
pub trait CqLease: Send {
    fn queue(&self) -> &Arc<dyn CompletionQueue>;

    /// Gives the number of the QP, which alone tells whose receive of an SRQ has completed.
    fn set_qp_number(&mut self, _number: u32) {}

    /// Says that the QP starts, or stops, to have work outstanding. A CQ with no busy QP is not
    /// polled.
    fn set_busy(&mut self, _is_busy: bool) {}
}
