//! Writes the log from a thread of its own, so that a stalled reader cannot stall messages.

use std::io::Write;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

/// About a megabyte of ordinary records.
const MAX_WAITING_LINES: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Sink {
    writer: NonBlocking,
    /// How many of the dropped lines the reader has been told of.
    reported: Mutex<usize>,
}

impl Sink {
    pub(super) fn start(out: impl Write + Send + 'static) -> (Self, WorkerGuard) {
        let builder = NonBlockingBuilder::default().lossy(true).thread_name("rdsd-log");
        let (writer, worker) = builder.buffered_lines_limit(MAX_WAITING_LINES).finish(out);
        (Self { writer, reported: Mutex::new(0) }, worker)
    }

    /// Queues a line, after the line that `gap` makes if earlier ones were dropped.
    pub(super) fn write(&self, mut line: String, gap: impl FnOnce(u64) -> String) {
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        let counter = self.writer.error_counter();
        let dropped = counter.dropped_lines();
        if dropped > *reported {
            line.insert_str(0, &gap((dropped - *reported) as u64));
        }
        // A full queue shows in the counter, never as an error.
        let _ = self.writer.clone().write_all(line.as_bytes());
        if counter.dropped_lines() == dropped {
            *reported = dropped;
        }
    }

    /// Queues only the line that `gap` makes, if lines were dropped.
    pub(super) fn report_gap(&self, gap: impl FnOnce(u64) -> String) {
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        let counter = self.writer.error_counter();
        let dropped = counter.dropped_lines();
        if dropped > *reported {
            let _ = self.writer.clone().write_all(gap((dropped - *reported) as u64).as_bytes());
            // If this line is dropped too, it is no record that the reader has missed.
            *reported = if counter.dropped_lines() == dropped { dropped } else { *reported + 1 };
        }
    }
}

/// Writes out what is queued and ends the thread, unless that takes too long.
pub(super) fn finish(worker: WorkerGuard) {
    // When the queue is full, dropping `worker` prints to standard output. That blocks if it is the
    // same stalled pipe as standard error, so another thread does the dropping.
    let (done, finished) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || drop((worker, done)));
    let _ = finished.recv_timeout(FLUSH_TIMEOUT);
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_nobody_and_learns_what_it_missed() {
        const LINES: usize = 2 * MAX_WAITING_LINES;
        let (reader, writer) = std::io::pipe().unwrap();
        let (sink, _worker) = Sink::start(writer);
        let gap = |missed| format!("{missed}\n");
        for _ in 0..LINES {
            sink.write("x".repeat(1000) + "\n", gap);
        }
        let dropped = sink.writer.error_counter().dropped_lines();
        assert!(dropped > 0);
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let mut read: Vec<_> = lines.by_ref().take(LINES - dropped).collect();
        sink.write("last\n".to_owned(), gap);
        sink.write("end\n".to_owned(), gap);
        read.extend(lines.take_while(|line| line != "end"));
        assert_eq!(read.pop().unwrap(), "last");
        assert_eq!(read.iter().map(|line| line.parse().unwrap_or(1)).sum::<usize>(), LINES);
    }

    #[test]
    fn a_gap_is_reported_although_no_record_follows_it() {
        const LINES: usize = 2 * MAX_WAITING_LINES;
        let (reader, writer) = std::io::pipe().unwrap();
        let (sink, _worker) = Sink::start(writer);
        let gap = |missed| format!("{missed}\n");
        for _ in 0..LINES {
            sink.write("x".repeat(1000) + "\n", gap);
        }
        let dropped = sink.writer.error_counter().dropped_lines();
        // The queue is full, so these are dropped too.
        (0..3).for_each(|_| sink.report_gap(gap));
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let mut read: Vec<_> = lines.by_ref().take(LINES - dropped).collect();
        sink.report_gap(gap);
        sink.write("end\n".to_owned(), |_| panic!("the gap is still unreported"));
        read.extend(lines.take_while(|line| line != "end"));
        assert_eq!(read.iter().map(|line| line.parse().unwrap_or(1)).sum::<usize>(), LINES);
    }
}
