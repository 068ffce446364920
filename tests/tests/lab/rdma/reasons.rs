//! Every drop reason, provoked in real daemons under a checked stream.

use std::time::Instant;

use rds_client::control::{ConnectionReport, ConnectionState, EventKind};
use rds_proto::DropReason::{self, *};
use rds_proto::transport::Transport;
use rds_proto::{ConnKey, Time};
use rds_tests::lab::v4;
use rds_tests::{Process, Signal, TIMEOUT, Traffic, sh, shell, wait_until};
use rds_transport_ib::{Fault, IbTransport, Settings};

use super::node::{Node, builder, passive};
use super::{Device, RXE, SIW, case};

/// `a` has the lower address and does all the dialling.
struct Scene {
    device: Device,
    a: Node,
    b: Node,
}

#[derive(Clone, Copy)]
enum Cause {
    /// `a` meets it as it dials.
    Dialling(Fault),
    /// `b` meets it as it accepts.
    Accepting(Fault),
    /// `a` meets it in place of `b`'s disconnect.
    Disconnecting(Fault),
    /// `a` meets it while it sends.
    Sending(Fault),
    /// `b` meets it while it receives.
    Receiving(Fault),
    /// `a` damages a SEND, and `b` has to notice.
    Damaging(Fault),
    /// Something that brings about the reason, and waits for it.
    Other(fn(&mut Scene, DropReason)),
}
use Cause::*;

/// A cause, and its reason on RoCE and on iWARP. Most that both share are tried on RoCE alone.
const CASES: &[(Cause, DropReason, Option<DropReason>)] = &[
    (Other(reset), UserReset, None),
    (Other(reset_by_peer), IbDisconnectedEvent, Some(IbDisconnectedEvent)),
    (Other(no_answer), IbAddrErr, None),
    (Other(refused), IbConsumerDefinedRej, Some(IbConsumerDefinedRej)),
    (Other(barred), PeerRefused, None),
    (Other(resized), Reconfigured, None),
    (Other(unserved), ConnDestroy, None),
    (Other(state_lost), PeerRestart, Some(PeerRestart)),
    (Other(killed), DaemonRestart, None),
    (Other(address_removed), IbAddrChange, None),
    (Other(device_removed), IbUmmod, None),
    (Other(device_absent), ConnConnectFail, None),
    // From here on this process has the device open, and would hold up its removal.
    (Other(request_while_up), IbReqWhileConnUp, Some(IbReqWhileConnUp)),
    (Other(request_while_connecting), IbReqWhileConnecting, Some(IwReqWhileConnecting)),
    (Other(base_lane_drops), ZeroLaneDown, None),
    (Other(request_before_base_lane), IbBaseConnDown, None),
    (Other(peer_stopped), HbTimeout, None),
    (Other(peer_gone), IbRejectedEvent, Some(IbRejectedEvent)),
    (Other(no_tos), IbSetIbPathFail, None),
    (Dialling(Fault::ResolveRoute), IbResolveRouteFail, None),
    (Dialling(Fault::RouteError), IbRouteErr, None),
    (Dialling(Fault::RouteHangs), ReconnectTimeout, None),
    (Dialling(Fault::Unreachable), IbConnectErr, None),
    (Other(early_flush), IbConnDropRace, None),
    (Dialling(Fault::CreateQp), IbActSetupQpFail, Some(IwActSetupQpFail)),
    (Dialling(Fault::Connect), IbRdmaConnectFail, Some(IwRdmaConnectFail)),
    (Accepting(Fault::CreateQp), IbPasSetupQpFail, Some(IwPasSetupQpFail)),
    (Accepting(Fault::Accept), IbRdmaAcceptFail, Some(IwRdmaAcceptFail)),
    (Disconnecting(Fault::AddrChange), IbAddrChange, None),
    (Disconnecting(Fault::TimewaitExit), IbTimewaitExit, None),
    (Disconnecting(Fault::EstablishedAgain), IbNotConnectingState, None),
    (Disconnecting(Fault::RouteAgain), InvConnState, None),
    (Sending(Fault::PostSend), IbPostSendFail, Some(IbPostSendFail)),
    (Sending(Fault::SendError), IbSendCompErr, Some(IwSendCompErr)),
    (Sending(Fault::QpFatal), IbQpEvent, Some(IwQpEvent)),
    (Receiving(Fault::PostRecv), IbPostRecvFail, Some(IwPostRecvFail)),
    (Receiving(Fault::PostAck), IbSendAckFail, Some(IwSendAckFail)),
    (Receiving(Fault::RecvError), IbRecvCompErr, Some(IwRecvCompErr)),
    (Damaging(Fault::CutHeader), IbHeaderMissing, Some(IwHeaderMissing)),
    (Damaging(Fault::FlipHeader), IbHeaderCorrupted, Some(IwHeaderCorrupted)),
    (Damaging(Fault::CutPayload), IbFragHeaderMismatch, Some(IwFragHeaderMismatch)),
];

