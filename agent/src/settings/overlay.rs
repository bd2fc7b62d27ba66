//! Refuses a plan whose files would make quanty's own settings invalid.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::snapshot::{FileReader, list_settings_files, load_settings};
use crate::{
    host::disk,
    inspect::Facts,
    plan::{Content, Plan, Step},
};

#[derive(Clone, Copy)]
enum PlannedContent<'a> {
    Text(&'a str),
    /// A download that is binary, or too large to be read as text.
    NotText,
    NotStaged,
}

/// The disk as it would be after a plan's writes.
struct Overlay<'a> {
    /// By the path with all links resolved.
    files: BTreeMap<PathBuf, PlannedContent<'a>>,
    /// The keys of `files` that the settings have turned out to depend on.
    accessed: RefCell<BTreeSet<PathBuf>>,
}

fn resolve_links(path: &Path) -> PathBuf {
    // The settings are also read through links that root does not own, which `behind_links` rejects.
    disk::behind_links(path).or_else(|_| path.canonicalize()).unwrap_or_else(|_| path.into())
}

impl FileReader for Overlay<'_> {
    fn list_directory(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        let resolved = resolve_links(directory);
        if self.files.contains_key(&resolved) {
            self.accessed.borrow_mut().insert(resolved);
            bail!("{} must be a directory", directory.display());
        }
        let created = self.files.keys().filter_map(|path| path.strip_prefix(&resolved).ok()?.iter().next());
        let mut entries = BTreeSet::from_iter(disk::list(directory)?);
        entries.extend(created.map(|name| directory.join(name)));
        Ok(entries.into_iter().collect())
    }

    fn read_file(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let resolved = resolve_links(path);
        let Some((planned_path, content)) = self.files.iter().find(|(planned, _)| planned.starts_with(&resolved))
        else {
            return disk::read(path);
        };
        self.accessed.borrow_mut().insert(planned_path.clone());
        match content {
            _ if *planned_path != resolved => bail!("{} would be a directory", path.display()),
            PlannedContent::Text(text) => Ok(Some(text.as_bytes().into())),
            PlannedContent::NotText => bail!("{} would not be UTF-8 text of up to 16 MiB", path.display()),
            PlannedContent::NotStaged => bail!("{} is not staged yet", path.display()),
        }
    }
}

/// Checks the `[[file]]` steps of `plan`. A download is checked once it is staged, which is before any apply.
pub fn check_planned_settings(facts: &Facts, plan: &Plan) -> Result<()> {
    let writes = plan.apply.iter().filter_map(|task| {
        let Step::PlaceFile { path, content, .. } = &task.step else { return None };
        let content = match content {
            Content::Text(text) => PlannedContent::Text(text),
            Content::Download(sha256) => match facts.named.downloads.get(sha256) {
                Some(staged) => staged.text.as_deref().map_or(PlannedContent::NotText, PlannedContent::Text),
                None => PlannedContent::NotStaged,
            },
        };
        Some((path.as_path(), content))
    });
    check_writes(Path::new(super::DIRECTORY), &writes.collect::<Vec<_>>())
}

