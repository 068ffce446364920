//! An [`Endpoint`] that waits in tokio.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::in_place::Draft;
use super::rdma::Attachments;
use super::send::Attempt;
use super::{Blocking, Endpoint, Item, Received, RecvError, SendError};
use crate::Completion;

/// Tasks that share a socket share its write blocker, and there is none while the daemon is away.
/// So a waiting sender also tries again this often.
const RECHECK: Duration = Duration::from_millis(50);

/// Registers a descriptor with the current runtime.
#[allow(unsafe_code)]
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// An endpoint and its descriptor. Every call is safe to cancel.
#[derive(Debug)]
pub struct AsyncEndpoint {
    endpoint: Endpoint,
    fd: AsyncFd<OwnedFd>,
}

impl AsyncEndpoint {
    /// Registers the descriptor with the current runtime, which needs its I/O and time drivers.
    pub fn new(mut endpoint: Endpoint, fd: OwnedFd) -> io::Result<Self> {
        // A token that comes late costs a task one needless wake-up. Waiting would stop its thread.
        endpoint.waits_for_tokens = false;
        Ok(Self { endpoint, fd: watch(fd, Interest::READABLE | Interest::WRITABLE)? })
    }

    /// For the calls that never wait.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// As [`Endpoint::send`].
    pub async fn send(&self, to: Option<SocketAddr>, payload: &[u8]) -> Result<usize, SendError> {
        self.send_with(to, payload, None).await
    }

    /// As [`Endpoint::send_with`].
    pub async fn send_with(
        &self,
        to: Option<SocketAddr>,
        payload: &[u8],
        completion: Option<Completion>,
    ) -> Result<usize, SendError> {
        let (to, parts, len) = (to.map(Into::into), [IoSlice::new(payload)], payload.len());
        let attempt = |checked| {
            if completion.is_none() && self.endpoint.send_at_once(self, to, &parts, len).is_some() {
                return Ok(Attempt::Sent { filled: None });
            }
            self.endpoint.attempt(self.as_fd(), to, &parts, len, completion, checked)
        };
        self.send_when_possible(attempt).await.map(|()| len)
    }

    /// As [`Endpoint::send_attached`].
    pub async fn send_attached(
        &self,
        to: SocketAddr,
        payload: &[u8],
        attachments: Attachments<'_>,
    ) -> Result<usize, SendError> {
        let (to, parts) = (Some(to.into()), [IoSlice::new(payload)]);
        let attempt = |checked| {
            self.endpoint.attempt_attached(self.as_fd(), to, &parts, attachments, checked)
        };
        self.send_when_possible(attempt).await.map(|()| payload.len())
    }

    /// As [`Endpoint::send_in_place`].
    pub async fn send_in_place(
        &self,
        to: Option<SocketAddr>,
        most: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, SendError> {
        let (to, mut draft) = (to.map(Into::into), Draft::new(most, write));
        let attempt =
            |checked| self.endpoint.attempt_in_place(self.as_fd(), to, &mut draft, checked);
        self.send_when_possible(attempt).await.map(|()| draft.len)
    }

    async fn send_when_possible(
        &self,
        mut attempt: impl FnMut(Option<u128>) -> Result<Attempt, SendError>,
    ) -> Result<(), SendError> {
        tokio::task::consume_budget().await;
        let mut checked = None;
        loop {
            let seen = self.endpoint.send_progress().observe();
            match attempt(checked)? {
                Attempt::Sent { .. } => return Ok(()),
                Attempt::Refused(obstacle) => self.endpoint.await_clearing(self.as_fd(), obstacle),
                Attempt::Unchecked(target) => {
                    self.endpoint.check_route_quickly(self.as_fd(), target.ip())?;
                    checked = Some(target.bits);
                    continue;
                }
            }
            self.progress(seen).await;
        }
    }

    /// As [`Endpoint::flush`].
    pub async fn flush(&self) -> Result<(), SendError> {
        loop {
            let seen = self.endpoint.send_progress().observe();
            if self.endpoint.is_flushed() {
                return Ok(());
            }
            if self.endpoint.is_cut_off() {
                return Err(SendError::CutOff);
            }
            self.progress(seen).await;
        }
    }

    async fn progress(&self, seen: u32) {
        self.endpoint.block_writes_until_progress(self.as_fd(), seen);
        let blocked = self.endpoint.has_write_blocker();
        if blocked {
            if let Ok(Ok(mut ready)) = tokio::time::timeout(RECHECK, self.fd.writable()).await {
                ready.clear_ready();
            }
        } else if self.endpoint.send_progress().observe() == seen {
            tokio::time::sleep(RECHECK).await;
        }
    }

    /// As [`Endpoint::receive`].
    pub async fn receive<R>(
        &self,
        peek: bool,
        mut take: impl FnMut(Received<'_>) -> R,
    ) -> io::Result<R> {
        self.when_readable(|| self.endpoint.receive(self.as_fd(), Blocking::No, peek, &mut take))
            .await
    }

    /// As [`Endpoint::receive_item`].
    pub async fn receive_item<R>(
        &self,
        peek: bool,
        mut take: impl FnMut(Item<'_>) -> R,
    ) -> io::Result<R> {
        self.when_readable(|| {
            self.endpoint.receive_item(self.as_fd(), Blocking::No, peek, &mut take)
        })
        .await
    }

    async fn when_readable<R>(
        &self,
        mut receive: impl FnMut() -> Result<R, RecvError>,
    ) -> io::Result<R> {
        tokio::task::consume_budget().await;
        loop {
            match receive() {
                Err(RecvError::Empty) => self.fd.readable().await?.clear_ready(),
                result => return Ok(result?),
            }
        }
    }
}

impl AsFd for AsyncEndpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for AsyncEndpoint {
    fn drop(&mut self) {
        self.endpoint.announce_close(self.as_fd());
    }
}
