//! The calls to kubeadm, which writes what it owns.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use quanty_api::{KubernetesSpec, Version};
use serde_json::{Value, json};

use super::{Kubeadm, text, words};
use crate::{
    host::process::flag,
    inspect::{Facts, StaticPod},
};

/// The kubelet's files, from which kubeadm also learns the runtime's socket.
pub const KUBELET_FILES: [&str; 3] =
    ["/var/lib/kubelet/kubeadm-flags.env", "/var/lib/kubelet/instance-config.yaml", KUBELET_CONFIG];
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";
pub const COMPONENTS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

fn call(purpose: &str, program: &str, arguments: &[&str]) -> Kubeadm {
    Kubeadm {
        purpose: purpose.into(),
        command: words(&[&[program], arguments].concat()),
        config: None,
        edits: Vec::new(),
        environment: Vec::new(),
    }
}

/// With all of this given, kubeadm asks neither the API server nor the internet.
fn config(facts: &Facts, cluster: Value, version: &Version) -> Result<Option<String>> {
    build_config(facts, cluster, version, None)
}

/// kubeadm takes no `--patches` beside `--config`.
fn build_config(facts: &Facts, mut cluster: Value, version: &Version, patches: Option<&str>) -> Result<Option<String>> {
    let command = facts.api_server().map(StaticPod::command_line).unwrap_or_default();
    let port: u16 =
        flag(&command, "secure-port").unwrap_or("6443").parse().context("the API server's port is no number")?;
    let address = flag(&command, "advertise-address").context("the API server has no --advertise-address")?;
    if cluster["apiVersion"].is_null() {
        cluster["apiVersion"] =
            json!(if version.minor() < 31 { "kubeadm.k8s.io/v1beta3" } else { "kubeadm.k8s.io/v1beta4" });
    }
    (cluster["kind"], cluster["kubernetesVersion"]) = (json!("ClusterConfiguration"), json!(version));
    let mut node = json!({
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": { "advertiseAddress": address, "bindPort": port },
        "nodeRegistration": { "name": facts.name, "criSocket": facts.kubelet.endpoint },
    });
    if let Some(directory) = patches {
        node["patches"] = json!({ "directory": directory });
    }
    Ok(Some(format!("{}---\n{}", serde_saphyr::to_string(&node)?, serde_saphyr::to_string(&cluster)?)))
}

pub fn list_images(facts: &Facts, version: &Version, program: &Path) -> Result<Kubeadm> {
    let config = config(facts, facts.named.cluster_configuration.clone(), version)?;
    Ok(Kubeadm { config, ..call("list its images", &text(program), &["config", "images", "list"]) })
}

/// Whether an image of a release replaces one that runs here. An undo could not take etcd back a minor.
pub fn will_run(facts: &Facts, image: &str) -> bool {
    let stem = |name: &str| {
        let end = if name.contains("/etcd:") { name.rfind('.') } else { name.rfind(':') };
        name[..end.unwrap_or(name.len())].to_owned()
    };
    let pods = facts.cluster().map(|cluster| &cluster.pods[..]).unwrap_or_default();
    let pods = pods.iter().chain(facts.static_pods.iter().map(|it| &it.pod));
    pods.flat_map(|pod| &pod.spec.containers).any(|container| stem(&container.image) == stem(image))
}

/// Which manifests a dry run writes.
pub enum Rendering<'a> {
    /// Without the ClusterConfiguration's extra flags, volumes and variables.
    WithoutExtras,
    Plain,
    /// With the patches in this directory.
    Patched(&'a str),
}

pub fn render_manifests(facts: &Facts, version: &Version, program: &str, rendering: Rendering) -> Result<Kubeadm> {
    let mut cluster = facts.named.cluster_configuration.clone();
    if let Rendering::WithoutExtras = rendering {
        for component in ["apiServer", "controllerManager", "scheduler"] {
            if let Some(settings) = cluster.get_mut(component).and_then(Value::as_object_mut) {
                settings.retain(|key, _| !key.starts_with("extra"));
            }
        }
    }
    let patches = if let Rendering::Patched(directory) = rendering { Some(directory) } else { None };
    let config = build_config(facts, cluster, version, patches)?;
    Ok(Kubeadm {
        config,
        ..call("render the manifests", program, &["init", "phase", "control-plane", "all", "--dry-run"])
    })
}

