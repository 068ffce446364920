//! Active bonding and moved addresses, over TCP between network namespaces.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rds_tests::bonding::{self, PLUG, UNPLUG, drops, group, hold_down, wait_for_home, wait_on};
use rds_tests::{Daemon, Netns, Traffic, run, wait_until};
use serde_json::Value;

const FAILOVER: &str = "ib_active_bond_failover";
const FAILBACK: &str = "ib_active_bond_failback";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A host with two bare ports, and a peer on 10.78.0.2 and fd78::2.
fn hosts() -> Option<(Netns, Netns)> {
    let (host, peer) = Netns::pair()?;
    host.sh("ip addr flush dev eth0");
    host.sh(bonding::PORTS);
    Some((host, peer))
}

/// With no heartbeat to end a connection, only the change under test can.
fn with_long_timeout(builder: rds_tests::DaemonBuilder, netns: &Netns) -> Daemon {
    builder.netns(netns).set("heartbeat.timeout", "1h").start()
}

/// The global addresses, such as `p0 10.78.0.1/24`, according to the kernel.
fn addresses(host: &Netns) -> Vec<String> {
    let listing = host.sh("ip -o addr show scope global | awk '{ print $2, $4 }' | LC_ALL=C sort");
    listing.lines().map(str::to_owned).collect()
}

#[test]
fn streams_survive_ten_flaps_with_one_failover_and_one_failback() {
    let Some((host, other)) = hosts() else { return };
    // One is lower than its peer and the rest are higher, as the lower address does the dialling.
    let (moving, staying) = (["10.78.0.1", "10.78.0.3", "fd78::3"].map(ip), ip("10.78.0.4"));
    let daemon = with_long_timeout(bonding::daemon(&moving, &[staying]), &host);
    let peer = with_long_timeout(
        Daemon::builder().listen(other.address()).listen(other.address6()),
        &other,
    );
    wait_on(&daemon, 3, "p0");
    let far = |ip: IpAddr| if ip.is_ipv4() { other.address() } else { other.address6() };
    let (here, there) = (daemon.socket(), peer.socket());
    let mut streams = vec![Traffic::between((&here, staying), (&here, moving[0]))];
    streams.push(Traffic::between((&here, moving[0]), (&here, staying)));
    for ip in moving {
        streams.push(Traffic::between((&here, ip), (&there, far(ip))));
        streams.push(Traffic::between((&there, far(ip)), (&here, ip)));
    }
    streams.iter().for_each(Traffic::flows);

    for _ in 0..10 {
        host.sh(UNPLUG);
        wait_for_home(&daemon, "down");
        host.sh(PLUG);
        wait_for_home(&daemon, "up");
    }
    streams.iter().for_each(Traffic::flows);
    assert_eq!(
        addresses(&host),
        ["p1 10.78.0.1/24", "p1 10.78.0.3/24", "p1 10.78.0.4/24", "p1 fd78::3/64"]
    );
    let table = run(daemon.tool("rds-info").arg("-b"));
    let table = table.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        table.contains("pair p0 up") && table.contains("pair fd78::3 p0 p1 1 0 away until 2"),
        "{table}"
    );

    run(daemon.tool("rds-ctl").args(["set", "metrics.listen=127.0.0.1:9385"]));
    let metrics = host.sh("curl -sSf --noproxy '*' http://127.0.0.1:9385/metrics");
    let away = r#"rdsd_bonded_address_home{group="pair",local="fd78::3"} 0"#;
    assert!(metrics.contains(away), "{metrics}");

    hold_down(&daemon, "100ms");
    wait_on(&daemon, 3, "p0");
    streams.into_iter().for_each(|stream| _ = stream.finish());
    assert_eq!(
        addresses(&host),
        ["p0 10.78.0.1/24", "p0 10.78.0.3/24", "p0 fd78::3/64", "p1 10.78.0.4/24"]
    );
    for (local, remote) in moving.map(|ip| (ip, far(ip))).into_iter().chain([(moving[0], staying)])
    {
        let counts =
            [FAILOVER, FAILBACK, "local_addr_lost"].map(|why| drops(&daemon, local, remote, why));
        assert_eq!(counts, [1, 1, 0], "{}", bonding::connection(&daemon, local, remote));
    }
    assert_eq!(drops(&daemon, staying, moving[0], "ib_loopback_conn_drop"), 2);
}

