//! Mutual TLS 1.3 around the links of a stream transport.
//!
//! [`TlsTransport`] wraps another [`Transport`](rds_proto::transport::Transport) and is one itself.
//! Its user hears of a link only once the peer has proved that it owns its address, or is one that
//! the [`Policy`] lets do without. Inside TLS, the bytes are the same as on a plain link.

#![forbid(unsafe_code)]

mod arrivals;
mod certificate;
mod credentials;
mod link;
mod pem;
mod policy;
mod reasons;
mod record;
mod revocation;
mod session;
mod transport;
mod trust;
mod verifier;

pub use certificate::Certificate;
pub use credentials::{Credentials, Files};
pub use pem::{FileError, FileKind};
pub use policy::Policy;
pub use record::starts_like_tls;
pub use session::SessionInfo;
pub use transport::TlsTransport;
