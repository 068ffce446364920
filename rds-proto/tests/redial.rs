//! When a connection dials again: after a drop from a kernel on RDMA, and around a bonding move.

use std::time::Duration;

use rds_proto::connection::{Action, Connection, Durable, Settings};
use rds_proto::transport::{Greeting, LinkId};
use rds_proto::{ConnKey, DropReason, Time, TransportKind};

const START: Time = Time::from_nanos(0);
const SECOND: Duration = Duration::from_secs(1);
const HEAD_START: Duration = Duration::from_millis(250);
/// This end's host number. The peer's is 2.
const LOWER_AND_HIGHER: [u8; 2] = [1, 3];

/// A connection that has been up with a kernel.
fn up(host: u8) -> Connection {
    let settings = Settings {
        heartbeat_interval: 60 * SECOND,
        heartbeat_timeout: 60 * SECOND,
        min_delay: Duration::from_millis(1),
        max_delay: SECOND,
        attempt_timeout: 3 * SECOND,
    };
    let key = ConnKey { local: [10, 0, 0, host].into(), remote: [10, 0, 0, 2].into(), tos: 0 };
    let mut connection = Connection::new(key, TransportKind::Ib, settings, Durable::new(1), 1);
    connection.want(START);
    assert!(dials(&mut connection));
    connection.handle_dialled(Ok(LinkId(1)), START);
    connection.handle_established(LinkId(1), Greeting::Kernel { ack: 0 }, START);
    connection
}

fn actions(connection: &mut Connection) -> Vec<Action> {
    std::iter::from_fn(|| connection.poll_action()).collect()
}

fn dials(connection: &mut Connection) -> bool {
    actions(connection).contains(&Action::Dial)
}

/// Runs the timers until it dials, gives that attempt `link`, and says when that was.
fn next_dial(connection: &mut Connection, link: LinkId) -> Time {
    assert!(!dials(connection), "it dialled at once");
    loop {
        let now = connection.deadline().expect("it never dials");
        connection.handle_timeout(now);
        if dials(connection) {
            connection.handle_dialled(Ok(link), now);
            return now;
        }
    }
}

#[test]
fn a_kernel_has_a_head_start_after_a_drop_and_after_a_reject() {
    for mut connection in LOWER_AND_HIGHER.map(up) {
        connection.reset(DropReason::UserReset.with("test"), START);
        let first = next_dial(&mut connection, LinkId(2));
        assert_eq!(first - START, HEAD_START);
        let reject = DropReason::IbConsumerDefinedRej.with("test");
        connection.handle_link_failed(LinkId(2), reject, first);
        assert_eq!(next_dial(&mut connection, LinkId(3)) - first, HEAD_START);
    }
}

#[test]
fn a_kernel_wins_a_race_whichever_address_is_lower() {
    for mut connection in LOWER_AND_HIGHER.map(up) {
        connection.reset(DropReason::UserReset.with("test"), START);
        let now = next_dial(&mut connection, LinkId(2));
        connection.handle_incoming(LinkId(3), now);
        let wanted = [Action::Close(LinkId(2)), Action::Accept(LinkId(3))];
        assert!(actions(&mut connection).ends_with(&wanted));
    }
}

#[test]
fn a_move_holds_back_dialling_and_its_end_dials_at_once() {
    for mut connection in LOWER_AND_HIGHER.map(up) {
        connection.suspend(DropReason::IbActiveBondFailover.with("test"), START);
        for seconds in 0..10 {
            connection.handle_timeout(START + seconds * SECOND);
            assert!(!dials(&mut connection), "it dialled from the old port");
        }
        connection.wake(START + 10 * SECOND);
        assert!(dials(&mut connection));
    }
}
