//! Which of the node's changes came from the cluster, and for which job.

use anyhow::Result;
use quanty_api::{
    ChangeStatus, Name, State,
    fleet::{Job, JobReport},
};
use serde::{Deserialize, Serialize};

use crate::{host::disk, journal::Journal};

/// Each is in every status that the node writes.
const MOST: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub job: Job,
    pub turn: u64,
    /// Of the change on this node, which for a hop is not the job's.
    pub name: Name,
    pub digest: String,
}

pub struct Ledger<'a> {
    journal: &'a Journal,
    entries: Vec<Entry>,
}

impl<'a> Ledger<'a> {
    pub fn open(journal: &'a Journal) -> Result<Self> {
        Ok(Self { journal, entries: disk::read_json(&journal.state_dir.join("fleet.json"))?.unwrap_or_default() })
    }

    fn save(&self) -> Result<()> {
        disk::write_json(&self.journal.state_dir.join("fleet.json"), &self.entries)
    }

    pub fn find(&self, job: &Job) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.job == *job)
    }

    pub fn count(&self, name: &Name) -> usize {
        self.entries.iter().filter(|entry| entry.name == *name).count()
    }

    pub fn record(&mut self, entry: Entry) -> Result<()> {
        // Two Rollouts may bring the same change.
        self.entries
            .retain(|it| it.name != entry.name || (it.digest == entry.digest && it.job.rollout != entry.job.rollout));
        self.entries.push(entry);
        self.entries.drain(..self.entries.len().saturating_sub(MOST));
        self.save()
    }

    pub fn forget(&mut self, job: &Job) -> Result<()> {
        self.entries.retain(|it| it.job != *job);
        self.save()
    }

    /// Nothing, if a person has discarded or replaced it.
    pub fn status(&self, entry: &Entry) -> Result<Option<ChangeStatus>> {
        Ok(self.journal.record(&entry.name)?.map(|it| it.status).filter(|it| it.digest == entry.digest))
    }

    pub fn reports(&self) -> Result<Vec<JobReport>> {
        let report = |entry: &Entry| {
            let status = self.status(entry)?;
            let cause = status.as_ref().and_then(|it| it.left.first().or(it.failure.as_ref()));
            Ok(JobReport {
                job: entry.job.clone(),
                turn: entry.turn,
                state: status.as_ref().map_or(State::RolledBack, |it| it.state),
                failure: cause.map(|it| format!("could not {}: {:.1000}", it.step, it.message)),
            })
        };
        self.entries.iter().map(report).collect()
    }
}
