//! An application's regions, its operations, and the thread's work, which the script schedules.

use std::fs::File;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arbitrary::{Result, Unstructured};
use rds_ipc::rdma::{Action, Atomic, Attachments, Buffer, Cookie, Memory, Operation};
use rds_ipc::rdma::{Report, Results, Service, Sink, Status};
use rds_ipc::shm::signal;
use rds_ipc::{Blocking, Endpoint};
use rdsd::engine::{Engine, SocketNumber};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use crate::observer::payload;

/// Jobs in one go.
const TURNS: usize = 8;

/// Checks that an operation ends once, with as many bytes as it asked for.
#[derive(Debug)]
struct Expected {
    len: usize,
    has_ended: AtomicBool,
}

impl Sink for Expected {
    fn finish(&self, outcome: std::result::Result<&[u8], Status>) {
        assert!(!self.has_ended.swap(true, Relaxed), "an operation ended twice");
        assert!(outcome.is_err() || outcome.is_ok_and(|bytes| bytes.len() == self.len));
    }
}

pub struct Operator {
    pub regions: Vec<(Cookie, Buffer)>,
    /// What its thread writes.
    pub file: File,
    descriptor: OwnedFd,
    service: Arc<Service>,
}

impl Operator {
    pub fn open(engine: &mut Engine, socket: SocketNumber, endpoint: &Endpoint) -> Option<Self> {
        let opened = engine.open_service(socket, 0).ok()?;
        let mut own = Endpoint::from_new_files(&opened.files, None).expect("the files are new");
        own.set_futex_wait(|_, _, _| Err(Errno::TIMEDOUT));
        let [file, descriptor] =
            [&opened.files[0], &opened.descriptor].map(|fd| fd.try_clone().expect("it is open"));
        let service = Service::new(own, opened.descriptor, opened.files).expect("they are open");
        let service = endpoint.add_service(Arc::new(service)).clone();
        Some(Self { regions: Vec::new(), file: file.into(), descriptor, service })
    }

    pub fn register(
        &mut self,
        (endpoint, descriptor): (&Endpoint, &OwnedFd),
        len: usize,
        use_once: bool,
    ) {
        let buffer = Buffer::new(vec![0; len]);
        let cookie =
            endpoint.register(descriptor.as_fd(), Memory::Buffer(buffer.clone()), use_once, None);
        self.regions.extend(cookie.map(|cookie| (cookie, buffer)));
    }

    /// Its key stays among those that scripts use.
    pub fn free_oldest(&self) {
        self.regions.iter().any(|&(cookie, _)| self.service.free(cookie).is_ok());
    }

    pub fn start(
        &self,
        (endpoint, descriptor): (&Endpoint, &OwnedFd),
        (to, cookie): (SocketAddr, Option<Cookie>),
        [len, message_len]: [usize; 2],
        script: &mut Unstructured<'_>,
    ) -> Result<()> {
        let data = [IoSlice::new(payload(len))];
        let (action, len) = match script.int_in_range(0..=2)? {
            0 => (Action::Read(len), len),
            1 => (Action::Write(&data), 0),
            _ => (Action::Atomic(Atomic::fetch_add(1)), size_of::<u64>()),
        };
        let sink: Arc<dyn Sink> = Arc::new(Expected { len, has_ended: false.into() });
        let operation = [Operation {
            cookie: cookie.unwrap_or(Cookie(1)),
            position: *script.choose(&[0, 0, 8, 1])?,
            action,
            results: Results::Sink(&sink),
            silent: script.arbitrary()?,
            report: *script.choose(&[Report::Always, Report::OnFailure, Report::Never])?,
            token: 0,
        }];
        let mut attachments = Attachments::default();
        attachments.operations = Some((&self.service, &operation));
        let message = [IoSlice::new(payload(if operation[0].silent { 0 } else { message_len }))];
        if operation[0].check().is_ok() {
            _ = endpoint.send_attached(descriptor, Some(to), &message, attachments, Blocking::No);
        }
        Ok(())
    }

    pub fn serve(&self) {
        (0..TURNS).all(|_| self.service.turn());
    }

    pub fn ring_doorbell(&self) {
        let number = self.service.endpoint().daemon_page().doorbell().load(Relaxed);
        let doorbell = signal::doorbell_address(number);
        _ = doorbell.and_then(|to| net::sendto(&self.descriptor, &[], SendFlags::DONTWAIT, &to));
    }
}
