//! Clients that read, write and count in one owner's memory, and check all that they see.
//!
//! They use the calls beneath the preload library, so that each operation's status is a record in
//! its socket's ring, as a C program's is.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use rds_client::RdsSocket;
use rds_client::control::Channel;
use rds_client::ipc::rdma::{Action, Attachments, Operation, Report, Results, Sink};
use rds_client::ipc::{Blocking, Endpoint, Item, RecvError};
use rds_client::rdma::{Atomic, Cookie, MAX_TRANSFER, Region, Status};

use crate::{Daemon, TIMEOUT, wait_until};

const CLIENTS: usize = 8;
/// Operations that each client keeps in flight.
const WINDOW: usize = 16;

/// What the clients have done, and have had a status for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Reads and writes.
    pub transfers: u64,
    /// Fetch-and-adds.
    pub additions: u64,
}

#[derive(Default)]
struct Progress {
    transfers: AtomicU64,
    stopping: AtomicBool,
}

/// Takes one operation's bytes.
#[derive(Debug, Default)]
struct Answer(Mutex<Vec<Vec<u8>>>);

impl Sink for Answer {
    fn finish(&self, outcome: Result<&[u8], Status>) {
        self.0.lock().unwrap().push(outcome.unwrap_or_default().to_vec());
    }
}

struct Sent {
    token: u64,
    answer: Arc<Answer>,
    /// What it must bring back, or `None` for the counter's old value.
    expected: Option<Vec<u8>>,
}

struct Client {
    endpoint: Endpoint,
    fd: OwnedFd,
    owner: SocketAddr,
    /// Its own region, and the counter that all share.
    cookies: [Cookie; 2],
    /// What its region holds once all that it has sent is carried out.
    model: Vec<u8>,
    sent: VecDeque<Sent>,
    tokens: u64,
    fetched: Vec<u64>,
    messages: u64,
}

impl Client {
    fn start_one(&mut self, rng: &mut Rng) {
        let len = if rng.u8(..) == 0 { rng.usize(1..=MAX_TRANSFER) } else { rng.usize(1..=8192) };
        let (at, kind) = (rng.usize(..=MAX_TRANSFER - len), rng.u8(..5));
        let bytes = &mut self.model[at..at + len];
        if kind < 2 {
            rng.fill(bytes);
        }
        let parts = [IoSlice::new(bytes)];
        let (cookie, position, action, expected) = match kind {
            0 | 1 => (self.cookies[0], at, Action::Write(&parts), Some(Vec::new())),
            2 | 3 => (self.cookies[0], at, Action::Read(len), Some(bytes.to_vec())),
            _ => (self.cookies[1], 0, Action::Atomic(Atomic::fetch_add(1)), None),
        };
        let (answer, token) = (Arc::new(Answer::default()), self.tokens);
        let (sink, silent): (Arc<dyn Sink>, _) = (answer.clone(), rng.u8(..4) > 0);
        let (position, results, report) = (position as u64, Results::Sink(&sink), Report::Always);
        let operation = [Operation { cookie, position, action, results, silent, report, token }];
        let mut attachments = Attachments::default();
        let service = self.endpoint.running_service().expect("the service has ended");
        attachments.operations = Some((service, &operation));
        let number = self.messages.to_le_bytes();
        let message = [IoSlice::new(if silent { &[] } else { &number })];
        let to = Some(self.owner);
        self.endpoint.send_attached(&self.fd, to, &message, attachments, Blocking::Yes).unwrap();
        (self.tokens, self.messages) = (token + 1, self.messages + u64::from(!silent));
        self.sent.push_back(Sent { token, answer, expected });
    }

    fn status(&self, blocking: Blocking) -> Result<(u64, Status), RecvError> {
        self.endpoint.receive_item(&self.fd, blocking, false, |item| match item {
            Item::Status { token, status } => (token, status),
            other => panic!("{other:?} is no status"),
        })
    }

    /// One connection carries them all, so they end in the order in which they began.
    fn finish_one(&mut self, progress: &Progress) {
        let Sent { token, answer, expected } = self.sent.pop_front().unwrap();
        assert_eq!(self.status(Blocking::Yes).unwrap(), (token, Status::Success));
        // A write's status does not wait for the thread, as it has nothing to copy.
        if expected.as_ref().is_none_or(|bytes| !bytes.is_empty()) {
            let [answer] = &answer.0.lock().unwrap()[..] else { panic!("{token}: not one answer") };
            match &expected {
                Some(expected) => assert!(answer == expected, "operation {token} read wrongly"),
                None => self.fetched.push(u64::from_le_bytes(answer[..].try_into().unwrap())),
            }
        }
        progress.transfers.fetch_add(expected.is_some().into(), Relaxed);
    }

