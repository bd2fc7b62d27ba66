//! The kubelet's settings in effect: flags over drop-in files over the configuration file.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use quanty_api::{CgroupDriver, Table, Version};
use serde_json::Value;

use super::embedded;
use crate::{
    distribution::{self, Distribution, KubeletHost},
    host::{
        authority, disk,
        process::{self, flag},
        program::Program,
        read_yaml,
        systemd::{Activity, Service, Systemd},
    },
    plan::merge,
    runtimes::UNIT_DIR,
    settings::Settings,
};

#[derive(Clone)]
pub struct Kubelet {
    pub distribution: &'static Distribution,
    pub unit: String,
    pub service: Service,
    pub running: bool,
    pub node_name: String,
    pub kubeconfig: PathBuf,
    /// Its command line, with the variables expanded.
    pub words: Vec<String>,
    pub version: Option<Version>,
    pub config_file: Option<PathBuf>,
    /// That file, with those of `--config-dir` merged in.
    pub config: Table,
    pub health_url: Option<String>,
    /// Exactly as it is written in the kubelet's settings.
    pub endpoint: String,
    pub has_image_endpoint: bool,
    pub cgroup_driver: CgroupDriver,
    pub cgroup_root: String,
    pub static_pod_dir: Option<PathBuf>,
}

/// The unit that runs the kubelet. One that merely exists counts only if none runs or tries to.
pub async fn find_unit(systemd: &Systemd, settings: &Settings) -> Result<String> {
    if let Some(unit) = &settings.kubelet_unit {
        return Ok(unit.clone());
    }
    let mut found: Option<(Activity, &str)> = None;
    for unit in distribution::ALL.iter().flat_map(|it| it.units) {
        let activity = systemd.activity(unit).await?;
        if found.is_none_or(|(best, _)| activity > best) {
            found = Some((activity, unit));
        }
        if activity == Activity::Running {
            break;
        }
    }
    Ok(found.map_or("", |(_, unit)| unit).into())
}

pub async fn inspect(systemd: &Systemd, settings: &Settings) -> Result<Kubelet> {
    let unit = &find_unit(systemd, settings).await?;
    let service = systemd.service(unit).await?;
    ensure!(!service.command.is_empty(), "this node has no {unit}; set kubelet_unit in /etc/quanty/config.toml");
    let evidence = [&service.command[..], &service.environment_files].concat().join(" ");
    let distribution = settings.distribution().unwrap_or_else(|| distribution::recognize(unit, &evidence));
    let running = systemd.main_pid(unit).await?.and_then(|pid| process::command_line(pid).ok());
    // For a moment after its start, the process still is systemd's.
    let running = running.filter(|words| words.len() > 1 && flag(words, "deserialize").is_none());
    let words = match &running {
        Some(words) => words.clone(),
        None => {
            let files =
                service.environment_files.iter().filter_map(|path| disk::read_text(Path::new(path)).transpose());
            expand(&service, &files.collect::<Result<Vec<_>>>()?)
        }
    };
    let words =
        if distribution.host == KubeletHost::Systemd { words } else { embedded::words(distribution, unit, &words)? };

    let config_file = flag(&words, "config").map(PathBuf::from);
    let mut drop_ins = flag(&words, "config-dir").map_or(Ok(Vec::new()), |dir| disk::files_below(Path::new(dir)))?;
    drop_ins.retain(|path| path.extension().is_some_and(|extension| extension == "conf"));
    let mut config = Table::new();
    for file in config_file.iter().chain(&drop_ins) {
        merge::into(&mut config, &read_yaml(file)?);
    }
    let setting = |name: &str, key: &str| {
        flag(&words, name)
            .or(config.get(key).and_then(Value::as_str))
            .filter(|value| !value.is_empty())
            .map(String::from)
    };
    let health_port =
        flag(&words, "healthz-port").map(String::from).or(config.get("healthzPort").map(Value::to_string));
    let health_host = setting("healthz-bind-address", "healthzBindAddress").unwrap_or("127.0.0.1".into());
    let health_port = Some(health_port.unwrap_or("10248".into())).filter(|port| port != "0");
    let host_name = nix::unistd::gethostname().context("cannot read the host name")?;
    let config_dir = config_file.as_deref().map_or(Path::new("/"), disk::parent);
    Ok(Kubelet {
        distribution,
        unit: unit.into(),
        running: running.is_some(),
        node_name: flag(&words, "hostname-override").unwrap_or(&host_name.to_string_lossy()).to_lowercase(),
        kubeconfig: flag(&words, "kubeconfig").unwrap_or("/etc/kubernetes/kubelet.conf").into(),
        endpoint: setting("container-runtime-endpoint", "containerRuntimeEndpoint")
            .unwrap_or("unix:///run/containerd/containerd.sock".into()),
        has_image_endpoint: setting("image-service-endpoint", "imageServiceEndpoint").is_some(),
        cgroup_driver: match setting("cgroup-driver", "cgroupDriver").as_deref() {
            Some("systemd") => CgroupDriver::Systemd,
            _ => CgroupDriver::Cgroupfs,
        },
        cgroup_root: setting("cgroup-root", "cgroupRoot").unwrap_or("/".into()),
        static_pod_dir: setting("pod-manifest-path", "staticPodPath").map(|path| config_dir.join(path)),
        health_url: health_port.map(|port| format!("http://{}/healthz", authority(&health_host, port))),
        version: None,
        config_file,
        config,
        words,
        service,
    })
}

