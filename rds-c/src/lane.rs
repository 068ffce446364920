//! The ioctls for a socket's lane. Linux's work only on some transports, and the preload library
//! follows it. These work on all, and before `bind`.

use std::sync::atomic::Ordering::Relaxed;

use rds_posix::Result;
use rds_posix::cause::because;
use rds_posix::registry::Socket;
use rds_posix::user::User;
use rustix::io::Errno;

pub fn set(socket: Socket<'_>, lane: User<u8>) -> Result<()> {
    if socket.endpoint.has_sent() {
        return Err(because(Errno::INVAL, "the lane cannot change once the socket has sent"));
    }
    socket.endpoint.options().tos.store(lane.read()?.into(), Relaxed);
    Ok(())
}

pub fn get(socket: Socket<'_>, lane: User<u8>) -> Result<()> {
    lane.write(socket.endpoint.options().tos.load(Relaxed) as u8)
}
