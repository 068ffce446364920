//! Who needs TLS, and how much a stranger may cost.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::Credentials;

/// The settings of a [`TlsTransport`](crate::TlsTransport). The default has TLS off.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Without them TLS is off, and every link is passed through.
    pub credentials: Option<Arc<Credentials>>,
    /// The peers that may do without TLS while it is on.
    pub plaintext_peers: Vec<IpNet>,
    /// The peers that are worth a handshake, if not all are. Another's link is offered at once,
    /// for its user to turn away, and gives no bytes.
    pub allowed_peers: Option<Vec<IpNet>>,
    /// Incoming handshakes at one time. The oldest makes room for one more.
    pub max_handshakes: usize,
    /// How long an incoming handshake may take.
    pub handshake_timeout: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            credentials: None,
            plaintext_peers: Vec::new(),
            allowed_peers: None,
            max_handshakes: 1024,
            handshake_timeout: Duration::from_secs(3),
        }
    }
}

impl Policy {
    /// Whether a link to `peer` may be without TLS.
    pub fn allows_plain(&self, peer: IpAddr) -> bool {
        self.credentials.is_none() || contains(&self.plaintext_peers, peer)
    }

    pub(crate) fn allows(&self, peer: IpAddr) -> bool {
        self.allowed_peers.as_ref().is_none_or(|networks| contains(networks, peer))
    }
}

fn contains(networks: &[IpNet], peer: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&peer.to_canonical()))
}
