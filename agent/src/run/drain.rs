//! The steps that drain a node.

use std::time::Duration;

use anyhow::{Result, ensure};
use quanty_api::Drain;
use tokio::time::Instant;

use super::{Host, evictions::Evictions};
use crate::{engine::Report, host::cri::Cri, plan::drain::refuse_blockers, runtimes::Runtime};

/// Before an undo, a drain in which no pod has moved for this long is given up.
const EVACUATION_STALL: Duration = Duration::from_secs(45);

pub async fn drain(host: &Host, spec: &Drain, runtime: Option<&Runtime>, report: &Report) -> Result<()> {
    let (kube, _) = host.kube().await?;
    let deadline = Instant::now() + spec.timeout;
    // The second pass is for pods that were bound just before the cordon. A pod that tolerates it would never stop.
    for _ in 0..2 {
        let pods = kube.pods_on(&host.plan.node).await?;
        refuse_blockers(&pods, spec)?;
        Evictions::new(&kube, &host.plan.node, &pods, spec, runtime).run(deadline, spec.timeout, report).await?;
    }
    Ok(())
}

/// Pods that a drain would refuse stay, and restart in place with their data.
pub async fn evacuate(host: &Host, spec: &Drain, runtime: &Runtime, kubelet: &str, report: &Report) -> Result<()> {
    let (kube, node) = host.kube().await?;
    let pods = kube.pods_on(&host.plan.node).await?;
    let evictions = Evictions::new(&kube, &host.plan.node, &pods, spec, Some(runtime));
    if evictions.is_done() {
        return Ok(());
    }
    let cri = Cri::new(&runtime.socket);
    cri.version().await?;
    ensure!(!cri.containers().await?.is_empty(), "nothing runs on {runtime}");
    ensure!(host.systemd().await?.main_pid(kubelet).await?.is_some(), "{kubelet} is not running");
    ensure!(node.status.is_ready(), "the node is not Ready");
    evictions.run(Instant::now() + spec.timeout, EVACUATION_STALL, report).await
}
