//! An Assignment: the one object through which the controller and a node talk. It has the node's name.

use serde::{Deserialize, Serialize};

use crate::{Name, RuntimeKind, State};

pub const API_VERSION: &str = "quanty.io/v1alpha1";
pub const NAMESPACE: &str = "quanty-system";

/// The controller writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AssignmentSpec {
    /// The uids of the Rollouts that chose this node.
    pub rollouts: Vec<String>,
    pub order: Option<Order>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub action: Action,
    pub job: Job,
    /// Counts up as nodes start, so that an undo can go in reverse.
    pub turn: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Plan,
    /// As `Plan`, for a worker whose control plane will have moved by its turn.
    PlanWithoutSkew,
    Stage,
    Apply,
    Undo,
    Commit,
    /// Withdraws what is only staged.
    Discard,
}

impl Action {
    pub fn disturbs(self) -> bool {
        matches!(self, Self::Apply | Self::Undo)
    }

    pub fn needs_change(self) -> bool {
        matches!(self, Self::Plan | Self::PlanWithoutSkew | Self::Stage | Self::Apply)
    }
}

/// One try at a Rollout's Change, or at one hop of it. A node makes each try only once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// Its uid.
    pub rollout: String,
    pub retries: u32,
    pub name: Name,
    pub digest: String,
    /// For a hop that stops short of the Change's version.
    pub minor: Option<u64>,
}

/// The node writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AssignmentStatus {
    pub observed_generation: i64,
    /// Of quantyd.
    pub version: String,
    /// The kinds of runtime whose programs the node has.
    pub runtimes: Vec<RuntimeKind>,
    /// Whether quanty has installed one, which reads only the settings that quanty gave it.
    pub has_own_runtime: bool,
    pub needs_signature: bool,
    /// Set before a change starts, in a write that fails if the order has changed. So an order that the controller
    /// withdraws from a node that is not busy has not begun, and never will.
    pub busy: bool,
    /// A hold, a window or an approval.
    pub waits_for: Option<String>,
    /// Why the order could not be carried out. The node keeps trying.
    pub refusal: Option<String>,
    /// Oldest first.
    pub reports: Vec<JobReport>,
    pub preflight: Option<Preflight>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobReport {
    pub job: Job,
    pub turn: u64,
    pub state: State,
    pub failure: Option<String>,
}

impl JobReport {
    /// Whether a person on the node has taken back what this job would bring.
    pub fn turns_down(&self, job: &Job) -> bool {
        let is_same = self.job.rollout == job.rollout && self.job.digest == job.digest;
        is_same && self.state == State::RolledBack && self.failure.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preflight {
    pub job: Job,
    pub passed: bool,
    /// What the change would interrupt, or why it cannot be made.
    pub findings: Vec<String>,
}
