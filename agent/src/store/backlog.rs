//! Turns a watch's events into transactions that can be sent together, and still only apply in order.

use std::collections::{HashSet, VecDeque};

use crate::host::etcd::{
    self, Keys,
    proto::{Event, TxnRequest},
};

pub struct Revision {
    pub number: i64,
    pub events: Vec<Event>,
}

impl Revision {
    /// One revision is one transaction, so that the copy takes the same number for it. It does nothing unless the copy
    /// shows the mark of the `earlier` one.
    pub fn replay_after(&self, earlier: Option<&Self>) -> TxnRequest {
        let operation = |event: &Event| {
            let entry = event.kv.clone().unwrap_or_default();
            match event.is_delete {
                true => etcd::delete(Keys { start: entry.key, end: Vec::new() }),
                false => etcd::put(entry.key, entry.value, entry.lease),
            }
        };
        let mark = earlier.and_then(Self::mark).map(|(key, revision)| etcd::changed_at(key, revision));
        TxnRequest { compare: mark.into_iter().collect(), success: self.events.iter().map(operation).collect() }
    }

    /// A key, and the revision that it has right after this one: 0 if this one deletes it.
    fn mark(&self) -> Option<(&[u8], i64)> {
        let event = self.events.first()?;
        Some((&event.kv.as_ref()?.key, if event.is_delete { 0 } else { self.number }))
    }
}

#[derive(Default)]
pub struct Backlog {
    revisions: VecDeque<Revision>,
    /// Whether more of the last revision may still come.
    is_cut_off: bool,
}

impl Backlog {
    pub fn add(&mut self, events: Vec<Event>, is_fragment: bool) {
        for event in events {
            let number = event.kv.as_ref().map_or(0, |entry| entry.mod_revision);
            match self.revisions.back_mut().filter(|last| last.number == number) {
                Some(last) => last.events.push(event),
                None => self.revisions.push_back(Revision { number, events: vec![event] }),
            }
        }
        self.is_cut_off = is_fragment;
    }

    /// The oldest whole revisions that may be sent together. A run ends with the deletion of a key that it also
    /// wrote, because that key's absence would not show that the deletion has happened.
    pub fn run(&mut self, most: usize) -> &[Revision] {
        let whole = self.revisions.len().saturating_sub(self.is_cut_off.into()).min(most);
        let revisions = &self.revisions.make_contiguous()[..whole];
        let mut written: HashSet<Vec<u8>> = HashSet::new();
        let is_last = |revision: &Revision| {
            let is_unsure = revision.mark().is_some_and(|(key, after)| after == 0 && written.contains(key));
            written.extend(revision.events.iter().filter_map(|event| Some(event.kv.as_ref()?.key.clone())));
            is_unsure
        };
        &revisions[..revisions.iter().position(is_last).map_or(whole, |last| last + 1)]
    }

    pub fn take(&mut self, count: usize) -> impl Iterator<Item = Revision> {
        self.revisions.drain(..count)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::host::etcd::proto::{KeyValue, operation::Request};

    fn event(key: u8, revision: i64, is_delete: bool) -> Event {
        Event { is_delete, kv: Some(KeyValue { key: vec![key], mod_revision: revision, ..KeyValue::default() }) }
    }

    #[test]
    fn a_revision_is_never_split() {
        let mut backlog = Backlog::default();
        backlog.add(vec![event(1, 5, false), event(2, 6, true)], true);
        assert_eq!(backlog.run(9).len(), 1);
        backlog.add(vec![event(3, 6, true)], false);
        assert_eq!(backlog.run(9).iter().map(|it| it.events.len()).collect::<Vec<_>>(), [1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn in_whatever_order_a_run_arrives_each_revision_gets_its_own_number(
            history in prop::collection::vec((0..3u8, any::<bool>()), 1..30),
            delays in prop::collection::vec(any::<u8>(), 8..40),
        ) {
            let (mut backlog, mut exists) = (Backlog::default(), HashSet::new());
            for (number, (key, deletes)) in (1..).zip(&history) {
                let is_delete = *deletes && exists.remove(key);
                exists.extend((!is_delete).then_some(*key));
                backlog.add(vec![event(*key, number, is_delete)], false);
            }
            let (mut copy, mut revision, mut delays) = (HashMap::new(), 0, delays.iter().cycle());
            while let run @ [_, ..] = backlog.run(8) {
                let earlier = [None].into_iter().chain(run.iter().map(Some));
                let mut sent: Vec<_> = run.iter().zip(earlier).map(|(it, earlier)| (delays.next(), it.number, it.replay_after(earlier))).collect();
                sent.sort_by_key(|(delay, ..)| *delay);
                let before = revision;
                for (_, number, request) in sent {
                    if request.compare.iter().all(|it| Some(copy.get(&it.key).copied().unwrap_or(0)) == it.mod_revision) {
                        revision += 1;
                        prop_assert_eq!(revision, number);
                        match request.success[0].request.clone().unwrap() {
                            Request::Put(put) => copy.insert(put.key, revision),
                            Request::Delete(delete) => copy.remove(&delete.key),
                        };
                    }
                }
                backlog.take((revision - before) as usize).count();
            }
            prop_assert_eq!(revision as usize, history.len());
        }
    }
}
