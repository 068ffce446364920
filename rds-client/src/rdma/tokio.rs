//! Regions and operations on the tokio socket.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use rds_ipc::rdma::Action;

use super::{
    Atomic, Cookie, Pending, Prepared, Region, RegionOptions, Remote, offering, with_cookie,
};
use crate::tokio::RdsSocket;

/// As on [`crate::RdsSocket`]. Awaiting a call starts its operation, and awaiting the [`Pending`] that
/// it gives ends it. The first use is one short exchange with the daemon, which is not `async`.
impl RdsSocket {
    /// As [`crate::RdsSocket::register`].
    pub fn register(&self, bytes: Vec<u8>) -> io::Result<Region> {
        self.register_with(bytes, RegionOptions::default())
    }

    /// As [`crate::RdsSocket::register_with`].
    pub fn register_with(&self, bytes: Vec<u8>, options: RegionOptions) -> io::Result<Region> {
        Region::new((self.inner.endpoint(), self.as_fd()), bytes, options)
    }

    /// As [`crate::RdsSocket::send_with_cookie`].
    pub async fn send_with_cookie(
        &self,
        message: &[u8],
        to: SocketAddr,
        cookie: Cookie,
    ) -> io::Result<usize> {
        Ok(self.inner.send_attached(to, message, offering(cookie)).await?)
    }

    /// As [`crate::RdsSocket::recv_with_cookie`].
    pub async fn recv_with_cookie(
        &self,
        buffer: &mut [u8],
    ) -> io::Result<(usize, SocketAddr, Option<Cookie>)> {
        loop {
            if let Some(result) =
                self.inner.receive(false, |found| with_cookie(found, buffer)).await?
            {
                return result;
            }
        }
    }

    /// As [`crate::RdsSocket::rdma_read`].
    pub async fn rdma_read(
        &self,
        from: Remote<'_>,
        buffer: Vec<u8>,
    ) -> io::Result<Pending<Vec<u8>>> {
        self.start(from, Action::Read(buffer.len()), Pending::read(buffer)).await
    }

    /// As [`crate::RdsSocket::rdma_write`].
    pub async fn rdma_write(&self, to: Remote<'_>, data: &[u8]) -> io::Result<Pending<()>> {
        self.start(to, Action::Write(&[IoSlice::new(data)]), Pending::write()).await
    }

    /// As [`crate::RdsSocket::rdma_atomic`].
    pub async fn rdma_atomic(&self, at: Remote<'_>, atomic: Atomic) -> io::Result<Pending<u64>> {
        self.start(at, Action::Atomic(atomic), Pending::atomic()).await
    }

    async fn start<T>(
        &self,
        remote: Remote<'_>,
        action: Action<'_>,
        pending: Pending<T>,
    ) -> io::Result<Pending<T>> {
        let sink = pending.sink();
        let prepared = Prepared::new((self.inner.endpoint(), self.as_fd()), remote, action, &sink)?;
        self.inner.send_attached(prepared.to, prepared.message, prepared.attachments()).await?;
        Ok(pending)
    }
}
