//! Planning: a pure function from a node's facts and a Change to steps.

mod credentials;
pub mod drain;
mod files;
mod health;
mod hooks;
mod images;
mod in_place;
pub mod kubeadm;
mod kubelet;
pub mod kubelet_patches;
mod kubelet_types;
mod kubernetes;
mod local_edits;
pub mod merge;
mod orders;
pub mod preview;
mod runtime;
pub mod secrets;
pub mod skew;
mod store;
mod three_way;
mod undo;
pub mod unit_file;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use quanty_api::{Change, DrainMode};
use serde::{Deserialize, Serialize};

pub use self::{
    local_edits::KubeletConfigMerge,
    orders::{CertificateProof, Content, Kubeadm, KubeletProof, NodeCheck, Proof, StaticPodProof},
};
use crate::inspect::Facts;
pub use crate::steps::Step;

/// Everything needed to apply, undo and commit a change, without looking at the Change or the settings again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub node: String,
    pub kubeconfig: PathBuf,
    pub apply: Vec<Task>,
    /// A list of its own, because the way back is not the way there in reverse.
    pub undo: Vec<Task>,
    pub commit: Vec<Step>,
    /// The step inside which the change is decided. After a crash in or after it, recovery may go forwards.
    pub point_of_no_return: Option<Mark>,
    pub store: Option<crate::store::Swap>,
    pub hop: Option<skew::Hop>,
    pub commit_deletes_data: bool,
    /// What `commit` deletes, in words.
    pub commit_deletes: Vec<String>,
    /// What stays worth knowing while the change is applied.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub interrupts: Vec<String>,
    #[serde(skip)]
    pub irreversible: Vec<String>,
    #[serde(skip)]
    pub needs: Vec<Need>,
    /// The `[[file]]` paths that are not, or will not be, readable by all.
    #[serde(skip)]
    pub private_files: BTreeSet<PathBuf>,
    /// Set if the plan goes only as far as this version, on the way to the one asked for.
    #[serde(skip)]
    pub waypoint: Option<quanty_api::Version>,
    /// Set if steps are missing, because they take programs that are not staged yet.
    #[serde(skip)]
    pub needs_staging: bool,
    /// Those that the plan has given the kubelet so far.
    #[serde(skip)]
    kubelet_flags: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    #[serde(flatten)]
    pub step: Step,
    pub role: Role,
    /// In an undo, the task is skipped unless the apply got as far as this.
    pub after: Mark,
}

/// A position in [`Plan::apply`].
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Mark(pub usize);

/// What a failure of a task means.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// An apply is undone. An undo goes on with the rest, and ends stuck.
    Required,
    /// An undo ends stuck at once, because going on would make things worse.
    Prerequisite,
    /// It is noted, and nothing else.
    Optional,
    /// Needs the API server, so the daemon repeats it until it works. Not tried on a node that is stuck.
    Deferrable,
    /// As `Required`, but not tried on a node that is stuck, which may still run on what it would remove.
    Cleanup,
}

/// What must hold on the disk before the first step.
#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    Program(String),
    /// Undo will remove the path, so it must not hold anything of someone else's.
    Absent(PathBuf),
    /// The disk that holds the path can be written, and has this many bytes free.
    Space(PathBuf, u64),
    /// Nothing listens on it.
    Port(u16),
}

impl Plan {
    /// Where the next step of the apply will be.
    fn mark(&self) -> Mark {
        Mark(self.apply.len())
    }

    pub fn then(&mut self, step: Step) -> Mark {
        self.then_as(Role::Required, step)
    }

    pub fn then_as(&mut self, role: Role, step: Step) -> Mark {
        let after = self.mark();
        self.apply.push(Task { step, role, after });
        after
    }

    /// Returns the position of the first.
    fn add_steps(&mut self, steps: impl IntoIterator<Item = Step>) -> Mark {
        let first = self.mark();
        for step in steps {
            self.then(step);
        }
        first
    }

    /// Every task keeps referring to the step that it referred to.
    fn insert_step(&mut self, at: Mark, role: Role, step: Step) {
        let marks = self.apply.iter_mut().chain(&mut self.undo).map(|task| &mut task.after);
        marks.chain(&mut self.point_of_no_return).filter(|mark| **mark >= at).for_each(|mark| mark.0 += 1);
        self.apply.insert(at.0, Task { step, role, after: at });
    }

    pub fn undo(&mut self, after: Mark, role: Role, step: Step) {
        self.undo.push(Task { step, role, after });
    }

    /// What must end when quanty leaves and the change stays: a standby cannot follow without it. No data goes.
    pub fn leaving(&self) -> impl Iterator<Item = &Step> {
        let is_units = |step: &&Step| step.removes().is_none_or(|path| path.starts_with(crate::runtimes::UNIT_DIR));
        self.commit.iter().filter(|_| self.store.is_some()).filter(is_units)
    }

