//! A Rollout's conditions and Events, which follow from its phase.

use anyhow::Result;
use kube::api::Patch;
use quanty_api::{Condition, RolloutPhase as Phase, RolloutStatus};
use serde_json::json;

use super::model::Rollout;
use crate::cluster::{Cluster, ROLLOUT};

pub fn at_start(rollout: &Rollout, has_its_nodes: bool) -> RolloutStatus {
    let (phase, message, enrolled) = match &rollout.change {
        Ok(_) => (Phase::Pending, "choosing its nodes".into(), has_its_nodes),
        Err(why) => (Phase::Invalid, why.clone(), false),
    };
    RolloutStatus { observed_generation: rollout.generation, phase, message, enrolled, ..Default::default() }
}

pub fn with_conditions(status: RolloutStatus, before: &RolloutStatus) -> RolloutStatus {
    let phase = status.phase;
    let condition = |(kind, holds): (&str, bool)| {
        let value = if holds { "True" } else { "False" };
        let unchanged = before.conditions.iter().find(|it| it.kind == kind && it.status == value);
        Condition {
            kind: kind.into(),
            status: value.into(),
            reason: phase.to_string(),
            message: if holds { status.message.clone() } else { String::new() },
            last_transition_time: unchanged.map_or_else(crate::now, |it| it.last_transition_time.clone()),
            observed_generation: status.observed_generation,
        }
    };
    let conditions = [
        ("Ready", phase == Phase::Complete || phase.is_final()),
        ("Progressing", matches!(phase, Phase::Pending | Phase::Progressing | Phase::Undoing | Phase::Committing)),
        ("Stalled", phase.needs_a_person()),
    ];
    RolloutStatus { conditions: conditions.map(condition).into(), ..status }
}

pub async fn write(cluster: &Cluster, rollout: &Rollout, status: &RolloutStatus) -> Result<()> {
    let patch = Patch::Merge(json!({ "metadata": { "uid": rollout.uid }, "status": status }));
    cluster.all(ROLLOUT).patch_status(&rollout.name, patch).await?;
    if status.phase != rollout.status.phase {
        let (about, phase) = (ROLLOUT.reference(&rollout.name, &rollout.uid), status.phase);
        let message = format!("{} {}", status.progress, status.message);
        cluster.tell("default", about, phase.needs_a_person(), &phase.to_string(), message.trim()).await;
    }
    Ok(())
}
