//! The cookies of `MSG_ZEROCOPY`, which say that a send's buffer is free again.
//!
//! Every send copies its message before it returns, so each cookie is ready at once.

use std::os::fd::BorrowedFd;

use super::Endpoint;
use crate::shm::ClientPage;
use crate::shm::atomic::Ordering::{Relaxed, Release, SeqCst};

const CAPACITY: usize = ClientPage::MAX_ZERO_COPY_COOKIES;

impl Endpoint {
    /// Whether one more cookie can wait.
    pub(super) fn has_room_for_cookie(&self) -> bool {
        let client = &self.client;
        // The page may be a hole until the queue has gone round once.
        let next = client.cookies_added.load(Relaxed) as usize;
        let is_new = next < CAPACITY && next.is_multiple_of(256);
        let cookies = &client.zero_copy_cookies[next % CAPACITY..];
        let reserve = || {
            let start = client.offset_of(&cookies[0]);
            client.populate(start..start + size_of_val(&cookies[..256]))
        };
        client.cookies_waiting() < CAPACITY && (!is_new || reserve())
    }

    /// The caller holds the send lock, and notifies the daemon afterwards.
    pub(super) fn add_cookie(&self, cookie: u32) {
        let added = self.client.cookies_added.load(Relaxed);
        self.client.zero_copy_cookies[added as usize % CAPACITY].store(cookie, Relaxed);
        self.client.cookies_added.store(added.wrapping_add(1), Release);
        self.client.attention.fetch_or(ClientPage::TOKEN, SeqCst);
    }

    /// Takes as many cookies of zero-copy sends as there are and as fit, and returns how many.
    pub fn take_zero_copy_cookies(&self, fd: BorrowedFd<'_>, into: &mut [u32]) -> usize {
        let Some(_guard) = self.client.receive_lock.lock() else { return 0 };
        let (taken, count) = (
            self.client.cookies_taken.load(Relaxed),
            self.client.cookies_waiting().min(into.len()),
        );
        for (index, cookie) in into[..count].iter_mut().enumerate() {
            let place = (taken as usize).wrapping_add(index) % CAPACITY;
            *cookie = self.client.zero_copy_cookies[place].load(Relaxed);
        }
        self.client.cookies_taken.store(taken.wrapping_add(count as u32), Release);
        self.settle_tokens(fd, self.waits_for_tokens);
        count
    }
}
