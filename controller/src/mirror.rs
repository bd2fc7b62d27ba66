//! A copy of a watched list, cut down to what is read.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use futures_util::{Stream, StreamExt};
use serde_json::Value;
use tokio::sync::Notify;

use crate::cluster::{Seen, name, text, uid};

pub struct Mirror<T> {
    /// By name, with the namespace before it for kinds that are in several.
    pub objects: BTreeMap<String, T>,
    /// The uid and generation of each.
    editions: BTreeMap<String, (String, i64)>,
    /// During a list, those that it has not brought yet.
    unseen: Option<BTreeSet<String>>,
    key: fn(&Value) -> String,
    read: fn(&Value) -> Option<T>,
}

impl<T: PartialEq> Mirror<T> {
    pub fn new(read: fn(&Value) -> Option<T>) -> Self {
        let (objects, editions) = Default::default();
        Self { objects, editions, unseen: Some(BTreeSet::new()), key: |object| name(object).into(), read }
    }

    pub fn across_namespaces(self) -> Self {
        Self { key: |object| format!("{}/{}", text(&object["metadata"]["namespace"]), name(object)), ..self }
    }

    pub fn is_whole(&self) -> bool {
        self.unseen.is_none()
    }

    fn remove(&mut self, key: &str) -> bool {
        self.editions.remove(key);
        self.objects.remove(key).is_some()
    }

    /// From the answer to a write, unless the watch has been quicker.
    pub fn learn_written(&mut self, object: Value) {
        let known = self.editions.get(&(self.key)(&object));
        if known
            .is_none_or(|known| known.0 == uid(&object) && Some(known.1) < object["metadata"]["generation"].as_i64())
        {
            self.learn(Seen::Changed(object));
        }
    }

    /// Returns whether anything that is read has changed.
    pub fn learn(&mut self, seen: Seen) -> bool {
        match seen {
            Seen::Changed(object) => {
                let key = (self.key)(&object);
                self.unseen.iter_mut().for_each(|unseen| _ = unseen.remove(&key));
                let edition = (uid(&object).to_owned(), object["metadata"]["generation"].as_i64().unwrap_or(0));
                // The answer to a write is learnt at once, and the watch may then still bring what came before it.
                if self.editions.get(&key).is_some_and(|known| known.0 == edition.0 && known.1 > edition.1) {
                    return false;
                }
                let Some(read) = (self.read)(&object) else { return self.remove(&key) };
                let is_news = self.objects.get(&key) != Some(&read);
                self.editions.insert(key.clone(), edition);
                self.objects.insert(key, read);
                is_news
            }
            Seen::Deleted(object) => self.remove(&(self.key)(&object)),
            Seen::ListBegun => {
                // A store that went back to a snapshot has older generations.
                self.editions.clear();
                self.unseen = Some(self.objects.keys().cloned().collect());
                false
            }
            Seen::ListEnded => {
                self.unseen.take().iter().flatten().for_each(|key| _ = self.remove(key));
                true
            }
        }
    }
}

pub async fn follow<T: PartialEq>(
    mut watch: impl Stream<Item = Seen> + Unpin,
    mirror: &RefCell<Mirror<T>>,
    readers: &[&Notify],
) {
    while let Some(seen) = watch.next().await {
        if mirror.borrow_mut().learn(seen) {
            readers.iter().for_each(|it| it.notify_one());
        }
    }
}
