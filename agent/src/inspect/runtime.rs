//! The runtime that serves the kubelet's socket.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use quanty_api::{CgroupDriver, RuntimeKind};
use toml::Table;

use super::Kubelet;
use crate::{
    host::{
        cri::{Cri, proto},
        disk, process,
        program::Program,
        systemd::{Service, Systemd},
    },
    runtimes::{Installation, Runtime, Setup, containerd, crio},
};

#[derive(Default)]
pub struct RuntimeFacts {
    pub runtime: Runtime,
    /// None for a runtime that quanty does not know.
    pub kind: Option<RuntimeKind>,
    pub version: proto::VersionReply,
    pub service: Service,
    pub setup: Setup,
    /// The first of the CNI plugin directories that is not empty, for runtimes that take only one.
    pub filled_cni_plugin_dir: Option<PathBuf>,
    pub cgroup_driver: Option<CgroupDriver>,
    pub containerd: Option<containerd::Config>,
    pub installed: Option<Installation>,
    pub images: Vec<proto::Image>,
    pub containers: Vec<proto::Container>,
    pub sandboxes: Vec<proto::Sandbox>,
}

impl RuntimeFacts {
    pub fn running_pods(&self) -> impl Iterator<Item = &proto::Sandbox> {
        self.sandboxes.iter().filter(|sandbox| sandbox.state() == proto::SandboxState::Ready)
    }
}

pub async fn inspect(systemd: &Systemd, kubelet: &Kubelet, install_dir: &Path) -> Result<RuntimeFacts> {
    let cri = Cri::new(kubelet.socket());
    let (version, pid) = (cri.version().await?, cri.pid().await?);
    // Such is cri-dockerd.
    let pid = if pid == 1 { systemd.pid_behind(&kubelet.socket().canonicalize()?).await? } else { pid };
    let unit = systemd.unit_of(pid).await?;
    let program =
        std::fs::read_link(format!("/proc/{pid}/exe")).with_context(|| format!("cannot find the program of {unit}"))?;
    let record = Installation::record_of(install_dir, &unit);
    let mut facts = RuntimeFacts {
        service: systemd.service(&unit).await?,
        runtime: Runtime {
            unit,
            socket: kubelet.socket().into(),
            program_dir: program.parent().map(Into::into),
            ..Runtime::default()
        },
        installed: record.map(|record| disk::read_json(&record)).transpose()?.flatten(),
        cgroup_driver: cri.cgroup_driver().await,
        images: cri.images().await?,
        containers: cri.containers().await?,
        sandboxes: cri.sandboxes().await?,
        version,
        ..RuntimeFacts::default()
    };
    if let Some(installed) = &facts.installed {
        facts.setup = Setup { data_dir: Some(installed.data_dir.clone()), ..installed.setup.clone() };
    }
    match &*facts.version.runtime_name {
        "containerd" => read_containerd(&mut facts, &process::command_line(pid)?).await?,
        "cri-o" => read_crio(&mut facts).await?,
        _ => {}
    }
    facts.runtime.data_dir.clone_from(&facts.setup.data_dir);
    if let Some(installed) = &facts.installed {
        (facts.kind, facts.runtime) = (Some(installed.spec.kind), installed.runtime.clone());
    }
    let is_filled = |dir: &&PathBuf| disk::list(dir).is_ok_and(|plugins| !plugins.is_empty());
    facts.filled_cni_plugin_dir = facts.setup.cni_plugin_dirs.iter().find(is_filled).cloned();
    Ok(facts)
}

/// Asks the runtime's own program, which knows its defaults and how it merges its files.
async fn ask(runtime: &Runtime, words: &[&str]) -> Result<Table> {
    let output = Program::new(words).env("PATH", runtime.search_path()).run(Duration::from_secs(30)).await;
    let table =
        output.and_then(|text| text.parse().map_err(|error: toml::de::Error| anyhow::anyhow!("{}", error.message())));
    table.with_context(|| format!("cannot read the settings of {runtime} with `{}`", words.join(" ")))
}

async fn read_containerd(facts: &mut RuntimeFacts, command_line: &[String]) -> Result<()> {
    let file = process::flag(command_line, "config").or(process::flag(command_line, "c"));
    let dump = [&["containerd"], &file.map(|file| vec!["--config", file]).unwrap_or_default()[..], &["config", "dump"]]
        .concat();
    let runtime = &facts.runtime;
    let (effective, defaults) =
        tokio::try_join!(ask(runtime, &dump), ask(runtime, &["containerd", "config", "default"]))?;
    let config = containerd::Config { effective, defaults };

    let mut hosts = Vec::new();
    for registry in config.registry_dirs().iter().flat_map(|dir| disk::list(dir).unwrap_or_default()) {
        // containerd, too, passes over a file that it cannot read.
        let file = disk::read_text(&registry.join("hosts.toml")).ok().flatten().and_then(|text| text.parse().ok());
        hosts.extend(file.map(|file| (registry.file_name().unwrap_or_default().to_string_lossy().into_owned(), file)));
    }
    facts.setup = config.setup(&hosts);
    if let Some(root) = process::flag(command_line, "root") {
        facts.setup.data_dir = Some(root.into());
    }
    (facts.runtime.import, facts.runtime.export) =
        containerd::image_commands(&facts.runtime.socket, &config.snapshotter(), &facts.version.runtime_version);
    (facts.kind, facts.containerd) = (Some(RuntimeKind::Containerd), Some(config));
    Ok(())
}

async fn read_crio(facts: &mut RuntimeFacts) -> Result<()> {
    let socket = facts.runtime.socket.to_string_lossy();
    let config = ask(&facts.runtime, &["crio", "status", "--socket", &socket, "config"]).await?;
    (facts.runtime.import, facts.runtime.export) = crio::image_commands(&config);
    // A packaged CRI-O's mirrors are in registries.conf, which the next one reads too. Those that quanty wrote go with it.
    let (read, recorded) = (crio::setup(&config), std::mem::take(&mut facts.setup));
    facts.setup = Setup { data_dir: recorded.data_dir.or(read.data_dir.clone()), mirrors: recorded.mirrors, ..read };
    facts.kind = Some(RuntimeKind::CriO);
    Ok(())
}
