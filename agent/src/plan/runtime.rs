//! Plans `[runtime]`: everything slow first, beside the old runtime, then a short switch.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use quanty_api::{CgroupDriver, Change, RuntimeKind, RuntimeSpec};
use serde_json::json;

use super::{
    Mark, Need, Plan, Proof, Role, Step, Task, drain, health, images,
    in_place::InPlaceUndo,
    kubeadm::{KUBELET_FILES, SOCKET_ANNOTATION},
    kubelet::set_flags,
};
use crate::{
    host::cri::proto::Image,
    inspect::{Facts, RuntimeFacts},
    runtimes::{self, Installation, Runtime, Site},
};

const TEST_POD_FILE: &str = "quanty-proof.yaml";
/// An image takes its compressed size once, and up to about three times that unpacked.
const IMAGE_GROWTH: u64 = 4;

pub fn is_in_place(facts: &Facts, spec: &RuntimeSpec) -> bool {
    let Ok(current) = facts.runtime() else { return false };
    let oci_runtime = |name: &String| facts.programs.get(name).unwrap_or(name).clone();
    let download = |spec: &RuntimeSpec| spec.from.as_ref().map(|source| source.sha256.clone());
    let installed = current.installed.as_ref().map(|installed| &installed.spec);
    current.kind == Some(spec.kind)
        && installed.and_then(download) == download(spec)
        && installed.is_none_or(|it| (&it.command, &it.socket) == (&spec.command, &spec.socket))
        && spec
            .oci_runtime
            .as_ref()
            .is_none_or(|it| Some(oci_runtime(it)) == current.setup.oci_runtime.as_ref().map(oci_runtime))
        && spec.cgroup_driver.is_none_or(|driver| driver == facts.cgroup_driver())
        && spec.data_dir.as_ref().is_none_or(|dir| current.setup.data_dir.as_deref() == Some(dir.as_ref()))
}

struct Swap<'a> {
    facts: &'a Facts,
    change: &'a Change,
    site: Site<'a>,
    old: &'a Runtime,
    new: Installation,
    /// The names of the images worth copying.
    images: Vec<String>,
}

/// How far the apply got decides how much there is to undo.
struct Marks {
    installed: Mark,
    /// From here on, the new runtime may have a trial pod.
    started: Mark,
    cordoned: Mark,
    stopped: Mark,
    switched: Mark,
}

/// `in_place_undo` is that of the sections which the plan has applied so far.
pub fn swap(
    plan: &mut Plan,
    facts: &Facts,
    change: &Change,
    spec: &RuntimeSpec,
    in_place_undo: InPlaceUndo,
) -> Result<()> {
    let kubelet = &facts.kubelet;
    ensure!(kubelet.running, "{} is not running; start it, so that there is a working node to return to", kubelet.unit);
    facts.cluster().context("a kubelet on a new runtime starts no pods without the API server")?;
    let current = facts.runtime()?;

    let site = Site::new(facts, current, &change.name, spec);
    let installed = plan.mark();
    let new = install(plan, &site)?;
    let started = plan.mark();
    refuse_stranded_images(current, &new.runtime, change)?;
    let images = worth_copying(plan, current, &site.data_dir, &facts.state_dir);
    let swap = Swap { facts, change, site, old: &current.runtime, new, images };
    swap.prepare(plan)?;
    let cordoned = drain::add(plan, facts, &change.drain, Some(current.runtime.clone()))?;
    let (stopped, switched) = swap.switch(plan)?;
    swap.undo(plan, &Marks { installed, started, cordoned, stopped, switched }, in_place_undo)?;
    swap.describe(plan)?;

    if let Some(old) = &current.installed {
        plan.commit = old.removal();
        let (unit, data) = (&old.runtime.unit, old.data_dir.display());
        plan.commit_deletes.push(format!("the previous runtime, {unit}, with its images in {data}"));
    }
    Ok(())
}

