//! Derives the channel's status from the last poll, and from what has become of its offer on this node.

use std::{os::unix::fs::MetadataExt, sync::PoisonError};

use anyhow::Result;
use quanty_api::{Change, ChangeStatus, Name, SourceStatus, State};

use super::drift::{self, ExpectedFile, ValueChecksums};
use crate::{
    agent::Agent,
    journal::{Journal, Record},
    logging::ErrorLog,
};

#[derive(Default)]
pub struct ChannelState {
    pub poll_error: Option<String>,
    /// The digest of an offer that the scheduler could not start, and the reason.
    pub start_error: Option<(String, String)>,
    /// The channel's current offer, once it has been staged.
    pub offer: Option<TrackedOffer>,
    error_log: ErrorLog,
}

pub struct TrackedOffer {
    name: Name,
    digest: String,
    files: Vec<ExpectedFile>,
    values: ValueChecksums,
    /// The comparison hashes files, so its result is cached until its inputs change.
    cached_drift: Option<(DriftInputs, Option<String>)>,
}

#[derive(PartialEq)]
struct DriftInputs {
    /// The order and state of each current change.
    records: Vec<(u64, State)>,
    /// The inode, size and ctime of each of the offer's files.
    files: Vec<Option<(u64, u64, i64, i64)>>,
}

impl TrackedOffer {
    pub fn new(change: &Change) -> Result<Self> {
        let (files, values) = (change.files.iter().map(ExpectedFile::new).collect(), drift::hash_values(change)?);
        Ok(Self { name: change.name.clone(), digest: change.digest(), files, values, cached_drift: None })
    }

    /// Returns the offer's state, and why the node does not match the offer and will not by itself.
    fn evaluate(&mut self, journal: &Journal) -> Result<(Option<State>, Option<String>)> {
        let record = journal.record(&self.name)?.filter(|record| record.status.digest == self.digest);
        let problem = match &record {
            Some(record) if matches!(record.state(), State::Applied | State::Committed) => {
                self.get_drift(journal, record)?
            }
            record => describe_inactive_offer(&self.name, record.as_ref().map(|record| &record.status)),
        };
        Ok((record.map(|record| record.state()), problem))
    }

