//! Compares and copies whole stores, a page at a time.

use std::{cmp::Ordering, collections::VecDeque};

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream, stream::FuturesUnordered};

use super::{OWN_KEYS, leases::Leases};
use crate::{
    engine::Report,
    host::etcd::{self, Etcd, Keys, proto::KeyValue},
};

const PAGE_BYTES: usize = 1 << 20;
const MAX_PAGE_KEYS: usize = 1000;
/// etcd syncs once for all the writes that arrive together.
const WRITES_AT_ONCE: usize = 8;
const RAISES_AT_ONCE: usize = 256;

/// The copy no longer has the same history as its source.
#[derive(Debug, thiserror::Error)]
#[error("the copy has left its source's history: {0}")]
pub struct Diverged(pub String);

pub fn is_diverged(error: &anyhow::Error) -> bool {
    error.is::<Diverged>() || etcd::is_compacted(error)
}

/// A store's keys at one revision, in order.
pub(super) struct Scan<'a> {
    store: &'a Etcd,
    rest: Option<Keys>,
    revision: i64,
    page: VecDeque<KeyValue>,
    page_keys: usize,
}

impl<'a> Scan<'a> {
    pub(super) fn new(store: &'a Etcd, keys: &Keys, revision: i64) -> Self {
        Self { store, rest: Some(keys.clone()), revision, page: VecDeque::new(), page_keys: 16 }
    }

    pub(super) async fn next(&mut self) -> Result<Option<KeyValue>> {
        self.peek().await?;
        Ok(self.page.pop_front())
    }

    async fn peek(&mut self) -> Result<Option<&[u8]>> {
        while let (true, Some(rest)) = (self.page.is_empty(), &mut self.rest) {
            let reply = match self.store.range(rest, self.revision, self.page_keys as i64).await {
                Err(error) if etcd::is_too_large(&error) && self.page_keys > 1 => {
                    self.page_keys = self.page_keys.div_ceil(8);
                    continue;
                }
                reply => reply?,
            };
            let bytes: usize = reply.kvs.iter().map(|entry| entry.value.len()).sum();
            self.page_keys = (self.page_keys * PAGE_BYTES / bytes.max(1)).clamp(1, MAX_PAGE_KEYS);
            match reply.kvs.last().filter(|_| reply.more) {
                Some(last) => rest.start = [&last.key[..], &[0]].concat(),
                None => self.rest = None,
            }
            self.page = reply.kvs.into();
        }
        Ok(self.page.front().map(|entry| &entry.key[..]))
    }
}

/// The next key that either store has, as each of them has it.
async fn next_pair(source: &mut Scan<'_>, target: &mut Scan<'_>) -> Result<(Option<KeyValue>, Option<KeyValue>)> {
    let order = match tokio::try_join!(source.peek(), target.peek())? {
        (Some(left), Some(right)) => left.cmp(right),
        (Some(_), None) => Ordering::Less,
        (None, _) => Ordering::Greater,
    };
    Ok((
        order.is_le().then(|| source.page.pop_front()).flatten(),
        order.is_ge().then(|| target.page.pop_front()).flatten(),
    ))
}

/// Checks that both stores had the same keys, values, leases and revisions at `revision`.
pub async fn compare(source: &Etcd, target: &Etcd, revision: i64, leases: &Leases, report: &Report) -> Result<()> {
    let (mut left, mut right) = (Scan::new(source, &Keys::all(), revision), Scan::new(target, &Keys::all(), revision));
    for count in 1.. {
        match next_pair(&mut left, &mut right).await? {
            (None, None) => break,
            (Some(original), Some(copy)) if original == copy => leases.hold(copy.lease).await?,
            // The key's name could be a Secret's, and everyone who may read the status sees this.
            _ => bail!(Diverged(format!("key number {count} differs at revision {revision}"))),
        }
        report.now_and_then(|| format!("compared {count} keys"));
    }
    Ok(())
}

/// Makes the target hold what the source held at `revision`, under revisions of its own. A key whose revision there is
/// at most `served`, and is not the source's, is written again: a client may know that number from another write.
pub async fn synchronize(
    source: &Etcd,
    target: &Etcd,
    keys: &Keys,
    revision: i64,
    served: i64,
    leases: &Leases,
    report: &Report,
) -> Result<()> {
    let (mut left, mut right) = (Scan::new(source, keys, revision), Scan::new(target, keys, target.revision().await?));
    let mut writes = FuturesUnordered::new();
    for count in 1.. {
        let operation = match next_pair(&mut left, &mut right).await? {
            (None, None) => break,
            (None, Some(extra)) => Some(etcd::delete(Keys { start: extra.key, end: Vec::new() })),
            (Some(original), copy) => {
                leases.hold(original.lease).await?;
                let is_current = copy.is_some_and(|copy| {
                    (&copy.value, copy.lease) == (&original.value, original.lease)
                        && (copy.mod_revision == original.mod_revision || copy.mod_revision > served)
                });
                (!is_current).then(|| etcd::put(original.key, original.value, original.lease))
            }
        };
        // Spawned, so that a write goes on while the next page is read.
        let target = target.clone();
        writes.extend(operation.map(|operation| tokio::spawn(async move { target.write(vec![operation]).await })));
        if writes.len() >= WRITES_AT_ONCE {
            writes.try_next().await?.transpose()?;
        }
        report.now_and_then(|| format!("copied {count} keys"));
    }
    while writes.try_next().await?.transpose()?.is_some() {}
    Ok(())
}

/// Takes a store's revision past `above` by writing, which works on any store.
pub async fn raise(store: &Etcd, above: i64, report: &Report) -> Result<()> {
    const BETWEEN_COMPACTIONS: i64 = 100_000;
    let key = format!("{OWN_KEYS}/raise");
    while let missing @ 1.. = above + 1 - store.revision().await? {
        let write = async |_| {
            let reached = store.write(vec![etcd::put(&*key, "", 0)]).await?;
            report.now_and_then(|| format!("raising the revision: {reached} of {above}"));
            anyhow::Ok(())
        };
        stream::iter(0..missing.min(BETWEEN_COMPACTIONS))
            .map(Ok)
            .try_for_each_concurrent(RAISES_AT_ONCE, write)
            .await?;
        store.compact(store.write(vec![etcd::delete(Keys::one(&key))]).await?).await?;
    }
    Ok(())
}
