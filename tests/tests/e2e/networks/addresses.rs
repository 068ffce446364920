//! A daemon that serves every address, or an interface's, while they come and go.

use std::io::ErrorKind;
use std::net::IpAddr;

use rds_client::RdsSocket;
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, DaemonBuilder, Netns, Process, TIMEOUT, Traffic, run, wait_until};

use super::support::*;
use crate::hosts::support::{assert_contains, wait_for_log};
use crate::support::{address_of, receive, report};

const LATER: &str = "10.78.0.9";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Its [`Daemon::address`] is the namespace's, whatever is set afterwards.
fn inside(netns: &Netns) -> DaemonBuilder {
    Daemon::builder().netns(netns).listen(netns.address())
}

fn on_every_address(netns: &Netns) -> Daemon {
    inside(netns).set("listen", "0.0.0.0").start()
}

/// Waits until the listeners are these, with a `?` after each that is waiting.
#[track_caller]
fn wait_for_listeners(daemon: &Daemon, wanted: &str) {
    wait_until(&format!("the listeners to be {wanted}"), || {
        let all = report(daemon).listeners.into_iter();
        let each = all.map(|it| format!("{}{}", it.address, it.waiting.map_or("", |_| "?")));
        each.collect::<Vec<_>>().join(" ") == wanted
    });
}

