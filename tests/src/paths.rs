//! Where the things under test are.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The folder of the profile that this test was built in, such as `target/debug`.
pub fn target_dir() -> PathBuf {
    let test = env::current_exe().unwrap();
    test.ancestors().nth(2).expect("tests run from PROFILE/deps").to_owned()
}

/// One of the workspace's programs. `cargo test` does not build them; `make test` does.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let path = target_dir().join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --workspace`", path.display());
    path
}

/// `librds_preload.so`.
#[track_caller]
pub fn preload_library() -> PathBuf {
    binary("librds_preload.so")
}

/// A file of the repository, named from its root.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A version of the project that a test can run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Build {
    /// This checkout.
    #[default]
    Current,
    /// The release that `make compat` has built, in the folder that `RDS_RELEASE` names.
    Released,
}

impl Build {
    /// One of its programs, or its preload library.
    #[track_caller]
    pub fn binary(self, name: &str) -> PathBuf {
        match self {
            Self::Current => binary(name),
            Self::Released => self.source("target/debug").join(name),
        }
    }

    /// One of its source files, named from the root.
    #[track_caller]
    pub fn source(self, path: &str) -> PathBuf {
        match self {
            Self::Current => source(path),
            Self::Released => {
                let root = env::var_os("RDS_RELEASE").expect("run this test with `make compat`");
                let path = Path::new(&root).join(path);
                assert!(path.exists(), "{} is missing", path.display());
                path
            }
        }
    }
}

/// `tests/c/NAME.c`, compiled if it has changed. Call it before entering a guest, where the
/// compiler is slow.
#[track_caller]
pub fn c_program(name: &str) -> PathBuf {
    let (code, folder) = (source(&format!("tests/c/{name}.c")), target_dir().join("c"));
    let program = folder.join(name);
    let changed = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let edited = changed(&code).max(changed(&source("tests/c/cases.h")));
    if changed(&program).is_none() || changed(&program) < edited {
        fs::create_dir_all(&folder).unwrap();
        // Renamed into place, because another test may be running or compiling it.
        let scratch = tempfile::tempdir_in(&folder).unwrap();
        let fresh = scratch.path().join(name);
        let flags = ["-O2", "-Wall", "-Wextra", "-pthread", "-o"];
        crate::run(Command::new("cc").args(flags).arg(&fresh).arg(&code));
        fs::rename(fresh, &program).unwrap();
    }
    program
}
