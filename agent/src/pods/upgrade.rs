//! Replaces an outdated DaemonSet pod on request, and answers as YurtHub does.

use quanty_api::openyurt::{IMAGE_READY, NEEDS_UPGRADE, REVISION_LABEL, REVISION_PREFIX};
use reqwest::StatusCode;
use serde_json::Value;

use super::pull;
use crate::{
    agent::Agent,
    host::kube::{self, Kube, Pod},
    inspect::{self, Kubelet},
};

pub type Verdict<T> = Result<T, (StatusCode, String)>;

const FAILED: StatusCode = StatusCode::INTERNAL_SERVER_ERROR;
const FORBIDDEN: StatusCode = StatusCode::FORBIDDEN;

pub struct Request {
    pub namespace: String,
    pub name: String,
    /// The one that the caller reviewed.
    pub revision: Option<String>,
}

fn text<'a>(condition: &'a Value, key: &str) -> &'a str {
    condition[key].as_str().unwrap_or_default()
}

/// The revision that the pod is to get, if the controller has said.
pub fn target(pod: &Pod) -> &str {
    let message = pod.status.condition(NEEDS_UPGRADE).map(|condition| text(condition, "message"));
    message.and_then(|message| message.strip_prefix(REVISION_PREFIX)).unwrap_or_default()
}

fn refuse_unless_outdated(pod: &Pod, node: &str) -> Result<(), String> {
    let (id, is_marked) = (pod.id(), pod.status.condition(NEEDS_UPGRADE).is_some_and(|it| it["status"] == "True"));
    if pod.is_terminating() {
        Err(format!("Pod {id} is deleting, can not be updated"))
    } else if pod.spec.node_name != node {
        Err(format!("Pod: {id} is running on {}, can not be updated", pod.spec.node_name))
    } else if !is_marked || pod.metadata.labels.get(REVISION_LABEL).is_some_and(|own| own == target(pod)) {
        Err(format!("Pod: {id} update status is False, can not be updated"))
    } else {
        Ok(())
    }
}

fn refuse_other_revision(pod: &Pod, request: &Request) -> Verdict<()> {
    let other = request.revision.as_ref().filter(|reviewed| *reviewed != target(pod));
    let explain = |reviewed| format!("Pod {} would get revision {}, not {reviewed}", pod.id(), target(pod));
    other.map_or(Ok(()), |reviewed| Err((StatusCode::PRECONDITION_FAILED, explain(reviewed))))
}

fn refuse_unless_in_daemon_set(pod: &Pod) -> Verdict<()> {
    match pod.metadata.owner_references.first().map(|owner| &*owner.kind) {
        Some("DaemonSet") => Ok(()),
        Some("Node") => Err((FORBIDDEN, "Configmap for static pod does not exist".into())),
        Some(kind) => Err((StatusCode::BAD_REQUEST, format!("Not support ota upgrade pod type {kind}"))),
        None => Err((StatusCode::BAD_REQUEST, "Pod has no owner references".into())),
    }
}

fn admit(pod: &Pod, node: &str) -> Verdict<()> {
    let id = pod.id();
    let refused = |check: &str, why: String| {
        (FORBIDDEN, format!("Pre check update pod failed, Failed to check pod {id} {check}, error: {why}"))
    };
    refuse_unless_outdated(pod, node).map_err(|why| refused("status", why))?;
    let is_pulled = |it: &&Value| it["status"] == "True" && text(it, "message").ends_with(target(pod));
    if let Some(image) = pod.status.condition(IMAGE_READY).filter(|it| !is_pulled(it)) {
        let (reason, message) = (text(image, "reason"), text(image, "message"));
        return Err(refused(
            "image ready",
            format!("Pod: {id} image is not ready, reason: {reason}, message: {message}"),
        ));
    }
    refuse_unless_in_daemon_set(pod)
}

