//! File changes that are atomic, and durable by the time they return.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    fcntl::{AT_FDCWD, OFlag, RenameFlags, renameat2},
    mount::{MntFlags, umount2},
    sys::statvfs::{FsFlags, statvfs},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use xattr::FileExt;

use super::location::{Directory, LastSymlink, Location};
#[cfg(test)]
use crate::engine::tests::power::{fsync, syncfs};

/// `NAME_MAX` on Linux.
pub const MAX_NAME_BYTES: usize = 255;

#[cfg(not(test))]
fn fsync(file: &File, _: &Path) -> io::Result<()> {
    file.sync_all()
}

#[cfg(not(test))]
fn syncfs(file: &File) -> io::Result<()> {
    Ok(nix::unistd::syncfs(file)?)
}

/// Everything about a file but its content.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: Option<(u32, u32)>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

impl Attributes {
    pub fn with_mode(mode: u32) -> Self {
        Self { mode, owner: None, xattrs: BTreeMap::new() }
    }

    pub fn of(path: &Path) -> Result<Option<Self>> {
        Ok(open_with_attributes(path)?.map(|(_, attributes)| attributes))
    }

    fn read_from(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let mut xattrs = BTreeMap::new();
        // A file system without extended attributes has none to keep.
        for name in file.list_xattr().into_iter().flatten() {
            xattrs.extend(file.get_xattr(&name)?.map(|value| (name.to_string_lossy().into_owned(), value)));
        }
        Ok(Self { mode: metadata.mode() & 0o7777, owner: Some((metadata.uid(), metadata.gid())), xattrs })
    }
}

/// For a `path` that may be below a user's directory: follows only root's symlinks, and fails on a special file.
pub fn open_regular_file(path: &Path) -> Result<Option<File>> {
    Location::resolve(path, LastSymlink::Follow)?.open_regular_file()
}

/// As [`open_regular_file`]. The attributes are those of the opened file, even if `path` is replaced meanwhile.
pub fn open_with_attributes(path: &Path) -> Result<Option<(File, Attributes)>> {
    let Some(file) = open_regular_file(path)? else { return Ok(None) };
    let attributes = Attributes::read_from(&file).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some((file, attributes)))
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if_present(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: &Path) -> Result<Option<String>> {
    if_present(fs::read_to_string(path)).with_context(|| format!("cannot read {}", path.display()))
}

/// The SHA-256 of a file of any size, in hexadecimal.
pub fn checksum(path: &Path) -> Result<Option<String>> {
    let checksum = File::open(path).and_then(compute_checksum);
    if_present(checksum).with_context(|| format!("cannot read {}", path.display()))
}

/// As [`checksum`], through [`open_regular_file`].
pub fn checksum_regular_file(path: &Path) -> Result<Option<String>> {
    let checksum = open_regular_file(path)?.map(compute_checksum).transpose();
    checksum.with_context(|| format!("cannot read {}", path.display()))
}

pub fn compute_checksum(mut content: impl Read) -> io::Result<String> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
    while let length @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    Ok(hex::encode(hash.finalize()))
}

pub fn checksum_of(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = read(path)?.map(|bytes| serde_json::from_slice(&bytes));
    parsed.transpose().with_context(|| format!("{} is damaged", path.display()))
}

/// The entries of a directory, sorted. A missing directory has none.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        if_present(paths).with_context(|| format!("cannot list {}", directory.display()))?.unwrap_or_default();
    paths.sort();
    Ok(paths)
}

/// Everything but directories, at any depth, sorted. It enters no link.
pub fn files_below(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in list(directory)? {
        files.extend(if path.is_dir() && !path.is_symlink() { files_below(&path)? } else { vec![path] });
    }
    Ok(files)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_vec_pretty(value)?, 0o600)
}

/// Replaces a file's content, keeping its attributes. `mode` is for a file that is new.
pub fn write(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    write_as(path, content, &Attributes::of(path)?.unwrap_or(Attributes::with_mode(mode)))
}

