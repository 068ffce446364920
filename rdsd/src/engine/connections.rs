//! Making, finding, resetting and removing connections.

use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::address;
use rds_proto::connection::{Connection, Durable, Settings, State};
use rds_proto::{ConnKey, DropReason, Failure, Time, TransportKind};

use super::discard::Why;
use super::transmit::Writer;
use super::{Engine, SocketNumber, Throttle};
use crate::state::Log;

/// At the limit, a connection with nothing queued gives way once it has been down this long.
const ABANDONED: Duration = Duration::from_secs(60);
/// Distant deadlines are rounded up to this, so that many idle connections share one wake-up.
const COARSE: u64 = 50_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    pub(super) messages: u64,
    pub(super) bytes: u64,
}

impl Traffic {
    #[inline]
    pub(super) fn add(&mut self, len: usize) {
        self.add_many(1, len as u64);
    }

    #[inline]
    pub(super) fn add_many(&mut self, messages: u64, bytes: u64) {
        self.messages += messages;
        self.bytes += bytes;
    }
}

/// A connection's state machine, with its log.
#[derive(Debug)]
pub(super) struct Conn {
    pub(super) protocol: Connection,
    pub(super) log: Log,
    pub(super) writer: Writer,
    /// Its entry in the engine's timers.
    pub(super) scheduled: Option<Time>,
    /// Pongs and notices in the log.
    pub(super) answers: u64,
    pub(super) sent: Traffic,
    pub(super) received: Traffic,
    pub(super) retransmitted: u64,
    /// The count of received messages when it was last paused.
    pub(super) paused_at: Option<u64>,
    /// When to remove it, if it is kept only so that its drops can be seen.
    pub(super) expires: Option<Time>,
    pub(super) throttle: Throttle,
    /// Its latest failure was logged, so its recovery should be.
    pub(super) logged: bool,
    /// The log's position at the last sweep.
    pub(super) swept: u32,
}

impl Engine {
    pub(super) fn settings(&self) -> Settings {
        let (heartbeat, reconnect) = (&self.config.heartbeat, &self.config.reconnect);
        Settings {
            heartbeat_interval: heartbeat.interval,
            heartbeat_timeout: heartbeat.timeout,
            min_delay: reconnect.min_delay,
            max_delay: reconnect.max_delay,
            attempt_timeout: reconnect.timeout,
        }
    }

    /// What carries messages between two addresses, if anything may.
    pub(super) fn transport_between(
        &self,
        local: IpAddr,
        remote: IpAddr,
    ) -> Result<TransportKind, Refusal> {
        let refuse = |why: String| Err(RefusalCode::Unreachable.because(why));
        match self.serving(local) {
            _ if !address::is_unicast(remote) || local.is_ipv4() != remote.is_ipv4() => {
                refuse(format!("{remote} cannot be reached from {local}"))
            }
            None => refuse(self.not_served(local).message),
            Some(_) if self.serving(remote).is_some() => Ok(TransportKind::Loop),
            Some(TransportKind::Loop) => refuse(format!(
                "rdsd serves loopback only; start it with --listen to reach {remote}"
            )),
            Some(_) if !self.config.peers.allows(remote) => {
                refuse(format!("{remote} is outside peers.allow"))
            }
            Some(kind) => Ok(kind),
        }
    }

    pub(super) fn key_for(
        &self,
        local: IpAddr,
        remote: IpAddr,
        tos: u8,
    ) -> Result<ConnKey, Refusal> {
        let lanes = self.transport_between(local, remote)?.is_rdma();
        Ok(ConnKey { local, remote, tos: if lanes { tos } else { 0 } })
    }

    /// Says whether a socket's messages to `to` would be taken.
    pub fn check_route(&mut self, number: SocketNumber, to: IpAddr) -> Result<(), Refusal> {
        let socket = &self.sockets[self.open_index(number)?];
        let local = socket
            .address
            .ok_or_else(|| RefusalCode::NotBound.because("the socket is not bound"))?;
        let tos = socket.client.tos.load(std::sync::atomic::Ordering::Relaxed) as u8;
        let index = self.connection(self.key_for(local.ip(), to.to_canonical(), tos)?)?;
        self.conns[index].protocol.want(self.now);
        self.settle(index);
        Ok(())
    }

    /// Finds a connection, or makes it.
    pub(super) fn connection(&mut self, key: ConnKey) -> Result<usize, Refusal> {
        if let Some(&index) = self.by_key.get(&key) {
            self.conns[index].expires = None;
            return Ok(index);
        }
        let limit = self.config.limits.connections;
        if self.conns.len() >= limit as usize && !self.evict() {
            let refusal = RefusalCode::Limit
                .because(format_args!("rdsd has reached limits.connections ({limit})"));
            self.note_refusal(&refusal);
            return Err(refusal);
        }
        let kind = self.transport_between(key.local, key.remote)?;
        let durable = Durable::new(fastrand::u32(..));
        let log = Log::create(&self.folder, self.journal.take_number(), key, &durable);
        let log = log.map_err(|error| self.out_of_resources("make a connection's log", &error))?;
        Ok(self.insert_connection(key, kind, durable, log))
    }

