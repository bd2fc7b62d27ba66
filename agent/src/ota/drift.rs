//! Finds where the node no longer matches a Change that it has applied.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use quanty_api::{Change, FileFormat, FileSpec, Name, Table};
use serde_json::Value;

use crate::{host::disk, inspect::text_of, journal::ChangeDir, plan::merge};

/// Outlasts a commit, which deletes the Change itself.
const VALUE_CHECKSUMS_FILE: &str = "value-checksums.json";

/// The checksum of each value that a Change sets outside `[[file]]`, by keys such as `kubelet.maxPods`.
pub type ValueChecksums = BTreeMap<String, String>;

pub struct ExpectedFile {
    pub path: PathBuf,
    content: ExpectedContent,
}

enum ExpectedContent {
    Checksum(String),
    Merged(Table, FileFormat),
}

impl ExpectedFile {
    pub fn new(spec: &FileSpec) -> Self {
        let content = match (&spec.from, spec.merge.as_ref().zip(spec.format())) {
            (Some(source), _) => ExpectedContent::Checksum(source.sha256.to_string()),
            (_, Some((patch, format))) => ExpectedContent::Merged(patch.clone(), format),
            _ => ExpectedContent::Checksum(disk::checksum_of(spec.content.as_deref().unwrap_or_default())),
        };
        Self { path: PathBuf::from(&*spec.path), content }
    }

    pub fn matches_disk(&self) -> Result<bool> {
        Ok(match &self.content {
            _ if !self.path.is_file() => false,
            ExpectedContent::Checksum(expected) => disk::checksum_regular_file(&self.path)?.as_ref() == Some(expected),
            ExpectedContent::Merged(patch, format) => text_of(&self.path)
                .is_some_and(|text| merge::edit(&text, *format, patch).is_ok_and(|merged| merged == text)),
        })
    }
}

pub fn hash_values(change: &Change) -> Result<ValueChecksums> {
    let mut checksums = ValueChecksums::new();
    let mut pending = vec![
        ("kubelet".to_owned(), serde_json::to_value(&change.kubelet)?),
        ("runtime".to_owned(), serde_json::to_value(&change.runtime)?),
        ("store".to_owned(), serde_json::to_value(&change.store)?),
        ("kubernetes.version".to_owned(), serde_json::to_value(change.kubernetes.as_ref().map(|spec| &spec.version))?),
    ];
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Null => {}
            // A runtime or store is replaced as a whole, while the kubelet's settings are merged.
            Value::Object(table) if key.starts_with("kubelet") => {
                pending.extend(table.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)));
            }
            value => {
                checksums.insert(key, disk::checksum_of(value.to_string()));
            }
        }
    }
    Ok(checksums)
}

pub fn save_value_checksums(dir: &ChangeDir, change: &Change) -> Result<()> {
    disk::write_json(&dir.0.join(VALUE_CHECKSUMS_FILE), &hash_values(change)?)
}

/// Returns `None` for a committed change that quanty 0.1.0 staged.
pub fn load_value_checksums(dir: &ChangeDir) -> Result<Option<ValueChecksums>> {
    match disk::read_json(&dir.0.join(VALUE_CHECKSUMS_FILE))? {
        None if dir.has_plan() => hash_values(&dir.change()?).map(Some),
        saved => Ok(saved),
    }
}

/// Describes a value in `expected` that one of `later_changes` (oldest first) has replaced, or may have replaced.
pub fn find_override(mut expected: ValueChecksums, later_changes: &[(Name, Option<ValueChecksums>)]) -> Option<String> {
    for (name, checksums) in later_changes.iter().rev() {
        let Some(checksums) = checksums else {
            return expected.keys().next().map(|key| format!("{name} may have changed `{key}` since"));
        };
        for (key, checksum) in checksums {
            if expected.remove(key).is_some_and(|expected_checksum| expected_checksum != *checksum) {
                return Some(format!("{name} has changed `{key}` since"));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::change;

    #[test]
    fn only_the_newest_value_of_the_same_key_overrides() {
        let expected = hash_values(&change("[kubelet]\nmaxPods = 99\nfeatureGates.A = true")).unwrap();
        let name: Name = "later".parse().unwrap();
        let describe_override = |later: &[&str]| {
            let hash_setting = |setting| hash_values(&change(&format!("[kubelet]\n{setting}"))).ok();
            let later: Vec<_> = later.iter().map(|setting| (name.clone(), hash_setting(setting))).collect();
            find_override(expected.clone(), &later)
        };
        assert_eq!(describe_override(&["maxPods = 50"]).unwrap(), "later has changed `kubelet.maxPods` since");
        assert!(describe_override(&["featureGates.A = false"]).unwrap().contains("kubelet.featureGates.A"));
        assert_eq!(describe_override(&["featureGates.B = false"]), None);
        assert_eq!(describe_override(&["maxPods = 50", "maxPods = 99"]), None);
        assert!(find_override(expected.clone(), &[(name.clone(), None)]).unwrap().contains("may have changed"));
    }

    #[test]
    fn a_file_is_compared_by_content_checksum_or_merged_keys() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("app.toml");
        let download = format!("from = {{ url = 'file:///a', sha256 = '{}' }}", disk::checksum_of("a = 1"));
        let get_matches = || {
            ["content = 'a = 1'", &download, "merge = { a = 1 }"].map(|body| {
                let change = change(&format!("[[file]]\npath = '{}'\n{body}", path.display()));
                ExpectedFile::new(&change.files[0]).matches_disk().unwrap()
            })
        };
        assert_eq!(get_matches(), [false; 3]);
        for (text, expected) in [("a = 1", [true; 3]), ("a = 1\nb = 2\n", [false, false, true]), ("a = 2", [false; 3])]
        {
            std::fs::write(&path, text).unwrap();
            assert_eq!(get_matches(), expected, "{text}");
        }
    }
}
