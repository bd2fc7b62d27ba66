//! What an upgrade with kubeadm needs to know to lose nothing: the node's own files beside what kubeadm would write.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use quanty_api::KubernetesSpec;
use serde_json::Value;

use super::{
    Facts,
    addons::{self, Addons, get_if_present},
};
use crate::{
    host::{
        disk,
        etcd::Etcd,
        kube::Kube,
        packages::{self, UnheldPackages},
    },
    journal::{ChangeDir, Journal},
    plan::{
        Kubeadm,
        kubeadm::{self, COMPONENTS, KUBELET_CONFIG, Rendering},
        kubelet_patches::{PatchedField, list_patched_fields},
        text,
    },
    releases::present_version,
    store::KUBEADM_CONFIG,
};

const KUBELET_CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";

#[derive(Default)]
pub struct UpgradeFacts {
    /// The text of each component's manifest on this node, by the component's name.
    pub manifests: BTreeMap<&'static str, String>,
    /// The components whose manifest is older than an edit of the ClusterConfiguration by someone other than kubeadm.
    pub outdated_manifests: BTreeSet<&'static str>,
    pub has_etcd_patch: bool,
    /// For each hop, by the component's name. Empty until the change is staged, since it takes each hop's kubeadm.
    pub rendered: Vec<BTreeMap<&'static str, RenderedManifest>>,
    pub kubelet_config: Option<KubeletConfigFacts>,
    pub addons: Addons,
    pub unheld_packages: UnheldPackages,
    pub store_bytes: u64,
}

/// What kubeadm writes for one component in one hop.
pub struct RenderedManifest {
    /// For the version before the hop.
    pub base: String,
    /// `base` without the ClusterConfiguration's extra flags, volumes and variables.
    pub base_without_extras: String,
    pub new: String,
    /// `new` without kubernetes.patches.
    pub unpatched: String,
}

pub struct KubeletConfigFacts {
    pub path: PathBuf,
    pub local: String,
    /// What kubeadm writes the file from.
    pub config_map: String,
    /// Whether the ConfigMap was written after the file, and whether by someone other than kubeadm.
    pub is_config_map_newer: bool,
    pub is_config_map_edited: bool,
    pub patched_fields: Vec<PatchedField>,
}

pub async fn inspect(facts: &Facts, spec: &KubernetesSpec, dir: &ChangeDir) -> Result<UpgradeFacts> {
    let Some(first) = facts.named.releases.first() else { return Ok(UpgradeFacts::default()) };
    let replaced = first.programs.keys().filter(|name| !facts.named.read_only.contains(*name));
    let paths: Vec<&str> = replaced.filter_map(|name| facts.program(name)).map(String::as_str).collect();
    let mut upgrade = UpgradeFacts { unheld_packages: packages::find_unheld(&paths).await?, ..Default::default() };
    if !first.programs.contains_key("kubeadm") {
        return Ok(upgrade);
    }
    let patches =
        spec.patches.as_ref().map(|directory| list_patches(directory.as_ref())).transpose()?.unwrap_or_default();
    upgrade.kubelet_config = inspect_kubelet_config(facts, &patches).await?;
    let Some(api_server) = facts.api_server() else { return Ok(upgrade) };

    upgrade.has_etcd_patch = patches.iter().any(|patch| is_patch_for(patch, "etcd"));
    let admin = Kube::new(Path::new(facts.kubelet.distribution.admin_kubeconfig))?;
    let config_map: Value = admin.get(KUBEADM_CONFIG).await?;
    for (name, pod) in COMPONENTS.into_iter().filter_map(|name| Some((name, facts.static_pod(name)?))) {
        upgrade.manifests.extend(disk::read_text(&pod.manifest)?.map(|text| (name, text)));
        let writers = list_later_writers(&config_map, "ClusterConfiguration", &pod.manifest)?;
        if writers.iter().any(|writer| *writer != "kubeadm") {
            upgrade.outdated_manifests.insert(name);
        }
    }
    let store = Etcd::new(&super::store::endpoint(api_server)?.1)?;
    let get_size = async { store.size().await.context("an upgrade starts with a snapshot of the store") };
    (upgrade.addons, upgrade.store_bytes, upgrade.rendered) =
        tokio::try_join!(addons::inspect(&admin), get_size, render_hops(facts, spec, dir))?;
    Ok(upgrade)
}

fn list_patches(directory: &Path) -> Result<Vec<PathBuf>> {
    anyhow::ensure!(
        directory.is_dir(),
        "kubernetes.patches is {}, which is not a directory on this node",
        directory.display()
    );
    disk::list(directory)
}

/// kubeadm reads only files with these extensions.
fn is_patch_for(path: &Path, target: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(target) && (name.ends_with(".yaml") || name.ends_with(".json"))
}

