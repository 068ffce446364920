//! The host's RDMA devices, as they come and go.

use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::rc::Rc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rds_proto::TransportKind;
use rds_proto::cm::KERNEL_FRAGMENT;

use crate::framing::buffer_len;
use crate::settings::{Settings, SettingsError, memory_is_ample, memory_limit};
use crate::verbs::bounce::Bounce;
use crate::verbs::cm::CmId;
use crate::verbs::completion::{CompletionQueue, Reservation};
use crate::verbs::device::{Context, ContextKey, Domain, Limits};
use crate::verbs::memory::Pool;
use crate::verbs::queue_pair::QueuePair;
use crate::verbs::{self, Libraries};

/// Entries in a device's first completion queue. Each further one is twice as large, so that
/// polling visits few however many links there are.
const FIRST_QUEUE: u32 = 2047;
const SYSFS: &str = "/sys/class/infiniband_verbs";

/// What a descriptor in the transport's epoll set is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Cm,
    Calls,
    Notifications,
    AsyncEvents,
}

impl Source {
    pub fn interest(self) -> EpollEvent {
        EpollEvent::new(EpollFlags::EPOLLIN, self as u64)
    }

    pub fn is_in(self, ready: &[EpollEvent]) -> bool {
        ready.iter().any(|event| event.data() == self as u64)
    }
}

/// A device of the transport's own kind, ready for links.
pub struct Device {
    pub queues: Vec<Rc<CompletionQueue>>,
    pub domain: Rc<Domain>,
    limits: Limits,
    epoll: Rc<Epoll>,
}

/// A new queue pair, and the settings that it really has.
pub struct Built {
    pub queue_pair: QueuePair,
    pub settings: Settings,
    pub limited_by: Option<String>,
    /// How many receives the queue pair was made for.
    most_receives: u32,
}

/// What is known of the other end when a queue pair is made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Rdsd,
    Kernel,
    /// Its reply will tell, and [`Device::fit`] must follow that.
    Unknown,
}

impl Device {
    fn open(context: &Context, epoll: &Rc<Epoll>) -> verbs::Result<Self> {
        let (limits, domain) = (context.limits()?, Domain::open(context)?);
        let queues = vec![CompletionQueue::new(&domain, FIRST_QUEUE.min(limits.completions))?];
        let device = Self { queues, domain, limits, epoll: epoll.clone() };
        epoll
            .add(device.domain.notifications(), Source::Notifications.interest())
            .and_then(|()| epoll.add(context.events(), Source::AsyncEvents.interest()))
            .map_err(|errno| verbs::Error::new("epoll_ctl", errno as i32))?;
        Ok(device)
    }

    pub fn context(&self) -> &Context {
        &self.domain.context
    }

    fn pool(&self, settings: Settings) -> verbs::Result<Pool> {
        Pool::new(&self.domain, settings.slots(), buffer_len(settings.fragment_size))
    }

    /// Registers a bounce region, or says why not.
    pub fn bounce(&self, offset: u32, len: usize) -> Result<Bounce, String> {
        Bounce::new(&self.domain, offset, len).map_err(|error| match error.errno() {
            libc::ENOMEM | libc::EPERM => format!("{}; {error}", memory_limit()),
            _ => format!("{error}, on {}", self.context().name),
        })
    }

    /// Whether a link could have exactly these settings now.
    pub fn check(&self, settings: Settings) -> Result<(), SettingsError> {
        if let (_, Some(limit)) = settings.within(&self.context().name, self.limits) {
            return Err(settings.refuse(limit));
        }
        self.pool(settings).map(drop).map_err(|error| settings.refuse(no_memory(settings, &error)))
    }

    /// The deeper ring that a kernel gets in place of that of `base`, and what limited it.
    fn for_kernel(&self, base: Settings) -> (Settings, Option<String>) {
        let wanted = base.for_kernel();
        let (most, limit) = if memory_is_ample() {
            wanted.within(&self.context().name, self.limits)
        } else {
            (base, Some(memory_limit()))
        };
        let room = self.limits.completions - base.send_depth;
        let recv_depth = most.recv_depth.min(room).max(base.recv_depth);
        let settings = Settings { recv_depth, fragment_size: KERNEL_FRAGMENT, ..base };
        (settings, limit.filter(|_| recv_depth < wanted.recv_depth))
    }

