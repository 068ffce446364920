//! CM private data, against bytes captured from Linux 6.12 over soft-RoCE.

use std::net::IpAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_proto::cm::{MINORS, PrivateData, PrivateDataError, Reject, Version};

const REQUEST: &str = "0a4d00010a4d0002030100030000000000000000000000000000000000000000";
const REPLY_LANE_2: &str = "0a4d00020a4d0001040100030200000000000000000000000000000000000000";
const REQUEST_V6: &str = "fd770000000000000000000000000001fd770000000000000000000000000002\
                          030100030000000000000000000000000000000000000000";

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn kernel(sender: &str, receiver: &str, version: Version, tos: u8) -> PrivateData {
    PrivateData {
        sender: sender.parse().unwrap(),
        receiver: receiver.parse().unwrap(),
        version,
        minors: MINORS,
        tos,
        ack: 0,
        credits: 0,
        rdsd_fragment: None,
    }
}

fn request() -> PrivateData {
    kernel("10.77.0.1", "10.77.0.2", Version::COMPATIBLE, 0)
}

#[test]
fn captures_are_read_and_written_exactly() {
    for (capture, meaning) in [
        (REQUEST, request()),
        (REPLY_LANE_2, kernel("10.77.0.2", "10.77.0.1", Version::CURRENT, 2)),
        (REQUEST_V6, kernel("fd77::1", "fd77::2", Version::COMPATIBLE, 0)),
    ] {
        let mut capture = bytes(capture);
        assert_eq!(meaning.encode(), capture);
        capture.resize(196, 0);
        assert_eq!(PrivateData::parse(&capture, meaning.sender.is_ipv6()), Ok(meaning));
    }
}

#[test]
fn ack_credits_and_mark_lie_where_kernels_expect() {
    let data = PrivateData { ack: 0x0102, credits: 128, rdsd_fragment: Some(16384), ..request() };
    assert_eq!(data.encode()[..16], bytes(REQUEST)[..16]);
    assert_eq!(data.encode()[16..], bytes("0000000000000102000000805264010e"));
}

#[test]
fn a_marks_size_is_bounded() {
    let with_log = |log: u8| {
        let mut bytes = PrivateData { rdsd_fragment: Some(4096), ..request() }.encode();
        bytes[31] = log;
        PrivateData::parse(&bytes, false).map(|data| data.rdsd_fragment)
    };
    assert_eq!(with_log(11), Err(PrivateDataError::Fragment(11)));
    assert_eq!(with_log(255), Ok(Some(65536)));
}

#[test]
fn versions_are_answered_as_linux_does() {
    for (major, minor, minors, answer) in [
        (3, 1, 3, Some("3.1")),
        (4, 1, 3, Some("4.1")),
        (4, 7, 2, Some("4.1")),
        (4, 1, 1, Some("4.0")),
        (0, 0, 0, Some("4.0")),
        (4, 2, 4, None),
        (3, 0, 3, None),
        (5, 0, 3, None),
    ] {
        let data = PrivateData { version: Version { major, minor }, minors, ..request() };
        assert_eq!(data.answer().map(|version| version.to_string()).as_deref(), answer);
    }
}

#[test]
fn rdsd_answers_the_version_that_linux_proposes_with_the_newest() {
    let answer = |version| PrivateData { version, ..request() }.newest_answer();
    assert_eq!([Version::COMPATIBLE, Version::CURRENT].map(answer), [Some(Version::CURRENT); 2]);
    assert_eq!(answer(Version { major: 3, minor: 0 }), None);
}

#[test]
fn rejects_are_told_apart_and_stay_text() {
    assert_eq!(Reject::parse(&bytes("0100000000000000")), Reject::Incompatible);
    assert_eq!(Reject::parse(&bytes("040100200000")).to_string(), "04010020");
    assert_eq!(Reject::parse(&[0; 148]).to_string(), "none");
    let ours = Reject::encode("no\x1b[2J");
    assert_eq!(ours[..4], 1_u32.to_ne_bytes());
    assert_eq!(Reject::parse(&ours), Reject::Rdsd("no?[2J".into()));
    assert_eq!(Reject::encode(&"x".repeat(500)).len(), 148);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_parse_or_are_refused(bytes in prop::collection::vec(any::<u8>(), 0..80), v6: bool) {
        let text = Reject::parse(&bytes).to_string();
        prop_assert!(!text.contains(char::is_control));
        match PrivateData::parse(&bytes, v6) {
            Ok(data) => {
                prop_assert_eq!(matches!(data.sender, IpAddr::V6(_)), v6);
                prop_assert_eq!(PrivateData::parse(&data.encode(), v6), Ok(data));
            }
            Err(_) => prop_assert!(bytes.len() < [32, 56][usize::from(v6)]),
        }
    }
}
