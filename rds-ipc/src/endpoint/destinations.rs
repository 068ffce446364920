//! The addresses that a socket sends to: finding the slot of one, and checking a new one.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::requests::Posted;
use super::wait::uncancellable;
use super::{Endpoint, SendError};
use crate::control::{Channel, ControlError, RefusalCode, Request};
use crate::shm::atomic::Ordering::{Relaxed, SeqCst};
use crate::shm::{MAX_DESTINATIONS, address};

/// Up to this many destinations, a scan is as quick as the hash table `slot_hints`, and touches no
/// other page.
const SCAN_LIMIT: usize = 8;
/// How long a blocking send waits for the daemon to say whether it takes a new destination.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(1);
/// The same for a send that may not wait, which asks only near `limits.connections`.
const QUICK_ROUTE_TIMEOUT: Duration = Duration::from_millis(50);
/// After that has passed, such sends ask nothing for this long. Otherwise a stopped daemon would
/// delay every one of them.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

impl Endpoint {
    #[inline(always)]
    pub(super) fn find_slot(&self, bits: u128) -> Option<usize> {
        let is_first = self.client.destinations[0].address.bits() == bits
            && self.client.destination_count.load(Relaxed) > 0;
        if is_first { Some(0) } else { self.search_slots(bits) }
    }

    #[inline]
    fn search_slots(&self, bits: u128) -> Option<usize> {
        let count = (self.client.destination_count.load(Relaxed) as usize).min(MAX_DESTINATIONS);
        let slots = &self.client.destinations[..count];
        let scan = || slots.iter().position(|slot| slot.address.bits() == bits);
        if count <= SCAN_LIMIT {
            return scan();
        }
        let mixed =
            ((bits >> 64) as u64 ^ bits as u64).swap_bytes().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hint = &self.client.slot_hints[(mixed >> 52) as usize % MAX_DESTINATIONS];
        let guess = usize::from(hint.load(Relaxed));
        if slots.get(guess).is_some_and(|slot| slot.address.bits() == bits) {
            return Some(guess);
        }
        scan().inspect(|&slot| hint.store(slot as u16, Relaxed))
    }

    /// Refuses a new address that no daemon would take, and says whether this one might refuse it.
    #[cold]
    pub(super) fn needs_route_check(&self, to: IpAddr) -> Result<bool, SendError> {
        if !address::is_unicast(to) {
            return Err(SendError::NotUnicast);
        }
        let local = self.local_addr().ok_or(SendError::NotBound)?.ip();
        if local.is_ipv4() != to.is_ipv4() {
            return Err(SendError::OtherFamily);
        }
        Ok(self.control.is_some() && self.table.vet_routes().load(Relaxed) != 0)
    }

    /// For a send that may wait: asks the daemon, which also knows whether it has room for another
    /// connection. Without an answer the message is queued, and the daemon decides when it is back.
    #[cold]
    pub(super) fn check_route(&self, fd: BorrowedFd<'_>, to: IpAddr) -> Result<(), SendError> {
        self.ask_for_route(fd, to, ROUTE_TIMEOUT).unwrap_or(Ok(()))
    }

    /// For a send that may not wait: goes by the routes that the daemon has published. Without
    /// those the message is queued, and the daemon counts and logs it if it must discard it.
    ///
    /// Only the daemon knows whether it has a connection to spare, so near its limit it is asked
    /// after all, briefly.
    #[cold]
    pub(super) fn check_route_quickly(
        &self,
        fd: BorrowedFd<'_>,
        to: IpAddr,
    ) -> Result<(), SendError> {
        let local = self.local_addr().ok_or(SendError::NotBound)?.ip();
        if self.table.reaches(local, to) == Some(false) {
            return Err(SendError::Unreachable);
        }
        let now = (self.clock)();
        if !self.table.is_near_connection_limit()
            || now < Duration::from_nanos(self.ask_again_at.load(Relaxed))
        {
            return Ok(());
        }
        self.ask_for_route(fd, to, QUICK_ROUTE_TIMEOUT).unwrap_or_else(|| {
            self.ask_again_at.store(((self.clock)() + ASK_AGAIN_AFTER).as_nanos() as u64, Relaxed);
            Ok(())
        })
    }

    /// The daemon's answer, if it gives one in time.
    fn ask_for_route(
        &self,
        fd: BorrowedFd<'_>,
        to: IpAddr,
        timeout: Duration,
    ) -> Option<Result<(), SendError>> {
        let (path, request) = (self.daemon_socket()?, Request::Route { to });
        let answer = match self.for_mailbox(&request) {
            Some(words) => match self.post(fd, words, timeout, Duration::ZERO) {
                Posted::Answered(outcome) => outcome,
                Posted::Unheard | Posted::TimedOut => return None,
            },
            None => {
                let call =
                    || Channel::connect_with_timeout(path, timeout)?.call(&request, Some(fd));
                match uncancellable(call) {
                    Ok(_) => Ok(()),
                    Err(ControlError::Refused(refusal)) => Err(refusal),
                    Err(_) => return None,
                }
            }
        };
        Some(match answer.map_err(|refusal| refusal.code) {
            Err(RefusalCode::Unreachable) => Err(SendError::Unreachable),
            Err(RefusalCode::Limit | RefusalCode::Resources) => Err(SendError::NoConnection),
            _ => Ok(()),
        })
    }

    /// Gives a new address a slot, if one is free.
    #[cold]
    pub(super) fn add_destination(&self, to: IpAddr) -> Option<usize> {
        let count = self.client.destination_count.load(Relaxed) as usize;
        let settled = |&slot: &usize| self.daemon.outstanding_to(&self.client, slot) == 0;
        let unused = (count < MAX_DESTINATIONS).then_some(count);
        let slot = unused.or_else(|| (0..MAX_DESTINATIONS).find(settled));
        slot.filter(|&slot| slot < SCAN_LIMIT || self.populate_slot(slot)).inspect(|&slot| {
            self.client.destinations[slot].address.set(to);
            self.client.destination_count.store(count.max(slot + 1) as u32, SeqCst);
        })
    }

    /// Gives pages to the tables that a slot is in. On a full file system, touching a hole would
    /// end the application with `SIGBUS`.
    fn populate_slot(&self, slot: usize) -> bool {
        let (client, daemon) = (&self.client, &self.daemon);
        client.populate(client.range_of(&client.destinations[slot]))
            && client.populate(client.range_of(&client.slot_hints))
            && daemon.released_by_slot().get(slot).is_some_and(|word| daemon.populate(word))
    }
}
