//! Kubernetes' objects. quanty makes a handful of calls, so it declares only the fields that it reads.

use std::collections::BTreeMap;

use quanty_api::ImageName;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<Owner>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub name: String,
    pub kind: String,
    pub uid: String,
    pub controller: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    pub reason: String,
    pub conditions: Vec<Value>,
    pub container_statuses: Vec<Value>,
    pub node_info: Value,
}

impl Status {
    /// Whether the kubelet refused or evicted the pod. One whose containers failed has no reason.
    pub fn is_turned_away(&self) -> bool {
        self.phase == "Failed" && !matches!(&*self.reason, "" | "DeadlineExceeded")
    }

    pub fn condition(&self, kind: &str) -> Option<&Value> {
        self.conditions.iter().find(|condition| condition["type"] == kind)
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|condition| condition["status"] == "True")
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub host_network: bool,
    pub init_containers: Vec<PodContainer>,
    pub containers: Vec<PodContainer>,
    pub volumes: Vec<Value>,
    pub image_pull_secrets: Vec<Metadata>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodContainer {
    pub name: String,
    pub image: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<Metadata>,
    pub ports: Vec<Value>,
    pub readiness_probe: Value,
    pub liveness_probe: Value,
}

impl PodContainer {
    /// The URL of its readiness or liveness probe, for a pod at `address`.
    pub fn get_probe_url(&self, address: &str) -> Option<String> {
        let probe = [&self.readiness_probe, &self.liveness_probe].into_iter().find_map(|it| it.get("httpGet"))?;
        let named = self.ports.iter().find(|port| port["name"] == probe["port"]).map(|port| &port["containerPort"]);
        let text = |key: &str| probe.get(key).and_then(Value::as_str);
        let (host, port) = (text("host").unwrap_or(address), named.unwrap_or(&probe["port"]).as_u64()?);
        let (scheme, path) = (text("scheme").unwrap_or("http").to_lowercase(), text("path").unwrap_or_default());
        // Headers may hold a secret, and without them the answer would mean nothing.
        probe
            .get("httpHeaders")
            .is_none()
            .then(|| format!("{scheme}://{}/{}", super::authority(host, port), path.trim_start_matches('/')))
    }
}

impl Pod {
    /// `namespace/name`
    pub fn id(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    /// `name` is as a runtime lists it. A pod may leave the registry out, and give a tag beside a digest.
    pub fn asks_for(&self, name: &str) -> bool {
        let is_it = |image: &str| match (image.split_once('@'), name.split_once('@')) {
            (Some((_, wanted)), Some((_, digest))) => wanted == digest,
            _ => image.parse::<ImageName>().is_ok_and(|image| *image == *name),
        };
        self.spec.init_containers.iter().chain(&self.spec.containers).any(|container| is_it(&container.image))
    }

    pub fn is_mirror(&self) -> bool {
        self.metadata.annotations.contains_key("kubernetes.io/config.mirror")
    }

    pub fn is_finished(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
