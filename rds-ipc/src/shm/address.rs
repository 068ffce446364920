//! Addresses in files and frames: 16 bytes, with IPv4 in its mapped form.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::atomic::{AtomicU64, Ordering};

/// The 16 bytes of an address.
#[inline]
pub fn to_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// The reverse of [`to_bytes`].
#[inline]
pub fn from_bytes(bytes: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(bytes).to_canonical()
}

/// Whether an address can name one host.
#[inline]
pub fn is_unicast(address: IpAddr) -> bool {
    let broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || broadcast)
}

/// An address as one number, which is quick to compare.
#[inline]
pub fn to_bits(address: IpAddr) -> u128 {
    u128::from_ne_bytes(to_bytes(address))
}

/// An address and port as plain numbers, which unlike a `SocketAddr` stay in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// As [`to_bits`] gives it.
    pub bits: u128,
    /// The port.
    pub port: u16,
}

impl Target {
    /// The address.
    #[inline]
    pub fn ip(self) -> IpAddr {
        from_bytes(self.bits.to_ne_bytes())
    }
}

impl From<SocketAddr> for Target {
    #[inline(always)]
    fn from(address: SocketAddr) -> Self {
        Self { bits: to_bits(address.ip()), port: address.port() }
    }
}

/// An address in shared memory. A read that races with a write may be torn.
#[derive(Debug)]
#[repr(C)]
pub struct SharedIp([AtomicU64; 2]);

impl SharedIp {
    /// As [`to_bits`] gives it.
    #[inline]
    pub fn bits(&self) -> u128 {
        let [low, high] = &self.0;
        u128::from(low.load(Ordering::Relaxed)) | u128::from(high.load(Ordering::Relaxed)) << 64
    }

    /// Reads it.
    #[inline]
    pub fn get(&self) -> IpAddr {
        from_bytes(self.bits().to_ne_bytes())
    }

    /// Writes it.
    pub fn set(&self, address: IpAddr) {
        self.set_bits(to_bits(address));
    }

    pub(super) fn set_bits(&self, bits: u128) {
        self.0[0].store(bits as u64, Ordering::Relaxed);
        self.0[1].store((bits >> 64) as u64, Ordering::Relaxed);
    }
}

/// An optional address and port in shared memory.
#[derive(Debug)]
#[repr(C)]
pub struct SharedAddr {
    ip: SharedIp,
    /// The port plus [`Self::PRESENT`], or zero.
    port: AtomicU64,
}

impl SharedAddr {
    const PRESENT: u64 = 1 << 16;

    /// Reads it.
    #[inline]
    pub fn get(&self) -> Option<SocketAddr> {
        self.target().map(|target| SocketAddr::new(target.ip(), target.port))
    }

    /// Reads it, for sending to.
    #[inline]
    pub fn target(&self) -> Option<Target> {
        // Acquires the release in `set`.
        let port = self.port.load(Ordering::Acquire);
        (port != 0).then(|| Target { bits: self.ip.bits(), port: port as u16 })
    }

    /// Writes it. The step from `None` to `Some` is atomic.
    pub fn set(&self, address: Option<SocketAddr>) {
        if let Some(address) = address {
            self.ip.set(address.ip());
        }
        let port = address.map_or(0, |address| Self::PRESENT | u64::from(address.port()));
        self.port.store(port, Ordering::Release);
    }
}
