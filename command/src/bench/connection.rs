//! A connection to the server of `datrail bench`, and the measurements on it.

use super::{LARGEST, PROTOCOL};
use crate::session::{DEPTH, Endpoint, Path, Session, Target};
use anyhow::Result;
use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The most bytes of outstanding writes: enough to keep fast rails busy, and not too many for slow
/// ones to drain.
const BYTES_IN_FLIGHT: u32 = 8 << 20;

pub struct Connection<'a> {
    session: &'a Session,
    ep: Endpoint,
    target: Target,
    /// How long an answer may take.
    limit: Duration,
}

impl<'a> Connection<'a> {
    pub fn connect(
        session: &'a Session,
        peer: IpAddr,
        qualifier: u64,
        is_multipath: bool,
        limit: Duration,
    ) -> Result<Self> {
        let (ep, target) =
            session.connect_to_server(PROTOCOL, peer, qualifier, is_multipath, limit)?;
        Ok(Self { session, ep, target, limit })
    }

    /// The paths that are up, once the joins have settled.
    pub fn await_paths(&self) -> Result<Vec<Path>> {
        let start = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(20));
            let mut paths = self.session.paths(self.ep)?;
            let known = paths.len();
            paths.retain(|path| path.is_up);
            let up = paths.len();
            // A single known path may mean that the peer has not yet named its other rails.
            let limit = if up == known { JOIN_TIMEOUT / 5 } else { JOIN_TIMEOUT };
            if (up == known && up != 1) || start.elapsed() > limit {
                return Ok(paths);
            }
        }
    }

    pub fn round_trip(&self, bytes: u32) -> Result<()> {
        self.session.receive(self.ep, LARGEST, LARGEST)?;
        self.session.send_from(self.ep, 0, bytes)?;
        self.session.expect(self.limit).map(drop)
    }

    pub fn latency(&self, bytes: u32, time: Duration) -> Result<f64> {
        self.round_trip(bytes)?;
        let start = Instant::now();
        let mut trips = 0;
        while trips == 0 || start.elapsed() < time {
            self.round_trip(bytes)?;
            trips += 1;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * trips))
    }

    pub fn bandwidth(&self, bytes: u32, time: Duration) -> Result<f64> {
        // Use only half of the send queue, since suppressed sends may still hold the rest.
        let window = u64::from((BYTES_IN_FLIGHT / bytes).min(DEPTH / 2));
        let start = Instant::now();
        let mut posted = 0_u64;
        let mut done = 0;
        loop {
            while posted - done < window && (posted == 0 || start.elapsed() < time) {
                self.session.write_from(self.ep, 0, bytes, self.target)?;
                posted += 1;
            }
            if done == posted {
                return Ok((done * u64::from(bytes)) as f64 / start.elapsed().as_secs_f64());
            }
            self.session.expect(self.limit)?;
            done += 1;
        }
    }
}
