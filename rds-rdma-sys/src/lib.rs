//! libibverbs, librdmacm and libibumad, loaded at run time.
//!
//! Nothing is linked, so building needs no RDMA headers and a program starts without the
//! libraries. [`verbs()`], [`cm()`] and [`umad()`] each load one on first use and keep it for the
//! life of the process. The `regenerate` script in this crate's folder rewrites the bindings.

#![allow(unsafe_code)]

use std::sync::OnceLock;

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, unused)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    pub mod cm;
    pub mod umad;
    pub mod verbs;
}
mod inline;

/// libibverbs.
pub mod verbs {
    pub use crate::generated::verbs::*;
    pub use crate::inline::*;
}
pub use generated::{cm, umad};

/// A library is not installed, or lacks a function.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load {file} (Debian package {package}): {cause}")]
pub struct LoadError {
    /// The library's file name.
    pub file: &'static str,
    /// The package that has it.
    pub package: &'static str,
    /// What the dynamic loader said.
    pub cause: String,
}

type Loaded<T> = OnceLock<Result<T, LoadError>>;

fn load<T>(
    cell: &'static Loaded<T>,
    file: &'static str,
    package: &'static str,
    open: unsafe fn(&'static str) -> Result<T, libloading::Error>,
) -> Result<&'static T, LoadError> {
    let open = || {
        // SAFETY: the bindings were generated from the headers of this soname, whose initialisers
        // ask nothing of the caller.
        unsafe { open(file) }.map_err(|error| LoadError { file, package, cause: error.to_string() })
    };
    cell.get_or_init(open).as_ref().map_err(Clone::clone)
}

/// The functions of libibverbs.
pub fn verbs() -> Result<&'static verbs::Verbs, LoadError> {
    static CELL: Loaded<verbs::Verbs> = OnceLock::new();
    load(&CELL, "libibverbs.so.1", "libibverbs1", verbs::Verbs::new)
}

/// The functions of librdmacm.
pub fn cm() -> Result<&'static cm::Cm, LoadError> {
    static CELL: Loaded<cm::Cm> = OnceLock::new();
    load(&CELL, "librdmacm.so.1", "librdmacm1", cm::Cm::new)
}

/// The functions of libibumad.
pub fn umad() -> Result<&'static umad::Umad, LoadError> {
    static CELL: Loaded<umad::Umad> = OnceLock::new();
    load(&CELL, "libibumad.so.3", "libibumad3", umad::Umad::new)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn every_bound_function_is_in_its_library() {
        // SAFETY: these take plain values, and the strings that they return are static.
        unsafe {
            let status = verbs().unwrap().ibv_wc_status_str(verbs::IBV_WC_SUCCESS);
            assert_eq!(CStr::from_ptr(status), c"success");
            let event = cm().unwrap().rdma_event_str(cm::RDMA_CM_EVENT_REJECTED);
            assert_eq!(CStr::from_ptr(event), c"RDMA_CM_EVENT_REJECTED");
            assert!(umad().unwrap().umad_size() >= 56);
        }
    }

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        static CELL: Loaded<cm::Cm> = OnceLock::new();
        let error = load(&CELL, "libabsent.so.1", "libabsent1", cm::Cm::new).err().unwrap();
        let text = error.to_string();
        assert!(text.starts_with("cannot load libabsent.so.1 (Debian package libabsent1): "));
    }
}
