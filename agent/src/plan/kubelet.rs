//! Plans `[kubelet]`, and gives the kubelet flags.
//!
//! Settings go in a file of quanty's own under `--config-dir`, because `kubeadm upgrade` rewrites the main one.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use quanty_api::{Change, FileFormat, Table, Version};
use serde_json::Value;

use super::{KubeletProof, Mark, Plan, Step, merge, unit_file};
use crate::{distribution::KubeletHost, host::process::flag, inspect::Facts};

/// A kubelet refuses to start on a checkpoint that was made under other values of these settings.
const CHECKPOINTS: [(&str, &[&str]); 2] = [
    ("cpu_manager_state", &["cpuManagerPolicy", "cpuManagerPolicyOptions", "reservedSystemCPUs"]),
    ("memory_manager_state", &["memoryManagerPolicy", "reservedMemory"]),
];

pub struct Settings {
    pub file: (PathBuf, String),
    pub flags: Vec<(String, String)>,
    pub stale_checkpoints: Vec<PathBuf>,
}

/// None if the kubelet has them already.
pub fn settings(facts: &Facts, wanted: &Table) -> Result<Option<Settings>> {
    let kubelet = &facts.kubelet;
    super::kubelet_types::check_types(wanted, &kubelet.config)?;
    // A flag beats every file, so a setting that has one gets a new one.
    let overridden = |(key, value): (&String, &Value)| {
        let (name, mut new) = (flag_name(key), flag_value(key, value));
        let present = flag(&kubelet.words, &name)?;
        if let Value::Object(table) = value {
            let kept = present
                .split(',')
                .filter(|pair| pair.split_once(['<', '=']).is_some_and(|(it, _)| !table.contains_key(it)));
            new = kept.chain([&*new]).collect::<Vec<_>>().join(",");
        }
        let parts = |text: &str| text.split(',').map(String::from).collect::<std::collections::BTreeSet<_>>();
        (parts(present) != parts(&new)).then_some((name, new))
    };
    let mut flags: Vec<(String, String)> = wanted.iter().filter_map(overridden).collect();
    let news = merge::news(&kubelet.config, wanted);
    if news.is_empty() && flags.is_empty() {
        return Ok(None);
    }
    let minor = kubelet.version.as_ref().map(Version::minor);
    // Before 1.32, k3s and RKE2 pass flags of their own, which quanty cannot see.
    let least = if kubelet.distribution.host == KubeletHost::Rancher { 32 } else { 30 };
    ensure!(
        minor.is_none_or(|minor| minor >= least),
        "[kubelet] needs Kubernetes 1.{least} here; edit its settings with [[file]]"
    );
    let pods = facts.runtime().map_or(0, |runtime| runtime.running_pods().count()) as u64;
    let most = wanted.get("maxPods").and_then(Value::as_u64).unwrap_or(u64::MAX);
    ensure!(most >= pods, "this node runs {pods} pods, and the kubelet would end those beyond maxPods; drain it first");

    let path = kubelet.settings_file();
    if flag(&kubelet.words, "config-dir").is_none() {
        flags.push(("config-dir".into(), crate::host::disk::parent(&path).display().to_string()));
    }
    let present = facts
        .named
        .files
        .get(&path)
        .and_then(|file| file.text.as_deref())
        .unwrap_or("# Written by quanty.\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n");
    let text =
        merge::edit(present, FileFormat::Yaml, wanted).with_context(|| format!("cannot edit {}", path.display()))?;
    let stale = CHECKPOINTS.iter().filter(|(_, keys)| keys.iter().any(|key| news.contains_key(*key)));
    let stale_checkpoints = stale.map(|(name, _)| kubelet.root_dir().join(name)).collect();
    Ok(Some(Settings { file: (path, text), flags, stale_checkpoints }))
}

