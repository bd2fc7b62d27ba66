//! The kinds of container runtime. A kind is a function from a [`Site`] to a [`Recipe`], with no I/O.

mod config_text;
pub mod containerd;
pub mod crio;
mod quantykube;

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use quanty_api::{CgroupDriver, RuntimeKind, RuntimeSpec};
use serde::{Deserialize, Serialize};

use crate::{
    host::{disk, program},
    inspect::{Facts, RuntimeFacts},
    plan::{Step, text, unit_file, words},
};

pub const UNIT_DIR: &str = "/etc/systemd/system";
/// The file in which an [`Installation`] describes itself to later changes.
pub const RECORD: &str = "runtime.json";
pub const UNDO_PATIENCE: Duration = Duration::from_secs(180);

/// How to work with one runtime. CRI can neither export nor import an image, so that takes commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Runtime {
    pub unit: String,
    pub socket: PathBuf,
    pub data_dir: Option<PathBuf>,
    /// Searched before the usual places.
    pub program_dir: Option<PathBuf>,
    /// With `{image}` and either `{archive}` or `{layout}` to fill in.
    pub import: Option<Vec<String>>,
    /// With `{image}` and `{archive}` to fill in.
    pub export: Option<Vec<String>>,
}

impl Runtime {
    pub fn endpoint(&self) -> String {
        format!("unix://{}", self.socket.display())
    }

    pub fn search_path(&self) -> String {
        self.program_dir.iter().map(|dir| format!("{}:", dir.display())).chain([program::PATH.into()]).collect()
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.unit)
    }
}

/// The settings that a new runtime takes over from the old one, whatever their kinds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub pause_image: String,
    pub cni_config_dir: PathBuf,
    pub cni_plugin_dirs: Vec<PathBuf>,
    pub mirrors: Vec<Mirror>,
    #[serde(skip)]
    pub oci_runtime: Option<String>,
    #[serde(skip)]
    pub data_dir: Option<PathBuf>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            pause_image: "registry.k8s.io/pause:3.10".into(),
            cni_config_dir: "/etc/cni/net.d".into(),
            cni_plugin_dirs: vec!["/opt/cni/bin".into()],
            mirrors: Vec::new(),
            oci_runtime: None,
            data_dir: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mirror {
    pub registry: String,
    /// The host, and a path if there is one.
    pub location: String,
    pub plain_http: bool,
    pub skip_verify: bool,
}

/// A runtime that quanty installed. It runs without quanty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Installation {
    pub runtime: Runtime,
    pub spec: RuntimeSpec,
    pub setup: Setup,
    pub home: PathBuf,
    pub data_dir: PathBuf,
    pub run_dir: PathBuf,
    pub other_files: Vec<PathBuf>,
}

impl Installation {
    /// Where the runtime that `unit` runs has its record, if quanty installed it.
    pub fn record_of(install_dir: &Path, unit: &str) -> Option<PathBuf> {
        Some(install_dir.join(unit.strip_prefix("quanty-")?.strip_suffix(".service")?).join(RECORD))
    }

    pub fn unit_file(&self) -> PathBuf {
        Path::new(UNIT_DIR).join(&self.runtime.unit)
    }

    pub fn removal(&self) -> Vec<Step> {
        let (unit_file, socket) = (self.unit_file(), &self.runtime.socket);
        let paths = [socket, &self.run_dir, &self.data_dir, &self.home, &unit_file];
        let paths = paths.into_iter().filter(|path| *path != socket || !socket.starts_with(&self.run_dir));
        let removals = paths.chain(&self.other_files).map(|path| Step::Remove { path: path.clone() });
        [Step::EndUnit { unit: self.runtime.unit.clone() }]
            .into_iter()
            .chain(removals)
            .chain([Step::ReloadUnits])
            .collect()
    }
}

