//! One incarnation of a path: its two QPs, its outstanding work requests and its congestion window.

use super::{
    io::{Io, QpId},
    speed::{Flow, Rate},
};
use crate::{
    multipath::wire::{PathId, PathInfo, Report},
    transport::{ConnectionEvent, Operation, Remote, Sge, SgeList},
};
use std::{collections::VecDeque, ops::Range, time::Duration};

pub const MIN_CHUNK: u32 = 64 * 1024;
const MIN_CWND: u64 = 2 * MIN_CHUNK as u64;
const MAX_CWND: u64 = 4 << 20;
/// A congestion window should drain in about this time: long enough to keep the rail busy while
/// this side reacts, and short enough that ACKs do not queue behind the data for long.
const CWND_DRAIN_TIME: Duration = Duration::from_millis(30);
/// An lkey that no device has, so a work request that bears it fails with a protection error.
const NO_KEY: u32 = 0xFFFF_FF00;

/// Returns `segment` with the lkey that its region has on `rail`.
pub fn on_rail(io: &mut impl Io, segment: Sge, rail: u8) -> Sge {
    if rail == 0 {
        segment
    } else {
        segment.with_key(io.local_key(segment.key(), rail).unwrap_or(NO_KEY))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    /// Joining, up, suspect or draining.
    Live,
    /// The data QP is in the error state, and this many drain WRs have yet to complete.
    Quiescing { drain_wrs: u8 },
    /// Nothing more arrives. `report` is the sequence number of this side's `PathLost`, once that
    /// is queued.
    Quiesced { report: Option<u32> },
}

/// What a work request does for its op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// A whole unstriped op, or the tail of a striped write. The peer's program may be polling
    /// these bytes, so they are never written twice.
    Ordered,
    Chunk,
    PlacementRead,
    /// A transfer between the two sides' probe buffers.
    Trial,
}

/// A work request that is outstanding on a data QP.
pub struct WorkRequest {
    /// The number of its op. `None` for a trial, and for a barrier: a placement read that proves
    /// all earlier work on its QP.
    pub op: Option<u64>,
    pub part: Part,
    pub operation: Operation,
    /// The bytes of the op that this work request transfers.
    pub range: Range<u32>,
    /// When it was posted, if its duration is to be measured. Zero if not.
    pub posted: Duration,
}

impl WorkRequest {
    pub fn fills_a_receive(&self) -> bool {
        self.operation.fills_a_receive()
    }

    /// Whether executing it twice would do no harm.
    pub fn can_repeat(&self) -> bool {
        match self.operation {
            Operation::Write => self.part != Part::Ordered || self.range.is_empty(),
            operation => operation == Operation::Read,
        }
    }

    /// Whether it is long enough to tell its path's rate.
    pub fn is_timed(&self) -> bool {
        self.part != Part::PlacementRead && self.posted > Duration::ZERO
    }
}

/// The first sign that a path has failed.
#[derive(Clone, Copy)]
pub struct Loss {
    pub since: Duration,
    pub why: &'static str,
    /// The path was up until then, so its loss counts as a failover.
    pub was_up: bool,
    /// The loss has been counted and logged, or is to be neither.
    pub is_confirmed: bool,
}

/// This side posts nothing more to a path, so that it can be quiesced with nothing in doubt.
#[derive(Clone, Copy)]
pub struct Drain {
    /// The path works, so its end is no failover.
    pub is_planned: bool,
    pub since: Duration,
    /// This side has sent `Quiet`, and awaits the answer.
    pub is_quiet: bool,
    pub peer_is_quiet: bool,
}

/// A measurement of a path by bursts of the library's own transfers.
#[derive(Clone, Copy)]
pub struct Trial {
    pub flow: Flow,
    /// How many work requests of the control QP must complete before the first burst.
    pub heartbeats_due: u32,
    /// How many transfers the next burst has.
    pub burst: u32,
    /// How long its bursts have taken.
    pub time: Duration,
    pub rate: Rate,
    pub is_late: bool,
}

pub struct Path {
    pub id: PathId,
    pub rail: u8,
    pub peer_rail: u8,
    pub state: PathState,
    /// When the path began to connect its latest QP, or to quiesce.
    pub step_started: Duration,
    /// `Io` has yet to create the latest QP, or to stop the data QP. That step cannot time out.
    pub awaits_driver: bool,

