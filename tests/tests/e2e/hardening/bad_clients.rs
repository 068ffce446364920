//! Clients that scribble, truncate, die or never read, beside audited streams.

use std::io::ErrorKind;
use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::atomic::Ordering::Relaxed;

use rds_client::SendError;
use rds_client::control::send_with_descriptors;
use rds_client::ipc::shm::{ClientPage, QueuePage, signal};
use rds_tests::{Daemon, Signal, address_pair, c_program, run, scale, wait_until};
use rustix::net::SendFlags;

use super::support::*;

/// Two daemons that talk only to each other, whatever address a scribble makes up.
fn fenced_pair() -> (Daemon, Daemon) {
    let (a, b) = address_pair();
    let start = |own, other| Daemon::builder().listen(own).set("peers.allow", other).start();
    (start(a, b), start(b, a))
}

/// Runs `abuse` against the first daemon while audited streams pass through it. Afterwards the
/// daemon must hold no more than before.
fn beside_audits(abuse: impl FnOnce(&mut Daemon, &Daemon)) {
    let (mut daemon, peer) = fenced_pair();
    let own = daemon.bind(0);
    expect_no_more(&own, &own);
    expect_no_more(&own, &peer.bind(0));
    let mut before = Usage::of(&daemon);
    // The maps of both addresses, which stay once a port has been congested.
    before.state += 2 * 8192;

    let audits = Audits::start(&daemon, &peer, ["-r 500", "-r 100 -m 65536"]);
    abuse(&mut daemon, &peer);
    Audits::flow(&daemon, &peer);
    audits.finish();
    before.wait_for_return(&daemon);
    assert_eq!(report(&daemon).sockets.len(), 1);
}

impl Raw {
    /// Changes the client's file without touching the mapping, which may be a hole by now.
    fn scribble(&self, at: usize, bytes: &[u8]) {
        self.files[0].write_all_at(bytes, at as u64).unwrap();
    }

    fn ring(&self, bytes: &[u8]) {
        let bell =
            signal::doorbell_address(self.endpoint.daemon_page().doorbell().load(Relaxed)).unwrap();
        let _ = rustix::net::sendto(&self.fd, bytes, SendFlags::DONTWAIT, &bell);
    }

    #[track_caller]
    fn wait_to_be_cut_off(&self) {
        self.ring(&[]);
        wait_until("the client to be cut off", || self.is_cut_off());
    }
}

#[test]
fn a_client_that_scribbles_at_random_harms_only_itself() {
    beside_audits(|daemon, peer| {
        let mut random = fastrand::Rng::with_seed(scale("RDS_SEED", 1));
        let remote = peer.bind(0);
        for _ in 0..scale("RDS_SCRIBBLERS", 100) {
            let client = Raw::bind(daemon);
            for to in [name(&remote), client.name()] {
                (0..random.u8(..4)).for_each(|_| _ = client.try_send(to, &[0x11; 2000]));
            }
            for _ in 0..40 {
                let at = match random.u8(..4) {
                    0 => ClientPage::RING_OFFSET + random.usize(..8192),
                    _ => random.usize(16..offset_of!(ClientPage, destinations) + 48),
                };
                let word = (random.u64(..) >> random.u32(..64)).to_ne_bytes();
                // A message for the audit's port would be this client's right, and spoil the audit.
                let word = word.map(|byte| if byte == Audits::PORT_BYTE { 0xff } else { byte });
                // So would a lane of its own, whose connection would stay.
                if (at & !3).abs_diff(offset_of!(ClientPage, tos)) > 4 {
                    client.scribble(at & !3, &word);
                }
                client.ring(&word[..random.usize(..8)]);
                let _ = remote.try_send_to(&[0x11; 300], client.name());
                std::thread::yield_now();
            }
            // A report has the daemon look at the socket before it closes.
            report(daemon);
        }
        let cut_off = counter(daemon, "sockets_cut_off");
        assert!(cut_off > 10, "only {cut_off} were cut off");
    });
}

