//! A host that can only dial out: behind a masquerading gateway, or behind its own firewall.

use std::net::IpAddr;
use std::thread;

use rds_client::control::ConnectionState;
use rds_proto::wire::{Header, MAP_LEN};
use rds_tests::audit::Stream;
use rds_tests::certificates::Authority;
use rds_tests::peer::{Listener, PORT, Peer};
use rds_tests::{Daemon, DaemonBuilder, Netns, run, wait_until};

use super::support::*;
use crate::hosts::support::assert_contains;

/// The reachable host's address. The hidden host and its gateway have one on either side of it.
const SERVER: [u8; 4] = [10, 50, 0, 100];
const OWN: [[u8; 4]; 2] = [[10, 10, 0, 2], [10, 90, 0, 2]];
const TRANSLATED: [[u8; 4]; 2] = [[10, 50, 0, 1], [10, 50, 0, 200]];
const LOWER: usize = 0;
const HIGHER: usize = 1;

/// New connections to the namespace go unanswered.
const FIREWALL: &str = "nft 'table inet wall { chain in { type filter hook input priority 0; \
                        tcp dport 16385 drop; }; }'";

struct Site {
    inside: Netns,
    gateway: Option<Netns>,
    outside: Netns,
    /// The hidden host's address, as it knows it and as the server does.
    own: IpAddr,
    seen: IpAddr,
    server: IpAddr,
}

impl Site {
    /// The gateway refuses new connections from outside.
    fn behind_nat(own: usize, translated: usize) -> Option<Self> {
        let (inside, gateway, outside) = (Netns::new()?, Netns::new()?, Netns::new()?);
        let [a, b, ..] = OWN[own];
        let [own, router, seen, server] =
            [OWN[own], [a, b, 0, 1], TRANSLATED[translated], SERVER].map(IpAddr::from);
        gateway.cable(("in", router), &inside, ("eth0", own));
        gateway.cable(("out", seen), &outside, ("eth0", server));
        inside.sh(&format!("ip route add default via {router}"));
        gateway.sh("echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'table ip nat { chain out { \
                    type nat hook postrouting priority srcnat; oifname out masquerade random; }; }'");
        Some(Self { inside, gateway: Some(gateway), outside, own, seen, server })
    }

    fn behind_firewall(own: usize) -> Option<Self> {
        let (inside, outside) = (Netns::new()?, Netns::new()?);
        let [own, server] = [TRANSLATED[own], SERVER].map(IpAddr::from);
        inside.cable(("eth0", own), &outside, ("eth0", server));
        inside.sh(FIREWALL);
        Some(Self { inside, gateway: None, outside, own, seen: own, server })
    }

    /// The hidden host's, and the server's.
    fn builders(&self) -> [DaemonBuilder; 2] {
        [(&self.inside, self.own), (&self.outside, self.server)].map(|(netns, address)| {
            Daemon::builder().netns(netns).listen(address).set("tcp.paths", 2)
        })
    }

    /// Audited streams both ways, through each kind of reset at each end. Ports 4000 and 4001 take
    /// different paths, and each host has a lane of its own.
    fn carry_streams(&self, mut daemons: [Daemon; 2]) {
        let [hidden, server] = &daemons;
        run(hidden.tool("rds-ping").args(["-c", "1", "-W", "60", &self.server.to_string()]));
        let back = |port, options| Stream::translated(server, hidden, self.seen, port, options);
        let streams = [
            Stream::open_ended(hidden, server, 4000, "-r 300"),
            back(4001, "-r 300"),
            back(4002, "-r 300 -t tcp -q 8"),
            Stream::open_ended(hidden, server, 4003, "-r 300 -t tcp -q 16"),
        ];
        wait_for_traffic(&daemons);
        for (victim, netns, peer) in [(0, &self.inside, self.server), (1, &self.outside, self.seen)]
        {
            daemons[victim].reset(peer);
            wait_for_traffic(&daemons);
            assert_ne!(netns.sh("ss -HKtn state established"), "");
            wait_for_traffic(&daemons);
            daemons[victim].kill();
            daemons[victim].launch();
            wait_for_traffic(&daemons);
        }
        // Each takes a second to end.
        thread::scope(|scope| _ = streams.map(|stream| scope.spawn(|| stream.finish())));
    }
}

