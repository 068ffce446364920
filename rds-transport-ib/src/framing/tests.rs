use std::collections::VecDeque;
use std::io::IoSlice;

use rds_proto::wire::{HEADER_LEN, Header, HeaderError};

use super::*;

const PACKED: Framing = Framing::Packed { size: 8192 };

fn header(sequence: u64, ack: u64, len: usize) -> Header {
    Header { sequence: sequence.into(), ack: ack.into(), ..Header::new(7, 9, len as u32) }
}

fn bare(ack: u64) -> Header {
    Header { ack: ack.into(), ..Header::new(0, 0, 0) }
}

fn with_payload(header: Header, len: usize) -> Vec<u8> {
    header.bytes().iter().copied().chain((0..len).map(|at| (at % 251) as u8)).collect()
}

fn pack(packer: &mut Packer, slices: &[&[u8]]) -> Vec<Vec<u8>> {
    let slices: Vec<_> = slices.iter().map(|slice| IoSlice::new(slice)).collect();
    let mut input = Input::new(&slices);
    let mut sends = Vec::new();
    while input.left() > 0 {
        let mut buffer = vec![0xee; buffer_len(8192)];
        if let Some(packed) = packer.pack(&mut input, &mut buffer) {
            let len = packed.finish(3, &mut buffer);
            sends.push(buffer[..len].to_vec());
        }
    }
    sends
}

fn unpack(framing: Framing, sends: &[Vec<u8>]) -> Result<Vec<u8>, BadFragment> {
    let mut unpacker = Unpacker::new(framing);
    let mut stream = Vec::new();
    for send in sends {
        let mut buffer = send.clone();
        buffer.resize(buffer_len(framing.fragment_size()), 0xee);
        let unpacked = unpacker.unpack(&mut buffer, send.len())?;
        stream.extend(&buffer[unpacked.stream]);
    }
    Ok(stream)
}

#[test]
fn a_stream_survives_being_written_in_any_pieces() {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = [0, 1, 47, 48, 4095, 4096, 4097, 8192, 10_000, 0, 1 << 20, 0];
    let frame = |(index, len): (u64, usize)| with_payload(header(index, index, len), len);
    let stream: Vec<u8> = (1..).zip(sizes).flat_map(frame).collect();
    for framing in [Framing::Kernel, PACKED] {
        for longest in [60, 5000, 2 << 20] {
            let mut packer = Packer::new(framing);
            let (mut sends, mut rest) = (Vec::new(), &stream[..]);
            while !rest.is_empty() {
                let (now, later) = rest.split_at(random.usize(1..longest).min(rest.len()));
                let (first, second) = now.split_at(random.usize(..=now.len()));
                sends.extend(pack(&mut packer, &[first, &[], second]));
                rest = later;
            }
            assert!(unpack(framing, &sends).unwrap() == stream, "{framing:?} {longest}");
        }
    }
}

#[test]
fn a_kernel_gets_full_fragments_that_repeat_the_header() {
    let frame = with_payload(header(5, 2, 10_000), 10_000);
    let sends = pack(&mut Packer::new(Framing::Kernel), &[&frame]);
    assert_eq!(sends.iter().map(Vec::len).collect::<Vec<_>>(), [4144, 4144, 1856]);
    for send in &sends {
        let found = Header::peek(send).unwrap();
        assert!(found.checksum != 0 && found.checksum_holds());
        assert_eq!((found.sequence.get(), found.len.get(), found.credits), (5, 10_000, 3));
    }
}

#[test]
fn small_messages_share_a_send_between_two_rdsd() {
    let stream = with_payload(header(1, 0, 64), 64).repeat(100);
    let sends = pack(&mut Packer::new(PACKED), &[&stream]);
    assert_eq!(sends.iter().map(Vec::len).collect::<Vec<_>>(), [8192, 3104]);
}

#[test]
fn no_header_takes_back_an_ack_to_a_kernel() {
    let mut packer = Packer::new(Framing::Kernel);
    let sends = pack(&mut packer, &[bare(9).bytes(), &with_payload(Header::map(), 8192)]);
    assert_eq!(sends.len(), 3);
    assert!(sends.iter().all(|send| Header::peek(send).unwrap().ack == 9));
    assert_eq!(packer.empty().header, bare(9));
}

