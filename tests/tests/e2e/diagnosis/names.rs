//! Host names that stand for this host, or for several addresses.

use std::fs;

use rds_client::Reason;
use rds_tests::{Daemon, Finished, Netns, Process, binary};

/// Starts a daemon that serves these addresses.
fn serve(netns: &Netns, addresses: &str) -> Daemon {
    let addresses = addresses.split(' ').map(|address| address.parse().unwrap());
    addresses.fold(Daemon::builder().netns(netns), |builder, a| builder.listen(a)).start()
}

/// Starts a command on a daemon's host, where `/etc/hosts` is [`HOSTS`].
fn start(netns: &Netns, daemon: &Daemon, line: &str) -> Process {
    let (file, mut words) = (daemon.folder().join("hosts"), line.split(' '));
    if !file.exists() {
        fs::write(&file, HOSTS).unwrap();
    }
    let mut command = netns.command("unshare");
    command.args(["-m", "sh", "-ec", "mount --bind \"$0\" /etc/hosts; exec \"$@\""]).arg(file);
    command.arg(binary(words.next().unwrap())).args(words);
    Process::spawn(command.env("RDSD_SOCKET", daemon.socket()).env("RESOLV_MULTI", "on"))
}

const HOSTS: &str = "::1 localhost\n127.0.0.1 localhost\n127.0.1.1 me\n\
                     fd78::2 db\n10.78.0.2 db\n10.78.0.3 db\n";

fn finish(netns: &Netns, daemon: &Daemon, line: &str) -> Finished {
    start(netns, daemon, line).wait()
}

#[test]
fn localhost_is_whichever_loopback_address_is_served() {
    let Some((netns, _far)) = Netns::pair() else { return };
    for (served, own) in [("fd78::1 127.0.0.1", "127.0.0.1"), ("10.78.0.1 ::1", "::1")] {
        let daemon = serve(&netns, served);
        let text = finish(&netns, &daemon, "rds-ping -c 1 -W 60 localhost").success();
        assert!(text.contains(&format!("{own} -> {own}: 1 sent, 1 answered")), "{text}");
        finish(&netns, &daemon, "rds-bench -qn 9 --from localhost --to localhost").success();
    }
}

#[test]
fn an_address_of_this_host_that_is_not_served_is_said_to_be_so() {
    let Some((netns, _far)) = Netns::pair() else { return };
    let daemon = serve(&netns, "10.78.0.1");
    let cause = |address| {
        format!(
            "{address} is this host, but rdsd does not serve that address; it serves 10.78.0.1."
        )
    };
    let bench = start(&netns, &daemon, "rds-bench -q --peer 127.0.0.1");
    for (name, address) in [("localhost", "127.0.0.1"), ("me", "127.0.1.1")] {
        let ping = start(&netns, &daemon, &format!("rds-ping -W 50ms {name}"));
        ping.wait_for_output(&cause(address));
        assert!(!ping.stderr().contains(Reason::ConnConnectFail.advice()), "{}", ping.stderr());
    }
    let bench = bench.wait();
    assert!(!bench.status.success() && bench.stderr.contains(&cause("127.0.0.1")), "{bench}");
}

#[test]
fn a_peer_is_found_at_whichever_of_its_addresses_it_serves() {
    for (local, served) in [("10.78.0.1", "10.78.0.3"), ("fd78::1", "fd78::2")] {
        let Some((near, far)) = Netns::pair() else { return };
        far.sh("ip address add 10.78.0.3/24 dev eth0");
        let (here, there) = (serve(&near, "10.78.0.1 fd78::1"), serve(&far, served));
        let text = finish(&near, &here, "rds-ping -c 1 -W 60 db").success();
        assert!(text.contains(&format!("{local} -> {served}: 1 sent, 1 answered")), "{text}");

        let server = start(&far, &there, "rds-bench --serve db");
        server.wait_for_output(&format!("serving on {served} "));
        finish(&near, &here, "rds-bench -qn 9 --peer db").success();
    }
}

#[test]
fn a_peer_is_not_taken_for_this_host_where_any_address_can_be_bound() {
    let Some((netns, far)) = Netns::pair() else { return };
    netns.sh("echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind");
    let daemon = serve(&netns, "10.78.0.1");
    let ping = start(&netns, &daemon, &format!("rds-ping -W 50ms {}", far.address()));
    ping.wait_for_output(Reason::ConnConnectFail.advice());
}
