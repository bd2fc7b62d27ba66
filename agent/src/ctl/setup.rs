//! Puts quanty's own units in place, and takes quanty off a node.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    engine::{Report, Runner},
    error::PartialFailure,
    host::{
        disk::{self, Attributes},
        program::Program,
        retry,
    },
    journal::{Journal, Record},
    run::Host,
    runtimes::UNIT_DIR,
    settings,
};

macro_rules! units {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../units/", $name)))),*] };
}

const UNITS: [(&str, &str); 5] =
    units!["quanty.service", "quanty.socket", "quanty-http.socket", "quanty-restore.service", "quanty-thaw@.service"];
const PROGRAMS: [&str; 2] = ["quantyd", "quantyctl"];
/// The second is for a node whose /usr is read-only.
const PROGRAM_DIRS: [&str; 2] = ["/usr/local/bin", "/opt/bin"];
const GROUP_FILE: &str = "/etc/sysusers.d/quanty.conf";
const LIMIT: Duration = Duration::from_secs(120);

pub fn is_packaged() -> bool {
    Path::new("/usr/lib/systemd/system/quanty.service").exists()
}

/// What [`install`] has put on this node. A site may have its own copy of a package's unit there too.
pub fn own_files() -> Vec<PathBuf> {
    let unit = disk::read_text(&Path::new(UNIT_DIR).join("quanty.service")).ok().flatten().unwrap_or_default();
    let Some(dir) = PROGRAM_DIRS.iter().find(|dir| unit.contains(&format!("ExecStart={dir}/quantyd"))) else {
        return Vec::new();
    };
    let units = UNITS.map(|(name, _)| Path::new(UNIT_DIR).join(name));
    units.into_iter().chain(PROGRAMS.map(|name| Path::new(dir).join(name))).chain([GROUP_FILE.into()]).collect()
}

async fn run(words: &[&str]) -> Result<()> {
    Program::new(words).run(LIMIT).await.map(drop).with_context(|| format!("run `{}` to see why", words.join(" ")))
}

/// Those beside the one that is running.
pub fn open_programs() -> Result<Vec<File>> {
    let here = std::env::current_exe()?;
    PROGRAMS.iter().map(|name| disk::open(&here.with_file_name(name))).collect()
}

/// Programs in a home directory could be changed by its owner, or be away at boot. So it copies them.
pub async fn install(programs: Vec<File>) -> Result<String> {
    let is_busy = Journal::system().records()?.iter().any(|record| record.state().in_flight());
    ensure!(!is_busy, "quanty is in the middle of a change; wait for it, or run `quantyctl rollback`");
    install_files(programs).await.map_err(|error| PartialFailure::wrap("quanty is partly installed", &error))
}

async fn install_files(programs: Vec<File>) -> Result<String> {
    let mut said = "quanty.service runs, from its package\n".to_owned();
    if !is_packaged() {
        let is_writable = |dir: &&str| disk::volume(Path::new(dir)).is_ok_and(|volume| !volume.is_read_only);
        let dir =
            PROGRAM_DIRS.into_iter().find(is_writable).context("both /usr/local/bin and /opt/bin are read-only")?;
        for (name, program) in PROGRAMS.iter().zip(programs) {
            disk::write_as(&Path::new(dir).join(name), program, &Attributes::with_mode(0o755))?;
        }
        for (name, text) in UNITS {
            let text = text.replace("/usr/bin/quantyd", &format!("{dir}/quantyd"));
            disk::write(&Path::new(UNIT_DIR).join(name), text.as_bytes(), 0o644)?;
        }
        disk::write(Path::new(GROUP_FILE), include_bytes!("../../../units/quanty.sysusers"), 0o644)?;
        said = format!("quanty.service runs, from {dir}\n");
    } else if let own @ [_, ..] = &own_files()[..] {
        run(&["systemctl", "disable", "quanty.service"]).await?;
        own.iter().try_for_each(|path| disk::remove(path))?;
    }
    run(&["systemd-sysusers", "quanty.conf"]).await?;
    run(&["systemctl", "enable", "quanty.service"]).await?;
    run(&["systemctl", "restart", "quanty.service"]).await?;
    disk::sync_file_system(Path::new(UNIT_DIR)).map(|()| said)
}

/// Leaves the node running as it does now.
pub async fn remove() -> Result<String> {
    let journal = Journal::system();
    let is_free = async || journal.try_lock()?.context("quanty is busy with this node; try again");
    let _lock = retry(Duration::from_secs(10), is_free).await?;
    let records = journal.records()?;
    ensure!(!records.iter().any(|it| it.state().in_flight()), "a change is in flight; run `quantyctl rollback`");
    remove_files(&journal, &records).await.map_err(|error| PartialFailure::wrap("quanty is partly removed", &error))
}

async fn remove_files(journal: &Journal, records: &[Record]) -> Result<String> {
    let mut said = String::new();
    for record in records.iter().filter(|record| record.state().undoable()) {
        let plan = match journal.dir(record.name()).plan() {
            Ok(plan) => plan,
            Err(error) => {
                said += &format!("{error:#}; any standby of {} was not stopped\n", record.name());
                continue;
            }
        };
        let host = Host::new(journal, record.name(), &plan);
        for step in plan.leaving() {
            host.run(step, &Report::new(drop)).await?;
        }
    }

    if is_packaged() || !own_files().is_empty() {
        run(&[&["systemctl", "disable", "--now"], &UNITS.map(|(name, _)| name)[..4]].concat()).await?;
    }
    // Only now has the daemon stopped writing there.
    let mut paths = disk::list(&journal.state_dir)?;
    paths.extend(own_files());
    // It may be gone already.
    let _ = run(&["groupdel", "quanty"]).await;
    if paths.extract_if(.., |path| *path == journal.displaced()).count() > 0 {
        said += &format!("{} stays: it has edits that an undo set aside\n", journal.displaced().display());
    }
    paths.extend([Path::new(settings::DIRECTORY).join("token"), journal.run_dir.clone()]);
    paths.iter().try_for_each(|path| disk::remove(path))?;
    for directory in [&journal.state_dir, Path::new(settings::DIRECTORY), disk::parent(Path::new(GROUP_FILE))] {
        // What is left in it is not quanty's.
        let _ = std::fs::remove_dir(directory);
    }
    run(&["systemctl", "daemon-reload"]).await?;
    Ok(said + if is_packaged() { "quanty's state is gone; now remove its package\n" } else { "quanty is gone\n" })
}
