//! Sending a message with a cookie or with operations.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;

use rds_proto::operation::{Atomic, Cookie, Descriptor, Kind, MAX_TRANSFER, WORD};
use rds_proto::wire::DESCRIPTOR_LEN;
use zerocopy::IntoBytes;

use super::in_flight::Results;
use super::memory::lock;
use super::service::Service;
use crate::endpoint::push::{Charges, put};
use crate::endpoint::send::Attempt;
use crate::shm::address::Target;
use crate::shm::charge;
use crate::shm::record::{Extension, Report};
use crate::shm::service::OperationId;
use crate::{Blocking, Completion, Endpoint, SendError};

/// What an operation does.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    /// Reads so many bytes.
    Read(usize),
    /// Writes these bytes, which are copied before the send returns.
    Write(&'a [IoSlice<'a>]),
    /// Changes a word, and reads its old value.
    Atomic(Atomic),
}

/// A read, a write or an atomic on a peer's region.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    /// The region.
    pub cookie: Cookie,
    /// Where in the region it begins.
    pub position: u64,
    /// What it does.
    pub action: Action<'a>,
    /// Where its result goes.
    pub results: Results<'a>,
    /// If the message is empty, the peer gets none.
    pub silent: bool,
    /// When a receive gives its [`Item::Status`](crate::Item::Status).
    pub report: Report,
    /// The token in that.
    pub token: u64,
}

fn total_len(parts: &[IoSlice<'_>]) -> usize {
    parts.iter().fold(0, |sum, part| part.len().saturating_add(sum))
}

impl Operation<'_> {
    fn kind_and_len(&self) -> (Kind, usize) {
        match self.action {
            Action::Read(len) => (Kind::Read, len),
            Action::Write(data) => (Kind::Write, total_len(data)),
            Action::Atomic(atomic) => (Kind::Atomic(atomic), WORD),
        }
    }

    fn descriptor(&self, has_message: bool) -> Descriptor {
        let (kind, len) = self.kind_and_len();
        let mut descriptor = Descriptor::request(kind, self.cookie, self.position, len as u32);
        descriptor.flags = if has_message { 0 } else { Descriptor::SILENT };
        descriptor
    }

    /// Whether it has a size that can be sent.
    pub fn check(&self) -> Result<(), super::RdmaError> {
        match self.kind_and_len().1 {
            0 => Err(super::RdmaError::Empty),
            1..=MAX_TRANSFER => Ok(()),
            len => Err(super::RdmaError::TransferTooLarge(len)),
        }
    }
}

