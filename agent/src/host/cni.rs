//! Takes down a pod's network when its runtime cannot, from the record that the CNI library keeps of each attachment.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{disk, program::Program};

const RECORDS: &str = "/var/lib/cni/results";
const FLANNEL_RECORDS: &str = "/var/lib/cni/flannel";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    #[serde(skip)]
    record: PathBuf,
    /// The id of the sandbox.
    pub container_id: String,
    config: String,
    if_name: String,
    #[serde(default)]
    cni_args: Vec<(String, String)>,
    #[serde(default)]
    capability_args: Map<String, Value>,
    #[serde(default)]
    result: Value,
}

/// The attachments of Kubernetes pods. Podman and nerdctl keep theirs in the same place.
pub fn pod_attachments() -> Result<Vec<Attachment>> {
    let read = |record: PathBuf| {
        let attachment: Attachment = disk::read_json(&record).ok()??;
        let value = |name: &str| attachment.cni_args.iter().any(|(key, _)| key == name);
        value("K8S_POD_UID").then_some(Attachment { record, ..attachment })
    };
    Ok(disk::list(Path::new(RECORDS))?.into_iter().filter_map(read).collect())
}

/// Nobody syncs these records. One that a power cut tore can fail every try to stop its sandbox, and then the pod never
/// starts again. A missing one is no error to the runtime.
pub fn find_torn_records() -> Result<Vec<PathBuf>> {
    let records = [disk::list(Path::new(RECORDS))?, disk::list(Path::new(FLANNEL_RECORDS))?].concat();
    Ok(records.into_iter().filter(|record| is_torn(record)).collect())
}

fn is_torn(record: &Path) -> bool {
    let Ok(Some(bytes)) = disk::read(record) else { return false };
    let may_be_in_writing = |written: SystemTime| written.elapsed().is_ok_and(|age| age < Duration::from_secs(1));
    serde_json::from_slice::<Value>(&bytes).is_err()
        && !record.metadata().and_then(|it| it.modified()).is_ok_and(may_be_in_writing)
}

impl Attachment {
    pub fn namespace(&self) -> Option<PathBuf> {
        let mut interfaces = self.result["interfaces"].as_array()?.iter();
        interfaces
            .find_map(|interface| interface["sandbox"].as_str().filter(|path| path.contains("/netns/")))
            .map(PathBuf::from)
    }

    /// What each plugin must be given, in the order for taking the network down.
    fn plugin_configs(&self) -> Result<Vec<Value>> {
        let network: Value = serde_json::from_slice(&BASE64_STANDARD.decode(&self.config)?)?;
        let plugins = network["plugins"].as_array().cloned().unwrap_or_else(|| vec![network.clone()]);
        let complete = |plugin: &Value| {
            let mut config = plugin.as_object()?.clone();
            let wanted = self.capability_args.iter().filter(|(name, _)| plugin["capabilities"][name] == true);
            config.insert("runtimeConfig".into(), json!(wanted.collect::<std::collections::BTreeMap<_, _>>()));
            config.insert("name".into(), network["name"].clone());
            config.insert("cniVersion".into(), network["cniVersion"].clone());
            config.insert("prevResult".into(), self.result.clone());
            Some(Value::Object(config))
        };
        Ok(plugins.iter().rev().filter_map(complete).collect())
    }

    /// Gives back the pod's address and host ports.
    pub async fn release(&self, plugin_dirs: &[PathBuf]) -> Result<()> {
        let plugin_path = std::env::join_paths(plugin_dirs)?;
        let arguments: Vec<String> = self.cni_args.iter().map(|(key, value)| format!("{key}={value}")).collect();
        for config in self.plugin_configs()? {
            let name = config["type"].as_str().unwrap_or_default();
            let plugin = plugin_dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());
            Program::new([plugin.with_context(|| format!("no CNI plugin {name} in {}", plugin_path.display()))?])
                .env("CNI_COMMAND", "DEL")
                .env("CNI_CONTAINERID", &self.container_id)
                .env("CNI_NETNS", self.namespace().filter(|path| path.exists()).unwrap_or_default())
                .env("CNI_IFNAME", &self.if_name)
                .env("CNI_ARGS", arguments.join(";"))
                .env("CNI_PATH", &plugin_path)
                .input(serde_json::to_vec(&config)?)
                .run(Duration::from_secs(10))
                .await?;
        }
        disk::remove(&self.record)
    }
}
