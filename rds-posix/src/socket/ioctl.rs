//! The ioctls that the descriptor would answer wrongly. It serves the others itself.

use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rds_client::RecvError;
use rds_client::ipc::{Blocking, Item};
use rustix::io::Errno;

use super::dialect::Dialect;
use super::names;
use crate::Result;
use crate::abi::{RDS_TRANS_IB, RDS_TRANS_IWARP, RDS_TRANS_TCP, SIOCRDSGETTOS, SIOCRDSSETTOS};
use crate::registry::Socket;
use crate::user::User;

const FIONREAD: u32 = libc::FIONREAD as u32;
const SIOCOUTQ: u32 = libc::TIOCOUTQ as u32;
const SIOCATMARK: u32 = 0x8905;

pub type Handler = fn(Socket<'_>, User<u8>) -> Result<()>;

#[inline]
pub fn handler(request: u32) -> Option<Handler> {
    Some(match request {
        SIOCRDSSETTOS => set_tos,
        SIOCRDSGETTOS => get_tos,
        FIONREAD => |socket, len| len.cast().write(next_len(socket)?),
        SIOCOUTQ | SIOCATMARK => |_, _| Err(Errno::NOTTY),
        _ => return None,
    })
}

fn set_tos(socket: Socket<'_>, asked: User<u8>) -> Result<()> {
    let (asked, tos) = (asked.read()?, &socket.endpoint.options().tos);
    let transport = names::transport(socket);
    // Oracle's kernel takes it on loopback and before `bind` too.
    if !matches!(transport, RDS_TRANS_IB | RDS_TRANS_IWARP | RDS_TRANS_TCP)
        && Dialect::of_this_program()? == Dialect::Linux
    {
        return Err(Errno::NOTTY);
    }
    if socket.endpoint.has_sent() {
        return Err(Errno::INVAL);
    }
    // Linux takes only one nonzero value, but over TCP it stores none, and so takes any number.
    if transport == RDS_TRANS_TCP {
        tos.store(asked.into(), Relaxed);
        return Ok(());
    }
    tos.compare_exchange(0, asked.into(), Relaxed, Relaxed).map(drop).map_err(|_| Errno::INVAL)
}

/// Over TCP it is zero, as in Linux, although the value that was set chooses the lane.
fn get_tos(socket: Socket<'_>, tos: User<u8>) -> Result<()> {
    let is_tcp = names::transport(socket) == RDS_TRANS_TCP;
    tos.write(if is_tcp { 0 } else { socket.endpoint.options().tos.load(Relaxed) as u8 })
}

/// The size of the next message, as UDP gives it.
fn next_len(socket: Socket<'_>) -> Result<c_int> {
    let measure = |next: Item<'_>| match next {
        Item::Message(message) => message.payload.len() as c_int,
        _ => 0,
    };
    match socket.endpoint.receive_item(socket, Blocking::No, true, measure) {
        Err(RecvError::Empty) => Ok(0),
        result => result.map_err(|error| Errno::from_raw_os_error(error.errno())),
    }
}
