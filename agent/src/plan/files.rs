//! Plans one `[[file]]`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use quanty_api::{FileFormat, FileMode, FileSpec};

use super::{Content, merge, secrets::looks_secret};
use crate::{
    host::{disk, kube::Pod},
    inspect::Facts,
};

const DEFAULT_MODE: u32 = 0o644;
const SECRET_MODE: u32 = 0o600;
/// `PATH_MAX` on Linux, without the terminating NUL.
const MAX_PATH_BYTES: usize = 4095;

pub struct Edit {
    pub path: PathBuf,
    pub content: Content,
    pub mode: Option<u32>,
    pub bytes: u64,
    /// Whether it makes the kubelet start a static pod anew.
    pub restarts_pod: bool,
    /// Whether a preview hides its diff, because not every user can read the old or the new file.
    pub is_private: bool,
    pub note: Option<String>,
}

fn get_resolved_path<'a>(facts: &'a Facts, path: &'a Path) -> &'a Path {
    facts.named.paths.get(path).map_or(path, |path_facts| &path_facts.resolved)
}

/// Refuses two paths that lead to the same file, or of which one is below the other.
pub fn check_overlap(facts: &Facts, specs: &[FileSpec]) -> Result<()> {
    let mut paths: Vec<(&Path, &str)> =
        specs.iter().map(|spec| (get_resolved_path(facts, Path::new(&*spec.path)), &*spec.path)).collect();
    // Paths sort by component, so those below a path follow it directly.
    paths.sort();
    for ((first, first_name), (second, second_name)) in paths.iter().zip(paths.iter().skip(1)) {
        ensure!(first != second, "{first_name} and {second_name} are the same file; make one entry of the two");
        ensure!(
            !second.starts_with(first),
            "{second_name} is below {first_name}, which the Change writes as a file; correct one of the paths"
        );
    }
    Ok(())
}

/// None if the file already is as it should be.
pub fn edit(facts: &Facts, spec: &FileSpec) -> Result<Option<Edit>> {
    let path = Path::new(&*spec.path);
    let is_state = [path, get_resolved_path(facts, path)].iter().any(|path| path.starts_with(&facts.state_dir));
    ensure!(!is_state, "{} is quanty's own", facts.state_dir.display());
    ensure!(
        spec.path.len() <= MAX_PATH_BYTES && path.iter().all(|name| name.len() <= disk::MAX_NAME_BYTES),
        "a path may have at most {MAX_PATH_BYTES} bytes, and each of its names {}; shorten it",
        disk::MAX_NAME_BYTES
    );
    let (present, mode) = (facts.named.files.get(path), spec.mode.as_ref().map(FileMode::bits));
    let before = present.and_then(|file| file.text.as_deref());
    let content = match (&spec.from, spec.merge.as_ref().zip(spec.format())) {
        (Some(source), _) => Content::Download(source.sha256.clone()),
        (_, Some((patch, format))) => {
            ensure!(
                present.is_none() || before.is_some(),
                "it is not UTF-8 text of up to {} MiB, so it cannot be merged",
                merge::MAX_FILE_BYTES >> 20
            );
            if let Some(available_bytes) = facts.named.available_memory_bytes {
                merge::check_memory(before.unwrap_or_default(), available_bytes)?;
            }
            Content::Text(merge::edit(before.unwrap_or_default(), format, patch)?)
        }
        _ => Content::Text(spec.content.clone().unwrap_or_default()),
    };
    let (checksum, bytes, text) = match &content {
        Content::Text(text) => (disk::checksum_of(text), text.len() as u64, Some(text.as_str())),
        Content::Download(sha256) => {
            let staged = facts.named.downloads.get(sha256);
            (
                sha256.to_string(),
                staged.map_or(0, |it| it.bytes),
                staged.map(|it| it.text.as_deref().unwrap_or_default()),
            )
        }
    };
    if present.is_some_and(|file| file.checksum == checksum && mode.is_none_or(|mode| mode == file.mode)) {
        return Ok(None);
    }

    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_manifest = facts.kubelet.static_pod_dir.as_deref() == path.parent() && !is_hidden;
    if let Some(text) = text.filter(|_| is_manifest) {
        check_manifest(facts, path, text).context("the kubelet would load it as a static pod")?;
    }
    let meaning = |text: Option<&str>| merge::parse(text?, FileFormat::Yaml).ok();
    let restarts_pod = is_manifest && (before.is_none() || meaning(before) != meaning(text));

    let is_new_secret = present.is_none() && mode.is_none() && looks_secret(path, text.unwrap_or_default());
    let mode = if is_new_secret { Some(SECRET_MODE) } else { mode };
    let note = if is_new_secret {
        Some(format!("{} looks secret, so it gets mode 0600; set file.mode if another user reads it", spec.path))
    } else if present.is_some_and(|file| mode.is_none() && file.mode & 0o004 != 0)
        && looks_secret(path, text.unwrap_or_default())
    {
        Some(format!("{} looks secret, and keeps a mode that lets every user read it; set file.mode", spec.path))
    } else if present.is_none() && mode.is_none() && text.is_none() {
        Some(format!("{} gets mode 0600 if its download looks secret, and otherwise 0644", spec.path))
    } else {
        None
    };
    let old_mode = present.map_or(DEFAULT_MODE, |file| file.mode);
    let is_world_readable = old_mode & mode.unwrap_or(old_mode) & 0o004 != 0
        && !facts.named.paths.get(path).is_some_and(|path_facts| path_facts.is_in_private_directory);
    // kubeadm gives every manifest mode 0600, and the API server shows its mirror pod anyway.
    let is_private = !is_world_readable && !is_manifest;
    Ok(Some(Edit { path: path.into(), content, mode, bytes, restarts_pod, is_private, note }))
}

