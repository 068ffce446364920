//! Damage to the files that the daemon maps.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use arbitrary::{Result, Unstructured};
use rds_ipc::shm::{ClientPage, DaemonPage, QueuePage};

use crate::literal;

/// Aims at the words at the start of a file, and at the ring that starts at `ring`.
pub fn to_file(file: &File, ring: usize, script: &mut Unstructured<'_>) -> Result<()> {
    let offset = match script.int_in_range(0..=7)? {
        0..=2 => 4 * script.int_in_range(0..=255)?,
        3 => 4 * script.int_in_range(0..=63)?,
        4 | 5 => ring + 4 * script.int_in_range(0..=255)?,
        6 => ring + 4096 * script.int_in_range(0..=15)? + 4 * script.int_in_range(0..=255)?,
        _ => script.int_in_range(0..=(1 << 20))?,
    } as u64;
    let mut old = [0; 4];
    let _ = file.read_exact_at(&mut old, offset);
    let word = match script.int_in_range(0..=15)? {
        0 => {
            file.set_len(offset).expect("the file is writable");
            return Ok(());
        }
        1 => literal(script)?.to_vec(),
        2..=4 => script.choose(&[0, u64::MAX, 1 << 63, u64::MAX >> 1])?.to_ne_bytes().to_vec(),
        5..=7 => script.arbitrary::<u32>()?.to_ne_bytes().to_vec(),
        8..=10 => {
            (u32::from_ne_bytes(old) ^ 1 << script.int_in_range(0..=31)?).to_ne_bytes().to_vec()
        }
        _ => i32::from_ne_bytes(old)
            .wrapping_add(script.arbitrary::<i8>()?.into())
            .to_ne_bytes()
            .to_vec(),
    };
    file.write_all_at(&word, offset).expect("the file is writable");
    Ok(())
}

pub fn to_folder(folder: &Path, script: &mut Unstructured<'_>) -> Result<()> {
    let entries = fs::read_dir(folder).expect("the folder is there");
    let mut files: Vec<_> = entries.map(|entry| entry.expect("it can be listed").path()).collect();
    files.sort();
    let path = script.choose(&files)?;
    let kind = path.extension().and_then(|kind| kind.to_str()).unwrap_or_default();
    let done = match script.int_in_range(0..=15)? {
        0 => fs::remove_file(path),
        1 => fs::rename(path, script.choose(&files)?),
        2 => {
            let number = script.choose(&[0, 3, 99, u64::MAX >> 8, u64::MAX])?;
            fs::rename(path, folder.join(format!("{number}.{kind}")))
        }
        _ if !path.is_file() => Ok(()),
        _ => {
            let ring = match kind {
                "tx" => ClientPage::RING_OFFSET,
                "rx" => DaemonPage::RING_OFFSET,
                "log" => 4096,
                _ => 0,
            };
            let file = File::options().read(true).write(true).open(path);
            return to_file(&file.expect("the file is there"), ring, script);
        }
    };
    done.expect("the folder is writable");
    Ok(())
}
