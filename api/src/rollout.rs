//! A Rollout: what a person asks of a fleet, and what the controller says about it.

use std::{fmt, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{Change, Table};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RolloutSpec {
    /// The fields of a Change. Its name defaults to the Rollout's.
    #[schemars(schema_with = "any_object")]
    pub change: Table,
    /// From `quantyctl sign`, for nodes that have trusted keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
    /// Labels, or matchLabels and matchExpressions. It is read once, when the Rollout starts.
    #[serde(default, skip_serializing_if = "Table::is_empty")]
    #[schemars(schema_with = "any_object")]
    pub node_selector: Table,
    /// Narrows the selection to these names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    #[serde(default)]
    pub strategy: Strategy,
    /// How many nodes may be changing at once: a number, or a percentage that is rounded down to at least 1.
    #[serde(default)]
    #[schemars(schema_with = "amount")]
    pub max_unavailable: Amount,
    /// Nodes that must finish before any other starts. By default the first node goes alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub canaries: Vec<String>,
    /// How long a changed node is watched before its turn ends. The default is 5s.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub soak: Option<Duration>,
    /// Nodes to leave as they are, and not to wait for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skip: Vec<String>,
    /// Raising it tries the nodes that failed again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// Rolls every node back, in reverse order. It is final.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undo: bool,
    /// Ends the rollback window once every node is done. For a store swap, that deletes the old store's data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub commit: bool,
    /// Only runs each node's preflight.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}

fn amount(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-int-or-string": true, "minimum": 1, "pattern": "^[1-9][0-9]*%?$" })
}

impl RolloutSpec {
    pub fn change(&self, rollout: &str) -> Result<Change, String> {
        let mut fields = self.change.clone();
        fields.entry("name").or_insert(rollout.into());
        Change::from_fields(fields).map_err(|why| format!("spec.change: {why}"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    #[default]
    Auto,
    #[serde(rename = "OTA")]
    Ota,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Amount {
    Number(usize),
    Text(String),
}

impl Default for Amount {
    fn default() -> Self {
        Self::Number(1)
    }
}

impl Amount {
    /// In hundredths, so that the caller chooses how to round.
    pub fn hundredths_of(&self, total: usize) -> Result<usize, String> {
        let text = match self {
            Self::Number(number) => return Ok(number.saturating_mul(100)),
            Self::Text(text) => text,
        };
        let (digits, unit) = text.strip_suffix('%').map_or((&**text, 100), |digits| (digits, total));
        let number: usize = digits.parse().map_err(|_| format!("{text:?} is neither a number nor a percentage"))?;
        Ok(number.saturating_mul(unit))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum RolloutPhase {
    #[default]
    Pending,
    Progressing,
    Waiting,
    Paused,
    Stopped,
    Failed,
    Invalid,
    Planned,
    Complete,
    Undoing,
    Undone,
    Committing,
    Committed,
}

impl fmt::Display for RolloutPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl RolloutPhase {
    /// The controller never acts on such a Rollout again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Planned | Self::Undone | Self::Committed)
    }

    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Stopped | Self::Failed | Self::Invalid)
    }
}

/// Its size does not grow with the fleet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RolloutStatus {
    pub observed_generation: i64,
    pub phase: RolloutPhase,
    /// Nodes that are done, of all.
    pub progress: String,
    pub message: String,
    /// Whether its nodes have been chosen.
    pub enrolled: bool,
    /// The hops of a Kubernetes upgrade that are left.
    pub plan: Vec<String>,
    /// Up to 20, those that need attention first.
    pub nodes: Vec<NodeNote>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeNote {
    pub name: String,
    pub state: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: String,
    pub observed_generation: i64,
}
