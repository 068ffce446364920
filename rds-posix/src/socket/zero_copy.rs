//! `SO_ZEROCOPY`, and giving its cookies back.

use std::os::fd::AsFd;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::ancillary::Writer;
use super::int_value;
use super::state::Flag;
use crate::Result;
use crate::abi::{RDS_CMSG_ZCOPY_COMPLETION, SOL_RDS};
use crate::registry::Socket;
use crate::user::Buffer;

pub fn set_option(socket: Socket<'_>, value: Buffer) -> Result<()> {
    match int_value(value)? {
        _ if !socket.endpoint.supports_operations() => Err(Errno::OPNOTSUPP),
        on @ (0 | 1) => Ok(_ = socket.set_flag(Flag::ZeroCopy, on == 1)),
        _ => Err(Errno::INVAL),
    }
}

/// Adds a `struct rds_zcopy_cookies`, if there are any and it fits. Returns whether it did.
#[cold]
pub fn give_cookies(socket: Socket<'_>, control: &mut Writer) -> Result<bool> {
    let mut count_and_cookies = [0u32; 9];
    if control.has_room_for(size_of_val(&count_and_cookies)) {
        let count =
            socket.endpoint.take_zero_copy_cookies(socket.as_fd(), &mut count_and_cookies[1..]);
        count_and_cookies[0] = count as u32;
    }
    if count_and_cookies[0] > 0 {
        control.put(SOL_RDS, RDS_CMSG_ZCOPY_COMPLETION, count_and_cookies.as_bytes())?;
    }
    Ok(count_and_cookies[0] > 0)
}
