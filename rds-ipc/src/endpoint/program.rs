//! Telling the daemon which program has a socket, as its sandbox may keep it from looking.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;

use crate::shm::ClientPage;
use crate::shm::atomic::Ordering::Relaxed;

/// Stores the name that Linux gave this process: the first 15 bytes of its program's file name.
/// Finding it takes no system call, and so no permission.
pub(super) fn record_name(page: &ClientPage) {
    // SAFETY: it only reads what the kernel passed to the process.
    let address = unsafe { libc::getauxval(libc::AT_EXECFN) } as usize;
    if address == 0 {
        return;
    }
    // SAFETY: the kernel put a C string there, above the first stack frame.
    let path = unsafe { CStr::from_ptr(ptr::with_exposed_provenance(address)) }.to_bytes();
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let mut comm = [0; 16];
    comm[..15].iter_mut().zip(name).for_each(|(to, &from)| *to = from);
    for (word, bytes) in page.comm.iter().zip(comm.as_chunks().0) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
}
