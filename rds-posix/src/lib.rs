//! `AF_RDS` socket calls with libc's conventions: descriptors, raw pointers and `errno`.
//!
//! Two libraries export them, `rds-preload` under libc's names and `rds-c` under its own. They ask
//! the [`registry`] whether a descriptor is an RDS socket, and if so leave the call to [`socket`],
//! which answers as Linux does. Whatever a message passes through is `#[inline]`.
//!
//! The code can be loaded into any program, and has to work wherever libc's functions may:
//!
//! - In signal handlers and after `fork`: it takes no lock of its own, and has its own `heap`.
//! - In a `vfork` child, which shares its parent's memory but not its descriptors: see `process`.
//! - In a thread that is cancelled, or that `longjmp`s out of a blocked call: no frame on the way to
//!   a wait has a destructor, and all else runs with cancellation off. See [`cancel`].

#![allow(unsafe_code)]
#![allow(missing_docs, reason = "most items are named after the C call or constant that they are")]

// Variadic functions are replaced by fixed ones, and Linux's structures are read in their 64-bit form.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")))]
compile_error!("only the x86-64, AArch64 and RISC-V calling conventions are known");

pub mod abi;
pub mod cancel;
pub mod cause;
pub mod descriptors;
pub mod errno;
mod heap;
mod process;
pub mod registry;
pub mod socket;
pub mod user;

/// A call's value, or the errno that it fails with.
pub type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
