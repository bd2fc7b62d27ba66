//! What `quantyctl inspect` and `quantyctl doctor` say about a node.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CgroupDriver, Name};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeInfo {
    pub name: String,
    pub distribution: String,
    pub control_plane: bool,
    pub cgroup_version: u8,
    pub kubelet: KubeletInfo,
    pub runtime: RuntimeInfo,
    pub store: StoreInfo,
    pub api_server_reachable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KubeletInfo {
    pub unit: String,
    pub running: bool,
    pub version: String,
    pub config: Option<PathBuf>,
    pub cgroup_driver: CgroupDriver,
    pub static_pod_path: Option<PathBuf>,
}

/// Only the endpoint is known while the runtime does not answer.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RuntimeInfo {
    pub endpoint: String,
    pub name: Option<String>,
    pub version: Option<String>,
    pub unit: Option<String>,
    pub oci_runtime: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreInfo {
    /// Empty on a worker.
    pub endpoints: Vec<String>,
}

/// What `quantyctl doctor` says. A node that is well has no findings.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    /// The most urgent first. The effects of a cause that is listed are left out.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub problem: String,
    /// The last lines of the log of the unit or container that fails.
    pub logs: Vec<String>,
    /// The change to which the evidence points, if any.
    pub implicated: Option<Name>,
    /// What to run or do next.
    pub next: String,
}
