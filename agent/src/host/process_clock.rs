//! When a process started, by the wall clock.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};

/// Exact to a clock tick. The boot time in /proc/stat would be wrong by up to a second.
pub fn get_start_time(pid: u32) -> Result<Timestamp> {
    let stat = procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.stat());
    let ticks = stat.with_context(|| format!("cannot read the start time of process {pid}"))?.starttime;
    let started = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second().max(1));
    let age = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?).saturating_sub(started);
    Ok(Timestamp::now().checked_sub(age)?)
}
