//! Ties every drop reason to what provokes it.
//!
//! Most are rows of a table that a test runs: [`reasons`] in the lab, and [`ON_TCP`] here. The few
//! that need a stage of their own name the test that has it.

use std::fs;
use std::net::IpAddr;

use rds_proto::DropReason::{self, *};
use rds_proto::wire::Header;
use rds_tests::peer::Peer;
use rds_tests::{Daemon, address_pair, source};
use strum::IntoEnumIterator;

use super::reasons;

/// Is given a link that is up, and the addresses that it is from and to.
type Provoke = fn(&mut Peer, IpAddr, IpAddr) -> Option<Peer>;

const ON_TCP: [(DropReason, Provoke); 3] = [
    (TcpStateClose, |link, _, _| {
        link.stream.shutdown(std::net::Shutdown::Write).unwrap();
        None
    }),
    (TcpBadFrame, |link, _, _| {
        link.write(Header::new(7, 7, u32::MAX), &[]);
        None
    }),
    (TcpReplaced, |_, from, to| Some(probed(from, to))),
];

const FLAPS: &str = "streams_survive_ten_flaps_with_one_failover_and_one_failback";
const REMOVAL: &str = "an_address_that_something_else_removes_or_moves_is_noticed_without_bonding";

/// A reason, and the end-to-end module and test that provoke it.
const ELSEWHERE: [(DropReason, &str, &str); 5] = [
    (TcpSendFail, "tcp_transport", "a_reset_seen_by_a_write_leaves_the_unread_bytes"),
    (IbActiveBondFailover, "bonding", FLAPS),
    (IbActiveBondFailback, "bonding", FLAPS),
    (IbLoopbackConnDrop, "bonding", FLAPS),
    (LocalAddrLost, "bonding", REMOVAL),
];

fn probed(from: IpAddr, to: IpAddr) -> Peer {
    let mut link = Peer::dial(from, to);
    link.probe([0; 16]);
    link.receive().expect("an answer");
    link
}

#[test]
fn tcp_reasons_are_provoked() {
    for (reason, provoke) in ON_TCP {
        let (lower, higher) = address_pair();
        let daemon = Daemon::builder().listen(higher).set("heartbeat.timeout", "1h").start();
        let mut link = probed(lower, higher);
        daemon.wait_for_state(lower, "up");
        let _second = provoke(&mut link, lower, higher);
        assert_eq!(daemon.wait_for_drop(lower, reason.name())["history"][0]["code"], reason.code());
    }
}

/// Asserts that a test is compiled in, is not ignored, and has the reason in its own code: as
/// itself, or as a constant of its module.
fn assert_checks(reason: DropReason, module: &str, test: &str) {
    let read = |name| fs::read_to_string(source(&format!("tests/tests/e2e/{name}.rs"))).unwrap();
    assert!(read("main").contains(&format!("\nmod {module};")), "there is no module {module}");
    let code = read(module);
    let Some((_, rest)) = code.split_once(&format!("\n\n#[test]\nfn {test}() {{\n")) else {
        panic!("{module} has no plain test {test}");
    };
    let quoted = format!("\"{reason}\"");
    let constants = code.lines().filter(|line| line.contains(&quoted));
    let constants = constants.filter_map(|line| line.strip_prefix("const ")?.split(':').next());
    let variant = format!("DropReason::{reason:?}");
    let names: Vec<_> = constants.chain([&*quoted, &*variant]).collect();
    let body = rest.lines().take_while(|&line| line != "}");
    let mut statements = body.filter(|line| !line.trim().starts_with("//"));
    let named = statements.any(|line| names.iter().any(|name| line.contains(name)));
    assert!(named, "{module}::{test} does not check for {reason}");
}

#[test]
fn each_reason_is_provoked_or_marked_unreachable() {
    ELSEWHERE.into_iter().for_each(|(reason, module, test)| assert_checks(reason, module, test));
    let others = ON_TCP.map(|row| row.0).into_iter().chain(ELSEWHERE.map(|row| row.0));
    let provoked: Vec<_> = reasons::provoked().chain(others).collect();
    let wrong = |it: &DropReason| provoked.contains(it) == it.why_unreachable().is_some();
    assert_eq!(DropReason::iter().filter(wrong).collect::<Vec<_>>(), [], "neither, or both");
}
