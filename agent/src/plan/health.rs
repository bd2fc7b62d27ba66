//! Plans the steps that verify, after any kind of change, that what was healthy before is healthy again.

use std::{path::PathBuf, time::Duration};

use super::{NodeCheck, Plan, Step};
use crate::inspect::Facts;

/// The time that a runtime gets to notice a file, where no other step has waited for anything.
const FILE_NOTICE_PERIOD: Duration = Duration::from_millis(500);

/// None for a change that does not concern pods, and on a node whose kubelet or runtime was down before.
pub fn build_node_check(plan: &Plan, facts: &Facts, socket: PathBuf) -> Option<NodeCheck> {
    let mut baseline = facts.named.baseline.clone()?;
    let steps = || plan.apply.iter().map(|task| &task.step);
    if steps().any(|step| matches!(step, Step::Store { .. })) {
        let etcd_manifest = facts.static_pod("etcd").map(|pod| &pod.manifest);
        baseline.static_pods.retain(|manifest| Some(manifest) != etcd_manifest);
    }
    // k3s and RKE2 run kube-proxy themselves, unless their configuration has this key.
    let disables_kube_proxy = |step: &Step| step.text().is_some_and(|(_, text)| text.contains("disable-kube-proxy"));
    if steps().any(disables_kube_proxy) {
        baseline.kube_proxy_url = None;
    }
    // A kubelet that keeps running has a Lease from before the change, which says nothing about a new API server.
    let api_manifest = facts.api_server().map(|pod| &pod.manifest);
    let is_kubelet = |unit: &String| *unit == facts.kubelet.unit;
    let needs_new_lease = steps().fold(false, |needs_new_lease, step| match step {
        Step::StartUnit { unit } | Step::RestartUnit { unit } if is_kubelet(unit) => false,
        Step::ProveStaticPods(proof) if proof.replaced.is_some() => {
            proof.manifests.iter().any(|path| Some(path) == api_manifest)
        }
        _ => needs_new_lease,
    });
    let has_waited = steps().any(|step| {
        matches!(
            step,
            Step::Prove(_)
                | Step::ProveKubelet(_)
                | Step::ProveStaticPods(_)
                | Step::ProveUnit { .. }
                | Step::Store { .. }
        )
    });
    Some(NodeCheck {
        baseline,
        kubelet: facts.kubelet.unit.clone(),
        socket,
        admin_kubeconfig: facts.is_control_plane().then(|| facts.kubelet.distribution.admin_kubeconfig.into()),
        needs_new_lease,
        mirror_pod_image: None,
        minimum_duration: if has_waited { Duration::ZERO } else { FILE_NOTICE_PERIOD },
    })
}

/// Goes before the site's checks and the uncordon. `socket` is that of the runtime in use at that point.
pub fn add_node_check(plan: &mut Plan, facts: &Facts, socket: PathBuf) {
    if let Some(check) = build_node_check(plan, facts, socket) {
        plan.then(Step::VerifyNode(check));
    } else if let Some(error) = facts.runtime.as_ref().err().filter(|_| facts.named.needs_baseline) {
        plan.notes.push(format!(
            "the node's health is not compared with before, since its runtime cannot be inspected: {error}"
        ));
    }
}

/// Goes after the uncordon, since evicted DNS pods may have no other node to run on.
pub fn add_dns_check(plan: &mut Plan, facts: &Facts) {
    if let Some(query) = facts.named.baseline.as_ref().and_then(|baseline| baseline.dns_query.clone()) {
        plan.then(Step::VerifyDns(query));
    }
}
