//! The functions of `rdsd.h`, in its order.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_char, c_int, c_uint, c_ulong, socklen_t, timespec};
use rds_posix::abi::{AF_RDS, SIOCRDSGETTOS, SIOCRDSSETTOS};
use rds_posix::cause::because;
use rds_posix::socket::{ioctl, names, open, options, receive, send};
use rds_posix::user::{Batched, Buffer, Header, User};
use rds_posix::{cancel, descriptors, registry};
use rustix::io::Errno;

use crate::arrival::{self, Arrival};
use crate::call::{self, control, from_libc, transfer};
use crate::{lane, last_error};

unsafe extern "C-unwind" {
    /// Declared here because a cancelled thread unwinds out of it.
    fn close(fd: c_int) -> c_int;
}

/// Exports functions whose bodies give a `Result`.
macro_rules! export {
    ($(fn $name:ident($($arg:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($arg: $kind),*) -> $result {
            call::finish(stringify!($name), $body)
        }
    )*};
}

export! {
    fn rds_socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        last_error::watch();
        match domain {
            AF_RDS => cancel::uncancellable(|| open::socket(kind, protocol, Errno::NETDOWN)),
            _ => Err(because(Errno::AFNOSUPPORT, "the domain must be AF_RDS")),
        }
    }
    fn rds_close(fd: c_int) -> c_int {
        // SAFETY: the descriptor is the program's to close.
        let next = || unsafe { close(fd) };
        match registry::known(fd) {
            Some(descriptor) => descriptors::close(descriptor, next),
            None => from_libc(next()),
        }
    }
    fn rds_dup(fd: c_int) -> c_int {
        last_error::watch();
        // SAFETY: it takes no pointer.
        from_libc(descriptors::duplicate(fd, || unsafe { libc::dup(fd) }))
    }
    fn rds_dup2(fd: c_int, target: c_int) -> c_int {
        last_error::watch();
        // SAFETY: the target is the program's to replace.
        from_libc(descriptors::duplicate_onto(fd, target, || unsafe { libc::dup2(fd, target) }))
    }

    fn rds_bind(fd: c_int, name: User<u8>, len: socklen_t) -> c_int {
        control(fd, |socket| names::bind(socket, name, len).map(|()| 0))
    }
    fn rds_connect(fd: c_int, name: User<u8>, len: socklen_t) -> c_int {
        control(fd, |socket| names::connect(socket, name, len).map(|()| 0))
    }
    fn rds_getsockname(fd: c_int, name: User<u8>, len: User<socklen_t>) -> c_int {
        control(fd, |socket| names::local(socket).write_to(name, len).map(|()| 0))
    }
    fn rds_getpeername(fd: c_int, name: User<u8>, len: User<socklen_t>) -> c_int {
        control(fd, |socket| names::peer(socket)?.write_to(name, len).map(|()| 0))
    }

    fn rds_send(fd: c_int, start: User<u8>, len: usize, flags: c_int) -> isize {
        transfer(fd, move |socket| send::send(socket, Buffer { start, len }, flags))
    }
    fn rds_sendto(
        fd: c_int, start: User<u8>, len: usize, flags: c_int, name: User<u8>, name_len: socklen_t
    ) -> isize {
        transfer(fd, move |socket| send::sendto(socket, Buffer { start, len }, flags, name, name_len))
    }
    fn rds_sendmsg(fd: c_int, header: User<Header>, flags: c_int) -> isize {
        transfer(fd, move |socket| send::sendmsg(socket, header, flags))
    }
    fn rds_sendmmsg(fd: c_int, batch: User<Batched>, count: c_uint, flags: c_int) -> c_int {
        transfer(fd, move |socket| send::sendmmsg(socket, batch, count, flags))
    }
    fn rds_flush(fd: c_int) -> c_int {
        transfer(fd, |socket| {
            let nanos = socket.endpoint.options().send_timeout.load(Relaxed);
            let flushed = socket.endpoint.flush((nanos != 0).then(|| Duration::from_nanos(nanos)));
            flushed.map(|()| 0).map_err(|error| socket.send_failure(error))
        })
    }

    fn rds_recv(fd: c_int, start: User<u8>, len: usize, flags: c_int) -> isize {
        transfer(fd, move |socket| receive::recv(socket, Buffer { start, len }, flags))
    }
    fn rds_recvfrom(
        fd: c_int, start: User<u8>, len: usize, flags: c_int,
        name: User<u8>, name_len: User<socklen_t>
    ) -> isize {
        transfer(fd, move |socket| {
            receive::recvfrom(socket, Buffer { start, len }, flags, name, name_len)
        })
    }
    fn rds_recvmsg(fd: c_int, header: User<Header>, flags: c_int) -> isize {
        transfer(fd, move |socket| receive::recvmsg(socket, header, flags))
    }
    fn rds_recvmmsg(
        fd: c_int, batch: User<Batched>, count: c_uint, flags: c_int, timeout: User<timespec>
    ) -> c_int {
        transfer(fd, move |socket| receive::recvmmsg(socket, batch, count, flags, timeout))
    }
    fn rds_recv_any(
        fd: c_int, start: User<u8>, len: usize, flags: c_int, arrival: User<Arrival>
    ) -> isize {
        transfer(fd, move |socket| arrival::receive(socket, Buffer { start, len }, flags, arrival))
    }

    fn rds_setsockopt(fd: c_int, level: c_int, option: c_int, value: User<u8>, len: socklen_t) -> c_int {
        control(fd, |socket| options::set(socket, level, option, value, len).map(|()| 0))
    }
    fn rds_getsockopt(
        fd: c_int, level: c_int, option: c_int, value: User<u8>, len: User<socklen_t>
    ) -> c_int {
        control(fd, |socket| options::get(socket, level, option, value, len))
    }
    fn rds_ioctl(fd: c_int, request: c_ulong, argument: User<u8>) -> c_int {
        // The kernel ignores the high half.
        let handler: Option<ioctl::Handler> = match request as u32 {
            SIOCRDSSETTOS => Some(lane::set),
            SIOCRDSGETTOS => Some(lane::get),
            other => ioctl::handler(other),
        };
        control(fd, |socket| match handler {
            Some(handler) => handler(socket, argument).map(|()| 0),
            // SAFETY: the arguments are those that the program meant for it.
            None => from_libc(unsafe { libc::ioctl(fd, request as _, argument.raw()) }),
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn rds_last_error() -> *const c_char {
    last_error::text()
}