    fn run(mut self, mut rng: Rng, progress: &Progress) -> Self {
        while !progress.stopping.load(Relaxed) {
            self.start_one(&mut rng);
            if self.sent.len() == WINDOW {
                self.finish_one(progress);
            }
        }
        while !self.sent.is_empty() {
            self.finish_one(progress);
        }
        self
    }
}

/// Counts the messages of each client, which must be numbered in order, until told to stop.
fn count_messages(socket: &RdsSocket, clients: &[SocketAddr]) -> Vec<u64> {
    let (mut counts, mut number) = (vec![0; clients.len()], [0; 8]);
    loop {
        let (len, from) = socket.recv_from(&mut number).unwrap();
        let Some(client) = clients.iter().position(|&client| client == from) else { return counts };
        assert_eq!((len, u64::from_le_bytes(number)), (8, counts[client]), "from {from}");
        counts[client] += 1;
    }
}

/// Eight clients at work, until [`Campaign::finish`].
pub struct Campaign {
    owner: Arc<RdsSocket>,
    regions: Vec<Region>,
    counter: Region,
    clients: Vec<JoinHandle<Client>>,
    reader: JoinHandle<Vec<u64>>,
    progress: Arc<Progress>,
}

impl Campaign {
    /// Client `n` is on daemon `n` of `hosts`, which go round.
    #[track_caller]
    pub fn start(owner: &Daemon, hosts: &[&Daemon], rng: &mut Rng) -> Self {
        let (owner, progress) = (Arc::new(owner.bind(0)), Arc::<Progress>::default());
        let register = |len| owner.register(vec![0; len]).unwrap();
        let (counter, regions) = (register(8), Vec::from([MAX_TRANSFER; CLIENTS].map(register)));
        let (mut addresses, mut clients) = (Vec::new(), Vec::new());
        for (region, host) in regions.iter().zip(hosts.iter().cycle()) {
            let (endpoint, fd) = Endpoint::open(Channel::connect(&host.socket()).unwrap()).unwrap();
            addresses.push(endpoint.bind(fd.as_fd(), (host.address(), 0).into(), None).unwrap());
            endpoint.service(fd.as_fd()).unwrap();
            let timeout = TIMEOUT.as_nanos() as u64;
            endpoint.options().receive_timeout.store(timeout, Relaxed);
            let client = Client {
                endpoint,
                fd,
                owner: owner.local_addr().unwrap(),
                cookies: [region.cookie(), counter.cookie()],
                model: vec![0; MAX_TRANSFER],
                sent: VecDeque::new(),
                tokens: 0,
                fetched: Vec::new(),
                messages: 0,
            };
            let (rng, progress) = (rng.fork(), progress.clone());
            clients.push(thread::spawn(move || client.run(rng, &progress)));
        }
        let socket = owner.clone();
        let reader = thread::spawn(move || count_messages(&socket, &addresses));
        Self { owner, regions, counter, clients, reader, progress }
    }

    /// The reads and writes that have ended so far.
    pub fn transfers(&self) -> u64 {
        self.progress.transfers.load(Relaxed)
    }

    /// Waits until this many have.
    #[track_caller]
    pub fn wait_for(&self, transfers: u64) {
        while self.transfers() < transfers {
            let before = self.transfers();
            wait_until("more operations to end", || {
                assert!(!self.clients.iter().any(JoinHandle::is_finished), "a client has failed");
                self.transfers() > before
            });
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Asserts that memory, counter and messages all agree with the statuses.
    #[track_caller]
    pub fn finish(self) -> Totals {
        self.progress.stopping.store(true, Relaxed);
        let clients: Vec<_> = self.clients.into_iter().map(|it| it.join().unwrap()).collect();
        for (client, region) in clients.iter().zip(&self.regions) {
            assert!(client.model == region.to_vec(), "a region has a wrong byte");
            assert!(
                matches!(client.status(Blocking::No), Err(RecvError::Empty)),
                "a status too many"
            );
        }
        // Each addition ran once, so between them they saw every value once.
        let mut fetched: Vec<_> = clients.iter().flat_map(|it| it.fetched.clone()).collect();
        fetched.sort_unstable();
        let additions = fetched.len() as u64;
        assert!(fetched.into_iter().eq(0..additions), "an addition ran twice, or not at all");
        assert_eq!(self.counter.to_vec(), additions.to_ne_bytes());

        self.owner.send_to(b"", self.owner.local_addr().unwrap()).unwrap();
        let sent: Vec<_> = clients.iter().map(|client| client.messages).collect();
        assert_eq!(self.reader.join().unwrap(), sent, "the messages that went with operations");
        Totals { transfers: self.progress.transfers.load(Relaxed), additions }
    }
}
