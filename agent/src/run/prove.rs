//! The proof that a kubelet works on a runtime. It trusts the runtime's own lists: a status in the API server may
//! be from before the change, and a probe may be answered by a container that should be gone.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::{Host, components::RuntimeState};
use crate::{
    engine::Report,
    error::ProgramFailed,
    host::{
        Look,
        cri::{Cri, proto::SandboxState},
        kube::{Kube, Pod},
        systemd,
        vigil::Vigil,
        wait_for,
    },
    inspect::{StaticPod, static_pods},
    plan::Proof,
};

/// How long an undo waits for an API server that runs on this very node.
const OWN_API_SERVER_LIMIT: Duration = Duration::from_secs(45);
/// How long an undo waits for the test pod without the API server, which most CNI plugins need to give an address.
const OFFLINE_NETWORK_LIMIT: Duration = Duration::from_secs(15);
const COMPONENT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn prove(host: &Host, proof: &Proof, report: &Report) -> Result<()> {
    let (systemd, cri, node) = (host.systemd().await?, Cri::new(&proof.runtime.socket), &host.plan.node);
    // The runtime comes first, because its exit makes the kubelet exit too.
    let mut vigils = [Vigil::over(systemd, &proof.runtime.unit).await?, Vigil::over(systemd, &proof.kubelet).await?];
    let mut manifests = proof.static_pod_dir.as_deref().map(static_pods).unwrap_or_default();
    manifests.retain(|it| proof.ready_before.contains(&it.id(node)));
    let counted = |it: &StaticPod| (it.id(node), it.pod.spec.containers.len());
    let on_host: Vec<_> = manifests.iter().filter(|it| it.pod.spec.host_network).map(counted).collect();
    let all: Vec<_> = manifests.iter().map(counted).chain(proof.test_pod.clone().map(|pod| (pod, 1))).collect();
    let serves_api = manifests.iter().any(|it| it.pod.metadata.name == "kube-apiserver");
    let (began, kube) = (Instant::now(), Kube::new(&host.plan.kubeconfig));
    // What an undo has to say, if the node works and yet the time runs out. It cannot mend a pod's own troubles.
    let mut shortfall = None;
    let mut last_component_check = began;

    let look = async || {
        if let Some(why) = check_units(&mut vigils, !proof.needs_api_server).await? {
            shortfall = None;
            return Ok(Look::Waiting(why));
        }
        if proof.needs_api_server && last_component_check.elapsed() > COMPONENT_INTERVAL {
            check_components(&cri, &proof.ready_before).await?;
            last_component_check = Instant::now();
        }
        let local = async |expected| {
            running_locally(&cri, expected, proof.test_pod.as_deref().unwrap_or_default())
                .await
                .unwrap_or_else(|error| Look::Waiting(format!("{error:#}")))
        };
        if let Look::Waiting(why) = local(&on_host).await {
            return Ok(Look::Waiting(why));
        }
        let seen = match &kube {
            Ok(kube) => tokio::try_join!(kube.node(node), kube.pods_on(node)).map_err(|error| format!("{error:#}")),
            Err(error) => Err(format!("{error:#}")),
        };
        host.offline.replace(seen.as_ref().err().cloned());
        let waits_for_api = proof.needs_api_server || (serves_api && began.elapsed() < OWN_API_SERVER_LIMIT);
        Ok(match (local(&all).await, seen) {
            (Look::Waiting(why), seen) if seen.is_ok() || waits_for_api || began.elapsed() < OFFLINE_NETWORK_LIMIT => {
                Look::Waiting(why)
            }
            (Look::Waiting(why), _) => {
                Look::Done(Some(format!("the API server was away, so the pod network was not proved: {why}")))
            }
            (_, Err(why)) if waits_for_api => Look::Waiting(why),
            (_, Err(_)) => Look::Done(Some(
                "the API server was away, so only static pods were proved; the others start when it is back".into(),
            )),
            (_, Ok((node, _))) if !node.status.is_ready() => Look::Waiting("the node is not Ready".into()),
            (Look::Done(running), Ok((_, pods))) => {
                shortfall = missed(&pods, &proof.ready_before, &running);
                shortfall.clone().map_or(Look::Done(None), Look::Waiting)
            }
        })
    };
    let note = match wait_for(proof.timeout, look).await {
        Err(_) if !proof.needs_api_server && shortfall.is_some() && began.elapsed() >= proof.timeout => shortfall,
        outcome => outcome?,
    };
    note.into_iter().for_each(|note| report.note(note));
    Ok(())
}

/// A unit that exits fails an apply, with its own log. An undo waits for it: early in a boot, the kubelet exits until its
/// runtime answers.
pub(super) async fn check_units(vigils: &mut [Vigil<'_>], is_undo: bool) -> Result<Option<String>> {
    for vigil in vigils {
        if vigil.has_exited().await? {
            let message = format!("{} exited", vigil.unit);
            ensure!(is_undo, ProgramFailed { message, output: systemd::logs(vigil.unit).await });
            return Ok(Some(message));
        }
    }
    Ok(None)
}

/// Fails if a component that was ready before has exited at start-up. A runtime that does not answer is left to the caller.
pub(super) async fn check_components(cri: &Cri, ready_before: &[String]) -> Result<()> {
    match RuntimeState::read(cri).await {
        Ok(state) => state.check_components(cri, |sandbox| ready_before.contains(&sandbox.pod())).await,
        Err(_) => Ok(()),
    }
}

/// The ids of all running containers, once each expected pod has its number of them.
async fn running_locally(cri: &Cri, expected: &[(String, usize)], test_pod: &str) -> Result<Look<BTreeSet<String>>> {
    let (sandboxes, mut containers) = tokio::try_join!(cri.sandboxes(), cri.containers())?;
    containers.retain(|container| container.is_running());
    for (pod, count) in expected {
        let sandbox = sandboxes.iter().find(|sandbox| sandbox.pod() == *pod && sandbox.state() == SandboxState::Ready);
        let Some(sandbox) =
            sandbox.filter(|it| containers.iter().filter(|member| member.pod_sandbox_id == it.id).count() >= *count)
        else {
            return Ok(Look::Waiting(format!("the static pod {pod} is not running")));
        };
        if pod == test_pod && cri.sandbox_status(&sandbox.id).await?.network.is_none_or(|network| network.ip.is_empty())
        {
            return Ok(Look::Waiting(format!("the test pod {pod} has no address")));
        }
    }
    Ok(Look::Done(containers.into_iter().map(|container| container.id).collect()))
}

/// Whether a pod is ready, in containers that are among the `running` ones of this runtime.
pub(super) fn is_ready_here(pod: &Pod, running: &BTreeSet<String>) -> bool {
    let runs_here = |status: &serde_json::Value| {
        status["containerID"].as_str().and_then(|id| id.split_once("://")).is_some_and(|(_, id)| running.contains(id))
    };
    pod.status.is_ready() && pod.status.container_statuses.iter().all(runs_here)
}

/// Names a pod that should be ready again, and is not.
pub(super) fn missed(pods: &[Pod], ready_before: &[String], running: &BTreeSet<String>) -> Option<String> {
    let mut expected = pods.iter().filter(|pod| !(pod.is_finished() || pod.is_terminating()));
    let pod = expected.find(|pod| !is_ready_here(pod, running) && ready_before.contains(&pod.id()))?;
    Some(format!("pod {} was ready before, and is not now", pod.id()))
}
