//! Reads the state directory. A damaged file affects only its own change.

use std::{collections::BTreeSet, fmt::Display, path::Path};

use anyhow::Result;
use quanty_api::{Name, State};

use crate::{
    doctor::observation::{DamagedRecord, Drift, History, OpenChange, WrittenFile},
    host::disk,
    journal::{ChangeDir, Journal, Record, saved},
    plan::{Plan, Step},
    runtimes::UNIT_DIR,
    store::{Position, Swap},
};

/// What the probes need to know of the changes, newest first.
#[derive(Default)]
pub struct Plans {
    open: Vec<(Name, Plan)>,
    /// A commit deletes the plan, so only the unit of such a swap is known.
    pub newest_committed_store: Option<(Name, String)>,
}

impl Plans {
    pub fn list_swaps(&self) -> impl Iterator<Item = (&Name, &Swap)> {
        self.open.iter().filter_map(|(name, plan)| Some((name, plan.store.as_ref()?)))
    }

    pub fn find_runtime_unit(&self, socket: &Path) -> Option<String> {
        self.open.iter().flat_map(|(_, plan)| &plan.apply).find_map(|task| match &task.step {
            Step::StartRuntime { runtime, .. } if runtime.socket == socket => Some(runtime.unit.clone()),
            _ => None,
        })
    }
}

pub fn read_history(journal: &Journal) -> (History, Plans) {
    let mut history = History::default();
    let mut records = journal.history().unwrap_or_else(|error| {
        history.add_damage(None, &error);
        Vec::new()
    });
    records.reverse();
    match journal.find_damaged_records() {
        Ok(damaged_records) => {
            for damaged in damaged_records {
                history.add_damage(Some(&damaged.name), &damaged.error);
            }
        }
        Err(error) => history.add_damage(None, &error),
    }
    let open = read_open_changes(journal, &records, &mut history);
    read_written_files(journal, &records, &mut history);
    let newest_committed_store = history.written_files.iter().filter(|file| file.is_committed).find_map(|file| {
        let unit = format!("quanty-store-{}.service", file.change);
        (file.path == Path::new(UNIT_DIR).join(&unit)).then(|| (file.change.clone(), unit))
    });
    (history, Plans { open, newest_committed_store })
}

impl History {
    /// Several readers may meet the same file.
    fn add_damage(&mut self, change: Option<&Name>, error: &dyn Display) {
        let error = format!("{error:#}");
        if !self.damaged_records.iter().any(|damaged| damaged.error == error) {
            self.damaged_records.push(DamagedRecord { change: change.cloned(), error });
        }
    }
}

/// Returns the plans that can be read.
fn read_open_changes(journal: &Journal, records: &[Record], history: &mut History) -> Vec<(Name, Plan)> {
    let mut plans = Vec::new();
    let has_pending_step = |record: &Record| record.status.uncordon_pending || record.status.cleanup_pending;
    for record in records.iter().filter(|record| record.state().undoable() || has_pending_step(record)) {
        let change = OpenChange { status: record.status.clone(), depends_on_store: false };
        if record.state().undoable() {
            match read_plan(&journal.dir(record.name())) {
                Ok(plan) => plans.push((record.name().clone(), plan)),
                Err(error) => history.add_damage(Some(record.name()), &error),
            }
        }
        if record.state() == State::Applied
            && let Err(error) = journal.dir(record.name()).verify_undo_files(record)
        {
            history.add_damage(Some(record.name()), &error);
        }
        history.changes.push(change);
    }
    let swaps: Vec<&Swap> = plans.iter().filter_map(|(_, plan)| plan.store.as_ref()).collect();
    for change in &mut history.changes {
        let plan = plans.iter().find(|(name, _)| *name == change.status.name);
        change.depends_on_store =
            plan.is_some_and(|(_, plan)| swaps.iter().any(|swap| plan.depends_on_store_swap(swap)));
    }
    plans
}

