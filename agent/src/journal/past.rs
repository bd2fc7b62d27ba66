//! Changes that have ended move to a shelf, so that no command grows slower with the length of the history.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use quanty_api::{Name, State};
use tracing::warn;

use super::{ChangeDir, Journal, Lock, Record, read_records};
use crate::host::disk;

/// So many of the newest changes that have ended stay among the current ones.
const KEPT: usize = 10;
const HIGHEST: &str = "past/highest.json";

/// One for each way to end, so that they can be counted without being read.
#[derive(Clone, Copy)]
pub enum Shelf {
    Committed,
    Undone,
    Failed,
}

impl Shelf {
    const ALL: [Self; 3] = [Self::Committed, Self::Undone, Self::Failed];

    fn of(record: &Record) -> Option<Self> {
        match record.state() {
            _ if record.status.uncordon_pending || record.status.cleanup_pending => None,
            State::Committed => Some(Self::Committed),
            State::RolledBack if record.status.failure.is_some() => Some(Self::Failed),
            State::RolledBack => Some(Self::Undone),
            _ => None,
        }
    }
}

/// Leaves out whatever a command without a name may mean.
fn old_enough(records: &[Record]) -> impl Iterator<Item = (&Record, Shelf)> {
    let staged_last = records.iter().max_by_key(|it| it.staged);
    let committed_last = records.iter().rfind(|it| it.state() == State::Committed);
    let ended = records.iter().rev().filter_map(|record| Some((record, Shelf::of(record)?)));
    ended.skip(KEPT).filter(move |(record, _)| ![staged_last, committed_last].contains(&Some(record)))
}

impl Journal {
    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.state_dir.join(match shelf {
            Shelf::Committed => "past/committed",
            Shelf::Undone => "past/undone",
            Shelf::Failed => "past/failed",
        })
    }

    pub(super) fn shelved(&self, name: &Name) -> Option<ChangeDir> {
        Shelf::ALL.into_iter().map(|shelf| self.shelf(shelf).join(name)).find(|path| path.exists()).map(ChangeDir)
    }

    pub fn count(&self, shelf: Shelf) -> usize {
        fs::read_dir(self.shelf(shelf)).map_or(0, Iterator::count)
    }

    /// Above that of every shelved change too, whatever has been discarded since.
    pub fn next_number(&self, records: &[Record]) -> Result<u64> {
        let shelved = match disk::read_json(&self.state_dir.join(HIGHEST)) {
            Ok(highest) => highest,
            Err(error) => {
                warn!("{error:#}; reading every archived record instead");
                self.history()?.iter().map(Record::order).max()
            }
        };
        Ok(records.iter().map(Record::order).chain(shelved).max().unwrap_or(0) + 1)
    }

    /// Every change, oldest first.
    pub fn history(&self) -> Result<Vec<Record>> {
        let mut records = read_records([self.current_dir()].into_iter().chain(Shelf::ALL.map(|it| self.shelf(it))))?;
        // One that was being shelved has been read twice.
        records.dedup();
        Ok(records)
    }

    /// A move that a crash takes back is made again later, so one sync serves them all.
    pub fn shelve(&self, _: &Lock, records: &[Record]) -> Result<()> {
        if old_enough(records).next().is_none() {
            return Ok(());
        }
        disk::write_json(&self.state_dir.join(HIGHEST), &(self.next_number(records)? - 1))?;
        for (record, shelf) in old_enough(records) {
            let (from, to) = (self.dir(record.name()).0, self.shelf(shelf).join(record.name()));
            self.shelved(record.name()).map_or(Ok(()), |namesake| disk::remove(&namesake.0))?;
            disk::make_dir(disk::parent(&to))?;
            fs::rename(&from, &to).with_context(|| format!("cannot move {} to {}", from.display(), to.display()))?;
        }
        let mut shelves = Shelf::ALL.into_iter().map(|it| self.shelf(it)).filter(|path| path.exists());
        shelves.try_for_each(|path| disk::sync(&path))
    }

    /// Recovery looks only among the current changes, so one must be there before anything happens to it.
    pub fn recall(&self, _: &Lock, name: &Name) -> Result<()> {
        let (from, to) = (self.dir(name).0, self.current_dir().join(name));
        if from == to { Ok(()) } else { disk::rename(&from, &to) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::change;

    #[test]
    fn old_changes_leave_the_current_ones_and_stay_in_the_history() {
        let home = tempfile::tempdir().unwrap();
        let journal = Journal { state_dir: home.path().join("state"), run_dir: home.path().join("run") };
        let name = |number: u64| format!("c{number}").parse::<Name>().unwrap();
        for number in 1..=30 {
            let mut record =
                Record::new(&change("check = [{ command = ['true'] }]"), Default::default(), number, vec![]);
            (record.status.name, record.status.uncordon_pending) = (name(number), number == 4);
            record.enter(
                [State::Committed, State::Committed, State::Applied]
                    .get(number as usize - 1)
                    .copied()
                    .unwrap_or(State::RolledBack),
            );
            journal.dir(&name(number)).save_record(&record).unwrap();
        }
        let (lock, before) = (journal.try_lock().unwrap().unwrap(), journal.records().unwrap());
        let current = || journal.records().unwrap().iter().map(Record::order).collect::<Vec<_>>();

        journal.shelve(&lock, &before).unwrap();
        assert_eq!(current(), [2, 3, 4].into_iter().chain(21..=30).collect::<Vec<_>>());
        assert_eq!(Shelf::ALL.map(|shelf| journal.count(shelf)), [1, 16, 0]);
        assert_eq!((&journal.history().unwrap(), journal.next_number(&[]).unwrap()), (&before, 31));
        assert_eq!(journal.records_with(Some(&name(5))).unwrap()[3], before[4]);

        journal.recall(&lock, &name(5)).unwrap();
        assert_eq!((current()[3], journal.history().unwrap()), (5, before));
    }
}
