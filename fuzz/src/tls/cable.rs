//! Links between two hosts, whose bytes the script can hold, change and add to.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{IoSlice, Read};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use rds_proto::transport::{Event, Greeting, LinkId, LinkInfo, ListenError, Transport};
use rds_proto::{ConnKey, DropReason, Failure, Time};

use super::traffic::{ADDRESSES, shows_a_payload};

/// The bytes that one direction holds. It is less than a long message, so writes come up short.
const CAPACITY: usize = 200_000;
/// How much of the start of each direction is kept for replays. A handshake fits.
const RECORDED: usize = 4096;
/// The first byte of a TLS hello.
const HELLO: u8 = 22;

/// One end of a link, with the bytes that are for it.
#[derive(Default)]
pub struct End {
    /// `None` is the script's.
    host: Option<usize>,
    pub on_the_way: VecDeque<u8>,
    arrived: VecDeque<u8>,
    /// The first bytes that have arrived.
    pub recorded: Vec<u8>,
    /// The script has made up or changed some of its bytes.
    pub tainted: bool,
    /// At some time in its life, its host would have taken it without TLS.
    may_be_plain: bool,
    /// Its host is owed `Writable`.
    blocked: bool,
    /// Its host writes no more.
    pub finished: bool,
    closed: bool,
    /// Its host has been told that the other end has finished.
    failed: bool,
}

/// The ends of a link are neighbours, so `index ^ 1` is the other one. None is ever removed.
#[derive(Default)]
pub struct Cable {
    pub ends: Vec<End>,
    events: [Vec<Event>; 2],
    allows_plain: [bool; 2],
}

fn failure() -> Failure {
    DropReason::TcpStateClose.with("by the other end")
}

impl Cable {
    /// Returns the end that dialled. `key` is as the host `to` sees it.
    pub fn dial(&mut self, from: Option<usize>, to: usize, key: ConnKey) -> usize {
        let index = self.ends.len();
        for host in [from, Some(to)] {
            let may_be_plain = host.is_some_and(|host| self.allows_plain[host]);
            self.ends.push(End { host, may_be_plain, tainted: from.is_none(), ..End::default() });
        }
        self.raise(index, |link| Event::Established { link, greeting: Greeting::Unknown });
        self.raise(index + 1, |link| Event::Incoming { link, key });
        index
    }

    fn raise(&mut self, index: usize, event: impl FnOnce(LinkId) -> Event) {
        if let End { host: Some(host), closed: false, .. } = self.ends[index] {
            self.events[host].push(event(LinkId(index as u64)));
        }
    }

    pub fn set_allows_plain(&mut self, host: usize, allowed: bool) {
        self.allows_plain[host] = allowed;
        let open = self.ends.iter_mut().filter(|end| end.host == Some(host) && !end.closed);
        open.for_each(|end| end.may_be_plain |= allowed);
    }

    /// Whether the script has had a hand in a link that nothing protects.
    pub fn is_compromised(&self) -> bool {
        let is_plain = |end: &End| end.may_be_plain && end.recorded.first() != Some(&HELLO);
        self.ends.iter().any(|end| end.tainted && is_plain(end))
    }

    /// Lets up to `most` bytes arrive at each end, and then any close. Returns whether anything did.
    pub fn carry(&mut self, most: usize) -> bool {
        let mut moved = false;
        for index in 0..self.ends.len() {
            let is_over = self.ends[index ^ 1].finished;
            let end = &mut self.ends[index];
            let count = most.min(end.on_the_way.len());
            let kept = count.min(RECORDED - end.recorded.len());
            end.recorded.extend(end.on_the_way.range(..kept));
            let rest = end.on_the_way.split_off(count);
            end.arrived.append(&mut std::mem::replace(&mut end.on_the_way, rest));
            let fails = is_over && end.on_the_way.is_empty() && !end.failed;
            end.failed |= fails;
            if count > 0 || fails {
                moved = true;
                self.raise(index, Event::Readable);
            }
            if fails {
                self.raise(index, |link| Event::Failed { link, failure: failure() });
            }
        }
        moved
    }
}

/// One host's view of the cable.
pub struct Port(pub usize, pub Rc<RefCell<Cable>>);

impl Transport for Port {
    fn listen(&mut self, _: IpAddr) -> Result<(), ListenError> {
        Ok(())
    }

    fn unlisten(&mut self, _: IpAddr) {}

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        if !ADDRESSES.contains(&key.remote) {
            return Err(DropReason::TcpStateClose.with("nothing answers there"));
        }
        let seen = ConnKey { local: key.remote, remote: key.local, tos: 0 };
        Ok(LinkId(self.1.borrow_mut().dial(Some(self.0), 1 - self.0, seen) as u64))
    }

    fn accept(&mut self, link: LinkId) -> Result<(), Failure> {
        let (mut cable, index) = (self.1.borrow_mut(), link.0 as usize);
        cable.raise(index, |link| Event::Established { link, greeting: Greeting::Unknown });
        cable.raise(index, Event::Readable);
        if cable.ends[index].failed {
            cable.raise(index, |link| Event::Failed { link, failure: failure() });
        }
        Ok(())
    }

    fn write(&mut self, link: LinkId, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        let (mut cable, index) = (self.1.borrow_mut(), link.0 as usize);
        if cable.ends[index].finished {
            return Err(failure());
        }
        let may_be_plain = cable.ends[index].may_be_plain;
        let other = &mut cable.ends[index ^ 1];
        let room = CAPACITY.saturating_sub(other.on_the_way.len() + other.arrived.len());
        let mut taken = 0;
        for slice in slices {
            let part = &slice[..slice.len().min(room - taken)];
            assert!(may_be_plain || !shows_a_payload(part), "a payload was sent without TLS");
            other.on_the_way.extend(part);
            taken += part.len();
        }
        cable.ends[index].blocked |= taken == room;
        Ok(taken)
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        let (mut cable, index) = (self.1.borrow_mut(), link.0 as usize);
        let end = &mut cable.ends[index];
        if end.failed && end.arrived.is_empty() {
            return Err(failure());
        }
        end.arrived.make_contiguous();
        let count = end.arrived.read(into).expect("memory can be read");
        if count > 0 && std::mem::take(&mut cable.ends[index ^ 1].blocked) {
            cable.raise(index ^ 1, Event::Writable);
        }
        Ok(count)
    }

    fn half_close(&mut self, link: LinkId) {
        self.1.borrow_mut().ends[link.0 as usize].finished = true;
    }

    fn close(&mut self, link: LinkId) {
        let end = &mut self.1.borrow_mut().ends[link.0 as usize];
        (end.finished, end.closed) = (true, true);
    }

    fn info(&self, _: LinkId) -> Option<LinkInfo> {
        None
    }

    fn poll(&mut self, _: Time, events: &mut Vec<Event>) {
        let Cable { ends, events: waiting, .. } = &mut *self.1.borrow_mut();
        events.extend(waiting[self.0].drain(..).filter(|event| match event {
            Event::Readable(link)
            | Event::Writable(link)
            | Event::Established { link, .. }
            | Event::Failed { link, .. } => !ends[link.0 as usize].closed,
            _ => true,
        }));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.1.borrow().events[self.0].is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("an engine that is stepped watches no transport")
    }
}
