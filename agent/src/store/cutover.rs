//! The cutover, in either direction.
//!
//! What keeps writes safe is the order: fence the source, then read its last revision, then copy up to that, then
//! decide. Freezing the API server only keeps its clients from noticing, so it may be thawed at any moment.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep};

use super::{
    Mover, Position,
    ballot::{Ballot, Topic},
    copy::{self, is_diverged},
    follower::Follower,
    leases::Leases,
    party::{CALLED_OFF, Call, Round},
};
use crate::host::{etcd::Etcd, process, redirect, sockets, within};

/// Clients are kept waiting no longer than this before a cutover is called off.
const FROZEN_LIMIT: Duration = Duration::from_secs(5);
const READY_LIMIT: Duration = Duration::from_secs(20);
const QUICK_POLL: Duration = Duration::from_millis(2);
/// The copy is close enough once the revisions that it lacks take less than this to replay.
const CAUGHT_UP: Duration = Duration::from_millis(10);
const SETTLE: Duration = Duration::from_millis(8);
const GOAWAY_LIMIT: Duration = Duration::from_millis(250);
const SEED_TRIES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    There,
    Back,
}

/// What the coordinator has for bringing the target up to date.
pub(super) enum Copier {
    Following(Box<Follower>),
    /// The source is gone. The target's revision must pass this one.
    Lost {
        served: i64,
    },
}

pub(super) struct Cutover<'a> {
    mover: &'a Mover<'a>,
    way: Way,
    source: Etcd,
    ballot: Ballot<'a>,
    round: Round,
    call: Option<&'a Call>,
}

/// The local processes that a cutover acts on, found before any client waits.
struct Stage {
    api_server: Vec<u32>,
    source: Vec<u32>,
    source_port: u16,
}

impl Mover<'_> {
    pub(super) async fn move_there(&self) -> Result<()> {
        if self.position()? == Position::New {
            return self.settle().await.map(drop);
        }
        let (party, old) = (&self.swap.party, Etcd::new(&self.swap.old)?);
        let call = match party.is_alone() {
            true => None,
            false => Some(Call::current(&old, party).await?.filter(|it| it.round == party.round).context(CALLED_OFF)?),
        };
        self.study_old_store()?;
        if let Some(call) = call.as_ref().filter(|_| party.round.coordinator != party.me) {
            let new = self.join(call).await?;
            return Cutover::new(self, Way::There, old, new, party.round, Some(call)).run(None).await;
        }
        for tries_left in (0..if party.is_alone() { SEED_TRIES } else { 1 }).rev() {
            let new = self.seed(&old).await?;
            let (leases, _renewing) = Leases::keep(&old, &new, true).await?;
            self.report.stage("comparing the copy");
            let moved = async {
                let follower = match self.swap.live {
                    true => Follower::exact(&old, &new, &leases, self.report).await?,
                    false => {
                        let raised =
                            within(self.swap.timeout, copy::raise(&new, old.revision().await?, self.report)).await;
                        raised.context("the new store did not reach the old one's revision")?;
                        Follower::inexact(&old, &new, &self.swap.scope(), &leases, self.report).await?
                    }
                };
                Cutover::new(self, Way::There, old.clone(), new.clone(), party.round, call.as_ref())
                    .run(Some(Copier::Following(follower.into())))
                    .await
            };
            match moved.await {
                Err(error) if is_diverged(&error) && tries_left > 0 && self.position()? == Position::Old => {
                    self.report.progress(format!("{error:#}; seeding again"));
                }
                outcome => return outcome,
            }
        }
        Ok(())
    }
}

impl<'a> Cutover<'a> {
    pub(super) fn new(
        mover: &'a Mover<'a>,
        way: Way,
        source: Etcd,
        target: Etcd,
        round: Round,
        call: Option<&'a Call>,
    ) -> Self {
        Self {
            mover,
            way,
            source,
            ballot: Ballot { store: target, party: &mover.swap.party, round: round.id },
            round,
            call,
        }
    }

    /// Only the coordinator has a copier. However it ends, exactly one store serves afterwards.
    pub(super) async fn run(&self, copier: Option<Copier>) -> Result<()> {
        let outcome = match copier {
            Some(copier) => self.lead(copier).await,
            None => self.follow().await,
        };
        if self.mover.settle().await? != self.goal() {
            return outcome.and(Err(anyhow::anyhow!(CALLED_OFF)));
        }
        Ok(())
    }

    /// A member that restarts may be the target's leader, and take a write that is on its way with it.
    pub(super) async fn await_others(&self) -> Result<()> {
        self.keep_up_until(&mut Copier::Lost { served: 0 }, Topic::Present, self.mover.swap.timeout).await
    }