fn bind(daemon: &Daemon, address: &str) -> RdsSocket {
    let socket = RdsSocket::bind_at(daemon.socket(), (ip(address), 4000)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

#[test]
fn an_address_added_later_answers_and_its_removal_is_a_drop() {
    let Some((near, far)) = Netns::pair() else { return };
    let daemon = Daemon::builder().netns(&near).listen(ip("0.0.0.0")).start();
    let peer = inside(&far).start();
    wait_for_listeners(&daemon, "10.78.0.1 127.0.0.1");
    near.sh(&format!("ip addr add {LATER}/24 dev eth0"));
    run(peer.tool("rds-ping").args(["-c", "1", "-W", "60", LATER]));

    near.sh(&format!("ip addr del {LATER}/24 dev eth0"));
    let row = wait_until_named(&daemon, far.address(), "local_addr_lost");
    assert_contains(&row, " drop ");
    assert_contains(&row, "10.78.0.9 was removed from eth0");
    assert_eq!(daemon.connection(far.address()).unwrap()["history"].as_array().unwrap().len(), 1);
    wait_for_listeners(&daemon, "10.78.0.1 127.0.0.1");

    let error = RdsSocket::bind_at(daemon.socket(), "0.0.0.0:4000").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_contains(&error.to_string(), "rdsd serves 10.78.0.1 (tcp)");
}

#[test]
fn sockets_outlast_their_address_and_a_crash_while_it_is_gone() {
    let Some((near, far)) = Netns::pair() else { return };
    near.sh(&format!("ip addr add {LATER}/24 dev eth0"));
    let (mut daemon, peer) = (on_every_address(&near), inside(&far).start());
    let (socket, there) = (daemon.socket(), peer.socket());
    let (own, other, theirs) =
        ((&*socket, ip(LATER)), (&*socket, near.address()), (&*there, far.address()));
    let streams = [(own, theirs), (theirs, own)].map(|(from, to)| Traffic::between(from, to));
    let local = Traffic::between(other, own);
    // Its messages wait in a backlog, which the next daemon must take for a same-host one.
    let (sender, reader) = (daemon.bind(0), bind(&daemon, LATER));
    reader.set_recv_buffer_size(4096).unwrap();
    run(daemon.tool("rds-ctl").args(["set", "limits.receive_overrun=0"]));
    streams.iter().for_each(Traffic::flows);

    near.sh(&format!("ip addr del {LATER}/24 dev eth0"));
    wait_for_listeners(&daemon, "10.78.0.1 10.78.0.9? 127.0.0.1");
    assert_contains(&run(&mut daemon.tool("rds-info")), "Problem: 10.78.0.9 has left this host");
    daemon.freeze();
    (0..9).for_each(|n| _ = sender.send_to(&[n; 100_000], address_of(&reader)).unwrap());
    daemon.signal(rds_tests::Signal::SIGCONT);
    wait_until("a backlog", || {
        let all = daemon.control().detailed_report(false).unwrap().connections;
        all.iter().any(|it| it.remote == ip(LATER) && it.details.waiting_bytes > 0)
    });
    daemon.kill();
    daemon.launch();
    wait_for_listeners(&daemon, "10.78.0.1 10.78.0.9? 127.0.0.1");
    (0..9).for_each(|n| assert!(receive(&reader) == [n; 100_000]));
    local.finish();
    let error = RdsSocket::bind_at(&socket, (ip(LATER), 0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrNotAvailable, "{error}");

    near.sh(&format!("ip addr add {LATER}/24 dev eth0"));
    streams.into_iter().for_each(|stream| _ = stream.finish());
}

#[test]
fn messages_follow_an_address_from_host_to_host() {
    let Some((near, far)) = Netns::pair() else { return };
    let (daemon, peer) = (on_every_address(&near), on_every_address(&far));
    let sender = daemon.bind(0);
    let hosts = [(&far, &peer), (&near, &daemon), (&far, &peer)];
    for (round, (netns, holder)) in (0..).zip(hosts) {
        let is_served = || report(holder).listeners.iter().any(|it| it.address == ip(LATER));
        netns.sh(&format!("ip addr add {LATER}/24 dev eth0"));
        wait_until("the address to be served", is_served);
        let reader = bind(holder, LATER);
        sender.send_to(&[round], address_of(&reader)).unwrap();
        assert_eq!(receive(&reader), [round]);
        sender.flush_timeout(TIMEOUT).unwrap();
        netns.sh(&format!("ip addr del {LATER}/24 dev eth0"));
        drop(reader);
        wait_until("the address to be given up", || !is_served());
        if round == 0 {
            // It is still queued for the peer when the address comes to its sender's host.
            sender.send_to(b"nobody's", (ip(LATER), 4001)).unwrap();
        }
    }
    assert_eq!(report(&daemon).counters["recv_drop_no_sock"], 1);
}

/// Has the namespace drop all that comes in by TCP, so that it sees nothing acknowledged.
fn deafen(netns: &Netns) {
    netns.sh("nft 'table inet deaf { chain in { type filter hook input priority 0; ip protocol tcp drop; }; }'");
}

#[test]
fn an_unacknowledged_pong_does_not_keep_an_address() {
    let Some((near, far)) = Netns::pair() else { return };
    near.sh(&format!("ip addr add {LATER}/24 dev eth0"));
    let (daemon, peer) = (on_every_address(&near), inside(&far).start());
    let pinger = peer.bind(0);
    pinger.send_to(b"", (ip(LATER), 0)).unwrap();
    receive(&pinger);
    deafen(&far);
    pinger.send_to(b"", (ip(LATER), 0)).unwrap();
    wait_until("the second ping", || report(&daemon).counters["recv_ping"] >= 2);
    near.sh(&format!("ip addr del {LATER}/24 dev eth0"));
    wait_for_listeners(&daemon, "10.78.0.1 127.0.0.1");
    assert!(report(&daemon).connections.iter().all(|it| it.queued_bytes == 0));
}

#[test]
fn nothing_is_repeated_after_a_peers_address_has_visited_this_host() {
    // With and without a message that waits for the peer, and a crash during the visit.
    for (replies, crashes) in [(true, false), (false, true)] {
        let Some((near, far)) = Netns::pair() else { return };
        let [add, remove] =
            ["add", "del"].map(|verb| format!("ip addr {verb} {LATER}/24 dev eth0"));
        far.sh(&add);
        let (mut daemon, peer) = (on_every_address(&near), on_every_address(&far));
        let (reader, sender) = (daemon.bind(0), bind(&peer, LATER));
        let passes = |message: &[u8]| {
            sender.send_to(message, address_of(&reader)).unwrap();
            assert_eq!(receive(&reader), message);
        };
        passes(b"first");
        deafen(&far);
        passes(b"once");
        if replies {
            reader.send_to(b"reply", address_of(&sender)).unwrap();
        }
        far.sh(&remove);
        near.sh(&add);
        wait_for_listeners(&daemon, "10.78.0.1 10.78.0.9 127.0.0.1");
        reader.send_to(b"nobody's", address_of(&sender)).unwrap();
        reader.flush_timeout(TIMEOUT).unwrap();
        if crashes {
            daemon.kill();
            daemon.launch();
        }
        near.sh(&remove);
        wait_for_listeners(&daemon, "10.78.0.1 127.0.0.1");
        far.sh(&format!("nft delete table inet deaf; {add}"));
        passes(b"next");
    }
}

#[test]
fn an_interface_is_followed_by_its_name_and_can_be_changed_live() {
    let Some((near, far)) = Netns::pair() else { return };
    near.sh("ip link add eth1 type veth peer name eth2");
    let by_name = Daemon::builder().netns(&near).listen(ip("127.0.0.1")).arg("--listen=eth1");
    let daemon = by_name.start();
    assert_contains(&run(&mut daemon.tool("rds-info")), "Problem: eth1 has no address");
    near.sh("ip addr add 10.79.0.2/24 dev eth2; ip addr add 10.79.0.1/24 dev eth1");
    wait_for_listeners(&daemon, "10.79.0.1 127.0.0.1");
    assert!(daemon.info()["daemon"]["problem"].is_null());

    let set = |value: &str| daemon.control().set(&[value.into()]).map_err(|e| e.to_string());
    let socket = bind(&daemon, "10.79.0.1");
    assert_contains(&set("interfaces.listen=eth0").unwrap_err(), "a socket is bound");
    assert_contains(&set("interfaces.listen=eth1,eht0").unwrap_err(), "no interface is named eht0");
    drop(socket);
    wait_until("the socket to go", || report(&daemon).sockets.is_empty());
    set("interfaces.listen=eth0").unwrap();
    wait_for_listeners(&daemon, "10.78.0.1 127.0.0.1 fd78::1");
    let peer = Daemon::builder().netns(&far).listen(far.address6()).start();
    run(peer.tool("rds-ping").args(["-c", "1", "-W", "60", "fd78::1"]));
    set("listen=::").unwrap();
    wait_for_listeners(&daemon, "10.78.0.1 10.79.0.1 10.79.0.2 127.0.0.1 ::1 fd78::1");
}

#[test]
fn a_start_that_could_serve_nothing_says_why() {
    let Some((near, _far)) = Netns::pair() else { return };
    let _holder = inside(&near).start();
    for (listen, why) in [
        ("eht0", "no interface is named eht0"),
        ("0.0.0.0", "the port is in use"),
        ("localhost", "no host name"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = near.command(rds_tests::binary("rdsd"));
        command.args(["--listen", listen, "--socket"]).arg(folder.path().join("rdsd.sock"));
        let end = Process::spawn(&mut command).wait();
        assert!(!end.status.success() && end.stderr.contains(why), "{end}");
    }
}

#[test]
fn an_address_that_the_certificate_lacks_is_warned_of() {
    let Some((near, _far)) = Netns::pair() else { return };
    let identity = Authority::new("CA").issue(&[near.address()]);
    let daemon = identity.start(inside(&near).set("listen", "0.0.0.0"));
    run(daemon.tool("rds-ctl").arg("reload"));
    near.sh(&format!("ip addr add {LATER}/24 dev eth0"));
    wait_for_log(&daemon, "peers may refuse this host at 10.78.0.9");
    assert_eq!(daemon.log().matches("peers may refuse").count(), 1);
}