impl Kubelet {
    pub fn socket(&self) -> &Path {
        Path::new(self.endpoint.trim_start_matches("unix://"))
    }

    pub fn root_dir(&self) -> PathBuf {
        flag(&self.words, "root-dir").unwrap_or("/var/lib/kubelet").into()
    }

    /// Where quanty keeps the settings that it has made. It sorts after the usual names.
    pub fn settings_file(&self) -> PathBuf {
        Path::new(flag(&self.words, "config-dir").unwrap_or("/etc/kubernetes/kubelet.conf.d")).join("zz-quanty.conf")
    }

    /// Asked only when it is needed, because the program is slow to start.
    pub async fn read_version(&mut self) {
        let program = match self.distribution.host {
            KubeletHost::Systemd | KubeletHost::Rancher => self.service.command.first(),
            KubeletHost::K0s | KubeletHost::Kubelite => self.words.first(),
        };
        let output =
            Program::new(program.map(String::as_str).into_iter().chain(["--version"])).run(Duration::from_secs(30));
        self.version = output.await.unwrap_or_default().split_whitespace().find_map(|word| word.parse().ok());
    }

    pub fn unit_drop_in(&self) -> PathBuf {
        Path::new(UNIT_DIR).join(format!("{}.d/zz-quanty.conf", self.unit))
    }

    /// The file through which quanty gives it flags.
    pub fn flags_file(&self) -> PathBuf {
        match self.distribution.host {
            KubeletHost::Systemd | KubeletHost::K0s => self.unit_drop_in(),
            KubeletHost::Rancher => embedded::rancher_drop_in(self.distribution.name),
            KubeletHost::Kubelite => distribution::KUBELITE_ARGUMENTS.into(),
        }
    }
}

/// The command line that systemd would give a service that is not running.
fn expand(service: &Service, environment_files: &[String]) -> Vec<String> {
    let files = environment_files.join("\n").replace("\\\n", "");
    let assignments = service.environment.iter().map(String::as_str).chain(files.lines());
    let variables: BTreeMap<&str, &str> = assignments
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim(), value.trim().trim_matches(['"', '\''])))
        .collect();
    let expand_word = |word: &String| match word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
        Some(name) => variables.get(name).unwrap_or(&"").split_whitespace().map(String::from).collect(),
        None => vec![
            variables.iter().fold(word.clone(), |word, (name, value)| word.replace(&format!("${{{name}}}"), value)),
        ],
    };
    service.command.iter().flat_map(expand_word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_beat_the_unit_and_later_files_beat_earlier_ones() {
        let service = Service {
            command: ["/usr/bin/kubelet", "$A", "$B", "$UNSET", "--c=${C}"].map(String::from).into(),
            environment: ["A=--unit", "C=x y"].map(String::from).into(),
            ..Service::default()
        };
        let files = ["A=--first\nB=--b\r\n".into(), "# A=--comment\nA=\"--a=1 \\\n  --z\"\n".into()];
        assert_eq!(expand(&service, &files), ["/usr/bin/kubelet", "--a=1", "--z", "--b", "--c=x y"]);
    }
}
