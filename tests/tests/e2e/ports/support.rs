//! Users, a rule for them, and reading the audit log.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;

use rds_client::control::{Channel, RefusalCode, Request};
use rds_client::ipc::shm::LAYOUT;
use rds_client::{ControlError, RdsSocket};
use rds_tests::{Daemon, DaemonBuilder, wait_for};
use serde_json::Value;

pub use crate::hardening::support::{as_member, counter};
pub use crate::hosts::support::{assert_contains, failure, is_root, steps};

pub const OWNER: u32 = 61_011;
pub const STRANGER: u32 = 61_012;
pub const TEAM: u32 = 61_020;
/// A group that no rule lists.
pub const OTHERS: u32 = 61_021;

pub const RULES: &str = r#"
[[ports.rules]]
ports = "7000-7009"
users = [61011]
groups = [61020]

[[ports.rules]]
ports = 7100
users = ["nobody", "root"]
"#;

/// A daemon with [`RULES`], whose log has only the audit records, as JSON.
pub fn guarded() -> DaemonBuilder {
    Daemon::builder().config(RULES).set("log.level", "off").set("log.format", "json")
}

/// Starts a daemon that other users can reach.
pub fn start(builder: DaemonBuilder) -> Daemon {
    let daemon = builder.start();
    fs::set_permissions(daemon.folder(), Permissions::from_mode(0o755)).unwrap();
    daemon
}

pub fn as_user<T: Send>(daemon: &Daemon, uid: u32, body: impl FnOnce() -> T + Send) -> T {
    as_member(daemon, uid, &[OTHERS], body)
}

pub fn bind(daemon: &Daemon, port: u16) -> Result<RdsSocket, ErrorKind> {
    RdsSocket::bind_at(daemon.socket(), (daemon.address(), port)).map_err(|error| error.kind())
}

/// The descriptor of an unbound socket.
pub fn open(daemon: &Daemon) -> OwnedFd {
    let mut channel = Channel::connect(&daemon.socket()).unwrap();
    channel.call(&Request::Open { layout: LAYOUT }, None).unwrap();
    channel.take_descriptors().remove(0)
}

/// Binds through the daemon's socket, as the first release's library does.
#[track_caller]
pub fn may_bind(daemon: &Daemon, socket: &OwnedFd, port: u16) -> bool {
    let request = Request::Bind { address: (daemon.address(), port).into(), transport: None };
    is_allowed(Channel::connect(&daemon.socket()).unwrap().call(&request, Some(socket.as_fd())))
}

#[track_caller]
pub fn is_allowed<T>(result: Result<T, ControlError>) -> bool {
    match result {
        Ok(_) => true,
        Err(ControlError::Refused(refusal)) if refusal.code == RefusalCode::NotPermitted => false,
        Err(other) => panic!("{other}"),
    }
}

/// The whole lines of a JSON log, without their times.
pub fn records(daemon: &Daemon) -> Vec<Value> {
    let parse = |line: &str| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        record.as_object_mut().unwrap().remove("time").unwrap();
        record
    };
    daemon.log().split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse).collect()
}

/// Waits until there are so many records, and gives these fields of each as a line.
#[track_caller]
pub fn wait_for_records(daemon: &Daemon, count: usize, fields: &str) -> Vec<String> {
    let enough = || Some(records(daemon)).filter(|records| records.len() >= count);
    let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let line = |record: &Value| {
        fields.split(' ').map(|field| text(&record[field])).collect::<Vec<_>>().join(" | ")
    };
    wait_for(&format!("{count} records"), enough).iter().map(line).collect()
}
