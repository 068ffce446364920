//! One listening socket.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use rds_proto::transport::ListenError;
use rds_proto::wire::TCP_PORT;
use rds_proto::{ConnKey, Time};
use socket2::Socket;

use crate::reserve::DescriptorReserve;
use crate::socket;

/// Linux lowers this to `net.core.somaxconn`.
pub(crate) const BACKLOG: usize = 4096;
/// How long requests stay in the backlog after descriptors or memory ran out.
const RETRY: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    pub(crate) local: IpAddr,
    pub(crate) socket: Socket,
    /// The backlog may hold requests. epoll says so only once.
    pub(crate) ready: bool,
    /// Set while `accept` is failing.
    pub(crate) retry_at: Option<Time>,
}

impl Listener {
    pub(crate) fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        let listen = || {
            let socket = socket::open(address)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG as i32)?;
            Ok(socket)
        };
        let socket = listen().map_err(|error| explain(address, &error))?;
        Ok(Self { local: address.ip(), socket, ready: false, retry_at: None })
    }

    pub(crate) fn is_due(&self, now: Time) -> bool {
        self.ready && self.retry_at.is_none_or(|at| at <= now)
    }

    /// Leaves the requests waiting: refusing one would lose what TCP has acknowledged on it.
    /// Returns whether this failure is the first of a series.
    pub(crate) fn back_off(&mut self, now: Time) -> bool {
        self.retry_at.replace(now + RETRY).is_none()
    }

    /// The next request. `None` with `ready` still set means that one was withdrawn.
    pub(crate) fn take(
        &mut self,
        reserve: &mut DescriptorReserve,
    ) -> io::Result<Option<(Socket, ConnKey, u16)>> {
        let accept = || self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let (socket, peer) = match reserve.open(accept) {
            Ok(accepted) => accepted,
            Err(error) => {
                return match error.kind() {
                    io::ErrorKind::WouldBlock => {
                        (self.ready, self.retry_at) = (false, None);
                        Ok(None)
                    }
                    io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted => Ok(None),
                    _ => Err(error),
                };
            }
        };
        self.retry_at = None;
        let ends = socket.local_addr()?.as_socket().zip(peer.as_socket());
        Ok(ends.map(|(local, peer)| {
            (socket, ConnKey { local: local.ip(), remote: peer.ip(), tos: 0 }, peer.port())
        }))
    }
}

fn explain(address: SocketAddr, error: &io::Error) -> ListenError {
    let prefix = format!("cannot listen on TCP {address}");
    match error.raw_os_error() {
        Some(libc::EADDRINUSE) => {
            let kernel = address.port() == TCP_PORT && Path::new("/sys/module/rds_tcp").exists();
            let advice = if kernel {
                "kernel RDS is the likely holder, as rds_tcp is loaded; unload it with `rmmod rds_tcp`"
            } else {
                "is another rdsd serving this address? `ss -ltnp` shows the holder"
            };
            ListenError::Fatal(format!("{prefix}: the port is in use; {advice}"))
        }
        Some(libc::EADDRNOTAVAIL | libc::ENODEV) => {
            ListenError::Absent(format!("{prefix}: no interface has that address"))
        }
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM) => {
            ListenError::Absent(format!("{prefix}: {error}"))
        }
        _ => ListenError::Fatal(format!("{prefix}: {error}")),
    }
}
