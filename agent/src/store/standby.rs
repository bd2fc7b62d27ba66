//! The way back: a store on a copy of the old data, which follows the new one until the change is committed.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use quanty_api::{Name, Standby};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    Mover, Position, Swap, UNIT_LIMIT,
    ballot::{Topic, lease_id},
    copy::is_diverged,
    follower::Follower,
    leases::Leases,
};
use crate::{
    engine::Report,
    host::{Look, disk, etcd::Etcd, program::Program, wait_for},
    journal::{Journal, time_for_people},
};

const BEAT: Duration = Duration::from_millis(250);
const TURN_TTL: i64 = 3;

/// What the follower last saw. It is in /run, since it is written several times a second.
#[derive(Serialize, Deserialize)]
struct Sighting {
    revision: i64,
    keeps_revisions: bool,
    at: String,
    uptime: Duration,
}

fn sighting_file(journal: &Journal, change: &str) -> PathBuf {
    journal.run_dir.join(format!("standby-{change}.json"))
}

fn uptime() -> Duration {
    <procfs::Uptime as procfs::Current>::current().map(|uptime| uptime.uptime_duration()).unwrap_or_default()
}

/// None until the standby has caught up for the first time since the boot.
pub fn status(journal: &Journal, change: &str) -> Option<Standby> {
    let seen: Sighting = disk::read_json(&sighting_file(journal, change)).ok()??;
    let lag_seconds = uptime().saturating_sub(seen.uptime).as_millis() as f64 / 1000.0;
    Some(Standby { revision: seen.revision, complete_at: seen.at, lag_seconds, keeps_revisions: seen.keeps_revisions })
}

/// The follower's unit. It runs apart from the daemon, so that a restart of that costs the standby nothing.
pub async fn follow(journal: &Journal, name: &Name) -> Result<()> {
    let dir = journal.dir(name);
    let swap = dir.plan()?.store.with_context(|| format!("{name} swaps no store"))?;
    let (source, target) = (Etcd::new(&swap.new.endpoint)?, Etcd::new(swap.standby())?);
    let (mut leases, mut last_complaint) = (None, String::new());
    while Position::of(&dir)? == Position::New {
        let round = async {
            if leases.is_none() {
                // The copy of the old data has the fence in it.
                target.unfence().await?;
                leases = Some(Leases::keep(&source, &target, swap.stacked.is_some()).await?);
            }
            let (leases, _) = leases.as_ref().context("no leases")?;
            follow_once(journal, &swap, &target, leases).await
        };
        if let Err(error) = round.await
            && std::mem::replace(&mut last_complaint, format!("{error:#}")) != last_complaint
        {
            warn!("{last_complaint}");
        }
        sleep(BEAT).await;
    }
    Ok(())
}

/// Among several control planes, only one writes to the standby at a time. Keeps the turn until the guard is dropped.
pub(super) async fn take_turn(swap: &Swap, standby: &Etcd) -> Result<Option<tokio_util::sync::DropGuard>> {
    let (turn, held) = (lease_id(swap.party.round.id, Topic::Turn, 0), tokio_util::sync::CancellationToken::new());
    if !swap.party.is_alone() {
        if !standby.grant(turn, TURN_TTL).await? {
            return Ok(None);
        }
        let standby = standby.clone();
        tokio::spawn(held.clone().run_until_cancelled_owned(async move {
            while !matches!(standby.renew(turn).await, Ok(None)) {
                sleep(2 * BEAT).await;
            }
        }));
    }
    Ok(Some(held.drop_guard()))
}

/// Keeps the revisions if it can, and the contents in any case.
pub(super) async fn take_up(
    swap: &Swap,
    source: &Etcd,
    target: &Etcd,
    leases: &Leases,
    report: &Report,
) -> Result<Follower> {
    if swap.live {
        match Follower::exact(source, target, leases, report).await {
            Err(error) if is_diverged(&error) => warn!("{error:#}; copying the contents again"),
            outcome => return outcome,
        }
    }
    Follower::inexact(source, target, &swap.scope(), leases, report).await
}

