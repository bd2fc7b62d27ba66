//! The facts that are gathered only for a Change that needs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use procfs::Current;
use quanty_api::{Change, Sha256};

use super::{Facts, FileFacts, credentials, files, health, store, upgrade, versions};
use crate::{
    distribution::KubeletHost,
    host::{
        disk,
        kube::Kube,
        systemd::{Activity, Systemd},
    },
    journal::ChangeDir,
    releases::{self, Release},
};

#[derive(Default)]
pub struct Named {
    /// Those that exist.
    pub files: BTreeMap<PathBuf, FileFacts>,
    /// For each `[[file]]`.
    pub paths: BTreeMap<PathBuf, files::PathFacts>,
    /// Those that are staged.
    pub downloads: BTreeMap<Sha256, FileFacts>,
    pub units: BTreeMap<String, Activity>,
    /// For a `[[file]]` with `merge`.
    pub available_memory_bytes: Option<u64>,
    pub certificates: credentials::Certificates,
    pub versions: versions::Versions,
    /// The hops that are left, in order.
    pub releases: Vec<Release>,
    /// kubeadm's ClusterConfiguration.
    pub cluster_configuration: serde_json::Value,
    /// The programs of a release that this node has on a read-only disk.
    pub read_only: BTreeSet<String>,
    pub upgrade: upgrade::UpgradeFacts,
    /// Whether the Change can affect pods.
    pub needs_baseline: bool,
    pub baseline: Option<health::Baseline>,
}

impl Facts {
    pub async fn add_named(&mut self, change: &Change, dir: &ChangeDir) -> Result<()> {
        self.kubelet.distribution.admit(change)?;
        if change.store.is_some() {
            // The new store and the standby take over etcd's flags, and systemd expands no `$(NAME)` in them.
            for etcd in self.static_pods.iter_mut().filter(|static_pod| static_pod.pod.metadata.name == "etcd") {
                etcd.expand_command_line()?;
            }
        }
        if let Some(api_server) = self.api_server().filter(|_| change.store.is_some()) {
            self.store =
                store::inspect(api_server, self.static_pod("etcd")).await.map_err(|error| format!("{error:#}"));
        }
        if !change.kubelet.is_empty() || change.kubernetes.is_some() || change.credentials.is_some() {
            self.kubelet.read_version().await;
            self.named.certificates = credentials::inspect(self);
        }
        if change.credentials.is_some() && self.api_server().is_some() && self.cluster.is_ok() {
            // Expired certificates are renewed without it.
            let read = async {
                crate::store::cluster_configuration(&Kube::new(Path::new(self.kubelet.distribution.admin_kubeconfig))?)
                    .await
            };
            self.named.cluster_configuration = read.await.unwrap_or_default().0;
        }
        if let Some(spec) = &change.kubernetes {
            self.cluster().context("the skew cannot be checked without the API server")?;
            let (kubelet, admin) = (&self.kubelet, Path::new(self.kubelet.distribution.admin_kubeconfig));
            self.named.versions =
                versions::inspect(&self.name, &kubelet.kubeconfig, self.is_control_plane().then_some(admin)).await?;
            if self.api_server().is_some() && kubelet.distribution.host == KubeletHost::Systemd {
                self.named.cluster_configuration = crate::store::cluster_configuration(&Kube::new(admin)?).await?.0;
            }
            self.named.releases = releases::ahead(self, spec, dir).await?;
            let names = self.named.releases.iter().flat_map(|release| release.programs.keys());
            let is_read_only = |path: &String| disk::volume(Path::new(path)).is_ok_and(|it| it.is_read_only);
            self.named.read_only = names.filter(|name| self.program(name).is_some_and(is_read_only)).cloned().collect();
            self.named.upgrade = upgrade::inspect(self, spec, dir).await?;
        }
        let paths = change.files.iter().map(|file| PathBuf::from(&*file.path));
        for path in paths.clone() {
            self.named.paths.insert(path.clone(), files::inspect_path(&path)?);
        }
        if change.files.iter().any(|file| file.merge.is_some()) {
            self.named.available_memory_bytes = procfs::Meminfo::current()?.mem_available;
        }
        let variables =
            self.kubelet.service.environment_files.iter().filter(|_| change.kubernetes.is_some()).map(PathBuf::from);
        for path in paths.chain(variables).chain([
            self.kubelet.settings_file(),
            self.kubelet.flags_file(),
            self.kubelet.unit_drop_in(),
        ]) {
            self.named.files.extend(files::inspect(&path, None)?.map(|found| (path, found)));
        }
        for sha256 in change.files.iter().filter_map(|file| Some(&file.from.as_ref()?.sha256)) {
            self.named
                .downloads
                .extend(files::inspect(&dir.download(sha256), Some(sha256))?.map(|found| (sha256.clone(), found)));
        }
        let systemd = Systemd::connect().await?;
        let units = change.files.iter().flat_map(|file| &file.restart).map(|unit| unit.to_string());
        for unit in units.chain([self.kubelet.unit.clone()]).collect::<BTreeSet<_>>() {
            self.named.units.insert(unit.clone(), systemd.activity(&unit).await?);
        }
        Ok(())
    }
}
