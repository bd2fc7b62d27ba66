//! The part of a KubeadmConfig that quanty can bring about on a running node. Claims and updates both go through it,
//! so nothing is claimed that an update would leave out.

use std::{collections::BTreeMap, io::Read};

use base64::prelude::*;
use quanty_api::{Change, RuntimeKind, Table};
use serde_json::{Value, json};

use crate::cluster::{items, text};

/// The cluster's store must hold the whole Change in one object.
pub const MAX_FILES_BYTES: usize = 512 << 10;
const MAX_FILES: usize = 200;
const MAX_PATH_BYTES: usize = 200;
/// What is in these is read at boot, or gone after one.
const NOT_LIVE: [&str; 11] = [
    "/etc/sysctl",
    "/etc/modules",
    "/etc/modprobe.d/",
    "/etc/udev/",
    "/etc/fstab",
    "/etc/netplan/",
    "/etc/default/grub",
    "/etc/kubernetes/pki/",
    "/var/lib/kubelet/",
    "/run/",
    "/tmp/",
];
/// Not `contentFrom`: a Rollout and an Assignment lack the access control and the encryption at rest of a Secret.
const FILE_KEYS: [&str; 6] = ["path", "owner", "permissions", "encoding", "content", "append"];

enum Shape {
    Number,
    Text,
    Pairs,
}

/// Each flag, with its field in a KubeletConfiguration.
const KUBELET_FLAGS: [(&str, &str, Shape); 11] = [
    ("kube-reserved", "kubeReserved", Shape::Pairs),
    ("system-reserved", "systemReserved", Shape::Pairs),
    ("reserved-cpus", "reservedSystemCPUs", Shape::Text),
    ("max-pods", "maxPods", Shape::Number),
    ("pod-max-pids", "podPidsLimit", Shape::Number),
    ("image-gc-high-threshold", "imageGCHighThresholdPercent", Shape::Number),
    ("image-gc-low-threshold", "imageGCLowThresholdPercent", Shape::Number),
    ("container-log-max-size", "containerLogMaxSize", Shape::Text),
    ("container-log-max-files", "containerLogMaxFiles", Shape::Number),
    ("kube-api-qps", "kubeAPIQPS", Shape::Number),
    ("kube-api-burst", "kubeAPIBurst", Shape::Number),
];

#[derive(Debug, Default)]
pub struct Target {
    /// Each `[[file]]`, by its path.
    pub files: BTreeMap<String, Value>,
    /// Each setting's field and value, by its flag.
    pub kubelet: BTreeMap<String, (&'static str, Value)>,
    pub runtime: Option<RuntimeKind>,
}

pub fn is_roots(file: &Value) -> bool {
    ["", "root", "root:root"].contains(&text(&file["owner"]))
}

/// The first control plane's machine has only the second.
pub fn node_settings(spec: &Value) -> &Value {
    spec.get("joinConfiguration").unwrap_or(&spec["initConfiguration"])
}

/// From a socket, or from the runtime's name in a Node's status.
pub fn runtime_in(text: &str) -> Option<RuntimeKind> {
    let name = text.split_once("://").filter(|(scheme, _)| *scheme != "unix").map(|(name, _)| name.replace('-', ""));
    let name = name.or_else(|| Some(text.rsplit('/').next()?.strip_suffix(".sock")?.into()))?;
    RuntimeKind::NAMED.into_iter().find(|kind| kind.program() == name)
}

/// cloud-init fills these in, with what only it knows.
fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// The entries whose `key` no other has.
fn unique<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    let mut counts = BTreeMap::<&str, usize>::new();
    items(list).iter().for_each(|entry| *counts.entry(text(&entry[key])).or_default() += 1);
    items(list).iter().filter(move |entry| counts[text(&entry[key])] == 1)
}

