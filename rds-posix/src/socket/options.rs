//! `setsockopt` and `getsockopt`, which go by the option's level.

use libc::{SOL_SOCKET, c_int, socklen_t};
use rustix::io::Errno;

use super::{generic_options, rds_options};
use crate::Result;
use crate::abi::SOL_RDS;
use crate::cause::because;
use crate::registry::Socket;
use crate::user::{self, Buffer, User};

pub fn set(
    socket: Socket<'_>,
    level: c_int,
    option: c_int,
    start: User<u8>,
    len: socklen_t,
) -> Result<()> {
    let value = Buffer { start, len: user::length(len)? };
    match level {
        SOL_SOCKET => generic_options::set(socket, option, value),
        SOL_RDS => rds_options::set(socket, option, value),
        _ => Err(unknown_level(level)),
    }
}

/// Returns what the call does: zero, or for a query the size of a row.
pub fn get(
    socket: Socket<'_>,
    level: c_int,
    option: c_int,
    value: User<u8>,
    len: User<socklen_t>,
) -> Result<c_int> {
    match level {
        SOL_SOCKET => generic_options::get(socket, option, value, len).map(|()| 0),
        SOL_RDS => rds_options::get(socket, option, value, len),
        _ => Err(unknown_level(level)),
    }
}

fn unknown_level(level: c_int) -> Errno {
    because(Errno::NOPROTOOPT, format_args!("level {level} is neither SOL_SOCKET nor SOL_RDS"))
}