#[test]
fn a_client_that_breaks_its_queues_is_cut_off_and_told() {
    const HEAD: usize = offset_of!(ClientPage, send_head);
    const RING: usize = ClientPage::RING_OFFSET;
    let cases: [(&[(usize, u64)], &str); 8] = [
        (&[(0, 0)], "truncated or overwritten"),
        (&[(HEAD, 1 << 31)], "the head is out of range"),
        (&[(RING, 5000), (HEAD, 64)], "a record's length is out of range"),
        (&[(RING, 1), (HEAD, 8)], "a message's size is out of range"),
        // An operation with a token, and no descriptor.
        (
            &[(RING, 0x5000_0009_0000_001c), (RING + 16, 2), (HEAD, 32)],
            "an operation makes no sense",
        ),
        // It announces a deadline, and ends.
        (&[(RING, 0x8000_0009_0000_0004), (HEAD, 8)], "a message's size is out of range"),
        // The same with a token.
        (&[(RING, 0x4000_0009_0000_0004), (HEAD, 8)], "a message's size is out of range"),
        (&[(offset_of!(ClientPage, read), 1 << 31)], "its read position is out of range"),
    ];
    beside_audits(|daemon, peer| {
        let remote = peer.bind(0);
        for (writes, why) in cases {
            let client = Raw::bind(daemon);
            writes.iter().for_each(|&(at, word)| client.scribble(at, &word.to_ne_bytes()));
            remote.send_to(b"for the liar", client.name()).unwrap();
            remote.flush().unwrap();
            client.wait_to_be_cut_off();
            wait_for_log(daemon, why);
            assert_eq!(client.try_send(name(&remote), b""), Err(SendError::CutOff));
            // Its port is free, though it still holds its descriptor.
            expect_no_more(&remote, &daemon.bind(client.name().port()));
        }
    });
}

#[test]
fn a_client_that_truncates_its_file_is_cut_off_and_sends_no_half_message() {
    beside_audits(|daemon, peer| {
        let remote = peer.bind(0);
        // Nothing; the page without the ring; the ring up to the middle of the large message.
        for len in [0, 4096, ClientPage::RING_OFFSET + (768 << 10)] {
            for restart in [false, true] {
                let client = Raw::bind(daemon);
                client.try_send(name(&remote), &message(1, 100)).unwrap();
                expect_all(&remote, 1..2, 100);
                freeze(daemon);
                client.try_send(name(&remote), &message(2, 500_000)).unwrap();
                client.files[0].set_len(len as u64).unwrap();
                if restart {
                    daemon.kill();
                    daemon.launch();
                } else {
                    daemon.signal(Signal::SIGCONT);
                }
                client.wait_to_be_cut_off();
                expect_no_more(&daemon.bind(0), &remote);
            }
        }
    });
}

#[test]
fn a_client_that_misuses_its_descriptors_neither_lingers_nor_stops_the_next_daemon() {
    beside_audits(|daemon, _| {
        let (client, elsewhere) = (Raw::bind(daemon), daemon.folder().join("elsewhere"));
        let _other = UnixDatagram::bind(&elsewhere).unwrap();
        UnixDatagram::from(client.fd.try_clone().unwrap()).connect(elsewhere).unwrap();
        daemon.restart();
        client.wait_to_be_cut_off();
        wait_for_log(daemon, "its descriptor was connected to another socket");

        // Were the daemon to keep this end of the connection, it would never see it close.
        let stream = UnixStream::connect(daemon.socket()).unwrap();
        send_with_descriptors(stream.as_fd(), &[9], &[stream.as_fd()]).unwrap();
    });
}

#[test]
fn a_client_that_never_reads_holds_up_only_those_who_send_to_it() {
    beside_audits(|daemon, peer| {
        let deaf = daemon.bind(0);
        for from in [peer, &*daemon] {
            let (sender, reader) = (from.bind(0), daemon.bind(0));
            let refusal = |to: SocketAddr| sender.try_send_to(&[0; 4096], to).err();
            wait_until("the port to congest", || {
                let error = std::iter::repeat(name(&deaf)).find_map(refusal).unwrap();
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                error.get_ref().unwrap().downcast_ref() == Some(&SendError::Congested)
            });
            expect_no_more(&sender, &reader);
        }
        Audits::flow(daemon, peer);
        let report = report(daemon);
        let held = report.sockets.iter().map(|socket| socket.receive_queued).max().unwrap();
        // Its own buffer, and what a sender had in flight.
        assert!(held < 3 * MIB as u64, "it holds {held} bytes");
        assert_eq!(report.counters["recv_pauses"], 0);
    });
}

#[test]
fn a_client_that_dies_halfway_through_a_send_leaves_nothing_behind() {
    const LEN: usize = 100_000;
    beside_audits(|daemon, peer| {
        let (reader, program) = (peer.bind(4000), c_program("rds-dies"));
        let ends = [daemon.address(), peer.address()].map(|address| address.to_string());
        for _ in 0..10 {
            // One process dies alone. In the other run, its parent takes the socket over.
            for (mode, count) in [("alone", 2), ("shared", 4)] {
                run(daemon.preloaded(&program).args(&ends).args(["4000", mode]));
                expect_all(&reader, 0..count, LEN);
            }
        }
        expect_no_more(&daemon.bind(0), &reader);
        assert_eq!(counter(daemon, "sockets_cut_off"), 0);
    });
}
