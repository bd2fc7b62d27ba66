//! Asks every node for its preflight, through a Rollout that is a dry run.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use quanty_api::RolloutPhase;
use quanty_controller::{
    cluster::{ASSIGNMENT, Cluster, ROLLOUT, name},
    rollouts::model::{Assignment, Rollout},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::say;

/// Nodes that have not answered when nothing has moved for this long are named as such.
const PATIENCE: Duration = Duration::from_secs(60);
const NAMES_SHOWN: usize = 8;

pub async fn run(cluster: &Cluster, mut rollout: Value) -> Result<()> {
    if rollout["spec"]["change"]["name"].is_null() {
        rollout["spec"]["change"]["name"] = rollout["metadata"]["name"].clone();
    }
    (rollout["metadata"], rollout["spec"]["dryRun"]) = (json!({ "generateName": "plan-" }), true.into());
    let name = crate::create(cluster, rollout).await?;
    let outcome = tokio::select! {
        outcome = async { report(cluster, &await_answers(cluster, &name).await?).await } => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("it was interrupted")),
    };
    cluster.all(ROLLOUT).delete(&name).await.and(outcome)
}

async fn await_answers(cluster: &Cluster, name: &str) -> Result<Rollout> {
    let (mut message, mut moved_at) = (String::new(), Instant::now());
    loop {
        let (rollout, _) = crate::find(cluster, name).await?;
        let status = &rollout.status;
        ensure!(status.phase != RolloutPhase::Invalid, "{}", status.message);
        if std::mem::replace(&mut message, status.message.clone()) != status.message {
            moved_at = Instant::now();
        }
        if status.phase == RolloutPhase::Planned || moved_at.elapsed() > PATIENCE {
            ensure!(
                status.observed_generation > 0,
                "the controller does not answer; see `kubectl -n quanty-system get pods`"
            );
            return Ok(rollout);
        }
        sleep(Duration::from_millis(200)).await;
    }
}

/// Nodes that say the same are shown together.
async fn report(cluster: &Cluster, rollout: &Rollout) -> Result<()> {
    let answer = |object: Value| {
        let assignment = Assignment::read(&object).filter(|it| it.spec.rollouts.contains(&rollout.uid))?;
        let said = match assignment.status.preflight.filter(|it| it.job.rollout == rollout.uid) {
            Some(it) => (if it.passed { "passed" } else { "REFUSED" }, it.findings),
            None => ("no answer", Vec::new()),
        };
        (!rollout.spec.skip.iter().any(|it| it == name(&object))).then(|| (said, name(&object).to_owned()))
    };
    let mut groups = BTreeMap::<_, Vec<String>>::new();
    cluster
        .own(ASSIGNMENT)
        .list(Default::default(), answer)
        .await?
        .into_iter()
        .for_each(|it| groups.entry(it.0).or_default().push(it.1));
    (1..).zip(&rollout.status.plan).for_each(|(number, step)| say(format_args!("{number}. {step}")));
    for ((verdict, findings), nodes) in &groups {
        let more =
            if nodes.len() > NAMES_SHOWN { format!(" and {} more", nodes.len() - NAMES_SHOWN) } else { String::new() };
        say(format_args!("{}{more}: {verdict}", nodes[..nodes.len().min(NAMES_SHOWN)].join(", ")));
        findings.iter().for_each(|finding| say(format_args!("  - {finding}")));
    }
    ensure!(groups.keys().all(|(verdict, _)| *verdict != "REFUSED"), "a node refuses; nothing was changed");
    ensure!(
        rollout.status.phase == RolloutPhase::Planned,
        "a node that is ready has not answered; check that quanty runs on it"
    );
    Ok(())
}
