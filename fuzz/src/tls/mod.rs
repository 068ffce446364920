//! Two hosts that turn TLS on and off, with an intruder on the network between them.

mod cable;
mod host;
mod traffic;

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use rds_proto::ConnKey;
use rds_proto::wire::{Header, MAX_PAYLOAD};

use self::cable::Cable;
use self::host::{Certificate, Host};
use self::traffic::{ADDRESSES, PORT};
use crate::rig::MAX_TURNS;
use crate::{Counters, literal, long_size, size, stream};

/// Fewer than other targets make, as a handshake is slow.
const MAX_MOVES: usize = 60;
/// Long enough for the next slice of handshakes to be due.
const MOMENT: Duration = Duration::from_millis(25);
/// An address that no host lists.
const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 15));

/// Changes of settings, and bytes that are held, changed, replayed and made up.
///
/// A host that requires TLS must never write a payload in the clear. Unless the script has meddled
/// with a link that was allowed to be plain, each message must arrive once, whole and in order, and
/// no other. A new link must not drop one that has TLS.
pub fn tls(data: &[u8]) -> Counters {
    let (cable, script) = (Rc::<RefCell<Cable>>::default(), &mut Unstructured::new(data));
    let hosts = [0, 1].map(|index| Host::new(index, &cable));
    let mut pair = Pair { hosts, cable, long_messages_left: 4, counters: Counters::new() };
    let _ = pair.play(script);
    pair.finish()
}

struct Pair {
    hosts: [Host; 2],
    cable: Rc<RefCell<Cable>>,
    long_messages_left: usize,
    counters: Counters,
}

impl Pair {
    fn play(&mut self, script: &mut Unstructured<'_>) -> Result<()> {
        (0..2).try_for_each(|host| self.change_settings(host, script))?;
        for _ in 0..MAX_MOVES {
            let Ok(&[choice]) = script.bytes(1) else { break };
            let host = usize::from(choice & 1);
            match choice / 2 % 16 {
                0 => self.change_settings(host, script)?,
                1 | 2 => self.intrude(host, script)?,
                3 | 4 => self.meddle(script)?,
                5..=7 => self.step(Duration::from_millis(*script.choose(&[25, 300, 1100, 3100])?)),
                8 if self.long_messages_left > 0 => {
                    self.long_messages_left -= 1;
                    self.hosts[host].send(long_size(script)?.min(MAX_PAYLOAD - 8));
                }
                _ => self.hosts[host].send(size(script)?.min(32 << 10)),
            }
            // Often the next move comes in the middle of a handshake or a record.
            match choice / 32 {
                0..4 => self.settle(),
                rounds => {
                    let most = *script.choose(&[1, 5, 100, 5000, usize::MAX, usize::MAX])?;
                    for _ in 3..rounds {
                        self.cable.borrow_mut().carry(most);
                        self.step(Duration::ZERO);
                    }
                }
            }
        }
        Ok(())
    }

    fn change_settings(&mut self, host: usize, script: &mut Unstructured<'_>) -> Result<()> {
        use Certificate::{Foreign, Good, Renewed, Revoked};
        let choices = [Good, Good, Good, Good, Renewed, Revoked, Foreign].map(Some);
        let certificate = *script.choose(&[&choices[..], &[None]].concat())?;
        self.configure(host, certificate, script.ratio(1, 3)?);
        Ok(())
    }

    fn configure(&mut self, host: usize, certificate: Option<Certificate>, lenient: bool) {
        self.hosts[host].configure(certificate, lenient);
        self.cable.borrow_mut().set_allows_plain(host, lenient || certificate.is_none());
    }

    /// A link from the script, mostly with the other host's address.
    fn intrude(&mut self, host: usize, script: &mut Unstructured<'_>) -> Result<()> {
        self.settle();
        let before = self.hosts[host].drops_if_protected();
        let remote = if script.ratio(1, 4)? { STRANGER } else { ADDRESSES[1 - host] };
        let (bytes, closes) = (self.opening_bytes(script)?, script.arbitrary()?);
        let mut cable = self.cable.borrow_mut();
        let end = cable.dial(None, host, ConnKey { local: ADDRESSES[host], remote, tos: 0 });
        cable.ends[end ^ 1].on_the_way.extend(bytes);
        cable.ends[end].finished = closes;
        drop(cable);
        self.settle();
        if before.is_some() {
            assert_eq!(self.hosts[host].drops_if_protected(), before, "an intruder dropped a link");
            *self.counters.entry("intruded_beside_tls".into()).or_default() += 1;
        }
        Ok(())
    }

