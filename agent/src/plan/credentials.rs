//! Plans `[credentials]`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use quanty_api::{Change, Renewal};

use super::{CertificateProof, Plan, StaticPodProof, Step, kubeadm};
use crate::{
    host::{kube::Pod, process::flag},
    inspect::{Facts, StaticPod, credentials::ServingCertificate},
    releases::present_version,
};

/// They read their kubeconfigs once.
const RESTARTED: [(&str, u16); 2] = [("kube-controller-manager", 10257), ("kube-scheduler", 10259)];
/// They take a new certificate as they run.
const RELOADING: [&str; 2] = ["kube-apiserver", "etcd"];

pub fn renew(plan: &mut Plan, facts: &Facts, change: &Change) -> Result<()> {
    let found = &facts.named.certificates;
    let signer = || {
        let program = facts.programs.get("kubeadm").context("kubeadm is not on this node; install it")?;
        anyhow::Ok((present_version(facts)?, program))
    };
    if change.renews(Renewal::ControlPlane) {
        // One Change can then go to every node.
        if facts.api_server().is_none() {
            plan.notes.push("this node runs no control plane, so it has none of its certificates".into());
        } else {
            ensure!(found.can_sign, "this node lacks ca.key; renew the certificates wherever their authority is kept");
            let (version, program) = signer()?;
            for call in kubeadm::renew(facts, &version, program)? {
                plan.then(Step::Kubeadm(call));
            }
            plan.notes.push("copies of admin.conf, such as ~/.kube/config, keep the old certificate".into());
        }
    }
    if change.renews(Renewal::Kubelet) {
        let kubeconfig = &facts.kubelet.kubeconfig;
        ensure!(
            found.kubelet_pair.is_some() || found.is_kubelet_certificate_embedded,
            "{} must embed its certificate, or name one file for the certificate and its key, such as kubelet-client-current.pem",
            kubeconfig.display()
        );
        let signer = found
            .can_sign
            .then(|| signer().and_then(|(version, program)| kubeadm::sign_for_kubelet(facts, &version, program)))
            .transpose()?;
        if signer.is_none() {
            facts.cluster().context(
                "a worker gets its certificate from the API server, and must join again if that has expired",
            )?;
        }
        if let Some(path) = &found.kubelet_pair {
            plan.then(Step::RenewKubeletCertificate { path: path.clone(), signer: signer.clone() });
        }
        if found.is_kubelet_certificate_embedded {
            plan.then(Step::RenewEmbeddedCertificate { path: kubeconfig.clone(), signer });
        }
        renew_serving_certificate(plan, &found.kubelet_serving);
    }
    let renewed = list_renewed_paths(facts, change);
    let pods = facts.cluster().map(|cluster| &cluster.pods[..]).unwrap_or_default();
    // A mount of all of the host is for monitoring, and not for a credential.
    for pod in pods.iter().filter(|pod| !pod.is_mirror() && !pod.is_finished() && mounts_any(pod, &renewed, 2)) {
        plan.notes.push(format!("pod {} mounts a renewed file, and is not a static pod; restart it", pod.id()));
    }
    Ok(())
}

fn renew_serving_certificate(plan: &mut Plan, serving: &ServingCertificate) {
    match serving {
        // The kubelet makes a new pair at its start if there is none, and never otherwise.
        ServingCertificate::SelfSigned { certificate, .. } => {
            for path in [certificate.clone(), certificate.with_extension("key")] {
                plan.then(Step::DeleteFile { path });
            }
        }
        ServingCertificate::Foreign(path) => plan.notes.push(format!(
            "the kubelet serves with {}, which another authority has issued; renew it there",
            path.display()
        )),
        ServingCertificate::Rotated => plan.notes.push(
            "the kubelet rotates its serving certificate by itself; `kubectl get csr` shows a request that waits for approval".into(),
        ),
        ServingCertificate::Unknown => {}
    }
}

fn list_renewed_paths(facts: &Facts, change: &Change) -> Vec<PathBuf> {
    let found = &facts.named.certificates;
    let mut paths = Vec::new();
    if change.renews(Renewal::ControlPlane) {
        paths.extend(found.list_control_plane_paths());
    }
    if change.renews(Renewal::Kubelet) {
        paths.extend(
            found
                .kubelet_pair
                .iter()
                .flat_map(|path| [path.clone(), path.with_file_name("kubelet-client-current.pem")]),
        );
        paths.extend(found.is_kubelet_certificate_embedded.then(|| facts.kubelet.kubeconfig.clone()));
        if let ServingCertificate::SelfSigned { certificate, .. } = &found.kubelet_serving {
            paths.push(certificate.clone());
        }
    }
    paths
}

