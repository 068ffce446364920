//! A dead link is named quickly, and a live one never.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rds_client::Events;
use rds_client::control::EventKind;
use rds_tests::{Daemon, Netns, Signal, TIMEOUT, Traffic, scale, wait_until};

use super::support::*;

fn daemon_in(netns: &Netns) -> Daemon {
    Daemon::builder().netns(netns).listen(netns.address()).start()
}

fn next_drop(events: &mut Events) -> String {
    loop {
        let event = events.recv(Some(TIMEOUT)).unwrap().expect("no drop came");
        if let EventKind::Drop { reason, .. } = event.kind {
            return reason;
        }
    }
}

#[track_caller]
fn assert_never_dropped(daemons: [&Daemon; 2]) {
    for report in daemons.map(report) {
        assert_eq!(report.counters["conn_reset"], 0, "{:#?}", report.connections);
    }
}

#[test]
fn a_blackhole_is_named_within_5_s_and_traffic_resumes_within_2_s() {
    let Some((here, there)) = Netns::pair() else { return };
    // Since Linux 6.5 SYNs are repeated sooner. The promise must hold without that.
    for netns in [&here, &there] {
        netns.sh("f=/proc/sys/net/ipv4/tcp_syn_linear_timeouts; [ ! -e $f ] || echo 0 >$f");
    }
    let (a, b) = (daemon_in(&here), daemon_in(&there));
    let streams = [Traffic::start(&a, &b), Traffic::start(&b, &a)];
    streams.iter().for_each(Traffic::flows);
    let mut events = [&a, &b].map(|daemon| daemon.control().subscribe().unwrap());

    here.blackhole(true);
    let start = Instant::now();
    there.blackhole(true);
    assert_eq!(events.each_mut().map(next_drop), ["hb_timeout", "hb_timeout"]);
    let named = start.elapsed();
    // The end falls anywhere between two attempts.
    sleep(Duration::from_millis(fastrand::u64(20_000..22_000)).saturating_sub(named));
    let mut controls = [&a, &b].map(Daemon::control);
    let mut received =
        || controls.each_mut().map(|c| c.report().unwrap().counters["recv_messages"]);
    let before = received();

    here.blackhole(false);
    there.blackhole(false);
    let end = Instant::now();
    wait_until("messages both ways", || {
        received().iter().zip(before).all(|(&now, then)| now > then)
    });
    let resumed = end.elapsed();
    println!("named after {named:.2?}, resumed after {resumed:.2?}");
    assert!(named < Duration::from_secs(5) && resumed < Duration::from_secs(2));
    for (daemon, stream) in [&a, &b].into_iter().zip(streams) {
        stream.finish();
        assert_eq!(report(daemon).connections[0].last_drop.as_ref().unwrap().reason, "hb_timeout");
    }
}

#[test]
fn a_message_that_takes_longer_than_the_timeout_is_no_timeout() {
    let Some((here, there)) = Netns::pair() else { return };
    for netns in [&here, &there] {
        netns.sh("tc qdisc add dev eth0 root tbf rate 2mbit burst 16k latency 100ms");
    }
    let (a, b) = (daemon_in(&here), daemon_in(&there));
    let sockets = [a.bind(0), b.bind(0)];
    // One way, so that the sender hears only heartbeats; then both, so that they queue behind data.
    for ways in [&[0][..], &[0, 1]] {
        let start = Instant::now();
        ways.iter().for_each(|&way| send_all(&sockets[way], name(&sockets[1 - way]), 0..1, MIB));
        ways.iter().for_each(|&way| expect_all(&sockets[1 - way], 0..1, MIB));
        assert!(start.elapsed() > Duration::from_secs(3), "the link is too fast for this test");
    }
    assert_never_dropped([&a, &b]);
}

#[test]
fn a_slow_reader_of_large_messages_is_no_timeout() {
    let (a, mut b) = pair(Daemon::builder().set("limits.receive_overrun", 0));
    let (sender, reader) = (a.bind(0), b.bind(0));
    sender.set_send_buffer_size(16 * MIB).unwrap();
    let to = name(&reader);
    // All of it is accepted before the port congests.
    freeze(&mut b);
    send_all(&sender, to, 0..15, MIB);
    b.signal(Signal::SIGCONT);
    wait_until("the port to be full", || counter(&b, "recv_grant_waits") > 0);
    thread::scope(|scope| {
        scope.spawn(|| send_all(&sender, to, 15..20, MIB));
        sleep(Duration::from_secs(4));
        for number in 0..20 {
            expect_all(&reader, number..number + 1, MIB);
            sleep(Duration::from_millis(100));
        }
    });
    assert_never_dropped([&a, &b]);
}

#[test]
fn a_loaded_machine_and_a_saturated_link_are_no_timeout() {
    let (a, b) = Daemon::pair();
    // This connection has nothing but heartbeats.
    let idle = Daemon::start();
    let (here, there, quiet) = (a.bind(0), b.bind(0), idle.bind(0));
    expect_no_more(&here, &quiet);
    let (done, large) = (AtomicBool::new(false), message(1, MIB));
    thread::scope(|scope| {
        for _ in 0..2 * thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        for (from, to) in [(&here, &there), (&there, &here)] {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    from.send_to(&large, name(to)).unwrap();
                }
                from.send_to(&[], name(to)).unwrap();
            });
            scope.spawn(|| while to.recv(&mut [0]).unwrap() > 0 {});
        }
        sleep(Duration::from_secs(scale("RDS_LOAD_SECONDS", 5)));
        done.store(true, Relaxed);
    });
    assert!(counter(&a, "recv_bytes") > 4 * MIB as u64);
    assert_never_dropped([&a, &b]);
    assert_never_dropped([&a, &idle]);
}

#[test]
fn a_daemon_that_was_itself_frozen_does_not_blame_its_peer() {
    let options = Daemon::builder().set("heartbeat.interval", "100ms");
    let (mut a, mut b) = pair(options.set("heartbeat.timeout", "4s"));
    let (sender, reader) = (a.bind(0), b.bind(0));
    expect_no_more(&sender, &reader);
    // As when a virtual machine pauses while a heartbeat is unanswered.
    freeze(&mut b);
    sleep(Duration::from_millis(300));
    freeze(&mut a);
    sleep(Duration::from_secs(4));
    a.signal(Signal::SIGCONT);
    let sleeps = counter(&a, "sleeps");
    wait_until("its timers to run", || counter(&a, "sleeps") > sleeps);
    b.signal(Signal::SIGCONT);
    expect_no_more(&sender, &reader);
    assert_never_dropped([&a, &b]);
}
