//! Faults of every kind, so close together that many strike during a handshake or a recovery.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use rds_proto::TransportKind;
use strum::IntoEnumIterator;

use super::app::{App, NOBODY, Role};
use super::audit::SHORTEST;
use super::daemon::Daemon;
use super::faults::Fault;
use super::linux::Linux;
use super::setup::{any_wiring, config, socket, two_of};
use super::world::{Stack, World};
use super::{Host, MAX_HOSTS, MICROSECOND, MILLISECOND, SECOND, Tally};
use super::{between, explore_fully, host_of, span};
use crate::config::{Config, ExtendedConfig};
use crate::datapath::heuristics::Heuristic;

/// Time for a heartbeat to time out, an attempt to hang, and the longest wait after that; or for
/// TCP's next retransmission after the longest partition.
const RECOVERY: Duration = Duration::from_secs(20);

fn vary_timers(config: &mut Config, rng: &mut Rng) {
    let Config { heartbeat, reconnect, .. } = config;
    heartbeat.interval = span(rng, 200 * MILLISECOND, 2 * SECOND);
    heartbeat.timeout = heartbeat.interval + span(rng, 300 * MILLISECOND, 3 * SECOND);
    reconnect.min_delay = span(rng, MILLISECOND, 100 * MILLISECOND);
    reconnect.max_delay = span(rng, 100 * MILLISECOND, 2 * SECOND);
    reconnect.timeout = span(rng, 300 * MILLISECOND, 4 * SECOND);
}

fn vary_paths(config: &mut ExtendedConfig, rng: &mut Rng) {
    config.added.tcp.paths = [1, 2, 3, 8][rng.usize(..4)];
}

/// Buffers are small, so that senders block and ports congest.
fn any_daemon(host: Host, kind: TransportKind, longest: usize, rng: &mut Rng) -> Stack {
    let mut daemon = Daemon::new(config(host, kind));
    let config = &mut daemon.config;
    config.socket.send_buffer = between(rng, longest.max(4096), 1 << 20) as u32;
    config.socket.receive_buffer = between(rng, 4096, 256 << 10) as u32;
    config.limits.receive_overrun = rng.u64(..2) << rng.u32(..20);
    if rng.bool() {
        vary_timers(config, rng);
    }
    vary_paths(config, rng);
    daemon.without = Heuristic::iter().filter(|_| rng.u8(..4) == 0).collect();
    Stack::Rdsd(Box::new(daemon))
}

struct Chaos {
    world: World,
    rng: Rng,
    /// The sockets that both send and receive.
    sockets: Vec<SocketAddr>,
    linux: Option<Host>,
    longest: usize,
}

