//! RDMA on soft-RoCE and soft-iWARP.

mod adapters;
mod daemons;
mod faults;
mod kernel;
mod kernel_lanes;
mod kernel_operations;
mod kernel_wire;
mod ledger;
mod node;
mod operation;
mod reasons;
mod requests;
mod transport;

use std::fs;
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use rds_proto::TransportKind;
use rds_tests::lab::{v4, v6};
use rds_tests::{sh, wait_for};

/// A software device, and the transport that runs on it.
#[derive(Clone, Copy, PartialEq)]
struct Device {
    driver: &'static str,
    kind: TransportKind,
}

const RXE: Device = Device { driver: "rxe", kind: TransportKind::Ib };
const SIW: Device = Device { driver: "siw", kind: TransportKind::Iwarp };

impl Device {
    fn name(self) -> String {
        format!("{}0", self.driver)
    }

    fn add(self) {
        sh(&format!("rdma-up {} eth0", self.driver));
    }

    /// It does not end before every process has let go of the device, and cannot be killed
    /// meanwhile. The shell that waits for it can, so that a failing test ends.
    fn removal(self) -> String {
        format!("rdma link delete {} & wait $!", self.name())
    }
}

/// Gives a lone guest an `eth0` with the addresses of both guests of a pair.
fn both_hosts() -> (IpAddr, IpAddr) {
    let addresses = [1, 2].map(|host| {
        format!("ip addr add {}/24 dev eth0; ip addr add {}/64 dev eth0 nodad", v4(host), v6(host))
    });
    sh(&format!("ip link add eth0 up type dummy; {}", addresses.join("; ")));
    (v4(1), v4(2))
}

/// Runs one of a boot's many cases.
fn case(name: &str, body: impl FnOnce()) {
    let start = Instant::now();
    body();
    println!("ok in {:.1?}: {name}", start.elapsed());
}

/// Runs parts that share no daemon, going on after a failure so that one boot shows them all.
/// `RDS_PARTS` can name some of them.
fn each_of(parts: &[(&str, &dyn Fn())]) {
    let chosen = std::env::var("RDS_PARTS").ok();
    let mut failed = Vec::new();
    for &(name, part) in parts {
        if chosen.as_ref().is_some_and(|chosen| !chosen.split(',').any(|word| word == name)) {
            rds_tests::skip(format_args!("RDS_PARTS leaves out {name}"));
        } else if catch_unwind(AssertUnwindSafe(|| case(name, part))).is_err() {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "parts that failed: {failed:?}");
}

/// What the kernel counts for all processes, and what one process holds.
#[derive(Debug, PartialEq)]
struct Resources {
    /// Queue pairs, memory regions, completion queues, protection domains and CM ids.
    verbs: String,
    descriptors: usize,
    pinned: String,
}

impl Resources {
    /// A daemon may be caught with a passing CM id or client, so this looks until it sees the same
    /// twice.
    fn steady(process: u32) -> Self {
        wait_for("steady resources", || Some(Self::of(process)).filter(|r| *r == Self::of(process)))
    }

    fn of(process: u32) -> Self {
        let verbs = sh("rdma resource show");
        assert!(verbs.contains(" qp ") && verbs.contains(" mr "), "{verbs}");
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        Self {
            verbs,
            descriptors: fs::read_dir(format!("/proc/{process}/fd")).unwrap().count(),
            pinned: status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned(),
        }
    }
}
