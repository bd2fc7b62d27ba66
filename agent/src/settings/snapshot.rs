//! The text of every file that the settings are read from, so that they can be parsed again without those files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::host::disk;

const MAX_CA_FILE_BYTES: u64 = 16 << 20;

/// Where the files are read from: the disk, or the disk as a Change would leave it.
pub trait FileReader {
    fn list_directory(&self, directory: &Path) -> Result<Vec<PathBuf>>;
    /// Returns `None` if the file does not exist.
    fn read_file(&self, path: &Path) -> Result<Option<Vec<u8>>>;
}

pub struct DiskReader;

impl FileReader for DiskReader {
    fn list_directory(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        disk::list(directory)
    }

    fn read_file(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        disk::read(path)
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub directory: PathBuf,
    /// The path and text of each file, in merge order.
    pub files: Vec<(String, String)>,
    /// The content of `source.ca_file`.
    pub ca_pem: Option<String>,
}

/// Returns the paths of the settings files in merge order. `config.toml` is listed even if it does not exist.
pub fn list_settings_files(directory: &Path, reader: &dyn FileReader) -> Result<Vec<PathBuf>> {
    let mut paths = reader.list_directory(&directory.join("config.d"))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.insert(0, directory.join("config.toml"));
    Ok(paths)
}

/// Reads and validates the settings in `directory`, including the time zones and the `source.ca_file` that they name.
pub fn load_settings(directory: &Path, reader: &dyn FileReader) -> Result<(Settings, Snapshot)> {
    let mut snapshot = Snapshot { directory: directory.into(), files: Vec::new(), ca_pem: None };
    for path in list_settings_files(directory, reader)? {
        let Some(content) = reader.read_file(&path)? else { continue };
        let text = String::from_utf8(content).with_context(|| format!("correct {}", path.display()))?;
        snapshot.files.push((path.display().to_string(), text));
    }
    let mut settings = Settings::parse_snapshot(&snapshot, Settings::validate_time_zones)?;
    if let Some(path) = &settings.source.ca_file {
        let pem = read_ca_file(Path::new(&**path), reader);
        snapshot.ca_pem = Some(pem.with_context(|| format!("correct source.ca_file, {path}"))?);
        settings.source.ca_pem = snapshot.ca_pem.as_deref().map(Into::into);
    }
    Ok((settings, snapshot))
}

fn read_ca_file(path: &Path, reader: &dyn FileReader) -> Result<String> {
    if let Ok(metadata) = path.metadata() {
        let is_readable = metadata.is_file() && metadata.len() <= MAX_CA_FILE_BYTES;
        ensure!(is_readable, "it is not a regular file of up to {} MiB", MAX_CA_FILE_BYTES >> 20);
    }
    let content = reader.read_file(path)?.context("the file does not exist")?;
    let mut roots = RootCertStore::empty();
    for (index, certificate) in CertificateDer::pem_slice_iter(&content).enumerate() {
        // The PEM parser's error quotes the file, so it is not included.
        let is_valid = certificate.is_ok_and(|certificate| roots.add(certificate).is_ok());
        ensure!(is_valid, "certificate {} is malformed", index + 1);
    }
    ensure!(!roots.is_empty(), "it contains no PEM certificate");
    Ok(String::from_utf8_lossy(&content).into_owned())
}
