//! A checked stream that runs until it is told to end, so that it spans whatever a test does.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rds_client::RdsSocket;

use crate::{Daemon, TIMEOUT, wait_until};

const MAX_SIZE: u64 = 20_000;
/// Between bursts, to leave the machine to what is being tested.
const PAUSE: Duration = Duration::from_millis(2);
const BURST: u64 = 8;

/// Numbered messages from one socket to another, each checked as it arrives.
pub struct Traffic {
    received: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<u64>>,
}

fn message(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(1 + (number * 7919 % MAX_SIZE / 8) as usize)
}

impl Traffic {
    /// Starts a stream between the first addresses of two daemons.
    pub fn start(from: &Daemon, to: &Daemon) -> Self {
        Self::between((&from.socket(), from.address()), (&to.socket(), to.address()))
    }

    /// Starts a stream between two addresses, each with its daemon's socket.
    pub fn between(from: (&Path, IpAddr), to: (&Path, IpAddr)) -> Self {
        let [sender, receiver] = [from, to].map(|(daemon, address)| {
            let socket = RdsSocket::bind_at(daemon, (address, 0)).unwrap();
            socket.set_read_timeout(Some(2 * TIMEOUT)).unwrap();
            socket.set_write_timeout(Some(2 * TIMEOUT)).unwrap();
            socket
        });
        let destination = receiver.local_addr().unwrap();
        let (received, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (count, stopped) = (received.clone(), stop.clone());
        let threads = vec![
            thread::spawn(move || send(&sender, destination, &stopped)),
            thread::spawn(move || receive(&receiver, &count)),
        ];
        Self { received, stop, threads }
    }

    /// Waits until many more messages have arrived.
    #[track_caller]
    pub fn flows(&self) {
        let goal = self.received.load(Relaxed) + 200;
        wait_until("the stream to advance", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "the stream failed");
            self.received.load(Relaxed) >= goal
        });
    }

    /// Ends the stream, and asserts that all of it arrived once, whole and in order.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        self.flows();
        self.stop.store(true, Relaxed);
        let counts: Vec<_> = self.threads.drain(..).map(|thread| thread.join().unwrap()).collect();
        assert_eq!(counts[0], counts[1], "sent and received");
        counts[0]
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

fn send(socket: &RdsSocket, to: SocketAddr, stop: &AtomicBool) -> u64 {
    let mut sent = 0;
    while !stop.load(Relaxed) {
        for number in sent..sent + BURST {
            socket.send_to(&message(number), to).unwrap();
        }
        sent += BURST;
        thread::sleep(PAUSE);
    }
    socket.send_to(&[], to).unwrap();
    sent
}

fn receive(socket: &RdsSocket, count: &AtomicU64) -> u64 {
    let mut buffer = vec![0; 2 * MAX_SIZE as usize];
    loop {
        let (length, number) = (socket.recv(&mut buffer).unwrap(), count.load(Relaxed));
        if length == 0 {
            return number;
        }
        assert!(buffer[..length] == message(number), "message {number} is not the one sent");
        count.store(number + 1, Relaxed);
    }
}