    pub data: Option<QpId>,
    pub control: Option<QpId>,
    /// The data QP has been connected.
    pub has_data: bool,
    /// The control QP is connected.
    pub has_control: bool,
    /// A heartbeat or message on the control QP has been acknowledged. A faulty rail may pass the
    /// connection manager's handshake and no RDMA traffic.
    pub has_control_ack: bool,
    /// The active side has sent `PathUp`, or this is the first path.
    pub is_announced: bool,
    /// The control QP has been connected, and so `peer_probe_address` is known.
    pub is_joined: bool,
    /// The control QP is closed by agreement, or is about to be. Its failure is then no loss.
    pub is_suspended: bool,
    pub has_keepalive: bool,
    pub peer_probe_address: Remote,
    /// What the peer's end can do, once it has said so.
    pub peer_info: Option<PathInfo>,
    /// What this end can do, until the peer has been told.
    pub untold_info: Option<PathInfo>,
    pub has_told_info: bool,

    pub loss: Option<Loss>,
    pub drain: Option<Drain>,
    /// The sequence number of this side's `Suspect`.
    pub suspicion: Option<u32>,
    /// The earliest start of the next drain, after one was called off.
    pub next_drain: Duration,
    pub trial: Option<Trial>,
    /// When the data QP last finished work, as far as that tells when it began the next.
    pub last_completion: Duration,
    /// `wrs_retired` and the sequence number of the oldest direct request, at the last check.
    pub retired_at_check: u32,
    pub record_at_check: Option<u32>,
    /// For how long the checks have found work outstanding, and none completed. `None` if the last
    /// found no work.
    pub silence: Option<Duration>,
    /// Either QP has had an answer since the last check.
    pub has_answered: bool,
    /// For how long neither has had one, while another path has.
    pub unanswered: Duration,
    /// When the oldest work request on the control QP was posted, if it was then the only one.
    pub control_posted: Option<Duration>,

    /// The outstanding work requests, oldest first.
    pub wrs: VecDeque<WorkRequest>,
    /// How many work requests have been retired, and so the number of `wrs[0]`.
    pub wrs_retired: u32,
    pub bytes_outstanding: u64,
    /// The congestion window: the path takes no further chunk while this many bytes are
    /// outstanding.
    pub cwnd: u64,
    /// The path has carried unstriped work since its last barrier.
    pub has_unplaced_writes: bool,
    /// A work request has failed. The flushed completions that follow do not tell whether their
    /// work requests were executed.
    pub has_failed_wr: bool,
    /// The data QP has had `ConnectionEvent::QpError`.
    pub has_error_event: bool,
    /// A work request has failed because the data QP ran out of retries.
    pub is_out_of_retries: bool,
    /// The last work request is a write whose placement read could not be posted. Only the peer's
    /// report can tell what became of that write.
    pub lacks_placement_read: bool,
    /// Both drain WRs have completed, so every write that the data QP acknowledged has been placed.
    pub is_drained: bool,

    /// The program's receives have been posted on this path: it is or was the primary path.
    pub holds_receives: bool,
    /// A receive, and all after it, are kept off this path, because only rail 0 has its region.
    pub holds_back_receives: bool,
    /// How many receives have completed on this path. It goes into this side's report.
    pub receives_filled: u32,
    /// How many of the peer's receives the retired work requests have filled.
    pub peer_receives_filled: u32,
    pub peer_report: Option<Report>,
    /// The results of the latest atomics that the peer has executed on the path, oldest first.
    pub peer_answers: VecDeque<u64>,
    /// Set if the data QP was closed from outside before the peer had reported the path lost. It is
    /// the event for the program, if that turns out to be the end of the connection.
    pub peer_close: Option<ConnectionEvent>,

    /// The sequence number of the next control message to send on this path.
    pub next_message: u32,
    /// How many messages and heartbeats are outstanding on the control QP.
    pub control_sends: u32,
    /// The last acknowledgement that was sent on this path's control QP.
    pub acknowledged: Option<u32>,
    /// The control QP has refused the latest message.
    pub has_refused_message: bool,
}

impl Path {
    /// Whether the data QP has had an error event that its own retries do not explain.
    pub fn may_have_refused_request(&self) -> bool {
        self.has_error_event && !self.is_out_of_retries
    }

    pub fn new(id: PathId, rail: u8, peer_rail: u8, step_started: Duration) -> Self {
        Self {
            id,
            rail,
            peer_rail,
            state: PathState::Live,
            step_started,
            awaits_driver: false,
            data: None,
            control: None,
            has_data: false,
            has_control: false,
            has_control_ack: false,
            is_announced: false,
            is_joined: false,
            is_suspended: false,
            has_keepalive: false,
            peer_probe_address: Remote::default(),
            peer_info: None,
            untold_info: None,
            has_told_info: false,
            loss: None,
            drain: None,
            suspicion: None,
            next_drain: Duration::ZERO,
            trial: None,
            last_completion: Duration::ZERO,
            retired_at_check: 0,
            record_at_check: None,
            silence: None,
            has_answered: false,
            unanswered: Duration::ZERO,
            control_posted: None,
            wrs: VecDeque::new(),
            wrs_retired: 0,
            bytes_outstanding: 0,
            cwnd: MIN_CWND,
            has_unplaced_writes: false,
            has_failed_wr: false,
            has_error_event: false,
            is_out_of_retries: false,
            lacks_placement_read: false,
            is_drained: false,
            holds_receives: false,
            holds_back_receives: false,
            receives_filled: 0,
            peer_receives_filled: 0,
            peer_report: None,
            peer_answers: VecDeque::new(),
            peer_close: None,
            next_message: 0,
            control_sends: 0,
            acknowledged: None,
            has_refused_message: false,
        }
    }

