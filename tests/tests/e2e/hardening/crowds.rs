//! One socket with many peers: its ring is drained a destination at a time, and its port is given
//! time before it is marked.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;

use rds_client::{RdsSocket, SendError};
use rds_tests::{Daemon, DaemonBuilder, Signal, TIMEOUT, address, wait_until};

use super::support::*;

/// A daemon with one address, and a peer that has a socket on each of many.
fn crowd(options: DaemonBuilder, count: usize) -> (Daemon, Daemon, Vec<RdsSocket>) {
    let addresses: Vec<IpAddr> = (0..count).map(|_| address()).collect();
    let peer = addresses.iter().fold(options.clone(), |peer, &own| peer.listen(own)).start();
    let bind = |&own: &IpAddr| {
        let socket = RdsSocket::bind_at(peer.socket(), (own, 0)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    };
    let sockets = addresses.iter().map(bind).collect();
    (options.start(), peer, sockets)
}

fn patient() -> DaemonBuilder {
    Daemon::builder().set("heartbeat.timeout", "10min")
}

#[test]
fn a_backlog_for_many_peers_keeps_each_ones_order() {
    let (mut daemon, peer, mut readers) = crowd(patient(), 13);
    let (sender, stranger) = (daemon.bind(0), readers.pop().unwrap());
    readers.iter().for_each(|reader| expect_no_more(&sender, reader));
    // A second port on one address, a peer on this host, and one that has no route yet.
    readers.extend([peer.bind(0), daemon.bind(0), stranger]);
    let mut random = fastrand::Rng::with_seed(1);
    // The first round leaves those three out, so it is sorted wherever a drain begins.
    for (long_one_in, reached) in [(u32::MAX, 12), (u32::MAX, 15), (300, 15), (10, 15)] {
        let mut pick = |number| {
            let longest = if random.u32(..long_one_in) == 0 { 5000 } else { 200 };
            (number, &readers[random.usize(..reached)], random.usize(..longest))
        };
        let plan: Vec<_> = (0..5000).map(&mut pick).collect();
        freeze(&mut daemon);
        for &(number, reader, len) in &plan {
            send_all(&sender, name(reader), number..number + 1, len);
        }
        daemon.signal(Signal::SIGCONT);
        plan.iter().for_each(|&(number, reader, len)| expect_all(reader, number..number + 1, len));
        sender.flush().unwrap();
    }
    assert!(counter(&daemon, "send_sorted") > 0);
    readers.iter().for_each(|reader| expect_no_more(&sender, reader));
}

/// Only the very last copy runs into the hole. The backlog is sorted as one batch, so all of it is
/// taken back.
#[test]
fn a_backlog_that_is_cut_short_sends_none_of_its_messages() {
    const LEN: usize = 2000;
    let (mut daemon, peer, readers) = crowd(patient(), 12);
    let client = Raw::bind(&daemon);
    let send = |number, to: SocketAddr| client.try_send(to, &message(number, LEN)).unwrap();
    for reader in &readers {
        send(1, name(reader));
        expect_all(reader, 1..2, LEN);
    }
    freeze(&mut daemon);
    (2..22).for_each(|number| readers.iter().for_each(|reader| _ = send(number, name(reader))));
    let mut file = vec![0; 4 * MIB];
    let across_two_pages = |number| {
        let (sent, _) = (message(number, LEN), send(number, name(&readers[11])));
        client.files[0].read_at(&mut file, 0).unwrap();
        let at = (0..file.len()).step_by(8).find(|&at| file[at..].starts_with(&sent));
        at.filter(|at| at % 4096 > 4096 - LEN + 8)
    };
    let at = (22..40).find_map(across_two_pages).unwrap();
    client.files[0].set_len(at.next_multiple_of(4096) as u64).unwrap();
    daemon.signal(Signal::SIGCONT);
    wait_until("the client to be cut off", || client.is_cut_off());

    let other = daemon.bind(0);
    readers.iter().for_each(|reader| expect_no_more(&other, reader));
    assert_eq!(counter(&peer, "recv_messages"), 2 * 12, "one before the backlog and one after");
}

#[test]
fn a_port_with_many_peers_is_marked_though_nothing_more_arrives() {
    let (daemon, _peer, senders) = crowd(patient().set("socket.receive_buffer", "4KiB"), 40);
    let reader = daemon.bind(0);
    senders.iter().for_each(|sender| expect_no_more(sender, &reader));
    send_all(&senders[0], name(&reader), 0..1, 10_000);
    wait_until("the mark", || report(&daemon).sockets[0].congested);
    let refusal = |sender: &RdsSocket| sender.try_send_to(b"", name(&reader)).err();
    for sender in &senders {
        let error = rds_tests::wait_for("a refusal", || refusal(sender));
        assert_eq!(error.get_ref().unwrap().downcast_ref(), Some(&SendError::Congested));
    }
}
