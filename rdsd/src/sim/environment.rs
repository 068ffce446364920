//! What a simulated engine is given in place of the host's clock and transports.

use std::cell::RefCell;
use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use rds_proto::transport::{Capabilities, Event, LinkId, LinkInfo, ListenError, Transport};
use rds_proto::{ConnKey, Failure, Time};

use super::Host;
use super::net::Net;
use crate::clock::Clock;
use crate::datapath::heuristics::Heuristic;
use crate::engine::Environment;
use crate::links::Transports;

pub type SharedNet = Rc<RefCell<Net>>;

pub fn make(net: &SharedNet, host: Host, without: Vec<Heuristic>) -> Environment {
    let port = Port { net: Rc::clone(net), host };
    Environment {
        clock: Box::new(port.clone()),
        random: net.borrow_mut().rng.fork(),
        transports: Transports::new(move |_, _| {
            Ok(Box::new(Box::new(port.clone()) as Box<dyn Transport>))
        }),
        epoll: Rc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).expect("a descriptor is free")),
        without,
    }
}

/// One host's place on the network.
#[derive(Clone)]
struct Port {
    net: SharedNet,
    host: Host,
}

impl Clock for Port {
    fn now(&self) -> Time {
        self.net.borrow().now
    }

    fn uptime(&self) -> Duration {
        self.now() - Time::default()
    }

    fn wall(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.uptime()
    }

    fn boot_id(&self) -> u128 {
        1
    }

    fn sleep(&self, _: Duration) {
        panic!("the engine blocked");
    }

    fn skip(&self, _: Duration) {
        panic!("only the world moves the clock");
    }
}

impl Transport for Port {
    /// A zero-copy send is copied all the same, but the log must treat its pages as shared.
    fn capabilities(&self) -> Capabilities {
        let (mut capabilities, tcp) = (Capabilities::default(), self.net.borrow().is_tcp());
        (capabilities.zero_copy, capabilities.busy_poll) = (tcp, tcp);
        capabilities
    }

    fn listen(&mut self, _: IpAddr) -> Result<(), ListenError> {
        self.net.borrow_mut().listening[self.host] = true;
        Ok(())
    }

    fn unlisten(&mut self, _: IpAddr) {
        self.net.borrow_mut().listening[self.host] = false;
    }

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        Ok(self.net.borrow_mut().connect(key))
    }

    fn accept(&mut self, link: LinkId) -> Result<(), Failure> {
        self.net.borrow_mut().accept(link);
        Ok(())
    }

    fn write(&mut self, link: LinkId, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        // One byte more than can ever fit is enough to make the write a short one.
        let most = self.net.borrow().wiring.window + 1;
        let mut bytes = Vec::new();
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(most - bytes.len())]);
        }
        self.net.borrow_mut().write(link, &bytes)
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        self.net.borrow_mut().read(link, into)
    }

    fn in_flight(&self, link: LinkId) -> Option<usize> {
        self.net.borrow().in_flight(link)
    }

    fn half_close(&mut self, link: LinkId) {
        self.net.borrow_mut().half_close(link);
    }

    fn seal(&mut self, link: LinkId) {
        self.net.borrow_mut().seal(link);
    }

    fn close(&mut self, link: LinkId) {
        self.net.borrow_mut().close(link);
    }

    fn info(&self, _: LinkId) -> Option<LinkInfo> {
        None
    }

    fn poll(&mut self, _: Time, events: &mut Vec<Event>) {
        events.extend(self.net.borrow_mut().events[self.host].drain(..).map(|(_, event)| event));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.net.borrow().events[self.host].is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("the world wakes an engine for its events")
    }
}
