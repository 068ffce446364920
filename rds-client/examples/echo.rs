//! Answers every message with itself: `echo 127.0.0.1:4000`.

use std::{env, io};

use rds_client::{MAX_MESSAGE, RdsSocket};

fn main() -> io::Result<()> {
    let socket = RdsSocket::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:4000"))?;
    println!("listening on {}", socket.local_addr()?);
    let mut buffer = vec![0; MAX_MESSAGE];
    loop {
        let (len, from) = socket.recv_from(&mut buffer)?;
        // Waiting here would let one client that does not read hold up all the others.
        if let Err(error) = socket.try_send_to(&buffer[..len], from) {
            eprintln!("no answer for {from}: {error}");
        }
    }
}