/// What goes with a message.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Attachments<'a> {
    /// A cookie for the receiver. It is left out if there are operations, and so is `completion`.
    pub cookie: Option<Cookie>,
    /// As for [`Endpoint::send_with`].
    pub completion: Option<Completion>,
    /// A cookie for [`Endpoint::take_zero_copy_cookies`].
    pub zero_copy: Option<u32>,
    /// The socket's service, and operations that have passed [`Operation::check`]. The message goes
    /// with the last, and arrives only if that succeeds.
    pub operations: Option<(&'a Service, &'a [Operation<'a>])>,
}

impl Endpoint {
    /// As [`Endpoint::send`], with attachments. While the limits on operations in flight are
    /// reached, the send buffer counts as full.
    pub fn send_attached(
        &self,
        socket: impl AsFd,
        to: Option<SocketAddr>,
        parts: &[IoSlice<'_>],
        attachments: Attachments<'_>,
        blocking: Blocking,
    ) -> Result<usize, SendError> {
        self.send_when_possible(socket, blocking, &|fd, checked| {
            self.attempt_attached(fd, to.map(Target::from), parts, attachments, checked)
        })?;
        let operations = attachments.operations.iter().flat_map(|(_, operations)| *operations);
        let data: usize = operations.map(|operation| operation.descriptor(true).data_len()).sum();
        self.yield_now_and_then(total_len(parts) + data);
        Ok(total_len(parts))
    }

    pub(in crate::endpoint) fn attempt_attached(
        &self,
        fd: BorrowedFd<'_>,
        to: Option<Target>,
        parts: &[IoSlice<'_>],
        Attachments { cookie, completion, zero_copy, operations }: Attachments<'_>,
        checked: Option<u128>,
    ) -> Result<Attempt, SendError> {
        let len = total_len(parts);
        if !self.supports_operations() {
            return Err(SendError::NoOperations);
        } else if zero_copy.is_some() && !self.has_room_for_cookie() {
            return Err(SendError::UnreadCookies);
        } else if operations.is_some_and(|(service, _)| service.has_ended.load(SeqCst)) {
            return Err(SendError::CutOff);
        }
        self.attempt_with(fd, to, len, checked, |slot, port| {
            let pushed = (zero_copy.is_none() || self.has_room_for_cookie())
                && match operations {
                    Some((service, all)) => self.push_operations((slot, port), service, all, parts),
                    None => {
                        let cookie = cookie.map(Extension::Cookie);
                        self.push_with_terms(slot, port, completion, cookie, parts, len)
                    }
                };
            zero_copy.filter(|_| pushed).inspect(|&cookie| self.add_cookie(cookie));
            pushed
        })
    }

    /// The caller holds the send lock. `false` if the ring or the table of operations is full.
    fn push_operations(
        &self,
        to: (usize, u16),
        service: &Service,
        operations: &[Operation<'_>],
        message: &[IoSlice<'_>],
    ) -> bool {
        let mut in_flight = lock(&service.in_flight);
        let reading = operations.iter().map(|each| each.descriptor(true).result_len()).sum();
        if !in_flight.has_room(operations.len(), reading) {
            return false;
        }
        let (mut charges, mut records) = (Charges { slot: to.0, ..Charges::default() }, Vec::new());
        let mut sizes = Vec::new();
        for (index, operation) in operations.iter().enumerate() {
            let is_last = index + 1 == operations.len();
            let message = if is_last { message } else { &[] };
            let mut descriptor =
                operation.descriptor(total_len(message) > 0 || is_last && !operation.silent);
            descriptor.id = in_flight.add(descriptor.result_len(), operation.results).0.into();
            let token = Some(Completion::on_failure(operation.token));
            let prefix = self.prefix(to, token, Some(Extension::Operation(operation.report)));
            let len = DESCRIPTOR_LEN + descriptor.data_len() + total_len(message);
            (charges.to_slot, charges.in_all) =
                (charges.to_slot + charge(0), charges.in_all + charge(len));
            sizes.push(prefix.bytes().len() + len);
            let data = if let Action::Write(data) = operation.action { data } else { &[] };
            records.push((prefix, descriptor, data, message));
        }
        // The thread needs the table for each answer, and must not wait for the copy.
        drop(in_flight);
        let pushed = self.push(charges, &sizes, |index, mut body| {
            let (prefix, descriptor, data, message) = &records[index];
            put(&mut body, prefix.bytes());
            put(&mut body, descriptor.as_bytes());
            data.iter().chain(*message).for_each(|part| put(&mut body, part));
            sizes[index]
        });
        for (_, descriptor, ..) in records.iter().filter(|_| !pushed) {
            lock(&service.in_flight).remove(OperationId(descriptor.id.get()));
        }
        pushed
    }

    /// Passes on to the bounce regions what the program has changed in its own. The caller holds the
    /// send lock. `false` if the ring is full.
    #[cold]
    pub(in crate::endpoint) fn refresh_bounce_regions(&self, fd: BorrowedFd<'_>) -> bool {
        let Some(service) = self.running_service() else { return true };
        let mut regions = lock(&service.regions);
        if !regions.has_bounced() {
            // A registration sets it again, after it has had the lock.
            self.services.has_bounce_regions.store(false, SeqCst);
            return true;
        }
        let done = regions.refresh(|key, patch| {
            let prefix = self.prefix((0, 0), None, Some(Extension::Refresh(key)));
            let size = prefix.bytes().len() + patch.len();
            self.push(Charges::default(), &[size], |_, mut body| {
                [prefix.bytes(), patch].into_iter().for_each(|bytes| put(&mut body, bytes));
                size
            })
        });
        drop(regions);
        self.notify(fd);
        done
    }
}
