//! Steps that try a unit out, or a runtime before the kubelet is given to it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use quanty_api::CgroupDriver;

use crate::{
    host::{
        Look,
        cri::{Cri, proto::*},
        process, retry,
        systemd::{Activity, Systemd},
        vigil::Vigil,
        wait_for,
    },
    journal::Journal,
    runtimes::Runtime,
};

const HUNG_LIMIT: Duration = Duration::from_secs(20);
const NETWORK_LIMIT: Duration = Duration::from_secs(10);

pub async fn stays_up(systemd: &Systemd, unit: &str) -> Result<()> {
    // Only a service has a process.
    let pid = async || systemd.main_pid(unit).await.unwrap_or_default();
    let first = pid().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let is_same = pid().await.is_none_or(|now| Some(now) == first);
    ensure!(is_same && systemd.activity(unit).await? != Activity::Troubled, "{unit} exited after its start");
    Ok(())
}

pub async fn start(systemd: &Systemd, runtime: &Runtime, limit: Duration) -> Result<()> {
    let cri = Cri::new(&runtime.socket);
    if systemd.main_pid(&runtime.unit).await?.is_some()
        && retry(HUNG_LIMIT, async || cri.version().await).await.is_err()
    {
        // Its containers outlive this.
        systemd.stop(&runtime.unit).await?;
    }
    systemd.start(&runtime.unit, limit).await?;
    Vigil::over(systemd, &runtime.unit).await?.await_answer(limit, async || cri.version().await).await
}

/// Runs on the host's network, because CNI plugins such as Calico refuse a pod that the API server does not know.
pub async fn run_container(journal: &Journal, runtime: &Runtime, image: &str, driver: CgroupDriver) -> Result<()> {
    let cri = Cri::new(&runtime.socket);
    wait_for(NETWORK_LIMIT, async || Ok(cri.complaint().await?.map_or(Look::Done(()), Look::Waiting))).await?;
    let mismatch = |found: CgroupDriver| {
        format!(
            "{runtime} uses the {found} cgroup driver, and the kubelet would use {driver}; \
             configure it for {driver}, or set runtime.cgroup_driver = \"{found}\""
        )
    };
    if let Some(stated) = cri.cgroup_driver().await {
        ensure!(stated == driver, mismatch(stated));
    }

    let logs = journal.scratch()?;
    let namespace_options =
        Some(NamespaceOptions { network: NamespaceMode::Node.into(), pid: NamespaceMode::Container.into() });
    let cgroup_parent = if driver == CgroupDriver::Systemd { "system.slice" } else { "/" };
    let sandbox = SandboxConfig {
        metadata: Some(SandboxMetadata {
            name: "quanty-trial".into(),
            uid: "quanty-trial".into(),
            namespace: "quanty".into(),
        }),
        log_directory: logs.path().display().to_string(),
        linux: Some(LinuxSandboxConfig {
            cgroup_parent: cgroup_parent.into(),
            security_context: Some(SandboxSecurity { namespace_options }),
        }),
    };
    let id = cri.run_sandbox(sandbox.clone()).await?;
    let config = ContainerConfig {
        metadata: Some(ContainerMetadata { name: "trial".into(), attempt: 0 }),
        image: Some(ImageSpec { image: image.into(), user_specified_image: image.into() }),
        log_path: "trial.log".into(),
        linux: Some(LinuxContainerConfig { security_context: Some(ContainerSecurity { namespace_options }) }),
    };
    let request =
        CreateContainerRequest { pod_sandbox_id: id.clone(), config: Some(config), sandbox_config: Some(sandbox) };
    let found = cri.run_container(request).await.and_then(|container| driver_of(&container));
    cri.remove_sandbox(&id).await?;
    found?.filter(|found| *found != driver).map_or(Ok(()), |found| bail!(mismatch(found)))
}

/// Under the systemd driver, each container is a scope of its own. A container in a virtual machine shows nothing.
fn driver_of(container: &str) -> Result<Option<CgroupDriver>> {
    let paths: Vec<String> =
        process::cgroups()?.into_iter().flat_map(|(_, paths)| paths).filter(|path| path.contains(container)).collect();
    let is_scope = paths.iter().any(|path| path.contains(&format!("{container}.scope")));
    Ok((!paths.is_empty()).then_some(if is_scope { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs }))
}
