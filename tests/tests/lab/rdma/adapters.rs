//! What hosts with adapters have, and software devices lack unless it is arranged.

use std::fs;
use std::io::Read;
use std::net::IpAddr;
use std::os::unix::net::UnixListener;

use rds_client::control::EventKind;
use rds_proto::DropReason::*;
use rds_tests::lab::v4;
use rds_tests::{Daemon, Process, Signal, TIMEOUT, Traffic, sh, shell, wait_for, wait_until};
use rds_transport_ib::Quirk;

use super::node::{Node, builder, passive};
use super::{Device, RXE, Resources, case};

/// Where librdmacm looks for ibacm, the first time that a process resolves a route.
const IBACM_SOCKET: &str = "/run/ibacm.sock";

pub fn every_case(device: Device) {
    if device == RXE {
        case("an ibacm that does not answer", silent_ibacm);
        case("the removal of one device of two", || one_of_two_removed(false));
        case("a removal after a rejected change", removal_after_a_rejected_change);
    }
    let a = Node::with_faults(builder(device, v4(1)));
    let b = Node::start(passive(builder(device, v4(2))));
    case("less inline than was asked for", || less_inline(&a, &b));
    case("a queue pair that is slow to go", || slow_destroy(device, &a, &b));
}

fn deliver(from: &Node, to: &Node, len: usize) {
    let receiver = to.bind(0);
    from.bind(0).send_to(&vec![7; len], receiver.local_addr().unwrap()).unwrap();
    assert_eq!(receiver.recv_with(|bytes, _| bytes.to_vec()).unwrap(), vec![7; len]);
}

fn silent_ibacm() {
    let ibacm = UnixListener::bind(IBACM_SOCKET).unwrap();
    ibacm.set_nonblocking(true).unwrap();
    let a = Node::start(builder(RXE, v4(1)).set("reconnect.timeout", "200ms"));
    a.dial(v4(2), 0);
    let (mut question, _) = wait_for("a connection to ibacm", || ibacm.accept().ok());
    fs::remove_file(IBACM_SOCKET).unwrap();
    question.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert!(question.read(&mut [0; 1024]).unwrap() > 0);

    // The daemon still answers, says what is wrong, and accepts links.
    let lane = wait_for("the report", || {
        a.lane(v4(2), 0).filter(|lane| lane.drops.contains_key(IbResolveRouteFail.name()))
    });
    assert!(lane.history.iter().any(|drop| drop.detail.contains("check ibacm")), "{lane:?}");
    a.set(&["reconnect.timeout=3s"]);
    let b = Node::start(builder(RXE, v4(2)));
    deliver(&b, &a, 10);

    // Without ibacm, librdmacm asks the kernel.
    drop(question);
    a.dial(v4(2), 1);
    a.link(v4(2), 1);
}

/// The device refuses an inline send of more than it granted.
fn less_inline(a: &Node, b: &Node) {
    a.inject(Quirk::LessInline);
    deliver(a, b, 100);
    assert!(!a.is_pending(Quirk::LessInline));
    assert_eq!(a.drops(IbPostSendFail) + a.drops(IbSendAckFail), 0);
}

fn slow_destroy(device: Device, a: &Node, b: &Node) {
    let stall = || {
        a.inject(Quirk::SlowDestroy);
        a.reset_lane(0);
        wait_until("ibv_destroy_qp", || !a.is_pending(Quirk::SlowDestroy));
        deliver(a, b, 10);
    };
    let baseline = Resources::steady(a.id());
    stall();
    assert_ne!(Resources::steady(a.id()).pinned, baseline.pinned, "the buffers went too soon");
    a.inject(Quirk::DestroyEnds);
    wait_until("the buffers to go", || Resources::of(a.id()) == baseline);

    // The device must stay open for the call, and be closed after it.
    stall();
    let mut events = a.control().subscribe().unwrap();
    let removal = Process::spawn(&mut shell(&device.removal()));
    wait_until("the daemon to let go", || {
        let event = events.recv(Some(TIMEOUT)).unwrap().unwrap();
        matches!(event.kind, EventKind::Device { change, .. } if change == "removed")
    });
    a.inject(Quirk::DestroyEnds);
    removal.wait().success();
    device.add();
    deliver(a, b, 10);
}

/// A second soft-RoCE device, on an interface of its own.
struct SecondDevice;

impl SecondDevice {
    const ADDRESSES: [[u8; 4]; 2] = [[10, 77, 1, 1], [10, 77, 1, 2]];

    fn add() -> Self {
        sh("ip link add eth1 up type dummy
            ip addr add 10.77.1.1/24 dev eth1; ip addr add 10.77.1.2/24 dev eth1
            rdma link add rxe1 type rxe netdev eth1");
        Self
    }

    fn remove(self) {
        sh("rdma link delete rxe1 & wait $!; ip link delete eth1");
    }
}

/// A process's descriptors and mappings of devices. A closed device's may point to `/dev/null`.
fn held(process: u32) -> [usize; 2] {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    let of_a_device = |target: &str| target.contains("infiniband") || target == "/dev/null";
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    [
        targets.filter(|it| of_a_device(&it.to_string_lossy())).count(),
        maps.matches("uverbs").count(),
    ]
}

#[track_caller]
fn wait_for_held(process: u32, what: &str, wanted: impl Fn([usize; 2]) -> bool) {
    let mut last = None;
    wait_until(what, || {
        let now = held(process);
        if last.replace(now) != Some(now) {
            println!("descriptors and mappings: {now:?}");
        }
        wanted(now)
    });
}

/// Linux 7's soft-RoCE revokes a removed device's contexts as adapters do, and 6.12's waits for them.
pub fn one_of_two_removed(revokes: bool) {
    let [going, peer] = SecondDevice::ADDRESSES.map(IpAddr::from);
    let mut node = Node::start(builder(RXE, v4(1)).listen(going));
    // It has opened all that it needs once it answers.
    node.report();
    let baseline = held(node.id());
    node.stop();
    let second = SecondDevice::add();
    node.launch();
    let other = Node::start(builder(RXE, peer));
    Traffic::between((&other.socket(), peer), (&node.socket(), going)).finish();
    assert!(held(node.id()) > baseline);
    if revokes {
        // Or it could release everything before the kernel has taken it away.
        node.freeze();
    }
    second.remove();
    node.signal(Signal::SIGCONT);
    wait_for_held(node.id(), &format!("the baseline, {baseline:?}"), |now| now == baseline);
}

/// The change has opened every device by the time that it fails.
fn removal_after_a_rejected_change() {
    let second = SecondDevice::add();
    let node = Node::start(Daemon::builder().listen(v4(1)));
    let absent = r#"listen=["10.77.0.1", { address = "10.77.0.99", transport = "ib" }]"#;
    let error = node.try_set(&[absent]).unwrap_err();
    assert!(error.contains("no interface of this host has it"), "{error}");
    let before = held(node.id());
    second.remove();
    wait_for_held(node.id(), "the device's release", |now| now[0] < before[0]);
}
