//! Measures a one-way stream with one of the ways to send and receive.
//!
//! `rate copy|in-place|batch SIZE SECONDS`
//!
//! It does what `bench/baseline.c` does: it sends from 127.0.0.2 to 127.0.0.1 with 4 MiB buffers, and
//! numbers each message every 4 KiB and in its last word. The sender's daemon is at
//! `PEER_RDSD_SOCKET`.

use std::error::Error;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rds_client::RdsSocket;

const BUFFER: usize = 4 << 20;
const BATCH: usize = 64;

#[derive(Clone, Copy)]
enum Calls {
    Copy,
    InPlace,
    Batch,
}

/// Where a message has its number.
fn places(size: usize) -> impl Iterator<Item = usize> {
    (0..=size - 16).step_by(4096).chain([size - 8])
}

fn stamp(message: &mut [u8], number: u64) -> usize {
    places(message.len()).for_each(|at| message[at..][..8].copy_from_slice(&number.to_ne_bytes()));
    message.len()
}

fn send(socket: &RdsSocket, to: SocketAddr, calls: Calls, size: usize) -> io::Result<()> {
    let (mut buffer, mut numbers) = (vec![0x5a; BATCH * size], 0..);
    while let Some(number) = numbers.next() {
        match calls {
            Calls::Copy => {
                stamp(&mut buffer[..size], number);
                socket.send_to(&buffer[..size], to)?;
            }
            Calls::InPlace => _ = socket.send_with(size, to, |message| stamp(message, number))?,
            Calls::Batch => {
                let mut batch = [(&[][..], to); BATCH];
                let numbered =
                    buffer.chunks_mut(size).zip([number].into_iter().chain(&mut numbers));
                for ((message, number), entry) in numbered.zip(&mut batch) {
                    stamp(message, number);
                    entry.0 = message;
                }
                let mut rest = &batch[..];
                while !rest.is_empty() {
                    rest = &rest[socket.send_batch(rest)?..];
                }
            }
        }
    }
    Ok(())
}

/// Receives for at least this long, from message `next` on. Returns messages a second.
fn receive(
    socket: &RdsSocket,
    (calls, size): (Calls, usize),
    next: &mut u64,
    time: Duration,
) -> io::Result<f64> {
    let (start, first, mut buffer) = (Instant::now(), *next, vec![0; size]);
    let mut check = |message: &[u8], _| {
        let is_numbered = |at: usize| message[at..][..8] == next.to_ne_bytes();
        assert!(message.len() == size && places(size).all(is_numbered), "message {next} is wrong");
        *next += 1;
    };
    while start.elapsed() < time {
        for _ in 0..=(16 << 10) / size {
            match calls {
                Calls::Copy => {
                    let (len, from) = socket.recv_from(&mut buffer)?;
                    check(&buffer[..len], from);
                }
                Calls::InPlace => socket.recv_with(&mut check)?,
                Calls::Batch => _ = socket.recv_batch(BATCH, &mut check)?,
            }
        }
    }
    Ok((*next - first) as f64 / start.elapsed().as_secs_f64())
}

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<_> = env::args().skip(1).collect();
    let usage = "usage: rate copy|in-place|batch SIZE SECONDS, with a SIZE of at least 16";
    let [calls, size, seconds] = &words[..] else { return Err(usage.into()) };
    let (size, time) = (size.parse()?, Duration::try_from_secs_f64(seconds.parse()?)?);
    let calls = match (calls.as_str(), size) {
        ("copy", 16..) => Calls::Copy,
        ("in-place", 16..) => Calls::InPlace,
        ("batch", 16..) => Calls::Batch,
        _ => return Err(usage.into()),
    };
    let receiver = RdsSocket::bind("127.0.0.1:0")?;
    let sender = match env::var_os("PEER_RDSD_SOCKET") {
        Some(daemon) => RdsSocket::bind_at(daemon, "127.0.0.2:0")?,
        None => RdsSocket::bind("127.0.0.2:0")?,
    };
    receiver.set_recv_buffer_size(BUFFER)?;
    receiver.set_read_timeout(Some(Duration::from_secs(10)))?;
    sender.set_send_buffer_size(BUFFER)?;

    let to = receiver.local_addr()?;
    thread::spawn(move || send(&sender, to, calls, size).map_err(|e| eprintln!("rate: {e}")));
    let mut next = 0;
    receive(&receiver, (calls, size), &mut next, time / 10)?;
    println!("{:.0} msg/s", receive(&receiver, (calls, size), &mut next, time * 9 / 10)?);
    Ok(())
}
