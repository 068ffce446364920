//! Making a queue pair, and taking it through its states.
//!
//! On InfiniBand and RoCE this is not left to librdmacm, which has no way to set the
//! receiver-not-ready timer before the peer can send. On iWARP the kernel does it.

use std::ffi::c_int;
use std::ptr::NonNull;

use rds_rdma_sys::verbs::*;

use super::cm::{CmId, READS, RETRIES};
use super::completion::CompletionQueue;
use super::device::Domain;
use super::faults::{Fault, Quirk};
use super::memory::Depths;
use super::{Result, check, check_pointer};

/// No call tells how much a device takes inline, so these are asked for in turn.
const INLINE_SIZES: [u32; 3] = [256, 64, 0];
/// 0.32 ms in InfiniBand's encoding, as in Linux's RDS. The CM's default is 655 ms.
const RECEIVER_NOT_READY_DELAY: u8 = 10;

/// Makes a queue pair, which the caller must destroy before its domain and completion queue.
/// Also gives the inline size that the device granted, which may be more or less than was asked.
pub(super) fn create(
    id: &CmId,
    token: u64,
    depths: Depths,
    domain: &Domain,
    queue: &CompletionQueue,
) -> Result<(NonNull<ibv_qp>, u32)> {
    let call = if domain.context.is_iwarp() { "rdma_create_qp" } else { "ibv_create_qp" };
    Fault::CreateQp.before(call)?;
    let create = |inline: u32| {
        let mut attributes = ibv_qp_init_attr {
            qp_context: token as _,
            send_cq: queue.raw.as_ptr(),
            recv_cq: queue.raw.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: depths.send,
                max_recv_wr: depths.recv,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: if Quirk::LessInline.fires() { inline / 4 } else { inline },
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let (lib, pd) = (id.lib(), domain.pd.as_ptr());
        // SAFETY: the id, domain and completion queue are live.
        let raw = unsafe {
            if domain.context.is_iwarp() {
                check(call, lib.cm.rdma_create_qp(id.raw(), pd, &mut attributes))?;
                (*id.raw()).qp
            } else {
                lib.verbs.ibv_create_qp(pd, &mut attributes)
            }
        };
        Ok((check_pointer(call, raw)?, attributes.cap.max_inline_data))
    };
    let [most, less, none] = INLINE_SIZES;
    create(most).or_else(|_| create(less)).or_else(|_| create(none))
}

/// Moves a queue pair to `state`, with the attributes that the CM has for its connection.
///
/// # Safety
/// The queue pair is live.
pub(super) unsafe fn advance(
    id: &CmId,
    queue_pair: *mut ibv_qp,
    state: ibv_qp_state,
) -> Result<()> {
    let (mut attributes, mut mask) = (ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
    // SAFETY: the id is live.
    check("rdma_init_qp_attr", unsafe {
        id.lib().cm.rdma_init_qp_attr(id.raw(), &mut attributes, &mut mask)
    })?;
    // The mask leaves out those that are not for this state.
    attributes.min_rnr_timer = RECEIVER_NOT_READY_DELAY;
    // A request from Linux would allow both ends one retry.
    attributes.retry_cnt = RETRIES;
    // It also asks for as many READs as its own device allows.
    attributes.max_rd_atomic = attributes.max_rd_atomic.min(READS);
    attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(READS);
    // SAFETY: the caller's promise.
    check("ibv_modify_qp", unsafe {
        id.lib().verbs.ibv_modify_qp(queue_pair, &mut attributes, mask)
    })
}

/// Breaks a queue pair, if that fault is due.
///
/// # Safety
/// The queue pair is live.
pub(super) unsafe fn with_faults(id: &CmId, queue_pair: *mut ibv_qp) {
    if Fault::EarlyFlush.fires() {
        let mut broken = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: the caller's promise.
        unsafe { id.lib().verbs.ibv_modify_qp(queue_pair, &mut broken, IBV_QP_STATE as c_int) };
        // Software devices flush from a kernel thread, which needs a turn.
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}
