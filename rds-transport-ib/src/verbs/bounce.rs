//! Registered memory that a kernel peer has a key to.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use rds_proto::transport::BounceRegion;
use rds_rdma_sys::verbs::{
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, ibv_mr,
};

use super::device::{ContextKey, Domain};
use super::memory::Memory;
use super::{Result, check_pointer};

/// The peer may write it at any moment, so it is only ever copied, and never borrowed.
pub struct Bounce {
    region: NonNull<ibv_mr>,
    memory: Memory,
    offset: usize,
    domain: Rc<Domain>,
}

impl Bounce {
    /// For `len` bytes whose addresses begin at `offset`, as Linux counts them: from the start of the
    /// first page. A device needs the real address to be as far into its page.
    pub fn new(domain: &Rc<Domain>, offset: u32, len: usize) -> Result<Self> {
        let (offset, verbs) = (offset as usize, domain.context.lib().verbs);
        let memory = Memory::new(1, offset + len)?;
        let access =
            (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) as c_int;
        // SAFETY: the domain is live, and the mapping outlives the region.
        let region = check_pointer("ibv_reg_mr_iova", unsafe {
            let start = memory.slot(0).add(offset).cast();
            verbs.ibv_reg_mr_iova(domain.pd.as_ptr(), start, len, offset as u64, access)
        })?;
        Ok(Self { region, memory, offset, domain: domain.clone() })
    }

    pub fn key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref().rkey }
    }

    pub fn device(&self) -> ContextKey {
        self.domain.context.key()
    }
}

impl BounceRegion for Bounce {
    fn size(&self) -> usize {
        self.memory.slot_len - self.offset
    }

    fn load(&self) -> Vec<u8> {
        let mut copy = vec![0; self.size()];
        // SAFETY: the range is mapped. A write by the peer can only garble the copy.
        unsafe {
            ptr::copy_nonoverlapping(
                self.memory.slot(0).add(self.offset),
                copy.as_mut_ptr(),
                copy.len(),
            )
        };
        copy
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        assert!(at <= self.size() && bytes.len() <= self.size() - at);
        // SAFETY: the range is mapped, and nothing borrows it.
        unsafe {
            ptr::copy_nonoverlapping(
                bytes.as_ptr(),
                self.memory.slot(0).add(self.offset + at),
                bytes.len(),
            )
        };
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        // SAFETY: the region is live, and no work request of this host's uses it.
        unsafe { self.domain.context.lib().verbs.ibv_dereg_mr(self.region.as_ptr()) };
    }
}
