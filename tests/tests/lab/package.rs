//! The deb and the RPM, under a real systemd.

use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use rds_client::control::ControlError;
use rds_tests::audit::figure;
use rds_tests::lab::{Lab, in_guest, v4};
use rds_tests::packages::{Format, package_in};
use rds_tests::{Build, Daemon, Process, Signal, sh, shell, target_dir, wait_within};

const SOCKET: &str = "/run/rdsd/rdsd.sock";
const CONFIG: &str = "/etc/rdsd/rdsd.toml";
/// dpkg and systemd take many seconds in a guest, and many times that on a busy machine.
const SLOW: Duration = Duration::from_secs(600);

#[track_caller]
fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_within(SLOW, what, || condition().then_some(()));
}

/// A package of this build, which is made before the guest boots.
fn package(format: Format, folder: &str, variables: &[&str]) -> String {
    let folder = target_dir().join(folder);
    if !in_guest() {
        format.build(Build::Current, &folder, variables);
    }
    package_in(&folder).display().to_string()
}

/// Runs a script as someone who has the package and no checkout.
fn operator(script: &str) -> Command {
    let mut command = shell(script);
    command.current_dir("/").env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin");
    command
}

fn operate(script: &str) -> String {
    let output = Process::spawn(&mut operator(script)).wait_within(SLOW).success();
    println!("{script}\n{output}");
    output
}

fn pid() -> Option<u32> {
    Some(rds_client::Daemon::at(SOCKET).ok()?.report().ok()?.daemon.pid)
}

/// An audit from an ordinary user, under the installed preload library.
fn audit(socket: &Path, arguments: &str) -> Process {
    let mut command = Command::new("/run/rds-audit");
    command.args(arguments.split(' ')).env("RDSD_SOCKET", socket);
    std::os::unix::process::CommandExt::uid(&mut command, 65534);
    Process::spawn(command.env("LD_PRELOAD", "librds_preload.so").current_dir("/"))
}

#[test]
fn the_package_installs_and_its_daemon_loses_nothing_under_systemd() {
    if rds_tests::lab::is_off() {
        return;
    }
    if !in_guest() && ![Format::Deb, Format::Rpm].into_iter().all(Format::can_build) {
        return;
    }
    let rpm = package(Format::Rpm, "rpm", &[]);
    let newer_rpm = package(Format::Rpm, "newer-rpm", &["RPM_RELEASE=2"]);
    // `RDS_DEB` names a package to test in place of this build's.
    let package = env::var("RDS_DEB").unwrap_or_else(|_| package(Format::Deb, "deb", &[]));
    Lab::new().timeout(3 * SLOW).systemd().guest(|| {
        the_rpm_enables_restarts_and_stops_the_units(&rpm, &newer_rpm);

        // An empty database spares the emulated guest reading this machine's.
        let dpkg = "dpkg --admindir=/run/dpkg --force-depends";
        sh("mkdir /run/dpkg; cp \"$(command -v rds-audit)\" /run");
        operate(&format!(
            "{dpkg} -i {package} 2>&1; systemctl is-active rdsd; systemctl is-enabled rdsd"
        ));
        operate("rds-ping -c 1 -W 300 127.0.0.1");

        survives_every_kind_of_restart(&format!("{dpkg} -i {package} 2>&1"));
        reaches_a_device_that_came_after_the_sandbox();
        starts_on_demand_with_the_bonding_drop_in();
        is_replaced_when_it_hangs();

        let refused = operate(
            "systemctl stop rdsd.socket rdsd; modprobe rds_tcp
            if systemctl start rdsd; then exit 1; fi; systemctl stop rdsd 2>&1
            journalctl --sync; journalctl -t rdsd -p err -o cat",
        );
        assert!(refused.contains("kernel RDS"), "{refused}");
        operate(&format!(
            "{dpkg} --purge rdsd; test ! -e /run/rdsd -a ! -e {CONFIG} -a ! -e /usr/bin/rdsd"
        ));
    });
}