/// Drops the swap from a plan whose new store is not, or no longer, meant to serve.
fn read_plan(directory: &ChangeDir) -> Result<Plan> {
    let mut plan = directory.plan()?;
    if plan.store.is_some() && Position::of(directory)? != Position::New {
        plan.store = None;
    }
    Ok(plan)
}

/// `records` come newest first: the newest change that wrote or removed a path decides what it should hold.
fn read_written_files(journal: &Journal, records: &[Record], history: &mut History) {
    let mut claimed_paths = BTreeSet::new();
    for record in records.iter().filter(|record| matches!(record.state(), State::Applied | State::Committed)) {
        let directory = journal.dir(record.name());
        let written = saved::written(&directory).unwrap_or_else(|error| {
            history.add_damage(Some(record.name()), &error);
            // The plan still names the paths, which must not be compared with what an older change wrote.
            let tasks = directory.plan().into_iter().flat_map(|plan| plan.apply);
            tasks.flat_map(|task| task.step.edits().to_vec()).map(|path| (path, None)).collect()
        });
        for (path, checksum) in &written {
            let is_claimed = path.ancestors().any(|ancestor| claimed_paths.contains(ancestor));
            let Some(expected) = checksum.as_ref().filter(|_| !is_claimed) else { continue };
            match detect_drift(path, expected) {
                Ok(drift) => history.written_files.push(WrittenFile {
                    path: path.clone(),
                    change: record.name().clone(),
                    is_committed: record.state() == State::Committed,
                    drift,
                }),
                Err(error) => history.add_damage(Some(record.name()), &error),
            }
        }
        claimed_paths.extend(written.into_keys());
    }
}

fn detect_drift(path: &Path, expected_checksum: &str) -> Result<Option<Drift>> {
    Ok(match disk::checksum_regular_file(path)? {
        Some(checksum) if checksum == expected_checksum => None,
        Some(_) => Some(Drift::Edited),
        None => Some(Drift::Removed),
    })
}

#[cfg(test)]
mod tests {
    use quanty_api::{Change, Origin};

    use super::*;

    /// Stores an applied change that wrote `path`, with a checksum that no content has.
    fn store_change(journal: &Journal, order: u64, name: &str, path: &Path) {
        let change: Change = serde_json::from_value(serde_json::json!({ "name": name })).unwrap();
        let mut record = Record::new(&change, Origin::Local, order, Vec::new());
        record.enter(State::Applied);
        let mut plan = Plan::default();
        plan.then(Step::WriteFile { path: path.into(), content: String::new(), mode: 0o644 });
        let directory = journal.dir(&change.name);
        directory.save_record(&record).unwrap();
        directory.prepare(&plan).unwrap();
        saved::save_written(&directory, &[(path.into(), Some("checksum".into()))].into()).unwrap();
    }

    #[test]
    fn a_damaged_file_affects_only_its_own_change() {
        let root = tempfile::tempdir().unwrap();
        let journal = Journal { state_dir: root.path().join("state"), run_dir: root.path().join("run") };
        store_change(&journal, 1, "overwritten", &root.path().join("shared"));
        store_change(&journal, 2, "intact", &root.path().join("own"));
        store_change(&journal, 3, "bad-plan", &root.path().join("other"));
        store_change(&journal, 4, "bad-checksums", &root.path().join("shared"));
        store_change(&journal, 5, "bad-record", &root.path().join("last"));
        for file in ["bad-plan/plan.json", "bad-checksums/written.json", "bad-record/record.json"] {
            std::fs::write(journal.current_dir().join(file), "{").unwrap();
        }

        let (history, plans) = read_history(&journal);
        let damaged: Vec<&str> = history.damaged_records.iter().filter_map(|record| record.change.as_deref()).collect();
        let writers: Vec<&str> = history.written_files.iter().map(|file| &*file.change).collect();
        assert_eq!(damaged, ["bad-record", "bad-checksums", "bad-plan"]);
        assert_eq!(writers, ["bad-plan", "intact"]);
        assert_eq!((history.changes.len(), plans.open.len()), (4, 3));
    }
}
