//! Options at `SOL_SOCKET`.
//!
//! Most mean nothing to RDS and only read back. The descriptor is a real socket, so the kernel
//! checks and keeps those. The rest are answered here, or copied to where they take effect.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use libc::{SOL_SOCKET, c_int, c_void, socklen_t};
use rds_client::control::Request;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::state::{Flag, Word};
use super::{ask, int_value, names, zero_copy};
use crate::abi::AF_RDS;
use crate::registry::Socket;
use crate::user::{self, Buffer, User};
use crate::{Result, errno};

const SO_RCVTIMEO_OLD: c_int = 20;
const SO_SNDTIMEO_OLD: c_int = 21;
pub const SO_TIMESTAMP_OLD: c_int = 29;
const SO_TIMESTAMPNS_OLD: c_int = 35;
pub const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPNS_NEW: c_int = 64;
const SO_TIMESTAMPING_NEW: c_int = 65;
const SO_RCVTIMEO_NEW: c_int = 66;
const SO_SNDTIMEO_NEW: c_int = 67;

/// Half of Linux's `SOCK_MIN_SNDBUF` and `SOCK_MIN_RCVBUF`.
const MIN_SEND_BUFFER: u32 = 2304;
const MIN_RECEIVE_BUFFER: u32 = 1152;

pub fn set(socket: Socket<'_>, option: c_int, value: Buffer) -> Result<()> {
    let page = socket.endpoint.options();
    match option {
        libc::SO_SNDBUF | libc::SO_RCVBUF => resize(socket, option, int_value(value)? as u32),
        libc::SO_SNDBUFFORCE | libc::SO_RCVBUFFORCE => {
            // The kernel judges the privilege, on a buffer that the descriptor does not use.
            forward(socket, libc::SO_RCVBUFFORCE, value)?;
            resize(socket, option, int_value(value)?.max(0) as u32)
        }
        SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW => {
            set_timeout(socket, option, value, &page.receive_timeout)
        }
        SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW => set_timeout(socket, option, value, &page.send_timeout),
        SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW | SO_TIMESTAMPNS_OLD | SO_TIMESTAMPNS_NEW
        | SO_TIMESTAMPING_NEW => {
            forward(socket, option, value)?;
            follow_timestamps(socket)
        }
        libc::SO_PEEK_OFF => int_value(value).and(Err(Errno::OPNOTSUPP)),
        libc::SO_ZEROCOPY => zero_copy::set_option(socket, value),
        // On the descriptor, a filter would drop the wake-ups.
        libc::SO_ATTACH_FILTER | libc::SO_ATTACH_BPF => {
            let len = if option == libc::SO_ATTACH_BPF { 4 } else { size_of::<libc::sock_fprog>() };
            int_value(value).and(if value.len == len { Ok(()) } else { Err(Errno::INVAL) })?;
            socket.set_flag(Flag::Filtered, true);
            Ok(())
        }
        libc::SO_DETACH_FILTER => {
            int_value(value)?;
            if socket.set_flag(Flag::Filtered, false) { Ok(()) } else { Err(Errno::NOENT) }
        }
        _ => forward(socket, option, value),
    }
}

pub fn get(socket: Socket<'_>, option: c_int, value: User<u8>, len: User<socklen_t>) -> Result<()> {
    let (room, page) = (user::length(len.read()?)?, socket.endpoint.daemon_page());
    let number = match option {
        libc::SO_DOMAIN => AF_RDS,
        libc::SO_TYPE => libc::SOCK_SEQPACKET,
        libc::SO_PROTOCOL => 0,
        libc::SO_ZEROCOPY => socket.has(Flag::ZeroCopy).into(),
        libc::SO_ERROR => socket.set(Word::PendingError, 0) as c_int,
        libc::SO_SNDBUF => (2 * page.send_buffer().load(Relaxed)) as c_int,
        libc::SO_RCVBUF => (2 * page.receive_buffer().load(Relaxed)) as c_int,
        libc::SO_PEEK_OFF => return Err(Errno::OPNOTSUPP),
        libc::SO_PEERNAME => {
            return names::peer(socket)?
                .encode(|raw| value.write_bytes(raw.get(..room).ok_or(Errno::INVAL)?));
        }
        _ => {
            return system_call(
                libc::SYS_getsockopt,
                socket,
                option,
                value.raw(),
                len.raw().addr(),
            );
        }
    };
    let bytes = &number.as_bytes()[..room.min(size_of::<c_int>())];
    value.write_bytes(bytes)?;
    len.write(bytes.len() as socklen_t)
}

fn resize(socket: Socket<'_>, option: c_int, size: u32) -> Result<()> {
    let request = match option {
        libc::SO_SNDBUF | libc::SO_SNDBUFFORCE => {
            Request::SetBuffers { send: Some(size.max(MIN_SEND_BUFFER)), receive: None }
        }
        _ => Request::SetBuffers { send: None, receive: Some(size.max(MIN_RECEIVE_BUFFER)) },
    };
    ask(socket, &request).map(drop)
}

fn set_timeout(socket: Socket<'_>, option: c_int, value: Buffer, nanos: &AtomicU64) -> Result<()> {
    forward(socket, option, value)?;
    let time: libc::timeval = value.start.cast().read()?;
    // A negative time gives up at once, and one too long to count never does.
    let timeout = u64::try_from(time.tv_sec).map_or(Duration::from_nanos(1), |seconds| {
        Duration::from_secs(seconds) + Duration::from_micros(time.tv_usec as u64)
    });
    nanos.store(timeout.as_nanos().try_into().unwrap_or(0), Relaxed);
    Ok(())
}

/// Linux's RDS answers all the timestamp options with microseconds, and stamps only what arrives
/// while one is on.
fn follow_timestamps(socket: Socket<'_>) -> Result<()> {
    let is_on = |option| {
        let (mut on, mut len): (c_int, socklen_t) = (0, size_of::<c_int>() as socklen_t);
        let (value, len) = ((&raw mut on).cast(), (&raw mut len).expose_provenance());
        system_call(libc::SYS_getsockopt, socket, option, value, len).is_ok() && on != 0
    };
    let new = is_on(SO_TIMESTAMP_NEW);
    socket.set_flag(Flag::NewTimestamps, new);
    if !(new || is_on(SO_TIMESTAMP_OLD) || is_on(SO_TIMESTAMPNS_OLD)) {
        socket.set(Word::StampedSince, 0);
    } else if socket.get(Word::StampedSince) == 0 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        socket.set(Word::StampedSince, (now.as_micros() as u64).max(1));
    }
    Ok(())
}

fn forward(socket: Socket<'_>, option: c_int, value: Buffer) -> Result<()> {
    system_call(libc::SYS_setsockopt, socket, option, value.start.raw(), value.len)
}

/// Goes around the library's own `getsockopt` and `setsockopt`.
fn system_call(
    number: libc::c_long,
    socket: Socket<'_>,
    option: c_int,
    value: *mut c_void,
    len: usize,
) -> Result<()> {
    let [fd, level, option] =
        [socket.as_fd().as_raw_fd(), SOL_SOCKET, option].map(libc::c_long::from);
    // SAFETY: the pointers are the program's for this very call, or to locals of the right size.
    match unsafe { libc::syscall(number, fd, level, option, value, len) } {
        0.. => Ok(()),
        _ => Err(Errno::from_raw_os_error(errno::get())),
    }
}
