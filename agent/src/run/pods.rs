//! Steps that empty a runtime while the kubelet is stopped: through CRI, or by force when it does not answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use nix::sys::signal::Signal;

use crate::{
    engine::Report,
    host::{
        cni,
        cri::{Cri, proto::Container},
        disk, process, retry,
    },
    runtimes::Runtime,
};

const DEFAULT_GRACE_SECONDS: u32 = 30;
/// The kubelet is stopped meanwhile, and any pod may ask for years.
const LONGEST_GRACE_SECONDS: u32 = 600;
/// The API server takes no request once it is told to stop, yet waits out its grace period for open watches.
pub(super) const API_SERVER_GRACE_SECONDS: u32 = 1;
const SWEEP_GRACE: Duration = Duration::from_secs(5);
const KILL_LIMIT: Duration = Duration::from_secs(15);

/// Each tier needs the later ones until it is gone.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    PodNetwork,
    /// CNI agents are among these.
    HostNetwork,
    ApiServer,
    Store,
}

/// All of them, unless `only` names some.
pub async fn remove(socket: &Path, only: Option<&[String]>) -> Result<()> {
    let cri = Cri::new(socket);
    cri.version().await?;
    let (mut sandboxes, containers) = tokio::try_join!(cri.sandboxes(), cri.containers())?;
    sandboxes.retain(|sandbox| only.is_none_or(|pods| pods.contains(&sandbox.pod())));
    let mut tiers: BTreeMap<Tier, Vec<(&str, Vec<&Container>)>> = BTreeMap::new();
    for sandbox in &sandboxes {
        let members: Vec<_> =
            containers.iter().filter(|it| it.pod_sandbox_id == sandbox.id && it.is_running()).collect();
        let runs = |name: &str| sandbox.is_static() && members.iter().any(|container| container.name() == name);
        let tier = match cri.sandbox_status(&sandbox.id).await?.on_host_network() {
            _ if runs("etcd") => Tier::Store,
            _ if runs("kube-apiserver") => Tier::ApiServer,
            true => Tier::HostNetwork,
            false => Tier::PodNetwork,
        };
        tiers.entry(tier).or_default().push((&sandbox.id, members));
    }
    let mut outcomes = Vec::new();
    for (tier, pods) in &tiers {
        let remove_pod = async |(id, members): &(&str, Vec<&Container>)| {
            let grace =
                |container: &Container| match container.annotations.get("io.kubernetes.pod.terminationGracePeriod") {
                    _ if *tier == Tier::ApiServer => API_SERVER_GRACE_SECONDS,
                    seconds => seconds
                        .and_then(|seconds| seconds.parse().ok())
                        .unwrap_or(DEFAULT_GRACE_SECONDS)
                        .min(LONGEST_GRACE_SECONDS),
                };
            // Removing the sandbox kills a container that could not be stopped.
            join_all(members.iter().map(|container| cri.stop_container(&container.id, grace(container)))).await;
            // One that the kubelet had just asked for cannot be removed until it has started. The first try is
            // apart, since a slow CNI plugin may need longer than the retries get.
            match cri.remove_sandbox(id).await {
                Err(_) => retry(KILL_LIMIT, async || cri.remove_sandbox(id).await).await,
                removed => removed,
            }
        };
        outcomes.extend(join_all(pods.iter().map(remove_pod)).await);
    }
    outcomes.into_iter().collect()
}

/// They are other programs' files, so each is kept in `displaced_directory`.
pub fn move_torn_cni_records(displaced_directory: &Path, report: &Report) -> Result<()> {
    for record in cni::find_torn_records()? {
        let kept = displaced_directory.join("cni").join(record.file_name().unwrap_or_default());
        disk::write(&kept, &disk::read(&record)?.unwrap_or_default(), 0o600)?;
        disk::remove(&record)?;
        report.note(format!(
            "{} was torn, and would have kept its pod from stopping; it is now {}",
            record.display(),
            kept.display()
        ));
    }
    Ok(())
}

pub async fn sweep(
    spare: Option<&Runtime>,
    cgroup_root: &str,
    cni_plugin_dirs: &[PathBuf],
    report: &Report,
) -> Result<()> {
    let mut spared = BTreeSet::new();
    if let Some(cri) = spare.map(|runtime| Cri::new(&runtime.socket)) {
        let (sandboxes, containers) = tokio::try_join!(cri.sandboxes(), cri.containers())?;
        spared.extend(sandboxes.into_iter().map(|it| it.id).chain(containers.into_iter().map(|it| it.id)));
    }
    let strays = || -> Result<Vec<u32>> {
        let processes = process::cgroups()?.into_iter();
        Ok(processes.filter(|(_, paths)| is_stray(paths, cgroup_root, &spared)).map(|(pid, _)| pid).collect())
    };

    let found = strays()?;
    if !found.is_empty() {
        report.progress(format!("ending {} processes of pods by force", found.len()));
        found.into_iter().for_each(|pid| process::signal(pid, Signal::SIGTERM));
        let _ = process::await_end(strays, None, SWEEP_GRACE).await;
        process::await_end(strays, Some(Signal::SIGKILL), KILL_LIMIT).await?;
    }

    let mut attachments = cni::pod_attachments()?;
    attachments.retain(|attachment| !spared.contains(&attachment.container_id));
    // A plugin may need its agent or the API server, and a leaked address is no reason to keep the node down.
    let outcomes = join_all(attachments.iter().map(|attachment| attachment.release(cni_plugin_dirs))).await;
    for (attachment, outcome) in attachments.iter().zip(outcomes) {
        if let Err(error) = outcome {
            report.note(format!("the address of sandbox {} may still be taken: {error:#}", attachment.container_id));
        }
    }
    for namespace in attachments.iter().filter_map(cni::Attachment::namespace) {
        disk::unmount(&namespace)?;
        disk::remove(&namespace)?;
    }
    Ok(())
}

/// Whether a process is in one of this kubelet's pods, and in none of the containers to spare.
fn is_stray(cgroups: &[String], cgroup_root: &str, spared: &BTreeSet<String>) -> bool {
    let depth = cgroup_root.split('/').filter(|part| !part.is_empty()).count();
    // Only at that depth: a cluster inside a Docker container has a `kubepods` of its own, further down.
    let in_a_pod = |path: &String| {
        let mut parts = path.split('/').skip(1 + depth);
        parts.next().is_some_and(|part| part.contains("kubepods")) && parts.any(|part| part.contains("pod"))
    };
    let is_spared = |path: &String| path.split(|c: char| !c.is_ascii_hexdigit()).any(|id| spared.contains(id));
    cgroups.iter().any(in_a_pod) && !cgroups.iter().any(is_spared)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_kubelets_unknown_containers_are_strays() {
        let spared = BTreeSet::from(["abc123".to_owned()]);
        for (path, root, expected) in [
            ("/kubepods.slice/kubepods-pod1.slice/cri-containerd-def456.scope", "/", true),
            ("/kubepods/besteffort/pod1/def456", "/", true),
            ("/k.slice/k-kubepods.slice/k-kubepods-pod1.slice/crio-def456.scope", "/k", true),
            ("/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc123.scope", "/", false),
            ("/kubepods/besteffort/pod1/abc123", "/", false),
            ("/system.slice/docker-1.scope/kubepods/pod1/def456", "/", false),
            ("/system.slice/kubelet.service", "/", false),
        ] {
            assert_eq!(is_stray(&["/".into(), path.into()], root, &spared), expected, "{path}");
        }
    }
}
