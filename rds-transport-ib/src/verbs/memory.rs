//! The buffers of one link.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;
use std::slice;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rds_rdma_sys::verbs::{IBV_ACCESS_LOCAL_WRITE, ibv_mr};

use super::device::Domain;
use super::{Error, Result, check_pointer};

/// A pool's first `recv` slots are for receiving, and the next `send` form a ring for sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    pub send: u32,
    pub recv: u32,
}

/// Equal slots in one mapping, which outlives its registration while any is still being read.
pub(super) struct Memory {
    base: NonNull<u8>,
    slots: u32,
    pub slot_len: usize,
}

impl Memory {
    pub fn new(slots: u32, slot_len: usize) -> Result<Self> {
        let len = NonZeroUsize::new(slots as usize * slot_len);
        let len = len.ok_or(Error::new("mmap", libc::EINVAL))?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping overlaps nothing.
        let base = unsafe { mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE) }
            .map_err(|errno| Error::new("mmap", errno as c_int))?;
        Ok(Self { base: base.cast(), slots, slot_len })
    }

    fn len(&self) -> usize {
        self.slots as usize * self.slot_len
    }

    #[inline]
    pub fn slot(&self, index: u32) -> *mut u8 {
        assert!(index < self.slots);
        self.base.as_ptr().wrapping_add(index as usize * self.slot_len)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the registration and every buffer hold the mapping, so none is left.
        _ = unsafe { munmap(self.base.cast(), self.len()) };
    }
}

/// Registered memory. The peer has no key to it.
pub struct Pool {
    region: NonNull<ibv_mr>,
    pub(super) memory: Rc<Memory>,
    pub(super) domain: Rc<Domain>,
}

impl Pool {
    pub fn new(domain: &Rc<Domain>, slots: u32, slot_len: usize) -> Result<Self> {
        let memory = Rc::new(Memory::new(slots, slot_len)?);
        let (verbs, access) = (domain.context.lib().verbs, IBV_ACCESS_LOCAL_WRITE as c_int);
        // SAFETY: the domain is live, and the mapping outlives the region.
        let region = check_pointer("ibv_reg_mr", unsafe {
            verbs.ibv_reg_mr(domain.pd.as_ptr(), memory.slot(0).cast(), memory.len(), access)
        })?;
        Ok(Self { region, memory, domain: domain.clone() })
    }

    pub(super) fn key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref().lkey }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the region is live, and its queue pair was destroyed first.
        unsafe { self.domain.context.lib().verbs.ibv_dereg_mr(self.region.as_ptr()) };
    }
}

/// A slot whose receive has completed. It can be posted again only by giving this up.
pub struct Received {
    pub(super) memory: Rc<Memory>,
    pub(super) slot: u32,
    /// How many of its bytes arrived.
    pub arrived: usize,
}

impl Deref for Received {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the slot is mapped and not posted, and this is its only owner.
        unsafe { slice::from_raw_parts(self.memory.slot(self.slot), self.memory.slot_len) }
    }
}

impl DerefMut for Received {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.memory.slot(self.slot), self.memory.slot_len) }
    }
}
