//! What the controller keeps of each Rollout, Node and Assignment.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use quanty_api::{
    Change, RolloutSpec, RolloutStatus, State, Table, Version,
    fleet::{Action, AssignmentSpec, AssignmentStatus, Job, JobReport, Order},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::health::Workload;
use crate::cluster::{is_ready, is_terminating, name, text, uid};

const SOAK: Duration = Duration::from_secs(5);

/// What cannot be read counts as absent, so that no node can stop the controller with what it writes.
fn lenient<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

#[derive(Clone, PartialEq)]
pub struct Rollout {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub created: String,
    pub spec: RolloutSpec,
    /// With its digest, or what is wrong with the spec.
    pub change: Result<(Change, String), String>,
    selector: Selector,
    pub status: RolloutStatus,
}

pub fn selector(labels: &Table) -> Result<Selector, String> {
    let is_full = labels.keys().all(|key| ["matchLabels", "matchExpressions"].contains(&&**key));
    let full = if is_full { json!(labels) } else { json!({ "matchLabels": labels }) };
    let parsed = LabelSelector::deserialize(full).map_err(|error| error.to_string());
    let selector = parsed.and_then(|it| Selector::try_from(it).map_err(|error| error.to_string()));
    selector.map_err(|why| format!("spec.nodeSelector: {why}"))
}

impl Rollout {
    pub fn read(object: &Value) -> Option<Self> {
        let spec = RolloutSpec::deserialize(&object["spec"]).map_err(|error| format!("spec: {error}"));
        let selector = spec.clone().and_then(|spec| selector(&spec.node_selector));
        let change = selector.clone().and(spec.clone()).and_then(|spec| {
            spec.max_unavailable.hundredths_of(0)?;
            spec.change(name(object))
        });
        (!is_terminating(object)).then(|| Self {
            name: name(object).into(),
            uid: uid(object).into(),
            generation: lenient(&object["metadata"]["generation"]),
            created: text(&object["metadata"]["creationTimestamp"]).into(),
            spec: spec.unwrap_or_default(),
            change: change.map(|change| (change.clone(), change.digest())),
            selector: selector.unwrap_or_default(),
            status: lenient(&object["status"]),
        })
    }

    pub fn soak(&self) -> Duration {
        self.spec.soak.unwrap_or(SOAK)
    }

    pub fn swaps_store(&self) -> bool {
        self.change.as_ref().is_ok_and(|(change, _)| change.store.is_some())
    }

    pub fn skips(&self, name: &str) -> bool {
        !self.swaps_store() && self.spec.skip.iter().any(|it| it == name)
    }

    /// A store is swapped on all control planes, or not at all.
    pub fn selects(&self, name: &str, node: &Node) -> bool {
        let is_named = self.spec.nodes.is_empty() || self.spec.nodes.iter().any(|it| it == name);
        if self.swaps_store() { node.is_control_plane } else { is_named && self.selector.matches(&node.labels) }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub is_ready: bool,
    pub is_control_plane: bool,
    pub version: Option<Version>,
}

impl Node {
    pub fn read(object: &Value) -> Option<Self> {
        let labels: BTreeMap<String, String> = lenient(&object["metadata"]["labels"]);
        let has_role = |role: &str| labels.contains_key(&format!("node-role.kubernetes.io/{role}"));
        Some(Self {
            uid: uid(object).into(),
            is_ready: is_ready(object),
            is_control_plane: has_role("control-plane") || has_role("master"),
            version: lenient(&object["status"]["nodeInfo"]["kubeletVersion"]),
            labels,
        })
    }
}

/// Without the Change, which would take the same memory once for each node.
#[derive(Clone, Default, PartialEq)]
pub struct Assignment {
    pub resource_version: String,
    pub generation: i64,
    /// The uid of its Node. One that has joined anew under the same name starts afresh.
    pub owner: String,
    pub spec: AssignmentSpec,
    pub baseline: Vec<Workload>,
    pub signature: Option<String>,
    pub status: AssignmentStatus,
}

impl Assignment {
    pub fn read(object: &Value) -> Option<Self> {
        Some(Self {
            resource_version: text(&object["metadata"]["resourceVersion"]).into(),
            generation: lenient(&object["metadata"]["generation"]),
            owner: text(&object["metadata"]["ownerReferences"][0]["uid"]).into(),
            spec: lenient(&object["spec"]),
            baseline: lenient(&object["spec"]["baseline"]),
            signature: lenient(&object["spec"]["signature"]),
            status: lenient(&object["status"]),
        })
    }
}

/// A node, as one pass sees it.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub assignment: &'a Assignment,
    /// After its change: nothing until it has been looked at, and then whether its turn may end.
    pub health: Option<&'a Result<(), String>>,
}

impl<'a> Member<'a> {
    pub fn order(&self) -> Option<&'a Order> {
        self.assignment.spec.order.as_ref()
    }

    pub fn status(&self) -> &'a AssignmentStatus {
        &self.assignment.status
    }

    pub fn is_in(&self, rollout: &Rollout) -> bool {
        self.assignment.spec.rollouts.contains(&rollout.uid)
    }

    /// A Rollout chooses its nodes once, so that a label set later brings no node under it.
    pub fn is_yet_to_join(&self, rollout: &Rollout) -> bool {
        !rollout.status.enrolled
            && rollout.change.is_ok()
            && rollout.selects(self.name, self.node)
            && !self.is_in(rollout)
    }

    pub fn reports(&self, rollout: &'a Rollout) -> impl DoubleEndedIterator<Item = &'a JobReport> + use<'a> {
        self.status().reports.iter().filter(|report| report.job.rollout == rollout.uid)
    }

    pub fn state_of(&self, job: &Job) -> Option<State> {
        self.status().reports.iter().find(|report| report.job == *job).map(|report| report.state)
    }

    /// Whether it counts against `maxUnavailable`.
    pub fn is_out(&self) -> bool {
        // One that is away must not keep an undo from all others.
        let takes_slot =
            |order: &Order| order.action == Action::Apply || (order.action == Action::Undo && self.node.is_ready);
        self.status().busy || self.order().is_some_and(takes_slot)
    }

    /// Whether it has applied its change, and still has its turn.
    pub fn is_soaking(&self) -> bool {
        let applied = |order: &Order| matches!(self.state_of(&order.job), Some(State::Applied | State::Committed));
        self.order().is_some_and(|order| order.action == Action::Apply && applied(order))
    }

    pub fn is_soaking_for(&self, job: &Job) -> bool {
        self.is_soaking() && self.order().is_some_and(|order| order.job.rollout == job.rollout)
    }

    pub fn refusal(&self) -> Option<&'a String> {
        self.status().refusal.as_ref().filter(|_| self.status().observed_generation == self.assignment.generation)
    }
}
