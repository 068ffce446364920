//! The sockets that take turns to ping, and the pings that each waits for.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use rds_client::RdsSocket;

use crate::args;
use crate::interrupt::is_retryable;

/// One ping.
#[derive(Clone, Copy)]
pub(super) struct Ping {
    /// Counted from 1.
    pub number: u64,
    pub left: Instant,
}

struct Sender {
    socket: RdsSocket,
    /// Answers carry no number, but those to one socket come in order.
    waiting: VecDeque<Ping>,
}

pub(super) struct Sockets {
    senders: Vec<Sender>,
    peer: SocketAddr,
}

impl Sockets {
    pub fn open(
        daemon: &Path,
        (local, peer): (IpAddr, IpAddr),
        tos: u8,
        count: u8,
    ) -> Result<Self> {
        let open = |_| {
            let socket = args::bind(daemon, local, 0)?;
            socket.set_tos(tos)?;
            Ok(Sender { socket, waiting: VecDeque::new() })
        };
        Ok(Self { senders: (0..count).map(open).collect::<Result<_>>()?, peer: (peer, 0).into() })
    }

    /// Whether some ping has had no answer.
    pub fn are_waiting(&self) -> bool {
        self.senders.iter().any(|sender| !sender.waiting.is_empty())
    }

    /// Sends from the socket whose turn it is, without waiting for room.
    pub fn send(&mut self, ping: Ping) -> io::Result<()> {
        let turn = (ping.number - 1) % self.senders.len() as u64;
        let sender = &mut self.senders[turn as usize];
        sender.socket.try_send_to(&[], self.peer)?;
        sender.waiting.push_back(ping);
        Ok(())
    }

    /// Waits for an answer, and returns the ping that it is for.
    pub fn receive(&mut self, wait: Duration) -> io::Result<Option<Ping>> {
        let has_pings = |sender: &&mut Sender| !sender.waiting.is_empty();
        let mut waiting: Vec<_> = self.senders.iter_mut().filter(has_pings).collect();
        let received = match &mut waiting[..] {
            // A blocking receive is woken sooner than `poll`, and so times the round trip better.
            [only] => {
                only.socket.set_read_timeout(Some(wait))?;
                (only.socket.recv_from(&mut []), only)
            }
            several => match first_readable(several, wait)? {
                Some(index) => (several[index].socket.try_recv_from(&mut []), &mut several[index]),
                None => return Ok(None),
            },
        };
        match received {
            (Ok((_, from)), sender) if from == self.peer => Ok(sender.waiting.pop_front()),
            (Err(error), _) if !is_retryable(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Cancels the pings that have had no answer, as far as the daemon allows.
    pub fn cancel(&self) {
        for sender in self.senders.iter().filter(|sender| !sender.waiting.is_empty()) {
            let _ = sender.socket.cancel_all();
        }
    }
}

fn first_readable(senders: &[&mut Sender], wait: Duration) -> io::Result<Option<usize>> {
    let descriptors = senders.iter().map(|sender| sender.socket.as_fd());
    let mut polled: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match ppoll(&mut polled, Some(wait.into()), None) {
        Ok(_) => Ok(polled.iter().position(|fd| fd.any() == Some(true))),
        Err(Errno::EINTR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
