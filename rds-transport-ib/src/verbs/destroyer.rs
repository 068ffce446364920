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
use super::faults::Quirk;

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
    let owned = OwnedQueuePair(queue_pair);
    let call = move || {
        let owned = owned;
        if Quirk::SlowDestroy.fires() {
            while !Quirk::DestroyEnds.fires() {
                thread::sleep(Duration::from_millis(10));
            }
        }
        // SAFETY: the caller vouches for it, and this runs once.
        unsafe { lib.verbs.ibv_destroy_qp(owned.0) };
    };
    run(call, kept);
}

/// Runs `call` once, and drops `kept` only after it has returned.
fn run(call: impl FnOnce() + Copy + Send + 'static, kept: impl Any) {
    let (running, ended) = mpsc::channel();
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

/// Waits for every call, and releases what was kept for it.
pub fn finish() {
    _ = SLOW.try_with(RefCell::take);
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// Stands for a queue pair's buffers, and reports whether the call had returned when it went.
    struct Buffers(&'static AtomicBool, mpsc::Sender<bool>);

    impl Drop for Buffers {
        fn drop(&mut self) {
            _ = self.1.send(self.0.load(Ordering::SeqCst));
        }
    }

    /// Starts a call that waits at the barrier, and so outlasts [`INLINE_TIMEOUT`].
    fn slow_call(barrier: &'static Barrier) -> Receiver<bool> {
        let returned: &AtomicBool = Box::leak(Box::default());
        let (report, released) = mpsc::channel();
        let call = move || {
            barrier.wait();
            returned.store(true, Ordering::SeqCst);
        };
        run(call, Buffers(returned, report));
        released
    }

    fn reaped(released: &Receiver<bool>) -> bool {
        let mut attempts = (0..60_000).filter_map(|_| {
            reap();
            released.recv_timeout(Duration::from_millis(1)).ok()
        });
        attempts.next().expect("the buffers were never released")
    }

    #[test]
    fn each_slow_call_keeps_its_own_buffers_until_it_returns() {
        static BARRIERS: [Barrier; 2] = [Barrier::new(2), Barrier::new(2)];
        let [first, second] = BARRIERS.each_ref().map(slow_call);
        reap();
        assert_eq!([first.try_recv(), second.try_recv()], [Err(TryRecvError::Empty); 2]);

        BARRIERS[1].wait();
        assert!(reaped(&second));
        assert_eq!(first.try_recv(), Err(TryRecvError::Empty));
        BARRIERS[0].wait();
        assert!(reaped(&first));
    }

    #[test]
    fn finishing_waits_for_the_calls() {
        static BARRIER: Barrier = Barrier::new(2);
        let (report, started) = mpsc::channel();
        let owner = thread::spawn(move || {
            report.send(slow_call(&BARRIER)).unwrap();
            finish();
            assert!(SLOW.with_borrow(Vec::is_empty));
        });
        let released = started.recv().unwrap();
        assert_eq!(released.recv_timeout(INLINE_TIMEOUT), Err(RecvTimeoutError::Timeout));
        BARRIER.wait();
        owner.join().unwrap();
        assert_eq!(released.recv(), Ok(true));
    }
}
