//! A copy of the API server's keys in a file.
//!
//! It goes back in as ordinary writes. So it works on any store, needs no program of that store's, and never takes a
//! revision backwards.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{copy::Scan, undo::ACCEPTED};
use crate::{
    engine::Report,
    host::{
        disk,
        etcd::{self, Endpoint, Etcd, Keys, proto::KeyValue},
        pace::PacedFile,
    },
    journal::{
        ChangeDir,
        checksummed::{self, DamagedFile},
    },
};

const KEYS_FILE: &str = "store.snapshot";
/// In etcd's own format, which ends with a checksum.
const ETCD_FILE: &str = "etcd-snapshot.db";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub store: Endpoint,
    pub prefix: String,
    /// False in formats 1 and 2.
    #[serde(default)]
    pub has_checksum: bool,
}

/// What a pass over a whole snapshot file found.
#[derive(Debug, Default)]
struct Summary {
    last_key: Vec<u8>,
    highest_revision: i64,
}

/// Reads the entries of a snapshot file: each key in order, after its length in four bytes.
struct EntryReader {
    path: PathBuf,
    file: BufReader<File>,
}

impl EntryReader {
    fn open(path: &Path) -> Result<Self, DamagedFile> {
        let file = File::open(path).map_err(|error| DamagedFile::new(path, error))?;
        Ok(Self { path: path.into(), file: BufReader::new(file) })
    }

    fn read_entry(&mut self) -> Result<Option<KeyValue>, DamagedFile> {
        let mut read = || {
            if self.file.fill_buf()?.is_empty() {
                return Ok(None);
            }
            let mut length = [0; 4];
            self.file.read_exact(&mut length).context("it is truncated")?;
            let length = u64::from(u32::from_be_bytes(length));
            let mut bytes = Vec::new();
            self.file.by_ref().take(length).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 == length, "it is truncated");
            Ok(Some(KeyValue::decode(&bytes[..]).context("an entry is not valid")?))
        };
        read().map_err(|error: anyhow::Error| DamagedFile::new(&self.path, error))
    }
}

fn get_checksum_path(dir: &ChangeDir) -> PathBuf {
    dir.note(KEYS_FILE).with_added_extension("sha256")
}

/// The snapshot that a hop has taken, in either format.
pub fn find_file(dir: &ChangeDir) -> Option<PathBuf> {
    [ETCD_FILE, KEYS_FILE].into_iter().map(|name| dir.note(name)).find(|path| path.exists())
}

impl Snapshot {
    /// Keys with a lease are Events and the like, which expire, so they are left out.
    pub async fn save(&self, dir: &ChangeDir) -> Result<()> {
        let (store, path) = (Etcd::new(&self.store)?, dir.note(KEYS_FILE));
        let mut scan = Scan::new(&store, &Keys::under(&self.prefix), store.revision().await?);
        let failed = || format!("cannot write {}", path.display());
        disk::write(&path, b"", 0o600)?;
        let mut file = BufWriter::new(PacedFile::create(&path).with_context(failed)?);
        while let Some(entry) = scan.next().await? {
            if entry.lease == 0 {
                write_entry(&mut file, &entry).with_context(failed)?;
            }
        }
        file.flush().with_context(failed)?;
        checksummed::write(&get_checksum_path(dir), &disk::checksum(&path)?.with_context(failed)?)
    }

    /// For a hop that quanty cannot restore itself: `etcdutl snapshot restore` reads this format. A store that is not
    /// etcd, and lacks the call, has its keys saved instead.
    pub async fn save_for_etcdutl(&self, dir: &ChangeDir) -> Result<()> {
        let path = dir.note(ETCD_FILE);
        let failed = || format!("cannot write {}", path.display());
        disk::write(&path, b"", 0o600)?;
        let mut file = PacedFile::create(&path).with_context(failed)?;
        match Etcd::new(&self.store)?.snapshot(|bytes, _| file.write_all(bytes).with_context(failed)).await {
            Ok(()) => file.flush().with_context(failed),
            Err(error) if etcd::is_unimplemented(&error) => {
                disk::remove(&path)?;
                self.save(dir).await
            }
            Err(error) => disk::remove(&path).and(Err(error)),
        }
    }

    /// Checks the file's checksum, and parses all of it.
    fn verify_file(&self, dir: &ChangeDir) -> Result<Summary> {
        let path = dir.note(KEYS_FILE);
        if self.has_checksum {
            let expected: String = checksummed::read_required(&get_checksum_path(dir))?;
            checksummed::verify_file(&path, Some(&expected))?;
        }
        // Every cluster has this Service, and few keys sort after it.
        let service_key = format!("{}/services/specs/default/kubernetes", self.prefix).into_bytes();
        let mut has_service = false;
        let mut reader = EntryReader::open(&path)?;
        let mut summary = Summary::default();
        while let Some(entry) = reader.read_entry()? {
            let is_in_order = entry.key > summary.last_key && entry.key.starts_with(self.prefix.as_bytes());
            ensure!(is_in_order, DamagedFile::new(&path, "its keys are out of order"));
            has_service |= entry.key == service_key;
            summary.highest_revision = summary.highest_revision.max(entry.mod_revision);
            summary.last_key = entry.key;
        }
        ensure!(has_service, DamagedFile::new(&path, "it is truncated"));
        Ok(summary)
    }