fn the_rpm_enables_restarts_and_stops_the_units(package: &str, upgrade: &str) {
    // No RPM provides this guest's libc and systemd, and checksums are slow in it.
    let rpm = "rpm --dbpath /run/rpm --nodeps --nodigest";
    operate(&format!(
        "{rpm} --nofiledigest -i {package} 2>&1; systemctl is-enabled rdsd
         if systemctl is-active rdsd; then exit 1; fi; systemctl start rdsd"
    ));
    let old = wait_within(SLOW, "the daemon", pid);
    let socket = rds_client::RdsSocket::bind_at(SOCKET, "127.0.0.1:4000").unwrap();
    socket.set_read_timeout(Some(SLOW)).unwrap();
    socket.send_to(b"kept", "127.0.0.1:4000").unwrap();

    operate(&format!("{rpm} --nofiledigest -U {upgrade} 2>&1; systemctl is-enabled rdsd"));
    assert_ne!(wait_within(SLOW, "the daemon", pid), old);
    let mut message = [0; 4];
    socket.recv_from(&mut message).unwrap();
    assert_eq!(&message, b"kept");

    operate(&format!(
        "{rpm} -e rdsd 2>&1; if systemctl is-active rdsd rdsd.socket run-rdsd.mount; then exit 1; fi
         test ! -e /run/rdsd -a ! -L /usr/bin/rds-info -a ! -L /etc/systemd/system/*/rdsd.service"
    ));
}

fn survives_every_kind_of_restart(reinstall: &str) {
    let (here, there): (IpAddr, IpAddr) = ([127, 0, 0, 1].into(), [127, 0, 0, 2].into());
    fs::write(CONFIG, format!("listen = ['{here}']\nspin.max = 'off'\n")).unwrap();
    operate("systemctl reload rdsd");
    let peer_socket = Path::new("/run/peer/rdsd.sock");
    sh("mkdir -m 755 /run/peer");
    let peer = Process::spawn(&mut operator(&format!(
        "exec rdsd --socket /run/peer/rdsd.sock --listen {there} --set spin.max=off"
    )));
    eventually("the second daemon", || rds_client::Daemon::at(peer_socket).is_ok());

    let ends = [(Path::new(SOCKET), here), (peer_socket, there)];
    let mut audits =
        [(4000, ends[0], ends[1]), (4001, ends[1], ends[0])].map(|(port, from, to)| {
            let (source, destination) = (from.1, to.1);
            let reader =
                audit(to.0, &format!("recv {destination} {port} 1000000 -u -i 3600 -T 3600"));
            let stream = format!("{source} {destination} {port} 1000000 -r 10 -m 1000 -T 3600");
            (reader, audit(from.0, &format!("send {stream}")))
        });
    let flows = || {
        for (socket, _) in ends {
            let received = || {
                Some(rds_client::Daemon::at(socket).ok()?.report().ok()?.counters["recv_messages"])
            };
            let start = wait_within(SLOW, "a report", received);
            eventually("traffic", || received() > Some(start + 10));
        }
    };
    flows();

    let first = pid().unwrap();
    operate(&format!("echo 'socket.linger = \"9s\"' >>{CONFIG}; systemctl reload rdsd"));
    operate(&format!(
        "echo wrong >>{CONFIG}; if systemctl reload rdsd; then exit 1; fi; sed -i /wrong/d {CONFIG}"
    ));
    assert!(operate("rds-ctl get socket.linger").contains("9s"));
    assert_eq!(pid(), Some(first));
    for action in ["systemctl restart rdsd", reinstall, "kill -9 $(systemctl show -P MainPID rdsd)"]
    {
        let old = wait_within(SLOW, "the daemon", pid);
        // With the readers held, the restart finds messages that only the daemons have.
        audits.iter_mut().for_each(|(reader, _)| reader.signal(Signal::SIGSTOP));
        flows();
        operate(action);
        eventually("a new daemon", || pid().is_some_and(|new| new != old));
        audits.iter_mut().for_each(|(reader, _)| reader.signal(Signal::SIGCONT));
        flows();
    }
    assert!(operate("rds-ctl get socket.linger").contains("9s"), "the reinstall kept the file");

    for (reader, mut writer) in audits {
        writer.signal(Signal::SIGUSR1);
        let [sent, received] = [writer, reader].map(|end| end.wait_within(SLOW).success());
        println!("{sent}{received}");
        assert_eq!(figure(&received, "received"), figure(&sent, "sent"));
    }
    drop(peer);
}

fn reaches_a_device_that_came_after_the_sandbox() {
    let (own, other) = (v4(1), v4(2));
    sh(&format!(
        "modprobe dummy; ip link add lab0 up type dummy
         ip addr add {own}/24 dev lab0; ip addr add {other}/24 dev lab0; rdma-up rxe lab0"
    ));
    // Loading the RDMA libraries can take a slow guest longer than a client waits.
    let listen = [format!("listen=['127.0.0.1', {{address='{own}', transport='ib'}}]")];
    eventually("the address to be served", || {
        let result = rds_client::Daemon::at(SOCKET).and_then(|mut daemon| daemon.set(&listen));
        assert!(!matches!(result, Err(ControlError::Refused(_))), "{result:?}");
        result.is_ok()
    });
    let peer = Daemon::builder().listen(other).transport("ib").start();
    operate(&format!("rds-ping -c 1 -W 300 -I {own} {other}"));
    assert_eq!(peer.connection(own).unwrap()["transport"], "ib");
}

fn starts_on_demand_with_the_bonding_drop_in() {
    let bonded = "listen = ['127.0.0.1', '10.77.1.1']
        bonding.groups = [{ ports = [{ interface = 'lab0', addresses = ['10.77.1.1/24'] }, 'lab1'] }]";
    fs::write(CONFIG, bonded).unwrap();
    operate(
        "systemctl stop rdsd 2>&1; ip link add lab1 up type dummy; cd /etc/systemd/system
         install -Dm644 -t rdsd.service.d /usr/share/doc/rdsd/examples/bonding.conf
         printf '[Service]\\nWatchdogSec=6s\\n' >rdsd.service.d/watchdog.conf
         systemctl daemon-reload",
    );
    eventually("a client to start the daemon", || pid().is_some());
    let arrives = |port: &str| {
        let is_there = || sh(&format!("ip -4 addr show {port}")).contains("10.77.1.1/24");
        eventually(&format!("the address to be on {port}"), is_there);
    };
    arrives("lab0");
    sh("ip link set lab0 carrier off");
    arrives("lab1");
    // The sandbox has let it open the socket that announces moves.
    eventually("a packet socket", || sh("cat /proc/net/packet").lines().count() > 1);
}

fn is_replaced_when_it_hangs() {
    let fed_at = || operate("systemctl show -P WatchdogTimestampMonotonic rdsd");
    let first = fed_at();
    eventually("the watchdog to be fed", || fed_at() != first);
    let hung = wait_within(SLOW, "the daemon", pid);
    sh(&format!("kill -STOP {hung}"));
    eventually("a new daemon", || pid().is_some_and(|new| new != hung));
}
