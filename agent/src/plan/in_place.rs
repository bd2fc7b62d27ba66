//! Plans the sections that leave running containers alone: write every file, restart each unit once, and prove.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use quanty_api::{Change, Renewal, Table};

use super::{Mark, Need, Plan, Role, StaticPodProof, Step, Task, credentials, files, kubelet};
use crate::{host::systemd::Activity, inspect::Facts, runtimes::UNDO_PATIENCE};

/// The undo of these sections, in the order in which it runs. A runtime swap puts its own steps between the parts.
#[derive(Default)]
pub struct InPlaceUndo {
    /// Stops the units that the change started, and restores the files.
    pub files: Vec<Task>,
    /// Restarts every unit but the kubelet's.
    pub units: Vec<Task>,
    pub kubelet: Vec<Task>,
    /// Verifies the node, and restarts the pods that use a restored certificate.
    pub checks: Vec<Task>,
}

impl InPlaceUndo {
    pub fn into_tasks(self) -> Vec<Task> {
        [self.files, self.units, self.kubelet, self.checks].concat()
    }
}

/// What the sections of a Change ask for, gathered.
#[derive(Default)]
struct InPlace {
    undo: InPlaceUndo,
    reloads: bool,
    restarts: Vec<String>,
    stale_checkpoints: Vec<PathBuf>,
    manifests: Vec<PathBuf>,
}

pub fn add(plan: &mut Plan, facts: &Facts, change: &Change) -> Result<InPlaceUndo> {
    let (mut work, begun) = (InPlace::default(), plan.mark());
    work.write_files(plan, facts, change)?;
    work.write_kubelet_settings(plan, facts, change)?;
    credentials::renew(plan, facts, change)?;
    if change.renews(Renewal::Kubelet) {
        work.restart(&facts.kubelet.unit);
    }
    let restores = plan.restores(begun);

    let stopped = |unit: &&String| matches!(facts.named.units.get(*unit), Some(Activity::Missing | Activity::Stopped));
    for unit in work.restarts.clone().iter().filter(stopped) {
        // While its unit file is still there.
        work.undo.files.push(Task { step: Step::StopUnit { unit: unit.clone() }, role: Role::Required, after: begun });
    }
    work.undo.files.extend(restores);
    if work.reloads {
        plan.then(Step::ReloadUnits);
        work.undo.files.push(Task { step: Step::ReloadUnits, role: Role::Required, after: begun });
    }
    work.restart_units(plan, facts, change, begun)?;
    work.prove_static_pods(plan, facts, begun)?;
    for step in credentials::take_up(facts, change, false) {
        if let Step::RemoveStaticPods { pods, .. } = &step {
            plan.interrupts
                .push(format!("these static pods restart, to read the new certificates: {}", pods.join(", ")));
        }
        plan.then(step);
    }
    if change.renews(Renewal::ControlPlane) && facts.api_server().is_some() {
        plan.interrupts.push("`kubectl exec` sessions end".into());
    }
    for step in credentials::take_up(facts, change, true) {
        match step {
            Step::StartUnit { .. } => work.add_undo_check(begun, Role::Required, step),
            // The old certificates did not work before either.
            Step::ProveStaticPods(_) | Step::ProveCertificates(_) if facts.cluster.is_err() => {}
            _ => work.add_undo_check(begun, Role::Optional, step),
        }
    }
    Ok(work.undo)
}

impl InPlace {
    fn add_undo_check(&mut self, after: Mark, role: Role, step: Step) {
        self.undo.checks.push(Task { step, role, after });
    }

    fn restart(&mut self, unit: &str) {
        if !self.restarts.iter().any(|it| it == unit) {
            self.restarts.push(unit.into());
        }
    }

    fn write_files(&mut self, plan: &mut Plan, facts: &Facts, change: &Change) -> Result<()> {
        files::check_overlap(facts, &change.files)?;
        for spec in &change.files {
            let Some(edit) = files::edit(facts, spec).with_context(|| format!("cannot write {}", spec.path))? else {
                continue;
            };
            self.reloads |= edit.path.ancestors().any(|dir| dir.ends_with("systemd/system"));
            spec.restart.iter().for_each(|unit| self.restart(unit));
            self.manifests.extend(edit.restarts_pod.then(|| edit.path.clone()));
            plan.notes.extend(edit.note);
            plan.private_files.extend(edit.is_private.then(|| edit.path.clone()));
            plan.needs.push(Need::Space(edit.path.clone(), edit.bytes));
            plan.then(Step::PlaceFile { path: edit.path, content: edit.content, mode: edit.mode });
        }
        let is_described = |unit: &str| {
            let template =
                unit.split_once('@').and_then(|(name, rest)| Some(format!("{name}@.{}", rest.rsplit('.').next()?)));
            change.files.iter().any(|file| Path::new(&*file.path).ends_with(template.as_deref().unwrap_or(unit)))
        };
        for unit in &self.restarts {
            ensure!(
                !["quanty.service", "quanty.socket", "dbus.service"].contains(&&**unit),
                "restarting {unit} would cut the change short; leave it out"
            );
            let exists = facts.named.units.get(unit) != Some(&Activity::Missing) || is_described(unit);
            ensure!(exists, "this node has no {unit} to restart; correct the Change");
        }
        Ok(())
    }

