//! Admits a rollback, and starts it. Everything that can refuse the request comes before anything that it changes.

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use quanty_api::{Name, State};
use tokio::time::sleep;
use tracing::warn;

use super::{
    Agent, Target,
    decide::{self, Decision},
};
use crate::{
    error::Refusal,
    host::{POLL, disk, process},
    inspect::versions,
    journal::{ChangeDir, Record},
    plan::{Plan, Step},
    store::{
        Position,
        party::Call,
        undo::{self, ACCEPTED},
    },
};

/// What root may accept for a rollback.
#[derive(Clone, Copy, Default)]
pub struct RollbackOptions {
    pub accept_data_loss: bool,
    /// Leave each file whose saved copy is damaged as it is, and undo a change whose record is damaged.
    pub skip_damaged: bool,
}

/// The result of the checks that a rollback has passed.
struct Admission {
    /// For an upgrade: whether the undo restores the snapshot. None leaves an earlier decision in place.
    restores_snapshot: Option<bool>,
    /// The call that the other control planes have answered.
    peer_call: Option<Call>,
}

impl Agent {
    /// Returns once the undo has begun, or needs no beginning.
    pub async fn rollback(&self, target: &Target, options: RollbackOptions) -> Result<Name> {
        let rebuilt = self.resolve_damaged_records(target, options)?;
        let read_records = |target: &Target| match &rebuilt {
            Some(rebuilt) if !matches!(self.journal.record(rebuilt.name()), Ok(Some(_))) => {
                let mut records = self.journal.records()?;
                records.insert(records.partition_point(|record| record.order() <= rebuilt.order()), rebuilt.clone());
                Ok(records)
            }
            _ => self.journal.records_with(target.name.as_ref()),
        };
        let (mut target, is_whole_upgrade) = self.resolve_walk(target)?;
        let records = read_records(&target)?;
        let independent = self.find_independent_changes(&records, &target).await;
        let admitted = match decide::rollback(&records, &target, &independent)? {
            Decision::Start(record) => {
                Some((record.name().clone(), self.admit_rollback(record, &target, options).await?))
            }
            Decision::Already(_) => None,
        };
        if admitted.is_some() || is_whole_upgrade {
            self.stop_walk();
        }
        loop {
            let lock = self.journal.try_lock()?;
            let records = read_records(&target)?;
            let record = match decide::rollback(&records, &target, &independent)? {
                Decision::Already(record) => return Ok(record.name().clone()),
                Decision::Start(record) => record,
            };
            if let Some(lock) = lock {
                let admission = admitted.filter(|(name, _)| name == record.name()).map(|(_, admission)| admission);
                let mut operation = self.open(lock, record.clone())?;
                let marker = self.journal.dir(record.name()).note(ACCEPTED);
                match admission.as_ref().and_then(|admission| admission.restores_snapshot) {
                    Some(true) => disk::write(&marker, b"", 0o600)?,
                    Some(false) => disk::remove(&marker)?,
                    None => {}
                }
                if operation.plan.store.is_some() {
                    self.retarget_image_loads(&mut operation.plan, &independent);
                }
                operation.begin_undo();
                self.carry_on(operation, async move |operation, host, _| {
                    host.convened = admission.and_then(|admission| admission.peer_call);
                    host.skips_damaged = options.skip_damaged;
                    operation.undo(host).await
                });
                return Ok(record.name().clone());
            }
            if !self.interrupt_holder(record.state()) && record.state() == State::RollingBack {
                return Ok(record.name().clone());
            }
            if record.state().in_flight() {
                target.name = Some(record.name().clone());
            }
            sleep(POLL).await;
        }
    }

    /// Keeps a rollback without a name from passing over a change whose record is damaged. With `skip_damaged`, it
    /// returns a rebuilt record for the named one.
    fn resolve_damaged_records(&self, target: &Target, options: RollbackOptions) -> Result<Option<Record>> {
        let is_unfinished = |record: &Record| record.state().in_flight() || record.state() == State::Stuck;
        for damaged in self.journal.find_damaged_records()?.into_iter().filter(|damaged| damaged.has_plan) {
            match &target.name {
                // A change that is in flight or stuck is the one to undo, whatever the damaged record said.
                None if self.journal.records()?.iter().any(is_unfinished) => {}
                None => bail!(Refusal::Conflict(format!(
                    "{}, so it is unknown which change was attempted last; name the change to roll back",
                    damaged.error
                ))),
                Some(name) if *name == damaged.name && options.skip_damaged => {
                    decide::refuse_if_busy(&self.journal.records()?)?;
                    return self.journal.rebuild_record(name).map(Some);
                }
                Some(_) => {}
            }
        }
        Ok(None)
    }

