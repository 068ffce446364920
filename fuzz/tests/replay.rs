//! Each target, without libFuzzer: the inputs that once failed or reach something rare, and some
//! from a seed.

use std::fs;
use std::path::Path;

use rds_fuzz::Counters;

/// Also checks that the inputs still reach the events in `expected`, so that no target goes blind.
fn replay(name: &str, target: fn(&[u8]) -> Counters, fewest_kept: usize, expected: &[&str]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
    let kept = fs::read_dir(folder).into_iter().flatten().map(|entry| {
        let path = entry.unwrap().path();
        (path.display().to_string(), fs::read(path).unwrap())
    });
    let kept: Vec<_> = kept.collect();
    assert!(kept.len() >= fewest_kept, "fuzz/inputs/{name} has only {} files", kept.len());
    let random = (0..150).map(|seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (format!("seed {seed}"), (0..rng.usize(..1000)).map(|_| rng.u8(..)).collect())
    });
    let mut reached = Counters::new();
    for (origin, input) in kept.into_iter().chain(random) {
        println!("{origin}");
        reached.extend(target(&input).into_iter().filter(|&(_, count)| count > 0));
    }
    expected.iter().for_each(|&counter| assert!(reached.contains_key(counter), "no {counter}"));
}

#[test]
fn wire() {
    let expected = ["cong_update_received", "recv_duplicates", "recv_ping", "send_retransmitted"];
    replay("wire", rds_fuzz::wire, 0, &expected);
}

#[test]
fn cm() {
    replay("cm", rds_fuzz::cm, 2, &["conn_up", "link_reads"]);
}

#[test]
fn control() {
    replay("control", rds_fuzz::control, 0, &["conn_attempts_failed", "recv_drop_no_sock"]);
}

#[test]
fn shm() {
    replay("shm", rds_fuzz::shm, 1, &["cong_ports_marked", "sockets_cut_off"]);
}

#[test]
fn recovery() {
    replay("recovery", rds_fuzz::recovery, 3, &["sockets_cut_off", "state_set_aside"]);
}

#[test]
fn tls() {
    replay("tls", rds_fuzz::tls, 0, &["conn_up", "reconfigured", "send_retransmitted"]);
}

#[test]
fn operations() {
    let expected = [
        "peer_got_data",
        "peer_got_refusal",
        "peer_got_request",
        "peer_got_success",
        "rdma_atomics",
        "rdma_failed",
        "rdma_succeeded",
        "sockets_cut_off",
    ];
    replay("operations", rds_fuzz::operations, 0, &expected);
}