    fn get_drift(&mut self, journal: &Journal, record: &Record) -> Result<Option<String>> {
        let stat_file = |file: &ExpectedFile| {
            file.path
                .metadata()
                .ok()
                .map(|metadata| (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
        };
        let inputs = DriftInputs {
            records: journal.records()?.iter().map(|record| (record.order(), record.state())).collect(),
            files: self.files.iter().map(stat_file).collect(),
        };
        if let Some((_, drift)) = self.cached_drift.as_ref().filter(|(cached_inputs, _)| *cached_inputs == inputs) {
            return Ok(drift.clone());
        }
        let drift = self.find_drift(journal, record)?.map(|difference| {
            let (name, state) = (record.name(), record.state());
            format!(
                "the offer {name} is already {state}, but {difference}; publish it under a new name to apply it again"
            )
        });
        self.cached_drift = Some((inputs, drift.clone()));
        Ok(drift)
    }

    /// Describes where the node no longer matches the change, which `record` says is applied or committed.
    pub fn find_drift(&self, journal: &Journal, record: &Record) -> Result<Option<String>> {
        for file in &self.files {
            if !file.matches_disk()? {
                return Ok(Some(format!("{} has changed since", file.path.display())));
            }
        }
        if self.values.is_empty() {
            return Ok(None);
        }
        let mut later_changes = Vec::new();
        for later in journal.history()?.iter().filter(|later| later.order() > record.order()) {
            if matches!(later.state(), State::Applied | State::Committed) {
                later_changes.push((later.name().clone(), drift::load_value_checksums(&journal.dir(later.name()))?));
            }
        }
        Ok(drift::find_override(self.values.clone(), &later_changes))
    }
}

/// Returns why an offer will not be applied without an operator. `status` is `None` if the node no longer has it.
fn describe_inactive_offer(name: &Name, status: Option<&ChangeStatus>) -> Option<String> {
    let Some(status) = status else {
        return Some(format!(
            "the offer {name} was discarded or replaced on this node; publish it with a higher sequence"
        ));
    };
    match status.state {
        State::RolledBack => {
            let outcome = if status.failure.is_some() { "failed" } else { "was rolled back" };
            Some(format!("the offer {name} {outcome}, and stays off until `quantyctl retry {name}`"))
        }
        State::Stuck => Some(format!("the offer {name} is stuck; run `quantyctl doctor`")),
        _ => None,
    }
}

/// Applies `update`, evaluates the offer again and publishes the result. Returns `None` on a node without a channel.
pub fn update_status(agent: &Agent, update: impl FnOnce(&mut ChannelState)) -> Option<SourceStatus> {
    let mut guard = agent.live.channel.lock().unwrap_or_else(PoisonError::into_inner);
    let channel = &mut *guard;
    update(channel);
    let (mut offer_state, mut error) = (None, channel.poll_error.clone());
    if let Some(offer) = &mut channel.offer {
        // The record of an upgrade through several minors says `rolled-back` until its last hop begins.
        let evaluation = match agent.walking().as_ref() == Some(&offer.name) {
            true => Ok((Some(State::Applying), None)),
            false => offer.evaluate(&agent.journal),
        };
        let (state, problem) = evaluation.unwrap_or_else(|error| {
            (None, Some(format!("cannot compare this node with the offer {}: {error:#}", offer.name)))
        });
        let start_error =
            channel.start_error.as_ref().filter(|(digest, _)| *digest == offer.digest && state == Some(State::Staged));
        let start_error = start_error.map(|(_, reason)| format!("the offer {} cannot start: {reason}", offer.name));
        (offer_state, error) = (state, error.or(problem).or(start_error));
    }
    let offer = channel.offer.as_ref().map(|offer| offer.name.clone());
    agent.live.source.send_if_modified(|status| {
        let Some(status) = status else { return false };
        match &error {
            Some(error) if status.error.as_ref() != Some(error) => channel.error_log.log_error(error),
            Some(_) => {}
            None => channel.error_log.record_success(),
        }
        let updated = SourceStatus { offer, offer_state, error, ..status.clone() };
        std::mem::replace(status, updated) != *status
    });
    agent.live.source.borrow().clone()
}

pub fn refresh_status(agent: &Agent) -> Option<SourceStatus> {
    update_status(agent, |_| {})
}

#[cfg(test)]
mod tests {
    use quanty_api::{Failure, Origin};

    use super::*;
    use crate::plan::tests::change;

    #[test]
    fn an_offer_that_the_node_does_not_match_has_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal { state_dir: directory.path().join("state"), run_dir: directory.path().join("run") };
        let path = directory.path().join("app.conf");
        let change = change(&format!("[[file]]\npath = '{}'\ncontent = 'v1'", path.display()));
        let mut offer = TrackedOffer::new(&change).unwrap();
        assert!(offer.evaluate(&journal).unwrap().1.unwrap().contains("discarded"));

        let mut get_error = |state, failure| {
            let mut record = Record::new(&change, Origin::Channel, 1, Vec::new());
            record.enter(state);
            record.status.failure = failure;
            journal.dir(&change.name).save_record(&record).unwrap();
            offer.evaluate(&journal).unwrap().1
        };
        assert_eq!(get_error(State::Staged, None), None);
        std::fs::write(&path, "v1").unwrap();
        assert_eq!(get_error(State::Applied, None), None);
        std::fs::write(&path, "v2.0").unwrap();
        for state in [State::Applied, State::Committed] {
            assert!(get_error(state, None).unwrap().contains("app.conf has changed since"));
        }
        assert!(get_error(State::RolledBack, None).unwrap().contains("was rolled back, and stays off"));
        let failure = Failure { step: "check".into(), message: "exit status 1".into(), logs: Vec::new() };
        assert!(get_error(State::RolledBack, Some(failure)).unwrap().contains("failed, and stays off"));
    }
}
