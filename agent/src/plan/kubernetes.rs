//! Plans one hop of `[kubernetes]`.
//!
//! `kubeadm upgrade` restarts each component in turn, and a kubelet of a new minor then restarts them all again. Here,
//! the manifests and the kubelet change together, so that they restart once. kubeadm does the rest afterwards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use quanty_api::{Change, DrainMode, KubernetesSpec, Table, Version};

use super::{
    Content, KubeletConfigMerge, Mark, Need, Plan, Role, StaticPodProof, Step, credentials, drain, health, images,
    kubeadm, kubelet, local_edits, skew, text,
};
use crate::{
    distribution::KubeletHost,
    host::process::flag,
    inspect::{self, Facts, StaticPod},
    releases::{Release, present_version},
    runtimes::{Runtime, UNDO_PATIENCE},
    store::{KUBEADM_CONFIG, snapshot::Snapshot},
};

/// No program of a release is larger.
const PROGRAM_BYTES: u64 = 128 << 20;

struct Hop<'a> {
    facts: &'a Facts,
    change: &'a Change,
    spec: &'a KubernetesSpec,
    runtime: &'a Runtime,
    from: Version,
    release: &'a Release,
    /// Where kubeadm runs it on this node.
    api_server: Option<&'a StaticPod>,
}

pub fn upgrade(plan: &mut Plan, facts: &Facts, change: &Change, spec: &KubernetesSpec) -> Result<()> {
    let [release, later @ ..] = &facts.named.releases[..] else { return Ok(()) };
    let (is_control_plane, others) = (facts.is_control_plane(), &facts.named.versions);
    skew::check(&spec.version, is_control_plane, others)?;
    ensure!(
        facts.kubelet.running,
        "{} is not running; start it, so that there is a working node to return to",
        facts.kubelet.unit
    );
    let program = facts.kubelet.service.command.first().map_or("", String::as_str);
    let is_replaceable =
        release.programs.keys().any(|name| program.ends_with(&format!("/{name}"))) && facts.kubelet.version.is_some();
    ensure!(
        is_replaceable,
        "{} runs {program}, which a release does not replace; have it run the program itself",
        facts.kubelet.unit
    );
    let accepts_v1 = facts.kubelet.config.get("failCgroupV1").is_some_and(|it| it == false);
    ensure!(
        spec.version.minor() < 35 || facts.cgroup_version == 2 || accepts_v1,
        "from 1.35, the kubelet refuses cgroup v1; boot with v2, or set failCgroupV1 = false"
    );

    let unheld = facts.named.upgrade.unheld_packages.rpm.join(" ");
    ensure!(
        unheld.is_empty(),
        "the next update of the packages {unheld} would replace the new programs with old ones; \
         add `exclude={unheld}` to their repository in /etc/yum.repos.d, or lock their versions"
    );

    let api_server = facts.api_server().filter(|_| release.programs.contains_key("kubeadm"));
    let hop = Hop {
        facts,
        change,
        spec,
        runtime: &facts.runtime()?.runtime,
        from: present_version(facts)?,
        release,
        api_server,
    };
    hop.add(plan)?;
    if !later.is_empty() {
        plan.waypoint = Some(release.version.clone());
        let later: Vec<String> = later.iter().map(|it| it.version.to_string()).collect();
        plan.interrupts
            .push(format!("all of this happens again for {}, each as a change of its own", later.join(" and ")));
    }
    Ok(())
}

