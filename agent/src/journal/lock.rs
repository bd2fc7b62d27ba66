//! The right to change the node. One operation has it at a time, in whichever process.

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{sync::Notify, time::timeout};

use super::Journal;
use crate::host::disk;

/// Tells of this process's own turns. Another's are looked for, and rarely: waking up is most of an idle daemon's work.
static TAKEN: Notify = Notify::const_new();
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

/// The kernel frees it when its holder dies.
pub struct Lock {
    _file: File,
}

impl Journal {
    /// Only root may open it, since whoever can open a file can lock it.
    pub fn lock_file(&self, name: &str) -> Result<File> {
        disk::make_dir(&self.run_dir)?;
        let path = self.run_dir.join(name);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.with_context(|| format!("cannot create {}", path.display()))
    }

    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let (mut file, path) = (self.lock_file("lock")?, self.run_dir.join("lock"));
        let take = || {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                other => other?,
            }
            file.set_len(0)?;
            // These two only help others, and must not stand in the way of an undo when /run is full.
            let _ = write!(file, "{}", std::process::id());
            let _ = File::create(self.run_dir.join("unsettled"));
            TAKEN.notify_one();
            std::io::Result::Ok(Some(Lock { _file: file }))
        };
        take().with_context(|| format!("cannot lock {}", path.display()))
    }

    /// The process that took the lock last.
    pub fn lock_holder(&self) -> Option<u32> {
        fs::read_to_string(self.run_dir.join("lock")).ok()?.parse().ok()
    }

    /// Until anyone has held the lock since the daemon last found nothing left to finish.
    pub async fn await_unsettled(&self) {
        while !self.run_dir.join("unsettled").exists() {
            let _ = timeout(LOOK_INTERVAL, TAKEN.notified()).await;
        }
    }

    pub fn mark_settled(&self, _: &Lock) -> Result<()> {
        disk::remove(&self.run_dir.join("unsettled"))
    }
}
