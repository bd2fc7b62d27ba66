//! systemd, over D-Bus.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use nix::sys::signal::Signal;
use zbus::{Connection, OwnedObjectPath, proxy, proxy::CacheProperties};

use super::{
    program::{self, Program},
    within,
};

const CALL_LIMIT: Duration = Duration::from_secs(60);
/// How long a unit may take to stop before it is killed.
const STOP_LIMIT: Duration = Duration::from_secs(10);

#[proxy(
    interface = "org.freedesktop.systemd1.Manager",
    default_service = "org.freedesktop.systemd1",
    default_path = "/org/freedesktop/systemd1"
)]
trait Manager {
    fn subscribe(&self) -> zbus::Result<()>;
    fn reload(&self) -> zbus::Result<()>;
    fn load_unit(&self, name: &str) -> zbus::Result<OwnedObjectPath>;
    #[zbus(name = "GetUnitByPID")]
    fn get_unit_by_pid(&self, pid: u32) -> zbus::Result<OwnedObjectPath>;
    fn start_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn stop_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn restart_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn kill_unit(&self, name: &str, whom: &str, signal: i32) -> zbus::Result<()>;
    fn list_units_by_patterns(&self, states: &[&str], patterns: &[&str]) -> zbus::Result<Vec<Listed>>;
    fn reset_failed_unit(&self, name: &str) -> zbus::Result<()>;
    #[zbus(signal)]
    fn job_removed(&self, id: u32, job: OwnedObjectPath, unit: String, result: String) -> zbus::Result<()>;
}

#[proxy(interface = "org.freedesktop.systemd1.Unit", default_service = "org.freedesktop.systemd1")]
trait Unit {
    #[zbus(property)]
    fn id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn active_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn load_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn triggers(&self) -> zbus::Result<Vec<String>>;
}

/// The seventh is the unit's own path.
type Listed = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

#[proxy(interface = "org.freedesktop.systemd1.Socket", default_service = "org.freedesktop.systemd1")]
trait Socket {
    #[zbus(property)]
    fn listen(&self) -> zbus::Result<Vec<(String, String)>>;
}

/// The program and its arguments, then how its last run went.
type Exec = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);

#[proxy(interface = "org.freedesktop.systemd1.Service", default_service = "org.freedesktop.systemd1")]
trait Service {
    #[zbus(property, name = "MainPID")]
    fn main_pid(&self) -> zbus::Result<u32>;
    #[zbus(property)]
    fn exec_start(&self) -> zbus::Result<Vec<Exec>>;
    #[zbus(property)]
    fn environment(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn environment_files(&self) -> zbus::Result<Vec<(String, bool)>>;
    #[zbus(property)]
    fn kill_mode(&self) -> zbus::Result<String>;
    #[zbus(property, name = "LimitNOFILESoft")]
    fn open_files_soft(&self) -> zbus::Result<u64>;
    #[zbus(property, name = "LimitNOFILE")]
    fn open_files_hard(&self) -> zbus::Result<u64>;
}

/// A service as systemd has loaded it.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// With its variables not yet expanded. Empty if there is no such service.
    pub command: Vec<String>,
    pub environment: Vec<String>,
    pub environment_files: Vec<String>,
    /// As `LimitNOFILE=` takes it. Containers inherit it from their runtime.
    pub open_files: String,
    /// Whether stopping it leaves the processes that it started.
    pub spares_children: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Activity {
    Missing,
    Stopped,
    /// It has failed, or is on its way up or down.
    Troubled,
    Running,
}

pub struct Systemd {
    bus: Connection,
    manager: ManagerProxy<'static>,
}

impl Systemd {
    pub async fn connect() -> Result<Self> {
        let connect = async {
            let bus = Connection::system().await?;
            Ok(Self { manager: ManagerProxy::new(&bus).await?, bus })
        };
        within(CALL_LIMIT, connect).await.context("cannot reach systemd over D-Bus; check dbus.service")
    }

    pub async fn reload(&self) -> Result<()> {
        within(CALL_LIMIT, async { Ok(self.manager.reload().await?) }).await.context("systemd did not reload its units")
    }

    pub async fn start(&self, unit: &str, limit: Duration) -> Result<()> {
        self.launch(unit, limit, self.manager.start_unit(unit, "replace"))
            .await
            .with_context(|| format!("{unit} did not start"))
    }

    pub async fn restart(&self, unit: &str, limit: Duration) -> Result<()> {
        self.launch(unit, limit, self.manager.restart_unit(unit, "replace"))
            .await
            .with_context(|| format!("{unit} did not restart"))
    }

    async fn launch(
        &self,
        unit: &str,
        limit: Duration,
        job: impl Future<Output = zbus::Result<OwnedObjectPath>>,
    ) -> Result<()> {
        within(limit, async {
            // A unit that hit its start limit would refuse. One that is not loaded has nothing to reset.
            let _ = self.manager.reset_failed_unit(unit).await;
            self.job(job).await
        })
        .await
    }

    /// Stops a unit, by force if need be. One that does not exist is stopped already.
    pub async fn stop(&self, unit: &str) -> Result<()> {
        let stop = async || {
            if matches!(self.activity(unit).await?, Activity::Running | Activity::Troubled) {
                self.job(self.manager.stop_unit(unit, "replace")).await?;
            }
            Ok(())
        };
        if within(STOP_LIMIT, stop()).await.is_err() {
            // Not "all", which overrides `KillMode` and would take a runtime's containers with it.
            self.kill(unit, "main").await;
            self.kill(unit, "control").await;
            within(CALL_LIMIT, stop()).await.with_context(|| format!("{unit} did not stop"))?;
        }
        let _ = self.manager.reset_failed_unit(unit).await;
        Ok(())
    }

