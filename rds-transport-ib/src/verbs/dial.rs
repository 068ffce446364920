//! `rdma_connect` on a thread of its own.
//!
//! Soft-iWARP makes its TCP connection inside that call, which takes minutes if the peer's
//! packets are being dropped. Nothing else may wait for that.

use std::ffi::c_int;
use std::os::unix::thread::JoinHandleExt;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::eventfd::EventFd;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::cm::{CmId, SharedId, connect};
use super::{Error, Result};

/// Ends the call early. By default it is ignored, and only sockets that ask for it raise it.
const INTERRUPT: Signal = Signal::SIGURG;
/// A call is not interrupted before it is this old. Its TCP connection could be made and closed
/// before the peer's soft-iWARP has accepted it, and that driver then frees its listener: the port
/// stops answering, and the kernel faults when the listener is released. An older call is one whose
/// packets are dropped.
const GRACE: Duration = Duration::from_secs(2);
const STACK: usize = 128 << 10;

/// A call in progress. It must be dropped before the id's queue pair is.
pub struct Dial {
    thread: Option<JoinHandle<()>>,
    outcome: Receiver<Result<()>>,
    started: Instant,
    _id: Rc<CmId>,
}

impl Dial {
    /// Starts the call. `done` is signalled once [`Dial::outcome`] has something.
    pub fn start(id: &Rc<CmId>, private_data: Vec<u8>, done: Arc<EventFd>) -> Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            extern "C" fn nothing(_: c_int) {}
            let action =
                SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
            // SAFETY: the handler does nothing.
            _ = unsafe { sigaction(INTERRUPT, &action) };
        });
        let (lib, shared) = (id.lib(), SharedId(id.raw()));
        let (report, outcome) = mpsc::sync_channel(1);
        let call = move || {
            let shared = shared;
            _ = SigSet::from(INTERRUPT).thread_unblock();
            // SAFETY: the `Dial` holds the id until this thread has been joined.
            _ = report.send(unsafe { connect(lib, shared.0, 0, &private_data) });
            _ = done.write(1);
        };
        let thread =
            thread::Builder::new().name("rdma-connect".into()).stack_size(STACK).spawn(call);
        let thread = thread.map_err(|cause| Error { call: "pthread_create", cause })?;
        Ok(Self { thread: Some(thread), outcome, started: Instant::now(), _id: id.clone() })
    }

    /// What the call returned, once.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }

    /// Ends the call if that is safe by now, and says whether it has failed, so that no event
    /// will follow. It does not wait.
    pub fn give_up(&mut self) -> bool {
        let returned = self.thread.as_ref().is_none_or(JoinHandle::is_finished);
        (returned || self.started.elapsed() >= GRACE) && self.end()
    }

    /// Waits for the call, cutting it short after [`GRACE`], and says whether it failed.
    fn end(&mut self) -> bool {
        let Some(thread) = self.thread.take() else { return false };
        let mut outcome = self.outcome.recv_timeout(GRACE.saturating_sub(self.started.elapsed()));
        // A signal that comes before the call has begun is lost, so it is repeated.
        while matches!(outcome, Err(RecvTimeoutError::Timeout)) {
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), INTERRUPT as c_int) };
            outcome = self.outcome.recv_timeout(Duration::from_millis(1));
        }
        _ = thread.join();
        matches!(outcome, Ok(Err(_)))
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.end();
    }
}
