//! The versions of the rest of the cluster, as far as this node may know them.

use std::path::Path;

use anyhow::{Context, Result};
use quanty_api::Version;
use serde_json::Value;

use crate::host::kube::{Kube, Pod};

/// Each with the name of its node.
#[derive(Default)]
pub struct Versions {
    /// A worker knows only the one that answers it.
    pub api_servers: Vec<(String, Version)>,
    /// Only a control plane knows them.
    pub kubelets: Vec<(String, Version)>,
}

pub fn of_image(pod: &Pod) -> Option<Version> {
    pod.spec.containers.first()?.image.split('@').next()?.rsplit(':').next()?.replace('_', "+").parse().ok()
}

pub async fn inspect(node: &str, kubeconfig: &Path, admin: Option<&Path>) -> Result<Versions> {
    let parse = |value: &Value| value.as_str()?.parse::<Version>().ok();
    let Some(admin) = admin else {
        let said: Value = Kube::new(kubeconfig)?.get("/version").await?;
        let version = parse(&said["gitVersion"]).context("the API server gives no version")?;
        return Ok(Versions { api_servers: vec![("the control plane".into(), version)], kubelets: Vec::new() });
    };
    let (kube, mut versions) = (Kube::new(admin)?, Versions::default());
    let pods: Vec<Pod> =
        kube.list("/api/v1/namespaces/kube-system/pods?labelSelector=component%3Dkube-apiserver").await?;
    for other in kube.nodes().await?.into_iter().filter(|it| it.metadata.name != node) {
        let (name, kubelet) = (other.metadata.name, parse(&other.status.node_info["kubeletVersion"]));
        // Where the API server is no pod, it is one program with the kubelet.
        let embedded =
            other.metadata.labels.contains_key("node-role.kubernetes.io/control-plane").then_some(kubelet.clone());
        let api_server = pods.iter().find(|pod| pod.spec.node_name == name).and_then(of_image).or(embedded.flatten());
        versions.api_servers.extend(api_server.map(|version| (name.clone(), version)));
        versions.kubelets.extend(kubelet.map(|version| (name, version)));
    }
    Ok(versions)
}
