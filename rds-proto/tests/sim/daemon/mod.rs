//! Drives connections in the order that rdsd's engine does, with the same points of commit.

mod data;

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use rds_proto::connection::{Action, Connection, Durable, Peer, Settings};
use rds_proto::transport::{Greeting, LinkId};
use rds_proto::wire::Header;
use rds_proto::{ConnKey, DropReason, Failure, Time};

use crate::audit::{Audit, Message};
use crate::net::{Chunk, Net, Notice};
use crate::{Host, MILLISECOND, trace};

/// The engine rounds distant deadlines up to this.
pub const COARSE: Duration = Duration::from_millis(50);

/// The daemon died at a commit.
pub struct Killed;
pub type Step<T = ()> = Result<T, Killed>;

/// The state folder.
#[derive(Default)]
pub struct Folder {
    /// What applications have sent, and the daemon has not taken yet.
    pub ring: VecDeque<(Host, Message)>,
    /// By peer.
    logs: BTreeMap<Host, Log>,
}

struct Log {
    durable: Durable,
    messages: VecDeque<(u64, Message)>,
}

pub struct Conn {
    pub protocol: Connection,
    /// As the actions have told it.
    up: bool,
    /// When a link last gave bytes, or reading last stood still.
    heard: Time,
    /// Delivered, and not committed.
    staged: Vec<Message>,
    /// Messages of the log that are written to the primary link.
    cursor: usize,
    /// The header of the message being written, and its chunks that are.
    writing: Option<(Header, u32)>,
    owe_map: bool,
    pending: bool,
    scheduled: Option<Time>,
    reported: u64,
}

#[derive(Default)]
struct Link {
    peer: Host,
    inbox: VecDeque<Chunk>,
    outbox: VecDeque<Header>,
    readable: bool,
    blocked: bool,
}

/// What dies with the process.
#[derive(Default)]
pub struct Daemon {
    pub conns: BTreeMap<Host, Conn>,
    links: BTreeMap<LinkId, Link>,
    pub stopping: bool,
    /// It dies after this many more steps of committing.
    pub fuse: Option<u32>,
}

impl Daemon {
    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// When the next turn is due, unless the network brings it forward.
    pub fn deadline(&self) -> Option<Time> {
        let busy = self.conns.values().any(|conn| conn.pending)
            || self.links.values().any(|link| link.readable);
        let timers = self.conns.values().filter_map(|conn| conn.scheduled);
        busy.then(Time::default).or(timers.min())
    }
}

/// A daemon, with all that it can reach.
pub struct Engine<'a> {
    pub host: Host,
    pub settings: Settings,
    /// Whether the application has stopped reading, and its socket is full.
    pub full: bool,
    pub daemon: &'a mut Daemon,
    pub folder: &'a mut Folder,
    pub net: &'a mut Net,
    pub audit: &'a mut Audit,
}

