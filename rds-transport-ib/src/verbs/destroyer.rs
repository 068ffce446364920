//! `ibv_destroy_qp` on a thread of its own.
//!
//! Soft-RoCE keeps that call waiting until every packet of the queue pair has left. One that waits
//! for an ARP answer on a dead port takes three seconds, and nothing else may wait for that.

use std::any::Any;
use std::cell::RefCell;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Duration;

use rds_rdma_sys::verbs::ibv_qp;

use super::Libraries;

/// How long the caller waits for the call. It usually ends sooner, and the link's locked memory is
/// then free for the next link at once.
const INLINE_TIMEOUT: Duration = Duration::from_millis(50);
const STACK: usize = 128 << 10;

#[derive(Clone, Copy)]
struct OwnedQueuePair(*mut ibv_qp);

// SAFETY: verbs can be called from any thread, and nothing else refers to the queue pair.
unsafe impl Send for OwnedQueuePair {}

/// A call in progress, whose end closes the channel, and what must outlive its queue pair.
struct Call {
    ended: Receiver<()>,
    _kept: Box<dyn Any>,
}

impl Drop for Call {
    fn drop(&mut self) {
        _ = self.ended.recv();
    }
}

thread_local! {
    static SLOW: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
}

/// Destroys a queue pair, and then drops `kept`, if need be in a later [`reap`].
///
/// # Safety
/// The queue pair is live, nothing else refers to it, and `kept` holds all that it uses.
pub(super) unsafe fn destroy(lib: Libraries, queue_pair: *mut ibv_qp, kept: impl Any) {
    let (owned, (running, ended)) = (OwnedQueuePair(queue_pair), mpsc::channel());
    let call = move || {
        let owned = owned;
        // SAFETY: the caller vouches for it, and this runs once.
        unsafe { lib.verbs.ibv_destroy_qp(owned.0) };
    };
    let work = move || {
        call();
        drop(running);
    };
    if thread::Builder::new().name("rdsd-destroy".into()).stack_size(STACK).spawn(work).is_err() {
        call();
    } else if ended.recv_timeout(INLINE_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
        let slow = Call { ended, _kept: Box::new(kept) };
        _ = SLOW.try_with(|calls| calls.borrow_mut().push(slow));
    }
}

/// Releases what was kept for the calls that have ended.
pub fn reap() {
    SLOW.with_borrow_mut(|calls| {
        calls.retain(|call| call.ended.try_recv() == Err(TryRecvError::Empty))
    });
}
