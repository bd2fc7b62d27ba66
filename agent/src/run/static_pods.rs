//! The proof that static pods run. It asks the runtime and the pods themselves, so it needs no API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail};
use tokio::time::Instant;
use tracing::warn;

use super::{
    Host,
    components::{RuntimeState, Unhealthy, check_exit, wait_until_healthy},
    pods::API_SERVER_GRACE_SECONDS,
};
use crate::{
    error::ProgramFailed,
    host::{
        cri::{
            Cri,
            proto::{Container, ContainerState, Sandbox},
        },
        health, pod_logs,
    },
    inspect::StaticPod,
    journal::{checksummed, saved::STARTED_STATIC_PODS},
    plan::StaticPodProof,
};

const LIMIT: Duration = Duration::from_secs(180);
/// A container without an HTTP probe has to stay up this long.
const STEADY: Duration = Duration::from_secs(3);

/// What the exit of a container means.
#[derive(Clone, Copy, PartialEq)]
pub enum ExitPolicy {
    /// An undo: the kubelet restarts it.
    Wait,
    /// Several pods start together, and may need some tries to find each other.
    FailUnlessTransient,
    /// Only its own manifest has changed.
    Fail,
}

/// Checks a set of static pods, again and again.
pub struct StaticPodChecker<'a> {
    cri: &'a Cri,
    node: &'a str,
    /// In the order in which they need each other.
    pods: Vec<StaticPod>,
    policy: ExitPolicy,
    /// The uids of pods that ran from an earlier version of a manifest.
    stale_uids: BTreeSet<String>,
    /// For each tier, the containers that existed when the tiers before it were first all healthy.
    early_containers: BTreeMap<u8, BTreeSet<String>>,
    first_seen: BTreeMap<String, Instant>,
}

fn get_tier(pod: &StaticPod) -> u8 {
    match &*pod.pod.metadata.name {
        "etcd" => 0,
        "kube-apiserver" => 1,
        _ => 2,
    }
}

impl<'a> StaticPodChecker<'a> {
    pub fn new(cri: &'a Cri, node: &'a str, manifests: &[PathBuf], policy: ExitPolicy) -> Result<Self> {
        let mut pods = manifests.iter().map(|manifest| StaticPod::read(manifest)).collect::<Result<Vec<_>>>()?;
        pods.sort_by_key(get_tier);
        let (stale_uids, early_containers, first_seen) = Default::default();
        Ok(Self { cri, node, pods, policy, stale_uids, early_containers, first_seen })
    }

