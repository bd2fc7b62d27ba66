//! Takes a control plane through several minors from one Change.
//!
//! Each minor on the way is a change of its own. So whichever hop fails, the status is true, and each has its own undo.

use std::sync::{MutexGuard, PoisonError};

use anyhow::{Context, Result};
use quanty_api::{Change, Failure, KubernetesSpec, Name, State, Version};
use tracing::error;

use super::{Agent, Target, detach};
use crate::{
    engine::Deadline,
    error::Refusal,
    host::disk,
    journal::{ChangeDir, Record},
    releases,
};

/// A change whose earlier hops this process is making. On the disk it is rolled back meanwhile, so that a crash ends
/// the walk as it would end any change.
pub(super) struct Walk {
    name: Name,
    is_stopped: bool,
}

impl Agent {
    pub(super) fn walk(&self) -> MutexGuard<'_, Option<Walk>> {
        self.walk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn walking(&self) -> Option<Name> {
        self.walk().as_ref().map(|walk| walk.name.clone())
    }

    /// Makes a rollback of a whole walk mean its present hop. Also returns whether `target` is the whole walk.
    pub(super) fn resolve_walk(&self, target: &Target) -> Result<(Target, bool)> {
        let mut target = target.clone();
        let Some(name) = self.walking().filter(|name| target.name.as_ref().is_none_or(|it| it == name)) else {
            return Ok((target, false));
        };
        let digest = self.change(&name)?.digest;
        target.digest.take_if(|pinned| *pinned == digest);
        target.name = None;
        Ok((target, true))
    }

    /// Ends any walk after its present hop.
    pub(super) fn stop_walk(&self) {
        self.walk().iter_mut().for_each(|walk| walk.is_stopped = true);
    }

    /// Called once the first hop has begun. If this write fails, a crash leaves the change staged, which is safe too.
    pub(super) fn mark_walking(whole: &ChangeDir, mut record: Record) {
        (record.status.state, record.status.failure) = (State::RolledBack, None);
        whole.save_record(&record).unwrap_or_else(|error| error!("{error:#}"));
    }

    /// The caller holds the lock.
    pub(super) fn stage_waypoint(&self, whole: &ChangeDir, record: &Record, version: &Version) -> Result<Record> {
        let change = whole.change()?;
        let name = format!("{:.36}-1.{}.{}", change.name, version.minor(), version.patch());
        let name: Name = name.parse().map_err(Refusal::Invalid)?;
        let kubernetes =
            change.kubernetes.clone().map(|spec| KubernetesSpec { version: version.clone(), via: Vec::new(), ..spec });
        let (change, records) =
            (Change { name: name.clone(), kubernetes, ..change }, self.journal.records_with(Some(&name))?);
        let replaced = super::decide::stage(&records, &name, "")?;

        let scratch = self.journal.scratch()?;
        let dir = ChangeDir(scratch.path().join("change"));
        let files = [disk::list(&whole.0.join("downloads"))?, disk::list(&whole.0.join("images"))?].concat();
        for file in files.into_iter().chain([releases::list_of(whole)]) {
            let link = dir.0.join(file.strip_prefix(&whole.0)?);
            disk::make_dir(disk::parent(&link))?;
            std::fs::hard_link(&file, &link).with_context(|| format!("cannot write {}", link.display()))?;
            disk::sync(disk::parent(&link))?;
        }
        // Staged first of all, so that a bare `upgrade` never means it.
        let (origin, history) = (record.status.origin, replaced.map(|it| it.status.history.clone()));
        let record = Record::new(&change, origin, 0, history.unwrap_or_default());
        dir.save_change(&change)?;
        crate::ota::drift::save_value_checksums(&dir, &change)?;
        dir.save_record(&record)?;
        self.forget(&name, &records)?;
        disk::rename(&dir.0, &self.journal.dir(&name).0).map(|()| record)
    }

    /// Goes on to the next hop once this one is applied.
    pub(super) fn walk_on(&self, whole: Name, waypoint: Name, deadline: Option<Deadline>) {
        self.walk().get_or_insert(Walk { name: whole.clone(), is_stopped: false });
        let agent = self.clone();
        detach(async move || {
            let next = async {
                let reached = agent.outcome(&waypoint).await?;
                let is_stopped = agent.walk().as_ref().is_none_or(|walk| walk.is_stopped);
                if reached.state == State::Applied && !is_stopped {
                    let target = Target { deadline, ..Target::named(&whole) };
                    return Box::pin(agent.begin(&target, true)).await.map(|_| None);
                }
                let cause = reached.failure.unwrap_or(Failure {
                    step: "go on".into(),
                    message: "it was stopped".into(),
                    logs: Vec::new(),
                });
                Ok(Some(Failure { message: format!("{}; {waypoint} is {}", cause.message, reached.state), ..cause }))
            };
            let refused = |error| {
                Some(Failure {
                    step: format!("go on from {waypoint}"),
                    message: format!("{error:#}"),
                    logs: Vec::new(),
                })
            };
            if let Some(failure) = next.await.unwrap_or_else(refused) {
                let note = async {
                    let (_lock, mut records) = agent.lock(Some(&whole), |_| Ok(true)).await?;
                    let record = records.iter_mut().find(|it| *it.name() == whole).context("it was discarded")?;
                    record.status.failure = Some(failure);
                    record.enter(State::RolledBack);
                    agent.journal.dir(&whole).save_record(record)
                };
                note.await.unwrap_or_else(|error| error!("{whole}: {error:#}"));
                agent.walk().take();
            }
        });
    }
}
