//! Operations as a C program makes them.

use rds_tests::certificates::Authority;
use rds_tests::operations::probe;
use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, address_pair, run, source};

#[test]
fn the_probe_passes_over_tcp() {
    let (a, b) = Daemon::pair();
    probe(&a, &b);
    assert_eq!(a.connection(b.address()).unwrap()["drops"].as_object().unwrap().len(), 0);
}

#[test]
fn the_probe_passes_over_tls() {
    let (authority, (a, b)) = (Authority::new("ours"), address_pair());
    let [a, b] = [a, b].map(|address| authority.start(Daemon::builder(), address));
    probe(&b, &a);
    assert!(a.connection(b.address()).unwrap()["tls"].is_object());
}

#[test]
fn the_probe_passes_on_one_host() {
    let daemon = Daemon::start();
    probe(&daemon, &daemon);
}

macro_rules! edge_cases {
    ($($case:ident),* $(,)?) => {$(
        #[test]
        fn $case() {
            let daemon = Daemon::start();
            let mut command = daemon.preloaded(PYTHON);
            command.arg("-B").arg(source("tests/abi/rdma_edges.py"));
            run(command.args([stringify!($case), &daemon.address().to_string()]));
        }
    )*};
}

edge_cases!(
    only_operations_start_a_thread,
    an_unmapped_or_read_only_region_is_a_remote_error,
    local_memory_that_goes_away_is_an_error_status,
    read_only_memory_can_only_be_written_from,
    a_forked_child_has_its_own_regions,
    a_read_whose_process_exits_holds_no_child_up,
    statuses_come_before_earlier_messages,
    an_atomic_and_a_write_share_a_message,
    zero_copy_cookies_are_limited_and_wake_poll,
    closing_unknown_descriptors_harms_nothing,
);
