//! The probe of RDMA operations against Linux, with the memory on either side.

use std::net::IpAddr;

use rds_tests::TIMEOUT;
use rds_tests::lab::Remote;
use rds_tests::operations::{self, PROBE_CASES, run_arguments, serve_arguments};
use rds_tests::probe::PYTHON;

use super::node::Node;

/// Linux's regions allow none of the five atomics, and its `RDS_GET_MR` fails.
pub fn on_the_kernels_memory(node: &Node, kernel: &Remote, theirs: IpAddr) {
    let server = kernel.spawn(&format!("{PYTHON} {}", serve_arguments(theirs)));
    let (ours, port) = (node.address(), operations::PROBE_PORT);
    // Linux drops what comes before the socket is bound, and lists its sockets nowhere in `/proc`.
    kernel.sh(&format!(
        "until {PYTHON} -c 'import socket, struct, sys
sockets = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET).getsockopt(276, 10006, 1024)
sys.exit(struct.pack(\"!H\", {port}) not in sockets)'; do sleep .1; done"
    ));
    let only =
        format!("-B {} run {ours} {theirs} --only atomic_fadd", operations::probe_path().display());
    let refused = operations::start_probe(node, &only).wait().success();
    assert_eq!(refused, "atomic_fadd: status=REMOTE_ERROR\n");

    let arguments = run_arguments(ours, theirs, &["atomic_*", "get_mr_*"]);
    let run = operations::start_probe(node, &arguments).wait_within(5 * TIMEOUT);
    operations::assert_passed(run, PROBE_CASES - 5 - 2);
    server.wait().success();
}

/// Linux has zero copy only over TCP.
pub fn on_rdsds_memory(node: &Node, kernel: &Remote, theirs: IpAddr) {
    let server = operations::start_owner(node, node.address());
    let arguments = run_arguments(theirs, node.address(), &["atomic_*", "zerocopy_*"]);
    let run = kernel.spawn(&format!("set -f; {PYTHON} {arguments}")).wait();
    operations::assert_passed(run, PROBE_CASES - 5 - 1);
    server.wait().success();
}
