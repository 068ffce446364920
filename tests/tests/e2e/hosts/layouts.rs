//! The layouts of `docs/containers.md`, made of namespaces and mounts.

use std::fs;
use std::os::unix::net::UnixStream;

use rds_tests::audit::figure;
use rds_tests::{Daemon, Netns, Process, binary, c_program, source, wait_until};

use crate::support::report;

/// A container's processes: in a PID namespace, and with no capability.
const CONFINED: &str = "unshare -pf --kill-child setpriv --bounding-set=-all --no-new-privs";
const MESSAGES: u64 = 600;

/// The daemon's arguments in the manifest under this heading of the manual.
fn manifest_args(heading: &str) -> Vec<String> {
    let page = fs::read_to_string(source("docs/containers.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let args = section.lines().find_map(|line| line.trim().strip_prefix("args: "));
    serde_json::from_str(args.unwrap()).unwrap()
}

fn contained_daemon(netns: &Netns, heading: &str) -> Daemon {
    let confined: Vec<_> = CONFINED.split(' ').collect();
    // The harness needs an address of its own to give, and nothing uses this one.
    let builder = Daemon::builder().netns(netns).wrapper(&confined).listen([127, 0, 0, 1].into());
    let args = manifest_args(heading).into_iter();
    let args = args.map(|arg| arg.replace("$(NODE_IP)", &netns.address().to_string()));
    args.fold(builder, |builder, arg| builder.arg(arg)).start()
}

/// `rds-audit` in a container that has the daemon's folder at `/run/rdsd`, and is told nothing more.
/// Unless it is in the daemon's `pod`, it has no network.
fn application(daemon: &Daemon, pod: Option<&Netns>, args: &str) -> Process {
    let mut command =
        pod.map_or(std::process::Command::new("unshare"), |pod| pod.command("unshare"));
    let script = "mount -t tmpfs none /run; mkdir /run/rdsd; mount --bind \"$1\" /run/rdsd; shift; \
                  exec \"$@\"";
    command.arg(if pod.is_some() { "-m" } else { "-mn" }).env_remove("RDSD_SOCKET");
    command.args(["sh", "-ec", script, "-"]).arg(daemon.folder()).args(CONFINED.split(' '));
    command.arg("env").arg(format!("LD_PRELOAD={}", binary("librds_preload.so").display()));
    Process::spawn(command.arg(c_program("rds-audit")).args(args.split(' ')))
}

/// A stream between containers on two hosts, while each daemon is killed and replaced.
fn stream(mut daemons: [Daemon; 2], hosts: [&Netns; 2], in_pods: bool) {
    let [from, to] = hosts.map(Netns::address);
    let commands = [
        format!("send {from} {to} 4000 {MESSAGES} -r 500"),
        format!("recv {to} 4000 {MESSAGES} -i 60"),
    ];
    let [sender, receiver] =
        [0, 1].map(|n| application(&daemons[n], in_pods.then_some(hosts[n]), &commands[n]));
    wait_until("the stream to start", || report(&daemons[1]).counters["recv_messages"] > 10);
    for daemon in &mut daemons {
        daemon.kill();
        // In a container it dies a moment after the process that was killed.
        wait_until("the daemon to end", || UnixStream::connect(daemon.socket()).is_err());
        daemon.launch();
        assert!(daemon.info()["daemon"]["problem"].is_null());
    }
    sender.wait().success();
    assert_eq!(figure(&receiver.wait().success(), "received"), MESSAGES);
}

#[test]
fn one_daemon_for_the_host() {
    let Some((a, b)) = Netns::pair() else { return };
    let start = |host| Daemon::builder().netns(host).listen([0, 0, 0, 0].into()).start();
    stream([&a, &b].map(start), [&a, &b], false);
}

#[test]
fn a_sidecar() {
    let Some((a, b)) = Netns::pair() else { return };
    stream([&a, &b].map(|pod| contained_daemon(pod, "A sidecar")), [&a, &b], true);
}

#[test]
fn a_daemon_set() {
    let Some((a, b)) = Netns::pair() else { return };
    stream([&a, &b].map(|node| contained_daemon(node, "A Kubernetes DaemonSet")), [&a, &b], false);
}