    /// A file without a checksum may have been truncated between two entries. The store then still has keys that sort
    /// after the file's last one, and are older than the snapshot.
    async fn verify_end(&self, store: &Etcd, dir: &ChangeDir, summary: &Summary) -> Result<()> {
        let rest = Keys { start: [&summary.last_key[..], &[0]].concat(), ..Keys::under(&self.prefix) };
        let mut scan = Scan::new(store, &rest, store.revision().await?);
        while let Some(entry) = scan.next().await? {
            let is_missing = entry.lease == 0 && entry.create_revision <= summary.highest_revision;
            ensure!(!is_missing, DamagedFile::new(&dir.note(KEYS_FILE), "it is truncated"));
        }
        Ok(())
    }

    /// For the admission of a rollback. What needs a store that is down is left to [`Self::restore`].
    pub async fn verify(&self, dir: &ChangeDir) -> Result<()> {
        let summary = self.verify_file(dir)?;
        if self.has_checksum {
            return Ok(());
        }
        match self.verify_end(&Etcd::new(&self.store)?, dir, &summary).await {
            Err(error) if error.is::<DamagedFile>() => Err(error),
            _ => Ok(()),
        }
    }

    /// Writes only what differs, and nothing unless the whole file is intact.
    pub async fn restore(&self, store: &Etcd, dir: &ChangeDir, report: &Report) -> Result<()> {
        let summary = self.verify_file(dir)?;
        if !self.has_checksum {
            self.verify_end(store, dir, &summary).await?;
        }
        let mut reader = EntryReader::open(&dir.note(KEYS_FILE))?;
        let mut scan = Scan::new(store, &Keys::under(&self.prefix), store.revision().await?);
        let (mut saved, mut present, mut changed) = (reader.read_entry()?, scan.next().await?, 0);
        while let Some(key) = [&saved, &present].into_iter().flatten().map(|entry| &entry.key).min().cloned() {
            let [then, now] = [&mut saved, &mut present].map(|entry| entry.take_if(|it| it.key == key));
            if then.is_some() {
                saved = reader.read_entry()?;
            }
            if now.is_some() {
                present = scan.next().await?;
            }
            let operation = match (then, now) {
                (Some(then), now) if now.as_ref().is_none_or(|now| now.value != then.value) => {
                    etcd::put(key, then.value, 0)
                }
                (None, Some(now)) if now.lease == 0 => etcd::delete(Keys { start: key, end: Vec::new() }),
                _ => continue,
            };
            store.write(vec![operation]).await?;
            changed += 1;
            report.now_and_then(|| format!("put back {changed} keys"));
        }
        report.note(format!("{changed} objects were put back as they were before the upgrade"));
        // A repeat must not take what is written from here on.
        disk::remove(&dir.note(ACCEPTED))
    }
}

fn write_entry(file: &mut impl Write, entry: &KeyValue) -> Result<()> {
    let bytes = entry.encode_to_vec();
    file.write_all(&u32::try_from(bytes.len())?.to_be_bytes())?;
    Ok(file.write_all(&bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_snapshot_is_rejected_with_or_without_a_checksum() {
        let directory = tempfile::tempdir().unwrap();
        let dir = ChangeDir(directory.path().into());
        let mut bytes = Vec::new();
        let mut entry_ends = Vec::new();
        for key in ["configmaps/a", "secrets/b", "services/specs/default/kubernetes", "storageclasses/c"] {
            let entry =
                KeyValue { key: format!("/registry/{key}").into(), value: b"value".into(), ..Default::default() };
            write_entry(&mut bytes, &entry).unwrap();
            entry_ends.push(bytes.len());
        }
        checksummed::write(&get_checksum_path(&dir), &disk::checksum_of(&bytes)).unwrap();
        let store = Endpoint { url: "https://127.0.0.1:1".into(), credentials: None };

        for length in 0..=bytes.len() {
            std::fs::write(dir.note(KEYS_FILE), &bytes[..length]).unwrap();
            let is_accepted = |has_checksum| {
                Snapshot { store: store.clone(), prefix: "/registry".into(), has_checksum }.verify_file(&dir).is_ok()
            };
            assert_eq!(is_accepted(true), length == bytes.len(), "{length} bytes");
            // Only the store can show that entries are missing after the Service's.
            assert_eq!(is_accepted(false), entry_ends[2..].contains(&length), "{length} bytes");
        }
    }
}
