//! A reliable queue pair that knows, for each of its buffers, whether the device has it.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::rc::Rc;
use std::slice;

use rds_proto::TransportKind;
use rds_proto::wire::HEADER_LEN;
use rds_rdma_sys::verbs::*;

use super::cm::CmId;
use super::completion::{Completion, Reservation, WorkId};
use super::faults::Fault;
use super::memory::{Pool, Received};
use super::{Result, check, destroyer};

/// No call tells how much a device takes inline, so these are tried in turn.
const INLINE_SIZES: [u32; 3] = [256, 64, 0];
/// 1.28 ms in InfiniBand's encoding. The CM leaves it at 655 ms.
const RECEIVER_NOT_READY_DELAY: u8 = 14;

/// The pool's first `recv` slots are for receiving, and the next `send` form a ring for sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    pub send: u32,
    pub recv: u32,
}

pub struct QueuePair {
    raw: *mut ibv_qp,
    token: u64,
    depths: Depths,
    inline: u32,
    /// The oldest send slot in use, and how many are, staged ones included.
    send_tail: u32,
    sends_in_use: u32,
    unsignalled: u32,
    signal_period: u32,
    sends: Vec<ibv_send_wr>,
    send_buffers: Vec<ibv_sge>,
    posted: Vec<bool>,
    receives: Vec<ibv_recv_wr>,
    receive_buffers: Vec<ibv_sge>,
    pool: ManuallyDrop<Pool>,
    reservation: ManuallyDrop<Reservation>,
    id: Rc<CmId>,
}

impl QueuePair {
    /// Makes the queue pair of `id`, with every receive staged.
    pub fn new(
        id: &Rc<CmId>,
        token: u64,
        depths: Depths,
        pool: Pool,
        reservation: Reservation,
    ) -> Result<Self> {
        Fault::CreateQp.before("rdma_create_qp")?;
        let create = |inline: u32| {
            let mut wanted = ibv_qp_init_attr {
                qp_context: token as _,
                send_cq: reservation.queue.raw.as_ptr(),
                recv_cq: reservation.queue.raw.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: depths.send,
                    max_recv_wr: depths.recv,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the id, domain and completion queue are live, and outlive the queue pair.
            check("rdma_create_qp", unsafe {
                id.lib().cm.rdma_create_qp(id.raw(), pool.domain.pd.as_ptr(), &mut wanted)
            })
            .map(|()| inline)
        };
        let [most, less, none] = INLINE_SIZES;
        let inline = create(most).or_else(|_| create(less)).or_else(|_| create(none))?;
        // One completion frees every slot before it, so a few for each lap of the ring are enough.
        // But soft-iWARP gives an unsignalled buffer to TCP without copying it, and TCP may read it
        // after that completion.
        let iwarp = pool.domain.context.kind == Some(TransportKind::Iwarp);
        let signal_period = if iwarp { 1 } else { (depths.send / 4).max(1) };
        let (send, recv) = (depths.send as usize, depths.recv as usize);
        let mut queue_pair = Self {
            // SAFETY: the id is live.
            raw: unsafe { (*id.raw()).qp },
            token,
            depths,
            inline,
            send_tail: 0,
            sends_in_use: 0,
            unsignalled: 0,
            signal_period,
            sends: Vec::with_capacity(send),
            send_buffers: Vec::with_capacity(send),
            posted: vec![false; recv],
            receives: Vec::with_capacity(recv),
            receive_buffers: Vec::with_capacity(recv),
            pool: ManuallyDrop::new(pool),
            reservation: ManuallyDrop::new(reservation),
            id: id.clone(),
        };
        (0..depths.recv).for_each(|slot| queue_pair.stage_slot(slot));
        Ok(queue_pair)
    }

    /// Its number and the peer's, which is 0 on iWARP.
    pub fn numbers(&self) -> (u32, u32) {
        let (mut now, mut initial) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is live. A failure leaves the zero.
        unsafe {
            self.id.lib().verbs.ibv_query_qp(
                self.raw,
                &mut now,
                IBV_QP_DEST_QPN as _,
                &mut initial,
            );
            ((*self.raw).qp_num, now.dest_qp_num)
        }
    }

    /// Asks a peer that finds no receive buffer to try again soon. Only speed depends on it.
    pub fn shorten_retry_delay(&self) {
        let mut change = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            min_rnr_timer: RECEIVER_NOT_READY_DELAY,
            ..Default::default()
        };
        let mask = (IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER) as c_int;
        // SAFETY: the queue pair is live.
        unsafe { self.id.lib().verbs.ibv_modify_qp(self.raw, &mut change, mask) };
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.sends_in_use < self.depths.send
    }

    #[inline]
    fn next_send(&self) -> (u32, *mut u8) {
        assert!(self.can_send());
        let slot = (self.send_tail + self.sends_in_use) % self.depths.send;
        (slot, self.pool.memory.slot(self.depths.recv + slot))
    }

    /// The buffer of the next send. There must be one.
    #[inline]
    pub fn send_buffer(&mut self) -> &mut [u8] {
        // SAFETY: the slot is mapped, and is not in use until `stage_send`, which ends this borrow.
        unsafe { slice::from_raw_parts_mut(self.next_send().1, self.pool.memory.slot_len) }
    }

