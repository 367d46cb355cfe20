//! The server of `datrail check`. It ends when its client's first connection does.

use super::{
    MESSAGE_BYTES, Options, PROTOCOL,
    host::{self, Host},
    traffic::{self, Verifier},
};
use crate::{
    bench, output,
    session::{Event, Session},
};
use anyhow::{Context, Result, ensure};
use std::{sync::mpsc, thread, time::Duration};

/// Answers as `datrail bench` on one rail, until the process ends. Returns once it listens.
fn serve_rail(index: usize, qualifier: u64) -> Result<()> {
    let (listening, outcome) = mpsc::channel();
    thread::spawn(move || {
        let opened = Session::open(&host::adapter_of(Some(index)), bench::BUFFER_BYTES)
            .and_then(|session| session.listen(Some(qualifier)).map(|_| session));
        match opened {
            Ok(session) => {
                listening.send(Ok(())).ok();
                while bench::echo(&session).inspect_err(|error| output::complain(error)).is_ok() {}
            }
            Err(error) => _ = listening.send(Err(error)),
        }
    });
    outcome.recv()?
}

/// The messages that describe the host: one without its rails, one for each rail, and `null`.
fn describe(host: &Host) -> Result<Vec<Vec<u8>>> {
    let mut first = serde_json::to_value(host)?;
    first["rails"] = serde_json::json!([]);
    let rails = host.rails.iter().map(Some).chain([None]).map(|rail| serde_json::to_vec(&rail));
    let messages =
        [serde_json::to_vec(&first)].into_iter().chain(rails).collect::<Result<Vec<_>, _>>()?;
    ensure!(
        messages.iter().all(|it| it.len() <= MESSAGE_BYTES as usize),
        "this host's names are too long"
    );
    Ok(messages)
}

pub fn serve(session: &Session, host: &Host, options: &Options) -> Result<()> {
    session.listen(Some(options.qualifier)).context("cannot listen; try another --qualifier")?;
    for (index, rail) in host.rails.iter().enumerate().filter(|(_, rail)| rail.state != "down") {
        serve_rail(index, options.qualifier_of_rail(index))
            .with_context(|| format!("cannot listen on {}; try another --qualifier", rail.name))?;
    }
    let (adapter, qualifier, address) = (&host.adapter, options.qualifier, session.address()?);
    println!(
        "Listening. On the other host, run: datrail check --ia {adapter} --qualifier {qualifier} {address}"
    );
    let mut messages = describe(host)?.into_iter();
    let answer = session.target().encode(PROTOCOL);
    let await_question = |ep| session.receive(ep, traffic::END + MESSAGE_BYTES, MESSAGE_BYTES);
    let (mut first, mut verifier) = (None, None::<Verifier>);
    loop {
        match session.next(Duration::MAX)? {
            Event::Request(request) if first.is_none() => {
                session.accept(request, &answer, |ep| await_question(*first.insert(ep)))?
            }
            Event::Request(request) => {
                verifier = Some(session.accept(request, &answer, |ep| Verifier::new(session, ep))?)
            }
            // If a post is refused, the connection is ending, and its event will say so.
            Event::Received { ep, .. } => match verifier.as_mut().filter(|it| it.ep == ep) {
                Some(verifier) => _ = verifier.verify(session),
                None => {
                    let message = messages.next().unwrap_or_default();
                    session.store(traffic::END, &message);
                    await_question(ep)
                        .and_then(|()| session.send_from(ep, traffic::END, message.len() as u32))
                        .ok();
                }
            },
            Event::Ended { ep, .. } if Some(ep) == first => {
                println!("The client has ended. It shows the results.");
                return Ok(());
            }
            Event::Ended { .. } | Event::Established(_) | Event::Done | Event::Failed => {}
        }
    }
}
