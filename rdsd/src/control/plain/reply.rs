//! What a proxy tells its client, beyond the released [`Reply`].

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::control::{Refusal, Reply};
use rds_ipc::{Blocked, Proxy};
use serde::Serialize;

use super::session::Session;

/// The largest window. It keeps a stream flowing, and is about what a Unix socket buffers anyway.
const MAX_WINDOW: u64 = 256 << 10;

/// The limits that the client of a resumable socket keeps to.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Limits {
    /// It writes no message while this many bytes of its frames are unconfirmed.
    pub(super) window: u64,
    max_message: usize,
}

impl Limits {
    pub(super) fn of(proxy: &Proxy) -> Self {
        let send_buffer = proxy.endpoint().daemon_page().send_buffer().load(Relaxed);
        Self { window: send_buffer.min(MAX_WINDOW), max_message: proxy.max_message() }
    }
}

/// A [`Reply`], and what it is about.
#[derive(Debug, Serialize)]
pub(super) struct Answer {
    #[serde(flatten)]
    reply: Reply,
    #[serde(skip_serializing_if = "Option::is_none")]
    frame: Option<u64>,
    /// The destination of a message that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<SocketAddr>,
    #[serde(flatten)]
    limits: Option<Limits>,
}

impl Answer {
    pub(super) fn bound(session: &Session) -> Self {
        Self::success(session, Reply::Bound { address: session.address }, None)
    }

    /// For the frame with this number, which was a message if it has a destination.
    pub(super) fn to_frame(
        session: &Session,
        frame: u64,
        to: Option<SocketAddr>,
        outcome: Result<(), Refusal>,
    ) -> Self {
        match outcome {
            Ok(()) => Self::success(session, Reply::Done, Some(frame)),
            Err(refusal) => Self { frame: Some(frame), to, ..Self::fatal(refusal) },
        }
    }

    /// The last frame of a connection.
    pub(super) fn fatal(refusal: Refusal) -> Self {
        Self { reply: Reply::Refused(refusal), frame: None, to: None, limits: None }
    }

    fn success(session: &Session, reply: Reply, frame: Option<u64>) -> Self {
        let limits = session.is_resumable.then(|| Limits::of(&session.proxy.borrow()));
        Self { reply, frame: frame.filter(|_| session.is_resumable), to: None, limits }
    }
}

/// What comes unasked, and is not in the socket's queue.
#[derive(Debug, Serialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub(super) enum News {
    Blocked(Scope),
    Unblocked(Scope),
    /// Every message up to this frame is acknowledged or discarded.
    Flushed {
        frame: u64,
    },
}

/// One port, one host, or everything.
#[derive(Debug, Serialize)]
pub(super) struct Scope {
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
}

impl From<Blocked> for Scope {
    fn from(blocked: Blocked) -> Self {
        match blocked {
            Blocked::Port(to) => Self { address: Some(to.ip()), port: Some(to.port()) },
            Blocked::Host(ip) => Self { address: Some(ip), port: None },
            Blocked::Socket => Self { address: None, port: None },
        }
    }
}
