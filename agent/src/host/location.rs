//! Resolves a path to an open directory and a name in it.
//!
//! A user who can write a directory above a file can replace any component of its path with a symlink at any time.
//! So each component is opened once, with `O_NOFOLLOW`, and every later operation is relative to that handle.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag, openat, readlinkat, renameat},
    sys::stat::{Mode, mkdirat},
    unistd::{UnlinkatFlags, geteuid, unlinkat},
};

const MAX_SYMLINKS: usize = 40;

/// What to do if the last component of a path is a symlink.
#[derive(Clone, Copy, PartialEq)]
pub enum LastSymlink {
    Follow,
    Keep,
}

/// A directory that stays the same one, whatever happens to its path.
pub struct Directory {
    handle: File,
    /// Where it was when it was opened.
    pub path: PathBuf,
}

/// Where a file is, or would be created.
pub struct Location {
    /// The deepest directory above the file that exists.
    pub directory: Directory,
    /// The components between `directory` and `name` that are not directories.
    missing_directories: Vec<OsString>,
    pub name: OsString,
    /// Whether a directory above the file denies search permission to other users.
    pub is_in_private_directory: bool,
}

/// Symlinks of root, and of the user that quanty runs as, are followed.
pub fn is_untrusted_symlink(metadata: &Metadata) -> bool {
    metadata.is_symlink() && ![0, geteuid().as_raw()].contains(&metadata.uid())
}

