//! Runs the undo of every combination of sections on a model of a node, from every point that its apply can reach.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::{
    host::systemd::Activity,
    inspect::{Facts, health::Baseline},
    plan::{
        Mark, Plan, Role, Step, plan,
        tests::{change, facts},
        words,
    },
};

const KUBELET: &str = "kubelet.service";
const CONTAINERD: &str = "containerd.service";
const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const CHECKPOINT: &str = "/var/lib/kubelet/cpu_manager_state";

/// The keys at the top level come first, so that any subset is one TOML document.
const SECTIONS: [&str; 10] = [
    "runtime = { kind = 'containerd', oci_runtime = '/usr/bin/crun' }",
    "kubelet.cpuManagerPolicy = 'static'",
    "credentials.renew = ['kubelet']",
    "drain.mode = 'always'",
    "[[file]]\npath = '/etc/containerd/config.toml'\ncontent = 'x'",
    "[[file]]\npath = '/etc/containerd/conf.d/a.toml'\ncontent = 'x'\nrestart = ['containerd']",
    "[[file]]\npath = '/etc/cni/net.d/a.conflist'\ncontent = 'x'",
    "[[file]]\npath = '/etc/site.conf'\ncontent = 'x'\nrestart = ['site']",
    "[[file]]\npath = '/etc/default/kubelet'\ncontent = 'x'\nrestart = ['kubelet']",
    "[[image]]\nname = 'localhost/a:1'",
];

fn build_facts() -> Facts {
    let mut facts = facts();
    facts.runtime.as_mut().unwrap().service.spares_children = true;
    facts.named.units = [KUBELET, CONTAINERD, "site.service"].map(|unit| (unit.into(), Activity::Running)).into();
    facts.named.baseline = Some(Baseline::default());
    facts.hooks.before_drain = Some(words(&["true"]));
    facts.hooks.after_proof = Some(words(&["true"]));
    facts
}

/// It takes every new file for one on which nothing works.
#[derive(Default)]
struct Model {
    modified_files: BTreeSet<PathBuf>,
    /// For each running unit: whether it started on a modified file.
    units: BTreeMap<String, bool>,
    has_stale_checkpoint: bool,
    is_cordoned: bool,
}

impl Model {
    fn is_modified_for(&self, unit: &str) -> bool {
        let name = unit.trim_end_matches(".service");
        self.modified_files.iter().any(|path| path.to_string_lossy().contains(name))
    }

    fn execute(&mut self, step: &Step) {
        self.modified_files.extend(step.edits().iter().cloned());
        match step {
            Step::RestoreFile { path } => _ = self.modified_files.remove(path),
            Step::ReplaceText { path, to, .. } if !to.contains("quanty") => _ = self.modified_files.remove(path),
            Step::Remove { path } => {
                self.has_stale_checkpoint &= path != Path::new(CHECKPOINT);
                self.modified_files.retain(|modified| !modified.starts_with(path));
            }
            Step::StopUnit { unit } | Step::EndUnit { unit } => _ = self.units.remove(unit),
            Step::RestartUnit { unit } => _ = self.units.insert(unit.clone(), self.is_modified_for(unit)),
            Step::Cordon | Step::Uncordon => self.is_cordoned = *step == Step::Cordon,
            _ => {}
        }
        if let Some(unit) = get_started_unit(step) {
            let is_modified = self.is_modified_for(unit);
            self.units.entry(unit.clone()).or_insert(is_modified);
        }
    }
}

fn get_started_unit(step: &Step) -> Option<&String> {
    match step {
        Step::StartUnit { unit } | Step::RestartUnit { unit } => Some(unit),
        Step::StartRuntime { runtime, .. } => Some(&runtime.unit),
        _ => None,
    }
}

fn check_undo(plan: &Plan, reached: usize) -> Result<(), String> {
    let mut model = Model {
        units: [KUBELET, CONTAINERD, "site.service"].map(|unit| (unit.into(), false)).into(),
        ..Model::default()
    };
    plan.apply[..=reached].iter().for_each(|task| model.execute(&task.step));
    model.has_stale_checkpoint =
        plan.apply[..=reached].iter().any(|task| task.step.removes().is_some_and(|path| path == Path::new(CHECKPOINT)));
    let placed: Vec<&PathBuf> = plan
        .apply
        .iter()
        .filter(|task| matches!(task.step, Step::PlaceFile { .. }))
        .flat_map(|task| task.step.edits())
        .collect();
    let mut is_uncordoned = false;
    for task in plan.select_undo_tasks(Some(Mark(reached))) {
        let step = &task.step;
        model.execute(step);
        is_uncordoned |= *step == Step::Uncordon;
        if let Some(unit) = get_started_unit(step) {
            if model.units[unit] {
                return Err(format!("`{step}` leaves {unit} on a modified file"));
            } else if unit == KUBELET && model.has_stale_checkpoint {
                return Err(format!("`{step}` comes before the checkpoint is removed"));
            }
        }
        let is_check = matches!(
            step,
            Step::Prove(_) | Step::ProveKubelet(_) | Step::ProveStaticPods(_) | Step::ProveCertificates(_)
        );
        if is_check && placed.iter().any(|path| model.modified_files.contains(*path)) {
            return Err(format!("`{step}` comes before a file is restored"));
        } else if is_uncordoned && (is_check || get_started_unit(step).is_some()) {
            return Err(format!("`{step}` comes after the uncordon"));
        }
    }
    let expected_units = [CONTAINERD, KUBELET, "site.service"].map(|unit| (unit.to_owned(), false));
    if !model.modified_files.is_empty() || model.is_cordoned || model.units != expected_units.into() {
        return Err(format!(
            "it ends with {:?} modified, the units {:?}, cordoned: {}",
            model.modified_files, model.units, model.is_cordoned
        ));
    }
    Ok(())
}

#[test]
fn every_combination_of_sections_is_undone_in_an_order_that_works() {
    let facts = build_facts();
    for mask in 1..1u32 << SECTIONS.len() {
        let sections: Vec<&str> = SECTIONS
            .iter()
            .enumerate()
            .filter(|(index, _)| mask & (1 << index) != 0)
            .map(|(_, section)| *section)
            .collect();
        let text = sections.join("\n") + "\n[[check]]\ncommand = ['true']";
        let plan = plan(&facts, &change(&text)).unwrap_or_else(|error| panic!("{text}\n{error:#}"));
        for reached in 0..plan.apply.len() {
            if let Err(error) = check_undo(&plan, reached) {
                panic!("{error}, after `{}` of:\n{text}", plan.apply[reached].step);
            }
        }
    }
}

#[test]
fn a_released_plan_restores_its_files_before_it_starts_the_old_runtime() {
    let mut plan = plan(&build_facts(), &change(&format!("{}\n{}", SECTIONS[0], SECTIONS[4]))).unwrap();
    // The released order had the files last.
    let prerequisite = plan.undo.iter().position(|task| task.role == Role::Prerequisite).unwrap();
    plan.undo.rotate_left(prerequisite);
    let reached = plan.apply.len() - 1;
    assert!(check_undo(&plan, reached).is_err());

    plan.migrate_undo();
    assert_eq!(plan.undo[0].step, Step::RestoreFile { path: CONTAINERD_CONFIG.into() });
    assert_eq!(check_undo(&plan, reached), Ok(()));
}
