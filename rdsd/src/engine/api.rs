//! What the control socket, the configuration and bonding ask of the engine.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use rds_ipc::control::{DetailedReport, EventKind, GroupReport, Refusal, RefusalCode, Report};
use rds_ipc::shm::RobustMutex;
use rds_proto::connection::{Connection, State};
use rds_proto::{ConnKey, Failure, TransportKind};
use rds_transport_tls::FileKind;

use super::{
    Credentials, Engine, Fingerprint, Opened, SocketNumber, actions, addresses, choice, closing,
    discard, drops, inbound, opening, outbound, reconfigure, report, routes, sending, teardown,
};
use crate::config::{Config, Error, ExtendedConfig, HostAddresses};
use crate::datapath::commit;
use crate::datapath::release::Why;
use crate::links::Trace;
use crate::logging::audit::Record;
use crate::table::SocketId;

impl Engine {
    /// The running configuration.
    pub fn config(&self) -> &Config {
        &self.cx.config
    }

    /// The same, with the keys of every release.
    pub fn extended_config(&self) -> &ExtendedConfig {
        &self.cx.config
    }

    /// [`Engine::reconfigure_extended`], with the added keys as they are.
    pub fn reconfigure(&mut self, new: Config) -> Result<(), Error> {
        self.reconfigure_extended(ExtendedConfig { base: new, added: self.cx.config.added.clone() })
    }

    /// Runs on `new` from now on, or says why not and leaves everything as it was.
    pub fn reconfigure_extended(&mut self, new: ExtendedConfig) -> Result<(), Error> {
        self.take_up(new, false).map(drop)
    }

    /// The same, and can `reread` the TLS files. Returns those whose contents have changed.
    pub(crate) fn take_up(
        &mut self,
        new: ExtendedConfig,
        reread: bool,
    ) -> Result<Vec<FileKind>, Error> {
        let changed =
            reconfigure::apply(&mut self.tables, &mut self.txn, &mut self.cx, new, reread)?;
        self.follower.iter().for_each(|follower| follower(&self.cx.config));
        Ok(changed)
    }

    /// Has `follower` called with each configuration that is taken up.
    pub(crate) fn on_reconfigure(&mut self, follower: impl Fn(&Config) + 'static) {
        self.follower = Some(Box::new(follower));
    }

    /// Moves the clock on by `skip` and takes one turn, in place of
    /// [`Handle::drive`](super::Handle::drive). Returns whether the engine would then sleep.
    pub fn step(&mut self, skip: Duration) -> bool {
        self.cx.clock.skip(skip);
        self.tables.sockets.expect_doorbells();
        !self.turn() && self.prepare_to_sleep().is_some()
    }

    /// [`Engine::detailed_report`], without the details.
    pub fn report(&mut self, with_queues: bool) -> Report {
        self.detailed_report(with_queues).into()
    }

    /// Everything that there is to show. Sockets that have been closed unnoticed are not in it.
    pub fn detailed_report(&mut self, with_queues: bool) -> DetailedReport {
        let Self { tables, txn, cx, .. } = self;
        outbound::catch_up(tables, txn, cx);
        report::make(tables, cx, self.started, &self.groups, with_queues)
    }

    /// The addresses served, in words.
    pub fn served(&self) -> String {
        self.tables.links.listeners.describe()
    }

    /// Makes an unbound socket, whose owner is in no group.
    pub fn open_socket(&mut self, owner: Credentials) -> Result<Opened, Refusal> {
        self.open_socket_with_groups(owner, &[])
    }

    /// Makes an unbound socket. `ports.rules` go by its owner and these groups.
    pub(crate) fn open_socket_with_groups(
        &mut self,
        owner: Credentials,
        groups: &[u32],
    ) -> Result<Opened, Refusal> {
        opening::open(&mut self.tables, &mut self.txn, &mut self.cx, owner, groups, None)
    }

    /// Makes a service socket, through which the process `pid` takes part in a socket's operations.
    /// It counts among the sockets of that socket's user.
    pub fn open_service(&mut self, number: SocketNumber, pid: u32) -> Result<Opened, Refusal> {
        let owner = Credentials { uid: self.tables.sockets[self.bound_id(number)?].uid, pid };
        opening::open(&mut self.tables, &mut self.txn, &mut self.cx, owner, &[], Some(number))
    }

    /// The socket that a descriptor belongs to.
    pub fn identify(&self, shown: Fingerprint) -> Result<SocketNumber, Refusal> {
        let id = self.tables.sockets.identify(shown).ok_or_else(unknown_socket)?;
        Ok(SocketNumber(self.tables.sockets[id].number))
    }