    /// Puts back each file that the steps from `begun` on edit, last first.
    fn restores(&self, Mark(begun): Mark) -> Vec<Task> {
        let (mut seen, mut tasks) = (BTreeSet::new(), Vec::new());
        for task in &self.apply[begun..] {
            let back = |path: &PathBuf| match &task.step {
                Step::ReplaceText { from, to, .. } if !to.is_empty() => {
                    Step::ReplaceText { path: path.clone(), from: to.clone(), to: from.clone() }
                }
                _ => Step::RestoreFile { path: path.clone() },
            };
            let paths = task.step.edits().iter().filter(|path| seen.insert(*path));
            tasks.extend(paths.map(|path| Task { step: back(path), role: Role::Required, after: task.after }));
        }
        tasks.reverse();
        tasks
    }

    fn write(&mut self, path: PathBuf, content: String, mode: u32) -> Mark {
        self.then(Step::WriteFile { path, content, mode })
    }

    fn run_checks(&mut self, change: &Change) {
        for check in &change.checks {
            self.needs.extend(check.command.first().cloned().map(Need::Program));
            self.then(Step::Check(check.clone()));
        }
    }
}

/// Refuses what cannot work. A node that already is as the Change asks gets no steps.
pub fn plan(facts: &Facts, change: &Change) -> Result<Plan> {
    let mut plan = plan_sections(facts, change)?;
    if plan.waits_for_pods() {
        // A power cut may have left pods that can neither stop nor start.
        plan.insert_step(Mark(0), Role::Optional, Step::MoveTornCniRecords);
        plan.undo.insert(0, Task { step: Step::MoveTornCniRecords, role: Role::Optional, after: Mark(0) });
    }
    hooks::add(&mut plan, &facts.hooks);
    Ok(plan)
}

fn plan_sections(facts: &Facts, change: &Change) -> Result<Plan> {
    let mut plan = Plan { node: facts.name.clone(), kubeconfig: facts.kubelet.kubeconfig.clone(), ..Plan::default() };
    refuse_shadowed_manifests(facts, change)?;
    if let Some(spec) = &change.kubernetes {
        kubernetes::upgrade(&mut plan, facts, change, spec)?;
        return Ok(plan);
    }
    if let Some(spec) = change.runtime.as_ref().filter(|spec| !runtime::is_in_place(facts, spec)) {
        let in_place_undo = in_place::add(&mut plan, facts, change)?;
        runtime::swap(&mut plan, facts, change, spec, in_place_undo)?;
        return Ok(plan);
    }
    let mut does_something = false;
    around(&mut plan, facts, change, |plan| {
        let begun = plan.mark();
        change.store.as_ref().map_or(Ok(()), |spec| store::swap(plan, facts, change, spec))?;
        let in_place_undo = in_place::add(plan, facts, change)?;
        plan.undo.extend(in_place_undo.into_tasks());
        does_something = plan.mark() > begun;
        Ok(())
    })?;
    let only_checks = change.runtime.is_none() && !change.changes_in_place() && change.images.is_empty();
    let loads_image = plan.apply.iter().any(|task| matches!(task.step, Step::LoadImage { .. }));
    Ok(if does_something || only_checks || loads_image { plan } else { Plan::default() })
}

/// Of two manifests for one pod, a kubelet that starts may take either.
fn refuse_shadowed_manifests(facts: &Facts, change: &Change) -> Result<()> {
    let restarts_kubelet = change.files.iter().flat_map(|file| &file.restart).any(|unit| **unit == facts.kubelet.unit);
    let has_section = change.runtime.is_some()
        || change.store.is_some()
        || change.kubernetes.is_some()
        || change.credentials.is_some();
    if !(restarts_kubelet || has_section || !change.kubelet.is_empty()) {
        return Ok(());
    }
    for (index, first) in facts.static_pods.iter().enumerate() {
        if let Some(second) = facts.static_pods[index + 1..].iter().find(|it| it.pod.id() == first.pod.id()) {
            let (name, first, second) = (&first.pod.metadata.name, first.manifest.display(), second.manifest.display());
            bail!("the kubelet loads {name} from both {first} and {second}; move the copy out of that directory");
        }
    }
    Ok(())
}

/// Puts the sections that go with anything around a change that leaves the runtime and its containers alone.
fn around(plan: &mut Plan, facts: &Facts, change: &Change, core: impl FnOnce(&mut Plan) -> Result<()>) -> Result<()> {
    images::add(plan, facts, change)?;
    // An image goes last, when nothing uses it any more.
    let images_back = std::mem::take(&mut plan.undo);
    let drains = change.drain.mode == DrainMode::Always;
    let cordoned = drains.then(|| drain::add(plan, facts, &change.drain, None)).transpose()?;
    let begun = plan.mark();
    core(plan)?;
    let has_changed = plan.mark() > begun;
    if has_changed {
        health::add_node_check(plan, facts, facts.kubelet.socket().into());
    }
    plan.run_checks(change);
    if let Some(cordoned) = cordoned {
        plan.then_as(Role::Deferrable, Step::Uncordon);
        plan.undo(cordoned, Role::Deferrable, Step::Uncordon);
    }
    if has_changed {
        health::add_dns_check(plan, facts);
    }
    plan.undo.extend(images_back);
    Ok(())
}

pub fn text(path: &Path) -> String {
    path.display().to_string()
}

pub fn words(words: &[&str]) -> Vec<String> {
    words.iter().copied().map(String::from).collect()
}

#[cfg(test)]
pub mod tests;
