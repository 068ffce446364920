//! RDS over InfiniBand, RoCE and iWARP: one data path, on classic verbs and the RDMA CM.
//!
//! [`IbTransport`] gives each link a reliable queue pair and a pool of registered buffers. With a
//! kernel it cuts messages into the kernel's fragments. With another rdsd it packs the stream of
//! frames into larger ones, so that many small messages share a SEND. `docs/rdma.md` has both.

mod channel;
mod devices;
#[doc(hidden)]
pub mod framing;
mod link;
mod reasons;
mod settings;
mod transfers;
mod transport;
#[allow(unsafe_code)]
mod verbs;

pub use settings::{Settings, SettingsError};
pub use transport::{IbTransport, OpenError};
pub use verbs::faults::{FAULTS_VARIABLE, Fault, Quirk};
