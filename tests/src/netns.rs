//! Network namespaces: several hosts on one machine, with no way out.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns};

use crate::{run, skip};

/// A namespace with its loopback up. Dropping it deletes it.
pub struct Netns {
    name: String,
    number: u8,
}

impl Netns {
    /// A namespace, or `None` after a [`skip`] where none can be made.
    #[track_caller]
    pub fn new() -> Option<Self> {
        let name = format!("rds-test-{:08x}", fastrand::u32(..));
        let added = Command::new("ip").args(["netns", "add", &name]).output();
        if !added.is_ok_and(|output| output.status.success()) {
            skip("network namespaces need root and iproute2");
            return None;
        }
        let netns = Self { name, number: 0 };
        netns.sh("ip link set lo up");
        Some(netns)
    }

    /// Two namespaces joined by a cable. Number N has `eth0` with 10.78.0.N and fd78::N.
    #[track_caller]
    pub fn pair() -> Option<(Self, Self)> {
        let (mut first, mut second) = (Self::new()?, Self::new()?);
        (first.number, second.number) = (1, 2);
        first.sh(&format!("ip link add eth0 type veth peer name eth0 netns {}", second.name));
        for netns in [&first, &second] {
            let (v4, v6) = (netns.address(), netns.address6());
            netns.sh(&format!(
                "ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0 nodad; ip link set eth0 up"
            ));
        }
        Some((first, second))
    }

    /// Joins it to another by a cable, whose ends are each an interface's name and its address in a
    /// /24.
    #[track_caller]
    pub fn cable(&self, near: (&str, IpAddr), other: &Self, far: (&str, IpAddr)) {
        let (name, peer, netns) = (near.0, far.0, &other.name);
        self.sh(&format!("ip link add name {name} type veth peer name {peer} netns {netns}"));
        for (netns, (name, address)) in [(self, near), (other, far)] {
            netns.sh(&format!("ip addr add {address}/24 dev {name}; ip link set dev {name} up"));
        }
    }

    /// Its name, for `ip`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its IPv4 address, if it is one of a pair.
    pub fn address(&self) -> IpAddr {
        Ipv4Addr::new(10, 78, 0, self.number).into()
    }

    /// Its IPv6 address, if it is one of a pair.
    pub fn address6(&self) -> IpAddr {
        Ipv6Addr::new(0xfd78, 0, 0, 0, 0, 0, 0, self.number.into()).into()
    }

    /// A program that will run inside.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        command
    }

    /// Runs a script inside, as [`crate::sh`] does.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let shell = crate::shell(script);
        run(self.command(shell.get_program()).args(shell.get_args()))
    }

    /// Runs `body` inside. Sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        let handle = File::open(format!("/run/netns/{}", self.name)).unwrap();
        let inside = move || {
            setns(handle, CloneFlags::CLONE_NEWNET).unwrap();
            body()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|failure| panic::resume_unwind(failure))
    }

    /// Starts or stops silently dropping every packet that arrives on `eth0`.
    #[track_caller]
    pub fn blackhole(&self, on: bool) {
        self.sh(if on {
            "nft 'table inet hole { chain in { type filter hook input priority 0; iif eth0 drop; }; }'"
        } else {
            "nft delete table inet hole"
        });
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.name]).status();
    }
}
