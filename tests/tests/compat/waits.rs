//! The release's library does not say which port has refused it, so the daemon works that out.

use rds_tests::probe::PYTHON;
use rds_tests::{Build, Process, wait_until};

use crate::support::pair;

/// Binds to `argv[1:3]`, and sends to `argv[3:5]` until a congested port holds it up.
const SENDER: &str = "
import errno, signal, socket, sys
rds = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
rds.bind((sys.argv[1], int(sys.argv[2])))
flags = socket.MSG_DONTWAIT if sys.argv[5] == 'polls' else 0
while True:
    try:
        rds.sendto(bytes(8192), flags, (sys.argv[3], int(sys.argv[4])))
    except OSError as error:
        if error.errno == errno.ENOBUFS:
            signal.pause()
";

#[test]
fn an_old_client_is_shown_with_the_port_that_holds_it_up() {
    let [near, far] = pair([Build::Current; 2]);
    let (here, there) = (near.address().to_string(), far.address().to_string());
    let start = |own: u16, port: u16, manner| {
        let words = ["-c", SENDER, &here, &own.to_string(), &there, &port.to_string(), manner];
        (far.bind(port), Process::spawn(near.preloaded(PYTHON).args(words)))
    };
    let expect = |own: u16, wanted: &[(u16, bool)]| {
        wait_until(&format!("port {own} to wait for {wanted:?}"), || {
            let info = near.control().detailed_report(false).unwrap();
            let sender = info.sockets.iter().find(|s| s.bound.is_some_and(|at| at.port() == own));
            let waits = sender.into_iter().flat_map(|sender| &sender.details.waits);
            waits.map(|wait| (wait.port.unwrap_or(0), wait.guessed)).eq(wanted.iter().copied())
        });
    };
    let _blocker = start(5000, 4000, "blocks");
    expect(5000, &[(4000, false)]);
    // A socket that polls gives its port modulo 64. One that blocks gives nothing.
    let _poller = start(5001, 4001, "polls");
    expect(5001, &[(4001, false)]);
    let _latecomer = start(5002, 4002, "blocks");
    expect(5002, &[(4000, true), (4001, true), (4002, true)]);
    expect(5000, &[(4000, false)]);
}
