//! What the larger steps are told. They are stored with each plan.

use std::{path::PathBuf, time::Duration};

use quanty_api::{Sha256, Table};
use serde::{Deserialize, Serialize};

use crate::{inspect::health::Baseline, runtimes::Runtime};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Content {
    Text(String),
    Download(Sha256),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kubeadm {
    /// What it does, in words.
    pub purpose: String,
    pub command: Vec<String>,
    /// For `--config`.
    pub config: Option<String>,
    pub edits: Vec<PathBuf>,
    #[serde(default)]
    pub environment: Vec<(String, String)>,
}

/// That each program makes a fresh handshake with the certificates that are on the disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CertificateProof {
    pub of_kubelet: bool,
    /// The kubelet's unit.
    #[serde(default)]
    pub kubelet: String,
    /// Where the kubelet serves, and the certificate that it must serve with.
    pub kubelet_serving: Option<(String, PathBuf)>,
    /// For those of the control plane.
    pub api_manifest: Option<PathBuf>,
    pub kubeconfigs: Vec<PathBuf>,
    /// Those of programs that ask the API server whether a caller may come in.
    pub guarded_ports: Vec<u16>,
}

/// That a kubelet came back from a restart, and left the node's pods alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletProof {
    pub unit: String,
    pub health_url: Option<String>,
    pub socket: PathBuf,
    /// What it must be using.
    pub settings: Table,
    pub ready_before: Vec<String>,
    /// Set in an apply, on a node that could reach the API server before.
    #[serde(default)]
    pub requires_api_server: bool,
    /// An undo cannot mend a pod's own troubles, so it only notes them.
    pub is_undo: bool,
}

/// That the pods of these manifests run, and pass their own probes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaticPodProof {
    pub socket: PathBuf,
    pub manifests: Vec<PathBuf>,
    /// For edited manifests: the uids of the pods that ran before, which do not count. A container that exits then fails
    /// the proof. None where the pods were stopped for a restart, and may need some tries to find each other.
    pub replaced: Option<Vec<String>>,
    /// Then those that the apply started do not count.
    pub is_undo: bool,
    /// Set in an apply: a container that exits at start-up, and not for lack of another one, fails the proof.
    #[serde(default)]
    pub fails_on_exit: bool,
}

/// That all of `baseline` is healthy again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeCheck {
    pub baseline: Baseline,
    /// The kubelet's unit, and its runtime's socket.
    pub kubelet: String,
    pub socket: PathBuf,
    pub admin_kubeconfig: Option<PathBuf>,
    /// Whether only a renewal of the Lease during the check counts, and not every one by the running kubelet.
    pub needs_new_lease: bool,
    /// An image that one of the node's mirror pods must have.
    pub mirror_pod_image: Option<String>,
    pub minimum_duration: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub runtime: Runtime,
    pub kubelet: String,
    pub static_pod_dir: Option<PathBuf>,
    /// Pods are named `namespace/name`. A kubelet without a directory of static pods gets no test pod.
    pub test_pod: Option<String>,
    pub ready_before: Vec<String>,
    /// Otherwise, what only the API server can tell is left out while it is away.
    pub needs_api_server: bool,
    pub timeout: Duration,
}
