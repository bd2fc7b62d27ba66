//! Verifies the stored files that an undo relies on, before the undo writes anything.

use std::path::Path;

use anyhow::{Context, Result};
use quanty_api::{Name, State};

use super::{
    ChangeDir, Journal, Record,
    checksummed::{self, DamagedFile},
    saved,
};
use crate::plan::Step;

impl ChangeDir {
    /// The files without which no undo can run: the plan, the index of the copies, and a store swap's position.
    pub fn verify_metadata(&self, record: &Record) -> Result<()> {
        let plan = self.plan()?;
        saved::originals(self)?;
        checksummed::read::<serde_json::Value>(&self.note(saved::STORE_POSITION))?;
        if plan.store.is_some() && record.state() == State::Applied {
            checksummed::read_required::<serde_json::Value>(&self.note(saved::STORE_POSITION))?;
        }
        Ok(())
    }

    /// The files that an undo can skip, if the operator says so: the copies, and what the apply has recorded.
    pub fn verify_copies(&self, record: &Record) -> Result<()> {
        if record.state() == State::Applied && record.has_checksums() {
            checksummed::read_required::<saved::Written>(&self.0.join(saved::WRITTEN))?;
        }
        saved::written(self)?;
        for name in [saved::STARTED_STATIC_PODS, saved::UPGRADED_ADDONS] {
            checksummed::read::<serde_json::Value>(&self.note(name))?;
        }
        let originals = saved::originals(self)?;
        for task in self.plan()?.select_undo_tasks(record.reached) {
            if let Step::RestoreFile { path } = &task.step
                && let Some(original) = originals.get(path)
            {
                original.verify(self, path)?;
            }
        }
        Ok(())
    }

    pub fn verify_undo_files(&self, record: &Record) -> Result<()> {
        self.verify_metadata(record)?;
        self.verify_copies(record)
    }

    /// Verifies an image archive that staging exported.
    pub fn verify_image(&self, archive: &Path) -> Result<(), DamagedFile> {
        let expected = checksummed::read::<String>(&archive.with_added_extension("sha256"));
        let expected = expected.map_err(|error| DamagedFile::new(archive, error))?;
        checksummed::verify_file(archive, expected.as_deref())
    }
}

impl Journal {
    /// Places a change whose record is damaged among `records`, by the time at which each plan was written. Returns
    /// the order of the last change that was attempted before it.
    pub fn estimate_order(&self, name: &Name, records: &[Record]) -> Result<u64> {
        let get_plan_time = |name: &Name| {
            let path = self.dir(name).0.join("plan.json");
            let time = path.exists().then(|| path.metadata()?.modified()).transpose();
            time.with_context(|| format!("cannot read {}", path.display()))
        };
        let (own_time, mut order) = (get_plan_time(name)?, 0);
        for record in records {
            if get_plan_time(record.name())? <= own_time {
                order = order.max(record.attempted.unwrap_or(0));
            }
        }
        Ok(order)
    }

    /// Returns a record to use in place of a damaged one, with which all of the change is undone. It stores nothing.
    pub fn rebuild_record(&self, name: &Name) -> Result<Record> {
        let dir = self.dir(name);
        let mut record = Record::without_change(name);
        record.attempt(self.estimate_order(name, &self.records()?)?);
        record.enter(State::Applied);
        record.status.digest = dir.change()?.digest();
        if !checksummed::has_checksum(&dir.0.join("plan.json"))? {
            record.format = checksummed::FIRST_CHECKSUMMED_FORMAT - 1;
        }
        Ok(record)
    }
}
