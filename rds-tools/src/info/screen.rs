//! What `--watch` shows, as lines of text for a screen of any size.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rds_client::control::{ConnectionReport, ConnectionState, Report};

use super::drops;
use crate::text::{self, counted, short};

/// The longest IPv4 address. Longer ones lose their start before a needed column is left out.
const ADDRESS_WIDTH: usize = 15;

/// One answer from the daemon.
pub(super) struct Sample {
    pub at: Instant,
    pub report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tone {
    Plain,
    Title,
    Heading,
    Warning,
    Alarm,
}

type Line = (Tone, String);

#[derive(Clone, Copy, Default, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Order {
    #[default]
    Trouble,
    Rate,
    Drops,
    Address,
}

/// Messages sent and received, then bytes sent and received, each a second.
type Rates = [f64; 4];

struct Row<'a> {
    connection: &'a ConnectionReport,
    rates: Rates,
}

impl Row<'_> {
    fn drops(&self) -> u64 {
        self.connection.drops.values().sum()
    }

    fn messages(&self) -> u64 {
        (self.rates[0] + self.rates[1]) as u64
    }

    fn tone(&self) -> Tone {
        match self.connection {
            c if c.state != ConnectionState::Up => Tone::Alarm,
            c if c.paused || c.congested_ports > 0 => Tone::Warning,
            _ => Tone::Plain,
        }
    }

    fn state(&self) -> &'static str {
        match self.connection.state {
            ConnectionState::Up if self.connection.paused => "paused",
            ConnectionState::Up => "up",
            ConnectionState::Connecting => "dialing",
            ConnectionState::Down => "down",
        }
    }

    fn round_trip(&self) -> String {
        let time = self.connection.round_trip_us.map(Duration::from_micros);
        time.map_or("-".into(), text::span)
    }
}

/// A heading, a width and a cell.
type Column = (&'static str, usize, fn(&Row<'_>) -> String);

/// The first [`NEEDED`] fit in 80 characters beside two addresses. The rest show if there is room.
const COLUMNS: &[Column] = &[
    ("Tos", 3, |row| row.connection.tos.to_string()),
    ("State", 7, |row| row.state().into()),
    ("Tx/s", 5, |row| short(row.rates[0])),
    ("Rx/s", 5, |row| short(row.rates[1])),
    ("RTT", 6, |row| row.round_trip()),
    ("Queued", 6, |row| short(row.connection.queued_bytes as f64)),
    ("Cong", 4, |row| row.connection.congested_ports.min(9999).to_string()),
    ("Drops", 5, |row| short(row.drops() as f64)),
    ("TxB/s", 5, |row| short(row.rates[2])),
    ("RxB/s", 5, |row| short(row.rates[3])),
    ("Trans", 5, |row| row.connection.transport.to_string()),
    ("Peer", 7, |row| row.connection.peer.clone()),
    ("Last drop", 24, |row| row.connection.last_drop.as_ref().map_or("-", |d| &d.reason).into()),
];
const NEEDED: usize = 8;

/// The latest report, and how the user has chosen to look at it.
#[derive(Default)]
pub(super) struct View {
    sample: Option<Sample>,
    rates: HashMap<(IpAddr, IpAddr, u8), Rates>,
    failure: Option<String>,
    order: Order,
    first: usize,
    page: usize,
}

impl View {
    /// A failure leaves the last report on the screen.
    pub fn update(&mut self, sample: Result<Sample, String>) {
        self.rates.clear();
        self.failure = sample.as_ref().err().cloned();
        let Ok(new) = sample else { return };
        if let Some(old) = self.sample.take().filter(|old| old.report.daemon == new.report.daemon) {
            let seconds = (new.at - old.at).as_secs_f64().max(1e-6);
            let before: HashMap<_, _> = old.report.connections.iter().map(totals).collect();
            // What is sent on the others only joins their queues.
            let up = new.report.connections.iter().filter(|c| c.state == ConnectionState::Up);
            for (key, now) in up.map(totals) {
                let then = before.get(&key).unwrap_or(&[0; 4]);
                let rate = |i: usize| now[i].saturating_sub(then[i]) as f64 / seconds;
                self.rates.insert(key, std::array::from_fn(rate));
            }
        }
        self.sample = Some(new);
    }

    pub fn next_order(&mut self) {
        self.first = 0;
        self.order = match self.order {
            Order::Trouble => Order::Rate,
            Order::Rate => Order::Drops,
            Order::Drops => Order::Address,
            Order::Address => Order::Trouble,
        };
    }

    pub fn scroll(&mut self, rows: isize) {
        self.first = self.first.saturating_add_signed(rows);
    }

    /// How many connections the screen last had room for.
    pub fn page(&self) -> isize {
        self.page as isize
    }