    fn goal(&self) -> Position {
        if self.way == Way::There { Position::New } else { Position::Returned }
    }

    /// Whether the source is an etcd that these nodes run.
    fn source_is_own_etcd(&self) -> bool {
        let swap = self.mover.swap;
        if self.way == Way::There { swap.stacked.is_some() } else { swap.new.is_etcd }
    }

    async fn lead(&self, mut copier: Copier) -> Result<()> {
        let (mover, ballot) = (self.mover, &self.ballot);
        let restarts = !matches!(&copier, Copier::Following(follower) if follower.exact);
        mover.report.stage("catching up");
        self.keep_up_until(&mut copier, Topic::Present, mover.swap.timeout).await?;
        ballot.vote(Topic::CaughtUp, restarts).await?;
        let stage = self.prepare(restarts).await?;
        self.keep_up_until(&mut copier, Topic::Ready, READY_LIMIT).await?;
        ballot.vote(Topic::Go, true).await?;

        let finish_copy = async {
            self.still_api_server(&stage, restarts).await?;
            let all_still = async || Ok(ballot.missing(Topic::Still).await?.is_none().then_some(()));
            poll(READY_LIMIT, "a control plane has gone silent", all_still).await?;
            let follower = match &mut copier {
                Copier::Following(follower) => follower,
                Copier::Lost { served } => return self.rise_above(*served).await,
            };
            self.fence(&stage).await?;
            mover.report.stage("copying the last writes");
            let last = self.source.revision().await?;
            follower.leases.hold_all().await?;
            if restarts { self.copy_at_rest(last, &follower.leases).await } else { follower.reach(last).await }
        };
        within(if restarts { mover.swap.timeout } else { FROZEN_LIMIT }, finish_copy).await?;
        mover.report.stage("deciding");
        ensure!(ballot.decide(true).await?, CALLED_OFF);
        self.hand_over(&stage, restarts).await
    }

    async fn follow(&self) -> Result<()> {
        const SILENT: &str = "the coordinator has gone silent";
        let (mover, ballot, coordinator) = (self.mover, &self.ballot, self.round.coordinator);
        let call = self.call.context("there is no coordinator")?;
        mover.insist(call, async || ballot.vote(Topic::Present, true).await).await?;
        let caught_up =
            async || ballot.vote_of(coordinator, Topic::CaughtUp).await?.context("the coordinator has not caught up");
        let restarts = mover.insist(call, caught_up).await?;
        let stage = self.prepare(restarts).await?;
        ballot.vote(Topic::Ready, true).await?;
        poll(READY_LIMIT, SILENT, async || ballot.vote_of(coordinator, Topic::Go).await).await?;

        self.still_api_server(&stage, restarts).await?;
        ballot.vote(Topic::Still, true).await?;
        mover.report.stage("awaiting the decision");
        let limit = if restarts { mover.swap.timeout } else { FROZEN_LIMIT };
        ensure!(poll(limit, SILENT, async || ballot.decision().await).await?, CALLED_OFF);
        self.hand_over(&stage, restarts).await
    }

    /// Follows the source until the copy is close behind it, and every other member has voted on `topic`.
    async fn keep_up_until(&self, copier: &mut Copier, topic: Topic, limit: Duration) -> Result<()> {
        let (deadline, mut tolerance) = (Instant::now() + limit, CAUGHT_UP);
        loop {
            let missing = match self.ballot.missing(topic).await {
                Ok(member) => member.map(|member| format!("{member} is not ready")),
                // Members that join or restart can cost the target its leader for a moment.
                Err(error) => Some(format!("{error:#}")),
            };
            let behind = match copier {
                Copier::Following(follower) => follower.catch_up(self.mover.report).await?,
                Copier::Lost { .. } => Duration::ZERO,
            };
            let Some(why) =
                missing.clone().or((behind > tolerance).then(|| "writes come faster than they can be copied".into()))
            else {
                return Ok(());
            };
            ensure!(Instant::now() < deadline, why);
            if let Some(call) = self.call {
                ensure!(call.is_open().await.unwrap_or(true), CALLED_OFF);
            }
            match missing {
                Some(_) => sleep(CAUGHT_UP).await,
                // On a slow disk or under steady load, it never gets that close.
                None => tolerance = (tolerance * 3 / 2).min(FROZEN_LIMIT / 5),
            }
        }
    }

