//! Properties of the header and its extensions, on seeded random input.

use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_proto::wire::{Extensions, HEADER_LEN, Header, Identity, MAP_LEN};

fn header() -> impl Strategy<Value = Header> {
    any::<[u8; HEADER_LEN]>().prop_map(|bytes| *Header::peek(&bytes).unwrap())
}

/// Mostly small bytes, so that known types turn up.
fn space() -> impl Strategy<Value = [u8; 16]> {
    proptest::array::uniform16(prop_oneof![6 => 0..10u8, 1 => Just(0x52), 1 => any::<u8>()])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(rds_tests::scale("RDS_SEED", 1)),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fields_lie_at_their_offsets(bytes in proptest::collection::vec(any::<u8>(), 0..96)) {
        prop_assert_eq!(Header::peek(&bytes).is_some(), bytes.len() >= HEADER_LEN);
        if let Some(h) = Header::peek(&bytes) {
            let fields: [&[u8]; 9] = [
                &h.sequence.get().to_be_bytes(),
                &h.ack.get().to_be_bytes(),
                &h.len.get().to_be_bytes(),
                &h.source.get().to_be_bytes(),
                &h.destination.get().to_be_bytes(),
                &[h.flags, h.credits],
                &h.padding,
                &h.checksum.get().to_be_bytes(),
                &h.extensions,
            ];
            prop_assert_eq!(&fields.concat(), &bytes[..HEADER_LEN]);
        }
    }

    #[test]
    fn only_lengths_that_rds_sends_are_followed(
        header in header(),
        flags in 0..4u8,
        len in prop_oneof![any::<u32>(), 8190..8195u32, 1_048_574..1_048_579u32, 1_052_670..1_052_675u32],
    ) {
        let allowed = if flags == 1 { len as usize == MAP_LEN } else { len <= (1 << 20) + 4096 };
        let checked = Header { flags, len: len.into(), ..header }.check();
        prop_assert_eq!(checked.ok(), allowed.then_some(len as usize));
    }

    #[test]
    fn the_checksum_catches_any_flipped_bit(mut header in header(), bit in 0..HEADER_LEN * 8) {
        header.seal();
        prop_assert!(header.checksum_holds());
        let mut bytes = header.bytes().to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let damaged = Header::peek(&bytes).unwrap();
        prop_assert_eq!(damaged.checksum_holds(), damaged.checksum == 0);
    }

    #[test]
    fn a_kernels_extensions_survive_encoding(
        paths in option::of(any::<u16>()),
        generation in option::of(any::<u32>()),
        capabilities in option::of(any::<u32>()),
    ) {
        let extensions = Extensions { paths, generation, capabilities, rdsd: None };
        prop_assert_eq!(Extensions::parse(&extensions.encode()), extensions);
    }

    #[test]
    fn linux_reads_the_paths_of_our_probe_and_stops(paths: u16, generation: u32, knows: u32) {
        let rdsd = Some(Identity { generation, knows });
        let probe = Extensions { paths: Some(paths), rdsd, ..Extensions::default() };
        let space = probe.encode();
        prop_assert_eq!(Extensions::parse(&space), probe);
        prop_assert_eq!((space[0], [space[1], space[2]]), (5, paths.to_be_bytes()));
        prop_assert!(space[3] >= 16);
    }

    #[test]
    fn the_extensions_of_newer_kernels_are_skipped(paths: u16, filler: u8) {
        for (kind, size) in [(4, 8), (8, 1), (9, 8)] {
            let mut space = [filler; 16];
            space[0] = kind;
            space[1 + size..5 + size].copy_from_slice(&[5, (paths >> 8) as u8, paths as u8, 0]);
            prop_assert_eq!(Extensions::parse(&space).paths, Some(paths));
        }
    }

    #[test]
    fn whatever_parses_encodes_to_the_same_meaning(space in space()) {
        let parsed = Extensions::parse(&space);
        prop_assert_eq!(Extensions::parse(&parsed.encode()), parsed);
    }
}
