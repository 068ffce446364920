//! Generated inputs of the size that libFuzzer is given reach long messages, grants, bundles and TLS.

use rds_fuzz::Counters;

/// Plays seeded inputs that begin with `start`, until each event in `expected` has been seen.
fn reach(target: fn(&[u8]) -> Counters, start: &[u8], expected: &[&str]) {
    let mut missing = expected.to_vec();
    for seed in 0..400 {
        let mut input = vec![0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        println!("seed {seed}");
        let counters = target(&[start, &input].concat());
        missing.retain(|&event| counters.get(event).is_none_or(|&count| count == 0));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no input reached {missing:?}");
}

/// Direct placement, zero-copy sends, and messages that wait at the sender.
const LONG_MESSAGES: [&str; 3] = ["recv_landed", "link_loans", "send_backlogged"];

#[test]
fn wire_reaches_long_messages() {
    let limits = [
        "application_got_1_mib",
        "application_got_1_mib_and_a_page",
        "application_sent_too_much",
        "closed_after_a_frame_past_the_limit",
        "peer_got_1_mib",
        "read_ended_inside_a_long_frame",
    ];
    reach(rds_fuzz::wire, &[], &[&LONG_MESSAGES[..], &limits].concat());
}

#[test]
fn wire_reaches_grants() {
    let expected = [
        "peer_got_ask",
        "peer_got_grant",
        "peer_got_release",
        "peer_overran_its_room",
        "peer_used_a_grant",
        "recv_grant_waits",
    ];
    reach(rds_fuzz::wire, &[], &expected);
}

#[test]
fn wire_reaches_bundles() {
    reach(rds_fuzz::wire, &[], &["peer_got_a_bundle", "peer_sent_a_bundle"]);
}

#[test]
fn shm_reaches_long_messages() {
    reach(rds_fuzz::shm, &[], &LONG_MESSAGES);
}

#[test]
fn recovery_reaches_long_messages() {
    reach(rds_fuzz::recovery, &[], &LONG_MESSAGES);
}

#[test]
fn control_reaches_long_frames_in_plain_mode() {
    reach(rds_fuzz::control, &[], &["plain_client_got_1_mib", "client_sent_too_much"]);
}

#[test]
fn control_reaches_resumable_sockets() {
    reach(rds_fuzz::control, &[], &["plain_client_blocked", "plain_client_flushed"]);
}

/// Random bytes are never private data, so these start as libFuzzer does, from a kept input's.
#[test]
fn cm_reaches_long_messages_in_both_framings() {
    let private_data = |input: &'static [u8]| &input[..=input[0].into()];
    let kernel = private_data(include_bytes!("../inputs/cm/kernel-request"));
    reach(rds_fuzz::cm, kernel, &["application_got_1_mib", "application_got_1_mib_and_a_page"]);
    let rdsd = private_data(include_bytes!("../inputs/cm/rdsd-request"));
    reach(rds_fuzz::cm, rdsd, &["application_got_1_mib", "recv_landed"]);
}

#[test]
fn tls_reaches_each_side_of_the_decision_between_tls_and_plain() {
    let expected = [
        "got_1_mib",
        "intruded_beside_tls",
        "plain_link_compromised",
        "tls_bad_record",
        "tls_handshake",
        "tls_plain_refused",
        "tls_required",
        "tls_revoked",
        "tls_unknown_issuer",
    ];
    reach(rds_fuzz::tls, &[], &expected);
}
