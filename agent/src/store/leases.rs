//! Keeps a copy's leases alive. One that expired there would delete keys, and take a revision of its own.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::ballot;
use crate::host::etcd::Etcd;

/// For a lease that its source no longer describes. The API server gives Events the same.
const UNKNOWN_TTL: i64 = 3600;
const AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Leases {
    source: Etcd,
    target: Etcd,
    /// When each is next renewed.
    due: Arc<Mutex<HashMap<i64, Instant>>>,
}

impl Leases {
    /// Renews the target's leases until the guard is dropped, also while the source is away.
    pub async fn keep(source: &Etcd, target: &Etcd, existing: bool) -> Result<(Self, DropGuard)> {
        let leases = Self { source: source.clone(), target: target.clone(), due: Arc::default() };
        if existing {
            let ids = target.leases().await?.into_iter().filter(|id| !ballot::owns(*id));
            leases.due().extend(ids.map(|id| (id, Instant::now())));
        }
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(leases.clone().renew_forever()));
        Ok((leases, stop.drop_guard()))
    }

    fn due(&self) -> MutexGuard<'_, HashMap<i64, Instant>> {
        self.due.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that the target has this lease of the source's, under the same id.
    pub async fn hold(&self, id: i64) -> Result<()> {
        if id == 0 || ballot::owns(id) || self.due().contains_key(&id) {
            return Ok(());
        }
        let described = self.source.lease(id, false).await.ok().flatten();
        let ttl = described.map_or(UNKNOWN_TTL, |lease| lease.granted_ttl);
        if self.target.grant(id, ttl).await? {
            self.schedule(id, ttl);
        } else if let Some(ttl) = self.target.renew(id).await? {
            self.schedule(id, ttl);
        }
        Ok(())
    }

    /// Also copies the leases that have no key yet, which a client may be about to use.
    pub async fn hold_all(&self) -> Result<()> {
        stream::iter(self.source.leases().await?).map(Ok).try_for_each_concurrent(AT_ONCE, |id| self.hold(id)).await
    }

    fn schedule(&self, id: i64, ttl: i64) {
        self.due().insert(id, Instant::now() + Duration::from_secs(ttl.unsigned_abs().min(86_400)) / 4);
    }

    async fn renew_forever(self) {
        loop {
            let ids: Vec<i64> =
                self.due().iter().filter(|(_, due)| **due <= Instant::now()).map(|(id, _)| *id).collect();
            // A lease that could not be renewed is still due in the next round.
            stream::iter(ids)
                .for_each_concurrent(AT_ONCE, |id| futures_util::FutureExt::map(self.renew(id), drop))
                .await;
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn renew(&self, id: i64) -> Result<()> {
        let Some(ttl) = self.target.renew(id).await? else {
            self.due().remove(&id);
            return Ok(());
        };
        self.schedule(id, ttl);
        // Once it is gone from the source and holds no key here, it may run out unnoticed.
        let gone = tokio::time::timeout(Duration::from_secs(1), self.source.lease(id, false)).await??.is_none();
        if gone && self.target.lease(id, true).await?.is_none_or(|lease| lease.keys.is_empty()) {
            self.due().remove(&id);
        }
        Ok(())
    }
}
