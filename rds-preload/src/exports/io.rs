//! Sending and receiving.

use libc::{c_int, c_uint, off_t, socklen_t, timespec};
use rds_posix::errno::{Returned, finish};
use rds_posix::registry::{self, Descriptor, Socket};
use rds_posix::socket::{ancillary, receive, send};
use rds_posix::user::{Batched, Buffer, Header, User};
use rds_posix::{Result, cancel};
use rustix::io::Errno;

use super::interpose;

/// Runs `call` on an RDS socket, and `next` on anything else.
#[inline(always)]
fn route<R: Returned>(
    fd: c_int,
    next: impl FnOnce() -> R,
    call: impl FnOnce(Socket<'_>) -> Result<R>,
) -> R {
    /// A separate function, so that other descriptors do not pay for its stack frame.
    #[inline(never)]
    fn on_socket<R: Returned>(
        descriptor: Descriptor,
        call: impl FnOnce(Socket<'_>) -> Result<R>,
    ) -> Option<R> {
        cancel::pthread_testcancel();
        descriptor.with(call).map(finish)
    }
    match registry::find(fd) {
        None => next(),
        Some(descriptor) => on_socket(descriptor, call).unwrap_or_else(next),
    }
}

/// Gives -1 if `len` is more than the buffer has, so that the call goes to libc's checked function,
/// which ends the program.
#[inline(always)]
fn if_it_fits(fd: c_int, len: usize, room: usize) -> c_int {
    if len <= room { fd } else { -1 }
}

/// Only the offset -1, "where the file is", has a meaning for a socket.
#[inline(always)]
fn if_unpositioned(fd: c_int, offset: off_t) -> c_int {
    if offset == -1 { fd } else { -1 }
}

fn message_flags(flags: c_int) -> c_int {
    if flags & libc::RWF_NOWAIT == 0 { 0 } else { libc::MSG_DONTWAIT }
}

/// The kernel would move the descriptor's wake-ups, not the socket's messages.
fn refuse_splice(from: c_int, to: c_int, next: impl FnOnce() -> isize) -> isize {
    let is_rds = |fd| registry::find(fd).and_then(Descriptor::verified).is_some();
    match (is_rds(from), is_rds(to)) {
        (false, false) => next(),
        (true, _) => finish(Err(Errno::INVAL)),
        (_, true) => finish(Err(Errno::OPNOTSUPP)),
    }
}

interpose! {
    fn write(fd: c_int, start: User<u8>, len: usize) -> isize = |next| {
        route(fd, next, move |socket| send::send(socket, Buffer { start, len }, 0))
    };
    fn writev(fd: c_int, parts: User<Buffer>, count: c_int) -> isize = |next| {
        route(fd, next, move |socket| send::writev(socket, parts, count, 0))
    };
    fn pwritev2(fd: c_int, parts: User<Buffer>, count: c_int, at: off_t, flags: c_int) -> isize = |next| {
        route(if_unpositioned(fd, at), next, move |socket| {
            send::writev(socket, parts, count, message_flags(flags))
        })
    };
    fn pwritev64v2(fd: c_int, parts: User<Buffer>, count: c_int, at: off_t, flags: c_int) -> isize = |next| {
        route(if_unpositioned(fd, at), next, move |socket| {
            send::writev(socket, parts, count, message_flags(flags))
        })
    };
    fn send(fd: c_int, start: User<u8>, len: usize, flags: c_int) -> isize = |next| {
        route(fd, next, move |socket| send::send(socket, Buffer { start, len }, flags))
    };
    fn sendto(
        fd: c_int, start: User<u8>, len: usize, flags: c_int, name: User<u8>, name_len: socklen_t
    ) -> isize = |next| {
        route(fd, next, move |socket| send::sendto(socket, Buffer { start, len }, flags, name, name_len))
    };
    fn sendmsg(fd: c_int, header: User<Header>, flags: c_int) -> isize = |next| {
        route(fd, next, move |socket| send::sendmsg(socket, header, flags))
    };
    fn sendmmsg(fd: c_int, batch: User<Batched>, count: c_uint, flags: c_int) -> c_int = |next| {
        route(fd, next, move |socket| send::sendmmsg(socket, batch, count, flags))
    };

    fn read(fd: c_int, start: User<u8>, len: usize) -> isize = |next| {
        route(fd, next, move |socket| receive::read(socket, Buffer { start, len }))
    };
    fn __read_chk(fd: c_int, start: User<u8>, len: usize, room: usize) -> isize = |next| {
        route(if_it_fits(fd, len, room), next, move |socket| receive::read(socket, Buffer { start, len }))
    };
    fn readv(fd: c_int, parts: User<Buffer>, count: c_int) -> isize = |next| {
        route(fd, next, move |socket| receive::readv(socket, parts, count, 0))
    };
    fn preadv2(fd: c_int, parts: User<Buffer>, count: c_int, at: off_t, flags: c_int) -> isize = |next| {
        route(if_unpositioned(fd, at), next, move |socket| {
            receive::readv(socket, parts, count, message_flags(flags))
        })
    };
    fn preadv64v2(fd: c_int, parts: User<Buffer>, count: c_int, at: off_t, flags: c_int) -> isize = |next| {
        route(if_unpositioned(fd, at), next, move |socket| {
            receive::readv(socket, parts, count, message_flags(flags))
        })
    };
    fn recv(fd: c_int, start: User<u8>, len: usize, flags: c_int) -> isize = |next| {
        route(fd, next, move |socket| receive::recv(socket, Buffer { start, len }, flags))
    };
    fn __recv_chk(fd: c_int, start: User<u8>, len: usize, room: usize, flags: c_int) -> isize = |next| {
        route(if_it_fits(fd, len, room), next, move |socket| {
            receive::recv(socket, Buffer { start, len }, flags)
        })
    };
    fn recvfrom(
        fd: c_int, start: User<u8>, len: usize, flags: c_int,
        name: User<u8>, name_len: User<socklen_t>
    ) -> isize = |next| {
        route(fd, next, move |socket| {
            receive::recvfrom(socket, Buffer { start, len }, flags, name, name_len)
        })
    };
    fn __recvfrom_chk(
        fd: c_int, start: User<u8>, len: usize, room: usize, flags: c_int,
        name: User<u8>, name_len: User<socklen_t>
    ) -> isize = |next| {
        route(if_it_fits(fd, len, room), next, move |socket| {
            receive::recvfrom(socket, Buffer { start, len }, flags, name, name_len)
        })
    };
    fn recvmsg(fd: c_int, header: User<Header>, flags: c_int) -> isize = |next| {
        let other = || {
            let len = next();
            if len >= 0 {
                ancillary::each_passed_descriptor(header, registry::examine);
            }
            len
        };
        route(fd, other, move |socket| receive::recvmsg(socket, header, flags))
    };
    fn recvmmsg(
        fd: c_int, batch: User<Batched>, count: c_uint, flags: c_int, timeout: User<timespec>
    ) -> c_int = |next| {
        let other = || {
            let received = next();
            for index in 0..received.max(0) as usize {
                ancillary::each_passed_descriptor(batch.at(index).cast(), registry::examine);
            }
            received
        };
        route(fd, other, move |socket| receive::recvmmsg(socket, batch, count, flags, timeout))
    };

    fn splice(
        from: c_int, from_at: User<off_t>, to: c_int, to_at: User<off_t>, len: usize, flags: c_uint
    ) -> isize = |next| refuse_splice(from, to, next);
    fn sendfile(to: c_int, from: c_int, at: User<off_t>, len: usize) -> isize =
        |next| refuse_splice(from, to, next);
    fn sendfile64(to: c_int, from: c_int, at: User<off_t>, len: usize) -> isize =
        |next| refuse_splice(from, to, next);
}
