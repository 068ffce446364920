//! The Wireshark dissector, on real traffic. `composed` has what is hard to get from a daemon.

mod composed;
mod tshark;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use rds_client::rdma::{Atomic, Remote};
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Netns, Signal, address_pair, run, source, target_dir, wait_until};
use tshark::{Frame, Tshark, having, unhex};

use crate::support::{address_of, bytes, notice, receive};

#[track_caller]
fn assert_clean(frames: &[Frame]) {
    let odd = having(frames, "_ws.expert.message");
    assert!(odd.is_empty(), "{:?}", odd[0]);
}

#[track_caller]
fn find<'a>(frames: &'a [Frame], fields: &str) -> &'a Frame {
    frames.iter().find(|frame| frame.has(fields)).unwrap_or_else(|| panic!("no frame has {fields}"))
}

#[test]
fn the_installed_dissector_decodes_every_message_of_the_demo() {
    let Some((tshark, netns)) = Tshark::bare().zip(Netns::new()) else { return };
    super::make("install", &[("PREFIX", &tshark.prefix()), ("SYSCONFDIR", &tshark.prefix())]);
    let mut demo = netns.command(source("examples/demo"));
    let shown = tshark.capture(&netns, || run(demo.arg(target_dir()).env("RDS_DEMO_RATE", "500")));
    let sent = shown.split_once("verified").and_then(|(_, rest)| rest.split_whitespace().next());
    let sent: u64 = sent.unwrap().parse().unwrap();
    assert!(sent > 1000, "{shown}");

    // The port is a random one, so the links are known by their greetings. It may be
    // some other protocol's, too.
    let frames = tshark.frames(&["-o", "tcp.try_heuristic_first:TRUE"]);
    assert_clean(&frames);
    assert_eq!(having(&frames, "type=ping ip.src=127.0.0.1").len(), 3);
    assert_eq!(having(&frames, "type=pong ip.src=127.0.0.2").len(), 3);
    let [near, far] =
        ["127.0.0.1", "127.0.0.2"].map(|ip| having(&frames, &format!("greeting ip.src={ip}")));
    let again = near.last().unwrap();
    assert!(again.has("flags.retransmitted=1") && near[0].has("greeting.peer_generation=0"));
    assert_eq!(again.number("greeting.peer_generation"), far[0].number("greeting.generation"));

    // rds-bench begins each message with a word that has its kind, its length and its number.
    const DATA: u64 = 3;
    let (mut numbers, mut links) = (BTreeMap::new(), BTreeSet::new());
    for frame in having(&frames, "ip.src=127.0.0.1") {
        for (sequence, data) in frame.messages() {
            let word = u64::from_le_bytes(*data.first_chunk().unwrap());
            if word >> 61 == DATA {
                assert_eq!(word >> 40 & 0x1f_ffff, data.len() as u64);
                numbers.insert(sequence, word & 0xff_ffff_ffff);
                links.insert(frame.number("tcp.stream"));
            }
        }
    }
    assert!(numbers.values().copied().eq(0..sent), "{} of {sent} were decoded", numbers.len());
    assert!(links.len() >= 2, "the stream did not go on after the reset");
}

#[test]
fn it_reads_the_kernels_captures_as_the_daemon_does() {
    let Some(tshark) = Tshark::new() else { return };
    for name in ["tcp-higher-initiates", "tcp-refused-loss", "tcp-v4"] {
        fs::copy(source(&format!("tests/captures/{name}.pcap")), tshark.file()).unwrap();
        let frames = tshark.frames(&[]);
        assert_clean(&frames);
        let decoded = frames.iter().map(|frame| {
            let header =
                ["seq", "srcport", "dstport", "flags", "len"].map(|name| frame.number(name));
            (header, frame.messages().pop().map(|(_, data)| data))
        });
        let parsed = crate::captures::frames(name).into_iter().map(|(header, payload)| {
            let [from, to] = [header.source, header.destination].map(|port| port.get().into());
            let fields =
                [header.sequence.get(), from, to, header.flags.into(), payload.len() as u64];
            (fields, (from > 1 && to > 1).then_some(payload))
        });
        let (mut decoded, mut parsed) = (Vec::from_iter(decoded), Vec::from_iter(parsed));
        decoded.sort();
        parsed.sort();
        assert!(!parsed.is_empty() && decoded == parsed, "{name}");
    }

    let lines =
        tshark.run(&["-2", "-Y", "rdsd.map.port == 4000 || rdsd.ext.paths == 8 && rdsd.port == 1"]);
    let numbers = lines.lines().map(|line| line.split_whitespace().next().unwrap());
    assert_eq!(Vec::from_iter(numbers), ["10", "18", "41", "77"]);
    assert!(
        lines.contains("[probe_answer 0 → 1 seq=2 len=0]")
            && lines.contains("[map congested=4000]")
    );

    // Naming an installed plugin again does no harm, and Wireshark's own keeps RDS over RoCE.
    fs::copy(source("tests/captures/roce.pcap"), tshark.file()).unwrap();
    let again = format!("lua_script:{}/lib/wireshark/plugins/rdsd.lua", tshark.prefix().display());
    assert_eq!(tshark.run(&["-X", &again, "-Y", "rdsd"]), "");
}

