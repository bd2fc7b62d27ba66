//! Writes large files a slice at a time.
//!
//! etcd syncs each write. On a disk that has been handed a gigabyte at once, that sync waits behind most of it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use super::disk;

const SLICE_BYTES: u64 = 8 << 20;
/// A program writes about one slice to the page cache in this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(4);

pub struct PacedFile {
    file: File,
    unsynced: u64,
}

impl PacedFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::create(path)?, unsynced: 0 })
    }
}

impl Write for PacedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= SLICE_BYTES {
            self.flush()?;
        }
        self.file.write(bytes).inspect(|length| self.unsynced += *length as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsynced = 0;
        self.file.sync_data()
    }
}

/// Holds a process group back whenever a file below `directory` has grown by a slice, until that is on the disk.
pub async fn hold_to_disk(group: Pid, directory: &Path) -> std::convert::Infallible {
    let mut synced: BTreeMap<PathBuf, u64> = BTreeMap::new();
    loop {
        // The program moves its files meanwhile, and the caller's last sync reports a disk that fails.
        let (began, files) = (Instant::now(), disk::files_below(directory).unwrap_or_default());
        tokio::time::sleep(LOOK_INTERVAL.max(10 * began.elapsed())).await;
        for path in files {
            let size = || path.metadata().map_or(0, |it| it.len());
            if size() >= synced.get(&path).unwrap_or(&0) + SLICE_BYTES {
                let _ = killpg(group, Signal::SIGSTOP);
                let _ = disk::sync(&path);
                synced.insert(path.clone(), size());
                let _ = killpg(group, Signal::SIGCONT);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::program::Program;

    #[tokio::test]
    async fn a_program_is_let_go_once_its_slice_is_on_the_disk() {
        let directory = tempfile::tempdir().unwrap();
        // Nothing else ends it.
        let script = format!(
            "trap 'echo on; exit' CONT; mkdir $0/below; head -c {SLICE_BYTES} /dev/zero >$0/below/data; while :; do sleep 0.01; done"
        );
        let program = Program::new(["sh", "-c", &script, directory.path().to_str().unwrap()]);
        assert_eq!(program.filling(directory.path()).run(Duration::from_secs(20)).await.unwrap(), "on\n");
    }
}
