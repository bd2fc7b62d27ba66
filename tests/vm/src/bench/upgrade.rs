//! Kubernetes upgrades: one hop of a control plane, and three minors of a whole cluster.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use quanty_vm::{
    cluster::{Cluster, Shape},
    node::Node,
    witness::Witness,
};

use super::report;
use crate::suites::{
    fleet::{await_end, deploy, roll_out, to_newest},
    runtime::apply,
    versions::{LATER, assert_at, provide, to},
};

pub fn run(package: &Path) {
    let quanty = |cluster: &Cluster, version: &str| {
        drop(cluster.node("cp1").sh(&apply(cluster.node("cp1"), version, &to(version))))
    };
    let by_hand = |cluster: &Cluster, version: &str| runbook(cluster, cluster.node("cp1"), version);
    let [by_hand, with_quanty] =
        [("runbook", by_hand as fn(&Cluster, &str)), ("quantyctl apply", quanty)].map(|(name, hop)| {
            let cluster = Cluster::up("bench", Shape { version: "1.31.4", ..Shape::new(1, 1) }, package);
            provide(&cluster, &LATER);
            let [mut totals, mut gaps, mut away] = [const { Vec::new() }; 3];
            for version in LATER {
                cluster.settle();
                let (witness, began) = (Witness::at_intervals(&cluster, Duration::from_millis(200)), Instant::now());
                hop(&cluster, version);
                totals.push(began.elapsed());
                cluster.settle();
                let testimony = witness.finish();
                testimony.assert_nothing_lost();
                gaps.push(testimony.longest_gap);
                away.push(testimony.time_away);
            }
            [("whole hop", totals), ("longest gap", gaps), ("all gaps over 2 s", away)]
                .map(|(what, rounds)| report(&format!("{name}, {what}"), &rounds))
        });
    let [hop, gap, away] = [0, 1, 2].map(|at| by_hand[at] / with_quanty[at]);
    println!("the hop is {hop:.1} times faster, the longest gap {gap:.1} times shorter, and all gaps {away:.1} times");
}

pub fn rollout(package: &Path) {
    let by_hand = |cluster: &Cluster| {
        LATER.iter().for_each(|version| cluster.nodes.iter().for_each(|node| runbook(cluster, node, version)));
    };
    let with_quanty = |cluster: &Cluster| {
        roll_out(cluster, "newest", to_newest());
        await_end(cluster, "newest");
    };
    let [with_quanty, by_hand] =
        [("one Rollout", with_quanty as fn(&Cluster)), ("runbook", by_hand)].map(|(name, upgrade)| {
            let cluster = Cluster::up("bench-rollout", Shape { version: "1.31.4", ..Shape::new(1, 2) }, package);
            provide(&cluster, &LATER);
            if name != "runbook" {
                deploy(&cluster);
            }
            cluster.run_workload();
            let began = Instant::now();
            upgrade(&cluster);
            let seconds = report(name, &[began.elapsed()]);
            cluster.nodes.iter().for_each(|node| assert_at(&cluster, node, LATER[2]));
            seconds
        });
    println!("the Rollout is {:.1} times faster", by_hand / with_quanty);
}

/// The steps of Kubernetes' documentation, with no idle waits.
pub fn runbook(cluster: &Cluster, node: &Node, version: &str) {
    let (admin, name, release) = (cluster.node("cp1"), &node.name, format!("/vm/kubernetes/{version}/bin"));
    let verb =
        if name == "cp1" { format!("apply v{version} --yes --skip-phases addon/coredns") } else { "node".into() };
    node.sh(&format!("install {release}/kubeadm /usr/bin; kubeadm upgrade {verb} --ignore-preflight-errors all"));
    admin.wait_until(&format!("kubectl drain {name} --ignore-daemonsets --delete-emptydir-data"));
    node.sh(&format!("install {release}/kubelet /usr/bin; systemctl restart kubelet"));
    for command in [
        format!("wait node/{name} --for=jsonpath={{.status.nodeInfo.kubeletVersion}}=v{version} --timeout 120s"),
        format!("wait node/{name} --for=condition=Ready --timeout 120s"),
        format!("wait pods -n kube-system --field-selector spec.nodeName={name} --for=condition=Ready --timeout 5s"),
        format!("uncordon {name}"),
    ] {
        admin.wait_until(&format!("kubectl {command}"));
    }
}
