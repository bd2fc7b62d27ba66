//! The files and units that one Change names.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::host::{
    disk,
    location::{LastSymlink, Location},
};

/// A larger file can be replaced, but not shown.
const MAX_TEXT_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct FileFacts {
    pub checksum: String,
    pub mode: u32,
    pub bytes: u64,
    pub text: Option<String>,
}

/// Where the path of a `[[file]]` leads, whether or not the file exists.
#[derive(Clone, Debug)]
pub struct PathFacts {
    /// Without symlinks.
    pub resolved: PathBuf,
    pub is_in_private_directory: bool,
}

pub fn inspect_path(path: &Path) -> Result<PathFacts> {
    let location = Location::resolve(path, LastSymlink::Follow)?;
    Ok(PathFacts { resolved: location.to_path(), is_in_private_directory: location.is_in_private_directory })
}

/// A download's checksum is known, and hashing a large one again would slow every status.
pub fn inspect(path: &Path, known: Option<&str>) -> Result<Option<FileFacts>> {
    let Some(file) = disk::open_regular_file(path)? else {
        ensure!(!path.is_symlink(), "{} is a link to nothing; remove it, or name its target", path.display());
        let above = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
        ensure!(above.is_dir(), "{} cannot be made, because {} is not a directory", path.display(), above.display());
        return Ok(None);
    };
    let read_facts = || -> io::Result<FileFacts> {
        let metadata = file.metadata()?;
        let checksum = known.map_or_else(|| disk::compute_checksum(&file), |known| Ok(known.into()))?;
        Ok(FileFacts {
            checksum,
            mode: metadata.mode() & 0o7777,
            bytes: metadata.len(),
            text: read_bounded_text(&file),
        })
    };
    read_facts().map(Some).with_context(|| format!("cannot read {}", path.display()))
}

/// None for a file that is missing or large, or is not text.
pub fn text_of(path: &Path) -> Option<String> {
    read_bounded_text(&disk::open_regular_file(path).ok()??)
}

/// Reads `file` from its start. None if it is larger than `MAX_TEXT_BYTES`, or is not text.
pub fn read_bounded_text(mut file: &File) -> Option<String> {
    file.metadata().ok().filter(|metadata| metadata.len() <= MAX_TEXT_BYTES)?;
    file.rewind().ok()?;
    io::read_to_string(file.take(MAX_TEXT_BYTES + 1)).ok().filter(|text| text.len() as u64 <= MAX_TEXT_BYTES)
}
