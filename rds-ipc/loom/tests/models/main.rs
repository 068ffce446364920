//! Runs each model in every order, and with every stale read, that the memory model allows.
//!
//! The models play the callers of the ring and the signals, and the kernel.

mod ring;
mod signal;

use std::sync::Arc;

/// Runs two or more sides on shared state, and gives that back once all have ended. A side that
/// sleeps for ever fails the model.
fn race<S: 'static>(shared: S, sides: &[fn(&S)]) -> Arc<S> {
    // Not loom's `Arc`, whose counting would order the sides and multiply the runs.
    let shared = Arc::new(shared);
    let spawn = |&side: &fn(&S)| {
        let shared = shared.clone();
        loom::thread::spawn(move || side(&shared))
    };
    let others: Vec<_> = sides[1..].iter().map(spawn).collect();
    sides[0](&shared);
    others.into_iter().for_each(|side| side.join().unwrap());
    shared
}

/// For models too large to finish: only the orders with at most this many preemptions.
/// `LOOM_MAX_PREEMPTIONS` overrides it.
fn bounded(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}
