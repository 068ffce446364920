//! An application with one socket on the engine.

use std::fs::File;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rds_ipc::{Blocking, Endpoint, Received};
use rdsd::engine::{Credentials, Engine, SocketNumber};

use crate::operator::Operator;

pub struct Application {
    pub number: SocketNumber,
    /// What it is bound to.
    pub address: Option<SocketAddr>,
    pub descriptor: OwnedFd,
    pub endpoint: Endpoint,
    pub file: File,
    /// Once it has damaged its own memory, the library is of no more use to it.
    pub rogue: bool,
    pub operator: Option<Operator>,
}

impl Application {
    pub fn open(engine: &mut Engine, uid: u32, address: Option<SocketAddr>) -> Option<Self> {
        let opened = engine.open_socket(Credentials { uid, pid: 0 }).ok()?;
        let endpoint = Endpoint::from_new_files(&opened.files, None).expect("the files are new");
        let address = address.and_then(|address| engine.bind(opened.number, address, None).ok());
        let [file, ..] = opened.files;
        let (number, descriptor) = (opened.number, opened.descriptor);
        Some(Self {
            number,
            address,
            descriptor,
            endpoint,
            file: file.into(),
            rogue: false,
            operator: None,
        })
    }

    pub fn send(&self, to: Option<SocketAddr>, payload: &[u8]) -> bool {
        self.endpoint.send(&self.descriptor, to, &[IoSlice::new(payload)], Blocking::No).is_ok()
    }

    /// The next message, after whatever notices come before it.
    pub fn receive(&self) -> Option<(SocketAddr, Vec<u8>)> {
        let copy = |item: Received<'_>| match item {
            Received::Message(message) => Some((message.source(), message.payload.to_vec())),
            _ => None,
        };
        let next = || self.endpoint.receive(&self.descriptor, Blocking::No, false, copy).ok();
        std::iter::from_fn(next).flatten().next()
    }

    /// Keeps the socket open, and never touches its files again.
    pub fn into_descriptor(self) -> OwnedFd {
        self.descriptor
    }
}
