//! RDMA operations between daemons.

mod api;
mod ends;
mod faults;
mod preloaded;

use rds_client::RdsSocket;
use rds_client::control::SocketRdma;
use rds_client::rdma::{Failed, Pending, Region, Remote, Status};
use rds_tests::{Daemon, TIMEOUT};

use crate::support::address_of;

fn remote(owner: &RdsSocket, region: &Region) -> Remote<'static> {
    Remote::new(address_of(owner), region.cookie())
}

#[track_caller]
fn outcome<T>(started: std::io::Result<Pending<T>>) -> Result<T, Status> {
    let mut pending = started.unwrap();
    assert!(pending.wait_timeout(TIMEOUT), "the operation has not ended");
    pending.wait().map_err(|Failed { status }| status)
}

/// What the daemon says of the operations of the socket at this port.
#[track_caller]
fn rdma_of(daemon: &Daemon, port: u16) -> Option<SocketRdma> {
    let mut sockets = daemon.control().detailed_report(false).unwrap().sockets.into_iter();
    sockets.find(|socket| socket.bound.is_some_and(|bound| bound.port() == port))?.details.rdma
}
