//! Finds out what a node is, from what systemd and the running programs say. Changes nothing.

pub mod addons;
pub mod credentials;
mod embedded;
mod files;
pub mod health;
mod kubelet;
mod named;
mod runtime;
mod static_pod;
pub mod store;
pub mod upgrade;
pub mod versions;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use quanty_api::{CgroupDriver, Change, DrainMode, FileSpec, KubeletInfo, NodeInfo, RuntimeInfo, StoreInfo};

#[cfg(test)]
pub use self::files::inspect_path;
pub use self::{
    files::{FileFacts, read_bounded_text, text_of},
    kubelet::{Kubelet, find_unit},
    named::Named,
    runtime::{RuntimeFacts, inspect as inspect_runtime},
    static_pod::{StaticPod, static_pods},
};
use crate::{
    distribution::KubeletHost,
    host::{
        disk,
        kube::{Kube, Pod},
        process, program,
        systemd::Systemd,
    },
    journal::ChangeDir,
    settings::{Hooks, Settings},
};

/// A part that did not answer is kept as the reason why, because not every change needs every part.
pub struct Facts {
    pub name: String,
    pub cgroup_version: u8,
    pub install_dir: PathBuf,
    pub state_dir: PathBuf,
    pub hooks: Hooks,
    /// The path of each program on the node, by name.
    pub programs: BTreeMap<String, String>,
    pub has_image_policy: bool,
    pub kubelet: Kubelet,
    pub static_pods: Vec<StaticPod>,
    pub runtime: Result<RuntimeFacts, String>,
    pub cluster: Result<Cluster, String>,
    /// These are filled in by [`Facts::add_named`], as far as one Change needs them.
    pub store: Result<store::StoreFacts, String>,
    pub named: Named,
}

#[derive(Default)]
pub struct Cluster {
    pub has_one_node: bool,
    pub is_node_ready: bool,
    /// The kind of Cluster API's object that owns this node's Machine.
    pub owner: Option<String>,
    /// Those on this node.
    pub pods: Vec<Pod>,
}

pub async fn inspect(state_dir: &Path) -> Result<Facts> {
    gather(state_dir, |_| true).await
}

/// All that planning this Change takes.
pub async fn inspect_for(state_dir: &Path, change: &Change, dir: &ChangeDir) -> Result<Facts> {
    let mut facts = gather(state_dir, |kubelet| concerns_pods(change, kubelet)).await?;
    facts.add_named(change, dir).await?;
    facts.named.needs_baseline = concerns_pods(change, &facts.kubelet);
    facts.named.baseline = health::record_baseline(&facts).await;
    Ok(facts)
}

/// A file at or below one of these can break a node at once, with no unit restarted.
const LIVE_PATHS: [&str; 12] = [
    "/etc/cni",
    "/opt/cni",
    "/usr/lib/cni",
    "/etc/kubernetes",
    "/var/lib/kubelet",
    "/etc/containerd",
    "/etc/containers",
    "/etc/crio",
    "/etc/rancher",
    "/var/lib/rancher",
    "/etc/hosts",
    "/etc/resolv.conf",
];

/// Asking the runtime and the API server takes far longer than writing a plain file, above all when they are away.
fn concerns_pods(change: &Change, kubelet: &Kubelet) -> bool {
    let Change { name: _, runtime, store, kubernetes, credentials, kubelet: settings, files, images, checks: _, drain } =
        change;
    let is_manifest = |file: &FileSpec| Path::new(&*file.path).parent() == kubelet.static_pod_dir.as_deref();
    let is_live = |file: &FileSpec| LIVE_PATHS.iter().any(|path| Path::new(&*file.path).starts_with(path));
    [runtime.is_some(), store.is_some(), kubernetes.is_some(), credentials.is_some()].contains(&true)
        || !(settings.is_empty() && images.is_empty() && drain.mode != DrainMode::Always)
        || files.iter().any(|file| !file.restart.is_empty() || is_manifest(file) || is_live(file))
}

async fn gather(state_dir: &Path, with_pods: impl Fn(&Kubelet) -> bool) -> Result<Facts> {
    gather_with(state_dir, Settings::of_node()?, with_pods).await
}

/// Asks neither the runtime nor the API server, so it returns at once on a broken node.
pub async fn inspect_host(state_dir: &Path, settings: Settings) -> Result<Facts> {
    gather_with(state_dir, settings, |_| false).await
}

async fn gather_with(state_dir: &Path, settings: Settings, with_pods: impl Fn(&Kubelet) -> bool) -> Result<Facts> {
    let install_dir = settings.install_dir();
    let systemd = Systemd::connect().await?;
    let kubelet = kubelet::inspect(&systemd, &settings).await?;
    let name = kubelet.node_name.clone();
    let (runtime, cluster) = match with_pods(&kubelet) {
        true => tokio::join!(runtime::inspect(&systemd, &kubelet, &install_dir), cluster(&kubelet)),
        false => (Err(anyhow!("the runtime was not asked")), Err(anyhow!("the API server was not asked"))),
    };
    Ok(Facts {
        name,
        programs: programs(&install_dir),
        cgroup_version: process::cgroup_version(),
        install_dir,
        hooks: settings.hooks,
        state_dir: state_dir.to_owned(),
        has_image_policy: Path::new("/etc/containers/policy.json").exists(),
        static_pods: kubelet.static_pod_dir.as_deref().map(static_pods).unwrap_or_default(),
        kubelet,
        store: Err("the store was not inspected".into()),
        named: Named::default(),
        runtime: runtime.map_err(|error| format!("{error:#}")),
        cluster: cluster.map_err(|error| format!("{error:#}")),
    })
}

