//! A disk that keeps only what was synced, and a clock of the moments at which a fault can strike.
//!
//! The file code runs for real, in a temporary directory. Its syncs come here, and are noted instead of made.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsString,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Failure,
    Death,
    PowerCut,
}

/// What a process that is struck unwinds with.
pub struct Died(pub Fault);

#[derive(Clone, PartialEq)]
enum Entry {
    Dir(u64),
    File(u64),
    Link(PathBuf),
}

#[derive(Default)]
struct Image {
    dirs: HashMap<u64, BTreeMap<OsString, Entry>>,
    files: HashMap<u64, (Vec<u8>, u32)>,
    /// Keeps each inode's number from being used again.
    pinned: HashMap<u64, File>,
}

impl Image {
    fn pin(&mut self, path: &Path) -> u64 {
        let number = path.metadata().unwrap().ino();
        self.pinned.entry(number).or_insert_with(|| File::open(path).unwrap());
        number
    }

    fn take(&mut self, path: &Path, with_all_below: bool) -> u64 {
        let number = self.pin(path);
        if !path.is_dir() {
            self.files.insert(number, (fs::read(path).unwrap(), path.metadata().unwrap().mode()));
            return number;
        }
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir(path).unwrap().map(Result::unwrap) {
            let (path, kind) = (entry.path(), entry.file_type().unwrap());
            let found = match with_all_below {
                _ if kind.is_symlink() => Entry::Link(path.read_link().unwrap()),
                true => [Entry::File, Entry::Dir][usize::from(kind.is_dir())](self.take(&path, true)),
                false => [Entry::File, Entry::Dir][usize::from(kind.is_dir())](self.pin(&path)),
            };
            entries.insert(entry.file_name(), found);
        }
        self.dirs.insert(number, entries);
        number
    }
}

struct Machine {
    root: PathBuf,
    synced: Image,
    /// What each moment since the process started was.
    moments: Vec<String>,
    faults: Vec<(usize, Fault)>,
    /// The syncs that a broken build would leave out.
    omits: fn(&Path) -> bool,
}

thread_local!(static MACHINE: RefCell<Option<Machine>> = const { RefCell::new(None) });

fn with<T>(work: impl FnOnce(&mut Machine) -> T) -> Option<T> {
    MACHINE.with_borrow_mut(|machine| machine.as_mut().map(work))
}

/// Takes everything below `root` for synced.
pub fn switch_on(root: &Path, omits: fn(&Path) -> bool) {
    let mut synced = Image::default();
    synced.take(root, true);
    MACHINE.set(Some(Machine { root: root.into(), synced, moments: Vec::new(), faults: Vec::new(), omits }));
}

pub fn switch_off() {
    MACHINE.set(None);
}

/// Starts a process, whose moments count from zero. Returns the moments of the one before.
pub fn arm(faults: &[(usize, Fault)]) -> Vec<String> {
    with(|machine| {
        machine.faults = faults.into();
        std::mem::take(&mut machine.moments)
    })
    .unwrap()
}

pub fn moment(what: impl FnOnce() -> String) -> io::Result<()> {
    let fault = with(|machine| {
        machine.moments.push(what());
        machine.faults.iter().find(|(at, _)| at + 1 == machine.moments.len()).map(|(_, fault)| *fault)
    });
    match fault.flatten() {
        None => Ok(()),
        Some(Fault::Failure) => Err(io::Error::other("injected")),
        Some(fault) => std::panic::resume_unwind(Box::new(Died(fault))),
    }
}

pub fn fsync(_: &File, path: &Path) -> io::Result<()> {
    moment(|| format!("sync {}", path.display()))?;
    with(|machine| (!(machine.omits)(path)).then(|| machine.synced.take(path, false)));
    Ok(())
}

pub fn syncfs(_: &File) -> io::Result<()> {
    moment(|| "sync the file system".into())?;
    with(|machine| machine.synced.take(&machine.root, true));
    Ok(())
}

/// Each name and each content that was not synced is kept or lost by itself, which is all that POSIX promises.
pub fn cut(random: &mut fastrand::Rng) {
    let Machine { root, synced, omits, .. } = MACHINE.take().unwrap();
    let mut cached = Image::default();
    let top = cached.take(&root, true);
    fs::remove_dir_all(&root).unwrap();
    let loss = [1.0, 0.5, 0.1][random.usize(..3)];
    rebuild(&root, &Entry::Dir(top), [&synced, &cached], &mut || random.f64() < loss);
    switch_on(&root, omits);
}

fn rebuild(path: &Path, entry: &Entry, [synced, cached]: [&Image; 2], is_lost: &mut impl FnMut() -> bool) {
    match entry {
        Entry::Link(target) => symlink(target, path).unwrap(),
        Entry::File(number) => {
            let kept = cached.files.get(number).filter(|_| !is_lost()).or(synced.files.get(number));
            let (content, mode) = kept.cloned().unwrap_or((Vec::new(), 0o600));
            fs::write(path, content).unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
        Entry::Dir(number) => {
            fs::create_dir(path).unwrap();
            let [old, new] = [synced, cached].map(|image| image.dirs.get(number).cloned().unwrap_or_default());
            for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                if let Some(entry) = if is_lost() { old.get(name) } else { new.get(name) } {
                    rebuild(&path.join(name), entry, [synced, cached], is_lost);
                }
            }
        }
    }
}