    /// Everything that can be done before clients wait. From here on, no new connection reaches either store.
    async fn prepare(&self, restarts: bool) -> Result<Stage> {
        let (mover, swap, round) = (self.mover, self.mover.swap, self.round.id);
        mover.report.stage("preparing the cutover");
        mover.enter(if self.way == Way::There {
            Position::Leaving { round }
        } else {
            Position::Returning { round }
        })?;
        let ((source, source_port), api_server) = (swap.source(self.way)?, swap.api_server()?);
        // One that runs under another command line could be neither frozen nor stopped.
        ensure!(
            self.way == Way::Back || !api_server.is_empty(),
            "nothing runs as {} says",
            swap.api_manifest.display()
        );
        if !restarts {
            mover.systemd.start(&swap.thaw_unit(), READY_LIMIT).await?;
        }
        if let Some(stacked) = &swap.stacked {
            mover.redirect(stacked, redirect::NOWHERE).await?;
        }
        Ok(Stage { api_server, source, source_port })
    }

    async fn still_api_server(&self, stage: &Stage, restarts: bool) -> Result<()> {
        if restarts {
            self.mover.report.stage("stopping the API server");
            return self.mover.stop_api_server(&stage.api_server).await;
        }
        self.mover.report.stage("freezing the API server");
        stage.api_server.iter().for_each(|pid| process::signal(*pid, Signal::SIGSTOP));
        // Requests that are on their way would fail at the fence.
        sleep(SETTLE).await;
        Ok(())
    }

    /// After this, no client learns of a write that a read of the source's revision does not cover.
    async fn fence(&self, stage: &Stage) -> Result<()> {
        self.mover.report.stage("fencing the source");
        if self.source_is_own_etcd() {
            return self.source.fence().await;
        }
        // Any other store may go on writing, but is left with nobody to tell.
        stage.source.iter().try_for_each(|pid| sockets::cut_clients(*pid, stage.source_port))
    }

    /// The restart path, for a copy under revisions of its own.
    async fn copy_at_rest(&self, last: i64, leases: &Leases) -> Result<()> {
        let (target, report) = (&self.ballot.store, self.mover.report);
        copy::raise(target, last, report).await?;
        copy::synchronize(&self.source, target, &self.mover.swap.scope(), last, last, leases, report).await?;
        self.rise_above(last).await
    }

    /// A client that then resumes from a revision of the source's is told to list again.
    async fn rise_above(&self, served: i64) -> Result<()> {
        let target = &self.ballot.store;
        copy::raise(target, served, self.mover.report).await?;
        target.compact(target.revision().await?).await
    }

    /// The quickest way from the decision to serving clients. Settling does the rest.
    async fn hand_over(&self, stage: &Stage, restarts: bool) -> Result<()> {
        let (mover, swap) = (self.mover, self.mover.swap);
        mover.enter(self.goal())?;
        mover.report.stage("handing over");
        let Some(stacked) = swap.stacked.as_ref().filter(|_| !restarts) else { return Ok(()) };
        let to = if self.way == Way::There { swap.new.port } else { stacked.port };
        tokio::join!(self.send_clients_away(stage), redirect::switch(stacked.port, to)).1?;
        stage.api_server.iter().for_each(|pid| process::signal(*pid, Signal::SIGCONT));
        mover.report.stage("serving again");
        // The API server now makes a connection for each kind of object, and should have the processors to itself.
        sleep(Duration::from_millis(700)).await;
        Ok(())
    }

    /// etcd answers SIGTERM with a GOAWAY on each connection. A client that finds one repeats the requests that it sent
    /// too late, where a bare end of the connection would fail them.
    async fn send_clients_away(&self, stage: &Stage) {
        if self.source_is_own_etcd() {
            stage.source.iter().for_each(|pid| process::signal(*pid, Signal::SIGTERM));
            // quanty's own connection gets its GOAWAY with all the others, and a call on it then fails.
            let refused = async || Ok(self.source.size().await.err().map(drop));
            let _ = poll(GOAWAY_LIMIT, "", refused).await;
            sleep(SETTLE).await;
        }
        for pid in &stage.source {
            // Stopped rather than killed, because freeing a large store's memory takes time that clients need now.
            process::signal(*pid, Signal::SIGSTOP);
            let _ = sockets::cut_clients(*pid, stage.source_port);
        }
    }
}

async fn poll<T>(
    limit: Duration,
    otherwise: &'static str,
    mut look: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let until_there = async {
        loop {
            match look().await? {
                Some(value) => return Ok(value),
                None => sleep(QUICK_POLL).await,
            }
        }
    };
    tokio::time::timeout(limit, until_there).await.ok().context(otherwise)?
}
