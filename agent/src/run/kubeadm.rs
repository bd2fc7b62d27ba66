//! Runs kubeadm, and takes back what it recorded in the cluster.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::{
    distribution::KUBEADM_ADMIN,
    host::{
        disk,
        kube::{self, Kube},
        program::Program,
    },
    journal::Journal,
    plan::{Kubeadm, KubeletConfigMerge, text},
};

const LIMIT: Duration = Duration::from_secs(600);

pub async fn output(journal: &Journal, call: &Kubeadm) -> Result<String> {
    // In /run, so that an undo can do this on a full disk.
    let (mut words, scratch) = (call.command.clone(), tempfile::tempdir_in(&journal.run_dir)?);
    if let Some(config) = &call.config {
        let path = scratch.path().join("kubeadm.yaml");
        disk::write(&path, config.as_bytes(), 0o600)?;
        words.push(format!("--config={}", text(&path)));
    }
    let program = call.environment.iter().fold(Program::new(words), |program, (name, value)| program.env(name, value));
    program.run(LIMIT).await
}

/// kubeadm syncs nothing that it writes.
pub async fn run(journal: &Journal, call: &Kubeadm) -> Result<()> {
    output(journal, call).await?;
    call.edits
        .iter()
        .filter(|path| path.exists())
        .try_for_each(|path| disk::sync(path).and(disk::sync(disk::parent(path))))
}

pub fn merge_kubelet_config(merge: &KubeletConfigMerge) -> Result<()> {
    let path = merge.path.display();
    let written = disk::read_text(&merge.path)?.with_context(|| format!("kubeadm has not written {path}"))?;
    let merged = merge.merge(&written).with_context(|| format!("cannot merge the node's edits into {path}"))?;
    disk::write(&merge.path, merged.as_bytes(), 0o644)
}

pub async fn replace_in_object(path: &str, from: &str, to: &str) -> Result<()> {
    let kube = Kube::new(Path::new(KUBEADM_ADMIN))?;
    let object: Value = match kube.get(path).await {
        Err(error) if kube::rejection(&error) == Some(StatusCode::NOT_FOUND) => return Ok(()),
        object => object?,
    };
    let (part, version) =
        (if object["data"].is_null() { "spec" } else { "data" }, &object["metadata"]["resourceVersion"]);
    let replaced: Value = serde_json::from_str(&object[part].to_string().replace(from, to))?;
    kube.patch(path, &json!({ "metadata": { "resourceVersion": version }, part: replaced })).await
}
