//! The flags of a kubelet that another program starts, or is part of.

use std::path::{Path, PathBuf};

use anyhow::Result;
use quanty_api::Table;
use serde_json::Value;

use crate::{
    distribution::{Distribution, KUBELITE_ARGUMENTS, KubeletHost},
    host::{
        disk,
        process::{self, flag, flag_values},
        read_yaml,
    },
};

/// `host` is the command line of the unit's own process.
pub fn words(distribution: &Distribution, unit: &str, host: &[String]) -> Result<Vec<String>> {
    if let Some(words) = process::kubelet_in(unit)?.and_then(|pid| process::command_line(pid).ok()) {
        return Ok(words);
    }
    let flags = match distribution.host {
        KubeletHost::Rancher => rancher(distribution.name, host, &rancher_config(distribution.name)?),
        KubeletHost::Kubelite => kubelite(&disk::read_text(Path::new(KUBELITE_ARGUMENTS))?.unwrap_or_default()),
        KubeletHost::K0s | KubeletHost::Systemd => Vec::new(),
    };
    Ok(["kubelet".into()].into_iter().chain(flags).collect())
}

pub fn rancher_drop_in(name: &str) -> PathBuf {
    format!("/etc/rancher/{name}/config.yaml.d/zz-quanty.yaml").into()
}

fn rancher_config(name: &str) -> Result<Vec<Table>> {
    let is_yaml = |path: &PathBuf| path.is_file() && path.extension().is_some_and(|it| it == "yaml" || it == "yml");
    let drop_ins = disk::list(disk::parent(&rancher_drop_in(name)))?;
    let files = [format!("/etc/rancher/{name}/config.yaml").into()].into_iter().chain(drop_ins).filter(is_yaml);
    files.map(|path| Ok(read_yaml::<Option<Table>>(&path)?.unwrap_or_default())).collect()
}

/// A later file replaces a value, or adds to it if the key ends in `+`. The command line comes last.
fn rancher(name: &str, host: &[String], files: &[Table]) -> Vec<String> {
    let setting = |key: &str| {
        let mut values: Vec<String> = Vec::new();
        for (found, value) in files.iter().flatten().filter(|(found, _)| found.trim_end_matches('+') == key) {
            values.retain(|_| found.ends_with('+'));
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            values.extend(items.iter().filter_map(Value::as_str).map(String::from));
        }
        values.into_iter().chain(flag_values(host, key).into_iter().map(String::from)).collect::<Vec<_>>()
    };
    let data = setting("data-dir").pop().or(flag(host, "d").map(String::from));
    let agent = data.unwrap_or(format!("/var/lib/rancher/{name}")) + "/agent";
    let endpoint = setting("container-runtime-endpoint").pop().unwrap_or("/run/k3s/containerd/containerd.sock".into());
    let mut flags = vec![
        format!("kubeconfig={agent}/kubelet.kubeconfig"),
        format!("pod-manifest-path={agent}/pod-manifests"),
        format!("container-runtime-endpoint=unix://{}", endpoint.trim_start_matches("unix://")),
    ];
    let drop_ins = Some(format!("{agent}/etc/kubelet.conf.d")).filter(|dir| Path::new(dir).exists());
    flags.extend(drop_ins.map(|dir| format!("config-dir={dir}")));
    flags.extend(setting("node-name").pop().map(|node| format!("hostname-override={node}")));
    flags.into_iter().chain(setting("kubelet-arg")).map(|it| format!("--{}", it.trim_start_matches('-'))).collect()
}

fn kubelite(file: &str) -> Vec<String> {
    let variables = [("${SNAP_DATA}", "current"), ("${SNAP_COMMON}", "common")];
    let text = variables
        .iter()
        .fold(file.to_owned(), |text, (name, dir)| text.replace(name, &format!("/var/snap/microk8s/{dir}")));
    let words = text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace);
    words.map(|word| word.replace(['"', '\''], "")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_files_replace_a_list_unless_they_add_to_it() {
        let files =
            ["kubelet-arg: [v=1]\ndata-dir: /d", "kubelet-arg: [--v=2]", "kubelet-arg+: max-pods=9\nnode-name: a"];
        let host = ["k3s", "agent", "--node-name", "b"].map(String::from);
        let flags = rancher("k3s", &host, &files.map(|text| serde_saphyr::from_str(text).unwrap()));
        assert_eq!(flags[0], "--kubeconfig=/d/agent/kubelet.kubeconfig");
        assert_eq!(flags[3..], ["--hostname-override=b", "--v=2", "--max-pods=9"]);
    }
}
