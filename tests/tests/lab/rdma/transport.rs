//! The RDMA transport without a daemon: two of them in one guest.

use std::io::IoSlice;
use std::net::IpAddr;
use std::process::{self, Command};
use std::time::Instant;
use std::{env, thread};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, setrlimit};
use rds_proto::transport::{Event, LinkId, LinkInfo, ListenError, RdmaInfo, Transport};
use rds_proto::{ConnKey, DropReason};
use rds_tests::lab::{Lab, v4, v6};
use rds_tests::transport_suite::{self, End, frames};
use rds_tests::{Process, TIMEOUT, run, scale, sh, shell};
use rds_transport_ib::{IbTransport, Settings};

use super::{Device, RXE, Resources, SIW, both_hosts, case};

type Rig = transport_suite::Rig<IbTransport>;

const LIMITED: &str = "RDS_LIMITED";
const LEAST: Settings = Settings { send_depth: 8, recv_depth: 8, fragment_size: 4096 };

fn transport(device: Device) -> IbTransport {
    IbTransport::new(device.kind, Settings::default()).unwrap()
}

fn rig(device: Device) -> Rig {
    Rig::new(|| transport(device), v4(1), v4(2))
}

fn info(end: &End<IbTransport>, link: LinkId) -> RdmaInfo {
    let Some(LinkInfo::Rdma(info)) = end.transport.info(link) else { panic!("no description") };
    info
}

fn exchange(rig: &mut Rig, (a, b): (LinkId, LinkId), sizes: &[usize]) {
    let bytes = frames(a.0, sizes.iter().copied());
    (rig.a.link(a).outgoing, rig.b.link(b).outgoing) = (bytes.clone(), bytes.clone());
    rig.run_until("every byte", |rig| {
        let ends = [rig.a.link(a), rig.b.link(b)];
        assert_eq!([&ends[0].failed, &ends[1].failed], [&None, &None]);
        ends.iter().all(|end| end.received.len() >= bytes.len())
    });
    assert!(rig.a.link(a).received == bytes && rig.b.link(b).received == bytes);
}

fn close(rig: &mut Rig, (a, b): (LinkId, LinkId)) {
    rig.a.close(a);
    rig.b.close(b);
}

