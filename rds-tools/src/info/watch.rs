//! `--watch`: the terminal, the keys and the polling. [`super::screen`] says what is shown.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use rds_client::Daemon;

use super::Peers;
use super::screen::{Sample, Tone, View};
use crate::interrupt::Interrupt;

/// How long a signal can go unnoticed.
const TICK: Duration = Duration::from_millis(100);

enum News {
    Daemon(Box<Result<Sample, String>>),
    Terminal(io::Result<Event>),
}

pub(super) fn run(daemon: &Path, peers: Peers, interval: Duration) -> Result<()> {
    let needs = "--watch needs a terminal; --events and --json suit a pipe";
    ensure!(io::stdout().is_terminal(), needs);
    let interrupt = Interrupt::catch()?;
    let _terminal = Terminal::take_over()?;
    // Each source has a thread: a daemon can be stuck, and once the terminal has hung up
    // `event::read` never returns.
    let (sender, news) = mpsc::channel();
    let (daemon, keys) = (daemon.to_owned(), sender.clone());
    thread::spawn(move || poll(daemon, &peers, interval, &sender));
    thread::spawn(move || while keys.send(News::Terminal(event::read())).is_ok() {});

    let mut view = View::default();
    draw(&mut view)?;
    while !interrupt.is_raised() {
        let Ok(first) = news.recv_timeout(TICK) else { continue };
        for item in [first].into_iter().chain(news.try_iter()) {
            match item {
                News::Daemon(sample) => view.update(*sample),
                News::Terminal(event) => match event? {
                    Event::Key(key) if quits(key) => return Ok(()),
                    Event::Key(key) => press(&mut view, key.code),
                    _ => {}
                },
            }
        }
        draw(&mut view)?;
    }
    Ok(())
}

/// Connects afresh each time, and so follows a daemon through its restarts.
fn poll(path: PathBuf, peers: &Peers, interval: Duration, to: &Sender<News>) {
    loop {
        let report = Daemon::at(&path).and_then(|mut daemon| daemon.report());
        let sample =
            report.map(|report| Sample { at: Instant::now(), report: peers.narrow(report) });
        if to.send(News::Daemon(Box::new(sample.map_err(|error| error.to_string())))).is_err() {
            return;
        }
        thread::sleep(interval);
    }
}

fn quits(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL)
}

fn press(view: &mut View, key: KeyCode) {
    match key {
        KeyCode::Char('s') => view.next_order(),
        KeyCode::Down | KeyCode::Char('j') => view.scroll(1),
        KeyCode::Up | KeyCode::Char('k') => view.scroll(-1),
        KeyCode::PageDown | KeyCode::Char(' ') => view.scroll(view.page()),
        KeyCode::PageUp => view.scroll(-view.page()),
        KeyCode::End | KeyCode::Char('G') => view.scroll(isize::MAX),
        KeyCode::Home | KeyCode::Char('g') => view.scroll(isize::MIN),
        _ => {}
    }
}

fn draw(view: &mut View) -> io::Result<()> {
    // A serial console reports no size.
    let size = terminal::size().ok().filter(|&(width, height)| width > 0 && height > 0);
    let (width, height) = size.unwrap_or((80, 24));
    let mut frame = Vec::new();
    for (row, (tone, text)) in (0..).zip(view.lines(width.into(), height.into())) {
        let styled = match tone {
            Tone::Plain => text.stylize(),
            Tone::Title => text.bold(),
            Tone::Heading => text.reverse(),
            Tone::Warning => text.dark_yellow(),
            Tone::Alarm => text.red(),
        };
        queue!(frame, cursor::MoveTo(0, row), PrintStyledContent(styled))?;
    }
    let mut out = io::stdout().lock();
    out.write_all(&frame)?;
    out.flush()
}

/// Puts the terminal back when dropped.
struct Terminal;

impl Terminal {
    fn take_over() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let taken = Self;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide,
            Clear(ClearType::All)
        )?;
        Ok(taken)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}
