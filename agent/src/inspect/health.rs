//! What is healthy on a node before a change. The change counts as applied only if the same is healthy afterwards.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Facts, StaticPod};
use crate::host::{cri::Cri, dns, health, kube::Kube};

const KUBE_PROXY_URL: &str = "http://127.0.0.1:10256/healthz";
pub const DNS_SERVICE: &str = "/api/v1/namespaces/kube-system/services/kube-dns";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// Whether the runtime reported both itself and the pod network as ready.
    pub is_runtime_ready: bool,
    /// Whether the API server answered, and had the Node as Ready. Its Lease is then being renewed too.
    pub is_node_ready: bool,
    /// The manifests of the static pods that ran, and passed their probes.
    pub static_pods: Vec<PathBuf>,
    /// Those that had a ready pod on this node.
    pub daemon_sets: Vec<DaemonSet>,
    /// Set if kube-proxy answered there.
    pub kube_proxy_url: Option<String>,
    /// Set if the cluster's DNS Service answered it.
    pub dns_query: Option<DnsQuery>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DaemonSet {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnsQuery {
    pub server: SocketAddr,
    pub name: String,
}

impl Facts {
    /// Whether `pod` was healthy before the change. Without a baseline, every pod counts as healthy.
    pub fn was_healthy(&self, pod: &StaticPod) -> bool {
        self.named.baseline.as_ref().is_none_or(|baseline| baseline.static_pods.contains(&pod.manifest))
    }
}

pub fn format_lease_path(node: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}")
}

/// A check that fails here only leaves its subject out of the baseline. None if no kubelet runs on a runtime.
pub async fn record_baseline(facts: &Facts) -> Option<Baseline> {
    let runtime = facts.runtime.as_ref().ok().filter(|_| facts.kubelet.running)?;
    // `facts.cluster` also fails for a stale admin.conf, which says nothing about the kubelet's own access.
    let has_admin_kubeconfig = Path::new(facts.kubelet.distribution.admin_kubeconfig).exists();
    let own_view = match facts.cluster.is_err() && has_admin_kubeconfig {
        true => super::read_cluster_as_kubelet(&facts.kubelet).await.ok(),
        false => None,
    };
    let cluster = facts.cluster.as_ref().ok().or(own_view.as_ref());
    let cri = Cri::new(&runtime.runtime.socket);
    let (runtime_status, static_pods, kube_proxy, dns_query) = tokio::join!(
        cri.complaint(),
        join_all(facts.static_pods.iter().map(|pod| is_static_pod_healthy(facts, &cri, pod))),
        health::check(KUBE_PROXY_URL),
        find_dns_query(facts, cluster.is_some()),
    );
    let ready_pods =
        cluster.iter().flat_map(|cluster| &cluster.pods).filter(|pod| pod.status.is_ready() && !pod.is_terminating());
    let daemon_sets = ready_pods.filter_map(|pod| {
        let owner = pod.controller().filter(|owner| owner.kind == "DaemonSet")?;
        Some(DaemonSet { namespace: pod.metadata.namespace.clone(), name: owner.name.clone() })
    });
    let healthy_pods = facts.static_pods.iter().zip(static_pods).filter(|(_, is_healthy)| *is_healthy);
    Some(Baseline {
        is_runtime_ready: matches!(runtime_status, Ok(None)),
        is_node_ready: cluster.is_some_and(|cluster| cluster.is_node_ready),
        static_pods: healthy_pods.map(|(pod, _)| pod.manifest.clone()).collect(),
        daemon_sets: daemon_sets.collect(),
        kube_proxy_url: kube_proxy.is_ok().then(|| KUBE_PROXY_URL.into()),
        dns_query,
    })
}

async fn is_static_pod_healthy(facts: &Facts, cri: &Cri, pod: &StaticPod) -> bool {
    let Ok(runtime) = &facts.runtime else { return false };
    let id = pod.id(&facts.name);
    let Some(sandbox) = runtime.running_pods().find(|sandbox| sandbox.pod() == id) else { return false };
    let address = cri.get_pod_address(&sandbox.id).await;
    for spec in &pod.pod.spec.containers {
        let mut runs =
            runtime.containers.iter().filter(|run| run.pod_sandbox_id == sandbox.id && run.name() == spec.name);
        if !runs.any(|run| run.is_running()) {
            return false;
        }
        if let Some(url) = spec.get_probe_url(&address)
            && health::check(&url).await.is_err()
        {
            return false;
        }
    }
    true
}

async fn find_dns_query(facts: &Facts, is_api_server_reachable: bool) -> Option<DnsQuery> {
    is_api_server_reachable.then_some(())?;
    let service: Value = Kube::new(&facts.kubelet.kubeconfig).ok()?.get(DNS_SERVICE).await.ok()?;
    let address: IpAddr = service["spec"]["clusterIP"].as_str()?.parse().ok()?;
    let domain = facts.kubelet.config.get("clusterDomain").and_then(Value::as_str).unwrap_or("cluster.local");
    let query = DnsQuery { server: (address, 53).into(), name: format!("kubernetes.default.svc.{domain}") };
    // One lost datagram must not take DNS out of the baseline.
    for _ in 0..2 {
        if dns::check_resolves(query.server, &query.name).await.is_ok() {
            return Some(query);
        }
    }
    None
}
