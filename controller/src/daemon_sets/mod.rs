//! OpenYurt's strategies for a DaemonSet whose own is OnDelete.

mod choose;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result};
use kube::api::{ListParams, Patch};
use quanty_api::openyurt::{IMAGE_READY, NEEDS_UPGRADE, NEXT_IMAGES, REVISION_LABEL, REVISION_PREFIX};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    cluster::{
        Cluster, DAEMON_SET, POD, REVISION, condition, controller, is_ready, is_terminating, items, name, rejection,
        text, uid,
    },
    mirror::{Mirror, follow},
    rollouts::model::{Node, selector},
};

pub const STRATEGY: &str = "apps.openyurt.io/update-strategy";
const MAX_UNAVAILABLE: &str = "apps.openyurt.io/max-unavailable";
const BETWEEN_PASSES: Duration = Duration::from_millis(500);
/// For what no event announces, such as a pod that has been ready for long enough.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    Auto,
    Ota,
}

fn strategy(set: &Value) -> Option<Strategy> {
    let is_on_delete = set["spec"]["updateStrategy"]["type"] == "OnDelete" && !is_terminating(set);
    match &*text(&set["metadata"]["annotations"][STRATEGY]).to_lowercase() {
        "auto" | "advancedrollingupdate" if is_on_delete => Some(Strategy::Auto),
        "ota" if is_on_delete => Some(Strategy::Ota),
        _ => None,
    }
}

pub(crate) async fn run(cluster: &Cluster, nodes: &RefCell<Mirror<Node>>, news: &Notify) {
    let sets = RefCell::new(Mirror::new(|set| strategy(set).map(|_| set.clone())).across_namespaces());
    let readers = [news];
    let work = async {
        // Each DaemonSet as it was at its last pass, and whether that left nothing to do.
        let mut handled: BTreeMap<String, (Value, bool)> = BTreeMap::new();
        let mut ready = BTreeSet::new();
        loop {
            sleep(BETWEEN_PASSES).await;
            let is_idle = handled.values().all(|(_, is_done)| *is_done);
            let _ = timeout(if is_idle { Duration::MAX } else { RETRY }, news.notified()).await;
            if !sets.borrow().is_whole() || !nodes.borrow().is_whole() {
                continue;
            }
            let ready_now: BTreeSet<String> =
                nodes.borrow().objects.iter().filter(|(_, node)| node.is_ready).map(|(name, _)| name.clone()).collect();
            if ready != ready_now {
                ready = ready_now;
                handled.values_mut().for_each(|(set, is_done)| *is_done &= strategy(set) == Some(Strategy::Ota));
            }
            let current = sets.borrow().objects.clone();
            let is_unmarked = |key: &String| current.get(key).and_then(strategy) != Some(Strategy::Ota);
            for (_, (set, _)) in
                handled.iter().filter(|(key, (set, _))| strategy(set) == Some(Strategy::Ota) && is_unmarked(key))
            {
                unmark(cluster, set).await.unwrap_or_else(|error| eprintln!("{error:#}"));
            }
            handled.retain(|key, _| current.contains_key(key));
            for (key, set) in current {
                if handled.get(&key).is_none_or(|(known, is_done)| !is_done || *known != set) {
                    let outcome = pass(cluster, &set, |node| ready.contains(node)).await;
                    handled.insert(key, (set, outcome.unwrap_or_else(|error| (eprintln!("{error:#}"), false).1)));
                }
            }
        }
    };
    tokio::join!(follow(cluster.all(DAEMON_SET).watch(), &sets, &readers), work);
}

/// The DaemonSet's own objects of a kind. They are read afresh, so that no pass acts on what an earlier one has changed.
async fn owned<T>(
    cluster: &Cluster,
    set: &Value,
    kind: crate::cluster::Kind<'_>,
    read: impl Fn(Value) -> Option<T>,
) -> Result<Vec<T>> {
    let labels =
        selector(set["spec"]["selector"].as_object().context("it has no selector")?).map_err(anyhow::Error::msg)?;
    let keep = |object: Value| (controller(&object)["uid"] == uid(set)).then(|| read(object))?;
    cluster
        .within(text(&set["metadata"]["namespace"]), kind)
        .list(ListParams::default().labels_from(&labels), keep)
        .await
}