fn check_writes(directory: &Path, writes: &[(&Path, PlannedContent)]) -> Result<()> {
    if writes.is_empty() {
        return Ok(());
    }
    let files = writes.iter().map(|(path, content)| (resolve_links(path), *content)).collect();
    let overlay = Overlay { files, accessed: RefCell::default() };
    let Err(error) = load_settings(directory, &overlay) else { return Ok(()) };

    // The load stops at its first error, which may precede the files that the plan writes.
    let settings_paths = list_settings_files(directory, &overlay).unwrap_or_default();
    let mut accessed = overlay.accessed.into_inner();
    accessed.extend(settings_paths.iter().map(|path| resolve_links(path)));
    let relevant: Vec<_> = writes.iter().filter(|(path, _)| accessed.contains(&resolve_links(path))).collect();
    // Settings that are invalid already must not block a Change that does not touch them.
    if relevant.is_empty() || relevant.iter().any(|(_, content)| matches!(content, PlannedContent::NotStaged)) {
        return Ok(());
    }
    let paths: Vec<_> = relevant.iter().map(|(path, _)| path.display().to_string()).collect();
    Err(error).context(format!("quanty's settings would be invalid after writing {}", paths.join(", ")))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::{PlannedContent::*, *};
    use crate::settings::tests::CA_PEM;

    const WINDOW_WITHOUT_ZONE: &str = "[[window]]\nstart = '02:00'\nend = '03:00'";

    /// The settings are in `root`/etc, and each path of `writes` is relative to `root`.
    fn get_refusal(root: &Path, writes: &[(&str, PlannedContent)]) -> Option<String> {
        let paths: Vec<_> = writes.iter().map(|(path, _)| root.join(path)).collect();
        let writes: Vec<_> = paths.iter().zip(writes).map(|(path, (_, content))| (path.as_path(), *content)).collect();
        check_writes(&root.join("etc"), &writes).err().map(|error| format!("{error:#}"))
    }

    #[test]
    fn a_write_that_invalidates_the_settings_is_refused_by_any_path() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        fs::create_dir_all(root.join("etc/config.d")).unwrap();
        symlink(root.join("etc/config.d"), root.join("directory-link")).unwrap();
        symlink(root.join("target"), root.join("etc/config.d/link.toml")).unwrap();
        for (path, content, expected) in [
            ("etc/config.toml", Text(WINDOW_WITHOUT_ZONE), "time_zone"),
            ("etc/config.d/new.toml", Text(WINDOW_WITHOUT_ZONE), "time_zone"),
            ("directory-link/new.toml", Text(WINDOW_WITHOUT_ZONE), "time_zone"),
            ("target", Text(WINDOW_WITHOUT_ZONE), "time_zone"),
            ("etc/config.toml", Text("source.url = 'file:///a'"), "needs source.trusted_keys"),
            ("etc/config.toml", Text("source.ca_file = '/nonexistent/ca.pem'"), "does not exist"),
            ("etc/config.toml", NotText, "UTF-8"),
            ("etc/config.d/new.toml/file", Text(""), "would be a directory"),
            ("etc/config.d", Text(""), "must be a directory"),
        ] {
            let message = get_refusal(root, &[(path, content)]).expect(path);
            assert!(message.contains(path) && message.contains(expected), "{message}");
        }
        assert_eq!(get_refusal(root, &[("etc/config.d/new.txt", Text(WINDOW_WITHOUT_ZONE))]), None);
        assert_eq!(get_refusal(root, &[("etc/config.toml", NotStaged)]), None);
    }

    #[test]
    fn the_ca_file_is_checked_with_its_planned_content() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let settings = format!("source.ca_file = '{}/ca.pem'", root.display());
        assert_eq!(get_refusal(root, &[("etc/config.toml", Text(&settings)), ("ca.pem", Text(CA_PEM))]), None);
        assert_eq!(get_refusal(root, &[("etc/config.toml", Text(&settings)), ("ca.pem", NotStaged)]), None);

        disk::write(&root.join("etc/config.toml"), settings.as_bytes(), 0o644).unwrap();
        fs::write(root.join("ca.pem"), CA_PEM).unwrap();
        let malformed = "-----BEGIN CERTIFICATE-----\nYWJj\n-----END CERTIFICATE-----\n";
        assert!(get_refusal(root, &[("ca.pem", Text(malformed))]).unwrap().contains("malformed"));
        assert!(get_refusal(root, &[("ca.pem", Text(""))]).unwrap().contains("no PEM certificate"));
    }

    #[test]
    fn invalid_settings_block_neither_their_fix_nor_an_unrelated_write() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        disk::write(&root.join("etc/config.toml"), b"\xff", 0o644).unwrap();
        assert_eq!(get_refusal(root, &[("etc/config.toml", Text("approval = 'required'"))]), None);
        assert_eq!(get_refusal(root, &[("unrelated", Text("a"))]), None);
        assert!(get_refusal(root, &[("etc/config.d/new.toml", Text(""))]).unwrap().contains("config.toml"));
    }
}
