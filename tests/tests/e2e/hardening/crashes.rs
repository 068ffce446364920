//! Streams through random faults, and a crash at every step of a commit.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use rds_client::RdsSocket;
use rds_client::control::ConnectionState;
use rds_tests::certificates::Authority;
use rds_tests::{
    Daemon, Netns, Process, Signal, address, address_pair, scale, skip, wait_for, wait_until,
};

use super::support::*;
use crate::support::{FAULTS, inflict};

/// The options of the audit in each direction.
const SHORT_AND_LONG: [&str; 2] = ["-r 5000 -m 4096", "-r 200 -m 300000"];

#[test]
fn audited_streams_survive_random_faults() {
    let Some(netns) = Netns::new() else { return };
    let (a, b) = pair(Daemon::builder().netns(&netns));
    survive_random_faults(&netns, [a, b], SHORT_AND_LONG);
}

#[test]
fn audited_streams_survive_random_faults_over_tls() {
    let Some(netns) = Netns::new() else { return };
    let (authority, (a, b)) = (Authority::new("faults"), address_pair());
    let [a, b] = [a, b].map(|address| authority.start(Daemon::builder().netns(&netns), address));
    survive_random_faults(&netns, [a, b], SHORT_AND_LONG);
}

#[test]
fn bundled_streams_survive_random_faults() {
    let Some(netns) = Netns::new() else { return };
    let (a, b) = pair(Daemon::builder().netns(&netns));
    let bundled = survive_random_faults(&netns, [a, b], ["-r 200000 -m 200"; 2]);
    assert!(bundled > 0, "no fault struck a daemon that had written a bundle");
}

/// Returns how many of the faults struck a daemon that had written bundles.
fn survive_random_faults(netns: &Netns, [a, b]: [Daemon; 2], options: [&str; 2]) -> u64 {
    let seed = scale("RDS_SEED", fastrand::u64(..));
    println!("RDS_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let audits = Audits::start(&a, &b, options);
    let (mut daemons, mut made, mut bundled) = ([a, b], [0u64; 4], 0);
    let faults = scale("RDS_FAULTS", 100);
    while made.iter().sum::<u64>() < faults {
        let (victim, kind) = (random.usize(..2), random.usize(..4));
        // The other faults land in the recovery from the one before.
        if random.u8(..4) > 0 {
            let before = counter(&daemons[victim], "recv_messages");
            wait_until("messages to arrive", || {
                counter(&daemons[victim], "recv_messages") > before
            });
            bundled += u64::from(counter(&daemons[victim], "link_bundled_writes") > 0);
        }
        thread::sleep(Duration::from_micros(random.u64(..10_000)));
        made[kind] += u64::from(inflict(netns, &mut daemons, victim, kind));
    }
    let messages = audits.finish();
    println!("{messages} messages through {made:?} of {FAULTS:?}, {bundled} after bundles");
    assert!(made.iter().all(|&count| count > 0), "a kind of fault never took effect: {made:?}");
    for daemon in &daemons {
        assert_eq!(
            (counter(daemon, "sockets_cut_off"), counter(daemon, "state_set_aside")),
            (0, 0)
        );
    }
    bundled
}

/// How many words the journal says that an unfinished commit has.
fn pending_words(daemon: &Daemon) -> u64 {
    const COUNT_AT: u64 = 40;
    let (journal, mut word) = (File::open(&state_files(daemon, "journal")[0]).unwrap(), [0; 8]);
    journal.read_exact_at(&mut word, COUNT_AT).unwrap();
    u64::from_ne_bytes(word)
}

/// Runs the daemon until it dies at that step, or until `done`. Returns whether it died.
fn crashes_at(daemon: &Daemon, step: u64, done: impl Fn() -> bool) -> bool {
    let mut process = Process::spawn(daemon.command_line().env("RDSD_CRASH_AT", step.to_string()));
    let died = wait_for("a crash, or the end of the work", || {
        if process.is_running() { done().then_some(false) } else { Some(true) }
    });
    process.signal(Signal::SIGKILL);
    let end = process.wait();
    assert_eq!(end.status.signal(), Some(Signal::SIGKILL as i32), "{end}");
    died
}

/// Each round has the daemon copy, send, deliver, acknowledge, loop back and discard messages. It
/// dies one step later than in the round before, and then at each step of the replay.
#[test]
fn a_crash_at_any_step_of_a_commit_or_its_replay_loses_nothing() {
    if !cfg!(debug_assertions) {
        return skip("only a debug build of rdsd has RDSD_CRASH_AT");
    }
    let options = Daemon::builder().set("socket.linger", "0s").set("reconnect.max_delay", "20ms");
    let (mut victim, peer) = pair(options);
    let routes = [(&victim, &peer), (&peer, &victim), (&victim, &victim)];
    let routes = routes.map(|(from, to)| (from.bind(0), to.bind(0)));
    let flushed = |(from, _): &(RdsSocket, _)| from.flush_timeout(Duration::ZERO).is_ok();
    let absent = address();
    routes.iter().for_each(|(from, to)| expect_no_more(from, to));

    let (mut replay_crashes, mut survivals, mut step) = (0, 0, 0u32);
    // Batches differ from round to round, so one that needed fewer steps is not yet the end.
    while survivals < 3 {
        step += 1;
        let doomed = victim.bind(0);
        victim.kill();
        // Five such messages make each ring grow, or wrap.
        let numbers = 5 * step..5 * step + 5;
        routes.iter().for_each(|(from, to)| send_all(from, name(to), numbers.clone(), 1500));
        send_all(&doomed, (absent, 9).into(), 0..3, 100);
        drop(doomed);

        let crashed = crashes_at(&victim, step.into(), || routes.iter().all(flushed));
        survivals = if crashed { 0 } else { survivals + 1 };
        for replay_step in 1..=pending_words(&victim) {
            assert!(crashes_at(&victim, replay_step, || false));
            assert_ne!(pending_words(&victim), 0, "an unfinished replay must be repeated");
            replay_crashes += 1;
        }
        victim.launch();
        for (from, to) in &routes {
            expect_all(to, numbers.clone(), 1500);
            expect_no_more(from, to);
            from.flush().unwrap();
        }
        wait_until("every charge to be returned", || {
            let report = report(&victim);
            report.sockets.len() == 4
                && report.sockets.iter().all(|s| s.send_queued == 0 && s.receive_queued == 0)
                && report.connections.iter().all(|connection| connection.queued_bytes == 0)
        });
        let report = report(&victim);
        assert_eq!(
            (report.counters["sockets_cut_off"], report.counters["state_set_aside"]),
            (0, 0)
        );
        assert!(report.connections.iter().any(|c| c.state == ConnectionState::Up));
    }
    println!("{step} steps, and {replay_crashes} crashes in replays");
    assert!(step > 25 && replay_crashes > 50, "{step} steps, {replay_crashes} in replays");
}
