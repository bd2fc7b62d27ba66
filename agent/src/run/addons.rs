//! Verifies and undoes what `kubeadm upgrade` does to kube-proxy and CoreDNS, which run on other nodes too.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Host, components::ApiServerDeadline};
use crate::{
    distribution::KUBEADM_ADMIN,
    engine::Report,
    error::ProgramFailed,
    host::{
        kube::{Kube, Pod},
        program,
    },
    inspect::addons::{AddonField, AddonWorkload, Addons, IMAGE_POINTER, get_if_present},
    journal::{checksummed, saved::UPGRADED_ADDONS},
};

/// A kubelet may take a minute or two to watch again after the API server's restart.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(240);
const IMAGE_PULL_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a rollout must look blocked before that is accepted.
const BLOCKED_AFTER: Duration = Duration::from_secs(20);
/// kube-proxy has no readiness probe, so its pod is Ready for a moment even if it exits at start-up.
const STEADY: Duration = Duration::from_secs(3);
/// In a large cluster, so many healthy pods verify the new version, and the rollout goes on by itself.
const SAMPLE_SIZE: usize = 10;
const INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq)]
enum Rollout {
    Complete,
    /// Every new pod is healthy, and others are still to come.
    Partial {
        ready_count: usize,
    },
    /// The same, and only pods on ignored nodes, or that no node can take, hold up the rest.
    Blocked,
    Starting {
        ready_count: usize,
        pod: String,
    },
    ImageMissing {
        reason: String,
    },
    Crashed {
        pod: String,
        node: String,
    },
}

/// `pods` are the workload's. Those on `ignored_nodes` were unhealthy before, or their node was down.
fn evaluate_rollout(workload: &Value, pods: &[Pod], ignored_nodes: &BTreeSet<String>) -> Rollout {
    let image = workload.pointer(IMAGE_POINTER).and_then(Value::as_str);
    let is_new =
        |pod: &&Pod| pod.spec.containers.first().map(|container| &*container.image) == image && !pod.is_terminating();
    let is_ignored = |pod: &&Pod| {
        // A DaemonSet's pod needs no free node, while CoreDNS has none in a cluster that is cordoned.
        let is_unschedulable = workload["kind"] != "DaemonSet"
            && pod.status.condition("PodScheduled").is_some_and(|condition| condition["reason"] == "Unschedulable");
        is_unschedulable || ignored_nodes.contains(&pod.spec.node_name)
    };
    let (ignored_pods, other_pods): (Vec<&Pod>, Vec<&Pod>) = pods.iter().partition(is_ignored);
    let new_pods: Vec<&Pod> = other_pods.iter().copied().filter(is_new).collect();
    for pod in &new_pods {
        let (name, node) = (pod.metadata.name.clone(), pod.spec.node_name.clone());
        for status in &pod.status.container_statuses {
            let restart_count = status["restartCount"].as_u64().unwrap_or(0);
            if restart_count > 1 || (restart_count == 1 && status["state"]["running"].is_null()) {
                return Rollout::Crashed { pod: name, node };
            }
            if let Some(reason) =
                status["state"]["waiting"]["reason"].as_str().filter(|reason| reason.contains("Image"))
            {
                let reason = format!("{node} cannot get {} for pod {name} ({reason})", image.unwrap_or_default());
                return Rollout::ImageMissing { reason };
            }
        }
    }
    let ready_count = new_pods.iter().filter(|pod| pod.status.is_ready()).count();
    if let Some(pod) = new_pods.iter().find(|pod| !pod.status.is_ready()) {
        return Rollout::Starting { ready_count, pod: pod.metadata.name.clone() };
    }
    let status = &workload["status"];
    let (expected, updated) = match workload["kind"] == "DaemonSet" {
        true => (&status["desiredNumberScheduled"], &status["updatedNumberScheduled"]),
        false => (&workload["spec"]["replicas"], &status["updatedReplicas"]),
    };
    let is_observed = status["observedGeneration"].as_i64() >= workload["metadata"]["generation"].as_i64();
    let expected_count = expected.as_u64().unwrap_or(0);
    let listed_count = pods.iter().filter(is_new).count() as u64;
    let is_complete = is_observed && updated.as_u64().unwrap_or(0) >= expected_count && listed_count >= expected_count;
    let is_unavailable = |pod: &&Pod| pod.is_terminating() || !pod.status.is_ready();
    let is_blocked = is_observed
        && pods.len() as u64 >= expected_count
        && ignored_pods.iter().any(is_unavailable)
        && !other_pods.iter().any(is_unavailable);
    match (is_complete, is_blocked) {
        (true, _) => Rollout::Complete,
        (false, true) => Rollout::Blocked,
        (false, false) => Rollout::Partial { ready_count },
    }
}

