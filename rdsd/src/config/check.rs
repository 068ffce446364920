//! The rules that span several keys, or several entries of a list.

use std::collections::HashSet;

use ipnet::IpNet;

use super::{Config, Error, Group, Listen};

impl Config {
    /// Checks the rules that span several keys.
    pub fn check(&self) -> Result<(), Error> {
        let require = |holds: bool, key: &str, relation: &str, other: &str| {
            if holds {
                return Ok(());
            }
            let limit = self.get(other)?;
            Err(Error::refused(self, key, format!("must be {relation} {other} ({limit})")))
        };
        let Self { heartbeat, reconnect, socket, limits, .. } = self;
        let longer = heartbeat.timeout > heartbeat.interval;
        require(longer, "heartbeat.timeout", "longer than", "heartbeat.interval")?;
        let ordered = reconnect.min_delay <= reconnect.max_delay;
        require(ordered, "reconnect.min_delay", "at most", "reconnect.max_delay")?;
        for (key, size) in [
            ("socket.send_buffer", socket.send_buffer),
            ("socket.receive_buffer", socket.receive_buffer),
        ] {
            require(size <= limits.max_buffer, key, "at most", "limits.max_buffer")?;
        }
        self.check_listeners()?;
        self.check_bonding()
    }

    fn check_listeners(&self) -> Result<(), Error> {
        if let Some((any, kind)) =
            self.listeners().find(|it| it.0.is_unspecified() && it.1.is_rdma())
        {
            let problem = format!("{any} is served only over tcp; name the interfaces for {kind}");
            return Err(Error::refused(self, "listen", problem));
        }
        let mut seen = HashSet::new();
        match self.listen.iter().find(|entry| !seen.insert(entry.address)) {
            Some(Listen { address, .. }) => {
                Err(Error::refused(self, "listen", format!("{address} is listed twice")))
            }
            None => Ok(()),
        }
    }

    fn check_bonding(&self) -> Result<(), Error> {
        let refuse = |problem| Err(Error::new(format!("bonding.groups: {problem}")));
        let (mut names, mut interfaces, mut addresses) =
            <(HashSet<_>, HashSet<_>, HashSet<_>)>::default();
        for Group { name, ports } in &self.bonding.groups {
            if !names.insert(name) {
                return refuse(format!("two groups are named {name}"));
            }
            if let Some(port) = ports.iter().find(|port| !interfaces.insert(&port.interface)) {
                return refuse(format!("{} is listed twice", port.interface));
            }
            for address in ports.iter().flat_map(|port| &port.addresses).map(IpNet::addr) {
                if !addresses.insert(address) {
                    return refuse(format!("{address} is listed twice"));
                }
                if !self.listen.iter().any(|entry| entry.address == address) {
                    return refuse(format!("{address} is not served; add it to listen"));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"[{ ports = [{ interface = "a", addresses = "10.0.0.1/24" }, "b"] }]"#;

    fn load(groups: &str) -> Result<Config, Error> {
        let mut config = Config::default();
        config.set("listen", "10.0.0.1")?;
        config.set("bonding.groups", groups)?;
        config.check().map(|()| config)
    }

    #[test]
    fn a_group_reads_back_as_it_is_printed() {
        let config = load(GOOD).unwrap();
        assert_eq!(config.bonding.groups[0].name, "a+b");
        assert_eq!(config.bonding.groups[0].ports[0].addresses[0].to_string(), "10.0.0.1/24");
        assert_eq!(load(&config.get("bonding.groups").unwrap()), Ok(config));
    }

    #[test]
    fn mistakes_are_named() {
        for (from, to, wanted) in [
            (r#", "b""#, "", "at least two ports"),
            (r#""b""#, r#""a""#, "a is listed twice"),
            (r#""b""#, r#""b:1""#, "no slash, colon or space"),
            ("/24", "", "with its prefix length"),
            ("/24", "/24, 10.0.0.1/25", "10.0.0.1 is listed twice"),
            ("10.0.0.1/24", "", "nothing to move"),
            ("10.0.0.1", "10.0.0.2", "10.0.0.2 is not served"),
            ("10.0.0.1", "fe80::1", "link-local"),
            ("10.0.0.1", "224.0.0.1", "unicast"),
            ("interface", "device", "unknown key `device`"),
        ] {
            let error = load(&GOOD.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