pub async fn kubelet() -> Result<Kubelet> {
    kubelet::inspect(&Systemd::connect().await?, &Settings::of_node()?).await
}

async fn cluster(kubelet: &Kubelet) -> Result<Cluster> {
    let cluster = read_cluster_as_kubelet(kubelet).await?;
    // A kubelet may read only its own Node. The only node of a cluster is a control plane, which has this file.
    let admin = Path::new(kubelet.distribution.admin_kubeconfig);
    Ok(Cluster { has_one_node: admin.exists() && Kube::new(admin)?.has_one_node().await?, ..cluster })
}

async fn read_cluster_as_kubelet(kubelet: &Kubelet) -> Result<Cluster> {
    let (kube, node) = (Kube::new(&kubelet.kubeconfig)?, &kubelet.node_name);
    let (mut own, pods) = tokio::try_join!(kube.node(node), kube.pods_on(node))?;
    Ok(Cluster {
        has_one_node: false,
        is_node_ready: own.status.is_ready(),
        owner: own.metadata.annotations.remove("cluster.x-k8s.io/owner-kind"),
        pods,
    })
}

fn programs(install_dir: &Path) -> BTreeMap<String, String> {
    // Backwards, so that the earlier directory wins.
    let paths = program::PATH
        .rsplit(':')
        .map(PathBuf::from)
        .chain([install_dir.join("bin")])
        .flat_map(|dir| disk::list(&dir).unwrap_or_default());
    paths.filter_map(|path| Some((path.file_name()?.to_str()?.to_owned(), path.to_str()?.to_owned()))).collect()
}

impl Facts {
    pub fn runtime(&self) -> Result<&RuntimeFacts> {
        self.runtime.as_ref().map_err(|why| anyhow!("{why}"))
    }

    pub fn cluster(&self) -> Result<&Cluster> {
        self.cluster.as_ref().map_err(|why| anyhow!("{why}"))
    }

    /// A runtime that states its driver overrides the kubelet's setting.
    pub fn cgroup_driver(&self) -> CgroupDriver {
        self.runtime.as_ref().ok().and_then(|runtime| runtime.cgroup_driver).unwrap_or(self.kubelet.cgroup_driver)
    }

    pub fn api_server(&self) -> Option<&StaticPod> {
        self.static_pod("kube-apiserver")
    }

    pub fn is_control_plane(&self) -> bool {
        let distribution = self.kubelet.distribution;
        let is_agent = self.kubelet.service.command.iter().any(|word| word == "agent" || word == "worker");
        self.api_server().is_some()
            || (distribution.host != KubeletHost::Systemd
                && !is_agent
                && Path::new(distribution.admin_kubeconfig).exists())
    }

    /// By Cluster API.
    pub fn is_managed_control_plane(&self) -> bool {
        self.cluster().is_ok_and(|cluster| cluster.owner.as_deref() == Some("KubeadmControlPlane"))
    }

    /// Where the node has a program of a release.
    pub fn program(&self, name: &str) -> Option<&String> {
        let is_units = name == "kubelet" || name == self.kubelet.distribution.name;
        if is_units && name != "kubeadm" { self.kubelet.service.command.first() } else { self.programs.get(name) }
    }

    pub fn static_pod(&self, name: &str) -> Option<&StaticPod> {
        self.static_pods.iter().find(|it| it.pod.metadata.name == name)
    }

    pub async fn summary(mut self) -> NodeInfo {
        self.kubelet.read_version().await;
        let (kubelet, runtime) = (&self.kubelet, self.runtime.as_ref().ok());
        let api_server = self.api_server().map(StaticPod::command_line).unwrap_or_default();
        let stores = process::flag_values(&api_server, "etcd-servers");
        NodeInfo {
            name: self.name.clone(),
            distribution: kubelet.distribution.name.into(),
            control_plane: self.is_control_plane(),
            cgroup_version: self.cgroup_version,
            kubelet: KubeletInfo {
                unit: kubelet.unit.clone(),
                running: kubelet.running,
                version: kubelet.version.clone().map_or("unknown".into(), String::from),
                config: kubelet.config_file.clone(),
                cgroup_driver: self.cgroup_driver(),
                static_pod_path: kubelet.static_pod_dir.clone(),
            },
            runtime: RuntimeInfo {
                endpoint: kubelet.endpoint.clone(),
                name: runtime.map(|it| it.version.runtime_name.clone()),
                version: runtime.map(|it| it.version.runtime_version.clone()),
                unit: runtime.map(|it| it.runtime.unit.clone()),
                oci_runtime: runtime.and_then(|it| it.setup.oci_runtime.clone()),
            },
            store: StoreInfo { endpoints: stores.iter().flat_map(|list| list.split(',')).map(String::from).collect() },
            api_server_reachable: self.cluster.is_ok(),
        }
    }
}
