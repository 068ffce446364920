//! A socket of any library, in a process of its own from `tests/drivers`.
//!
//! The process takes a command on each line, and answers `ok [TEXT]` or `error ERRNO TEXT`. At the
//! end of its input it exits, and closes nothing.
//!
//! | Command | Effect |
//! |---|---|
//! | `bind HOST PORT` | Makes the socket, and answers with its port. |
//! | `timeout MS`, `tos N`, `expiry MS`, `buffers BYTES`, `notices` | Set options. |
//! | `send HOST PORT SIZE NUMBER` | Sends the number, with zeros before it. |
//! | `receive` | Answers `message HOST PORT TEXT`, `CAUSE HOST PORT` or `CHANGE HOST`. |
//! | `echo COUNT` | Returns that many messages to their senders. |
//! | `cancel HOST PORT`, `flush`, `close` | As the library's calls. |

use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::LazyLock;

use rds_tests::{Daemon, TIMEOUT, binary, c_library, run, source, target_dir};

use super::{go, python};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Rust,
    C,
    Python,
    Asyncio,
    Go,
}

/// Builds a program once for the whole run, and renames it into place.
fn build(name: &str, compile: impl FnOnce(&PathBuf)) -> PathBuf {
    let scratch = tempfile::tempdir_in(target_dir()).unwrap();
    let [fresh, program] = [scratch.path(), &target_dir()].map(|folder| folder.join(name));
    compile(&fresh);
    std::fs::rename(fresh, &program).unwrap();
    program
}

static C_DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    build("c-driver", |program| c_library::compile(&source("tests/drivers/driver.c"), program))
});

static GO_DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    build("go-driver", |program| {
        run(go::command(&source("tests/drivers/go")).args(["build", "-o"]).arg(program));
    })
});

impl Language {
    /// Whether this machine has its tools. If not, the test is skipped.
    pub fn is_available(self) -> bool {
        self != Self::Go || go::is_available()
    }

    fn command(self) -> Command {
        let python = |mode| {
            let mut command = python::command();
            command.arg(source("tests/drivers/driver.py")).arg(mode);
            command
        };
        match self {
            Self::Rust => Command::new(binary("rust-driver")),
            Self::C => Command::new(&*C_DRIVER),
            Self::Go => Command::new(&*GO_DRIVER),
            Self::Python => python("blocking"),
            Self::Asyncio => python("asyncio"),
        }
    }
}

pub struct Driver {
    child: Child,
    pipe: BufReader<UnixStream>,
}

impl Driver {
    /// With no socket yet.
    pub fn start(language: Language, daemon: &Daemon) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut command = language.command();
        command.env("RDSD_SOCKET", daemon.socket());
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
        Self { child: command.spawn().unwrap(), pipe: BufReader::new(ours) }
    }

    /// With a socket on a free port.
    #[track_caller]
    pub fn bind(language: Language, daemon: &Daemon) -> (Self, SocketAddr) {
        let mut driver = Self::start(language, daemon);
        let port = driver.ok(&format!("bind {} 0", daemon.address())).parse().unwrap();
        (driver, SocketAddr::new(daemon.address(), port))
    }

    /// Gives a command, and leaves its answer unread.
    pub fn begin(&mut self, command: &str) {
        self.pipe.get_mut().write_all(format!("{command}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn answer(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.pipe.read_line(&mut line).expect("the driver did not answer");
        match line.split_once(' ') {
            Some(("ok", text)) => Ok(text.trim_end().into()),
            Some(("error", rest)) => {
                let (errno, text) = rest.trim_end().split_once(' ').unwrap();
                let kind = io::Error::from_raw_os_error(errno.parse().unwrap()).kind();
                Err(io::Error::new(kind, text))
            }
            _ => panic!("the driver answered {line:?}"),
        }
    }

    #[track_caller]
    pub fn call(&mut self, command: &str) -> io::Result<String> {
        self.begin(command);
        self.answer()
    }

    #[track_caller]
    pub fn ok(&mut self, command: &str) -> String {
        self.call(command).unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    #[track_caller]
    pub fn send(&mut self, to: SocketAddr, size: usize, number: usize) -> io::Result<String> {
        self.call(&format!("send {} {size} {number}", words(to)))
    }

    /// Has it exit without closing its socket.
    pub fn exit(mut self) {
        self.pipe.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// An address as commands and answers have it.
pub fn words(address: SocketAddr) -> String {
    format!("{} {}", address.ip(), address.port())
}
