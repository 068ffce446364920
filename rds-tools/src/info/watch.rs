//! `--watch`: the terminal, the keys and the polling. [`super::screen`] says what is shown.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::Colored;
use crossterm::{cursor, execute, terminal};
use ratatui::backend::CrosstermBackend;
use ratatui::layout::Rect;
use ratatui::style::Color;
use ratatui::{DefaultTerminal, Frame, Terminal, TerminalOptions, Viewport};
use rds_client::Daemon;

use super::screen::{Sample, View};
use super::{Peers, drops};
use crate::interrupt::Interrupt;

/// How long a signal can go unnoticed.
const TICK: Duration = Duration::from_millis(100);

enum Input {
    Daemon(Box<Result<Sample, String>>),
    Terminal(io::Result<Event>),
}

pub(super) fn run(daemon: &Path, peers: Peers, interval: Duration) -> Result<()> {
    let needs = "--watch needs a terminal; --events and --json suit a pipe";
    ensure!(io::stdout().is_terminal(), needs);
    let interrupt = Interrupt::catch()?;
    let _restore = Restore;
    let mut terminal = open_terminal()?;
    // Each source has a thread: a daemon can be stuck, and once the terminal has hung up
    // `event::read` never returns.
    let (sender, inputs) = mpsc::channel();
    let (daemon, keys) = (daemon.to_owned(), sender.clone());
    thread::spawn(move || poll(daemon, &peers, interval, &sender));
    thread::spawn(move || while keys.send(Input::Terminal(event::read())).is_ok() {});

    let mut view = View::default();
    terminal.draw(|frame| draw(&mut view, frame))?;
    while !interrupt.is_raised() {
        let Ok(first) = inputs.recv_timeout(TICK) else { continue };
        for item in [first].into_iter().chain(inputs.try_iter()) {
            match item {
                Input::Daemon(sample) => view.update(*sample),
                Input::Terminal(event) => match event? {
                    Event::Key(key) if quits(key) => return Ok(()),
                    Event::Key(key) => press(&mut view, key.code),
                    _ => {}
                },
            }
        }
        terminal.draw(|frame| draw(&mut view, frame))?;
    }
    Ok(())
}

/// Connects afresh each time, and so follows a daemon through its restarts.
fn poll(path: PathBuf, peers: &Peers, interval: Duration, to: &Sender<Input>) {
    loop {
        let report = Daemon::at(&path).and_then(|mut daemon| daemon.detailed_report(false));
        let sample = report.map(|mut report| {
            drops::count_once(&mut report);
            Sample { at: Instant::now(), report: peers.narrow(report) }
        });
        if to.send(Input::Daemon(Box::new(sample.map_err(|error| error.to_string())))).is_err() {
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

fn draw(view: &mut View, frame: &mut Frame<'_>) {
    let (area, buffer) = (frame.area(), frame.buffer_mut());
    view.render(area, buffer);
    // Under `NO_COLOR`, crossterm turns a change of colour into a reset of bold and reverse too.
    if Colored::ansi_color_disabled() {
        buffer.set_style(area, Color::Reset);
    }
}

/// Enters raw mode and the alternate screen. The result is never dropped, because ratatui then
/// panics if the terminal has hung up; [`Restore`] cleans up instead.
fn open_terminal() -> io::Result<ManuallyDrop<DefaultTerminal>> {
    terminal::enable_raw_mode()?;
    execute!(
        io::stdout(),
        terminal::EnterAlternateScreen,
        terminal::DisableLineWrap,
        terminal::Clear(terminal::ClearType::All)
    )?;
    let viewport = match terminal::size() {
        Ok((1.., 1..)) => Viewport::Fullscreen,
        // A serial console reports no size.
        _ => Viewport::Fixed(Rect::new(0, 0, 80, 24)),
    };
    let backend = CrosstermBackend::new(io::stdout());
    Terminal::with_options(backend, TerminalOptions { viewport }).map(ManuallyDrop::new)
}

/// Puts the terminal back when dropped: on quitting, on an error and on a panic.
struct Restore;

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap);
        let _ = ratatui::try_restore();
    }
}
