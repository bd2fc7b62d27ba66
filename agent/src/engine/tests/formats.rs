//! What earlier builds stored. Each archive in `fixtures` has the state directory and the changed files of a test node.

use std::path::Path;

use serde_json::Value;

use super::{
    node::{Job, Node, World},
    power,
};
use crate::{
    engine::*,
    host::archive,
    journal::{checksummed, saved::Original},
};

impl Node {
    /// Moves the paths in the plan and the index below the node's root, and keeps the format of both files.
    fn confine_stored_files(&self, record: &Record) {
        let dir = self.journal.dir(record.name());
        let plan = serde_json::to_value(self.confine(&dir.plan().unwrap())).unwrap();
        let index: Value = checksummed::read_required(&dir.note("index.json")).unwrap();
        let index = serde_json::from_str(&index.to_string().replace("\"/", &format!("\"{}/", self.root.display())));
        for (path, value) in [(dir.0.join("plan.json"), plan), (dir.note("index.json"), index.unwrap())] {
            match record.has_checksums() {
                true => checksummed::write(&path, &value).unwrap(),
                false => disk::write_json(&path, &value).unwrap(),
            }
        }
    }
}

#[test]
fn every_stored_format_opens_and_rolls_back() {
    let fixtures = disk::list(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")).unwrap();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let mut node = Node::empty("x");
        archive::unpack(&fixture, &node.root).unwrap();
        power::switch_on(&node.root, |_| false);
        let before = node.files();
        let mut expected = before.clone();
        for record in node.journal.records().unwrap().iter().rev() {
            let dir = node.journal.dir(record.name());
            assert_eq!(dir.change().unwrap().digest(), record.status.digest);
            node.confine_stored_files(record);

            // Newest first, so the oldest change's copy of a file has the last word.
            for (path, original) in saved::originals(&dir).unwrap() {
                let key = path.strip_prefix(&node.root).unwrap().display().to_string();
                match original {
                    Original::Copied { number, attributes, .. } if expected.contains_key(&key) => {
                        let content = std::fs::read_to_string(saved::copy(&dir, number)).unwrap();
                        expected.insert(key, format!("{:o} {content}", 0o100000 | attributes.mode));
                    }
                    _ => _ = expected.remove(&key),
                }
            }

            node.name = record.name().clone();
            assert_eq!(node.run(Job::Rollback, None, &[]), Ok(Some(State::RolledBack)), "{:?}", node.record());
        }
        let is_original =
            |(path, content): &(String, String)| content != "a directory" && !path.starts_with("opt/quanty");
        let restored: World = node.files().into_iter().filter(|(_, content)| content != "a directory").collect();
        assert_eq!(restored, expected.into_iter().filter(is_original).collect(), "{}", fixture.display());
        assert!(restored.iter().any(|(path, content)| before[path] != *content), "{}", fixture.display());
    }
}

#[test]
fn a_newer_format_is_refused() {
    let node = Node::new(|_| false);
    disk::write(&node.journal.dir(&node.name).0.join("record.json"), br#"{"format":999,"content":{}}"#, 0o600).unwrap();
    assert!(node.journal.records().unwrap_err().to_string().contains("install the newer quanty"));
}
