//! The sled journal: the intent of each step of an apply before it runs, and its outcome after.
//!
//! It holds the latest attempt only, and is open only during that. An undo writes nothing here: it starts over after a
//! crash, and must work on a disk on which sled does not.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tracing::warn;

use super::{Journal, Lock};
use crate::{
    host::{POLL, disk},
    plan::Mark,
};

/// Under this hidden command, either program calls [`print_last_intent`].
pub const READ_JOURNAL: &str = "read-journal";

const READER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Entry {
    Intent = 0,
    Done = 1,
    Failed = 2,
}

pub struct StepLog {
    db: sled::Db,
    dir: PathBuf,
    /// What each key of this attempt begins with.
    prefix: Vec<u8>,
}

impl StepLog {
    fn open(journal: &Journal, attempt: u64) -> Result<Self> {
        let dir = journal.state_dir.join("journal");
        // A crash during an earlier open leaves such a file, and sled then refuses to open.
        let leftovers =
            disk::list(&dir)?.into_iter().filter(|path| path.extension().is_some_and(|it| it == "generating"));
        leftovers.into_iter().try_for_each(|path| disk::remove(&path))?;

        let config = sled::Config::new().path(&dir).cache_capacity(256 << 10).flush_every_ms(None);
        let mut opened = config.open();
        // sled lets go of its lock in the background.
        for _ in 0..50 {
            if matches!(&opened, Err(sled::Error::Io(error)) if error.kind() == ErrorKind::Other) {
                std::thread::sleep(Duration::from_millis(10));
                opened = config.open();
            }
        }
        let db = opened.with_context(|| format!("cannot open the journal in {}", dir.display()))?;
        Ok(Self { db, dir, prefix: [&attempt.to_be_bytes()[..], &[0]].concat() })
    }

    /// Starts afresh, which also mends a journal that was damaged.
    pub fn create(journal: &Journal, _: &Lock, attempt: u64) -> Result<Self> {
        disk::remove(&journal.state_dir.join("journal"))?;
        disk::make_dir(&journal.state_dir.join("journal"))?;
        let log = Self::open(journal, attempt)?;
        disk::write(&log.witness(), b"0", 0o600)?;
        disk::list(&log.dir)?.iter().chain([&log.dir]).try_for_each(|path| disk::sync(path))?;
        Ok(log)
    }

    /// Counts the intents outside sled, which takes a log that was cut short for a whole one.
    /// It is never synced, so it can lag behind sled, but not lead.
    fn witness(&self) -> PathBuf {
        self.dir.with_extension("count")
    }

    pub fn record(&self, Mark(position): Mark, entry: Entry) -> Result<()> {
        let key = [&self.prefix[..], &(position as u64).to_be_bytes()].concat();
        let written = self.db.insert(key, &[entry as u8]).and_then(|_| self.db.flush());
        written.with_context(|| format!("cannot write the journal in {}", self.dir.display()))?;
        if let Entry::Intent = entry {
            // On Linux, sled's flush starts the write and does not wait for the disk. An outcome may wait for the
            // next intent, since no decision rests on it.
            disk::sync(&self.dir.join("db"))?;
            let _ = fs::write(self.witness(), position.to_string());
        }
        Ok(())
    }
}

fn last_intent(journal: &Journal, attempt: u64) -> Option<usize> {
    let log = StepLog::open(journal, attempt).ok()?;
    let key = log.db.scan_prefix(&log.prefix).keys().next_back()?.ok()?;
    let position = usize::try_from(u64::from_be_bytes(key.get(log.prefix.len()..)?.try_into().ok()?)).ok()?;
    let witnessed: usize = fs::read_to_string(log.witness()).ok()?.parse().ok()?;
    (position >= witnessed).then_some(position)
}

/// The last step of an apply that may have begun, if the journal can be trusted to know.
///
/// sled may panic or hang on damaged files, so another process reads it.
pub fn reached(journal: &Journal, _: &Lock, attempt: u64) -> Option<Mark> {
    if cfg!(test) {
        return std::panic::catch_unwind(|| last_intent(journal, attempt)).ok()?.map(Mark);
    }
    let mut reader = Command::new("/proc/self/exe");
    reader.args([READ_JOURNAL, &attempt.to_string()]);
    let index = run_reader(reader, READER_TIMEOUT);
    index.inspect_err(|error| warn!("cannot read the step log ({error:#}); the whole undo runs")).ok().map(Mark)
}

fn run_reader(mut command: Command, timeout: Duration) -> Result<usize> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let started = Instant::now();
    while child.try_wait()?.is_none() {
        if started.elapsed() > timeout {
            child.kill()?;
            child.wait()?;
            bail!("its reader did not finish within {}", humantime::format_duration(timeout));
        }
        std::thread::sleep(POLL);
    }
    let output = child.wait_with_output()?;
    String::from_utf8_lossy(&output.stdout).trim().parse().context("it is missing or damaged")
}

pub fn print_last_intent(attempt: u64) -> Result<()> {
    let position = last_intent(&Journal::system(), attempt).context("the journal does not know")?;
    Ok(writeln!(std::io::stdout(), "{position}")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_hangs_is_killed() {
        let run_script = |script: &str, timeout: Duration| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            run_reader(command, timeout).map_err(|error| error.to_string())
        };
        assert_eq!(run_script("echo 7", Duration::from_secs(60)), Ok(7));
        let error = run_script("exec sleep 600", Duration::from_millis(50)).unwrap_err();
        assert_eq!(error, "its reader did not finish within 50ms");
    }
}
