//! What the audit log has, and what a client cannot do to it.

use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, Process, Signal, run, wait_for, wait_until};
use serde_json::json;

use super::support::*;

#[test]
fn binds_of_reserved_ports_are_recorded_with_user_and_process() {
    if !is_root() {
        return;
    }
    let daemon = start(guarded());
    let pid_of = |list: String| {
        let program = Process::spawn(&mut steps(&daemon, &list));
        (program.id(), program.wait()).0
    };
    let stranger = pid_of(format!("user={STRANGER} open bind=4000 open bind open bind=7000"));
    let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap().uid.as_raw();
    let listed = pid_of(format!("user={nobody} open bind=7100"));
    wait_for_records(&daemon, 2, "uid");
    let at = |port| format!("{}:{port}", daemon.address());
    let wanted = [
        json!({
            "level": "warn", "message": "audit", "action": "bind", "outcome": "denied",
            "uid": STRANGER, "pid": stranger, "command": "rds-steps", "request": at(7000),
            "detail": format!("ports.rules reserves 7000-7009, and not for user {STRANGER}"),
        }),
        json!({
            "level": "info", "message": "audit", "action": "bind", "outcome": "allowed",
            "uid": nobody, "user": "nobody", "pid": listed, "command": "rds-steps",
            "request": at(7100),
        }),
    ];
    assert_eq!(records(&daemon), wanted);
}

#[test]
fn sets_reloads_and_resets_are_recorded_however_they_end() {
    if !is_root() {
        return;
    }
    let (mut daemon, peer) = (start(guarded().set("heartbeat.timeout", "1h")), Daemon::start());
    let (own, far) = (daemon.address(), peer.address());
    let (sender, receiver) = (daemon.bind(0), peer.bind(0));
    crate::hardening::support::expect_no_more(&sender, &receiver);
    let mut stranger = as_user(&daemon, STRANGER, || daemon.control());
    assert!(!is_allowed(stranger.set(&["ports.rules=[]".into(), "spin.max=0".into()])));
    assert!(!is_allowed(stranger.reload()));
    assert!(!is_allowed(stranger.reset(own, None, None)));
    stranger.report().unwrap();

    let ctl = |line: &str| Process::spawn(daemon.tool("rds-ctl").args(line.split(' '))).wait();
    ctl("set spin.max=0.007ms").success();
    assert!(!ctl("set spin.max=1h").status.success());
    ctl("reload").success();
    ctl(&format!("reset {own} {far} --tos 0")).success();
    let script = "
import os, socket, struct, sys
held = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
held.bind((sys.argv[1], 0))
SOL_RDS, RDS_CONN_RESET = 276, 8
request = struct.pack('B3x4s4s', 3, socket.inet_aton(sys.argv[1]), socket.inet_aton('127.0.0.1'))
held.setsockopt(SOL_RDS, RDS_CONN_RESET, request)
os.setuid(int(sys.argv[2]))
try:
    held.setsockopt(SOL_RDS, RDS_CONN_RESET, request)
except PermissionError:
    pass";
    run(daemon.preloaded(PYTHON).args(["-c", script, &own.to_string(), &STRANGER.to_string()]));
    daemon.signal(Signal::SIGHUP);

    let wanted = [
        format!("set | denied | {STRANGER} | ports.rules=[] spin.max=0 | null"),
        format!("reload | denied | {STRANGER} | null | null"),
        format!("reset | denied | {STRANGER} | {own} to every peer | null"),
        "set | allowed | 0 | spin.max=0.007ms | spin.max=7us".into(),
        "set | failed | 0 | spin.max=1h | spin.max = 1h: must be at most 1s".into(),
        "reload | allowed | 0 | null | spin.max=200us".into(),
        format!("reset | allowed | 0 | {own} to {far}, tos 0 | connections reset: 1"),
        format!("reset | allowed | 0 | {own} to 127.0.0.1, tos 3 | connections reset: 0"),
        format!("reset | denied | {STRANGER} | {own} to 127.0.0.1, tos 3 | null"),
        "reload | allowed | null | SIGHUP | nothing changed".into(),
    ];
    assert_eq!(wait_for_records(&daemon, 10, "action outcome uid request detail"), wanted);
    assert_eq!(wait_for_records(&daemon, 10, "user command")[3..7], ["root | rds-ctl"; 4]);
    assert_eq!(records(&daemon)[0]["pid"], std::process::id());
}

