//! The transport's interface and its event loop.

mod handshake;
mod listener;
mod route;
mod versions;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use listener::Listener;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rds_proto::DropReason::{IbQpEvent, IbUmmod};
use rds_proto::operation::Performed;
use rds_proto::transport::{BounceRegion, Event, LinkId, LinkInfo, ListenError, Transport};
use rds_proto::{ConnKey, Failure, Time, TransportKind};
use rds_rdma_sys::LoadError;
use versions::Versions;

use crate::devices::{Devices, Source};
use crate::link::{Link, Live};
use crate::settings::{Settings, SettingsError};
use crate::verbs::Libraries;
use crate::verbs::bounce::Bounce;
use crate::verbs::cm::EventChannel;
use crate::verbs::completion::{Batch, CompletionQueue};
use crate::verbs::destroyer;
use crate::verbs::device::{AsyncEvent, ContextKey};
use crate::verbs::dial::Dial;
use crate::verbs::resolver::Resolver;

/// How often to look for what no event tells: devices and addresses that come, go or move.
const TICK: Duration = Duration::from_millis(500);
/// How often a busy daemon pays for a system call to look at the descriptors.
const DESCRIPTOR_INTERVAL: Duration = Duration::from_micros(500);
/// Events taken from one descriptor in one poll.
const EVENTS_PER_POLL: usize = 16;

/// Why the transport cannot be made at all.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The RDMA libraries are not installed.
    #[error("transport {0} needs the RDMA libraries: {1}")]
    Libraries(TransportKind, LoadError),
    /// A setting is out of range.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// Only `ib` and `iwarp` run on verbs.
    #[error("{0} is not an RDMA transport")]
    Kind(TransportKind),
    /// The process is out of descriptors or memory.
    #[error("cannot make the transport's descriptors: {0}")]
    Descriptors(#[from] nix::Error),
}

/// RDS on the host's InfiniBand and RoCE devices, or on its iWARP devices.
///
/// Devices need not be there when it is made. It belongs to one thread.
pub struct IbTransport {
    kind: TransportKind,
    settings: Settings,
    lib: Libraries,
    links: BTreeMap<u64, Box<Link>>,
    /// Closed attempts that cannot be released yet: see [`Link::close`].
    abandoned: BTreeMap<u64, Live>,
    /// By key.
    bounces: BTreeMap<u32, Bounce>,
    listeners: Vec<Listener>,
    versions: Versions,
    /// Started by the first attempt.
    resolver: Option<Resolver>,
    /// What the next poll will report.
    events: Vec<Event>,
    devices: Devices,
    cm: Option<Rc<EventChannel>>,
    epoll: Rc<Epoll>,
    /// Signalled by calls on other threads as they return.
    calls: Arc<EventFd>,
    batch: Box<Batch>,
    /// Links that the current completions belong to.
    touched: Vec<u64>,
    next_tick: Time,
    next_descriptor_poll: Time,
    /// The last poll of the descriptors found something, so a descriptor may be readable with no
    /// edge to come.
    unfinished: bool,
}

