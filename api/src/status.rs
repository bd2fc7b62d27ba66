//! What quanty says about changes.

use std::{fmt, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Staged,
    Applying,
    Applied,
    RollingBack,
    RolledBack,
    Committed,
    Stuck,
}

impl State {
    pub const ALL: [Self; 7] = [
        Self::Staged,
        Self::Applying,
        Self::Applied,
        Self::RollingBack,
        Self::RolledBack,
        Self::Committed,
        Self::Stuck,
    ];

    pub fn in_flight(self) -> bool {
        matches!(self, Self::Applying | Self::RollingBack)
    }

    /// Whether some of the change may be on the node, and can be taken back.
    pub fn undoable(self) -> bool {
        self.in_flight() || matches!(self, Self::Applied | Self::Stuck)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Who staged a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    #[default]
    Local,
    Channel,
    Cluster,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChangeStatus {
    pub name: Name,
    pub state: State,
    /// What `If-Match` pins.
    pub digest: String,
    #[serde(default)]
    pub origin: Origin,
    /// Why the last attempt was undone, unless a person asked for that.
    pub failure: Option<Failure>,
    /// What the last undo could not do.
    #[serde(default)]
    pub left: Vec<Failure>,
    /// What an operator should know about the present state.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Whether quanty has yet to lift its cordon, which it does once the API server answers.
    #[serde(default)]
    pub uncordon_pending: bool,
    /// Whether a step of the commit has yet to succeed. The daemon retries it.
    #[serde(default)]
    pub cleanup_pending: bool,
    /// Why the pending uncordon or cleanup failed last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_error: Option<String>,
    /// What `commit` would delete.
    #[serde(default)]
    pub commit_deletes: Vec<String>,
    /// Whether a store's data is among that.
    #[serde(default)]
    pub commit_deletes_data: bool,
    /// For a store swap that can be undone, once its standby has caught up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<Standby>,
    pub history: Vec<Transition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Standby {
    /// It has every write up to this revision.
    pub revision: i64,
    /// When that revision was the newest, in RFC 3339.
    pub complete_at: String,
    /// How long ago that was.
    pub lag_seconds: f64,
    /// Otherwise, an undo takes the restart path.
    pub keeps_revisions: bool,
}

impl ChangeStatus {
    /// The view for callers who may decide when, but not read what programs printed.
    pub fn without_logs(mut self) -> Self {
        self.failure.iter_mut().chain(&mut self.left).for_each(|failure| failure.logs.clear());
        self
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub step: String,
    pub message: String,
    /// The last lines from the unit or command that failed. Only root sees them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Transition {
    pub state: State,
    /// RFC 3339, for people only: order never depends on the clock.
    pub at: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    /// Oldest first.
    pub changes: Vec<ChangeStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    /// Every change that is still open, and the last one attempted.
    pub changes: Vec<ChangeStatus>,
    /// The step that is running.
    pub progress: Option<Event>,
    pub upgrade: Upgrade,
    pub holds: Vec<Hold>,
    /// Set on a node that follows a channel.
    pub source: Option<SourceStatus>,
    /// One error for each change that is not listed because its record is damaged.
    #[serde(default)]
    pub damaged_records: Vec<String>,
    /// Why the settings files are invalid, and whether the last valid settings are in use.
    pub settings_error: Option<String>,
}

/// While one exists, no change starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub name: Name,
    pub reason: Option<String>,
    /// Only the time during which the node is on counts.
    pub seconds_left: Option<u64>,
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the hold {}", self.name)?;
        self.reason.iter().try_for_each(|reason| write!(f, " ({reason})"))?;
        self.seconds_left.iter().try_for_each(|seconds| write!(f, ", for {seconds} s more"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SourceStatus {
    pub url: String,
    /// When the channel last gave a valid answer, in RFC 3339.
    pub reached_at: Option<String>,
    /// The offer that is being downloaded.
    pub fetching: Option<Name>,
    /// The current offer, once this node has staged it.
    pub offer: Option<Name>,
    /// The state of `offer` on this node.
    pub offer_state: Option<State>,
    /// Why the last poll failed, or why its offer was refused, cannot start, stays off or no longer matches the node.
    pub error: Option<String>,
}

/// What a node posts to its `report_url`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeReport {
    pub node: String,
    pub changes: Vec<ChangeStatus>,
    pub source_error: Option<String>,
    pub settings_error: Option<String>,
}

/// What `POST /v1/upgrade` would do now.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Upgrade {
    pub change: Option<Name>,
    pub digest: Option<String>,
    pub can_start: bool,
    pub blocked_by: Vec<String>,
    /// Why an offer does not start by itself: approval, or a maintenance window. Neither blocks a request.
    pub waits_for: Option<String>,
    pub interrupts: Vec<String>,
}

/// What `quantyctl plan` shows.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub name: Name,
    pub digest: String,
    /// Empty when the node already is as the Change asks.
    pub steps: Vec<String>,
    pub undo: Vec<String>,
    pub files: Vec<FileDiff>,
    pub interrupts: Vec<String>,
    pub irreversible: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileDiff {
    pub path: PathBuf,
    /// In the unified format.
    pub diff: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub change: Name,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum EventKind {
    State {
        state: State,
    },
    StepStarted {
        step: String,
        number: usize,
        of: usize,
    },
    /// News from inside a long step.
    Progress {
        message: String,
    },
    StepFinished {
        step: String,
        millis: u64,
        error: Option<String>,
    },
}

/// An error, as `application/problem+json`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub status: u16,
    pub title: String,
    pub detail: String,
    /// Present when the change was attempted, and did not end as asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Box<ChangeStatus>>,
}
