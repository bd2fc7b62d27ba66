//! Downloaded programs: a tar archive, gzipped or not, or one bare executable.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, EntryType};

use super::disk;

const MAX_UNPACKED_BYTES: u64 = 32 << 30;
const MAX_ENTRIES: usize = 100_000;
const MAX_HEADER_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Contents {
    pub bytes: u64,
    /// Each executable by its name. Where two share one, the first wins.
    pub programs: BTreeMap<String, PathBuf>,
}

pub fn starts_with(path: &Path, magic: &[u8]) -> Result<bool> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(BufReader::new(file).fill_buf()?.starts_with(magic))
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    let gzipped = starts_with(path, b"\x1f\x8b")?;
    let file = BufReader::new(File::open(path)?);
    Ok(if gzipped { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Gives only as many bytes as it is allowed. The library reads an entry's name into memory, however long that is.
struct Rationed<'a>(Box<dyn Read>, &'a Cell<u64>);

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.set(self.1.get().checked_sub(length as u64).ok_or(io::ErrorKind::FileTooLarge)?);
        Ok(length)
    }
}

/// Reads a whole archive, and refuses one that could write outside its directory.
pub fn survey(path: &Path) -> Result<Contents> {
    let (mut contents, mut links, ration) = (Contents::default(), BTreeSet::new(), Cell::new(MAX_HEADER_BYTES));
    for (count, entry) in Archive::new(Rationed(open(path)?, &ration)).entries()?.enumerate() {
        let entry = entry.ok().context("it is not a whole tar or tar.gz archive, or has a header of over 64 KiB")?;
        contents.bytes = contents.bytes.saturating_add(entry.size());
        ensure!(
            contents.bytes <= MAX_UNPACKED_BYTES && count < MAX_ENTRIES,
            "it holds more than {} GiB or {MAX_ENTRIES} entries",
            MAX_UNPACKED_BYTES >> 30
        );
        ration.set(entry.size() + MAX_HEADER_BYTES);
        let written = entry.path()?;
        let name = inside(Path::new(""), &written)
            .filter(|name| !written.iter().any(|part| part == "..") && !name.ancestors().any(|it| links.contains(it)))
            .with_context(|| format!("its entry {written:?} leaves the archive's directory"))?;
        let kind = entry.header().entry_type();
        if let Some(target) = entry.link_name()?.filter(|_| kind.is_symlink() || kind.is_hard_link()) {
            let base = if kind.is_symlink() { disk::parent(&name) } else { Path::new("") };
            ensure!(inside(base, &target).is_some(), "its link {name:?} to {target:?} leaves the archive's directory");
        }
        match kind {
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            EntryType::Symlink => drop(links.insert(name.clone())),
            EntryType::Regular | EntryType::Link => {}
            _ => bail!("its entry {name:?} is a device or another special file"),
        }
        if entry.header().mode()? & 0o100 != 0 {
            let program = name.file_name().unwrap_or_default().to_string_lossy().into_owned();
            contents.programs.entry(program).or_insert(name);
        }
    }
    Ok(contents)
}

/// Where `path` leads from `base`, unless that is outside. `..` counts only at the start, where no link can bend it.
fn inside(base: &Path, path: &Path) -> Option<PathBuf> {
    let (mut resolved, mut descended) = (base.to_owned(), false);
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if !descended && resolved.pop() => {}
            Component::Normal(part) => {
                resolved.push(part);
                descended = true;
            }
            _ => return None,
        }
    }
    Some(resolved)
}

/// Like [`survey`], for a download that must provide `program`.
pub fn survey_programs(path: &Path, program: &str) -> Result<()> {
    let is_there = is_executable(path)? || survey(path)?.programs.contains_key(program) || program.contains('/');
    ensure!(is_there, "it has no program named {program}");
    Ok(())
}

fn is_executable(path: &Path) -> Result<bool> {
    starts_with(path, b"\x7fELF")
}

pub fn unpack(path: &Path, into: &Path) -> Result<()> {
    let mut archive = Archive::new(open(path)?);
    // Root runs these files, so nobody else may change them.
    archive.set_mask(0o022);
    archive.unpack(into).with_context(|| format!("cannot unpack into {}", into.display()))
}

/// Installs a download so that each of its programs is in `into/bin`, however the archive is laid out.
pub fn install_programs(path: &Path, program: &str, into: &Path) -> Result<()> {
    let (bin, files) = (into.join("bin"), into.join("archive"));
    disk::remove(&bin)?;
    disk::remove(&files)?;
    disk::make_dir(&bin)?;
    if is_executable(path)? {
        let target = bin.join(Path::new(program).file_name().unwrap_or_default());
        fs::copy(path, &target).with_context(|| format!("cannot write {}", target.display()))?;
        fs::set_permissions(&target, Permissions::from_mode(0o755))?;
    } else {
        let (Contents { bytes, programs }, free) = (survey(path)?, disk::volume(into)?.free_bytes);
        ensure!(bytes < free, "{} needs {bytes} bytes, and its disk has {free} free; make room", into.display());
        unpack(path, &files)?;
        for (name, location) in programs {
            symlink(Path::new("../archive").join(location), bin.join(name))?;
        }
    }
    disk::sync_file_system(into)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes names raw, as a hostile packer would.
    fn archive(dir: &Path, entries: &[(&str, EntryType, &str)]) -> PathBuf {
        let path = dir.join("a.tar.gz");
        let gzip = flate2::write::GzEncoder::new(File::create(&path).unwrap(), Default::default());
        let mut tar = tar::Builder::new(gzip);
        for (name, kind, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o4777);
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, std::io::empty()).unwrap();
        }
        tar.into_inner().unwrap().finish().unwrap();
        path
    }

    #[test]
    fn entries_that_leave_the_directory_are_refused() {
        use EntryType::*;
        let dir = tempfile::tempdir().unwrap();
        for entries in [
            &[("../x", Regular, "")][..],
            &[("/etc/x", Regular, "")],
            &[("a/../../x", Regular, "")],
            &[("a", Symlink, "/etc")],
            &[("a/b", Symlink, "../../etc")],
            &[("a", Link, "../x")],
            &[("a/b", Symlink, ".."), ("a/b/c", Symlink, "..")],
            &[("a/b", Symlink, ".."), ("c", Symlink, "a/b/..")],
        ] {
            let error = survey(&archive(dir.path(), entries)).err().unwrap();
            assert!(error.to_string().contains("leaves the archive's directory"), "{entries:?}: {error}");
        }
        assert!(survey(&archive(dir.path(), &[("null", Char, "")])).is_err());
    }

    #[test]
    fn programs_are_found_in_any_layout_and_only_root_can_change_them() {
        let dir = tempfile::tempdir().unwrap();
        let path = archive(
            dir.path(),
            &[("./v1/sbin/tool", EntryType::Regular, ""), ("v1/alias", EntryType::Symlink, "sbin/tool")],
        );
        assert!(survey_programs(&path, "other").is_err());
        install_programs(&path, "tool", &dir.path().join("to")).unwrap();
        for name in ["tool", "alias"] {
            assert_eq!(dir.path().join("to/bin").join(name).metadata().unwrap().permissions().mode() & 0o7777, 0o755);
        }
    }
}