/// The kubelet skips a manifest that it cannot use, which stops the pod that ran from it.
fn check_manifest(facts: &Facts, path: &Path, text: &str) -> Result<()> {
    let table = merge::parse(text, FileFormat::Yaml)?;
    let is_pod =
        table.get("kind").is_some_and(|it| it == "Pod") && table.get("apiVersion").is_some_and(|it| it == "v1");
    ensure!(is_pod, "it must have `apiVersion: v1` and `kind: Pod`");
    let pod: Pod = serde_json::from_value(table.into()).ok().context("a field of it has the wrong type")?;
    let is_whole = |it: &crate::host::kube::PodContainer| !it.name.is_empty() && !it.image.is_empty();
    let containers = &pod.spec.containers;
    ensure!(!pod.metadata.name.is_empty(), "it has no metadata.name");
    ensure!(
        !containers.is_empty() && containers.iter().all(is_whole),
        "it needs containers, each with a name and an image"
    );
    match facts.static_pods.iter().find(|it| it.pod.id() == pod.id() && it.manifest != path) {
        Some(other) => {
            bail!("{} describes the same pod; move one of the two out of that directory", other.manifest.display())
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::BTreeMap,
        fs::{self, Permissions},
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;
    use crate::{
        inspect::{FileFacts, inspect_path},
        plan::{
            Step, plan,
            preview::{preview, preview_unmasked},
            tests::{change, facts},
        },
    };

    fn format_entry(path: impl AsRef<Path>, fields: &str) -> String {
        format!("[[file]]\npath = '{}'\n{fields}\n", path.as_ref().display())
    }

    /// The mode in the step that writes the file, and the plan's notes.
    fn plan_mode(facts: &Facts, fields: &str) -> (Option<u32>, String) {
        let plan = plan(facts, &change(&format_entry("/etc/app.conf", fields))).unwrap();
        let Step::PlaceFile { mode, .. } = plan.apply[0].step else { panic!("{:?}", plan.apply) };
        (mode, plan.notes.concat())
    }

    #[test]
    fn only_a_new_secret_without_a_mode_gets_0600() {
        let (mode, notes) = plan_mode(&facts(), "content = 'password=a'");
        assert!(mode == Some(0o600) && notes.contains("/etc/app.conf looks secret"), "{mode:?} {notes}");
        assert_eq!(plan_mode(&facts(), "content = 'level=1'"), (None, String::new()));
        assert_eq!(plan_mode(&facts(), "content = 'password=a'\nmode = '0644'"), (Some(0o644), String::new()));

        let mut existing = facts();
        existing.named.files.insert("/etc/app.conf".into(), FileFacts { mode: 0o644, ..FileFacts::default() });
        let (mode, notes) = plan_mode(&existing, "content = 'password=a'");
        assert!(mode.is_none() && notes.contains("lets every user read it"), "{mode:?} {notes}");
    }

    #[test]
    fn a_secret_download_gets_0600_once_staged() {
        let (mut facts, sha256) = (facts(), "ab".repeat(32));
        let fields = format!("from = {{ url = 'file:///a', sha256 = '{sha256}' }}");
        assert!(plan_mode(&facts, &fields).1.contains("if its download looks secret"));
        let download = FileFacts { text: Some("-----BEGIN PRIVATE KEY-----".into()), ..FileFacts::default() };
        facts.named.downloads.insert(sha256.parse().unwrap(), download);
        assert_eq!(plan_mode(&facts, &fields).0, Some(0o600));
    }

    #[test]
    fn the_diff_of_a_file_that_is_not_world_readable_is_hidden() {
        for (directory_mode, old_mode, new_mode, is_shown) in [
            (0o755, 0o644, "", true),
            (0o755, 0o640, "", false),
            (0o755, 0o644, "mode = '0600'", false),
            (0o755, 0o600, "mode = '0644'", false),
            (0o750, 0o644, "", false),
        ] {
            let (mut facts, directory) = (facts(), tempfile::tempdir_in("/tmp").unwrap());
            let path = directory.path().join("app.conf");
            fs::set_permissions(&directory, Permissions::from_mode(directory_mode)).unwrap();
            facts.named.paths.insert(path.clone(), inspect_path(&path).unwrap());
            facts.named.files.insert(path.clone(), FileFacts { mode: old_mode, ..FileFacts::default() });
            let change = change(&format_entry(&path, &format!("content = \"pin=2\\npsk=hunter2\"\n{new_mode}")));
            let (plan, before) = (plan(&facts, &change).unwrap(), BTreeMap::from([(path, "pin=1".into())]));

            let diff = &preview(&change, &plan, &before).files[0].diff;
            assert_eq!((diff.contains("pin="), diff.contains("--show-secrets")), (is_shown, !is_shown), "{diff}");
            assert!(!diff.contains("hunter2"), "{diff}");
            assert!(preview_unmasked(&change, &plan, &before).files[0].diff.contains("-pin=1\n+pin=2\n+psk=hunter2"));
        }
    }

    #[test]
    fn a_static_pod_manifest_keeps_its_masked_diff() {
        let pod = "{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: a, image: b}]}}";
        let fields = format!("content = \"{pod}\\n# token: hunter2\"\nmode = '0600'");
        let change = change(&format_entry("/etc/kubernetes/manifests/a.yaml", &fields));
        let diff = &preview(&change, &plan(&facts(), &change).unwrap(), &BTreeMap::new()).files[0].diff;
        assert!(diff.contains(pod) && diff.contains("token: (hidden)"), "{diff}");
    }

    #[test]
    fn overlapping_and_overlong_paths_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        symlink(".", directory.path().join("link")).unwrap();
        let plan_files = |names: &[&str]| {
            let (mut facts, mut entries) = (facts(), String::new());
            for path in names.iter().map(|name| directory.path().join(name)) {
                entries += &format_entry(&path, "content = 'x'");
                facts.named.paths.insert(path.clone(), inspect_path(&path).unwrap());
            }
            plan(&facts, &change(&entries)).map_err(|error| format!("{error:#}"))
        };
        let overlong = format!("new/{}", "n".repeat(256));
        for (names, expected) in [
            (&["a/b", "a.conf", "a"][..], "is below"),
            (&["a", "link/a/b/c"], "is below"),
            (&["a", "link/a"], "are the same file"),
            (&[overlong.as_str()], "each of its names 255"),
        ] {
            assert!(plan_files(names).unwrap_err().contains(expected), "{names:?}");
        }
        plan_files(&["a", "ab", "link/b/a"]).unwrap();
    }
}
