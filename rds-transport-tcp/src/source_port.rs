//! Source ports that name a path: to Linux 7, a link's path is its port modulo the number of paths.

use std::fs;
use std::ops::RangeInclusive;

use rds_proto::wire::MAX_PATHS;

const STRIDE: u16 = MAX_PATHS as u16;
/// Linux's own default, for a process that may not read the setting.
const USUAL_RANGE: (u16, u16) = (32768, 60999);

/// The host's ephemeral ports, in groups that have one for each path.
pub(crate) struct SourcePorts(RangeInclusive<u16>);

impl SourcePorts {
    pub(crate) fn of_this_host() -> Self {
        let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range");
        Self::between(setting.ok().as_deref().and_then(parse).unwrap_or(USUAL_RANGE))
    }

    fn between((low, high): (u16, u16)) -> Self {
        let first = low.div_ceil(STRIDE).min(u16::MAX / STRIDE);
        Self(first..=(high.saturating_sub(STRIDE - 1) / STRIDE).max(first))
    }

    /// Any port for this path. It may be in use.
    pub(crate) fn pick(&self, path: u8) -> u16 {
        fastrand::u16(self.0.clone()) * STRIDE + u16::from(path)
    }
}

pub(crate) fn path_of(port: u16) -> u8 {
    (port % STRIDE) as u8
}

fn parse(setting: &str) -> Option<(u16, u16)> {
    let mut numbers = setting.split_whitespace().map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