    /// The files that a socket's application maps.
    pub fn socket_files(&mut self, number: SocketNumber) -> Result<[OwnedFd; 3], Refusal> {
        let files = self.cx.folder.open_for_client(number.0);
        files.map_err(|e| drops::out_of_resources(&mut self.cx, "open a socket's files", &e))
    }

    /// The locks between a socket's threads and processes, which the daemon never takes.
    pub(crate) fn locks(&self, number: SocketNumber) -> Result<[&RobustMutex; 2], Refusal> {
        let client = &self.tables.sockets[self.open_id(number)?].client;
        Ok([&client.send_lock, &client.receive_lock])
    }

    /// Binds, and returns the address with its port.
    pub fn bind(
        &mut self,
        number: SocketNumber,
        wanted: SocketAddr,
        transport: Option<TransportKind>,
    ) -> Result<SocketAddr, Refusal> {
        let id = self.open_id(number)?;
        opening::bind(&mut self.tables, &mut self.txn, &mut self.cx, id, wanted, transport)
    }

    /// Sizes the buffers, within the limits.
    pub fn set_buffers(
        &mut self,
        number: SocketNumber,
        send: Option<u32>,
        receive: Option<u32>,
    ) -> Result<(), Refusal> {
        let id = self.open_id(number)?;
        opening::set_buffers(&mut self.tables, &mut self.txn, &mut self.cx, id, send, receive)
    }

    /// Says whether a socket's messages to `to` would be taken.
    pub fn check_route(&mut self, number: SocketNumber, to: IpAddr) -> Result<(), Refusal> {
        let id = self.bound_id(number)?;
        let Self { tables, txn, cx, .. } = self;
        let choice =
            choice::for_socket(tables, txn, cx, id, to.to_canonical(), routes::Limit::Strict)?;
        actions::run(tables, txn, cx, choice.conn);
        Ok(())
    }

    /// Discards what a socket has queued, for one destination or all.
    pub fn cancel(&mut self, number: SocketNumber, to: Option<SocketAddr>) -> Result<(), Refusal> {
        let id = self.bound_id(number)?;
        let Self { tables, txn, cx, .. } = self;
        let to = to.map(|to| SocketAddr::new(to.ip().to_canonical(), to.port()));
        sending::discard(tables, txn, cx, id, discard::Filter { to, why: Why::Cancelled });
        // The caller may poll for writability as soon as it has the reply.
        let committed = commit(tables, txn, cx);
        tables.sockets.read_doorbell(&committed, id, cx.now);
        Ok(())
    }

    /// Gives a socket that was just made to a proxy, which `waker` wakes.
    pub(crate) fn attach_proxy(
        &mut self,
        number: SocketNumber,
        waker: Waker,
    ) -> Result<(), Refusal> {
        self.open_id(number).map(|id| self.tables.sockets.attach_proxy(id, waker))
    }

    /// The same for one that an earlier connection had. Returns its address.
    pub(crate) fn reattach_proxy(
        &mut self,
        number: SocketNumber,
        waker: Waker,
    ) -> Result<SocketAddr, Refusal> {
        self.tables.sockets.reattach_proxy(self.open_id(number)?, waker)
    }

    /// Takes a socket from its proxy, and may `close` it.
    pub(crate) fn detach_proxy(&mut self, number: SocketNumber, close: bool) {
        let Ok(id) = self.open_id(number) else { return };
        let Self { tables, txn, cx, .. } = self;
        tables.sockets.detach_proxy(id, cx.now);
        if close {
            closing::close(tables, txn, cx, id);
        }
    }

    /// Has the next turn look at a socket whose proxy has changed its queues.
    pub(crate) fn watch_for_proxy(&mut self, number: SocketNumber) {
        if let Ok(id) = self.open_id(number) {
            self.tables.sockets.watch_for_proxy(id, self.cx.now);
        }
    }

    /// Whether a socket was made for plain mode.
    pub(crate) fn is_plain(&self, number: SocketNumber) -> bool {
        self.open_id(number).is_ok_and(|id| self.tables.sockets[id].is_plain())
    }

    /// Counts a message that a plain-mode client wrote before it left, and that never found room.
    pub fn note_abandoned_send(&mut self, bound: SocketAddr) {
        closing::note_abandoned_send(&mut self.cx, bound);
    }

