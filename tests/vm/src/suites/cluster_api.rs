//! The extension, from its manifest. The test stands in for Cluster API's controllers, and the cluster manages itself.

use base64::prelude::*;
use quanty_vm::{cluster::Cluster, eventually};
use serde_json::{Value, json};

use super::{
    fleet::deploy,
    runtime::{apply, assert_unchanged, footprint},
    versions::{assert_at, provide, to},
};

const MANIFEST: &str = include_str!("../../../../deploy/cluster-api.yaml");
const HOST: &str = "quanty-extension.quanty-extension.svc";
const GROUP: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";
const JOIN_TOKEN: &str = "abcdef.hunter2hunter2hu";
const SECRET_CONTENT: &str = "content-of-the-secret";

pub struct Core<'a> {
    cluster: &'a Cluster,
    address: String,
    handlers: Value,
}

fn merge(into: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut into[key], value)),
        None => *into = patch.clone(),
    }
}

/// A worker's objects, as UpdateMachine gets them.
pub fn objects(version: &str, files: Value, arguments: Value) -> Value {
    let metadata = json!({ "name": "oak-1", "namespace": "default" });
    let bootstrap = json!({ "configRef": { "kind": "KubeadmConfig", "name": "oak-1" } });
    let join = json!({ "discovery": { "token": JOIN_TOKEN }, "nodeRegistration": { "kubeletExtraArgs": arguments } });
    json!({
        "machine": {
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": metadata,
            "spec": { "clusterName": "oak", "version": version, "bootstrap": bootstrap },
        },
        "bootstrapConfig": {
            "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2", "kind": "KubeadmConfig", "metadata": metadata,
            "spec": { "files": files, "joinConfiguration": join },
        },
        "infrastructureMachine": { "kind": "RackMachine", "metadata": metadata, "spec": { "image": "one" } },
    })
}