/// Returns whether nothing is left to do until the DaemonSet changes.
async fn pass(cluster: &Cluster, set: &Value, is_node_ready: impl Fn(&str) -> bool) -> Result<bool> {
    // Until then, its newest revision may not exist.
    if set["status"]["observedGeneration"] != set["metadata"]["generation"] {
        return Ok(true);
    }
    let revision =
        |it: Value| Some((it["revision"].as_i64()?, text(&it["metadata"]["labels"][REVISION_LABEL]).to_owned()));
    let Some((_, hash)) = owned(cluster, set, REVISION, revision).await?.into_iter().max() else { return Ok(false) };
    let is_current = |pod: &Value| {
        let (labels, generation) =
            (&pod["metadata"]["labels"], &set["metadata"]["annotations"]["deprecated.daemonset.template.generation"]);
        labels[REVISION_LABEL] == hash || (!generation.is_null() && labels["pod-template-generation"] == *generation)
    };
    let namespace = text(&set["metadata"]["namespace"]);
    if strategy(set) == Some(Strategy::Ota) {
        let patches =
            owned(cluster, set, POD, |pod| Some((name(&pod).to_owned(), marks(set, &pod, &hash, is_current(&pod))?)))
                .await?;
        return set_conditions(cluster, namespace, patches).await.map(|()| true);
    }

    let settled_before = jiff::Timestamp::now().as_second() - set["spec"]["minReadySeconds"].as_i64().unwrap_or(0);
    let read = |pod: Value| {
        let term = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
            [0];
        let node = pod["spec"]["nodeName"].as_str().unwrap_or(text(&term["matchFields"][0]["values"][0]));
        let since = text(&condition(&pod, "Ready")["lastTransitionTime"]).parse::<jiff::Timestamp>().ok();
        let has_settled =
            set["spec"]["minReadySeconds"].is_null() || since.is_some_and(|it| it.as_second() < settled_before);
        Some(choose::Pod {
            name: name(&pod).into(),
            uid: uid(&pod).into(),
            is_node_ready: is_node_ready(node),
            node: node.into(),
            is_current: is_current(&pod),
            is_available: is_ready(&pod) && has_settled,
            is_terminating: is_terminating(&pod),
        })
    };
    let (pods, desired) =
        (owned(cluster, set, POD, read).await?, set["status"]["desiredNumberScheduled"].as_u64().unwrap_or(0));
    match choose::choose(&pods, desired as usize, set["metadata"]["annotations"][MAX_UNAVAILABLE].as_str()) {
        Ok(chosen) => {
            for pod in chosen {
                cluster.within(namespace, POD).delete_exactly(&pod.name, &pod.uid).await?;
            }
            Ok(pods.iter().all(|pod| pod.is_current || !pod.is_node_ready))
        }
        Err(why) => {
            let mut about = DAEMON_SET.reference(name(set), uid(set));
            about["namespace"] = namespace.into();
            cluster.tell(namespace, about, true, "Invalid", &format!("{MAX_UNAVAILABLE}: {why}")).await;
            Ok(true)
        }
    }
}

/// The conditions that the pod lacks, if any.
fn marks(set: &Value, pod: &Value, hash: &str, is_current: bool) -> Option<Vec<Value>> {
    let template = &set["spec"]["template"]["spec"];
    let containers = items(&template["initContainers"]).iter().chain(items(&template["containers"]));
    let images: Vec<&str> = containers.map(|it| text(&it["image"])).collect();
    let status = if is_current { "False" } else { "True" };
    let wanted = [(NEEDS_UPGRADE, format!("{REVISION_PREFIX}{hash}")), (NEXT_IMAGES, images.join(" "))];
    let is_marked = wanted
        .iter()
        .all(|(kind, message)| condition(pod, kind)["status"] == status && condition(pod, kind)["message"] == *message);
    let mark = |(kind, message): (&str, String)| {
        let had = condition(pod, kind);
        let since = if had["status"] == status { had["lastTransitionTime"].clone() } else { crate::now().into() };
        json!({ "type": kind, "status": status, "message": message, "lastTransitionTime": since })
    };
    (!is_marked && !is_terminating(pod)).then(|| wanted.map(mark).into())
}

/// A mark that stayed behind would still let the pod be replaced.
pub async fn unmark(cluster: &Cluster, set: &Value) -> Result<()> {
    let removals = [NEEDS_UPGRADE, NEXT_IMAGES, IMAGE_READY].map(|kind| json!({ "type": kind, "$patch": "delete" }));
    let marked =
        |pod: Value| (!condition(&pod, NEXT_IMAGES).is_null()).then(|| (name(&pod).to_owned(), removals.to_vec()));
    set_conditions(cluster, text(&set["metadata"]["namespace"]), owned(cluster, set, POD, marked).await?).await
}

async fn set_conditions(cluster: &Cluster, namespace: &str, pods: Vec<(String, Vec<Value>)>) -> Result<()> {
    for (name, conditions) in pods {
        let patch = Patch::Strategic(json!({ "status": { "conditions": conditions } }));
        match cluster.within(namespace, POD).patch_status(&name, patch).await {
            Err(error) if rejection(&error) != Some(404) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
