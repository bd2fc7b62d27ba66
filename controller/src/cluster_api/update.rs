//! UpdateMachine. The request only says which Machine to look at: all that is acted on comes from the management cluster.
//!
//! The Rollouts in the workload cluster are its only memory. They are named after their target, so a repeated call
//! finds them, and so does a call for a target that has failed.

use anyhow::{Context, Result, bail, ensure};
use kube::api::ListParams;
use quanty_api::{RolloutPhase as Phase, Version};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    Options,
    management::Management,
    target::{Target, node_settings, runtime_in},
};
use crate::{
    cluster::{Cluster, Kind, NODE, ROLLOUT, condition, is_ready, items, name, text, uid},
    rollouts::model::Rollout,
};

const MACHINE: Kind = Kind("cluster.x-k8s.io/v1beta2", "Machine", "machines");
const CONFIG: Kind = Kind("bootstrap.cluster.x-k8s.io/v1beta2", "KubeadmConfig", "kubeadmconfigs");
const PENDING_HOOKS: &str = "runtime.cluster.x-k8s.io/pending-hooks";
const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
const MACHINE_LABEL: &str = "quanty.io/machine";
const RETRY_SECONDS: u32 = 5;

/// How long a node may refuse an update before that fails, and be dead before a health check may have it.
const PATIENCE_SECONDS: i64 = 15 * 60;

fn is_long_ago(time: &str) -> bool {
    time.parse::<jiff::Timestamp>()
        .is_ok_and(|it| jiff::Timestamp::now().as_second() - it.as_second() > PATIENCE_SECONDS)
}

/// Identifies the Rollouts of one update. Other inputs would make a new build restart the updates that are running.
fn compute_name_prefix(machine: &Value, spec: &Value, target: &Target) -> String {
    // `files` has the names of Secrets and not their contents, so one that is rotated makes no new target.
    let inputs = json!([uid(machine), machine["spec"]["version"], spec["files"], target.kubelet, target.runtime]);
    format!("machine-{:.12}", hex::encode(Sha256::digest(inputs.to_string())))
}

enum Progress {
    Running(String),
    Done,
    Failed(String),
}

struct Update<'a> {
    options: &'a Options,
    management: Management,
    cluster: Cluster,
    machine: Value,
    config: Value,
    target: Target,
}

pub async fn advance(options: &Options, desired: &Value) -> Result<Value> {
    let management = Management::connect(&desired["machine"]).await?;
    let machine = management.get(MACHINE, name(&desired["machine"])).await?.context("there is no such Machine")?;
    let reference = &machine["spec"]["bootstrap"]["configRef"];
    let config = match reference["kind"] == CONFIG.1 {
        true => {
            management.get(CONFIG, text(&reference["name"])).await?.context("the Machine's KubeadmConfig is missing")?
        }
        false => Value::Null,
    };
    let target = Target::of(&config["spec"]);
    // Contents are left out, or a caller could test its guesses at them.
    let outline = |spec: &Value| {
        let paths: Vec<&Value> = items(&spec["files"]).iter().map(|file| &file["path"]).collect();
        json!([paths, Target::of(&json!({ "joinConfiguration": node_settings(spec) })).kubelet])
    };
    let is_confirmed = desired["machine"]["spec"]["version"] == machine["spec"]["version"]
        && (config.is_null() || outline(&desired["bootstrapConfig"]["spec"]) == outline(&config["spec"]));
    ensure!(is_confirmed, "the request is not what the management cluster holds");

    let update =
        Update { options, cluster: management.workload_cluster(&machine).await?, management, machine, config, target };
    let node = update.machine["status"]["nodeRef"]["name"].as_str().context("the Machine has no node yet")?;
    let node = update.cluster.all(NODE).get(node).await?.context("the Machine's node is not in its cluster")?;
    let progress = update.progress(&node).await?;
    let is_dead = !is_ready(&node) && is_long_ago(text(&condition(&node, "Ready")["lastTransitionTime"]));
    update.shield(matches!(progress, Progress::Running(_)) && !is_dead).await?;
    match progress {
        Progress::Running(message) => Ok(json!({ "retryAfterSeconds": RETRY_SECONDS, "message": message })),
        Progress::Done => Ok(json!({ "retryAfterSeconds": 0 })),
        Progress::Failed(message) => bail!(message),
    }
}

