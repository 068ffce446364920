//! What the library adds to a call: the same socket through libc and through its `Endpoint`, and
//! another file with and without the library. It needs a daemon that serves 127.0.0.1.
//!
//! ```sh
//! cargo build --release -p rds-preload --lib --example overhead
//! LD_PRELOAD=target/release/librds_preload.so target/release/examples/overhead
//! ```

#![allow(unsafe_code)]

use std::error::Error;
use std::hint::black_box;
use std::io::{self, IoSlice};
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::time::Instant;

use rds_client::ipc::{Blocking, Endpoint, Received};

const AF_RDS: i32 = 21;
const LEN: usize = 64;
/// Few enough that no buffer fills.
const CALLS: u32 = 2000;
const ROUNDS: usize = 500;

/// Keeps the fastest round, in nanoseconds a call: the others were disturbed.
fn time(best: &mut f64, mut call: impl FnMut() -> usize) {
    let start = Instant::now();
    (0..CALLS).for_each(|_| assert_eq!(call(), LEN));
    *best = best.min(start.elapsed().as_nanos() as f64 / f64::from(CALLS));
}

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: it takes no pointers.
    let fd = unsafe { libc::socket(AF_RDS, libc::SOCK_SEQPACKET, 0) };
    if fd < 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: the descriptor is new. This type is used only to call libc's `send` and `recv`.
    let socket = unsafe { UdpSocket::from_raw_fd(fd) };
    let (fd, endpoint) = (socket.as_fd(), Endpoint::adopt(socket.as_fd())?);
    socket.connect(endpoint.bind(fd, "127.0.0.1:0".parse()?, None)?)?;

    let mut data = [0; LEN];
    let [mut send, mut recv, mut other] = [[f64::MAX; 2]; 3];
    let (zeros, read) = (std::fs::File::open("/dev/zero")?, libc_read()?);
    for _ in 0..ROUNDS {
        time(&mut send[0], || socket.send(black_box(&data)).unwrap_or(0));
        endpoint.flush(None)?;
        time(&mut recv[0], || socket.recv(black_box(&mut data)).unwrap_or(0));
        time(&mut send[1], || {
            endpoint.send(fd, None, &[IoSlice::new(black_box(&data))], Blocking::Yes).unwrap_or(0)
        });
        endpoint.flush(None)?;
        time(&mut recv[1], || {
            let copy = |received: Received<'_>| {
                let Received::Message(message) = received else { return 0 };
                black_box(&mut data)[..message.payload.len()].copy_from_slice(message.payload);
                message.payload.len()
            };
            endpoint.receive(fd, Blocking::Yes, false, copy).unwrap_or(0)
        });
        for (best, read) in other.iter_mut().zip([libc::read, read]) {
            // SAFETY: the buffer has that length.
            time(best, || unsafe {
                read(zeros.as_raw_fd(), data.as_mut_ptr().cast(), LEN) as usize
            });
        }
    }
    println!("{:20} {:>8} {:>8}", "ns a call", "library", "beneath");
    for (name, [with, without]) in [("send", send), ("recv", recv), ("read /dev/zero", other)] {
        println!("{name:20} {with:8.1} {without:8.1}");
    }
    Ok(())
}

type Read = unsafe extern "C" fn(i32, *mut libc::c_void, usize) -> isize;

/// glibc's other name for `read`, which the library leaves alone.
fn libc_read() -> Result<Read, &'static str> {
    // SAFETY: the name is a C string, and the function has this type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"__read".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Read>>(address).ok_or("this needs glibc")
    }
}
