//! Which of the differences between two specs quanty can make, and undo. Any other has the machine replaced.

use quanty_api::{RuntimeKind, Version};
use serde_json::{Value, json};

use super::target::{Target, is_roots};
use crate::cluster::{items, text};

pub struct Abilities {
    pub runtimes: Vec<RuntimeKind>,
    pub has_own_runtime: bool,
}

/// A build such as +fips comes with an image, and not from a mirror. Nor is a pre-release told from its release.
pub fn can_reach(current: &Value, desired: &Value, is_control_plane: bool) -> bool {
    let parse = |value: &Value| text(value).parse::<Version>().ok().filter(|_| !text(value).contains(['+', '-']));
    let most = if is_control_plane { 1 } else { 3 };
    parse(current).zip(parse(desired)).is_some_and(|(from, to)| to > from && to.minor() <= from.minor() + most)
}

/// Whether two lists differ only in entries that an update makes. An update sees only the desired one, so it can
/// remove nothing.
fn differs_only_in(current: &Value, desired: &Value, key: &str, is_made: impl Fn(&str) -> bool) -> bool {
    let others = |list| items(list).iter().filter(|entry| !is_made(text(&entry[key]))).collect::<Vec<_>>();
    desired.is_array() && current != desired && others(current) == others(desired)
}

