//! Takes quanty off the hosts, and then out of the cluster. It is safe to repeat.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::api::ListParams;
use quanty_api::fleet;
use quanty_controller::{
    cluster::*,
    daemon_sets,
    manifest::{self, CONTROLLER, INSTALLER},
    rollouts::model::{Assignment, Rollout},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::say;

const PATIENCE: Duration = Duration::from_secs(180);

/// Waits until `left` is empty. It gives up once that has not shrunk for a while.
async fn wait(what: &str, left: impl AsyncFn() -> Result<Vec<String>>) -> Result<()> {
    let (mut count, mut moved_at) = (usize::MAX, Instant::now());
    loop {
        let left = left().await?;
        if left.len() < count {
            (count, moved_at) = (left.len(), Instant::now());
        }
        let Some(first) = left.first() else { return Ok(()) };
        ensure!(moved_at.elapsed() < PATIENCE, "gave up waiting for {what}: {first}, of {count}; run this again later");
        sleep(Duration::from_millis(300)).await;
    }
}

pub async fn run(cluster: &Cluster, revert: bool, yes: bool) -> Result<()> {
    let fate =
        if revert { "undoes every Rollout that is not committed" } else { "leaves each change in place for good" };
    crate::confirm(yes, &format!("This {fate}, and removes quanty"))?;
    if cluster.all(DEFINITION).get("rollouts.quanty.io").await?.is_some() {
        let away =
            cluster.all(NODE).list(Default::default(), |it| (!is_ready(&it)).then(|| name(&it).to_owned())).await?;
        ensure!(
            away.is_empty(),
            "quanty would stay on {}, which is not ready; wait for it, or delete its Node",
            away.join(", ")
        );
        end_rollouts(cluster, revert).await?;
        leave_hosts(cluster).await?;
    }
    cluster.own(DEPLOYMENT).delete(CONTROLLER).await?;
    let of_controller = ListParams::default().labels(&format!("app.kubernetes.io/name={CONTROLLER}"));
    wait("the controller to stop", async || {
        cluster.own(POD).list(of_controller.clone(), |it| Some(name(&it).into())).await
    })
    .await?;
    let has_strategy = |set: Value| {
        (!set["metadata"]["annotations"][quanty_controller::daemon_sets::STRATEGY].is_null()).then_some(set)
    };
    for set in cluster.all(DAEMON_SET).list(Default::default(), has_strategy).await? {
        daemon_sets::unmark(cluster, &set).await?;
    }
    let of_quanty = ListParams::default().fields("source=quanty-controller");
    for event in cluster.all(EVENT).list(of_quanty, |it| Some(json!({ "metadata": it["metadata"] }))).await? {
        cluster.within(text(&event["metadata"]["namespace"]), EVENT).delete(name(&event)).await?;
    }
    let rest = [
        (CLUSTER_ROLE_BINDING, CONTROLLER),
        (CLUSTER_ROLE, CONTROLLER),
        (DEFINITION, "rollouts.quanty.io"),
        (DEFINITION, "assignments.quanty.io"),
        (NAMESPACE, fleet::NAMESPACE),
    ];
    for (kind, name) in rest {
        cluster.all(kind).delete(name).await?;
        wait("its removal", async || Ok(cluster.all(kind).get(name).await?.iter().map(|_| name.into()).collect()))
            .await?;
    }
    say("quanty is gone, but for its packages on hosts that have one");
    Ok(())
}

async fn end_rollouts(cluster: &Cluster, revert: bool) -> Result<()> {
    let mut rollouts = cluster.all(ROLLOUT).list(Default::default(), |it| Rollout::read(&it)).await?;
    rollouts.retain(|it| !it.status.phase.is_final() && it.status.enrolled && !it.spec.dry_run);
    rollouts.sort_by(|a, b| (&b.created, &b.name).cmp(&(&a.created, &a.name)));
    for rollout in &rollouts {
        crate::steer(cluster, &rollout.name, |_| json!({ "paused": true })).await?;
    }
    for rollout in rollouts.iter().filter(|_| revert) {
        crate::steer(cluster, &rollout.name, |_| json!({ "undo": true, "paused": null, "commit": null })).await?;
        crate::status::follow(cluster, &rollout.name).await?;
    }
    let is_busy = |it: Value| Assignment::read(&it)?.status.busy.then(|| name(&it).to_owned());
    wait("nodes to end their changes", async || cluster.own(ASSIGNMENT).list(Default::default(), is_busy).await).await
}

/// With one pod for each node, whose end says how it went.
async fn leave_hosts(cluster: &Cluster) -> Result<()> {
    const LABEL: &str = "app.kubernetes.io/name";
    let Some(controller) = cluster.own(DEPLOYMENT).get(CONTROLLER).await? else { return Ok(()) };
    let template = &controller["spec"]["template"]["spec"];
    let image = template["containers"][0]["image"].as_str().context("the controller has no image")?;
    cluster.own(DAEMON_SET).delete(INSTALLER).await?;
    let pods = cluster.own(POD);
    let labelled = |app: &str| ListParams::default().labels(&format!("{LABEL}={app}"));
    wait("the installer to stop", async || pods.list(labelled(INSTALLER), |it| Some(name(&it).into())).await).await?;

    let linux = ListParams::default().labels("kubernetes.io/os=linux");
    for (node, id) in cluster.all(NODE).list(linux, |it| Some((name(&it).to_owned(), uid(&it).to_owned()))).await? {
        let mut spec = manifest::on_host();
        (spec["nodeName"], spec["restartPolicy"]) = (node.into(), "OnFailure".into());
        spec["containers"] = json!([manifest::privileged(image, &["--leave", image])]);
        spec["imagePullSecrets"] = template["imagePullSecrets"].clone();
        let metadata = json!({ "name": format!("leave-{id}"), "labels": { LABEL: "quanty-leave" } });
        pods.create(POD.object(json!({ "metadata": metadata, "spec": spec }))).await?;
    }
    let unfinished = |pod: Value| {
        let said = text(&pod["status"]["containerStatuses"][0]["lastState"]["terminated"]["message"]).trim();
        (pod["status"]["phase"] != "Succeeded").then(|| format!("{} {said}", text(&pod["spec"]["nodeName"])))
    };
    wait("quanty to leave the hosts", async || pods.list(labelled("quanty-leave"), unfinished).await).await
}