/// Names a link or listener. Devices, and so their events, are shared by the whole process.
fn next_token() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl IbTransport {
    /// Loads the libraries. `kind` is [`TransportKind::Ib`] or [`TransportKind::Iwarp`].
    pub fn new(kind: TransportKind, settings: Settings) -> Result<Self, OpenError> {
        if !kind.is_rdma() {
            return Err(OpenError::Kind(kind));
        }
        settings.check()?;
        let lib = Libraries::load().map_err(|error| OpenError::Libraries(kind, error))?;
        let epoll = Rc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let calls = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        epoll.add(&calls, Source::Calls.interest())?;
        let mut devices = Devices::new(lib, kind, epoll.clone());
        devices.scan();
        Ok(Self {
            kind,
            settings,
            lib,
            links: BTreeMap::new(),
            abandoned: BTreeMap::new(),
            bounces: BTreeMap::new(),
            listeners: Vec::new(),
            versions: Versions::default(),
            resolver: None,
            events: Vec::new(),
            devices,
            cm: None,
            epoll,
            calls,
            batch: Box::default(),
            touched: Vec::new(),
            next_tick: Time::default(),
            next_descriptor_poll: Time::default(),
            unfinished: false,
        })
    }

    /// What new links ask for.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// Whether a link could have exactly `settings` on every device that is there now. This
    /// registers a link's memory on each, gives it back, and changes nothing.
    pub fn check_settings(&self, settings: Settings) -> Result<(), SettingsError> {
        settings.check()?;
        self.devices.open.iter().try_for_each(|device| device.check(settings))
    }

    /// Applies to links made from now on. It fails only for values that are out of range, and so
    /// never after [`IbTransport::check_settings`] has passed.
    pub fn set_settings(&mut self, settings: Settings) -> Result<(), SettingsError> {
        settings.check().map(|()| self.settings = settings)
    }

    fn insert(&mut self, link: Link) {
        self.links.insert(link.id.0, Box::new(link));
    }

    fn scan(&mut self) {
        let added = |name| Event::Device { name, change: "added".to_owned() };
        self.events.extend(self.devices.scan().into_iter().map(added));
    }

    fn fail_links_on(&mut self, device: ContextKey, failure: &Failure) {
        for link in self.links.values_mut().filter(|link| link.is_on(device)) {
            link.fail(failure.clone(), &mut self.events);
        }
    }

    fn remove_device(&mut self, device: ContextKey) {
        let name = self.devices.get(device).map(|device| device.context().name.clone());
        let failure =
            IbUmmod.with(format!("{} was removed", name.as_deref().unwrap_or("the device")));
        self.fail_links_on(device, &failure);
        self.abandoned.retain(|_, live| live.device != device);
        self.bounces.retain(|_, bounce| bounce.device() != device);
        self.listeners_lost(device, &failure);
        let removed = |name| Event::Device { name, change: "removed".to_owned() };
        self.events.extend(self.devices.close(device).map(removed));
    }

    /// Replaces a device's completion queues, and the links that used them.
    fn queues_broke(&mut self, device: ContextKey, what: String) {
        self.fail_links_on(device, &IbQpEvent.with(what));
        self.devices.get(device).into_iter().for_each(|device| device.queues.clear());
    }

    /// Takes a batch from each completion queue, and returns whether there may be more.
    #[inline]
    fn take_completions(&mut self) -> bool {
        let (mut more, mut broken) = (false, None);
        for device in &self.devices.open {
            for queue in &device.queues {
                let polled = queue.poll(&mut self.batch, |completion| {
                    let token = completion.token();
                    let Some(link) = self.links.get_mut(&token) else { return };
                    if let Err(failure) = link.complete(completion) {
                        link.fail(failure, &mut self.events);
                    } else if self.touched.last() != Some(&token) {
                        self.touched.push(token);
                    }
                });
                match polled {
                    Ok(full) => more |= full,
                    Err(error) => broken = Some((device.context().key(), error)),
                }
            }
        }
        for token in self.touched.drain(..) {
            self.links.get_mut(&token).into_iter().for_each(|link| link.settle(&mut self.events));
        }
        if let Some((device, error)) = broken {
            self.queues_broke(device, error.to_string());
        }
        more
    }

    /// Takes all that has completed, so that it is not overtaken by an event that ends its link.
    fn drain_completions(&mut self) {
        let queues = self.devices.open.iter().flat_map(|device| &device.queues);
        let batches = queues.map(|queue| queue.batches()).max().unwrap_or(0);
        _ = (0..batches).all(|_| self.take_completions());
    }

    /// Serves the descriptors that are ready, and returns whether any was.
    fn poll_descriptors(&mut self) -> bool {
        let mut ready = [EpollEvent::empty(); 16];
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        let ready = &ready[..count];
        if Source::Notifications.is_in(ready) {
            for device in &self.devices.open {
                // A device that fails here has been removed, which its other descriptor tells.
                _ = CompletionQueue::take_notification(&device.domain, &device.queues);
            }
        }
        let injected = self.devices.open.iter().any(|device| device.domain.has_injected_event());
        if Source::AsyncEvents.is_in(ready) || injected {
            self.drain_completions();
            let devices: Vec<_> =
                self.devices.open.iter().map(|open| open.context().key()).collect();
            for device in devices {
                _ = (0..EVENTS_PER_POLL).all(|_| self.take_async_event(device));
            }
        }
        if Source::Calls.is_in(ready) {
            _ = self.calls.read();
            self.resolutions_returned();
            self.dials_returned();
        }
        if Source::Cm.is_in(ready) {
            _ = (0..EVENTS_PER_POLL).all(|_| self.take_cm_event());
        }
        count > 0
    }

    fn take_cm_event(&mut self) -> bool {
        let Some(Ok(Some(event))) = self.cm.as_ref().map(EventChannel::next_event) else {
            return false;
        };
        self.drain_completions();
        match self.listeners.iter().position(|listener| listener.token == event.token) {
            Some(index) => self.listener_event(index, event),
            None => self.link_event(&event),
        }
        true
    }

    fn take_async_event(&mut self, key: ContextKey) -> bool {
        let Some(device) = self.devices.get(key) else { return false };
        match device.domain.next_event() {
            Ok(None) => return false,
            Ok(Some(AsyncEvent::Other)) => {}
            Ok(Some(AsyncEvent::Port(change))) => {
                self.events.push(Event::Device { name: device.context().name.clone(), change });
            }
            Ok(Some(AsyncEvent::QueuePair(token, what))) => {
                if let Some(link) = self.links.get_mut(&token) {
                    link.fail(IbQpEvent.with(what), &mut self.events);
                }
            }
            Ok(Some(AsyncEvent::DataArrived(token))) => {
                let live = self.links.get(&token).and_then(|link| link.live.as_ref().ok());
                live.into_iter().for_each(|live| live.id.notify_established());
            }
            Ok(Some(AsyncEvent::CompletionQueue(what))) => self.queues_broke(key, what),
            Ok(Some(AsyncEvent::Fatal)) => {
                let what = format!("{} reported a fatal error", device.context().name);
                self.fail_links_on(key, &IbUmmod.with(what));
            }
            // The kernel has revoked the context.
            Err(_) => self.remove_device(key),
        }
        true
    }

    fn tick(&mut self) {
        destroyer::reap();
        for device in self.devices.gone() {
            self.drain_completions();
            self.remove_device(device);
        }
        if self.devices.may_have_changed() {
            self.scan();
        }
        self.restore_listeners();
        self.abandoned.retain(|_, live| !live.dial.as_mut().is_some_and(Dial::give_up));
        self.links.values_mut().for_each(|link| link.tick(&mut self.events));
        self.devices.open.iter_mut().for_each(|device| device.trim());
    }
}

