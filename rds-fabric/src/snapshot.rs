//! Walks kept in files.

use std::fs::{self, File, Permissions};
use std::io::{BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use crate::{Fabric, text};

pub(crate) fn load(path: &Path) -> anyhow::Result<Fabric> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(file).with_context(|| format!("{} is not a snapshot of a subnet", path.display()))
}

fn parse(file: File) -> anyhow::Result<Fabric> {
    let mut fabric: Fabric = serde_json::from_reader(BufReader::new(file))?;
    let (found, known) = (fabric.format, Fabric::FORMAT);
    ensure!(found == known, "its format is {found}, and this version reads {known}");
    fabric.nodes.sort_by_key(|node| node.guid);
    if let Some(pair) = fabric.nodes.windows(2).find(|pair| pair[0].guid == pair[1].guid) {
        bail!("node {} is listed twice", pair[0].guid);
    }
    for end in fabric.links.iter().flat_map(|link| [link.a, link.b]) {
        ensure!(
            fabric.port(end).is_some(),
            "{} port {} has a link but is not listed",
            end.guid,
            end.port
        );
    }
    Ok(fabric)
}

/// Whether saving would replace a complete snapshot with a partial one.
pub(crate) fn would_lose(path: &Path, fabric: &Fabric) -> bool {
    !fabric.complete && path.is_file() && load(path).is_ok_and(|old| old.complete)
}

pub(crate) fn save(path: &Path, fabric: &Fabric) -> anyhow::Result<()> {
    replace(path, text::to_json(fabric)?.as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Leaves the old file whole if the new one cannot be written.
fn replace(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Ok(fs::write(path, contents)?);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let folder = path.parent().context("it names no file")?;
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
