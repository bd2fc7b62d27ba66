//! Makes a node agree with its [`Position`], from whatever state a cutover or a crash left it in.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use quanty_api::Name;

use super::{
    Mover, Position, Stacked, Swap, UNIT_LIMIT,
    ballot::Ballot,
    cutover::Way,
    manifest::{self, set_aside},
    party::{self, abandoned_key},
    undo::{LOST, REVIVAL_LIMIT},
};
use crate::{
    host::{
        Look, disk,
        etcd::{self, Endpoint, Etcd},
        process, redirect, sockets, wait_for, within,
    },
    inspect::StaticPod,
    journal::Journal,
};

/// A node in doubt stays fenced until it learns the decision, however long the others are away.
const DOUBT_LIMIT: Duration = Duration::from_secs(365 * 86_400);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(2);

/// Runs as a unit of its own during a cutover, and thaws an API server that quanty has left frozen.
pub fn thaw_when_forgotten(journal: &Journal, name: &Name) -> Result<()> {
    const LOOKS: u32 = 8;
    let dir = journal.dir(name);
    let swap = dir.plan()?.store.with_context(|| format!("{name} swaps no store"))?;
    let (api_server, mut seen_frozen) = (swap.api_server()?, 0);
    loop {
        let is_frozen =
            api_server.iter().any(|pid| process::name_and_stopped(*pid).is_some_and(|(_, stopped)| stopped));
        seen_frozen = if is_frozen { seen_frozen + 1 } else { 0 };
        if seen_frozen > LOOKS {
            swap.thaw(Position::of(&dir)?)?;
        }
        std::thread::sleep(FORGOTTEN_AFTER / LOOKS);
    }
}

async fn kill(pids: impl Fn() -> Result<Vec<u32>>) -> Result<()> {
    process::await_end(pids, Some(Signal::SIGKILL), UNIT_LIMIT).await
}

impl Swap {
    pub(super) fn api_pod(&self) -> Result<StaticPod> {
        let aside = set_aside(&self.api_manifest);
        StaticPod::read(if aside.exists() { &aside } else { &self.api_manifest })
    }

    pub(super) fn api_server(&self) -> Result<Vec<u32>> {
        process::running(&self.api_pod()?.command_line())
    }

    /// The local processes of the store that a cutover leaves, and the port on which they serve.
    pub(super) fn source(&self, way: Way) -> Result<(Vec<u32>, u16)> {
        Ok(match (way, &self.stacked) {
            (Way::There, Some(stacked)) => (process::running(&stacked.command)?, stacked.port),
            (Way::There, None) => (Vec::new(), 0),
            (Way::Back, _) => (process::in_unit(&self.new.unit)?, self.new.port),
        })
    }

    pub(super) fn thaw_unit(&self) -> String {
        format!("quanty-thaw@{}.service", self.change)
    }

    fn thaw(&self, position: Position) -> Result<()> {
        // The standbys are the old cluster's members, and lift its fence. If the others have got that far, this node's
        // old member takes writes again, so it must have no clients left.
        if !self.party.is_alone() && matches!(position, Position::Leaving { .. } | Position::New) {
            let (pids, port) = self.source(Way::There)?;
            pids.into_iter().try_for_each(|pid| sockets::cut_clients(pid, port))?;
        }
        // An API server whose manifest cannot be read is no reason to leave the store in doubt.
        self.api_server().unwrap_or_default().into_iter().for_each(|pid| process::signal(pid, Signal::SIGCONT));
        Ok(())
    }
}

