//! Questions about a stored plan's undo.

use super::{Mark, Plan, Role, Step, Task};
use crate::store::Swap;

impl Plan {
    /// The tasks that an apply needs undone once it has got as far as `reached`. If that is unknown, all of them.
    pub fn select_undo_tasks(&self, reached: Option<Mark>) -> Vec<Task> {
        self.undo.iter().filter(|task| reached.is_none_or(|reached| task.after <= reached)).cloned().collect()
    }

    /// Brings the undo of a plan of format 1 or 2 up to date.
    pub fn migrate_undo(&mut self) {
        let mut first = Vec::new();
        if self
            .undo
            .first()
            .is_some_and(|task| task.role == Role::Prerequisite && matches!(task.step, Step::StartRuntime { .. }))
        {
            // It started the old runtime before it restored the `[[file]]`s, which may be that runtime's.
            let is_placed = |path| {
                self.apply
                    .iter()
                    .any(|task| matches!(&task.step, Step::PlaceFile { path: placed, .. } if placed == path))
            };
            first.extend(
                self.undo
                    .iter()
                    .filter(|task| matches!(&task.step, Step::RestoreFile { path } if is_placed(path)))
                    .cloned(),
            );
            if !first.is_empty() {
                first.push(Task { step: Step::ReloadUnits, role: Role::Required, after: Mark(0) });
            }
        }
        if self.waits_for_pods() {
            first.push(Task { step: Step::MoveTornCniRecords, role: Role::Optional, after: Mark(0) });
        }
        self.undo.splice(..0, first);
    }

    /// Whether a step waits for pods to stop or to start.
    pub(super) fn waits_for_pods(&self) -> bool {
        self.apply.iter().any(|task| {
            matches!(
                task.step,
                Step::Drain { .. }
                    | Step::Prove(_)
                    | Step::ProveKubelet(_)
                    | Step::ProveStaticPods(_)
                    | Step::Store { .. }
            )
        })
    }

    /// Whether it writes records in the cluster that a pending step of an earlier change may write too.
    pub fn updates_cluster_records(&self) -> bool {
        self.hop.is_some() || self.apply.iter().any(|task| matches!(task.step, Step::ReplaceAnnotation { .. }))
    }

    /// Whether it can be undone before or after `other`, with the same result.
    pub fn is_disjoint_from(&self, other: &Self) -> bool {
        let is_in_place = |plan: &Self| {
            plan.hop.is_none()
                && plan.store.is_none()
                && !plan.apply.iter().any(|task| matches!(task.step, Step::Prove(_)))
        };
        let other_paths: Vec<_> = other.apply.iter().flat_map(|task| task.step.edits()).collect();
        let mut paths = self.apply.iter().flat_map(|task| task.step.edits());
        (is_in_place(self) || is_in_place(other)) && !paths.any(|path| other_paths.contains(&path))
    }

    /// Whether this plan, applied after `swap`, has to be undone before it: they write the same manifest.
    pub fn depends_on_store_swap(&self, swap: &Swap) -> bool {
        let manifest = swap.stacked.as_ref().map_or(&swap.api_manifest, |stacked| &stacked.manifest);
        self.store.is_some() || self.apply.iter().any(|task| task.step.edits().contains(manifest))
    }
}

#[cfg(test)]
mod tests;
