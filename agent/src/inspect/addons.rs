//! kubeadm's add-ons, kube-proxy and CoreDNS, as they are before an upgrade.

use anyhow::Result;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::host::kube::{self, Kube, Pod};

const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const COREDNS: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
const COREFILE: &str = "/api/v1/namespaces/kube-system/configmaps/coredns";
const CONTAINERS_POINTER: &str = "/spec/template/spec/containers";
pub const IMAGE_POINTER: &str = "/spec/template/spec/containers/0/image";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Addons {
    /// What an undo restores.
    pub fields: Vec<AddonField>,
    /// Those that have a ready pod.
    pub workloads: Vec<AddonWorkload>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddonField {
    /// Its path in the API.
    pub object: String,
    /// A JSON pointer.
    pub pointer: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddonWorkload {
    pub name: String,
    /// The API paths of the workload, and of the list of its pods.
    pub object: String,
    pub pods: String,
    pub image: String,
    /// The nodes that are not Ready, or on which its pod is not.
    pub unhealthy_nodes: Vec<String>,
}

impl Addons {
    /// kubeadm gives kube-proxy the proxy variables of its own environment, and drops those that it had.
    pub fn get_proxy_variables(&self) -> Vec<(String, String)> {
        let containers =
            self.fields.iter().find(|field| field.object == KUBE_PROXY && field.pointer == CONTAINERS_POINTER);
        let variables = containers.and_then(|field| field.value[0]["env"].as_array()).into_iter().flatten();
        let pairs = variables.filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str()));
        pairs
            .filter(|(name, _)| name.to_lowercase().ends_with("_proxy"))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

pub async fn get_if_present(kube: &Kube, path: &str) -> Result<Option<Value>> {
    match kube.get(path).await {
        Err(error) if kube::rejection(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
        object => object.map(Some),
    }
}

pub async fn inspect(kube: &Kube) -> Result<Addons> {
    let mut addons = Addons::default();
    let down_nodes = kube.nodes().await?.into_iter().filter(|node| !node.status.is_ready());
    let down_nodes: Vec<String> = down_nodes.map(|node| node.metadata.name).collect();
    // The image is listed by itself too, so that it is restored also if the rest of its container was edited.
    let workload_pointers = [CONTAINERS_POINTER, IMAGE_POINTER];
    for (object, pointers, pod_label) in [
        (KUBE_PROXY, &workload_pointers[..], Some("kube-proxy")),
        (COREFILE, &["/data/Corefile"], None),
        (COREDNS, &workload_pointers, Some("kube-dns")),
    ] {
        let Some(found) = get_if_present(kube, object).await? else { continue };
        addons.fields.extend(pointers.iter().filter_map(|pointer| {
            Some(AddonField {
                object: object.into(),
                pointer: (*pointer).into(),
                value: found.pointer(pointer)?.clone(),
            })
        }));
        let Some(label) = pod_label else { continue };
        let pods_path = format!("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3D{label}");
        let (ready, unready): (Vec<Pod>, Vec<Pod>) =
            kube.list(&pods_path).await?.into_iter().partition(|pod: &Pod| pod.status.is_ready());
        if !ready.is_empty() {
            addons.workloads.push(AddonWorkload {
                name: found["metadata"]["name"].as_str().unwrap_or(label).into(),
                object: object.into(),
                pods: pods_path,
                image: found.pointer(IMAGE_POINTER).and_then(Value::as_str).unwrap_or_default().into(),
                unhealthy_nodes: unready
                    .into_iter()
                    .filter(|pod| !pod.is_terminating())
                    .map(|pod| pod.spec.node_name)
                    .filter(|node| !node.is_empty())
                    .chain(down_nodes.iter().cloned())
                    .collect(),
            });
        }
    }
    Ok(addons)
}
