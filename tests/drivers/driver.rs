//! The Rust library behind the commands of `tests/e2e/languages/driver.rs`.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rds_client::{Arrival, MAX_MESSAGE, Notice, RdsSocket};
use serde_json::json;

fn address(host: &str, port: &str) -> SocketAddr {
    SocketAddr::new(host.parse().unwrap(), port.parse().unwrap())
}

fn number(text: &str) -> usize {
    text.parse().unwrap()
}

fn millis(text: &str) -> Option<Duration> {
    Some(Duration::from_millis(text.parse().unwrap())).filter(|time| !time.is_zero())
}

fn receive(socket: &RdsSocket) -> io::Result<String> {
    let mut buffer = vec![0; MAX_MESSAGE];
    let line = match socket.recv_any(&mut buffer)? {
        Arrival::Message { len, from } => {
            format!("message {} {} {}", from.ip(), from.port(), buffer[..len].escape_ascii())
        }
        Arrival::Notice(Notice::Undelivered { to, cause }) => {
            format!("{} {} {}", json!(cause), to.ip(), to.port())
        }
        Arrival::Notice(Notice::Peer { address, change }) => format!("{} {address}", json!(change)),
        other => format!("{other:?}"),
    };
    Ok(line.replace('"', ""))
}

fn perform(socket: &RdsSocket, words: &[&str]) -> io::Result<String> {
    match *words {
        ["timeout", time] => {
            socket.set_read_timeout(millis(time))?;
            socket.set_write_timeout(millis(time))?;
        }
        ["tos", tos] => socket.set_tos(number(tos) as u8)?,
        ["expiry", time] => socket.set_expiry(millis(time))?,
        ["buffers", size] => {
            socket.set_send_buffer_size(number(size))?;
            socket.set_recv_buffer_size(number(size))?;
        }
        ["notices"] => {
            socket.set_report_undelivered(true);
            socket.set_peer_notices(true)?;
        }
        ["send", host, port, size, text] => {
            let message = "0".repeat(number(size) - text.len()) + text;
            socket.send_to(message.as_bytes(), address(host, port))?;
        }
        ["receive"] => return receive(socket),
        ["echo", count] => {
            for _ in 0..number(count) {
                socket.recv_with(|message, from| socket.send_to(message, from))??;
            }
        }
        ["cancel", host, port] => socket.cancel(address(host, port))?,
        ["flush"] => socket.flush_timeout(socket.write_timeout()?.unwrap_or(Duration::MAX))?,
        _ => panic!("no such command: {words:?}"),
    }
    Ok(String::new())
}

fn main() {
    let mut socket = None;
    for line in io::stdin().lines().map(Result::unwrap) {
        let outcome = match line.split(' ').collect::<Vec<_>>()[..] {
            ["bind", host, port] => RdsSocket::bind(address(host, port))
                .and_then(|bound| Ok(socket.insert(bound).local_addr()?.port().to_string())),
            ["close"] => Ok(socket.take()).map(|_| String::new()),
            ref words => perform(socket.as_ref().unwrap(), words),
        };
        match outcome {
            Ok(answer) => println!("ok {answer}"),
            Err(error) => {
                let is_alike =
                    |&errno: &i32| io::Error::from_raw_os_error(errno).kind() == error.kind();
                println!("error {} {error}", (1..134).find(is_alike).unwrap_or(0));
            }
        }
    }
    // With no chance for the library to tidy up.
    std::process::exit(0);
}
