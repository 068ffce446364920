//! A local port, through libibumad.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::time::Duration;

use rds_rdma_sys::{LoadError, umad};

use crate::smp::{CLASS_DIRECTED_ROUTE, PERMISSIVE_LID};
use crate::{Arrival, Packet, Wire};

const NO_SUBNET: &str = "RoCE and iWARP run over Ethernet and have no subnet to walk";
/// The bit of a port's capability mask that says it has no subnet management interface (SMI).
const SMI_DISABLED: u32 = 0x400;

/// Why no port could be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// libibumad is not installed.
    #[error("no InfiniBand port can be used: {0}. {NO_SUBNET}")]
    Library(LoadError),
    /// The host has no InfiniBand port. This holds what it has instead.
    #[error("this host has no InfiniBand port{}. {NO_SUBNET}", in_parentheses(.0))]
    NoPort(Vec<String>),
    /// None of the host's InfiniBand ports is the one asked for. This holds those that it has.
    #[error("no InfiniBand port matches --device and --port{}. {NO_SUBNET}", in_parentheses(.0))]
    NoMatch(Vec<String>),
    /// The port is there, but its management interface cannot be opened.
    #[error("cannot open {port}: {cause}; {}", remedy(.cause))]
    Open {
        /// The device and port.
        port: String,
        /// What libibumad said, or [`io::ErrorKind::Unsupported`] if the port's SMI is disabled.
        cause: io::Error,
    },
}

fn remedy(cause: &io::Error) -> &'static str {
    if cause.kind() == io::ErrorKind::Unsupported && cause.raw_os_error().is_none() {
        "use the physical function, or the adapter's SMI device"
    } else {
        "this needs the ib_umad module, and access to /dev/infiniband/umad*, which is usually root's"
    }
}

fn in_parentheses(ports: &[String]) -> String {
    if ports.is_empty() { String::new() } else { format!(" (found: {})", ports.join(", ")) }
}

#[derive(Debug)]
struct LocalPort {
    device: String,
    number: u8,
    link_layer: String,
    state: u32,
    /// Virtual functions and ports with several planes cannot send subnet management packets.
    has_smi: bool,
}

impl LocalPort {
    fn new(device: String, port: &umad::umad_port) -> Self {
        Self {
            device,
            number: port.portnum as u8,
            link_layer: string(&port.link_layer),
            state: port.state,
            has_smi: u32::from_be(port.capmask) & SMI_DISABLED == 0,
        }
    }

    /// libibumad says "IB" for a kernel that does not name the link layer.
    fn is_infiniband(&self) -> bool {
        matches!(self.link_layer.as_str(), "InfiniBand" | "IB")
    }

    fn describe(&self) -> String {
        format!("{} port {} on {}", self.device, self.number, self.link_layer)
    }
}

fn string(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&b| b != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn local_ports(library: &umad::Umad) -> Vec<LocalPort> {
    let mut names = [[0; umad::UMAD_CA_NAME_LEN as usize]; umad::UMAD_MAX_DEVICES as usize];
    // SAFETY: the array has room for as many names as it is said to.
    let count = unsafe { library.umad_get_cas_names(names.as_mut_ptr(), names.len() as c_int) };
    let mut ports = Vec::new();
    for name in names.iter().take(usize::try_from(count).unwrap_or(0)) {
        let mut device = umad::umad_ca::default();
        // SAFETY: the library terminated the name, and `device` is the structure that it fills.
        if unsafe { library.umad_get_ca(name.as_ptr(), &mut device) } < 0 {
            continue;
        }
        // SAFETY: each pointer is null, or valid until the device is released.
        let present = device.ports.iter().filter_map(|port| unsafe { port.as_ref() });
        ports.extend(present.map(|port| LocalPort::new(string(name), port)));
        // SAFETY: it was filled above, and nothing of it is kept.
        unsafe { library.umad_release_ca(&mut device) };
    }
    ports
}

/// The first of the matching InfiniBand ports that have an SMI and are closest to active.
fn choose<'a>(
    ports: &'a [LocalPort],
    device: Option<&str>,
    number: Option<u8>,
) -> Result<&'a LocalPort, OpenError> {
    let found = || ports.iter().map(LocalPort::describe).collect();
    if !ports.iter().any(LocalPort::is_infiniband) {
        return Err(OpenError::NoPort(found()));
    }
    let fits = |port: &&LocalPort| {
        port.is_infiniband()
            && device.is_none_or(|device| device == port.device)
            && number.is_none_or(|number| number == port.number)
    };
    let best =
        ports.iter().filter(fits).min_by_key(|port| std::cmp::Reverse((port.has_smi, port.state)));
    let best = best.ok_or_else(|| OpenError::NoMatch(found()))?;
    if !best.has_smi {
        let why = "its subnet management interface (SMI) is disabled";
        let cause = io::Error::new(io::ErrorKind::Unsupported, why);
        return Err(OpenError::Open { port: best.describe(), cause });
    }
    Ok(best)
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

/// To libibumad 0 means not to wait, or that no answer is wanted, so this rounds up.
fn milliseconds(time: Duration) -> c_int {
    c_int::try_from(time.as_micros().div_ceil(1000)).unwrap_or(c_int::MAX).max(1)
}

/// libibumad's header, which has 64 bytes at most, and then a packet.
#[repr(C, align(8))]
struct Buffer([u8; 512]);

