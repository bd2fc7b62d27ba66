//! A node in a temporary directory. The engine, the journal and the file steps are real, and services are a table.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

use quanty_api::Name;

use super::power::{self, Died, Fault};
use crate::{
    engine::*,
    run::Host,
    store::{Act, Position},
};

/// What each file holds, and what each service does.
pub type World = BTreeMap<String, String>;

const KUBELET: &str = "kubelet.service";
const FILES: [(&str, &str); 7] = [
    ("etc/systemd/system/site.service", "[Service]\n"),
    ("etc/kubernetes/manifests/site.yaml", "kind: Pod\n"),
    ("etc/site.toml", "a = 1\n"),
    ("usr/bin/kubelet", "the old program"),
    ("var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///run/c.sock\n"),
    ("var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--container-runtime-endpoint=unix:///run/c.sock\n"),
    ("opt/site", ""),
];

pub struct Node {
    dir: tempfile::TempDir,
    pub root: PathBuf,
    pub journal: Journal,
    pub name: Name,
    services: RefCell<World>,
    /// The steps of the last process.
    pub ran: RefCell<Vec<String>>,
    /// How many more times the question about the point of no return fails.
    pub direction_errors: Cell<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    Apply,
    Rollback,
    RestoreFiles,
    Recover,
    CatchUp,
    Commit,
}

impl Node {
    pub fn empty(name: &str) -> Self {
        // In memory, because sled still syncs by itself.
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let root = dir.path().join("root");
        let journal = Journal { state_dir: root.join("var/lib/quanty"), run_dir: dir.path().join("run") };
        fs::create_dir_all(&journal.run_dir).unwrap();
        Self {
            dir,
            root,
            journal,
            name: name.parse().unwrap(),
            services: RefCell::default(),
            ran: RefCell::default(),
            direction_errors: Cell::default(),
        }
    }

    /// With a change staged.
    pub fn new(omits: fn(&Path) -> bool) -> Self {
        power::switch_off();
        let (node, change) = (Self::empty("x"), crate::plan::tests::change("[[check]]\ncommand = ['true']"));
        let (dir, program) = (node.journal.dir(&node.name), "\x7fELF");
        for (path, text) in FILES {
            disk::write(&node.root.join(path), text.as_bytes(), 0o640).unwrap();
        }
        disk::write(&dir.download(&disk::checksum_of(program).parse().unwrap()), program.as_bytes(), 0o600).unwrap();
        dir.save_record(&Record::new(&change, Default::default(), 1, Vec::new())).unwrap();
        node.start(KUBELET);
        node.start("site.service");
        node.start("containerd.service");
        power::switch_on(&node.root, omits);
        node
    }

    /// Moves every path that a step writes into the temporary directory.
    pub fn confine(&self, plan: &Plan) -> Plan {
        let move_paths = |json: String, key: &str| {
            json.replace(&format!("\"{key}\":\"/"), &format!("\"{key}\":\"{}/", self.root.display()))
        };
        let mut plan = plan.clone();
        for task in &mut plan.apply {
            if let Step::Kubeadm(call) = &mut task.step {
                call.edits.iter_mut().for_each(|path| *path = self.root.join(path.strip_prefix("/").unwrap()));
            }
        }
        serde_json::from_str(&["path", "into"].into_iter().fold(serde_json::to_string(&plan).unwrap(), move_paths))
            .unwrap()
    }

    pub fn record(&self) -> Record {
        self.journal.dir(&self.name).record().unwrap().unwrap()
    }

    pub fn files(&self) -> World {
        let (mut world, mut paths) = (World::new(), vec![self.root.clone()]);
        while let Some(path) = paths.pop() {
            let content = match path.is_dir() {
                _ if path == self.journal.state_dir => continue,
                true => "a directory".into(),
                false => format!("{:o} {}", path.metadata().unwrap().mode(), fs::read_to_string(&path).unwrap()),
            };
            paths.extend(disk::list(&path).unwrap_or_default());
            world.insert(path.strip_prefix(&self.root).unwrap().display().to_string(), content);
        }
        world
    }

    pub fn world(&self) -> World {
        let is_moved = Position::of(&self.journal.dir(&self.name)).unwrap() == Position::New;
        let store = is_moved.then(|| ("store".into(), "new".into()));
        self.files().into_iter().chain(self.services.borrow().clone()).chain(store).collect()
    }

    /// The kubelet reads its files when it starts, and not again.
    fn kubelet_files(&self) -> String {
        format!("{:?}", self.files().iter().filter(|(path, _)| path.contains("kubelet")).collect::<Vec<_>>())
    }

    fn start(&self, unit: &str) {
        let reads = if unit == KUBELET { self.kubelet_files() } else { String::new() };
        self.services.borrow_mut().entry(unit.into()).or_insert(reads);
    }

    fn set(&self, key: &str, is_on: bool) {
        let mut services = self.services.borrow_mut();
        if is_on {
            services.insert(key.into(), String::new())
        } else {
            services.remove(key)
        };
    }

