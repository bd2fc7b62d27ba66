//! Finishes what a crash, a power cut, an absent API server or a failed cleanup left unfinished.

use anyhow::{Context, Result};
use quanty_api::{Failure, State};
use tracing::warn;

use super::Agent;
use crate::{
    host::systemd::Systemd,
    journal::{Lock, Record},
};

impl Agent {
    /// Runs early in a boot, so that the kubelet starts on whole files. The daemon does the rest of the undo.
    pub async fn restore_files(&self) -> Result<()> {
        let Some(lock) = self.journal.try_lock()? else { return Ok(()) };
        let Some(record) = self.journal.records()?.into_iter().find(|record| record.state().in_flight()) else {
            return Ok(());
        };
        let mut operation = self.open(lock, record)?;
        if operation.restore_files(&self.host(&operation)).await {
            Systemd::connect().await?.reload().await?;
        }
        Ok(())
    }

    /// Takes over a change that was left in flight.
    pub(super) fn recover(&self, lock: Lock, mut record: Record) -> Result<()> {
        warn!("{} was left {}; recovering it", record.name(), record.state());
        let dir = self.journal.dir(record.name());
        if let Err(error) = dir.verify_metadata(&record) {
            // Left in flight, it would refuse every other request for ever.
            let message = format!("{error:#}; restore that file, or run `quantyctl discard {}`", record.name());
            record.status.left = vec![Failure { step: "recover the change".into(), message, logs: Vec::new() }];
            record.enter(State::Stuck);
            return dir.save_record(&record);
        }
        self.carry_on(self.open(lock, record)?, async |operation, host, cancel| operation.recover(host, cancel).await);
        Ok(())
    }

    /// Starts or does whatever is left. Does nothing while another operation runs. One failure stops no other work.
    pub async fn settle(&self) -> Result<()> {
        let Some(mut lock) = self.journal.try_lock()? else { return Ok(()) };
        // First, because a recovery may need the space.
        self.journal.sweep_scratch().unwrap_or_else(|error| warn!("{error:#}"));
        let records = self.journal.records()?;
        if let Some(record) = records.iter().find(|record| record.state().in_flight()) {
            return self.recover(lock, record.clone());
        }
        let mut cleanup = Ok(());
        for record in
            records.iter().filter(|it| it.state() == State::Committed && self.journal.dir(it.name()).has_plan())
        {
            let outcome;
            (lock, outcome) = self.commit_record(lock, record).await;
            cleanup = cleanup.and(outcome.with_context(|| format!("the cleanup of {} will be retried", record.name())));
        }
        let (lock, pending_error) = self.catch_up(lock, &records).await;
        if pending_error.is_some() {
            // The caller's pause after an error would delay the uncordon. Each step has logged its own.
            return Ok(());
        }
        let records = self.journal.records()?;
        for record in records.iter().filter(|record| record.is_discarded) {
            self.forget(record.name(), &records)?;
        }
        cleanup?;
        self.journal.shelve(&lock, &self.journal.records()?)?;
        self.journal.mark_settled(&lock)
    }

    /// Repeats the steps that wait for the API server. Returns the error of the first that is still pending.
    pub(super) async fn catch_up(&self, mut lock: Lock, records: &[Record]) -> (Lock, Option<String>) {
        // Newest first, as they were undone.
        for record in records.iter().rev().filter(|it| it.status.uncordon_pending) {
            // A stuck change keeps the cordon that an earlier one would lift.
            if let Some(stuck) = records.iter().find(|it| it.state() == State::Stuck && it.name() != record.name()) {
                return (lock, Some(format!("{} is stuck", stuck.name())));
            }
            // `doctor` reports a damaged plan, and the next uncordon of any change lifts its cordon.
            let Ok(plan) = self.journal.dir(record.name()).plan() else { continue };
            let mut operation = self.open_with_plan(lock, record.clone(), plan);
            let outcome = operation.catch_up(&self.host(&operation)).await;
            lock = operation.into_lock();
            if let Err(error) = outcome {
                return (lock, Some(format!("{} {error:#}", record.name())));
            }
        }
        (lock, None)
    }
}
