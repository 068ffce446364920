//! Moments with a kernel peer that are too short to reach with real sockets.

use std::time::Duration;

use rds_proto::connection::{Action, Connection, Durable, Settings};
use rds_proto::transport::LinkId;
use rds_proto::{ConnKey, DropReason, Time, TransportKind};

#[test]
fn a_stop_reads_a_dialled_link_that_is_not_yet_known_to_be_established() {
    let second = Duration::from_secs(1);
    let settings = Settings {
        heartbeat_interval: second,
        heartbeat_timeout: 3 * second,
        min_delay: second,
        max_delay: second,
        attempt_timeout: second,
    };
    let key = ConnKey { local: [127, 0, 0, 1].into(), remote: [127, 0, 0, 2].into(), tos: 0 };
    let mut connection = Connection::new(key, TransportKind::Tcp, settings, Durable::new(1), 1);
    let (now, link) = (Time::default(), LinkId(1));
    connection.want(now);
    assert_eq!(connection.poll_action(), Some(Action::Dial));
    connection.handle_dialled(Ok(link), now);
    connection.shut_down(DropReason::DaemonRestart.with("stopping"), now);
    assert_eq!(connection.poll_action(), Some(Action::Finish(link)));
}
