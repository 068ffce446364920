//! No wake-up is lost. The queue is two counts, with the orderings of a ring's cursors.

use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use loom::sync::{Condvar, Mutex};
use rds_loom::signal::{Doorbell, MAX_TOKENS, Progress, Settling, Tokens};

use crate::{bounded, race};

#[derive(Default)]
struct Socket {
    head: AtomicU32,
    tail: AtomicU32,
    /// The two words of the signal under test.
    daemon: AtomicU32,
    client: AtomicU32,
    wants_token: AtomicU32,
    /// The kernel: datagrams in a socket, or the lock and the sleepers of a futex.
    datagrams: Mutex<u32>,
    sleepers: Condvar,
}

impl Socket {
    fn publish(&self) {
        self.head.store(self.head.load(Relaxed) + 1, Release);
    }

    fn has_work(&self) -> bool {
        self.head.load(Acquire) != self.tail.load(Acquire)
    }

    fn consume(&self) {
        self.tail.store(self.head.load(Acquire), Release);
    }

    fn post(&self) -> bool {
        *self.datagrams.lock().unwrap() += 1;
        true
    }

    fn drain(&self, most: u32) -> u32 {
        let mut waiting = self.datagrams.lock().unwrap();
        let taken = most.min(*waiting);
        *waiting -= taken;
        taken
    }

    fn doorbell(&self) -> Doorbell<'_> {
        Doorbell { parked: &self.daemon, rung: &self.client }
    }

    fn progress(&self) -> Progress<'_> {
        Progress { count: &self.daemon, sleeper: &self.client }
    }

    fn tokens(&self) -> Tokens<'_> {
        Tokens { sent: &self.daemon, taken: &self.client }
    }

    fn publish_and_wake(&self) {
        self.publish();
        if self.progress().advance() {
            let _kernel = self.datagrams.lock().unwrap();
            self.sleepers.notify_all();
        }
    }

    fn block_until(&self, published: u32) {
        loop {
            let seen = self.progress().observe();
            if self.head.load(Acquire) >= published {
                return;
            }
            self.progress().announce_sleep();
            let kernel = self.datagrams.lock().unwrap();
            if self.daemon.load(Relaxed) == seen {
                drop(self.sleepers.wait(kernel));
            }
        }
    }

    fn offer_token(&self) {
        self.tokens().offer(|| self.has_work(), || self.post());
    }

    fn publish_and_offer(&self) {
        self.publish();
        self.offer_token();
    }

    fn read_and_settle(&self) {
        self.consume();
        loop {
            match self.tokens().settle(|| self.has_work(), |most| self.drain(most)) {
                Settling::Done => return,
                Settling::InFlight => loom::thread::yield_now(),
                Settling::NeedToken => return self.wants_token.store(1, SeqCst),
            }
        }
    }

    /// Once the daemon has answered its doorbell, `poll` must tell the truth.
    fn check_descriptor(&self) {
        if self.wants_token.load(SeqCst) != 0 {
            self.offer_token();
        }
        let tokens = *self.datagrams.lock().unwrap();
        assert_eq!(tokens > 0, self.has_work(), "{tokens} tokens");
        assert_eq!(tokens, self.tokens().outstanding());
        assert!(tokens <= MAX_TOKENS);
    }
}

#[test]
fn the_daemon_never_sleeps_on_work_without_a_bell() {
    bounded(4, || {
        let client = |socket: &Socket| {
            for _ in 0..2 {
                socket.publish();
                socket.doorbell().notify(|| socket.post());
            }
        };
        let daemon = |socket: &Socket| {
            loop {
                socket.consume();
                if socket.doorbell().park(|| socket.has_work()) {
                    if socket.drain(u32::MAX) == 0 {
                        return;
                    }
                    socket.doorbell().watch();
                }
            }
        };
        let socket = race(Socket::default(), &[daemon, client]);
        assert!(!socket.has_work() || socket.drain(1) == 1);
    });
}

#[test]
fn a_blocked_call_is_woken_by_progress() {
    bounded(4, || {
        let daemon = |socket: &Socket| (0..2).for_each(|_| socket.publish_and_wake());
        race(Socket::default(), &[daemon, |socket| socket.block_until(2)]);
    });
}

#[test]
fn blocked_threads_that_share_a_socket_are_all_woken() {
    bounded(2, || {
        let daemon = |socket: &Socket| (0..2).for_each(|_| socket.publish_and_wake());
        let sides = [
            daemon,
            |socket: &Socket| socket.block_until(1),
            |socket: &Socket| socket.block_until(2),
        ];
        race(Socket::default(), &sides);
    });
}

#[test]
fn the_descriptor_is_readable_exactly_while_there_is_something_to_read() {
    bounded(3, || {
        let daemon = |socket: &Socket| (0..2).for_each(|_| socket.publish_and_offer());
        let reader = |socket: &Socket| (0..2).for_each(|_| socket.read_and_settle());
        race(Socket::default(), &[daemon, reader]).check_descriptor();
    });
}

#[test]
fn a_descriptor_that_is_full_of_tokens_stays_readable() {
    bounded(4, || {
        let socket = Socket::default();
        socket.publish();
        socket.daemon.store(MAX_TOKENS, Relaxed);
        *socket.datagrams.lock().unwrap() = MAX_TOKENS;
        race(socket, &[Socket::publish_and_offer, Socket::read_and_settle]).check_descriptor();
    });
}
