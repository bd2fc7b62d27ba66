//! Shows Rollouts.

use std::time::Duration;

use anyhow::{Result, ensure};
use dialoguer::console::Term;
use quanty_api::RolloutPhase;
use quanty_controller::{
    cluster::{Cluster, ROLLOUT, rejection},
    rollouts::model::Rollout,
};
use serde_json::json;

use crate::{Format, find, say};

fn headline(rollout: &Rollout) -> String {
    let status = &rollout.status;
    format!("{}  {}  {}  {}", rollout.name, status.phase, status.progress, status.message).trim_end().to_owned()
}

fn details(rollout: &Rollout) -> Vec<String> {
    let plan = rollout.status.plan.iter().map(|step| format!("  next: {step}"));
    let nodes = rollout.status.nodes.iter().map(|it| format!("  {:<11} {} {}", it.state, it.name, it.message));
    [headline(rollout)].into_iter().chain(plan).chain(nodes).collect()
}

pub async fn show(cluster: &Cluster, name: Option<&str>, output: Option<Format>) -> Result<()> {
    let Some(name) = name else {
        let all = cluster.all(ROLLOUT).list(Default::default(), Some).await?;
        let lines =
            all.iter().filter_map(Rollout::read).map(|it| headline(&it)).reduce(|all, line| format!("{all}\n{line}"));
        return print(
            output,
            &json!({ "apiVersion": "v1", "kind": "List", "items": all }),
            lines.unwrap_or("there is no Rollout".into()),
        );
    };
    let (rollout, object) = find(cluster, name).await?;
    print(output, &object, details(&rollout).join("\n"))
}

fn print(output: Option<Format>, object: &serde_json::Value, text: String) -> Result<()> {
    let Some(format) = output else {
        say(text);
        return Ok(());
    };
    format.print(object)
}

/// It outlasts the API server's absence, which many a Rollout causes.
pub async fn follow(cluster: &Cluster, name: &str) -> Result<()> {
    let (terminal, mut shown) = (Term::stdout(), Vec::new());
    let mut rollout = find(cluster, name).await?.0;
    loop {
        let lines = if terminal.is_term() { details(&rollout) } else { vec![headline(&rollout)] };
        if lines != shown {
            if terminal.is_term() {
                let width = usize::from(terminal.size().1).max(1);
                terminal.clear_last_lines(
                    shown.iter().map(|line: &String| line.chars().count().div_ceil(width).max(1)).sum(),
                )?;
            }
            say(lines.join("\n"));
            shown = lines;
        }
        let phase = rollout.status.phase;
        if rollout.status.observed_generation == rollout.generation || phase.is_final() {
            ensure!(
                !phase.needs_a_person(),
                "{name} is {phase}; mend the cause and resume it, skip the node, or undo it"
            );
            if phase.is_final() || phase == RolloutPhase::Complete {
                return Ok(());
            }
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
        match cluster.all(ROLLOUT).get(name).await {
            Ok(object) => {
                rollout =
                    object.as_ref().and_then(Rollout::read).ok_or_else(|| anyhow::anyhow!("{name} was deleted"))?
            }
            Err(error) if rejection(&error) == Some(401) => return Err(error),
            Err(_) => {}
        }
    }
}