    fn write_kubelet_settings(&mut self, plan: &mut Plan, facts: &Facts, change: &Change) -> Result<()> {
        let Some(settings) = kubelet::settings(facts, &change.kubelet)? else { return Ok(()) };
        // `staticPodURLHeader` may be among them.
        plan.write(settings.file.0, settings.file.1, 0o600);
        if !settings.flags.is_empty() {
            facts.runtime().context("the kubelet's unit cannot be restated while its runtime is unknown")?;
            kubelet::set_flags(plan, facts, change, settings.flags, None)?;
            self.reloads = true;
        }
        if !settings.stale_checkpoints.is_empty() {
            plan.notes
                .push("running containers keep the processors and memory that they had, until they restart".into());
        }
        self.stale_checkpoints = settings.stale_checkpoints;
        self.restart(&facts.kubelet.unit);
        Ok(())
    }

    /// The runtime goes first and the kubelet last, whatever the order in the Change. An undo restarts them however
    /// little was applied, since after a power cut they may have booted on the new files.
    fn restart_units(&mut self, plan: &mut Plan, facts: &Facts, change: &Change, at: Mark) -> Result<()> {
        let (kubelet, current) = (&facts.kubelet.unit, facts.runtime.as_ref().ok());
        let runtime = |unit: &String| current.filter(|it| it.runtime.unit == *unit);
        let mut units = std::mem::take(&mut self.restarts);
        units.sort_by_key(|unit| (unit == kubelet, runtime(unit).is_none()));
        let mut is_disturbed = false;
        for unit in &units {
            let mut steps = Vec::new();
            if unit == kubelet && !self.stale_checkpoints.is_empty() {
                steps.push(Step::StopUnit { unit: unit.clone() });
                steps.extend(self.stale_checkpoints.iter().map(|path| Step::Remove { path: path.clone() }));
            }
            steps.push(Step::RestartUnit { unit: unit.clone() });
            if let Some(current) = runtime(unit) {
                ensure!(
                    current.service.spares_children,
                    "restarting {unit} would end every container; give it KillMode=process"
                );
                steps.push(Step::StartRuntime { runtime: current.runtime.clone(), timeout: UNDO_PATIENCE });
            } else if unit != kubelet {
                steps.push(Step::ProveUnit { unit: unit.clone() });
            }
            if unit == kubelet || runtime(unit).is_some() {
                is_disturbed = true;
                plan.interrupts.push(format!("{unit} restarts, and running containers do not"));
            } else {
                plan.interrupts.push(format!("{unit} restarts"));
            }
            for step in steps {
                plan.then(step.clone());
                let role = match facts.named.units.get(unit) {
                    Some(Activity::Missing | Activity::Stopped) => continue,
                    // It did not work before either.
                    Some(Activity::Troubled) => Role::Optional,
                    _ => Role::Required,
                };
                let part = if unit == kubelet { &mut self.undo.kubelet } else { &mut self.undo.units };
                part.push(Task { step, role, after: at });
            }
        }
        if is_disturbed && (facts.kubelet.running || units.contains(kubelet)) {
            plan.then(kubelet::proof(facts, &change.kubelet, false));
            if facts.kubelet.running && current.is_some() {
                self.add_undo_check(at, Role::Required, kubelet::proof(facts, &Table::new(), true));
            }
        }
        Ok(())
    }

    fn prove_static_pods(&mut self, plan: &mut Plan, facts: &Facts, begun: Mark) -> Result<()> {
        if self.manifests.is_empty() {
            return Ok(());
        }
        let current = facts.runtime().context("a static pod cannot be proved without the runtime")?;
        ensure!(
            facts.kubelet.running,
            "{} is not running, so no static pod would be proved; start it",
            facts.kubelet.unit
        );
        let edited = facts.static_pods.iter().filter(|it| self.manifests.contains(&it.manifest));
        let running = |id: String| current.running_pods().filter(move |sandbox| sandbox.pod() == id);
        let ran: Vec<_> = edited.filter(|it| running(it.id(&facts.name)).next().is_some()).collect();
        plan.interrupts.extend(ran.iter().map(|it| format!("the static pod {} restarts", it.id(&facts.name))));
        let replaced = ran.iter().flat_map(|it| running(it.id(&facts.name))).map(|sandbox| sandbox.uid().into());
        let proof = StaticPodProof {
            socket: current.runtime.socket.clone(),
            manifests: self.manifests.clone(),
            replaced: Some(replaced.collect()),
            is_undo: false,
            fails_on_exit: true,
        };
        plan.then(Step::ProveStaticPods(proof.clone()));
        let manifests: Vec<_> =
            ran.iter().filter(|pod| facts.was_healthy(pod)).map(|pod| pod.manifest.clone()).collect();
        if !manifests.is_empty() {
            self.add_undo_check(
                begun,
                Role::Required,
                Step::ProveStaticPods(StaticPodProof { manifests, is_undo: true, fails_on_exit: false, ..proof }),
            );
        }
        Ok(())
    }
}
