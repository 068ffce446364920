//! Sockets in plain mode. A task in the daemon, the **proxy**, works their queues for the client.
//! It is woken directly, so it needs neither tokens nor a doorbell.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_proto::Time;

use super::Sockets;
use super::socket::Socket;
use crate::table::SocketId;

/// For this long after a proxy has had work, more is expected.
const ACTIVE_TIME: Duration = Duration::from_millis(5);

impl Socket {
    /// Whether it was made for plain mode. Its client never gets its files.
    pub(crate) fn is_plain(&self) -> bool {
        self.page.plain.load(Relaxed) != 0
    }

    /// Whether a proxy has it now.
    #[inline]
    pub(super) fn has_proxy(&self) -> bool {
        self.signals.proxy.is_some()
    }
}

impl Sockets {
    /// Gives a socket to the proxy that `waker` wakes.
    pub(crate) fn attach_proxy(&mut self, id: SocketId, waker: Waker) {
        let socket = &mut self.rows[id];
        socket.page.plain.store(1, SeqCst);
        socket.signals.proxy = Some(waker);
    }

    /// The same for one that an earlier proxy had. Returns its address.
    pub(crate) fn reattach_proxy(
        &mut self,
        id: SocketId,
        waker: Waker,
    ) -> Result<SocketAddr, Refusal> {
        let socket = &self.rows[id];
        // A proxy trusts the socket's files, so they must be ones that no client has had.
        let Some(address) = socket.address.filter(|_| socket.is_plain()) else {
            return Err(RefusalCode::Invalid.because("that socket is not in plain mode"));
        };
        if socket.has_proxy() {
            return Err(RefusalCode::WouldBlock.because("another connection has that socket"));
        }
        self.attach_proxy(id, waker);
        Ok(address)
    }

    /// The socket stays open for as long as its client holds the descriptor.
    pub(crate) fn detach_proxy(&mut self, id: SocketId, now: Time) {
        self.rows[id].signals.proxy = None;
        self.reaper.expect_close(id, now);
    }

    /// What a proxy does in place of ringing the doorbell.
    pub(crate) fn watch_for_proxy(&mut self, id: SocketId, now: Time) {
        self.proxies_active_until = now + ACTIVE_TIME;
        self.watch(id, now);
    }

    #[inline]
    pub(super) fn wake_proxy(&mut self, id: SocketId, now: Time) {
        if let Some(waker) = &self.rows[id].signals.proxy {
            waker.wake_by_ref();
            self.proxies_active_until = now + ACTIVE_TIME;
        }
    }

    #[inline]
    pub(crate) fn has_active_proxies(&self, now: Time) -> bool {
        now < self.proxies_active_until
    }
}