    /// The later changes that need not be undone before the named one: those whose damage keeps them from being undone
    /// first, and those that have nothing to do with a store that is lost.
    async fn find_independent_changes(&self, records: &[Record], target: &Target) -> Vec<Name> {
        let Some(named) = records.iter().find(|record| Some(record.name()) == target.name.as_ref()) else {
            return Vec::new();
        };
        let later: Vec<&Record> = records
            .iter()
            .filter(|record| record.state() == State::Applied && record.order() > named.order())
            .collect();
        // The rollback's admission reports a plan that cannot be read.
        let Ok(named_plan) = self.journal.dir(named.name()).plan() else { return Vec::new() };
        let lost_swap = match named_plan.store.as_ref().filter(|_| !later.is_empty()) {
            Some(swap) if named.state() != State::Applied || swap.new_store_anywhere().await.is_err() => Some(swap),
            _ => None,
        };
        let is_independent = |record: &&Record| {
            let dir = self.journal.dir(record.name());
            let Ok(plan) = dir.verify_metadata(record).and_then(|()| dir.plan()) else { return true };
            lost_swap.is_some_and(|swap| !plan.depends_on_store_swap(swap))
                || (plan.is_disjoint_from(&named_plan) && dir.verify_copies(record).is_err())
        };
        later.into_iter().filter(is_independent).map(|record| record.name().clone()).collect()
    }

    /// A later runtime swap that stays in place has replaced the runtime that will run etcd's static pod.
    fn retarget_image_loads(&self, plan: &mut Plan, later_changes: &[Name]) {
        let later_plans = later_changes.iter().filter_map(|name| self.journal.dir(name).plan().ok());
        let mut runtimes = later_plans.flat_map(|plan| plan.apply).filter_map(|task| match task.step {
            Step::Prove(proof) => Some(proof.runtime),
            _ => None,
        });
        let Some(current) = runtimes.next_back() else { return };
        for task in &mut plan.undo {
            if let Step::LoadImage { runtime, .. } = &mut task.step {
                *runtime = current.clone();
            }
        }
    }

    async fn admit_rollback(&self, record: &Record, target: &Target, options: RollbackOptions) -> Result<Admission> {
        let name = record.name();
        let dir = self.journal.dir(name);
        dir.verify_metadata(record).with_context(|| {
            format!("{name} cannot be rolled back; restore the damaged file, or give the rollback up with `quantyctl discard {name}`")
        })?;
        // An apply in flight is cancelled whatever its copies are like. A step never restores a damaged one.
        if !options.skip_damaged && !record.state().in_flight() {
            dir.verify_copies(record).with_context(|| {
                format!("{name} cannot be rolled back completely; `quantyctl rollback {name} --skip-damaged` undoes the rest")
            })?;
        }
        let plan = dir.plan()?;
        let restores_snapshot = admit_undo_of_hop(record, &dir, &plan, options.accept_data_loss).await?;
        let peer_call = match &plan.store {
            Some(swap) if Position::of(&dir)? == Position::New => {
                undo::convene(&self.journal, name, swap, options.accept_data_loss, target.round).await?
            }
            _ => None,
        };
        Ok(Admission { restores_snapshot, peer_call })
    }

    /// Makes whoever holds the lock give way to a rollback. Returns whether that took a kill, after which the undo
    /// starts from the journal as it does after any crash.
    fn interrupt_holder(&self, state: State) -> bool {
        let Some(holder) = self.journal.lock_holder().filter(|holder| *holder != std::process::id()) else {
            self.cancel_running();
            return false;
        };
        // quantyctl runs a rollback itself only after the daemon has missed several health checks.
        let in_the_way = process::name_and_stopped(holder).is_some_and(|(program, stopped)| {
            program == "quantyd" || (program == "quantyctl" && (stopped || state == State::Applying))
        });
        if in_the_way {
            warn!("ending process {holder}, which is in the way of a rollback");
            process::signal(holder, Signal::SIGKILL);
        }
        in_the_way
    }
}

/// Refuses the undo of a finished hop that would break skew, lose writes that nobody has agreed to lose, or restore a
/// damaged snapshot. Returns whether the undo restores the snapshot, if this request decides that.
async fn admit_undo_of_hop(
    record: &Record,
    dir: &ChangeDir,
    plan: &Plan,
    accept_data_loss: bool,
) -> Result<Option<bool>> {
    let Some(hop) = &plan.hop else { return Ok(None) };
    let snapshot = plan.select_undo_tasks(record.reached).into_iter().find_map(|task| match task.step {
        Step::RestoreStore { snapshot, .. } => Some(snapshot),
        _ => None,
    });
    let restores_snapshot = match record.state() {
        State::Applied => {
            let others = versions::inspect(&plan.node, &plan.kubeconfig, hop.admin_kubeconfig.as_deref()).await.ok();
            hop.undo_loses_data(others.as_ref(), accept_data_loss).map_err(|why| Refusal::Conflict(why.to_string()))?
        }
        // The old API server may be unable to start on what the new one stored during a hop that failed.
        State::Stuck if accept_data_loss && snapshot.is_some() => true,
        _ => return Ok(None),
    };
    if let Some(snapshot) = snapshot.filter(|_| restores_snapshot) {
        let advice = format!(
            "{} is not rolled back, and the cluster is unchanged; restore the snapshot file from a backup",
            record.name()
        );
        snapshot.verify(dir).await.context(advice)?;
    }
    Ok(Some(restores_snapshot))
}
