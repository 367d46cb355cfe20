//! Bounce buffers, which stand in for inline data on a QP that has been granted too little of it.

use crate::transport::{Access, Domain, Result, Scratch, Sge};

/// A ring of registered buffers, for the payloads of one send queue.
pub struct BounceBuffers {
    memory: Scratch,
    /// The size of each buffer.
    pub bytes: u32,
    count: u32,
    next: u32,
}

impl BounceBuffers {
    /// The caller must never have more than `depth` work requests on the send queue.
    pub fn new(domain: &dyn Domain, depth: u32, bytes: u32) -> Result<Self> {
        // The spare buffer takes the payload of a post that a full send queue then refuses.
        let count = depth + 1;
        let memory = Scratch::new(domain, count * bytes, Access::default())?;
        Ok(Self { memory, bytes, count, next: 0 })
    }

    /// Copies `payload`, which must fit, to a free buffer, and has `post` post that. The buffer is
    /// in use only if that succeeds.
    pub fn post(&mut self, payload: &[u8], post: impl FnOnce(Sge) -> Result<()>) -> Result<()> {
        let offset = self.next * self.bytes;
        self.memory.write(offset, payload);
        post(self.memory.segment(offset, payload.len() as u32))?;
        self.next = (self.next + 1) % self.count;
        Ok(())
    }
}
