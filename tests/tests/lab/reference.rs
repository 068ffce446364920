//! The yardsticks themselves, checked against Linux.

use rds_tests::audit::figure;
use rds_tests::lab::Lab;
use rds_tests::{Process, sh, shell};

#[test]
fn the_probe_and_the_audit_hold_on_linux() {
    Lab::new().kernel("6.12").guest(|| {
        sh("modprobe rds_tcp; /usr/bin/python3 tests/abi/abi_probe.py --check tests/abi/kernel.txt");
        sh("/usr/bin/python3 tests/abi/edge_probe.py --timeout 60 --check tests/abi/edge_linux.txt");
        let faults = [("skip", "lost"), ("dup", "duplicated"), ("swap", "reordered"), ("flip", "corrupt")];
        let runs = (4000..).zip(faults).map(|(port, (spoil, finding))| {
            let script = format!(
                "rds-audit send 127.0.0.1 127.0.0.2 {port} 20 -x {spoil} &
                 rds-audit recv 127.0.0.2 {port} 20 -i 60"
            );
            (Process::spawn(&mut shell(&script)), finding)
        });
        for (audit, finding) in runs.collect::<Vec<_>>() {
            let end = audit.wait();
            assert_eq!((end.status.code(), figure(&end.stdout, finding)), (Some(1), 1), "{end}");
        }
    });
}
