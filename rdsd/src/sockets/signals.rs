//! The system calls between the daemon and one application. `rds_ipc::shm::signal` has the rules.
//!
//! The application's descriptor is a Unix datagram socket, and the daemon's **doorbell** is
//! connected to it. An empty datagram from the daemon is a **token**, which makes the descriptor
//! readable. An empty one from the client rings the doorbell. A long one from the client is a
//! **write blocker**: it fills the descriptor's send buffer, so the descriptor is not writable
//! until the daemon reads it. The shared memory's fields call it a `plug`. Calls that block wait on
//! a futex instead.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use rds_ipc::shm::signal::{self, Doorbell, Progress, Tokens};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::thread::futex;

use super::socket::Socket;
use crate::state::Folder;

/// Whether to make the system call even if the client does not seem to need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wake {
    IfNeeded,
    Always,
}

impl Socket {
    /// Makes the doorbell. `ECONNREFUSED` or `ENOENT` if the application's descriptor is gone.
    pub(super) fn connect_bell(&mut self, folder: &Folder) -> Result<(), Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let bell = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        // Connected first, so that there is no moment at which others can send to it.
        net::connect(&bell, &folder.descriptor_address(self.number)?)?;
        // Not from the engine's generator: the name must be unique on the host even where two
        // engines have the same seed, and nothing else depends on it.
        let name = fastrand::u64(..);
        net::bind(&bell, &signal::doorbell_address(name)?)?;
        self.page.doorbell.store(name, SeqCst);
        self.signals.bell = Some(bell);
        Ok(())
    }

    /// Whether it counts as open, and yet no process holds its descriptor any more. A proxy
    /// keeps it open, as it may have frames left from a client that has gone.
    pub(crate) fn is_abandoned(&self, folder: &Folder) -> bool {
        self.signals.bell.as_ref().filter(|_| !self.has_proxy()).is_some_and(|bell| {
            let name = folder.descriptor_address(self.number);
            name.and_then(|name| net::connect(bell, &name)) == Err(Errno::CONNREFUSED)
        })
    }

    #[inline]
    pub(super) fn doorbell(&self) -> Doorbell<'_> {
        Doorbell { parked: &self.page.parked, rung: &self.client.rung }
    }

    #[inline]
    pub(super) fn tokens(&self) -> Tokens<'_> {
        Tokens { sent: &self.page.tokens_sent, taken: &self.client.tokens_taken }
    }

    /// Makes the descriptor readable.
    pub(super) fn send_token(&self, when: Wake) {
        let Some(bell) = self.signals.bell.as_ref().filter(|_| !self.has_proxy()) else { return };
        let send = || net::send(bell, &[], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok();
        self.tokens().offer(|| when == Wake::Always || self.is_readable(), send);
    }

    #[inline]
    pub(super) fn wake_readers(&self, when: Wake) {
        let (count, sleeper) = (&self.page.receive_progress, &self.client.receive_sleeper);
        wake(Progress { count, sleeper }, when);
    }

    #[inline]
    pub(super) fn wake_senders(&self, when: Wake) {
        let (count, sleeper) = (&self.page.send_progress, &self.client.send_sleeper);
        wake(Progress { count, sleeper }, when);
    }

    /// Makes every call of the application fail from now on, and wakes those that wait.
    pub(crate) fn abort(&self) {
        self.page.cut_off.store(1, SeqCst);
        self.wake_readers(Wake::Always);
        self.wake_senders(Wake::Always);
        self.send_token(Wake::Always);
        self.signals.proxy.iter().for_each(Waker::wake_by_ref);
    }

    /// Whether a write blocker waits at the doorbell, and its cause is gone.
    #[inline]
    pub(super) fn may_unblock(&self) -> bool {
        self.signals.blocked && self.has_room_to_send()
    }

    /// Whether what the client blocked its descriptor for has happened.
    fn has_room_to_send(&self) -> bool {
        let (client, page) = (&self.client, &self.page);
        let progress = client.plug_progress.load(SeqCst);
        if progress != 0 {
            return progress as u32 != page.send_progress.load(Relaxed);
        }
        let last = client.plug_slot.load(Relaxed) as usize;
        // One dead peer must not hide that another, refused earlier, has room again.
        let others = client.refused_slots.load(Relaxed) & !(1 << (last % 64));
        let mut earlier = (0..self.send.slots.len()).filter(|slot| others >> (slot % 64) & 1 == 1);
        page.has_room(client, last)
            || (others != 0 && earlier.any(|slot| page.has_room(client, slot)))
    }

    /// Takes one datagram from the doorbell. `false` if there is none, or the next is a write
    /// blocker that must stay.
    pub(super) fn take_datagram(&mut self) -> bool {
        self.signals.blocked = false;
        let Some(bell) = &self.signals.bell else { return false };
        let mut number = [0; 4];
        let Ok((len, _)) = net::recv(bell, &mut number, RecvFlags::PEEK) else { return false };
        if len == number.len() {
            let number = u32::from_ne_bytes(number);
            if number == self.client.plug.load(SeqCst) {
                if !self.has_room_to_send() {
                    self.signals.blocked = true;
                    return false;
                }
                self.client.refused_slots.store(0, Relaxed);
            }
            // Stored before the read. A client that still sees itself as blocked can then count on
            // its descriptor becoming writable afterwards.
            self.page.unplugged.store(number, SeqCst);
        }
        let _ = net::recv(bell, &mut [0u8; 0], RecvFlags::empty());
        true
    }
}

#[inline]
fn wake(progress: Progress<'_>, when: Wake) {
    if progress.advance() || when == Wake::Always {
        let _ = futex::wake(progress.count, futex::Flags::empty(), i32::MAX as u32);
    }
}
