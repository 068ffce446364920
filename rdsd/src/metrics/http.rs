//! Just enough HTTP for a Prometheus scrape: one `GET` on each connection.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: usize = 8192;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Makes the text of a scrape.
pub type Render = Rc<dyn Fn() -> String>;

/// A local task that ends when this is dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A port that is bound but not yet answered, so that a change can still be abandoned.
pub struct Port(TcpListener);

impl Port {
    /// Binds `address`.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener).map(Self)
    }

    /// The address, with the port that was chosen if 0 was asked for.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Starts answering, in the current `LocalSet`.
    pub fn serve(self, render: Render) -> Server {
        Server { _task: Task(tokio::task::spawn_local(accept(self.0, render))) }
    }
}

/// Answers scrapes until it is dropped.
pub struct Server {
    _task: Task,
}

async fn accept(listener: TcpListener, render: Render) {
    let mut clients = VecDeque::<Task>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        clients.retain(|client| !client.0.is_finished());
        // The oldest is closed, so that idle connections cannot keep Prometheus out.
        if clients.len() == MAX_CLIENTS {
            clients.pop_front();
        }
        let exchange = tokio::time::timeout(REQUEST_TIMEOUT, answer(stream, render.clone()));
        clients.push_back(Task(tokio::task::spawn_local(async { drop(exchange.await) })));
        tokio::task::yield_now().await;
    }
}

async fn answer(mut stream: TcpStream, render: Render) -> io::Result<()> {
    let mut request = vec![0; MAX_REQUEST_BYTES];
    let mut length = 0;
    let response = loop {
        let count = stream.read(&mut request[length..]).await?;
        length += count;
        match respond(&request[..length], &*render) {
            Some(response) => break response,
            None if count == 0 => break response("400 Bad Request", "Incomplete request.\n", true),
            None => {}
        }
    };
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with unread bytes would reset the connection and could cut the response short.
    tokio::io::copy(&mut stream.take(1 << 16), &mut tokio::io::sink()).await.map(drop)
}

/// `None` until the request is complete.
fn respond(bytes: &[u8], render: &dyn Fn() -> String) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) => return None,
        Err(error) => return Some(response("400 Bad Request", &format!("{error}\n"), true)),
    }
    let with_body = request.method != Some("HEAD");
    Some(match (request.method?, request.path?.split('?').next()?) {
        ("GET" | "HEAD", "/metrics" | "/") => response("200 OK", &render(), with_body),
        ("GET" | "HEAD", _) => response("404 Not Found", "Try /metrics.\n", with_body),
        _ => response("405 Method Not Allowed", "Use GET.\n", with_body),
    })
}

fn response(status: &str, body: &str, with_body: bool) -> String {
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if with_body { body } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn ask(address: SocketAddr, request: &str) -> String {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn scrapes_are_answered_whatever_other_clients_do() {
        let test = async {
            let port = Port::bind(([127, 0, 0, 1], 0).into()).unwrap();
            let address = port.address().unwrap();
            let _server = port.serve(Rc::new(|| "up 1\n".to_owned()));
            let mut idle = Vec::new();
            for _ in 0..3 * MAX_CLIENTS {
                idle.push(TcpStream::connect(address).await.unwrap());
            }
            let endless = format!("GET /{}", "x".repeat(2 * MAX_REQUEST_BYTES));
            for (request, status, end) in [
                ("GET /metrics?x=1 HTTP/1.1\r\nHost: a\r\n\r\n", "200", "\r\n\r\nup 1\n"),
                ("HEAD /metrics HTTP/1.0\r\n\r\n", "200", "\r\n\r\n"),
                ("GET /other HTTP/1.1\r\n\r\n", "404", "Try /metrics.\n"),
                ("POST /metrics HTTP/1.1\r\n\r\n", "405", "Use GET.\n"),
                ("\x16\x03\x01", "400", "\n"),
                (&endless, "400", "Incomplete request.\n"),
            ] {
                let reply = ask(address, request).await;
                assert!(reply[9..].starts_with(status) && reply.ends_with(end), "{reply}");
            }
            assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0, "the oldest was closed");
        };
        tokio::task::LocalSet::new().run_until(test).await;
    }
}
