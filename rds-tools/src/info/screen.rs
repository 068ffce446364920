//! What `--watch` shows, on a screen of any size.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{self, Table, Widget};
use rds_client::control::{ConnectionState, DetailedConnection, DetailedReport};
use textwrap::WordSplitter;

use super::{drops, label, waits};
use crate::text::{self, counted, short};

/// The longest IPv4 address. Longer ones lose their start before a needed column is left out.
const ADDRESS_WIDTH: usize = 15;

const PLAIN: Style = Style::new();
const TITLE: Style = PLAIN.bold();
const HEADING: Style = PLAIN.reversed();
const WARNING: Style = PLAIN.fg(Color::Yellow);
const ALARM: Style = PLAIN.fg(Color::LightRed);

/// One answer from the daemon.
pub(super) struct Sample {
    pub at: Instant,
    pub report: DetailedReport,
}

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

/// What a row is known by from one report to the next: its addresses, lane and path.
type Key = (IpAddr, IpAddr, u8, u8);

struct Row<'a> {
    connection: &'a DetailedConnection,
    rates: Rates,
}

impl Row<'_> {
    fn drops(&self) -> u64 {
        self.connection.drops.values().sum()
    }

    fn messages(&self) -> u64 {
        (self.rates[0] + self.rates[1]) as u64
    }

    fn style(&self) -> Style {
        match self.connection {
            c if c.details.dormant => PLAIN,
            c if c.state != ConnectionState::Up => ALARM,
            c if c.paused || c.details.waiting_bytes > 0 || c.congested_ports > 0 => WARNING,
            _ => PLAIN,
        }
    }

    fn state(&self) -> &'static str {
        match self.connection.state {
            ConnectionState::Up if self.connection.paused => "paused",
            ConnectionState::Up if self.connection.details.waiting_bytes > 0 => "waiting",
            ConnectionState::Up => "up",
            ConnectionState::Connecting => "dialing",
            ConnectionState::Down if self.connection.details.dormant => "dormant",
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
/// It follows the lane, in a report that [`label::has_paths`], and is needed too.
const PATH: Column = ("P", 1, |row| row.connection.details.path.to_string());

/// The latest report, and how the user has chosen to look at it.
#[derive(Default)]
pub(super) struct View {
    sample: Option<Sample>,
    rates: HashMap<Key, Rates>,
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
        if let Some(old) =
            self.sample.take().filter(|old| old.report.daemon.base == new.report.daemon.base)
        {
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

    /// Draws, from the top: the summary, the connections, what waits, the recent drops and the keys.
    pub fn render(&mut self, area: Rect, buffer: &mut Buffer) {
        let empty = DetailedReport::default();
        let report = self.sample.as_ref().map_or(&empty, |sample| &sample.report);
        let (width, most) = (area.width.into(), usize::from(area.height / 6));
        let mut summary = self.summary(report, width);
        summary.extend(waits::problem(report).iter().flat_map(|text| wrap(ALARM, text, width)));
        let notes = [waiting(report, most), recent_drops(report, width, most)].concat();
        let heights =
            [Length(summary.len() as u16), Fill(1), Length(notes.len() as u16), Length(1)];
        let [top, middle, bottom, footer] = Layout::vertical(heights).areas(area);

        let count = report.connections.len();
        self.page = middle.height.saturating_sub(1).into();
        self.first = self.first.min(count.saturating_sub(self.page));
        let shown = self.first..count.min(self.first + self.page);
        table(report, &self.rows(report)[shown.clone()], area.width.into()).render(middle, buffer);
        if let (0, Some(row)) = (count, middle.rows().nth(1)) {
            let hint = "No connections. The first send to a peer makes one.";
            render_lines([(PLAIN, hint.into())], row, buffer);
        }
        let (from, to, order) = ((shown.start + 1).min(shown.end), shown.end, self.order);
        let keys = "q quit  s sort  Up Down PgUp PgDn scroll";
        let status = format!("{from}-{to} of {count} by {order}   {keys}");
        render_lines(summary, top, buffer);
        render_lines(notes, bottom, buffer);
        render_lines([(HEADING, status)], footer, buffer);
    }

    fn summary(&self, report: &DetailedReport, width: usize) -> Vec<(Style, String)> {
        if let Some(failure) = &self.failure {
            return wrap(ALARM, &format!("Not updating: {failure}"), width);
        }
        if self.sample.is_none() {
            return vec![(WARNING, "Waiting for rdsd to answer".into())];
        }
        let up = report.connections.iter().filter(|c| c.state == ConnectionState::Up).count();
        let congested = report.sockets.iter().filter(|socket| socket.congested).count();
        let total = |i: usize| short(self.rates.values().fold(0.0, |sum, rates| sum + rates[i]));
        let [tx, rx, tx_bytes, rx_bytes] = std::array::from_fn(total);
        let mut connections = counted(report.by_connection().len(), "connection");
        if label::has_paths(report) {
            connections += &format!(", {}", counted(report.connections.len(), "path"));
        }
        let sockets = counted(report.sockets.len(), "socket");
        let pid = report.daemon.pid;
        let now = humantime::format_rfc3339(std::time::SystemTime::now() - self.age()).to_string();
        vec![
            (
                TITLE,
                format!("rdsd pid {pid}: {connections}, {up} up; {sockets}, {congested} congested"),
            ),
            (
                PLAIN,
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
    fn rows<'a>(&self, report: &'a DetailedReport) -> Vec<Row<'a>> {
        let rates = |connection| self.rates.get(&totals(connection).0).copied().unwrap_or_default();
        let rows = report.connections.iter().map(|c| Row { connection: c, rates: rates(c) });
        let mut rows: Vec<_> = rows.collect();
        match self.order {
            Order::Trouble => rows.sort_by_key(|row| {
                Reverse((row.style() == ALARM, row.style() == WARNING, row.messages() > 0))
            }),
            Order::Rate => rows.sort_by_key(|row| Reverse(row.messages())),
            Order::Drops => rows.sort_by_key(|row| Reverse(row.drops())),
            Order::Address => {}
        }
        rows
    }
}

fn totals(c: &DetailedConnection) -> (Key, [u64; 4]) {
    let totals = [c.sent_messages, c.received_messages, c.sent_bytes, c.received_bytes];
    ((c.local, c.remote, c.tos, c.details.path), totals)
}

/// The two addresses, and as many whole columns as fit beside them in `width`.
fn table(report: &DetailedReport, rows: &[Row<'_>], width: usize) -> Table<'static> {
    let path = label::has_paths(report).then_some(PATH);
    let (all, added) =
        ([&COLUMNS[..1], path.as_slice(), &COLUMNS[1..]].concat(), path.iter().len());
    let span = |count: usize| all[..count].iter().map(|c| c.1 + 1).sum::<usize>() + 1;
    // The path's column takes a character from each address.
    let most = (width.saturating_sub(span(NEEDED + added)) / 2).max(ADDRESS_WIDTH - added);
    let longest = |end: fn(&DetailedConnection) -> IpAddr| {
        let lengths = report.connections.iter().map(|c| end(c).to_string().len());
        lengths.fold("Remote".len(), usize::max).min(most).min(width.saturating_sub(1) / 2).max(1)
    };
    let (local, remote) = (longest(|c| c.local), longest(|c| c.remote));
    let fitting = (1..=all.len()).take_while(|&n| local + remote + span(n) <= width).count();
    let columns = &all[..fitting];

    let line = |ends: [String; 2], cell: &dyn Fn(&Column) -> String| {
        let cells = columns.iter().map(|c| Line::from(fit(&cell(c), c.1)).right_aligned());
        widgets::Row::new(ends.map(Line::from).into_iter().chain(cells))
    };
    let rows = rows.iter().map(|row| {
        let ends = [tail(row.connection.local, local), tail(row.connection.remote, remote)];
        line(ends, &|column| column.2(row)).style(row.style())
    });
    let widths = [local, remote].into_iter().chain(columns.iter().map(|column| column.1));
    Table::new(rows, widths.map(|width| width as u16))
        .header(line(["Local", "Remote"].map(Into::into), &|c| c.0.into()).style(HEADING))
}

/// Cuts an address at its start, since the end is what tells hosts apart.
fn tail(address: IpAddr, width: usize) -> String {
    let text = address.to_string();
    if text.len() > width { format!("~{}", &text[text.len() + 1 - width..]) } else { text }
}

/// Up to `most` of the sockets and connections that wait, under a heading that counts them all.
fn waiting(report: &DetailedReport, most: usize) -> Vec<(Style, String)> {
    let count = waits::lines(report).count();
    let heading = (count > 0 && most > 0).then(|| (HEADING, format!("Waiting: {count}")));
    heading.into_iter().chain(waits::lines(report).take(most).map(|line| (PLAIN, line))).collect()
}

/// Up to `most` drops, newest first, under a heading and above the advice for the newest.
fn recent_drops(report: &DetailedReport, width: usize, most: usize) -> Vec<(Style, String)> {
    let entries = drops::entries(report);
    let Some(latest) = entries.last().filter(|_| most > 0) else { return Vec::new() };
    let mut lines = vec![(HEADING, "Recent drops".into())];
    lines.extend(entries.iter().rev().take(most).map(|entry| {
        let at = text::clock(&entry.drop.at);
        let peer = entry.peer().unwrap_or_else(|| entry.local.to_string());
        let times =
            if entry.drop.count > 1 { format!("{}x ", entry.drop.count) } else { "".into() };
        (PLAIN, format!("{at} {peer} {times}{}", drops::cause(entry.drop)))
    }));
    let advice = format!("{}: {}", latest.drop.reason, drops::advice(&latest.drop.reason));
    lines.extend(wrap(WARNING, &advice, width));
    lines
}

fn wrap(style: Style, text: &str, width: usize) -> Vec<(Style, String)> {
    let options = textwrap::Options::new(width).word_splitter(WordSplitter::NoHyphenation);
    let text = rds_text::escape(text);
    textwrap::wrap(&text, options).into_iter().map(|line| (style, line.into())).collect()
}

fn render_lines(lines: impl IntoIterator<Item = (Style, String)>, area: Rect, buffer: &mut Buffer) {
    for ((style, text), row) in lines.into_iter().zip(area.rows()) {
        Line::styled(fit(&text, row.width.into()), style).render(row, buffer);
    }
}

/// Escapes `text`. A cut is marked with `~`, so that half a number does not pass for a whole one.
fn fit(text: &str, width: usize) -> String {
    let text = rds_text::escape(text);
    if text.chars().count() <= width {
        return text.into();
    }
    text.chars().take(width.saturating_sub(1)).chain(['~']).collect()
}

#[cfg(test)]
mod tests {
    use super::super::sample::{add_drop, connection, multipath, report, troubled};
    use super::*;

    /// A thousand connections, of which the 500th is down and the 700th busy.
    fn view(local: &str) -> View {
        let remote = |n: usize| format!("192.168.{}.{}", 100 + n / 100, 100 + n % 100);
        let connections = (0..1000).map(|n| connection(local, &remote(n)));
        let (mut report, at) = (report(connections), Instant::now());
        let mut view = View::default();
        view.update(Ok(Sample { at, report: report.clone() }));
        report.connections[500].state = ConnectionState::Down;
        add_drop(&mut report.connections[500], "hb_timeout", "\x1b[2J", 5);
        report.connections[500].sent_messages = 10;
        report.connections[700].sent_messages = 3_000_000;
        view.update(Ok(Sample { at: at + Duration::from_secs(2), report }));
        view
    }

    fn draw(view: &mut View, width: u16, height: u16) -> Buffer {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        view.render(buffer.area, &mut buffer);
        buffer
    }

    fn lines(view: &mut View, width: u16, height: u16) -> Vec<String> {
        let buffer = draw(view, width, height);
        (0..height).map(|y| (0..width).map(|x| buffer[(x, y)].symbol()).collect()).collect()
    }

    fn words(line: &str) -> String {
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn eighty_columns_hold_what_is_needed_with_trouble_first() {
        let screen = lines(&mut view("192.168.200.200"), 80, 24);
        assert_eq!(words(&screen[2]), "Local Remote Tos State Tx/s Rx/s RTT Queued Cong Drops");
        assert_eq!(words(&screen[3]), "192.168.200.200 192.168.105.100 0 down 0 0 - 0 0 1");
        assert_eq!(words(&screen[4]), "192.168.200.200 192.168.107.100 0 up 1.50M 0 - 0 0 0");
        assert_eq!(words(&screen[20]), r"03:04:05 192.168.105.100 hb_timeout (\u{1b}[2J)");
        let screen = lines(&mut view("2001:db8:1111:2222:3333:4444:5555:6666"), 80, 24);
        assert_eq!(words(&screen[3]), "~4444:5555:6666 192.168.105.100 0 down 0 0 - 0 0 1");
    }

    #[test]
    fn what_waits_is_named_and_a_dormant_connection_is_no_trouble() {
        let mut view = View::default();
        view.update(Ok(Sample { at: Instant::now(), report: troubled() }));
        let screen: Vec<_> = lines(&mut view, 80, 24).iter().map(|line| words(line)).collect();
        assert_eq!(screen[2], r"Problem: the folder is gone\n");
        let states = screen[4..8].iter().map(|row| row.split(' ').nth(3).unwrap());
        assert_eq!(states.collect::<Vec<_>>(), ["paused", "waiting", "up", "dormant"]);
        let waiting = [
            "Waiting: 3",
            "10.0.0.1:4000 is stalled: no state space",
            "10.0.0.3: paused for local port 4000",
            "10.0.0.4: 2048 bytes wait for remote ports 7, 9",
        ];
        assert_eq!(screen[19..23], waiting);
    }

    #[test]
    fn each_path_has_its_own_row_rate_waits_and_drops() {
        let (mut report, at, mut view) = (multipath(), Instant::now(), View::default());
        report.connections.iter_mut().for_each(|path| path.local = [192, 168, 200, 200].into());
        report.connections[1].sent_messages = 500;
        view.update(Ok(Sample { at, report: report.clone() }));
        (report.connections[0].sent_messages, report.connections[1].sent_messages) = (10, 530);
        view.update(Ok(Sample { at: at + Duration::from_secs(1), report }));
        let screen: Vec<_> = lines(&mut view, 80, 24).iter().map(|line| words(line)).collect();
        assert!(screen[0].contains(": 2 connections, 4 paths, 3 up;"), "{screen:?}");
        assert!(screen[1].contains("sent 40 msg/s"), "{screen:?}");
        let table = [
            "Local Remote Tos P State Tx/s Rx/s RTT Queued Cong Drops TxB/s",
            "~2.168.200.200 10.0.0.2 0 2 down 0 0 - 0 0 1 0",
            "~2.168.200.200 10.0.0.2 0 1 paused 30 0 - 0 0 1 0",
            "~2.168.200.200 10.0.0.2 4 0 waiting 0 0 - 0 0 0 0",
            "~2.168.200.200 10.0.0.2 0 0 up 10 0 - 0 0 0 0",
        ];
        assert_eq!(screen[2..7], table);
        let notes = [
            "Waiting: 2",
            "10.0.0.2 path 1: paused for local port 4000",
            "10.0.0.2 tos 4 path 0: 64 bytes wait for room",
            "Recent drops",
            "03:04:02 10.0.0.2 path 2 user_reset",
            "03:04:01 10.0.0.2 path 1 user_reset",
        ];
        assert_eq!(screen[15..21], notes);
    }

    #[test]
    fn a_line_that_is_cut_says_so() {
        assert_eq!([3, 4, 5].map(|width| fit("3.25", width)), ["3.~", "3.25", "3.25"]);
    }

    #[test]
    fn scrolling_stops_at_the_ends() {
        let mut view = view("10.0.0.1");
        view.scroll(isize::MAX);
        assert!(lines(&mut view, 80, 24)[23].starts_with("985-1000 of 1000"));
        view.scroll(isize::MIN);
        assert!(lines(&mut view, 80, 24)[23].starts_with("1-16 of 1000"));
    }

    #[test]
    fn a_wide_screen_adds_columns_and_trouble_is_coloured() {
        let mut view = view("10.0.0.1");
        let screen = lines(&mut view, 140, 24);
        assert!(words(&screen[2]).ends_with("Drops TxB/s RxB/s Trans Peer Last drop"));
        assert!(words(&screen[3]).ends_with("1 0 0 tcp rdsd hb_timeout"));
        let buffer = draw(&mut view, 140, 24);
        assert_eq!([3, 4].map(|y| buffer[(0, y)].fg), [Color::LightRed, Color::Reset]);
    }

    #[test]
    fn every_size_starts_with_the_summary() {
        let mut failed = view("::1");
        failed.update(Err("gone".into()));
        for (mut view, start) in [(View::default(), "Wa"), (view("10.0.0.1"), "rd"), (failed, "No")]
        {
            for (width, height) in [(0, 0), (1, 1), (3, 7), (40, 5), (80, 24), (300, 1200)] {
                let screen = lines(&mut view, width, height);
                assert!(width < 3 || screen[0].starts_with(start), "{screen:?}");
            }
        }
    }
}
