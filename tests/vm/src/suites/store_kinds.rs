//! Stores other than a stacked etcd, as source and as target.

use quanty_vm::{cluster::Cluster, node::Node, witness::Witness};

use super::{
    runtime::apply,
    store::{API_SERVER, ETCD, ETCDCTL, assert_controllers_follow, assert_served_by},
};

/// Takes QuantyKube's arguments, and runs etcd behind a proxy that has only QuantyKube's calls.
const QUANTYKUBE: &str = r#"#!/bin/bash -e
case $1 in
migrate)
    etcdctl --endpoints "https://$3" --cacert "$5" --cert "$7" --key "$9" snapshot save /var/tmp/migrated.db
    etcdutl snapshot restore /var/tmp/migrated.db --data-dir "${11}" ;;
serve)
    cd "$(dirname "$3")"
    etcd --data-dir "$3" --max-txn-ops 10000 --listen-client-urls unix://etcd:0 --advertise-client-urls unix://etcd:0 \
        --listen-peer-urls unix://peer:0 --experimental-watch-progress-notify-interval 5s &
    exec quanty-vm limited-store --socket etcd:0 "${@:6}" ;;
esac
"#;

pub fn a_store_without_etcds_extras_is_entered_and_left_live(cluster: &Cluster) {
    let node = cluster.node("cp1");
    std::fs::copy("/proc/self/exe", node.file("/usr/local/bin/quanty-vm")).unwrap();
    node.write("/usr/local/bin/quantykube", QUANTYKUBE);
    let (api_server, witness) = (node.sh(API_SERVER), Witness::start(cluster));
    node.run(&apply(node, "limited", "[store]\nkind = 'quantykube'")).is(0, &["an undo takes the live path"]);
    assert_served_by(node, Some("limited"));
    node.sh(&format!("{ETCDCTL}2379 lease list 2>&1 | grep Unimplemented"));
    node.sh("quantyctl rollback");
    assert_served_by(node, None);
    witness.finish().assert_nothing_lost();
    assert_eq!(node.sh(API_SERVER), api_server);
}

fn there_and_back_with_a_restart(cluster: &Cluster, name: &str, change: &str, on_the_new_store: impl FnOnce(&Node)) {
    let node = cluster.node("cp1");
    let command = apply(node, name, change);
    node.run(&format!("quantyctl plan /root/{name}.toml")).is(0, &["restart path"]);
    let version =
        || cluster.kubectl("get namespace default -o jsonpath={.metadata.resourceVersion}").parse::<u64>().unwrap();
    let manifest = "cat /etc/kubernetes/manifests/kube-apiserver.yaml";
    let (before, first, witness) =
        (node.sh(manifest), version(), Witness::at_intervals(cluster, std::time::Duration::from_millis(100)));
    node.run(&command).is(0, &["stopping the API server", "is applied"]);
    let second = version();
    on_the_new_store(node);
    node.sh("quantyctl rollback");
    witness.finish().assert_nothing_lost();
    assert!(first < second && second < version());
    assert_eq!(node.sh(manifest), before);
    assert_controllers_follow(cluster, name);
}

pub fn a_store_that_cannot_keep_revisions_takes_the_restart_path(cluster: &Cluster) {
    let custom = "[store]\nkind = 'custom'\ncommand = ['etcd', '--data-dir={data_dir}', '--listen-peer-urls=http://127.0.0.1:2580', \
        '--listen-client-urls=https://127.0.0.1:{port}', '--advertise-client-urls=https://127.0.0.1:{port}', \
        '--cert-file={cert}', '--key-file={key}', '--trusted-ca-file={ca}', '--client-cert-auth']";
    there_and_back_with_a_restart(cluster, "unseeded", custom, |node| assert_served_by(node, Some("unseeded")));
    assert_served_by(cluster.node("cp1"), None);
}

/// Starts from an etcd that systemd runs, which is external as far as kubeadm and quanty know.
pub fn an_external_store_is_left_and_returned_to(cluster: &Cluster) {
    let node = cluster.node("cp1");
    node.sh(&format!("{}; quantyctl commit --yes", apply(node, "kept", ETCD)));
    let is_in_use = |node: &Node| {
        drop(node.sh(&format!("grep -a etcd-servers=https://127.0.0.1:2679 /proc/$({API_SERVER})/cmdline")))
    };
    node.sh(&format!("{ETCDCTL}2379 put /another-tenant mine"));
    there_and_back_with_a_restart(cluster, "from-tls", &format!("{ETCD}port = 2679"), is_in_use);
    node.sh(&format!("{ETCDCTL}2379 get /another-tenant | grep mine"));

    node.sh(&format!(
        "cd /etc/kubernetes/pki; {ETCDCTL}2379 snapshot save /root/unix.db; etcdutl snapshot restore /root/unix.db --data-dir /var/lib/unix; \
         systemd-run --unit unix -d -p Type=notify etcd --data-dir /var/lib/unix --listen-client-urls unix://store:0 \
             --advertise-client-urls unix://store:0 --listen-peer-urls unix://peer:0; \
         sed -E '/--etcd-(ca|cert|key)file/d; s|--etcd-servers=.*|--etcd-servers=unix:///etc/kubernetes/pki/store:0|' \
             ../manifests/kube-apiserver.yaml >../api.yaml; mv ../api.yaml ../manifests/kube-apiserver.yaml; pkill -9 -x kube-apiserver"
    ));
    node.wait_until(&format!("grep -a unix:// /proc/$({API_SERVER})/cmdline && kubectl get --raw /readyz"));
    there_and_back_with_a_restart(cluster, "from-unix", &format!("{ETCD}port = 2679"), is_in_use);
}
