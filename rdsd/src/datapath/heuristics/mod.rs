//! Ways to go faster that no promise depends on.
//!
//! Each is one module, and can be turned off so that `make bench` can measure what it gains. One
//! that gains less than a tenth on every row of the benchmark is to be deleted.

mod bundling;
mod busy_poll;
mod coalescing;
mod grace;
pub(crate) mod placement;
mod sorter;
mod zero_copy;

use strum::{Display, EnumIter, EnumString};

/// With this many connections, what is paid for each of them outweighs the messages themselves.
const MANY_CONNECTIONS: usize = 32;

/// The names that `RDSD_WITHOUT` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Heuristic {
    WriteCoalescing,
    BusyPoll,
    CongestionGrace,
    Sorter,
    ZeroCopy,
    DirectPlacement,
    Bundling,
}

#[derive(Debug)]
pub(crate) struct Heuristics {
    pub(crate) coalescer: coalescing::Coalescer,
    pub(crate) busy_poll: busy_poll::BusyPoll,
    pub(crate) grace: grace::Grace,
    pub(crate) sorter: sorter::Sorter,
    pub(crate) zero_copy: zero_copy::ZeroCopy,
    pub(crate) placement: placement::DirectPlacement,
    pub(crate) bundler: bundling::Bundler,
}

impl Heuristics {
    pub(crate) fn without(off: &[Heuristic]) -> Self {
        let on = |heuristic| !off.contains(&heuristic);
        Self {
            coalescer: coalescing::Coalescer::new(on(Heuristic::WriteCoalescing)),
            busy_poll: busy_poll::BusyPoll::new(on(Heuristic::BusyPoll)),
            grace: grace::Grace::new(on(Heuristic::CongestionGrace)),
            sorter: sorter::Sorter::new(on(Heuristic::Sorter)),
            zero_copy: zero_copy::ZeroCopy::new(on(Heuristic::ZeroCopy)),
            placement: placement::DirectPlacement::new(on(Heuristic::DirectPlacement)),
            bundler: bundling::Bundler::new(on(Heuristic::Bundling)),
        }
    }
}
