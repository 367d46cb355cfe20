//! Posting requests and receives.

use super::{Attributes, Ep};
use crate::{
    dat::{
        Error, Result,
        evd::{Evd, Event, Transfer},
        handle::Use,
    },
    spec::*,
    transport::{Operation, Remote, Request, Segment, total_length},
};
use std::mem;

const KNOWN_FLAGS: DAT_COMPLETION_FLAGS = 2 * DAT_COMPLETION_LMR_INVALIDATE_FENCE_FLAG - 1;

/// A request as the program gives it.
pub struct Post<'a> {
    pub operation: Operation,
    pub segments: &'a [Segment],
    pub remote: Remote,
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
}

/// Receives that wait for the endpoint to get a connection.
#[derive(Default)]
pub(super) struct EarlyReceives {
    /// Each one's cookie and number of segments.
    receives: Vec<(u64, usize)>,
    segments: Vec<Segment>,
}

impl EarlyReceives {
    pub fn len(&self) -> usize {
        self.receives.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &[Segment])> {
        self.receives.iter().scan(0, |next, &(cookie, count)| {
            *next += count;
            Some((cookie, &self.segments[*next - count..*next]))
        })
    }

    pub fn fit(&self, attributes: &Attributes) -> bool {
        self.len() <= attributes.max_recv_dtos as usize
            && self.receives.iter().all(|&(_, count)| count <= attributes.max_recv_iov as usize)
    }
}

#[inline]
fn dat_operation(operation: Operation) -> DAT_DTOS {
    match operation {
        Operation::Send => DAT_DTO_SEND,
        Operation::Write => DAT_DTO_RDMA_WRITE,
        Operation::Read => DAT_DTO_RDMA_READ,
        Operation::WriteImmediate(_) => DAT_IB_DTO_RDMA_WRITE_IMMED,
        Operation::FetchAdd(_) => DAT_IB_DTO_FETCH_ADD,
        Operation::CompareSwap { .. } => DAT_IB_DTO_CMP_SWAP,
    }
}

#[cold]
fn queue_full(attribute: &str, depth: DAT_COUNT) -> Error {
    error!(
        DAT_INSUFFICIENT_RESOURCES,
        DAT_RESOURCE_MEMORY,
        "all {depth} slots are taken; dequeue completions, or raise {attribute}"
    )
}

/// The dispatcher of a direction, without which nothing can be posted to it.
fn required(evd: Option<&Use<Evd>>, subtype: DAT_RETURN_SUBTYPE) -> Result<&Use<Evd>> {
    evd.ok_or_else(|| error!(DAT_INVALID_STATE, subtype, "the EP has no EVD for this direction"))
}

impl Ep {
    #[inline(always)]
    pub fn post_request(&mut self, post: &Post<'_>) -> Result<()> {
        let Post { operation, segments, remote, cookie, flags } = *post;
        ensure!(flags <= KNOWN_FLAGS, DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE, "unknown flags");
        let length = total_length(segments)
            .ok_or_else(|| error!(DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, "a message is below 4 GiB"))?;
        let record = (cookie, dat_operation(operation), length);
        match &mut self.link {
            Some(link) if self.state == DAT_EP_STATE_CONNECTED && !link.requests.is_full() => {
                link.requests.post(record, |id| {
                    link.connection.post_request(&Request {
                        id,
                        operation,
                        segments,
                        length,
                        remote,
                        signalled: flags & DAT_COMPLETION_SUPPRESS_FLAG == 0,
                        fenced: flags & DAT_COMPLETION_BARRIER_FENCE_FLAG != 0,
                        solicited: flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG != 0,
                    })
                })
            }
            _ => self.post_request_off_link(record),
        }?;
        self.counters.note_request(record.1, length);
        Ok(())
    }

    #[cold]
    fn post_request_off_link(
        &mut self,
        (cookie, operation, length): (u64, u32, u32),
    ) -> Result<()> {
        let evd = required(self.parts.request_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_REQUEST)?;
        match self.state {
            DAT_EP_STATE_CONNECTED => {
                Err(queue_full("max_request_dtos", self.attributes.max_request_dtos))
            }
            DAT_EP_STATE_DISCONNECTED => {
                flush_at_once(evd, Transfer::flushed(self.handle, cookie, operation, length))
            }
            state => Err(error!(
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_EP_UNCONNECTED,
                "the EP is in {}; post between its ESTABLISHED event and its disconnect",
                EP_STATE_NAMES.name(state)
            )),
        }
    }

    #[inline]
    pub fn post_receive(&mut self, segments: &[Segment], cookie: u64) -> Result<()> {
        match &mut self.link {
            Some(link) if !link.receives.is_full() => {
                link.receives.post((cookie, DAT_DTO_RECEIVE, 0), |id| {
                    link.connection.post_receive(id, segments)
                })
            }
            _ => self.post_receive_off_link(segments, cookie),
        }?;
        self.counters.add_transfer(DCNT_EP_POST_RECV, total_length(segments).unwrap_or(u32::MAX));
        Ok(())
    }

    #[cold]
    fn post_receive_off_link(&mut self, segments: &[Segment], cookie: u64) -> Result<()> {
        ensure!(
            self.feed.is_none(),
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_SRQ_IN_USE,
            "the EP takes its receives from an SRQ; use dat_srq_post_recv"
        );
        let evd = required(self.parts.receive_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_RECV)?;
        if self.state == DAT_EP_STATE_DISCONNECTED {
            return flush_at_once(evd, Transfer::flushed(self.handle, cookie, DAT_DTO_RECEIVE, 0));
        }
        let Attributes { max_recv_dtos, max_recv_iov, .. } = self.attributes;
        if self.link.is_some() || self.early_receives.len() >= max_recv_dtos as usize {
            return Err(queue_full("max_recv_dtos", max_recv_dtos));
        }
        if segments.len() > max_recv_iov as usize {
            let cause = format_args!("max_recv_iov allows {max_recv_iov} segments");
            return Err(Error::new(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE, cause).bare());
        }
        self.early_receives.receives.push((cookie, segments.len()));
        self.early_receives.segments.extend(segments);
        Ok(())
    }

    pub(super) fn flush_early_receives(&mut self) {
        let early = mem::take(&mut self.early_receives);
        if let Some(mut evd) = self.parts.receive_evd.as_ref().and_then(|evd| evd.handle.find()) {
            for (cookie, _) in early.iter() {
                evd.push(Event::Transfer(Transfer::flushed(
                    self.handle,
                    cookie,
                    DAT_DTO_RECEIVE,
                    0,
                )));
            }
        }
    }

    /// Refuses an extension that the adapter lacks.
    pub fn check_extension(&self, operation: Operation) -> Result<()> {
        let info = self.ia.adapter.info();
        let is_immediate = matches!(operation, Operation::WriteImmediate(_));
        ensure!(
            if is_immediate { info.has_immediate } else { info.has_atomics },
            DAT_MODEL_NOT_SUPPORTED,
            DAT_NO_SUBTYPE,
            "{} cannot do {operation:?}",
            info.device
        );
        Ok(())
    }
}

/// A post on a disconnected endpoint succeeds, and ends at once.
fn flush_at_once(evd: &Use<Evd>, transfer: Transfer) -> Result<()> {
    let mut evd = evd.handle.lock()?;
    ensure!(
        !evd.is_neglected(),
        DAT_INSUFFICIENT_RESOURCES,
        DAT_RESOURCE_MEMORY,
        "the EP is disconnected, and its flushed completions are not being dequeued"
    );
    evd.push(Event::Transfer(transfer));
    Ok(())
}
