//! Steps that write files and take them back, without losing what someone else wrote since.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use similar::TextMerge;

use super::Host;
use crate::{
    engine::Report,
    host::{
        disk::{self, Attributes},
        location::{LastSymlink, Location, is_untrusted_symlink},
    },
    inspect::{read_bounded_text, text_of},
    journal::saved::{self, Original, Written},
    plan::{Content, Step},
};

/// What the journal has on the files of a change. It is read once, however many there are.
#[derive(Default)]
pub struct Saved(OnceCell<(BTreeMap<PathBuf, Original>, Written)>);

pub fn place(host: &Host, path: &Path, content: &Content, mode: Option<u32>) -> Result<()> {
    let mut attributes = Attributes::of(path)?.unwrap_or(Attributes::with_mode(0o644));
    attributes.mode = mode.unwrap_or(attributes.mode);
    match content {
        Content::Text(text) => disk::write_as(path, text.as_bytes(), &attributes),
        Content::Download(sha256) => disk::write_as(path, disk::open(&host.dir.download(sha256))?, &attributes),
    }
}

pub fn replace_text(path: &Path, from: &str, to: &str) -> Result<()> {
    disk::settle_write(path)?;
    let Some((file, attributes)) = disk::open_with_attributes(path)? else { return Ok(()) };
    let text = io::read_to_string(file).with_context(|| format!("cannot read {}", path.display()))?;
    if text.contains(from) { disk::write_as(path, text.replace(from, to).as_bytes(), &attributes) } else { Ok(()) }
}

pub fn restore(host: &Host, path: &Path, report: &Report) -> Result<()> {
    if host.saved.0.get().is_none() {
        let _ = host.saved.0.set((saved::originals(&host.dir)?, saved::written(&host.dir)?));
    }
    let lost = || format!("the copy of {} is missing from {}", path.display(), host.dir.0.display());
    let (originals, written) = host.saved.0.get().with_context(lost)?;
    let (original, copy) = (originals.get(path).with_context(lost)?, |number: &usize| saved::copy(&host.dir, *number));
    // Whoever may write the directory may have put a link there, or a pipe that would never be read to its end.
    let entry = Location::resolve(path, LastSymlink::Keep)?;
    let metadata = entry.read_metadata()?;
    let is_directory = metadata.as_ref().is_some_and(|metadata| metadata.is_dir());
    let is_symlink = metadata.as_ref().is_some_and(|metadata| metadata.is_symlink());
    if metadata
        .is_some_and(|metadata| is_untrusted_symlink(&metadata) || !(metadata.is_file() || is_directory || is_symlink))
    {
        disk::remove_file(&entry)?;
    }
    disk::settle_write(path)?;
    if is_directory && matches!(original, Original::Absent { .. }) {
        // The step writes only regular files, so this is not its output.
        return Ok(());
    }

    if let Some((mut file, current_attributes)) = disk::open_with_attributes(path)? {
        let current = disk::compute_checksum(&file).with_context(|| format!("cannot read {}", path.display()))?;
        let is_original = match original {
            Original::Copied { number, .. } => disk::checksum(&copy(number))?.with_context(lost)? == current,
            Original::Absent { .. } => false,
        };
        if let (true, Original::Copied { attributes, .. }) = (is_original, original)
            && current_attributes == *attributes
        {
            return Ok(());
        }
        if !is_original && !is_quantys(host, written, path, original, &current) {
            if let Original::Copied { number, attributes, .. } = original
                && let Some(text) = without_quantys_part(host, path, &file, &copy(number))
            {
                report.note(format!("{} was edited after quanty wrote it; that edit stays", path.display()));
                return disk::write_as(path, text.as_bytes(), attributes);
            }
            file.rewind().with_context(|| format!("cannot read {}", path.display()))?;
            displace(host, path, file, &current, report)?;
        }
    }
    match original {
        Original::Copied { number, attributes, .. } => {
            let copy = disk::open(&copy(number))?;
            // The reserve is on one disk only. On another that is full, quanty's version has to go first.
            if disk::volume(path)?.free_bytes < copy.metadata()?.len() && !is_symlink {
                disk::remove_file(&entry)?;
            }
            disk::write_as(path, copy, attributes)
        }
        Original::Absent { missing_dirs } => {
            disk::remove_file(&entry)?;
            // A directory that is not empty has found another use.
            missing_dirs.iter().try_for_each(|directory| disk::remove_empty_directory(directory))
        }
    }
}

fn is_quantys(host: &Host, written: &Written, path: &Path, original: &Original, checksum: &str) -> bool {
    let steps = host.plan.apply.iter().chain(&host.plan.undo).map(|task| &task.step);
    steps.filter(|step| step.edits().iter().any(|it| it == path)).any(|step| match (step, step.text()) {
        (_, Some((_, text))) => disk::checksum_of(text) == checksum,
        (Step::PlaceFile { content: Content::Download(sha256), .. }, _) => **sha256 == *checksum,
        (Step::ReplaceText { from, to, .. }, _) => {
            let Original::Copied { number, .. } = original else { return false };
            let text = disk::read_text(&saved::copy(&host.dir, *number)).ok().flatten();
            text.is_some_and(|text| disk::checksum_of(text.replace(from, to)) == checksum)
        }
        // What another program wrote for quanty is known only once the change is applied.
        _ => written.get(path).is_none_or(|left| left.as_deref().is_none_or(|left| left == checksum)),
    })
}

/// A three-way merge, unless a later edit touches quanty's own lines.
fn without_quantys_part(host: &Host, path: &Path, file: &File, copy: &Path) -> Option<String> {
    let (_, written) = host.plan.apply.iter().filter_map(|task| task.step.text()).rfind(|(it, _)| *it == path)?;
    let (current, original) = (read_bounded_text(file)?, text_of(copy)?);
    let merge = TextMerge::from_lines(written.as_str(), current.as_str(), original.as_str());
    (!merge.is_conflicted()).then(|| merge.to_string())
}

fn displace(host: &Host, path: &Path, file: File, checksum: &str, report: &Report) -> Result<()> {
    let (name, suffix) = (path.file_name().unwrap_or_default().to_string_lossy(), format!(".{checksum:.8}"));
    let name = format!("{}{suffix}", &name[..name.floor_char_boundary(disk::MAX_NAME_BYTES - suffix.len())]);
    let kept = host.journal.displaced().join(name);
    disk::write_as(&kept, file, &Attributes::with_mode(0o600))?;
    report.note(format!("{} was edited after quanty wrote it; that version is now {}", path.display(), kept.display()));
    Ok(())
}
