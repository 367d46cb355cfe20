//! Threads for driver calls that may block, so that they hold up neither the program nor the
//! reactor. A thread is started when a job finds none idle.

use super::{
    rank,
    sync::{Condvar, Mutex, MutexGuard},
    threads::{Task, join_unless_current, spawn_without_signals, survive},
};
use std::{collections::VecDeque, mem, sync::Arc, thread::JoinHandle};

pub struct Workers {
    name: &'static str,
    limit: usize,
    state: Mutex<rank::Workers, State>,
    has_news: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Task>,
    threads: Vec<JoinHandle<()>>,
    /// The threads that are starting, working or idle.
    running: usize,
    idle: usize,
    is_stopped: bool,
}

impl Workers {
    pub fn new(name: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self { name, limit, state: Mutex::default(), has_news: Condvar::default() })
    }

    /// Returns the jobs for which there is no thread, and never will be.
    #[must_use]
    pub fn submit(self: &Arc<Self>, job: Task) -> VecDeque<Task> {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        if !state.is_stopped && state.jobs.len() > state.idle && state.running < self.limit {
            state.running += 1;
            let this = self.clone();
            // Starting a thread calls the host's `malloc`, whose hook may submit a job.
            let spawn = || {
                spawn_without_signals(self.name, move || this.work())
                    .inspect_err(|error| log::warn!("{error}"))
            };
            match MutexGuard::unlocked(&mut state, spawn) {
                Ok(thread) => state.threads.push(thread),
                Err(_) => state.running -= 1,
            }
        }
        if state.running == 0 {
            return mem::take(&mut state.jobs);
        }
        drop(state);
        self.has_news.notify_one();
        VecDeque::new()
    }

    fn work(&self) {
        // Under this policy, waking a worker does not take the CPU from whoever gave it the job.
        // SAFETY: the parameter is only read.
        unsafe {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 })
        };
        let mut state = self.state.lock();
        loop {
            match state.jobs.pop_front() {
                Some(job) => MutexGuard::unlocked(&mut state, || survive(job)),
                None if state.is_stopped => {
                    state.running -= 1;
                    return;
                }
                None => {
                    state.idle += 1;
                    state = self.has_news.wait(state);
                    state.idle -= 1;
                }
            }
        }
    }

    /// Waits for the jobs that have been submitted. No thread is started afterwards.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let threads = mem::take(&mut state.threads);
        drop(state);
        self.has_news.notify_all();
        threads.into_iter().for_each(join_unless_current);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    #[test]
    fn jobs_overlap_up_to_the_limit_and_stop_waits_for_all() {
        let (workers, done) = (Workers::new("test", 3), Arc::new(AtomicUsize::new(0)));
        let three_at_once = Arc::new(Barrier::new(3));
        for _ in 0..9 {
            let (barrier, done) = (three_at_once.clone(), done.clone());
            let job = move || {
                barrier.wait();
                done.fetch_add(1, Relaxed);
            };
            assert!(workers.submit(Box::new(job)).is_empty());
        }
        assert_eq!(workers.state.lock().threads.len(), 3);
        workers.stop();
        assert_eq!(done.load(Relaxed), 9);
        assert_eq!(workers.submit(Box::new(|| ())).len(), 1);
    }
}
