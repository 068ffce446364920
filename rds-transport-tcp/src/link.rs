//! One TCP connection, and the events that have been reported for it.
//!
//! epoll is edge-triggered and a short read or write counts as having reached the edge, which
//! saves a system call. The cases where that is untrue queue their own event.

use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use nix::sys::epoll::EpollFlags;
use rds_proto::transport::{Event, Greeting, LinkId, LinkInfo};
use rds_proto::{DropReason, Failure};
use socket2::Socket;

use crate::socket;
use crate::zero_copy::SplicePipe;

const MAX_SLICES: usize = libc::UIO_MAXIOV as usize;
const PEER_CLOSED: &str = "the peer closed the connection";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Dialling,
    /// Taken from a listener, and not yet in the epoll set.
    Offered,
    Open,
}

pub(crate) struct Link {
    pub(crate) id: LinkId,
    pub(crate) socket: Socket,
    pub(crate) phase: Phase,
    pub(crate) remote: SocketAddr,
    failure: Option<Failure>,
    /// `Readable` was given, and no read has come up short since.
    readable: bool,
    /// A write came up short, and `Writable` is owed.
    blocked: bool,
    /// The peer has sent urgent data, at which reads stop early.
    urgent: bool,
    half_closed: bool,
}

impl Link {
    pub(crate) fn new(id: LinkId, socket: Socket, remote: SocketAddr, phase: Phase) -> Self {
        Self {
            id,
            socket,
            phase,
            remote,
            failure: None,
            readable: false,
            blocked: false,
            urgent: false,
            half_closed: false,
        }
    }

    pub(crate) fn establish(&mut self, events: &mut Vec<Event>) {
        self.phase = Phase::Open;
        events.push(Event::Established { link: self.id, greeting: Greeting::Unknown });
    }

    pub(crate) fn handle(&mut self, flags: EpollFlags, events: &mut Vec<Event>) {
        let ended =
            flags.intersects(EpollFlags::EPOLLERR | EpollFlags::EPOLLHUP | EpollFlags::EPOLLRDHUP);
        let error = if ended { self.socket.take_error().unwrap_or_else(Some) } else { None };
        if self.phase == Phase::Dialling {
            match &error {
                _ if self.failure.is_some() => return,
                // These two mean that the handshake did finish, so there may be bytes to read.
                Some(error)
                    if !matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) =>
                {
                    self.fail(connect_failure(self.remote, error), events);
                    return;
                }
                _ => self.establish(events),
            }
        }
        self.urgent |= flags.contains(EpollFlags::EPOLLPRI);
        if ended || flags.intersects(EpollFlags::EPOLLIN | EpollFlags::EPOLLPRI) {
            self.announce_readable(events);
        }
        if ended {
            self.fail(close_failure(error), events);
        } else if self.blocked && flags.contains(EpollFlags::EPOLLOUT) {
            self.blocked = false;
            events.push(Event::Writable(self.id));
        }
    }

    pub(crate) fn write(
        &mut self,
        bytes: &[IoSlice<'_>],
        pipe: Option<&mut SplicePipe>,
        events: &mut Vec<Event>,
    ) -> Result<usize, Failure> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if self.half_closed {
            return Ok(0);
        }
        let offered = &bytes[..bytes.len().min(MAX_SLICES)];
        let sent = match (self.phase, pipe) {
            (Phase::Open, Some(pipe)) => pipe.send(&self.socket, offered),
            (Phase::Open, None) => {
                self.socket.send_vectored_with_flags(offered, libc::MSG_NOSIGNAL)
            }
            (Phase::Dialling | Phase::Offered, _) => Ok(0),
        };
        let sent = match sent {
            Ok(sent) => sent,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(error) => {
                self.announce_readable(events);
                return Err(self.fail(DropReason::TcpSendFail.with(error), events));
            }
        };
        if sent < offered.iter().map(|slice| slice.len()).sum() {
            self.blocked = true;
        } else if offered.len() < bytes.len() {
            events.push(Event::Writable(self.id));
        }
        Ok(sent)
    }

    pub(crate) fn read(
        &mut self,
        into: &mut [u8],
        events: &mut Vec<Event>,
    ) -> Result<usize, Failure> {
        if into.is_empty() {
            return Ok(0);
        }
        // The handshake may have finished since the last poll, and bytes followed it.
        if self.phase == Phase::Dialling && socket::unread(&self.socket).unwrap_or(0) == 0 {
            return self.failure.clone().map_or(Ok(0), Err);
        }
        match (&self.socket).read(into) {
            Ok(0) => Err(self.fail(close_failure(None), events)),
            Ok(count) => {
                if count < into.len() {
                    self.readable = false;
                    // epoll has already reported the close, or the bytes after the urgent mark, and
                    // will not do so again.
                    if self.failure.is_some() || self.urgent {
                        self.announce_readable(events);
                    }
                }
                Ok(count)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                self.failure.clone().map_or(Ok(0), Err)
            }
            Err(error) => Err(self.fail(close_failure(Some(error)), events)),
        }
    }

    pub(crate) fn in_flight(&self) -> Option<usize> {
        Some(socket::unacknowledged(&self.socket)?.saturating_sub(self.half_closed.into()))
    }

    /// An unmarked link still works, so a failure is not worth a drop.
    pub(crate) fn set_tos(&self, tos: u8) {
        let _ = socket::set_tos(&self.socket, self.remote, tos);
    }

    pub(crate) fn half_close(&mut self) {
        if self.phase != Phase::Dialling {
            self.half_closed |= self.socket.shutdown(Shutdown::Write).is_ok();
        }
    }

    pub(crate) fn seal(&mut self) {
        // Without the filter, the only loss is of bytes that arrive between the last read and
        // the close, and nothing better can be done about those.
        let _ = socket::drop_all_packets(&self.socket);
        // A socket that drops every packet cannot finish an orderly close, so it ends with a reset.
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    pub(crate) fn info(&self) -> Option<LinkInfo> {
        let local = self.socket.local_addr().ok()?.as_socket()?;
        (self.phase == Phase::Open).then_some(LinkInfo::Tcp { local, remote: self.remote })
    }

    fn announce_readable(&mut self, events: &mut Vec<Event>) {
        if !std::mem::replace(&mut self.readable, true) {
            events.push(Event::Readable(self.id));
        }
    }

    /// Records and announces the first cause, and returns it.
    fn fail(&mut self, failure: Failure, events: &mut Vec<Event>) -> Failure {
        let first = self.failure.get_or_insert_with(|| {
            events.push(Event::Failed { link: self.id, failure: failure.clone() });
            failure
        });
        first.clone()
    }
}

pub(crate) fn connect_failure(remote: SocketAddr, error: &io::Error) -> Failure {
    DropReason::ConnConnectFail.with(format_args!("connect to {remote}: {error}"))
}

fn close_failure(error: Option<io::Error>) -> Failure {
    match error {
        Some(error) => DropReason::TcpStateClose.with(error),
        None => DropReason::TcpStateClose.with(PEER_CLOSED),
    }
}
