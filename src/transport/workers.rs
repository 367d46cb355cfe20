//! Threads for driver calls that may block, so that they hold up neither the program nor the
//! reactor. A thread is started when a job finds none idle.

use super::threads::{Task, join_unless_current, spawn_without_signals, survive};
use crate::sync::{Condvar, Mutex, MutexGuard};
use std::{collections::VecDeque, mem, sync::Arc, thread::JoinHandle};

pub struct Workers {
    name: &'static str,
    limit: usize,
    state: Mutex<State>,
    has_news: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Task>,
    threads: Vec<JoinHandle<()>>,
    idle: usize,
    is_stopped: bool,
}

impl Workers {
    pub fn new(name: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self { name, limit, state: Mutex::default(), has_news: Condvar::new() })
    }

    /// Hands the job back if there is no thread for it.
    pub fn submit(self: &Arc<Self>, job: Task) -> Result<(), Task> {
        let mut state = self.state.lock();
        if !state.is_stopped && state.jobs.len() >= state.idle && state.threads.len() < self.limit {
            let this = self.clone();
            match spawn_without_signals(self.name, move || this.work()) {
                Ok(thread) => state.threads.push(thread),
                Err(error) => log::warn!("{error}"),
            }
        }
        if state.threads.is_empty() {
            return Err(job);
        }
        state.jobs.push_back(job);
        drop(state);
        self.has_news.notify_one();
        Ok(())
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
                None if state.is_stopped => return,
                None => {
                    state.idle += 1;
                    state = self.has_news.wait(state);
                    state.idle -= 1;
                }
            }
        }
    }

    /// Waits for the jobs that have been submitted, and takes no more.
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
            assert!(workers.submit(Box::new(job)).is_ok());
        }
        assert_eq!(workers.state.lock().threads.len(), 3);
        workers.stop();
        assert_eq!(done.load(Relaxed), 9);
        assert!(workers.submit(Box::new(|| ())).is_err());
    }
}