    /// Makes a queue pair for `id`, as near to `wanted` as the device and locked memory allow.
    pub fn build(
        &mut self,
        id: &Rc<CmId>,
        token: u64,
        wanted: Settings,
        peer: Peer,
    ) -> Result<Built, String> {
        let (mut settings, mut limited_by) = wanted.within(&self.context().name, self.limits);
        if peer == Peer::Kernel {
            let (deeper, limit) = self.for_kernel(settings);
            (settings, limited_by) = (deeper, limited_by.or(limit));
        }
        let pool = loop {
            match (self.pool(settings), settings.halved()) {
                (Ok(pool), _) => break pool,
                (Err(error), Some(less)) if error.errno() == libc::ENOMEM => {
                    (settings, limited_by) = (less, Some(memory_limit()));
                }
                (Err(error), _) => return Err(no_memory(settings, &error)),
            }
        };
        let most = if peer == Peer::Unknown { self.for_kernel(settings).0 } else { settings };
        let queue_pair = self
            .reserve_entries(most.slots())
            .and_then(|entries| {
                QueuePair::new(id, token, settings.depths(), most.recv_depth, pool, entries)
            })
            .map_err(|error| format!("{error}, on {}", self.context().name))?;
        Ok(Built { queue_pair, settings, limited_by, most_receives: most.recv_depth })
    }

    /// Suits a queue pair that was built for an unknown peer to the one that has answered.
    pub fn fit(&self, built: &mut Built, peer: Peer) {
        let mut deeper = None;
        if peer == Peer::Kernel {
            let (wanted, mut limit) = self.for_kernel(built.settings);
            // The limit on locked memory may have been raised since.
            let wanted =
                Settings { recv_depth: wanted.recv_depth.min(built.most_receives), ..wanted };
            match self.pool(wanted) {
                Ok(pool) => (deeper, built.settings) = (Some((pool, wanted.recv_depth)), wanted),
                Err(_) => limit = Some(memory_limit()),
            }
            built.limited_by = built.limited_by.take().or(limit);
        }
        built.queue_pair.fix_depths(deeper);
    }

    fn reserve_entries(&mut self, count: u32) -> verbs::Result<Reservation> {
        if let Some(reservation) = self.queues.iter().find_map(|queue| queue.reserve(count)) {
            return Ok(reservation);
        }
        let largest = self.queues.iter().map(|queue| queue.capacity).max();
        let capacity = largest.map_or(FIRST_QUEUE, |largest| largest.saturating_mul(2) | 1);
        let capacity = capacity.max(count).min(self.limits.completions);
        let queue = CompletionQueue::new(&self.domain, capacity)?;
        self.queues.push(queue.clone());
        queue.reserve(count).ok_or(verbs::Error::new("ibv_create_cq", libc::ENOSPC))
    }

    /// Gives back the completion queues that are no longer needed after many links have closed.
    pub fn trim(&mut self) {
        while matches!(&self.queues[..], [_, .., last] if last.is_unused()) {
            self.queues.pop();
        }
    }
}

fn no_memory(settings: Settings, error: &verbs::Error) -> String {
    let size = settings.locked_bytes() / 1024;
    let cause = match error.errno() {
        libc::ENOMEM | libc::EPERM => memory_limit(),
        _ => "the device refused".to_owned(),
    };
    format!("cannot register {size} KiB for a link, as {cause}; {error}")
}

impl Drop for Device {
    fn drop(&mut self) {
        _ = self.epoll.delete(self.domain.notifications());
        _ = self.epoll.delete(self.context().events());
    }
}