    fn find_sandbox<'s>(&self, state: &'s RuntimeState, pod: &StaticPod) -> Option<&'s Sandbox> {
        let id = pod.id(self.node);
        state.sandboxes.iter().find(|sandbox| sandbox.pod() == id && !self.stale_uids.contains(sandbox.uid()))
    }

    /// Returns the first pod that is not healthy, which is the cause of any later one.
    pub async fn check(&mut self, state: &RuntimeState) -> Result<Option<Unhealthy>> {
        for run in state.containers.iter().filter(|run| run.is_running()) {
            self.first_seen.entry(run.id.clone()).or_insert_with(Instant::now);
        }
        let mut first: Option<(u8, Unhealthy)> = None;
        for index in 0..self.pods.len() {
            let tier = get_tier(&self.pods[index]);
            // A pod with nothing before it here may depend on another node.
            let has_local_dependencies = get_tier(&self.pods[0]) < tier;
            if has_local_dependencies && first.as_ref().is_none_or(|(first_tier, _)| *first_tier == tier) {
                let existing = || state.containers.iter().map(|run| run.id.clone()).collect();
                self.early_containers.entry(tier).or_insert_with(existing);
            } else {
                self.early_containers.remove(&tier);
            }
            let finding = self.check_pod(state, &self.pods[index]).await?;
            first = first.or(finding.map(|unhealthy| (tier, unhealthy)));
        }
        Ok(first.map(|(_, unhealthy)| unhealthy))
    }

    async fn check_pod(&self, state: &RuntimeState, pod: &StaticPod) -> Result<Option<Unhealthy>> {
        let id = pod.id(self.node);
        let Some(sandbox) = self.find_sandbox(state, pod) else {
            return Ok(Some(Unhealthy::new(format!(
                "the kubelet has not started {id} from {}",
                pod.manifest.display()
            ))));
        };
        let mut first = None;
        for spec in &pod.pod.spec.containers {
            let reason = match state.find_newest_run(sandbox, &spec.name) {
                Some(run) if run.is_running() => match spec.get_probe_url(&self.cri.get_pod_address(&sandbox.id).await)
                {
                    Some(url) => health::check(&url).await.err().map(|error| format!("{id}: {error}")),
                    None => (!self.is_steady(run))
                        .then(|| format!("the container {} of {id} has only just started", spec.name)),
                },
                run => {
                    if let Some(run) = run {
                        self.apply_exit_policy(pod, sandbox, run).await?;
                    }
                    Some(format!("the container {} of {id} is not running", spec.name))
                }
            };
            first = first.or(reason.map(|reason| Unhealthy::in_container(reason, sandbox, &spec.name)));
        }
        Ok(first)
    }

    /// By the monotonic clock too, since the wall clock may have been set back.
    fn is_steady(&self, run: &Container) -> bool {
        let created = SystemTime::UNIX_EPOCH + Duration::from_nanos(run.created_at.max(0).unsigned_abs());
        created.elapsed().is_ok_and(|age| age >= STEADY)
            || self.first_seen.get(&run.id).is_some_and(|seen| seen.elapsed() >= STEADY)
    }

    async fn apply_exit_policy(&self, pod: &StaticPod, sandbox: &Sandbox, run: &Container) -> Result<()> {
        match self.policy {
            ExitPolicy::Fail if run.state() == ContainerState::Exited => {
                let message = format!("the container {} of {} exited", run.name(), sandbox.pod());
                bail!(ProgramFailed { message, output: pod_logs::read_last_lines(sandbox, run.name()) })
            }
            ExitPolicy::FailUnlessTransient => {
                let early = self.early_containers.get(&get_tier(pod));
                check_exit(self.cri, sandbox, run, early.is_some_and(|early| !early.contains(&run.id))).await
            }
            _ => Ok(()),
        }
    }

    /// The API server of a replaced manifest takes no more requests, yet would wait out its grace period.
    async fn stop_stale_api_server(&self, state: &RuntimeState, stopped: &mut BTreeSet<String>) {
        for sandbox in state.sandboxes.iter().filter(|sandbox| self.stale_uids.contains(sandbox.uid())) {
            let is_checked = self.pods.iter().any(|pod| pod.id(self.node) == sandbox.pod());
            if let Some(run) =
                state.find_newest_run(sandbox, "kube-apiserver").filter(|run| is_checked && run.is_running())
                && stopped.insert(sandbox.id.clone())
                && let Err(error) = self.cri.stop_container(&run.id, API_SERVER_GRACE_SECONDS).await
            {
                warn!("{error:#}; the kubelet will stop it");
            }
        }
    }
}

pub async fn prove(host: &Host, proof: &StaticPodProof) -> Result<()> {
    let cri = Cri::new(&proof.socket);
    let started_path = host.dir.note(STARTED_STATIC_PODS);
    let mut started: BTreeSet<String> = host.read_recorded(STARTED_STATIC_PODS)?;
    let policy = match proof {
        StaticPodProof { replaced: Some(_), is_undo: false, .. } => ExitPolicy::Fail,
        StaticPodProof { fails_on_exit: true, .. } => ExitPolicy::FailUnlessTransient,
        _ => ExitPolicy::Wait,
    };
    let mut checker = StaticPodChecker::new(&cri, &host.plan.node, &proof.manifests, policy)?;
    checker.stale_uids =
        if proof.is_undo { started.clone() } else { proof.replaced.iter().flatten().cloned().collect() };
    let mut stopped = BTreeSet::new();

    let check = async || {
        let state = match RuntimeState::read(&cri).await {
            Ok(state) => state,
            Err(error) => return Ok(Some(Unhealthy::from_error(&error))),
        };
        checker.stop_stale_api_server(&state, &mut stopped).await;
        // The undo must not take these pods for those of the restored manifests.
        for sandbox in checker.pods.iter().filter_map(|pod| checker.find_sandbox(&state, pod)) {
            if policy == ExitPolicy::Fail && started.insert(sandbox.uid().into()) {
                checksummed::write(&started_path, &started)?;
            }
        }
        checker.check(&state).await
    };
    wait_until_healthy(LIMIT, Duration::ZERO, check).await?;
    // One of them may have been the API server.
    host.offline.take();
    Ok(())
}