#[test]
fn an_ack_from_the_middle_of_a_message_follows_it() {
    let first = with_payload(header(1, 3, 4100), 4096);
    for (between, last_ack) in [(vec![with_payload(bare(8), 0)], 3), (vec![], 8)] {
        let last = with_payload(header(1, last_ack, 4100), 4);
        let sends = [vec![first.clone()], between, vec![last.clone()]].concat();
        let expected = [&first, &last[HEADER_LEN..], bare(8).bytes()].concat();
        assert_eq!(unpack(Framing::Kernel, &sends), Ok(expected));
    }
}

#[test]
fn bad_fragments_are_named() {
    let long = header(1, 0, 5000);
    let huge = Header { len: u32::MAX.into(), ..long };
    let short_map = Header { len: 100.into(), ..Header::map() };
    let unsound = Header { checksum: 1.into(), ..long };
    let other = header(2, 0, 5000);
    let cases = [
        (vec![vec![0; 47]], BadFragment::NoHeader(47)),
        (vec![with_payload(unsound, 4096)], BadFragment::Checksum(unsound)),
        (vec![with_payload(huge, 0)], BadFragment::Header(huge, HeaderError::TooLong(u32::MAX))),
        (
            vec![with_payload(short_map, 100)],
            BadFragment::Header(short_map, HeaderError::MapLength(100)),
        ),
        (
            vec![with_payload(long, 4095)],
            BadFragment::Length { header: long, expected: 4096, found: 4095 },
        ),
        (
            vec![with_payload(long, 4096), with_payload(long, 903)],
            BadFragment::Length { header: long, expected: 904, found: 903 },
        ),
        (
            vec![with_payload(long, 4096), with_payload(other, 904)],
            BadFragment::Stranger { expected: long, found: other },
        ),
    ];
    for (sends, error) in cases {
        assert_eq!(unpack(Framing::Kernel, &sends), Err(error));
    }
    let short = unpack(PACKED, &[with_payload(long, 4999)]);
    assert_eq!(short, Err(BadFragment::Length { header: long, expected: 5000, found: 4999 }));
    let skipped = unpack(PACKED, &[with_payload(other, 5000)]);
    assert!(matches!(skipped, Err(BadFragment::Stranger { .. })));
}

/// One side of a model link, which counts SENDs and nothing else.
struct Side {
    credits: Credits,
    posted: u32,
    unread: u32,
    to_send: u32,
    /// On their way here: whether each has data, and what it grants.
    wire: VecDeque<(bool, u8)>,
}

/// Does one thing that `side` can do, if the choice falls on one, and says whether it did.
fn step(sides: &mut [Side; 2], side: usize, choice: u8, reading: bool) -> bool {
    let this = &mut sides[side];
    let data = match choice {
        0 if this.to_send > 0 && this.credits.allow_data() => true,
        1 if this.credits.update_is_due() => false,
        2 if !this.wire.is_empty() => {
            let (data, granted) = this.wire.pop_front().unwrap();
            assert!(this.posted > 0, "a SEND found no buffer");
            this.credits.arrived(granted);
            this.credits.posted((!data).into());
            this.posted -= u32::from(data);
            this.unread += u32::from(data);
            return true;
        }
        3 if reading && this.unread > 0 => {
            this.unread -= 1;
            this.posted += 1;
            this.credits.posted(1);
            return true;
        }
        _ => return false,
    };
    this.to_send -= u32::from(data);
    let granted = this.credits.spend();
    sides[1 - side].wire.push_back((data, granted));
    true
}

/// Runs until nothing is left to do, which has to happen.
fn settle(sides: &mut [Side; 2], reading: [bool; 2], random: &mut fastrand::Rng) {
    let mut moves: Vec<_> = (0..2).flat_map(|side| (0..4).map(move |n| (side, n))).collect();
    for _ in 0..1_000_000 {
        random.shuffle(&mut moves);
        if !moves.iter().any(|&(side, choice)| step(sides, side, choice, reading[side])) {
            return;
        }
    }
    panic!("credit updates never end");
}

#[test]
fn credits_never_overrun_stall_or_chatter() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let depths = [(); 2].map(|()| random.choice([8, 9, 16, 128, 600]).unwrap());
        let mut sides = [0, 1].map(|side| Side {
            credits: Credits::new(depths[1 - side], depths[side], depths[side]),
            posted: depths[side],
            unread: 0,
            to_send: 1000,
            wire: VecDeque::new(),
        });
        settle(&mut sides, [false, false], &mut random);
        settle(&mut sides, [true, false], &mut random);
        assert_eq!(sides[1].to_send, 0, "seed {seed}: a side that does not read can still send");
        settle(&mut sides, [true, true], &mut random);
        assert_eq!(sides[0].to_send, 0, "seed {seed}");
    }
}
