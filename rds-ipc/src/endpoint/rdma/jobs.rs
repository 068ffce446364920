//! What the service's thread does: one job after another, and a verdict on each.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rds_proto::operation::{Descriptor, Kind, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::in_flight::Destination;
use super::memory::{Fault, Shared, lock, scatter};
use super::regions::Regions;
use super::service::Service;
use crate::endpoint::push::{Charges, put};
use crate::endpoint::wait::Deadline;
use crate::shm::patch::Patch;
use crate::shm::record::Incoming;
use crate::shm::service::{Job, OperationId, Verdict};
use crate::shm::{ClientProgress, Head};

/// [`Service::end`] cannot change the word that the thread sleeps on, so its wake-up can come just
/// too early. The thread then finds out after this long.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

fn status_of<T>(outcome: Result<T, Fault>, failure: Status) -> Status {
    outcome.map_or(failure, |_| Status::Success)
}

impl Service {
    /// Does the next job, or sleeps once. Returns `false` when the service has ended.
    pub fn turn(&self) -> bool {
        let endpoint = &self.endpoint;
        let seen = endpoint.receive_progress().observe();
        let head = Head(endpoint.daemon.receive_head().load(Acquire));
        match endpoint.record_at(head, endpoint.client.read.load(Relaxed) as u32) {
            _ if !self.is_running() => return false,
            Ok(None) => self.sleep(endpoint.receive_progress(), seen),
            Ok(Some((prefix, payload, next))) => {
                self.carry_out(prefix, payload);
                endpoint.client.read.store(next.into(), Relaxed);
            }
            Err(_) => self.end(),
        }
        true
    }

    fn is_running(&self) -> bool {
        let endpoint = &self.endpoint;
        if endpoint.is_cut_off() || endpoint.daemon.closed_at().load(Relaxed) != 0 {
            self.end();
        }
        !self.has_ended.load(SeqCst)
    }

    fn sleep(&self, progress: ClientProgress<'_>, seen: u32) {
        let mut deadline = Deadline::At(Some(Instant::now() + LONGEST_SLEEP));
        let _ = self.endpoint.wait(progress, seen, &self.endpoint.receive_spinner, &mut deadline);
    }

    fn carry_out(&self, prefix: &Incoming, payload: &[u8]) {
        let serial = prefix.time.get();
        let Ok((Job { descriptor, .. }, data)) = Job::read_from_prefix(payload) else {
            return self.give_verdict(serial, Status::OtherError, &[]);
        };
        match (prefix.kind.get(), descriptor.kind()) {
            (Incoming::REQUEST, Some(Kind::Read)) => self.read(serial, &descriptor),
            (Incoming::REQUEST, Some(kind)) => {
                let mut regions = lock(&self.regions);
                let old = self.change(&regions, serial, &descriptor, kind, data);
                old.inspect(|_| self.use_up(&mut regions, &descriptor)).ok();
                drop(regions);
                let bytes = old.map(u64::to_le_bytes);
                let result = bytes.as_ref().map_or(&[][..], |old| &old[..descriptor.result_len()]);
                self.give_verdict(serial, status_of(old, Status::RemoteError), result);
            }
            (Incoming::ANSWER, Some(Kind::Answer(status))) => {
                let status = self.finish(OperationId(descriptor.id.get()), status, data);
                self.give_verdict(serial, status, &[]);
            }
            (Incoming::PATCH, _) => {
                let status = status_of(self.patch(descriptor.key.get(), data), Status::RemoteError);
                self.give_verdict(serial, status, &[]);
            }
            _ => self.give_verdict(serial, Status::OtherError, &[]),
        }
    }

    /// Says that a request is being begun, unless the daemon has given up on it. The daemon stores
    /// and loads the two words the other way round, so it knows of every request that may have run.
    fn begin(&self, serial: u64) -> Result<(), Fault> {
        self.endpoint.client.started.store(serial, SeqCst);
        if serial > self.endpoint.daemon.revoked().load(SeqCst) { Ok(()) } else { Err(Fault) }
    }

