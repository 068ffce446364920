//! The Rust calls, and what they refuse.

use std::io::ErrorKind;

use rds_client::MAX_MESSAGE;
use rds_client::rdma::{Atomic, Cookie, RegionOptions, Remote, Status};
use rds_client::rdma::{MAX_OPERATIONS, MAX_READING, MAX_REGION, MAX_REGIONS, MAX_TRANSFER};
use rds_tests::{Daemon, Signal, run, wait_until};

use super::{outcome, rdma_of, remote};
use crate::support::{SIZES, address_of, bytes, expect_nothing, receive, report};

#[test]
fn every_size_is_read_and_written_at_an_odd_position() {
    let (a, b) = Daemon::pair();
    let owner = b.bind(0);
    let (region, mut model) = (owner.register(bytes(MAX_REGION, 0)).unwrap(), bytes(MAX_REGION, 0));
    for client in [a.bind(0), b.bind(0)] {
        for len in SIZES.into_iter().skip(1) {
            let (at, data) =
                (remote(&owner, &region).at(77), bytes(len, address_of(&client).port().into()));
            assert!(outcome(client.rdma_read(at, vec![0; len])).unwrap() == model[77..][..len]);
            outcome(client.rdma_write(at, &data)).unwrap();
            model[77..][..len].copy_from_slice(&data);
            assert!(region.to_vec() == model, "after a write of {len} bytes");
        }
    }
    expect_nothing(&owner);
    assert!(region.into_vec() == model);
}

