//! InfiniBand subnet discovery with directed-route management packets. It only reads.
//!
//! [`walk`] asks questions through an [`Engine`], which keeps a bounded window of them on a
//! [`Wire`], and returns a [`Fabric`]. [`compare`] tells two of those apart.

mod cli;
mod compare;
mod engine;
#[cfg(test)]
mod fake;
mod model;
mod progress;
mod render;
mod route;
mod smp;
mod snapshot;
mod text;
mod umad;
mod walk;

pub use cli::{command, main};
pub use compare::{Change, Comparison, compare};
pub use engine::{Arrival, Engine, QueryError, Settings, Wire};
pub use model::{
    End, Fabric, Guid, Link, Node, NodeType, PhysicalState, Port, PortState, Speed, Stats,
    Unanswered,
};
pub use smp::{Attribute, Packet, Query, Route};
pub use text::Text;
pub use umad::{OpenError, Umad};
pub use walk::{Progress, WalkError, walk};