    /// Whether the data QP may have work on it, and has not been quiesced.
    pub fn is_in_use(&self) -> bool {
        self.state == PathState::Live && self.has_data && self.is_announced
    }

    /// Whether the path can take ordered work. The first path can before it has its control QP.
    pub fn is_usable(&self) -> bool {
        self.is_in_use() && self.drain.is_none()
    }

    /// Whether the path can take chunks too. Their placement reads need the address that comes
    /// with the control QP's join.
    pub fn is_fully_up(&self) -> bool {
        self.is_usable() && self.is_joined
    }

    /// Whether both QPs work, as far as this side knows.
    pub fn is_healthy(&self) -> bool {
        self.is_in_use() && self.has_control && self.loss.is_none()
    }

    /// Whether the path has a control QP, or gets one as soon as the peer's process runs.
    pub fn may_get_messages(&self) -> bool {
        self.has_control || (self.is_suspended && self.is_in_use() && self.loss.is_none())
    }

    pub fn is_silent_for(&self, time: Duration) -> bool {
        self.silence.is_some_and(|silence| silence >= time)
    }

    /// Whether the control QP owes an answer, or has yet to be connected again.
    pub fn lacks_answer(&self) -> bool {
        self.control_sends > 0 || (self.is_suspended && !self.has_control)
    }

    pub fn ends_with_placement_read(&self) -> bool {
        self.wrs.back().is_some_and(|wr| wr.part == Part::PlacementRead)
    }

    /// The number that the next work request gets.
    #[inline]
    pub fn next_wr(&self) -> u32 {
        self.wrs_retired.wrapping_add(self.wrs.len() as u32)
    }

    #[inline]
    pub fn add_wr(&mut self, wr: WorkRequest) {
        self.bytes_outstanding += u64::from(wr.range.end - wr.range.start);
        self.wrs.push_back(wr);
    }

    #[inline(always)]
    pub fn post_receive(&self, io: &mut impl Io, id: u64, segments: &[Sge]) -> bool {
        let Some(qp_id) = self.data else { return false };
        match *segments {
            _ if self.rail == 0 => io.post_receive(qp_id, id, segments),
            [only] => {
                let translated = on_rail(io, only, self.rail);
                io.post_receive(qp_id, id, &[translated])
            }
            _ => {
                let translate = |segment: &Sge| on_rail(io, *segment, self.rail);
                let translated: SgeList = segments.iter().map(translate).collect();
                io.post_receive(qp_id, id, &translated)
            }
        }
    }

    /// The length of the next chunk, of a `share` that the path should take.
    pub fn chunk_size(&self, share: u32) -> u32 {
        share.min(MIN_CHUNK.max((self.cwnd / 2) as u32))
    }

    pub fn reset_cwnd(&mut self) {
        self.cwnd = MIN_CWND;
    }

    /// Grows or shrinks the congestion window, after a chunk that took `latency` to complete.
    pub fn adapt_cwnd(&mut self, latency: Duration) {
        let step = u64::from(MIN_CHUNK);
        if latency < CWND_DRAIN_TIME {
            self.cwnd = (self.cwnd + step).min(MAX_CWND);
        } else if latency > 2 * CWND_DRAIN_TIME {
            self.cwnd = (self.cwnd / 2).max(MIN_CWND);
        }
    }

    pub fn count_control_send(&mut self, io: &impl Io) {
        if self.control_sends == 0 {
            self.control_posted = Some(io.now());
        }
        self.control_sends += 1;
    }

    /// Also ends a trial, which may be waiting for heartbeats on that QP.
    pub fn close_control(&mut self, io: &mut impl Io) {
        if let Some(qp_id) = self.control.take() {
            io.close(qp_id);
        }
        self.has_control = false;
        self.control_sends = 0;
        self.control_posted = None;
        self.acknowledged = None;
        self.has_refused_message = false;
        self.trial = None;
    }

    /// Closes the control QP, moves the data QP to the error state and posts its drain WRs.
    pub fn quiesce(&mut self, io: &mut impl Io) {
        if self.state == PathState::Live {
            self.close_control(io);
            self.state = PathState::Quiesced { report: None };
            if let Some(qp_id) = self.data {
                io.quiesce(qp_id);
                self.awaits_driver = true;
                self.state = PathState::Quiescing { drain_wrs: 2 };
            }
        }
    }
}
