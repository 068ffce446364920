//! The addresses served, and who gets in through them.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::bail;
use rds_ipc::control::{EventKind, Refusal, RefusalCode};
use rds_proto::connection::History;
use rds_proto::transport::{LinkId, ListenError};
use rds_proto::{ConnKey, DropReason, Failure, TransportKind};

use super::{Engine, connections};

/// A daemon that was just killed may hold its ports a moment longer than its lock.
const PORT_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub(super) struct Listener {
    pub(super) kind: TransportKind,
    /// Why it is not listening yet.
    pub(super) waiting: Option<String>,
    pub(super) failures: History,
}

impl Engine {
    /// The transport of a local address, if it is served. With no listeners, loopback is.
    #[inline]
    pub(super) fn serving(&self, address: IpAddr) -> Option<TransportKind> {
        if self.listeners.is_empty() {
            return address.is_loopback().then_some(TransportKind::Loop);
        }
        self.listeners.get(&address).map(|listener| listener.kind)
    }

    pub(super) fn not_served(&self, address: IpAddr) -> Refusal {
        RefusalCode::AddressNotServed
            .because(format_args!("rdsd does not serve {address}; it serves {}", self.served()))
    }

    /// The addresses served, in words.
    pub fn served(&self) -> String {
        const SHOWN: usize = 8;
        let mut names: Vec<_> =
            self.listeners.iter().take(SHOWN).map(|(ip, l)| format!("{ip} ({})", l.kind)).collect();
        match self.listeners.len() {
            0 => names.push("loopback only".into()),
            1..=SHOWN => {}
            all => names.push(format!("and {} more", all - SHOWN)),
        }
        names.join(", ")
    }

    pub(super) fn listen_at_start(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        for (address, kind) in self.config.listeners().collect::<Vec<_>>() {
            while let Err(error) = self.listen(address, kind) {
                if start.elapsed() > PORT_PATIENCE {
                    bail!("cannot serve {address} over {kind}: {error}");
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// A daemon that can serve nothing, and has nobody's sockets to keep, was started by mistake.
    pub(super) fn require_a_listener(&self) -> anyhow::Result<()> {
        let describe = |(ip, l): (&IpAddr, &Listener)| {
            Some(format!("cannot serve {ip} over {}: {}", l.kind, l.waiting.as_ref()?))
        };
        let absent: Vec<_> = self.listeners.iter().filter_map(describe).collect();
        let expected = !self.sockets.is_empty() || !self.config.bonding.groups.is_empty();
        if !absent.is_empty() && absent.len() == self.listeners.len() && !expected {
            bail!("{}", absent.join("; "));
        }
        // Bonding is about to put its addresses in place, and complains if it cannot.
        let unbonded = self.listeners.iter().filter(|&(&ip, _)| !self.config.is_bonded(ip));
        unbonded.filter_map(describe).for_each(|why| tracing::warn!("{why}; waiting for it"));
        Ok(())
    }

    /// Serves an address. One that is absent is tried again at every sweep.
    pub(super) fn listen(
        &mut self,
        address: IpAddr,
        kind: TransportKind,
    ) -> Result<(), ListenError> {
        let transport = self.transports.find_or_make(kind, &self.config, &self.epoll);
        let waiting = match transport.and_then(|transport| transport.listen(address)) {
            Ok(()) => None,
            Err(ListenError::Absent(why)) => Some(why),
            Err(fatal) => return Err(fatal),
        };
        let fresh = Listener { kind, waiting: None, failures: History::default() };
        self.listeners.entry(address).or_insert(fresh).waiting = waiting;
        Ok(())
    }

    /// Stops taking links on an address. Its entry and its connections are the caller's business.
    pub(super) fn unlisten(&mut self, address: IpAddr) {
        if let Some(transport) =
            self.listeners.get(&address).and_then(|l| self.transports.find(l.kind))
        {
            transport.unlisten(address);
        }
    }

    pub(super) fn retry_listeners(&mut self) {
        let waiting = self
            .listeners
            .iter()
            .filter(|(_, listener)| listener.waiting.is_some() && !self.stopping);
        for (address, kind) in
            waiting.map(|(&address, listener)| (address, listener.kind)).collect::<Vec<_>>()
        {
            let result = self.listen(address, kind);
            let Some(listener) = self.listeners.get_mut(&address) else { continue };
            match result {
                Err(error) => listener.waiting = Some(error.to_string()),
                Ok(()) if listener.waiting.is_none() => {
                    tracing::info!(%address, transport = %kind, "listening")
                }
                Ok(()) => {}
            }
        }
    }

    /// Decides on an incoming link, before any state is made for it.
    pub(super) fn admit(&mut self, kind: TransportKind, id: LinkId, key: ConnKey) {
        match self.connection_for_link(kind, key) {
            Ok(index) => {
                self.insert_link(kind, id, index, true);
                let early = self.waits_for_base_lane(key);
                let protocol = &mut self.conns[index].protocol;
                if self.stopping {
                    protocol.shut_down(connections::stopping(), self.now);
                }
                if early {
                    protocol.handle_incoming_before_base_lane(id, self.now);
                } else {
                    protocol.handle_incoming(id, self.now);
                }
                self.settle(index);
            }
            Err(why) => {
                self.transports.get(kind).close(id);
                self.counters.conn_refused += 1;
                self.listener_failed(
                    key.local,
                    Some(key.remote),
                    DropReason::PeerRefused.with(why),
                );
            }
        }
    }

    fn connection_for_link(&mut self, kind: TransportKind, key: ConnKey) -> Result<usize, String> {
        let carrier =
            self.transport_between(key.local, key.remote).map_err(|refusal| refusal.message)?;
        if carrier != kind {
            return Err(format!("{} is reached over {carrier}, not {kind}", key.remote));
        }
        // A flood from strangers must not keep a known peer from reconnecting.
        let known =
            self.by_key.get(&key).is_some_and(|&index| self.conns[index].protocol.is_wanted());
        let limit = self.config.limits.pending_handshakes;
        if !known && self.handshakes >= limit {
            return Err(format!("rdsd has reached limits.pending_handshakes ({limit})"));
        }
        let index = self.connection(key).map_err(|refusal| refusal.message)?;
        match self.conns[index].protocol.transport() {
            same if same == kind => Ok(index),
            other => Err(format!("the connection to {} still uses {other}", key.remote)),
        }
    }

    pub(super) fn listener_failed(
        &mut self,
        local: IpAddr,
        remote: Option<IpAddr>,
        failure: Failure,
    ) {
        let (reason, code, detail) =
            (failure.reason.name(), failure.reason.code(), failure.detail.clone());
        if let Some(suppressed) = self.throttle.admit(self.now) {
            let remote = remote.map(tracing::field::display);
            tracing::warn!(%local, remote, reason, code, detail, suppressed, "incoming link failed");
        }
        if let Some(listener) = self.listeners.get_mut(&local) {
            listener.failures.record(failure, false, self.now);
            listener.failures.recover(self.now);
        }
        self.hub.publish(EventKind::ConnectFailed {
            local,
            remote,
            tos: 0,
            reason: reason.into(),
            code,
            detail,
        });
    }

    /// Tells the log and the subscribers of a device or port that came, went or changed.
    pub fn device_changed(&mut self, name: String, change: String) {
        if let Some(suppressed) = self.throttle.admit(self.now) {
            tracing::info!(device = name, change, suppressed, "device changed");
        }
        self.hub.publish(EventKind::Device { name, change });
        self.sweep.look_soon(self.now);
    }
}