    /// Exactly `height` lines of `width` characters, escaped.
    pub fn lines(&mut self, width: usize, height: usize) -> Vec<Line> {
        let empty = Report::default();
        let report = self.sample.as_ref().map_or(&empty, |sample| &sample.report);
        let mut lines = self.header(report, width);
        let recent = recent_drops(report, width, height / 6);
        let count = report.connections.len();
        self.page = height.saturating_sub(lines.len() + recent.len() + 2);
        self.first = self.first.min(count.saturating_sub(self.page));
        let shown = self.first..count.min(self.first + self.page);

        let rows = self.rows(report);
        let layout = Layout::new(report, width);
        lines.push((
            Tone::Heading,
            layout.line(["Local", "Remote"].map(Into::into), |c| c.0.into()),
        ));
        lines.extend(rows[shown.clone()].iter().map(|row| {
            let ends = [row.connection.local, row.connection.remote].map(|end| end.to_string());
            (row.tone(), layout.line(ends, |column| column.2(row)))
        }));
        if count == 0 {
            lines.push((Tone::Plain, "No connections. The first send to a peer makes one.".into()));
        }
        lines.resize(height.saturating_sub(recent.len() + 1), (Tone::Plain, String::new()));
        lines.extend(recent);
        let (from, to, order) = ((shown.start + 1).min(shown.end), shown.end, self.order);
        let keys = "q quit  s sort  Up Down PgUp PgDn scroll";
        lines.push((Tone::Heading, format!("{from}-{to} of {count} by {order}   {keys}")));
        lines.truncate(height);
        lines.into_iter().map(|(tone, line)| (tone, fit(&line, width))).collect()
    }

    fn header(&self, report: &Report, width: usize) -> Vec<Line> {
        if let Some(failure) = &self.failure {
            let text = format!("Not updating: {failure}");
            return wrap(&text, width).into_iter().map(|line| (Tone::Alarm, line)).collect();
        }
        if self.sample.is_none() {
            return vec![(Tone::Warning, "Waiting for rdsd to answer".into())];
        }
        let up = report.connections.iter().filter(|c| c.state == ConnectionState::Up).count();
        let congested = report.sockets.iter().filter(|socket| socket.congested).count();
        let total = |i: usize| short(self.rates.values().fold(0.0, |sum, rates| sum + rates[i]));
        let [tx, rx, tx_bytes, rx_bytes] = std::array::from_fn(total);
        let connections = counted(report.connections.len(), "connection");
        let sockets = counted(report.sockets.len(), "socket");
        let pid = report.daemon.pid;
        let now = humantime::format_rfc3339(std::time::SystemTime::now() - self.age()).to_string();
        vec![
            (
                Tone::Title,
                format!("rdsd pid {pid}: {connections}, {up} up; {sockets}, {congested} congested"),
            ),
            (
                Tone::Plain,
                format!(
                    "{} UTC   sent {tx} msg/s, {tx_bytes}B/s   received {rx} msg/s, {rx_bytes}B/s",
                    text::clock(&now)
                ),
            ),
        ]
    }

    fn age(&self) -> Duration {
        self.sample.as_ref().map_or(Duration::ZERO, |sample| sample.at.elapsed())
    }

    /// The report is in order of address, and the sorts are stable.
    fn rows<'a>(&self, report: &'a Report) -> Vec<Row<'a>> {
        let rates = |connection| self.rates.get(&totals(connection).0).copied().unwrap_or_default();
        let rows = report.connections.iter().map(|c| Row { connection: c, rates: rates(c) });
        let mut rows: Vec<_> = rows.collect();
        match self.order {
            Order::Trouble => rows.sort_by_key(|row| {
                Reverse((
                    row.tone() == Tone::Alarm,
                    row.tone() == Tone::Warning,
                    row.messages() > 0,
                ))
            }),
            Order::Rate => rows.sort_by_key(|row| Reverse(row.messages())),
            Order::Drops => rows.sort_by_key(|row| Reverse(row.drops())),
            Order::Address => {}
        }
        rows
    }
}

fn totals(c: &ConnectionReport) -> ((IpAddr, IpAddr, u8), [u64; 4]) {
    let totals = [c.sent_messages, c.received_messages, c.sent_bytes, c.received_bytes];
    ((c.local, c.remote, c.tos), totals)
}

/// The widths of the two addresses, and the columns that fit beside them.
struct Layout {
    ends: [usize; 2],
    columns: &'static [Column],
}

impl Layout {
    fn new(report: &Report, width: usize) -> Self {
        let span = |count: usize| COLUMNS[..count].iter().map(|c| c.1 + 1).sum::<usize>() + 1;
        let most = (width.saturating_sub(span(NEEDED)) / 2).max(ADDRESS_WIDTH);
        let longest = |end: fn(&ConnectionReport) -> IpAddr| {
            let lengths = report.connections.iter().map(|c| end(c).to_string().len());
            lengths.fold("Remote".len(), usize::max).min(most)
        };
        let ends = [longest(|c| c.local), longest(|c| c.remote)];
        let fitting = (1..=COLUMNS.len()).take_while(|&n| ends[0] + ends[1] + span(n) <= width);
        Self { ends, columns: &COLUMNS[..fitting.count()] }
    }

