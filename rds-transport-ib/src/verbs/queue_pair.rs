//! A reliable queue pair that knows, for each of its buffers, whether the device has it.

use std::mem::ManuallyDrop;
use std::ptr;
use std::rc::Rc;
use std::slice;

use rds_proto::wire::HEADER_LEN;
use rds_rdma_sys::verbs::*;

use super::cm::CmId;
use super::completion::{Completion, Reservation, WorkId};
use super::faults::Fault;
use super::memory::{Depths, Pool, Received};
use super::{Result, check, destroyer, setup};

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
    /// The buffer of READs and WRITEs, once there has been one.
    staging: Option<Pool>,
    /// The send slot of the one that is under way.
    transfer: Option<u32>,
    pool: ManuallyDrop<Pool>,
    reservation: ManuallyDrop<Reservation>,
    id: Rc<CmId>,
}

impl QueuePair {
    /// Makes a queue pair for `id`, with every receive staged. It has room for `most_receives`, and
    /// `reservation` must have too, until [`QueuePair::fix_depths`].
    pub fn new(
        id: &Rc<CmId>,
        token: u64,
        depths: Depths,
        most_receives: u32,
        pool: Pool,
        reservation: Reservation,
    ) -> Result<Self> {
        let most = Depths { recv: most_receives, ..depths };
        let (raw, inline) = setup::create(id, token, most, &pool.domain, &reservation.queue)?;
        // One completion frees every slot before it, so a few for each lap of the ring are enough.
        // But soft-iWARP gives an unsignalled buffer to TCP without copying it, and TCP may read it
        // after that completion.
        let iwarp = pool.domain.context.is_iwarp();
        let signal_period = if iwarp { 1 } else { (depths.send / 4).max(1) };
        let mut queue_pair = Self {
            raw: raw.as_ptr(),
            token,
            depths,
            inline,
            send_tail: 0,
            sends_in_use: 0,
            unsignalled: 0,
            signal_period,
            sends: Vec::with_capacity(depths.send as usize),
            send_buffers: Vec::with_capacity(depths.send as usize),
            posted: Vec::new(),
            receives: Vec::new(),
            receive_buffers: Vec::new(),
            staging: None,
            transfer: None,
            pool: ManuallyDrop::new(pool),
            reservation: ManuallyDrop::new(reservation),
            id: id.clone(),
        };
        queue_pair.stage_every_receive();
        if !iwarp {
            // SAFETY: the queue pair is live.
            unsafe { setup::advance(id, queue_pair.raw, IBV_QPS_INIT) }?;
        }
        Ok(queue_pair)
    }

    fn stage_every_receive(&mut self) {
        self.posted = vec![false; self.depths.recv as usize];
        self.receives.clear();
        self.receive_buffers.clear();
        (0..self.depths.recv).for_each(|slot| self.stage_slot(slot));
    }

    /// Changes to another pool and receive depth, if given, and gives up the room for more. Nothing
    /// may have been posted yet.
    pub fn fix_depths(&mut self, deeper: Option<(Pool, u32)>) {
        assert!(self.sends_in_use == 0 && self.receives.len() == self.depths.recv as usize);
        if let Some((pool, recv)) = deeper {
            (*self.pool, self.depths.recv) = (pool, recv);
            self.stage_every_receive();
        }
        self.reservation.shrink(self.depths.send + self.depths.recv);
    }

    /// On InfiniBand and RoCE: makes it ready to receive and send, once the CM knows the peer's.
    pub fn activate(&self) -> Result<()> {
        // SAFETY: the queue pair is live.
        unsafe {
            // The first again, as the CM now has the connection's own P_Key and access rights.
            for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
                setup::advance(&self.id, self.raw, state)?;
            }
            setup::with_faults(&self.id, self.raw);
        }
        Ok(())
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.raw).qp_num }
    }

    /// The number of the peer's, which is 0 on iWARP.
    pub fn peer_number(&self) -> u32 {
        let (mut now, mut initial) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is live. A failure leaves the zero.
        unsafe {
            self.id.lib().verbs.ibv_query_qp(
                self.raw,
                &mut now,
                IBV_QP_DEST_QPN as _,
                &mut initial,
            );
        }
        now.dest_qp_num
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

    /// The first `len` bytes of the buffer for READs and WRITEs, which keeps its contents unless it
    /// has to grow. None may be under way.
    pub fn staging(&mut self, len: usize) -> Result<&mut [u8]> {
        assert!(self.transfer.is_none());
        self.staging.take_if(|pool| pool.memory.slot_len < len);
        let pool = match self.staging.take() {
            Some(pool) => pool,
            None => Pool::new(&self.pool.domain, 1, len.next_power_of_two().max(4096))?,
        };
        // SAFETY: it is mapped, and the device does not have it until `post_transfer` ends this borrow.
        Ok(unsafe { slice::from_raw_parts_mut(self.staging.insert(pool).memory.slot(0), len) })
    }

    /// Posts a READ into the first `len` bytes of that buffer, or a WRITE from them. There must be a
    /// free send slot, and nothing staged.
    pub fn post_transfer(
        &mut self,
        writes: bool,
        (rkey, remote_addr): (u32, u64),
        len: usize,
    ) -> Result<()> {
        let addr = self.staging(len)?.as_ptr() as u64;
        let lkey = self.staging.as_ref().map_or(0, Pool::key);
        let (slot, mut buffer) = (self.next_send().0, ibv_sge { addr, length: len as u32, lkey });
        let mut request = ibv_send_wr {
            wr_id: WorkId::send(self.token, slot).0,
            sg_list: &raw mut buffer,
            num_sge: 1,
            opcode: if writes { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ },
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        (request.wr.rdma.rkey, request.wr.rdma.remote_addr) = (rkey, remote_addr);
        (self.sends_in_use, self.transfer) = (self.sends_in_use + 1, Some(slot));
        // SAFETY: the buffer stays the device's until the request completes.
        check("ibv_post_send", unsafe {
            ibv_post_send(self.raw, &raw mut request, &mut ptr::null_mut())
        })
    }

    /// Whether this is the completion of the READ or WRITE, which then is no longer under way.
    #[inline]
    pub fn ends_transfer(&mut self, completion: Completion) -> bool {
        self.transfer.take_if(|slot| completion.is_send() && completion.slot() == *slot).is_some()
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
            destroyer::destroy(
                self.id.lib(),
                self.raw,
                (used, self.staging.take(), self.id.clone()),
            );
        }
    }
}