impl Chaos {
    fn new(mut rng: Rng) -> Self {
        let (wiring, hosts) = (any_wiring(&mut rng), rng.usize(2..=MAX_HOSTS));
        let longest = between(&mut rng, 64, (2 * wiring.window).min(300 << 10));
        // No kernel speaks RDS over iWARP.
        let linux = (wiring.kind != TransportKind::Iwarp && rng.bool()).then(|| rng.usize(..hosts));
        let (mut stacks, mut apps, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
        for host in 0..hosts {
            if linux == Some(host) {
                let mut linux = Linux::new(socket(host, 0));
                linux.answers_pings = rng.u8(..4) > 0;
                sockets.push(linux.address);
                stacks.push(Stack::Linux(linux));
                continue;
            }
            stacks.push(any_daemon(host, wiring.kind, longest, &mut rng));
            for number in 0..rng.usize(1..=3) {
                let role = if rng.bool() { Role::Threads } else { Role::EventLoop };
                let mut app = App::new(socket(host, number), role);
                app.tos = rng.u8(..4) / 3;
                sockets.push(app.address);
                apps.push(app);
            }
        }
        let mut leaver = App::new(socket(host_of(apps[0].address.ip()), 9), Role::SendAndClose);
        for _ in 0..rng.u32(..20) {
            let to = sockets[rng.usize(..sockets.len())];
            leaver.plan.push_back((to, between(&mut rng, SHORTEST, longest)));
        }
        apps.push(leaver);
        Self { world: World::new(wiring, stacks, apps, rng.fork()), rng, sockets, linux, longest }
    }

    fn any_socket(&mut self) -> SocketAddr {
        self.sockets[self.rng.usize(..self.sockets.len())]
    }

    fn send_some(&mut self) {
        let (from, mut to) = (self.any_socket(), self.any_socket());
        let from_linux = self.linux == Some(host_of(from.ip()));
        if from_linux && from == to {
            return;
        }
        if !from_linux && self.rng.u8(..10) == 0 {
            to.set_port(NOBODY);
        }
        let least = if self.rng.u8(..4) == 0 { self.longest / 2 } else { SHORTEST };
        for _ in 0..self.rng.u32(..16) {
            self.world.send(from, to, between(&mut self.rng, least, self.longest));
        }
    }

    /// Has long messages come to a socket for a while, and returns it.
    fn flood(&mut self) -> SocketAddr {
        let (to, len) = (self.any_socket(), self.longest);
        for _ in 0..self.rng.u32(..8) {
            let (from, delay) = (self.any_socket(), span(&mut self.rng, MICROSECOND, SECOND / 4));
            if from != to {
                self.world
                    .after(delay, move |world| (0..4).for_each(|_| world.send(from, to, len)));
            }
        }
        to
    }

    const KINDS: u8 = 14;

    fn choose(&mut self, kind: u8) -> Vec<Fault> {
        let (host, peer) = two_of(&mut self.rng, self.world.machines.len());
        match kind {
            0 => vec![Fault::Reset(host, peer)],
            1 => vec![Fault::Reset(host, peer), Fault::Reset(peer, host)],
            2 => vec![Fault::Sever { host, silently: self.rng.bool() }],
            3 => vec![Fault::Cut(host, peer)],
            4 => vec![Fault::Cut(host, peer), Fault::Cut(peer, host)],
            5 => vec![Fault::Freeze(host)],
            6 => vec![Fault::Distract(self.flood())],
            7 => vec![Fault::Stop(host)],
            8 => vec![Fault::Kill(host, between(&mut self.rng, 1, 200) as u64 - 1)],
            9 => vec![Fault::Wipe(host)],
            10 => vec![Fault::PowerCut(host)],
            11 => vec![Fault::Failover(host)],
            12 => {
                let to = Some(self.any_socket()).filter(|_| self.rng.bool());
                vec![Fault::Cancel(self.any_socket(), to)]
            }
            _ => {
                self.change_settings(host);
                Vec::new()
            }
        }
    }

    fn change_settings(&mut self, host: Host) {
        let Some(daemon) = self.world.daemon(host) else { return };
        vary_timers(&mut daemon.config, &mut self.rng);
        vary_paths(&mut daemon.config, &mut self.rng);
        let config = daemon.config.clone();
        // A daemon that is stopping refuses, and the next one starts with it.
        self.world.call(host, |engine| engine.reconfigure_extended(config));
    }
}

fn chaos(rng: Rng) -> Tally {
    let mut chaos = Chaos::new(rng);
    let rng = &mut chaos.rng.fork();
    let (from, to) = (chaos.sockets[0], chaos.sockets[chaos.sockets.len() - 1]);
    // Each run leaves some kinds out, so that the others meet more often.
    let kinds: Vec<_> = (0..Chaos::KINDS).filter(|&kind| kind == 0 || rng.bool()).collect();
    let (slowest, longest) = (SECOND / (1 << rng.u32(..10)), 8 * SECOND / (1 << rng.u32(..4)));
    for _ in 0..rng.u32(5..60) {
        chaos.send_some();
        chaos.world.run_for(span(rng, 5 * MICROSECOND, slowest));
        // Some faults must outlast a timeout, or a flood.
        let shortest = if rng.u8(..4) == 0 { longest / 2 } else { 50 * MICROSECOND };
        let lasting = span(rng, shortest, longest);
        for fault in chaos.choose(kinds[rng.usize(..kinds.len())]) {
            fault.inflict(&mut chaos.world, lasting);
        }
    }
    let mut world = chaos.world;
    world.settle(RECOVERY);
    // Packets of dead links may still turn up, and end the one that is alive.
    world.run_for(20 * SECOND);
    world.send(from, to, SHORTEST);
    world.settle(RECOVERY);
    world.finish()
}

#[test]
fn faults_lose_nothing_and_everything_resumes() {
    let expected = [
        "Linux refuses a link",
        "Linux waits for congestion",
        "blocked in send",
        "cong_ports_marked",
        "daemon_restart",
        "hb_timeout",
        "ib_req_while_conn_up",
        "ib_req_while_connecting",
        "ib_send_comp_err",
        "iw_req_while_connecting",
        "killed in a commit",
        "link_bundled_writes",
        "link_loans",
        "notice",
        "peer_restart",
        "reconnect_timeout",
        "recv_duplicates",
        "recv_grant_waits",
        "recv_landed",
        "recv_pauses",
        "refused by congestion",
        "send buffer full",
        "send_backlogged",
        "send_cancelled",
        "stopped",
        "tcp_replaced",
        "user_reset",
    ];
    explore_fully(&expected, |rng| {
        let tally = chaos(rng);
        let blamed = tally.contains_key("peer_restart");
        assert!(!blamed || tally.contains_key("state lost"), "no peer lost its state");
        tally
    });
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..10 {
        assert_eq!(chaos(Rng::with_seed(seed)), chaos(Rng::with_seed(seed)), "seed {seed}");
    }
}
