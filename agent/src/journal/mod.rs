//! What quanty stores. Plain files hold all that an undo needs; sled only tells how much of it is needed.

pub mod checksummed;
mod clock;
mod holds;
mod integrity;
mod lock;
mod past;
pub mod saved;
pub mod steps;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use quanty_api::{Change, ChangeStatus, Name, Origin, Sha256, State, Transition};
use serde::{Deserialize, Serialize};

use self::checksummed::{DamagedFile, FORMAT};
pub use self::{clock::time_for_people, lock::Lock, past::Shelf};
use crate::{
    host::disk,
    plan::{Mark, Plan},
};

/// Released when an undo begins, with room for the files that it puts back, so that it works on a full disk.
pub const RESERVE_BYTES: u64 = if cfg!(test) { 1 } else { 16 << 20 };

/// Every status has them, and a script may retry a change for ever.
const MOST_TRANSITIONS: usize = 100;

#[derive(Clone)]
pub struct Journal {
    pub state_dir: PathBuf,
    /// Emptied by a reboot.
    pub run_dir: PathBuf,
}

/// Where a change stands. `staged` and `attempted` count up across all changes, so that order needs no clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// That of the plan.
    pub format: u32,
    pub staged: u64,
    pub attempted: Option<u64>,
    /// How far the apply got, once it has ended.
    pub reached: Option<Mark>,
    /// Whether a later attempt was made, of a change that has been forgotten since.
    pub overtaken: bool,
    /// How many steps of the commit have succeeded. A retry starts after them.
    #[serde(default)]
    pub committed_step_count: usize,
    /// Whether it was discarded with steps still pending, and is to be removed once they succeed.
    #[serde(default)]
    pub is_discarded: bool,
    pub status: ChangeStatus,
}

impl Record {
    pub fn new(change: &Change, origin: Origin, staged: u64, history: Vec<Transition>) -> Self {
        Self::with_digest(&change.name, change.digest(), origin, staged, history)
    }

    /// Stands in for a record that is damaged.
    pub fn without_change(name: &Name) -> Self {
        let mut record = Self::with_digest(name, String::new(), Origin::Local, 0, Vec::new());
        record.enter(State::Stuck);
        record
    }

    fn with_digest(name: &Name, digest: String, origin: Origin, staged: u64, history: Vec<Transition>) -> Self {
        let status = ChangeStatus {
            name: name.clone(),
            state: State::Staged,
            digest,
            origin,
            failure: None,
            left: Vec::new(),
            notes: Vec::new(),
            uncordon_pending: false,
            cleanup_pending: false,
            pending_error: None,
            commit_deletes: Vec::new(),
            commit_deletes_data: false,
            standby: None,
            history,
        };
        let mut record = Self {
            format: FORMAT,
            staged,
            attempted: None,
            reached: None,
            overtaken: false,
            committed_step_count: 0,
            is_discarded: false,
            status,
        };
        record.enter(State::Staged);
        record
    }

    pub fn enter(&mut self, state: State) {
        self.status.state = state;
        let history = &mut self.status.history;
        history.push(Transition { state, at: time_for_people() });
        history.drain(..history.len().saturating_sub(MOST_TRANSITIONS));
    }

    /// The plan of a new attempt is in this build's format, whichever build staged the change.
    pub fn attempt(&mut self, number: u64) {
        (self.format, self.attempted, self.reached, self.overtaken) = (FORMAT, Some(number), None, false);
        let status = &mut self.status;
        (status.failure, status.notes, status.uncordon_pending) = (None, Vec::new(), false);
        status.pending_error = None;
    }

    /// Whether the plan of its last attempt was made by a build that stores checksums.
    pub fn has_checksums(&self) -> bool {
        self.format >= checksummed::FIRST_CHECKSUMMED_FORMAT
    }

    pub fn overtaken(&self) -> Self {
        Self { overtaken: true, ..self.clone() }
    }

    pub fn name(&self) -> &Name {
        &self.status.name
    }

    pub fn state(&self) -> State {
        self.status.state
    }

