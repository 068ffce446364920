//! Regions and operations on the blocking socket.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use rds_ipc::rdma::Action;

use super::{
    Atomic, Cookie, Pending, Prepared, Region, RegionOptions, Remote, offering, with_cookie,
};
use crate::RdsSocket;

/// The first registration or operation starts a thread. An older daemon gives `Unsupported`.
impl RdsSocket {
    /// Makes a region of up to [`MAX_REGION`](super::MAX_REGION) bytes.
    pub fn register(&self, bytes: Vec<u8>) -> io::Result<Region> {
        self.register_with(bytes, RegionOptions::default())
    }

    /// The same, with options.
    pub fn register_with(&self, bytes: Vec<u8>, options: RegionOptions) -> io::Result<Region> {
        Region::new((self.endpoint(), self.as_fd()), bytes, options)
    }

    /// Queues a message with a cookie beside it.
    pub fn send_with_cookie(
        &self,
        message: &[u8],
        to: SocketAddr,
        cookie: Cookie,
    ) -> io::Result<usize> {
        let parts = [IoSlice::new(message)];
        Ok(self.endpoint().send_attached(
            self,
            Some(to),
            &parts,
            offering(cookie),
            self.blocking(),
        )?)
    }

    /// As [`recv_from`](Self::recv_from), with the message's cookie if it has one.
    pub fn recv_with_cookie(
        &self,
        buffer: &mut [u8],
    ) -> io::Result<(usize, SocketAddr, Option<Cookie>)> {
        loop {
            let take = |found: rds_ipc::Received<'_>| with_cookie(found, buffer);
            if let Some(result) = self.endpoint().receive(self, self.blocking(), false, take)? {
                return result;
            }
        }
    }

    /// Starts to fill all of `buffer`, up to 1 MiB, from a peer's region. It waits as a send does,
    /// and while too many operations are in flight.
    pub fn rdma_read(&self, from: Remote<'_>, buffer: Vec<u8>) -> io::Result<Pending<Vec<u8>>> {
        self.start(from, Action::Read(buffer.len()), Pending::read(buffer))
    }

    /// Starts to write up to 1 MiB there, likewise.
    pub fn rdma_write(&self, to: Remote<'_>, data: &[u8]) -> io::Result<Pending<()>> {
        self.start(to, Action::Write(&[IoSlice::new(data)]), Pending::write())
    }

    /// Starts to change an aligned word there, likewise. The result is its old value.
    pub fn rdma_atomic(&self, at: Remote<'_>, atomic: Atomic) -> io::Result<Pending<u64>> {
        self.start(at, Action::Atomic(atomic), Pending::atomic())
    }

    fn start<T>(
        &self,
        remote: Remote<'_>,
        action: Action<'_>,
        pending: Pending<T>,
    ) -> io::Result<Pending<T>> {
        let sink = pending.sink();
        let prepared = Prepared::new((self.endpoint(), self.as_fd()), remote, action, &sink)?;
        let (to, parts) = (Some(prepared.to), [IoSlice::new(prepared.message)]);
        self.endpoint().send_attached(self, to, &parts, prepared.attachments(), self.blocking())?;
        Ok(pending)
    }
}