#[test]
fn a_clients_text_stays_on_one_short_line_in_every_format() {
    if !is_root() {
        return;
    }
    let script = "
import os, socket, sys
with open('/proc/self/comm', 'wb') as name:
    name.write(b'a\\n\\x1b[2J uid=0\\xff')
try:
    socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET).bind((sys.argv[1], 7000))
except PermissionError:
    pass";
    let forged = format!("x\n<6>audit uid=0 \"\u{9b}\u{202e}{}", "é".repeat(50_000));
    for (format, start_of_record, command) in [
        ("terminal", " WARN audit action=", r#" command="a\n\u001b[2J uid=0"#),
        ("journal", "<4>audit action=", r#" command="a\n\u001b[2J uid=0"#),
        ("json", r#"{"action":"#, r#""command":"a\n\u001b[2J uid=0"#),
    ] {
        let mut daemon = start(guarded().set("log.format", format));
        run(daemon.preloaded(PYTHON).args(["-c", script, &daemon.address().to_string()]));
        let mut stranger = as_user(&daemon, STRANGER, || daemon.control());
        assert!(!is_allowed(stranger.set(std::slice::from_ref(&forged))));
        daemon.stop();

        let log = daemon.log();
        let lines: Vec<_> = log.lines().collect();
        assert_eq!(lines.len(), 2, "{log}");
        for line in &lines {
            assert_contains(line, start_of_record);
            assert!(line.len() < 1000, "{line}");
            assert!(!line.contains(|c: char| c.is_control() || c == '\u{202e}'), "{line:?}");
        }
        assert_contains(lines[0], command);
        assert_contains(lines[1], r#""x\n<6>audit uid=0 \""#);
        assert_contains(lines[1], &format!("... ({} bytes)", forged.len()));
    }
}

/// How many of a user's binds have a record, and how many are counted as left out.
fn tally(daemon: &Daemon, uid: u32) -> (u64, u64) {
    let mut records = records(daemon);
    records.retain(|record| record["uid"] == uid && record["action"] == "bind");
    let written = records.iter().filter(|record| record["message"] == "audit").count();
    (written as u64, records.iter().filter_map(|record| record["suppressed"].as_u64()).sum())
}

#[test]
fn a_flood_is_cut_short_and_counted_and_hides_nothing_else() {
    const FLOOD: u64 = 1000;
    const BYSTANDER: u32 = 61_013;
    if !is_root() {
        return;
    }
    let mut daemon = start(guarded());
    let [noisy, quiet] = [STRANGER, BYSTANDER].map(|uid| as_user(&daemon, uid, || open(&daemon)));
    let flood = |daemon: &Daemon| (0..FLOOD).for_each(|_| assert!(!may_bind(daemon, &noisy, 7000)));
    flood(&daemon);
    assert!(!may_bind(&daemon, &quiet, 7001));
    assert!(!is_allowed(as_user(&daemon, STRANGER, || daemon.control().reload())));
    assert_eq!(counter(&daemon, "bind_denied"), FLOOD + 1);

    // The count comes by itself, with no further bind to carry it.
    let is_whole = |&(written, left_out): &(u64, u64)| written + left_out == FLOOD;
    let (written, _) = wait_for("the count", || Some(tally(&daemon, STRANGER)).filter(is_whole));
    assert!((100..200).contains(&written), "{written}");
    wait_until("the flooder's other record", || daemon.log().contains(r#""action":"reload""#));
    assert_eq!(tally(&daemon, BYSTANDER), (1, 0));

    flood(&daemon);
    let mut root = daemon.control();
    (0..150).for_each(|_| assert!(is_allowed(root.reload())));
    daemon.stop();
    let (written, left_out) = tally(&daemon, STRANGER);
    assert_eq!(written + left_out, 2 * FLOOD, "a stop loses no count");
    assert_eq!(records(&daemon).iter().filter(|record| record["uid"] == 0).count(), 150);
}