    /// When something last happened to it that places it among the others.
    pub fn order(&self) -> u64 {
        self.attempted.unwrap_or(self.staged)
    }
}

/// A change whose record cannot be read. It is left out of every list of records.
pub struct DamagedRecord {
    pub name: Name,
    pub error: DamagedFile,
    /// Whether it has a plan, so that it may still be on the node and undoable.
    pub has_plan: bool,
}

/// The directories in `parent` that can be a change's. Anything else there is a stray file, and is ignored.
fn list_change_dirs(parent: &Path) -> Result<Vec<(Name, ChangeDir)>> {
    let parse = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, ChangeDir(path)));
    Ok(disk::list(parent)?.into_iter().filter(|path| path.is_dir()).filter_map(parse).collect())
}

/// The records are sorted oldest first.
fn scan_records(parents: impl IntoIterator<Item = PathBuf>) -> Result<(Vec<Record>, Vec<DamagedRecord>)> {
    let mut records = Vec::new();
    let mut damaged = Vec::new();
    for parent in parents {
        for (name, dir) in list_change_dirs(&parent)? {
            let error = match dir.record() {
                // A copy of another change's directory has that change's name in its record.
                Ok(Some(record)) => {
                    if *record.name() == name {
                        records.push(record);
                    }
                    continue;
                }
                Ok(None) if dir.has_plan() => DamagedFile::new(&dir.0.join("record.json"), "it is missing"),
                Ok(None) => continue,
                Err(error) => error.downcast()?,
            };
            damaged.push(DamagedRecord { name, error, has_plan: dir.has_plan() });
        }
    }
    records.sort_by_key(Record::order);
    Ok((records, damaged))
}

fn read_records(parents: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Record>> {
    Ok(scan_records(parents)?.0)
}

impl Journal {
    pub fn system() -> Self {
        Self { state_dir: "/var/lib/quanty".into(), run_dir: "/run/quanty".into() }
    }

    pub fn socket(&self) -> PathBuf {
        self.run_dir.join("api.sock")
    }

    /// Where an undo keeps the versions of files that it had to overwrite.
    pub fn displaced(&self) -> PathBuf {
        self.state_dir.join("displaced")
    }

    pub fn current_dir(&self) -> PathBuf {
        self.state_dir.join("changes")
    }

    pub fn dir(&self, name: &Name) -> ChangeDir {
        let current = self.current_dir().join(name);
        (!current.exists()).then(|| self.shelved(name)).flatten().unwrap_or(ChangeDir(current))
    }

    /// It looks twice, since the change may be on its way to or from a shelf.
    pub fn record(&self, name: &Name) -> Result<Option<Record>> {
        self.dir(name).record()?.map_or_else(|| self.dir(name).record(), |record| Ok(Some(record)))
    }

    /// All that a decision needs, oldest first: the open changes, and the newest of those that have ended.
    pub fn records(&self) -> Result<Vec<Record>> {
        read_records([self.current_dir()])
    }

    pub fn find_damaged_records(&self) -> Result<Vec<DamagedRecord>> {
        Ok(scan_records([self.current_dir()])?.1)
    }

    /// The directories of the changes that are not archived.
    pub fn list_current_dirs(&self) -> Result<Vec<ChangeDir>> {
        Ok(list_change_dirs(&self.current_dir())?.into_iter().map(|(_, dir)| dir).collect())
    }

    /// [`Self::records`], with the one that a request names, however old that is. Fails if that one is damaged.
    pub fn records_with(&self, name: Option<&Name>) -> Result<Vec<Record>> {
        let mut records = self.records()?;
        if let Some(name) = name.filter(|name| !records.iter().any(|it| it.name() == *name)) {
            let advice = || format!("run `quantyctl rollback {name} --skip-damaged` or `quantyctl discard {name}`");
            let record = self.record(name).map_err(|error| match error.is::<DamagedFile>() {
                true => anyhow::anyhow!("{error}; {}", advice()),
                false => error,
            })?;
            ensure!(record.is_some() || !self.dir(name).has_plan(), "the record of {name} is missing; {}", advice());
            records.extend(record.filter(|record| record.name() == name));
            records.sort_by_key(Record::order);
        }
        Ok(records)
    }

    /// A directory on the same disk as the changes, which goes away when dropped.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        disk::make_private_dir(&self.state_dir)?;
        let prefix = format!("scratch-{}-", std::process::id());
        let dir = tempfile::Builder::new().prefix(&prefix).tempdir_in(&self.state_dir);
        dir.with_context(|| format!("cannot write in {}", self.state_dir.display()))
    }

    /// Removes the scratch directories of processes that died.
    pub fn sweep_scratch(&self) -> Result<()> {
        let is_abandoned = |path: &PathBuf| {
            let owner = path.file_name().and_then(|name| name.to_str()?.strip_prefix("scratch-")?.split('-').next());
            owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists())
        };
        disk::list(&self.state_dir)?.into_iter().filter(is_abandoned).try_for_each(|path| disk::remove(&path))
    }
}