/// `imageGCHighThresholdPercent` is `image-gc-high-threshold`.
fn flag_name(key: &str) -> String {
    let key = match key {
        "reservedSystemCPUs" => "reservedCpus",
        "staticPodPath" => "podManifestPath",
        "eventRecordQPS" => "eventQps",
        "podPidsLimit" => "podMaxPids",
        _ => key.trim_end_matches("Percent"),
    };
    let letters: Vec<char> = key.chars().collect();
    let starts_word = |at: usize| {
        let follows_word =
            !letters[at - 1].is_uppercase() || letters.get(at + 1).is_some_and(|next| next.is_lowercase());
        letters[at].is_uppercase() && follows_word
    };
    let letter =
        |at: usize| format!("{}{}", if at > 0 && starts_word(at) { "-" } else { "" }, letters[at].to_lowercase());
    (0..letters.len()).map(letter).collect()
}

fn flag_value(key: &str, value: &Value) -> String {
    let sign = if matches!(key, "evictionHard" | "evictionSoft") { '<' } else { '=' };
    let parts: Vec<String> = match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().map(|item| flag_value(key, item)).collect(),
        Value::Object(table) => table.iter().map(|(name, it)| format!("{name}{sign}{}", flag_value(key, it))).collect(),
        bare => vec![bare.to_string()],
    };
    parts.join(",")
}

/// Gives the kubelet these flags, with those from earlier in the plan and from earlier changes. The last flag wins.
pub fn set_flags(
    plan: &mut Plan,
    facts: &Facts,
    change: &Change,
    flags: Vec<(String, String)>,
    runtime: Option<&str>,
) -> Result<Mark> {
    const ENDPOINT: &str = "container-runtime-endpoint";
    plan.kubelet_flags.extend(flags);
    let (kubelet, flags, path) = (&facts.kubelet, plan.kubelet_flags.clone(), facts.kubelet.flags_file());
    let present = facts.named.files.get(&path).and_then(|file| file.text.as_deref()).unwrap_or_default();
    let endpoint = flags.iter().rfind(|(name, _)| name == ENDPOINT).map(|(_, value)| value);
    let others = flags.iter().filter(|(name, _)| name != ENDPOINT).map(|(name, value)| format!("--{name}={value}"));
    let command = &kubelet.service.command;
    let content = match kubelet.distribution.host {
        KubeletHost::Systemd => restate(facts, change, command, &flags, runtime),
        KubeletHost::K0s => {
            let extra: Vec<String> =
                flag(command, "kubelet-extra-args").map(String::from).into_iter().chain(others).collect();
            let socket = endpoint.map(|it| ("cri-socket".into(), format!("remote:{it}")));
            let flags: Vec<_> = socket.into_iter().chain([("kubelet-extra-args".into(), extra.join(" "))]).collect();
            restate(facts, change, command, &flags, runtime)
        }
        KubeletHost::Rancher => {
            ensure!(
                endpoint.and(flag(command, ENDPOINT)).is_none(),
                "move --{ENDPOINT} from {} to its config.yaml",
                kubelet.unit
            );
            let mut config = merge::parse(present, FileFormat::Yaml)?;
            let earlier = config.remove("kubelet-arg+").and_then(|it| it.as_array().cloned()).unwrap_or_default();
            config.insert("kubelet-arg+".into(), earlier.into_iter().chain(others.map(|it| it[2..].into())).collect());
            config.extend(endpoint.map(|it| (ENDPOINT.into(), it.as_str().into())));
            format!("# Written by quanty.\n{}", serde_saphyr::to_string(&config)?)
        }
        KubeletHost::Kubelite => {
            let is_kept =
                |line: &&str| !flags.iter().any(|(name, _)| line.trim_start().starts_with(&format!("--{name}=")));
            let kept = present.lines().filter(is_kept).map(|line| format!("{line}\n"));
            kept.chain(flags.iter().map(|(name, value)| format!("--{name}={value}\n"))).collect()
        }
    };
    let first = plan.write(path, content, 0o644);
    if runtime.is_some() && matches!(kubelet.distribution.host, KubeletHost::Rancher | KubeletHost::Kubelite) {
        plan.write(kubelet.unit_drop_in(), restate(facts, change, command, &[], runtime), 0o644);
    }
    Ok(first)
}

