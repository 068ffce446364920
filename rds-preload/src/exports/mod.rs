//! The functions that replace libc's. `poll`, `select` and `epoll` need none.

mod descriptors;
mod io;
mod sockets;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rds_posix::errno;

/// The next definition of a function that the library replaces, which is usually libc's.
struct NextSymbol {
    /// With its terminating zero.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl NextSymbol {
    const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Null if this libc has no such function.
    #[inline]
    fn address(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() { self.look_up() } else { address }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let name = CStr::from_bytes_with_nul(self.name.as_bytes()).unwrap_or_default();
        let errno = errno::get();
        // SAFETY: the name is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
        if address.is_null() {
            // SAFETY: it only clears the message, which the program would take for its own.
            unsafe { libc::dlerror() };
        }
        errno::set(errno);
        self.address.store(address, Relaxed);
        address
    }
}

/// Exports functions under libc's names. In each body, `next()` calls libc's with the same
/// arguments. It is looked up as the library loads, because `dlsym` is unsafe in a signal handler.
macro_rules! interpose {
    ($(fn $name:ident($($arg:ident: $kind:ty),*) -> $result:ty = |$next:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($arg: $kind),*) -> $result {
            static NEXT: super::NextSymbol = super::NextSymbol::new(concat!(stringify!($name), "\0"));
            extern "C" fn on_load() {
                NEXT.address();
            }
            #[used]
            #[unsafe(link_section = ".init_array")]
            static ON_LOAD: extern "C" fn() = on_load;

            let $next = move || -> $result {
                type Function = Option<unsafe extern "C-unwind" fn($($kind),*) -> $result>;
                // SAFETY: it is null, or libc's function of this name and type.
                match unsafe { std::mem::transmute::<*mut libc::c_void, Function>(NEXT.address()) } {
                    // SAFETY: the arguments are those that the program meant for it.
                    Some(function) => unsafe { function($($arg),*) },
                    None => rds_posix::errno::finish(Err(rustix::io::Errno::NOSYS)),
                }
            };
            $body
        }
    )*};
}

use interpose;