/// The files of one change.
#[derive(Clone)]
pub struct ChangeDir(pub PathBuf);

impl ChangeDir {
    pub fn record(&self) -> Result<Option<Record>> {
        checksummed::read(&self.0.join("record.json"))
    }

    pub fn save_record(&self, record: &Record) -> Result<()> {
        checksummed::write(&self.0.join("record.json"), record)
    }

    pub fn change(&self) -> Result<Change> {
        checksummed::read_required(&self.0.join("change.json"))
    }

    pub fn save_change(&self, change: &Change) -> Result<()> {
        checksummed::write(&self.0.join("change.json"), change)
    }

    pub fn plan(&self) -> Result<Plan> {
        checksummed::read_required(&self.0.join("plan.json"))
    }

    pub fn has_plan(&self) -> bool {
        self.0.join("plan.json").exists()
    }

    /// Makes a plan undoable: stores it with a copy of all that it will replace, and sets space aside.
    pub fn prepare(&self, plan: &Plan) -> Result<()> {
        disk::remove(&self.0.join(saved::WRITTEN))?;
        let bytes = RESERVE_BYTES + saved::save(self, plan.apply.iter().flat_map(|task| task.step.edits()))?;
        checksummed::write(&self.0.join("plan.json"), plan)?;
        let path = self.0.join("reserve");
        let reserved =
            File::create(&path).and_then(|file| Ok(nix::fcntl::posix_fallocate(file, 0, bytes.cast_signed())?));
        reserved.with_context(|| format!("cannot set aside {bytes} bytes for the undo in {}", path.display()))
    }

    pub fn release_reserve(&self) -> Result<()> {
        disk::remove(&self.0.join("reserve"))
    }

    /// Leaves only the record and the checksums. The plan goes last, as the sign that there was more to remove.
    pub fn forget(&self) -> Result<()> {
        self.remove_large_files()?;
        ["saved", "releases.json", "change.json", "plan.json"]
            .iter()
            .try_for_each(|name| disk::remove(&self.0.join(name)))
    }

    /// Frees most of the disk space, and keeps what a pending step needs: the plan, and what steps have recorded.
    pub fn remove_large_files(&self) -> Result<()> {
        let is_large = |path: &PathBuf| path.extension().is_none_or(|extension| extension != "json");
        let copies = disk::list(&self.0.join("saved"))?.into_iter().filter(is_large);
        let directories = ["reserve", "downloads", "images"].map(|name| self.0.join(name));
        directories.into_iter().chain(copies).try_for_each(|path| disk::remove(&path))
    }

    /// A file in which steps keep what they decided. Each attempt starts without any.
    pub fn note(&self, name: &str) -> PathBuf {
        self.0.join("saved").join(name)
    }

    pub fn download(&self, sha256: &Sha256) -> PathBuf {
        self.0.join("downloads").join(sha256)
    }

    /// Where staging keeps an image that it pulled, out of reach of the kubelet's garbage collection.
    pub fn image(&self, name: &str) -> PathBuf {
        self.0.join("images").join(disk::checksum_of(name))
    }
}