    /// Queues the first `len` bytes of the next send's buffer for [`QueuePair::post_sends`].
    #[inline]
    pub fn stage_send(&mut self, len: usize, solicited: bool) {
        assert!(len <= self.pool.memory.slot_len);
        let length = self.with_faults(len) as u32;
        let (slot, address) = self.next_send();
        self.unsignalled = (self.unsignalled + 1) % self.signal_period;
        let flag = |flag, wanted: bool| if wanted { flag } else { 0 };
        self.sends_in_use += 1;
        self.send_buffers.push(ibv_sge { addr: address as u64, length, lkey: self.pool.key() });
        self.sends.push(ibv_send_wr {
            wr_id: WorkId::send(self.token, slot).0,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: flag(IBV_SEND_SIGNALED, self.unsignalled == 0)
                | flag(IBV_SEND_SOLICITED, solicited)
                | flag(IBV_SEND_INLINE, length <= self.inline),
            ..Default::default()
        });
    }

    #[inline]
    fn with_faults(&mut self, len: usize) -> usize {
        if Fault::FlipHeader.fires() {
            self.send_buffer()[8] ^= 1;
        }
        if Fault::CutHeader.fires() {
            HEADER_LEN - 1
        } else if len > HEADER_LEN && Fault::CutPayload.fires() {
            len - 1
        } else {
            len
        }
    }

    /// Whether what is staged is one header and no more.
    pub fn only_a_header_is_staged(&self) -> bool {
        matches!(self.send_buffers[..], [only] if only.length as usize == HEADER_LEN)
    }

    /// Posts the staged sends in one call. The last is solicited, so that a kernel wakes for them.
    #[inline]
    pub fn post_sends(&mut self) -> Result<()> {
        let fault = if self.only_a_header_is_staged() { Fault::PostAck } else { Fault::PostSend };
        let Some(last) = self.sends.last_mut() else { return Ok(()) };
        last.send_flags |= IBV_SEND_SOLICITED;
        fault.before("ibv_post_send")?;
        let mut list = ptr::null_mut();
        for (request, buffer) in self.sends.iter_mut().zip(&mut self.send_buffers).rev() {
            (request.sg_list, request.next) = (buffer, list);
            list = request;
        }
        // SAFETY: the list was just linked, and its slots stay in use until they complete.
        let posted = unsafe { ibv_post_send(self.raw, list, &mut ptr::null_mut()) };
        self.sends.clear();
        self.send_buffers.clear();
        check("ibv_post_send", posted)
    }

    /// Frees the slot of a successful send, and those before it.
    #[inline]
    pub fn sent(&mut self, completion: Completion) {
        let depth = self.depths.send;
        let done = (completion.slot() + depth - self.send_tail) % depth + 1;
        if done <= self.sends_in_use {
            self.sends_in_use -= done;
            self.send_tail = (self.send_tail + done) % depth;
        }
    }

    /// Takes back the slot of a successful receive.
    #[inline]
    pub fn received(&mut self, completion: Completion) -> Option<Received> {
        let (slot, memory) = (completion.slot(), &self.pool.memory);
        let arrived = (completion.len as usize).min(memory.slot_len);
        let was_posted = std::mem::take(self.posted.get_mut(slot as usize)?);
        was_posted.then(|| Received { memory: memory.clone(), slot, arrived })
    }

    /// Queues a buffer for [`QueuePair::post_receives`].
    #[inline]
    pub fn stage_receive(&mut self, buffer: Received) {
        assert!(Rc::ptr_eq(&buffer.memory, &self.pool.memory));
        self.stage_slot(buffer.slot);
    }

    #[inline]
    fn stage_slot(&mut self, slot: u32) {
        let memory = &self.pool.memory;
        let (addr, length) = (memory.slot(slot) as u64, memory.slot_len as u32);
        let wr_id = WorkId::receive(self.token, slot).0;
        self.posted[slot as usize] = true;
        self.receive_buffers.push(ibv_sge { addr, length, lkey: self.pool.key() });
        self.receives.push(ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() });
    }

    /// Posts the staged receives in one call, and returns how many there were.
    #[inline]
    pub fn post_receives(&mut self) -> Result<u32> {
        let count = self.receives.len() as u32;
        if count == 0 {
            return Ok(0);
        }
        Fault::PostRecv.before("ibv_post_recv")?;
        let mut list = ptr::null_mut();
        for (request, buffer) in self.receives.iter_mut().zip(&mut self.receive_buffers).rev() {
            (request.sg_list, request.next) = (buffer, list);
            list = request;
        }
        // SAFETY: the list was just linked, and nothing reaches its slots before they complete.
        let posted = unsafe { ibv_post_recv(self.raw, list, &mut ptr::null_mut()) };
        self.receives.clear();
        self.receive_buffers.clear();
        check("ibv_post_recv", posted).map(|()| count)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the id is live, and without its pointer librdmacm leaves the queue pair alone.
        // The two fields are not used again, and are dropped once the device writes no more.
        unsafe {
            (*self.id.raw()).qp = ptr::null_mut();
            let used =
                (ManuallyDrop::take(&mut self.pool), ManuallyDrop::take(&mut self.reservation));
            destroyer::destroy(self.id.lib(), self.raw, (used, self.id.clone()));
        }
    }
}
