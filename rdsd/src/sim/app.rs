//! An application with one socket, using the real client library.
//!
//! It runs only when the kernel would let it: after a futex wake, or when `poll` reports its
//! descriptor. So a wake-up that the daemon forgets shows as an application that never finishes.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use rds_ipc::{
    Blocking, Endpoint, Item, Notice, PeerChange, RecvError, SendError, UndeliveredCause,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::audit::Audit;
use super::operator::Operator;
use crate::engine::{Credentials, Engine, SocketNumber};

/// No socket is ever bound to this port.
pub const NOBODY: u16 = 9;

thread_local! {
    /// The client library's clock.
    pub static UPTIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// When an application sends, and when it receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Each has a thread of its own, with calls that block.
    Threads,
    /// One thread does both, with calls that never block, and waits in `poll`.
    EventLoop,
    /// One thread receives a message, and sends one of the same length back.
    Echo,
    /// One thread sends until it has this many messages unanswered, and then waits for an answer.
    Requester(usize),
    /// It never receives, and closes its socket as soon as it has sent everything.
    SendAndClose,
}

struct Socket {
    endpoint: Endpoint,
    descriptor: OwnedFd,
    number: SocketNumber,
    /// Whether a thread sleeps in `send`, and whether one does in `recv`.
    sender_sleeps: bool,
    reader_sleeps: bool,
    /// Why the event loop's last `send` was refused.
    refused: Option<SendError>,
}

pub struct App {
    pub address: SocketAddr,
    pub role: Role,
    pub tos: u8,
    pub expiry: Option<Duration>,
    /// The peer notices that it has had, if it wants them.
    pub peer_notices: Option<Vec<(IpAddr, PeerChange)>>,
    /// The destination and length of each message that it has yet to send.
    pub plan: VecDeque<(SocketAddr, usize)>,
    /// How many faults keep it from reading.
    pub distractions: u32,
    /// If it takes part in RDMA operations. With a target, each of its sends is one.
    pub operator: Option<Operator>,
    unanswered: usize,
    socket: Option<Socket>,
}

/// Unwinds out of the library in place of its futex wait. No lock is held there, so the socket is
/// left exactly as a sleeping thread leaves it. The call is made again after the wake-up.
struct Asleep;

pub fn fall_asleep() -> ! {
    panic::resume_unwind(Box::new(Asleep))
}

/// `None` if the call has gone to sleep.
pub fn until_asleep<R>(call: impl FnOnce() -> R) -> Option<R> {
    match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => Some(result),
        Err(cause) if cause.is::<Asleep>() => None,
        Err(cause) => panic::resume_unwind(cause),
    }
}

/// Whether a descriptor has any of these events now.
pub fn is_ready(descriptor: impl AsFd, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&descriptor, events)], Some(&Timespec::default())) == Ok(1)
}

impl App {
    pub fn new(address: SocketAddr, role: Role) -> Self {
        let plan = VecDeque::new();
        Self {
            address,
            role,
            tos: 0,
            plan,
            expiry: None,
            peer_notices: None,
            distractions: 0,
            operator: None,
            unanswered: 0,
            socket: None,
        }
    }

    /// Opens and binds its socket, unless it has one or has finished.
    pub fn open(&mut self, engine: &mut Engine) {
        self.open_socket(engine);
        if let Some((operator, socket)) = self.operator.as_mut().zip(self.socket.as_ref()) {
            operator.open(engine, (&socket.endpoint, &socket.descriptor, socket.number));
        }
    }

    fn open_socket(&mut self, engine: &mut Engine) {
        if self.socket.is_some() || (self.role == Role::SendAndClose && self.plan.is_empty()) {
            return;
        }
        let opened = engine.open_socket(Credentials { uid: 1, pid: 0 }).expect("a socket is free");
        engine.bind(opened.number, self.address, None).expect("the port is free");
        let mut endpoint = Endpoint::from_new_files(&opened.files, None).expect("they are new");
        endpoint.set_futex_wait(|_, _, _| fall_asleep());
        endpoint.options().tos.store(self.tos.into(), Relaxed);
        endpoint.options().report_undelivered.store(1, Relaxed);
        endpoint.set_clock(|| UPTIME.get());
        endpoint.set_expiry(self.expiry).expect("the daemon has expiry");
        endpoint.set_peer_notices(self.peer_notices.is_some()).expect("and peer notices");
        self.socket = Some(Socket {
            endpoint,
            descriptor: opened.descriptor,
            number: opened.number,
            sender_sleeps: false,
            reader_sleeps: false,
            refused: None,
        });
    }

    /// Its host has lost its state, so it must open another socket.
    pub fn lose_socket(&mut self) {
        self.socket = None;
    }

    pub fn number(&self) -> Option<SocketNumber> {
        self.socket.as_ref().map(|socket| socket.number)
    }

    /// Whether it has sent everything, and has all of its send buffer back.
    pub fn is_finished(&self) -> bool {
        let flushed = self.socket.as_ref().is_none_or(|socket| socket.endpoint.is_flushed());
        let has_statuses = self.operator.as_ref().is_none_or(Operator::is_finished);
        self.plan.is_empty() && self.unanswered == 0 && flushed && has_statuses
    }

    /// Whether any of its threads is awake.
    pub fn is_runnable(&self) -> bool {
        self.can_send()
            || self.can_receive()
            || self.operator.as_ref().is_some_and(Operator::can_serve)
    }