/// The reasons that [`provoke_all`] brings about, on one device or the other.
pub fn provoked() -> impl Iterator<Item = DropReason> {
    CASES.iter().flat_map(|&(_, roce, iwarp)| [Some(roce), iwarp]).flatten()
}

pub fn provoke_all(device: Device) {
    sh("ip addr add 10.77.0.3/24 dev eth0; ip addr add 10.77.0.4/24 dev eth0");
    let a = builder(device, v4(1)).set("reconnect.max_delay", "50ms");
    // So few buffers that credits cannot all ride on acknowledgements.
    let b = passive(builder(device, v4(2))).set("rdma.recv_depth", 8);
    let mut scene = Scene { device, a: Node::with_faults(a), b: Node::with_faults(b) };
    let traffic = Traffic::start(&scene.a, &scene.b);
    for &(cause, roce, iwarp) in CASES {
        let Some(reason) = (if device == SIW { iwarp } else { Some(roce) }) else { continue };
        case(reason.name(), || {
            scene.settle();
            provoke(&mut scene, cause, reason);
        });
    }
    case("a request from an unsupported device", || {
        rejected(&scene, Fault::NoDevice, "unsupported device")
    });
    if device == RXE {
        case("a request with no path record", || rejected(&scene, Fault::NoPath, "no path record"));
    }
    traffic.finish();
}

fn provoke(scene: &mut Scene, cause: Cause, reason: DropReason) {
    let Scene { a, b, .. } = &*scene;
    let (faulty, fault, resetting, noticing) = match cause {
        Dialling(fault) => (a, fault, Some(a), a),
        Accepting(fault) => (b, fault, Some(a), b),
        Disconnecting(fault) => (a, fault, Some(b), a),
        Sending(fault) => (a, fault, None, a),
        Receiving(fault) => (b, fault, None, b),
        Damaging(fault) => (a, fault, None, b),
        Other(provoke) => return provoke(scene, reason),
    };
    noticing.expect(reason, || {
        faulty.inject(fault);
        resetting.into_iter().for_each(|node| node.reset_lane(0));
    });
    let told = match fault {
        Fault::SendError | Fault::RecvError => "), vendor error 0x",
        Fault::RouteError | Fault::Unreachable | Fault::AddrChange => "CM event ",
        Fault::CreateQp | Fault::Connect | Fault::Accept | Fault::PostSend => "(os error 5)",
        _ => " ",
    };
    let history = noticing.report().connections.into_iter().flat_map(|lane| lane.history);
    let records: Vec<_> = history.filter(|record| record.code == reason.code()).collect();
    assert!(records.iter().any(|record| record.detail.contains(told)), "{records:?}");
}

impl Scene {
    /// Waits until messages get through again, so that the last case is over at both ends.
    fn settle(&self) {
        // Lane 3 is only ever refused.
        let settled = |lane: &ConnectionReport| lane.state == ConnectionState::Up || lane.tos == 3;
        wait_until("every lane", || {
            let lanes = self.a.report().connections;
            !lanes.is_empty() && lanes.iter().all(settled)
        });
        let before = self.b.received();
        wait_until("more messages", || self.b.received() > before);
    }

