//! Keeps one store up to date with another.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, ensure};
use futures_util::{FutureExt, future::try_join_all};
use prost::Message;
use tokio::time::{Instant, timeout};

use super::{
    backlog::{Backlog, Revision},
    copy::{self, Diverged},
    leases::Leases,
};
use crate::{
    engine::Report,
    host::etcd::{self, Etcd, Keys, Watch, proto::TxnRequest},
};

const AT_ONCE: usize = 32;
const DEFAULT_TXN_OPS: usize = 128;
const BACKLOG_BYTES: usize = 256 << 10;
const COMPACTION_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Follower {
    pub source: Etcd,
    target: Etcd,
    pub leases: Leases,
    watch: Watch,
    backlog: Backlog,
    /// Whether the target has each key under the source's own revision.
    pub exact: bool,
    /// The source's revision up to which the target is good.
    pub revision: i64,
    /// Moments that both stores had, by each one's revision. The target forgets each when the source has.
    checkpoints: VecDeque<(i64, i64)>,
    /// The target's own revision for `revision`, if no checkpoint has it yet.
    written: Option<i64>,
    checked_at: Instant,
}

impl Follower {
    /// Takes up a target that is the source as it was at some revision. Fails with [`Diverged`] if it is not.
    pub async fn exact(source: &Etcd, target: &Etcd, leases: &Leases, report: &Report) -> Result<Self> {
        let revision = target.revision().await?;
        ensure!(revision <= source.revision().await?, Diverged("it is ahead".into()));
        let watch = source.watch(&Keys::all(), revision + 1).await?;
        copy::compare(source, target, revision, leases, report).await?;
        Ok(Self::new(source, target, leases, watch, revision, true))
    }

    /// Takes up any target, by making its contents the same.
    pub async fn inexact(source: &Etcd, target: &Etcd, keys: &Keys, leases: &Leases, report: &Report) -> Result<Self> {
        let revision = source.revision().await?;
        let watch = source.watch(keys, revision + 1).await?;
        copy::synchronize(source, target, keys, revision, 0, leases, report).await?;
        Ok(Self::new(source, target, leases, watch, revision, false))
    }

    fn new(source: &Etcd, target: &Etcd, leases: &Leases, watch: Watch, revision: i64, exact: bool) -> Self {
        let (source, target, leases) = (source.clone(), target.clone(), leases.clone());
        Self {
            source,
            target,
            leases,
            watch,
            backlog: Backlog::default(),
            exact,
            revision,
            checkpoints: VecDeque::new(),
            written: None,
            checked_at: Instant::now(),
        }
    }

    /// Replays what arrives within `patience`. Returns whether anything did.
    pub async fn advance(&mut self, patience: Duration) -> Result<bool> {
        let Ok(first) = timeout(patience, self.watch.next()).await else { return Ok(false) };
        let (mut next, mut bytes) = (Some(first), 0);
        while let Some(reply) = next.transpose()? {
            bytes += reply.encoded_len();
            self.backlog.add(reply.events, reply.fragment);
            next = if bytes < BACKLOG_BYTES { self.watch.next().now_or_never() } else { None };
        }
        while let run @ [_, ..] = self.backlog.run(if self.exact { AT_ONCE } else { 1 }) {
            for entry in run.iter().flat_map(|revision| &revision.events).filter_map(|event| event.kv.as_ref()) {
                self.leases.hold(entry.lease).await?;
            }
            // One at a time, a copy could not keep up with a source that many clients write to at once.
            let earlier = [None].into_iter().chain(run.iter().map(Some));
            let replies = try_join_all(
                run.iter().zip(earlier).map(|(it, earlier)| replay(&self.target, it.replay_after(earlier), self.exact)),
            )
            .await?;
            // One that overtook its predecessor did nothing, and nor did those after it.
            let written: Vec<i64> = replies.into_iter().map_while(|revision| revision).collect();
            ensure!(!written.is_empty(), "the copy refused a write");
            for (Revision { number, .. }, written) in self.backlog.take(written.len()).zip(written) {
                ensure!(!self.exact || written == number, Diverged(format!("revision {number} became {written}")));
                (self.revision, self.written) = (number, Some(written));
            }
        }
        Ok(true)
    }

    /// Does one round of following. Returns how long a cutover would now spend on replaying, roughly.
    pub async fn catch_up(&mut self, report: &Report) -> Result<Duration> {
        self.compact_in_step().await?;
        if !self.exact {
            // The restart path copies the rest by comparing.
            return self.advance(Duration::ZERO).await.map(|_| Duration::ZERO);
        }
        self.leases.hold_all().await?;
        let (head, began) = (self.source.revision().await?, Instant::now());
        report.now_and_then(|| format!("{} revisions behind", head - self.revision));
        self.reach(head).await?;
        Ok(began.elapsed())
    }

    /// Only for an exact follower, which sees every revision.
    pub async fn reach(&mut self, revision: i64) -> Result<()> {
        while self.revision < revision {
            ensure!(self.advance(Duration::from_secs(10)).await?, "revision {} never arrived", self.revision + 1);
        }
        Ok(())
    }

    /// A compaction is no event, and a target that never had one would fill its quota.
    pub async fn compact_in_step(&mut self) -> Result<()> {
        if self.checked_at.elapsed() < COMPACTION_CHECK_INTERVAL {
            return Ok(());
        }
        self.checked_at = Instant::now();
        self.checkpoints.extend(self.written.take().map(|written| (self.revision, written)));
        let mut forgotten = None;
        while let Some(&(at_source, _)) = self.checkpoints.front()
            && self.source.range(&Keys::one("/quanty"), at_source, 0).await.is_err_and(|it| etcd::is_compacted(&it))
        {
            forgotten = self.checkpoints.pop_front();
        }
        let Some((_, at_target)) = forgotten else { return Ok(()) };
        self.target.compact(at_target).await
    }
}

/// A store that quanty does not run has etcd's limit on a transaction, and one lease may take 1,000 keys with it.
async fn replay(target: &Etcd, request: TxnRequest, is_exact: bool) -> Result<Option<i64>> {
    if is_exact {
        return target.transact(request).await;
    }
    let mut written = None;
    for operations in request.success.chunks(DEFAULT_TXN_OPS) {
        written = Some(target.write(operations.into()).await?);
    }
    Ok(written)
}
