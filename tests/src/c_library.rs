//! Compiling programs against the C library.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Daemon, binary, run, shell, source};

/// Compiles `code` to `program`, with this checkout's library linked in. Nothing is installed.
#[track_caller]
pub fn compile(code: &Path, program: &Path) {
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-Wextra", "-pthread", "-I"]).arg(source("bindings/c"));
    run(cc.arg(code).arg(binary("librds_c.a")).args(["-ldl", "-lm", "-o"]).arg(program));
}

/// The library as `make install` or a package has left it.
pub struct Installed {
    /// What stands for `/`.
    pub root: PathBuf,
    /// `LIBDIR`, with `root` before it.
    pub libraries: PathBuf,
}

impl Installed {
    /// Runs a script in which pkg-config finds this library alone. It may print no warning.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut command = shell(script);
        command.env("PKG_CONFIG_LIBDIR", self.libraries.join("pkgconfig"));
        command.env("PKG_CONFIG_SYSROOT_DIR", &self.root).current_dir(&self.libraries);
        let finished = crate::Process::spawn(&mut command).wait();
        assert_eq!(finished.stderr, "");
        finished.success()
    }

    /// Compiles `code` as the manual says, into `folder`: with the shared library, and fully static.
    #[track_caller]
    pub fn compile(&self, code: &Path, folder: &Path) -> [PathBuf; 2] {
        let programs = ["shared", "static"].map(|name| folder.join(name));
        let (code, [shared, fully_static]) =
            (code.display(), programs.each_ref().map(|p| p.display()));
        let needed = self.sh(&format!(
            "cc {code} $(pkg-config --cflags --libs rdsd) -Wl,-rpath,$PWD -o {shared}
             cc -static {code} $(pkg-config --static --cflags --libs rdsd) -o {fully_static}
             readelf --dynamic {shared} {fully_static}"
        ));
        assert!(
            needed.contains("[librdsd.so.0]") && needed.contains("no dynamic section"),
            "{needed}"
        );
        programs
    }

    /// Builds the example that is installed under `prefix` both ways, and runs it.
    #[track_caller]
    pub fn run_example(&self, prefix: &Path) {
        let daemon = Daemon::start();
        let code = prefix.join("share/doc/rdsd/examples/example.c");
        let folder = tempfile::tempdir().unwrap();
        for program in self.compile(&code, folder.path()) {
            let shown = run(daemon.client(program).arg(daemon.address().to_string()));
            assert!(shown.starts_with("received \"hello\" from port "), "{shown}");
            assert!(shown.ends_with("\nno socket is at port 9\n"), "{shown}");
        }
    }
}