impl<'a> Core<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let admin = cluster.node("cp1");
        cluster.on_each(|node| _ = node.sh("ctr -n k8s.io images import /root/image.tar"));
        for (group, kind) in [
            ("cluster.x-k8s.io/v1beta2", "Machine"),
            ("bootstrap.cluster.x-k8s.io/v1beta2", "KubeadmConfig"),
            ("runtime.cluster.x-k8s.io/v1beta2", "ExtensionConfig"),
            ("cert-manager.io/v1", "Issuer"),
            ("cert-manager.io/v1", "Certificate"),
        ] {
            let ((group, version), plural) = (group.split_once('/').unwrap(), kind.to_lowercase() + "s");
            let schema =
                json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
            let spec = json!({
                "group": group, "names": { "kind": kind, "plural": plural },
                "scope": if kind == "ExtensionConfig" { "Cluster" } else { "Namespaced" },
                "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
            });
            let metadata = json!({ "name": format!("{plural}.{group}") });
            cluster.apply(&json!({ "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec }).to_string());
        }
        admin.sh(&format!(
            "cd /root; openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=a -addext subjectAltName=DNS:{HOST}
            kubectl wait crd --all --for condition=Established; kubectl create namespace quanty-extension
            kubectl -n quanty-extension create secret tls quanty-extension --cert tls.crt --key tls.key
            kubectl create secret generic oak-kubeconfig --from-file value=/etc/kubernetes/admin.conf
            kubectl create secret generic site --from-literal pin={SECRET_CONTENT}
            kubectl annotate node w1 cluster.x-k8s.io/machine=oak-1 cluster.x-k8s.io/owner-name=oak-1"
        ));
        let key = "- --key=/tls/tls.key";
        let indent = MANIFEST.lines().find_map(|line| line.strip_suffix(key)).unwrap();
        // A real one is in another cluster, where no drain takes it away.
        cluster.kubectl("cordon -l '!node-role.kubernetes.io/control-plane'");
        cluster.apply(
            &MANIFEST.replace(
                key,
                &format!("{key}\n{indent}- --mirror=file:///srv/k8s\n{indent}- --versions=v1.32.3,v1.33.4"),
            ),
        );
        let address = cluster.kubectl("-n quanty-extension get service quanty-extension -o jsonpath={.spec.clusterIP}");
        let mut core = Self { cluster, address, handlers: Value::Null };
        core.await_service();
        cluster.kubectl("uncordon -l '!node-role.kubernetes.io/control-plane'");
        core.handlers = core.post("discovery", &json!({ "kind": "DiscoveryRequest" }).to_string())["handlers"].take();
        core
    }

    fn await_service(&self) {
        self.cluster.node("cp1").wait_until(&format!("curl -sk -m 2 https://{}", self.address));
    }

    fn post(&self, path: &str, body: &str) -> Value {
        let admin = self.cluster.node("cp1");
        admin.write("/root/request", body);
        let connect = format!("--cacert /root/tls.crt --resolve {HOST}:443:{}", self.address);
        admin.json(&format!("curl -fsS -m 30 {connect} -H Content-Type: --data-binary @/root/request 'https://{HOST}/{GROUP}/{path}?timeout=25s'"))
    }

    fn path(&self, hook: &str) -> String {
        let handler = self.handlers.as_array().unwrap().iter().find(|it| it["requestHook"]["hook"] == hook).unwrap();
        assert!(handler["failurePolicy"] == "Fail" && handler["timeoutSeconds"].as_u64().unwrap() <= 30);
        format!("{}/{}", hook.to_lowercase(), handler["name"].as_str().unwrap())
    }

    fn call(&self, hook: &str, mut request: Value) -> Value {
        (request["apiVersion"], request["kind"]) = (GROUP.into(), format!("{hook}Request").into());
        self.post(&self.path(hook), &request.to_string())
    }

    /// Asks as for a Machine and as for its set. Each patch is applied, and nothing may then differ.
    fn goes_in_place(&self, current: &Value, desired: &Value) -> bool {
        let as_set = |objects: &Value| {
            let template = |key: &str| {
                let (mut object, spec) = (objects[key].clone(), &objects[key]["spec"]);
                object["spec"] = json!({ "clusterName": "oak", "template": { "spec": spec } });
                object
            };
            json!({
                "machineSet": template("machine"),
                "bootstrapConfigTemplate": template("bootstrapConfig"),
                "infrastructureMachineTemplate": template("infrastructureMachine"),
            })
        };
        let asked = [
            ("CanUpdateMachine", current.clone(), desired.clone()),
            ("CanUpdateMachineSet", as_set(current), as_set(desired)),
        ];
        let [machine, set] = asked.map(|(hook, mut current, desired)| {
            let reply = self.call(hook, json!({ "current": current, "desired": desired }));
            assert_eq!(reply["status"], "Success", "{reply}");
            for (key, object) in current.as_object_mut().unwrap() {
                if let Some(patch) = reply.get(format!("{key}Patch")) {
                    assert_eq!(patch["patchType"], "JSONMergePatch");
                    merge(
                        object,
                        &serde_json::from_slice(&BASE64_STANDARD.decode(patch["patch"].as_str().unwrap()).unwrap())
                            .unwrap(),
                    );
                }
            }
            current == desired
        });
        assert_eq!(machine, set);
        machine
    }

    /// By the rules that Cluster API has for a plan. These versions are in order as strings too.
    fn assert_plan_is_accepted(&self, control_plane: &str, workers: &str, target: &str) {
        let request = json!({
            "fromControlPlaneKubernetesVersion": control_plane, "fromWorkersKubernetesVersion": workers, "toKubernetesVersion": target,
        });
        let plan = self.call("GenerateUpgradePlan", request);
        let minor = |version: &str| version.split('.').nth(1).unwrap().parse::<u32>().unwrap();
        let ways = [(control_plane, "controlPlaneUpgrades", 1), (workers, "workersUpgrades", 3)];
        let [control_plane, workers] = ways.map(|(from, list, longest)| {
            let steps = plan[list].as_array().unwrap().iter().map(|step| step["version"].as_str().unwrap());
            let way: Vec<&str> = [from].into_iter().chain(steps).collect();
            assert!(way.windows(2).all(|hop| hop[0] < hop[1] && minor(hop[1]) <= minor(hop[0]) + longest), "{plan}");
            assert_eq!(way.last(), Some(&target));
            way
        });
        assert!(workers[1..].iter().all(|step| control_plane.contains(step)), "{plan}");
    }

    fn store(&self, objects: &Value, is_pending: bool) {
        let mut machine = objects["machine"].clone();
        machine["status"] = json!({ "nodeRef": { "name": "w1" } });
        let hooks = if is_pending { "UpdateMachine" } else { "" };
        machine["metadata"]["annotations"] = json!({ "runtime.cluster.x-k8s.io/pending-hooks": hooks });
        self.cluster.apply(&format!("{machine}\n{}", objects["bootstrapConfig"]));
    }

    fn is_shielded(&self) -> bool {
        self.cluster.kubectl("get machine oak-1 -o jsonpath={.metadata.annotations}").contains("skip-remediation")
    }

    /// Returns the last answer. `meanwhile` runs after the first.
    pub fn update(&self, desired: &Value, meanwhile: impl FnOnce()) -> Value {
        self.store(desired, true);
        let ask = || self.call("UpdateMachine", json!({ "desired": desired }));
        let mut reply = ask();
        assert!(reply["retryAfterSeconds"].as_u64() > Some(0) && self.is_shielded(), "{reply}");
        meanwhile();
        eventually("the update ends", || {
            reply = ask();
            reply["retryAfterSeconds"].as_u64().unwrap_or(0) == 0
        });
        assert!(!self.is_shielded());
        assert_eq!(ask(), reply);
        reply
    }
}

pub fn the_hooks_change_a_file_and_refuse_what_is_forged(cluster: &Cluster) {
    deploy(cluster);
    let (core, node) = (Core::new(cluster), cluster.node("w1"));
    let versions = ["v1.30.5", "v1.31.4", "v1.32.3", "v1.33.4", "v1.34.3"];
    for (workers, control_plane) in [(0, 1), (0, 3), (1, 1), (3, 4), (4, 4)] {
        core.assert_plan_is_accepted(versions[control_plane], versions[workers], versions[4]);
    }

    let secret_file = json!({ "path": "/etc/site/pin", "contentFrom": { "secret": { "name": "site", "key": "pin" } } });
    let current = objects("v1.34.3", json!([secret_file]), json!([]));
    assert!(!core.goes_in_place(&objects("v1.34.3", json!([]), json!([])), &current));
    assert!(core.goes_in_place(&objects("v1.33.4", json!([secret_file]), json!([])), &current));
    let files = json!([secret_file, { "path": "/etc/site/id", "permissions": "0600", "content": "inline-content" }]);
    let desired = objects("v1.34.3", files, json!([{ "name": "system-reserved", "value": "cpu=100m,memory=64Mi" }]));
    assert!(core.goes_in_place(&current, &desired) && !core.goes_in_place(&desired, &current));
    let mut new_image = desired.clone();
    new_image["infrastructureMachine"]["spec"]["image"] = "two".into();
    assert!(!core.goes_in_place(&current, &new_image));

    let (before, rollouts) = (footprint(node), cluster.kubectl("get rollouts -o name"));
    let refuses = |body: String, cause: &str| {
        let reply = core.post(&core.path("UpdateMachine"), &body);
        assert!(reply["status"] == "Failure" && reply["message"].as_str().unwrap().contains(cause), "{reply}");
    };
    let request = json!({ "desired": desired }).to_string();
    refuses(request.clone(), "no such Machine");
    core.store(&current, true);
    refuses(request.clone(), "not what the management cluster holds");
    core.store(&desired, false);
    refuses(request.clone(), "has begun no update");
    refuses(request.replace("default", "../default"), "invalid name");
    refuses(request[..request.len() / 2].into(), "no JSON object");
    refuses("[".repeat(100_000), "no JSON object");
    refuses(request.clone() + &" ".repeat(9 << 20), "at most 9 MiB");
    assert_eq!(cluster.kubectl("get rollouts -o name"), rollouts);
    assert_unchanged(node, &before);

    assert_eq!(core.update(&desired, || ())["status"], "Success");
    assert_eq!(node.sh("stat -c %a /etc/site/id; cat /etc/site/id"), "600\ninline-content");
    let stored = cluster.kubectl("get rollouts,assignments --all-namespaces -o json");
    assert!(stored.contains("inline-content") && !stored.contains(SECRET_CONTENT), "{stored}");
    assert!(!node.holds("test -e /etc/site/pin"));
    cluster.node("cp1").wait_until(
        "kubectl get --raw /api/v1/nodes/w1/proxy/configz | jq -e '.kubeletconfig.systemReserved.memory == \"64Mi\"'",
    );
    let log = cluster.kubectl("-n quanty-extension logs deployment/quanty-extension");
    assert!(log.contains("listening") && !log.contains("hunter2") && !log.contains("oak"), "{log}");

    let admin = cluster.node("cp1");
    cluster.kubectl("annotate node cp1 cluster.x-k8s.io/owner-kind=KubeadmControlPlane");
    admin.run(&apply(admin, "managed", "[store]\nkind = 'etcd'")).is(2, &["KubeadmControlPlane"]);
}

pub fn the_hooks_upgrade_a_worker_or_leave_it_as_it_was(cluster: &Cluster) {
    let [admin, node] = ["cp1", "w1"].map(|name| cluster.node(name));
    provide(cluster, &["1.34.3"]);
    admin.sh(&apply(admin, "minor", &to("1.34.3")));
    let core = Core::new(cluster);
    let note = |text: &str| json!([{ "path": "/etc/site/note", "content": text }]);
    let (current, desired) = (objects("v1.33.4", json!([]), json!([])), objects("v1.34.3", note("one"), json!([])));
    assert!(!core.goes_in_place(&current, &desired), "it claims a node that has no controller");
    deploy(cluster);
    assert!(core.goes_in_place(&current, &desired));

    // The site's hook fails the second of the two changes, when the first has been made.
    node.write(
        "/etc/quanty/config.toml",
        "hooks.before_drain = ['sh', '-c', 'echo $QUANTY_CHANGE | tee -a /root/tries | grep -v version']",
    );
    let before = footprint(node);
    let failed = core.update(&desired, || ());
    assert!(
        failed["status"] == "Failure" && failed["message"].to_string().contains("could not run the hook"),
        "{failed}"
    );
    assert_unchanged(node, &before);
    assert_at(cluster, node, "1.33.4");
    assert_eq!(node.sh("rm /etc/quanty/config.toml; wc -l </root/tries"), "2");

    let restart = || {
        admin.sh("pkill -KILL -f '^/usr/bin/quanty-controller extension'");
        core.await_service();
    };
    assert_eq!(core.update(&objects("v1.34.3", note("two"), json!([])), restart)["status"], "Success");
    assert_at(cluster, node, "1.34.3");
    assert_eq!(node.sh("cat /etc/site/note"), "two");
}
