//! Findings about the changes themselves: their state, their cordon, their files and their records.

use quanty_api::{Finding, Name, State};

use super::Analysis;
use crate::doctor::observation::{Cordon, Drift, History, OpenChange, WrittenFile};

impl History {
    /// The changes after `name` that can be rolled back, newest first.
    fn list_later_changes(&self, name: &Name) -> impl Iterator<Item = &OpenChange> {
        let later = self.changes.iter().take_while(move |change| change.status.name != *name);
        later.filter(|change| change.status.state.undoable())
    }

    /// Changes roll back newest first, so the command covers every change after `name` too.
    pub(super) fn format_rollback(&self, name: &Name) -> String {
        let names = self.list_later_changes(name).map(|change| &change.status.name).chain([name]);
        names.map(|name| format!("quantyctl rollback {name}")).collect::<Vec<_>>().join(" && ")
    }

    /// The swap of a lost store rolls back out of order, except past changes that depend on that store.
    pub(super) fn format_lossy_rollback(&self, swap: &Name) -> String {
        let command = format!("quantyctl rollback {swap} --accept-data-loss");
        match self.list_later_changes(swap).filter(|change| change.depends_on_store).last() {
            Some(dependent) => format!("{} && {command}", self.format_rollback(&dependent.status.name)),
            None => command,
        }
    }

    fn format_reapply(&self, name: &Name) -> String {
        let mut names: Vec<&Name> = self.list_later_changes(name).map(|change| &change.status.name).collect();
        names.push(name);
        let retries: String = names.iter().rev().map(|name| format!(" && quantyctl retry {name}")).collect();
        self.format_rollback(name) + &retries
    }
}

impl WrittenFile {
    pub(super) fn describe_drift(&self) -> Option<String> {
        let verb = match self.drift? {
            Drift::Edited => "edited",
            Drift::Removed => "removed",
        };
        Some(format!("{} was {verb} after {} wrote it", self.path.display(), self.change))
    }
}

impl Analysis<'_> {
    pub(super) fn report_unfinished_changes(&mut self) {
        let history = &self.observation.history;
        for OpenChange { status, .. } in history.changes.iter().rev() {
            let name = &status.name;
            if status.state.in_flight() {
                self.add_finding(format!("{name} is {}", status.state), Some(name), "quantyctl status".into());
            } else if status.state == State::Stuck {
                let failure = status.left.first();
                let reason = failure.map(|failure| format!(": could not {}: {}", failure.step, failure.message));
                self.findings.push(Finding {
                    problem: format!("{name} is stuck{}", reason.unwrap_or_default()),
                    logs: failure.map(|failure| failure.logs.clone()).unwrap_or_default(),
                    implicated: Some(name.clone()),
                    next: format!("fix that error, then run: {}", history.format_rollback(name)),
                });
            } else if let Some(error) = status.pending_error.as_ref().filter(|_| status.cleanup_pending) {
                let problem = format!("{name} is committed, but its cleanup failed: {error}");
                self.add_finding(problem, Some(name), format!("fix that error, then run: quantyctl commit {name}"));
            }
        }
    }

    pub(super) fn report_cordon(&mut self) {
        let Some(node) = &self.observation.services.node else { return };
        let uncordon = format!("kubectl uncordon {}", node.name);
        match &node.cordon {
            None => {}
            Some(Cordon::ByOther(manager)) => {
                let author = manager.as_deref().unwrap_or("another client");
                let problem = format!("the node is cordoned by {author}, not by quanty");
                self.add_finding(problem, None, format!("if its maintenance is over, run: {uncordon}"));
            }
            Some(Cordon::ByChange(name)) => {
                let mut statuses = self.observation.history.changes.iter().map(|change| &change.status);
                let next = match statuses.find(|status| status.name == *name) {
                    // The cordon is part of that change's own finding.
                    Some(status) if status.state == State::Stuck => return,
                    Some(status) if status.uncordon_pending => match &status.pending_error {
                        Some(error) => {
                            format!("quantyd retries the uncordon by itself, and it last failed with: {error}")
                        }
                        None => "quantyd retries the uncordon by itself; check it with: systemctl status quanty".into(),
                    },
                    _ => uncordon,
                };
                self.add_finding(format!("the node is still cordoned by quanty, for {name}"), Some(name), next);
            }
        }
    }

    pub(super) fn report_drift(&mut self) {
        let history = &self.observation.history;
        for file in &history.written_files {
            let Some(problem) = file.describe_drift().filter(|_| !self.reported_files.contains(&file.path)) else {
                continue;
            };
            let next = if file.is_committed {
                "restore that file, or apply a Change that has its intended content".into()
            } else {
                format!("restore that file, or have it rewritten with: {}", history.format_reapply(&file.change))
            };
            self.add_finding(problem, Some(&file.change), next);
        }
    }

    pub(super) fn report_damaged_records(&mut self) {
        for record in &self.observation.history.damaged_records {
            let next =
                "restore that file from a backup, or see \"Damaged files\" in /usr/share/doc/quanty/docs/quantyctl.md"
                    .into();
            self.add_finding(record.error.clone(), record.change.as_ref(), next);
        }
    }
}
