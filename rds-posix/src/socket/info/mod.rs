//! The `RDS_INFO_*` and `RDS6_INFO_*` queries.

mod layout;
mod reasons;
mod rows;

use libc::{c_int, socklen_t};
use rustix::io::Errno;

use self::layout::{Subject, Width, row_len};
use crate::Result;
use crate::abi::*;
use crate::registry::Socket;
use crate::socket::dialect::Dialect;
use crate::user::{self, User};

/// Answers a query and returns the size of a row. With too little room, `len` says what is needed.
pub fn query(
    socket: Socket<'_>,
    option: c_int,
    value: User<u8>,
    len: User<socklen_t>,
) -> Result<c_int> {
    let room = user::length(len.read()?)?;
    let (subject, width) = match option {
        RDS_INFO_COUNTERS => (Subject::Counters, Width::V4),
        RDS_INFO_CONNECTIONS => (Subject::Connections, Width::V4),
        RDS6_INFO_CONNECTIONS => (Subject::Connections, Width::V6),
        RDS_INFO_SEND_MESSAGES => (Subject::Unsent, Width::V4),
        RDS6_INFO_SEND_MESSAGES => (Subject::Unsent, Width::V6),
        RDS_INFO_RETRANS_MESSAGES => (Subject::Unacknowledged, Width::V4),
        RDS6_INFO_RETRANS_MESSAGES => (Subject::Unacknowledged, Width::V6),
        RDS_INFO_RECV_MESSAGES => (Subject::Unread, Width::V4),
        RDS6_INFO_RECV_MESSAGES => (Subject::Unread, Width::V6),
        RDS_INFO_SOCKETS => (Subject::Sockets, Width::V4),
        RDS6_INFO_SOCKETS => (Subject::Sockets, Width::V6),
        RDS_INFO_TCP_SOCKETS => (Subject::TcpLinks, Width::V4),
        RDS6_INFO_TCP_SOCKETS => (Subject::TcpLinks, Width::V6),
        RDS_INFO_IB_CONNECTIONS => (Subject::QueuePairs, Width::V4),
        RDS6_INFO_IB_CONNECTIONS => (Subject::QueuePairs, Width::V6),
        RDS_INFO_CONN_PATHS => (Subject::Paths, Width::V4),
        RDS6_INFO_CONN_PATHS => (Subject::Paths, Width::V6),
        _ => return Err(Errno::NOPROTOOPT),
    };
    if room > 0 && value.is_null() {
        return Err(Errno::FAULT);
    }
    let dialect = Dialect::of_this_program()?;
    let queues = matches!(subject, Subject::Unsent | Subject::Unacknowledged | Subject::Unread);
    let bytes = rows::encode(&super::report(socket, queues)?, subject, width, dialect);
    len.write(bytes.len() as socklen_t)?;
    if bytes.len() > room {
        return Err(Errno::NOSPC);
    }
    value.write_bytes(&bytes).map(|()| row_len(subject, width, dialect) as c_int)
}
