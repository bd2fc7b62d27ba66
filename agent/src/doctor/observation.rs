//! The state of a node, as plain data. The default describes a healthy node without changes.

use std::{path::PathBuf, time::Duration};

use quanty_api::{ChangeStatus, Name};

#[derive(Default)]
pub struct Observation {
    /// The time of the observation, since the Unix epoch.
    pub now: Duration,
    pub settings_error: Option<String>,
    pub history: History,
    pub volumes: Vec<Volume>,
    pub credentials: Credentials,
    pub services: Services,
    /// One for each inspection that could not be carried out.
    pub inspection_errors: Vec<String>,
}

#[derive(Default)]
pub struct History {
    /// Those that can be rolled back or have a step pending, newest first.
    pub changes: Vec<OpenChange>,
    pub written_files: Vec<WrittenFile>,
    pub damaged_records: Vec<DamagedRecord>,
}

pub struct OpenChange {
    pub status: ChangeStatus,
    /// Whether it must be rolled back before an earlier store swap, even if that store is lost.
    pub depends_on_store: bool,
}

/// A file whose whole content comes from an applied or committed change.
pub struct WrittenFile {
    pub path: PathBuf,
    pub change: Name,
    pub is_committed: bool,
    pub drift: Option<Drift>,
}

#[derive(Clone, Copy)]
pub enum Drift {
    Edited,
    Removed,
}

/// A file in the state directory that cannot be read.
pub struct DamagedRecord {
    pub change: Option<Name>,
    /// Names the file.
    pub error: String,
}

pub struct Volume {
    /// The first path of interest on it.
    pub path: PathBuf,
    pub free_bytes: u64,
    pub is_read_only: bool,
}

#[derive(Default)]
pub struct Credentials {
    pub certificates: Vec<Certificate>,
    /// Whether this node has the key of the cluster's CA.
    pub can_sign: bool,
}

pub struct Certificate {
    /// A certificate file or a kubeconfig.
    pub path: PathBuf,
    /// The file with the certificate and its key, if `path` is a kubeconfig that names one.
    pub pair_file: Option<PathBuf>,
    /// `pair_file` with its symbolic links resolved, which is the path that a renewal writes.
    pub pair_target: Option<PathBuf>,
    pub owner: CertificateOwner,
    pub validity: Result<Validity, String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CertificateOwner {
    ControlPlane,
    Kubelet,
}

/// Both bounds count from the Unix epoch.
#[derive(Clone, Copy)]
pub struct Validity {
    pub not_before: Duration,
    pub not_after: Duration,
}

/// Only what fails is recorded.
#[derive(Default)]
pub struct Services {
    pub runtime: Option<UnitFailure>,
    /// The name or path of the OCI runtime, if the container runtime cannot find it.
    pub missing_oci_runtime: Option<String>,
    pub network: Option<NetworkFailure>,
    pub kubelet: Option<UnitFailure>,
    pub stores: Vec<StoreFailure>,
    /// Of the control plane, in the order of their dependencies.
    pub static_pods: Vec<StaticPodFailure>,
    pub api_server_error: Option<String>,
    /// None if the API server was not asked, or did not answer.
    pub node: Option<NodeState>,
}

/// What is known of a program that does not work.
#[derive(Default)]
pub struct Symptoms {
    pub error: String,
    pub logs: Vec<String>,
    pub config_files: Vec<ConfigFile>,
}

pub struct ConfigFile {
    pub path: PathBuf,
    /// The command-line flags in it, without their values.
    pub flags: Vec<String>,
}

#[derive(Default)]
pub struct UnitFailure {
    pub unit: String,
    /// Whether it is inactive without having failed.
    pub is_stopped: bool,
    pub symptoms: Symptoms,
}

pub struct NetworkFailure {
    pub error: String,
    pub config_directory: PathBuf,
}

/// Of a store that a swap installed.
pub struct StoreFailure {
    pub change: Name,
    pub is_committed: bool,
    pub failure: UnitFailure,
    /// The data directory, if the store's data is no longer in it.
    pub lost_data_directory: Option<PathBuf>,
    /// Whether a member, here or on another node, still serves the cluster's data.
    pub is_served: bool,
}

pub struct StaticPodFailure {
    pub name: String,
    pub manifest: PathBuf,
    pub symptoms: Symptoms,
}

#[derive(Default)]
pub struct NodeState {
    pub name: String,
    pub not_ready_reason: Option<String>,
    pub cordon: Option<Cordon>,
}

pub enum Cordon {
    ByChange(Name),
    /// With the field manager that set it, if the Node records one.
    ByOther(Option<String>),
}
