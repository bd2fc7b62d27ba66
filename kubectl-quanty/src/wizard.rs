//! Looks at the cluster, asks what to do, and writes the Rollout.

use std::{collections::BTreeMap, io::IsTerminal};

use anyhow::{Context, Result, ensure};
use dialoguer::{Input, Select};
use quanty_api::Version;
use quanty_controller::cluster::{Cluster, NODE, is_ready, text};
use serde_json::Value;

use crate::{
    Format,
    draft::{Draft, When},
};

fn choose(question: &str, answers: &[&str]) -> Result<usize> {
    Ok(Select::new().with_prompt(question).items(answers).default(0).interact()?)
}

/// An empty answer is none.
fn ask(question: &str) -> Result<Option<String>> {
    let answer: String = Input::new().with_prompt(question).allow_empty(true).interact_text()?;
    Ok(Some(answer.trim().to_owned()).filter(|it| !it.is_empty()))
}

/// Returns how many nodes there are.
async fn describe(cluster: &Cluster) -> Result<usize> {
    let describe = |node: Value| {
        let is_control_plane = !node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"].is_null();
        let [kubelet, runtime] =
            ["kubeletVersion", "containerRuntimeVersion"].map(|key| text(&node["status"]["nodeInfo"][key]));
        let (role, health) = (
            if is_control_plane { "control plane" } else { "worker" },
            if is_ready(&node) { "" } else { ", not ready" },
        );
        Some(format!("{role} at {kubelet}, on {runtime}{health}"))
    };
    let mut counts = BTreeMap::<String, usize>::new();
    cluster
        .all(NODE)
        .list(Default::default(), describe)
        .await?
        .into_iter()
        .for_each(|it| *counts.entry(it).or_default() += 1);
    counts.iter().for_each(|(kind, count)| eprintln!("{count:>5} × {kind}"));
    Ok(counts.values().sum())
}

pub async fn run(cluster: &Cluster, mut draft: Draft, output: Option<Format>) -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "there is no terminal to ask on; name a change, as with --filename");
    let nodes = describe(cluster).await?;
    let kinds = [
        "Upgrade Kubernetes",
        "Swap the container runtime",
        "Swap the store",
        "Renew certificates",
        "Roll out a Change file",
    ];
    match choose("What should change?", &kinds)? {
        0 => {
            draft.kubernetes = Some(Input::<Version>::new().with_prompt("To which version?").interact_text()?);
            draft.mirror = ask("From which mirror? (empty for the official releases)")?;
        }
        1 => {
            let question =
                Input::new().with_prompt("What should start containers?").default("/usr/bin/crun".to_owned());
            draft.oci_runtime = Some(question.interact_text()?);
        }
        2 => {
            draft.store =
                Some(["etcd", "quantykube"][choose("To which store?", &["etcd, run by systemd", "QuantyKube"])?].into())
        }
        3 => {
            let whose = ["kubelet", "control-plane"][choose("Whose?", &["Each kubelet's", "The control planes'"])?];
            draft.renew = vec![whose.into()];
            draft.selector.extend((whose != "kubelet").then(|| "node-role.kubernetes.io/control-plane=".into()));
        }
        _ => draft.filename = ask("Which file?")?.map(Into::into),
    }
    if draft.strategy.is_none() {
        let answers = ["Now, one after another", "When each site says so (OTA)"];
        draft.strategy = Some([When::Auto, When::Ota][choose("When should nodes change?", &answers)?]);
    }
    if nodes > 1 && draft.store.is_none() {
        if draft.selector.is_empty() {
            draft.selector = ask("Only nodes with which labels? (empty for all)")?
                .iter()
                .flat_map(|it| it.split(','))
                .map(Into::into)
                .collect();
        }
        if matches!(draft.strategy, Some(When::Auto)) && draft.max_unavailable.is_none() {
            draft.max_unavailable = ask("How many at once? (empty for 1)")?;
        }
    }
    let rollout = draft.rollout()?.context("no change was named")?;
    output.unwrap_or(Format::Yaml).print(&rollout)?;
    if output.is_some() || choose("What now?", &["Run every node's preflight", "Stop here"])? == 1 {
        return Ok(());
    }
    crate::plan::run(cluster, rollout.clone()).await?;
    crate::confirm(false, "This starts the Rollout")?;
    crate::status::follow(cluster, &crate::create(cluster, rollout).await?).await
}
