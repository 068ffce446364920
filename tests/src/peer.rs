//! A scripted TCP peer. It plays a kernel by default, and can write any bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rds_proto::wire::{Extensions, HEADER_LEN, Header, PING_PORT, PROBE_PORT, TCP_PORT};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{TIMEOUT, wait_for};

/// The source port of [`Peer::send`].
pub const PORT: u16 = 7000;

/// A header and its payload.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The header.
    pub header: Header,
    /// The payload.
    pub payload: Vec<u8>,
}

/// The RDS port of a scripted host.
pub struct Listener(TcpListener);

impl Listener {
    /// Listens on `local`.
    pub fn bind(local: IpAddr) -> Self {
        let listener = TcpListener::bind((local, TCP_PORT)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// Waits for a daemon to dial.
    #[track_caller]
    pub fn accept(&self) -> Peer {
        wait_for("the daemon to dial", || self.try_accept())
    }

    /// A link that is waiting already.
    pub fn try_accept(&self) -> Option<Peer> {
        self.0.accept().ok().map(|(stream, _)| Peer::new(stream))
    }
}

impl Drop for Listener {
    /// Closing is not enough while a child that is being started holds a copy.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// One TCP connection to a daemon.
pub struct Peer {
    /// The connection.
    pub stream: TcpStream,
    /// The sequence of the next message. Copy it to the next connection to be the same kernel.
    pub sequence: u64,
}

impl Peer {
    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self { stream, sequence: 1 }
    }

    /// Dials the daemon at `remote` from `local`.
    #[track_caller]
    pub fn dial(local: IpAddr, remote: IpAddr) -> Self {
        Self::dial_from((local, 0).into(), remote)
    }

    /// The same, from a given port.
    #[track_caller]
    pub fn dial_from(local: SocketAddr, remote: IpAddr) -> Self {
        let remote = SocketAddr::new(remote, TCP_PORT);
        let socket = Socket::new(Domain::for_address(remote), Type::STREAM, None).unwrap();
        socket.bind(&local.into()).unwrap();
        socket.connect(&remote.into()).unwrap();
        Self::new(socket.into())
    }

    /// Writes a header as it is, and a payload.
    #[track_caller]
    pub fn write(&mut self, header: Header, payload: &[u8]) {
        self.stream.write_all(&[header.bytes(), payload].concat()).unwrap();
    }

    /// Gives a header the next sequence.
    pub fn number(&mut self, header: Header) -> Header {
        self.sequence += 1;
        Header { sequence: (self.sequence - 1).into(), ..header }
    }

    /// Sends a message from [`PORT`].
    #[track_caller]
    pub fn send(&mut self, destination: u16, payload: &[u8]) {
        let header = self.number(Header::new(PORT, destination, payload.len() as u32));
        self.write(header, payload);
    }

    /// Sends a probe with these extension bytes.
    #[track_caller]
    pub fn probe(&mut self, extensions: [u8; 16]) {
        let header = self.number(Header { extensions, ..Header::new(PROBE_PORT, PING_PORT, 0) });
        self.write(header, &[]);
    }

    /// The next frame of any kind, or `None` once the daemon has closed.
    #[track_caller]
    pub fn frame(&mut self) -> Option<Frame> {
        let mut read = || -> io::Result<Frame> {
            let mut bytes = [0; HEADER_LEN];
            self.stream.read_exact(&mut bytes)?;
            let header = *Header::peek(&bytes).unwrap();
            let mut payload = vec![0; header.check().unwrap()];
            self.stream.read_exact(&mut payload)?;
            Ok(Frame { header, payload })
        };
        match read() {
            Ok(frame) => Some(frame),
            Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("the daemon is silent"),
            Err(_) => None,
        }
    }

    /// The next message that is not for port 0. It answers pings and skips maps, as Linux does.
    #[track_caller]
    pub fn receive(&mut self) -> Option<Frame> {
        loop {
            let frame = self.frame()?;
            let (source, destination) = (frame.header.source.get(), frame.header.destination.get());
            assert!(frame.header.is_map() || frame.header.sequence != 0, "{frame:?} upsets Linux");
            if destination != PING_PORT {
                return Some(frame);
            }
            if source != PING_PORT {
                let paths = (source == PROBE_PORT).then_some(8);
                let extensions = Extensions { paths, ..Extensions::default() }.encode();
                let pong = self.number(Header { extensions, ..Header::new(PING_PORT, source, 0) });
                // If the daemon has gone, the next read says so.
                let _ = self.stream.write_all(pong.bytes());
            }
        }
    }

    /// The next message from a socket. An answer to a ping is skipped, as it may be a repeat.
    #[track_caller]
    pub fn message(&mut self) -> Frame {
        let frame = std::iter::from_fn(|| self.receive()).find(|f| f.header.source != PING_PORT);
        frame.expect("the daemon closed instead of sending")
    }

    /// Pings, and waits for the answer.
    #[track_caller]
    pub fn ping(&mut self) {
        self.send(PING_PORT, &[]);
        let pong = self.receive().expect("the daemon closed instead of answering").header;
        assert_eq!((pong.source.get(), pong.destination.get()), (PING_PORT, PORT));
    }

    /// Ends the connection with a FIN.
    pub fn close(self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        // Linux leaves nothing unread, and unread bytes would turn the FIN into a reset.
        std::thread::spawn(move || io::copy(&mut &self.stream, &mut io::sink()));
    }

    /// Ends the connection with a reset.
    pub fn reset(self) {
        SockRef::from(&self.stream).set_linger(Some(Duration::ZERO)).unwrap();
    }
}