#[test]
fn it_decodes_what_two_daemons_add_to_the_protocol() {
    let Some((tshark, netns)) = Tshark::new().zip(Netns::new()) else { return };
    let start = |ip| Daemon::builder().netns(&netns).listen(ip).start();
    let [mut a, b] = <[_; 2]>::from(address_pair()).map(start);
    let (sender, laned, reader) = (a.bind(4001), a.bind(4002), b.bind(4000));
    let (to, region) = (address_of(&reader), reader.register(vec![7; 64]).unwrap());
    let (short, long) = (Vec::from_iter((0..20).map(|len| bytes(len, 1))), bytes(200_000, 2));
    tshark.capture(&netns, || {
        sender.send_to(&long, to).unwrap();
        receive(&reader);
        // The daemon finds these all at once, and so bundles them.
        a.freeze();
        short.iter().for_each(|message| _ = sender.send_to(message, to).unwrap());
        a.signal(Signal::SIGCONT);
        short.iter().for_each(|_| _ = receive(&reader));

        let at = Remote::new(to, region.cookie()).at(8);
        sender.rdma_write(at.with_message(b"written"), &[1; 8]).unwrap().wait().unwrap();
        sender.rdma_read(at, vec![0; 10]).unwrap().wait().unwrap();
        sender.rdma_atomic(at, Atomic::FetchAdd { add: 5, no_carry: 0 }).unwrap().wait().unwrap();
        receive(&reader);

        laned.set_tos(8).unwrap();
        laned.set_report_undelivered(true);
        laned.send_to(b"anyone?", (b.address(), 9)).unwrap();
        notice(&laned);

        reader.set_recv_buffer_size(4096).unwrap();
        wait_until("congestion", || sender.try_send_to(&[0; 4096], to).is_err());
    });

    let frames = tshark.frames(&[]);
    assert_clean(&frames);
    let offers = "greeting.offers.grants=1 greeting.offers.bundles=1 greeting.offers.tls=0";
    find(&frames, &format!("greeting=hidden greeting.lane=0 {offers}"));
    let lane = find(&frames, "greeting.lane=8 greeting.path=0").number("tcp.stream");
    find(&frames, &format!("type=message dstport=9 flags.report=1 tcp.stream={lane}"));
    find(&frames, &format!("type=undelivered srcport=9 dstport=4002 tcp.stream={lane}"));
    find(&frames, "type=map map.port=4000");

    let needed = find(&frames, "type=ask flow.port=4000").number("flow.need");
    assert!((100_000..=200_048).contains(&needed), "{needed}");
    assert!(find(&frames, "type=grant flow.port=4000").number("flow.granted") >= needed);
    let [(sequence, data)] = &find(&frames, "type=message len=200000").messages()[..] else {
        panic!()
    };
    assert!(*data == long);
    let bundle = find(&frames, "type=bundle srcport=4001 dstport=4000 bundle.count=20");
    assert_eq!(bundle.messages(), Vec::from_iter((sequence + 1..).zip(short)));

    let request = |fields: &str| {
        let request = find(&frames, fields);
        assert_eq!(request.number("op.key"), u64::from(region.cookie().key()));
        assert_eq!(request.number("op.address"), u64::from(region.cookie().offset()) + 8);
        (
            request,
            find(&frames, &format!("op.kind=5 op.status=0 op.id={}", request.number("op.id"))),
        )
    };
    let (write, _) = request("op.kind=2 op.len=8 op.silent=0");
    assert_eq!(unhex(&write.all("op.data")[0]), [1; 8]);
    assert_eq!(write.messages()[0].1, b"written");
    let (_, answer) = request("op.kind=1 op.len=10 op.silent=1");
    assert_eq!(unhex(&answer.all("op.data")[0]), [1, 1, 1, 1, 1, 1, 1, 1, 7, 7]);
    request("op.kind=3 op.add=5");
}

#[test]
fn it_leaves_a_link_with_tls_to_the_tls_dissector() {
    let Some((tshark, netns)) = Tshark::new().zip(Netns::new()) else { return };
    // Records then span segments, which TLS must be able to reassemble.
    netns.sh("ip link set lo mtu 1500 gso_max_size 1500");
    let authority = Authority::new("wireshark");
    let start = |ip| authority.start(Daemon::builder().netns(&netns), ip);
    let [a, b] = <[_; 2]>::from(address_pair()).map(start);
    let (sender, reader) = (a.bind(0), b.bind(0));
    tshark.capture(&netns, || {
        sender.send_to(&[0; 100_000], address_of(&reader)).unwrap();
        receive(&reader);
    });
    assert_eq!(tshark.run(&["-Y", "rdsd"]), "");
    assert!(tshark.run(&["-Y", "tls.handshake.type == 1"]).contains("Client Hello"));
    let lengths = tshark.run(&["-T", "fields", "-e", "tls.record.length"]);
    let total: u64 = lengths.split([',', '\n']).filter_map(|len| len.parse::<u64>().ok()).sum();
    assert!(total > 100_000, "{total}");
}
