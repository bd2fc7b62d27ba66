//! Verifies that all of the baseline is healthy again. It runs only in an apply, so it never blocks an undo.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use reqwest::StatusCode;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Host,
    components::{ApiServerDeadline, RuntimeState, Unhealthy, wait_until_healthy},
    prove::{check_units, is_ready_here},
    static_pods::{ExitPolicy, StaticPodChecker},
};
use crate::{
    host::{
        cri::Cri,
        dns, health,
        kube::{self, Kube, Pod},
        process_clock, retry,
        vigil::Vigil,
    },
    inspect::{
        addons::get_if_present,
        health::{DNS_SERVICE, DaemonSet, DnsQuery, format_lease_path},
    },
    plan::NodeCheck,
};

const TIMEOUT: Duration = Duration::from_secs(180);
const INTERVAL: Duration = Duration::from_millis(100);
/// Queries go to the DNS pods in turn, so one answer does not show that all are reachable.
const DNS_QUERY_COUNT: usize = 5;

/// Shows that the running kubelet reaches the API server. The Node's Ready condition cannot: it stays true for most of a
/// minute after the kubelet has lost contact.
pub struct LeaseChecker {
    path: String,
    /// A renewal after this time is the running kubelet's. None if only a renewal during the check counts.
    kubelet_started_at: Option<Timestamp>,
    first_renewal: Option<Value>,
}

impl LeaseChecker {
    pub fn new(node: &str, kubelet_started_at: Option<Timestamp>) -> Self {
        Self { path: format_lease_path(node), kubelet_started_at, first_renewal: None }
    }

    pub async fn check(&mut self, kube: &Kube) -> Result<()> {
        let lease: Value = kube.get(&self.path).await?;
        ensure!(self.is_renewed(&lease["spec"]["renewTime"]), "the kubelet does not renew the Node's Lease");
        Ok(())
    }

    /// The kubelet writes the time of this node's own clock.
    fn is_renewed(&mut self, renewal: &Value) -> bool {
        let renewed_at = renewal.as_str().and_then(|text| text.parse::<Timestamp>().ok());
        let is_after_start =
            renewed_at.zip(self.kubelet_started_at).is_some_and(|(renewed, started)| renewed > started);
        is_after_start || self.first_renewal.get_or_insert_with(|| renewal.clone()) != renewal
    }
}

pub async fn verify(host: &Host, check: &NodeCheck) -> Result<()> {
    let baseline = &check.baseline;
    let systemd = host.systemd().await?;
    let cri = Cri::new(&check.socket);
    let mut kubelet = [Vigil::over(systemd, &check.kubelet).await?];
    let mut static_pods =
        StaticPodChecker::new(&cri, &host.plan.node, &baseline.static_pods, ExitPolicy::FailUnlessTransient)?;
    let kubelet_pid = systemd.main_pid(&check.kubelet).await?.filter(|_| !check.needs_new_lease);
    let mut lease = LeaseChecker::new(&host.plan.node, kubelet_pid.map(process_clock::get_start_time).transpose()?);
    let mut api_deadline = ApiServerDeadline::default();
    let started = Instant::now();

    let check_once = async || {
        check_units(&mut kubelet, false).await?;
        let (state, runtime_problem) = match tokio::try_join!(RuntimeState::read(&cri), cri.complaint()) {
            Ok(reading) => reading,
            Err(error) => return Ok(Some(Unhealthy::from_error(&error))),
        };
        if let Some(problem) = runtime_problem.filter(|_| baseline.is_runtime_ready) {
            return Ok(Some(Unhealthy::new(problem)));
        }
        if let Some(unhealthy) = static_pods.check(&state).await? {
            return Ok(Some(unhealthy));
        }
        if baseline.is_node_ready {
            let contact = async {
                let (kube, node, pods) = host.fetch_node_and_pods().await?;
                lease.check(&kube).await?;
                anyhow::Ok((node, pods))
            };
            let (node, pods) = match contact.await {
                Ok(objects) => objects,
                Err(error) => {
                    return api_deadline.check(format!("{error:#}")).map(|reason| Some(Unhealthy::new(reason)));
                }
            };
            api_deadline.reset();
            if !node.status.is_ready() {
                let message = node.status.condition("Ready").and_then(|condition| condition["message"].as_str());
                return Ok(Some(Unhealthy::new(format!("the Node is not Ready: {}", message.unwrap_or("no status")))));
            }
            if let Some(unhealthy) = check_pods(check, &cri, &state, &pods).await? {
                return Ok(Some(unhealthy));
            }
        }
        if let Some(url) = &baseline.kube_proxy_url
            && let Err(error) = health::check(url).await
        {
            return Ok(Some(Unhealthy::new(format!("kube-proxy is not healthy: {error}"))));
        }
        Ok((started.elapsed() < check.minimum_duration).then(|| Unhealthy::new("the change has only just been made")))
    };
    wait_until_healthy(TIMEOUT, INTERVAL, check_once).await
}