fn install(plan: &mut Plan, site: &Site) -> Result<Installation> {
    let (new, recipe) = runtimes::design(site)?;
    let serving = &site.old.runtime;
    ensure!(new.runtime.unit != serving.unit, "the node's runtime came from a change of this name; choose another");
    ensure!(
        new.runtime.socket != serving.socket,
        "{serving} already serves {}; choose another socket",
        serving.socket.display()
    );
    plan.needs.extend(
        [&new.home, &new.data_dir, &new.unit_file(), &new.runtime.socket].map(|path| Need::Absent(path.clone())),
    );
    plan.needs.extend(recipe.needs.iter().cloned().map(Need::Program));
    plan.notes.extend(recipe.notes.iter().cloned());

    plan.needs.push(Need::Space(new.home.clone(), 0));
    // First, so that undo knows which directories above it are quanty's.
    plan.write(new.home.join(runtimes::RECORD), serde_json::to_string_pretty(&new)? + "\n", 0o600);
    if let Some(source) = &site.spec.from {
        let program = site.spec.program().to_owned();
        plan.then(Step::InstallPrograms { download: source.sha256.clone(), program, into: new.home.clone() });
    }
    for (path, content) in &recipe.files {
        // Registry settings may hold passwords.
        plan.write(path.clone(), content.clone(), if path.starts_with(&new.home) { 0o600 } else { 0o644 });
    }
    plan.write(new.unit_file(), runtimes::unit(site, &new, &recipe), 0o644);
    plan.then(Step::ReloadUnits);
    plan.then(Step::StartRuntime { runtime: new.runtime.clone(), timeout: site.spec.timeout });
    Ok(new)
}

fn refuse_stranded_images(current: &RuntimeFacts, new: &Runtime, change: &Change) -> Result<()> {
    let is_stranded = |image: &&Image| {
        image.is_side_loaded()
            && current.containers.iter().any(|container| image.is_used_by(container))
            && !image.names().any(|name| change.archive_of(name).is_some())
    };
    let names: Vec<&str> =
        current.images.iter().filter(is_stranded).flat_map(Image::names).map(String::as_str).collect();
    ensure!(
        names.is_empty() || (current.runtime.export.is_some() && new.import.is_some()),
        "{} came from no registry, and cannot be copied from {} to {new}; \
         give kind \"custom\" an image_import, or name an archive of each in [[image]]",
        names.join(", "),
        current.runtime
    );
    Ok(())
}

/// The images in use, and those that came without a registry and so could not be had again.
fn worth_copying(plan: &mut Plan, current: &RuntimeFacts, data_dir: &Path, state_dir: &Path) -> Vec<String> {
    let images = current.images.iter();
    // CRI-O makes up a digest for every tag, so there is no telling where an image came from.
    let may_be_unique = |it: &Image| it.is_side_loaded() || current.kind == Some(RuntimeKind::CriO);
    let images = images.filter(|it| may_be_unique(it) || current.containers.iter().any(|user| it.is_used_by(user)));
    let sizes = images.clone().map(|image| image.size);
    plan.needs.push(Need::Space(data_dir.to_owned(), sizes.clone().sum::<u64>() * IMAGE_GROWTH));
    plan.needs.push(Need::Space(state_dir.to_owned(), sizes.max().unwrap_or(0) * 2));
    let mut names: Vec<String> = images.flat_map(|image| image.names().cloned()).collect();
    names.sort();
    names
}