    /// Makes `node`'s next attempt hang for as long as `meanwhile` takes.
    fn hang(&self, node: &Node, dial: impl FnOnce(), meanwhile: impl FnOnce()) {
        node.set(&["reconnect.timeout=1h"]);
        node.inject(Fault::RouteHangs);
        dial();
        wait_until("the attempt to hang", || !node.is_pending(Fault::RouteHangs));
        meanwhile();
        node.set(&["reconnect.timeout=3s"]);
    }

    /// A daemon for one case, whose endless redialling ends with it.
    fn bystander(&self, host: u8) -> Node {
        Node::start(builder(self.device, v4(host)))
    }

    /// Dials `node` from the other daemon's address, until it records `reason`.
    fn intrude(&self, node: &Node, tos: u8, reason: DropReason) {
        let mut intruder = IbTransport::new(self.device.kind, Settings::default()).unwrap();
        let local = if node.address() == v4(1) { v4(2) } else { v4(1) };
        let (before, start) = (node.drops(reason), Instant::now());
        intruder.connect(ConnKey { local, remote: node.address(), tos }).unwrap();
        wait_until(reason.name(), || {
            intruder.poll(Time::default() + start.elapsed(), &mut Vec::new());
            node.drops(reason) > before
        });
    }
}

fn reset(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || scene.a.reset_lane(0));
}

fn reset_by_peer(scene: &mut Scene, reason: DropReason) {
    if scene.device == RXE {
        return scene.a.expect(reason, || scene.b.reset_lane(0));
    }
    // On iWARP a send that is under way can fail before the event comes, so this may take more tries.
    let before = scene.a.drops(reason);
    wait_until(reason.name(), || {
        scene.b.reset_lane(0);
        scene.settle();
        scene.a.drops(reason) > before
    });
}

/// Nothing answers ARP on the guest's dummy interface.
fn no_answer(scene: &mut Scene, reason: DropReason) {
    let node = scene.bystander(3);
    sh("ip link set eth0 arp on");
    node.expect(reason, || node.dial(v4(77), 0));
    sh("ip link set eth0 arp off");
}

fn refused(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || scene.b.set(&["peers.allow=10.77.0.2/32"]));
    scene.b.set(&["peers.allow=10.77.0.0/24"]);
}

fn barred(scene: &mut Scene, reason: DropReason) {
    scene.b.expect(reason, || scene.b.set(&["peers.allow=10.77.0.2/32"]));
    scene.b.set(&["peers.allow=10.77.0.0/24"]);
}

fn resized(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || scene.a.set(&["rdma.send_depth=32"]));
}

/// The connection goes with its record, so only an event tells.
fn unserved(scene: &mut Scene, reason: DropReason) {
    let (node, peer) = (scene.bystander(3), scene.bystander(4));
    peer.dial(v4(3), 0);
    node.link(v4(4), 0);
    let mut events = node.control().subscribe().unwrap();
    node.set(&["listen=[]"]);
    wait_until(reason.name(), || {
        let event = events.recv(Some(TIMEOUT)).unwrap().unwrap();
        matches!(event.kind, EventKind::Drop { code, .. } if code == reason.code())
    });
    assert_eq!(node.report().connections, []);
    peer.expect(IbRejectedEvent, || {});
}

fn state_lost(scene: &mut Scene, reason: DropReason) {
    let (node, first) = (scene.bystander(3), scene.bystander(4));
    let socket = node.bind(5000);
    let greet = |peer: &Node| {
        peer.bind(0).send_to(b"hello", (v4(3), 5000)).unwrap();
        assert_eq!(socket.recv_with(|bytes, _| bytes.to_vec()).unwrap(), b"hello");
    };
    greet(&first);
    drop(first);
    node.expect(reason, || greet(&scene.bystander(4)));
}

