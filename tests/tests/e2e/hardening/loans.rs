//! Pages that TCP has borrowed from a log must not change while a peer may still read them.

use std::process::Command;

use rds_client::RdsSocket;
use rds_tests::{Daemon, DaemonBuilder, Signal, skip, wait_until};

use super::support::*;

const LEN: usize = 40_000;

fn patient() -> DaemonBuilder {
    Daemon::builder().set("heartbeat.timeout", "10min")
}

/// Lends messages to a peer that is frozen, ends them with `end`, and fills the log with others.
fn reuse_after(end: impl Fn(&mut Daemon, &RdsSocket)) {
    let (mut daemon, mut peer) = pair(patient());
    let (sender, first, second) = (daemon.bind(0), peer.bind(0), peer.bind(0));
    // The log grows now, so that it has no cause to leave its ring later.
    send_all(&sender, name(&first), 0..1, MIB);
    expect_all(&first, 0..1, MIB);
    sender.flush().unwrap();

    freeze(&mut peer);
    let loans = counter(&daemon, "link_loans");
    send_all(&sender, name(&first), 1..2, LEN);
    wait_until("the loan", || counter(&daemon, "link_loans") > loans);
    end(&mut daemon, &sender);
    // Enough to go round the ring, wherever the next run begins.
    for _ in 0..8 {
        let taken = counter(&daemon, "send_messages");
        send_all(&sender, (peer.address(), 9).into(), 0xbad..0xbae, MIB - 1);
        wait_for_count(&daemon, "send_messages", taken + 1);
        sender.cancel_all().unwrap();
    }
    send_all(&sender, name(&second), 0..20, LEN + 1);
    peer.signal(Signal::SIGCONT);

    expect_all(&second, 0..20, LEN + 1);
    let mut buffer = vec![0; MIB];
    // What was cancelled need not arrive.
    if let Ok((len, _)) = first.try_recv_from(&mut buffer) {
        assert!(buffer[..len] == message(1, LEN), "the message changed on its way");
    }
    expect_no_more(&sender, &first);
    let drops = report(&peer).connections.remove(0).drops;
    assert!(!drops.contains_key("tcp_bad_frame"), "{drops:?}");
}

#[test]
fn lent_pages_outlast_a_cancel() {
    reuse_after(|_, sender| sender.cancel_all().unwrap());
}

#[test]
fn lent_pages_outlast_their_link() {
    reuse_after(|daemon, sender| {
        control(daemon).reset(daemon.address(), None, None).unwrap();
        sender.cancel_all().unwrap();
    });
}

#[test]
fn lent_pages_outlast_their_daemon() {
    reuse_after(|daemon, sender| {
        daemon.kill();
        daemon.launch();
        sender.cancel_all().unwrap();
    });
}

#[test]
fn a_daemon_that_may_not_lend_copies() {
    if Command::new("strace").arg("-V").output().is_err() {
        return skip("strace is not installed");
    }
    // Never, as in a container; and only now and then.
    for fault in ["EPERM", "ENOMEM:when=2+2"] {
        let inject = format!("--inject=vmsplice:error={fault}");
        let traced = Daemon::builder().wrapper(&["strace", "-D", "--trace=vmsplice", &inject]);
        let (daemon, peer) = (traced.start(), Daemon::start());
        let (sender, reader) = (daemon.bind(0), peer.bind(0));
        for number in 0..20 {
            send_all(&sender, name(&reader), number..number + 1, MIB);
            expect_all(&reader, number..number + 1, MIB);
        }
        wait_for_log(&daemon, "INJECTED");
        assert_eq!(counter(&daemon, "send_retransmitted"), 0);
    }
}