    fn awaits_answer(&self) -> bool {
        let Role::Requester(window) = self.role else { return false };
        self.unanswered >= if self.plan.is_empty() { 1 } else { window }
    }

    fn can_send(&self) -> bool {
        let Some(socket) = &self.socket else { return false };
        match socket.refused {
            _ if self.plan.is_empty() || self.awaits_answer() => false,
            // As in Linux, the end of congestion shows as readability.
            Some(SendError::Congested) => is_ready(&socket.descriptor, PollFlags::IN),
            Some(_) => is_ready(&socket.descriptor, PollFlags::OUT),
            // The daemon clears this word exactly when it wakes the futex.
            None => {
                !socket.sender_sleeps || socket.endpoint.options().send_sleeper.load(Relaxed) == 0
            }
        }
    }

    fn can_receive(&self) -> bool {
        let Some(socket) = &self.socket else { return false };
        match self.role {
            _ if self.distractions > 0 => false,
            Role::SendAndClose => false,
            Role::Echo if !self.plan.is_empty() => false,
            Role::Requester(_) if !self.awaits_answer() => false,
            Role::EventLoop => is_ready(&socket.descriptor, PollFlags::IN),
            _ => {
                !socket.reader_sleeps
                    || socket.endpoint.options().receive_sleeper.load(Relaxed) == 0
            }
        }
    }

    /// Makes some calls. Returns whether any of them moved a message.
    pub fn run(&mut self, audit: &mut Audit, rng: &mut Rng) -> bool {
        let (mut moved, calls) = (false, 1 << rng.u32(..7));
        // Asked first: receiving takes the token that tells an event loop of the end of congestion.
        let mut may_send = self.can_send();
        if let Some(operator) = &mut self.operator {
            moved |=
                (0..calls).take_while(|_| operator.can_serve() && operator.serve()).count() > 0;
        }
        for _ in 0..calls {
            if !(self.can_receive() && self.receive(audit)) {
                break;
            }
            moved = true;
        }
        for _ in 0..calls {
            if !((std::mem::take(&mut may_send) || self.can_send()) && self.send(audit)) {
                break;
            }
            moved = true;
        }
        if self.role == Role::SendAndClose
            && self.plan.is_empty()
            && let Some(socket) = self.socket.take()
            && rng.bool()
        {
            socket.endpoint.announce_close(socket.descriptor.as_fd());
        }
        moved
    }

    fn blocking(&self) -> Blocking {
        if self.role == Role::EventLoop { Blocking::No } else { Blocking::Yes }
    }

    fn send(&mut self, audit: &mut Audit) -> bool {
        let blocking = self.blocking();
        let (Some(socket), Some(&(to, len))) = (&mut self.socket, self.plan.front()) else {
            return false;
        };
        let payload = audit.compose((self.address, to), len);
        let (parts, own) = ([IoSlice::new(&payload)], (&socket.endpoint, &socket.descriptor));
        let sent = until_asleep(|| match self.operator.as_mut().filter(|it| it.target.is_some()) {
            Some(operator) => operator.start(own, to, &payload, blocking),
            None => own.0.send(own.1, Some(to), &parts, blocking).map(|_| to.port() != NOBODY),
        });
        (socket.sender_sleeps, socket.refused) = (sent.is_none(), sent.and_then(Result::err));
        match sent {
            Some(Ok(must_arrive)) => {
                if must_arrive {
                    audit.accept((self.address, to), len);
                    self.expiry.inspect(|_| audit.may_expire((self.address, to)));
                }
                self.plan.pop_front();
                self.unanswered += usize::from(matches!(self.role, Role::Requester(_)));
                return true;
            }
            None => audit.count("blocked in send"),
            Some(Err(SendError::Full)) => audit.count("send buffer full"),
            Some(Err(SendError::Congested)) => audit.count("refused by congestion"),
            Some(Err(error)) => panic!("{} cannot send to {to}: {error}", self.address),
        }
        false
    }

    fn receive(&mut self, audit: &mut Audit) -> bool {
        let (blocking, address) = (self.blocking(), self.address);
        let Some(socket) = &mut self.socket else { return false };
        let check = |item: Item<'_>| match item {
            Item::Message(message) => {
                audit.receive((message.source(), address), message.payload);
                Some((message.source(), message.payload.len()))
            }
            Item::Notice(Notice::Undelivered { to, .. }) if to.port() == NOBODY => {
                audit.count("notice");
                None
            }
            Item::Notice(Notice::Undelivered { to, cause })
                if cause != UndeliveredCause::NoSocket =>
            {
                audit.expire((address, to), cause == UndeliveredCause::ExpiredInDoubt);
                None
            }
            Item::Notice(Notice::Peer { address, change }) => {
                self.peer_notices.as_mut().expect("it has asked").push((address, change));
                None
            }
            Item::Status { token, status } => {
                self.operator.as_mut().expect("it has started one").take_status(token, status);
                audit.count("received");
                None
            }
            other => panic!("{address} was told {other:?}"),
        };
        let received = until_asleep(|| {
            socket.endpoint.receive_item(&socket.descriptor, blocking, false, check)
        });
        socket.reader_sleeps = received.is_none();
        match received {
            Some(Ok(message)) => {
                self.plan.extend(message.filter(|_| self.role == Role::Echo));
                self.unanswered = self.unanswered.saturating_sub(message.is_some().into());
                true
            }
            None | Some(Err(RecvError::Empty)) => false,
            Some(Err(error)) => panic!("{address} cannot receive: {error}"),
        }
    }
}
