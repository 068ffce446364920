//! The release's daemon and this checkout's as peers. The lower address is the one that dials.

use rds_tests::Build::{self, Current, Released};
use rds_tests::audit::Stream;
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Netns, Process, address_pair, run};

use crate::support::*;

#[track_caller]
fn assert_known_as_rdsd(a: &Daemon, b: &Daemon) {
    for (daemon, peer) in [(a, b), (b, a)] {
        assert_eq!(daemon.wait_for_state(peer.address(), "up")["peer"], "rdsd");
    }
}

fn lose_nothing(builds: [Build; 2]) {
    let mut daemons = pair(builds);
    let [a, b] = &daemons;
    let audits = Audits::start(a, b);
    assert_known_as_rdsd(a, b);
    for _ in 0..3 {
        for (daemon, peer) in [(a, b), (b, a)] {
            daemon.reset(peer.address());
            Audits::flow([a, b]);
        }
    }
    for (daemon, peer) in [(a, b), (b, a)] {
        assert_eq!(daemon.connection(peer.address()).unwrap()["drops"]["user_reset"], 3);
    }
    for victim in 0..2 {
        daemons[victim].kill();
        daemons[victim].launch();
        Audits::flow(daemons.each_ref());
    }
    let [a, b] = &daemons;
    assert_known_as_rdsd(a, b);
    assert_nothing_given_up([a, b]);
    audits.finish();
}

#[test]
fn nothing_is_lost_through_resets_and_crashes_when_the_old_daemon_dials() {
    lose_nothing([Released, Current]);
}

#[test]
fn nothing_is_lost_through_resets_and_crashes_when_the_new_daemon_dials() {
    lose_nothing([Current, Released]);
}

#[test]
fn pings_congestion_and_undelivered_reports_pass_both_ways() {
    for builds in [[Released, Current], [Current, Released]] {
        let [a, b] = pair(builds);
        for (from, to) in [(&a, &b), (&b, &a)] {
            let (near, far) = (from.address(), to.address());
            run(&mut tool(from, &format!("rds-ping -c 1 -W 60 {far}")));

            let before = counter(from, "cong_update_received");
            Stream::start(from, to, 4000, 300, ["-m 8192", "-b 4096 -d 1000"]).finish();
            assert!(counter(from, "cong_update_received") > before, "{builds:?}");

            let mut hello = tool(from, &format!("examples/hello {near}:0 {far}:4001"));
            let refused = Process::spawn(&mut hello).wait();
            assert!(refused.stderr.contains("ConnectionRefused"), "{refused}");
        }
    }
}

#[test]
fn a_host_with_tls_on_talks_to_the_old_daemon_only_while_it_lists_it() {
    let (lower, higher) = address_pair();
    for (old, new) in [(lower, higher), (higher, lower)] {
        let listing = with_old_clients(Current).set("tls.plaintext_peers", old);
        let (old, new) = (
            with_old_clients(Released).listen(old).start(),
            Authority::new("ours").start(listing, new),
        );
        let audits = Audits::start(&old, &new);
        run(&mut tool(&new, "rds-ctl set tls.plaintext_peers=[]"));
        // The old tools show a reason that they do not know.
        new.wait_for_drop(old.address(), "tls_plain_refused");
        run(&mut tool(&new, &format!("rds-ctl set tls.plaintext_peers={}", old.address())));
        Audits::flow([&old, &new]);
        assert_known_as_rdsd(&old, &new);
        audits.finish();
    }
}

/// The release takes a link from the higher address for a request, whatever is written on it.
#[test]
fn an_old_daemon_that_cannot_dial_back_is_named_and_loses_nothing() {
    let Some((lower, higher)) = Netns::pair() else { return };
    let [old, new] = [(Released, &lower), (Current, &higher)].map(|(build, netns)| {
        let builder = with_old_clients(build).netns(netns).listen(netns.address());
        builder.set("reconnect.timeout", "600ms").start()
    });
    let audits = Audits::start(&old, &new);
    higher.sh("nft 'table inet wall { chain in { type filter hook input priority 0; \
               tcp dport 16385 reject with tcp reset; }; }'");
    new.reset(old.address());
    new.wait_for_drop(old.address(), "no_dial_back");
    higher.sh("nft delete table inet wall");
    Audits::flow([&old, &new]);
    assert_known_as_rdsd(&old, &new);
    assert!(old.connection(new.address()).unwrap()["drops"]["peer_restart"].is_null());
    audits.finish();
}
