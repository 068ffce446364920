//! Where the daemon's socket is.

use std::env;
use std::path::{Path, PathBuf};

/// The variable that names the socket, for clients and daemon alike.
pub const ENV: &str = "RDSD_SOCKET";
/// The socket of a system-wide daemon.
pub const SYSTEM: &str = "/run/rdsd/rdsd.sock";
const STATE_SUFFIX: &str = ".state";

/// The socket that [`ENV`] names, if it is set.
pub fn from_env() -> Option<PathBuf> {
    env::var_os(ENV).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The socket of a daemon that this user runs without privileges.
pub fn per_user() -> PathBuf {
    match env::var_os("XDG_RUNTIME_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => Path::new(&dir).join("rdsd/rdsd.sock"),
        None => format!("/tmp/rdsd-{}/rdsd.sock", rustix::process::geteuid().as_raw()).into(),
    }
}

/// The sockets that a client tries, in order.
pub fn candidates() -> Vec<PathBuf> {
    from_env().map_or_else(|| vec![SYSTEM.into(), per_user()], |path| vec![path])
}

/// The folder in which the daemon on `socket` keeps its state.
pub fn state_folder(socket: &Path) -> PathBuf {
    let mut name = socket.as_os_str().to_owned();
    name.push(STATE_SUFFIX);
    name.into()
}

/// Ends the name that an application's descriptor is bound to, inside the state folder.
pub const DESCRIPTOR_SUFFIX: &str = ".rds";

/// The daemon's socket, judging by the name that one of its descriptors is bound to.
pub fn socket_of_descriptor(name: &Path) -> Option<PathBuf> {
    name.parent()?.to_str()?.strip_suffix(STATE_SUFFIX).map(PathBuf::from)
}
