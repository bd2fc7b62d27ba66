//! Swapping the store behind the API server.

use std::time::{Duration, Instant};

use quanty_vm::{
    KUBERNETES,
    cluster::{Cluster, provide_kubernetes},
    eventually,
    node::Node,
    witness::Witness,
};

use super::runtime::{apply, state};

pub const ETCD: &str = "[store]\nkind = 'etcd'\n";
/// Followed by a port, and a command.
pub const ETCDCTL: &str = "etcdctl --cacert /etc/kubernetes/pki/etcd/ca.crt --cert /etc/kubernetes/pki/etcd/server.crt \
    --key /etc/kubernetes/pki/etcd/server.key --endpoints https://127.0.0.1:";
pub const API_SERVER: &str = "pgrep -x kube-apiserver";

/// Exactly one store serves this node: the named change's, or else kubeadm's static pod, with nothing of quanty left.
#[track_caller]
pub fn assert_served_by(node: &Node, new_store: Option<&str>) {
    node.wait_until("kubectl --request-timeout=3s -s https://$(hostname):6443 get --raw /readyz");
    assert!(!node.sh(&format!("ps -o stat= $({API_SERVER})")).starts_with('T'), "the API server is frozen");
    let stores = node.sh("systemctl list-units --state=active --plain --no-legend 'quanty-store-*.service' | cut -d' ' -f1 | grep -vE 'standby|follower|proxy' || true");
    assert_eq!(
        stores,
        new_store.map(|name| format!("quanty-store-{name}.service")).unwrap_or_default(),
        "on {}",
        node.name
    );
    let is_static = node.holds("cat /proc/$(pgrep -xd/cgroup' /proc/' etcd)/cgroup | grep -q kubepods");
    assert_eq!(is_static, new_store.is_none(), "whether etcd's static pod runs on {}", node.name);
    assert_eq!(node.holds("test -e /etc/kubernetes/manifests/etcd.yaml"), is_static);
    assert_eq!(node.holds("iptables -t nat -S QUANTY-STORE"), !is_static);
    assert_eq!(node.sh("ls -A /etc/kubernetes/manifests | grep quanty || true"), "");
    let kubeadm = node.sh("kubectl -s https://$(hostname):6443 get configmap -n kube-system kubeadm-config -o jsonpath={.data.ClusterConfiguration}");
    assert_eq!(kubeadm.contains("external:"), !is_static, "{kubeadm}");
    if is_static {
        assert!(kubeadm.contains(&format!("dataDir: {}\n", data_dir(node))), "{kubeadm}");
        assert_eq!(node.sh("find /etc/systemd /opt /var/lib -maxdepth 3 -name '*quanty-store*' -not -name '*.lost-*' -o -path '/opt/quanty/store-*' -o -path /opt/quanty -empty"), "");
    }
}

/// Where the static pod keeps its data.
pub fn data_dir(node: &Node) -> String {
    node.sh("sed -n 's/.*--data-dir=//p' /etc/kubernetes/manifests/etcd.yaml")
}

fn checksums(node: &Node, directory: &str) -> String {
    node.sh(&format!("find {directory} -type f | sort | xargs sha256sum"))
}

/// Those of objects that nothing changes by itself.
fn resource_versions(cluster: &Cluster) -> String {
    cluster.kubectl("get clusterroles,roles,serviceaccounts,services,namespaces,apiservices -A -o custom-columns=:.metadata.uid,:.metadata.resourceVersion")
}

/// A Service gets its endpoints from a controller, and its rules from kube-proxy. Both have been watching all along.
#[track_caller]
pub fn assert_controllers_follow(cluster: &Cluster, name: &str) {
    let node = cluster.node("cp1");
    node.wait_until(&format!("kubectl create service clusterip {name} --tcp=80"));
    node.wait_until(&format!(
        "kubectl get endpointslices -o name | grep {name}- && iptables-save | grep default/{name}"
    ));
    cluster.kubectl(&format!("delete service {name}"));
}