impl Hop<'_> {
    fn is_minor(&self) -> bool {
        self.facts.kubelet.version.iter().chain([&self.from]).any(|it| it.minor() != self.release.version.minor())
    }

    /// In the place of the old program, unless that cannot be written.
    fn path_of(&self, name: &str) -> PathBuf {
        let present = self.facts.program(name).filter(|_| !self.facts.named.read_only.contains(name));
        present.map_or_else(|| self.facts.install_dir.join("bin").join(name), PathBuf::from)
    }

    fn add(&self, plan: &mut Plan) -> Result<()> {
        use Role::*;
        let (facts, drain, unit) = (self.facts, &self.change.drain, &self.facts.kubelet.unit);
        images::add(plan, facts, self.change)?;
        let images_back = std::mem::take(&mut plan.undo);
        for image in &self.release.images {
            plan.then(self.load(image));
        }
        let drains = (self.is_minor() || drain.mode == DrainMode::Always) && drain::is_wanted(facts, drain)?;
        let cordoned = drains.then(|| drain::add(plan, facts, drain, None)).transpose()?;
        let snapshot = self.take_snapshot(plan)?;
        let packages = facts.named.upgrade.unheld_packages.deb.clone();
        let held = (!packages.is_empty())
            .then(|| plan.then(Step::SetPackageHold { packages: packages.clone(), is_held: true }));

        let begun = plan.mark();
        self.place_programs(plan, |name| name.starts_with("kube") && name != "kubelet");
        let kubeadm = text(&self.path_of("kubeadm"));
        let is_first = self.api_server.is_some()
            && facts.named.cluster_configuration["kubernetesVersion"] != *self.release.version.to_string();
        let record = Step::Kubeadm(kubeadm::upgrade(facts, self.spec, &self.release.version, is_first, &kubeadm));
        let record: Vec<Step> = [record].into_iter().chain(self.keep_kubelet_edits(plan)?).collect();
        if self.renews_certificates() {
            // As `kubeadm upgrade` does, on which many sites rely.
            for call in kubeadm::renew(facts, &self.release.version, &kubeadm)? {
                plan.then(Step::Kubeadm(call));
            }
        } else if self.api_server.is_none() && self.release.programs.contains_key("kubeadm") {
            plan.add_steps(record.clone());
        }
        let stopped = self.switch(plan)?;
        let mut node_check = health::build_node_check(plan, facts, self.runtime.socket.clone());
        if let Some(check) = &mut node_check {
            // kubeadm reads each API server's version from its mirror pod, and fails while the kubelet replaces that.
            check.mirror_pod_image = self.find_planned_api_server_image(plan);
        }
        plan.add_steps(node_check.clone().map(Step::VerifyNode));
        plan.run_checks(self.change);
        let recorded = self.api_server.map(|_| plan.add_steps(record));
        if recorded.is_some() {
            plan.then(Step::RestartUnit { unit: unit.clone() });
            plan.then(kubelet::proof(facts, &Table::new(), false));
        }
        if drains {
            plan.then_as(Deferrable, Step::Uncordon);
            plan.undo(stopped, Optional, Step::Cordon);
            plan.undo(
                stopped,
                Optional,
                Step::Evacuate { drain: drain.clone(), runtime: self.runtime.clone(), kubelet: unit.clone() },
            );
        }

        if recorded.is_some() {
            plan.then(Step::VerifyAddons(facts.named.upgrade.addons.clone()));
            plan.add_steps(node_check.map(Step::VerifyNode));
        }
        health::add_dns_check(plan, facts);

        if self.runtime.unit != *unit {
            plan.undo(stopped, Required, Step::StartRuntime { runtime: self.runtime.clone(), timeout: UNDO_PATIENCE });
        }
        for container in self.restarted().iter().flat_map(|it| &it.pod.spec.containers) {
            plan.undo(stopped, Optional, self.load(&container.image));
        }
        // On a worker, kubeadm writes the kubelet's files first, and after a power cut it may have booted on them.
        let disturbed = if self.api_server.is_some() { stopped } else { begun };
        plan.undo(disturbed, Required, Step::StopUnit { unit: unit.clone() });
        plan.undo.extend(plan.restores(begun));
        // With the old kubelet and the old etcd, since the new ones may be what is broken.
        let writers = kubeadm::COMPONENTS.iter().filter_map(|name| facts.static_pod(name)).map(|it| it.id(&facts.name));
        let (socket, writers) = (self.runtime.socket.clone(), writers.collect());
        let restore =
            snapshot.clone().map(|snapshot| Step::RestoreStore { snapshot, kubelet: unit.clone(), socket, writers });
        for step in self.restart(true, restore) {
            plan.undo(disturbed, Required, step);
        }
        // The old `kubeadm upgrade` would do this too, but would write the manifests again.
        if let Some(recorded) = recorded {
            if is_first {
                let [from, to] =
                    [&self.release.version, &self.from].map(|version| format!("kubernetesVersion: {version}"));
                plan.undo(recorded, Deferrable, Step::ReplaceInObject { object: KUBEADM_CONFIG.into(), from, to });
            }
            plan.undo(recorded, Deferrable, Step::RestoreAddons { fields: facts.named.upgrade.addons.fields.clone() });
        }
        if self.release.programs.contains_key("kubeadm") && self.from.minor() < 34 {
            // kubeadm 1.34 removes it, and an older one cannot do without.
            let (key, to) = (kubeadm::SOCKET_ANNOTATION.into(), facts.kubelet.endpoint.clone());
            plan.undo(begun, Deferrable, Step::ReplaceAnnotation { key, from: String::new(), to });
        }
        if let Some(cordoned) = cordoned {
            plan.undo(cordoned, Deferrable, Step::Uncordon);
        }
        if let Some(held) = held {
            plan.undo(held, Optional, Step::SetPackageHold { packages, is_held: false });
        }
        plan.undo.extend(images_back);
        self.describe(plan, drains, snapshot.is_some());
        Ok(())
    }

    /// A patch may name another image than the release's.
    fn find_planned_api_server_image(&self, plan: &Plan) -> Option<String> {
        let manifest = &self.api_server?.manifest;
        let (_, text) = plan.apply.iter().filter_map(|task| task.step.text()).find(|(path, _)| *path == manifest)?;
        let pod = super::merge::parse(text, quanty_api::FileFormat::Yaml).ok()?;
        pod.get("spec")?["containers"][0]["image"].as_str().map(String::from)
    }

    fn load(&self, image: &str) -> Step {
        Step::LoadImage {
            runtime: self.runtime.clone(),
            image: image.into(),
            download: self.change.archive_of(image).cloned(),
        }
    }

    /// Every hop of a control plane takes one. Returns it if a rollback can restore it: for a lone control plane's minor.
    fn take_snapshot(&self, plan: &mut Plan) -> Result<Option<Snapshot>> {
        let Some(api_server) = self.api_server else { return Ok(None) };
        let store = inspect::store::endpoint(api_server)?.1;
        let snapshot = Snapshot { store, prefix: inspect::store::prefix(api_server), has_checksum: true };
        plan.needs.push(Need::Space(self.facts.state_dir.clone(), self.facts.named.upgrade.store_bytes));
        if self.from.minor() != self.release.version.minor() && self.facts.named.versions.api_servers.is_empty() {
            plan.then(Step::SaveStore(snapshot.clone()));
            return Ok(Some(snapshot));
        }
        plan.then(Step::SaveEtcdSnapshot(snapshot));
        plan.notes.push(
            "a snapshot of the store from before the upgrade is kept until the commit, for `etcdutl snapshot restore`"
                .into(),
        );
        Ok(None)
    }

    fn renews_certificates(&self) -> bool {
        self.api_server.is_some() && self.facts.named.certificates.can_sign
    }

    fn keep_kubelet_edits(&self, plan: &mut Plan) -> Result<Option<Step>> {
        let Some(config) = &self.facts.named.upgrade.kubelet_config else { return Ok(None) };
        let Some((merge, kept_fields)) = KubeletConfigMerge::plan(config, &self.facts.kubelet.endpoint)? else {
            return Ok(None);
        };
        note_kept_fields(plan, &merge.path, &kept_fields);
        Ok(Some(Step::MergeKubeletConfig(merge)))
    }

    /// The later hops are merged too, so that none of them is refused after the first has been applied.
    fn write_manifests(&self, plan: &mut Plan) -> Result<()> {
        let upgrade = &self.facts.named.upgrade;
        for name in kubeadm::COMPONENTS {
            let path = PathBuf::from(format!("/etc/kubernetes/manifests/{name}.yaml"));
            let is_in_place = self.facts.static_pod(name).is_some_and(|pod| pod.manifest == path);
            let local = upgrade.manifests.get(name).filter(|_| is_in_place);
            let mut local = local.with_context(|| format!("kubeadm expects {name} in {}", path.display()))?.clone();
            for (index, (rendered, release)) in upgrade.rendered.iter().zip(&self.facts.named.releases).enumerate() {
                let rendered = rendered.get(name).with_context(|| format!("kubeadm has not rendered {name}"))?;
                let is_outdated = upgrade.outdated_manifests.contains(name);
                let merged = local_edits::merge_manifest(&path, &local, is_outdated, rendered, &release.version)?;
                if index == 0 {
                    note_kept_fields(plan, &path, &merged.kept_fields);
                    plan.write(path.clone(), merged.text.clone(), 0o600);
                }
                local = merged.text;
            }
        }
        if upgrade.has_etcd_patch {
            plan.notes.push("etcd's patches are not applied: its manifest stays as it is, but for the image".into());
        }
        if upgrade.rendered.is_empty() {
            plan.needs_staging = true;
            plan.notes
                .push("pending until it is staged: the merge of the control plane's manifests, and their diffs".into());
        }
        Ok(())
    }

    fn place_programs(&self, plan: &mut Plan, is_due: impl Fn(&str) -> bool) {
        for (name, source) in self.release.programs.iter().filter(|(name, _)| is_due(name)) {
            let (path, content) = (self.path_of(name), Content::Download(source.sha256.clone()));
            plan.needs.push(Need::Space(path.clone(), PROGRAM_BYTES));
            plan.then(Step::PlaceFile { path, content, mode: Some(0o755) });
        }
    }

    fn new_etcd_image(&self) -> Option<(&StaticPod, &String, &String)> {
        let (etcd, new) =
            (self.facts.static_pod("etcd")?, self.release.images.iter().find(|it| it.contains("/etcd:"))?);
        // As kubeadm does, it leaves a newer one alone.
        let numbers = |image: &str| -> Vec<u32> {
            image.rsplit(':').next().unwrap_or(image).split(['.', '-']).flat_map(str::parse).collect()
        };
        Some((etcd, &etcd.pod.spec.containers.first()?.image, new)).filter(|(_, old, new)| numbers(old) < numbers(new))
    }

    /// A kubelet of another minor takes every static pod for a new one.
    fn restarted(&self) -> Vec<&StaticPod> {
        let is_changed =
            |name: &str| kubeadm::COMPONENTS.contains(&name) || (name == "etcd" && self.new_etcd_image().is_some());
        let is_running = |id: String| self.facts.runtime().is_ok_and(|it| it.running_pods().any(|pod| pod.pod() == id));
        let pods =
            self.facts.static_pods.iter().filter(|it| self.api_server.is_some() && is_running(it.id(&self.facts.name)));
        let renewed = if self.renews_certificates() {
            self.facts.named.certificates.list_control_plane_paths()
        } else {
            Vec::new()
        };
        let consumers = credentials::find_consumers(self.facts, &renewed);
        let is_consumer = |pod: &StaticPod| consumers.iter().any(|consumer| consumer.manifest == pod.manifest);
        pods.filter(|it| self.is_minor() || is_changed(&it.pod.metadata.name) || is_consumer(it)).collect()
    }

    /// Returns the position from which the kubelet is stopped.
    fn switch(&self, plan: &mut Plan) -> Result<Mark> {
        let (facts, kubelet) = (self.facts, &self.facts.kubelet);
        let stopped = plan.then(Step::StopUnit { unit: kubelet.unit.clone() });
        let name =
            if kubelet.distribution.host == KubeletHost::Systemd { "kubelet" } else { kubelet.distribution.name };
        self.place_programs(plan, |it| it == name);
        if facts.named.read_only.contains(name) {
            let command: Vec<String> = [text(&self.path_of(name))]
                .into_iter()
                .chain(kubelet.service.command.iter().skip(1).cloned())
                .collect();
            plan.write(kubelet.unit_drop_in(), kubelet::restate(facts, self.change, &command, &[], None), 0o644);
        }
        if let Some(image) =
            flag(&kubelet.words, "pod-infra-container-image").filter(|_| self.release.version.minor() >= 35)
        {
            let from = format!("--pod-infra-container-image={image}");
            let service = &kubelet.service;
            ensure!(
                !service
                    .command
                    .iter()
                    .chain(&service.environment)
                    .any(|word| word.contains("pod-infra-container-image")),
                "from 1.35, the kubelet refuses --pod-infra-container-image; take it out of {}",
                kubelet.unit
            );
            // It leaves kubeadm's file without a flag, and that release then fails at its last step.
            let is_stumped =
                self.api_server.is_some() && (self.release.version.minor(), self.release.version.patch()) == (35, 0);
            ensure!(
                !is_stumped,
                "kubeadm 1.35.0 cannot finish the upgrade of a control plane here; name a later patch"
            );
            let has_it = |path: &&String| {
                facts
                    .named
                    .files
                    .get(Path::new(path))
                    .and_then(|it| it.text.as_ref())
                    .is_some_and(|it| it.contains(&from))
            };
            for path in service.environment_files.iter().filter(has_it) {
                plan.then(Step::ReplaceText { path: path.into(), from: from.clone(), to: String::new() });
            }
        }
        if self.api_server.is_some() {
            self.write_manifests(plan)?;
        }
        if let Some((etcd, old, new)) = self.new_etcd_image() {
            plan.then(Step::ReplaceText { path: etcd.manifest.clone(), from: old.clone(), to: new.clone() });
        }
        for step in self.restart(false, None) {
            plan.then(step);
        }
        Ok(stopped)
    }

    fn restart(&self, is_undo: bool, while_stopped: Option<Step>) -> Vec<Step> {
        let (restarted, socket) = (self.restarted(), &self.runtime.socket);
        let pods = restarted.iter().map(|it| it.id(&self.facts.name)).collect();
        // An upgrade must leave a working control plane. Any other pod has to work afterwards only if it did before.
        let is_required = |pod: &&&StaticPod| {
            (!is_undo && kubeadm::COMPONENTS.contains(&&*pod.pod.metadata.name)) || self.facts.was_healthy(pod)
        };
        let manifests = restarted.iter().filter(is_required).map(|it| it.manifest.clone()).collect();
        let proof = StaticPodProof {
            socket: socket.clone(),
            manifests,
            replaced: None,
            is_undo: false,
            fails_on_exit: !is_undo,
        };
        let steps = [
            (!self.facts.named.read_only.is_empty()).then_some(Step::ReloadUnits),
            (!restarted.is_empty()).then(|| Step::RemoveStaticPods { socket: socket.clone(), pods }),
            while_stopped,
            Some(Step::StartUnit { unit: self.facts.kubelet.unit.clone() }),
            (!restarted.is_empty()).then_some(Step::ProveStaticPods(proof)),
            Some(kubelet::proof(self.facts, &Table::new(), is_undo)),
        ];
        steps.into_iter().flatten().collect()
    }

    fn describe(&self, plan: &mut Plan, drains: bool, has_snapshot: bool) {
        let (facts, from, to) = (self.facts, self.from.clone(), self.release.version.clone());
        plan.interrupts.push(format!("{} restarts, from {from} to {to}", facts.kubelet.unit));
        if self.is_minor() && !drains {
            plan.interrupts.push("the node is not drained, and a kubelet of a new minor may restart containers".into());
        }
        if facts.is_control_plane() {
            plan.interrupts.push("this node's API server restarts".into());
            if from.minor() != to.minor() {
                plan.irreversible.push(match has_snapshot {
                    true => format!("once {to} has served, a rollback goes back to a snapshot of the store, and takes --accept-data-loss"),
                    false => format!("once every API server is at {to}, there is no rollback"),
                });
            }
        }
        for name in self.release.programs.keys() {
            let path = self.path_of(name);
            if let Some(old) = facts.program(name).filter(|old| path != **old) {
                plan.notes.push(format!("{} shadows {old}, which is read-only", path.display()));
            }
        }
        let packages = &facts.named.upgrade.unheld_packages.deb;
        if !packages.is_empty() {
            plan.notes.push(format!(
                "the packages {} are put on hold, so that no update replaces the new programs",
                packages.join(", ")
            ));
        }
        let admin_kubeconfig = facts.is_control_plane().then(|| facts.kubelet.distribution.admin_kubeconfig.into());
        plan.hop = Some(skew::Hop { from, to, admin_kubeconfig, has_snapshot });
    }
}

fn note_kept_fields(plan: &mut Plan, path: &Path, fields: &[String]) {
    if !fields.is_empty() {
        plan.notes.push(format!("{} keeps its local edits: {}", path.display(), fields.join(", ")));
    }
}
