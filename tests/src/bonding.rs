//! A host with two ports, `p0` and `p1`, on the cable of its `eth0`.

use std::net::IpAddr;

use serde_json::Value;

use crate::{Daemon, DaemonBuilder, wait_until};

/// Makes the ports, with the settings that the manual asks for.
pub const PORTS: &str = "
    for setting in arp_ignore=1 arp_announce=2 rp_filter=2 ignore_routes_with_linkdown=1; do
        echo ${setting#*=} >/proc/sys/net/ipv4/conf/all/${setting%=*}
    done
    for port in p0 p1; do
        ip link add $port link eth0 type macvlan mode bridge
        ip link set $port up
    done";

/// Takes `p0`'s carrier away, as pulling its cable would.
pub const UNPLUG: &str = "ip link set p0 protodown on";
/// Gives it back.
pub const PLUG: &str = "ip link set p0 protodown off";

/// A daemon that serves and bonds the addresses of `p0` and `p1`, with a hold-down of an hour.
pub fn daemon(p0: &[IpAddr], p1: &[IpAddr]) -> DaemonBuilder {
    let [first, second] = [p0, p1].map(|addresses| {
        let prefixed = |ip: &IpAddr| format!("{ip}/{}", if ip.is_ipv4() { 24 } else { 64 });
        addresses.iter().map(prefixed).collect::<Vec<_>>()
    });
    let config = format!(
        r#"
        [bonding]
        hold_down = "1h"
        [[bonding.groups]]
        name = "pair"
        ports = [{{ interface = "p0", addresses = {first:?} }}, {{ interface = "p1", addresses = {second:?} }}]
        "#
    );
    p0.iter().chain(p1).fold(Daemon::builder().config(config), |builder, &ip| builder.listen(ip))
}

#[track_caller]
fn report(daemon: &Daemon) -> Value {
    serde_json::to_value(daemon.control().report().unwrap()).unwrap()
}

/// Changes `bonding.hold_down`.
#[track_caller]
pub fn hold_down(daemon: &Daemon, time: &str) {
    daemon.control().set(&[format!("bonding.hold_down={time}")]).unwrap();
}

/// What the daemon says of the group, or null.
#[track_caller]
pub fn group(daemon: &Daemon) -> Value {
    report(daemon)["bonding"][0].clone()
}

/// Waits until the group's first `count` addresses are on `port` alone.
#[track_caller]
pub fn wait_on(daemon: &Daemon, count: usize, port: &str) {
    wait_until(&format!("the addresses to be on {port}"), || {
        let group = group(daemon);
        (0..count).all(|n| group["addresses"][n]["on"] == Value::from([port]))
    });
}

/// Waits until the daemon has seen `p0` in this state.
#[track_caller]
pub fn wait_for_home(daemon: &Daemon, state: &str) {
    wait_until(&format!("p0 to be {state}"), || group(daemon)["ports"][0]["state"] == state);
}

/// How often the connection from `local` to `remote` has dropped for `reason`.
#[track_caller]
pub fn drops(daemon: &Daemon, local: IpAddr, remote: IpAddr, reason: &str) -> u64 {
    connection(daemon, local, remote)["drops"][reason].as_u64().unwrap_or(0)
}

/// The connection from `local` to `remote`, or null.
#[track_caller]
pub fn connection(daemon: &Daemon, local: IpAddr, remote: IpAddr) -> Value {
    let (info, local, remote) = (report(daemon), local.to_string(), remote.to_string());
    let mut all = info["connections"].as_array().unwrap().iter();
    all.find(|c| c["local"] == local && c["remote"] == remote).cloned().unwrap_or_default()
}
