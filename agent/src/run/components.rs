//! What the health checks share: waiting, and telling a component that cannot start from one that is still starting.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::{
    error::ProgramFailed,
    host::{
        Look,
        cri::{
            Cri,
            proto::{Container, ContainerState, Sandbox, SandboxState},
        },
        pod_logs, wait_for,
    },
};

/// A container that exits later than this has not failed at start-up, and the kubelet's restart may cure it.
const STARTUP_PERIOD: Duration = Duration::from_secs(30);
/// A container in a crash loop runs, and is ready, for a moment after each restart.
const MIN_AGE_AFTER_RESTART: Duration = Duration::from_secs(5);
/// How long the API server may be unreachable during an apply, on a node that could reach it before.
const API_SERVER_TIMEOUT: Duration = Duration::from_secs(60);
/// The exit codes of a container that was stopped by SIGKILL or SIGTERM.
const SIGNAL_EXIT_CODES: [i32; 2] = [137, 143];
/// In a log, these show that the program exited because another one was not up yet, or not gone yet.
const TRANSIENT_ERRORS: [&str; 11] = [
    "connection refused",
    "connection reset",
    "no route to host",
    "i/o timeout",
    "handshake timeout",
    "deadline exceeded",
    "forbidden",
    "unable to handle the request",
    "address already in use",
    "leaderelection lost",
    "poststarthook",
];

/// What a health check still waits for.
pub struct Unhealthy {
    pub reason: String,
    /// The container whose log explains it.
    pub container: Option<(Sandbox, String)>,
}

impl Unhealthy {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), container: None }
    }

    pub fn from_error(error: &anyhow::Error) -> Self {
        Self::new(format!("{error:#}"))
    }

    pub fn in_container(reason: String, sandbox: &Sandbox, container: &str) -> Self {
        Self { reason, container: Some((sandbox.clone(), container.into())) }
    }
}

/// Repeats `check` until it finds nothing. After `timeout`, the error has the log of the container that it found last.
pub async fn wait_until_healthy(
    timeout: Duration,
    interval: Duration,
    mut check: impl AsyncFnMut() -> Result<Option<Unhealthy>>,
) -> Result<()> {
    let mut container = None;
    let look = async || {
        let finding = check().await.inspect_err(|_| container = None)?;
        let Some(unhealthy) = finding else { return Ok(Look::Done(())) };
        container = unhealthy.container;
        sleep(interval).await;
        Ok(Look::Waiting(unhealthy.reason))
    };
    match (wait_for(timeout, look).await, container) {
        (Err(error), Some((sandbox, name))) => {
            bail!(ProgramFailed { message: format!("{error:#}"), output: pod_logs::read_last_lines(&sandbox, &name) })
        }
        (outcome, _) => outcome,
    }
}

/// Fails an apply once the API server has been out of reach for too long without interruption.
#[derive(Default)]
pub struct ApiServerDeadline(Option<Instant>);

impl ApiServerDeadline {
    pub fn reset(&mut self) {
        self.0 = None;
    }

    /// Returns `reason` while there is time left.
    pub fn check(&mut self, reason: String) -> Result<String> {
        if self.0.get_or_insert_with(Instant::now).elapsed() < API_SERVER_TIMEOUT {
            return Ok(reason);
        }
        Err(anyhow!("after {}, {reason}; it worked before the change", humantime::format_duration(API_SERVER_TIMEOUT)))
    }
}

/// One reading of the runtime's pods and containers.
pub struct RuntimeState {
    pub sandboxes: Vec<Sandbox>,
    pub containers: Vec<Container>,
}

impl RuntimeState {
    /// Only the sandboxes that are ready are kept.
    pub async fn read(cri: &Cri) -> Result<Self> {
        let (mut sandboxes, containers) = tokio::try_join!(cri.sandboxes(), cri.containers())?;
        sandboxes.retain(|sandbox| sandbox.state() == SandboxState::Ready);
        Ok(Self { sandboxes, containers })
    }

    /// Returns the IDs of the running containers, except those that were restarted just before `now`.
    pub fn list_stable_containers(&self, now: Timestamp) -> BTreeSet<String> {
        let is_stable = |run: &&Container| {
            let is_restart = self.containers.iter().any(|other| {
                other.id != run.id && other.pod_sandbox_id == run.pod_sandbox_id && other.name() == run.name()
            });
            let age_nanos = now.as_nanosecond().abs_diff(run.created_at.into());
            run.is_running() && (!is_restart || age_nanos >= MIN_AGE_AFTER_RESTART.as_nanos())
        };
        self.containers.iter().filter(is_stable).map(|run| run.id.clone()).collect()
    }

