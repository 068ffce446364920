//! Hosts with the real connection state machine, in virtual time. All follows from a seed.
//!
//! `RDS_SIM_SEED=N` replays one seed and prints all that happens. `RDS_SIM_SEEDS=N` runs that many.

mod audit;
mod daemon;
mod net;
mod world;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, panic, thread};

use fastrand::Rng;
use rds_proto::DropReason;
use rds_proto::TransportKind::{Ib, Iwarp, Tcp};
use rds_proto::connection::Settings;

use daemon::COARSE;
use net::Wiring;
use world::{Fault, World};

/// An index, in the order of addresses.
type Host = usize;
const MAX_HOSTS: usize = 4;

const MICROSECOND: Duration = Duration::from_micros(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// The daemon's own.
const DEFAULTS: Settings = Settings {
    heartbeat_interval: SECOND,
    heartbeat_timeout: Duration::from_secs(3),
    min_delay: MILLISECOND,
    max_delay: SECOND,
    attempt_timeout: Duration::from_secs(3),
};

static REPLAY: LazyLock<Option<u64>> = LazyLock::new(|| number("RDS_SIM_SEED"));

macro_rules! trace {
    ($now:expr, $($text:tt)*) => {
        if $crate::REPLAY.is_some() {
            println!("{:11.6} {}", $now.as_nanos() as f64 / 1e9, format_args!($($text)*));
        }
    };
}
use trace;

fn number(name: &str) -> Option<u64> {
    Some(env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Every order of magnitude between the two is as likely as any other.
fn span(rng: &mut Rng, least: Duration, most: Duration) -> Duration {
    let octaves = (most.as_nanos() / least.as_nanos()).ilog2();
    let floor = (least.as_nanos() as u64) << rng.u32(..=octaves);
    Duration::from_nanos(rng.u64(floor..=(2 * floor).min(most.as_nanos() as u64)))
}

fn wiring(rng: &mut Rng) -> Wiring {
    Wiring {
        kind: [Tcp, Tcp, Ib, Iwarp][rng.usize(..4)],
        latency: span(rng, 2 * MICROSECOND, 5 * MILLISECOND),
        pace: span(rng, MICROSECOND, MILLISECOND),
        window: 4 << rng.u32(..6),
        retry_limit: span(rng, 500 * MILLISECOND, 8 * SECOND),
    }
}

fn settings(rng: &mut Rng) -> Settings {
    let heartbeat_interval = span(rng, 200 * MILLISECOND, 2 * SECOND);
    let unusual = Settings {
        heartbeat_interval,
        heartbeat_timeout: heartbeat_interval + span(rng, 300 * MILLISECOND, 3 * SECOND),
        min_delay: span(rng, MILLISECOND, 100 * MILLISECOND),
        max_delay: span(rng, 100 * MILLISECOND, 2 * SECOND),
        attempt_timeout: span(rng, 300 * MILLISECOND, 4 * SECOND),
    };
    if rng.bool() { DEFAULTS } else { unusual }
}

fn two_of(rng: &mut Rng, hosts: usize) -> (Host, Host) {
    let first = rng.usize(..hosts);
    (first, (first + rng.usize(1..hosts)) % hosts)
}

/// Runs a scenario for each seed, and checks that between them they met all of `expected`.
fn explore(seeds: u64, expected: &[&str], scenario: fn(Rng) -> World) {
    if let Some(seed) = *REPLAY {
        return drop(scenario(Rng::with_seed(seed)));
    }
    let mut tally = BTreeMap::<_, u64>::new();
    for seed in 0..number("RDS_SIM_SEEDS").unwrap_or(seeds) {
        let Ok(world) = panic::catch_unwind(|| scenario(Rng::with_seed(seed))) else {
            let test = thread::current().name().unwrap_or_default().to_owned();
            panic!("replay: RDS_SIM_SEED={seed} cargo test -p rds-proto --test sim {test}");
        };
        for (what, count) in world.audit.tally {
            *tally.entry(what).or_default() += count;
        }
        tally.entry("most steps").and_modify(|most| *most = world.steps.max(*most)).or_default();
    }
    println!("{tally:#?}");
    expected.iter().for_each(|what| assert!(tally.contains_key(what), "no seed came to {what}"));
}

/// Faults of every kind, so close together that many strike during a handshake or a recovery.
fn chaos(mut rng: Rng) -> World {
    let hosts = rng.usize(2..=MAX_HOSTS);
    let all: Vec<_> = (0..hosts).map(|_| settings(&mut rng)).collect();
    let mut world = World::new(wiring(&mut rng), &all, rng.fork());
    // Each run leaves some kinds out, so that the others meet more often.
    let kinds: Vec<_> = (0..13).filter(|&kind| kind == 0 || rng.bool()).collect();
    let (slowest, longest) = (SECOND / (1 << rng.u32(..10)), 8 * SECOND / (1 << rng.u32(..6)));
    for _ in 0..rng.u32(5..60) {
        let (from, to) = two_of(&mut rng, hosts);
        world.send(from, to, rng.u32(..12), 4);
        world.run_for(span(&mut rng, 5 * MICROSECOND, slowest));
        let ((host, peer), lasting) =
            (two_of(&mut rng, hosts), span(&mut rng, 50 * MICROSECOND, longest));
        let faults: &[_] = match kinds[rng.usize(..kinds.len())] {
            0 => &[Fault::Reset(host, peer)],
            1 => &[Fault::Reset(host, peer), Fault::Reset(peer, host)],
            2 => &[Fault::Sever { host, silently: rng.bool() }],
            3 => &[Fault::Cut(host, peer)],
            4 => &[Fault::Cut(host, peer), Fault::Cut(peer, host)],
            5 => &[Fault::Freeze(host)],
            6 => &[Fault::Clog(host)],
            7 => &[Fault::Stop(host)],
            8 => &[Fault::Kill(host, rng.u32(..20))],
            9 => &[Fault::Wipe(host)],
            10 => &[Fault::PowerCut(host)],
            11 => &[Fault::Failover(host)],
            _ => {
                world.reconfigure(host, settings(&mut rng));
                &[]
            }
        };
        faults.iter().for_each(|&fault| world.inflict(fault, lasting));
    }
    // Time for one heartbeat to time out, an attempt to hang, and the longest wait after it.
    world.run_for(world.calm_at - world.net.now);
    assert!(world.run_until(world.calm_at + 13 * SECOND, World::is_settled), "it did not resume");
    // Packets of dead links may still turn up, and end the one that is alive.
    world.run_for(20 * SECOND);
    assert!(world.run_until(world.net.now + 13 * SECOND, World::is_settled), "it did not resume");
    world.stays_settled();
    world
}

#[test]
fn faults_lose_duplicate_and_reorder_nothing() {
    let expected = [
        "daemon_restart",
        "duplicate",
        "hb_timeout",
        "ib_req_while_conn_up",
        "ib_req_while_connecting",
        "ib_send_comp_err",
        "iw_req_while_connecting",
        "killed in a commit",
        "paused",
        "peer_restart",
        "reconnect_timeout",
        "stopped",
        "tcp_replaced",
        "user_reset",
    ];
    explore(4000, &expected, chaos);
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| chaos(Rng::with_seed(seed)));
        assert_eq!((first.steps, first.audit.outages), (second.steps, second.audit.outages));
    }
}

#[test]
fn a_silent_peer_is_named_and_traffic_resumes_when_it_returns() {
    explore(1000, &["hb_timeout"], |mut rng| {
        let wiring = Wiring { retry_limit: 8 * SECOND, ..wiring(&mut rng) };
        let mut world = World::new(wiring, &[DEFAULTS; 2], rng.fork());
        let (host, peer) = two_of(&mut rng, 2);
        world.send(host, peer, 1, 1);
        world.run_for(SECOND + span(&mut rng, MILLISECOND, 2 * SECOND));
        world.send(peer, host, rng.u32(..3), 4);
        world.run_for(span(&mut rng, MICROSECOND, SECOND));

        let (start, lasting) = (world.net.now, span(&mut rng, 4 * SECOND, 25 * SECOND));
        let faults: &[_] = match rng.u8(..3) {
            0 => &[Fault::Freeze(peer)],
            1 => &[Fault::PowerCut(peer)],
            _ => &[Fault::Cut(host, peer), Fault::Cut(peer, host)],
        };
        faults.iter().for_each(|&fault| world.inflict(fault, lasting));
        world.send(host, peer, rng.u32(..100), 4);
        world.run_for(DEFAULTS.heartbeat_timeout + 3 * COARSE);
        let seen = world.audit.outages.iter().filter(|drop| drop.host == host && drop.at >= start);
        assert_eq!(seen.map(|drop| drop.reason).collect::<Vec<_>>(), [DropReason::HbTimeout]);

        world.run_for(world.calm_at - world.net.now);
        let delivered = |world: &World| world.audit.tally.get("delivered").copied();
        let before = delivered(&world);
        world.send(host, peer, 1, 1);
        let limit = if wiring.kind == Tcp { 2 * SECOND } else { 4 * SECOND };
        let resumed = world.run_until(world.calm_at + limit, |world| delivered(world) > before);
        assert!(resumed, "nothing arrived within {limit:?}");
        assert!(world.run_until(world.net.now + 5 * SECOND, World::is_settled));
        world
    });
}

#[test]
fn slow_links_and_slow_readers_are_not_taken_for_silence() {
    explore(500, &["paused"], |mut rng| {
        let wiring =
            Wiring { pace: span(&mut rng, MILLISECOND, 200 * MILLISECOND), ..wiring(&mut rng) };
        let mut world = World::new(wiring, &[DEFAULTS; 2], rng.fork());
        world.send(0, 1, 1, 1);
        assert!(world.run_until(world.net.now + 10 * SECOND, World::is_settled));
        for _ in 0..6 {
            let (host, peer) = two_of(&mut rng, 2);
            // One message can take longer than the timeout, and a heartbeat cannot pass it.
            world.send(host, peer, rng.u32(..4), 60);
            match rng.u8(..3) {
                0 => world.inflict(Fault::Freeze(host), span(&mut rng, MILLISECOND, SECOND)),
                _ => world.inflict(Fault::Clog(peer), span(&mut rng, SECOND, 10 * SECOND)),
            }
            world.run_for(span(&mut rng, 3 * SECOND, 6 * SECOND));
        }
        assert!(world.run_until(world.net.now + 300 * SECOND, World::is_settled));
        assert_eq!(world.audit.outages, []);
        world.stays_settled();
        world
    });
}

#[test]
fn hosts_that_dial_each_other_at_once_soon_agree_on_one_link() {
    explore(1000, &["ib_req_while_connecting"], |mut rng| {
        let wiring = wiring(&mut rng);
        let mut world = World::new(wiring, &[DEFAULTS; MAX_HOSTS], rng.fork());
        for _ in 0..20 {
            let (from, to) = two_of(&mut rng, MAX_HOSTS);
            world.send(from, to, 1, 1);
            world.run_for(span(&mut rng, MICROSECOND, 2 * wiring.latency));
            world.send(to, from, 1, 1);
        }
        assert!(world.run_until(world.net.now + SECOND / 2, World::is_settled), "the race went on");
        world.stays_settled();
        world
    });
}
