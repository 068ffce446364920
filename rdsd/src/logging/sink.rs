//! Writes the log from a thread of its own, so that a stalled reader cannot stall messages.

use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MAX_WAITING_BYTES: usize = 1 << 20;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Backlog {
    text: String,
    writing: bool,
    missed: u64,
}

#[derive(Clone, Default)]
pub(super) struct Sink(Arc<(Mutex<Backlog>, Condvar)>);

impl Sink {
    pub(super) fn start(out: impl Write + Send + 'static) -> Self {
        let sink = Self::default();
        let writer = sink.clone();
        let thread = std::thread::Builder::new().name("rdsd-log".to_owned());
        if let Err(error) = thread.spawn(move || writer.drain_into(out)) {
            eprintln!("rdsd: nothing will be logged, as no thread could be started: {error}");
        }
        sink
    }

    /// Queues a line, after the line that `gap` makes if earlier ones were lost.
    pub(super) fn write(&self, line: String, gap: impl FnOnce(u64) -> String) {
        let mut backlog = self.lock();
        if backlog.text.len() >= MAX_WAITING_BYTES {
            backlog.missed += 1;
            return;
        }
        if backlog.missed > 0 {
            let notice = gap(std::mem::take(&mut backlog.missed));
            backlog.text += &notice;
        }
        backlog.text += &line;
        self.0.1.notify_all();
    }

    /// Waits, though not for long, until everything queued has been written.
    pub(super) fn flush(&self) {
        let busy = |backlog: &mut Backlog| backlog.writing || !backlog.text.is_empty();
        drop(self.0.1.wait_timeout_while(self.lock(), FLUSH_PATIENCE, busy));
    }

    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn drain_into(&self, mut out: impl Write) {
        loop {
            let woken = self.0.1.wait_while(self.lock(), |backlog| backlog.text.is_empty());
            let mut backlog = woken.unwrap_or_else(PoisonError::into_inner);
            let text = std::mem::take(&mut backlog.text);
            backlog.writing = true;
            drop(backlog);
            // A failure to log has nowhere to be reported.
            let _ = out.write_all(text.as_bytes());
            self.lock().writing = false;
            self.0.1.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_nobody_and_learns_what_it_missed() {
        const LINES: u64 = 5000;
        let (reader, writer) = std::io::pipe().unwrap();
        let sink = Sink::start(writer);
        let gap = |missed| format!("{missed}\n");
        for _ in 0..LINES {
            sink.write("x".repeat(1000) + "\n", gap);
        }
        let reading = std::thread::spawn(move || {
            let lines = BufReader::new(reader).lines().map(Result::unwrap);
            lines.take_while(|line| line != "end").map(|line| line.parse::<u64>().ok()).collect()
        });
        while !sink.lock().text.is_empty() {
            sink.flush();
        }
        sink.write("end\n".to_owned(), gap);
        let gaps: Vec<Option<u64>> = reading.join().unwrap();
        assert!(gaps.iter().any(Option::is_some));
        assert_eq!(gaps.iter().map(|gap| gap.unwrap_or(1)).sum::<u64>(), LINES);
    }
}
