//! The requests that delete rollback data: commit and discard.

use std::path::Path;

use anyhow::{Context, Result};
use quanty_api::{ChangeStatus, Name, State};

use super::{Agent, Target, decide};
use crate::{
    error::PartialFailure,
    host::disk,
    journal::{Lock, Record, checksummed::DamagedFile},
    runtimes::UNIT_DIR,
};

impl Agent {
    pub async fn commit(&self, target: &Target) -> Result<ChangeStatus> {
        let (lock, records) =
            self.lock(target.name.as_ref(), |records| decide::commit(records, target).map(|_| true)).await?;
        let mut lock = lock.context("the lock was not taken")?;
        let (named, open) = decide::commit(&records, target)?;
        for record in open.iter().filter(|record| record.state() == State::Applied) {
            self.check_new_store(record).await?;
        }
        // A cleanup that fails for one change must not leave the later ones uncommitted.
        let mut first_error = None;
        for record in &open {
            let outcome;
            (lock, outcome) = self.commit_record(lock, record).await;
            first_error = first_error.or(outcome.err().map(|error| (record.name(), error)));
        }
        let Some((name, error)) = first_error else { return self.change(named.name()) };
        let is_committed = |record: &&Record| self.change(record.name()).is_ok_and(|it| it.state == State::Committed);
        if !open.iter().any(is_committed) {
            return Err(error);
        }
        Err(PartialFailure::wrap(
            &format!(
                "the commit of {name} is not complete; quantyd retries its cleanup, and so does `quantyctl commit {name}`"
            ),
            &error,
        ))
    }

    /// The commit of a store swap deletes the old store's data and the standby, so the new store must answer.
    async fn check_new_store(&self, record: &Record) -> Result<()> {
        let Some(swap) = self.journal.dir(record.name()).plan().ok().and_then(|plan| plan.store) else { return Ok(()) };
        swap.new_store_anywhere().await.map(drop).context("a commit would delete the only copies of the cluster's data")
    }

    /// Commits one change, or resumes its cleanup.
    pub(super) async fn commit_record(&self, lock: Lock, record: &Record) -> (Lock, Result<()>) {
        // The store may have been lost since the first attempt.
        if record.state() == State::Committed
            && let Err(error) = self.check_new_store(record).await
            && !self.has_later_store_swap(record)
        {
            return (lock, Err(error));
        }
        let dir = self.journal.dir(record.name());
        let plan = match dir.plan() {
            Ok(plan) => plan,
            Err(error) if error.is::<DamagedFile>() => {
                let mut record = record.clone();
                record.status.notes.push(format!("{error}; what the change replaced was not cleaned up"));
                record.status.cleanup_pending = false;
                record.enter(State::Committed);
                return (lock, dir.save_record(&record).and_then(|()| dir.forget()));
            }
            Err(error) => return (lock, Err(error)),
        };
        let mut operation = self.open_with_plan(lock, record.clone(), plan);
        let outcome = operation.commit(&self.host(&operation)).await;
        (operation.into_lock(), outcome)
    }

    /// Whether the data has moved on to another store, whose unit is named after its change.
    fn has_later_store_swap(&self, record: &Record) -> bool {
        let has_store =
            |other: &Record| Path::new(UNIT_DIR).join(format!("quanty-store-{}.service", other.name())).exists();
        self.journal
            .history()
            .is_ok_and(|records| records.iter().any(|other| other.order() > record.order() && has_store(other)))
    }

    pub async fn discard(&self, target: &Target) -> Result<ChangeStatus> {
        if let Some(name) = &target.name
            && let Some(status) = self.discard_damaged(name).await?
        {
            return Ok(status);
        }
        let allowed =
            |records: &[Record]| decide::refuse_if_busy(records).and(decide::discard(records, target)).map(|_| true);
        let (_lock, records) = self.lock(target.name.as_ref(), allowed).await?;
        let record = decide::discard(&records, target)?;
        if record.status.uncordon_pending {
            // A full disk may be the very reason why the API server is down, so the space is freed now.
            let dir = self.journal.dir(record.name());
            dir.save_record(&Record { is_discarded: true, ..record.clone() })?;
            dir.remove_large_files().map_err(|error| PartialFailure::wrap("run the discard again", &error))?;
        } else {
            self.forget(record.name(), &records)?;
        }
        Ok(record.status.clone())
    }

    /// Gives up the rollback of a change that cannot be rolled back. Its files go to `displaced/`, since they may hold
    /// the only copy of what it replaced. None if the change is not damaged in that way.
    async fn discard_damaged(&self, name: &Name) -> Result<Option<ChangeStatus>> {
        let dir = self.journal.dir(name);
        let is_damaged = match dir.record() {
            Ok(Some(record)) => {
                let is_open = record.state().undoable() || record.status.uncordon_pending;
                is_open && dir.verify_metadata(&record).is_err_and(|error| error.is::<DamagedFile>())
            }
            Ok(None) => dir.has_plan(),
            Err(error) => error.is::<DamagedFile>(),
        };
        if !is_damaged {
            return Ok(None);
        }
        let (_lock, records) = self.lock(None, |records| decide::refuse_if_busy(records).map(|()| true)).await?;
        let known = dir.record().ok().flatten();
        let order =
            known.as_ref().map_or_else(|| self.journal.estimate_order(name, &records), |record| Ok(record.order()))?;
        let mut status = known.map_or_else(|| Record::without_change(name).status, |record| record.status);
        let is_older = |record: &&Record| record.state() == State::Applied && record.order() <= order;
        for older in records.iter().filter(is_older).filter(|record| record.name() != name) {
            self.journal.dir(older.name()).save_record(&older.overtaken())?;
        }
        let destination = self.journal.displaced().join(format!("{name}.{}", self.journal.next_number(&records)?));
        disk::make_dir(&self.journal.displaced())?;
        disk::rename(&dir.0, &destination)?;
        status.notes =
            vec![format!("it was damaged, and stays on the node as it is; its files are in {}", destination.display())];
        Ok(Some(status))
    }

    /// Removes a change in one step, and without letting a bare rollback reach the ones before it.
    pub(super) fn forget(&self, name: &Name, records: &[Record]) -> Result<()> {
        let Some(forgotten) = records.iter().find(|record| record.name() == name) else { return Ok(()) };
        for older in records.iter().filter(|it| it.state() == State::Applied && it.attempted < forgotten.attempted) {
            self.journal.dir(older.name()).save_record(&older.overtaken())?;
        }
        disk::rename(&self.journal.dir(name).0, &self.journal.scratch()?.path().join("forgotten"))
    }
}