/// Returns the field managers that wrote `key` of `config_map` after the file at `path` was last modified.
fn list_later_writers<'a>(config_map: &'a Value, key: &str, path: &Path) -> Result<Vec<&'a str>> {
    let modified = path.metadata().and_then(|metadata| metadata.modified());
    let modified = Timestamp::try_from(modified.with_context(|| format!("cannot read {}", path.display()))?)?;
    let is_later_write = |entry: &&Value| {
        let time: Option<Timestamp> = entry["time"].as_str().and_then(|time| time.parse().ok());
        time.is_some_and(|time| time > modified) && !entry["fieldsV1"]["f:data"][format!("f:{key}")].is_null()
    };
    let entries = config_map["metadata"]["managedFields"].as_array().into_iter().flatten();
    Ok(entries.filter(is_later_write).filter_map(|entry| entry["manager"].as_str()).collect())
}

async fn inspect_kubelet_config(facts: &Facts, patches: &[PathBuf]) -> Result<Option<KubeletConfigFacts>> {
    let path = Path::new(KUBELET_CONFIG);
    let Some(local) = disk::read_text(path)? else { return Ok(None) };
    let object = get_if_present(&Kube::new(&facts.kubelet.kubeconfig)?, KUBELET_CONFIG_MAP).await?.unwrap_or_default();
    let config_map = object["data"]["kubelet"]
        .as_str()
        .context("the ConfigMap kube-system/kubelet-config is missing, and kubeadm needs it")?;
    let later_writers = list_later_writers(&object, "kubelet", path)?;
    let mut patched_fields = Vec::new();
    for patch in patches.iter().filter(|patch| is_patch_for(patch, "kubeletconfiguration")) {
        let fields = list_patched_fields(&disk::read_text(patch)?.unwrap_or_default());
        patched_fields.extend(fields.with_context(|| format!("the patch {} is not valid YAML", patch.display()))?);
    }
    Ok(Some(KubeletConfigFacts {
        path: path.into(),
        local,
        config_map: config_map.into(),
        is_config_map_newer: !later_writers.is_empty(),
        is_config_map_edited: later_writers.iter().any(|writer| *writer != "kubeadm"),
        patched_fields,
    }))
}

async fn render_hops(
    facts: &Facts,
    spec: &KubernetesSpec,
    dir: &ChangeDir,
) -> Result<Vec<BTreeMap<&'static str, RenderedManifest>>> {
    let mut programs = Vec::new();
    for release in &facts.named.releases {
        let program = release.programs.get("kubeadm").map(|source| dir.download(&source.sha256));
        let Some(program) = program.filter(|path| path.exists()) else { return Ok(Vec::new()) };
        programs.push((release.version.clone(), text(&program)));
    }
    // On a node without kubeadm, the next one stands in: it can write the manifests of the minor before it.
    let Some(present) = facts.programs.get("kubeadm").or(programs.first().map(|(_, program)| program)) else {
        return Ok(Vec::new());
    };
    programs.insert(0, (present_version(facts)?, present.clone()));

    let render_hop = async |pair: &[(quanty_api::Version, String)]| {
        let render_as = async |(version, program): &(quanty_api::Version, String), rendering| {
            let rendered = render(&kubeadm::render_manifests(facts, version, program, rendering)?).await;
            rendered.with_context(|| format!("kubeadm cannot render the control plane's manifests for {version}"))
        };
        let (mut base, mut base_without_extras, mut unpatched) = tokio::try_join!(
            render_as(&pair[0], Rendering::Plain),
            render_as(&pair[0], Rendering::WithoutExtras),
            render_as(&pair[1], Rendering::Plain)
        )?;
        let mut new = match &spec.patches {
            Some(directory) => render_as(&pair[1], Rendering::Patched(directory)).await?,
            None => unpatched.clone(),
        };
        let take = |name| {
            Some((
                name,
                RenderedManifest {
                    base: base.remove(name)?,
                    base_without_extras: base_without_extras.remove(name)?,
                    new: new.remove(name)?,
                    unpatched: unpatched.remove(name)?,
                },
            ))
        };
        anyhow::Ok(COMPONENTS.into_iter().filter_map(take).collect())
    };
    try_join_all(programs.windows(2).map(render_hop)).await
}

/// A dry run, which writes only into the directory that it is given.
async fn render(call: &Kubeadm) -> Result<BTreeMap<&'static str, String>> {
    let journal = Journal::system();
    disk::make_dir(&journal.run_dir)?;
    let output_directory = tempfile::tempdir_in(&journal.run_dir)
        .with_context(|| format!("cannot write in {}", journal.run_dir.display()))?;
    let environment = vec![("KUBEADM_INIT_DRYRUN_DIR".into(), text(output_directory.path()))];
    crate::run::kubeadm::output(&journal, &Kubeadm { environment, ..call.clone() }).await?;
    // Before 1.32, kubeadm writes into a new directory below tmp/.
    let subdirectory = disk::list(&output_directory.path().join("tmp"))?.pop();
    let manifest_directory = subdirectory.as_deref().unwrap_or(output_directory.path());
    let read = |name: &'static str| {
        let path = manifest_directory.join(format!("{name}.yaml"));
        Ok((name, disk::read_text(&path)?.with_context(|| format!("it wrote no {name}.yaml"))?))
    };
    COMPONENTS.into_iter().map(read).collect()
}
