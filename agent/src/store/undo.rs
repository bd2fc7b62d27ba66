//! The undo: the same cutover in reverse, to the standby.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quanty_api::Name;

use super::{
    Mover, Position, Swap, UNIT_LIMIT,
    cutover::{Copier, Cutover, Way},
    leases::Leases,
    party::{Call, Purpose},
    standby::{status, take_turn, take_up},
};
use crate::{
    error::Refusal,
    host::{Look, disk, etcd::Etcd, process, retry, wait_for},
    journal::{ChangeDir, Journal},
};

/// The names of notes in the change's directory.
pub const ACCEPTED: &str = "data-loss-accepted";
pub(super) const LOST: &str = "data-lost";
/// How long the new store has to come back before it counts as gone.
pub(super) const REVIVAL_LIMIT: Duration = Duration::from_secs(8);
/// Past any revision that a store that is gone can have served.
const BUMP: i64 = 1_000_000_000;

/// Refuses an undo that would lose writes that nobody has agreed to lose, or that a control plane would miss.
/// Returns the call that the others have answered, if there are others.
pub async fn convene(
    journal: &Journal,
    name: &Name,
    swap: &Swap,
    accept_data_loss: bool,
    only: Option<u32>,
) -> Result<Option<Call>> {
    let dir: ChangeDir = journal.dir(name);
    let accepted = accept_data_loss || dir.note(ACCEPTED).exists();
    let mut is_lost = false;
    let store = match retry(if accepted { REVIVAL_LIMIT / 4 } else { REVIVAL_LIMIT }, async || {
        swap.new_store_anywhere().await
    })
    .await
    {
        Ok(store) => {
            // What was accepted of a store that was gone does not hold for one that is back.
            [ACCEPTED, LOST].into_iter().try_for_each(|note| disk::remove(&dir.note(note)))?;
            ensure!(
                swap.party.is_alone() || !store.has_alarm().await?,
                "the new store has raised an alarm, and cannot carry a call to the other control planes; disarm it, \
                 or stop {} on each of them and use --accept-data-loss",
                swap.new.unit
            );
            store
        }
        Err(_) if accepted => {
            is_lost = true;
            // Once the static pod has taken over the standby's data, it has the old port.
            let has_moved = swap.stacked.as_ref().is_some_and(|stacked| stacked.manifest.exists());
            Etcd::new(if has_moved { &swap.old } else { swap.standby() })?
        }
        Err(error) => {
            let standby = match status(journal, name) {
                Some(seen) => format!("has every write up to revision {}, as of {}", seen.revision, seen.complete_at),
                None => "has not caught up since this node started, and has the writes from before that".into(),
            };
            bail!(Refusal::Conflict(format!(
                "the new store cannot give its last writes ({error:#}). The standby {standby}; later ones may be missing. \
                 Mend {}, or go on without them with `quantyctl rollback --accept-data-loss`",
                swap.new.unit
            )));
        }
    };
    let mut call = None;
    if !swap.party.is_alone() {
        let purpose = Purpose::Undo { name: name.clone(), accept_data_loss: accepted };
        let made = Call::make(&store, &swap.party, purpose, only, swap.timeout).await?;
        made.assemble(swap.timeout).await?;
        call = Some(made);
    }
    // Last, so that a request that was refused leaves no consent behind for a later one.
    if is_lost {
        disk::write(&dir.note(ACCEPTED), b"", 0o600)?;
    }
    Ok(call)
}

impl Mover<'_> {
    pub(super) async fn move_back(&self) -> Result<()> {
        if self.position()? != Position::New {
            return Ok(());
        }
        self.run_standby().await?;
        let call = match self.convened {
            Some(call) => Some(call.clone()),
            // After a crash, or a failed proof, nobody has asked the others yet.
            None => {
                let name = self.swap.change.parse().map_err(anyhow::Error::msg)?;
                convene(self.journal, &name, self.swap, false, None).await?
            }
        };
        let outcome = self.cut_back(call.as_ref()).await;
        if outcome.is_err() && self.settle().await? == Position::New {
            self.run_standby().await?;
            if let Some(call) = &call {
                let _ = Etcd::awaited(&self.swap.new.endpoint).await;
                call.abandon().await;
            }
        }
        outcome
    }

    async fn cut_back(&self, call: Option<&Call>) -> Result<()> {
        let (swap, new) = (self.swap, Etcd::new(&self.swap.new.endpoint)?);
        let round = call.map_or_else(|| swap.party.new_round(), |call| Ok(call.round))?;
        let is_lost = self.dir.note(ACCEPTED).exists() && swap.new_store_anywhere().await.is_err();
        let seen = status(self.journal, &swap.change);
        self.systemd.stop(&swap.follower_unit).await?;
        let bumped = is_lost && self.bump_standby().await?;
        if is_lost {
            disk::write(&self.dir.note(LOST), b"", 0o600)?;
        }
        if let Some(stacked) = &swap.stacked {
            self.report.stage("starting etcd's static pod on the standby's data");
            self.run_static_pod_unseen(stacked, swap.new.port).await?;
        }
        let old = Etcd::awaited(&swap.old)
            .await
            .context("the old store did not come up; check the kubelet and the runtime")?;
        if round.coordinator != swap.party.me {
            // With the new store gone, the call was made in the standby, which has just moved.
            let call = call.map(|call| if is_lost { call.through(&old) } else { call.clone() });
            return Cutover::new(self, Way::Back, new, old, round, call.as_ref()).run(None).await;
        }

        let cutover = Cutover::new(self, Way::Back, new.clone(), old.clone(), round, call);
        cutover.await_others().await?;
        old.unfence().await?;
        let (leases, _renewing) = Leases::keep(&new, &old, swap.stacked.is_some()).await?;
        let is_mine = async || {
            Ok(take_turn(swap, &old)
                .await
                .ok()
                .flatten()
                .map_or(Look::Waiting("a follower still runs".into()), Look::Done))
        };
        let _turn = wait_for(UNIT_LIMIT, is_mine).await?;
        self.report.stage("comparing the copy");
        let copier = match is_lost {
            // Without a bump, each revision takes a write. So allow for 1,000 a second that the standby did not see.
            true => {
                let (known, blind_for) = seen.map_or((0, 1000), |seen| (seen.revision, seen.lag_seconds as i64 + 10));
                let margin = if bumped { 0 } else { 1000 * blind_for.min(1000) };
                Copier::Lost { served: old.revision().await?.max(known) + margin }
            }
            false => {
                Copier::Following(take_up(swap, &swap.new_store().await?, &old, &leases, self.report).await?.into())
            }
        };
        cutover.run(Some(copier)).await
    }

    /// Returns whether it could: that takes etcdutl, and a standby of one member.
    async fn bump_standby(&self) -> Result<bool> {
        let swap = self.swap;
        let Some(stacked) = swap.stacked.as_ref().filter(|_| swap.party.is_alone() && swap.has_etcdutl) else {
            return Ok(false);
        };
        let flag = |name| process::flag(&stacked.command, name).unwrap_or_default();
        let member = [flag("name"), flag("initial-advertise-peer-urls")];
        self.report.stage("raising the standby's revision");
        let standby = Etcd::awaited(&stacked.standby).await?;
        self.bump(&standby, &stacked.standby_unit, &stacked.standby_dir, member, BUMP).await?;
        Ok(true)
    }
}