    fn opening_bytes(&self, script: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let forged = Header { sequence: 2.into(), ..Header::new(PORT, PORT, 0) };
        let ends = &self.cable.borrow().ends;
        let mut bytes = match script.int_in_range(0..=7)? {
            0 => Vec::new(),
            1 => literal(script)?.to_vec(),
            // A kernel, and an rdsd without TLS.
            2 => forged.bytes().to_vec(),
            3 => [&stream::greeting(0), forged.bytes()].concat(),
            // A hello that never ends.
            4 => [&[22, 3, 1, 64, 0, 1, 0, 255, 255][..], &[0; 16380]].concat().repeat(3),
            _ => script.choose(ends).map_or(Vec::new(), |end| end.recorded.clone()),
        };
        if script.ratio(1, 3)? {
            let at = script.int_in_range(0..=bytes.len())?;
            let patch = literal(script)?;
            bytes.splice(at..bytes.len().min(at + patch.len()), patch.iter().copied());
        }
        Ok(bytes)
    }

    /// Changes, removes or adds bytes on one of the latest links, or cuts it.
    fn meddle(&mut self, script: &mut Unstructured<'_>) -> Result<()> {
        let ends = &mut self.cable.borrow_mut().ends;
        let Some(index) = ends.len().checked_sub(script.int_in_range(1..=4)?) else {
            return Ok(());
        };
        let bytes = &mut ends[index].on_the_way;
        let at = script.int_in_range(0..=bytes.len())?;
        match script.int_in_range(0..=3)? {
            0 => {
                bytes.truncate(at);
                (ends[index].finished, ends[index ^ 1].finished) = (true, true);
                return Ok(());
            }
            1 => drop(bytes.drain(at..bytes.len().min(at + size(script)?))),
            2 => bytes.extend(literal(script)?),
            _ => {
                let mask: u8 = script.arbitrary()?;
                bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= mask);
            }
        }
        ends[index].tainted = true;
        Ok(())
    }

    /// One turn of each engine.
    fn step(&mut self, skip: Duration) {
        self.hosts.iter_mut().for_each(|host| _ = host.engine.step(skip));
    }

    /// Goes on until no byte moves, and checks what has been delivered.
    fn settle(&mut self) {
        self.step(MOMENT);
        let rests = (0..MAX_TURNS).any(|_| {
            let resting = self.hosts.each_mut().map(|host| host.engine.step(Duration::ZERO));
            !self.cable.borrow_mut().carry(usize::MAX) && resting == [true; 2]
        });
        assert!(rests, "the engines never come to rest");
        let is_sound = !self.cable.borrow().is_compromised();
        let [a, b] = &mut self.hosts;
        a.receive(is_sound.then_some(&b.sent));
        b.receive(is_sound.then_some(&a.sent));
    }

    /// Once both have good certificates and the intruder has gone, everything arrives.
    fn finish(mut self) -> Counters {
        self.settle();
        self.hosts.iter_mut().for_each(|host| host.count(&mut self.counters));
        if self.cable.borrow().is_compromised() {
            self.counters.insert("plain_link_compromised".into(), 1);
            return self.counters;
        }
        (0..2).for_each(|host| self.configure(host, Some(Certificate::Good), false));
        let arrives = (1..400).any(|round| {
            // A link that lost bytes waits for them until its heartbeat is overdue.
            self.step(if round % 40 == 0 { Duration::from_secs(120) } else { 4 * MOMENT });
            self.settle();
            let [a, b] = &self.hosts;
            (a.received, b.received) == (b.sent.len(), a.sent.len())
        });
        let state = |host: &mut Host| {
            (host.sent.len(), host.received, host.engine.detailed_report(false).connections)
        };
        assert!(arrives, "some messages never arrive: {:#?}", self.hosts.each_mut().map(state));
        let longest = self.hosts.iter().flat_map(|host| &host.sent).max();
        self.counters.insert("got_1_mib".into(), (longest == Some(&(MAX_PAYLOAD - 8))).into());
        self.counters
    }
}