fn absent(transport: &mut IbTransport, address: IpAddr) -> String {
    match transport.listen(address) {
        Err(ListenError::Absent(why)) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn on_roce() {
    Lab::new().guest(|| every_case(RXE, SIW));
}

#[test]
fn on_iwarp() {
    Lab::new().guest(|| every_case(SIW, RXE));
}

fn every_case(device: Device, other: Device) {
    if env::var_os(LIMITED).is_some() {
        return locked_memory(device);
    }
    let (a, b) = both_hosts();
    case("a device that comes late", || late_device(device, other));
    case("removal and return", || removal_and_return(device));
    case("the suite", || transport_suite::run(|| transport(device), a, b));
    case("IPv6 and a lane", || ipv6_and_a_lane(device));
    case("unequal settings", || unequal_settings(device));
    case("a sleeper wakes", || a_sleeper_wakes(device));
    case("many links", || many_links(device));
    // On RoCE, the blackhole in the test against Linux does this.
    if device == SIW {
        case("drops with work posted", || drops_with_work_posted(device));
    } else {
        case("a reject without data", || reject_without_data(device));
    }
    case("failure reports", || failure_reports(device));
    case("a silent peer", || a_silent_peer(device));
    case("locked memory", again_under_the_limit);
    case("reconnects", || reconnects(device));
}

fn late_device(device: Device, other: Device) {
    let mut late = transport(device);
    assert!(absent(&mut late, v4(1)).contains("this host has no"));
    let key = ConnKey { local: v4(1), remote: v4(2), tos: 0 };
    assert_eq!(late.connect(key).unwrap_err().reason, DropReason::ConnConnectFail);

    other.add();
    let why = absent(&mut late, v4(1));
    assert!(why.contains(&other.name()), "{why}");
    let mut removal = Process::spawn(&mut shell(&other.removal()));
    let start = Instant::now();
    rds_tests::wait_until("the other device's removal", || {
        late.poll(rds_proto::Time::default() + start.elapsed(), &mut Vec::new());
        !removal.is_running()
    });

    device.add();
    late.listen(v4(1)).unwrap();
    assert!(absent(&mut late, v4(9)).contains("no interface"));
    assert!(matches!(late.listen("127.0.0.1".parse().unwrap()), Err(ListenError::Fatal(_))));
    let taken = transport(device).listen(v4(1));
    assert!(
        matches!(&taken, Err(ListenError::Fatal(why)) if why.contains("18634 is taken")),
        "{taken:?}"
    );
}

fn ipv6_and_a_lane(device: Device) {
    let mut rig = Rig::new(|| transport(device), v6(1), v6(2));
    let key = ConnKey { local: v6(1), remote: v6(2), tos: 43 };
    let a = rig.a.transport.connect(key).unwrap();
    rig.a.links.insert(a, Default::default());
    rig.run_until("a request", |rig| !rig.b.incoming.is_empty());
    let (b, seen) = rig.b.incoming[0];
    assert_eq!(seen, key.reversed());
    rig.b.transport.accept(b).unwrap();
    exchange(&mut rig, (a, b), &[0, 100_000]);
    let (a, b) = (info(&rig.a, a), info(&rig.b, b));
    assert_eq!((a.device, &*a.version, a.credits), (device.name(), "4.1", true));
    if device == RXE {
        assert_eq!((a.local_qp, a.remote_qp), (b.remote_qp, b.local_qp));
        assert_eq!([a.service_level, b.service_level], [43 & 0xf; 2]);
        assert_eq!((&*a.local_gid, &*a.remote_gid), ("fd77::1", "fd77::2"));
    }
}

fn unequal_settings(device: Device) {
    let mut rig = rig(device);
    let before = rig.establish();
    let most = Settings { send_depth: 300, recv_depth: 300, fragment_size: 65536 };
    for (at_a, at_b) in [(LEAST, most), (most, LEAST)] {
        rig.a.transport.check_settings(at_a).unwrap();
        rig.a.transport.set_settings(at_a).unwrap();
        rig.b.transport.set_settings(at_b).unwrap();
        let (a, b) = rig.establish();
        exchange(&mut rig, (a, b), &[200_000, 1]);
        for (info, wanted) in [(info(&rig.a, a), at_a), (info(&rig.b, b), at_b)] {
            assert_eq!((info.fragment_size, info.recv_depth), (4096, wanted.recv_depth));
        }
        close(&mut rig, (a, b));
    }
    assert_eq!(info(&rig.a, before.0).fragment_size, Settings::default().fragment_size);
}

/// The suite's driver also wakes at the transport's deadline, which would hide a lost wake-up.
fn a_sleeper_wakes(device: Device) {
    let mut rig = rig(device);
    let (a, b) = rig.establish();
    for round in 1..=10 {
        while !rig.b.transport.prepare_to_sleep() {
            rig.settle();
        }
        assert_eq!(rig.a.transport.write(a, &[IoSlice::new(&frames(1, [2]))]), Ok(50));
        let mut descriptor = [PollFd::new(rig.b.transport.descriptor(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut descriptor, 60_000_u16), Ok(1));
        rig.run_until("the frame", |rig| rig.b.link(b).received.len() == round * 50);
    }
}

/// More than the first completion queue holds.
fn many_links(device: Device) {
    let mut rig = rig(device);
    let queues = || sh("rdma resource show cq").lines().count();
    let before = queues();
    for end in [&mut rig.a, &mut rig.b] {
        end.transport.set_settings(Settings { recv_depth: 512, ..LEAST }).unwrap();
    }
    let links: Vec<_> = (0..8).map(|_| rig.establish()).collect();
    assert_eq!(queues(), before + 2);
    for links in links {
        exchange(&mut rig, links, &[5000]);
        close(&mut rig, links);
    }
    rig.run_until("the spare queues to go", |_| queues() == before);
}

/// Each link is closed with its send ring full and none of its completions taken. Those stay in the
/// queue that the next link and a bystander use, and must free or fill no buffer of theirs.
fn drops_with_work_posted(device: Device) {
    let mut rig = rig(device);
    let (steady, steady_b) = rig.establish();
    let Settings { send_depth, fragment_size, .. } = Settings::default();
    let ring = (send_depth * fragment_size) as usize;
    // More rounds than the completion queue has room for, unless the room is given back.
    for round in 0..12 {
        let (a, b) = rig.establish();
        exchange(&mut rig, (a, b), &[10]);
        let (start, sent) = (rig.b.link(b).received.len(), frames(round, [ring / 2; 3]));
        let taken = rig.a.transport.write(a, &[IoSlice::new(&sent)]).unwrap();
        assert!((ring / 2..=ring).contains(&taken), "{taken}");
        assert_eq!(rig.a.transport.write(a, &[IoSlice::new(&sent[taken..])]), Ok(0));
        rig.a.close(a);
        let beside = frames(!round, [50_000]);
        rig.a.link(steady).outgoing.extend(beside);
        rig.run_until("the end", |rig| rig.b.link(b).read_error.is_some());
        assert!(sent[..taken].starts_with(&rig.b.link(b).received[start..]));
        rig.b.close(b);
    }
    let wanted = rig.a.link(steady).outgoing.clone();
    rig.run_until("the bystander", |rig| rig.b.link(steady_b).received.len() >= wanted.len());
    assert!(rig.b.link(steady_b).received == wanted);
}

fn failure_reports(device: Device) {
    let mut rig = rig(device);
    let failure = |rig: &mut Rig, link| {
        rig.run_until("a failure", |rig| rig.a.link(link).failed.is_some());
        rig.a.link(link).failed.clone().unwrap()
    };
    let (a, b) = rig.request();
    rig.b.close(b);
    let refused = failure(&mut rig, a);
    assert_eq!(refused.reason, DropReason::IbConsumerDefinedRej, "{refused}");
    assert!(refused.detail.contains("REJECTED") && refused.detail.contains("rdsd says \"declined"));

    let (a, b) = rig.establish();
    rig.b.close(b);
    assert_eq!(failure(&mut rig, a).reason, DropReason::IbDisconnectedEvent);

    // rping's request has no private data.
    let _stranger =
        Process::spawn(Command::new("rping").args(["-c", "-a", "10.77.0.2", "-p", "18634"]));
    let report = |event: &Event| match event {
        Event::ListenerFailed { local, remote: Some(_), failure } => {
            Some((*local, failure.clone()))
        }
        _ => None,
    };
    rig.run_until("the listener's report", |rig| rig.b.other.iter().any(|e| report(e).is_some()));
    let (local, stray) = rig.b.other.iter().find_map(report).unwrap();
    assert!(local == v4(2) && stray.detail.starts_with("rejected a request"), "{stray}");
    assert!(rig.b.incoming.is_empty());

    rig.a.transport.unlisten(v4(1));
    rig.b.transport.unlisten(v4(2));
    let a = rig.a.connect(v4(2)).unwrap();
    let closed = failure(&mut rig, a);
    assert_eq!(closed.reason, DropReason::IbRejectedEvent, "{closed}");
    let cause = if device == RXE { "reject reason 8" } else { "Connection refused" };
    assert!(closed.detail.contains(cause), "{closed}");
}

/// The CM's reject for an address that nobody listens on is just like that of a kernel which speaks
/// only version 3.1.
fn reject_without_data(device: Device) {
    let mut rig = rig(device);
    rig.b.transport.unlisten(v4(2));
    for version in ["4.1", "3.1", "4.1"] {
        let link = rig.a.connect(v4(2)).unwrap();
        rig.run_until("the reject", |rig| rig.a.link(link).failed.is_some());
        let failure = rig.a.link(link).failed.clone().unwrap();
        let wanted =
            format!("version {version}, reject reason 28 (consumer defined), reject data: none");
        assert!(failure.detail.ends_with(&wanted), "{failure}");
    }
    rig.b.transport.listen(v4(2)).unwrap();
    let (a, b) = rig.establish();
    assert_eq!([info(&rig.a, a).version, info(&rig.b, b).version], ["4.1"; 2]);
}

/// Neither dialling nor giving up may wait for a peer that is cut off or does not answer. If they
/// did, it would be for seconds at least, and the rounds below would run out of patience.
fn a_silent_peer(device: Device) {
    let mut rig = rig(device);
    let links = rig.establish();
    let baseline = Resources::of(process::id());
    sh("ip neigh add 10.77.0.9 lladdr 52:54:00:00:00:09 dev eth0");
    let start = Instant::now();
    let mut unanswered = Vec::new();
    for _ in 0..8 {
        let cut_off = rig.a.connect(v4(9)).unwrap();
        let (ignored, request) = rig.request();
        rig.settle();
        assert_eq!(rig.a.link(cut_off).failed, None);
        rig.a.close(cut_off);
        rig.a.close(ignored);
        unanswered.push(request);
        assert!(start.elapsed() < TIMEOUT);
    }
    exchange(&mut rig, links, &[10]);
    unanswered.into_iter().for_each(|request| rig.b.close(request));
    rig.run_until("the attempts to be released", |_| Resources::of(process::id()) == baseline);
}

/// Root may lock any amount, and a process cannot change its rights once it has used a device.
fn again_under_the_limit() {
    let mut test = Command::new("setpriv");
    test.arg("--bounding-set=-ipc_lock").arg(env::current_exe().unwrap()).env(LIMITED, "1");
    assert!(run(test.args(["--exact", thread::current().name().unwrap()])).contains("1 passed"));
}

fn locked_memory(device: Device) {
    let limit = |kib: u64| setrlimit(Resource::RLIMIT_MEMLOCK, kib << 10, 8 << 20).unwrap();
    let mut rig = rig(device);
    limit(1024);
    let refused = rig.a.transport.check_settings(Settings::default()).unwrap_err().to_string();
    assert!(
        refused.starts_with("rdma.recv_depth = 128: ") && refused.contains("1024 KiB"),
        "{refused}"
    );
    let links = rig.establish();
    exchange(&mut rig, links, &[300_000]);
    let shrunk = info(&rig.a, links.0);
    assert!(shrunk.recv_depth < 128 && shrunk.limited_by.unwrap().contains("RLIMIT_MEMLOCK"));
    close(&mut rig, links);

    limit(32);
    let a = rig.a.connect(v4(2)).unwrap();
    rig.run_until("a failure", |rig| rig.a.link(a).failed.is_some());
    let failure = rig.a.link(a).failed.clone().unwrap();
    assert!(failure.reason.name().ends_with("act_setup_qp_fail"), "{failure}");
    assert!(failure.detail.contains("locked-memory limit is 32 KiB"), "{failure}");
}

fn reconnects(device: Device) {
    let mut rig = rig(device);
    let baseline = Resources::of(process::id());
    let held = rig.establish();
    assert_ne!(Resources::of(process::id()), baseline);
    close(&mut rig, held);
    for end in [&mut rig.a, &mut rig.b] {
        end.transport.set_settings(LEAST).unwrap();
    }
    for round in 0..scale("RDS_RECONNECTS", 25) {
        let links = rig.establish();
        exchange(&mut rig, links, &[100]);
        close(&mut rig, links);
        // In turn: refused by the peer, unheard, and abandoned.
        let a = if round % 3 == 1 {
            rig.b.transport.unlisten(v4(2));
            rig.a.connect(v4(2)).unwrap()
        } else {
            let (a, b) = rig.request();
            if round % 3 == 2 {
                close(&mut rig, (a, b));
                continue;
            }
            rig.b.close(b);
            a
        };
        rig.run_until("the failure", |rig| rig.a.link(a).failed.is_some());
        rig.a.close(a);
        rig.b.transport.listen(v4(2)).unwrap();
    }
    rig.run_until("the baseline", |_| Resources::of(process::id()) == baseline);
}

fn removal_and_return(device: Device) {
    let mut rig = rig(device);
    let told = |end: &End<IbTransport>, what: &str| {
        end.other.contains(&Event::Device { name: device.name(), change: what.into() })
    };
    for _ in 0..2 {
        let (a, b) = rig.establish();
        exchange(&mut rig, (a, b), &[10]);
        rig.b.link(b).paused = true;
        rig.a.link(a).outgoing.extend(frames(1, [1000]));
        rig.settle();
        (rig.a.other, rig.b.other) = Default::default();

        let mut removal = Process::spawn(&mut shell(&device.removal()));
        rig.run_until("the removal", |rig| {
            !removal.is_running() && told(&rig.a, "removed") && told(&rig.b, "removed")
        });
        removal.wait().success();
        let reasons = [rig.a.link(a), rig.b.link(b)].map(|end| end.failed.clone().unwrap().reason);
        assert!(reasons.contains(&DropReason::IbUmmod), "{reasons:?}");
        rig.b.link(b).paused = false;
        rig.run_until("the end", |rig| rig.b.link(b).read_error.is_some());
        assert!(rig.b.link(b).received == rig.a.link(a).outgoing, "what arrived can be read");
        close(&mut rig, (a, b));
        assert!(rig.a.connect(v4(2)).is_err());

        device.add();
        rig.run_until("the return", |rig| told(&rig.a, "added") && told(&rig.b, "added"));
    }
    let links = rig.establish();
    exchange(&mut rig, links, &[10]);
}
