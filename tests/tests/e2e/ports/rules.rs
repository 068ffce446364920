//! Who may bind which port.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind::{AddrInUse, PermissionDenied};

use nix::unistd::User;
use rds_client::control::{Channel, Request};
use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, Process, run};

use super::support::*;
use crate::hardening::support::expect_no_more;
use crate::hosts::support::{finish, run_until, wait_for_log, wrapped_steps};

fn through_mailbox(daemon: &Daemon, port: u16) -> bool {
    match bind(daemon, port) {
        Err(PermissionDenied) => false,
        other => other.map(|_| true).unwrap(),
    }
}

fn through_socket(daemon: &Daemon, port: u16) -> bool {
    may_bind(daemon, &open(daemon), port)
}

fn in_plain_mode(daemon: &Daemon, port: u16) -> bool {
    let bind = (daemon.address(), port).into();
    let (send_buffer, receive_buffer, report_undelivered) = (None, None, false);
    let request = Request::Plain { bind, send_buffer, receive_buffer, report_undelivered };
    is_allowed(Channel::connect(&daemon.socket()).unwrap().call(&request, None))
}

#[test]
fn only_listed_users_and_groups_may_bind_in_every_mode() {
    if !is_root() {
        return;
    }
    // The kernel sorts the groups, so the team comes last.
    let team_after = |count| (1..=count).chain([TEAM]).collect::<Vec<_>>();
    let nobody = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
    let cases = [
        (OWNER, vec![OTHERS], 7000, true),
        (STRANGER, vec![OTHERS], 7000, false),
        (STRANGER, vec![OTHERS], 7009, false),
        (STRANGER, vec![OTHERS], 6999, true),
        (STRANGER, vec![OTHERS], 7010, true),
        (STRANGER, vec![TEAM], 7001, true),
        (STRANGER, team_after(1), 7002, true),
        (STRANGER, team_after(25), 7003, true),
        (STRANGER, team_after(4095), 7004, true),
        (STRANGER, team_after(4096), 7005, false),
        // Users and groups are numbered apart.
        (TEAM, vec![OWNER], 7006, false),
        (0, vec![0], 7007, false),
        (OWNER, vec![TEAM], 7100, false),
        (nobody, vec![OTHERS], 7100, true),
    ];
    for (mode, try_port) in [through_mailbox, through_socket, in_plain_mode].iter().enumerate() {
        let daemon = start(guarded());
        for (uid, groups, port, allowed) in &cases {
            let outcome = as_member(&daemon, *uid, groups, || try_port(&daemon, *port));
            assert_eq!(outcome, *allowed, "mode {mode}, user {uid}, port {port}");
        }
        assert_eq!(counter(&daemon, "bind_denied"), 6);
        wait_for_log(&daemon, "only the first 4096 of its 4097 groups count");
    }
}

#[test]
fn a_c_program_gets_eacces_and_is_judged_by_who_made_its_socket() {
    if !is_root() {
        return;
    }
    let daemon = start(guarded());
    let _holder = as_user(&daemon, OWNER, || bind(&daemon, 7009)).unwrap();
    for (list, error) in [
        (format!("user={STRANGER} open bind=7000"), "EACCES"),
        (format!("user={STRANGER} open bind=7009"), "EACCES"),
        (format!("user={OWNER} open bind=7009"), "EADDRINUSE"),
        (format!("open user={OWNER} bind=7000"), "EACCES"),
        (format!("open bind user={STRANGER} open bind=7100"), "EACCES"),
    ] {
        failure(&mut steps(&daemon, &list), &format!("bind: {error}"));
    }
    run(&mut steps(&daemon, &format!("user={OWNER} open bind=7000 trips=8")));
    run(&mut steps(&daemon, &format!("open user={STRANGER} nofile bind=7100 trips=8")));
    run(&mut wrapped_steps(&daemon, &format!("setpriv --groups={TEAM}"), "open bind=7001"));
}

#[test]
fn a_socket_that_is_passed_on_or_inherited_keeps_its_owner() {
    if !is_root() {
        return;
    }
    let daemon = start(guarded());
    let [owners, strangers] = [OWNER, STRANGER].map(|uid| as_user(&daemon, uid, || open(&daemon)));
    assert!(!as_user(&daemon, OWNER, || may_bind(&daemon, &strangers, 7000)));
    assert!(as_user(&daemon, STRANGER, || may_bind(&daemon, &owners, 7000)));
    assert!(may_bind(&daemon, &strangers, 4000), "a denial leaves the socket usable");

    let parent = "
import os, socket, sys
os.seteuid(int(sys.argv[1]))
made = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
os.seteuid(0)
made.set_inheritable(True)
os.execv(sys.executable, [sys.executable, '-c', sys.argv[2], sys.argv[3], str(made.fileno())])";
    let heir = "
import errno, socket, sys
held = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET, 0, int(sys.argv[2]))
for port in 7100, 7001:
    try:
        held.bind((sys.argv[1], port))
        print(port, 'bound')
    except OSError as error:
        print(port, errno.errorcode[error.errno])";
    let mut python = daemon.preloaded(PYTHON);
    python.args(["-c", parent, &OWNER.to_string(), heir, &daemon.address().to_string()]);
    assert_eq!(run(&mut python), "7100 EACCES\n7001 bound\n");
}

