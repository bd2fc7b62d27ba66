//! Probes the static pods of a control plane through the runtime, so it needs no API server.

use anyhow::{Context, Result, ensure};

use super::{PROBE_TIMEOUT, units::read_config_files};
use crate::{
    doctor::observation::{StaticPodFailure, Symptoms},
    host::{
        cri::{
            Cri,
            proto::{Container, Sandbox, SandboxState},
        },
        health, pod_logs, within,
    },
    inspect::{Facts, StaticPod},
};

/// In the order of their dependencies.
const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub async fn probe_control_plane(facts: &Facts) -> Result<Vec<StaticPodFailure>> {
    let Some(directory) = &facts.kubelet.static_pod_dir else { return Ok(Vec::new()) };
    let cri = Cri::new(facts.kubelet.socket());
    let listing = within(PROBE_TIMEOUT, async { tokio::try_join!(cri.sandboxes(), cri.containers()) }).await;
    let (sandboxes, containers) = listing.context("cannot list the static pods")?;
    let mut failures = Vec::new();
    for name in COMPONENTS {
        let manifest =
            facts.static_pod(name).map_or(directory.join(format!("{name}.yaml")), |pod| pod.manifest.clone());
        if !manifest.exists() {
            continue;
        }
        let symptoms = match StaticPod::read(&manifest) {
            Ok(pod) => probe_pod(&pod, &facts.name, &sandboxes, &containers).await,
            Err(error) => Some(Symptoms { error: format!("{error:#}"), ..Symptoms::default() }),
        };
        if let Some(symptoms) = symptoms {
            let symptoms = Symptoms { config_files: read_config_files([manifest.clone()]), ..symptoms };
            failures.push(StaticPodFailure { name: name.into(), manifest, symptoms });
        }
    }
    Ok(failures)
}

async fn probe_pod(pod: &StaticPod, node: &str, sandboxes: &[Sandbox], containers: &[Container]) -> Option<Symptoms> {
    let pod_id = pod.id(node);
    let own_sandboxes = sandboxes.iter().filter(|sandbox| sandbox.pod() == pod_id);
    let Some(sandbox) = own_sandboxes.max_by_key(|sandbox| sandbox.state() == SandboxState::Ready) else {
        return Some(Symptoms { error: "the kubelet has not started it".into(), ..Symptoms::default() });
    };
    for spec in &pod.pod.spec.containers {
        let is_running = containers.iter().any(|container| {
            container.pod_sandbox_id == sandbox.id && container.name() == spec.name && container.is_running()
        });
        let error = if !is_running {
            format!("the container {} is not running", spec.name)
        } else if spec.name == "kube-apiserver"
            && let Err(error) = check_api_server(pod).await
        {
            format!("{error:#}")
        } else {
            continue;
        };
        return Some(Symptoms { error, logs: pod_logs::read_last_lines(sandbox, &spec.name), ..Symptoms::default() });
    }
    None
}

/// An API server that refuses anonymous requests answers 401 or 403, which is no failure.
async fn check_api_server(pod: &StaticPod) -> Result<()> {
    let url = format!("{}/readyz", pod.url());
    if url.contains("$(") {
        // Only the container's environment has the address.
        return Ok(());
    }
    let status = health::get(&url, None).await?.status();
    ensure!(!status.is_server_error(), "{url} answers {status}");
    Ok(())
}