    /// Counts messages that a plain-mode client cancelled before they had found room.
    pub(crate) fn note_cancelled_sends(&mut self, count: u64) {
        self.cx.counters.send_cancelled += count;
    }

    /// Counts and logs a request that a limit has refused.
    pub fn note_refusal(&mut self, refusal: &Refusal) {
        drops::note_refusal(&mut self.cx, refusal);
    }

    /// Adds to the audit log.
    pub(crate) fn audit(&mut self, record: &Record) {
        self.cx.audit.write(record, &self.cx.config.added.ports.rules, self.cx.now);
    }

    /// Has the audit log count what it has left out. Call it last.
    pub(crate) fn finish_audit(&mut self) {
        self.cx.audit.finish();
    }

    /// Drops the connections that `failure` gives a cause for, and returns how many. They
    /// reconnect by themselves, and nothing is lost.
    pub fn reset_connections(
        &mut self,
        failure: impl Fn(ConnKey, TransportKind) -> Option<Failure>,
    ) -> u32 {
        teardown::reset(&mut self.tables, &mut self.txn, &mut self.cx, failure)
    }

    /// Traces the frames to and from some peers, until the result is dropped.
    pub(crate) fn start_trace(
        &mut self,
        peers: Vec<IpAddr>,
        tos: Option<u8>,
    ) -> Result<Rc<Trace>, Refusal> {
        self.tables.links.start_trace(peers, tos)
    }

    /// The connections for a type of service: its own lanes, and lane 0 where there are no others.
    pub(crate) fn connections_carrying(&self, tos: u8) -> HashSet<ConnKey> {
        let carries = |conn: &&Connection| {
            let is_shared = conn.key().tos == 0
                && !conn.is_branch()
                && !conn.transport().is_rdma()
                && conn.takes_lanes() != Some(true);
            conn.key().tos == tos || is_shared
        };
        let all = self.tables.peers.iter().map(|(_, conn)| conn.protocol());
        all.filter(carries).map(Connection::key).collect()
    }

    /// How many connections are up, and how many there are that anything needs.
    pub fn connections_up(&self) -> (usize, usize) {
        let peers = &self.tables.peers;
        let up = peers.iter().filter(|(_, conn)| conn.protocol().state() == State::Up).count();
        (up, peers.iter().filter(|(_, conn)| !conn.is_unused()).count())
    }

    /// Starts an orderly stop. It is over when [`Engine::has_links`] is false.
    pub fn begin_stop(&mut self) {
        let Self { tables, txn, cx, .. } = self;
        teardown::stop(tables, txn, cx);
        inbound::poll_transports(tables, txn, cx);
    }

    /// Whether any link is still open.
    pub fn has_links(&self) -> bool {
        !self.tables.links.is_empty()
    }

    /// Tells the log and the subscribers of a device or port that came, went or changed.
    pub fn device_changed(&mut self, name: String, change: String) {
        inbound::device_changed(&mut self.tables.links, &mut self.cx, name, change);
    }

    /// Tells the subscribers that a bonded port changed state, or took an address.
    pub(crate) fn bonded_port_changed(&self, name: String, change: String) {
        self.cx.hub.publish(EventKind::Device { name, change });
    }

    pub(crate) fn set_bonding_groups(&mut self, groups: Vec<GroupReport>) {
        self.groups = groups;
    }

    /// Takes the host's addresses as they now are, ahead of the changes that led there.
    pub(crate) fn set_host_addresses(&mut self, host: HostAddresses) {
        addresses::served::update(&mut self.tables, &mut self.txn, &mut self.cx, host);
    }

    /// Follows a local address as bonding, or something else, moves it.
    pub(crate) fn address_changed(&mut self, address: IpAddr, change: addresses::Change) {
        addresses::follow(&mut self.tables, &mut self.txn, &mut self.cx, address, change);
    }

    fn open_id(&self, number: SocketNumber) -> Result<SocketId, Refusal> {
        let sockets = &self.tables.sockets;
        let is_usable = |&id: &SocketId| sockets[id].is_open() && sockets[id].service.is_none();
        sockets.numbered(number.0).filter(is_usable).ok_or_else(unknown_socket)
    }

    fn bound_id(&self, number: SocketNumber) -> Result<SocketId, Refusal> {
        let id = self.open_id(number)?;
        self.tables.sockets[id].address.map(|_| id).ok_or_else(routes::not_bound)
    }
}

fn unknown_socket() -> Refusal {
    RefusalCode::UnknownSocket.because("that is not an open socket of this rdsd")
}
