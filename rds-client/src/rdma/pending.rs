//! The result of an operation, which comes later.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rds_ipc::rdma::{Sink, Status};

/// An operation that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", match .status {
    Status::RemoteError => "the operation was refused: its key or range is wrong, the owner is stopped or gone, or the peer has no such operation",
    Status::Cancelled => "the operation was cancelled, and may have been carried out",
    Status::Dropped => "the operation expired or its answer was lost, and it may have been carried out",
    _ => "the operation failed for lack of memory",
})]
pub struct Failed {
    /// How it ended.
    pub status: Status,
}

impl From<Failed> for io::Error {
    fn from(error: Failed) -> Self {
        Self::other(error)
    }
}

#[derive(Debug)]
struct State {
    /// What a read fills, or an atomic's old value.
    bytes: Vec<u8>,
    status: Option<Status>,
    task: Option<Waker>,
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sink for Shared {
    fn finish(&self, outcome: Result<&[u8], Status>) {
        let mut state = self.lock();
        let copied = outcome.map(|bytes| state.bytes.copy_from_slice(bytes));
        state.status = Some(copied.err().unwrap_or(Status::Success));
        let task = state.task.take();
        drop(state);
        self.ended.notify_one();
        task.into_iter().for_each(Waker::wake);
    }
}

/// An operation in flight. [`wait`](Self::wait) for it, or `.await` it. Dropping it does not stop the
/// operation, whose result is then discarded.
///
/// Like a message, an operation waits for a peer that is away. Cancelling, or an expiry, ends that.
#[derive(Debug)]
#[must_use = "nothing else says whether the operation succeeded"]
pub struct Pending<T> {
    shared: Arc<Shared>,
    convert: fn(Vec<u8>) -> T,
}

impl Pending<()> {
    pub(super) fn write() -> Self {
        Self::new(Vec::new(), drop)
    }
}

impl Pending<Vec<u8>> {
    pub(super) fn read(buffer: Vec<u8>) -> Self {
        Self::new(buffer, |bytes| bytes)
    }
}

impl Pending<u64> {
    pub(super) fn atomic() -> Self {
        Self::new(vec![0; size_of::<u64>()], |bytes| {
            u64::from_le_bytes(bytes.try_into().unwrap_or_default())
        })
    }
}

impl<T> Pending<T> {
    fn new(bytes: Vec<u8>, convert: fn(Vec<u8>) -> T) -> Self {
        let state = Mutex::new(State { bytes, status: None, task: None });
        Self { shared: Arc::new(Shared { state, ended: Condvar::new() }), convert }
    }

    pub(super) fn sink(&self) -> Arc<dyn Sink> {
        self.shared.clone()
    }

    fn take(&self, state: &mut State) -> Option<Result<T, Failed>> {
        state.status.map(|status| match status {
            Status::Success => Ok((self.convert)(std::mem::take(&mut state.bytes))),
            status => Err(Failed { status }),
        })
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would return at once.
    pub fn has_ended(&self) -> bool {
        self.shared.lock().status.is_some()
    }

    /// Blocks until it has ended.
    pub fn wait(self) -> Result<T, Failed> {
        let mut state = self.shared.lock();
        loop {
            if let Some(outcome) = self.take(&mut state) {
                return outcome;
            }
            state = self.shared.ended.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Blocks for at most so long, and returns whether it has ended.
    pub fn wait_timeout(&mut self, timeout: Duration) -> bool {
        let is_running = |state: &mut State| state.status.is_none();
        drop(self.shared.ended.wait_timeout_while(self.shared.lock(), timeout, is_running));
        self.has_ended()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Failed>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.shared.lock();
        self.take(&mut state).map(Poll::Ready).unwrap_or_else(|| {
            state.task = Some(context.waker().clone());
            Poll::Pending
        })
    }
}
