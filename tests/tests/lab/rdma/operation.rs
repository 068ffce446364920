//! What an operator meets: missing libraries and devices, allowed peers, and live changes.

use std::fs;

use rds_proto::DropReason::*;
use rds_tests::certificates::Authority;
use rds_tests::lab::v4;
use rds_tests::{Daemon, DaemonBuilder, Process, Traffic, sh, wait_until};
use rds_transport_ib::Fault;

use super::node::{Node, builder};
use super::{Device, Resources};

/// Runs its arguments in a mount namespace where the libraries have been deleted.
const WITHOUT_LIBRARIES: &str = r#"lib=/usr/lib/x86_64-linux-gnu
mount -t tmpfs none /mnt; mkdir /mnt/upper /mnt/work
mount -t overlay -o lowerdir=$lib,upperdir=/mnt/upper,workdir=/mnt/work none $lib
rm $lib/libibverbs.so.1* $lib/librdmacm.so.1* $lib/libibumad.so.3*
exec "$@""#;

fn refusal_to_start(builder: DaemonBuilder) -> String {
    let end = Process::spawn(&mut builder.stopped().command_line()).wait();
    assert_eq!(end.status.code(), Some(1), "{end}");
    end.stderr
}

pub fn no_libraries(device: Device) {
    let bare = |builder: DaemonBuilder| {
        builder.wrapper(&["unshare", "--mount", "sh", "-ec", WITHOUT_LIBRARIES, "sh"])
    };
    let why = refusal_to_start(bare(builder(device, v4(1))));
    assert!(why.contains("libibverbs.so.1 (Debian package libibverbs1)"), "{why}");
    let [a, b] = [1, 2].map(|host| bare(Daemon::builder().listen(v4(host))).start());
    Traffic::start(&a, &b).finish();
}

pub fn no_device(device: Device) {
    let why = refusal_to_start(builder(device, v4(1)));
    assert!(why.contains("this host has no"), "{why}");
}

pub fn allowed_peers(device: Device) {
    let guarded = Node::with_faults(builder(device, v4(2)).set("peers.allow", "10.77.0.8/30"));
    let files = || fs::read_dir(guarded.folder().join("rdsd.sock.state")).unwrap().count();
    let before = files();
    guarded.inject(Fault::CreateQp);
    let stranger = Node::start(builder(device, v4(1)));
    stranger.expect(IbConsumerDefinedRej, || stranger.dial(v4(2), 0));

    let report = guarded.report();
    let failure = report.listeners[0].last_failure.as_ref().unwrap();
    assert_eq!(failure.reason, PeerRefused.name());
    assert!(failure.detail.contains("10.77.0.1 is outside peers.allow"), "{failure:?}");
    assert_eq!((report.connections, files()), (vec![], before));
    assert!(guarded.is_pending(Fault::CreateQp), "it began to make a queue pair");

    guarded.set(&["peers.allow=10.77.0.0/30"]);
    guarded.link(v4(1), 0);
}

/// RDMA has no TLS, so a host with that on talks only to the peers that it lists.
pub fn plaintext_peers(device: Device) {
    let identity = Authority::new("lab").issue(&[v4(2)]);
    let guarded = Node::from(identity.start(builder(device, v4(2))));
    let peer = Node::start(builder(device, v4(1)));
    peer.expect(IbConsumerDefinedRej, || peer.dial(v4(2), 0));
    assert_eq!(
        guarded.report().listeners[0].last_failure.as_ref().unwrap().reason,
        "tls_plain_refused"
    );
    guarded.dial(v4(1), 0);
    let refusals =
        || guarded.lane(v4(1), 0).and_then(|lane| lane.drops.get("tls_plain_refused").copied());
    wait_until("its own attempt to be refused", || refusals().is_some());
    assert_eq!((guarded.received(), peer.received()), (0, 0));

    guarded.set(&["tls.plaintext_peers=10.77.0.1"]);
    wait_until("both messages", || (guarded.received(), peer.received()) == (1, 1));
    guarded.set(&["tls.plaintext_peers=[]"]);
    let history = guarded.lane(v4(1), 0).unwrap().history;
    assert!(
        history.iter().any(|drop| drop.was_up && drop.reason == "tls_plain_refused"),
        "{history:?}"
    );
}

fn depths(node: &Node, peer: &Node) -> (u32, u32) {
    let link = node.link(peer.address(), 0);
    (link.send_depth, link.recv_depth)
}

pub fn new_depths(a: &Node, b: &Node) {
    let both_ways = [Traffic::start(a, b), Traffic::start(b, a)];
    for (node, peer, send, recv) in [(a, b, 8, 8), (b, a, 16, 300), (a, b, 64, 128)] {
        both_ways.iter().for_each(Traffic::flows);
        let change = [format!("rdma.send_depth={send}"), format!("rdma.recv_depth={recv}")];
        node.expect(Reconfigured, || node.set(&[&change[0], &change[1]]));
        assert_eq!(depths(node, peer), (send, recv));
    }
    both_ways.into_iter().for_each(|traffic| _ = traffic.finish());
}

/// Gives the error for a change, which must leave everything as it was under a running stream.
fn rejection(node: &Node, peer: &Node, change: &[&str]) -> String {
    let traffic = Traffic::start(node, peer);
    traffic.flows();
    let state = || {
        let lane = node.lane(peer.address(), 0).unwrap();
        let verbs = Resources::steady(node.id());
        (node.control().get(None).unwrap(), lane.link, lane.drops, verbs)
    };
    wait_until("every lane", || {
        let lanes = node.report().connections;
        !lanes.is_empty() && lanes.iter().all(|lane| lane.link.is_some())
    });
    let before = state();
    let error = node.try_set(&[&["heartbeat.interval=2s"], change].concat()).unwrap_err();
    assert_eq!(state(), before);
    // The next link is made from the old settings too.
    let old = depths(node, peer);
    node.reset_lane(0);
    assert_eq!(depths(node, peer), old);
    traffic.finish();
    error
}

pub fn beyond_the_device(a: &Node, b: &Node) {
    let limits = sh("ibv_devinfo -v");
    let most = limits.lines().find_map(|line| line.trim().strip_prefix("max_cqe:")).unwrap().trim();
    let error = rejection(a, b, &["rdma.send_depth=16384", "rdma.recv_depth=16384"]);
    let wanted = format!("rdma.recv_depth = 16384: rxe0 allows {most} completions (max_cqe)");
    assert!(error.contains(&wanted), "{error}");
}

pub fn beyond_locked_memory(device: Device) {
    let limited = ["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"];
    let a = Node::start(builder(device, v4(1)).wrapper(&limited));
    let error = rejection(&a, &Node::start(builder(device, v4(2))), &["rdma.send_depth=1000"]);
    assert!(error.contains("rdma.send_depth = 1000: "), "{error}");
    assert!(error.contains("the locked-memory limit is 8192 KiB"), "{error}");
}
