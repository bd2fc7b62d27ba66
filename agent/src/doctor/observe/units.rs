//! Probes the programs that systemd runs: the container runtime, the kubelet, and the stores that swaps installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};

use super::{PROBE_TIMEOUT, history::Plans};
use crate::{
    distribution::KubeletHost,
    doctor::{
        findings::split_words,
        observation::{ConfigFile, NetworkFailure, StoreFailure, Symptoms, UnitFailure},
    },
    host::{
        cri::Cri,
        disk, health, process,
        systemd::{self, Activity, Systemd},
        within,
    },
    inspect::{self, Facts, Kubelet, RuntimeFacts},
    runtimes::UNIT_DIR,
    store::SEEDED,
};

#[derive(Default)]
pub struct RuntimeProbe {
    pub failure: Option<UnitFailure>,
    pub missing_oci_runtime: Option<String>,
    pub network: Option<NetworkFailure>,
    pub data_directory: Option<PathBuf>,
}

pub async fn probe_runtime(systemd: &Systemd, facts: &Facts, plans: &Plans) -> Result<RuntimeProbe> {
    let cri = Cri::new(facts.kubelet.socket());
    if let Err(error) = cri.version().await {
        let unit = find_runtime_unit(systemd, &facts.kubelet, plans).await?;
        let command = systemd.service(&unit).await?.command;
        let default_config = (unit == "containerd.service").then_some("/etc/containerd/config.toml");
        let config = process::flag(&command, "config").or(default_config).map(PathBuf::from);
        let failure = describe_failure(systemd, &unit, format!("{error:#}"), Vec::from_iter(config)).await?;
        return Ok(RuntimeProbe { failure: Some(failure), ..RuntimeProbe::default() });
    }
    let inspection = within(2 * PROBE_TIMEOUT, inspect::inspect_runtime(systemd, &facts.kubelet, &facts.install_dir));
    let runtime = inspection.await.context("cannot inspect the container runtime")?;
    let config_directory = runtime.setup.cni_config_dir.clone();
    Ok(RuntimeProbe {
        failure: None,
        missing_oci_runtime: find_missing_oci_runtime(&runtime, cri.pid().await?)?,
        network: cri.complaint().await?.map(|error| NetworkFailure { error, config_directory }),
        data_directory: runtime.runtime.data_dir,
    })
}

/// For a runtime that does not answer, so that its process cannot be traced to a unit.
async fn find_runtime_unit(systemd: &Systemd, kubelet: &Kubelet, plans: &Plans) -> Result<String> {
    if let Some(unit) = plans.find_runtime_unit(kubelet.socket()) {
        return Ok(unit);
    }
    // By convention, a runtime's socket is in a directory that has its unit's name.
    let unit = format!("{}.service", disk::parent(kubelet.socket()).file_name().unwrap_or_default().display());
    let is_embedded = kubelet.distribution.host != KubeletHost::Systemd
        && (kubelet.socket().starts_with("/run/k3s") || systemd.activity(&unit).await? == Activity::Missing);
    Ok(if is_embedded { kubelet.unit.clone() } else { unit })
}

fn find_missing_oci_runtime(runtime: &RuntimeFacts, pid: u32) -> Result<Option<String>> {
    let Some(program) = &runtime.setup.oci_runtime else { return Ok(None) };
    let process_path = process::read_environment(pid)?.remove("PATH").unwrap_or_default();
    let search_path = format!("{}:{process_path}", runtime.runtime.search_path());
    // An absolute `program` replaces the directory that it is joined to.
    let is_installed = std::env::split_paths(&search_path)
        .any(|directory| access(&directory.join(program), AccessFlags::X_OK).is_ok());
    Ok((!is_installed).then(|| program.clone()))
}

