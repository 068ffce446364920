//! Every form of sending.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_DONTWAIT, MSG_EOR, MSG_NOSIGNAL, MSG_ZEROCOPY, c_int, c_uint, socklen_t};
use rds_client::MAX_MESSAGE;
use rds_client::ipc::SendError;
use rustix::io::Errno;

use super::attachments::{self, Asked};
use super::state::Word;
use super::{address, blocking, names, total_len, vector};
use crate::Result;
use crate::abi::{MSG_CMSG_COMPAT, UIO_MAXIOV};
use crate::cause::because;
use crate::registry::Socket;
use crate::user::{self, Batched, Buffer, Header, User};

/// Flags for the kernel's own use, which it strips from a program's.
const INTERNAL: c_int = 0x1_0000 | 0x10_0000 | 0x800_0000;
/// Linux refuses `MSG_NOSIGNAL` and `MSG_EOR`, though both describe what RDS always does.
const HARMLESS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_EOR | MSG_CMSG_COMPAT | INTERNAL;

#[inline(always)]
pub fn send(socket: Socket<'_>, buffer: Buffer, flags: c_int) -> Result<isize> {
    transmit(socket, &[buffer], flags, &[], &[])
}

#[inline]
pub fn sendto(
    socket: Socket<'_>,
    buffer: Buffer,
    flags: c_int,
    name: User<u8>,
    name_len: socklen_t,
) -> Result<isize> {
    let name = if name.is_null() { &[] } else { address::import(name, name_len)? };
    transmit(socket, &[buffer], flags, name, &[])
}

pub fn writev(
    socket: Socket<'_>,
    parts: User<Buffer>,
    count: c_int,
    flags: c_int,
) -> Result<isize> {
    let parts = vector(parts, count as usize, Errno::INVAL)?;
    // Unlike `write`, this never reaches the socket when it has no bytes.
    if total_len(parts) == 0 { Ok(0) } else { transmit(socket, parts, flags, &[], &[]) }
}

#[inline]
pub fn sendmsg(socket: Socket<'_>, header: User<Header>, flags: c_int) -> Result<isize> {
    if flags & MSG_CMSG_COMPAT != 0 {
        return Err(Errno::INVAL);
    }
    let (parts, name, control) = unpack(header)?;
    transmit(socket, parts, flags, name, control)
}

/// The parts, the name and the control messages of a header.
#[inline(always)]
fn unpack<'call>(header: User<Header>) -> Result<(&'call [Buffer], &'call [u8], &'call [u8])> {
    let header = header.read()?;
    let name_len = if header.name.is_null() { 0 } else { user::length(header.name_len)? };
    let name = header.name.slice(name_len.min(address::MAX_LEN))?;
    let parts = vector(header.buffers, header.buffer_count, Errno::MSGSIZE)?;
    if header.control_len > c_int::MAX as usize {
        return Err(Errno::NOBUFS);
    }
    Ok((parts, name, header.control.slice(header.control_len)?))
}

pub fn sendmmsg(
    socket: Socket<'_>,
    batch: User<Batched>,
    count: c_uint,
    flags: c_int,
) -> Result<c_int> {
    let (count, mut sent) = (UIO_MAXIOV.min(count as usize), 0);
    while sent < count {
        let entry = batch.at(sent);
        if let Some(batched @ 1..) = send_batch(socket, entry, count - sent, flags) {
            sent += batched;
            continue;
        }
        match sendmsg(socket, entry.cast(), flags).and_then(|len| entry.set_len(len as usize)) {
            Ok(()) => sent += 1,
            Err(errno) if sent == 0 => return Err(errno),
            Err(_) => break,
        }
    }
    Ok(sent as c_int)
}

/// Queues some of the first entries, if they are plain and have the same name, and returns how
/// many. Whatever needs waiting for, or is wrong, is left for [`sendmsg`].
fn send_batch(
    socket: Socket<'_>,
    first: User<Batched>,
    most: usize,
    flags: c_int,
) -> Option<usize> {
    let plain = |index: usize| match unpack(first.at(index).cast()) {
        Ok((parts, name, [])) => Some((as_slices(parts)?, name)),
        _ => None,
    };
    if most < 2 || flags & (MSG_CMSG_COMPAT | !HARMLESS) != 0 {
        return None;
    }
    let (_, name) = plain(0)?;
    let alike = |index| plain(index).filter(|&(_, other)| other == name).map(|(parts, _)| parts);
    alike(1)?;
    let to = destination(socket, name).ok()?;
    let sent = socket.endpoint.send_batch(socket, to, (0..most).map_while(alike));
    for entry in (0..sent).map(|index| first.at(index)) {
        // These have all been read once already.
        let _ = unpack(entry.cast()).and_then(|(parts, ..)| entry.set_len(total_len(parts)));
    }
    Some(sent)
}

