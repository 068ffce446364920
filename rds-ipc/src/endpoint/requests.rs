//! Asking the daemon about a socket: through its mailbox, or else through the daemon's socket.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::time::Timespec;

use super::Endpoint;
use super::wait::host_clock;
use crate::control::{
    Channel, ControlError, DetailedReport, Refusal, RefusalCode, Reply, Request, mailbox,
};
use crate::shm::atomic::Ordering::{Acquire, SeqCst};
use crate::shm::mailbox::Words;
use crate::shm::{ClientPage, DaemonPage};

/// How long a request about a socket waits for a daemon that is restarting.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);
/// A daemon that takes longer than this over a request is stopped or stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request stays posted although the doorbell cannot be rung. A daemon that knows of
/// that looks at the socket more often than this.
const UNRUNG_WAIT: Duration = Duration::from_millis(20);
/// How often a caller renews its lease and posts again, in case a daemon died with the request.
const REPOST_PERIOD: Duration = Duration::from_millis(100);
/// How often it rings again, to learn whether the daemon is still there.
const RING_PERIOD: Duration = Duration::from_secs(1);
/// How often it looks whether another caller has finished.
const TURN_PERIOD: Duration = Duration::from_micros(200);
/// A daemon that has taken this many posts without answering has no mailbox. The first release
/// leaves a later one's list of features as it finds it.
const MAX_IGNORED: u32 = 3;
const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// What came of posting a request.
pub(super) enum Posted {
    Answered(Result<(), Refusal>),
    /// The doorbell cannot be rung, or the request is ignored. Usually no daemon runs.
    Unheard,
    TimedOut,
}

/// Time spent waiting. It leaves out time in which this process was stopped, as by a debugger.
struct Stopwatch {
    last: Duration,
    waited: Duration,
}

impl Stopwatch {
    fn start() -> Self {
        Self { last: host_clock(), waited: Duration::ZERO }
    }

    /// To be called after each wait.
    fn read(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.last, host_clock());
        self.waited += (self.last - before).min(2 * REPOST_PERIOD);
        self.waited
    }
}

fn timespec(time: Duration) -> Timespec {
    time.try_into().unwrap_or_default()
}

/// Unlike `std::thread::sleep`, it is no cancellation point and cannot panic.
pub(super) fn pause(time: Duration) {
    let _ = rustix::thread::nanosleep(&timespec(time));
}

impl Endpoint {
    /// Makes a request about this socket, waiting out a restart of the daemon.
    pub fn call(&self, fd: BorrowedFd<'_>, request: &Request) -> Result<Reply, ControlError> {
        let path = self.daemon_socket().ok_or(ControlError::NoDaemon(Vec::new()))?;
        let connect = || Channel::connect(path);
        let mut stopwatch = Stopwatch::start();
        while let Some(words) = self.for_mailbox(request) {
            match self.post(fd, words, ANSWER_TIMEOUT, UNRUNG_WAIT) {
                Posted::Answered(outcome) => return Ok(outcome.map(|()| self.reply_to(request))?),
                Posted::TimedOut => return Err(ControlError::Io(Errno::TIMEDOUT.into())),
                Posted::Unheard => {}
            }
            // This starts a daemon that systemd runs on demand, and reaches one that has no record
            // of the socket. A process that is shut off from it waits for the mailbox.
            match connect().and_then(|mut channel| channel.call(request, Some(fd))) {
                Err(error)
                    if (error.is_outage() || matches!(error, ControlError::NoDaemon(_)))
                        && stopwatch.read() < RESTART_TIMEOUT => {}
                result => return result,
            }
        }
        Ok(call_with_retries(connect, request, fd)?.0)
    }

    /// Makes a request that only the mailbox takes, likewise.
    pub(super) fn call_by_mailbox(
        &self,
        fd: BorrowedFd<'_>,
        words: Words,
    ) -> Result<(), ControlError> {
        let mut stopwatch = Stopwatch::start();
        loop {
            match self.post(fd, words, ANSWER_TIMEOUT, UNRUNG_WAIT) {
                Posted::Answered(outcome) => return Ok(outcome?),
                Posted::Unheard if stopwatch.read() < RESTART_TIMEOUT => pause(RETRY_PERIOD),
                _ => return Err(ControlError::Io(Errno::TIMEDOUT.into())),
            }
        }
    }

