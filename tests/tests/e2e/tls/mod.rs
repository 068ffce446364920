//! TLS between daemons.

mod capture;
mod certs;
mod desk;
mod manual;
mod openssl;
mod refusals;
mod rollout;
mod rotation;
mod strangers;
mod transport;

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream};

use rds_client::control::{ConnectionState, DetailedConnection, DropRecord};
use rds_proto::wire::TCP_PORT;
use rds_tests::certificates::TLS_SECTION;
use rds_tests::{Daemon, Finished, Process, TIMEOUT, wait_for};
use socket2::{Domain, Socket, Type};

fn connections(daemon: &Daemon) -> Vec<DetailedConnection> {
    daemon.control().detailed_report(false).unwrap().connections
}

/// Waits until the connection to `peer` is up, with TLS or without.
#[track_caller]
fn wait_until_up(daemon: &Daemon, peer: &Daemon, has_tls: bool) -> DetailedConnection {
    wait_for(&format!("a connection to {} with TLS {has_tls}", peer.address()), || {
        connections(daemon).into_iter().find(|c| {
            (c.remote, c.state, c.details.tls.is_some())
                == (peer.address(), ConnectionState::Up, has_tls)
        })
    })
}

/// Waits until a connection or a listener has failed for this reason, as `rds-info -H` shows it.
#[track_caller]
fn wait_for_reason(daemon: &Daemon, reason: &str) -> DropRecord {
    wait_for(&format!("{reason} at {}", daemon.address()), || {
        let report = daemon.control().report().unwrap();
        let of_connections = report.connections.into_iter().flat_map(|c| c.history);
        let of_listeners = report.listeners.into_iter().flat_map(|listener| listener.last_failure);
        of_connections.chain(of_listeners).find(|record| record.reason == reason)
    })
}

/// Gives a daemon a `[tls]` section with these further lines. It has yet to be reloaded.
fn configure(daemon: &Daemon, more: &str) {
    fs::write(daemon.config_path(), format!("{TLS_SECTION}{more}\n")).unwrap();
}

fn try_reload(daemon: &Daemon) -> Finished {
    Process::spawn(daemon.tool("rds-ctl").arg("reload")).wait()
}

#[track_caller]
fn reload(daemon: &Daemon) -> String {
    try_reload(daemon).success()
}

/// A bare TCP connection to a daemon.
fn dial(from: IpAddr, daemon: &Daemon) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    socket.connect(&SocketAddr::new(daemon.address(), TCP_PORT).into()).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.into()
}
