//! Every form of receiving.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use libc::{
    MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC,
    MSG_WAITFORONE, SOL_SOCKET, c_int, c_uint, socklen_t, timespec,
};
use rds_client::ipc::{Item, Message};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::address::{self, Name};
use super::ancillary::Writer;
use super::generic_options::{SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD};
use super::state::{Flag, Word};
use super::{blocking, notices, total_len, vector, zero_copy};
use crate::Result;
use crate::abi::{
    MSG_CMSG_COMPAT, RDS_CMSG_INQ, RDS_CMSG_RDMA_DEST, RDS_CMSG_RXPATH_LATENCY, SOL_RDS,
};
use crate::registry::Socket;
use crate::user::{self, Batched, Buffer, Header, User};

/// Of the three intervals that Linux times, the one from arrival to `recvmsg`.
const TRACE_QUEUED: u8 = 2;

/// What one receive has produced, apart from bytes and their source.
#[derive(Clone, Copy)]
struct Delivery {
    /// The call's return value.
    len: usize,
    truncated: bool,
}

impl Delivery {
    const NOTHING: Self = Self { len: 0, truncated: false };

    /// For a message of `len` bytes.
    #[inline(always)]
    fn of(len: usize, copied: usize, flags: c_int) -> Self {
        Self { len: if flags & MSG_TRUNC == 0 { copied } else { len }, truncated: copied < len }
    }
}

#[inline]
pub fn read(socket: Socket<'_>, buffer: Buffer) -> Result<isize> {
    if buffer.len == 0 { Ok(0) } else { recv(socket, buffer, 0) }
}

pub fn readv(socket: Socket<'_>, parts: User<Buffer>, count: c_int, flags: c_int) -> Result<isize> {
    let parts = vector(parts, count as usize, Errno::INVAL)?;
    if total_len(parts) == 0 {
        Ok(0)
    } else {
        Ok(receive(socket, parts, flags, None, None)?.len as isize)
    }
}

#[inline]
pub fn recv(socket: Socket<'_>, buffer: Buffer, flags: c_int) -> Result<isize> {
    Ok(receive(socket, &[buffer], flags, None, None)?.len as isize)
}

#[inline]
pub fn recvfrom(
    socket: Socket<'_>,
    buffer: Buffer,
    flags: c_int,
    name: User<u8>,
    name_len: User<socklen_t>,
) -> Result<isize> {
    let mut source = Name::Absent;
    let delivery = receive(socket, &[buffer], flags, None, Some(&mut source))?;
    if !name.is_null() {
        source.write_to(name, name_len)?;
    }
    Ok(delivery.len as isize)
}

/// As [`recvfrom`], but an item that is no message goes to `notice`, and has no source.
#[inline]
pub fn recv_any(
    socket: Socket<'_>,
    buffer: Buffer,
    flags: c_int,
    notice: impl FnOnce(Item<'_>),
) -> Result<(isize, Name)> {
    if buffer.len != 0 && !buffer.is_valid() {
        return Err(Errno::FAULT);
    }
    let mut source = Name::Absent;
    let delivery = take(socket, flags, |item| match item {
        Item::Message(message) => {
            deliver(socket, message, &[buffer], flags, None, Some(&mut source))
        }
        _ => {
            notice(item);
            Ok(Delivery::NOTHING)
        }
    })?;
    Ok((delivery.len as isize, source))
}

/// A `struct msghdr`, and what is to be written back to it.
struct Answer<'call> {
    at: User<Header>,
    name: User<u8>,
    parts: &'call [Buffer],
    control: Writer,
    source: Name,
}

impl Answer<'_> {
    #[inline(always)]
    fn to(at: User<Header>) -> Result<Self> {
        let header = at.read()?;
        if !header.name.is_null() {
            user::length(header.name_len)?;
        }
        let parts = vector(header.buffers, header.buffer_count, Errno::MSGSIZE)?;
        let control = Writer::new(header.control, header.control_len);
        Ok(Self { at, name: header.name, parts, control, source: Name::Absent })
    }

    /// Fills the header in, and returns the call's value.
    #[inline(always)]
    fn finish(self, delivery: Delivery, flags: c_int) -> Result<isize> {
        let Self { at, name, control, source, .. } = self;
        if !name.is_null() {
            source.write_to(name, at.field(offset_of!(Header, name_len)))?;
        }
        let cut = if delivery.truncated { MSG_TRUNC } else { 0 };
        let control_cut = if control.truncated { MSG_CTRUNC } else { 0 };
        at.field(offset_of!(Header, flags)).write(flags & MSG_CMSG_CLOEXEC | cut | control_cut)?;
        at.field(offset_of!(Header, control_len)).write(control.used)?;
        Ok(delivery.len as isize)
    }
}