/// A drop-in that runs `command` with these flags, after the runtime.
pub fn restate(
    facts: &Facts,
    change: &Change,
    command: &[String],
    flags: &[(String, String)],
    runtime: Option<&str>,
) -> String {
    let added = flags.iter().map(|(name, value)| (format!("--{name}="), value.replace('$', "$$")));
    let kept = command.iter().filter(|word| !added.clone().any(|(flag, _)| word.starts_with(&flag)));
    let words: Vec<String> = kept
        .cloned()
        .chain(added.clone().map(|(flag, value)| flag + &value))
        .map(|word| unit_file::word(&word))
        .collect();
    // The file that this one replaces may be what starts the runtime at boot.
    let installed = facts.runtime.as_ref().ok().and_then(|it| it.installed.as_ref()).map(|it| &*it.runtime.unit);
    let wants = runtime.or(installed).map(|unit| format!("[Unit]\nWants={unit}\nAfter={unit}\n\n")).unwrap_or_default();
    // The command may also come from the file that this one replaces.
    let replaced = facts.named.files.get(&facts.kubelet.unit_drop_in()).and_then(|file| file.text.as_deref());
    let sets_command = replaced.is_some_and(|text| text.contains("\nExecStart="));
    let is_same = flags.is_empty() && command == facts.kubelet.service.command && !sets_command;
    let service =
        if is_same { String::new() } else { format!("[Service]\nExecStart=\nExecStart={}\n", words.join(" ")) };
    format!("# Written by quanty for the change {}. `quantyctl rollback` takes it back.\n{wants}{service}", change.name)
}

/// `settings` may move the health port.
pub fn proof(facts: &Facts, settings: &Table, is_undo: bool) -> Step {
    let kubelet = &facts.kubelet;
    let pods = facts.cluster().map(|cluster| &cluster.pods[..]).unwrap_or_default();
    let is_moved = settings.keys().any(|key| key.starts_with("healthz"));
    Step::ProveKubelet(KubeletProof {
        unit: kubelet.unit.clone(),
        health_url: kubelet.health_url.clone().filter(|_| !is_moved),
        socket: kubelet.socket().into(),
        settings: settings.clone(),
        ready_before: pods.iter().filter(|pod| pod.status.is_ready()).map(|pod| pod.id()).collect(),
        requires_api_server: !is_undo && facts.cluster.is_ok(),
        is_undo,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_drop_in_keeps_the_program_that_an_upgrade_put_into_the_old_one() {
        let mut facts = crate::plan::tests::facts();
        let change = crate::plan::tests::change("runtime.kind = 'cri-o'");
        facts.kubelet.service.command = vec!["/opt/quanty/bin/k3s".into(), "agent".into()];
        let render = |facts: &Facts| restate(facts, &change, &facts.kubelet.service.command, &[], Some("crio.service"));
        assert!(!render(&facts).contains("ExecStart"));
        let text = Some("[Service]\nExecStart=\nExecStart=/opt/quanty/bin/k3s agent\n".into());
        facts
            .named
            .files
            .insert(facts.kubelet.unit_drop_in(), crate::inspect::FileFacts { text, ..Default::default() });
        assert!(render(&facts).ends_with("ExecStart=/opt/quanty/bin/k3s agent\n"));
    }

    #[test]
    fn settings_are_spelled_as_flags() {
        let names = ["maxPods", "imageGCHighThresholdPercent", "clusterDNS", "cpuCFSQuota"].map(flag_name);
        assert_eq!(names, ["max-pods", "image-gc-high-threshold", "cluster-dns", "cpu-cfs-quota"]);
        assert_eq!(flag_value("evictionHard", &json!({ "a.b": "5%", "c": "1Gi" })), "a.b<5%,c<1Gi");
        assert_eq!(flag_value("featureGates", &json!({ "A": true })), "A=true");
    }
}
