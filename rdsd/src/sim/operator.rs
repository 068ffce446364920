//! An application's part in RDMA operations: a region, the thread that serves it, and a record of
//! the operations that it starts.
//!
//! A region is a counter and then a block for each initiator. A write fills the whole block with its
//! own number, so a read shows which write it saw, and whether it saw only that.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use fastrand::Rng;
use rds_ipc::rdma::{Action, Atomic, Attachments, Buffer, Cookie, Memory, Operation};
use rds_ipc::rdma::{Report, Results, Service, Sink, Status};
use rds_ipc::{Blocking, Endpoint, SendError};

use super::app::{fall_asleep, until_asleep};
use crate::engine::{Engine, SocketNumber};

const WORD: usize = size_of::<u64>();
pub const MAX_INITIATORS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Add,
    /// A write that ends one byte past the region.
    Overrun,
}

#[derive(Debug, Default)]
struct Answer(OnceLock<Vec<u8>>);

impl Sink for Answer {
    fn finish(&self, outcome: Result<&[u8], Status>) {
        self.0.set(outcome.unwrap_or_default().to_vec()).expect("an operation ends once");
    }
}

struct Started {
    kind: Kind,
    answer: Arc<Answer>,
    status: Option<Status>,
}

impl Started {
    fn may_have_run(&self) -> bool {
        self.status != Some(Status::RemoteError)
    }

    fn result(&self) -> Option<&[u8]> {
        let answer = || self.answer.0.get().expect("a status follows its data").as_slice();
        (self.status == Some(Status::Success)).then(answer)
    }
}

pub struct Operator {
    /// Its region's memory.
    pub memory: Buffer,
    pub cookie: Option<Cookie>,
    /// The region that it works on, and its block there.
    pub target: Option<(Cookie, usize)>,
    /// How many faults keep its thread from running.
    pub stops: u32,
    /// Whether messages go with its operations, which then must all succeed.
    pub has_messages: bool,
    block: usize,
    service: Option<Arc<Service>>,
    thread_sleeps: bool,
    started: Vec<Started>,
    rng: Rng,
    next: Kind,
}

/// What the write with this number brings. Number 0 is what a region starts with.
fn block_of(number: usize, len: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().repeat(len / WORD)
}

impl Operator {
    pub fn new(words_in_block: usize, rng: Rng) -> Self {
        let block = words_in_block * WORD;
        Self {
            memory: Buffer::new(vec![0; WORD + MAX_INITIATORS * block]),
            cookie: None,
            target: None,
            stops: 0,
            has_messages: false,
            block,
            service: None,
            thread_sleeps: false,
            started: Vec::new(),
            rng,
            next: Kind::Write,
        }
    }

    /// Makes its service and its region, unless it has them.
    pub fn open(&mut self, engine: &mut Engine, socket: (&Endpoint, &OwnedFd, SocketNumber)) {
        let (endpoint, descriptor, number) = socket;
        if self.service.is_some() {
            return;
        }
        let opened = engine.open_service(number, 0).expect("a socket is free");
        let mut own = Endpoint::from_new_files(&opened.files, None).expect("they are new");
        own.set_futex_wait(|_, _, _| fall_asleep());
        let service = Service::new(own, opened.descriptor, opened.files).expect("they are open");
        self.service = Some(endpoint.add_service(Arc::new(service)).clone());
        let memory = Memory::Buffer(self.memory.clone());
        self.cookie = Some(endpoint.register(descriptor.as_fd(), memory, false, None).unwrap());
    }

    pub fn can_serve(&self) -> bool {
        let is_woken = |service: &Arc<Service>| {
            !self.thread_sleeps || service.endpoint().options().receive_sleeper.load(Relaxed) == 0
        };
        self.stops == 0 && self.service.as_ref().is_some_and(is_woken)
    }

    /// Lets the thread do one job. Returns whether it had one.
    pub fn serve(&mut self) -> bool {
        let Some(service) = &self.service else { return false };
        let turned = until_asleep(|| assert!(service.turn(), "its service was closed"));
        // Its job would be done again, as the sleep has unwound the thread.
        assert_eq!(service.endpoint().options().send_sleeper.load(Relaxed), 0, "no room to answer");
        self.thread_sleeps = turned.is_none();
        turned.is_some()
    }