impl Buffer {
    fn pointer(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }
}

/// An open port, registered for directed-route management packets.
pub struct Umad {
    library: &'static umad::Umad,
    port: c_int,
    agent: c_int,
    /// Where the packet starts in a [`Buffer`].
    header: usize,
}

impl Umad {
    /// Opens the given InfiniBand port, or the first that has an SMI and a link.
    pub fn open(device: Option<&str>, number: Option<u8>) -> Result<Self, OpenError> {
        let library = rds_rdma_sys::umad().map_err(OpenError::Library)?;
        let ports = local_ports(library);
        let port = choose(&ports, device, number)?;
        Self::register(library, port)
            .map_err(|cause| OpenError::Open { port: port.describe(), cause })
    }

    fn register(library: &'static umad::Umad, port: &LocalPort) -> io::Result<Self> {
        let name = CString::new(port.device.as_str())?;
        // SAFETY: the name outlives the call, and a null method mask asks for answers only.
        unsafe {
            check(library.umad_init())?;
            let port = check(library.umad_open_port(name.as_ptr(), port.number.into()))?;
            // The header's size is settled by opening a port.
            let mut this = Self { library, port, agent: -1, header: library.umad_size() };
            assert!(this.header + size_of::<Packet>() <= size_of::<Buffer>());
            let class = CLASS_DIRECTED_ROUTE.into();
            this.agent = check(library.umad_register(port, class, 1, 0, std::ptr::null_mut()))?;
            Ok(this)
        }
    }
}

impl Wire for Umad {
    fn send(&mut self, packet: &Packet, timeout: Duration) -> io::Result<()> {
        let mut buffer = Buffer([0; 512]);
        buffer.0[self.header..][..packet.len()].copy_from_slice(packet);
        let (length, timeout) = (packet.len() as c_int, milliseconds(timeout));
        // SAFETY: the buffer is aligned, and holds a header and `length` bytes.
        let sent = unsafe {
            self.library.umad_set_addr(buffer.pointer(), PERMISSIVE_LID.into(), 0, 0, 0);
            self.library.umad_send(self.port, self.agent, buffer.pointer(), length, timeout, 0)
        };
        check(sent).map(drop)
    }

    fn receive(&mut self, wait: Duration) -> io::Result<Option<Arrival>> {
        let mut buffer = Buffer([0; 512]);
        let mut length = size_of::<Packet>() as c_int;
        // SAFETY: the buffer is aligned, and has room for a header and `length` bytes.
        let (result, status) = unsafe {
            let result = self.library.umad_recv(
                self.port,
                buffer.pointer(),
                &mut length,
                milliseconds(wait),
            );
            (result, self.library.umad_status(buffer.pointer()))
        };
        if matches!(-result, libc::ETIMEDOUT | libc::EAGAIN | libc::EINTR) {
            return Ok(None);
        }
        check(result)?;
        let packet = std::array::from_fn(|i| buffer.0[self.header + i]);
        Ok(Some(if status == 0 { Arrival::Answer(packet) } else { Arrival::Returned(packet) }))
    }
}

impl Drop for Umad {
    fn drop(&mut self) {
        // SAFETY: the port is open and not used again. Closing it also removes its agent.
        unsafe { self.library.umad_close_port(self.port) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, link_layer: &str, state: u32) -> LocalPort {
        LocalPort {
            device: device.into(),
            number: 1,
            link_layer: link_layer.into(),
            state,
            has_smi: true,
        }
    }

    /// An InfiniBand port as libibumad describes it.
    fn described(device: &str, state: u32, capabilities: u32) -> LocalPort {
        let mut port = umad::umad_port {
            portnum: 1,
            state,
            capmask: capabilities.to_be(),
            ..Default::default()
        };
        port.link_layer[..2].copy_from_slice(&b"IB".map(|byte| byte as c_char));
        LocalPort::new(device.into(), &port)
    }

    #[test]
    fn a_port_without_an_smi_is_passed_over_or_named() {
        let ports = [described("planes", 4, 0xa751_ec48), described("smi", 2, 0xa755_e848)];
        assert_eq!(choose(&ports, None, None).unwrap().device, "smi");
        for refused in [choose(&ports, Some("planes"), None), choose(&ports[..1], None, None)] {
            assert_eq!(
                refused.unwrap_err().to_string(),
                "cannot open planes port 1 on IB: its subnet management interface (SMI) is disabled; \
                 use the physical function, or the adapter's SMI device"
            );
        }
    }

    #[test]
    fn the_first_live_infiniband_port_is_chosen() {
        let ports = [
            port("roce", "Ethernet", 4),
            port("dead", "InfiniBand", 1),
            port("first", "InfiniBand", 4),
            port("second", "InfiniBand", 4),
        ];
        assert_eq!(choose(&ports, None, None).unwrap().device, "first");
        assert_eq!(choose(&ports, Some("dead"), Some(1)).unwrap().device, "dead");
        assert!(matches!(choose(&ports, Some("roce"), None), Err(OpenError::NoMatch(_))));
        assert!(matches!(choose(&ports, None, Some(2)), Err(OpenError::NoMatch(_))));
        let error = choose(&ports[..1], None, None).unwrap_err().to_string();
        assert!(error.contains("no InfiniBand port (found: roce port 1 on Ethernet)"), "{error}");
    }
}