/// The pause is then only what the move and one handshake take.
#[test]
fn the_pause_of_a_move_waits_for_no_timer() {
    let Some((host, other)) = hosts() else { return };
    let moving = ["10.78.0.1", "10.78.0.3"].map(ip);
    let peer = with_long_timeout(Daemon::builder().listen(other.address()), &other);
    host.sh("ip addr add 10.78.0.1/24 dev p0; ip addr add 10.78.0.3/24 dev p0");
    let daemon = with_long_timeout(bonding::daemon(&moving, &[]), &host);
    let (here, there) = (daemon.socket(), peer.socket());
    let streams = moving.map(|ip| Traffic::between((&here, ip), (&there, other.address())));
    streams.iter().for_each(Traffic::flows);
    let timers = ["max_delay", "min_delay", "timeout"].map(|key| format!("reconnect.{key}=1h"));
    run(daemon.tool("rds-ctl").arg("set").args(timers));

    host.sh(UNPLUG);
    wait_on(&daemon, 2, "p1");
    streams.iter().for_each(Traffic::flows);
    host.sh(PLUG);
    hold_down(&daemon, "100ms");
    wait_on(&daemon, 2, "p0");
    streams.iter().for_each(Traffic::flows);
    streams.into_iter().for_each(|stream| _ = stream.finish());
    for local in moving {
        assert_eq!(
            [FAILOVER, FAILBACK].map(|why| drops(&daemon, local, other.address(), why)),
            [1; 2]
        );
    }
}