async fn check_pods(check: &NodeCheck, cri: &Cri, state: &RuntimeState, pods: &[Pod]) -> Result<Option<Unhealthy>> {
    let running = state.list_stable_containers(Timestamp::now());
    for daemon_set in &check.baseline.daemon_sets {
        let members: Vec<&Pod> =
            pods.iter().filter(|pod| is_member(pod, daemon_set) && !pod.is_terminating()).collect();
        if members.iter().any(|pod| is_ready_here(pod, &running)) {
            continue;
        }
        let is_members = |uid: &str| members.iter().any(|pod| pod.metadata.uid == uid);
        state.check_components(cri, |sandbox| is_members(sandbox.uid())).await?;
        if members.is_empty() && is_deleted(check.admin_kubeconfig.as_deref(), daemon_set).await {
            continue;
        }
        let reason = format!(
            "the DaemonSet {}/{} had a ready pod on this node before, and has none now",
            daemon_set.namespace, daemon_set.name
        );
        let statuses = members.iter().flat_map(|pod| &pod.status.container_statuses);
        let container = statuses.filter(|status| status["ready"] != true).find_map(|status| status["name"].as_str());
        let sandbox = state.sandboxes.iter().find(|sandbox| is_members(sandbox.uid()));
        return Ok(Some(match sandbox.zip(container) {
            Some((sandbox, container)) => Unhealthy::in_container(reason, sandbox, container),
            None => Unhealthy::new(reason),
        }));
    }
    let has_image = |image: &String| {
        pods.iter().any(|pod| pod.is_mirror() && pod.spec.containers.iter().any(|spec| spec.image == *image))
    };
    let missing = check.mirror_pod_image.as_ref().filter(|image| !has_image(image));
    Ok(missing
        .map(|image| Unhealthy::new(format!("the kubelet has not published a mirror pod with the image {image}"))))
}

fn is_member(pod: &Pod, daemon_set: &DaemonSet) -> bool {
    pod.metadata.namespace == daemon_set.namespace
        && pod.controller().is_some_and(|owner| owner.kind == "DaemonSet" && owner.name == daemon_set.name)
}

/// Only a control plane can tell: a kubelet may not read DaemonSets.
async fn is_deleted(admin_kubeconfig: Option<&Path>, daemon_set: &DaemonSet) -> bool {
    let Some(Ok(kube)) = admin_kubeconfig.map(Kube::new) else { return false };
    let path = format!("/apis/apps/v1/namespaces/{}/daemonsets/{}", daemon_set.namespace, daemon_set.name);
    kube.probe(&path).await.is_err_and(|error| kube::rejection(&error) == Some(StatusCode::NOT_FOUND))
}

/// Through the Service's address, so this covers kube-proxy's rules and the pod network too.
pub async fn verify_dns(host: &Host, query: &DnsQuery) -> Result<()> {
    let resolve_repeatedly = async || {
        for _ in 0..DNS_QUERY_COUNT {
            dns::check_resolves(query.server, &query.name).await?;
        }
        Ok(())
    };
    // A Change can remove the cluster's DNS on purpose, as k3s's `disable: coredns` does.
    let is_service_deleted = async || {
        let Ok(kube) = Kube::new(&host.plan.kubeconfig) else { return false };
        matches!(get_if_present(&kube, DNS_SERVICE).await, Ok(None))
    };
    let check = async || match resolve_repeatedly().await {
        Err(_) if is_service_deleted().await => Ok(()),
        outcome => outcome,
    };
    retry(TIMEOUT, check).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_renewal_by_the_running_kubelet_counts() {
        let started_at = "2030-01-01T00:00:10Z".parse().ok();
        let [before, after] = ["2030-01-01T00:00:09.900000Z", "2030-01-01T00:00:10.500000Z"].map(|time| json!(time));
        let mut lease = LeaseChecker::new("w1", started_at);
        assert_eq!([&before, &before, &after].map(|time| lease.is_renewed(time)), [false, false, true]);
        assert!(LeaseChecker::new("w1", started_at).is_renewed(&after));

        // Also if the clock was set back in between.
        let mut lease = LeaseChecker::new("w1", None);
        assert_eq!([&after, &after, &before].map(|time| lease.is_renewed(time)), [false, false, true]);
    }
}
