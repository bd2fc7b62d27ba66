//! Holds: one file each, so that setting one never waits for a change.

use std::{path::PathBuf, sync::Mutex, time::Duration};

use anyhow::{Result, ensure};
use quanty_api::{Hold, Name};
use serde::{Deserialize, Serialize};

use super::Journal;
use crate::{error::Refusal, host::disk};

const MOST: usize = 100;
const REASON_BYTES: usize = 500;

static WRITING: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Stored {
    reason: Option<String>,
    /// By [`Journal::running_time`].
    until: Option<u64>,
}

impl Journal {
    fn holds_dir(&self) -> PathBuf {
        self.state_dir.join("holds")
    }

    /// Removes those that have expired.
    pub fn holds(&self) -> Result<Vec<Hold>> {
        let (mut holds, _writing) = (Vec::new(), WRITING.lock());
        for path in disk::list(&self.holds_dir())? {
            let Some(name) = path.file_name().and_then(|name| name.to_str()?.parse().ok()) else { continue };
            // One that is damaged still holds.
            let stored = disk::read_json(&path).unwrap_or(Some(Stored { reason: None, until: None }));
            let Some(Stored { reason, until }) = stored else { continue };
            match until.map(|until| self.running_time().map(|now| until.saturating_sub(now))).transpose()? {
                Some(0) => disk::remove(&path)?,
                seconds_left => holds.push(Hold { name, reason, seconds_left }),
            }
        }
        Ok(holds)
    }

    /// Replaces a hold of the same name.
    pub fn hold(&self, name: &Name, reason: Option<String>, length: Option<Duration>) -> Result<Hold> {
        let is_line = |text: &String| text.len() <= REASON_BYTES && !text.contains(char::is_control);
        let not_a_line = Refusal::Invalid(format!("a reason is one line of at most {REASON_BYTES} bytes"));
        ensure!(reason.iter().all(is_line), not_a_line);
        let others = self.holds()?.iter().filter(|hold| hold.name != *name).count();
        ensure!(others < MOST, Refusal::Conflict(format!("there are {MOST} holds already; release one")));
        disk::make_private_dir(&self.state_dir)?;
        // The clock counts whole seconds, and a hold must not end early.
        let seconds_left = length.map(|length| length.as_secs().saturating_add(1));
        let until = seconds_left.map(|left| self.running_time().map(|now| now.saturating_add(left))).transpose()?;
        let _writing = WRITING.lock();
        disk::write_json(&self.holds_dir().join(name), &Stored { reason: reason.clone(), until })?;
        Ok(Hold { name: name.clone(), reason, seconds_left })
    }

    pub fn release(&self, name: &Name) -> Result<()> {
        disk::remove(&self.holds_dir().join(name))
    }
}