fn killed(scene: &mut Scene, reason: DropReason) {
    scene.b.kill();
    scene.b.launch();
    assert_eq!(scene.b.drops(reason), 1);
}

/// `a` is stopped, so that it cannot be the first to notice.
fn address_removed(scene: &mut Scene, reason: DropReason) {
    scene.a.signal(Signal::SIGSTOP);
    scene.b.expect(reason, || _ = sh("ip addr del 10.77.0.2/24 dev eth0"));
    sh("ip addr add 10.77.0.2/24 dev eth0");
    scene.a.signal(Signal::SIGCONT);
}

fn request_while_up(scene: &mut Scene, reason: DropReason) {
    scene.intrude(&scene.b, 0, reason);
}

fn request_while_connecting(scene: &mut Scene, reason: DropReason) {
    let Scene { a, b, .. } = &*scene;
    scene.hang(b, || b.dial(v4(1), 1), || b.expect(reason, || a.dial(v4(2), 1)));
    b.link(v4(1), 1);
}

fn base_lane_drops(scene: &mut Scene, reason: DropReason) {
    let a = &scene.a;
    scene.hang(a, || a.dial(v4(2), 2), || a.expect(reason, || a.reset_lane(0)));
    a.link(v4(2), 2);
    let untouched = a.lane(v4(2), 1).unwrap();
    assert_eq!((untouched.state, untouched.drops.get(reason.name())), (ConnectionState::Up, None));
}

fn request_before_base_lane(scene: &mut Scene, reason: DropReason) {
    let a = &scene.a;
    scene.hang(a, || a.reset_lane(0), || scene.intrude(a, 3, reason));
    a.reset_lane(0);
}

/// Lane 0 sets none.
fn no_tos(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || {
        scene.a.inject(Fault::SetTos);
        scene.a.reset_lane(1);
    });
}

/// On a busy machine the flush can be reported before the event comes, so this may take more tries.
fn early_flush(scene: &mut Scene, reason: DropReason) {
    wait_until(reason.name(), || {
        scene.b.inject(Fault::EarlyFlush);
        scene.a.reset_lane(0);
        scene.settle();
        scene.b.drops(reason) > 0
    });
}

fn peer_stopped(scene: &mut Scene, reason: DropReason) {
    scene.a.set(&["heartbeat.interval=200ms", "heartbeat.timeout=1s"]);
    scene.a.expect(reason, || scene.b.signal(Signal::SIGSTOP));
    scene.a.set(&["heartbeat.interval=1s", "heartbeat.timeout=30s"]);
    scene.b.signal(Signal::SIGCONT);
}

fn peer_gone(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || scene.b.stop());
    scene.b.launch();
}

/// `b` is stopped, so that it cannot be the first to notice.
fn device_removed(scene: &mut Scene, reason: DropReason) {
    scene.b.signal(Signal::SIGSTOP);
    let mut removal = None;
    scene.a.expect(reason, || {
        removal = Some(Process::spawn(&mut shell(&scene.device.removal())));
    });
    scene.b.signal(Signal::SIGCONT);
    removal.unwrap().wait().success();
    scene.device.add();
}

fn device_absent(scene: &mut Scene, reason: DropReason) {
    scene.a.expect(reason, || _ = sh(&scene.device.removal()));
    scene.device.add();
}

/// Both ends tell why: the listener itself, and the other from the reject's data.
fn rejected(scene: &Scene, fault: Fault, why: &str) {
    scene.settle();
    scene.b.inject(fault);
    scene.a.reset_lane(0);
    wait_until("the reject", || {
        let told = scene.a.lane(v4(2), 0).unwrap().history;
        told.iter().any(|it| it.reason == IbConsumerDefinedRej.name() && it.detail.contains(why))
    });
    let failure = scene.b.report().listeners[0].last_failure.clone().unwrap();
    assert!(failure.detail.contains(why), "{failure:?}");
}
