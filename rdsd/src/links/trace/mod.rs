//! Copying the headers of a peer's frames for `rds-ctl trace`.
//!
//! This is above the transports, so it sees the same frames under TLS and on RDMA. While no trace
//! runs it costs a read or write one test of an empty list. It never waits: what a reader has no
//! room for is counted.

mod queue;
mod splitter;

use std::io::IoSlice;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::SystemTime;

pub(crate) use queue::Trace;
use rds_ipc::control::{Direction, Refusal, RefusalCode};
use rds_proto::PathKey;
use rds_proto::wire::Header;
pub(super) use splitter::Splitter;

use super::Links;
use crate::table::LinkKey;

/// Traces that may run at once.
const MAX_TRACES: usize = 8;

impl Links {
    /// Traces every link to these peers, or those of one lane, until the result is dropped.
    pub(crate) fn start_trace(
        &mut self,
        peers: Vec<IpAddr>,
        tos: Option<u8>,
    ) -> Result<Rc<Trace>, Refusal> {
        if peers.iter().all(|&peer| self.listeners.serving(peer).is_some()) {
            let why = "that is this rdsd's own address, and messages within a host use no link";
            return Err(RefusalCode::Invalid.because(why));
        }
        self.forget_ended_traces();
        if self.traces.len() == MAX_TRACES {
            let why = format_args!("{MAX_TRACES} traces are running already");
            return Err(RefusalCode::Limit.because(why));
        }
        let trace = Rc::new(Trace::new(peers, tos));
        self.traces.push(trace.clone());
        Ok(trace)
    }

    fn forget_ended_traces(&mut self) {
        let before = self.traces.len();
        self.traces.retain(|trace| Rc::strong_count(trace) > 1);
        if self.traces.len() < before {
            // A splitter that misses a write would lose its place.
            for link in self.rows.values_mut() {
                link.splitter.take_if(|_| covering(&self.traces, link.path).next().is_none());
            }
        }
    }

    /// The first `written` bytes of `slices` have gone to a link.
    #[cold]
    pub(super) fn trace_written(&mut self, key: LinkKey, slices: &[IoSlice<'_>], written: usize) {
        self.forget_ended_traces();
        let (link, at) = (&mut self.rows[key], SystemTime::now());
        let (path, traces) = (link.path, covering(&self.traces, link.path));
        if traces.clone().next().is_none() {
            return;
        }
        let splitter = link.splitter.get_or_insert_with(|| Box::new(Splitter::new(link.cut_short)));
        let unfollowed = splitter.feed(slices, written, |header| {
            traces.clone().for_each(|trace| trace.add(at, Direction::Out, path, header));
        });
        if unfollowed > 0 {
            traces.for_each(|trace| trace.skip(at, 0, unfollowed as u64));
        }
    }

    /// These frames have been taken from a link. The last may lack its payload.
    #[inline]
    pub(crate) fn trace_taken(&mut self, key: LinkKey, frames: &[u8]) {
        if !self.traces.is_empty() {
            self.trace_frames(key, frames);
        }
    }

    #[cold]
    fn trace_frames(&mut self, key: LinkKey, frames: &[u8]) {
        self.forget_ended_traces();
        let (path, at) = (self.rows[key].path, SystemTime::now());
        for trace in covering(&self.traces, path) {
            let mut rest = frames;
            while let Some(header) = Header::peek(rest) {
                trace.add(at, Direction::In, path, header);
                if Header::take_frame(&mut rest).is_none() {
                    break;
                }
            }
        }
    }
}

fn covering(traces: &[Rc<Trace>], path: PathKey) -> impl Iterator<Item = &Rc<Trace>> + Clone {
    traces.iter().filter(move |trace| trace.covers(path))
}