    pub(super) fn insert_connection(
        &mut self,
        key: ConnKey,
        kind: TransportKind,
        durable: Durable,
        log: Log,
    ) -> usize {
        let mut writer = Writer::default();
        writer.rewind(log.start());
        let own =
            log.runs().filter(|(_, run)| run.origin().is_some_and(|origin| origin.socket == 0));
        let mut protocol = Connection::new(key, kind, self.settings(), durable, fastrand::u64(..));
        if self.stopping {
            protocol.shut_down(stopping(), self.now);
        }
        let index = self.conns.insert(Conn {
            protocol,
            answers: own.map(|(_, run)| run.count()).sum(),
            log,
            writer,
            scheduled: None,
            sent: Traffic::default(),
            received: Traffic::default(),
            retransmitted: 0,
            paused_at: None,
            expires: None,
            throttle: Throttle::default(),
            logged: true,
            swept: 0,
        });
        self.by_key.insert(key, index);
        self.pending.add(index);
        self.publish_settings();
        index
    }

    /// Makes room for a connection by removing one that nobody would miss.
    fn evict(&mut self) -> bool {
        let spare = |conn: &Conn| {
            let long_down = conn
                .protocol
                .history()
                .down_since()
                .is_some_and(|since| self.now - since > ABANDONED);
            let same_host = conn.protocol.transport() == TransportKind::Loop;
            conn.log.queued() == 0
                && !conn.log.has_staged_runs()
                && (long_down || same_host || conn.expires.is_some())
        };
        let found = self.conns.iter().find(|(_, conn)| spare(conn)).map(|(index, _)| index);
        found
            .inspect(|&index| {
                self.destroy_connection(
                    index,
                    DropReason::ConnDestroy.with("limits.connections was reached"),
                )
            })
            .is_some()
    }

    /// Closes a connection's links, discards what it has queued, and removes it.
    pub(super) fn destroy_connection(&mut self, index: usize, failure: Failure) {
        self.conns[index].protocol.shut_down(failure.clone(), self.now);
        // Links that would drain at leisure are finished now.
        for id in self.conns[index].protocol.links().collect::<Vec<_>>() {
            self.conns[index].protocol.handle_link_failed(id, failure.clone(), self.now);
        }
        self.run_actions(index);
        if self.conns.contains(index) {
            self.discard_runs(index, Why::Unreachable, |_| true);
            self.remove_connection(index);
        }
    }

    /// For a connection with no links and no messages.
    pub(super) fn remove_connection(&mut self, index: usize) {
        self.commit();
        let conn = self.conns.remove(index);
        let key = conn.protocol.key();
        self.by_key.remove(&key);
        conn.scheduled.inspect(|&at| _ = self.timers.remove(&(at, index)));
        self.pending.remove(index);
        self.paused.remove(index);
        self.folder.remove(conn.log.id());
        if conn.protocol.is_wanted() {
            let slots = self.sockets.iter_mut().flat_map(|(_, socket)| &mut socket.slots);
            slots.for_each(|slot| _ = slot.route.take_if(|route| route.1 == index));
            if self.serving(key.remote).is_none()
                && !self.by_key.keys().any(|other| other.remote == key.remote)
            {
                self.take_map(key.remote, &[]);
            }
        }
        self.publish_settings();
    }

    /// Drops the connections that `failure` gives a cause for, and returns how many. They
    /// reconnect by themselves, and nothing is lost.
    pub fn reset_connections(
        &mut self,
        failure: impl Fn(ConnKey, TransportKind) -> Option<Failure>,
    ) -> u32 {
        let hit = |(index, conn): (usize, &Conn)| {
            Some((index, failure(conn.protocol.key(), conn.protocol.transport())?))
        };
        let chosen: Vec<_> = self.conns.iter().filter_map(hit).collect();
        let count = chosen.len() as u32;
        for (index, failure) in chosen {
            if let Some(conn) = self.conns.get_mut(index) {
                conn.protocol.reset(failure, self.now);
                self.settle(index);
            }
        }
        count
    }

    /// Starts an orderly stop. It is over when [`Engine::has_links`] is false.
    pub fn begin_stop(&mut self) {
        self.stopping = true;
        for address in self.listeners.keys().copied().collect::<Vec<_>>() {
            self.unlisten(address);
        }
        for index in self.conns.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.conns[index].protocol.shut_down(stopping(), self.now);
            self.settle(index);
        }
        self.poll_transports();
    }

    /// Whether any link is still open.
    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// How many connections are up, and how many there are.
    pub fn connections_up(&self) -> (usize, usize) {
        (
            self.conns.iter().filter(|(_, conn)| conn.protocol.state() == State::Up).count(),
            self.conns.len(),
        )
    }

    /// Makes sure that the engine wakes for a connection's next deadline. An earlier wake-up is
    /// left in place: it does no harm, and busy connections move their deadlines all the time.
    #[inline]
    pub(super) fn schedule(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        let Some(mut at) = conn.protocol.deadline() else { return };
        if (at - self.now).as_nanos() as u64 > 10 * COARSE {
            at = Time::from_nanos(at.as_nanos().next_multiple_of(COARSE));
        }
        if conn.scheduled.is_none_or(|old| at < old) {
            conn.scheduled.replace(at).inspect(|&old| _ = self.timers.remove(&(old, index)));
            self.timers.insert((at, index));
        }
    }
}

pub(super) fn stopping() -> Failure {
    DropReason::DaemonRestart.with("rdsd is stopping")
}