impl Transport for IbTransport {
    fn listen(&mut self, local: IpAddr) -> Result<(), ListenError> {
        if self.listeners.iter().all(|listener| listener.local != local) {
            let token = next_token();
            let id = Some(self.listening(token, local)?);
            self.listeners.push(Listener { local, token, id });
        } else {
            self.restore_listeners();
        }
        Ok(())
    }

    fn unlisten(&mut self, local: IpAddr) {
        self.listeners.retain(|listener| listener.local != local);
    }

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        self.dial(key)
    }

    fn accept(&mut self, link: LinkId) -> Result<(), Failure> {
        self.answer(link).inspect_err(|_| self.close(link))
    }

    fn write(&mut self, link: LinkId, bytes: &[IoSlice<'_>]) -> Result<usize, Failure> {
        self.links.get_mut(&link.0).map_or(Ok(0), |link| link.write(bytes, &mut self.events))
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        self.links.get_mut(&link.0).map_or(Ok(0), |link| link.read(into, &mut self.events))
    }

    fn take_performed(&mut self, link: LinkId) -> Option<Performed> {
        self.links.get_mut(&link.0)?.performed.pop_front()
    }

    fn expose(&mut self, link: LinkId, offset: u32, len: usize) -> Result<u32, String> {
        let live = self.links.get(&link.0).and_then(|link| link.live.as_ref().ok());
        let device = live.and_then(|live| self.devices.get(live.device));
        let bounce = device.ok_or("its link has just dropped")?.bounce(offset, len)?;
        match self.bounces.entry(bounce.key()) {
            Entry::Vacant(entry) => Ok(entry.insert(bounce).key()),
            Entry::Occupied(_) => Err("another device has given out the same key".to_owned()),
        }
    }

    fn bounce_region(&self, key: u32) -> Option<&dyn BounceRegion> {
        Some(self.bounces.get(&key)?)
    }

    fn withdraw(&mut self, key: u32) {
        self.bounces.remove(&key);
    }

    fn close(&mut self, closed: LinkId) {
        let Some(link) = self.links.remove(&closed.0) else { return };
        self.abandoned.extend(link.close().map(|live| (closed.0, live)));
        self.events.retain(|event| match *event {
            Event::Incoming { link, .. }
            | Event::Established { link, .. }
            | Event::Readable(link)
            | Event::Writable(link)
            | Event::Failed { link, .. } => link != closed,
            Event::ListenerFailed { .. } | Event::Device { .. } => true,
        });
    }

    fn info(&self, link: LinkId) -> Option<LinkInfo> {
        self.links.get(&link.0)?.info.clone().map(LinkInfo::Rdma)
    }

    fn poll(&mut self, now: Time, events: &mut Vec<Event>) {
        self.take_completions();
        if self.unfinished || now >= self.next_descriptor_poll {
            self.next_descriptor_poll = now + DESCRIPTOR_INTERVAL;
            self.unfinished = self.poll_descriptors();
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.tick();
        }
        events.append(&mut self.events);
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.next_descriptor_poll = Time::default();
        if self.unfinished || !self.events.is_empty() {
            return false;
        }
        let broken = self.devices.open.iter().find_map(|device| {
            let armed = device.queues.iter().try_for_each(|queue| queue.arm());
            armed.err().map(|error| (device.context().key(), error))
        });
        if let Some((device, error)) = broken {
            self.queues_broke(device, error.to_string());
        }
        !self.take_completions() && self.events.is_empty()
    }

    fn deadline(&self) -> Option<Time> {
        Some(self.next_tick)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Drop for IbTransport {
    fn drop(&mut self) {
        std::mem::take(&mut self.links).into_values().for_each(|link| drop(link.close()));
        self.abandoned.clear();
        self.bounces.clear();
        // No tick is left to do this.
        destroyer::finish();
    }
}
