//! `make install`, the units that it installs, and what it installs for other programs.

mod c_library;
mod wireshark;

use std::path::Path;
use std::process::Command;

use rds_tests::{Build, Process, address_pair, c_program, packages, run, sh, skip, wait_until};

fn make(target: &str, variables: &[(&str, &Path)]) {
    let assignments = variables.iter().map(|(name, path)| format!("{name}={}", path.display()));
    run(packages::make(Build::Current, target).args(assignments));
}

#[test]
fn two_installed_daemons_carry_an_unmodified_program() {
    let stage = tempfile::tempdir().unwrap();
    let variables = [("DESTDIR", stage.path()), ("PREFIX", Path::new("/opt/rds"))];
    make("install", &variables);
    let prefix = stage.path().join("opt/rds");
    for file in [
        "lib/sysusers.d/rdsd.conf",
        "share/man/man8/rdsd.8",
        "share/man/man5/rdsd.toml.5",
        "share/man/man1/rds-fabric.1",
        "share/man/man1/rdsd-info.1",
        "share/bash-completion/completions/rds-info",
        "share/bash-completion/completions/rdsd-info",
        "share/doc/rdsd/operations.md",
        "share/doc/rdsd/examples/alerts.yml",
        "share/doc/rdsd/examples/bonding.conf",
    ] {
        assert!(prefix.join(file).is_file(), "{file} is missing");
    }
    let unit = std::fs::read_to_string(prefix.join("lib/systemd/system/rdsd.service")).unwrap();
    assert!(unit.contains("\nExecStart=/opt/rds/bin/rdsd --config /etc/rdsd/rdsd.toml\n"));

    let (from, to) = address_pair();
    let config = stage.path().join("etc/rdsd/rdsd.toml");
    let sockets = tempfile::tempdir().unwrap();
    let ends =
        [(from, format!("send {from} {to} 4000 500")), (to, format!("recv {to} 4000 500 -i 60"))];
    let running = ends.map(|(address, arguments)| {
        let socket = sockets.path().join(address.to_string());
        let start = |command: &mut Command| {
            Process::spawn(command.current_dir("/").env("RDSD_SOCKET", &socket))
        };
        let mut rdsd = Command::new(prefix.join("bin/rdsd"));
        let daemon = start(rdsd.arg("--config").arg(&config).arg(format!("--listen={address}")));
        wait_until("the daemon", || rds_client::Daemon::at(&socket).is_ok());
        let mut audit = Command::new(c_program("rds-audit"));
        audit.args(arguments.split(' ')).env("LD_PRELOAD", prefix.join("lib/librds_preload.so"));
        (daemon, start(&mut audit))
    });
    let [(_first, sender), (_second, receiver)] = running;
    assert!(receiver.wait().success().contains("received=500 lost=0"));
    sender.wait().success();

    make("uninstall", &variables);
    let left = run(Command::new("find").arg(stage.path()).args(["!", "-type", "d"]));
    assert_eq!(Path::new(left.trim()), config);
}

#[test]
fn systemd_finds_the_units_sound_and_the_sandbox_tight() {
    if Command::new("systemd-analyze").arg("--version").output().is_err() {
        return skip("needs systemd-analyze");
    }
    let prefix = tempfile::tempdir().unwrap();
    make("install", &[("PREFIX", prefix.path()), ("SYSCONFDIR", prefix.path())]);
    let analyse = |before: &str| {
        sh(&format!(
            "cd {}/lib/systemd/system; {before}
             systemd-analyze verify --man=no ./*.{{service,socket,mount}} 2>&1
             systemd-analyze security --offline=true --threshold=25 ./rdsd.service >/dev/null",
            prefix.path().display()
        ))
    };
    assert_eq!(analyse(""), "");
    let drop_in = "../../../share/doc/rdsd/examples/bonding.conf";
    assert_eq!(analyse(&format!("install -Dm644 -t rdsd.service.d {drop_in}")), "");
}
