//! `rds_client::tokio::RdsSocket`, on one thread, so that a call that blocked would hang the test.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use rds_client::tokio::RdsSocket;
use rds_client::{MAX_MESSAGE, SendError};
use rds_tests::{Daemon, TIMEOUT, address};
use tokio::time::timeout;

use crate::socket_api::{StoppedDaemon, narrowed_pair};
use crate::support::{self, SIZES, address_of, bytes, fill, send_error};

const BRIEF: Duration = Duration::from_millis(30);

/// Runs a case between two daemons, and then within one. It gets the far socket's address too.
fn on_both_routes(case: impl AsyncFn(RdsSocket, RdsSocket, SocketAddr)) {
    let (a, b) = Daemon::pair();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bind =
        async |on: &Daemon| RdsSocket::bind_at(on.socket(), (on.address(), 0)).await.unwrap();
    runtime.block_on(async {
        for (route, other) in [("between two daemons", &b), ("within one daemon", &a)] {
            println!("{route}");
            let (near, far) = (bind(&a).await, bind(other).await);
            let (to, start) = (far.local_addr().unwrap(), std::time::Instant::now());
            timeout(TIMEOUT, case(near, far, to)).await.unwrap();
            assert!(start.elapsed() < TIMEOUT, "only the timeout woke the case");
        }
    });
}

async fn receive(socket: &RdsSocket) -> Vec<u8> {
    socket.recv_with(|message, _| message.to_vec()).await.unwrap()
}

#[test]
fn messages_written_in_place_wait_for_room_and_are_written_once() {
    on_both_routes(async |near, far, to| {
        let send = async {
            for seed in 0..8 {
                let message = bytes(MAX_MESSAGE, seed);
                let write = move |room: &mut [u8]| {
                    room.copy_from_slice(&message);
                    room.len()
                };
                near.send_with(MAX_MESSAGE, to, write).await.unwrap();
            }
        };
        let check = async {
            for seed in 0..8 {
                assert!(receive(&far).await == bytes(MAX_MESSAGE, seed));
            }
        };
        tokio::join!(send, check);
    });
}

#[test]
fn every_size_arrives_whole() {
    on_both_routes(async |near, far, to| {
        near.connect(to).unwrap();
        let echo = async {
            let mut buffer = vec![0; MAX_MESSAGE];
            for size in SIZES {
                assert_eq!(far.peek_from(&mut buffer).await.unwrap().0, size);
                let (len, from) = far.recv_from(&mut buffer).await.unwrap();
                far.send_to(&buffer[..len], from).await.unwrap();
            }
        };
        let ask = async {
            for size in SIZES {
                assert_eq!(near.send(&bytes(size, 1)).await.unwrap(), size);
                assert!(receive(&near).await == bytes(size, 1), "{size} bytes came back changed");
            }
        };
        tokio::join!(echo, ask);
    });
}

#[test]
fn batches_flow_through_small_buffers() {
    on_both_routes(async |near, far, to| {
        near.set_send_buffer_size(16_384).unwrap();
        far.set_recv_buffer_size(16_384).unwrap();
        let messages: Vec<_> = (0..1000).map(|n| bytes(n, 2)).collect();
        let batch: Vec<_> = messages.iter().map(|message| (&message[..], to)).collect();
        let send = async {
            let mut rest = &batch[..];
            while !rest.is_empty() {
                rest = &rest[near.send_batch(rest).await.unwrap()..];
            }
            near.flush().await.unwrap();
        };
        let mut got = Vec::new();
        let take = async {
            while got.len() < messages.len() {
                assert!(far.recv_batch(7, |m, _| got.push(m.to_vec())).await.unwrap() <= 7);
            }
        };
        tokio::join!(send, take);
        assert!(got == messages);
    });
}

#[test]
fn a_future_that_is_dropped_sends_and_takes_nothing() {
    on_both_routes(async |near, far, to| {
        assert!(timeout(BRIEF, far.recv(&mut [])).await.is_err());
        far.set_recv_buffer_size(8192).unwrap();
        let queued = fill(|message| near.try_send_to(message, to), SendError::Congested);
        assert!(queued >= 8, "8 KiB were full after {queued} messages");
        assert!(timeout(BRIEF, near.send_to(b"abandoned", to)).await.is_err());
        let read = async {
            for number in 0..queued {
                assert!(receive(&far).await == bytes(1024, number));
            }
            assert_eq!(receive(&far).await, b"last");
        };
        tokio::join!(near.send_to(b"last", to), read).0.unwrap();
    });
}

#[test]
fn a_task_that_waits_for_a_dead_host_holds_up_no_other() {
    on_both_routes(async |near, far, to| {
        let absent = SocketAddr::new(address(), 1);
        fill(|message| near.try_send_to(message, absent), SendError::Full);
        assert!(timeout(BRIEF, near.flush()).await.is_err());
        let other = async {
            near.send_to(b"through", to).await.unwrap();
            assert_eq!(receive(&far).await, b"through");
            near.cancel(absent).unwrap();
        };
        tokio::join!(near.send_to(b"waits", absent), other).0.unwrap();
        near.cancel_all().unwrap();
        near.flush().await.unwrap();
    });
}

#[test]
fn errors_and_undelivered_reports_come_through() {
    on_both_routes(async |near, _far, to| {
        let large = near.send_to(&vec![0; MAX_MESSAGE + 1], to).await;
        assert_eq!(large.unwrap_err().kind(), ErrorKind::InvalidInput);
        near.set_report_undelivered(true);
        near.send_to(b"anyone?", (to.ip(), 9).into()).await.unwrap();
        assert_eq!(near.recv(&mut []).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_send_checks_a_new_address_without_the_daemon() {
    let (mut near, far) = narrowed_pair();
    let (reader, barred) = (far.bind(0), SocketAddr::new(address(), 9));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let socket = RdsSocket::bind_at(near.socket(), (near.address(), 0)).await.unwrap();
        let stopped = StoppedDaemon::new(&mut near);
        let refused = socket.send_to(b"", barred).await.unwrap_err();
        assert_eq!(send_error(&refused), Some(SendError::Unreachable));
        socket.send_to(b"allowed", address_of(&reader)).await.unwrap();
        stopped.expect_no_call();
    });
    assert_eq!(support::receive(&reader), b"allowed");
}