#[test]
fn the_next_daemon_knows_a_sockets_user_and_groups() {
    if !is_root() {
        return;
    }
    let mut daemon = start(guarded());
    let many: Vec<_> = (1..=2000).chain([TEAM]).collect();
    let cases = [
        (OWNER, &[OTHERS][..], true),
        (STRANGER, &[OTHERS], false),
        (STRANGER, &[OTHERS, TEAM], true),
        (STRANGER, &many, true),
    ];
    let sockets = cases.map(|(uid, groups, _)| as_member(&daemon, uid, groups, || open(&daemon)));
    let [allowed, mut denied] = [OWNER, STRANGER].map(|uid| {
        let list = format!("user={uid} open wait=opened bind=7009");
        run_until(&mut steps(&daemon, &list), "opened")
    });
    daemon.kill();
    daemon.launch();

    for ((port, socket), (.., allowed)) in (7000..).zip(&sockets).zip(cases) {
        assert_eq!(may_bind(&daemon, socket, port), allowed, "port {port}");
    }
    finish(allowed);
    denied.signal(rds_tests::Signal::SIGUSR1);
    assert_eq!(denied.wait().stdout, "wait: opened\nbind: EACCES\n");
}

#[test]
fn port_0_gives_only_unreserved_ports_even_to_those_listed() {
    let own = nix::unistd::geteuid();
    let rule = |ports| format!(r#"{{ ports = "{ports}", users = [{own}] }}"#);
    let rules = ["1-1024", "1026-39999", "40002-65534"].map(rule).join(", ");
    let daemon = Daemon::builder().set("ports.rules", format!("[{rules}]")).start();
    let sockets: Vec<_> = (0..4).map(|_| daemon.bind(0)).collect();
    let ports: BTreeSet<_> = sockets.iter().map(|s| s.local_addr().unwrap().port()).collect();
    assert_eq!(ports, [1025, 40000, 40001, 65535].into());
    assert_eq!(bind(&daemon, 0).err(), Some(AddrInUse));
    daemon.bind(2000);
}

#[test]
fn rules_change_live_and_a_socket_that_is_in_the_way_keeps_its_port_and_is_named() {
    if !is_root() {
        return;
    }
    let mut daemon = start(guarded().config(""));
    let squatter = as_user(&daemon, STRANGER, || bind(&daemon, 7000)).unwrap();
    let _rightful = as_user(&daemon, OWNER, || bind(&daemon, 7001)).unwrap();
    let early = as_user(&daemon, STRANGER, || open(&daemon));
    // It ends without closing its socket, which must not be named.
    run(&mut steps(&daemon, &format!("user={STRANGER} open bind=7002")));

    fs::write(daemon.config_path(), RULES).unwrap();
    run(daemon.tool("rds-ctl").arg("reload"));
    assert!(!may_bind(&daemon, &early, 7003));
    expect_no_more(&daemon.bind(0), &squatter);
    let kept = format!("bind | kept | {STRANGER} | {}:7000", daemon.address());
    let denied = format!("bind | denied | {STRANGER} | {}:7003", daemon.address());
    let fields = "action outcome uid request";
    assert_eq!(
        wait_for_records(&daemon, 3, fields),
        [&kept, "reload | allowed | 0 | null", &denied]
    );

    daemon.restart();
    assert_eq!(wait_for_records(&daemon, 1, fields), [kept]);
    expect_no_more(&daemon.bind(0), &squatter);

    let ctl = |args: [&str; 2]| Process::spawn(daemon.tool("rds-ctl").args(args)).wait();
    let printed = ctl(["get", "ports.rules"]).success();
    let refused = ctl(["set", r#"ports.rules=[{ ports = 7003, users = ["no-such-user"] }]"#]);
    assert_contains(&refused.stderr, "there is no user `no-such-user`");
    assert!(!may_bind(&daemon, &early, 7003));
    ctl(["set", "ports.rules=[]"]).success();
    assert!(may_bind(&daemon, &early, 7003));
    ctl(["set", &format!("ports.rules={printed}")]).success();
    assert_eq!(ctl(["get", "ports.rules"]).success(), printed);
    assert_eq!(as_user(&daemon, STRANGER, || bind(&daemon, 7004)).err(), Some(PermissionDenied));
}

#[test]
fn a_name_is_looked_up_at_a_reload_and_not_at_a_bind() {
    if !is_root() {
        return;
    }
    let passwd = tempfile::NamedTempFile::new().unwrap();
    let number = |uid| fs::write(&passwd, format!("service:x:{uid}:1::/:/bin/false\n")).unwrap();
    number(OWNER);
    // Only the daemon sees this file, in a mount namespace of its own.
    let script = format!("mount --bind {} /etc/passwd; exec \"$@\"", passwd.path().display());
    let options = guarded().config("[[ports.rules]]\nports = '7000-7001'\nusers = ['service']");
    let daemon = start(options.wrapper(&["unshare", "-m", "sh", "-ec", &script, "-"]));
    let allowed =
        |port| [OWNER, STRANGER].map(|uid| as_user(&daemon, uid, || through_socket(&daemon, port)));

    number(STRANGER);
    assert_eq!(allowed(7000), [true, false]);
    assert_contains(&run(daemon.tool("rds-ctl").arg("reload")), "ports.rules = ");
    assert_eq!(allowed(7001), [false, true]);
}

#[test]
fn check_config_prints_rules_that_read_back_and_names_a_mistake() {
    let daemon = guarded().stopped();
    let check = |file: &str| {
        fs::write(daemon.config_path(), file).unwrap();
        Process::spawn(daemon.command_line().arg("--check-config")).wait()
    };
    let printed = check(RULES).success();
    assert_contains(&printed, r#"{ groups = [61020], ports = "7000-7009", users = [61011] }"#);
    assert_eq!(check(&printed).success(), printed);
    let refused = check(&RULES.replace("7100", "7009"));
    assert_eq!(refused.status.code(), Some(2));
    assert_contains(&refused.stderr, "the rules for 7000-7009 and 7009 overlap");
}
