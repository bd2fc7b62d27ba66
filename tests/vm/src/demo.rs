//! Swaps a worker's runtime over HTTP, breaks the node, and repairs it.

use std::path::Path;

use quanty_vm::{
    cluster::{Cluster, Shape},
    node::Node,
};

use crate::suites::runtime::{CRUN, RUNS_PODS_WITH};

fn say(text: &str) {
    println!("\n== {text}");
}

fn show(node: &Node, command: &str) {
    println!("{}# {command}", node.name);
    let status = node
        .exec()
        .args(["timeout", "400", "bash", "-eo", "pipefail", "-c", command])
        .stdin(std::process::Stdio::null())
        .status();
    assert!(status.unwrap().success(), "{command} failed");
}

pub fn run(package: &Path) {
    say("Booting a kubeadm cluster of three nodes, with quanty from its package and 20 pods under a disruption budget");
    let cluster = Cluster::up("demo", Shape::new(1, 2), package);
    cluster.run_workload();
    let (control_plane, worker) = (cluster.node("cp1"), cluster.node("w1"));
    show(worker, "quantyctl inspect");

    say("Staging a change, which disturbs nothing");
    worker.write("/root/crun.toml", CRUN);
    show(worker, "cat /root/crun.toml");
    show(worker, "quantyctl stage /root/crun.toml");

    say("Whoever holds the token decides when");
    let curl = r#"curl -sS --fail-with-body -H "Authorization: Bearer $(cat /etc/quanty/token)""#;
    show(worker, &format!("{curl} localhost:10280/v1/status | jq .upgrade"));
    show(worker, &format!("{curl} -X POST 'localhost:10280/v1/upgrade?wait=true' | jq '{{name, state}}'"));
    show(worker, "quantyctl inspect");
    assert_eq!(worker.sh(RUNS_PODS_WITH), "crun");
    cluster.run_workload();

    say("Breaking the node: no network, a frozen quantyd, and a dead runtime whose containers run on");
    worker.unplug();
    show(worker, "systemctl kill --signal=STOP quanty");
    show(worker, "echo broken >/opt/quanty/runtime-crun/config.toml");
    show(worker, "systemctl kill --kill-whom=main --signal=KILL quanty-runtime-crun");

    say("Repairing it");
    show(worker, "quantyctl rollback");

    say("With the network back, quanty lifts any cordon of its own, and the pods return");
    worker.plug();
    worker.wait_until("quantyctl status --json | jq -e '.changes[0].uncordon_pending | not'");
    worker.wait_until("test $(pgrep -c httpd) -gt 0");
    cluster.settle();
    assert_eq!(worker.sh(RUNS_PODS_WITH), "runc");
    show(worker, "quantyctl inspect");
    show(control_plane, "kubectl get nodes,deployments");
}
