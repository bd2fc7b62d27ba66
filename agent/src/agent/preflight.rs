//! Plans a change for this node, and checks what the plan needs of the disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use quanty_api::{Change, Preview};

use crate::{
    host::{
        disk::{self, Volume},
        etcd::Etcd,
    },
    inspect::{Facts, inspect_for, text_of},
    journal::{Journal, RESERVE_BYTES},
    plan::{
        self, Need, Plan,
        preview::{preview, preview_unmasked},
    },
    stage,
    store::party::{Call, Purpose},
};

const BLOCK_BYTES: u64 = 4096;

async fn facts_for(journal: &Journal, change: &Change) -> Result<Facts> {
    inspect_for(&journal.state_dir, change, &journal.dir(&change.name)).await
}

pub async fn plan(journal: &Journal, change: &Change) -> Result<Plan> {
    rehearse(journal, change, true).await
}

pub async fn rehearse(journal: &Journal, change: &Change, minds_skew: bool) -> Result<Plan> {
    let mut facts = facts_for(journal, change).await?;
    if !minds_skew {
        facts.named.versions = Default::default();
    }
    checked_plan(&facts, change)
}

/// As [`plan`], for a change that is about to begin. Control planes that must go together are ready when it returns.
pub async fn plan_together(journal: &Journal, change: &Change, round: Option<u32>) -> Result<Plan> {
    let mut facts = facts_for(journal, change).await?;
    let mut plan = checked_plan(&facts, change)?;
    let name = &change.name;
    ensure!(
        !plan.needs_staging,
        "the programs of {name} are missing; run `quantyctl discard {name}`, and stage it again"
    );
    let staging_notes = stage::read_notes(&journal.dir(name))?;
    plan.notes.extend(staging_notes.iter().cloned());
    let (Some(swap), Ok(store)) = (plan.store.as_ref().filter(|swap| !swap.party.is_alone()), &mut facts.store) else {
        return Ok(plan);
    };
    let purpose = Purpose::Swap(change.clone().into());
    let call = Call::make(&Etcd::new(&swap.old)?, &swap.party, purpose, round, swap.timeout).await?;
    store.party.round = call.round;
    let mut plan = plan::plan(&facts, change)?;
    plan.notes.extend(staging_notes);
    call.assemble(swap.timeout).await?;
    Ok(plan)
}

fn checked_plan(facts: &Facts, change: &Change) -> Result<Plan> {
    let mut plan = plan::plan(facts, change)?;
    crate::settings::overlay::check_planned_settings(facts, &plan)?;
    // Each file that is replaced takes room twice: for its copy, and in the reserve for putting it back.
    let edited: BTreeSet<&PathBuf> = plan.apply.iter().flat_map(|task| task.step.edits()).collect();
    edited.iter().try_for_each(|path| disk::check_replaceable(path))?;
    let replaced: u64 = edited.iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum();
    let writable: Vec<Need> = edited.into_iter().map(|path| Need::Space(path.clone(), BLOCK_BYTES)).collect();
    plan.needs
        .extend(writable.into_iter().chain([Need::Space(facts.state_dir.clone(), 2 * (RESERVE_BYTES + replaced))]));
    let mut wanted: BTreeMap<u64, u64> = BTreeMap::new();
    for need in &plan.needs {
        match need {
            Need::Program(name) => {
                let path = Path::new(facts.programs.get(name).unwrap_or(name));
                let runs = path.is_absolute()
                    && path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
                ensure!(runs, "{name} is not a program on this node; install it, or correct the Change");
            }
            Need::Absent(path) => {
                disk::behind_links(path)?;
                let shown = path.display();
                ensure!(
                    path.symlink_metadata().is_err(),
                    "{shown} already exists, and an undo would remove it; move it away, or choose another name or path"
                );
                let above = path.ancestors().find_map(|it| it.canonicalize().ok()).unwrap_or_default();
                let is_below =
                    |own: &Path| path.starts_with(own) || above.starts_with(own.canonicalize().unwrap_or(own.into()));
                let is_quantys = [&facts.state_dir, Path::new(crate::settings::DIRECTORY), Path::new("/run/quanty")]
                    .into_iter()
                    .any(is_below);
                ensure!(
                    !is_quantys,
                    "{shown} would be deleted when quanty is removed; choose a path outside its directories"
                );
            }
            Need::Port(port) => {
                let tables = procfs::net::tcp()?.into_iter().chain(procfs::net::tcp6().unwrap_or_default());
                let mut listeners = tables.filter(|socket| socket.state == procfs::net::TcpState::Listen);
                ensure!(
                    !listeners.any(|it| it.local_address.port() == *port),
                    "port {port} is in use; set store.port to the first of three free ones"
                );
            }
            Need::Space(path, bytes) => {
                let Volume { device, free_bytes: free, is_read_only } = disk::volume(path)?;
                ensure!(!is_read_only, "{} is on a read-only file system; choose another path", path.display());
                let total = *wanted.entry(device).and_modify(|total| *total += bytes).or_insert(*bytes);
                ensure!(
                    total <= free,
                    "{} needs {total} bytes, and its disk has {free} free; make room",
                    path.display()
                );
            }
        }
    }
    Ok(plan)
}

pub async fn review(journal: &Journal, change: &Change, show_secrets: bool) -> Result<Preview> {
    let plan = plan(journal, change).await?;
    let read = |path: &PathBuf| Some((path.clone(), text_of(path)?));
    let shown = plan.apply.iter().filter(|task| task.step.text().is_some() || task.step.owns().is_empty());
    let before = shown.flat_map(|task| task.step.edits()).filter_map(read).collect();
    Ok(if show_secrets { preview_unmasked(change, &plan, &before) } else { preview(change, &plan, &before) })
}
