//! One request about a socket, and its answer, in that socket's shared memory.
//!
//! ```text
//! client file   RequestSlot:  lease | next ticket | ticket | checksum | three words
//! daemon file   AnswerSlot:   ticket | outcome, futex            Explanation: a refusal's text
//! ```
//!
//! Callers that share the socket take turns by the lease. It is not a lock, as its holder may be
//! killed, stopped by a debugger, or interrupted by a signal handler that makes a request itself.
//! When a lease runs out two callers may write at once, so the daemon goes by the checksum, and
//! each caller repeats its request until it sees its own ticket answered.

use std::time::Duration;

use rustix::thread::futex;

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};

/// A request, as [`crate::control::mailbox`] encodes it.
pub type Words = [u64; 3];
/// The text of a refusal, padded with zeros. Its page is reserved at the first refusal.
pub type Explanation = [AtomicU64; 64];

/// How long a caller that has gone silent keeps the others out.
const LEASE: Duration = Duration::from_secs(1);

/// The client's half.
#[derive(Debug, Default)]
#[repr(C)]
pub struct RequestSlot {
    /// The monotonic clock's nanoseconds at which the present caller's turn ends, or zero.
    lease: AtomicU64,
    next_ticket: AtomicU64,
    /// Zero while there is no request.
    ticket: AtomicU64,
    checksum: AtomicU64,
    words: [AtomicU64; 3],
}

fn checksum(ticket: u64, words: Words) -> u64 {
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    words.into_iter().fold(mix(1, ticket), mix)
}

impl RequestSlot {
    /// Client: a number for a new request.
    pub(crate) fn take_ticket(&self) -> u64 {
        self.next_ticket.fetch_add(1, Relaxed).wrapping_add(1).max(1)
    }

    /// Client: takes the lease, or renews the one `held`. `None` while another caller has it.
    pub(crate) fn lease(&self, held: Option<u64>, now: Duration) -> Option<u64> {
        let [now, end] = [now, now + LEASE].map(|time| time.as_nanos() as u64);
        // One that ends implausibly late is from a process in another time namespace.
        let running = now..end + LEASE.as_nanos() as u64;
        let take = |lease| (Some(lease) == held || !running.contains(&lease)).then_some(end);
        self.lease.fetch_update(SeqCst, SeqCst, take).ok().map(|_| end)
    }

    /// Client, with the lease.
    pub(crate) fn post(&self, ticket: u64, words: Words) {
        self.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.checksum.store(checksum(ticket, words), Relaxed);
        self.ticket.store(ticket, Release);
    }

    /// Client: ends its turn. A request that was not answered will not be carried out later.
    pub(crate) fn withdraw(&self, ticket: u64, lease: Option<u64>) {
        let _ = self.ticket.compare_exchange(ticket, 0, SeqCst, SeqCst);
        let _ = lease.map(|lease| self.lease.compare_exchange(lease, 0, SeqCst, SeqCst));
    }

    /// Daemon: the ticket and the request, if a whole one is there.
    pub fn read(&self) -> Option<(u64, Words)> {
        let ticket = self.ticket.load(Acquire);
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        let whole = ticket != 0 && self.checksum.load(Relaxed) == checksum(ticket, words);
        whole.then_some((ticket, words))
    }
}

/// The daemon's half.
#[derive(Debug, Default)]
#[repr(C)]
pub struct AnswerSlot {
    /// The request that was answered last. Zero while an answer is being written.
    ticket: AtomicU64,
    outcome: AtomicU32,
    /// A futex that changes with each answer.
    pub(super) count: AtomicU32,
}

impl AnswerSlot {
    /// Whether it holds the answer to this request.
    pub fn answers(&self, ticket: u64) -> bool {
        self.ticket.load(Acquire) == ticket
    }

    /// Daemon: answers, and wakes the caller. `explain` writes the [`Explanation`], if any.
    pub(crate) fn publish(&self, ticket: u64, outcome: u32, explain: impl FnOnce()) {
        self.ticket.store(0, Relaxed);
        fence(Release);
        explain();
        self.outcome.store(outcome, Relaxed);
        self.ticket.store(ticket, Release);
        self.count.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.count, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Client: what `read` makes of the outcome, if the answer is to this request throughout.
    pub(super) fn read<T>(&self, ticket: u64, read: impl FnOnce(u32) -> T) -> Option<T> {
        let answer = self.answers(ticket).then(|| read(self.outcome.load(Relaxed)));
        fence(Acquire);
        answer.filter(|_| self.answers(ticket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_keeps_others_out_until_it_is_given_up_or_runs_out() {
        let (slot, at) = (RequestSlot::default(), Duration::from_millis);
        let first = slot.lease(None, at(5000));
        assert!(first.is_some() && slot.lease(None, at(5900)).is_none());
        let renewed = slot.lease(first, at(5900));
        assert!(renewed.is_some() && slot.lease(None, at(6800)).is_none());
        let second = slot.lease(None, at(7000));
        assert!(second.is_some() && slot.lease(renewed, at(7001)).is_none());
        slot.withdraw(1, renewed);
        assert!(slot.lease(None, at(7002)).is_none(), "the late caller ended another's turn");
        slot.withdraw(2, second);
        assert!(slot.lease(None, at(7003)).is_some());
    }

    #[test]
    fn the_daemon_sees_neither_a_mixed_request_nor_a_withdrawn_one() {
        let slot = RequestSlot::default();
        assert_eq!(slot.read(), None);
        slot.post(7, [1, 2, 3]);
        assert_eq!(slot.read(), Some((7, [1, 2, 3])));
        slot.words[1].store(9, Relaxed);
        assert_eq!(slot.read(), None);
        slot.post(7, [1, 2, 3]);
        slot.withdraw(7, None);
        assert_eq!(slot.read(), None);
    }
}
