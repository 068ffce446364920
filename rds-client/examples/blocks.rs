//! A block server, as a database would have: `blocks serve 127.0.0.1:4000`, and then
//! `blocks use 127.0.0.1:0 127.0.0.1:4000`.
//!
//! A request is a few bytes and a cookie. The server moves the block itself, straight from or to
//! the client's memory, and then says that it is done.

use std::net::SocketAddr;
use std::time::Duration;
use std::{env, io};

use rds_client::RdsSocket;
use rds_client::rdma::Remote;

const BLOCK: usize = 8192;
const GET: u8 = 0;
const PUT: u8 = 1;

fn serve(socket: &RdsSocket) -> io::Result<()> {
    println!("listening on {}", socket.local_addr()?);
    let (mut blocks, mut request) = (vec![vec![0; BLOCK]; 256], [0; 2]);
    loop {
        let (2, client, Some(cookie)) = socket.recv_with_cookie(&mut request)? else { continue };
        let (block, memory) = (&mut blocks[usize::from(request[1])], Remote::new(client, cookie));
        // The message arrives only once the bytes have been moved.
        let memory = memory.with_message(b"done");
        let outcome = match request[0] {
            GET => socket.rdma_write(memory, block)?.wait(),
            _ => socket.rdma_read(memory, vec![0; BLOCK])?.wait().map(|bytes| *block = bytes),
        };
        if let Err(error) = outcome {
            eprintln!("{client}: {error}");
        }
    }
}

/// Lends the server a block's worth of memory for one request.
fn ask(
    socket: &RdsSocket,
    server: SocketAddr,
    request: [u8; 2],
    bytes: Vec<u8>,
) -> io::Result<Vec<u8>> {
    let region = socket.register(bytes)?;
    socket.send_with_cookie(&request, server, region.cookie())?;
    socket.recv(&mut [0; 4])?;
    Ok(region.into_vec())
}

fn main() -> io::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(&RdsSocket::bind(*address)?),
        ["use", address, server] => {
            let (socket, server) =
                (RdsSocket::bind(*address)?, server.parse().map_err(io::Error::other)?);
            socket.set_read_timeout(Some(Duration::from_secs(10)))?;
            let written = ask(&socket, server, [PUT, 7], b"a block!".repeat(BLOCK / 8))?;
            let read = ask(&socket, server, [GET, 7], vec![0; BLOCK])?;
            println!("block 7 came back {}", if read == written { "the same" } else { "changed" });
            Ok(())
        }
        _ => Err(io::Error::other("usage: blocks serve ADDRESS | blocks use ADDRESS SERVER")),
    }
}
