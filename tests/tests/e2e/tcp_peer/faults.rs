//! Faults that RDS over TCP has had.

use std::io::Write;
use std::net::IpAddr;
use std::sync::Barrier;
use std::thread;

use rds_proto::wire::{Extensions, Header, MAP_LEN, PROBE_PORT, flag};
use rds_tests::peer::{Listener, PORT, Peer};
use rds_tests::{Daemon, Netns, Signal, scale, wait_until};

use super::{SOCKET, Scene};

#[test]
fn a_second_socket_is_read_while_the_first_looks_alive() {
    for (mut scene, probed) in Scene::both().zip([true; 2]).chain(Scene::both().zip([false; 2])) {
        let mut first = scene.connect(1);
        if probed {
            first.probe(Extensions { paths: Some(8), ..Extensions::default() }.encode());
            assert_eq!(first.receive().unwrap().header.destination, PROBE_PORT);
        }
        scene.exchange(&mut first);
        let mut second = scene.dial();
        second.sequence = first.sequence;
        (0..100).for_each(|n| second.send(SOCKET, n.to_string().as_bytes()));
        (0..100).for_each(|n| scene.expect(&n.to_string()));
    }
}

#[test]
fn data_that_waits_at_accept_is_delivered() {
    for end in [None, Some(Peer::close as fn(Peer)), Some(Peer::reset)] {
        for mut scene in Scene::both() {
            scene.daemon.signal(Signal::SIGSTOP);
            let mut peer = scene.dial();
            peer.send(SOCKET, b"one");
            peer.send(SOCKET, b"two");
            let _open = match end {
                Some(end) => {
                    end(peer);
                    None
                }
                None => Some(peer),
            };
            scene.daemon.signal(Signal::SIGCONT);
            scene.expect("one");
            scene.expect("two");
        }
    }
}

#[test]
fn accept_close_and_reset_in_every_order_end_with_a_connection_and_a_true_reason() {
    for order in ["acr", "arc", "car", "cra", "rac", "rca"] {
        let mut scene = Scene::new(false);
        let mut old = Some(scene.connect(1));
        scene.exchange(old.as_mut().unwrap());
        let (sequence, mut new) = (old.as_ref().unwrap().sequence, None);
        for step in order.chars() {
            match step {
                'a' => new = Some(scene.connect(sequence)),
                'c' => old.take().unwrap().close(),
                _ => scene.daemon.reset(scene.kernel),
            }
        }
        // The reset takes the new link too, unless it came first.
        if order.find('a') < order.find('r') {
            new.take().unwrap().close();
        }
        let mut peer = new.unwrap_or_else(|| scene.connect(sequence));
        scene.exchange(&mut peer);

        let connection = scene.daemon.wait_for_state(scene.kernel, "up");
        let drops = connection["drops"].as_object().unwrap();
        // Nothing listens at the kernel's address, so a request to be dialled is refused.
        let possible = ["user_reset", "tcp_state_close", "tcp_replaced", "conn_connect_fail"];
        assert!(
            drops.keys().all(|reason| possible.contains(&reason.as_str())),
            "{order}: {drops:?}"
        );
        assert_eq!(drops["user_reset"], 1, "{order}");
    }
}

#[test]
fn a_close_and_a_reset_are_named_and_survived() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        for (end, detail) in [(Peer::close as fn(Peer), "closed"), (Peer::reset, "reset")] {
            scene.exchange(&mut peer);
            let sequence = peer.sequence;
            end(peer);
            wait_until(detail, || scene.daemon.log().contains(detail));
            peer = scene.connect(sequence);
        }
        scene.exchange(&mut peer);
        assert_eq!(scene.drops("tcp_state_close") + scene.drops("tcp_send_fail"), 2);
    }
}

#[test]
fn a_reset_reads_what_the_kernel_has_already_freed() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        scene.exchange(&mut peer);
        scene.daemon.reset(scene.kernel);
        peer.send(SOCKET, b"crossed the FIN");
        scene.expect("crossed the FIN");
    }
}

#[test]
fn what_tcp_acknowledged_but_the_kernel_never_took_is_sent_again() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        scene.exchange(&mut peer);
        scene.send("discarded");
        let first =
            std::iter::from_fn(|| peer.frame()).find(|f| f.payload == b"discarded").unwrap();
        let sequence = peer.sequence;
        peer.close();
        let again = scene.connect(sequence).message();
        assert_eq!((again.header.sequence, again.payload), (first.header.sequence, first.payload));
        assert!(again.header.has(flag::RETRANSMITTED));
    }
}

