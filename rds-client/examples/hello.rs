//! Greets the `echo` example and prints its answer: `hello 127.0.0.1:0 127.0.0.1:4000`.

use std::env;
use std::error::Error;
use std::time::Duration;

use rds_client::RdsSocket;

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = env::args().skip(1);
    let socket = RdsSocket::bind(args.next().as_deref().unwrap_or("127.0.0.1:0"))?;
    socket.connect(args.next().as_deref().unwrap_or("127.0.0.1:4000"))?;
    socket.set_report_undelivered(true);
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;

    socket.send(b"hello")?;
    socket.recv_with(|answer, from| println!("{from} says {}", answer.escape_ascii()))?;
    Ok(())
}