pub fn swap_undo_and_swap_again_go_unnoticed(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let (api_server, versions, original) = (node.sh(API_SERVER), resource_versions(cluster), data_dir(node));
    let command = apply(node, "next", ETCD);
    node.run("quantyctl plan /root/next.toml").is(0, &["live path", "+ExecStart=/usr/bin/etcd"]);
    let witness = Witness::start(cluster);
    node.run(&command).is(0, &["next is applied", "an undo takes the live path"]);
    let untouched = checksums(node, &original);
    assert_served_by(node, Some("next"));
    assert_controllers_follow(cluster, "after-swap");

    cluster.kubectl("create configmap made-on-the-new-store");
    node.run("quantyctl rollback").is(0, &["next is rolled-back", "is as it was at the swap"]);
    assert_served_by(node, None);
    cluster.kubectl("delete configmap made-on-the-new-store");
    assert_controllers_follow(cluster, "after-undo");

    node.run("quantyctl retry next").is(0, &["next is applied"]);
    assert_served_by(node, Some("next"));
    node.sh("quantyctl rollback");
    witness.finish().assert_nothing_noticed();
    assert_eq!(node.sh(API_SERVER), api_server);
    assert_eq!(resource_versions(cluster), versions);
    assert_eq!(checksums(node, &original), untouched);
}

fn destroy_new_store(node: &Node, name: &str) {
    // Frozen first, so that it cannot write again what is being removed.
    node.sh(&format!("systemctl kill -s STOP quanty-store-{name}; rm -r /var/lib/quanty-store-{name}/*; systemctl kill -s KILL quanty-store-{name}"));
}

fn lose_the_new_store(cluster: &Cluster, name: &str) {
    let node = cluster.node("cp1");
    let original = data_dir(node);
    node.sh(&apply(node, name, ETCD));
    cluster.on_each(|node| eventually("it is applied", || state(node, name) == "applied"));
    let (untouched, witness) = (checksums(node, &original), Witness::start(cluster));
    std::thread::sleep(Duration::from_secs(3));
    let destroyed = Instant::now();
    cluster.on_each(|node| destroy_new_store(node, name));

    node.run("quantyctl rollback")
        .is(2, &["cannot give its last writes", "has every write up to revision", "--accept-data-loss"]);
    assert!(!node.holds(&format!("{ETCDCTL}2579 --command-timeout=1s get x")), "it has come back empty");
    node.run("quantyctl commit --yes").is(2, &["the only copies"]);
    assert_eq!(state(node, name), "applied");
    let with_token = r#"curl -s -X POST -H "Authorization: Bearer $(cat /etc/quanty/token)" localhost:10280/v1/rollback?accept_data_loss=true"#;
    assert_eq!(node.json(with_token)["status"], 403);
    node.run("quantyctl rollback --accept-data-loss").is(0, &["is rolled-back"]);
    cluster.on_each(|node| eventually("it is undone", || state(node, name) == "rolled-back"));
    cluster.on_each(|node| assert_served_by(node, None));
    let testimony = witness.finish();
    assert!(
        testimony.lost.iter().all(|at| destroyed.saturating_duration_since(*at) < Duration::from_secs(1)),
        "{testimony:?}"
    );
    assert_eq!((testimony.backwards, testimony.missed), (0, 0));
    println!("{name}: {} of {} acknowledged writes were lost", testimony.lost.len(), testimony.acknowledged.0.len());
    assert_controllers_follow(cluster, "after-loss");
    assert_eq!(checksums(node, &original), untouched);
}

pub fn a_destroyed_store_is_left_only_when_the_loss_is_accepted(cluster: &Cluster) {
    lose_the_new_store(cluster, "doomed");
}

/// Leaves the cluster on the new store, so it comes last.
pub fn commit_asks_before_it_deletes_the_old_data(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let original = data_dir(node);
    node.sh(&apply(node, "kept", ETCD));
    node.run("quantyctl commit").is(2, &[&format!("the old store's data in {original}"), "--yes"]);
    node.run("echo n | script -qec 'quantyctl commit' /dev/null").is(2, &["Commit? [y/N]"]);
    node.sh(&format!("test -d {original}/member"));
    node.run("echo y | script -qec 'quantyctl commit' /dev/null").is(0, &["committed"]);
    node.sh(&format!("test ! -e {original}; test $(pgrep -cx etcd) = 1"));
    assert_served_by(node, Some("kept"));

    // Reloading a firewall flushes the NAT table, and then the API server gets there through the proxy.
    node.sh("iptables -t nat -F QUANTY-STORE; systemctl restart quanty-store-kept");
    assert_controllers_follow(cluster, "after-flush");
}

