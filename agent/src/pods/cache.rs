//! A copy of this node's pods on the disk, one file each, kept current by a watch.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    agent::Agent,
    host::{
        disk,
        kube::Kube,
        watch::{Follower, Seen},
    },
    inspect,
    journal::Journal,
};

fn dir(journal: &Journal) -> PathBuf {
    journal.state_dir.join("pods")
}

/// Fails if there has never been a copy.
pub fn read(journal: &Journal) -> Result<Vec<Value>> {
    ensure!(dir(journal).exists(), "the API server has not been reached yet");
    // The files are not synced, to spare flash memory. One that a power cut emptied is left out.
    let files = disk::list(&dir(journal))?.into_iter().filter(|path| path.extension().is_none());
    let mut pods: Vec<Value> = files.filter_map(|path| disk::read_json(&path).ok()?).collect();
    pods.sort_by_cached_key(|pod| ["namespace", "name"].map(|key| pod["metadata"][key].to_string()));
    Ok(pods)
}

pub async fn keep(agent: &Agent) {
    let connect = async || {
        let kubelet = inspect::kubelet().await?;
        Ok((
            Kube::new(&kubelet.kubeconfig)?,
            format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", kubelet.node_name),
        ))
    };
    let tell = |seen: Seen| {
        if matches!(&seen, Seen::Changed(pod) if pod["metadata"]["namespace"] == quanty_api::fleet::NAMESPACE) {
            agent.live.fleet_arrived.notify_one();
        }
        store(&agent.journal, seen)
    };
    Follower::default().run(connect, tell, &Default::default()).await;
}

fn store(journal: &Journal, seen: Seen) -> Result<()> {
    let path = |pod: &Value| dir(journal).join(disk::checksum_of(pod["metadata"]["uid"].to_string()));
    let write = |pod: Value| {
        let (path, draft) = (path(&pod), dir(journal).join("pod.draft"));
        let written = fs::write(&draft, without_secrets(pod).to_string()).and_then(|()| fs::rename(&draft, &path));
        written.with_context(|| format!("cannot write {}", path.display()))
    };
    match seen {
        Seen::All(pods) => {
            disk::make_private_dir(&journal.state_dir)?;
            disk::make_dir(&dir(journal))?;
            let present: Vec<PathBuf> = pods.iter().map(path).collect();
            pods.into_iter().try_for_each(write)?;
            disk::list(&dir(journal))?.iter().filter(|it| !present.contains(it)).try_for_each(|it| disk::remove(it))
        }
        Seen::Changed(pod) => write(pod),
        Seen::Deleted(pod) => disk::remove(&path(&pod)),
    }
}

/// Leaves out what passwords end up in: variables' values, arguments, probes' headers, and a container's last words.
fn without_secrets(mut pod: Value) -> Value {
    fn strip(value: &mut Value, parent: &str) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| strip(item, parent)),
            Value::Object(fields) => fields.retain(|key, inner| {
                strip(inner, key);
                !matches!(
                    (parent, key.as_str()),
                    ("env" | "httpHeaders", "value")
                        | ("terminated", "message")
                        | ("metadata", "managedFields")
                        | ("annotations", "kubectl.kubernetes.io/last-applied-configuration")
                        | ("containers" | "initContainers" | "ephemeralContainers" | "exec", "command" | "args")
                )
            }),
            _ => {}
        }
    }
    strip(&mut pod, "");
    pod
}