    pub fn find_newest_run(&self, sandbox: &Sandbox, name: &str) -> Option<&Container> {
        let runs = self.containers.iter().filter(|run| run.pod_sandbox_id == sandbox.id && run.name() == name);
        runs.max_by_key(|run| (run.is_running(), run.attempt()))
    }

    /// Fails, with the container's own log, if a static pod, kube-proxy or CoreDNS has exited at start-up for a reason
    /// that another start would not cure. Only pods for which `was_healthy` holds count.
    pub async fn check_components(&self, cri: &Cri, was_healthy: impl Fn(&Sandbox) -> bool) -> Result<()> {
        let is_addon =
            |pod: String| pod.starts_with("kube-system/kube-proxy-") || pod.starts_with("kube-system/coredns-");
        let components = self.sandboxes.iter().filter(|sandbox| sandbox.is_static() || is_addon(sandbox.pod()));
        for sandbox in components.filter(|sandbox| was_healthy(sandbox)) {
            let runs = self.containers.iter().filter(|run| run.pod_sandbox_id == sandbox.id);
            for run in
                runs.filter(|run| self.find_newest_run(sandbox, run.name()).is_some_and(|newest| newest.id == run.id))
            {
                check_exit(cri, sandbox, run, false).await?;
            }
        }
        Ok(())
    }
}

/// Fails if `run` has exited at start-up. `had_dependencies` says that all it needs was up when it started.
pub async fn check_exit(cri: &Cri, sandbox: &Sandbox, run: &Container, had_dependencies: bool) -> Result<()> {
    if run.state() != ContainerState::Exited {
        return Ok(());
    }
    // The kubelet may just have removed it. The next reading has its successor.
    let Ok(status) = cri.get_container_status(&run.id).await else { return Ok(()) };
    let lifetime = Duration::from_nanos(status.finished_at.saturating_sub(run.created_at).max(0).unsigned_abs());
    if status.exit_code == 0 {
        return Ok(());
    }
    let log = pod_logs::read_last_lines(sandbox, run.name());
    if is_startup_failure(status.exit_code, lifetime, &log, had_dependencies) {
        let message =
            format!("the container {} of {} exited with status {}", run.name(), sandbox.pod(), status.exit_code);
        // A container that the runtime could not start has no log.
        bail!(ProgramFailed { message, output: if log.is_empty() { vec![status.message] } else { log } });
    }
    Ok(())
}

fn is_startup_failure(exit_code: i32, lifetime: Duration, log: &[String], had_dependencies: bool) -> bool {
    let log = log.join("\n").to_lowercase();
    let is_transient = !had_dependencies && TRANSIENT_ERRORS.iter().any(|error| log.contains(error));
    lifetime < STARTUP_PERIOD && !SIGNAL_EXIT_CODES.contains(&exit_code) && !is_transient
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_container_is_stable_only_after_some_seconds() {
        let build_run = |id: &str, pod: &str, state: ContainerState| Container {
            id: id.into(),
            pod_sandbox_id: pod.into(),
            state: state.into(),
            ..Container::default()
        };
        let containers = vec![
            build_run("first-run", "a", ContainerState::Running),
            build_run("crashed", "b", ContainerState::Exited),
            build_run("restarted", "b", ContainerState::Running),
        ];
        let state = RuntimeState { sandboxes: Vec::new(), containers };
        let list_at = |second| Vec::from_iter(state.list_stable_containers(Timestamp::from_second(second).unwrap()));
        assert_eq!(list_at(1), ["first-run"]);
        assert_eq!(list_at(5), ["first-run", "restarted"]);
    }

    #[test]
    fn only_an_exit_that_a_restart_cannot_cure_is_a_startup_failure() {
        let evaluate = |exit_code, seconds, line: &str, had_dependencies| {
            is_startup_failure(exit_code, Duration::from_secs(seconds), &[line.into()], had_dependencies)
        };
        let refused = "dial tcp 127.0.0.1:6443: connect: connection refused";
        assert!(evaluate(1, 0, "Error: unknown flag: --audit-log-pth", false));
        assert!(evaluate(1, 2, refused, true));
        assert!(!evaluate(1, 2, refused, false));
        assert!(!evaluate(143, 2, "", true));
        assert!(!evaluate(1, 600, "panic", true));
    }
}
