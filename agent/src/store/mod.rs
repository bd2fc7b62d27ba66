//! Moves the API server from one store to another, and back. docs/store.md gives the reasons.
//!
//! A swap is a few long steps rather than many short ones, because they share a live copy, and because nothing may be
//! journalled while clients wait. What they decide is kept in one synced file: the [`Position`].

mod backlog;
mod ballot;
mod copy;
mod cutover;
mod follower;
mod leases;
pub mod manifest;
mod owner;
pub mod party;
mod prove;
mod seed;
pub mod snapshot;
pub mod standby;
pub mod undo;

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use self::{
    owner::thaw_when_forgotten,
    prove::{KUBEADM_CONFIG, cluster_configuration},
};
use crate::{
    engine::Report,
    host::{
        disk,
        etcd::{Endpoint, Etcd, Keys},
        systemd::Systemd,
    },
    journal::{ChangeDir, Journal, checksummed, saved::STORE_POSITION},
};

/// A file in the data directory of a store that has its data, for kinds whose own files are not known.
pub const SEEDED: &str = "seeded-by-quanty";
/// Where quanty keeps its own few keys, outside the API server's.
const OWN_KEYS: &str = "/quanty";
const UNIT_LIMIT: Duration = Duration::from_secs(60);

/// The part of a plan that all store steps share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Swap {
    pub change: String,
    pub party: party::Party,
    pub api_manifest: PathBuf,
    /// The API server's `--etcd-prefix`.
    pub prefix: String,
    pub old: Endpoint,
    /// The API server's `--etcd-servers`.
    pub old_servers: String,
    /// Absent for a store that this node does not run. The API server's flags change instead of the address's owner.
    pub stacked: Option<Stacked>,
    pub new: NewStore,
    /// Whether the API server may keep running.
    pub live: bool,
    pub follower_unit: String,
    pub has_etcdutl: bool,
    /// The `etcd` section of kubeadm's ClusterConfiguration, after the swap and after its undo.
    pub kubeadm: [serde_json::Value; 2],
    pub timeout: Duration,
}

/// kubeadm's etcd, in a static pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stacked {
    pub manifest: PathBuf,
    pub command: Vec<String>,
    pub port: u16,
    pub data_dir: PathBuf,
    /// A copy of the data, on which the standby runs, and after an undo the static pod.
    pub standby_dir: PathBuf,
    pub standby_unit: String,
    pub standby: Endpoint,
    pub manifest_after_undo: String,
    /// Forwards the old port to the new store, should the NAT rule be flushed.
    pub socket_unit: String,
    pub proxy_unit: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewStore {
    pub unit: String,
    pub endpoint: Endpoint,
    pub port: u16,
    pub home: PathBuf,
    pub data_dir: PathBuf,
    pub search_path: String,
    pub is_etcd: bool,
    /// Fills the data directory with the old store's keys and revisions, perhaps from `{snapshot}`.
    pub seed: Option<Vec<String>>,
}

/// Files that the units' conditions read, so that a boot does the right thing without quanty.
impl NewStore {
    /// Lets the store start without data. Otherwise, one whose data was lost would serve an empty cluster.
    pub fn seeding(&self) -> PathBuf {
        self.home.join("seeding")
    }

    /// Where connections to the old store's port go. While it exists, the old store cannot have that port at boot.
    pub fn redirect_rules(&self) -> PathBuf {
        self.home.join("redirect.rules")
    }

    /// Keeps the store from starting.
    pub fn fenced(&self) -> PathBuf {
        self.home.join("fenced")
    }

    /// The old store's own program, which is otherwise only in its image.
    pub fn standby_program(&self) -> PathBuf {
        self.home.join("standby/etcd")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Act {
    MakeCertificates,
    Move,
    StartStandby,
    Prove,
    TellKubeadm,
    Settle,
    Return,
    Retire,
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MakeCertificates => "make certificates for the new store",
            Self::Move => "copy the store, and cut over to the new one",
            Self::StartStandby => "start the standby",
            Self::Prove => "prove that the API server writes to its store",
            Self::TellKubeadm => "record the store in kubeadm's configuration",
            Self::Settle => "settle any cutover that was interrupted",
            Self::Return => "cut over to the standby, with the writes made since",
            Self::Retire => "remove the new store's data, unless writes were lost with it",
        })
    }
}

/// Which store this node's API server belongs to. Writing it is the point of no return.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Position {
    #[default]
    Old,
    /// Among several control planes, only the ballot of this round can say how the cutover ended.
    Leaving {
        round: u32,
    },
    New,
    Returning {
        round: u32,
    },
    Returned,
}

impl Position {
    pub fn of(dir: &ChangeDir) -> Result<Self> {
        Ok(checksummed::read(&dir.note(STORE_POSITION))?.unwrap_or_default())
    }

    /// For a recovery, which must not act on what its writer died before syncing.
    pub fn durable(dir: &ChangeDir) -> Result<Self> {
        disk::settle_write(&dir.note(STORE_POSITION)).and(Self::of(dir))
    }

    pub fn save(self, dir: &ChangeDir) -> Result<()> {
        checksummed::write(&dir.note(STORE_POSITION), &self)
    }
}

/// One node's part in a swap.
pub struct Mover<'a> {
    pub swap: &'a Swap,
    pub journal: &'a Journal,
    pub dir: &'a ChangeDir,
    pub systemd: &'a Systemd,
    pub report: &'a Report,
    /// The call to undo that the other control planes have already answered.
    pub convened: Option<&'a party::Call>,
}

impl Mover<'_> {
    pub async fn run(&self, act: Act) -> Result<()> {
        match act {
            Act::MakeCertificates => self.make_certificates().await,
            Act::Move => self.move_there().await,
            Act::StartStandby => self.start_standby().await,
            Act::Prove => self.prove().await,
            Act::TellKubeadm => self.tell_kubeadm().await,
            Act::Settle => self.settle_for_undo().await,
            Act::Return => self.move_back().await,
            Act::Retire => self.retire(),
        }
    }

    fn position(&self) -> Result<Position> {
        Position::of(self.dir)
    }

    fn enter(&self, position: Position) -> Result<()> {
        position.save(self.dir)
    }
}

impl Swap {
    /// Only what the API server keeps is quanty's to copy from, or to, a store that may have other users.
    fn scope(&self) -> Keys {
        if self.stacked.is_some() { Keys::all() } else { Keys::under(&self.prefix) }
    }

    fn standby(&self) -> &Endpoint {
        self.stacked.as_ref().map_or(&self.old, |stacked| &stacked.standby)
    }

    /// Tells the new store from an empty one that has taken its place.
    fn seal_key(&self) -> String {
        format!("{OWN_KEYS}/stores/{}", self.change)
    }

    /// The new store, if it answers and still has the cluster's data.
    async fn new_store(&self) -> Result<Etcd> {
        self.new_store_at(&self.new.endpoint).await
    }

    async fn new_store_at(&self, endpoint: &Endpoint) -> Result<Etcd> {
        let store = Etcd::new(endpoint)?;
        store.get(&self.seal_key()).await?.with_context(|| format!("{} has lost the cluster's data", self.new.unit))?;
        Ok(store)
    }
}
