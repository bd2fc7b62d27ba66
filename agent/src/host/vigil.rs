//! Notices when a unit's process exits, also if systemd has started another since.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{Look, systemd::Systemd, wait_for};

pub struct Vigil<'a> {
    systemd: &'a Systemd,
    pub unit: &'a str,
    pid: Option<u32>,
}

impl<'a> Vigil<'a> {
    pub async fn over(systemd: &'a Systemd, unit: &'a str) -> Result<Self> {
        Ok(Self { systemd, unit, pid: systemd.main_pid(unit).await? })
    }

    /// Since the last look.
    pub async fn has_exited(&mut self) -> Result<bool> {
        let before = std::mem::replace(&mut self.pid, self.systemd.main_pid(self.unit).await?);
        Ok(self.pid.is_none() || self.pid != before)
    }

    /// Asks a unit that has just started until it answers, or exits.
    pub async fn await_answer<T>(mut self, limit: Duration, ask: impl AsyncFn() -> Result<T>) -> Result<()> {
        let answers = async || match ask().await {
            Ok(_) => Ok(Look::Done(())),
            Err(_) if self.has_exited().await? => bail!("{} exited after its start", self.unit),
            Err(error) => Ok(Look::Waiting(format!("{error:#}"))),
        };
        wait_for(limit, answers).await
    }
}
