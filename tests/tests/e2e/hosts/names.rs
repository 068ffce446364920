//! Comm in `rds-info`, when the daemon cannot see other users' processes.

use rds_tests::Daemon;
use serde_json::json;

use super::support::*;
use crate::plain_mode::Plain;
use crate::support::report;

/// What systemd does for `ProtectProc=invisible`.
const PROTECT_PROC: &str = "mount -t proc -o hidepid=invisible proc /proc; exec \"$@\"";

#[test]
fn programs_are_named_under_protect_proc() {
    if !is_root() {
        return;
    }
    let sandbox = ["unshare", "-m", "sh", "-ec", PROTECT_PROC, "-"];
    let mut daemon = as_stranger(Daemon::builder().wrapper(&sandbox));
    daemon.launch();
    let _program = run_until(&mut steps(&daemon, "open bind=4000 wait=bound"), "bound");
    daemon.restart();
    let _plain = Plain::bind(&daemon, json!({}));

    let open = report(&daemon).sockets.into_iter().filter(|socket| !socket.lingering);
    let known: Vec<_> = open.map(|socket| socket.comm).collect();
    assert_eq!(known, ["rds-steps", ""], "the daemon should know only what the library tells it");
    let own = std::fs::read_to_string("/proc/self/comm").unwrap();
    let table = rds_tests::run(daemon.tool("rds-info").arg("-k"));
    assert_contains(&table, "rds-steps");
    assert_contains(&table, own.trim());
}