#[inline]
pub fn recvmsg(socket: Socket<'_>, at: User<Header>, flags: c_int) -> Result<isize> {
    if flags & MSG_CMSG_COMPAT != 0 {
        return Err(Errno::INVAL);
    }
    let mut answer = Answer::to(at)?;
    let Answer { parts, control, source, .. } = &mut answer;
    let mut received = receive(socket, parts, flags, Some(control), Some(source));
    // As in Linux, they come with a message or in place of `EAGAIN`, and end no wait.
    if socket.endpoint.options().cookies_waiting() != 0
        && flags & (MSG_OOB | MSG_ERRQUEUE) == 0
        && matches!((&received, &source), (Ok(_), Name::Of(_)) | (Err(Errno::AGAIN), _))
        && zero_copy::give_cookies(socket, control)?
    {
        received = received.or(Ok(Delivery::NOTHING));
    }
    answer.finish(received?, flags)
}

/// Fills up to `most` entries with the plain messages that are waiting, and returns how many. An
/// entry with a fault is left for [`recvmsg`] to report.
fn receive_batch(socket: Socket<'_>, mut entry: User<Batched>, most: usize, flags: c_int) -> usize {
    if flags & (MSG_PEEK | MSG_OOB | MSG_ERRQUEUE) != 0
        || socket.endpoint.options().cookies_waiting() != 0
    {
        return 0;
    }
    let mut fill = |message: Message<'_>| -> Result<()> {
        let mut answer = Answer::to(entry.cast())?;
        let Answer { parts, control, source, .. } = &mut answer;
        let delivery = deliver(socket, message, parts, flags, Some(control), Some(source))?;
        entry.set_len(answer.finish(delivery, flags)? as usize)?;
        entry = entry.at(1);
        Ok(())
    };
    socket.endpoint.receive_batch(socket, most, |message| fill(message).is_ok())
}

/// As in Linux, the timeout is looked at only after each message.
pub fn recvmmsg(
    socket: Socket<'_>,
    batch: User<Batched>,
    count: c_uint,
    mut flags: c_int,
    timeout: User<timespec>,
) -> Result<c_int> {
    let limit =
        if timeout.is_null() { None } else { Some((Instant::now(), duration(timeout.read()?)?)) };
    if flags & MSG_ERRQUEUE == 0
        && socket.get(Word::PendingError) != 0
        && let errno @ 1..4096 = socket.set(Word::PendingError, 0)
    {
        return Err(Errno::from_raw_os_error(errno as c_int));
    }
    let (mut received, mut left) = (0, None);
    while received < count as usize && left != Some(Duration::ZERO) {
        let entry = batch.at(received);
        let result =
            recvmsg(socket, entry.cast(), flags).and_then(|len| entry.set_len(len as usize));
        match result {
            Ok(()) => received += 1,
            Err(errno) if received == 0 => return Err(errno),
            Err(Errno::AGAIN | Errno::INTR) => break,
            Err(errno) => {
                socket.set(Word::PendingError, errno.raw_os_error() as u64);
                break;
            }
        }
        if flags & MSG_WAITFORONE != 0 {
            flags |= MSG_DONTWAIT;
        }
        left = limit.map(|(start, limit)| limit.saturating_sub(start.elapsed()));
        if received < count as usize && left != Some(Duration::ZERO) {
            received += receive_batch(socket, batch.at(received), count as usize - received, flags);
        }
    }
    if let Some(left) = left {
        timeout
            .write(timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() })?;
    }
    Ok(received as c_int)
}

fn duration(time: timespec) -> Result<Duration> {
    match (time.tv_sec, time.tv_nsec) {
        (seconds @ 0.., nanos @ 0..1_000_000_000) => {
            Ok(Duration::new(seconds as u64, nanos as u32))
        }
        _ => Err(Errno::INVAL),
    }
}

#[inline(always)]
fn receive(
    socket: Socket<'_>,
    parts: &[Buffer],
    flags: c_int,
    control: Option<&mut Writer>,
    source: Option<&mut Name>,
) -> Result<Delivery> {
    if let [part] = parts
        && flags & (MSG_PEEK | MSG_OOB | MSG_ERRQUEUE) == 0
        && (control.is_none() || !wants_annotations(socket))
        && let Some(buffer) = part.as_uninit()
        && let Some((len, from)) = socket.endpoint.receive_at_once_uninit(&socket, buffer)
    {
        if let Some(source) = source {
            *source = name_of(socket, from);
        }
        return Ok(Delivery::of(len, len.min(part.len), flags));
    }
    receive_anything(socket, parts, flags, control, source)
}