async fn read(request: &Request) -> Verdict<(Kubelet, Kube, Pod)> {
    let Request { namespace, name, .. } = request;
    let unreadable = |error: anyhow::Error| (FAILED, format!("Get pod failed, {error:#}"));
    // They become part of a path, which is sent with the kubelet's credential.
    let is_name =
        |text: &str| !text.starts_with('.') && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if !is_name(namespace) || !is_name(name) {
        return Err(unreadable(anyhow::anyhow!("that is not a name")));
    }
    let kubelet = inspect::kubelet().await.map_err(unreadable)?;
    let kube = Kube::new(&kubelet.kubeconfig).map_err(unreadable)?;
    match kube.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).await {
        Ok(pod) => Ok((kubelet, kube, pod)),
        Err(error) if kube::rejection(&error).is_some() => Err(unreadable(error)),
        Err(_) => Err((
            StatusCode::SERVICE_UNAVAILABLE,
            "OTA upgrade is not allowed when node is disconnected to cloud".into(),
        )),
    }
}

/// By eviction, so that disruption budgets count.
pub async fn replace(agent: &Agent, request: &Request) -> Verdict<String> {
    let (kubelet, kube, pod) = read(request).await?;
    admit(&pod, &kubelet.node_name)?;
    refuse_other_revision(&pod, request)?;
    agent.refuse_if_held().map_err(|error| (FORBIDDEN, format!("Pre check update pod failed, {error:#}")))?;
    kube.evict(&pod).await.map_err(|error| (FAILED, format!("Apply update failed, {error:#}")))?;
    Ok(format!("Start updating pod {}", pod.id()))
}

pub async fn request_pull(request: &Request) -> Verdict<String> {
    let (kubelet, kube, pod) = read(request).await?;
    let id = pod.id();
    let refused = |why| (FORBIDDEN, format!("Failed to check pod status {id}, error: {why}"));
    refuse_unless_outdated(&pod, &kubelet.node_name).map_err(refused)?;
    refuse_unless_in_daemon_set(&pod)?;
    refuse_other_revision(&pod, request)?;
    pull::start(kubelet, kube, pod).await.map_err(|_| (FAILED, "Patch pod status for imagepull failed".to_owned()))?;
    Ok(format!("Image pre-pull requested for pod {id}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_rule_that_a_pod_breaks_gives_yurthubs_answer() {
        let marked = json!({ "type": NEEDS_UPGRADE, "status": "True", "message": "controllerrevision: b" });
        let image = |status, hash| json!([marked, { "type": IMAGE_READY, "status": status, "message": format!("{REVISION_PREFIX}{hash}") }]);
        let outdated = json!({
            "metadata": { "deletionTimestamp": null, "labels": {}, "ownerReferences": [{ "kind": "DaemonSet" }] },
            "spec": { "nodeName": "w1" },
            "status": { "conditions": [marked] },
        });
        for (at, value, answer) in [
            ("/status/conditions", image("True", "b"), "Ok"),
            (
                "/status/conditions",
                image("True", "a"),
                "403, \"Pre check update pod failed, Failed to check pod / image",
            ),
            ("/status/conditions", image("False", "b"), "image is not ready"),
            ("/status/conditions", json!([]), "update status is False"),
            ("/metadata/labels", json!({ REVISION_LABEL: "b" }), "update status is False"),
            ("/metadata/deletionTimestamp", json!("now"), "is deleting"),
            ("/spec/nodeName", json!("w2"), "is running on w2"),
            ("/metadata/ownerReferences", json!([]), "400, \"Pod has no owner"),
            ("/metadata/ownerReferences/0/kind", json!("ReplicaSet"), "400, \"Not support"),
            ("/metadata/ownerReferences/0/kind", json!("Node"), "403, \"Configmap"),
        ] {
            let mut pod = outdated.clone();
            *pod.pointer_mut(at).unwrap() = value;
            let said = format!("{:?}", admit(&serde_json::from_value(pod).unwrap(), "w1"));
            assert!(said.contains(answer), "{at}: {said}");
        }
    }
}
