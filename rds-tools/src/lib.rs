//! The commands for rdsd. `docs/tools.md` is their manual.

mod args;
pub mod bench;
mod certs;
pub mod ctl;
pub mod info;
mod interrupt;
mod output;
pub mod ping;
mod reach;
mod table;
mod text;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Every command's description, for man pages and shell completions.
pub fn commands() -> Vec<clap::Command> {
    vec![info::Cli::command(), ping::Cli::command(), ctl::Cli::command(), bench::Cli::command()]
}

/// Runs one command: 0 for success, 1 for a failure and 2 for bad arguments.
pub fn main<C: Parser>(run: fn(C) -> anyhow::Result<()>) -> ExitCode {
    match run(C::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(&format!("{}: {error:#}", C::command().get_name()));
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_names_every_flag() {
        let manual = include_str!("../../docs/tools.md");
        for command in super::commands() {
            command.clone().debug_assert();
            let section = manual.split("\n## ").find(|s| s.starts_with(command.get_name()));
            for argument in command.get_arguments().filter(|a| a.get_id() != "socket") {
                let long = argument.get_long().map(|long| format!("--{long}"));
                let flag = argument.get_short().map(|short| format!("`-{short}")).or(long);
                assert!(flag.as_ref().is_none_or(|f| section.unwrap().contains(f)), "{flag:?}");
            }
        }
    }
}