/// Records what kubeadm has left, for the undo, and waits for the rollouts that it has started.
pub async fn verify(host: &Host, addons: &Addons, report: &Report) -> Result<()> {
    let kube = Kube::new(Path::new(KUBEADM_ADMIN))?;
    let mut upgraded = Vec::new();
    for field in &addons.fields {
        let object = get_if_present(&kube, &field.object).await?.unwrap_or_default();
        upgraded.push(object.pointer(&field.pointer).cloned().unwrap_or_default());
    }
    checksummed::write(&host.dir.note(UPGRADED_ADDONS), &upgraded)?;
    let rollouts = addons.workloads.iter().map(|workload| wait_for_rollout(&kube, workload, report));
    futures_util::future::try_join_all(rollouts).await.map(drop)
}

async fn wait_for_rollout(kube: &Kube, addon: &AddonWorkload, report: &Report) -> Result<()> {
    let name = &addon.name;
    let Some(workload) = get_if_present(kube, &addon.object).await? else { return Ok(()) };
    let is_unchanged = workload.pointer(IMAGE_POINTER).and_then(Value::as_str) == Some(&addon.image);
    if is_unchanged || workload["spec"]["updateStrategy"]["type"] == "OnDelete" {
        return Ok(());
    }
    let mut api_deadline = ApiServerDeadline::default();
    let ignored_nodes = addon.unhealthy_nodes.iter().cloned().collect();
    let mut last = (None, Instant::now());
    loop {
        let read_started = Instant::now();
        let read = async {
            let workload: Value = kube.get(&addon.object).await?;
            let pods: Vec<Pod> = kube.list(&addon.pods).await?;
            anyhow::Ok(evaluate_rollout(&workload, &pods, &ignored_nodes))
        };
        let rollout = match read.await {
            Ok(reading) => reading,
            Err(error) => {
                api_deadline.check(format!("{error:#}"))?;
                sleep(INTERVAL).await;
                continue;
            }
        };
        api_deadline.reset();
        if last.0.as_ref() != Some(&rollout) {
            last.1 = Instant::now();
        }
        let unchanged_for = last.1.elapsed();
        match &rollout {
            Rollout::Complete if unchanged_for >= STEADY => return Ok(()),
            Rollout::Partial { ready_count } | Rollout::Starting { ready_count, .. } if *ready_count > SAMPLE_SIZE => {
                report.note(format!("{ready_count} new pods of {name} were healthy, and its rollout goes on"));
                return Ok(());
            }
            Rollout::Blocked if unchanged_for >= BLOCKED_AFTER => {
                report.note(format!(
                    "the rollout of {name} waits for nodes that were down, unhealthy or cordoned before"
                ));
                return Ok(());
            }
            Rollout::Crashed { pod, node } => {
                let message = format!("the pod kube-system/{pod} on {node} exits at start-up");
                bail!(ProgramFailed { message, output: fetch_log(kube, pod).await });
            }
            Rollout::ImageMissing { reason } if unchanged_for >= IMAGE_PULL_TIMEOUT => {
                bail!("{reason}; load that image on every node, or let them reach its registry")
            }
            _ if unchanged_for >= PROGRESS_TIMEOUT => {
                let timeout = humantime::format_duration(PROGRESS_TIMEOUT);
                bail!(
                    "the rollout of {name} has made no progress for {timeout}; see `kubectl -n kube-system get pods -o wide`"
                )
            }
            _ => report.now_and_then(|| format!("waiting for the rollout of {name}")),
        }
        last.0 = Some(rollout);
        // Listing takes longer in a larger cluster, and must not keep its API server busy.
        sleep(INTERVAL.max(4 * read_started.elapsed())).await;
    }
}