impl Swap<'_> {
    fn pause_image(&self) -> String {
        self.site.old.setup.pause_image.clone()
    }

    fn load_pause_image(&self, runtime: &Runtime) -> Step {
        let image = self.pause_image();
        Step::LoadImage { runtime: runtime.clone(), download: self.change.archive_of(&image).cloned(), image }
    }

    fn copy_images(&self, from: &Runtime, to: &Runtime) -> Step {
        let except = self.change.images.iter().filter(|image| image.from.is_some()).map(|image| image.name.to_string());
        Step::CopyImages { from: from.clone(), to: to.clone(), also: self.images.clone(), except: except.collect() }
    }

    fn prepare(&self, plan: &mut Plan) -> Result<()> {
        let new = &self.new.runtime;
        plan.then(self.load_pause_image(new));
        plan.then(Step::ProbeRuntime {
            runtime: new.clone(),
            image: self.pause_image(),
            cgroup_driver: self.site.cgroup_driver,
        });
        // These first, since one of them may be what cannot be copied.
        self.change.images.iter().try_for_each(|image| images::load(plan, new, image).map(drop))?;
        plan.then(self.copy_images(self.old, new));
        Ok(())
    }

    /// Whether the old runtime is part of the kubelet's unit, and so runs only while the kubelet is on it.
    fn is_built_in(&self) -> bool {
        self.old.unit == self.facts.kubelet.unit
    }

    fn sweep(&self) -> Step {
        Step::SweepPods {
            spare: (!self.is_built_in()).then(|| self.old.clone()),
            cgroup_root: self.facts.kubelet.cgroup_root.clone(),
            cni_plugin_dirs: self.site.old.setup.cni_plugin_dirs.clone(),
        }
    }

    fn switch(&self, plan: &mut Plan) -> Result<(Mark, Mark)> {
        let (kubelet, new) = (&self.facts.kubelet, &self.new.runtime);
        let stopped = plan.then(Step::StopUnit { unit: kubelet.unit.clone() });
        if self.is_built_in() {
            plan.then(self.sweep());
            plan.then(Step::EndUnit { unit: kubelet.unit.clone() });
        } else {
            plan.then(Step::RemovePods { runtime: self.old.clone() });
        }
        let switched = set_flags(plan, self.facts, self.change, self.kubelet_flags(), Some(&new.unit))?;
        for path in KUBELET_FILES {
            plan.then(Step::ReplaceText { path: path.into(), from: kubelet.endpoint.clone(), to: new.endpoint() });
        }
        for step in self.start_and_prove(new, true) {
            plan.then(step);
        }
        health::add_node_check(plan, self.facts, new.socket.clone());
        plan.run_checks(self.change);
        plan.then_as(Role::Deferrable, annotate(&kubelet.endpoint, &new.endpoint()));
        plan.then_as(Role::Deferrable, Step::Uncordon);
        health::add_dns_check(plan, self.facts);
        // During the drain, the kubelet may have collected images that an undo needs.
        if !self.is_built_in() {
            plan.then_as(Role::Optional, self.copy_images(new, self.old));
        }
        Ok((stopped, switched))
    }

    /// The files come first, since the old runtime, the kubelet or the pod network may not work on the new ones.
    fn undo(&self, plan: &mut Plan, at: &Marks, in_place: InPlaceUndo) -> Result<()> {
        use Role::*;
        let (kubelet, old, new) = (&self.facts.kubelet, self.old, &self.new.runtime);
        // These two also name the runtime, so they stay until the kubelet has stopped.
        let flag_files = BTreeSet::from([kubelet.flags_file(), kubelet.unit_drop_in()]);
        let restores_flags =
            |task: &Task| matches!(&task.step, Step::RestoreFile { path } if flag_files.contains(path));
        let (flag_restores, files): (Vec<Task>, Vec<Task>) = in_place.files.into_iter().partition(restores_flags);
        plan.undo.extend(files);
        plan.undo.extend(in_place.units);
        if !self.is_built_in() {
            plan.undo(
                at.stopped,
                Prerequisite,
                Step::StartRuntime {
                    runtime: old.clone(),
                    timeout: self.site.spec.timeout.max(runtimes::UNDO_PATIENCE),
                },
            );
            plan.undo(at.stopped, Optional, self.load_pause_image(old));
            plan.undo(at.cordoned, Optional, self.copy_images(new, old));
        }
        plan.undo(at.switched, Optional, Step::Cordon);
        if drain::is_wanted(self.facts, &self.change.drain)? {
            let drain = self.change.drain.clone();
            plan.undo(
                at.switched,
                Optional,
                Step::Evacuate { drain, runtime: new.clone(), kubelet: kubelet.unit.clone() },
            );
        }
        plan.undo(at.switched, Required, Step::StopUnit { unit: kubelet.unit.clone() });
        plan.undo(at.started, Optional, Step::RemovePods { runtime: new.clone() });
        plan.undo(at.switched, Required, self.sweep());
        for path in flag_files {
            plan.undo(at.switched, Required, Step::RestoreFile { path });
        }
        plan.undo.extend(flag_restores);
        for path in KUBELET_FILES {
            let back = Step::ReplaceText { path: path.into(), from: new.endpoint(), to: kubelet.endpoint.clone() };
            plan.undo(at.switched, Required, back);
        }
        let mut restart_kubelet = in_place.kubelet;
        if let Some(first) = restart_kubelet.first() {
            restart_kubelet.insert(0, Task { step: Step::ReloadUnits, role: Required, after: first.after });
        }
        for step in self.start_and_prove(old, false) {
            if matches!(step, Step::StartUnit { .. }) {
                plan.undo.append(&mut restart_kubelet);
            }
            plan.undo(at.stopped, Required, step);
        }
        plan.undo.extend(in_place.checks);
        plan.undo(at.switched, Deferrable, annotate(&new.endpoint(), &kubelet.endpoint));
        plan.undo(at.cordoned, Deferrable, Step::Uncordon);

        // The record is put back last, which also removes the directories that were made for it.
        let record = Step::RestoreFile { path: self.new.home.join(runtimes::RECORD) };
        let outside = self.new.other_files.iter().map(|path| Step::RestoreFile { path: path.clone() });
        let removal = self
            .new
            .removal()
            .into_iter()
            .filter(|step| !matches!(step, Step::Remove { path } if self.new.other_files.contains(path)));
        for step in removal.chain(outside).chain([record]) {
            plan.undo(at.installed, Cleanup, step);
        }
        Ok(())
    }

    /// The manifest is in place first, because the kubelet is slow to notice a directory that it did not find at its start.
    fn start_and_prove(&self, runtime: &Runtime, applying: bool) -> Vec<Step> {
        let (kubelet, static_pod_dir) = (&self.facts.kubelet.unit, self.facts.kubelet.static_pod_dir.clone());
        let manifest = static_pod_dir.as_ref().map(|dir| dir.join(TEST_POD_FILE));
        let name = if applying { "quanty-proof" } else { "quanty-undo-proof" };
        let pods = self.facts.cluster().map(|cluster| &cluster.pods[..]).unwrap_or_default();
        let proof = Proof {
            runtime: runtime.clone(),
            kubelet: kubelet.clone(),
            static_pod_dir,
            test_pod: manifest.as_ref().map(|_| format!("kube-system/{name}-{}", self.facts.name)),
            ready_before: pods.iter().filter(|pod| pod.status.is_ready()).map(|pod| pod.id()).collect(),
            needs_api_server: applying,
            // A short limit is meant for the new runtime, and must not make the undo give up on the old one.
            timeout: self.site.spec.timeout.max(if applying { Default::default() } else { runtimes::UNDO_PATIENCE }),
        };
        let write = manifest.clone().map(|path| Step::WriteFile {
            path,
            content: test_pod(name, &self.pause_image()),
            mode: 0o600,
        });
        let start = [Step::ReloadUnits, Step::StartUnit { unit: kubelet.clone() }, Step::Prove(proof)];
        write.into_iter().chain(start).chain(manifest.map(|path| Step::RestoreFile { path })).collect()
    }

    /// Flags beat every configuration file.
    fn kubelet_flags(&self) -> Vec<(String, String)> {
        let (kubelet, endpoint, driver) = (&self.facts.kubelet, self.new.runtime.endpoint(), self.site.cgroup_driver);
        let flags = [
            ("container-runtime-endpoint", endpoint.clone(), true),
            ("image-service-endpoint", endpoint, kubelet.has_image_endpoint),
            // k3s and RKE2 choose a driver only for the runtime that they start.
            ("cgroup-driver", driver.to_string(), kubelet.cgroup_driver != driver || self.is_built_in()),
        ];
        flags.into_iter().filter(|(.., is_needed)| *is_needed).map(|(name, value, _)| (name.into(), value)).collect()
    }

    fn describe(&self, plan: &mut Plan) -> Result<()> {
        let (facts, spec) = (self.facts, self.site.spec);
        plan.interrupts.push(if drain::is_wanted(facts, &self.change.drain)? {
            "DaemonSet and static pods restart in place".into()
        } else if facts.cluster()?.has_one_node {
            "this is the only node, so every pod restarts in place".into()
        } else {
            "the node is not drained, so every pod restarts in place, whatever its disruption budget".into()
        });
        if let Some(owner) = ["kubespray", "eks", "gke"].into_iter().find(|it| *it == facts.kubelet.distribution.name) {
            plan.notes.push(format!(
                "{owner} writes the kubelet's unit again by itself; make the same change in its settings"
            ));
        }
        if facts.is_control_plane() {
            plan.interrupts.push("this node's API server restarts in place".into());
        }
        if self.site.cgroup_driver != facts.cgroup_driver() {
            let driver: CgroupDriver = self.site.cgroup_driver;
            plan.notes.push(format!("the kubelet uses the {driver} cgroup driver, to match the runtime"));
        }
        if let Some(packaged) = facts.programs.get(spec.program()).filter(|_| spec.from.is_some()) {
            let home = self.new.home.display();
            plan.notes.push(format!("the programs in {home} shadow {packaged}: package updates do not reach them"));
        }
        Ok(())
    }
}

fn annotate(from: &str, to: &str) -> Step {
    Step::ReplaceAnnotation { key: SOCKET_ANNOTATION.into(), from: from.into(), to: to.into() }
}

/// The pause image is the one image that every node has, and it does nothing until it is stopped.
fn test_pod(name: &str, image: &str) -> String {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "namespace": "kube-system" },
        "spec": {
            "containers": [{ "name": "proof", "image": image, "imagePullPolicy": "IfNotPresent" }],
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{ "operator": "Exists" }],
        },
    });
    format!("{pod:#}\n")
}
