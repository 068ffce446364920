//! Queue depths and fragment size, and the limits on them.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rds_proto::cm::{KERNEL_FRAGMENT, MAX_FRAGMENT};
use rustix::thread::{CapabilitySet, capabilities};

use crate::framing::buffer_len;
use crate::verbs::device::Limits;
use crate::verbs::memory::Depths;

/// Fewer buffers would leave nothing beside the credits that are kept in reserve.
const MIN_DEPTH: u32 = 8;
const MAX_DEPTH: u32 = 16384;
/// Linux's own receive depth.
const KERNEL_RECV_DEPTH: u32 = 1024;
/// With less locked memory than this, a few deep rings could leave none for further links.
const AMPLE_MEMORY: u64 = 1 << 30;

/// What each new link asks for. It locks about `(send_depth + recv_depth) * fragment_size` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Send work requests, from 8 to 16384.
    pub send_depth: u32,
    /// Receive work requests, from 8 to 16384. A link to a kernel has eight times as many, up to
    /// 1024, if locked memory is ample.
    pub recv_depth: u32,
    /// The largest fragment offered to another rdsd: a power of two from 4 to 64 KiB.
    pub fragment_size: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self { send_depth: 64, recv_depth: 128, fragment_size: 16 << 10 }
    }
}

/// A setting that cannot be honoured.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key} = {value}: {limit}")]
pub struct SettingsError {
    /// Its key in the configuration, such as `rdma.send_depth`.
    pub key: &'static str,
    /// What was asked for.
    pub value: u32,
    /// What stands in the way.
    pub limit: String,
}

impl Settings {
    /// The two depths with their keys, the larger first.
    fn depth_keys(&self) -> [(&'static str, u32); 2] {
        let (recv, send) =
            (("rdma.recv_depth", self.recv_depth), ("rdma.send_depth", self.send_depth));
        if self.recv_depth >= self.send_depth { [recv, send] } else { [send, recv] }
    }

    /// Blames the larger depth for a limit on both together.
    pub(crate) fn refuse(&self, limit: String) -> SettingsError {
        let [(key, value), _] = self.depth_keys();
        SettingsError { key, value, limit }
    }

    pub(crate) fn check(&self) -> Result<(), SettingsError> {
        for (key, value) in self.depth_keys() {
            if !(MIN_DEPTH..=MAX_DEPTH).contains(&value) {
                let limit = format!("must be from {MIN_DEPTH} to {MAX_DEPTH}");
                return Err(SettingsError { key, value, limit });
            }
        }
        let value = self.fragment_size;
        if !value.is_power_of_two() || !(KERNEL_FRAGMENT..=MAX_FRAGMENT).contains(&value) {
            let limit = format!("must be a power of two from {KERNEL_FRAGMENT} to {MAX_FRAGMENT}");
            return Err(SettingsError { key: "rdma.fragment_size", value, limit });
        }
        Ok(())
    }

    pub(crate) fn depths(&self) -> Depths {
        Depths { send: self.send_depth, recv: self.recv_depth }
    }

    pub(crate) fn slots(&self) -> u32 {
        self.send_depth + self.recv_depth
    }

    pub(crate) fn locked_bytes(&self) -> usize {
        self.slots() as usize * buffer_len(self.fragment_size)
    }

    /// What suits a kernel. It sends every message and every 4 KiB by itself, and without credits,
    /// so only a deep ring keeps a burst from stalling.
    pub(crate) fn for_kernel(self) -> Self {
        let recv_depth = (self.recv_depth * 8).min(KERNEL_RECV_DEPTH).max(self.recv_depth);
        Self { recv_depth, fragment_size: KERNEL_FRAGMENT, ..self }
    }

    /// The nearest that a device allows, and the limit that was hit, if any.
    pub(crate) fn within(mut self, device: &str, limits: Limits) -> (Self, Option<String>) {
        let mut hit = None;
        let Limits { work_requests, completions } = limits;
        if self.send_depth.max(self.recv_depth) > work_requests {
            self.send_depth = self.send_depth.min(work_requests);
            self.recv_depth = self.recv_depth.min(work_requests);
            hit = Some(format!("{device} allows {work_requests} work requests (max_qp_wr)"));
        }
        if self.slots() > completions {
            let both = format!("the two depths need {}", self.slots());
            hit = Some(format!("{device} allows {completions} completions (max_cqe), and {both}"));
            self.send_depth = self.send_depth.min(completions / 2);
            self.recv_depth = self.recv_depth.min(completions - self.send_depth);
        }
        (self, hit)
    }

    /// Settings that lock about half as much, unless these are the least.
    pub(crate) fn halved(self) -> Option<Self> {
        let half = |depth: u32| (depth / 2).max(MIN_DEPTH).min(depth);
        let shallower =
            Self { send_depth: half(self.send_depth), recv_depth: half(self.recv_depth), ..self };
        let smaller = Self { fragment_size: (self.fragment_size / 2).max(KERNEL_FRAGMENT), ..self };
        [shallower, smaller].into_iter().find(|less| *less != self)
    }
}

/// Whether the process may lock so much that a link need not be sparing.
pub(crate) fn memory_is_ample() -> bool {
    getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(soft, _)| soft >= AMPLE_MEMORY)
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}

/// What to blame when memory cannot be registered.
pub(crate) fn memory_limit() -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((soft, _)) if soft != RLIM_INFINITY => {
            format!("the locked-memory limit is {} KiB (RLIMIT_MEMLOCK)", soft / 1024)
        }
        _ => "the host or the device is out of memory".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_value_is_named_with_its_key_and_limit() {
        let error = |settings: Settings| settings.check().unwrap_err().to_string();
        let good = Settings::default();
        assert_eq!(good.check(), Ok(()));
        let shallow = Settings { send_depth: 7, ..good };
        assert_eq!(error(shallow), "rdma.send_depth = 7: must be from 8 to 16384");
        assert!(error(Settings { fragment_size: 5000, ..good }).starts_with("rdma.fragment_size"));
    }

    #[test]
    fn the_device_limit_that_was_hit_is_named() {
        let fit = |work_requests, completions| {
            let (fitted, hit) =
                Settings::default().within("d0", Limits { work_requests, completions });
            (fitted.send_depth, fitted.recv_depth, hit.unwrap_or_default())
        };
        assert_eq!(fit(128, 192), (64, 128, String::new()));
        assert_eq!(fit(100, 192), (64, 100, "d0 allows 100 work requests (max_qp_wr)".into()));
        let both = "d0 allows 100 completions (max_cqe), and the two depths need 192";
        assert_eq!(fit(128, 100), (50, 50, both.into()));
    }

    #[test]
    fn a_kernel_gets_a_ring_as_deep_as_its_own() {
        let depth =
            |recv_depth| Settings { recv_depth, ..Settings::default() }.for_kernel().recv_depth;
        assert_eq!(
            [8, Settings::default().recv_depth, 300, 2000].map(depth),
            [64, 1024, 1024, 2000]
        );
    }

    #[test]
    fn halving_ends_at_the_least_settings() {
        let least = std::iter::successors(Some(Settings::default()), |now| now.halved()).last();
        assert_eq!(least, Some(Settings { send_depth: 8, recv_depth: 8, fragment_size: 4096 }));
    }
}
