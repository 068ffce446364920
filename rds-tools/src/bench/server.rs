//! The receiving side: it checks streams and answers round trips.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rds_client::RdsSocket;

use super::TICK;
use super::ledger::Ledger;
use super::message::{HEADER, Header, Kind};
use crate::interrupt::is_retryable;

/// Messages taken from one socket before the next has its turn.
const BATCH: usize = 4096;
/// Limits the memory held for senders that never end their streams.
const MAX_STREAMS: usize = 1 << 17;
/// How many [`TICK`]s an answer waits for room.
const ANSWER_TICKS: usize = 100;

/// Serves the sockets until `done` is set.
pub(super) fn serve(sockets: &[RdsSocket], done: &AtomicBool) -> Result<()> {
    let polled = sockets.len() > 1;
    let mut ports = Vec::new();
    for socket in sockets {
        socket.set_read_timeout(Some(TICK))?;
        socket.set_write_timeout(Some(TICK))?;
        socket.set_nonblocking(polled)?;
        ports.push(Port { socket, polled, done, newest: None, others: BTreeMap::new() });
    }
    if let [port] = &mut ports[..] {
        while !done.load(Ordering::Relaxed) {
            port.receive()?;
        }
        return Ok(());
    }
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    for (index, socket) in (0..).zip(sockets) {
        epoll.add(socket.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, index))?;
    }
    let mut events = vec![EpollEvent::empty(); sockets.len()];
    while !done.load(Ordering::Relaxed) {
        let ready = match epoll.wait(&mut events, EpollTimeout::try_from(TICK)?) {
            Err(Errno::EINTR) => 0,
            result => result?,
        };
        events[..ready].iter().try_for_each(|event| ports[event.data() as usize].receive())?;
    }
    Ok(())
}

/// One socket, with a ledger for each stream that comes to it.
struct Port<'a> {
    socket: &'a RdsSocket,
    polled: bool,
    done: &'a AtomicBool,
    /// The stream that was last heard from. Messages come in batches, so few are looked up.
    newest: Option<(SocketAddr, Ledger)>,
    others: BTreeMap<SocketAddr, Ledger>,
}

impl Port<'_> {
    fn receive(&mut self) -> Result<()> {
        match self.socket.recv_batch(BATCH, |message, from| self.take(message, from)) {
            Err(error) if !is_retryable(&error) => Err(error).context("cannot receive"),
            _ => Ok(()),
        }
    }

    #[inline]
    fn take(&mut self, message: &[u8], from: SocketAddr) {
        match Header::split(message).map(|(header, body)| (header.kind(), header, body)) {
            Some((Some(Kind::Data), header, body)) => {
                if let Some(ledger) = self.ledger(from) {
                    ledger.record(header, body);
                }
            }
            Some((Some(Kind::Echo), header, body)) => self.answer(from, header, body),
            Some((Some(Kind::Hello), ..)) => self.open(from),
            Some((Some(Kind::End), header, _)) => self.close(from, header),
            _ => self.ledger(from).into_iter().for_each(Ledger::record_corrupt),
        }
    }

    #[inline]
    fn ledger(&mut self, from: SocketAddr) -> Option<&mut Ledger> {
        if self.newest.as_ref().is_none_or(|(newest, _)| *newest != from) {
            let ledger = self.others.remove(&from)?;
            self.others.extend(self.newest.replace((from, ledger)));
        }
        self.newest.as_mut().map(|(_, ledger)| ledger)
    }

    fn open(&mut self, from: SocketAddr) {
        self.others.extend(self.newest.replace((from, Ledger::default())));
        self.others.remove(&from);
        if self.others.len() > MAX_STREAMS {
            self.others.pop_first();
        }
        self.answer(from, Header::new(Kind::Ready, 0, HEADER), &[]);
    }

    fn close(&mut self, from: SocketAddr, end: Header) {
        let newest = self.newest.take_if(|(newest, _)| *newest == from);
        let ledger = newest.map(|(_, ledger)| ledger).or_else(|| self.others.remove(&from));
        let tally = serde_json::to_vec(&ledger.unwrap_or_default().close(end)).unwrap_or_default();
        self.answer(from, Header::new(Kind::Tally, 0, HEADER + tally.len()), &tally);
    }

    /// A sender that cannot be answered reports that itself, and must not stop the others.
    fn answer(&self, to: SocketAddr, header: Header, body: &[u8]) {
        let word = header.bytes();
        let _ = self.socket.set_nonblocking(false);
        for _ in (0..ANSWER_TICKS).take_while(|_| !self.done.load(Ordering::Relaxed)) {
            match self.socket.send_vectored(&[IoSlice::new(&word), IoSlice::new(body)], Some(to)) {
                Err(error) if is_retryable(&error) => {}
                _ => break,
            }
        }
        let _ = self.socket.set_nonblocking(self.polled);
    }
}
