//! What a send's control messages attach to it: a cookie, operations, or a zero-copy cookie.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use libc::{MSG_ZEROCOPY, c_int};
use rds_client::ipc::rdma::{Attachments, Cookie, Operation, Span};
use rds_client::{Completion, MAX_MESSAGE};
use rustix::io::Errno;

use super::ancillary::{self, Control};
use super::operations::{AtomicArguments, Transfer, parse};
use super::regions::{self, Registration};
use super::state::Flag;
use super::{blocking, completion};
use crate::abi::*;
use crate::registry::Socket;
use crate::{Result, cancel};

fn ours(control: &[u8]) -> impl Iterator<Item = Control<'_>> {
    ancillary::parse(control).flatten().filter(|message| message.level == SOL_RDS)
}

/// What Linux checks of a send's control messages before the size of its payload.
pub fn check_framing(control: &[u8]) -> Result<()> {
    ancillary::parse(control).try_for_each(|message| message.map(drop))?;
    let mut transfers = ours(control).filter(|message| message.kind == RDS_CMSG_RDMA_ARGS);
    let add = |sum: usize, message: Control<'_>| {
        Ok(sum.saturating_add(parse::<Transfer>(message.data)?.remote_len))
    };
    if transfers.try_fold(0, add)? > MAX_MESSAGE { Err(Errno::MSGSIZE) } else { Ok(()) }
}

#[derive(Clone, Copy)]
enum Offer {
    /// `RDS_CMSG_RDMA_DEST`.
    Key(Cookie),
    /// `RDS_CMSG_RDMA_MAP`.
    Memory(Registration),
}

/// The control messages of one send, checked. Those for other levels are ignored.
#[derive(Clone, Copy, Default)]
pub struct Asked<'call> {
    offer: Option<Offer>,
    transfer: Option<Operation<'call>>,
    atomic: Option<(c_int, AtomicArguments, Span)>,
    zero_copy: Option<u32>,
    completion: Option<Completion>,
}

/// Refuses a second one.
fn once<T>(place: &mut Option<T>, value: impl FnOnce() -> Result<T>) -> Result<()> {
    if place.is_some() { Err(Errno::INVAL) } else { value().map(|value| *place = Some(value)) }
}

impl<'call> Asked<'call> {
    pub fn read(socket: Socket<'_>, control: &'call [u8], flags: c_int) -> Result<Self> {
        let has = |kinds: &[c_int]| ours(control).any(|message| kinds.contains(&message.kind));
        let operates = ours(control).any(|message| {
            matches!(
                message.kind,
                RDS_CMSG_RDMA_ARGS | RDS_CMSG_ATOMIC_FADD..=RDS_CMSG_MASKED_ATOMIC_CSWP
            )
        });
        let wants_zero_copy = flags & MSG_ZEROCOPY != 0;
        if operates && has(&[RDS_CMSG_RDMA_DEST, RDS_CMSG_RDMA_MAP, RDS_CMSG_ASYNC_SEND])
            || wants_zero_copy != has(&[RDS_CMSG_ZCOPY_COOKIE])
            || wants_zero_copy && !socket.has(Flag::ZeroCopy)
        {
            return Err(Errno::INVAL);
        }
        let mut asked = Self { completion: completion::requested(control)?, ..Self::default() };
        for Control { kind, data, .. } in ours(control) {
            match kind {
                RDS_CMSG_ASYNC_SEND => {}
                RDS_CMSG_ZCOPY_COOKIE => asked.zero_copy = Some(parse(data)?),
                RDS_CMSG_RDMA_ARGS => {
                    once(&mut asked.transfer, || parse::<Transfer>(data)?.operation(socket))?
                }
                RDS_CMSG_ATOMIC_FADD..=RDS_CMSG_MASKED_ATOMIC_CSWP => {
                    once(&mut asked.atomic, || {
                        let arguments: AtomicArguments = parse(data)?;
                        Ok((kind, arguments, arguments.result()?))
                    })?
                }
                RDS_CMSG_RDMA_MAP => once(&mut asked.offer, || parse(data).map(Offer::Memory))?,
                RDS_CMSG_RDMA_DEST => once(&mut asked.offer, || {
                    let (cookie, service) =
                        (Cookie(parse(data)?), socket.endpoint.running_service());
                    service.filter(|service| service.has_key(cookie)).ok_or(Errno::INVAL)?;
                    Ok(Offer::Key(cookie))
                })?,
                _ => return Err(Errno::INVAL),
            }
        }
        Ok(asked)
    }

    /// Sends the message with all of that. A failure undoes any registration.
    pub fn send(
        self,
        socket: Socket<'_>,
        parts: &[IoSlice<'_>],
        flags: c_int,
        to: SocketAddr,
    ) -> Result<isize> {
        let Self { offer, transfer, atomic, zero_copy, completion } = self;
        let (endpoint, mut attachments) = (socket.endpoint, Attachments::default());
        (attachments.completion, attachments.zero_copy) = (completion, zero_copy);
        attachments.cookie = match offer {
            Some(Offer::Memory(registration)) => {
                Some(registration.register(socket, Some(to.ip()))?)
            }
            Some(Offer::Key(cookie)) => Some(cookie),
            None => None,
        };
        let atomic = atomic
            .as_ref()
            .map(|(kind, arguments, result)| arguments.operation(socket, *kind, result));
        let operations = atomic.or(transfer).map(|first| [first, transfer.unwrap_or(first)]);
        if let Some(operations) = &operations {
            let service = cancel::uncancellable(|| {
                endpoint.service(socket.as_fd()).map_err(regions::errno_of)
            })?;
            let count = usize::from(atomic.is_some()) + usize::from(transfer.is_some());
            attachments.operations = Some((service, &operations[..count]));
        }
        let sent = match (offer, operations, zero_copy) {
            (None, None, None) => {
                endpoint.send_with(socket, Some(to), parts, completion, blocking(flags))
            }
            _ => endpoint.send_attached(socket, Some(to), parts, attachments, blocking(flags)),
        };
        if let (Err(_), Some(Offer::Memory(_)), Some(cookie)) = (sent, offer, attachments.cookie) {
            let _ = regions::free(socket, cookie);
        }
        sent.map(|len| len as isize).map_err(|error| socket.send_failure(error))
    }
}
