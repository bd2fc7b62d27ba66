//! Copies of the files that a plan replaces, and checksums of what it put in their place.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{ChangeDir, checksummed};
use crate::host::disk::{self, Attributes};

/// The names of the files in which steps record what an undo must know.
pub const STORE_POSITION: &str = "store-position.json";
pub const STARTED_STATIC_PODS: &str = "static-pods.json";
pub const UPGRADED_ADDONS: &str = "addons.json";

/// What was at a path before the change.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Original {
    /// The content is in the [`copy`] of this number.
    Copied {
        number: usize,
        attributes: Attributes,
        /// Absent in formats 1 and 2.
        sha256: Option<String>,
    },
    /// With the directories above it that did not exist either, deepest first.
    Absent { missing_dirs: Vec<PathBuf> },
}

impl Original {
    /// Fails if the copy of the file that was at `path` is damaged.
    pub fn verify(&self, dir: &ChangeDir, path: &Path) -> Result<()> {
        let Self::Copied { number, sha256, .. } = self else { return Ok(()) };
        checksummed::verify_file(&copy(dir, *number), sha256.as_deref())
            .with_context(|| format!("the saved copy of {} cannot be used", path.display()))
    }
}

pub fn copy(dir: &ChangeDir, number: usize) -> PathBuf {
    dir.note(&number.to_string())
}

/// Returns the bytes that it takes to put them all back.
pub(super) fn save<'a>(dir: &ChangeDir, paths: impl Iterator<Item = &'a PathBuf>) -> Result<u64> {
    let saved = dir.0.join("saved");
    disk::remove(&saved)?;
    let (mut index, mut bytes) = (BTreeMap::new(), 0);
    for (number, path) in paths.collect::<BTreeSet<_>>().into_iter().enumerate() {
        let entry = match disk::open_with_attributes(path)? {
            Some((file, attributes)) => {
                bytes += file.metadata()?.len();
                disk::write_as(&copy(dir, number), file, &Attributes::with_mode(0o600))?;
                Original::Copied { number, attributes, sha256: disk::checksum(&copy(dir, number))? }
            }
            None => Original::Absent { missing_dirs: disk::missing_dirs(disk::parent(path)) },
        };
        index.insert(path, entry);
    }
    checksummed::write(&saved.join("index.json"), &index).map(|()| bytes)
}

pub fn originals(dir: &ChangeDir) -> Result<BTreeMap<PathBuf, Original>> {
    checksummed::read_required(&dir.note("index.json"))
}

/// The checksum of each file as a change left it, or none where it left none or only edited it. It outlasts a commit.
pub type Written = BTreeMap<PathBuf, Option<String>>;

pub const WRITTEN: &str = "written.json";

/// Empty until the change is applied.
pub fn written(dir: &ChangeDir) -> Result<Written> {
    Ok(checksummed::read(&dir.0.join(WRITTEN))?.unwrap_or_default())
}

pub fn save_written(dir: &ChangeDir, written: &Written) -> Result<()> {
    checksummed::write(&dir.0.join(WRITTEN), written)
}