#[test]
fn only_flagged_repeats_are_dropped() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(9);
        // Unprobed, the daemon would dial other paths, and the next `connect` could take one.
        peer.probe(Extensions { paths: Some(8), ..Extensions::default() }.encode());
        peer.send(SOCKET, b"ten");
        scene.expect("ten");
        peer.close();
        let mut peer = scene.connect(10);
        for text in ["ten", "eleven"] {
            let header = peer.number(Header::new(PORT, SOCKET, text.len() as u32));
            peer.write(Header { flags: flag::RETRANSMITTED, ..header }, text.as_bytes());
        }
        scene.expect("eleven");
    }
}

#[test]
fn a_peer_that_is_absent_and_later_restarts_gets_everything() {
    for mut scene in Scene::both() {
        scene.send("queued");
        scene.daemon.wait_for_drop(scene.kernel, "conn_connect_fail");
        for text in ["queued", "after the restart"] {
            // The kernel has nothing to say, so the daemon must make the first move.
            let listener = Listener::bind(scene.kernel);
            let mut peer = listener.accept();
            if scene.kernel < scene.daemon.address() {
                peer.close();
                peer = scene.dial();
            }
            peer.write(Header::map(), &[0; MAP_LEN]);
            assert_eq!(peer.message().payload, text.as_bytes());
            (0..5).for_each(|_| scene.exchange(&mut peer));
            drop(listener);
            peer.reset();
            scene.send("after the restart");
        }
        scene.daemon.stop();
    }
}

#[test]
fn simultaneous_connects_leave_one_connection_and_lose_nothing() {
    let (lower, higher) = Daemon::pair();
    let sockets = [&lower, &higher].map(|daemon| daemon.bind(SOCKET));
    let (rounds, together) = (scale("RDS_RACES", 200), Barrier::new(2));
    thread::scope(|scope| {
        let sides = [(&lower, &higher), (&higher, &lower)];
        for ((daemon, other), socket) in sides.into_iter().zip(&sockets) {
            let together = &together;
            scope.spawn(move || {
                let mut control = daemon.control();
                for round in 0..rounds {
                    together.wait();
                    if round > 0 {
                        control.reset(daemon.address(), Some(other.address()), None).unwrap();
                    }
                    socket.send_to(&round.to_be_bytes(), (other.address(), SOCKET)).unwrap();
                    let mut buffer = [0; 8];
                    socket.recv(&mut buffer).unwrap();
                    assert_eq!(u64::from_be_bytes(buffer), round);
                }
            });
        }
    });
    wait_until("one TCP connection", || established(lower.address()) == 1);
}

fn established(local: IpAddr) -> usize {
    rds_tests::sh(&format!("ss -Htn state established src {local}")).lines().count()
}

#[test]
fn a_stray_connect_leaves_no_trace() {
    for mut scene in Scene::both() {
        let descriptors = |scene: &Scene| {
            std::fs::read_dir(format!("/proc/{}/fd", scene.daemon.id())).unwrap().count()
        };
        let before = descriptors(&scene);
        for junk in [&b""[..], b"GET / HTTP/1.0\r\n\r\n"] {
            for end in [Peer::close, Peer::reset] {
                let mut stray = scene.dial();
                stray.stream.write_all(junk).unwrap();
                end(stray);
            }
        }
        wait_until("the strays to be forgotten", || {
            let forgotten = scene.daemon.connection(scene.kernel).is_none();
            forgotten && established(scene.daemon.address()) == 0 && descriptors(&scene) <= before
        });

        // One that sends a whole header of garbage is named, and the connection stays up.
        let mut peer = scene.connect(1);
        scene.exchange(&mut peer);
        let mut stray = scene.dial();
        stray.stream.write_all(&[b'x'; 100]).unwrap();
        scene.daemon.wait_for_drop(scene.kernel, "tcp_bad_frame");
        assert_eq!(scene.drops("tcp_bad_frame"), 1);
        scene.exchange(&mut peer);

        let drops = scene.daemon.connection(scene.kernel).unwrap()["drops"].clone();
        scene.dial().close();
        scene.exchange(&mut peer);
        assert_eq!(scene.daemon.connection(scene.kernel).unwrap()["drops"], drops);
    }
}