/// A merge patch for a KubeadmConfig's spec, if anything in it can be claimed.
pub fn of_bootstrap(current: &Value, desired: &Value, nodes: &Abilities, is_past_gate: bool) -> Option<Value> {
    let (was, target, mut patch) = (Target::of(current), Target::of(desired), Value::Null);
    // quanty leaves a file's owner alone.
    let foreign: Vec<&str> =
        items(&current["files"]).iter().filter(|it| !is_roots(it)).map(|it| text(&it["path"])).collect();
    let is_runtimes = |file: &Value| items(&file["restart"]).iter().any(|unit| unit != "kubelet");
    let reads_its_files = !nodes.has_own_runtime && was.runtime == target.runtime;
    let is_written = |path: &str| {
        !foreign.contains(&path) && target.files.get(path).is_some_and(|it| reads_its_files || !is_runtimes(it))
    };
    if differs_only_in(&current["files"], &desired["files"], "path", is_written) {
        patch["files"] = desired["files"].clone();
    }

    let [now, wanted] = [current, desired].map(|spec| &spec["joinConfiguration"]["nodeRegistration"]);
    // Settings are merged, so a reservation that is left out would stay.
    let is_set = |flag: &str| {
        let had = items(&now["kubeletExtraArgs"]).iter().any(|it| it["name"] == flag);
        let covers =
            |new: &Value, old: &Value| old.as_object().into_iter().flatten().all(|(key, _)| new.get(key).is_some());
        target.kubelet.get(flag).is_some_and(|(_, new)| was.kubelet.get(flag).map_or(!had, |(_, old)| covers(new, old)))
    };
    if differs_only_in(&now["kubeletExtraArgs"], &wanted["kubeletExtraArgs"], "name", is_set) {
        patch["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"] = wanted["kubeletExtraArgs"].clone();
    }
    let is_swap = was.runtime.zip(target.runtime).is_some_and(|(old, new)| old != new && nodes.runtimes.contains(&new));
    if is_swap && wanted["criSocket"].is_string() {
        patch["joinConfiguration"]["nodeRegistration"]["criSocket"] = json!(wanted["criSocket"]);
    }
    // A KubeadmControlPlane sets this gate up to 1.35, and drops it once kubeadm behaves that way by itself.
    const GATE: &str = "ControlPlaneKubeletLocalMode";
    let [had, has] = [current, desired].map(|spec| &spec["clusterConfiguration"]["featureGates"]);
    if had[GATE] == true && has[GATE].is_null() && is_past_gate {
        match (has.is_null() && *had == json!({ GATE: true }), desired.get("clusterConfiguration")) {
            (true, None) if current["clusterConfiguration"] == json!({ "featureGates": had }) => {
                patch["clusterConfiguration"] = Value::Null
            }
            (true, _) => patch["clusterConfiguration"]["featureGates"] = Value::Null,
            (false, _) => patch["clusterConfiguration"]["featureGates"][GATE] = Value::Null,
        }
    }
    (!patch.is_null()).then_some(patch)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
    use quanty_api::Change;

    use super::*;

    fn claimed(current: &Value, desired: &Value) -> Value {
        fn merge(into: &mut Value, patch: &Value) {
            match patch.as_object() {
                Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut into[key], value)),
                None => *into = patch.clone(),
            }
        }
        let mut result = current.clone();
        let nodes = Abilities { runtimes: RuntimeKind::NAMED.into(), has_own_runtime: false };
        of_bootstrap(current, desired, &nodes, false).inspect(|patch| merge(&mut result, patch));
        result
    }

    fn spec() -> impl Strategy<Value = Value> {
        let bodies = vec![
            json!({ "content": "one" }),
            json!({ "content": "two", "permissions": "0600" }),
            json!({ "content": "dHdv", "encoding": "base64" }),
            json!({ "contentFrom": { "secret": { "name": "site", "key": "token" } } }),
            json!({ "content": "{{ ds.meta_data.name }}" }),
            json!({ "content": "more", "append": true }),
            json!({ "content": "one", "owner": "app:app" }),
        ];
        let file = (select(vec!["/etc/a", "/etc/b", "/etc/c", "/etc/sysctl.d/a"]), select(bodies)).prop_map(
            |(path, mut file)| {
                file["path"] = path.into();
                file
            },
        );
        let arguments =
            ["max-pods 50", "max-pods 60", "kube-reserved cpu=1", "kube-reserved cpu=2,memory=1Gi", "node-ip ::1"];
        let argument = select(arguments.to_vec())
            .prop_map(|it| json!({ "name": it.split(' ').next(), "value": it.split(' ').nth(1) }));
        let sockets = vec![
            "unix:///run/containerd/containerd.sock",
            "unix:///run/crio/crio.sock",
            "unix:///run/cri-dockerd.sock",
        ];
        (vec(file, 0..3), vec(argument, 0..3), select(sockets)).prop_map(|(files, arguments, socket)| {
            json!({ "files": files, "joinConfiguration": { "nodeRegistration": { "kubeletExtraArgs": arguments, "criSocket": socket } } })
        })
    }

    /// The node that cloud-init and kubeadm would make of a spec.
    fn boot(spec: &Value) -> BTreeMap<String, String> {
        let (mut node, registration) =
            (BTreeMap::<String, String>::new(), &spec["joinConfiguration"]["nodeRegistration"]);
        for file in items(&spec["files"]) {
            let path = text(&file["path"]);
            let before = node.get(path).filter(|_| file["append"] == true).cloned().unwrap_or_default();
            node.insert(
                path.into(),
                before + &file["content"].as_str().unwrap_or("from a secret").replace("dHdv", "two"),
            );
            node.insert(format!("{path} mode"), file["permissions"].as_str().unwrap_or("0644").into());
            node.insert(format!("{path} owner"), text(&file["owner"]).into());
        }
        for argument in items(&registration["kubeletExtraArgs"]) {
            let flag = text(&argument["name"]).replace("max-pods", "maxPods").replace("kube-reserved", "kubeReserved");
            for (key, value) in text(&argument["value"]).split(',').map(|it| it.split_once('=').unwrap_or(("", it))) {
                node.insert(format!("{flag} {key}"), value.into());
            }
        }
        node.insert("runtime".into(), text(&registration["criSocket"]).rsplit('/').next().unwrap().into());
        node
    }

    fn update(mut node: BTreeMap<String, String>, desired: &Value) -> BTreeMap<String, String> {
        let present = super::super::target::runtime_in(&node["runtime"]);
        let Some(mut fields) = Target::of(desired).change(present) else { return node };
        fields["name"] = "a".into();
        let change = Change::parse(fields.to_string().as_bytes()).unwrap();
        for file in change.files {
            node.insert(file.path.to_string(), file.content.unwrap());
            node.insert(format!("{} mode", file.path), file.mode.unwrap().to_string());
            node.entry(format!("{} owner", file.path)).or_default();
        }
        for (field, value) in change.kubelet {
            match value.as_object() {
                Some(pairs) => node.extend(pairs.iter().map(|(key, it)| (format!("{field} {key}"), text(it).into()))),
                None => node.extend([(format!("{field} "), value.to_string())]),
            }
        }
        node.extend(change.runtime.map(|it| ("runtime".into(), format!("{}.sock", it.program()))));
        node
    }

    fn objects(value: &Value, at: String) -> Vec<String> {
        let below: Vec<(String, &Value)> = match value {
            Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
            _ => items(value).iter().enumerate().map(|(index, it)| (index.to_string(), it)).collect(),
        };
        let below = below.into_iter().flat_map(|(key, it)| objects(it, format!("{at}/{key}")));
        value.is_object().then(|| at.clone()).into_iter().chain(below).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, max_global_rejects: 1 << 20, ..Default::default() })]

        #[test]
        fn an_update_makes_the_node_that_a_new_machine_would_be(current in spec(), wanted in spec()) {
            // The largest part of what is wanted that would go in place.
            let desired = claimed(&current, &wanted);
            prop_assume!(desired != current);
            prop_assert_eq!(update(boot(&current), &desired), boot(&desired));
        }

        #[test]
        fn a_file_from_a_secret_is_neither_claimed_nor_sent(current in spec(), desired in spec()) {
            let list_secret_files = |spec: &Value| -> Vec<Value> {
                items(&spec["files"]).iter().filter(|file| file.get("contentFrom").is_some()).cloned().collect()
            };
            for file in list_secret_files(&claimed(&current, &desired)) {
                prop_assert!(items(&current["files"]).contains(&file), "{}", file);
            }
            for file in list_secret_files(&desired) {
                prop_assert!(!Target::of(&desired).files.contains_key(text(&file["path"])), "{}", file);
            }
        }

        #[test]
        fn an_unknown_field_is_never_claimed(current in spec(), wanted in spec(), place: prop::sample::Index) {
            let mut desired = claimed(&current, &wanted);
            let at = place.get(&objects(&desired, String::new())).clone();
            desired.pointer_mut(&at).unwrap()["unheardOf"] = true.into();
            prop_assert!(!claimed(&current, &desired).to_string().contains("unheardOf"), "{}", at);
        }
    }

    #[test]
    fn a_file_that_the_boot_uses_is_not_claimed() {
        let is_claimed = |path: &str, command: &str| {
            let script = json!({ "path": "/opt/setup.sh", "content": "sed -i s/a/b/ /srv/edited" });
            let spec =
                |text| json!({ "preKubeadmCommands": [command], "files": [script, { "path": path, "content": text }] });
            claimed(&spec("old"), &spec("new")) == spec("new")
        };
        assert!(is_claimed("/etc/boot/a", "cat /etc/boot/b") && is_claimed("/srv/edited", "true"));
        assert!(
            !is_claimed("/etc/boot/a", "for it in $(find /etc/boot/ -type f)")
                && !is_claimed("/etc/boot/a", "sh /etc/boot/*")
        );
        assert!(!is_claimed("/srv/edited", "/opt/setup.sh"));
    }

    #[test]
    fn an_unchanged_file_from_a_secret_blocks_no_update() {
        let secret_file = json!({ "path": "/etc/pin", "contentFrom": { "secret": { "name": "site", "key": "pin" } } });
        assert_eq!(Target::of(&json!({ "files": [secret_file] })).change(None), None);
        let [current, desired] =
            ["old", "new"].map(|content| json!({ "files": [secret_file, { "path": "/etc/a", "content": content }] }));
        assert_eq!(claimed(&current, &desired), desired);
    }

    #[test]
    fn only_a_version_that_a_node_can_take_is_claimed() {
        let reaches = |from: &str, to: &str, is_control_plane| can_reach(&from.into(), &to.into(), is_control_plane);
        assert!(reaches("v1.33.4", "v1.34.2", true) && reaches("v1.31.4", "v1.34.2", false));
        assert!(!reaches("v1.32.4", "v1.34.2", true) && !reaches("v1.34.2", "v1.34.1", false));
        assert!(!reaches("v1.34.2+base", "v1.34.2+fips", false));
    }
}
