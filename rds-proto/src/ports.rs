//! Which ports the daemon may pick, for sockets and for its own pings.

use crate::wire::PROBE_PORT;

/// Ports below this are left for well-known services, and for the daemon's own pings.
pub const FIRST_EPHEMERAL: u16 = 1024;

/// Gives out the source ports of pings to a kernel, a different one each time: see
/// [`Connection::poll_control`](crate::connection::Connection::poll_control).
#[derive(Clone, Copy, Debug)]
pub struct PingPorts(u16);

impl PingPorts {
    /// `start` should be random, so that a new daemon does not repeat the last one's ports.
    pub fn new(start: u16) -> Self {
        Self(start)
    }

    /// The next port that no socket has, or the probe port if there is none.
    pub fn next_free(&mut self, is_bound: impl Fn(u16) -> bool) -> u16 {
        let ports = std::iter::repeat_with(|| {
            self.0 = self.0.wrapping_add(1) % FIRST_EPHEMERAL;
            self.0
        });
        let free = |&port: &u16| port > PROBE_PORT && !is_bound(port);
        ports.take(FIRST_EPHEMERAL.into()).find(free).unwrap_or(PROBE_PORT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ping_ports_go_round_and_skip_those_that_are_reserved_or_bound() {
        let mut ports = PingPorts::new(1022);
        assert_eq!([(); 3].map(|()| ports.next_free(|port| port == 3)), [1023, 2, 4]);
        assert_eq!(ports.next_free(|_| true), PROBE_PORT);
    }
}
