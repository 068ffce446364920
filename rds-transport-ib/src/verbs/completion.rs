//! Completion queues, shared by many queue pairs and never overcommitted.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use rds_rdma_sys::verbs::*;

use super::device::Domain;
use super::faults::Fault;
use super::{Error, Result, check, check_event, check_pointer, text};

/// Completions taken in one call.
const BATCH: usize = 64;

/// Names a work request: the token of its queue pair, its direction and its buffer.
#[derive(Clone, Copy)]
pub(super) struct WorkId(pub u64);

impl WorkId {
    const SEND: u64 = 1 << 15;

    pub fn receive(token: u64, slot: u32) -> Self {
        Self(token << 16 | u64::from(slot))
    }

    pub fn send(token: u64, slot: u32) -> Self {
        Self(Self::receive(token, slot).0 | Self::SEND)
    }
}

/// The end of one work request.
#[derive(Clone, Copy)]
pub struct Completion {
    id: WorkId,
    status: ibv_wc_status,
    vendor_error: u32,
    pub(super) len: u32,
}

impl Completion {
    pub fn token(&self) -> u64 {
        self.id.0 >> 16
    }

    pub fn is_send(&self) -> bool {
        self.id.0 & WorkId::SEND != 0
    }

    pub(super) fn slot(&self) -> u32 {
        (self.id.0 & (WorkId::SEND - 1)) as u32
    }

    pub fn succeeded(&self) -> bool {
        self.status == IBV_WC_SUCCESS
    }

    /// Whether it was discarded because the queue pair had broken for some other reason.
    pub fn was_flushed(&self) -> bool {
        self.status == IBV_WC_WR_FLUSH_ERR
    }

    /// Whether the peer's device refused a READ or a WRITE.
    pub fn was_refused(&self) -> bool {
        matches!(self.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR)
    }

    pub fn describe(&self) -> String {
        // SAFETY: any number gives a static string.
        let name = |verbs: &Verbs| unsafe { text(verbs.ibv_wc_status_str(self.status)) };
        let name = rds_rdma_sys::verbs().map(name).unwrap_or_default();
        format!("completion status {} ({name}), vendor error {:#x}", self.status, self.vendor_error)
    }

    fn with_faults(mut self) -> Self {
        if self.is_send() && Fault::SendError.fires() {
            self.status = IBV_WC_RETRY_EXC_ERR;
        } else if !self.is_send() && Fault::RecvError.fires() {
            self.status = IBV_WC_LOC_LEN_ERR;
        }
        self
    }
}

/// Room for one batch of completions.
pub struct Batch([ibv_wc; BATCH]);

impl Default for Batch {
    fn default() -> Self {
        Self([ibv_wc::default(); BATCH])
    }
}

pub struct CompletionQueue {
    pub(super) raw: NonNull<ibv_cq>,
    domain: Rc<Domain>,
    pub capacity: u32,
    free: Cell<u32>,
    /// Entries of destroyed queue pairs, whose completions may still be in the queue.
    vacated: Cell<u32>,
    armed: Cell<bool>,
}

/// Entries that are set aside for one queue pair.
pub struct Reservation {
    pub(super) queue: Rc<CompletionQueue>,
    count: u32,
}

impl Reservation {
    /// Gives back all but `count` entries. None of the others may have been used.
    pub(super) fn shrink(&mut self, count: u32) {
        let spare = self.count.saturating_sub(count);
        self.count -= spare;
        self.queue.free.set(self.queue.free.get() + spare);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.vacated.set(self.queue.vacated.get() + self.count);
    }
}

impl CompletionQueue {
    pub fn new(domain: &Rc<Domain>, capacity: u32) -> Result<Rc<Self>> {
        let (context, channel) = (&domain.context, domain.channel.as_ptr());
        // SAFETY: the context and the channel are live.
        let raw = check_pointer("ibv_create_cq", unsafe {
            let size = capacity as c_int;
            context.lib().verbs.ibv_create_cq(context.raw(), size, ptr::null_mut(), channel, 0)
        })?;
        Ok(Rc::new(Self {
            raw,
            domain: domain.clone(),
            capacity,
            free: Cell::new(capacity),
            vacated: Cell::new(0),
            armed: Cell::new(false),
        }))
    }

    pub fn reserve(self: &Rc<Self>, count: u32) -> Option<Reservation> {
        self.free.set(self.free.get().checked_sub(count)?);
        Some(Reservation { queue: self.clone(), count })
    }

    /// How many polls empty it at most.
    pub fn batches(&self) -> usize {
        self.capacity as usize / BATCH + 1
    }

    pub fn is_unused(&self) -> bool {
        self.free.get() == self.capacity
    }

    /// Hands over up to a batch of completions, and returns whether there may be more.
    #[inline]
    pub fn poll(&self, batch: &mut Batch, each: impl FnMut(Completion)) -> Result<bool> {
        // SAFETY: the queue is live, and the array is as long as stated.
        let count = unsafe { ibv_poll_cq(self.raw.as_ptr(), BATCH as c_int, batch.0.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| Error::new("ibv_poll_cq", libc::EIO))?;
        if count < BATCH {
            self.free.set(self.free.get() + self.vacated.take());
        }
        let copy = |wc: &ibv_wc| Completion {
            id: WorkId(wc.wr_id),
            status: wc.status,
            vendor_error: wc.vendor_err,
            len: wc.byte_len,
        };
        if count > 0 && Fault::QpFatal.fires() {
            self.domain.injected.set(Some(copy(&batch.0[0]).token()));
        }
        batch.0[..count].iter().map(copy).map(Completion::with_faults).for_each(each);
        Ok(count == BATCH)
    }

    /// Makes the next completion signal the domain's channel. One that came before does not.
    pub fn arm(&self) -> Result<()> {
        if !self.armed.get() {
            // SAFETY: the queue is live.
            check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.raw.as_ptr(), 0) })?;
            self.armed.set(true);
        }
        Ok(())
    }

    /// Takes one signal from the domain's channel, and notes that its queue is no longer armed.
    pub fn take_notification(domain: &Domain, queues: &[Rc<Self>]) -> Result<bool> {
        let verbs = domain.context.lib().verbs;
        let (mut fired, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live.
        if !check_event("ibv_get_cq_event", unsafe {
            verbs.ibv_get_cq_event(domain.channel.as_ptr(), &mut fired, &mut context)
        })? {
            return Ok(false);
        }
        // SAFETY: a queue cannot be destroyed before its event is acknowledged.
        unsafe { verbs.ibv_ack_cq_events(fired, 1) };
        if let Some(queue) = queues.iter().find(|queue| queue.raw.as_ptr() == fired) {
            queue.armed.set(false);
        }
        Ok(true)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: queue pairs hold their reservations, so none is left; every event is
        // acknowledged.
        unsafe { self.domain.context.lib().verbs.ibv_destroy_cq(self.raw.as_ptr()) };
    }
}