    fn shared<'a>(&'a self, bytes: &'a [u8]) -> Shared<'a, &'a [u8]> {
        Shared { bytes, file: &self.daemon_file, position: self.endpoint.daemon.position_of(bytes) }
    }

    /// A write, or an atomic, whose old value it returns.
    fn change(
        &self,
        regions: &Regions,
        serial: u64,
        request: &Descriptor,
        kind: Kind,
        data: &[u8],
    ) -> Result<u64, Fault> {
        let (region, at) = regions.locate(request).ok_or(Fault)?;
        self.begin(serial)?;
        match kind {
            Kind::Write if data.len() == request.data_len() => {
                region.memory.write(at, &self.shared(data)).map(|()| 0)
            }
            Kind::Atomic(atomic) => region.memory.update(at, atomic),
            _ => Err(Fault),
        }
    }

    /// Frees a use-once key. In Linux only the message after a read or write does that, and programs
    /// count on making silent ones first.
    fn use_up(&self, regions: &mut Regions, request: &Descriptor) {
        let key = request.key.get();
        let counts =
            request.has_message() && matches!(request.kind(), Some(Kind::Read | Kind::Write));
        if counts && regions.get_mut(key).is_some_and(|region| region.use_once) {
            regions.remove(self.table(), key);
        }
    }

    /// Reads straight into the verdict.
    fn read(&self, serial: u64, request: &Descriptor) {
        let len = request.result_len();
        self.when_there_is_room(|| {
            let mut regions = lock(&self.regions);
            let found = regions.locate(request).filter(|_| self.begin(serial).is_ok());
            let (mut status, len) = (Status::RemoteError, found.map_or(0, |_| len));
            let pushed = self.push_verdict(serial, len, |bytes| {
                let position = bytes.as_ptr().addr() - self.endpoint.client.span().start;
                let to = Shared { bytes, file: &self.client_file, position };
                let copied = found.ok_or(Fault).and_then(|(region, at)| region.memory.read(at, to));
                status = status_of(copied, Status::RemoteError);
                status
            });
            // The lock is still held, so the owner cannot find the key after it has the message.
            if pushed && status == Status::Success {
                self.use_up(&mut regions, request);
            }
            pushed
        });
        self.endpoint.yield_to_daemon();
    }

    /// Ends an operation of this process's, and returns how.
    fn finish(&self, id: OperationId, status: Status, data: &[u8]) -> Status {
        let copying = lock(&self.regions);
        let Some((destination, len)) = lock(&self.in_flight).remove(id) else {
            return Status::Cancelled;
        };
        let outcome = match status {
            Status::Success if data.len() == len => Ok(data),
            Status::Success => Err(Status::OtherError),
            failure => Err(failure),
        };
        match (destination, outcome) {
            (Destination::Spans(spans), Ok([_, ..])) => {
                return status_of(scatter(&self.shared(data), &spans), Status::OtherError);
            }
            (Destination::Spans(_), _) => {}
            (Destination::Sink(sink), _) => {
                // It may wake a task that frees a region at once.
                drop(copying);
                sink.finish(outcome);
            }
        }
        outcome.err().unwrap_or(Status::Success)
    }

    /// Takes what a kernel has written to a bounce region, which may be nothing.
    fn patch(&self, key: u32, changes: &[u8]) -> Result<(), Fault> {
        let mut regions = lock(&self.regions);
        let region = regions.get_mut(key).ok_or(Fault)?;
        let shadow = region.shadow.as_mut().ok_or(Fault)?;
        let patched = Patch::parse(changes, shadow.len()).map_or(Ok(()), |patch| {
            patch.apply(shadow);
            region.memory.patch(patch, &self.shared(patch.bytes))
        });
        if region.use_once {
            regions.remove(self.table(), key);
        }
        patched
    }

    fn give_verdict(&self, serial: u64, status: Status, result: &[u8]) {
        self.when_there_is_room(|| {
            self.push_verdict(serial, result.len(), |bytes| {
                bytes.copy_from_slice(result);
                status
            })
        });
    }

    /// `fill` writes the `len` bytes that follow the verdict if it is a success.
    fn push_verdict(
        &self,
        serial: u64,
        len: usize,
        mut fill: impl FnMut(&mut [u8]) -> Status,
    ) -> bool {
        const VERDICT: usize = size_of::<Verdict>();
        self.endpoint.push(Charges::default(), &[VERDICT + len], |_, mut body| {
            let status = fill(&mut body[VERDICT..]);
            put(&mut body, Verdict::new(serial, status).as_bytes());
            VERDICT + if status == Status::Success { len } else { 0 }
        })
    }

    /// Calls `push` until it succeeds, and then tells the daemon.
    fn when_there_is_room(&self, mut push: impl FnMut() -> bool) {
        let endpoint = &self.endpoint;
        while self.is_running() {
            let seen = endpoint.send_progress().observe();
            if push() {
                let ring = || self.descriptor.get().is_some_and(|fd| endpoint.ring_doorbell(fd));
                return endpoint.doorbell().notify_after_exchange(ring);
            }
            self.sleep(endpoint.send_progress(), seen);
        }
    }
}