/// Every device that librdmacm has open, of any kind, because each has to be closed when it is
/// removed.
pub struct Devices {
    lib: Libraries,
    kind: TransportKind,
    epoll: Rc<Epoll>,
    pub open: Vec<Device>,
    known: Vec<Context>,
    /// What sysfs showed at the last scan that found all that it showed.
    listing: Vec<u64>,
    /// Why the last scan or opening failed.
    trouble: Option<verbs::Error>,
}

impl Devices {
    pub fn new(lib: Libraries, kind: TransportKind, epoll: Rc<Epoll>) -> Self {
        let (open, known, listing) = Default::default();
        Self { lib, kind, epoll, open, known, listing, trouble: None }
    }

    /// Whether sysfs has changed, which is much cheaper to learn than a scan.
    pub fn may_have_changed(&self) -> bool {
        self.listing != listing()
    }

    /// Opens new devices, and returns their names.
    pub fn scan(&mut self) -> Vec<String> {
        let listing = listing();
        self.trouble = None;
        let found = Context::all(self.lib, &self.known).map_err(|error| self.trouble = Some(error));
        let mut added = Vec::new();
        for context in found.unwrap_or_default() {
            let key = context.key();
            if context.kind == Some(self.kind) && self.get(key).is_none() {
                match Device::open(&context, &self.epoll) {
                    Ok(device) => {
                        self.open.push(device);
                        added.push(context.name.clone());
                    }
                    Err(error) => self.trouble = Some(error),
                }
            }
            if self.known.iter().all(|known| known.key() != key) {
                self.known.push(context);
            }
        }
        if self.trouble.is_none() || listing.is_empty() {
            self.listing = listing;
        }
        added
    }

    pub fn gone(&self) -> Vec<ContextKey> {
        self.known.iter().filter(|context| context.is_gone()).map(|gone| gone.key()).collect()
    }

    /// Closes a device that has no links or listeners left, and returns its name if it was open.
    pub fn close(&mut self, key: ContextKey) -> Option<String> {
        let name = self.get(key).map(|device| device.context().name.clone());
        self.open.retain(|device| device.context().key() != key);
        // The CM can tell of a removal before sysfs does. Then it stays known until a later tick.
        self.known.retain(|context| context.key() != key || !context.is_gone());
        name
    }

    pub fn get(&mut self, key: ContextKey) -> Option<&mut Device> {
        self.open.iter_mut().find(|device| device.context().key() == key)
    }

    pub fn knows(&self, key: ContextKey) -> bool {
        self.known.iter().any(|context| context.key() == key)
    }

    /// Why no link can be made through `key`, or through no device at all.
    pub fn explain(&self, key: Option<ContextKey>) -> String {
        let describe = |context: &Context| format!("{} ({})", context.name, family(context.kind));
        let wanted = family(Some(self.kind));
        match (self.known.iter().find(|context| Some(context.key()) == key), &self.trouble) {
            (Some(context), _) if context.kind != Some(self.kind) => {
                format!(
                    "it is on {}, and transport {} needs {wanted}",
                    describe(context),
                    self.kind
                )
            }
            (_, Some(error)) if !matches!(error.errno(), libc::ENODEV | libc::ENOSYS) => {
                format!("an {wanted} device cannot be opened; {error}")
            }
            _ if self.known.is_empty() => format!(
                "this host has no {wanted} device; check `rdma link`, the ib_uverbs and rdma_ucm \
                 modules, and the ibverbs-providers package"
            ),
            _ => {
                let all: Vec<_> = self.known.iter().map(describe).collect();
                format!("no {wanted} device has that address; this host has {}", all.join(", "))
            }
        }
    }
}

fn family(kind: Option<TransportKind>) -> &'static str {
    match kind {
        Some(TransportKind::Ib) => "InfiniBand or RoCE",
        Some(TransportKind::Iwarp) => "iWARP",
        _ => "unsupported",
    }
}

/// The inode of each device's entry, which is new when a device returns under its old name.
fn listing() -> Vec<u64> {
    let entries = fs::read_dir(SYSFS).into_iter().flatten().flatten();
    let devices =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"));
    devices.map(|entry| entry.ino()).collect()
}
