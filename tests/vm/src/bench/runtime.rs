//! How long a worker is cordoned for a runtime swap, as a watch on its Node sees it.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use quanty_vm::{
    KUBERNETES, WORKLOAD,
    api::Api,
    cluster::{Cluster, Shape},
    eventually,
};

use super::{ROUNDS, report, time};
use crate::suites::runtime::{CRUN, apply};

pub fn run(package: &Path) {
    let [mut swaps, mut totals, mut undos, mut runbooks] = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        // The runbook has no way back, so each round takes a new cluster.
        let cluster = Cluster::up("bench", Shape::new(1, 2), package);
        let node = cluster.node("w1");
        swaps.push(cordon_during(&cluster, || {
            let began = Instant::now();
            node.sh(&apply(node, "crun", CRUN));
            totals.push(began.elapsed());
        }));
        undos.push(cordon_during(&cluster, || drop(node.sh("quantyctl rollback"))));
        runbooks.push(cordon_during(&cluster, || runbook(&cluster)));
    }
    let runbook = report("runbook, cordon to uncordon", &runbooks);
    let swap = report("quantyctl apply, cordon to uncordon", &swaps);
    let undo = report("quantyctl rollback, cordon to uncordon", &undos);
    report("quantyctl apply, whole command", &totals);
    println!("swap {:.1} times faster, undo {:.1} times faster", runbook / swap, runbook / undo);
}

/// Other numbers of pods, budgets and grace periods, once each. All the pods are on the node that moves.
pub fn other_drains(package: &Path) {
    let deaf = |manifest: String| {
        manifest
            .replace("trap exit TERM; ", "")
            .replace("      containers:", "      terminationGracePeriodSeconds: 3\n      containers:")
    };
    let workload = |pods: usize, budget: &str| {
        WORKLOAD
            .replace("replicas: 20", &format!("replicas: {pods}"))
            .replace("maxUnavailable: 2", &format!("maxUnavailable: {budget}"))
    };
    for (name, manifest) in [
        ("10 pods, one at a time, killed after 3 s", deaf(workload(10, "1"))),
        ("10 pods, all at once", workload(10, "100%")),
        ("100 pods, a tenth at a time", workload(100, "10%")),
    ] {
        let cluster = Cluster::up("bench", Shape::new(1, 2), package);
        let (node, swap) = (cluster.node("w1"), apply(cluster.node("w1"), "crun", CRUN));
        let measure = |how: &str, work: &dyn Fn()| {
            cluster.kubectl("cordon w2");
            let start = || {
                cluster.apply(&manifest);
                cluster.kubectl("wait deployment/web --for=jsonpath={.status.readyReplicas}=$(kubectl get deployment web -o jsonpath={.spec.replicas}) --timeout 300s");
            };
            // No drain can be quicker than the start of the pods that replace its own.
            report(&format!("{name}, only starting them"), &[time(start)]);
            cluster.kubectl("uncordon w2");
            let before = processor_ticks();
            let seconds = report(&format!("{name}, {how}"), &[cordon(&cluster, work)]);
            let [idle, all] = [0, 1].map(|at| processor_ticks()[at] - before[at]);
            println!("  the processors were {:.0}% busy", 100.0 * (1.0 - idle / all));
            cluster.kubectl("delete deployment web");
            cluster.settle();
            seconds
        };
        let with_quanty = measure("quantyctl apply", &|| drop(node.sh(&swap)));
        node.sh("quantyctl rollback");
        println!("{:.1} times faster", measure("runbook", &|| runbook(&cluster)) / with_quanty);
    }
}

/// Those that were idle, and all of them.
fn processor_ticks() -> [f64; 2] {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|it| it.parse().unwrap()).collect();
    [ticks[3] + ticks[4], ticks.iter().sum()]
}

fn cordon_during(cluster: &Cluster, work: impl FnOnce()) -> Duration {
    eventually("w1 has half of the pods", || {
        cluster.run_workload();
        cluster.pods_on(cluster.node("w1"), "app=web") == 10
    });
    cordon(cluster, work)
}

fn cordon(cluster: &Cluster, work: impl FnOnce()) -> Duration {
    let recording = Api::new(cluster, cluster.node("cp1")).record("/api/v1/nodes?fieldSelector=metadata.name%3Dw1");
    work();
    eventually("the watch sees the cordon end", || recording.cordon().is_some());
    recording.cordon().unwrap()
}

/// The steps of Kubernetes' documentation with no idle waits, and a test pod.
fn runbook(cluster: &Cluster) {
    cluster.kubectl("drain w1 --ignore-daemonsets --delete-emptydir-data");
    cluster.node("w1").sh(&format!(
        r#"socket=/run/containerd-next/containerd.sock
        systemctl stop kubelet
        ctr -n k8s.io tasks ls -q | xargs -r -n1 ctr -n k8s.io tasks kill -s KILL || true
        systemctl stop containerd
        sed 's|SystemdCgroup = true|&\n  BinaryName = "crun"|' /etc/containerd/config.toml >/etc/containerd/next.toml
        systemd-run --quiet --unit containerd-next -p Type=notify -p Delegate=yes -p KillMode=process \
            containerd --config /etc/containerd/next.toml --root /var/lib/containerd-next \
            --state /run/containerd-next --address $socket
        for image in /vm/images/{{pause,busybox}}.tar /vm/kubernetes/{KUBERNETES}/images/kube-proxy.tar; do
            ctr --address $socket -n k8s.io images import "$image"
        done
        echo "KUBELET_EXTRA_ARGS=--container-runtime-endpoint=unix://$socket" >/etc/default/kubelet
        systemctl start kubelet"#
    ));
    cluster.kubectl(r#"run proof --image localhost/busybox:1 --image-pull-policy Never --restart Never --overrides '{"spec": {"nodeName": "w1"}}' --command -- true"#);
    cluster.kubectl("wait --for=jsonpath='{.status.phase}'=Succeeded pod/proof --timeout 120s");
    cluster.kubectl("delete pod proof");
    cluster.kubectl("wait --for=condition=Ready node/w1 --timeout 120s");
    cluster.kubectl("uncordon w1");
}