    /// Asks for the daemon's report, likewise.
    pub fn detailed_report(&self, queues: bool) -> Result<DetailedReport, ControlError> {
        let path = self.daemon_socket().ok_or(ControlError::NoDaemon(Vec::new()))?;
        through_restart(|| Channel::connect(path)?.detailed_report(queues))
    }

    /// The request's words, if both it and the daemon suit the mailbox.
    pub(super) fn for_mailbox(&self, request: &Request) -> Option<Words> {
        let served = self.daemon.features().load(Acquire) & DaemonPage::MAILBOX != 0;
        mailbox::encode(request).filter(|_| served)
    }

    fn reply_to(&self, request: &Request) -> Reply {
        match (request, self.local_addr()) {
            (Request::Bind { .. }, Some(address)) => Reply::Bound { address },
            _ => Reply::Done,
        }
    }

    /// Posts a request, and waits for up to `timeout`, or `unrung_wait` if ringing fails.
    pub(super) fn post(
        &self,
        fd: BorrowedFd<'_>,
        words: Words,
        timeout: Duration,
        unrung_wait: Duration,
    ) -> Posted {
        let (slot, answers) = (&self.client.request, self.daemon.answer().count());
        let (ticket, mut stopwatch) = (slot.take_ticket(), Stopwatch::start());
        let (mut lease, mut unrung, mut posts) = (None, false, 0);
        let (mut ring_at, mut end) = (Duration::ZERO, timeout);
        let posted = loop {
            let (seen, waited) = (answers.load(Acquire), stopwatch.read());
            if let Some(outcome) = mailbox::read_answer(&self.daemon, ticket) {
                break Posted::Answered(outcome);
            }
            if self.is_cut_off() {
                let why = "rdsd has cut this socket off; its log says why";
                break Posted::Answered(Err(RefusalCode::UnknownSocket.because(why)));
            }
            if posts > MAX_IGNORED {
                break Posted::Unheard;
            }
            if waited >= end {
                break if unrung { Posted::Unheard } else { Posted::TimedOut };
            }
            lease = slot.lease(lease, host_clock());
            if lease.is_some() {
                slot.post(ticket, words);
                let before = self.client.attention.fetch_or(ClientPage::REQUEST, SeqCst);
                posts += u32::from(before & ClientPage::REQUEST == 0);
            }
            if waited < ring_at {
                self.notify(fd);
            } else {
                // A caller that waits for its turn rings too, to learn whether there is a daemon.
                ring_at = waited + RING_PERIOD;
                unrung = self.send_ring(fd).is_err_and(|errno| errno != Errno::AGAIN);
                end = if unrung { end.min(waited + unrung_wait) } else { end };
            }
            match lease {
                Some(_) => {
                    let _ = answers.wait(seen, Some(&timespec(REPOST_PERIOD.min(end - waited))));
                }
                None => pause(TURN_PERIOD),
            }
        };
        slot.withdraw(ticket, lease);
        posted
    }
}

/// Makes a request through the daemon's socket, waiting out a restart.
pub(super) fn call_with_retries(
    connect: impl Fn() -> Result<Channel, ControlError>,
    request: &impl serde::Serialize,
    fd: BorrowedFd<'_>,
) -> Result<(Reply, Channel), ControlError> {
    through_restart(|| {
        connect().and_then(|mut channel| Ok((channel.exchange(request, Some(fd))?, channel)))
    })
}

fn through_restart<T>(attempt: impl Fn() -> Result<T, ControlError>) -> Result<T, ControlError> {
    let mut stopwatch = Stopwatch::start();
    loop {
        match attempt() {
            Err(error) if may_be_restart(&error) && stopwatch.read() < RESTART_TIMEOUT => {
                pause(RETRY_PERIOD);
            }
            result => return result,
        }
    }
}

/// A restart leaves the socket's folder in place. A process that cannot see even that, as after
/// `chroot`, would wait in vain.
fn may_be_restart(error: &ControlError) -> bool {
    let ControlError::NoDaemon(tried) = error else { return error.is_outage() };
    let has_folder =
        |socket: &std::path::Path| rustix::fs::stat(socket.with_file_name(".")).is_ok();
    error.is_outage() && tried.iter().any(|(socket, _)| has_folder(socket))
}
