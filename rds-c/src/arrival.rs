//! `rds_recv_any`, which gives notices as a struct in place of control messages.

use std::net::SocketAddr;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, c_int, socklen_t};
use rds_client::ipc::Item;
use rds_client::{Notice, PeerChange, UndeliveredCause};
use rds_posix::Result;
use rds_posix::cause::because;
use rds_posix::registry::Socket;
use rds_posix::socket::address::{Name, V6_LEN};
use rds_posix::socket::{completion, receive};
use rds_posix::user::{Buffer, Plain, User};
use rustix::io::Errno;

/// `enum rdsd_kind`.
#[derive(Clone, Copy)]
enum Kind {
    /// One that `rds-client` has and this file does not.
    Unknown = -1,
    Message = 0,
    NoSocket = 1,
    Expired = 2,
    ExpiredInDoubt = 3,
    PeerDown = 4,
    PeerUp = 5,
    PeerLostState = 6,
    Completed = 7,
    Uncongested = 8,
}

/// `struct rdsd_arrival`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Arrival {
    kind: c_int,
    status: c_int,
    value: u64,
    address_len: socklen_t,
    address: [u8; V6_LEN],
}

// SAFETY: it consists of integers.
unsafe impl Plain for Arrival {}

impl Arrival {
    #[inline]
    fn new(kind: Kind, address: Name) -> Self {
        let mut arrival = Self { kind: kind as c_int, ..Self::default() };
        address.encode(|raw| {
            arrival.address[..raw.len()].copy_from_slice(raw);
            arrival.address_len = raw.len() as socklen_t;
        });
        arrival
    }

    #[cold]
    fn of_notice(socket: Socket<'_>, item: Item<'_>) -> Self {
        let about = |kind, address: SocketAddr| Self::new(kind, receive::name_of(socket, address));
        let bare = |kind| Self::new(kind, Name::Absent);
        match item {
            Item::Notice(Notice::Undelivered { to, cause }) => about(undelivered(cause), to),
            Item::Notice(Notice::Peer { address, change }) => {
                about(peer(change), (address, 0).into())
            }
            Item::Notice(Notice::Completed { token, to, outcome }) => {
                let status = completion::status_of(outcome) as c_int;
                Self { value: token, status, ..about(Kind::Completed, to) }
            }
            Item::Status { token, status } => {
                Self { value: token, status: status as c_int, ..bare(Kind::Completed) }
            }
            Item::CongestionCleared(ports) => Self { value: ports, ..bare(Kind::Uncongested) },
            _ => bare(Kind::Unknown),
        }
    }
}

fn undelivered(cause: UndeliveredCause) -> Kind {
    match cause {
        UndeliveredCause::NoSocket => Kind::NoSocket,
        UndeliveredCause::Expired => Kind::Expired,
        UndeliveredCause::ExpiredInDoubt => Kind::ExpiredInDoubt,
        _ => Kind::Unknown,
    }
}

fn peer(change: PeerChange) -> Kind {
    match change {
        PeerChange::Down => Kind::PeerDown,
        PeerChange::Up => Kind::PeerUp,
        PeerChange::LostState => Kind::PeerLostState,
        _ => Kind::Unknown,
    }
}

#[inline]
pub fn receive(
    socket: Socket<'_>,
    buffer: Buffer,
    flags: c_int,
    arrival: User<Arrival>,
) -> Result<isize> {
    if flags & !(MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC) != 0 {
        return Err(because(
            Errno::OPNOTSUPP,
            "the flags are MSG_DONTWAIT, MSG_PEEK and MSG_TRUNC",
        ));
    }
    // A bad pointer has to be found before a message is taken.
    arrival.write(Arrival::new(Kind::Unknown, Name::Absent))?;
    let mut notice = None;
    let (len, source) = receive::recv_any(socket, buffer, flags, |item| {
        notice = Some(Arrival::of_notice(socket, item))
    })?;
    arrival.write(notice.unwrap_or_else(|| Arrival::new(Kind::Message, source)))?;
    Ok(len)
}