    fn line(&self, ends: [String; 2], cell: impl Fn(&Column) -> String) -> String {
        let ends = ends.iter().zip(self.ends).map(|(end, width)| match end.len() > width {
            true => format!("~{}", &end[end.len() + 1 - width..]),
            false => format!("{end:<width$}"),
        });
        let cells = self.columns.iter().map(|column| format!("{:>1$}", cell(column), column.1));
        ends.chain(cells).collect::<Vec<_>>().join(" ")
    }
}

/// Up to `most` drops, newest first, under a heading and above the advice for the newest.
fn recent_drops(report: &Report, width: usize, most: usize) -> Vec<Line> {
    let entries = drops::entries(report);
    let Some(latest) = entries.last().filter(|_| most > 0) else { return Vec::new() };
    let mut lines = vec![(Tone::Heading, "Recent drops".into())];
    lines.extend(entries.iter().rev().take(most).map(|entry| {
        let (at, peer) = (text::clock(&entry.drop.at), entry.remote.unwrap_or(entry.local));
        let times =
            if entry.drop.count > 1 { format!("{}x ", entry.drop.count) } else { "".into() };
        (Tone::Plain, format!("{at} {peer} {times}{}", drops::cause(entry.drop)))
    }));
    let advice = format!("{}: {}", latest.drop.reason, drops::advice(&latest.drop.reason));
    lines.extend(wrap(&advice, width).into_iter().map(|line| (Tone::Warning, line)));
    lines
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + 1 + word.len() <= width) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.into()),
        }
    }
    lines
}

/// A line that is cut ends in `~`, so that half a number does not pass for a whole one.
fn fit(line: &str, width: usize) -> String {
    let mut line: Vec<_> = text::escape(line).chars().collect();
    if width > 0 && line.len() > width {
        line[width - 1] = '~';
    }
    line.resize(width, ' ');
    line.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::super::sample::{add_drop, connection};
    use super::*;

    /// A thousand connections, of which the 500th is down and the 700th busy.
    fn view(local: &str) -> View {
        let remote = |n: usize| format!("192.168.{}.{}", 100 + n / 100, 100 + n % 100);
        let connections = (0..1000).map(|n| connection(local, &remote(n))).collect();
        let (mut report, at) = (Report { connections, ..Report::default() }, Instant::now());
        let mut view = View::default();
        view.update(Ok(Sample { at, report: report.clone() }));
        report.connections[500].state = ConnectionState::Down;
        add_drop(&mut report.connections[500], "hb_timeout", "\x1b[2J", 5);
        report.connections[500].sent_messages = 10;
        report.connections[700].sent_messages = 3_000_000;
        view.update(Ok(Sample { at: at + Duration::from_secs(2), report }));
        view
    }

    fn words(line: &Line) -> String {
        line.1.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn eighty_columns_hold_what_is_needed_with_trouble_first() {
        let lines = view("192.168.200.200").lines(80, 24);
        assert_eq!(words(&lines[2]), "Local Remote Tos State Tx/s Rx/s RTT Queued Cong Drops");
        assert_eq!(words(&lines[3]), "192.168.200.200 192.168.105.100 0 down 0 0 - 0 0 1");
        assert_eq!(words(&lines[4]), "192.168.200.200 192.168.107.100 0 up 1.50M 0 - 0 0 0");
        assert_eq!(words(&lines[20]), r"03:04:05 192.168.105.100 hb_timeout (\u{1b}[2J)");
        let lines = view("2001:db8:1111:2222:3333:4444:5555:6666").lines(80, 24);
        assert_eq!(words(&lines[3]), "~4444:5555:6666 192.168.105.100 0 down 0 0 - 0 0 1");
    }

    #[test]
    fn a_line_that_is_cut_says_so() {
        assert_eq!([3, 4, 5].map(|width| fit("3.25", width)), ["3.~", "3.25", "3.25 "]);
    }

    #[test]
    fn scrolling_stops_at_the_ends() {
        let mut view = view("10.0.0.1");
        view.scroll(isize::MAX);
        assert!(view.lines(80, 24)[23].1.starts_with("985-1000 of 1000"));
        view.scroll(isize::MIN);
        assert!(view.lines(80, 24)[23].1.starts_with("1-16 of 1000"));
    }

    #[test]
    fn every_size_is_filled_exactly() {
        let mut failed = view("::1");
        failed.update(Err("gone".into()));
        for mut view in [View::default(), view("10.0.0.1"), failed] {
            for (width, height) in [(0, 0), (1, 1), (3, 7), (40, 5), (80, 24), (300, 1200)] {
                let lines = view.lines(width, height);
                assert_eq!(lines.len(), height);
                assert!(lines.iter().all(|(_, line)| line.chars().count() == width));
            }
        }
    }
}