/// Waits until each host has had more messages on two connections, among them the other's lane.
#[track_caller]
fn wait_for_traffic(daemons: &[Daemon; 2]) {
    for (daemon, lane) in daemons.iter().zip([8, 16]) {
        let received = |tos| -> u64 {
            let all = daemon.control().detailed_report(false).unwrap().connections;
            let up = all.iter().filter(|it| it.tos == tos && it.state == ConnectionState::Up);
            up.map(|it| it.received_messages).sum()
        };
        for (tos, before) in [0, lane].map(|tos| (tos, received(tos))) {
            wait_until(&format!("traffic on lane {tos}"), || received(tos) > before + 5);
        }
    }
}

fn through_nat(own: usize, translated: usize, gateway_drops: bool) {
    let Some(site) = Site::behind_nat(own, translated) else { return };
    site.gateway.iter().filter(|_| gateway_drops).for_each(|gateway| _ = gateway.sh(FIREWALL));
    site.carry_streams(site.builders().map(DaemonBuilder::start));
}

#[test]
fn both_ends_see_the_hidden_host_as_lower() {
    through_nat(LOWER, LOWER, true);
}

#[test]
fn both_ends_see_the_hidden_host_as_higher() {
    through_nat(HIGHER, HIGHER, false);
}

#[test]
fn each_end_sees_itself_as_lower() {
    through_nat(LOWER, HIGHER, true);
}

#[test]
fn each_end_sees_itself_as_higher() {
    through_nat(HIGHER, LOWER, false);
}

#[test]
fn a_host_that_can_only_dial_out_connects_whichever_address_is_lower() {
    for own in [LOWER, HIGHER] {
        let Some(site) = Site::behind_firewall(own) else { return };
        site.carry_streams(site.builders().map(DaemonBuilder::start));
    }
}

#[test]
fn tls_needs_the_translated_address_in_the_certificate() {
    let Some(site) = Site::behind_nat(HIGHER, HIGHER) else { return };
    let (authority, [hidden, server]) = (Authority::new("CA"), site.builders());
    let hidden = authority.issue(&[site.own]).start(hidden);
    let server = authority.issue(&[site.server]).start(server);
    let socket = hidden.bind(0);
    socket.send_to(b"waits", (site.server, PORT)).unwrap();
    wait_until_named(&server, site.seen, "tls_wrong_address");

    authority.issue(&[site.own, site.seen]).install(hidden.folder());
    run(hidden.tool("rds-ctl").arg("reload"));
    assert!(server.wait_for_state(site.seen, "up")["tls"].is_object());
    site.carry_streams([hidden, server]);
}

#[test]
fn a_second_host_behind_one_address_is_named_and_disturbs_nothing() {
    let Some(site) = Site::behind_nat(LOWER, HIGHER) else { return };
    let [first, server] = site.builders().map(DaemonBuilder::start);
    run(first.tool("rds-ping").args(["-c", "1", "-W", "60", &site.server.to_string()]));
    site.inside.sh("ip addr add 10.10.0.3/24 dev eth0");
    let second = Daemon::builder().netns(&site.inside).listen([10, 10, 0, 3].into()).start();
    let socket = second.bind(0);
    socket.send_to(b"waits", (site.server, PORT)).unwrap();
    assert_contains(&wait_for_row(&server, "-H", site.seen, "peer_refused"), "share the address");
    assert_eq!(crate::support::report(&server).counters["conn_reset"], 0);
}

#[test]
fn a_kernel_that_waits_to_be_dialled_too_is_named_at_either_end() {
    let Some(site) = Site::behind_nat(HIGHER, LOWER) else { return };
    let [hidden, server] = site.builders();
    let daemon = server.start();
    site.inside.enter(|| Peer::dial(site.own, site.server)).close();
    assert_contains(&wait_until_named(&daemon, site.seen, "dial_back_failed"), "NAT");
    drop(daemon);

    let (daemon, kernel) = (hidden.start(), site.outside.enter(|| Listener::bind(site.server)));
    let socket = daemon.bind(4000);
    socket.send_to(b"waits", (site.server, PORT)).unwrap();
    let mut links = std::iter::repeat_with(|| kernel.accept());
    let mut greeted = links.find_map(|mut link| link.frame().map(|_| link)).unwrap();
    greeted.write(Header::map(), &[0; MAP_LEN]);
    assert_contains(&wait_until_named(&daemon, site.server, "no_dial_back"), "is a kernel");
    assert!(greeted.frame().is_none(), "nothing is sent on a link that is not kept");
}
