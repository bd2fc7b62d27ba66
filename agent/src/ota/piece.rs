//! Compresses a file, alone or as a delta, and gets it back.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, bail};

use super::bundle::Packed;
use crate::{error::Refusal, host::disk};

/// A node holds the base and the result in memory.
pub const MAX_DELTA_BYTES: u64 = 1 << DELTA_WINDOW_LOG;
const DELTA_WINDOW_LOG: u32 = 28;
/// 8 MiB, which is all the memory that a whole piece takes to expand.
const WINDOW_LOG: u32 = 23;
const LEVEL: i32 = 9;
/// A delta is made once and sent to every node, so its size counts for more than the time to make it.
const DELTA_LEVEL: i32 = 19;

fn read_base(base: Option<&Path>) -> Result<Vec<u8>> {
    base.map_or(Ok(Vec::new()), |path| fs::read(path).with_context(|| format!("cannot read {}", path.display())))
}

pub fn compress(file: &Path, base: Option<&Path>, to: &Path) -> Result<()> {
    let (mut input, prefix) = (disk::open(file)?, read_base(base)?);
    let mut write = || {
        let (level, window) = if base.is_some() { (DELTA_LEVEL, DELTA_WINDOW_LOG) } else { (LEVEL, WINDOW_LOG) };
        let mut encoder = zstd::Encoder::with_ref_prefix(File::create(to)?, level, &prefix)?;
        encoder.set_pledged_src_size(Some(input.metadata()?.len()))?;
        encoder.window_log(window)?;
        encoder.long_distance_matching(base.is_some())?;
        io::copy(&mut input, &mut encoder)?;
        encoder.finish().map(drop)
    };
    write().with_context(|| format!("cannot write {}", to.display()))
}

/// Leaves `to` only if it is the file that was declared.
pub fn expand(piece: &Path, base: Option<&Path>, packed: &Packed, to: &Path) -> Result<()> {
    let (input, prefix) = (BufReader::new(disk::open(piece)?), read_base(base)?);
    let write = || {
        let mut decoder = zstd::Decoder::with_ref_prefix(input, &prefix)?;
        decoder.window_log_max(if base.is_some() { DELTA_WINDOW_LOG } else { WINDOW_LOG })?;
        io::copy(&mut decoder.take(packed.bytes.saturating_add(1)), &mut File::create(to)?)
    };
    let why = match write() {
        Ok(bytes) if bytes > packed.bytes => format!("expands beyond its declared {} bytes", packed.bytes),
        Ok(_) if disk::checksum(to)?.as_deref() == Some(&*packed.sha256) => return Ok(()),
        Ok(_) => "does not have its declared checksum".into(),
        Err(error) => format!("cannot be expanded into {}: {error}", disk::parent(to).display()),
    };
    disk::remove(to)?;
    bail!(Refusal::Invalid(format!("the bundle's {} {why}", packed.label)))
}
