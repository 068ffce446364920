//! Sending a message that its caller writes straight into the send ring.

use std::cell::RefCell;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use super::push::{Charges, put};
use super::send::Attempt;
use super::{Blocking, Endpoint, SendError};
use crate::shm::address::Target;
use crate::shm::atomic::AtomicU64;
use crate::shm::atomic::Ordering::{Relaxed, SeqCst};
use crate::shm::{DaemonPage, Head, charge};

/// A message that is written by the first attempt that finds room for it.
pub(super) struct Draft<F> {
    most: usize,
    write: Option<F>,
    /// The message, if it had to be written outside the ring.
    copy: Option<Vec<u8>>,
    pub(super) len: usize,
}

impl<F: FnOnce(&mut [u8]) -> usize> Draft<F> {
    pub(super) fn new(most: usize, write: F) -> Self {
        Self { most, write: Some(write), copy: None, len: 0 }
    }

    #[inline]
    fn write(&mut self, room: &mut [u8]) {
        if let Some(write) = self.write.take() {
            self.len = write(room);
            assert!(self.len <= self.most, "{} bytes were written in {}", self.len, self.most);
        }
    }
}

impl Endpoint {
    /// As [`Endpoint::send`], for a message that `write` puts in a buffer of `most` bytes, and whose
    /// length it returns. The buffer holds whatever the socket sent earlier. `write` runs once,
    /// when there is room, and other senders on the socket wait meanwhile.
    ///
    /// # Panics
    /// If `write` returns more than `most`.
    #[inline]
    pub fn send_in_place(
        &self,
        socket: impl AsFd,
        to: Option<SocketAddr>,
        most: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
        blocking: Blocking,
    ) -> Result<usize, SendError> {
        let (to, draft) = (to.map(Target::from), RefCell::new(Draft::new(most, write)));
        self.send_when_possible(socket, blocking, &|fd, checked| {
            self.attempt_in_place(fd, to, &mut draft.borrow_mut(), checked)
        })?;
        let len = draft.into_inner().len;
        self.yield_now_and_then(len);
        Ok(len)
    }

    #[inline]
    pub(super) fn attempt_in_place(
        &self,
        fd: BorrowedFd<'_>,
        to: Option<Target>,
        draft: &mut Draft<impl FnOnce(&mut [u8]) -> usize>,
        checked: Option<u128>,
    ) -> Result<Attempt, SendError> {
        if draft.write.is_none() && draft.copy.is_none() {
            // An older daemon has taken the socket over, and freed the pages that it was written to.
            return Err(SendError::Interrupted);
        }
        self.attempt_with(fd, to, draft.most, checked, |slot, port| {
            if self.supports(DaemonPage::PINS) && draft.copy.is_none() {
                return self.push_in_place(slot, port, draft);
            }
            // An older daemon may free the ring's pages while the message is being written.
            let copy = draft.copy.take().unwrap_or_else(|| {
                let mut copy = vec![0; draft.most];
                draft.write(&mut copy);
                copy
            });
            let parts = [IoSlice::new(&draft.copy.insert(copy)[..draft.len])];
            self.push_with_terms(slot, port, None, None, &parts, draft.len)
        })
    }

    #[inline]
    fn push_in_place(
        &self,
        slot: usize,
        port: u16,
        draft: &mut Draft<impl FnOnce(&mut [u8]) -> usize>,
    ) -> bool {
        let _pin = Pin::new(&self.client.send_head);
        let Some((head, tail)) = self.send_cursors().filter(|(head, _)| head.is_pinned()) else {
            return false;
        };
        let prefix = self.prefix((slot, port), None, None);
        let Some(mut space) = self.reserve(head, tail, prefix.bytes().len() + draft.most) else {
            return false;
        };
        let mut body = space.body();
        put(&mut body, prefix.bytes());
        draft.write(body);
        let next = space.finish(prefix.bytes().len() + draft.len);
        self.publish(head, next, Charges::of(slot, charge(draft.len)))
    }
}

/// Keeps a send ring's head pinned. Publishing a record unpins it too.
struct Pin<'a>(&'a AtomicU64);

impl<'a> Pin<'a> {
    #[inline]
    fn new(head: &'a AtomicU64) -> Self {
        head.fetch_or(Head::PINNED, SeqCst);
        Self(head)
    }
}

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        if Head(self.0.load(Relaxed)).is_pinned() {
            self.0.fetch_and(!Head::PINNED, SeqCst);
        }
    }
}
