//! Plans `[[image]]`.

use anyhow::{Result, ensure};
use quanty_api::{Change, Image};

use super::{Mark, Plan, Role, Step};
use crate::{inspect::Facts, runtimes::Runtime};

/// Adds the images to the runtime that the node already has.
pub fn add(plan: &mut Plan, facts: &Facts, change: &Change) -> Result<()> {
    for image in &change.images {
        let current = facts.runtime()?;
        let is_there = current.images.iter().any(|had| had.names().any(|name| *name == *image.name));
        if is_there && image.from.is_none() {
            continue;
        }
        let loaded = load(plan, &current.runtime, image)?;
        if is_there {
            plan.irreversible
                .push(format!("{} is already on the node, and the archive's version replaces it", image.name));
        } else {
            let remove = Step::RemoveImage { runtime: current.runtime.clone(), image: image.name.to_string() };
            plan.undo(loaded, Role::Optional, remove);
        }
    }
    Ok(())
}

pub fn load(plan: &mut Plan, runtime: &Runtime, image: &Image) -> Result<Mark> {
    ensure!(
        image.from.is_none() || runtime.import.is_some(),
        "{} comes from an archive, but {runtime} has no way to import one; set runtime.image_import",
        image.name
    );
    let download = image.from.as_ref().map(|source| source.sha256.clone());
    Ok(plan.then(Step::LoadImage { runtime: runtime.clone(), image: image.name.to_string(), download }))
}