#[test]
fn a_crowd_of_silent_links_is_evicted_oldest_first_and_spares_the_real_one() {
    let mut scene = Scene::new(false);
    let mut peer = scene.connect(1);
    peer.probe(Extensions { paths: Some(8), ..Extensions::default() }.encode());
    scene.exchange(&mut peer);
    // A connection keeps 24 links. Each is greeted, so the daemon takes them in this order.
    let mut silent: Vec<_> = (0..30)
        .map(|_| {
            let mut link = scene.dial();
            link.frame().expect("the newest link was closed");
            link
        })
        .collect();
    for evicted in &mut silent[..7] {
        assert!(evicted.frame().is_none());
    }
    wait_until("23 silent links and the real one", || established(scene.daemon.address()) == 24);
    scene.exchange(&mut peer);
    assert_eq!(scene.daemon.connection(scene.kernel).unwrap()["drops"], serde_json::json!({}));

    let mut successor = scene.connect(peer.sequence);
    scene.exchange(&mut successor);
    assert_eq!(scene.drops("tcp_replaced"), 1);
}

#[test]
fn any_probe_is_offered_one_path() {
    let odd: [&[u8]; 8] = [
        &[],
        &[5, 0, 0],
        &[5, 0, 3],
        &[5, 255, 255],
        &[6, 1, 2, 3, 4, 6, 1, 2, 3, 4, 6, 1, 2, 3, 4, 5],
        &[5, 0, 8, 6, 1, 2, 3, 4, 6, 1, 2, 3, 4, 0x52, 1, 0],
        &[9, 5, 0, 8],
        &[255; 16],
    ];
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        for bytes in odd {
            let mut extensions = [0; 16];
            extensions[..bytes.len()].copy_from_slice(bytes);
            peer.probe(extensions);
            let answer = peer.receive().unwrap().header;
            assert_eq!(answer.destination, PROBE_PORT);
            assert_eq!(Extensions::parse(&answer.extensions).paths, Some(1), "{bytes:?}");
            scene.exchange(&mut peer);
        }
        assert_eq!(established(scene.daemon.address()), 1);
    }
}

#[test]
fn impossible_lengths_are_named_and_nothing_is_allocated() {
    let map = |len: u32| Header { len: len.into(), ..Header::map() };
    let message = |len| Header::new(PORT, SOCKET, len);
    let bad = [map(0), map(8191), map(8193), message(u32::MAX), message((1 << 20) + 4097)];
    for mut scene in Scene::both() {
        let peak_kib = |scene: &Scene| -> u64 {
            let status = std::fs::read_to_string(format!("/proc/{}/status", scene.daemon.id()));
            let status = status.unwrap();
            let mut words = status.split_whitespace().skip_while(|&word| word != "VmPeak:");
            words.nth(1).unwrap().parse().unwrap()
        };
        let mut peer = scene.connect(1);
        scene.exchange(&mut peer);
        let before = peak_kib(&scene);
        for (count, header) in (1..).zip(bad) {
            peer.send(SOCKET, b"before");
            peer.write(header, &[]);
            scene.expect("before");
            while peer.frame().is_some() {}
            assert_eq!(scene.drops("tcp_bad_frame"), count);
            wait_until("the length in the log", || {
                count > 1 || scene.daemon.log().contains("has 0 bytes instead of 8192")
            });
            peer = scene.connect(peer.sequence);
            scene.exchange(&mut peer);
        }
        assert!(peak_kib(&scene) < before + (1 << 20));
    }
}

#[test]
fn an_attempt_that_hangs_is_abandoned_and_retried() {
    let Some((near, far)) = Netns::pair() else { return };
    let start = |netns: &Netns| {
        let builder = Daemon::builder().netns(netns).listen(netns.address());
        builder.set("reconnect.timeout", "300ms").start()
    };
    let (first, mut second) = (start(&near), start(&far));
    let (sender, receiver) = (first.bind(0), second.bind(SOCKET));
    let timeouts = || {
        first.wait_for_drop(far.address(), "reconnect_timeout")["drops"]["reconnect_timeout"]
            .as_u64()
            .unwrap()
    };

    // First the SYN goes unanswered, and then only the greeting does.
    far.blackhole(true);
    sender.send_to(b"late", (far.address(), SOCKET)).unwrap();
    wait_until("a second attempt to time out", || timeouts() >= 2);
    second.signal(Signal::SIGSTOP);
    far.blackhole(false);
    wait_until("a connected attempt to time out", || first.log().contains("no RDS frame"));
    second.signal(Signal::SIGCONT);
    assert_eq!(receiver.recv(&mut [0; 10]).unwrap(), 4);
}