fn setting(argument: &Value) -> Option<(String, (&'static str, Value))> {
    let (flag, field, shape) = KUBELET_FLAGS.iter().find(|(flag, ..)| argument["name"] == *flag)?;
    let is_plain = argument.as_object()?.len() == 2;
    let value = argument["value"].as_str().filter(|value| is_plain && !is_template(value) && !value.contains('$'))?;
    let pair = |pair: &str| pair.split_once('=').map(|(key, value)| (key.trim().to_owned(), json!(value.trim())));
    let value = match shape {
        Shape::Number => json!(value.parse::<i32>().ok()?),
        Shape::Text => json!(value),
        Shape::Pairs => value.split(',').map(pair).collect::<Option<Table>>()?.into(),
    };
    Some(((*flag).into(), (field, value)))
}

fn content(file: &Value) -> Option<String> {
    let raw = text(&file["content"]).as_bytes();
    let decode = || {
        BASE64_STANDARD.decode(raw.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect::<Vec<_>>()).ok()
    };
    let unzip = |bytes: &[u8]| {
        let mut text = String::new();
        flate2::read::GzDecoder::new(bytes)
            .take(MAX_FILES_BYTES as u64 + 1)
            .read_to_string(&mut text)
            .ok()
            .map(|_| text)
    };
    let content = match text(&file["encoding"]) {
        "" => String::from_utf8(raw.into()).ok().filter(|text| !is_template(text)),
        "base64" => String::from_utf8(decode()?).ok(),
        "gzip" => unzip(raw),
        "gzip+base64" => unzip(&decode()?),
        _ => None,
    };
    content.filter(|text| text.len() <= MAX_FILES_BYTES)
}

/// The units that must restart to read it. Nothing, for a unit other than those that quanty proves.
fn readers(path: &str) -> Option<Vec<&'static str>> {
    let is_of = |name: &str| {
        [
            format!("/etc/systemd/system/{name}.service"),
            format!("/etc/default/{name}"),
            format!("/etc/sysconfig/{name}"),
        ]
        .iter()
        .any(|prefix| path.starts_with(prefix))
            || (path.starts_with(&format!("/etc/{name}/")) && !path.contains("/certs.d/"))
    };
    let units: Vec<_> = ["kubelet", "containerd", "crio"].into_iter().filter(|name| is_of(name)).collect();
    (!units.is_empty() || !path.contains("/systemd/")).then_some(units)
}

/// Whether `rest` names the file, or a directory above it.
fn is_mentioned(path: &str, rest: &str) -> bool {
    let is_named = |place: &str| {
        let follows = |(at, _)| {
            rest[at + place.len()..].trim_start_matches('/').starts_with(['"', '\'', ' ', '*', '\\', ')', ';'])
        };
        rest.match_indices(place).any(follows)
    };
    rest.contains(path) || path.match_indices('/').skip(1).any(|(at, _)| is_named(&path[..at]))
}

/// What `rest` mentions is read by a command at boot, or by a component at its start.
fn file(file: &Value, rest: &str) -> Option<(String, Value)> {
    let path = file["path"].as_str().filter(|path| path.len() <= MAX_PATH_BYTES && rest.len() <= MAX_FILES_BYTES)?;
    let is_plain = file.as_object()?.keys().all(|key| FILE_KEYS.contains(&&**key))
        && file.get("append").is_none_or(|it| it == false)
        && is_roots(file);
    if !is_plain || is_mentioned(path, rest) || NOT_LIVE.iter().any(|prefix| path.starts_with(prefix)) {
        return None;
    }
    let mode = file["permissions"].as_str().unwrap_or("0644");
    let entry = json!({ "path": path, "content": content(file)?, "mode": mode, "restart": readers(path)? });
    let alone = Table::from_iter([("name".into(), "a".into()), ("file".into(), json!([entry]))]);
    Change::from_fields(alone).ok().map(|_| (path.into(), entry))
}

impl Target {
    pub fn of(spec: &Value) -> Self {
        let rest: Vec<_> = spec.as_object().into_iter().flatten().filter(|(key, _)| *key != "files").collect();
        let (mut rest, registration, mut room) =
            (json!(rest).to_string(), &node_settings(spec)["nodeRegistration"], MAX_FILES_BYTES);
        let files = Some(&spec["files"])
            .filter(|it| items(it).len() <= MAX_FILES && rest.len() <= MAX_FILES_BYTES)
            .unwrap_or(&Value::Null);
        // A script that runs at boot counts as one of the commands.
        let is_script =
            |file: &&Value| text(&file["path"]).len() <= MAX_PATH_BYTES && is_mentioned(text(&file["path"]), &rest);
        rest += &items(files).iter().filter(is_script).map(|file| file["content"].to_string()).collect::<String>();
        let fits =
            |(_, entry): &(String, Value)| room.checked_sub(entry.to_string().len()).map(|left| room = left).is_some();
        Self {
            files: unique(files, "path").filter_map(|it| file(it, &rest)).take_while(fits).collect(),
            kubelet: unique(&registration["kubeletExtraArgs"], "name").filter_map(setting).collect(),
            runtime: runtime_in(text(&registration["criSocket"])),
        }
    }

    /// The fields of a Change, if there are any. What is true on the node already changes nothing.
    pub fn change(&self, present_runtime: Option<RuntimeKind>) -> Option<Value> {
        let settings: Table = self.kubelet.values().map(|(field, value)| ((*field).into(), value.clone())).collect();
        let runtime = self.runtime.filter(|kind| present_runtime.is_some_and(|present| present != *kind));
        let mut change = json!({ "file": Vec::from_iter(self.files.values()), "kubelet": settings });
        runtime.iter().for_each(|kind| change["runtime"] = json!({ "kind": kind }));
        (runtime.is_some() || !self.files.is_empty() || !self.kubelet.is_empty()).then_some(change)
    }
}
