//! The sends and receives that the blocking and the tokio socket have in common.

use std::io;
use std::net::SocketAddr;

use rds_ipc::{Item, Notice, Received};

/// Inside a [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) error from a receive, once
/// `set_report_undelivered` is on: a message found no socket, or expired. `recv_any` says which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no socket is bound to {to}, or the message expired")]
pub struct Undelivered {
    /// Where it was sent.
    pub to: SocketAddr,
}

/// What `recv_any` took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrival {
    /// A message.
    Message {
        /// How many bytes were copied to the buffer.
        len: usize,
        /// Who sent it.
        from: SocketAddr,
    },
    /// A notice that the socket asked for.
    Notice(Notice),
}

impl Arrival {
    /// Copies a message into `buffer`. `None` for an item that these sockets never ask for.
    #[inline]
    pub(crate) fn of(item: Item<'_>, buffer: &mut [u8]) -> Option<Self> {
        match item {
            Item::Message(message) => {
                let (len, from) = copy_into(buffer)(message.payload, message.source());
                Some(Self::Message { len, from })
            }
            Item::Notice(notice) => Some(Self::Notice(notice)),
            _ => None,
        }
    }
}

/// Passes a message to `read`. `None` for a notice that these sockets never ask for.
#[inline]
pub(crate) fn interpret<R>(
    received: Received<'_>,
    read: impl FnOnce(&[u8], SocketAddr) -> R,
) -> Option<io::Result<R>> {
    match received {
        Received::Message(message) => Some(Ok(read(message.payload, message.source()))),
        Received::Undelivered(to) => {
            Some(Err(io::Error::new(io::ErrorKind::ConnectionRefused, Undelivered { to })))
        }
        Received::CongestionCleared(_) => None,
    }
}

/// Copies what fits, as `UdpSocket` does.
#[inline]
pub(crate) fn copy_into(buffer: &mut [u8]) -> impl FnMut(&[u8], SocketAddr) -> (usize, SocketAddr) {
    move |payload, from| {
        let len = payload.len().min(buffer.len());
        buffer[..len].copy_from_slice(&payload[..len]);
        (len, from)
    }
}

/// The calls, for a type with `endpoint()` and `as_fd()`.
macro_rules! shared_calls {
    () => {
        /// Sends if that needs no waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<usize> {
            let parts = [io::IoSlice::new(message)];
            Ok(self.endpoint().send(self.as_fd(), Some(to), &parts, Blocking::No)?)
        }

        /// As [`send_with_completion`](Self::send_with_completion), but it fails with `WouldBlock`
        /// instead of waiting.
        pub fn try_send_with_completion(
            &self,
            message: &[u8],
            to: SocketAddr,
            completion: crate::Completion,
        ) -> io::Result<usize> {
            let (parts, completion) = ([io::IoSlice::new(message)], Some(completion));
            Ok(self.endpoint().send_with(self, Some(to), &parts, completion, Blocking::No)?)
        }

        /// The payload of all the messages that are waiting to be received.
        pub fn unread_bytes(&self) -> usize {
            self.endpoint().unread_bytes()
        }

        /// Receives if a message is waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
            self.copy_now(Blocking::No, buffer)
        }

        /// As [`recv_any`](Self::recv_any), but it fails with `WouldBlock` instead of waiting.
        #[inline]
        pub fn try_recv_any(&self, buffer: &mut [u8]) -> io::Result<crate::Arrival> {
            self.receive_any(Blocking::No, buffer)
        }

        #[inline]
        fn receive_any(&self, blocking: Blocking, buffer: &mut [u8]) -> io::Result<crate::Arrival> {
            loop {
                let take = |item: rds_ipc::Item<'_>| crate::Arrival::of(item, buffer);
                if let Some(got) = self.endpoint().receive_item(self, blocking, false, take)? {
                    return Ok(got);
                }
            }
        }

        #[inline]
        fn receive_now<R>(
            &self,
            blocking: Blocking,
            peek: bool,
            mut read: impl FnMut(&[u8], SocketAddr) -> R,
        ) -> io::Result<R> {
            loop {
                let take = |got: rds_ipc::Received<'_>| crate::calls::interpret(got, &mut read);
                if let Some(result) = self.endpoint().receive(self.as_fd(), blocking, peek, take)? {
                    return result;
                }
            }
        }

        #[inline]
        fn copy_now(
            &self,
            blocking: Blocking,
            buffer: &mut [u8],
        ) -> io::Result<(usize, SocketAddr)> {
            match self.endpoint().receive_at_once(self, buffer) {
                Some((len, from)) => Ok((len.min(buffer.len()), from)),
                None => self.receive_now(blocking, false, crate::calls::copy_into(buffer)),
            }
        }

        /// Queues messages in order, and returns how many. It fails only if the first does.
        fn send_each(
            &self,
            messages: &[(&[u8], SocketAddr)],
            blocking: Blocking,
        ) -> io::Result<usize> {
            let mut sent = 0;
            while let [(first, to), later @ ..] = &messages[sent..] {
                let alike = messages[sent..].iter().take_while(|(_, other)| other == to);
                let parts = alike.map(|(message, _)| [io::IoSlice::new(message)]);
                let batched = match later {
                    [(_, next), ..] if next == to => {
                        self.endpoint().send_batch(self, Some(*to), parts)
                    }
                    _ => 0,
                };
                if batched == 0
                    && let Err(error) =
                        self.endpoint().send(self, Some(*to), &[io::IoSlice::new(first)], blocking)
                {
                    return if sent == 0 { Err(error.into()) } else { Ok(sent) };
                }
                sent += batched.max(1);
            }
            Ok(sent)
        }

        /// Passes on waiting messages until `count` reaches `most`. A notice ends the batch, and
        /// stays queued for the next call.
        fn continue_batch(
            &self,
            mut count: usize,
            most: usize,
            mut read: impl FnMut(&[u8], SocketAddr),
        ) -> usize {
            let notices = self.endpoint().options().report_undelivered.load(Relaxed) != 0;
            while count < most {
                count += self.endpoint().receive_batch(self, most - count, |message| {
                    read(message.payload, message.source());
                    true
                });
                // An ordinary receive gets past whatever has ended that.
                if count == most
                    || notices && self.receive_now(Blocking::No, true, |_, _| ()).is_err()
                    || self.receive_now(Blocking::No, false, &mut read).is_err()
                {
                    break;
                }
                count += 1;
            }
            count
        }
    };
}

pub(crate) use shared_calls;