impl Mover<'_> {
    /// It takes no request once it is told to stop, yet would wait a minute for its open watches.
    pub(super) async fn stop_api_server(&self, pids: &[u32]) -> Result<()> {
        disk::rename(&self.swap.api_manifest, &set_aside(&self.swap.api_manifest))?;
        pids.iter().for_each(|pid| process::signal(*pid, Signal::SIGTERM));
        tokio::time::sleep(Duration::from_millis(500)).await;
        kill(|| self.swap.api_server()).await
    }

    /// Ends any doubt about a cutover, and leaves the winning store serving. Returns which one that is.
    pub async fn settle(&self) -> Result<Position> {
        let (swap, found) = (self.swap, Position::durable(self.dir)?);
        swap.thaw(found)?;
        self.systemd.stop(&swap.thaw_unit()).await?;
        let (before, after, round) = match found {
            Position::Leaving { round } => (Position::Old, Position::New, round),
            Position::Returning { round } => (Position::New, Position::Returned, round),
            settled => return self.give_to(settled).await.map(|()| settled),
        };
        if !swap.party.is_alone() && self.learn_decision(round, found).await? {
            self.enter(after)?;
            return self.give_to(after).await.map(|()| after);
        }
        self.give_to(before).await?;
        // The position changes last, so that a crash cannot leave the fence standing.
        match before {
            Position::Old if swap.stacked.is_some() => Etcd::awaited(&swap.old).await?.unfence().await?,
            // If it is gone, an undo must be able to go on. Should it return, the follower lifts the fence.
            Position::New => {
                drop(within(REVIVAL_LIMIT, async { Etcd::awaited(&swap.new.endpoint).await?.unfence().await }).await)
            }
            _ => {}
        }
        self.enter(before)?;
        Ok(before)
    }

    /// The first step of an undo. Tells the others of a swap that ended before its cutover.
    pub(super) async fn settle_for_undo(&self) -> Result<()> {
        if self.settle().await? == Position::Old && !self.swap.party.is_alone() {
            self.abandon().await?;
        }
        Ok(())
    }

    async fn give_to(&self, position: Position) -> Result<()> {
        if position == Position::New { self.give_to_new().await } else { self.give_to_old(position).await }
    }

    /// Sends new connections for the old store's port elsewhere, now and after a reboot.
    pub(super) async fn redirect(&self, stacked: &Stacked, to: u16) -> Result<()> {
        disk::write(&self.swap.new.redirect_rules(), redirect::rules(stacked.port, to, true).as_bytes(), 0o644)?;
        redirect::install(stacked.port, to).await
    }

    /// Proposes to call the cutover off, which wins unless it has been decided.
    async fn learn_decision(&self, round: u32, position: Position) -> Result<bool> {
        let swap = self.swap;
        self.report.progress("asking the other control planes how the cutover ended".into());
        let is_leaving = matches!(position, Position::Leaving { .. });
        match &swap.stacked {
            Some(stacked) if !is_leaving => self.run_static_pod_unseen(stacked, redirect::NOWHERE).await?,
            _ => self.systemd.start(&swap.new.unit, UNIT_LIMIT).await?,
        }
        let target = if is_leaving { &swap.new.endpoint } else { &swap.old };
        let ballot = Ballot { store: Etcd::new(target)?, party: &swap.party, round };
        let look = async || {
            if let Ok(holds) = within(Duration::from_secs(3), ballot.decide(false)).await {
                return Ok(Look::Done(holds));
            }
            for (_, member) in swap.party.others().filter(|_| is_leaving) {
                if Etcd::new(&member.at(&swap.old))?.get(&abandoned_key(round)).await.is_ok_and(|key| key.is_some()) {
                    return Ok(Look::Done(false));
                }
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
            Ok(Look::Waiting("too few control planes answer".into()))
        };
        wait_for(DOUBT_LIMIT, look).await
    }

    /// Leaves word for members that are in doubt, before the new store and its ballot go.
    async fn abandon(&self) -> Result<()> {
        let (old, round) = (Etcd::awaited(&self.swap.old).await?, self.swap.party.round);
        old.write(vec![etcd::put(abandoned_key(round.id), "", 0)]).await?;
        if let Some(call) = party::Call::current(&old, &self.swap.party).await?.filter(|call| call.round == round) {
            call.abandon().await;
        }
        Ok(())
    }

    /// Starts the static pod on the standby's data. It has its usual port, where new connections go `instead`.
    pub(super) async fn run_static_pod_unseen(&self, stacked: &Stacked, instead: u16) -> Result<()> {
        redirect::install(stacked.port, instead).await?;
        for unit in [&self.swap.follower_unit, &stacked.standby_unit, &stacked.socket_unit, &stacked.proxy_unit] {
            self.systemd.stop(unit).await?;
        }
        disk::write(&stacked.manifest, stacked.manifest_after_undo.as_bytes(), 0o600)
    }

    async fn give_to_new(&self) -> Result<()> {
        let (swap, new) = (self.swap, &self.swap.new);
        if let Some(stacked) = &swap.stacked {
            self.redirect(stacked, new.port).await?;
            for manifest in [stacked.manifest.clone(), set_aside(&stacked.manifest)].iter().filter(|it| it.exists()) {
                let command = StaticPod::read(manifest)?.command_line();
                if *manifest == stacked.manifest {
                    disk::rename(manifest, &set_aside(manifest))?;
                }
                kill(|| process::running(&command)).await?;
                disk::remove(&set_aside(manifest))?;
            }
            self.systemd.start(&stacked.socket_unit, UNIT_LIMIT).await?;
        }
        // A store that cannot start must not stand in the way of its own undo. The proof finds out about it.
        if let Err(error) = self.systemd.start(&new.unit, UNIT_LIMIT).await {
            self.report.progress(format!("{error:#}"));
        }
        self.bring_back_api_server(&new.endpoint)
    }

    async fn give_to_old(&self, position: Position) -> Result<()> {
        let (swap, new) = (self.swap, &self.swap.new);
        if position == Position::Returned && new.home.exists() {
            disk::write(&new.fenced(), b"", 0o644)?;
            self.systemd.end(&new.unit).await?;
        }
        disk::remove(&new.redirect_rules())?;
        if let Some(stacked) = &swap.stacked {
            for unit in [&stacked.socket_unit, &stacked.proxy_unit] {
                self.systemd.stop(unit).await?;
            }
            if !stacked.manifest.exists() {
                bail!("{} is missing, so no store would run; put it back", stacked.manifest.display());
            }
            redirect::remove().await?;
        }
        self.bring_back_api_server(&swap.old)
    }

    fn bring_back_api_server(&self, store: &Endpoint) -> Result<()> {
        let (path, aside) = (&self.swap.api_manifest, set_aside(&self.swap.api_manifest));
        let Some(text) = disk::read_text(&aside)? else { return Ok(()) };
        if self.swap.stacked.is_none() {
            // The old store may have been a list of servers, of which quanty calls the first.
            let servers = self.swap.old_servers.clone();
            let flags =
                if *store == self.swap.old { Endpoint { url: servers, ..store.clone() } } else { store.clone() };
            disk::write(&aside, manifest::with_store(&text, &flags).as_bytes(), 0o600)?;
        }
        disk::rename(&aside, path)
    }

    /// The last step of an undo.
    pub(super) fn retire(&self) -> Result<()> {
        let (data_dir, returned) = (&self.swap.new.data_dir, self.position()? == Position::Returned);
        if let Some(stacked) = self.swap.stacked.as_ref().filter(|_| returned) {
            let (now, before) = (stacked.standby_dir.display(), stacked.data_dir.display());
            self.report.note(format!(
                "etcd now keeps its data in {now}; {before} is as it was at the swap, and is no longer used"
            ));
            disk::remove(&stacked.standby_dir.with_added_extension("partial"))?;
        }
        if self.dir.note(LOST).exists() && !disk::list(data_dir)?.is_empty() {
            let kept = data_dir.with_added_extension(format!("lost-{:08x}", self.swap.party.round.id));
            self.report.note(format!("what is left of the new store's data is in {}", kept.display()));
            return disk::rename(data_dir, &kept);
        }
        disk::remove(&data_dir.with_added_extension("partial")).and(disk::remove(data_dir))
    }
}
