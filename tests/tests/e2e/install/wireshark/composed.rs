//! Captures that are put together here: cut at every place, damaged, or from other senders.

use rds_proto::operation::{Atomic, Cookie, Descriptor, Kind};
use rds_proto::wire::{Extensions, HEADER_LEN, Header, Identity, MAP_LEN, bundle, flag};
use zerocopy::IntoBytes;

use super::tshark::{Tshark, having};
use crate::support::bytes;

const WHOLE: usize = usize::MAX;

fn numbered(sequence: u64, len: usize) -> Header {
    Header { sequence: sequence.into(), ..Header::new(4001, 4000, len as u32) }
}

fn frame(header: Header, payload: &[u8]) -> Vec<u8> {
    [Header { len: (payload.len() as u32).into(), ..header }.bytes(), payload].concat()
}

fn extended(mut header: Header, extensions: &[u8]) -> Header {
    header.extensions[..extensions.len()].copy_from_slice(extensions);
    header
}

/// Messages from sequence 2 on, of zeros and of noise, and their frames. The short ones at the end
/// are in a bundle.
fn stream() -> (Vec<(u64, Vec<u8>)>, Vec<u8>) {
    let payloads = [vec![0; 130], bytes(90, 1), vec![], vec![0; 60], bytes(5, 2), bytes(9, 3)];
    let messages = Vec::from_iter((2..).zip(payloads));
    let frames = Vec::from_iter(messages.iter().map(|(n, data)| frame(numbered(*n, 0), data)));
    let (alone, short) = (frames[..4].concat(), frames[4..].concat());
    let mut packed = vec![0; short.len()];
    let len = bundle::pack(&short, &mut packed);
    (messages, [&alone, &packed[..len]].concat())
}

#[test]
fn a_stream_reads_the_same_in_segments_of_any_size_and_from_any_start() {
    let Some(tshark) = Tshark::new() else { return };
    let (messages, stream) = stream();
    let sizes = [1, 2, 7, 47, 48, 49, 100, 177, 1000];
    let mut links = Vec::from_iter(sizes.map(|size| stream.chunks(size).collect()));
    let first_len = HEADER_LEN + messages[0].1.len();
    links.extend((1..=first_len).map(|start| vec![&stream[start..]]));
    tshark.compose(&links, WHOLE);

    let frames = tshark.frames(&[]);
    for link in 0..links.len() {
        let of_link = having(&frames, &format!("tcp.stream={link}"));
        let decoded = Vec::from_iter(of_link.iter().flat_map(|frame| frame.messages()));
        let starts_late = link >= sizes.len();
        assert!(decoded == messages[starts_late.into()..], "link {link}: {of_link:?}");
        let skips = of_link.iter().any(|frame| frame.has("unframed"));
        assert_eq!(skips, starts_late && link != links.len() - 1, "link {link}");
    }
}

#[test]
fn rare_and_malformed_frames_are_named() {
    let Some(tshark) = Tshark::new() else { return };
    let (plain, bare) = (numbered(9, 0), Header { ack: 6.into(), ..Header::new(0, 0, 0) });
    let probe = Header { sequence: 1.into(), ..Header::new(1, 0, 0) };
    let identity =
        Extensions { rdsd: Some(Identity { generation: 11, knows: 12 }), ..Default::default() };
    let kernels =
        Extensions { paths: Some(8), generation: Some(77), capabilities: Some(1), rdsd: None };
    let (mut sealed, mut with_cookie, mut map) = (plain, plain, [0; MAP_LEN]);
    sealed.seal();
    with_cookie.set_cookie(0xabc, 40);
    (map[0], map[MAP_LEN - 1]) = (4, 0x80);
    let swap = Atomic::CompareSwap { compare: 3, swap: 4, compare_mask: 5, swap_mask: 6 };
    let [swap, write] =
        [Kind::Atomic(swap), Kind::Write].map(|kind| Descriptor::request(kind, Cookie(1), 0, 8));
    let flagged = |flags, header| Header { flags, ..header };
    let operation = flagged(flag::OPERATION, plain);

    let cases = [
        (frame(bare, b""), "type=ack ack=6"),
        (
            frame(extended(flagged(8, bare), &[0x54, 0, 0, 1, 0]), b""),
            "type=heartbeat ext.idle_interval=256",
        ),
        (frame(flagged(flag::HEARTBEAT_PONG, bare), b""), "type=heartbeat_answer"),
        (frame(extended(bare, &[0x53, 3, 0, 99]), b""), "type=release flow.port=99"),
        (
            frame(extended(probe, &identity.encode()), b""),
            "greeting=first greeting.generation=11 greeting.peer_generation=12",
        ),
        (
            frame(extended(probe, &kernels.encode()), b""),
            "type=probe ext.generation=77 ext.capabilities=0x00000001",
        ),
        (
            frame(with_cookie, b"x"),
            "ext.cookie.key=0x00000abc ext.cookie.offset=40 message.data=78",
        ),
        (frame(Header::map(), &map), "map.port=2 map.port=65535"),
        (frame(operation, swap.as_bytes()), "op.kind=4 op.compare=3 op.swap=4"),
        (
            frame(extended(Header::new(0, 0, 0), &[0x56, 8, 2]), b""),
            "type=dial_request ext.dial.lane=8 ext.dial.path=2",
        ),
        (frame(sealed, b""), "checksum.status=good"),
        (frame(flagged(4, sealed), b""), "checksum.status=bad bad_checksum"),
        (frame(extended(plain, &[0x7f]), b"x"), "unknown_extension message.data=78"),
        (frame(extended(plain, &[0x55]), &[0, 9, 1]), "type=bundle malformed"),
        (frame(operation, b"short"), "type=operation malformed"),
        (frame(operation, write.as_bytes()), "op.kind=2 malformed"),
        (frame(Header::map(), b"short"), "type=map malformed"),
        (numbered(9, 2 << 20).bytes().into(), "len=2097152 malformed"),
    ];
    let last = frame(numbered(10, 0), b"!");
    let stream = Vec::from_iter(cases.iter().map(|(bytes, _)| [&bytes[..], &last].concat()));
    tshark.compose(&Vec::from_iter(stream.iter().map(|bytes| vec![&bytes[..]])), WHOLE);
    let frames = tshark.frames(&[]);
    for (link, (_, fields)) in cases.iter().enumerate() {
        let of_link = having(&frames, &format!("tcp.stream={link}"));
        assert!(of_link[0].has(fields), "{fields}: {:?}", of_link[0]);
        assert_eq!(of_link[0].has("malformed"), fields.contains("malformed"), "{fields}");
        assert!(of_link.last().unwrap().has("seq=10 message.data=21"), "nothing follows {fields}");
    }

    // Neither random damage nor a short snapshot length raises an error in Lua.
    let mut random = fastrand::Rng::with_seed(17);
    let damaged = Vec::from_iter(stream.iter().cycle().take(600).map(|bytes| {
        let mut bytes = bytes.clone();
        for _ in 0..3 {
            let at = random.usize(..bytes.len().min(90));
            bytes[at] = random.choice([0, 1, 2, 5, 0x20, 0x52, 0x53, 0x55, 0xff]).unwrap();
        }
        bytes
    }));
    for snap in [WHOLE, 49] {
        tshark.compose(&Vec::from_iter(damaged.iter().map(|bytes| vec![&bytes[..]])), snap);
        let frames = tshark.frames(&[]);
        assert!(having(&frames, "type").len() > 200);
        assert_eq!(having(&frames, "partial").is_empty(), snap == WHOLE);
    }
}
