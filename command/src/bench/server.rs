//! The server of `datrail bench`, which echoes sends. It ends when its last connection does.

use super::{LARGEST, encode_target};
use crate::session::{Event, Session};
use anyhow::{Context, Result};
use std::time::Duration;

pub fn serve(session: &Session, name: &str, qualifier: u64) -> Result<()> {
    session.listen(Some(qualifier)).context("cannot listen; try another --qualifier")?;
    println!(
        "Listening. On the other host, run: datrail bench --ia {name} --qualifier {qualifier} {}",
        session.address()?
    );
    let mut connections = 0;
    loop {
        match session.next(Duration::MAX)? {
            Event::Request(request) => {
                session.receive(
                    session.accept(request, &encode_target(session.target()))?,
                    LARGEST,
                    LARGEST,
                )?;
                connections += 1;
            }
            // If either post is refused, the connection is ending, and its event will say so.
            Event::Received { ep, length } => {
                session.receive(ep, LARGEST, LARGEST).and_then(|()| session.send(ep, length)).ok();
            }
            Event::Ended(_) if connections == 1 => return Ok(()),
            Event::Ended(_) => connections -= 1,
            Event::Established(_) | Event::Done | Event::Failed => {}
        }
    }
}