/// Where a new runtime goes, and what it replaces.
pub struct Site<'a> {
    pub facts: &'a Facts,
    pub old: &'a RuntimeFacts,
    pub spec: &'a RuntimeSpec,
    /// Names the unit and the directories.
    pub id: String,
    pub home: PathBuf,
    pub data_dir: PathBuf,
    pub run_dir: PathBuf,
    pub cgroup_driver: CgroupDriver,
}

impl<'a> Site<'a> {
    pub fn new(facts: &'a Facts, old: &'a RuntimeFacts, change: &str, spec: &'a RuntimeSpec) -> Self {
        let id = format!("quanty-runtime-{change}");
        let beside_old = old.setup.data_dir.as_deref().map_or(Path::new("/var/lib"), disk::parent).join(&id);
        let only_driver = (spec.kind == RuntimeKind::Quantykube).then_some(CgroupDriver::Cgroupfs);
        Self {
            facts,
            old,
            spec,
            home: facts.install_dir.join(format!("runtime-{change}")),
            data_dir: spec.data_dir.as_ref().map_or(beside_old, |dir| PathBuf::from(&**dir)),
            run_dir: Path::new("/run").join(&id),
            cgroup_driver: spec.cgroup_driver.or(only_driver).unwrap_or(facts.cgroup_driver()),
            id,
        }
    }

    /// The path of the runtime's own program: from the archive if there is one, else from the node.
    fn main_program(&self) -> Result<String> {
        let name = self.spec.program();
        if name.starts_with('/') {
            return Ok(name.into());
        }
        if self.spec.from.is_some() {
            return Ok(text(&self.home.join("bin").join(name)));
        }
        let found = self.facts.programs.get(name).cloned();
        found.with_context(|| format!("{name} is not on this node; install it, or name an archive in runtime.from"))
    }

    /// Which of these programs the node must have. An archive may bring those that are named without a path.
    fn needs<'n>(&self, programs: impl IntoIterator<Item = &'n str>) -> Vec<String> {
        programs
            .into_iter()
            .filter(|name| name.starts_with('/') || self.spec.from.is_none())
            .map(String::from)
            .collect()
    }
}

#[derive(Default)]
pub struct Recipe {
    command: Vec<String>,
    socket: PathBuf,
    import: Option<Vec<String>>,
    export: Option<Vec<String>>,
    /// Whether it tells systemd when it is ready.
    notifies: bool,
    pub files: Vec<(PathBuf, String)>,
    pub needs: Vec<String>,
    pub notes: Vec<String>,
}

pub fn design(site: &Site) -> Result<(Installation, Recipe)> {
    let mut recipe = match site.spec.kind {
        RuntimeKind::Containerd => containerd::recipe(site)?,
        RuntimeKind::CriO => crio::recipe(site)?,
        RuntimeKind::Quantykube => quantykube::recipe(site)?,
        RuntimeKind::Custom => custom(site)?,
    };
    if (site.old.containerd.is_none() || site.spec.kind != RuntimeKind::Containerd)
        && site.spec.kind != RuntimeKind::Custom
    {
        recipe.notes.push(format!(
            "registry logins, private authorities and RuntimeClass handlers in the settings of {} do not carry over",
            site.old.runtime
        ));
    }
    let runtime = Runtime {
        unit: format!("{}.service", site.id),
        socket: recipe.socket.clone(),
        data_dir: Some(site.data_dir.clone()),
        program_dir: site.spec.from.as_ref().map(|_| site.home.join("bin")),
        import: recipe.import.clone(),
        export: recipe.export.clone(),
    };
    let mut spec = site.spec.clone();
    // The record outlives the change, so it keeps no signed URL.
    if let Some(source) = &mut spec.from {
        source.url = source.to_string().parse()?;
    }
    let installation = Installation {
        runtime,
        spec,
        setup: site.old.setup.clone(),
        home: site.home.clone(),
        data_dir: site.data_dir.clone(),
        run_dir: site.run_dir.clone(),
        other_files: recipe
            .files
            .iter()
            .map(|(path, _)| path.clone())
            .filter(|path| !path.starts_with(&site.home))
            .collect(),
    };
    Ok((installation, recipe))
}