    /// Sends the next operation. Returns whether `message` has gone with it and must arrive.
    pub fn start(
        &mut self,
        (endpoint, descriptor): (&Endpoint, &OwnedFd),
        to: SocketAddr,
        message: &[u8],
        blocking: Blocking,
    ) -> Result<bool, SendError> {
        let ((cookie, index), kind) = (self.target.expect("it has a target"), self.next);
        let (token, own) = (self.started.len() + 1, WORD + index * self.block);
        let data = block_of(token, self.block);
        let data = [IoSlice::new(&data)];
        let (position, action) = match kind {
            Kind::Read => (own, Action::Read(self.block)),
            Kind::Write => (own, Action::Write(&data)),
            Kind::Add => (0, Action::Atomic(Atomic::fetch_add(1))),
            Kind::Overrun => (WORD + (MAX_INITIATORS - 1) * self.block + 1, Action::Write(&data)),
        };
        let answer = Arc::new(Answer::default());
        let (sink, silent): (Arc<dyn Sink>, _) =
            (answer.clone(), !self.has_messages || token % 3 == 0);
        let (position, token) = (position as u64, token as u64);
        let (results, report) = (Results::Sink(&sink), Report::Always);
        let operation = [Operation { cookie, position, action, results, silent, report, token }];
        let mut attachments = Attachments::default();
        attachments.operations = self.service.as_deref().map(|service| (service, &operation[..]));
        let message = [IoSlice::new(if silent { &[] } else { message })];
        endpoint.send_attached(descriptor, Some(to), &message, attachments, blocking)?;
        self.started.push(Started { kind, answer, status: None });
        self.next = [Kind::Read, Kind::Write, Kind::Add, Kind::Overrun][self.rng.usize(..10) / 3];
        Ok(!silent && kind != Kind::Overrun)
    }

    /// A receive has given a status.
    pub fn take_status(&mut self, token: u64, status: Status) {
        let operation = &mut self.started[token as usize - 1];
        assert_eq!(operation.status.replace(status), None, "{token} has a second status");
        match operation.kind {
            Kind::Overrun => assert_ne!(status, Status::Success),
            _ => assert!(status == Status::Success || !self.has_messages, "{token}: {status:?}"),
        }
        if matches!(operation.kind, Kind::Read | Kind::Add) {
            operation.result();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.started.iter().rev().all(|operation| operation.status.is_some())
    }

    /// Asserts that a block is whole, and from the last of the first `count` operations' writes
    /// that is known to have run, or from a later one that may have.
    fn check_block(&self, block: &[u8], count: usize) {
        let number = u64::from_le_bytes(*block.first_chunk().expect("it has a word")) as usize;
        assert!(block == block_of(number, self.block), "a block is torn");
        let writes = (1..).zip(&self.started[..count]).filter(|(_, it)| it.kind == Kind::Write);
        let mut allowed = vec![0];
        for (number, write) in writes.filter(|(_, write)| write.may_have_run()) {
            allowed.retain(|_| write.status != Some(Status::Success));
            allowed.push(number);
        }
        assert!(allowed.contains(&number), "write {number} was seen, and not one of {allowed:?}");
    }

    /// Checks its reads, and what it has left in the owner's memory. Gives the values that its
    /// additions fetched, and how many more may have run.
    pub fn check(&self, memory: &[u8]) -> (Vec<u64>, usize) {
        let Some((_, index)) = self.target else { return Default::default() };
        self.check_block(&memory[WORD + index * self.block..][..self.block], self.started.len());
        for (before, read) in
            self.started.iter().enumerate().filter(|(_, it)| it.kind == Kind::Read)
        {
            read.result().inspect(|block| self.check_block(block, before));
        }
        let additions = || self.started.iter().filter(|it| it.kind == Kind::Add);
        let word = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().expect("it is a word"));
        let fetched: Vec<_> = additions().filter_map(Started::result).map(word).collect();
        let in_doubt = additions().filter(|it| it.may_have_run()).count() - fetched.len();
        (fetched, in_doubt)
    }
}