pub fn a_reboot_and_a_kubeadm_upgrade_stay_on_the_new_store(cluster: &Cluster) {
    let node = cluster.node("cp1");
    provide_kubernetes(KUBERNETES);
    node.sh(&apply(node, "next", ETCD));
    cluster.kubectl("create configmap before-reboot");
    node.reboot();
    assert_served_by(node, Some("next"));
    node.sh(&format!(
        "for image in /vm/kubernetes/{KUBERNETES}/images/*.tar; do ctr -n k8s.io images import $image; done; \
         install /vm/kubernetes/{KUBERNETES}/bin/kubeadm /usr/bin"
    ));
    cluster.settle();
    node.sh(&format!(
        "kubeadm upgrade apply v{KUBERNETES} --yes --skip-phases addon/coredns --ignore-preflight-errors all"
    ));
    assert!(cluster.kubectl("get --raw /version").contains(KUBERNETES));
    assert_served_by(node, Some("next"));
    cluster.kubectl("create configmap after-upgrade");
    node.sh(&format!("{ETCDCTL}2579 get --keys-only /registry/configmaps/default/after-upgrade | grep after-upgrade"));

    node.sh("quantyctl rollback");
    assert_served_by(node, None);
    cluster.kubectl("get configmap before-reboot after-upgrade");
}

pub fn await_everywhere(cluster: &Cluster, name: &str, wanted: &str) {
    cluster.on_each(|node| eventually(&format!("{name} is {wanted} on {}", node.name), || state(node, name) == wanted));
    cluster.on_each(|node| assert_served_by(node, (wanted == "applied").then_some(name)));
}

pub fn three_control_planes_move_together(cluster: &Cluster) {
    let api_servers = || cluster.nodes.iter().map(|node| node.sh(API_SERVER)).collect::<Vec<_>>();
    let (before, versions, witness) =
        (api_servers(), resource_versions(cluster), Witness::at_intervals(cluster, Duration::from_millis(100)));
    let first = cluster.node("cp2");
    first.run(&apply(first, "together", ETCD)).is(0, &["together is applied"]);
    await_everywhere(cluster, "together", "applied");
    cluster.node("cp3").run("quantyctl rollback").is(0, &["together is rolled-back"]);
    await_everywhere(cluster, "together", "rolled-back");

    // One Change, staged and started on each.
    cluster.on_each(|node| drop(node.sh(&apply(node, "each", ETCD).replace("apply", "stage"))));
    cluster.on_each(|node| drop(node.run("quantyctl upgrade").is(0, &["each is applied"])));
    await_everywhere(cluster, "each", "applied");
    cluster.on_each(|node| drop(node.run("quantyctl rollback").is(0, &["each is rolled-back"])));
    await_everywhere(cluster, "each", "rolled-back");
    witness.finish().assert_nothing_noticed();
    assert_eq!((api_servers(), resource_versions(cluster)), (before, versions));
}

pub fn three_control_planes_refuse_without_one(cluster: &Cluster) {
    let (first, absent) = (cluster.node("cp1"), cluster.node("cp3"));
    let command = apply(first, "partial", ETCD);
    absent.unplug();
    first.wait_until(&format!("{ETCDCTL}2379 --command-timeout=1s get x"));
    first.run(&command).is(2, &["cp3 is unreachable"]);
    absent.plug();
    await_calm(cluster);

    let (stop, start) = ("systemctl stop quanty.socket quanty-http.socket quanty.service", "systemctl start quanty");
    absent.sh(stop);
    first.run(&command).is(2, &["quanty on cp3 does not answer"]);
    absent.sh(start);
    cluster.on_each(|node| assert_served_by(node, None));

    first.sh(&command);
    await_everywhere(cluster, "partial", "applied");
    absent.sh(stop);
    first.run("quantyctl rollback").is(2, &["quanty on cp3 does not answer"]);
    absent.sh(start);
    await_everywhere(cluster, "partial", "applied");
    first.sh("quantyctl rollback");
    await_everywhere(cluster, "partial", "rolled-back");
}

/// Waits until no change is in flight, and every API server is ready.
pub fn await_calm(cluster: &Cluster) {
    cluster.on_each(|node| {
        node.wait_until(
            "quantyctl status --json | jq -e 'all(.changes[]; .state != \"applying\" and .state != \"rolling-back\")'",
        );
        node.wait_until("kubectl --request-timeout=3s -s https://$(hostname):6443 get --raw /readyz");
    });
}

pub fn three_control_planes_survive_the_loss_of_the_new_store(cluster: &Cluster) {
    lose_the_new_store(cluster, "all-doomed");
}
