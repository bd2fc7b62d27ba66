//! A clock that counts the time for which the node has been on, across reboots. Nobody can set it.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::Journal;
use crate::host::disk;

/// A power cut loses at most this much, which makes a hold last longer and a commit come later.
const SAVE_INTERVAL: u64 = 300;

#[derive(Default, Serialize, Deserialize)]
struct Reading {
    boot: String,
    /// What the clock showed when that boot began, and when it was last saved.
    at_boot: u64,
    seconds: u64,
}

impl Reading {
    fn advance(&self, boot: String, uptime: u64) -> Self {
        let at_boot = if boot == self.boot { self.at_boot } else { self.seconds };
        Self { boot, at_boot, seconds: at_boot + uptime }
    }
}

impl Journal {
    /// In seconds. It is saved only while something reads it.
    pub fn running_time(&self) -> Result<u64> {
        static WRITING: Mutex<()> = Mutex::new(());
        let (path, _writing) = (self.state_dir.join("clock.json"), WRITING.lock());
        let saved: Reading = disk::read_json(&path)
            // Holds then last longer and a commit comes later, as after a power cut.
            .inspect_err(|error| tracing::warn!("{error:#}; the count of running time starts again"))
            .unwrap_or_default()
            .unwrap_or_default();
        let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).as_secs();
        let now = saved.advance(procfs::sys::kernel::random::boot_id()?, uptime);
        if now.boot != saved.boot || now.seconds > saved.seconds + SAVE_INTERVAL {
            // On a full disk, the clock only runs slow.
            let _ = disk::write_json(&path, &now);
        }
        Ok(now.seconds)
    }
}

pub fn time_for_people() -> String {
    // A clock that is set before 1970 cannot be formatted.
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_on_from_its_last_reading_after_a_reboot() {
        let first = Reading::default().advance("a".into(), 100).advance("a".into(), 700);
        let second = first.advance("b".into(), 5);
        assert_eq!([first.seconds, second.seconds, second.advance("b".into(), 50).seconds], [700, 705, 750]);
    }
}