pub fn write_as(path: &Path, mut content: impl Read, attributes: &Attributes) -> Result<()> {
    let mut location = Location::resolve(path, LastSymlink::Follow)?;
    location.create_parents(sync_directory)?;
    let (directory, draft) = (&location.directory, get_draft_name(&location.name));
    let mut write_draft = || -> io::Result<()> {
        directory.remove_file(&draft)?;
        let mut file = directory.open_entry(&draft, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        io::copy(&mut content, &mut file)?;
        if let Some((uid, gid)) = attributes.owner {
            fchown(&file, Some(uid), Some(gid))?;
        }
        file.set_permissions(Permissions::from_mode(attributes.mode))?;
        attributes.xattrs.iter().try_for_each(|(name, value)| file.set_xattr(name, value))?;
        fsync(&file, &directory.path.join(&draft))?;
        directory.rename_entry(&draft, &location.name)
    };
    write_draft()
        .inspect_err(|_| drop(directory.remove_file(&draft)))
        .with_context(|| format!("cannot write {}", location.to_path().display()))?;
    sync_directory(directory)
}

/// A write goes through a link, so that the link stays one. But not through a user's, which could lead root anywhere.
pub fn behind_links(path: &Path) -> Result<PathBuf> {
    Ok(Location::resolve(path, LastSymlink::Follow)?.to_path())
}

/// Fails if [`write_as`] could not rename its draft to `path`.
pub fn check_replaceable(path: &Path) -> Result<()> {
    ensure!(
        !Location::resolve(path, LastSymlink::Follow)?.is_mount_point()?,
        "{} is a mount point, so it cannot be replaced atomically; unmount it first",
        path.display()
    );
    Ok(())
}

/// Removes what a write that was cut off has left. One that got as far as its rename is made durable.
pub fn settle_write(path: &Path) -> Result<()> {
    let mut location = Location::resolve(path, LastSymlink::Follow)?;
    location.name = get_draft_name(&location.name);
    remove_file(&location)
}

/// The kubelet and systemd skip a name that starts with a dot. It is fixed, so that an undo finds what a crash left.
fn get_draft_name(name: &OsStr) -> OsString {
    let draft = format!(".{}.quanty-draft", name.display());
    if draft.len() <= MAX_NAME_BYTES {
        return draft.into();
    }
    format!(".{}.quanty-draft", checksum_of(name.as_encoded_bytes())).into()
}

/// Removes anything but a directory. It syncs even if the file is absent: a process that died may have removed it.
pub fn remove_file(location: &Location) -> Result<()> {
    if location.has_parent() {
        let removed = location.directory.remove_file(&location.name);
        removed.with_context(|| format!("cannot remove {}", location.to_path().display()))?;
    }
    sync_directory(&location.directory)
}

/// Leaves anything but an empty directory at `path` alone.
pub fn remove_empty_directory(path: &Path) -> Result<()> {
    let location = Location::resolve(path, LastSymlink::Keep)?;
    if location.remove_empty_directory() { sync_directory(&location.directory) } else { Ok(()) }
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot move {} to {}", from.display(), to.display()))?;
    sync(parent(to))
}

/// Swaps two directories in one step.
pub fn exchange(a: &Path, b: &Path) -> Result<()> {
    let exchanged = renameat2(AT_FDCWD, a, AT_FDCWD, b, RenameFlags::RENAME_EXCHANGE);
    exchanged.with_context(|| format!("cannot put {} in the place of {}", a.display(), b.display()))?;
    sync(parent(b))
}

pub fn make_dir(directory: &Path) -> Result<()> {
    for missing in missing_dirs(directory).iter().rev() {
        fs::create_dir_all(missing).with_context(|| format!("cannot create {}", missing.display()))?;
        sync(parent(missing))?;
    }
    Ok(())
}

/// Makes a directory that only root may enter.
pub fn make_private_dir(directory: &Path) -> Result<()> {
    make_dir(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot protect {}", directory.display()))
}

/// `directory` and those above it that do not exist yet, deepest first.
pub fn missing_dirs(directory: &Path) -> Vec<PathBuf> {
    directory.ancestors().take_while(|ancestor| !ancestor.exists()).map(Path::to_owned).collect()
}

/// Removes a file or a whole tree, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let Ok(metadata) = path.symlink_metadata() else {
        // A process that died may have removed it, and not synced that.
        return path.ancestors().find(|ancestor| ancestor.is_dir()).map_or(Ok(()), sync);
    };
    let removed = if metadata.is_dir() {
        // A container's mounts lead to volumes and to the host's own files.
        unmount_below(path)?;
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    if_present(removed).with_context(|| format!("cannot remove {}", path.display()))?;
    sync(parent(path))
}

fn unmount_below(directory: &Path) -> Result<()> {
    let directory = directory.canonicalize()?;
    let mounts = procfs::process::Process::myself()?.mountinfo().context("cannot list the mounts")?;
    let points = mounts.into_iter().rev().map(|mount| mount.mount_point.to_string_lossy().replace("\\040", " "));
    points.map(PathBuf::from).filter(|point| point.starts_with(&directory)).try_for_each(|point| unmount(&point))
}

/// Detaches what is mounted at `point`, if anything is.
pub fn unmount(point: &Path) -> Result<()> {
    match umount2(point, MntFlags::MNT_DETACH) {
        Ok(()) | Err(nix::Error::EINVAL | nix::Error::ENOENT) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot unmount {}", point.display())),
    }
}

pub fn sync(path: &Path) -> Result<()> {
    sync_opened(File::open(path), path)
}

fn sync_directory(directory: &Directory) -> Result<()> {
    sync_opened(directory.open_entry(".".as_ref(), OFlag::O_RDONLY | OFlag::O_DIRECTORY), &directory.path)
}

fn sync_opened(opened: io::Result<File>, path: &Path) -> Result<()> {
    match opened.and_then(|file| fsync(&file, path)) {
        // Such is the answer of a file system that can never be written, such as squashfs.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        outcome => outcome.with_context(|| format!("cannot sync {}", path.display())),
    }
}

/// Makes everything on the file system of `path` durable, whichever program wrote it.
pub fn sync_file_system(path: &Path) -> Result<()> {
    let synced = File::open(path).and_then(|file| syncfs(&file));
    synced.with_context(|| format!("cannot sync the file system of {}", path.display()))
}

/// The file system that holds a path, or would.
pub struct Volume {
    pub device: u64,
    /// Nothing, where no inode is left.
    pub free_bytes: u64,
    pub is_read_only: bool,
}

pub fn volume(path: &Path) -> Result<Volume> {
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
    let stats = statvfs(existing).with_context(|| format!("cannot measure {}", path.display()))?;
    let has_inodes = stats.files() == 0 || stats.files_available() > 0;
    Ok(Volume {
        device: existing.metadata()?.dev(),
        free_bytes: if has_inodes { stats.blocks_available() * stats.fragment_size() } else { 0 },
        is_read_only: stats.flags().contains(FsFlags::ST_RDONLY),
    })
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{chown, lchown, symlink};

    use nix::unistd::{getegid, geteuid};

    use super::*;

    const NOBODY: u32 = 65534;

    #[test]
    fn a_write_keeps_links_and_attributes() {
        // In the build directory, because a tmpfs has no user extended attributes before Linux 6.6.
        let dir = tempfile::tempdir_in(parent(&std::env::current_exe().unwrap())).unwrap();
        let (real, link) = (dir.path().join("a/b/real"), dir.path().join("link"));
        write(&real, b"old", 0o640).unwrap();
        symlink(&real, &link).unwrap();
        xattr::set(&real, "user.site", b"1").unwrap();
        let (uid, gid) = if geteuid().is_root() { (NOBODY, NOBODY - 1) } else { (geteuid().into(), getegid().into()) };
        chown(&real, Some(uid), Some(gid)).unwrap();

        write(&link, b"new", 0o600).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&real).unwrap(), b"new");
        let metadata = real.metadata().unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.uid(), metadata.gid()), (0o640, uid, gid));
        assert_eq!(xattr::get(&real, "user.site").unwrap(), Some(b"1".into()));
        assert_eq!(list(parent(&real)).unwrap(), [real]);
    }

    /// Empty content that runs a callback when it is read, which is between path resolution and the rename.
    struct OnRead<F>(F);

    impl<F: FnMut()> Read for OnRead<F> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            self.0();
            Ok(0)
        }
    }

    #[test]
    fn a_directory_replaced_with_a_symlink_redirects_no_operation() {
        let dir = tempfile::tempdir().unwrap();
        let [app, moved, other] = ["app", "moved", "other"].map(|name| dir.path().join(name));
        let path = app.join("file");
        write(&path, b"old", 0o644).unwrap();
        write(&other.join("file"), b"other", 0o600).unwrap();
        fs::write(other.join(".file.quanty-draft"), b"draft").unwrap();
        let location = Location::resolve(&path, LastSymlink::Follow).unwrap();

        let replace_directory = || {
            fs::rename(&app, &moved).unwrap();
            symlink(&other, &app).unwrap();
        };
        write_as(&path, b"new".chain(OnRead(replace_directory)), &Attributes::with_mode(0o644)).unwrap();
        assert_eq!(io::read_to_string(location.open_regular_file().unwrap().unwrap()).unwrap(), "new");
        remove_file(&location).unwrap();
        assert!(list(&moved).unwrap().is_empty());

        // Only root can create a symlink that another user owns.
        if geteuid().is_root() {
            lchown(&app, Some(NOBODY), None).unwrap();
            for outcome in [
                write(&path, b"new", 0o644),
                settle_write(&path),
                open_regular_file(&path).map(drop),
                remove_empty_directory(&path),
            ] {
                assert!(outcome.unwrap_err().to_string().contains("a link that root does not own"));
            }
        }
        assert_eq!(fs::read(other.join("file")).unwrap(), b"other");
        assert_eq!(fs::read(other.join(".file.quanty-draft")).unwrap(), b"draft");
    }

    #[test]
    fn a_fifo_is_refused_and_a_path_below_a_file_is_absent() {
        let dir = tempfile::tempdir().unwrap();
        let fifo = dir.path().join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(open_regular_file(&fifo).unwrap_err().to_string().contains("not a regular file"));
        assert_eq!(checksum_regular_file(&fifo.join("a/b")).unwrap(), None);
    }

    #[test]
    fn a_name_of_any_valid_length_is_written() {
        assert_eq!(get_draft_name("a.conf".as_ref()), ".a.conf.quanty-draft");
        for length in [241, 242, 250, MAX_NAME_BYTES] {
            let dir = tempfile::tempdir().unwrap();
            let name = "n".repeat(length);
            let path = dir.path().join(&name);
            write(&path, b"new", 0o644).unwrap();
            fs::write(dir.path().join(get_draft_name(name.as_ref())), b"interrupted").unwrap();
            settle_write(&path).unwrap();
            assert_eq!(list(dir.path()).unwrap(), [path]);
        }
    }
}