/// On a control plane the manifests are in place, and it does the rest: its records, the add-ons and the migrations.
pub fn upgrade(facts: &Facts, spec: &KubernetesSpec, version: &Version, is_first: bool, program: &str) -> Kubeadm {
    let target = version.to_string();
    let mut arguments =
        if is_first { vec!["upgrade", "apply", &target, "--yes", "--force"] } else { vec!["upgrade", "node"] };
    if facts.api_server().is_some() {
        arguments.extend(["--etcd-upgrade=false", "--certificate-renewal=false"]);
    }
    // Its preflight would pull images that this node does not run, and wait for a Job on a node that is cordoned.
    arguments.push(match version.minor() {
        ..32 if is_first => "--ignore-preflight-errors=all",
        ..32 => "--skip-phases=preflight",
        // Cluster API upgrades the add-ons itself, and its ConfigMap does not say which of them the cluster does without.
        _ if facts.is_managed_control_plane() => "--skip-phases=preflight,control-plane,addon",
        // The control-plane phase would write the manifests again, without their local edits.
        _ => "--skip-phases=preflight,control-plane",
    });
    let mut call = call(&format!("record {version}"), program, &arguments);
    call.command.extend(spec.patches.iter().map(|dir| format!("--patches={dir}")));
    call.environment = facts.named.upgrade.addons.get_proxy_variables();
    // It may point a control plane's kubelet at the API server on the same node.
    let kubeconfig = facts.api_server().map(|_| facts.kubelet.kubeconfig.clone());
    call.edits = KUBELET_FILES.map(PathBuf::from).into_iter().chain(kubeconfig).collect();
    call
}

/// The cluster's own choice of lifetime and key. Not its store, for which kubeadm would skip what it takes for external.
fn for_signing(facts: &Facts, directory: &Path) -> Value {
    let (cluster, mut chosen) = (&facts.named.cluster_configuration, json!({ "certificatesDir": directory }));
    for key in ["apiVersion", "certificateValidityPeriod", "encryptionAlgorithm"]
        .into_iter()
        .filter(|key| !cluster[key].is_null())
    {
        chosen[key] = cluster[key].clone();
    }
    chosen
}

/// One call for kubeadm's own directory, and one for each certificate of a store that has its own.
pub fn renew(facts: &Facts, version: &Version, program: &str) -> Result<Vec<Kubeadm>> {
    let found = &facts.named.certificates;
    let mut calls = Vec::new();
    for (index, directory) in found.directories.iter().enumerate() {
        let config = config(facts, for_signing(facts, directory), version)?;
        let is_its = |file: &&PathBuf| found.directories.iter().rfind(|dir| file.starts_with(dir)) == Some(directory);
        let pairs = found.files.iter().filter(is_its).flat_map(|file| [file.clone(), file.with_extension("key")]);
        let edits: Vec<PathBuf> = pairs.chain(found.kubeconfigs.iter().filter(|_| index == 0).cloned()).collect();
        for name in if index == 0 { &["all"][..] } else { &["etcd-server", "apiserver-etcd-client"] } {
            let call =
                call(&format!("renew the certificates in {}", directory.display()), program, &["certs", "renew", name]);
            calls.push(Kubeadm { config: config.clone(), edits: edits.clone(), ..call });
        }
    }
    Ok(calls)
}

pub fn sign_for_kubelet(facts: &Facts, version: &Version, program: &str) -> Result<Kubeadm> {
    let directory = facts.named.certificates.directories.first().context("the API server has no --tls-cert-file")?;
    let config = config(facts, for_signing(facts, directory), version)?;
    let name = format!("--client-name=system:node:{}", facts.name);
    Ok(Kubeadm { config, ..call("sign a certificate", program, &["kubeconfig", "user", &name, "--org=system:nodes"]) })
}
