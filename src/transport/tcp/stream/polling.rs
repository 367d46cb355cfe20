//! Moves a stream's socket between the reactor and the threads that poll its CQs, and sends
//! the delayed frames that their polls make due.

use super::{Driver, State, Stream};
use crate::{
    runtime::sync,
    transport::tcp::completion_queue::{CompletionQueue, EXIT_TIMEOUT, Poll, PolledStream},
};
use std::time::{Duration, Instant};

/// How long the reactor goes on serving a socket itself, after the program has stopped polling with
/// a peer's RDMA request unread.
/// Such a program polls for a while and then spins on its memory, and will do so again.
const KEEP_ON_REACTOR: Duration = Duration::from_millis(100);

impl Stream {
    /// Hands the socket over from the reactor to one of the QP's CQs, if that is being polled.
    pub(super) fn offer_to_poller(&self, state: &mut State, driver: Driver<'_>) {
        state.keep_on_reactor_until.take_if(|until| *until <= Instant::now());
        let mut is_polling = state.poll_registrations.iter_mut().filter_map(|registration| {
            let is_polling = match driver {
                Driver::Poller(queue, _) => std::ptr::eq(queue, &*registration.queue),
                Driver::Reactor => registration.is_polled_often(),
            };
            is_polling.then_some(&registration.queue)
        });
        if let (None, Some(queue)) = (state.keep_on_reactor_until, is_polling.next()) {
            queue.hand_to_poller(self.this.clone());
            state.poller = Some(queue.clone());
            state.update_watch();
        }
    }
}

impl PolledStream for Stream {
    fn poll(&self, queue: &CompletionQueue, poll: Poll) -> bool {
        self.service(Driver::Poller(queue, poll))
    }

    fn send_delayed(&self, queue: &CompletionQueue, poll: Poll) {
        let state = &mut *self.state.lock();
        for registration in &mut state.poll_registrations {
            registration.note_poll(queue);
        }
        let is_batch_due = match poll {
            Poll::Busy => {
                state.ack.on_poll();
                state.batching.on_poll()
            }
            Poll::BeforeSleep => {
                state.ack.give_up();
                state.batching.is_waiting()
            }
        };
        if is_batch_due || (state.session.has_unsent_ack() && !state.ack.is_delayed()) {
            self.write(state);
        }
        if state.ack.awaits_answer() || state.batching.is_waiting() {
            state.ask_for_next_poll();
        }
    }

    fn send_at_exit(&self) {
        if let Some(mut state) = sync::try_for(EXIT_TIMEOUT, || self.state.try_lock())
            && let Some(socket) = state.socket.as_ref().map(|watched| watched.socket.clone())
        {
            state.is_exiting = true;
            state.session.write_last(&socket);
            // The kernel then ends the stream with a FIN, which the peer takes for a disconnect, as
            // on verbs. The socket stays usable for the program's own exit handlers.
            socket.set_linger(None).ok();
        }
    }

    fn return_to_reactor(&self) {
        let state = &mut *self.state.lock();
        // Serve the socket before clearing `poller`, so that `exchange` cannot hand it over again.
        if self.exchange(state, Driver::Reactor).has_served_memory {
            state.keep_on_reactor_until = Some(Instant::now() + KEEP_ON_REACTOR);
        }
        state.poller = None;
        for registration in &mut state.poll_registrations {
            // Restarts the count of polls, so that old ones do not cause another handover.
            registration.is_polled_often();
        }
        state.update_watch();
    }
}
