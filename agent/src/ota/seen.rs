//! The newest bundle that each key has signed for each channel, so that an older one cannot be replayed.
//!
//! It is kept by key, so that dropping a stolen key also drops whatever its thief published.

use std::{collections::BTreeMap, path::PathBuf, sync::Mutex};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    bundle::{Bundle, Manifest},
    signature::Key,
};
use crate::{error::Refusal, host::disk, journal::Journal, settings::Source};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub sequence: u64,
    pub digest: String,
    /// Whether it ever was.
    pub is_staged: bool,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Stage,
    AlreadyStaged,
}

/// Indexed by `KEY CHANNEL`, or by `KEY` alone for bundles without a channel, which count for every channel.
#[derive(Default, Serialize, Deserialize)]
struct SeenBundles(BTreeMap<String, Seen>);

fn format_index(key: &Key, channel: Option<&str>) -> String {
    channel.map_or_else(|| key.0.clone(), |channel| format!("{} {channel}", key.0))
}

impl SeenBundles {
    fn find_newest(&self, source: &Source) -> Option<&Seen> {
        let channel = source.get_channel();
        let indexes =
            source.trusted_keys.iter().flat_map(|key| [format_index(key, None), format_index(key, Some(&channel))]);
        indexes.filter_map(|index| self.0.get(&index)).max_by_key(|seen| (seen.sequence, seen.is_staged))
    }

    fn has_channel(&self, channel: &str) -> bool {
        self.0.keys().any(|index| index.split_once(' ').is_some_and(|(_, name)| name == channel))
    }

    fn admit_offer(&self, source: &Source, manifest: &Manifest) -> Result<Admission, Refusal> {
        let (name, sequence, channel) = (&manifest.change.name, manifest.sequence, source.get_channel());
        let refuse = |reason: String| Err(Refusal::Invalid(format!("the offer {name} {reason}")));
        match &manifest.channel {
            Some(signed_channel) if *signed_channel != channel => {
                return refuse(format!(
                    "is signed for the channel {signed_channel:?}, and this node follows {channel:?}; \
                     pack it with `--channel {channel:?}`, or set source.channel"
                ));
            }
            None if self.has_channel(&channel) => {
                return refuse(format!(
                    "names no channel, and an earlier bundle for {channel:?} did; pack it with a current quantyctl"
                ));
            }
            _ => {}
        }
        match self.find_newest(source).filter(|newest| newest.sequence >= sequence) {
            Some(newest) if newest.digest != manifest.change.digest() => refuse(format!(
                "has sequence {sequence}, and this node has taken {}; publish it with a higher one",
                newest.sequence
            )),
            Some(newest) if newest.is_staged => Ok(Admission::AlreadyStaged),
            _ => Ok(Admission::Stage),
        }
    }

    /// Returns whether the entry has changed. A sequence never decreases.
    fn insert_bundle(&mut self, signer: &Key, manifest: &Manifest, is_staged: bool) -> bool {
        let index = format_index(signer, manifest.channel.as_deref());
        let seen = Seen { sequence: manifest.sequence, digest: manifest.change.digest(), is_staged };
        if self.0.get(&index).is_some_and(|stored| stored.sequence > seen.sequence || *stored == seen) {
            return false;
        }
        self.0.insert(index, seen);
        true
    }
}

fn path(journal: &Journal) -> PathBuf {
    journal.state_dir.join("channel.json")
}

fn all(journal: &Journal) -> Result<SeenBundles> {
    Ok(disk::read_json(&path(journal))?.unwrap_or_default())
}

/// For the channel of `source`, among the keys that are trusted now.
pub fn newest(journal: &Journal, source: &Source) -> Result<Option<Seen>> {
    Ok(all(journal)?.find_newest(source).cloned())
}

/// Refuses a verified bundle that is for another channel, or is replayed. It stores nothing.
pub fn admit_offer(journal: &Journal, source: &Source, manifest: &Manifest) -> Result<Admission> {
    Ok(all(journal)?.admit_offer(source, manifest)?)
}

