//! `rdma_resolve_route` on a thread of its own.
//!
//! Where ibacm runs, librdmacm puts the question to it and waits for the answer, with no timeout.
//! One thread is enough, because librdmacm asks one question at a time. A call is never interrupted:
//! ibacm's late answer would be taken for that to the next question.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::eventfd::EventFd;

use super::cm::{CmId, SharedId, resolve_route};
use super::{Error, Libraries, Result};

/// Once a call is this old, further ones are refused, so that they cannot pile up behind it.
const TIMEOUT: Duration = Duration::from_secs(2);
const STACK: usize = 128 << 10;

struct Call {
    token: u64,
    started: Instant,
    /// It must outlive the call, whatever becomes of its link.
    _id: Rc<CmId>,
}

pub struct Resolver {
    requests: Sender<SharedId>,
    outcomes: Receiver<Result<()>>,
    /// The oldest first.
    calls: VecDeque<Call>,
}

impl Resolver {
    /// Starts the thread. `done` is signalled whenever [`Resolver::returned`] has something.
    pub fn start(lib: Libraries, done: Arc<EventFd>) -> Result<Self> {
        let ((requests, ids), (report, outcomes)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            for SharedId(id) in ids {
                // SAFETY: the id's `Call` is kept until this outcome has been taken.
                _ = report.send(unsafe { resolve_route(lib, id) });
                _ = done.write(1);
            }
        };
        let thread = thread::Builder::new().name("rdma-route".into()).stack_size(STACK).spawn(work);
        thread.map_err(|cause| Error { call: "pthread_create", cause })?;
        Ok(Self { requests, outcomes, calls: VecDeque::new() })
    }

    /// Queues the call. If it succeeds, a CM event follows.
    pub fn resolve(&mut self, token: u64, id: &Rc<CmId>) -> Result<()> {
        let refuse = |why| Error { call: "rdma_resolve_route", cause: io::Error::other(why) };
        let waited = self.calls.front().map(|oldest| oldest.started.elapsed());
        if let Some(seconds) = waited.filter(|&waited| waited >= TIMEOUT).map(|it| it.as_secs()) {
            return Err(refuse(format!("an earlier call has waited {seconds} s; check ibacm")));
        }
        self.requests.send(SharedId(id.raw())).map_err(|_| refuse("its thread is gone".into()))?;
        self.calls.push_back(Call { token, started: Instant::now(), _id: id.clone() });
        Ok(())
    }

    /// The token and outcome of a call that has returned.
    pub fn returned(&mut self) -> Option<(u64, Result<()>)> {
        let outcome = self.outcomes.try_recv().ok()?;
        Some((self.calls.pop_front()?.token, outcome))
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        while let Some(oldest) = self.calls.front()
            && self.outcomes.recv_timeout(TIMEOUT.saturating_sub(oldest.started.elapsed())).is_ok()
        {
            self.calls.pop_front();
        }
        // The thread may still use these ids.
        self.calls.drain(..).for_each(std::mem::forget);
    }
}
