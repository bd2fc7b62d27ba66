//! Decides whether to drain, and what becomes of each pod.

use anyhow::{Result, ensure};
use quanty_api::{Drain, DrainMode};

use super::{Mark, Plan, Step};
use crate::{host::kube::Pod, inspect::Facts, runtimes::Runtime};

#[derive(Debug, PartialEq)]
pub enum Fate {
    Stays,
    Evicted,
    /// Evicting it would lose something, unless the named key of `[drain]` allows that.
    Blocks {
        reason: &'static str,
        key: &'static str,
    },
}

/// As `kubectl drain --ignore-daemonsets` decides, but finished pods stay: they run nothing, and hold results.
pub fn fate(pod: &Pod, drain: &Drain) -> Fate {
    let in_daemon_set = pod.controller().is_some_and(|owner| owner.kind == "DaemonSet");
    if in_daemon_set || pod.is_finished() || pod.is_mirror() {
        Fate::Stays
    } else if pod.is_terminating() {
        Fate::Evicted
    } else if !drain.delete_emptydir_data && pod.spec.volumes.iter().any(|volume| volume.get("emptyDir").is_some()) {
        Fate::Blocks { reason: "would lose its emptyDir data", key: "delete_emptydir_data" }
    } else if !drain.delete_unmanaged_pods && pod.controller().is_none() {
        Fate::Blocks { reason: "has no controller to recreate it", key: "delete_unmanaged_pods" }
    } else {
        Fate::Evicted
    }
}

pub fn refuse_blockers(pods: &[Pod], drain: &Drain) -> Result<()> {
    let explain = |pod: &Pod| match fate(pod, drain) {
        Fate::Blocks { reason, key } => {
            Some(format!("pod {} {reason} (to allow it, set drain.{key} = true)", pod.id()))
        }
        _ => None,
    };
    let blockers: Vec<String> = pods.iter().filter_map(explain).collect();
    ensure!(blockers.is_empty(), "the node cannot be drained: {}", blockers.join("; "));
    Ok(())
}

pub fn is_wanted(facts: &Facts, drain: &Drain) -> Result<bool> {
    Ok(match drain.mode {
        DrainMode::Auto => !facts.cluster()?.has_one_node,
        DrainMode::Always => true,
        DrainMode::Never => false,
    })
}

/// Cordons the node, and drains it if that is wanted. Returns the position of the cordon.
pub fn add(plan: &mut Plan, facts: &Facts, drain: &Drain, until_stopped_on: Option<Runtime>) -> Result<Mark> {
    let pods = &facts.cluster()?.pods;
    let cordoned = plan.then(Step::Cordon);
    if is_wanted(facts, drain)? {
        refuse_blockers(pods, drain)?;
        plan.then(Step::Drain { drain: drain.clone(), until_stopped_on });
        let evicted = pods.iter().filter(|pod| fate(pod, drain) == Fate::Evicted).count();
        plan.interrupts.push(format!("the node is drained within the disruption budgets; pods to evict: {evicted}"));
        if evicted > 0 {
            plan.irreversible.push("evicted pods stay on the nodes that they moved to".into());
        }
        let strict = Drain::default();
        for pod in pods {
            if let Fate::Blocks { reason, .. } = fate(pod, &strict) {
                plan.irreversible.push(format!("pod {} is evicted, and {reason}", pod.id()));
            }
        }
    }
    Ok(cordoned)
}
