//! Many senders, and a reader that does not read.

use std::collections::HashMap;
use std::time::Instant;

use rds_client::RdsSocket;
use rds_tests::requests::assert_never_paused;
use rds_tests::{Daemon, Signal, scale, wait_until};

use super::{KIB, MIB, hosts};
use crate::support::{address_of, bytes, receive, report};

/// What each sender sends: all of its send buffer, in parts whose order can be checked.
const PARTS: [usize; 3] = [100, MIB as usize - 200, 100];
/// The default of `limits.receive_overrun`.
const OVERRUN: u64 = 32 * MIB;

fn part(sender: usize, index: usize) -> Vec<u8> {
    bytes(PARTS[index], (sender * PARTS.len() + index) as u64)
}

struct Scene {
    hosts: Vec<Daemon>,
    senders: Vec<RdsSocket>,
    stopped: RdsSocket,
    neighbour: RdsSocket,
}

impl Scene {
    fn new(host_count: usize) -> Self {
        let mut hosts = hosts(host_count);
        let [stopped, neighbour] = [(); 2].map(|()| hosts[host_count - 1].bind(0));
        let senders: Vec<_> = (0..scale("RDS_SENDERS", 150)).map(|_| hosts[0].bind(0)).collect();
        // While their daemon is stopped, no sender can learn that the port is congested.
        hosts[0].freeze();
        for (number, sender) in senders.iter().enumerate() {
            for index in 0..PARTS.len() {
                sender.try_send_to(&part(number, index), address_of(&stopped)).unwrap();
            }
        }
        hosts[0].signal(Signal::SIGCONT);
        let scene = Self { hosts, senders, stopped, neighbour };
        wait_until("the port to fill", || scene.unread() >= MIB);
        scene
    }

    fn unread(&self) -> u64 {
        let sockets = report(self.hosts.last().unwrap()).sockets;
        let bound = Some(address_of(&self.stopped));
        sockets.iter().find(|socket| socket.bound == bound).unwrap().receive_queued
    }

    /// Asserts that the neighbour gets its messages, and that the stopped reader holds no more than
    /// it may.
    fn nobody_else_waits(&self) {
        let (newcomer, start) = (self.hosts[0].bind(0), Instant::now());
        for (number, from) in [&newcomer].into_iter().chain(&self.senders).enumerate() {
            // The first ones are too long for a standing grant.
            let message = bytes(if number < 3 { MIB as usize } else { 100 }, number as u64);
            from.send_to(&message, address_of(&self.neighbour)).unwrap();
            assert!(receive(&self.neighbour) == message, "the message of socket {number}");
        }
        let unread = self.unread();
        println!("the neighbour was served in {:.1?}, with {unread} bytes unread", start.elapsed());

        let hard_cap = 2 * self.stopped.recv_buffer_size() as u64 + 256 * KIB + OVERRUN;
        let (last_message, standing_grant) = (MIB, 64 * KIB);
        assert!(unread <= hard_cap + last_message + standing_grant, "{unread} bytes are unread");
        self.hosts.iter().for_each(assert_never_paused);
    }

    fn everything_arrives_in_order(self) {
        let mut next: HashMap<_, _> = (self.senders.iter().enumerate())
            .map(|(number, sender)| (address_of(sender), (number, 0)))
            .collect();
        for _ in 0..self.senders.len() * PARTS.len() {
            let (got, from) = self.stopped.recv_with(|got, from| (got.to_vec(), from)).unwrap();
            let (number, index) = next.get_mut(&from).unwrap();
            assert!(got == part(*number, *index), "part {index} from sender {number}");
            *index += 1;
        }
        self.senders.iter().for_each(|sender| sender.flush().unwrap());
        assert_eq!(self.unread(), 0, "something arrived twice");
        self.hosts.iter().for_each(assert_never_paused);
    }
}

#[test]
fn a_stopped_reader_holds_up_nobody_and_loses_nothing() {
    for host_count in [1, 2] {
        let scene = Scene::new(host_count);
        scene.nobody_else_waits();
        scene.everything_arrives_in_order();
    }
}

#[test]
fn messages_that_wait_for_a_stopped_reader_survive_a_crash_of_either_daemon() {
    for host_count in [1, 2] {
        let mut scene = Scene::new(host_count);
        scene.nobody_else_waits();
        for victim in 0..host_count {
            scene.hosts[victim].kill();
            scene.hosts[victim].launch();
            scene.nobody_else_waits();
        }
        scene.everything_arrives_in_order();
    }
}
