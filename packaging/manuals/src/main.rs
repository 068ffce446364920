//! `rds-manuals FOLDER` writes man pages and completions, laid out as under `/usr/share`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use rdsd::config::{Applies, Config, KEYS};

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: rds-manuals FOLDER")?);
    let daemon = [("8", rdsd::cli::command())];
    let tools = rds_tools::commands().into_iter().chain([rds_fabric::command()]);
    for (section, mut command) in daemon.into_iter().chain(tools.map(|tool| ("1", tool))) {
        completions(&share, &mut command)?;
        if let Some(name) = own_name(command.get_name()) {
            command = command.name(name);
            completions(&share, &mut command)?;
        }
        let mut command = command.disable_help_subcommand(true);
        command.build();
        pages(&share, section, &command)?;
    }
    write(&share.join("man/man5/rdsd.toml.5"), keys_page().as_bytes())
}

/// Oracle's rds-tools has man pages under the short names, so these commands' go under their own.
fn own_name(short_name: &str) -> Option<&'static str> {
    match short_name {
        "rds-info" => Some("rdsd-info"),
        "rds-ping" => Some("rdsd-ping"),
        _ => None,
    }
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| fs::write(path, bytes)).with_context(|| path.display().to_string())
}

fn completions(share: &Path, command: &mut Command) -> Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), &name, &mut script);
        write(&share.join(path), &script)?;
    }
    Ok(())
}

/// A command's page refers to one for each subcommand.
fn pages(share: &Path, section: &'static str, command: &Command) -> Result<()> {
    let man = Man::new(command.clone()).section(section).source("rdsd");
    let mut page = Vec::new();
    man.render(&mut page)?;
    page.extend(see_also().to_roff().bytes());
    write(&share.join(format!("man/man{section}")).join(man.get_filename()), &page)?;
    command.get_subcommands().try_for_each(|subcommand| pages(share, section, subcommand))
}

fn see_also() -> Roff {
    let mut roff = Roff::new();
    let others =
        "rdsd(8), rdsd.toml(5), rdsd-info(1), rds-ctl(1), and the manual in share/doc/rdsd.";
    roff.control("SH", ["SEE ALSO"]).text([roman(others)]);
    roff
}

fn keys_page() -> String {
    let mut roff = Roff::new();
    roff.control("TH", ["rdsd.toml", "5"]);
    roff.control("SH", ["NAME"]).text([roman("rdsd.toml - the configuration of rdsd")]);
    roff.control("SH", ["DESCRIPTION"]).text([roman(
        "A TOML file, in which the key a.b is written as b under the heading [a]. \
         Times, sizes, names and addresses go in quotes.",
    )]);
    roff.control("SH", ["KEYS"]);
    for key in KEYS {
        let default = roman(format!(" (default: {})", key.text(&Config::default())));
        let restart = if key.applies == Applies::Restart { " Needs a restart." } else { "" };
        let about = format!("{} Takes {}.{restart}", key.about().replace('`', ""), key.accepts());
        roff.control("TP", []).text([bold(key.name), default]).text([roman(about)]);
    }
    roff.render() + &see_also().to_roff()
}