#[inline(always)]
fn destination(socket: Socket<'_>, name: &[u8]) -> Result<Option<SocketAddr>> {
    if name.is_empty() {
        return Ok(None);
    }
    let to = address::parse(name).map_err(|error| because(Errno::INVAL, error))?;
    names::check_link(socket, to, Word::LocalScope).map(|()| Some(to))
}

#[inline(always)]
fn transmit(
    socket: Socket<'_>,
    parts: &[Buffer],
    flags: c_int,
    name: &[u8],
    control: &[u8],
) -> Result<isize> {
    if flags & !(HARMLESS | MSG_ZEROCOPY) != 0 {
        return Err(because(Errno::OPNOTSUPP, "a flag has no meaning for an RDS send"));
    }
    let to = destination(socket, name)?;
    match as_slices(parts) {
        Some(parts) if flags & MSG_ZEROCOPY == 0 && control.is_empty() => {
            queue(socket, parts, flags, to)
        }
        _ => transmit_unusual(socket, parts, flags, to, control),
    }
}

#[inline(always)]
fn as_slices(parts: &[Buffer]) -> Option<&[IoSlice<'_>]> {
    // SAFETY: `IoSlice` is laid out as `iovec`, as `Buffer` is, and each part is valid.
    parts
        .iter()
        .all(Buffer::is_valid)
        .then(|| unsafe { slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) })
}

#[inline(always)]
fn queue(
    socket: Socket<'_>,
    parts: &[IoSlice<'_>],
    flags: c_int,
    to: Option<SocketAddr>,
) -> Result<isize> {
    match socket.endpoint.send(socket, to, parts, blocking(flags)) {
        Ok(len) => Ok(len as isize),
        Err(error) => Err(socket.send_failure(error)),
    }
}

/// A send with control messages, `MSG_ZEROCOPY` or a null pointer. What the endpoint would object
/// to takes precedence over those.
#[cold]
#[inline(never)]
fn transmit_unusual(
    socket: Socket<'_>,
    parts: &[Buffer],
    flags: c_int,
    to: Option<SocketAddr>,
    control: &[u8],
) -> Result<isize> {
    let endpoint = socket.endpoint;
    let refuse = |error| socket.send_failure(error);
    let from = endpoint.local_addr().ok_or_else(|| refuse(SendError::NotBound))?;
    let peer =
        to.or_else(|| endpoint.peer_addr()).ok_or_else(|| refuse(SendError::NoDestination))?;
    if from.is_ipv4() != peer.is_ipv4() {
        return Err(refuse(SendError::OtherFamily));
    }
    attachments::check_framing(control)?;
    let len = total_len(parts);
    let limit = MAX_MESSAGE.min(endpoint.daemon_page().send_buffer().load(Relaxed) as usize);
    if len > limit {
        return Err(refuse(SendError::TooLarge { len, limit }));
    }
    let asked = Asked::read(socket, control, flags)?;
    match as_slices(parts) {
        Some(parts) => asked.send(socket, parts, flags, peer),
        None if len == 0 => asked.send(socket, &[], flags, peer),
        None => queue_around_nulls(socket, parts, flags, peer, asked),
    }
}

/// An empty part may have a null pointer, which a slice may not.
#[inline(never)]
fn queue_around_nulls(
    socket: Socket<'_>,
    parts: &[Buffer],
    flags: c_int,
    to: SocketAddr,
    asked: Asked<'_>,
) -> Result<isize> {
    // On the stack, because a cancelled thread would not free a `Vec`.
    let mut slices = [MaybeUninit::<IoSlice<'_>>::uninit(); UIO_MAXIOV];
    let slices = &mut slices[..parts.len()];
    for (slice, part) in slices.iter_mut().zip(parts) {
        slice.write(IoSlice::new(part.start.slice(part.len)?));
    }
    // SAFETY: the loop has written each.
    let parts = unsafe { slice::from_raw_parts(slices.as_ptr().cast(), slices.len()) };
    asked.send(socket, parts, flags, to)
}
