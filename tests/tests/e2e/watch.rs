//! `rds-info --watch` in a real terminal.

use std::process::Command;
use std::{fs, thread};

use rds_tests::{Daemon, binary, run, skip, wait_for, wait_until};

/// A tmux server of its own, with one pane of 80 by 24.
struct Terminal(tempfile::TempDir);

impl Terminal {
    /// Runs a shell script in which `"$@"` is the live view of `daemon`.
    fn open(daemon: &Daemon, script: &str) -> Option<Self> {
        if Command::new("tmux").arg("-V").output().is_err() {
            skip("tmux is not installed");
            return None;
        }
        let terminal = Self(tempfile::tempdir().unwrap());
        let mut tmux = terminal.tmux();
        tmux.args(["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script, "sh"]);
        tmux.arg(binary("rds-info")).args(["--watch", "--interval", "50ms", "--socket"]);
        run(tmux.arg(daemon.socket()));
        Some(terminal)
    }

    fn tmux(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-f", "/dev/null", "-S"]).arg(self.0.path().join("tmux")).env_remove("TMUX");
        tmux
    }

    #[track_caller]
    fn shows(&self, text: &str) -> String {
        wait_for(&format!("{text:?} on the screen"), || {
            Some(run(self.tmux().args(["capture-pane", "-p"])))
                .filter(|screen| screen.contains(text))
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.tmux().args(["capture-pane", "-p"]).status();
        }
        let _ = self.tmux().arg("kill-server").status();
    }
}

#[test]
fn follows_a_drop_and_a_restart_and_gives_the_terminal_back() {
    let (mut a, b) = Daemon::pair();
    run(a.tool("rds-ping").args(["-c", "1", "-W", "60", &b.address().to_string()]));
    let script = r#"before=$(stty -g); "$@"
        echo "exit $?"; [ "$(stty -g)" = "$before" ] && echo restored; read -r line"#;
    let Some(terminal) = Terminal::open(&a, script) else { return };
    terminal.shows("1 connection, 1 up");
    terminal.shows(&b.address().to_string());
    a.reset(b.address());
    terminal.shows(&format!("{} user_reset", b.address()));
    a.stop();
    terminal.shows("Not updating");
    a.launch();
    terminal.shows(&format!("rdsd pid {}", a.id()));
    run(terminal.tmux().args(["send-keys", "s"]));
    terminal.shows("by rate");
    run(terminal.tmux().args(["send-keys", "q"]));
    assert_eq!(terminal.shows("restored").trim(), "exit 0\nrestored");
}

#[test]
fn ends_when_its_terminal_goes_away() {
    let daemon = Daemon::start();
    let Some(terminal) = Terminal::open(&daemon, r#"exec "$@""#) else { return };
    terminal.shows("No connections");
    let pid = run(terminal.tmux().args(["display-message", "-p", "#{pane_pid}"]));
    let is_running = || {
        let status = fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
        status.is_ok_and(|status| status.contains("(rds-info)") && !status.contains(") Z "))
    };
    assert!(is_running());
    drop(terminal);
    wait_until("rds-info to end", || !is_running());
}

#[test]
fn no_color_removes_colours_and_keeps_the_reversed_bars() {
    let (a, b) = Daemon::pair();
    run(a.tool("rds-ping").args(["-c", "1", "-W", "60", &b.address().to_string()]));
    a.reset(b.address());
    let Some(terminal) = Terminal::open(&a, r#"NO_COLOR=1 exec "$@""#) else { return };
    terminal.shows("user_reset: ");
    terminal.shows("1-1 of 1");
    let styled = run(terminal.tmux().args(["capture-pane", "-e", "-p"]));
    assert!(styled.contains("\x1b[7m1-1 of 1 by trouble"), "{styled:?}");
    assert!(!styled.contains("\x1b[38;"), "{styled:?}");
}
