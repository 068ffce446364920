//! The calling program's memory.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use libc::{c_int, socklen_t};
use rustix::io::Errno;

use crate::Result;

/// Linux maps nothing below this.
const LOWEST: usize = 4096;
/// Nor, for a program, above this. Elsewhere a pointer's top bits may be a tag.
const HIGHEST: usize = if cfg!(target_arch = "x86_64") { isize::MAX as usize } else { usize::MAX };

/// A pointer from the program, which vouches for it as it would to libc.
///
/// It can be made only by being an argument of an exported function, or a field of something read
/// through another. One that no program could have mapped gives `EFAULT`.
#[repr(transparent)]
pub struct User<T>(*mut T);

impl<T> Clone for User<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for User<T> {}

/// A type of which any bytes are a value.
///
/// # Safety
/// That must be so.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($kind:ty),*) => {
        // SAFETY: each consists of integers and raw pointers.
        $(unsafe impl Plain for $kind {})*
    };
}

plain!(u8, u16, u32, u64, usize, c_int, Buffer, Header, Batched);
plain!(libc::timespec, libc::timeval);

// SAFETY: it is nothing but its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

impl<T> User<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    /// # Safety
    /// The program gave this number as a pointer to `T`.
    pub unsafe fn from_address(address: usize) -> Self {
        Self(ptr::with_exposed_provenance_mut(address))
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The same place as another type.
    #[inline]
    pub fn cast<U>(self) -> User<U> {
        User(self.0.cast())
    }

    /// Element `index` of an array that the program has said is that long.
    #[inline]
    pub fn at(self, index: usize) -> Self {
        Self(if self.is_null() { self.0 } else { self.0.wrapping_add(index) })
    }

    /// The field at this offset.
    #[inline]
    pub fn field<U>(self, offset: usize) -> User<U> {
        self.cast::<u8>().at(offset).cast()
    }

    /// For handing to libc.
    pub fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline]
    fn check(self, count: usize) -> Result<*mut T> {
        let end = self.0.addr().checked_add(count.saturating_mul(size_of::<T>()));
        let fits = end.is_some_and(|end| end <= HIGHEST);
        if self.0.addr() >= LOWEST && fits { Ok(self.0) } else { Err(Errno::FAULT) }
    }
}

impl<T: Plain> User<T> {
    #[inline]
    pub fn read(self) -> Result<T> {
        // SAFETY: the program vouches for the memory, and any bytes will do.
        Ok(unsafe { self.check(1)?.read_unaligned() })
    }

    #[inline]
    pub fn write(self, value: T) -> Result<()> {
        // SAFETY: the program vouches for the memory.
        unsafe { self.check(1)?.write_unaligned(value) };
        Ok(())
    }

    /// An array that the program leaves alone during the call.
    #[inline]
    pub fn slice<'call>(self, count: usize) -> Result<&'call [T]> {
        match count {
            0 => Ok(&[]),
            _ if !self.0.is_aligned() => Err(Errno::FAULT),
            // SAFETY: it is not null, and the program vouches for the memory.
            _ => Ok(unsafe { slice::from_raw_parts(self.check(count)?, count) }),
        }
    }
}

impl User<u8> {
    #[inline]
    pub fn write_bytes(self, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the program vouches for the memory, and has no pointer to the library's.
            unsafe {
                ptr::copy_nonoverlapping(bytes.as_ptr(), self.check(bytes.len())?, bytes.len())
            };
        }
        Ok(())
    }
}

/// Reads a length as Linux does, where it is signed.
#[inline]
pub fn length(len: socklen_t) -> Result<usize> {
    usize::try_from(len as c_int).map_err(|_| Errno::INVAL)
}

/// `struct iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Buffer {
    pub start: User<u8>,
    pub len: usize,
}

impl Buffer {
    /// Whether it can be read and written, and viewed as a slice.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.start.check(self.len).is_ok() && self.len <= isize::MAX as usize
    }

    /// Its bytes, for writing to, unless it is not valid.
    #[inline(always)]
    pub fn as_uninit<'call>(&self) -> Option<&'call mut [MaybeUninit<u8>]> {
        // SAFETY: the program vouches for the memory, and leaves it alone during the call.
        self.is_valid().then(|| unsafe { slice::from_raw_parts_mut(self.start.0.cast(), self.len) })
    }
}

/// `struct msghdr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub name: User<u8>,
    pub name_len: socklen_t,
    pub buffers: User<Buffer>,
    pub buffer_count: usize,
    pub control: User<u8>,
    pub control_len: usize,
    pub flags: c_int,
}

/// `struct mmsghdr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Batched {
    pub header: Header,
    pub len: u32,
}

impl User<Batched> {
    /// Reports how many bytes the entry's message had.
    pub fn set_len(self, len: usize) -> Result<()> {
        self.field(std::mem::offset_of!(Batched, len)).write(len as u32)
    }
}

const _: () = assert!(size_of::<Batched>() == size_of::<libc::mmsghdr>());
