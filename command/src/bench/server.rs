//! The server of `datrail bench`, which echoes sends. It ends when its last connection does.

use super::{LARGEST, PROTOCOL};
use crate::session::{Event, Session};
use anyhow::{Context, Result};
use std::time::Duration;

pub fn serve(session: &Session, name: &str, qualifier: u64) -> Result<()> {
    session.listen(Some(qualifier)).context("cannot listen; try another --qualifier")?;
    println!(
        "Listening. On the other host, run: datrail bench --ia {name} --qualifier {qualifier} {}",
        session.address()?
    );
    echo(session)
}

/// Serves a session that listens, until its last connection has ended.
pub fn echo(session: &Session) -> Result<()> {
    let mut connections = 0;
    loop {
        match session.next(Duration::MAX)? {
            Event::Request(request) => {
                let answer = session.target().encode(PROTOCOL);
                session.accept(request, &answer, |ep| session.receive(ep, LARGEST, LARGEST))?;
                connections += 1;
            }
            // If either post is refused, the connection is ending, and its event will say so.
            Event::Received { ep, length } => {
                session
                    .receive(ep, LARGEST, LARGEST)
                    .and_then(|()| session.send_from(ep, 0, length))
                    .ok();
            }
            Event::Ended { .. } if connections == 1 => return Ok(()),
            Event::Ended { .. } => connections -= 1,
            Event::Established(_) | Event::Done | Event::Failed => {}
        }
    }
}
