//! What someone on the path sees.

use std::fs;
use std::process::Command;

use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Netns, Process, Signal, address_pair, skip, wait_until};

use super::{connections, dial};
use crate::support::{address_of, receive};

const SECRET: &[u8] = b"the payload, in clear ";
const LAST_PACKET: &[u8] = b"the end of the capture";

/// Sends on two lanes and two paths, both ways, and says whether a capture has any of the payload.
fn is_payload_visible(netns: &Netns, [a, b]: &[Daemon; 2]) -> bool {
    let file = a.folder().join("link.pcap");
    let mut tcpdump = netns.command("tcpdump");
    tcpdump.args(["-Z", "root", "-i", "lo", "-U", "--immediate-mode", "-B", "65536", "-w"]);
    let mut tcpdump = Process::spawn(tcpdump.arg(&file));
    tcpdump.wait_for_output("listening on");
    let mut sent = 0;
    for (from, to) in [(b, a), (a, b)] {
        let reader = to.bind(0);
        for (port, tos) in [(4000, 0), (4001, 0), (4002, 8), (4003, 8)] {
            let sender = from.bind(port);
            sender.set_tos(tos).unwrap();
            for message in [SECRET.to_vec(), SECRET.repeat(4000)] {
                sender.send_to(&message, address_of(&reader)).unwrap();
                assert!(receive(&reader) == message);
                sent += message.len();
            }
        }
    }
    let contains =
        |text: &[u8]| fs::read(&file).unwrap().windows(text.len()).any(|part| part == text);
    netns.enter(|| {
        std::io::Write::write_all(&mut dial(rds_tests::address(), a), LAST_PACKET).unwrap()
    });
    wait_until("the capture to catch up", || contains(LAST_PACKET));
    tcpdump.signal(Signal::SIGINT);
    assert!(tcpdump.wait().stderr.contains("\n0 packets dropped"));
    assert!(fs::metadata(&file).unwrap().len() > sent as u64);
    contains(SECRET)
}

#[test]
fn no_lane_or_path_shows_its_payload_even_between_peers_that_may_be_plain() {
    if Command::new("tcpdump").arg("--version").output().is_err() {
        return skip("needs tcpdump");
    }
    let Some(netns) = Netns::new() else { return };
    let builder = || Daemon::builder().netns(&netns).set("tcp.paths", 2);
    let addresses = || <[_; 2]>::from(address_pair());
    assert!(is_payload_visible(&netns, &addresses().map(|ip| builder().listen(ip).start())));

    let authority = Authority::new("capture");
    let (all, none) = ("127.0.0.0/8", "[]");
    for listed in [[none, none], [all, all], [all, none], [none, all]] {
        let addresses = addresses();
        let pair = [0, 1].map(|n| {
            authority.start(builder().set("tls.plaintext_peers", listed[n]), addresses[n])
        });
        assert!(!is_payload_visible(&netns, &pair), "{listed:?}");
        let up: Vec<_> = connections(&pair[0]).into_iter().filter(|c| c.link.is_some()).collect();
        assert!(up.iter().any(|c| c.tos == 8) && up.iter().any(|c| c.details.path == 1), "{up:?}");
        let subject = format!("CN={}", addresses[1]);
        assert!(up.iter().all(|c| c.details.tls.as_ref().unwrap().peer.subject == subject));
    }
}