impl Directory {
    fn open_root() -> io::Result<Self> {
        let handle = openat(AT_FDCWD, "/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
        Ok(Self { handle: handle.into(), path: "/".into() })
    }

    /// Never follows a symlink. With `O_CREAT`, the file gets mode 0600.
    pub fn open_entry(&self, name: &OsStr, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(openat(&self.handle, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    /// An `O_PATH` handle of the entry itself, whatever its type.
    fn find_entry(&self, name: &OsStr) -> io::Result<Option<File>> {
        match self.open_entry(name, OFlag::O_PATH) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Succeeds if there is no such entry, also on a read-only file system.
    pub fn remove_file(&self, name: &OsStr) -> io::Result<()> {
        if self.find_entry(name)?.is_some() {
            unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir)?;
        }
        Ok(())
    }

    pub fn rename_entry(&self, from: &OsStr, to: &OsStr) -> io::Result<()> {
        Ok(renameat(&self.handle, from, &self.handle, to)?)
    }
}

/// The components of `path` as a stack, with the first on top.
fn stack_components(path: &Path) -> impl Iterator<Item = OsString> {
    let is_name = |component: &Component| matches!(component, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(is_name).map(|component| component.as_os_str().to_owned())
}

impl Location {
    /// Fails on a symlink that root does not own. The file and the directories above it need not exist.
    pub fn resolve(path: &Path, last_symlink: LastSymlink) -> Result<Self> {
        let describe_failure = || format!("cannot resolve {}", path.display());
        let absolute_path = std::path::absolute(path).with_context(describe_failure)?;
        let mut pending: Vec<OsString> = stack_components(&absolute_path).collect();
        let root = Directory::open_root().with_context(describe_failure)?;
        let (mut directories, mut missing_directories) = (Vec::<Directory>::new(), Vec::new());
        let mut symlink_count = 0;
        let name = loop {
            let name = pending.pop().with_context(|| format!("{} does not name a file", path.display()))?;
            if name == ".." {
                if missing_directories.pop().is_none() {
                    directories.pop();
                }
                continue;
            }
            let is_last = pending.is_empty();
            let directory = directories.last().unwrap_or(&root);
            let entry_path = directory.path.join(&name);
            let entry = if missing_directories.is_empty() { directory.find_entry(&name) } else { Ok(None) };
            let entry = entry.with_context(describe_failure)?;
            let metadata = entry.as_ref().map(File::metadata).transpose().with_context(describe_failure)?;
            match entry.zip(metadata) {
                Some((handle, metadata))
                    if metadata.is_symlink() && (!is_last || last_symlink == LastSymlink::Follow) =>
                {
                    let shown = entry_path.display();
                    ensure!(
                        !is_untrusted_symlink(&metadata),
                        "{shown} is a link that root does not own; name its target instead"
                    );
                    symlink_count += 1;
                    ensure!(symlink_count <= MAX_SYMLINKS, "{shown} is a link to itself; remove it");
                    // The empty name reads the very symlink whose owner was checked.
                    let target = PathBuf::from(readlinkat(&handle, "").with_context(describe_failure)?);
                    if target.is_absolute() {
                        directories.clear();
                    }
                    pending.extend(stack_components(&target));
                }
                _ if is_last => break name,
                Some((handle, metadata)) if metadata.is_dir() => {
                    directories.push(Directory { handle, path: entry_path })
                }
                _ => missing_directories.push(name),
            }
        };
        let mut is_in_private_directory = false;
        for directory in &directories {
            is_in_private_directory |= directory.handle.metadata().with_context(describe_failure)?.mode() & 0o001 == 0;
        }
        Ok(Self { directory: directories.pop().unwrap_or(root), missing_directories, name, is_in_private_directory })
    }

    /// The path without symlinks.
    pub fn to_path(&self) -> PathBuf {
        let mut path = self.directory.path.clone();
        path.extend(&self.missing_directories);
        path.join(&self.name)
    }

    pub fn has_parent(&self) -> bool {
        self.missing_directories.is_empty()
    }

    /// Calls `sync_directory` on each directory that gains an entry.
    pub fn create_parents(&mut self, sync_directory: impl Fn(&Directory) -> Result<()>) -> Result<()> {
        for name in std::mem::take(&mut self.missing_directories) {
            let path = self.directory.path.join(&name);
            let created = match mkdirat(&self.directory.handle, name.as_os_str(), Mode::from_bits_truncate(0o777)) {
                Ok(()) | Err(Errno::EEXIST) => self.directory.open_entry(&name, OFlag::O_PATH | OFlag::O_DIRECTORY),
                Err(error) => Err(error.into()),
            };
            let handle = created.with_context(|| format!("cannot create {}", path.display()))?;
            sync_directory(&self.directory)?;
            self.directory = Directory { handle, path };
        }
        Ok(())
    }

    fn find_entry(&self) -> io::Result<Option<File>> {
        if self.has_parent() { self.directory.find_entry(&self.name) } else { Ok(None) }
    }

    /// Of the entry itself, if it is a symlink.
    pub fn read_metadata(&self) -> Result<Option<Metadata>> {
        let metadata = self.find_entry().and_then(|entry| entry.as_ref().map(File::metadata).transpose());
        metadata.with_context(|| format!("cannot read {}", self.to_path().display()))
    }

    /// Fails on anything but a regular file, and does not block on a FIFO.
    pub fn open_regular_file(&self) -> Result<Option<File>> {
        let Some(metadata) = self.read_metadata()? else { return Ok(None) };
        let path = self.to_path();
        ensure!(metadata.is_file(), "{} is not a regular file", path.display());
        let opened = self.directory.open_entry(&self.name, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY);
        let file = opened.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(file.metadata()?.is_file(), "{} was replaced with a special file while it was opened", path.display());
        Ok(Some(file))
    }

    /// Returns false if the entry is anything but an empty directory that can be removed.
    pub fn remove_empty_directory(&self) -> bool {
        self.has_parent() && unlinkat(&self.directory.handle, self.name.as_os_str(), UnlinkatFlags::RemoveDir).is_ok()
    }

    /// Compares mount ids, because a bind mount has the device number of its source.
    pub fn is_mount_point(&self) -> Result<bool> {
        let read_mount_id = |handle: &File| -> io::Result<Option<String>> {
            let fdinfo = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
            Ok(fdinfo.lines().find(|line| line.starts_with("mnt_id:")).map(String::from))
        };
        let compare_ids = || match self.find_entry()? {
            Some(entry) => Ok(read_mount_id(&entry)? != read_mount_id(&self.directory.handle)?),
            None => io::Result::Ok(false),
        };
        compare_ids().with_context(|| format!("cannot read the mount id of {}", self.to_path().display()))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::Permissions,
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;

    #[test]
    fn trusted_symlinks_and_missing_directories_resolve() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("../a/b", root.join("a/relative")).unwrap();
        symlink(root.join("a/relative/../file"), root.join("absolute")).unwrap();
        symlink("cycle", root.join("cycle")).unwrap();
        let resolve = |path: &str, last| Location::resolve(&root.join(path), last).map(|found| found.to_path());

        assert_eq!(resolve("a/relative/new/file", LastSymlink::Keep).unwrap(), root.join("a/b/new/file"));
        assert_eq!(resolve("absolute", LastSymlink::Follow).unwrap(), root.join("a/file"));
        assert_eq!(resolve("absolute", LastSymlink::Keep).unwrap(), root.join("absolute"));
        assert!(resolve("cycle", LastSymlink::Follow).unwrap_err().to_string().contains("link to itself"));
    }

    #[test]
    fn a_private_ancestor_is_detected() {
        let temporary = tempfile::tempdir_in("/tmp").unwrap();
        fs::create_dir(temporary.path().join("a")).unwrap();
        fs::set_permissions(temporary.path().join("a"), Permissions::from_mode(0o755)).unwrap();
        for (mode, expected) in [(0o755, false), (0o711, false), (0o750, true)] {
            fs::set_permissions(temporary.path(), Permissions::from_mode(mode)).unwrap();
            let location = Location::resolve(&temporary.path().join("a/new/file"), LastSymlink::Follow).unwrap();
            assert_eq!(location.is_in_private_directory, expected, "{mode:o}");
        }
    }
}
