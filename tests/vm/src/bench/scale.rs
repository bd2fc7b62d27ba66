//! What a Rollout costs the controller for each node. The API server is real, and the nodes are simulated.

use std::{
    path::Path,
    sync::{Mutex, mpsc},
    time::{Duration, Instant},
};

use quanty_vm::{
    api::Api,
    cluster::{Cluster, Shape},
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::suites::fleet::{deploy, roll_out};

const ASSIGNMENTS: &str = "/apis/quanty.io/v1alpha1/namespaces/quanty-system/assignments";
const THREADS: usize = 8;

pub fn run(package: &Path) {
    for nodes in [500, 5000] {
        let cluster = Cluster::up("bench-scale", Shape::new(1, 0), package);
        deploy(&cluster);
        let (admin, api) = (cluster.node("cp1"), Api::new(&cluster, cluster.node("cp1")));
        // It would take nodes that send no heartbeat for dead, and give each a pod of every DaemonSet.
        admin.sh("rm /etc/kubernetes/manifests/kube-{controller-manager,scheduler}.yaml");
        admin.wait_until("! pgrep -f ^kube-controller-manager");
        let process = "/proc/$(pgrep -f '^/usr/bin/quanty-controller run')";
        let counters = || {
            // The controller has the only service account outside kube-system, and a network namespace of its own.
            let calls = r#"kubectl get --raw /metrics | awk '/^apiserver_flowcontrol_dispatched_requests_total.*"service-accounts"/ {print $2}'"#;
            [calls, &format!("awk '/eth0/ {{printf \"%.0f\", $2 + $10}}' {process}/net/dev")]
                .map(|script| admin.sh(script).parse::<f64>().unwrap())
        };
        let (before, began) = (counters(), Instant::now());
        simulate_daemons(&api);
        std::thread::scope(|scope| {
            for first in 0..THREADS {
                let api = &api;
                scope.spawn(move || (first..nodes).step_by(THREADS).for_each(|number| add_node(api, number)));
            }
        });
        let change = json!({ "file": [{ "path": "/etc/site", "content": "x".repeat(1000) }] });
        roll_out(
            &cluster,
            "wide",
            json!({ "change": change, "nodeSelector": { "simulated": "yes" }, "maxUnavailable": "10%", "soak": "0s" }),
        );
        let status = || api.get("/apis/quanty.io/v1alpha1/rollouts/wide").unwrap()["status"].take();
        while status()["phase"] != "Complete" {
            assert!(began.elapsed() < Duration::from_secs(1800), "{}", status());
            std::thread::sleep(Duration::from_secs(1));
        }
        assert_eq!(status()["progress"], format!("{nodes}/{nodes}"));
        let (after, peak) = (counters(), admin.sh(&format!("awk '/VmHWM/ {{print $2 / 1024}}' {process}/status")));
        let [calls, bytes] = [0, 1].map(|at| (after[at] - before[at]) / nodes as f64);
        println!(
            "{nodes} nodes: {:.0?}, a peak of {peak} MiB, and for each node {calls:.2} calls and {bytes:.0} bytes",
            began.elapsed()
        );
    }
}

/// As large as a real one, whose status lists its images.
fn add_node(api: &Api, number: usize) {
    let images: Vec<Value> =
        (0..30).map(|it| json!({ "names": [format!("example.org/app-{it}@sha256:{number:064}")] })).collect();
    let name = format!("node-{number:04}");
    let labels = json!({ "simulated": "yes", "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64" });
    let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }], "images": images });
    let node = json!({ "metadata": { "name": name, "labels": labels }, "status": status });
    api.request(Method::POST, "/api/v1/nodes").json(&node).send().unwrap().error_for_status().unwrap();
}

/// Answers each order as a daemon would, with the same writes. It ends with the cluster.
fn simulate_daemons(api: &Api) {
    let (send, receive) = mpsc::channel::<Value>();
    let (receive, watcher) = (std::sync::Arc::new(Mutex::new(receive)), api.clone());
    std::thread::spawn(move || {
        let mut seen = std::collections::BTreeSet::new();
        while let Ok(events) = watcher.watch(&format!("{ASSIGNMENTS}?fieldSelector=metadata.name!%3Dcp1"), "") {
            let is_new = |it: &Value| {
                it["spec"]["order"].is_object()
                    && seen.insert(format!("{} {}", it["metadata"]["name"], it["metadata"]["generation"]))
            };
            events.map(|mut event| event["object"].take()).filter(is_new).for_each(|it| send.send(it).unwrap());
        }
    });
    for _ in 0..THREADS {
        let (api, receive) = (api.clone(), receive.clone());
        std::thread::spawn(move || {
            let next = || receive.lock().unwrap().recv();
            while let Ok(assignment) = next() {
                let (metadata, order) = (&assignment["metadata"], &assignment["spec"]["order"]);
                let states: &[&str] = if order["action"] == "Apply" { &["applying", "applied"] } else { &["staged"] };
                for state in states {
                    let status = json!({
                        "observedGeneration": metadata["generation"], "version": "simulated", "busy": *state == "applying",
                        "reports": [{ "job": order["job"], "turn": order["turn"], "state": state }],
                    });
                    let request = api.request(
                        Method::PATCH,
                        &format!("{ASSIGNMENTS}/{}/status", metadata["name"].as_str().unwrap()),
                    );
                    let _ = request
                        .header("content-type", "application/merge-patch+json")
                        .json(&json!({ "status": status }))
                        .send();
                }
            }
        });
    }
}
