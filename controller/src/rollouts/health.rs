//! Whether the workloads that a node had before its turn are as well as they were.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kube::api::ListParams;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::{Cluster, POD, REPLICA_SET, STATEFUL_SET, controller, is_ready, is_terminating, text};

/// What was unwell before holds nothing up, so this is a count and not a demand for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    namespace: String,
    kind: String,
    name: String,
    /// For a DaemonSet, on this node.
    ready: u64,
}

/// For each owner of a pod on the node, whether one is ready.
async fn owners(cluster: &Cluster, node: &str) -> Result<BTreeMap<[String; 3], bool>> {
    let owner = |pod: Value| {
        let parts = [&pod["metadata"]["namespace"], &controller(&pod)["kind"], &controller(&pod)["name"]];
        Some((parts.map(|part| text(part).to_owned()), is_ready(&pod) && !is_terminating(&pod)))
    };
    // From the API server's cache, which has an index by node.
    let mut owners = cluster
        .all(POD)
        .list(ListParams::default().fields(&format!("spec.nodeName={node}")).match_any(), owner)
        .await?;
    owners.sort();
    Ok(owners.into_iter().collect())
}

/// How many pods are ready, and how many are wanted. Nothing, for a workload that is gone or of another kind.
async fn replicas(cluster: &Cluster, namespace: &str, kind: &str, name: &str) -> Result<Option<[u64; 2]>> {
    let Some(kind) = [REPLICA_SET, STATEFUL_SET].into_iter().find(|it| it.1 == kind) else { return Ok(None) };
    let object = cluster.within(namespace, kind).get(name).await?;
    Ok(object
        .map(|it| [&it["status"]["readyReplicas"], &it["spec"]["replicas"]].map(|count| count.as_u64().unwrap_or(0))))
}

pub async fn baseline(cluster: &Cluster, node: &str) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for ([namespace, kind, name], _) in owners(cluster, node).await?.into_iter().filter(|(_, is_ready)| *is_ready) {
        let ready = if kind == "DaemonSet" {
            Some(1)
        } else {
            replicas(cluster, &namespace, &kind, &name).await?.map(|it| it[0])
        };
        workloads.extend(ready.map(|ready| Workload { namespace, kind, name, ready }));
    }
    Ok(workloads)
}

pub async fn check(cluster: &Cluster, node: &str, baseline: &[Workload]) -> Result<()> {
    let owners = if baseline.is_empty() { BTreeMap::new() } else { owners(cluster, node).await? };
    for Workload { namespace, kind, name, ready: before } in baseline {
        let [ready, wanted] = match owners.get(&[namespace, kind, name].map(String::clone)) {
            Some(is_ready) if kind == "DaemonSet" => [u64::from(*is_ready), 1],
            _ => replicas(cluster, namespace, kind, name).await?.unwrap_or_default(),
        };
        ensure!(ready >= wanted.min(*before), "the {kind} {namespace}/{name} has {ready} ready pods, and had {before}");
    }
    Ok(())
}