pub fn note(journal: &Journal, bundle: &Bundle, is_staged: bool) -> Result<()> {
    static WRITING: Mutex<()> = Mutex::new(());
    let (_writing, mut all) = (WRITING.lock(), all(journal)?);
    if !bundle.signer.as_ref().is_some_and(|signer| all.insert_bundle(signer, &bundle.manifest, is_staged)) {
        return Ok(());
    }
    disk::make_private_dir(&journal.state_dir)?;
    disk::write_json(&path(journal), &all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::change;

    fn build_source(url: &str) -> Source {
        Source { url: Some(url.parse().unwrap()), trusted_keys: vec![Key("KEY".into())], ..Source::default() }
    }

    fn build_manifest(channel: Option<&str>, sequence: u64) -> Manifest {
        let change = change(&format!("[[file]]\npath = '/a'\ncontent = '{sequence}'"));
        Manifest { format: 1, sequence, channel: channel.map(Into::into), change, releases: vec![], files: vec![] }
    }

    fn get_refusal(seen: &SeenBundles, source: &Source, channel: Option<&str>, sequence: u64) -> String {
        seen.admit_offer(source, &build_manifest(channel, sequence)).unwrap_err().to_string()
    }

    #[test]
    fn a_bundle_for_another_channel_is_refused_and_has_its_own_sequence() {
        let (mut seen, mut source) = (SeenBundles::default(), build_source("https://example.org/a/my%20shops?x=1"));
        assert!(get_refusal(&seen, &source, Some("staging"), 200).contains("this node follows \"my shops\""));
        // Root may still stage it from a file.
        seen.insert_bundle(&source.trusted_keys[0], &build_manifest(Some("staging"), 200), true);
        assert_eq!(seen.admit_offer(&source, &build_manifest(Some("my shops"), 100)), Ok(Admission::Stage));

        source.channel = Some("staging".into());
        assert_eq!(seen.admit_offer(&source, &build_manifest(Some("staging"), 201)), Ok(Admission::Stage));
        assert!(get_refusal(&seen, &source, Some("my shops"), 300).contains("signed for the channel"));
    }

    #[test]
    fn a_bundle_without_a_channel_is_accepted_until_the_channel_offers_a_bound_one() {
        let (mut seen, source) = (SeenBundles::default(), build_source("file:///srv/shops"));
        seen.insert_bundle(&source.trusted_keys[0], &build_manifest(Some("other"), 1), true);
        assert_eq!(seen.admit_offer(&source, &build_manifest(None, 5)), Ok(Admission::Stage));
        seen.insert_bundle(&source.trusted_keys[0], &build_manifest(Some("shops"), 6), false);
        assert!(get_refusal(&seen, &source, None, 7).contains("names no channel"));
    }

    #[test]
    fn a_replay_is_refused_also_by_a_sequence_stored_without_a_channel() {
        let (source, digest) = (build_source("file:///srv/shops"), build_manifest(None, 10).change.digest());
        let stored = format!(r#"{{"KEY": {{"sequence": 10, "digest": "{digest}", "is_staged": true}}}}"#);
        let mut seen: SeenBundles = serde_json::from_str(&stored).unwrap();
        assert_eq!(seen.admit_offer(&source, &build_manifest(None, 10)), Ok(Admission::AlreadyStaged));
        assert!(get_refusal(&seen, &source, Some("shops"), 9).contains("has taken 10"));

        assert!(seen.insert_bundle(&source.trusted_keys[0], &build_manifest(Some("shops"), 12), false));
        assert!(!seen.insert_bundle(&source.trusted_keys[0], &build_manifest(Some("shops"), 11), true));
        assert!(get_refusal(&seen, &source, Some("shops"), 11).contains("has taken 12"));
        assert_eq!(seen.admit_offer(&source, &build_manifest(Some("shops"), 12)), Ok(Admission::Stage));
    }
}