    /// Leaves no process of a unit, not even those that its `KillMode` spares.
    pub async fn end(&self, unit: &str) -> Result<()> {
        // systemd may forget a stopped unit while its processes live on, so they go first.
        self.kill(unit, "all").await;
        self.stop(unit).await
    }

    /// Fails only when there is nothing to kill.
    async fn kill(&self, unit: &str, whom: &str) {
        let _ = tokio::time::timeout(CALL_LIMIT, self.manager.kill_unit(unit, whom, Signal::SIGKILL as i32)).await;
    }

    async fn job(&self, enqueue: impl Future<Output = zbus::Result<OwnedObjectPath>>) -> Result<()> {
        let mut finished = self.manager.receive_job_removed().await?;
        // Refused only when this connection has subscribed before.
        let _ = self.manager.subscribe().await;
        let job = enqueue.await?;
        while let Some(signal) = finished.next().await {
            match signal.args()? {
                signal if signal.job != job => {}
                signal if signal.result == "done" => return Ok(()),
                signal => bail!("systemd reports \"{}\"", signal.result),
            }
        }
        bail!("the connection to systemd closed")
    }

    async fn unit_at(&self, path: OwnedObjectPath) -> Result<UnitProxy<'_>> {
        Ok(UnitProxy::builder(&self.bus).path(path).cache_properties(CacheProperties::No).build().await?)
    }

    async fn service_proxy(&self, unit: &str) -> Result<ServiceProxy<'_>> {
        let path = self.manager.load_unit(unit).await?;
        Ok(ServiceProxy::builder(&self.bus).path(path).cache_properties(CacheProperties::No).build().await?)
    }

    pub async fn activity(&self, unit: &str) -> Result<Activity> {
        let ask = async {
            let unit = self.unit_at(self.manager.load_unit(unit).await?).await?;
            Ok(match &*unit.active_state().await? {
                "active" | "reloading" => Activity::Running,
                "inactive" if unit.load_state().await? == "not-found" => Activity::Missing,
                "inactive" => Activity::Stopped,
                _ => Activity::Troubled,
            })
        };
        within(CALL_LIMIT, ask).await.with_context(|| format!("cannot ask systemd about {unit}"))
    }

    pub async fn main_pid(&self, unit: &str) -> Result<Option<u32>> {
        let pid = within(CALL_LIMIT, async { Ok(self.service_proxy(unit).await?.main_pid().await?) }).await;
        Ok(Some(pid.with_context(|| format!("cannot ask systemd about {unit}"))?).filter(|pid| *pid != 0))
    }

    pub async fn unit_of(&self, pid: u32) -> Result<String> {
        let unit = async { Ok(self.unit_at(self.manager.get_unit_by_pid(pid).await?).await?.id().await?) };
        within(CALL_LIMIT, unit).await.with_context(|| format!("cannot find the unit of process {pid}"))
    }

    /// The process for which systemd holds a socket.
    pub async fn pid_behind(&self, socket: &Path) -> Result<u32> {
        let is_it = |(_, path): &(String, String)| Path::new(path).canonicalize().ok() == Some(socket.into());
        let find = async {
            for (.., path, _, _, _) in self.manager.list_units_by_patterns(&["active"], &["*.socket"]).await? {
                let unit = SocketProxy::builder(&self.bus).path(path.clone()).cache_properties(CacheProperties::No);
                if unit.build().await?.listen().await?.iter().any(is_it) {
                    let service = self.unit_at(path).await?.triggers().await?.pop().unwrap_or_default();
                    return self.main_pid(&service).await?.context("it does not run");
                }
            }
            bail!("no unit has it")
        };
        within(CALL_LIMIT, find).await.with_context(|| format!("cannot find the service behind {}", socket.display()))
    }

    pub async fn service(&self, unit: &str) -> Result<Service> {
        let read = async {
            let service = self.service_proxy(unit).await?;
            let command = service
                .exec_start()
                .await?
                .pop()
                .map(|(program, words, ..)| [program].into_iter().chain(words.into_iter().skip(1)).collect());
            Ok(Service {
                command: command.unwrap_or_default(),
                environment: service.environment().await?,
                spares_children: matches!(&*service.kill_mode().await?, "process" | "none"),
                environment_files: service.environment_files().await?.into_iter().map(|(path, _)| path).collect(),
                open_files: [service.open_files_soft().await?, service.open_files_hard().await?]
                    .map(|limit| if limit == u64::MAX { "infinity".into() } else { limit.to_string() })
                    .join(":"),
            })
        };
        within(CALL_LIMIT, read).await.with_context(|| format!("cannot ask systemd about {unit}"))
    }
}

/// A unit's last log lines, or none if the journal cannot be read.
pub async fn logs(unit: &str) -> Vec<String> {
    let lines = format!("--lines={}", program::LOG_LINES);
    let journalctl = Program::new(["journalctl", "--boot", "--quiet", "--output=cat", &lines, "--unit", unit]);
    program::last_lines(&journalctl.run(Duration::from_secs(5)).await.unwrap_or_default())
}
