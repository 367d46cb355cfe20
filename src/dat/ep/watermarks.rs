//! How many receives an endpoint holds, and the limits that a program can put on that.

use super::Ep;
use crate::{
    dat::{Result, count},
    spec::*,
};
use std::sync::atomic::Ordering::Relaxed;

/// `None` is no limit.
#[derive(Clone, Copy, Default)]
pub(super) struct Watermarks {
    soft: Option<u32>,
    hard: Option<u32>,
}

impl Ep {
    /// The number of the EP's outstanding receives. `None` while it takes them from an SRQ, since a
    /// transport does not tell when a QP takes one.
    pub fn receives_held(&mut self) -> Option<DAT_COUNT> {
        if let Some(active) = &mut self.active {
            active.receives.collect();
        }
        let posted = self.active.as_ref().map_or(0, |active| active.outstanding().receives);
        (self.srq_ref.is_none() || self.active.is_none())
            .then(|| count(posted + self.early_receives.len()))
    }

    pub fn set_watermarks(&mut self, soft: DAT_COUNT, hard: DAT_COUNT) -> Result<()> {
        for (mark, argument) in [(soft, DAT_INVALID_ARG2), (hard, DAT_INVALID_ARG3)] {
            ensure!(
                mark >= DAT_WATERMARK_INFINITE,
                DAT_INVALID_PARAMETER,
                argument,
                "{mark} is negative"
            );
        }
        self.watermarks = Watermarks { soft: soft.try_into().ok(), hard: hard.try_into().ok() };
        self.attributes.srq_soft_hw = soft;
        self.check_watermarks();
        Ok(())
    }

    pub(super) fn check_watermarks(&mut self) {
        let is_set = self.watermarks.soft.or(self.watermarks.hard).is_some();
        let held = if is_set { self.receives_held().unwrap_or(0) } else { 0 };
        self.note_receives_held(held as u32);
    }

    /// Acts on any watermark that `held` exceeds. Messages arrive in order, so an EP on an SRQ
    /// holds one receive at most, and only a watermark of 0 needs its completions watched.
    pub fn note_receives_held(&mut self, held: u32) {
        if self.watermarks.soft.take_if(|soft| held > *soft).is_some() {
            let number = DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR;
            self.ia.report(number, self.handle.raw(), DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
        }
        let Watermarks { soft, hard } = self.watermarks;
        if self.state == DAT_EP_STATE_CONNECTED && hard.is_some_and(|hard| held > hard) {
            log::warn!("EP {:p} has {held} receives, above its hard watermark", self.handle.raw());
            self.end(DAT_CONNECTION_EVENT_BROKEN);
        }
        if let Some(active) = &mut self.active {
            let lowest = soft.into_iter().chain(hard).min();
            active.receives.set_limit(lowest);
            active.receives.wr_log.is_watched.store(lowest == Some(0), Relaxed);
        }
    }
}
