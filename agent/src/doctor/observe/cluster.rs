//! Reads this node's Node object, with the kubelet's credentials.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::PROBE_TIMEOUT;
use crate::{
    doctor::observation::{Cordon, NodeState},
    host::{
        kube::{Kube, Node},
        within,
    },
    inspect::Kubelet,
    run::node::CORDONED_BY,
};

pub async fn read_node_state(kubelet: &Kubelet) -> Result<NodeState> {
    let kube = Kube::new(&kubelet.kubeconfig)?;
    let path = format!("/api/v1/nodes/{}", kubelet.node_name);
    let state = within(PROBE_TIMEOUT, async { parse_node_state(&kube.get(&path).await?) }).await;
    state.with_context(|| format!("cannot read the Node {} from the API server", kubelet.node_name))
}

fn parse_node_state(object: &Value) -> Result<NodeState> {
    let node = Node::deserialize(object)?;
    let message = node.status.condition("Ready").and_then(|condition| condition["message"].as_str());
    let not_ready_reason = (!node.status.is_ready()).then(|| message.unwrap_or("it has reported no status").to_owned());
    let cordon = match node.metadata.annotations.get(CORDONED_BY).and_then(|name| name.parse().ok()) {
        _ if !node.spec.unschedulable => None,
        Some(change) => Some(Cordon::ByChange(change)),
        None => Some(Cordon::ByOther(find_cordon_manager(object))),
    };
    Ok(NodeState { name: node.metadata.name, not_ready_reason, cordon })
}

fn find_cordon_manager(object: &Value) -> Option<String> {
    let entries = object["metadata"]["managedFields"].as_array()?;
    let entry = entries.iter().find(|entry| entry["fieldsV1"]["f:spec"]["f:unschedulable"].is_object())?;
    entry["manager"].as_str().map(String::from)
}