/// Whether `pod` mounts one of `paths`, or a directory above one that is at least `minimum_depth` levels below the root.
fn mounts_any(pod: &Pod, paths: &[PathBuf], minimum_depth: usize) -> bool {
    let sources = pod.spec.volumes.iter().filter_map(|volume| volume["hostPath"]["path"].as_str()).map(Path::new);
    sources
        .filter(|source| source.components().count() > minimum_depth)
        .any(|source| paths.iter().any(|path| path.starts_with(source)))
}

/// The running static pods that may have read one of `renewed` at their start, and so must restart.
pub fn find_consumers<'a>(facts: &'a Facts, renewed: &[PathBuf]) -> Vec<&'a StaticPod> {
    let is_running =
        |id: String| facts.runtime().is_ok_and(|runtime| runtime.running_pods().any(|pod| pod.pod() == id));
    let is_consumer = |pod: &&StaticPod| {
        !RELOADING.contains(&&*pod.pod.metadata.name)
            && mounts_any(&pod.pod, renewed, 0)
            && is_running(pod.id(&facts.name))
    };
    facts.static_pods.iter().filter(is_consumer).collect()
}

/// What follows the kubelet's restart, in the apply and in the undo alike.
pub fn take_up(facts: &Facts, change: &Change, is_undo: bool) -> Vec<Step> {
    let found = &facts.named.certificates;
    let api_server = facts.api_server().filter(|_| change.renews(Renewal::ControlPlane));
    let mut proof = CertificateProof {
        // This waits for the Node's Lease, and an undo must not wait for the API server.
        of_kubelet: !is_undo && change.renews(Renewal::Kubelet) && (facts.cluster.is_ok() || api_server.is_some()),
        kubelet: facts.kubelet.unit.clone(),
        kubelet_serving: match &found.kubelet_serving {
            ServingCertificate::SelfSigned { certificate, url } if change.renews(Renewal::Kubelet) => {
                Some((url.clone(), certificate.clone()))
            }
            _ => None,
        },
        api_manifest: api_server.map(|it| it.manifest.clone()),
        kubeconfigs: found.kubeconfigs.clone(),
        guarded_ports: Vec::new(),
    };
    // One that is down would wait out the kubelet's back-off.
    let mut required = Vec::from_iter(api_server.filter(|_| facts.cluster.is_err()));
    for (pod, port) in
        RESTARTED.iter().filter_map(|(name, port)| Some((api_server.and(facts.static_pod(name))?, *port)))
    {
        proof
            .guarded_ports
            .push(flag(&pod.command_line(), "secure-port").and_then(|it| it.parse().ok()).unwrap_or(port));
        required.push(pod);
    }
    let mut others = find_consumers(facts, &list_renewed_paths(facts, change));
    others.retain(|pod| !required.iter().any(|known| known.manifest == pod.manifest));

    let mut steps = Vec::new();
    let pods: Vec<String> = required.iter().chain(&others).map(|pod| pod.id(&facts.name)).collect();
    if !pods.is_empty() {
        let socket = facts.kubelet.socket().to_owned();
        let was_healthy = |pod: &&&StaticPod| {
            facts.named.baseline.as_ref().is_some_and(|baseline| baseline.static_pods.contains(&pod.manifest))
        };
        let manifests =
            required.iter().chain(others.iter().filter(was_healthy)).map(|pod| pod.manifest.clone()).collect();
        steps.extend([
            Step::StopUnit { unit: facts.kubelet.unit.clone() },
            Step::RemoveStaticPods { socket: socket.clone(), pods },
            Step::StartUnit { unit: facts.kubelet.unit.clone() },
            Step::ProveStaticPods(StaticPodProof {
                socket,
                manifests,
                replaced: None,
                is_undo: false,
                fails_on_exit: !is_undo,
            }),
        ]);
    }
    if proof.of_kubelet || proof.kubelet_serving.is_some() || api_server.is_some() {
        steps.push(Step::ProveCertificates(proof));
    }
    steps
}