fn custom(site: &Site) -> Result<Recipe> {
    let spec = site.spec;
    let fill = |command: &Vec<String>| -> Vec<String> {
        let (data, run) = (text(&site.data_dir), text(&site.run_dir));
        command.iter().map(|word| word.replace("{data_dir}", &data).replace("{run_dir}", &run)).collect()
    };
    let arguments = spec.command.iter().flat_map(fill).skip(1);
    let commands = [&spec.command, &spec.image_import, &spec.image_export];
    Ok(Recipe {
        command: [site.main_program()?].into_iter().chain(arguments).collect(),
        socket: spec.socket.as_deref().unwrap_or_default().into(),
        import: spec.image_import.as_ref().map(fill),
        export: spec.image_export.as_ref().map(fill),
        needs: site.needs(commands.into_iter().flatten().filter_map(|command| Some(command.first()?.as_str()))),
        ..Recipe::default()
    })
}

/// The service outlives its own restarts as containerd's does: stopping it leaves the containers running.
pub fn unit(site: &Site, new: &Installation, recipe: &Recipe) -> String {
    // The old runtime's environment is how it reaches registries through a proxy.
    let old = &site.old.service;
    let inherited = old.environment.iter().filter(|variable| !variable.starts_with("PATH=")).cloned();
    let variables = [format!("PATH={}", new.runtime.search_path())].into_iter().chain(inherited);
    let variables = variables.map(|variable| format!("Environment={}\n", unit_file::word(&variable)));
    let files =
        old.environment_files.iter().map(|path| format!("EnvironmentFile=-{}\n", unit_file::path(Path::new(path))));
    format!(
        "# Written by quanty. It runs without quanty.\n\
         [Unit]\nDescription=Container runtime {id}\nAfter=network.target local-fs.target dbus.service\n\
         RequiresMountsFor={mounts}\nStartLimitIntervalSec=0\n\n\
         [Service]\nType={kind}\nExecStart={command}\n{environment}\
         RuntimeDirectory={id}\nRuntimeDirectoryPreserve=yes\n\
         Restart=always\nRestartSec=2\nTimeoutStartSec={timeout}\nDelegate=yes\nKillMode=process\nOOMScoreAdjust=-999\n\
         LimitNOFILE={open_files}\nLimitNPROC=infinity\nLimitCORE=infinity\nTasksMax=infinity\n",
        id = site.id,
        mounts = [&new.home, &new.data_dir].map(|path| unit_file::word(&text(path))).join(" "),
        kind = if recipe.notifies { "notify" } else { "exec" },
        command = unit_file::command(&recipe.command),
        environment = variables.chain(files).collect::<String>(),
        timeout = site.spec.timeout.max(UNDO_PATIENCE).as_secs(),
        open_files = old.open_files,
    )
}

/// The value at a path of keys.
fn get<'t>(table: &'t toml::Table, keys: &[&str]) -> Option<&'t toml::Value> {
    let (first, rest) = keys.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

/// A string that is set and not empty.
fn get_text(table: &toml::Table, keys: &[&str]) -> Option<String> {
    get(table, keys)?.as_str().filter(|text| !text.is_empty()).map(String::from)
}

fn get_paths(table: &toml::Table, keys: &[&str]) -> Option<Vec<PathBuf>> {
    let paths: Vec<PathBuf> =
        get(table, keys)?.as_array()?.iter().filter_map(|it| it.as_str().map(PathBuf::from)).collect();
    Some(paths).filter(|paths| !paths.is_empty())
}

fn set(table: &mut toml::Table, keys: &[&str], value: impl Into<toml::Value>) {
    match keys {
        [] => {}
        [key] => drop(table.insert((*key).into(), value.into())),
        [key, rest @ ..] => {
            if let toml::Value::Table(inner) = table.entry(*key).or_insert(toml::Table::new().into()) {
                set(inner, rest, value);
            }
        }
    }
}