async fn fetch_log(kube: &Kube, pod: &str) -> Vec<String> {
    let path = format!("/api/v1/namespaces/kube-system/pods/{pod}/log?tailLines={}", program::LOG_LINES);
    let fetch = async { anyhow::Ok(kube.stream(&path, Duration::from_secs(5)).await?.text().await?) };
    program::last_lines(&fetch.await.unwrap_or_else(|error| format!("cannot read its log: {error:#}")))
}

/// Sets each field back, unless someone has edited it since the upgrade.
pub async fn restore(host: &Host, fields: &[AddonField], report: &Report) -> Result<()> {
    let kube = Kube::new(Path::new(KUBEADM_ADMIN))?;
    let upgraded: Vec<Value> = host.read_recorded(UPGRADED_ADDONS)?;
    for (index, field) in fields.iter().enumerate() {
        let Some(mut object) = get_if_present(&kube, &field.object).await? else { continue };
        let Some(current) = object.pointer_mut(&field.pointer).filter(|current| **current != field.value) else {
            continue;
        };
        if upgraded.get(index).is_some_and(|upgraded| upgraded != current) {
            report.note(format!("{} of {} was edited after the upgrade; that edit stays", field.pointer, field.object));
            continue;
        }
        current.clone_from(&field.value);
        let part = if object["data"].is_null() { "spec" } else { "data" };
        let metadata = json!({ "resourceVersion": object["metadata"]["resourceVersion"] });
        kube.patch(&field.object, &json!({ "metadata": metadata, part: object[part] })).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_pod(node: &str, image: &str, is_ready: bool, container: Value) -> Pod {
        let conditions = json!([{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }]);
        let pod = json!({
            "metadata": { "name": format!("proxy-{node}") },
            "spec": { "nodeName": node, "containers": [{ "image": image }] },
            "status": { "conditions": conditions, "containerStatuses": [container] },
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_deployment_that_no_node_can_take_is_blocked() {
        let workload = json!({
            "kind": "Deployment",
            "spec": { "replicas": 2, "template": { "spec": { "containers": [{ "image": "new" }] } } },
            "status": { "updatedReplicas": 1 },
        });
        let mut pending = build_pod("", "new", false, json!({}));
        pending.status.conditions.push(json!({ "type": "PodScheduled", "reason": "Unschedulable" }));
        let pods = [build_pod("a", "old", true, json!({})), pending];
        assert_eq!(evaluate_rollout(&workload, &pods, &BTreeSet::new()), Rollout::Blocked);
    }

    #[test]
    fn a_rollout_is_judged_by_its_new_pods_on_healthy_nodes() {
        let evaluate = |updated_count: u64, second: Pod, ignored: &[&str]| {
            let workload = json!({
                "kind": "DaemonSet",
                "metadata": { "generation": 2 },
                "spec": { "template": { "spec": { "containers": [{ "image": "new" }] } } },
                "status": { "observedGeneration": 2, "desiredNumberScheduled": 2, "updatedNumberScheduled": updated_count },
            });
            let first = build_pod("a", "new", true, json!({ "state": { "running": {} } }));
            evaluate_rollout(&workload, &[first, second], &ignored.iter().map(|node| node.to_string()).collect())
        };
        let running = json!({ "state": { "running": {} } });
        let crashing = json!({ "restartCount": 1, "state": { "waiting": { "reason": "CrashLoopBackOff" } } });
        let pulling = json!({ "state": { "waiting": { "reason": "ImagePullBackOff" } } });

        assert_eq!(evaluate(2, build_pod("b", "new", true, running.clone()), &[]), Rollout::Complete);
        assert_eq!(evaluate(1, build_pod("b", "old", true, running), &[]), Rollout::Partial { ready_count: 1 });
        // An ignored node excuses an unfinished rollout only if its pod is what holds it up.
        assert_eq!(evaluate(1, build_pod("b", "old", false, json!({})), &["b"]), Rollout::Blocked);
        assert_eq!(evaluate(1, build_pod("b", "old", true, json!({})), &["c"]), Rollout::Partial { ready_count: 1 });
        let crashed = Rollout::Crashed { pod: "proxy-b".into(), node: "b".into() };
        assert_eq!(evaluate(2, build_pod("b", "new", false, crashing.clone()), &[]), crashed);
        assert_eq!(evaluate(2, build_pod("b", "new", false, crashing), &["b"]), Rollout::Complete);
        assert!(matches!(evaluate(2, build_pod("b", "new", false, pulling), &[]), Rollout::ImageMissing { .. }));
    }
}