    /// Cuts the power and boots.
    pub fn reboot(&self, random: &mut fastrand::Rng) {
        power::cut(random);
        if self.record().state().in_flight() {
            self.run(Job::RestoreFiles, None, &[]).unwrap();
        }
        self.set(KUBELET, false);
        self.start(KUBELET);
    }

    /// One process, to its end or its death. Returns the state that it reported, if it did.
    pub fn run(&self, job: Job, plan: Option<&Plan>, faults: &[(usize, Fault)]) -> Result<Option<State>, Fault> {
        // A test that forks at this moment holds the lock until it has started its program.
        let lock = std::iter::repeat_with(|| self.journal.try_lock().unwrap()).flatten().next().unwrap();
        let (record, report, cancel) = (self.record(), Report::new(drop), CancellationToken::new());
        self.ran.take();
        power::arm(faults);
        let work = async {
            let mut operation = match plan.filter(|_| job == Job::Apply) {
                Some(plan) => Operation::begin(
                    &self.journal,
                    lock,
                    record.clone(),
                    record.order() + 1,
                    self.confine(plan),
                    report,
                ),
                None => self
                    .journal
                    .dir(&self.name)
                    .plan()
                    .map(|plan| Operation::open(&self.journal, lock, record, plan, report)),
            }
            .ok()?;
            let runner = Simulation { node: self, host: Host::new(&self.journal, &self.name, &operation.plan) };
            let saved = match job {
                Job::Apply => operation.apply(&runner, &cancel).await,
                Job::Rollback => operation.undo(&runner).await,
                Job::Recover => operation.recover(&runner, &cancel).await,
                Job::CatchUp => operation.catch_up(&runner).await,
                Job::Commit => operation.commit(&runner).await,
                Job::RestoreFiles => return operation.restore_files(&runner).await.then_some(State::RollingBack),
            };
            saved.or_else(|_| operation.save()).ok().map(|()| operation.status().state)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        catch_unwind(AssertUnwindSafe(|| runtime.block_on(work))).map_err(|panic| match panic.downcast::<Died>() {
            Ok(died) => died.0,
            Err(panic) => std::panic::resume_unwind(panic),
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        assert!(self.root.starts_with(self.dir.path()));
        power::switch_off();
    }
}

struct Simulation<'a> {
    node: &'a Node,
    host: Host,
}

impl Simulation<'_> {
    /// A step that is not named here changes nothing, and is struck like any other.
    fn act(&self, step: &Step) -> Result<()> {
        let (node, dir) = (self.node, self.node.journal.dir(&self.node.name));
        match step {
            Step::StartUnit { unit } => node.start(unit),
            Step::StartRuntime { runtime, .. } => {
                let config = disk::read_text(&node.root.join("etc/containerd/config.toml"))?;
                let is_rejected = runtime.unit == "containerd.service" && config.is_some_and(|text| text == "rejected");
                anyhow::ensure!(!is_rejected, "containerd rejects its configuration");
                node.start(&runtime.unit);
            }
            Step::Hook { state, .. } => node.ran.borrow_mut().push(format!("QUANTY_STATE={state}")),
            Step::StopUnit { unit } | Step::EndUnit { unit } => node.set(unit, false),
            Step::RestartUnit { unit } => {
                node.set(unit, false);
                node.start(unit);
            }
            Step::Kubeadm(_) | Step::RenewKubeletCertificate { .. } => {
                step.edits().iter().try_for_each(|path| disk::write(path, b"by another program", 0o600))?
            }
            Step::Cordon | Step::Uncordon => node.set("cordon", *step == Step::Cordon),
            Step::ReplaceAnnotation { to, .. } => node.set("annotation", to.contains("quanty")),
            Step::Store { act: Act::Move } => Position::New.save(&dir)?,
            Step::Store { act: Act::Return } if Position::durable(&dir)? == Position::New => {
                Position::Returned.save(&dir)?
            }
            _ => {}
        }
        Ok(())
    }
}

impl Runner for Simulation<'_> {
    async fn run(&self, step: &Step, report: &Report) -> Result<()> {
        assert!(step.edits().iter().chain(step.removes()).all(|path| path.starts_with(&self.node.root)), "{step}");
        power::moment(|| format!("before: {step}"))?;
        self.node.ran.borrow_mut().push(step.to_string());
        match step {
            Step::WriteFile { .. }
            | Step::PlaceFile { .. }
            | Step::RestoreFile { .. }
            | Step::DeleteFile { .. }
            | Step::ReplaceText { .. }
            | Step::InstallPrograms { .. }
            | Step::Remove { .. } => step.run(&self.host, report).await?,
            _ => self.act(step)?,
        }
        Ok(power::moment(|| format!("after: {step}"))?)
    }

    async fn is_past_return(&self, _: &Report) -> Result<bool> {
        let error_count = self.node.direction_errors.get();
        self.node.direction_errors.set(error_count.saturating_sub(1));
        anyhow::ensure!(error_count == 0, "injected");
        Ok(Position::durable(&self.node.journal.dir(&self.node.name))? == Position::New)
    }

    async fn logs(&self, _: &Step) -> Vec<String> {
        vec!["a log line".into()]
    }
}
