//! Two transports on one thread, driven by the letter of the interface.

use std::collections::{HashMap, HashSet};
use std::io::IoSlice;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_proto::transport::{Event, LinkId, Transport};
use rds_proto::{ConnKey, Failure, Time};

use crate::TIMEOUT;

/// What has happened to one link, and what is still to be written to it.
#[derive(Default)]
pub struct LinkState {
    /// `Established` was seen.
    pub established: bool,
    /// What `Failed` said.
    pub failed: Option<Failure>,
    /// The error that ended reading.
    pub read_error: Option<Failure>,
    /// Everything read.
    pub received: Vec<u8>,
    /// Everything to write.
    pub outgoing: Vec<u8>,
    /// How much of it the transport has taken.
    pub written: usize,
    /// The last write came up short, and `Writable` has not come.
    pub blocked: bool,
    /// Set this to stop reading.
    pub paused: bool,
    readable: bool,
}

/// One transport. It is read only after `Readable`, and written only while it has room, so that
/// a missing event stalls the test.
pub struct End<T> {
    /// The transport.
    pub transport: T,
    /// The address that it listens on.
    pub address: IpAddr,
    /// Its open links.
    pub links: HashMap<LinkId, LinkState>,
    /// Requests that have not been answered.
    pub incoming: Vec<(LinkId, ConnKey)>,
    /// Events that concern no link.
    pub other: Vec<Event>,
    seen: HashSet<LinkId>,
    buffer: Vec<u8>,
    random: fastrand::Rng,
}

impl<T: Transport> End<T> {
    fn new(mut transport: T, address: IpAddr) -> Self {
        transport.listen(address).unwrap();
        Self {
            transport,
            address,
            links: HashMap::new(),
            incoming: Vec::new(),
            other: Vec::new(),
            seen: HashSet::new(),
            buffer: vec![0; 1 << 18],
            random: fastrand::Rng::with_seed(1),
        }
    }

    /// An open link.
    pub fn link(&mut self, link: LinkId) -> &mut LinkState {
        self.links.get_mut(&link).expect("an event or call names a link that is not open")
    }

    /// Dials `remote`.
    pub fn connect(&mut self, remote: IpAddr) -> Result<LinkId, Failure> {
        let link = self.transport.connect(ConnKey { local: self.address, remote, tos: 0 })?;
        self.add(link);
        Ok(link)
    }

    /// Closes a link. Any later event for it fails the test.
    pub fn close(&mut self, link: LinkId) {
        self.transport.close(link);
        self.links.remove(&link);
    }

    fn add(&mut self, link: LinkId) {
        assert!(self.seen.insert(link), "{link:?} was given twice");
        self.links.insert(link, LinkState::default());
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Incoming { link, key } => {
                self.add(link);
                self.incoming.push((link, key));
            }
            Event::Established { link, .. } => {
                assert!(!std::mem::replace(&mut self.link(link).established, true));
            }
            Event::Readable(link) => self.link(link).readable = true,
            Event::Writable(link) => self.link(link).blocked = false,
            Event::Failed { link, failure } => {
                assert!(!failure.detail.is_empty(), "{failure} says nothing more");
                assert_eq!(self.link(link).failed.replace(failure), None, "failed twice");
            }
            other => self.other.push(other),
        }
    }

    /// Returns whether anything happened.
    fn step(&mut self, now: Time) -> bool {
        let mut events = Vec::new();
        self.transport.poll(now, &mut events);
        let mut busy = !events.is_empty();
        events.into_iter().for_each(|event| self.note(event));
        for (&link, state) in &mut self.links {
            // From one byte to the whole buffer, so that every kind of boundary is met.
            let mut size = || {
                let bits = self.random.u32(0..=18);
                self.random.usize(1..=1 << bits)
            };
            let rest = &state.outgoing[state.written..];
            if state.established && state.failed.is_none() && !state.blocked && !rest.is_empty() {
                let offered = &rest[..size().min(rest.len())];
                let (front, back) = offered.split_at(size().min(offered.len()));
                let slices = [IoSlice::new(front), IoSlice::new(back)];
                let taken = self.transport.write(link, &slices).unwrap_or(0);
                state.blocked = taken < offered.len();
                state.written += taken;
                busy = true;
            }
            let worth_reading = state.readable || state.failed.is_some();
            if worth_reading && !state.paused && state.read_error.is_none() {
                let into = &mut self.buffer[..size()];
                match self.transport.read(link, into) {
                    Ok(count) => {
                        state.received.extend(&into[..count]);
                        state.readable = count == into.len();
                    }
                    Err(failure) => state.read_error = Some(failure),
                }
                busy = true;
            }
        }
        busy
    }
}

/// Two listening transports.
pub struct Rig<T> {
    /// The one that dials, unless a case says otherwise.
    pub a: End<T>,
    /// The other.
    pub b: End<T>,
    start: Instant,
}

impl<T: Transport> Rig<T> {
    /// Makes a transport for each address.
    pub fn new(mut make: impl FnMut() -> T, a: IpAddr, b: IpAddr) -> Self {
        Self { a: End::new(make(), a), b: End::new(make(), b), start: Instant::now() }
    }

    /// Drives both until `done`. It sleeps on their descriptors, so a lost wake-up fails.
    #[track_caller]
    pub fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            // A transport with a timer of its own is never quiet for long.
            assert!(start.elapsed() < 2 * TIMEOUT, "waited in vain for: {what}");
            let woken = self.step() || self.sleep(TIMEOUT);
            assert!(woken, "nothing happened for {TIMEOUT:?} while waiting for: {what}");
        }
    }

    /// Drives both until neither has had anything to do for a moment.
    pub fn settle(&mut self) {
        while self.step() || self.sleep(Duration::from_millis(50)) {}
    }

    /// Dials from `a`, and gives the link and the request that `b` sees.
    pub fn request(&mut self) -> (LinkId, LinkId) {
        let dialled = self.a.connect(self.b.address).unwrap();
        self.run_until("a request", |rig| !rig.b.incoming.is_empty());
        let (offered, key) = self.b.incoming.remove(0);
        assert_eq!(key, ConnKey { local: self.b.address, remote: self.a.address, tos: 0 });
        (dialled, offered)
    }

    /// Like [`Rig::request`], and accepts it.
    pub fn establish(&mut self) -> (LinkId, LinkId) {
        let (a, b) = self.request();
        self.b.transport.accept(b).unwrap();
        self.run_until("a link", |rig| rig.a.link(a).established && rig.b.link(b).established);
        (a, b)
    }

    fn now(&self) -> Time {
        Time::default() + self.start.elapsed()
    }

    fn step(&mut self) -> bool {
        let now = self.now();
        self.a.step(now) | self.b.step(now)
    }

    /// Returns whether there is work before `limit` has passed.
    fn sleep(&mut self, limit: Duration) -> bool {
        if !(self.a.transport.prepare_to_sleep() && self.b.transport.prepare_to_sleep()) {
            return true;
        }
        let both = [&self.a.transport, &self.b.transport];
        let due = both.iter().filter_map(|t| t.deadline()).min().map(|at| at - self.now());
        let wait = due.map_or(limit, |due| due.min(limit)) + Duration::from_millis(1);
        let mut descriptors = both.map(|t| PollFd::new(t.descriptor(), PollFlags::POLLIN));
        poll(&mut descriptors, PollTimeout::try_from(wait).unwrap()) != Ok(0) || wait <= limit
    }
}
