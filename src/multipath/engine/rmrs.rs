//! RMRs that are bound for one endpoint, which must work on every path of its connection and on no
//! other connection. A device's memory window cannot do that, since it is tied to one QP.
//!
//! The rkey that the program gets is an alias, which grants no access on any device. The peer is
//! sent the real rkeys before the bind completes, and no other peer ever is.

use super::{Cause, Engine, Guard, Io, Role, peer_region::PeerRegion};
use crate::{
    memory::RailKeys,
    multipath::wire::Message,
    transport::{ConnectionEvent, Operation},
};
use std::collections::HashMap;

/// Bounds the RMRs that a peer can announce. It is more than a device has MRs for.
const MAX_PEER_RMRS: usize = 1 << 20;

struct PeerRmr {
    region: PeerRegion,
    /// The number of the op that invalidates the RMR. Earlier ops may yet be replayed, and need its
    /// rkeys.
    closed_by: Option<u64>,
}

impl PeerRmr {
    fn is_open_to(&self, op: u64) -> bool {
        self.closed_by.is_none_or(|closer| op < closer) || Guard::InvalidationCloses.is_off()
    }
}

#[derive(Default)]
pub struct Rmrs {
    /// The peer's RMRs, by the alias rkey that the program knows.
    of_peer: HashMap<u32, PeerRmr>,
    /// The sequence number of the last `RmrRkeys` that this side has queued.
    last_announcement: Option<u32>,
}

impl Rmrs {
    pub fn has_announced(&self) -> bool {
        self.last_announcement.is_some()
    }

    pub fn peer_has_any(&self) -> bool {
        !self.of_peer.is_empty()
    }

    /// The real rkeys for the alias `key`. `None` unless that names an RMR that op number `op` may
    /// use.
    pub fn keys(&self, key: u32, op: u64) -> Option<&RailKeys> {
        let rmr = self.of_peer.get(&key)?;
        rmr.is_open_to(op).then_some(&rmr.region.keys)
    }

    /// Like `keys`, but returns the RMR's whole record.
    pub fn region(&mut self, key: u32, op: u64) -> Option<&mut PeerRegion> {
        let rmr = self.of_peer.get_mut(&key)?;
        rmr.is_open_to(op).then_some(&mut rmr.region)
    }

    pub fn forget_rail(&mut self, rail: u8) {
        for rmr in self.of_peer.values_mut() {
            rmr.region.keys[usize::from(rail)] = None;
        }
    }

    pub fn forget(&mut self, key: u32) {
        self.of_peer.remove(&key);
    }
}

impl Engine {
    /// Whether multipath has been negotiated. If not, RMRs are the device's own memory windows.
    pub fn is_multipath(&self) -> bool {
        self.role != Role::Plain
    }

    pub fn announce_rmr(&mut self, key: u32, keys: RailKeys) {
        self.rmrs.last_announcement = Some(self.channel.send(Message::RmrRkeys(key, keys)));
    }

    pub(super) fn take_rmr_rkeys(&mut self, io: &mut impl Io, key: u32, keys: RailKeys) {
        let rmr = PeerRmr { region: self.new_peer_region(keys), closed_by: None };
        self.rmrs.of_peer.insert(key, rmr);
        if self.rmrs.of_peer.len() > MAX_PEER_RMRS {
            self.end(
                io,
                ConnectionEvent::Broken,
                Cause::Protocol("a peer binds RMR after RMR, and revokes none"),
            );
        }
    }

    /// Rewrites the newest op if it is a bind or a send with invalidate. A bind becomes an empty
    /// write, which waits until the peer has the rkeys. An invalidation becomes a send with
    /// immediate data; if it names no RMR, it stays as it is and fails in its turn.
    pub(super) fn translate_rmr_op(&mut self) {
        let number = self.first_op + self.ops.len() as u64 - 1;
        let Some(op) = self.ops.back_mut() else { return };
        match op.operation {
            Operation::Bind(rmr) => {
                op.operation = Operation::Write;
                op.awaited_message =
                    rmr.and(self.rmrs.last_announcement).filter(|_| Guard::BindAwaitsKeys.is_on());
            }
            Operation::SendInvalidate(key) => {
                let rmr = self.rmrs.of_peer.get_mut(&key);
                if let Some(rmr) = rmr.filter(|rmr| rmr.closed_by.is_none()) {
                    rmr.closed_by = Some(number);
                    op.operation = Operation::SendImmediate(key);
                }
            }
            _ => {}
        }
    }
}