impl Engine<'_> {
    pub fn recover(&mut self) -> Step {
        let logs = &mut self.folder.logs;
        logs.retain(|_, log| !log.messages.is_empty() || log.durable.peer != Peer::Unknown);
        let found: Vec<_> = logs.iter().map(|(&peer, log)| (peer, log.durable)).collect();
        for (peer, durable) in found {
            self.insert(peer, durable);
            let (now, conn) = (self.net.now, self.conn(peer));
            if durable.peer != Peer::Unknown {
                conn.up = true;
                conn.protocol.recall_drop(DropReason::DaemonRestart.with("a new daemon"), now);
            }
            conn.protocol.want(now);
        }
        Ok(())
    }

    pub fn turn(&mut self) -> Step {
        let now = self.net.now;
        while let Some(&(peer, message)) = self.folder.ring.front() {
            let protocol = &mut self.connection(peer).protocol;
            protocol.want(now);
            let sequence = protocol.take_sequences(1);
            self.crash_point()?;
            self.folder.ring.pop_front();
            self.log(peer).messages.push_back((sequence, message));
            self.store(peer);
        }
        self.serve_connections()?;
        while let Some((link, notice)) = self.net.notices[self.host].pop_front() {
            self.handle_notice(link, notice)?;
        }
        self.serve_links()?;
        for peer in self.peers(|conn| conn.scheduled.is_some_and(|at| at <= now)) {
            let conn = self.conn(peer);
            conn.scheduled = None;
            conn.protocol.handle_timeout(now);
            self.settle(peer)?;
        }
        self.serve_connections()
    }

    pub fn reset(&mut self, peer: Host) -> Step {
        let Some(conn) = self.daemon.conns.get_mut(&peer) else { return Ok(()) };
        conn.protocol.reset(DropReason::UserReset.with("by the scenario"), self.net.now);
        self.audit.resetting = Some(self.host);
        let result = self.settle(peer);
        self.audit.resetting = None;
        result
    }

    pub fn begin_stop(&mut self) -> Step {
        (self.daemon.stopping, self.net.listening[self.host]) = (true, false);
        self.peers(|_| true).into_iter().try_for_each(|peer| self.shut_down(peer))
    }

    /// The address leaves its port, or with `arrived` is usable on another.
    pub fn move_address(&mut self, arrived: bool) -> Step {
        for peer in self.peers(|_| true) {
            let (now, protocol) = (self.net.now, &mut self.conn(peer).protocol);
            if arrived {
                protocol.wake(now);
            } else {
                protocol.suspend(DropReason::IbActiveBondFailover.with("a port failed"), now);
            }
            self.settle(peer)?;
        }
        Ok(())
    }

    pub fn reconfigure(&mut self) -> Step {
        for conn in self.daemon.conns.values_mut() {
            conn.protocol.reconfigure(self.settings, self.net.now);
            (conn.heard, conn.pending) = (self.net.now, true);
        }
        Ok(())
    }

    /// The application has made room, or the daemon looks whether it has.
    pub fn resume_reading(&mut self) -> Step {
        let now = self.net.now;
        for link in self.daemon.links.values_mut().filter(|link| !link.inbox.is_empty()) {
            let conn = self.daemon.conns.get_mut(&link.peer).expect("a link has a connection");
            conn.protocol.set_paused(false, now);
            (link.readable, conn.pending, conn.heard) = (true, true, now);
        }
        Ok(())
    }

    fn shut_down(&mut self, peer: Host) -> Step {
        let now = self.net.now;
        self.conn(peer).protocol.shut_down(DropReason::DaemonRestart.with("stopping"), now);
        self.settle(peer)
    }

    fn peers(&self, wanted: impl Fn(&Conn) -> bool) -> Vec<Host> {
        self.daemon.conns.iter().filter(|(_, conn)| wanted(conn)).map(|(&peer, _)| peer).collect()
    }

    fn conn(&mut self, peer: Host) -> &mut Conn {
        self.daemon.conns.get_mut(&peer).expect("the connection exists")
    }

    fn log(&mut self, peer: Host) -> &mut Log {
        self.folder.logs.get_mut(&peer).expect("a connection has a log")
    }

    fn link(&mut self, id: LinkId) -> &mut Link {
        self.daemon.links.get_mut(&id).expect("the link exists")
    }

    fn connection(&mut self, peer: Host) -> &mut Conn {
        if !self.daemon.conns.contains_key(&peer) {
            let durable = Durable::new(self.net.rng.u32(..));
            self.folder.logs.insert(peer, Log { durable, messages: VecDeque::new() });
            self.insert(peer, durable);
        }
        let conn = self.conn(peer);
        conn.pending = true;
        conn
    }

    fn insert(&mut self, peer: Host, durable: Durable) {
        let address = |host: Host| Ipv4Addr::new(192, 0, 2, 1 + host as u8).into();
        let key = ConnKey { local: address(self.host), remote: address(peer), tos: 0 };
        let (kind, seed) = (self.net.wiring.kind, self.net.rng.u64(..));
        let conn = Conn {
            protocol: Connection::new(key, kind, self.settings, durable, seed),
            up: false,
            heard: self.net.now,
            staged: Vec::new(),
            cursor: 0,
            writing: None,
            owe_map: false,
            pending: true,
            scheduled: None,
            reported: 0,
        };
        self.daemon.conns.insert(peer, conn);
    }

    fn crash_point(&mut self) -> Step {
        if let Some(left) = &mut self.daemon.fuse {
            *left = left.checked_sub(1).ok_or(Killed)?;
        }
        Ok(())
    }

    fn commit(&mut self, peer: Host) -> Step {
        self.crash_point()?;
        self.store(peer);
        self.crash_point()
    }

    fn store(&mut self, peer: Host) {
        self.log(peer).durable = *self.conn(peer).protocol.durable();
        for message in std::mem::take(&mut self.conn(peer).staged) {
            self.audit.deliver(peer, self.host, message);
        }
    }

    fn handle_notice(&mut self, id: LinkId, notice: Notice) -> Step {
        let now = self.net.now;
        trace!(now, "{} hears of {id:?}: {notice:?}", self.host);
        let peer = if let Notice::Incoming(peer) = notice { peer } else { self.link(id).peer };
        match notice {
            Notice::Incoming(_) => {
                self.connection(peer);
                self.daemon.links.insert(id, Link { peer, ..Link::default() });
                if self.daemon.stopping {
                    let failure = DropReason::DaemonRestart.with("stopping");
                    self.conn(peer).protocol.shut_down(failure, now);
                }
                self.conn(peer).protocol.handle_incoming(id, now);
            }
            Notice::Established => {
                let rdma = self.net.wiring.kind.is_rdma();
                let greeting = if rdma { Greeting::Rdsd } else { Greeting::Unknown };
                self.conn(peer).protocol.handle_established(id, greeting, now);
                self.link(id).readable = true;
            }
            Notice::Readable => self.link(id).readable = true,
            Notice::Writable => {
                self.link(id).blocked = false;
                if self.conn(peer).protocol.primary() != Some(id) {
                    self.flush_outbox(id);
                }
            }
            Notice::Failed(failure) => {
                self.conn(peer).protocol.handle_link_failed(id, failure, now)
            }
        }
        self.settle(peer)
    }

    fn settle(&mut self, peer: Host) -> Step {
        self.conn(peer).pending = true;
        self.run_actions(peer)
    }

    fn run_actions(&mut self, peer: Host) -> Step {
        while let Some(conn) = self.daemon.conns.get_mut(&peer) {
            let Some(action) = conn.protocol.poll_action() else {
                assert_eq!(conn.up, conn.protocol.primary().is_some(), "a change went unreported");
                assert_eq!(conn.reported, conn.protocol.history().counts().values().sum::<u64>());
                break;
            };
            trace!(self.net.now, "{} to {peer}: {action:?}", self.host);
            self.commit(peer)?;
            self.carry_out(peer, action)?;
        }
        Ok(())
    }

    fn carry_out(&mut self, peer: Host, action: Action) -> Step {
        let now = self.net.now;
        match action {
            Action::Dial => {
                let id = self.net.connect(self.host, peer);
                self.daemon.links.insert(id, Link { peer, ..Link::default() });
                self.conn(peer).protocol.handle_dialled(Ok(id), now);
            }
            Action::Accept(id) => self.net.accept(id),
            Action::Greet(id, header) => {
                self.link(id).outbox.push_back(header);
                self.flush_outbox(id);
            }
            Action::Up { .. } => {
                let conn = self.conn(peer);
                assert!(!conn.up, "it came up twice, with no drop in between");
                (conn.up, conn.heard) = (true, now);
                (conn.cursor, conn.writing, conn.owe_map) = (0, None, true);
            }
            Action::Finish(id) => {
                self.net.seal(id);
                while self.read_link(id, true)?.is_ok_and(|more| more) {}
                self.close(id);
                self.conn(peer).protocol.handle_finished(id, now);
            }
            Action::Close(id) => self.close(id),
            Action::Report { failure, was_up } => self.report(peer, &failure, was_up),
            Action::Forget => {
                let protocol = &self.conn(peer).protocol;
                if !protocol.is_wanted() && protocol.links().next().is_none() {
                    self.daemon.conns.remove(&peer);
                    self.folder.logs.remove(&peer);
                }
            }
            Action::HalfClose(_) | Action::Measure(_) => panic!("took an rdsd for a kernel"),
        }
        Ok(())
    }

    fn report(&mut self, peer: Host, failure: &Failure, was_up: bool) {
        let (now, timeout) = (self.net.now, self.settings.heartbeat_timeout);
        self.audit.report(self.host, peer, failure, was_up, now);
        let conn = self.conn(peer);
        conn.reported += 1;
        if was_up {
            assert!(std::mem::take(&mut conn.up), "it dropped without being up");
            let cause = conn.protocol.history().cause().map(|cause| &cause.failure);
            assert_eq!(cause, Some(failure), "the first cause is not the one recorded");
        }
        let silence = now - conn.heard;
        assert!(failure.reason != DropReason::HbTimeout || silence >= timeout, "after {silence:?}");
    }

    fn close(&mut self, id: LinkId) {
        self.daemon.links.remove(&id).expect("a link is closed once");
        self.net.close(id);
    }

    fn schedule(&mut self, peer: Host) {
        let (now, conn) = (self.net.now, self.conn(peer));
        let Some(mut at) = conn.protocol.deadline() else { return };
        if at - now > 500 * MILLISECOND {
            at = Time::from_nanos(at.as_nanos().next_multiple_of(COARSE.as_nanos() as u64));
        }
        conn.scheduled = Some(conn.scheduled.map_or(at, |old| old.min(at)));
    }
}
