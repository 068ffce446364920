//! The TCP transport on real sockets, without a daemon.

use std::io::{IoSlice, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rds_proto::transport::{Event, LinkId, LinkInfo, ListenError, Transport};
use rds_proto::wire::TCP_PORT;
use rds_proto::{ConnKey, DropReason, Time};
use rds_tests::peer::Listener;
use rds_tests::transport_suite::{self, Rig};
use rds_tests::{Netns, address, address_pair, run, wait_until};
use rds_transport_tcp::TcpTransport;
use socket2::SockRef;

fn transport() -> TcpTransport {
    TcpTransport::new(TCP_PORT).unwrap()
}

fn rig() -> Rig<TcpTransport> {
    let (a, b) = address_pair();
    Rig::new(transport, a, b)
}

fn accept(rig: &mut Rig<TcpTransport>) -> LinkId {
    rig.run_until("a request", |rig| !rig.b.incoming.is_empty());
    let (link, _) = rig.b.incoming.remove(0);
    rig.b.transport.accept(link).unwrap();
    link
}

fn dial(to: IpAddr) -> TcpStream {
    TcpStream::connect((to, TCP_PORT)).unwrap()
}

/// A child that another test is starting holds copies of our sockets for a moment, which would
/// keep a closed listener open. So the caller runs again, alone in a process of its own.
pub(crate) fn alone() -> bool {
    let alone = std::env::var_os("RDS_ALONE").is_some();
    if !alone {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.env("RDS_ALONE", "1").args(["--exact", std::thread::current().name().unwrap()]);
        assert!(run(&mut test).contains("1 passed"));
    }
    alone
}

#[test]
fn passes_the_suite_on_ipv4() {
    if alone() {
        let (a, b) = address_pair();
        transport_suite::run(transport, a, b);
    }
}

#[test]
fn passes_the_suite_on_ipv6() {
    let Some(netns) = Netns::new() else { return };
    if alone() {
        netns.sh("ip addr add fd78::1/64 dev lo nodad; ip addr add fd78::2/64 dev lo nodad");
        let [a, b] = ["fd78::1", "fd78::2"].map(|text| text.parse().unwrap());
        netns.enter(|| transport_suite::run(transport, a, b));
    }
}

#[test]
fn data_and_a_fin_waiting_at_accept_are_read() {
    let mut rig = rig();
    dial(rig.b.address).write_all(b"last words").unwrap();
    let link = accept(&mut rig);
    rig.run_until("the end", |rig| rig.b.link(link).read_error.is_some());
    let state = rig.b.link(link);
    assert_eq!(state.received, b"last words");
    assert_eq!(state.read_error.as_ref().unwrap().reason, DropReason::TcpStateClose);
}

#[test]
fn bytes_on_a_dialled_link_are_read_without_a_poll() {
    let (local, remote) = address_pair();
    let (mut transport, listener) = (transport(), Listener::bind(remote));
    let link = transport.connect(ConnKey { local, remote, tos: 0 }).unwrap();
    listener.accept().stream.write_all(b"early").unwrap();
    let mut buffer = [0; 5];
    wait_until("the bytes", || transport.read(link, &mut buffer) == Ok(5));
    assert_eq!(&buffer, b"early");
}

#[test]
fn urgent_data_does_not_stall_reading() {
    let mut rig = rig();
    let mut peer = dial(rig.b.address);
    peer.write_all(b"before").unwrap();
    SockRef::from(&peer).send_out_of_band(b"!").unwrap();
    peer.write_all(b"after").unwrap();
    let link = accept(&mut rig);
    rig.run_until("all of it", |rig| rig.b.link(link).received.ends_with(b"after"));
}

#[test]
fn a_reset_seen_by_a_write_leaves_the_unread_bytes() {
    let mut rig = rig();
    let mut peer = dial(rig.b.address);
    let link = accept(&mut rig);
    peer.write_all(b"unread").unwrap();
    SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
    drop(peer);
    wait_until("the reset", || rig.b.transport.write(link, &[IoSlice::new(b"x")]).is_err());
    rig.run_until("the end", |rig| rig.b.link(link).read_error.is_some());
    let state = rig.b.link(link);
    assert_eq!(state.received, b"unread");
    let failure = state.read_error.as_ref().unwrap();
    assert_eq!(failure.reason, DropReason::TcpSendFail);
    assert!(failure.detail.contains("reset"), "{failure}");
}

#[test]
fn a_half_closed_link_goes_on_reading() {
    let mut rig = rig();
    let mut peer = dial(rig.b.address);
    let link = accept(&mut rig);
    rig.b.link(link).outgoing = b"bye".into();
    rig.run_until("the write", |rig| rig.b.link(link).written == 3);
    rig.b.transport.half_close(link);
    assert_eq!(std::io::read_to_string(&peer).unwrap(), "bye");
    peer.write_all(b"late").unwrap();
    rig.run_until("the answer", |rig| rig.b.link(link).received == b"late");
    assert_eq!(rig.b.transport.in_flight(link), Some(0));
}

#[test]
fn a_sealed_link_acknowledges_nothing_more() {
    let mut rig = rig();
    let (a, b) = rig.establish();
    rig.b.link(b).paused = true;
    rig.a.link(a).outgoing = b"kept".into();
    rig.run_until("the write", |rig| rig.a.link(a).written == 4);
    wait_until("TCP's acknowledgement", || rig.a.transport.in_flight(a) == Some(0));
    rig.b.transport.seal(b);
    rig.a.link(a).outgoing.extend(b"refused");
    rig.b.link(b).paused = false;
    rig.settle();
    assert_eq!(rig.b.link(b).received, b"kept");
    rig.b.close(b);
    rig.run_until("the reset", |rig| rig.a.link(a).failed.is_some());
    assert_eq!(rig.a.transport.in_flight(a), Some(7));
}

#[test]
fn requests_in_the_backlog_outlive_their_listener() {
    let mut rig = rig();
    let mut peer = dial(rig.b.address);
    peer.write_all(b"acknowledged").unwrap();
    rig.b.transport.unlisten(rig.b.address);
    let link = accept(&mut rig);
    rig.run_until("the bytes", |rig| rig.b.link(link).received == b"acknowledged");
}

#[test]
fn more_slices_than_one_call_takes_are_all_written() {
    let mut rig = rig();
    let (a, _) = rig.establish();
    assert_eq!(rig.a.transport.write(a, &[IoSlice::new(b"x"); 1500]), Ok(1024));
    rig.a.link(a).blocked = true;
    rig.run_until("room", |rig| !rig.a.link(a).blocked);
}

#[test]
fn links_name_their_ends() {
    let mut rig = rig();
    let (a, b) = rig.establish();
    let Some(LinkInfo::Tcp { local, remote }) = rig.a.transport.info(a) else { panic!() };
    assert_eq!((local.ip(), remote), (rig.a.address, SocketAddr::new(rig.b.address, TCP_PORT)));
    assert_eq!(rig.b.transport.info(b), Some(LinkInfo::Tcp { local: remote, remote: local }));
}

#[test]
fn failures_name_their_cause() {
    let mut rig = rig();
    let taken = transport().listen(rig.a.address);
    assert!(matches!(&taken, Err(ListenError::Fatal(why)) if why.contains("in use")), "{taken:?}");
    let absent = transport().listen("192.0.2.1".parse().unwrap());
    assert!(matches!(absent, Err(ListenError::Absent(_))), "{absent:?}");

    let link = rig.a.connect(address()).unwrap();
    rig.run_until("the refusal", |rig| rig.a.link(link).failed.is_some());
    let failure = rig.a.link(link).failed.clone().unwrap();
    assert_eq!(failure.reason, DropReason::ConnConnectFail);
    assert!(failure.detail.contains("refused"), "{failure}");
}

#[test]
fn running_out_of_descriptors_pauses_accepting() {
    if !alone() {
        return;
    }
    let (mut transport, local, mut events) = (transport(), address(), Vec::new());
    transport.listen(local).unwrap();
    let _peer = dial(local);
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 3, hard).unwrap();
    let mut now = Time::default();
    wait_until("the failure", || {
        transport.poll(now, &mut events);
        !events.is_empty()
    });
    for _ in 0..3 {
        assert!(transport.prepare_to_sleep());
        assert!(transport.deadline() > Some(now));
        now = transport.deadline().unwrap();
        transport.poll(now, &mut events);
    }
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    transport.poll(transport.deadline().unwrap(), &mut events);
    assert!(
        matches!(events[..], [Event::ListenerFailed { .. }, Event::Incoming { .. }]),
        "{events:?}"
    );
    assert_eq!(transport.deadline(), None);
}

