//! The operations that the API offers. The daemon runs them, or quantyctl does when the daemon cannot.

mod commit;
mod decide;
mod events;
mod live;
mod operate;
mod peers;
mod preflight;
mod recover;
mod rollback;
mod schedule;
mod walk;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use quanty_api::{Change, ChangeStatus, Hold, Name, NodeInfo, Origin, Preview, State, Status, Upgrade};
use tokio::time::{Instant, sleep};

use self::{decide::Decision, events::Events};
pub use self::{decide::Target, rollback::RollbackOptions};
use crate::{
    error::Refusal,
    host::{POLL, disk, within},
    inspect::inspect,
    journal::{ChangeDir, Journal, Lock, Record},
    ota::status::TrackedOffer,
    ota::{bundle::Bundle, seen, timing},
    settings::Settings,
    stage::{self, Offer, Supply},
    store::standby,
};

/// Outside a change in flight, the lock is held only for moments.
const LOCK_LIMIT: Duration = Duration::from_secs(60);
const STATUS_PREFLIGHT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Agent {
    pub journal: Journal,
    pub events: Events,
    pub live: Arc<live::Live>,
    /// The operation that this process started last.
    running: Arc<Mutex<Option<operate::Running>>>,
    walk: Arc<Mutex<Option<walk::Walk>>>,
}

/// Runs work on a thread of its own. There it may block on the disk, and no caller that hangs up can cut it short.
pub fn detach<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> tokio::task::JoinHandle<T> {
    // Boxed, or each caller would get its own copy of tokio's machinery.
    let runtime = tokio::runtime::Handle::current();
    let job: Box<dyn FnOnce() -> T + Send> = Box::new(move || runtime.block_on(work().boxed_local()));
    tokio::task::spawn_blocking(job)
}

impl Agent {
    pub fn new(journal: Journal) -> Self {
        Self { journal, events: Events::new(), live: Arc::default(), running: Arc::default(), walk: Arc::default() }
    }

    pub async fn inspect(&self) -> Result<NodeInfo> {
        Ok(inspect(&self.journal.state_dir).await?.summary().await)
    }

    pub async fn preview(&self, change: &Change, show_secrets: bool) -> Result<Preview> {
        preflight::review(&self.journal, change, show_secrets).await
    }

    pub async fn rehearse(&self, change: &Change, minds_skew: bool) -> Result<crate::plan::Plan> {
        preflight::rehearse(&self.journal, change, minds_skew).await
    }

    /// Makes a change that was rolled back an offer again.
    pub async fn reopen(&self, name: &Name) -> Result<()> {
        let (_lock, records) = self.lock(Some(name), |records| decide::refuse_if_busy(records).map(|()| true)).await?;
        let undone = records.into_iter().find(|it| it.name() == name && it.state() == State::RolledBack);
        let Some(mut record) = undone else { return Ok(()) };
        decide::refuse_if_pending(&record)?;
        record.status.failure = None;
        record.enter(State::Staged);
        self.journal.dir(name).save_record(&record)
    }

    pub fn change(&self, name: &Name) -> Result<ChangeStatus> {
        Ok(self.describe(&self.journal.record(name)?.ok_or_else(|| decide::unknown(name))?))
    }

    /// Without `past`, only the open ones and the newest of the others.
    pub fn changes(&self, past: bool) -> Result<Vec<ChangeStatus>> {
        let records = if past { self.journal.history()? } else { self.journal.records()? };
        Ok(records.iter().map(|record| self.describe(record)).collect())
    }

    fn describe(&self, record: &Record) -> ChangeStatus {
        let standby = record.state().undoable().then(|| standby::status(&self.journal, record.name())).flatten();
        let is_walking = self.walking().as_ref() == Some(record.name());
        ChangeStatus {
            standby,
            state: if is_walking { State::Applying } else { record.state() },
            ..record.status.clone()
        }
    }

    pub async fn status(&self) -> Result<Status> {
        let (records, holds) = (self.journal.records()?, self.journal.holds()?);
        let damaged_records = self.journal.find_damaged_records()?;
        let source = crate::ota::status::refresh_status(self);
        Ok(Status {
            version: crate::VERSION.into(),
            changes: decide::open(&records).map(|record| self.describe(record)).collect(),
            progress: self.events.running_step(),
            upgrade: self.next_upgrade(&records, &holds).await,
            holds,
            source,
            damaged_records: damaged_records.iter().map(|damaged| damaged.error.to_string()).collect(),
            settings_error: self.check_settings(),
        })
    }

