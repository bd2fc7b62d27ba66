//! The manifests that the kubelet runs by itself.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::{authority, disk, kube::Pod, process, read_yaml};

pub struct StaticPod {
    pub manifest: PathBuf,
    pub pod: Pod,
}

impl StaticPod {
    pub fn read(manifest: &Path) -> Result<Self> {
        Ok(Self { pod: read_yaml(manifest)?, manifest: manifest.into() })
    }

    /// `namespace/name`, as the kubelet of `node` calls it.
    pub fn id(&self, node: &str) -> String {
        let namespace = Some(&*self.pod.metadata.namespace).filter(|it| !it.is_empty()).unwrap_or("default");
        format!("{namespace}/{}-{node}", self.pod.metadata.name)
    }

    /// Of an API server: its own, whatever is in front of the others.
    pub fn url(&self) -> String {
        let command = self.command_line();
        let (host, port) = (
            process::flag(&command, "advertise-address").unwrap_or("127.0.0.1"),
            process::flag(&command, "secure-port").unwrap_or("6443"),
        );
        format!("https://{}", authority(host, port))
    }

    /// Replaces a command line that has `$(NAME)` references with that of the pod's running process.
    pub fn expand_command_line(&mut self) -> Result<()> {
        let command = self.command_line();
        if let Some(container) = self.pod.spec.containers.first_mut()
            && command.iter().any(|word| word.contains('$'))
        {
            let pid = process::running(&command)?.pop();
            let pid = pid.with_context(|| format!("no static pod runs the command of {}", self.manifest.display()))?;
            container.command = process::command_line(pid)?;
            container.args.clear();
        }
        Ok(())
    }

    pub fn command_line(&self) -> Vec<String> {
        self.pod.spec.containers.iter().take(1).flat_map(|it| it.command.iter().chain(&it.args)).cloned().collect()
    }
}

/// The kubelet loads every file whose name does not start with a dot, and skips those that it cannot read.
pub fn static_pods(directory: &Path) -> Vec<StaticPod> {
    let visible = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
    let manifests = disk::list(directory).unwrap_or_default().into_iter().filter(visible);
    manifests.filter_map(|manifest| StaticPod::read(&manifest).ok()).collect()
}