#[test]
fn the_longest_write_takes_the_longest_message_with_it() {
    let (a, b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    client.set_send_buffer_size(MAX_MESSAGE).unwrap();
    let region = owner.register(vec![0; MAX_TRANSFER]).unwrap();
    for round in 0..4 {
        let (data, message) = (bytes(MAX_TRANSFER, round), bytes(MAX_MESSAGE, round + 9));
        let pending = client.rdma_write(remote(&owner, &region).with_message(&message), &data);
        assert!(receive(&owner) == message);
        assert!(region.to_vec() == data, "the message came before the data");
        outcome(pending).unwrap();
    }
}

#[test]
fn a_bad_key_or_range_fails_that_operation_alone() {
    let (a, b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let (region, freed) =
        (owner.register(vec![7; 100]).unwrap(), owner.register(vec![7; 100]).unwrap());
    let (good, dead) = (remote(&owner, &region), remote(&owner, &freed));
    drop(freed);
    let guessed = Remote::new(address_of(&owner), Cookie(region.cookie().0 ^ 1));
    let no_socket = Remote::new((b.address(), 9).into(), region.cookie());
    for bad in [good.at(93), good.at(100), good.at(u64::MAX), dead, guessed, no_socket] {
        let bad = bad.with_message(b"never");
        assert_eq!(outcome(client.rdma_write(bad, &[1; 8])), Err(Status::RemoteError), "{bad:?}");
        assert_eq!(outcome(client.rdma_read(bad, vec![0; 8])), Err(Status::RemoteError));
        assert_eq!(
            outcome(client.rdma_atomic(bad, Atomic::fetch_add(1))),
            Err(Status::RemoteError)
        );
    }
    let unaligned = client.rdma_atomic(good.at(4), Atomic::fetch_add(1));
    assert_eq!(outcome(unaligned), Err(Status::RemoteError));
    assert_eq!(region.to_vec(), [7; 100]);

    outcome(client.rdma_write(good.at(92).with_message(b"last"), &[1; 8])).unwrap();
    assert_eq!(receive(&owner), b"last");
    assert_eq!(a.connection(b.address()).unwrap()["drops"].as_object().unwrap().len(), 0);
    let ([here, there], count) = ([&a, &b].map(|daemon| report(daemon).counters), 19);
    let started = ["rdma_reads", "rdma_writes", "rdma_atomics"].map(|name| here[name]);
    assert_eq!((started, here["rdma_failed"], here["rdma_succeeded"]), ([6, 7, 7], count, 1));
    assert_eq!((there["rdma_refused"], there["rdma_served"]), (count, 1));
}

#[test]
fn keys_are_not_in_sequence() {
    let owner = Daemon::start();
    let socket = owner.bind(0);
    let regions: Vec<_> = (0..64).map(|_| socket.register(vec![0]).unwrap()).collect();
    let keys = regions.iter().map(|region| region.cookie().key());
    let (all, any) = keys.fold((u32::MAX, 0), |(all, any), key| (all & key, any | key));
    assert_eq!((all, any), (0, u32::MAX), "a bit is the same in every key");
}

#[test]
fn a_cookie_goes_with_a_message_and_works_through_any_socket_of_its_user() {
    let (a, b) = Daemon::pair();
    let (client, owner, door) = (a.bind(0), b.bind(0), b.bind(0));
    let mut options = RegionOptions::default();
    options.use_once = true;
    let region = owner.register_with(b"block".to_vec(), options).unwrap();
    door.send_to(b"plain", address_of(&client)).unwrap();
    door.send_with_cookie(b"offer", address_of(&client), region.cookie()).unwrap();
    let got = [(); 2].map(|()| client.recv_with_cookie(&mut [0; 8]).unwrap());
    assert_eq!(got, [(5, address_of(&door), None), (5, address_of(&door), Some(region.cookie()))]);

    let read = |at: Remote<'_>| outcome(client.rdma_read(at, vec![0; 5]));
    assert_eq!(read(remote(&door, &region)).unwrap(), b"block");
    assert_eq!(read(remote(&door, &region).with_message(b"done")).unwrap(), b"block");
    assert_eq!(receive(&door), b"done");
    assert_eq!(read(remote(&owner, &region)), Err(Status::RemoteError));
}

#[test]
fn sizes_and_regions_past_the_limits_are_refused() {
    let daemon = Daemon::start();
    let socket = daemon.bind(0);
    let refusal = |error: std::io::Error| (error.kind(), error.to_string());
    for (len, words) in [(0, "at least one byte"), (MAX_REGION + 1, "over the limit of 1052672")] {
        let (kind, text) = refusal(socket.register(vec![0; len]).unwrap_err());
        assert!(kind == ErrorKind::InvalidInput && text.contains(words), "{kind}: {text}");
    }
    let mut regions: Vec<_> =
        (0..MAX_REGIONS).map(|_| socket.register(vec![0; 3]).unwrap()).collect();
    let (kind, text) = refusal(socket.register(vec![0]).unwrap_err());
    assert!(kind == ErrorKind::OutOfMemory && text.contains("4096 regions"), "{kind}: {text}");
    let at = remote(&socket, &regions[0]);
    for (len, words) in [(0, "at least one byte"), (MAX_TRANSFER + 1, "over the limit of 1048576")]
    {
        assert!(refusal(socket.rdma_write(at, &vec![0; len]).unwrap_err()).1.contains(words));
        assert!(refusal(socket.rdma_read(at, vec![0; len]).unwrap_err()).1.contains(words));
    }
    regions.pop();
    let _one_more = socket.register(vec![0; 10]).unwrap();

    let rdma = rdma_of(&daemon, address_of(&socket).port()).unwrap();
    assert_eq!((rdma.regions, rdma.region_bytes), (4096, 3 * 4095 + 10));
    let table = run(daemon.tool("rds-info").arg("--regions"));
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    let (ip, port) = (daemon.address().to_string(), address_of(&socket).port().to_string());
    assert_eq!(row[..4], [&*ip, &*port, "4096", "12295"], "{table}");
}

#[test]
fn operations_past_the_limits_wait_as_for_a_full_buffer() {
    let (a, mut b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let region = owner.register(bytes(MAX_TRANSFER, 0)).unwrap();
    let at = remote(&owner, &region);
    for (len, most) in [(1, MAX_OPERATIONS), (MAX_TRANSFER, MAX_READING / MAX_TRANSFER)] {
        b.freeze();
        client.set_nonblocking(true).unwrap();
        let mut pending: Vec<_> = (0..most).map(|_| client.rdma_read(at, vec![0; len])).collect();
        assert_eq!(client.rdma_read(at, vec![0; 1]).unwrap_err().kind(), ErrorKind::WouldBlock);
        wait_until("all to show as in flight", || {
            rdma_of(&a, address_of(&client).port()).unwrap().in_flight == most as u64
        });
        b.signal(Signal::SIGCONT);
        client.set_nonblocking(false).unwrap();
        pending.push(client.rdma_read(at, vec![0; len]));
        let expected = &bytes(MAX_TRANSFER, 0)[..len];
        pending.into_iter().for_each(|read| assert!(outcome(read).unwrap() == expected));
    }
}

#[tokio::test]
async fn the_tokio_socket_has_the_same_calls() {
    let (a, b) = Daemon::pair();
    let bind = |on: &Daemon| rds_client::tokio::RdsSocket::bind_at(on.socket(), (on.address(), 0));
    let (client, owner) = (bind(&a).await.unwrap(), bind(&b).await.unwrap());
    let region = owner.register(vec![0; MAX_TRANSFER]).unwrap();
    owner.send_with_cookie(b"", client.local_addr().unwrap(), region.cookie()).await.unwrap();
    let (_, from, cookie) = client.recv_with_cookie(&mut []).await.unwrap();
    let (at, data) = (Remote::new(from, cookie.unwrap()), bytes(MAX_TRANSFER - 8, 1));
    client.rdma_write(at.at(8), &data).await.unwrap().await.unwrap();
    // More than may be in flight at once.
    let mut reads = Vec::new();
    for _ in 0..40 {
        reads.push(client.rdma_read(at.at(8), vec![0; data.len()]).await.unwrap());
    }
    for read in reads {
        assert!(read.await.unwrap() == data);
    }
    for (swap, old) in [(Atomic::compare_swap(0, 5), 0), (Atomic::compare_swap(0, 6), 5)] {
        assert_eq!(client.rdma_atomic(at, swap).await.unwrap().await, Ok(old));
    }
    drop(region);
    let refused = client.rdma_write(at, b"late").await.unwrap().await;
    assert_eq!(refused.unwrap_err().status, Status::RemoteError);
}