#[test]
fn a_move_is_announced_waits_out_the_hold_down_and_spares_other_addresses() {
    let Some((host, other)) = hosts() else { return };
    host.sh("echo 0 | tee /proc/sys/net/ipv4/conf/{all,p0}/promote_secondaries
             ip addr add 10.78.0.1/24 dev p0; ip addr add 10.78.0.50/24 dev p0");
    let daemon = with_long_timeout(bonding::daemon(&["10.78.0.1", "fd78::1"].map(ip), &[]), &host);
    wait_on(&daemon, 2, "p0");
    // The peer sends nothing, so only an announcement can change these.
    other.sh("for ip in 10.78.0.1 fd78::1; do ip neigh replace $ip dev eth0 lladdr 02:00:00:00:00:01 nud stale; done");
    let peer_learns = |port: &str| {
        let hardware = host.sh(&format!("cat /sys/class/net/{port}/address"));
        let entries = || other.sh("ip neigh show 10.78.0.1; ip neigh show fd78::1");
        wait_until("the announcements", || entries().matches(hardware.trim()).count() == 2);
    };

    // Unlike a lost carrier, this also takes the IPv6 address away.
    host.sh("ip link set p0 down");
    wait_on(&daemon, 2, "p1");
    peer_learns("p1");
    assert_eq!(addresses(&host), ["p0 10.78.0.50/24", "p1 10.78.0.1/24", "p1 fd78::1/64"]);

    hold_down(&daemon, "1s");
    let start = Instant::now();
    host.sh("ip link set p0 up");
    wait_on(&daemon, 2, "p0");
    assert!(start.elapsed() >= Duration::from_secs(1));
    peer_learns("p0");
}

#[test]
fn what_a_crash_in_mid_move_leaves_is_mended() {
    let Some((host, _other)) = hosts() else { return };
    let mut daemon =
        with_long_timeout(bonding::daemon(&["10.78.0.1", "fd78::1"].map(ip), &[]), &host);
    wait_on(&daemon, 2, "p0");
    let double = |port| {
        format!("ip addr add 10.78.0.1/24 dev {port}; ip addr add fd78::1/64 dev {port} nodad")
    };
    for (left, wanted) in [
        (format!("{UNPLUG}; {}", double("p1")), "p1"),
        (
            format!(
                "{PLUG}; {}; until ip link show p0 | grep 'state UP'; do sleep 0.05; done",
                double("p0")
            ),
            "p0",
        ),
        (format!("{UNPLUG}; ip addr flush dev p0 scope global"), "p1"),
    ] {
        daemon.kill();
        host.sh(&left);
        daemon.launch();
        wait_on(&daemon, 2, wanted);
        assert_eq!(
            addresses(&host),
            [format!("{wanted} 10.78.0.1/24"), format!("{wanted} fd78::1/64")]
        );
    }
}

#[test]
fn streams_survive_a_daemon_that_is_killed_as_it_moves_addresses() {
    let Some((host, other)) = hosts() else { return };
    // There are many, so that the kill comes with some moved and some not.
    let moving: Vec<IpAddr> = (1..60).step_by(2).map(|n| [10, 78, 0, n].into()).collect();
    let builder = bonding::daemon(&moving, &[]).set("bonding.hold_down", 0);
    let mut daemon = with_long_timeout(builder, &host);
    let peer = with_long_timeout(Daemon::builder().listen(other.address()), &other);
    wait_on(&daemon, moving.len(), "p0");
    let streams = [Traffic::start(&daemon, &peer), Traffic::start(&peer, &daemon)];
    for (cable, to) in [(UNPLUG, "p1"), (PLUG, "p0")].repeat(2) {
        streams.iter().for_each(Traffic::flows);
        host.sh(&format!(
            "{cable} & until [[ $(ip -4 addr show {to}) ]]; do :; done; kill -9 {}",
            daemon.id()
        ));
        daemon.wait();
        println!("left by the crash: {:?}", addresses(&host));
        daemon.launch();
        wait_on(&daemon, moving.len(), to);
        assert_eq!(addresses(&host).len(), moving.len());
    }
    streams.into_iter().for_each(|stream| _ = stream.finish());
}

#[test]
fn without_the_capability_it_says_so_and_serves_on() {
    let Some((host, other)) = hosts() else { return };
    host.sh("ip addr add 10.78.0.1/24 dev p0");
    let builder = bonding::daemon(&[ip("10.78.0.1")], &[]).netns(&host);
    let daemon = builder.wrapper(&["setpriv", "--bounding-set", "-net_admin"]).start();
    wait_until("the complaint", || daemon.log().contains("lacks CAP_NET_ADMIN"));
    let peer = with_long_timeout(Daemon::builder().listen(other.address()), &other);
    Traffic::start(&daemon, &peer).finish();
    host.sh(UNPLUG);
    wait_for_home(&daemon, "down");
    assert_eq!(addresses(&host), ["p0 10.78.0.1/24"]);
    assert!(run(daemon.tool("rds-info").arg("-b")).contains("home; rdsd lacks CAP_NET_ADMIN"));
}

#[test]
fn an_address_that_something_else_removes_or_moves_is_noticed_without_bonding() {
    let Some((host, other)) = hosts() else { return };
    host.sh("ip addr add 10.78.0.1/24 dev p0");
    let daemon = with_long_timeout(Daemon::builder().listen(host.address()), &host);
    let peer = with_long_timeout(Daemon::builder().listen(other.address()), &other);
    let streams = [Traffic::start(&daemon, &peer), Traffic::start(&peer, &daemon)];
    let lost = || drops(&daemon, host.address(), other.address(), "local_addr_lost");
    streams.iter().for_each(Traffic::flows);

    host.sh("ip addr del 10.78.0.1/24 dev p0");
    let connection = daemon.wait_for_drop(other.address(), "local_addr_lost");
    assert_eq!(connection["last_drop"]["detail"], "10.78.0.1 was removed from p0");
    host.sh("ip addr add 10.78.0.1/24 dev p0");
    streams.iter().for_each(Traffic::flows);
    assert_eq!(lost(), 1);

    host.sh("ip addr add 10.78.0.1/24 dev p1; ip addr del 10.78.0.1/24 dev p0");
    other.sh("ip neigh flush all");
    wait_until("the second drop", || lost() == 2);
    streams.into_iter().for_each(|stream| _ = stream.finish());
    assert_eq!(daemon.info()["bonding"], Value::Array(vec![]));
}

#[test]
fn groups_change_live_and_an_address_outside_its_group_is_left_alone() {
    let Some((host, _other)) = hosts() else { return };
    host.sh("ip addr add 10.78.0.3/24 dev eth0");
    let daemon =
        with_long_timeout(Daemon::builder().listen(ip("10.78.0.1")).listen(ip("10.78.0.3")), &host);
    let groups = r#"[{ ports = [{ interface = "p0", addresses = "10.78.0.1/24 10.78.0.3/24" }, "p1", "p9"] }]"#;
    run(daemon.tool("rds-ctl").arg("set").arg(format!("bonding.groups={groups}")));
    wait_on(&daemon, 1, "p0");
    assert_eq!(group(&daemon)["ports"][2]["state"], "absent");

    host.sh("ip addr del 10.78.0.1/24 dev p0");
    wait_until("the address to be put back", || addresses(&host).len() == 2);
    host.sh("ip link del p0");
    wait_on(&daemon, 1, "p1");
    assert_eq!(addresses(&host), ["eth0 10.78.0.3/24", "p1 10.78.0.1/24"]);

    run(daemon.tool("rds-ctl").args(["set", "bonding.groups=[]"]));
    wait_until("the group to go", || group(&daemon).is_null());
}