pub async fn probe_kubelet(systemd: &Systemd, kubelet: &Kubelet) -> Result<Option<UnitFailure>> {
    let error = if systemd.activity(&kubelet.unit).await? != Activity::Running {
        format!("{} is not running", kubelet.unit)
    } else if let Some(url) = &kubelet.health_url
        && let Err(error) = health::check(url).await
    {
        format!("{error:#}")
    } else {
        return Ok(None);
    };
    let mut config_paths = vec![kubelet.flags_file(), kubelet.settings_file()];
    config_paths.extend(kubelet.config_file.clone());
    config_paths.extend(kubelet.service.environment_files.iter().map(PathBuf::from));
    describe_failure(systemd, &kubelet.unit, error, config_paths).await.map(Some)
}

/// `error` says why the kubelet's configuration cannot be read, and names the file.
pub async fn describe_unreadable_kubelet(unit: &str, error: &anyhow::Error) -> UnitFailure {
    let error = format!("its configuration cannot be read: {error:#}");
    let config_files = read_config_files(split_words(&error).find(|word| word.starts_with('/')).map(PathBuf::from));
    let symptoms = Symptoms { error, logs: systemd::logs(unit).await, config_files };
    UnitFailure { unit: unit.into(), is_stopped: false, symptoms }
}

pub async fn probe_stores(systemd: &Systemd, facts: &Facts, plans: &Plans) -> Result<Vec<StoreFailure>> {
    let is_superseded = plans.list_swaps().next().is_some() || facts.static_pod("etcd").is_some();
    let Some((change, unit)) = plans.newest_committed_store.as_ref().filter(|_| !is_superseded) else {
        return probe_open_stores(systemd, plans).await;
    };
    if matches!(systemd.activity(unit).await?, Activity::Running | Activity::Missing) {
        return Ok(Vec::new());
    }
    let command = systemd.service(unit).await?.command;
    let data_directory = process::flag(&command, "data-dir").map(PathBuf::from);
    Ok(vec![StoreFailure {
        change: change.clone(),
        is_committed: true,
        failure: describe_failure(systemd, unit, format!("{unit} is not running"), Vec::new()).await?,
        lost_data_directory: data_directory.filter(|directory| !has_store_data(directory)),
        is_served: false,
    }])
}

pub async fn probe_open_stores(systemd: &Systemd, plans: &Plans) -> Result<Vec<StoreFailure>> {
    let mut failures = Vec::new();
    for (change, swap) in plans.list_swaps() {
        let store = &swap.new;
        let has_data = has_store_data(&store.data_dir);
        let is_running = systemd.activity(&store.unit).await? == Activity::Running;
        let reply = swap.new_store_anywhere().await;
        let error = match &reply {
            _ if !is_running => format!("{} is not running", store.unit),
            Err(error) => format!("{error:#}"),
            Ok(_) if !has_data => format!("{} will not start again", store.unit),
            Ok(_) => continue,
        };
        failures.push(StoreFailure {
            change: change.clone(),
            is_committed: false,
            failure: describe_failure(systemd, &store.unit, error, Vec::new()).await?,
            lost_data_directory: (!has_data).then(|| store.data_dir.clone()),
            is_served: reply.is_ok(),
        });
    }
    Ok(failures)
}

fn has_store_data(data_directory: &Path) -> bool {
    ["member/snap/db", SEEDED].iter().any(|file| data_directory.join(file).exists())
}

async fn describe_failure(systemd: &Systemd, unit: &str, error: String, config: Vec<PathBuf>) -> Result<UnitFailure> {
    let config_files = read_config_files(config.into_iter().chain([Path::new(UNIT_DIR).join(unit)]));
    Ok(UnitFailure {
        unit: unit.into(),
        is_stopped: systemd.activity(unit).await? == Activity::Stopped,
        symptoms: Symptoms { error, logs: systemd::logs(unit).await, config_files },
    })
}

/// A file that is missing or unreadable has no flags.
pub fn read_config_files(paths: impl IntoIterator<Item = PathBuf>) -> Vec<ConfigFile> {
    let read_config_file = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let flags = split_words(&text).filter(|word| word.starts_with("--")).map(String::from).collect();
        ConfigFile { path, flags }
    };
    paths.into_iter().map(read_config_file).collect()
}
