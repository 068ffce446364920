//! How an operation ends when no answer can come.

use std::fs;
use std::time::Duration;

use rds_client::rdma::{Atomic, Cookie, Remote, Status};
use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, Process, Signal, source, wait_for, wait_until};

use super::{outcome, rdma_of, remote};
use crate::support::{address_of, receive, report, state_files, wipe};

const PORT: u16 = 4000;

/// A C program's region of zeroes. It echoes messages, and its `role` says what else it does.
fn start_owner(daemon: &Daemon, role: &str) -> (Process, Remote<'static>) {
    let mut command = daemon.preloaded(PYTHON);
    command.arg("-B").arg(source("tests/abi/rdma_edges.py"));
    let owner = Process::spawn(command.args([role, &daemon.address().to_string()]));
    let cookie = wait_for("the cookie", || owner.stdout().strip_suffix('\n')?.parse().ok());
    (owner, Remote::new((daemon.address(), PORT).into(), Cookie(cookie)))
}

#[test]
fn a_stopped_owner_fails_its_operations_and_holds_up_nobody() {
    let (a, b) = Daemon::pair();
    let (client, neighbour) = (a.bind(0), b.bind(0));
    let (mut owner, at) = start_owner(&b, "own");
    let region = neighbour.register(vec![1; 8]).unwrap();
    owner.freeze();
    let add = || client.rdma_atomic(at.with_message(b"never"), Atomic::fetch_add(1));
    let held = add().unwrap();
    client.send_to(b"later", (b.address(), PORT)).unwrap();
    let beside = remote(&neighbour, &region).with_message(b"beside");
    assert_eq!(outcome(client.rdma_read(beside, vec![0; 8])), Ok(vec![1; 8]));
    assert_eq!(receive(&neighbour), b"beside");
    assert!(!held.has_ended(), "the neighbour had to wait");

    assert_eq!([Ok(held), add()].map(outcome), [Err(Status::RemoteError); 2]);
    assert!(rdma_of(&b, PORT).unwrap().unresponsive);
    assert_eq!(report(&b).counters["rdma_timeouts"], 1);
    assert!(b.log().contains("the process that owns the memory does not answer"));

    owner.signal(Signal::SIGCONT);
    assert_eq!(receive(&client), b"later");
    wait_until("the owner to count as running", || !rdma_of(&b, PORT).unwrap().unresponsive);
    assert_eq!(outcome(add()), Ok(0), "a refused addition ran after all");
}

#[test]
fn an_owner_that_dies_fails_what_waits_for_it() {
    let (a, b) = Daemon::pair();
    let (client, (mut owner, at)) = (a.bind(0), start_owner(&b, "own"));
    owner.freeze();
    let held = client.rdma_write(at, b"x");
    wait_until("the request to arrive", || rdma_of(&b, PORT).unwrap().waiting == 1);
    owner.signal(Signal::SIGKILL);
    assert_eq!([held, client.rdma_write(at, b"x")].map(outcome), [Err(Status::RemoteError); 2]);
}

#[test]
fn a_region_ends_with_its_process_though_a_child_keeps_the_socket() {
    let (a, b) = Daemon::pair();
    let (client, (parent, at)) = (a.bind(0), start_owner(&b, "own_and_fork"));
    assert_eq!(outcome(client.rdma_read(at, vec![1; 4])), Ok(vec![0; 4]));
    drop(parent);
    assert!(matches!(
        outcome(client.rdma_write(at, b"x")),
        Err(Status::RemoteError | Status::Dropped)
    ));
    assert_eq!(outcome(client.rdma_write(at, b"x")), Err(Status::RemoteError));
    // An empty message ends the child.
    for message in [&b"still here"[..], b""] {
        client.send_to(message, (b.address(), PORT)).unwrap();
        assert_eq!(receive(&client), message);
    }
}

#[test]
fn an_operation_for_a_peer_that_is_away_can_be_cancelled_or_expire() {
    let (a, mut b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let region = owner.register(vec![0; 8]).unwrap();
    let add = || client.rdma_atomic(remote(&owner, &region), Atomic::fetch_add(1));
    b.stop();
    let cancelled = add();
    client.cancel(address_of(&owner)).unwrap();
    assert_eq!(outcome(cancelled), Err(Status::Cancelled));
    client.set_expiry(Some(Duration::from_millis(20))).unwrap();
    assert_eq!(outcome(add()), Err(Status::Dropped));
    client.set_expiry(None).unwrap();
    let patient = add();
    b.launch();
    assert_eq!(outcome(patient), Ok(0));
}

#[test]
fn closing_the_socket_ends_its_operations_and_its_regions() {
    let (a, mut b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let region = owner.register(vec![3; 8]).unwrap();
    let at = remote(&owner, &region);
    b.freeze();
    let read = client.rdma_read(at, vec![0; 8]);
    drop(client);
    assert_eq!(outcome(read), Err(Status::Cancelled));
    b.signal(Signal::SIGCONT);
    drop(owner);
    assert_eq!(outcome(a.bind(0).rdma_write(at, b"x")), Err(Status::RemoteError));
    assert_eq!(region.into_vec(), [3; 8]);
    for daemon in [&a, &b] {
        wait_until("the sockets' files to go", || state_files(daemon, "tx").is_empty());
    }
}

#[test]
fn an_answer_that_is_lost_with_the_peers_state_ends_as_dropped() {
    let (a, mut b) = Daemon::pair();
    let (client, (mut owner, at)) = (a.bind(0), start_owner(&b, "own"));
    owner.freeze();
    let write = client.rdma_write(at, b"x");
    client.flush().unwrap();
    b.kill();
    wipe(&b);
    b.launch();
    assert_eq!(outcome(write), Err(Status::Dropped));
}

/// Its sockets and regions are still there, so the addition could run a second time.
#[test]
fn a_request_is_not_repeated_to_a_peer_that_has_lost_its_sequence_numbers() {
    let (a, mut b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let region = owner.register(vec![0; 8]).unwrap();
    let add = || client.rdma_atomic(remote(&owner, &region), Atomic::fetch_add(1));
    assert_eq!(outcome(add()), Ok(0));
    b.freeze();
    let in_doubt = add();
    wait_until("the request to be written", || {
        a.control().detailed_report(true).unwrap().queues.unwrap().retransmit.len() == 1
    });
    b.kill();
    state_files(&b, "log").into_iter().for_each(|log| fs::remove_file(log).unwrap());
    b.launch();
    assert_eq!([outcome(in_doubt), outcome(add())], [Err(Status::Dropped), Ok(1)]);
}

#[test]
fn waiting_writes_leave_no_port_congested_after_a_restart() {
    let (mut a, mut b) = Daemon::pair();
    let (client, owner) = (a.bind(0), b.bind(0));
    let region = owner.register(vec![0; 100_000]).unwrap();
    b.stop();
    let write = client.rdma_write(remote(&owner, &region), &[1; 100_000]);
    wait_until("the write to wait", || report(&a).counters["send_backlogged"] == 1);
    a.restart();
    a.bind(0).try_send_to(b"beside", address_of(&owner)).unwrap();
    b.launch();
    assert_eq!((outcome(write), receive(&owner)), (Ok(()), b"beside".to_vec()));
}
