//! Whose kernel the program expects, for the few calls that Linux and Oracle's kernel both know and
//! answer differently.

use std::env;
use std::io::{self, Write};
use std::path::Path;

use rustix::io::Errno;

use crate::Result;
use crate::cause::{self, Cause};

const VARIABLE: &str = "RDSD_DIALECT";
/// The commands of rds-tools. Every release of them allows for rows that are longer than it knows.
const ORACLES_COMMANDS: [&str; 3] = ["rds-info", "rds-ping", "rds-stress"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Linux,
    /// As of rds-tools 2.3.11.
    Oracle,
}

impl Dialect {
    /// Nothing in such a call says which is meant, so the environment does, or else the program's
    /// name.
    pub fn of_this_program() -> Result<Self> {
        match env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            None if is_oracles_command() => Ok(Self::Oracle),
            None => Ok(Self::Linux),
            Some(name) if name == "linux" => Ok(Self::Linux),
            Some(name) if name == "oracle" => Ok(Self::Oracle),
            Some(name) => {
                let why = format!("{VARIABLE} must be linux or oracle, not {name:?}");
                if !cause::report(Errno::INVAL, Cause::Other(&why)) {
                    let _ = io::stderr().write_all(format!("librds_preload: {why}\n").as_bytes());
                }
                Err(Errno::INVAL)
            }
        }
    }
}

fn is_oracles_command() -> bool {
    let program = env::args_os().next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default().to_string_lossy();
    ORACLES_COMMANDS.iter().any(|command| name.contains(command))
}
