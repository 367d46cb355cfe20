//! One incarnation of a path, and what is on its way over it.

use super::io::{Io, QpId};
use crate::{
    multipath::wire::{PathId, Report},
    transport::{ConnectionEvent, Operation, Remote, Sge, SgeList},
};
use std::{collections::VecDeque, ops::Range, time::Duration};

pub const MIN_CHUNK: u32 = 64 * 1024;
const MIN_CWND: u64 = 2 * MIN_CHUNK as u64;
const MAX_CWND: u64 = 4 << 20;
/// A window should drain in about this time: long enough to keep the rail busy while this
/// side reacts, and short enough that acknowledgements do not queue behind it for long.
const CWND_DRAIN_TIME: Duration = Duration::from_millis(30);
/// No adapter has this key, so work that bears it fails when it is carried out.
const NO_KEY: u32 = 0xFFFF_FF00;

/// The segment with its key on `rail`.
pub fn on_rail(io: &impl Io, segment: Sge, rail: u8) -> Sge {
    if rail == 0 {
        segment
    } else {
        segment.with_key(io.local_key(segment.key(), rail).unwrap_or(NO_KEY))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Live,
    Fencing {
        drain_wrs: u8,
    },
    /// With the number of the control message that reports it, once there is one.
    Quiesced {
        report: Option<u32>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Work whose bytes the peer may be watching: a whole ordered op, or a tail.
    Ordered,
    Chunk,
    PlacementRead,
}

/// One request on a path.
pub struct WorkRequest {
    /// The op's number. A flush that belongs to none is a barrier.
    pub op: Option<u64>,
    pub part: Part,
    pub operation: Operation,
    pub range: Range<u32>,
    pub posted: Duration,
}

impl WorkRequest {
    pub fn fills_a_receive(&self) -> bool {
        self.operation.fills_a_receive()
    }
}

pub struct Path {
    pub id: PathId,
    pub rail: u8,
    pub peer_rail: u8,
    pub state: PathState,
    /// When its latest step began: a dial, or its fence.
    pub born: Duration,

    pub data: Option<QpId>,
    pub control: Option<QpId>,
    pub has_data: bool,
    pub has_control: bool,
    /// A signal has been acknowledged. A rail may pass a handshake and nothing else.
    pub has_answered: bool,
    /// The connector has said that it uses the path.
    pub is_announced: bool,
    pub peer_probe_address: Remote,

    pub wrs: VecDeque<WorkRequest>,
    pub wrs_retired: u32,
    pub bytes_outstanding: u64,
    pub cwnd: u64,
    /// It has carried ordered work since its last flush.
    pub has_unplaced_writes: bool,
    /// Once one has failed, no later completion says anything about a piece.
    pub has_failed_wr: bool,
    /// Its last piece is a write whose placement read was refused. Only the peer's report can
    /// tell what became of that.
    pub lacks_placement_read: bool,
    /// Its fence has completed, so all that its QP had acknowledged has been placed.
    pub is_drained: bool,

    pub holds_receives: bool,
    pub receives_filled: u32,
    /// How many of the peer's receives the retired pieces have filled.
    pub peer_receives_filled: u32,
    pub peer_report: Option<Report>,
    /// How its data lane ended while no report had come, and whether it was in use then.
    pub peer_close: Option<(ConnectionEvent, bool)>,

    /// The number of the next control message to send here, and how many are on their way.
    pub next_message: u32,
    pub control_sends: u32,
    /// The last acknowledgement that was sent here.
    pub acknowledged: Option<u32>,
}

impl Path {
    pub fn new(id: PathId, rail: u8, peer_rail: u8, born: Duration) -> Self {
        Self {
            id,
            rail,
            peer_rail,
            state: PathState::Live,
            born,
            data: None,
            control: None,
            has_data: false,
            has_control: false,
            has_answered: false,
            is_announced: false,
            peer_probe_address: Remote::default(),
            wrs: VecDeque::new(),
            wrs_retired: 0,
            bytes_outstanding: 0,
            cwnd: MIN_CWND,
            has_unplaced_writes: false,
            has_failed_wr: false,
            lacks_placement_read: false,
            is_drained: false,
            holds_receives: false,
            receives_filled: 0,
            peer_receives_filled: 0,
            peer_report: None,
            peer_close: None,
            next_message: 0,
            control_sends: 0,
            acknowledged: None,
        }
    }

    /// It can carry ordered work. The first path can before it has its control lane.
    pub fn is_usable(&self) -> bool {
        self.state == PathState::Live && self.has_data && self.is_announced
    }

    /// It can carry anything.
    pub fn is_fully_up(&self) -> bool {
        self.is_usable() && self.has_control
    }

    /// The number that the next piece gets.
    #[inline]
    pub fn next_wr(&self) -> u32 {
        self.wrs_retired.wrapping_add(self.wrs.len() as u32)
    }

    #[inline]
    pub fn add_wr(&mut self, wr: WorkRequest) {
        self.bytes_outstanding += u64::from(wr.range.end - wr.range.start);
        self.wrs.push_back(wr);
    }

    #[inline]
    pub fn post_receive(&self, io: &mut impl Io, segments: &[Sge]) -> bool {
        let Some(qp_id) = self.data else { return false };
        if self.rail == 0 {
            return io.post_receive(qp_id, segments);
        }
        let segments: SgeList =
            segments.iter().map(|segment| on_rail(io, *segment, self.rail)).collect();
        io.post_receive(qp_id, &segments)
    }

    /// Up to `share`, so that one op alone still goes over every path.
    pub fn chunk_size(&self, share: u32) -> u32 {
        MIN_CHUNK.max(share.min((self.cwnd / 2) as u32))
    }

    /// A chunk has taken this long.
    pub fn adapt_cwnd(&mut self, latency: Duration) {
        let step = u64::from(MIN_CHUNK);
        if latency < CWND_DRAIN_TIME {
            self.cwnd = (self.cwnd + step).min(MAX_CWND);
        } else if latency > 2 * CWND_DRAIN_TIME {
            self.cwnd = (self.cwnd / 2).max(MIN_CWND);
        }
    }

    pub fn close_control(&mut self, io: &mut impl Io) {
        self.control.take().into_iter().for_each(|qp_id| io.close(qp_id));
        (self.has_control, self.control_sends, self.acknowledged) = (false, 0, None);
    }

    pub fn quiesce(&mut self, io: &mut impl Io) {
        if self.state == PathState::Live {
            self.close_control(io);
            self.state = match self.data.is_some_and(|qp_id| io.quiesce(qp_id)) {
                true => PathState::Fencing { drain_wrs: 2 },
                false => PathState::Quiesced { report: None },
            };
        }
    }
}