async fn follow_once(journal: &Journal, swap: &Swap, target: &Etcd, leases: &Leases) -> Result<()> {
    let source = swap.new_store().await?;
    source.unfence().await?;
    let sight =
        |revision, keeps_revisions| Sighting { revision, keeps_revisions, at: time_for_people(), uptime: uptime() };
    let publish = |seen: &Sighting| disk::write_json(&sighting_file(journal, &swap.change), seen);
    let Some(_turn) = take_turn(swap, target).await? else {
        let head = sight(source.revision().await?, true);
        sleep(BEAT).await;
        // Another member checks each revision. From here, only the numbers can be seen.
        let (reached, newest) = (target.revision().await?, source.revision().await?);
        let exact = swap.live && reached <= newest;
        return if reached >= head.revision { publish(&Sighting { keeps_revisions: exact, ..head }) } else { Ok(()) };
    };
    let mut follower = take_up(swap, &source, target, leases, &Report::new(drop)).await?;
    loop {
        let (head, began) = (sight(source.revision().await?, follower.exact), Instant::now());
        ensure!(head.revision >= follower.revision, "{} has lost writes", swap.new.unit);
        // A follower of some keys does not see every revision. For that one, silence means that it has them all.
        let mut is_quiet = false;
        while !is_quiet && began.elapsed() < BEAT {
            is_quiet = !follower.advance(BEAT).await?;
        }
        if follower.revision >= head.revision || (is_quiet && !follower.exact) {
            publish(&Sighting { revision: follower.revision.max(head.revision), ..head })?;
        }
        follower.compact_in_step().await?;
    }
}

impl Mover<'_> {
    /// The old store is dead by now, so its directory can be copied as it lies, and is never opened again.
    pub(super) async fn run_standby(&self) -> Result<()> {
        if let Some(stacked) = &self.swap.stacked {
            if !stacked.standby_dir.exists() {
                self.report.progress(format!(
                    "copying {} to {}",
                    stacked.data_dir.display(),
                    stacked.standby_dir.display()
                ));
                let partial = stacked.standby_dir.with_added_extension("partial");
                disk::remove(&partial)?;
                let copy = ["cp", "--archive", "--reflink=auto", "--no-target-directory", "--"].map(PathBuf::from);
                let copy = Program::new(copy.iter().chain([&stacked.data_dir.join("."), &partial]));
                copy.filling(&partial).run(self.swap.timeout).await?;
                disk::sync_file_system(&partial)?;
                disk::rename(&partial, &stacked.standby_dir)?;
            }
            self.systemd.start(&stacked.standby_unit, UNIT_LIMIT).await?;
        }
        self.systemd.start(&self.swap.follower_unit, UNIT_LIMIT).await
    }

    pub(super) async fn start_standby(&self) -> Result<()> {
        disk::remove(&sighting_file(self.journal, &self.swap.change))?;
        self.run_standby().await?;
        let (swap, began) = (self.swap, Instant::now());
        let (standby, turn) = (Etcd::new(swap.standby())?, lease_id(swap.party.round.id, Topic::Turn, 0));
        let has_caught_up = async || {
            self.report.now_and_then(|| "the standby is catching up".into());
            // Only the member that writes to it can tell how far a standby with revisions of its own has got.
            let is_anothers = swap.party.round.coordinator != swap.party.me
                && began.elapsed() > UNIT_LIMIT
                && standby.lease(turn, false).await.is_ok_and(|held| held.is_some());
            let has = is_anothers || status(self.journal, &swap.change).is_some();
            Ok(if has { Look::Done(()) } else { Look::Waiting("the standby has not caught up".into()) })
        };
        wait_for(self.swap.timeout, has_caught_up).await
    }
}
