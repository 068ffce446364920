//! What Oracle's kernel adds to the socket interface, under the preload library. Each test is a
//! case of `tests/abi/oracle.py`.

use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, Netns, run, source};

/// Runs a case on the first of two daemons, each of which has an IPv4 and an IPv6 address.
fn check(case: &str) {
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip address add fd00::1 dev lo nodad && ip address add fd00::2 dev lo nodad");
    let [near, far] = [1, 2].map(|host| {
        let addresses = format!("127.0.0.{host},fd00::{host}");
        Daemon::builder().netns(&netns).set("listen", addresses).start()
    });
    let mut script = near.preloaded(PYTHON);
    script.arg("-B").arg(source("tests/abi/oracle.py")).arg(case).arg(far.socket());
    netns.enter(|| run(&mut script));
}

macro_rules! cases {
    ($($case:ident),* $(,)?) => {$(
        #[test]
        fn $case() {
            check(stringify!($case));
        }
    )*};
}

cases!(
    each_receive_reports_the_bytes_still_queued,
    an_asynchronous_send_completes_with_its_token,
    an_asynchronous_send_fails_with_its_token,
    a_malformed_asynchronous_send_is_refused,
    a_reset_over_ipv6_shows_in_the_paths,
    only_a_program_that_wants_oracles_rows_gets_them,
    oracles_socket_rows_have_the_process_and_congestion,
    oracles_dialect_has_lanes_on_loopback,
);
