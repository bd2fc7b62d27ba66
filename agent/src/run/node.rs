//! Steps that edit the Node object.

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::Host;
use crate::host::kube::{self, Node};

/// Set in the same write as the cordon, so that quanty can always tell its own cordon from an operator's.
pub const CORDONED_BY: &str = "quanty.io/cordoned-by";
const CONFLICT_TRIES: usize = 10;

/// Applies the patch of annotations and spec that `decide` wants, if any.
async fn edit(host: &Host, decide: impl Fn(&Node) -> Option<(Value, Value)>) -> Result<()> {
    let mut tries = 1;
    loop {
        let (kube, node) = host.kube().await?;
        let Some((annotations, spec)) = decide(&node) else { return Ok(()) };
        match kube.patch_node(&node, annotations, spec).await {
            Err(error) if kube::rejection(&error) == Some(StatusCode::CONFLICT) && tries < CONFLICT_TRIES => tries += 1,
            outcome => return outcome,
        }
    }
}

pub async fn cordon(host: &Host) -> Result<()> {
    edit(host, |node| {
        (!node.spec.unschedulable).then(|| (json!({ CORDONED_BY: host.change }), json!({ "unschedulable": true })))
    })
    .await
}

pub async fn uncordon(host: &Host) -> Result<()> {
    let is_ours = |node: &Node| node.metadata.annotations.contains_key(CORDONED_BY);
    edit(host, |node| is_ours(node).then(|| (json!({ CORDONED_BY: null }), json!({ "unschedulable": null })))).await
}

pub async fn replace_annotation(host: &Host, key: &str, from: &str, to: &str) -> Result<()> {
    let is_stale = |node: &Node| node.metadata.annotations.get(key).map_or("", String::as_str) == from;
    edit(host, |node| is_stale(node).then(|| (json!({ key: to }), json!({})))).await
}
