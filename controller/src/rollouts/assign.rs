//! Writes a node's Assignment.

use anyhow::Result;
use quanty_api::fleet::{Action, AssignmentSpec, Order};
use serde_json::{Value, json};

use super::{
    health,
    model::{Member, Node, Rollout},
};
use crate::cluster::{ASSIGNMENT, Cluster, NODE, ROLE, ROLE_BINDING, ROLLOUT};

pub struct Write {
    pub node: String,
    metadata: Value,
    /// Nothing, for a node that has no Assignment yet.
    spec: Option<Value>,
    /// The Rollout that gives the node its turn with this write, and what for.
    turn: Option<(Value, Action)>,
}

fn metadata(name: &str, node: &Node) -> Value {
    json!({ "name": name, "ownerReferences": [NODE.reference(name, &node.uid)] })
}

impl Write {
    pub fn introduce(name: &str, node: &Node) -> Self {
        Self { node: name.into(), metadata: metadata(name, node), spec: None, turn: None }
    }

    /// Nothing, if the Assignment is as it should be.
    pub fn update(member: &Member, order: Option<&Order>, rollouts: &[&Rollout]) -> Option<Self> {
        let rollout = order.and_then(|order| rollouts.iter().find(|it| it.uid == order.job.rollout));
        let content = rollout.zip(order).filter(|(_, order)| order.action.needs_change());
        let signature = content.and_then(|(rollout, _)| rollout.spec.signature.as_ref());
        let (is_new, joins) = (order != member.order(), rollouts.iter().any(|it| member.is_yet_to_join(it)));
        if !is_new && !joins && signature == member.assignment.signature.as_ref() {
            return None;
        }
        let joined =
            rollouts.iter().filter(|it| member.is_in(it) || member.is_yet_to_join(it)).map(|it| it.uid.clone());
        let mut spec = json!(AssignmentSpec { rollouts: joined.collect(), order: order.cloned() });
        if let Some((rollout, order)) = content {
            (spec["change"], spec["signature"]) = (json!(rollout.spec.change), json!(signature));
            spec["change"]["name"] = json!(order.job.name);
        }
        if !is_new {
            spec["baseline"] = json!(member.assignment.baseline);
        }
        let mut metadata = metadata(member.name, member.node);
        metadata["resourceVersion"] = json!(member.assignment.resource_version);
        let turn = rollout.zip(order.filter(|it| is_new && it.action.disturbs()));
        let turn = turn.map(|(rollout, order)| (ROLLOUT.reference(&rollout.name, &rollout.uid), order.action));
        Some(Self { node: member.name.into(), metadata, spec: Some(spec), turn })
    }

    pub async fn make(&self, cluster: &Cluster) -> Result<Option<Value>> {
        let Some(mut spec) = self.spec.clone() else { return self.create(cluster).await };
        if let Some((_, Action::Apply)) = self.turn {
            spec["baseline"] = json!(health::baseline(cluster, &self.node).await?);
        }
        let written = cluster
            .own(ASSIGNMENT)
            .replace(ASSIGNMENT.object(json!({ "metadata": self.metadata, "spec": spec })))
            .await?;
        if let Some((rollout, action)) = &self.turn {
            cluster
                .tell("default", rollout.clone(), false, &format!("{action:?}"), &format!("{} has its turn", self.node))
                .await;
        }
        Ok(Some(written))
    }

    /// A Role of its own lets a node read only its own Changes, and report only for itself. It comes first, so that an
    /// Assignment is the sign that all three exist. They go with the Node.
    async fn create(&self, cluster: &Cluster) -> Result<Option<Value>> {
        let (mut metadata, name) = (self.metadata.clone(), format!("node:{}", self.node));
        metadata["name"] = json!(name);
        let rule = |resource: &str, verbs: &[&str]| json!({ "apiGroups": ["quanty.io"], "resources": [resource], "resourceNames": [self.node], "verbs": verbs });
        let rules = [rule("assignments", &["list", "watch"]), rule("assignments/status", &["patch"])];
        let binding = json!({
            "metadata": metadata,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name },
            "subjects": [{ "kind": "User", "name": format!("system:node:{}", self.node) }],
        });
        for (kind, fields) in [(ROLE, json!({ "metadata": metadata, "rules": rules })), (ROLE_BINDING, binding)] {
            // One that exists may belong to an earlier Node of this name, and be about to go with it.
            if cluster.own(kind).create(kind.object(fields)).await?.is_none() {
                cluster.own(kind).patch(&name, json!({ "metadata": metadata })).await?;
            }
        }
        cluster.own(ASSIGNMENT).create(ASSIGNMENT.object(json!({ "metadata": self.metadata, "spec": {} }))).await
    }
}