    async fn next_upgrade(&self, records: &[Record], holds: &[Hold]) -> Upgrade {
        let next = decide::staged_last(records).map(|record| &record.status);
        let mut upgrade = Upgrade {
            change: next.map(|it| it.name.clone()),
            digest: next.map(|it| it.digest.clone()),
            blocked_by: holds.iter().map(Hold::to_string).collect(),
            ..Upgrade::default()
        };
        let planned = async {
            let settings = Settings::of_node()?;
            let record = match decide::upgrade(records, &Target::default(), false)? {
                Decision::Start(record) => record,
                Decision::Already(record) => bail!("{} is already {}", record.name(), record.state()),
            };
            upgrade.waits_for = timing::waits_for(&settings, record.status.origin, jiff::Timestamp::now());
            within(STATUS_PREFLIGHT_LIMIT, preflight::plan(&self.journal, &self.journal.dir(record.name()).change()?))
                .await
        };
        match planned.await {
            Ok(plan) => upgrade.interrupts = plan.interrupts,
            Err(error) => upgrade.blocked_by.push(format!("{error:#}")),
        }
        Upgrade { can_start: upgrade.blocked_by.is_empty(), ..upgrade }
    }

    /// Waits its turn behind short operations, and refuses as soon as `allowed` does.
    async fn lock(
        &self,
        named: Option<&Name>,
        allowed: impl Fn(&[Record]) -> Result<bool, Refusal>,
    ) -> Result<(Option<Lock>, Vec<Record>)> {
        let deadline = Instant::now() + LOCK_LIMIT;
        loop {
            let lock = self.journal.try_lock()?;
            let records = self.journal.records_with(named)?;
            if !allowed(&records)? {
                return Ok((None, records));
            } else if let Some(lock) = lock {
                named.map_or(Ok(()), |name| self.journal.recall(&lock, name))?;
                return Ok((Some(lock), records));
            } else if Instant::now() > deadline {
                let holder = self.journal.lock_holder().unwrap_or(0);
                bail!(Refusal::Conflict(format!("process {holder} is busy with this node; try again")));
            }
            sleep(POLL).await;
        }
    }

    pub async fn stage_bundle(&self, url: &reqwest::Url) -> Result<ChangeStatus> {
        let bundle = Bundle::fetch(url).await?;
        let staged = self.stage_local(&bundle.manifest.change, Some(&bundle)).await?;
        seen::note(&self.journal, &bundle, true).map(|()| staged)
    }

    /// Stages what root submits. A repeat of an applied Change succeeds only if the node still matches it.
    pub async fn stage_local(&self, change: &Change, bundle: Option<&Bundle>) -> Result<ChangeStatus> {
        let staged = self.stage(Offer { change, origin: Origin::Local, bundle }).await?;
        if let Some(record) = self.journal.record(&change.name)?
            && matches!(record.state(), State::Applied | State::Committed)
            && let Some(difference) = TrackedOffer::new(change)?.find_drift(&self.journal, &record)?
        {
            let (name, state) = (record.name(), record.state());
            bail!(Refusal::Conflict(format!(
                "{name} is already {state}, but {difference}; give it a new name to apply it again"
            )));
        }
        Ok(staged)
    }

    pub async fn stage(&self, offer: Offer<'_>) -> Result<ChangeStatus> {
        let Offer { change, origin, .. } = offer;
        let (name, digest) = (&change.name, change.digest());
        let repeated = |records: &[Record]| {
            let existing = decide::stage(records, name, &digest)?;
            Ok::<_, Refusal>(existing.filter(|record| record.status.digest == digest).cloned())
        };
        // Downloads take long, and a rollback must never wait for one. So the lock comes after them.
        let scratch = self.journal.scratch()?;
        let gathered = ChangeDir(scratch.path().join("change"));
        let report = self.events.report(name);
        let mut supply = Supply::new(&self.journal, offer, &gathered, &report)?;
        if repeated(&self.journal.records_with(Some(name))?)?.is_none() {
            stage::gather(&mut supply).await?;
        }
        let needs_lock = |records: &[Record]| match repeated(records)? {
            Some(record) if record.state() != State::Staged => Ok(false),
            _ => decide::refuse_if_busy(records).map(|()| true),
        };
        let (lock, records) = self.lock(Some(name), needs_lock).await?;
        let (dir, number) = (self.journal.dir(name), self.journal.next_number(&records)?);
        match repeated(&records)? {
            // Staged again, it is again what a bare `upgrade` means.
            Some(mut record) if lock.is_some() => {
                (record.staged, record.status.origin) = (number, origin);
                dir.save_record(&record)?;
            }
            Some(_) => {}
            None => {
                let history = dir.record()?.map(|replaced| replaced.status.history).unwrap_or_default();
                gathered.save_change(change)?;
                crate::ota::drift::save_value_checksums(&gathered, change)?;
                let mut record = Record::new(change, origin, number, history);
                record.status.notes = stage::read_notes(&gathered)?;
                gathered.save_record(&record)?;
                disk::make_dir(disk::parent(&dir.0))?;
                self.forget(name, &records)?;
                disk::rename(&gathered.0, &dir.0)?;
                supply.finish()?;
            }
        }
        self.change(name)
    }
}
