//! Asks several `echo` examples at once from one socket, and gives up on the silent ones:
//! `tokio_fan_out 127.0.0.1:0 127.0.0.1:4000 127.0.0.1:4001`.

use std::collections::BTreeSet;
use std::env;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use rds_client::tokio::RdsSocket;
use tokio::time::{Instant, timeout_at};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut args = env::args().skip(1);
    let socket = RdsSocket::bind(args.next().ok_or("usage: tokio_fan_out LOCAL PEER...")?).await?;
    let mut silent = args.map(|peer| peer.parse()).collect::<Result<BTreeSet<SocketAddr>, _>>()?;
    for &peer in &silent {
        socket.send_to(b"hello", peer).await?;
    }

    let (deadline, mut buffer) = (Instant::now() + Duration::from_secs(10), [0; 64]);
    while !silent.is_empty() {
        let Ok(answer) = timeout_at(deadline, socket.recv_from(&mut buffer)).await else { break };
        let (len, from) = answer?;
        println!("{from} says {}", buffer[..len].escape_ascii());
        silent.remove(&from);
    }
    for peer in silent {
        println!("{peer} is silent");
        socket.cancel(peer)?;
    }
    Ok(())
}