/// Counts the packets that match an nftables expression, from now on.
fn count_packets<'a>(netns: &'a Netns, name: &str, matching: &str) -> impl Fn() -> u64 + use<'a> {
    let chain = format!("chain in {{ type filter hook input priority 0; {matching} counter; }}");
    netns.sh(&format!("nft 'table inet {name} {{ {chain}; }}'"));
    let list = format!("nft list table inet {name}");
    move || {
        let table = netns.sh(&list);
        let mut words = table.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }
}

#[test]
fn a_lane_marks_its_packets_from_the_syn_on() {
    const TOS: u8 = 0x28;
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip addr add fd00::1 dev lo nodad; ip addr add fd00::2 dev lo nodad");
    for (family, ends) in [("ip", ["127.0.0.1", "127.0.0.2"]), ("ip6", ["fd00::1", "fd00::2"])] {
        let marked = format!("{family} dscp {}", TOS >> 2);
        let syns = format!("{marked} tcp dport {TCP_PORT} tcp flags syn");
        let syns = count_packets(&netns, &format!("syns_{family}"), &syns);
        let [local, remote] = ends.map(|end| end.parse().unwrap());
        netns.enter(|| {
            let (mut dialler, listener) = (transport(), Listener::bind(remote));
            for (tos, marked) in [(0, 0), (TOS, 1)] {
                dialler.connect(ConnKey { local, remote, tos }).unwrap();
                listener.accept();
                assert_eq!(syns(), marked, "{family}");
            }
        });
    }
}
