//! JSON files that carry their own checksum, so that one atomic write stores both.
//!
//! Such a file is `{"format":N,"sha256":"…","content":`, a line break, the content, a line break and `}`. The checksum
//! covers the exact bytes of the content. Formats 1 and 2 stored the bare content, which is parsed whole instead.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::host::disk;

/// Covers everything in a change's directory.
pub const FORMAT: u32 = 3;
pub const FIRST_CHECKSUMMED_FORMAT: u32 = 3;
const HEADER_START: &str = "{\"format\":";
const TRAILER: &str = "\n}\n";

/// A stored file that is missing, unreadable or altered.
#[derive(Debug, thiserror::Error)]
#[error("{} is damaged: {reason}", path.display())]
pub struct DamagedFile {
    pub path: PathBuf,
    pub reason: String,
}

impl DamagedFile {
    pub fn new(path: &Path, reason: impl ToString) -> Self {
        Self { path: path.into(), reason: reason.to_string() }
    }
}

/// A file that a later build wrote. It is not damaged, so it must not be skipped.
#[derive(Debug, thiserror::Error)]
#[error("{} has format {format}, and this quanty reads up to {FORMAT}; install the newer quanty again", path.display())]
pub struct NewerFormat {
    path: PathBuf,
    format: u32,
}

fn format_header(format: u32, content: &str) -> String {
    format!("{HEADER_START}{format},\"sha256\":\"{}\",\"content\":\n", disk::checksum_of(content))
}

pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let content = serde_json::to_string_pretty(value)?;
    disk::write(path, format!("{}{content}{TRAILER}", format_header(FORMAT, &content)).as_bytes(), 0o600)
}

/// None if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = disk::read_text(path).map_err(|error| DamagedFile::new(path, error.root_cause()))?;
    let Some(text) = text else { return Ok(None) };
    let content = if text.starts_with(HEADER_START) { extract_content(path, &text)? } else { &text };
    // serde's own message may quote the content, which may hold a secret.
    let describe = |error: serde_json::Error| format!("line {} is not valid", error.line());
    Ok(Some(serde_json::from_str(content).map_err(|error| DamagedFile::new(path, describe(error)))?))
}

pub fn has_checksum(path: &Path) -> Result<bool> {
    Ok(disk::read_text(path)?.is_some_and(|text| text.starts_with(HEADER_START)))
}

pub fn read_required<T: DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(read(path)?.ok_or_else(|| DamagedFile::new(path, "it is missing"))?)
}

fn extract_content<'a>(path: &Path, text: &'a str) -> Result<&'a str> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let body = text.split_once('\n').and_then(|(_, rest)| rest.strip_suffix(TRAILER));
    let is_intact = |content: &&str| {
        (FIRST_CHECKSUMMED_FORMAT..=FORMAT).any(|format| text.starts_with(&format_header(format, content)))
    };
    if let Some(content) = body.filter(is_intact) {
        return Ok(content);
    }
    if let Ok(Header { format }) = serde_json::from_str(text) {
        ensure!(format <= FORMAT, NewerFormat { path: path.into(), format });
    }
    Err(DamagedFile::new(path, "its checksum does not match").into())
}

/// Fails unless the file at `path` has the SHA-256 `expected`. Without one, the file only has to be readable whole.
pub fn verify_file(path: &Path, expected: Option<&str>) -> Result<(), DamagedFile> {
    let actual = disk::checksum(path).map_err(|error| DamagedFile::new(path, error.root_cause()))?;
    match actual {
        None => Err(DamagedFile::new(path, "it is missing")),
        Some(actual) if expected.is_some_and(|expected| expected != actual) => {
            Err(DamagedFile::new(path, "its checksum does not match"))
        }
        Some(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Content = BTreeMap<String, String>;

    #[test]
    fn every_truncation_and_every_changed_bit_is_detected() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file.json");
        let content = Content::from([("key".into(), "value".into())]);
        write(&path, &content).unwrap();
        assert_eq!(read_required::<Content>(&path).unwrap(), content);
        let bytes = std::fs::read(&path).unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["content"]["key"], "value");

        for index in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[index] ^= 1;
            for damaged in [&bytes[..index], &altered] {
                std::fs::write(&path, damaged).unwrap();
                assert!(read::<Content>(&path).is_err_and(|error| error.is::<DamagedFile>()), "byte {index}");
            }
        }
    }
}