#[inline(never)]
fn receive_anything(
    socket: Socket<'_>,
    parts: &[Buffer],
    flags: c_int,
    control: Option<&mut Writer>,
    source: Option<&mut Name>,
) -> Result<Delivery> {
    if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
        return if flags & MSG_OOB != 0 { Ok(Delivery::NOTHING) } else { Err(Errno::AGAIN) };
    }
    if !parts.iter().all(|part| part.len == 0 || part.is_valid()) {
        check_buffers(socket, parts, flags)?;
    }
    take(
        socket,
        flags,
        #[inline(always)]
        |received| match received {
            Item::Message(message) => deliver(socket, message, parts, flags, control, source),
            _ => notices::write(socket, received, control).map(|()| Delivery::NOTHING),
        },
    )
}

/// Copies a message, and what goes with it, to the program.
#[inline(always)]
fn deliver(
    socket: Socket<'_>,
    message: Message<'_>,
    parts: &[Buffer],
    flags: c_int,
    control: Option<&mut Writer>,
    source: Option<&mut Name>,
) -> Result<Delivery> {
    let copied = scatter(message.payload, parts)?;
    if let Some(control) = control
        && (wants_annotations(socket) || message.cookie().is_some())
    {
        annotate(socket, message, flags, control)?;
    }
    if let Some(source) = source {
        *source = name_of(socket, message.source());
    }
    Ok(Delivery::of(message.payload.len(), copied, flags))
}

#[inline(always)]
fn wants_annotations(socket: Socket<'_>) -> bool {
    socket.get(Word::StampedSince) | socket.get(Word::Traces) != 0 || socket.has(Flag::ReportUnread)
}

/// The address of a peer, on the socket's own link if it is link-local.
#[inline(always)]
pub fn name_of(socket: Socket<'_>, from: SocketAddr) -> Name {
    Name::Of(address::scoped(from, || socket.get(Word::LocalScope)))
}

#[inline(always)]
fn take<R>(
    socket: Socket<'_>,
    flags: c_int,
    read: impl FnOnce(Item<'_>) -> Result<R>,
) -> Result<R> {
    let taken = socket.endpoint.receive_item(socket, blocking(flags), flags & MSG_PEEK != 0, read);
    taken.unwrap_or_else(|error| Err(socket.receive_failure(error)))
}

/// Copies the next message without consuming it, so that it stays queued if a pointer is bad.
#[cold]
fn check_buffers(socket: Socket<'_>, parts: &[Buffer], flags: c_int) -> Result<()> {
    take(socket, flags | MSG_PEEK, |received| match received {
        Item::Message(message) => scatter(message.payload, parts).map(drop),
        _ => Ok(()),
    })
}

#[inline(always)]
fn scatter(payload: &[u8], parts: &[Buffer]) -> Result<usize> {
    let mut rest = payload;
    for part in parts {
        let (now, later) = rest.split_at(part.len.min(rest.len()));
        part.start.write_bytes(now)?;
        rest = later;
    }
    Ok(payload.len() - rest.len())
}

/// Adds the message's cookie, and what the program has asked for of the timestamp, the latency trace
/// and the bytes still queued.
fn annotate(
    socket: Socket<'_>,
    message: Message<'_>,
    flags: c_int,
    control: &mut Writer,
) -> Result<()> {
    if let Some(cookie) = message.cookie() {
        control.put(SOL_RDS, RDS_CMSG_RDMA_DEST, cookie.0.as_bytes())?;
    }
    let arrived = message.arrived().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    if (1..=arrived.as_micros() as u64).contains(&socket.get(Word::StampedSince)) {
        let kind =
            if socket.has(Flag::NewTimestamps) { SO_TIMESTAMP_NEW } else { SO_TIMESTAMP_OLD };
        control.put(
            SOL_SOCKET,
            kind,
            [arrived.as_secs(), arrived.subsec_micros().into()].as_bytes(),
        )?;
    }
    let traces = socket.get(Word::Traces);
    if traces != 0 {
        let queued = message.arrived().elapsed().unwrap_or_default().as_nanos() as u64;
        let time = |index: usize| if traces.as_bytes()[index] == TRACE_QUEUED { queued } else { 0 };
        control.put(
            SOL_RDS,
            RDS_CMSG_RXPATH_LATENCY,
            [traces, time(1), time(2), time(3)].as_bytes(),
        )?;
    }
    if socket.has(Flag::ReportUnread) {
        let taken = if flags & MSG_PEEK == 0 { message.payload.len() } else { 0 };
        let left = socket.endpoint.unread_bytes().saturating_sub(taken) as c_int;
        control.put(SOL_RDS, RDS_CMSG_INQ, left.as_bytes())?;
    }
    Ok(())
}
