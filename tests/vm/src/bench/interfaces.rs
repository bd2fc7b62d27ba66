//! Each kind of change through each interface, from the request to the word that it is done.

use std::{path::Path, time::Duration};

use quanty_vm::{
    api::Api,
    cluster::{Cluster, Shape},
    eventually,
    node::Node,
};
use reqwest::Method;
use serde_json::{Value, json};

use super::{ROUNDS, report, time, time_on, upgrade};
use crate::suites::{
    api::TOKEN,
    cluster_api::{Core, objects},
    fleet::deploy,
    runtime::apply,
    versions::{provide, to},
};

const ROLLOUTS: &str = "/apis/quanty.io/v1alpha1/rollouts";
const OLD: &str = "v1.33.4";

struct Case {
    name: &'static str,
    node: &'static str,
    rounds: usize,
    change: Value,
    /// The same as a Machine's version, files and kubelet flags, where Cluster API has words for it.
    machine: Option<(&'static str, Value, Value)>,
    /// By hand, on the node, with a way back. A second script takes that way, and is not timed.
    runbook: Option<[String; 2]>,
}

fn files(name: &'static str, count: usize) -> Case {
    let list: Value =
        (0..count).map(|n| json!({ "path": format!("/etc/site/{n}"), "content": "new\n".repeat(100) })).collect();
    let runbook = "for path in /root/new/*; do name=${path##*/}
        cp -a /etc/site/$name /root/old/; cp $path /etc/site/.new; sync /root/old/$name /etc/site/.new; mv /etc/site/.new /etc/site/$name; sync /etc/site
    done";
    let runbook = runbook.replace("/root/new/*", &format!("$(seq -f /root/new/%g 0 {})", count - 1));
    // The extension claims no more than these.
    let machine = (count <= 200).then(|| (OLD, list.clone(), json!([])));
    Case {
        name,
        node: "w1",
        rounds: ROUNDS,
        change: json!({ "file": list }),
        machine,
        runbook: Some([runbook, "mv /root/old/* /etc/site".into()]),
    }
}

fn cases() -> Vec<Case> {
    let case = |name, node, rounds, change| Case { name, node, rounds, change, machine: None, runbook: None };
    // A node's own credential may read its Node.
    let await_node = |path: &str, value: &str| {
        format!(
            "until kubectl --kubeconfig /etc/kubernetes/kubelet.conf get node w1 -o jsonpath={{.status.{path}}} | grep -x {value}; do :; done"
        )
    };
    let set_max_pods = "cp -a /var/lib/kubelet/config.yaml /root; echo maxPods: 200 >>/var/lib/kubelet/config.yaml; systemctl restart kubelet";
    let reset_max_pods = "mv /root/config.yaml /var/lib/kubelet; systemctl restart kubelet";
    // As kubeadm's manual says, with a look at each pod in the place of its two waits of 20 s.
    let renew = "cd /etc/kubernetes; cp -a pki *.conf /root/old; kubeadm certs renew all; mv manifests/* /root/old
        while pgrep -x 'etcd|kube-apiserver|kube-scheduler|kube-controller'; do sleep 0.05; done; mv /root/old/*.yaml manifests
        until kubectl --request-timeout=2s get --raw /readyz; do sleep 0.05; done
        for port in 10257 10259; do until curl -fsk https://127.0.0.1:$port/healthz; do sleep 0.05; done; done";
    vec![
        files("1 file", 1),
        files("1,000 files", 1000),
        Case {
            machine: Some((OLD, json!([]), json!([{ "name": "system-reserved", "value": "cpu=100m" }]))),
            runbook: Some(
                [(set_max_pods, "200"), (reset_max_pods, "110")]
                    .map(|(edit, pods)| format!("{edit}; {}", await_node("capacity.pods", pods))),
            ),
            ..case("a kubelet setting", "w1", ROUNDS, json!({ "kubelet": { "maxPods": 200 } }))
        },
        case("the runtime", "w1", 1, json!({ "runtime": { "kind": "containerd", "oci_runtime": "/usr/bin/crun" } })),
        Case {
            machine: Some(("v1.34.3", json!([]), json!([]))),
            ..case(
                "a worker's minor",
                "w1",
                1,
                json!({ "kubernetes": { "version": "1.34.3", "mirror": "file:///srv/k8s" } }),
            )
        },
        case("the store", "cp1", 1, json!({ "store": { "kind": "etcd" } })),
        Case {
            runbook: Some([renew.into(), "true".into()]),
            ..case("the certificates", "cp1", 1, json!({ "credentials": { "renew": ["control-plane"] } }))
        },
    ]
}

struct Bench<'a> {
    cluster: &'a Cluster,
    api: Api,
    core: Core<'a>,
    serial: usize,
}

impl Bench<'_> {
    /// Each try has a name of its own.
    fn measure(
        &mut self,
        case: &Case,
        interface: &str,
        mut make: impl FnMut(&Self, &Node, &str) -> Duration,
    ) -> Vec<Duration> {
        let (node, mut times, mut undos) = (self.cluster.node(case.node), Vec::new(), Vec::new());
        for _ in 0..case.rounds {
            self.serial += 1;
            let (name, mut change) = (format!("try-{}", self.serial), case.change.clone());
            change["name"] = name.as_str().into();
            node.write("/root/change.json", &change.to_string());
            self.cluster.settle();
            times.push(make(self, node, &name));
            match case.runbook.as_ref().filter(|_| interface == "by hand") {
                Some([_, back]) => drop(node.sh(back)),
                None => undos.push(time_on(node, "quantyctl rollback")),
            }
            self.cluster.kubectl("delete rollouts --all");
        }
        report(&format!("{}, {interface}", case.name), &times);
        undos
    }

    fn roll_out(&self, case: &Case, name: &str) -> Duration {
        let spec =
            json!({ "change": case.change, "nodeSelector": { "kubernetes.io/hostname": case.node }, "soak": "0s" });
        let rollout = json!({ "apiVersion": "quanty.io/v1alpha1", "kind": "Rollout", "metadata": { "name": name }, "spec": spec });
        time(|| {
            self.api.request(Method::POST, ROLLOUTS).json(&rollout).send().unwrap().error_for_status().unwrap();
            eventually("the Rollout ends", || {
                self.api.get(&format!("{ROLLOUTS}/{name}")).is_ok_and(|it| it["status"]["phase"] == "Complete")
            });
        })
    }
}

pub fn run(package: &Path) {
    let cluster = Cluster::up("bench", Shape { version: &OLD[1..], ..Shape::new(1, 1) }, package);
    let [admin, worker] = ["cp1", "w1"].map(|name| cluster.node(name));
    provide(&cluster, &["1.34.3"]);
    admin.sh(&(apply(admin, "minor", &to("1.34.3")) + "; quantyctl commit --yes"));
    deploy(&cluster);
    cluster.on_each(|node| _ = node.sh("mkdir /etc/site /root/{old,new}; for n in {0..999}; do echo old >/etc/site/$n; yes new | head -100 >/root/new/$n; done"));
    let mut bench = Bench { cluster: &cluster, api: Api::new(&cluster, admin), core: Core::new(&cluster), serial: 0 };

    for case in cases() {
        let undos = bench.measure(&case, "quantyctl", |_, node, _| time_on(node, "quantyctl apply /root/change.json"));
        report(&format!("{}, quantyctl rollback", case.name), &undos);
        bench.measure(&case, "HTTP", |_, node, name| {
            let stage =
                format!("curl -fsST /root/change.json --unix-socket /run/quanty/api.sock localhost/v1/changes/{name}");
            time_on(node, &format!("{stage}; curl -fsS -X POST {TOKEN} 'localhost:10280/v1/upgrade?wait=true'"))
        });
        bench.measure(&case, "Rollout", |bench, _, name| bench.roll_out(&case, name));
        if let Some((version, files, flags)) = &case.machine {
            bench.measure(&case, "Cluster API", |bench, _, _| {
                let (desired, mut reply) = (objects(version, files.clone(), flags.clone()), Value::Null);
                let whole = time(|| reply = bench.core.update(&desired, || ()));
                assert_eq!(reply["status"], "Success", "{reply}");
                whole
            });
        }
        if let Some([script, _]) = &case.runbook {
            bench.measure(&case, "by hand", |_, node, _| time_on(node, script));
        }
    }
    cluster.settle();
    report("a worker's minor, by hand", &[time(|| upgrade::runbook(&cluster, worker, "1.34.3"))]);
}
