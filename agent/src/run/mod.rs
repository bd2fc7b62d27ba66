//! Carries out steps on the real node.

pub mod addons;
mod components;
pub mod credentials;
pub mod drain;
mod evictions;
pub mod files;
pub mod images;
pub mod kubeadm;
pub mod kubelet;
pub mod node;
pub mod node_health;
pub mod pods;
pub mod probe;
pub mod prove;
pub mod static_pods;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

use crate::{
    engine::{Report, Runner},
    host::{
        disk,
        etcd::Etcd,
        kube::{self, Kube},
        program::Program,
        systemd::{self, Systemd},
    },
    journal::checksummed::{self, DamagedFile},
    journal::{
        ChangeDir, Journal,
        saved::{self, Original},
    },
    plan::{Plan, Step},
    store::{Act, Mover, Position, party::Call, snapshot::Snapshot, undo::ACCEPTED},
};

pub const UNIT_START_LIMIT: Duration = Duration::from_secs(120);

/// The node, as one operation sees it.
pub struct Host {
    pub journal: Journal,
    change: String,
    pub dir: ChangeDir,
    plan: Plan,
    saved: files::Saved,
    systemd: OnceCell<Systemd>,
    /// Why the API server could not be reached, so that an undo does not wait for it again at every step.
    offline: RefCell<Option<String>>,
    pub convened: Option<Call>,
    /// Whether root has asked the undo to pass over stored files that are damaged.
    pub skips_damaged: bool,
    originals: std::cell::OnceCell<BTreeMap<PathBuf, Original>>,
}

impl Host {
    pub fn new(journal: &Journal, change: &quanty_api::Name, plan: &Plan) -> Self {
        Self {
            journal: journal.clone(),
            change: change.to_string(),
            dir: journal.dir(change),
            plan: plan.clone(),
            saved: files::Saved::default(),
            systemd: OnceCell::new(),
            offline: RefCell::default(),
            convened: None,
            skips_damaged: false,
            originals: Default::default(),
        }
    }

    pub async fn systemd(&self) -> Result<&Systemd> {
        self.systemd.get_or_try_init(Systemd::connect).await
    }

    pub async fn mover<'a>(&'a self, report: &'a Report) -> Result<Mover<'a>> {
        let swap = self.plan.store.as_ref().context("the plan describes no store")?;
        let (systemd, convened) = (self.systemd().await?, self.convened.as_ref());
        Ok(Mover { swap, journal: &self.journal, dir: &self.dir, systemd, report, convened })
    }

    pub fn site_program(&self, check: &quanty_api::Check) -> Program {
        Program::new(&check.command).env("QUANTY_CHANGE", &self.change).env("QUANTY_NODE", &self.plan.node)
    }

    /// Reads what a step of the apply has recorded in the file `name`. One that is missing, or is skipped, is empty.
    fn read_recorded<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        match checksummed::read(&self.dir.note(name)) {
            Err(error) if self.skips_damaged && error.is::<DamagedFile>() => Ok(T::default()),
            outcome => outcome.map(Option::unwrap_or_default),
        }
    }

    /// Never writes a damaged copy over a file.
    pub fn restore_file(&self, path: &Path, report: &Report) -> Result<()> {
        let originals = match self.originals.get() {
            Some(originals) => originals,
            None => {
                if self.skips_damaged && saved::written(&self.dir).is_err() {
                    disk::remove(&self.dir.0.join(saved::WRITTEN))?;
                }
                let originals = saved::originals(&self.dir)?;
                self.originals.get_or_init(|| originals)
            }
        };
        match originals.get(path).map_or(Ok(()), |original| original.verify(&self.dir, path)) {
            Ok(()) => files::restore(self, path, report),
            Err(error) if self.skips_damaged => {
                report.note(format!("{error:#}; that file stays as it is"));
                Ok(())
            }
            Err(error) => {
                Err(anyhow!("{error:#}; `quantyctl rollback {} --skip-damaged` leaves that file as it is", self.change))
            }
        }
    }

    /// `writers` are the static pods that must not run meanwhile.
    pub async fn restore_store(
        &self,
        snapshot: &Snapshot,
        kubelet: &str,
        socket: &Path,
        writers: &[String],
        report: &Report,
    ) -> Result<()> {
        if !self.dir.note(ACCEPTED).exists() {
            return Ok(());
        }
        // After a reboot, the store's pod may not have started yet.
        let systemd = self.systemd().await?;
        systemd.start(kubelet, UNIT_START_LIMIT).await?;
        let store = Etcd::awaited(&snapshot.store).await?;
        systemd.stop(kubelet).await?;
        pods::remove(socket, Some(writers)).await?;
        snapshot.restore(&store, &self.dir, report).await
    }

    /// A client that has just reached the API server, with the Node that it read.
    async fn kube(&self) -> Result<(Kube, kube::Node)> {
        if let Some(why) = self.offline.borrow().clone() {
            return Err(anyhow!(why));
        }
        // Read anew each time, because the kubelet rotates its certificate.
        let kube = Kube::new(&self.plan.kubeconfig)?;
        let node = kube.node(&self.plan.node).await;
        self.offline.replace(node.as_ref().err().map(|error| format!("{error:#}")));
        Ok((kube, node?))
    }

    /// Asks the API server again, even if it was unreachable a moment ago.
    async fn fetch_node_and_pods(&self) -> Result<(Kube, kube::Node, Vec<kube::Pod>)> {
        self.offline.take();
        let (kube, node) = self.kube().await?;
        let pods = kube.pods_on(&self.plan.node).await?;
        Ok((kube, node, pods))
    }

    async fn pods(&self) -> Result<(Kube, Vec<kube::Pod>)> {
        let (kube, _) = self.kube().await?;
        kube.pods_on(&self.plan.node).await.map(|pods| (kube, pods))
    }
}

impl Runner for Host {
    async fn run(&self, step: &Step, report: &Report) -> Result<()> {
        step.run(self, report).await
    }

    async fn is_past_return(&self, report: &Report) -> Result<bool> {
        Ok(self.mover(report).await?.settle().await? == Position::New)
    }

    async fn logs(&self, step: &Step) -> Vec<String> {
        let mut lines = Vec::new();
        let store = self.plan.store.iter().filter_map(|swap| match step {
            Step::Store { act: Act::Move } => Some(&*swap.new.unit),
            Step::Store { act: Act::StartStandby } => Some(&*swap.follower_unit),
            _ => None,
        });
        for unit in step.units().into_iter().chain(store) {
            lines.extend(systemd::logs(unit).await.into_iter().map(|line| format!("{unit}: {line}")));
        }
        lines
    }
}
