//! Starts applies and undos, and sees them to their end.

use std::{
    sync::{MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, bail};
use quanty_api::{ChangeStatus, Name};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::{
    Agent, Target,
    decide::{self, Decision},
    detach, preflight,
};
use crate::{
    engine::{Deadline, Operation},
    error::Refusal,
    host::POLL,
    journal::{Lock, Record},
    plan::Plan,
    run::Host,
    settings::Settings,
};

#[derive(Clone)]
pub(super) struct Running {
    name: Name,
    cancel: CancellationToken,
    /// Set at the end, and closed once that is on the disk. On a disk that fails, only this tells the outcome.
    outcome: watch::Receiver<Option<ChangeStatus>>,
}

impl Agent {
    fn last_started(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn running(&self) -> Option<Running> {
        self.last_started().clone().filter(|running| running.outcome.has_changed().is_ok())
    }

    /// Returns once the change has begun, or needs no beginning.
    pub async fn upgrade(&self, target: &Target, retry: bool) -> Result<Name> {
        match self.walking().filter(|name| target.name.as_ref().is_none_or(|it| it == name)) {
            Some(name) => Ok(name),
            None => self.begin(target, retry).await,
        }
    }

    pub(super) async fn begin(&self, target: &Target, retry: bool) -> Result<Name> {
        let starts = |records: &[Record]| Ok(matches!(decide::upgrade(records, target, retry)?, Decision::Start(_)));
        let (lock, records) = self.lock(target.name.as_ref(), starts).await?;
        let (Decision::Start(record) | Decision::Already(record)) = decide::upgrade(&records, target, retry)?;
        let (name, dir) = (record.name().clone(), self.journal.dir(record.name()));
        let Some(lock) = lock else { return Ok(name) };

        // A later hop is part of a change that has begun.
        let refuse_if_held = || if self.walking().as_ref() == Some(&name) { Ok(()) } else { self.refuse_if_held() };
        refuse_if_held()?;
        let deadline = target.deadline.or(Settings::of_node()?.deadline.map(Deadline::after));

        let (lock, pending_error) = self.catch_up(lock, &records).await;
        let record = dir.record()?.ok_or_else(|| decide::unknown(&name))?;
        decide::refuse_if_pending(&record)?;
        let plan = preflight::plan_together(&self.journal, &dir.change()?, target.round).await?;
        // A pending uncordon blocks no change. Other pending steps would overwrite what this one records in the cluster.
        if let Some(error) = pending_error.filter(|_| plan.updates_cluster_records()) {
            bail!(Refusal::Conflict(format!("{name} must wait for a pending step of an earlier change: {error}")));
        }
        // Preflight takes a while, and whoever set a hold meanwhile was told that it counts.
        refuse_if_held()?;
        let whole = record.clone();
        let record = match &plan.waypoint {
            Some(version) => self.stage_waypoint(&dir, &whole, version)?,
            None => record,
        };
        let (number, begun) = (self.journal.next_number(&records)?, record.name().clone());
        let mut operation = Operation::begin(&self.journal, lock, record, number, plan, self.events.report(&begun))?;
        if begun != name {
            Self::mark_walking(&dir, whole);
        }
        operation.deadline = deadline;
        self.carry_on(operation, async |operation, host, cancel| operation.apply(host, cancel).await);
        if begun == name {
            self.walk().take();
        } else {
            self.walk_on(name.clone(), begun, deadline);
        }
        Ok(name)
    }

    pub fn refuse_if_held(&self) -> Result<()> {
        let Some(hold) = self.journal.holds()?.into_iter().next() else { return Ok(()) };
        bail!(Refusal::Conflict(format!("{hold} blocks this; `quantyctl release {}` lifts it", hold.name)))
    }

    /// Cancels the apply that this process is running, if there is one.
    pub(super) fn cancel_running(&self) {
        if let Some(running) = self.running() {
            running.cancel.cancel();
        }
    }

    pub(super) fn open(&self, lock: Lock, record: Record) -> Result<Operation> {
        let plan = self.journal.dir(record.name()).plan()?;
        Ok(self.open_with_plan(lock, record, plan))
    }

    pub(super) fn open_with_plan(&self, lock: Lock, record: Record, plan: Plan) -> Operation {
        let report = self.events.report(record.name());
        Operation::open(&self.journal, lock, record, plan, report)
    }

    pub(super) fn host(&self, operation: &Operation) -> Host {
        Host::new(&self.journal, operation.name(), &operation.plan)
    }

    pub(super) fn carry_on(
        &self,
        mut operation: Operation,
        work: impl AsyncFnOnce(&mut Operation, &mut Host, &CancellationToken) -> Result<()> + Send + 'static,
    ) {
        let (mut host, cancel, (ended, outcome)) =
            (self.host(&operation), CancellationToken::new(), watch::channel(None));
        *self.last_started() = Some(Running { name: operation.name().clone(), cancel: cancel.clone(), outcome });
        detach(async move || {
            let mut saved = work(&mut operation, &mut host, &cancel).await;
            let mut status = operation.status().clone();
            if let Err(error) = &saved {
                error!("{error:#}");
                status.notes.push(format!("this outcome is not recorded yet: {error:#}"));
            }
            ended.send_replace(Some(status));
            // The lock stays held meanwhile, so that nothing acts on a record that is out of date.
            while saved.is_err() {
                sleep(Duration::from_secs(1)).await;
                saved = operation.save();
            }
            drop(ended);
        });
    }

    /// Waits until a change is no longer in flight. If whoever ran it dies, this process takes over. It never
    /// interrupts a process that is alive.
    pub async fn outcome(&self, name: &Name) -> Result<ChangeStatus> {
        loop {
            if let Some(mut running) = self.running().filter(|running| running.name == *name)
                && let Ok(Some(status)) = running.outcome.wait_for(Option::is_some).await.map(|status| status.clone())
            {
                return Ok(ChangeStatus { standby: self.change(name)?.standby, ..status });
            }
            let status = self.change(name)?;
            if !status.state.in_flight() {
                return Ok(status);
            }
            if let Some(lock) = self.journal.try_lock()?
                && let Some(record) = self.journal.dir(name).record()?.filter(|record| record.state().in_flight())
            {
                self.recover(lock, record)?;
            }
            sleep(POLL).await;
        }
    }
}
