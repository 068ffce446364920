//! This checkout's daemon on the state folder that the release's left.

use rds_tests::Build::Released;
use rds_tests::{Daemon, wait_until};

use crate::support::*;

const OPEN: u16 = 4000;
const CLOSED: u16 = 4001;

fn take_over(end: fn(&mut Daemon)) {
    let [mut a, mut b] =
        [(); 2].map(|()| with_old_clients(Released).set("socket.linger", "1h").start());
    let [mut sender, mut reader] = Batches::start(&a, &b, OPEN, 5);
    let [closing_sender, its_reader] = Batches::start(&a, &b, CLOSED, 1);

    // The first batch is read, and the second stays in the receive ring.
    sender.step();
    reader.step();
    sender.step();
    wait_until("two batches", || counter(&b, "recv_messages") == 2 * Batches::MESSAGES);
    assert!(socket(&b, OPEN)["receive_queued"].as_u64() > Some(0));
    end(&mut b);

    // The third stays in the log, beside that of a socket that has closed.
    sender.step();
    closing_sender.finish();
    wait_until("the log to fill", || counter(&a, "send_messages") == 4 * Batches::MESSAGES);
    wait_until("the close", || socket(&a, CLOSED)["lingering"] == true);
    assert!(a.connection(b.address()).unwrap()["queued_bytes"].as_u64() > Some(0));
    end(&mut a);

    // The fourth stays in the send ring.
    sender.step();

    b.launch_upgraded();
    a.launch_upgraded();
    assert_nothing_given_up([&a, &b]);
    (2..=4).for_each(|_| reader.step());
    its_reader.finish();
    // A duplicate of anything above would come before this batch.
    sender.finish();
    reader.finish();
    assert_nothing_given_up([&a, &b]);
    for name in ["recv_drop_no_sock", "recv_drop_unread"] {
        assert_eq!(counter(&b, name), 0, "{name}");
    }
}

#[test]
fn messages_in_every_queue_of_a_stopped_release_are_delivered() {
    take_over(Daemon::stop);
}

#[test]
fn messages_in_every_queue_of_a_killed_release_are_delivered() {
    take_over(Daemon::kill);
}