impl Update<'_> {
    fn is_pending(&self) -> bool {
        text(&self.machine["metadata"]["annotations"][PENDING_HOOKS]).split(',').any(|hook| hook == "UpdateMachine")
    }

    /// Keeps a MachineHealthCheck from deleting the machine. A mark that someone else set is left alone.
    async fn shield(&self, is_wanted: bool) -> Result<()> {
        let mark = match &self.machine["metadata"]["annotations"][SKIP_REMEDIATION] {
            Value::Null if is_wanted => json!("quanty"),
            mark if mark == "quanty" && !is_wanted => Value::Null,
            _ => return Ok(()),
        };
        let patch = json!({ "metadata": { "annotations": { SKIP_REMEDIATION: mark } } });
        self.management.objects(MACHINE).patch(name(&self.machine), patch).await.map(drop)
    }

    /// Settings go first, because a failed version can take them back with it, and not the other way round.
    async fn progress(&self, node: &Value) -> Result<Progress> {
        let about = &node["status"]["nodeInfo"];
        let stem = compute_name_prefix(&self.machine, &self.config["spec"], &self.target);

        let ours = ListParams::default().labels(&format!("{MACHINE_LABEL}={}", uid(&self.machine)));
        let (rollouts, earlier): (Vec<_>, Vec<_>) = self
            .cluster
            .all(ROLLOUT)
            .list(ours, |it| Rollout::read(&it))
            .await?
            .into_iter()
            .partition(|it| it.name.starts_with(&stem));
        let find = |part: &str| rollouts.iter().find(|it| it.name.ends_with(part));
        let parts = [
            ("settings", self.target.change(runtime_in(text(&about["containerRuntimeVersion"])))),
            ("version", self.upgrade(about)?),
        ];
        for (part, change) in parts {
            let Some(rollout) = find(part) else {
                let Some(change) = change else { continue };
                ensure!(self.is_pending(), "Cluster API has begun no update of this Machine");
                self.shield(true).await?;
                // They would be taken for this update if the Machine ever came back to their target.
                for rollout in &earlier {
                    self.cluster.all(ROLLOUT).delete(&rollout.name).await?;
                }
                self.cluster.all(ROLLOUT).create(self.rollout(&format!("{stem}-{part}"), part, change, node)).await?;
                return Ok(Progress::Running(format!("its {part}: starting")));
            };
            let (phase, message) = (rollout.status.phase, &rollout.status.message);
            if phase == Phase::Complete || phase == Phase::Committed {
                continue;
            }
            let refuses = rollout.status.nodes.iter().any(|note| note.state == "Refused");
            if refuses && is_long_ago(&rollout.created) && !rollout.spec.undo && self.is_pending() {
                self.cluster.all(ROLLOUT).patch(&rollout.name, json!({ "spec": { "undo": true } })).await?;
                bail!("giving up, because {message}");
            }
            // Settings that are being taken back are so because of the version.
            let culprit = find("version").filter(|_| rollout.spec.undo).unwrap_or(rollout);
            if !(phase.needs_a_person() || rollout.spec.undo) {
                return Ok(Progress::Running(format!("its {part}: {phase} {message}")));
            }
            let failure =
                format!("the Rollout {} is {}: {}", culprit.name, culprit.status.phase, culprit.status.message);
            return match find("settings").filter(|it| {
                it.name != culprit.name && !it.status.phase.is_final() && !it.status.phase.needs_a_person()
            }) {
                Some(settings) if self.is_pending() => {
                    self.cluster.all(ROLLOUT).patch(&settings.name, json!({ "spec": { "undo": true } })).await?;
                    Ok(Progress::Running(format!("undoing its settings, because {failure}")))
                }
                _ => Ok(Progress::Failed(failure)),
            };
        }
        Ok(Progress::Done)
    }

    fn upgrade(&self, about: &Value) -> Result<Option<Value>> {
        let Some(wanted) = self.machine["spec"]["version"].as_str() else { return Ok(None) };
        let [present, wanted] =
            [text(&about["kubeletVersion"]), wanted].map(|text| text.parse::<Version>().map_err(anyhow::Error::msg));
        let (present, wanted) = (present?, wanted?);
        let mut spec = json!({ "version": wanted });
        self.options.mirror.iter().for_each(|mirror| spec["mirror"] = json!(mirror));
        if let Some(directory) = node_settings(&self.config["spec"])["patches"].get("directory") {
            spec["patches"] = directory.clone();
        }
        let differs = (present.minor(), present.patch()) != (wanted.minor(), wanted.patch());
        Ok(differs.then(|| json!({ "kubernetes": spec })))
    }

    fn rollout(&self, rollout: &str, part: &str, mut change: Value, node: &Value) -> Value {
        // A node takes a name that it knows for a change that it has made, and generations never repeat.
        let [machine, config] =
            [&self.machine, &self.config].map(|it| it["metadata"]["generation"].as_u64().unwrap_or(0));
        change["name"] = format!("{:.14}-{machine}-{config}-{part}", rollout).into();
        // As Cluster API's own drain does, before it deletes a machine.
        change["drain"] = json!({ "delete_emptydir_data": true, "delete_unmanaged_pods": true });
        ROLLOUT.object(json!({
            "metadata": {
                "name": rollout,
                "labels": { MACHINE_LABEL: uid(&self.machine) },
                "ownerReferences": [NODE.reference(name(node), uid(node))],
            },
            "spec": { "change": change, "nodes": [name(node)] },
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rollouts_keep_the_names_that_version_0_1_0_gave_them() {
        let machine = json!({ "metadata": { "uid": "u1" }, "spec": { "version": "v1.34.3" } });
        let registration = json!({ "criSocket": "unix:///run/crio/crio.sock", "kubeletExtraArgs": [{ "name": "max-pods", "value": "50" }] });
        let spec = json!({
            "files": [{ "path": "/etc/pin", "contentFrom": { "secret": { "name": "site", "key": "pin" } } }],
            "joinConfiguration": { "nodeRegistration": registration },
        });
        assert_eq!(compute_name_prefix(&machine, &spec, &Target::of(&spec)), "machine-7beaa2d92e50");
    }
}
