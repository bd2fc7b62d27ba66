//! Kubernetes upgrades.

use quanty_vm::{
    cluster::{Cluster, provide_kubernetes},
    eventually,
    node::Node,
    witness::Witness,
};

use super::{
    local_edits::{add_audit_and_encryption, assert_audit_and_encryption_work},
    runtime::{apply, state},
    store::assert_controllers_follow,
    store_crashes::pause_at,
};

pub const LATER: [&str; 3] = ["1.32.3", "1.33.4", "1.34.3"];

/// Gives each node a mirror in the official layout, and the images that it would pull.
pub fn provide(cluster: &Cluster, versions: &[&str]) {
    versions.iter().for_each(|version| provide_kubernetes(version));
    cluster.on_each(|node| {
        let parts = if node.is_control_plane() { "kube-*" } else { "kube-proxy" };
        node.sh(&format!(
            "for version in {}; do dir=/srv/k8s/v$version/bin/linux/$(dpkg --print-architecture); test -d $dir && continue; mkdir -p $dir
                for name in kubeadm kubectl kubelet; do
                    ln -s /vm/kubernetes/$version/bin/$name $dir; sha256sum <$dir/$name | cut -c-64 >$dir/$name.sha256
                done
                for image in /vm/kubernetes/$version/images/{parts}.tar; do ctr -n k8s.io images import $image; done
            done",
            versions.join(" ")
        ));
    });
}

pub fn to(version: &str) -> String {
    format!("[kubernetes]\nversion = '{version}'\nmirror = 'file:///srv/k8s'\n")
}

#[track_caller]
pub fn assert_at(cluster: &Cluster, node: &Node, version: &str) {
    assert_eq!(node.sh("kubeadm version -o short"), format!("v{version}"));
    let reported =
        format!("kubectl get node {} -o jsonpath={{.status.nodeInfo.kubeletVersion}} | grep -x v{version}", node.name);
    cluster.node("cp1").wait_until(&reported);
    assert!(!cluster.is_cordoned(node));
    if node.is_control_plane() {
        assert_eq!(
            node.json("kubectl -s https://$(hostname):6443 get --raw /version")["gitVersion"],
            format!("v{version}")
        );
        node.sh(&format!(
            "kubectl -n kube-system get configmap kubeadm-config -o yaml | grep 'kubernetesVersion: v{version}'"
        ));
    }
}

pub fn a_single_node_takes_a_minor_and_returns(cluster: &Cluster) {
    let node = cluster.node("cp1");
    provide(cluster, &LATER[..1]);
    add_audit_and_encryption(node);
    node.sh(&apply(node, "minor", &to("1.32.3")));
    assert_at(cluster, node, "1.32.3");
    assert_audit_and_encryption_work(node);
    node.run("quantyctl rollback").is(2, &["--accept-data-loss"]);
    let snapshot = "/var/lib/quanty/changes/minor/saved/store.snapshot";
    node.sh(&format!("cp {snapshot} /root/snapshot; truncate -s 0 {snapshot}"));
    node.run("quantyctl rollback --accept-data-loss").is(2, &["store.snapshot is damaged"]);
    node.sh(&format!("cp /root/snapshot {snapshot}"));
    node.sh("quantyctl rollback --accept-data-loss");
    assert_at(cluster, node, "1.31.4");
}

pub fn a_control_plane_walks_and_a_worker_jumps(cluster: &Cluster) {
    let (control_plane, worker) = (cluster.node("cp1"), cluster.node("w1"));
    provide(cluster, &LATER);
    cluster.kubectl("create deployment app --replicas 2 --image registry.k8s.io/pause:3.10");
    worker.run(&apply(worker, "early", &to("1.32.3"))).is(2, &["would break skew with the API server"]);
    control_plane.sh("cp -a /srv/k8s /srv/bad; cd /srv/bad/v1.32.3/bin/linux/*; printf %064d 0 >kubeadm.sha256");
    control_plane
        .run(&apply(control_plane, "bad", &to("1.32.3").replace("srv/k8s", "srv/bad")))
        .is(2, &["gave content with SHA-256"]);
    control_plane.sh(&apply(control_plane, "tuned", "kubelet.maxPods = 77"));

    let command = apply(control_plane, "up", &to("v1.34.3"));
    control_plane.run("quantyctl plan /root/up.toml").is(0, &["again for v1.33.4 and v1.34.3", "--accept-data-loss"]);
    let witness = Witness::at_intervals(cluster, std::time::Duration::from_millis(200));
    control_plane.run(&command).is(0, &["up-1.32.3: applying", "up-1.33.4: applying", "up is applied"]);
    witness.finish().assert_nothing_lost();
    assert_at(cluster, control_plane, "1.34.3");
    assert_eq!(cluster.kubectl("get node cp1 -o jsonpath={.status.capacity.pods}"), "77");
    assert!(cluster.kubectl("get daemonset -n kube-system kube-proxy -o wide").contains("v1.34.3"));
    control_plane.run(&apply(control_plane, "down", &to("1.31.4"))).is(2, &["v1.31.4 is below v1.34.3"]);

    cluster.settle();
    worker.run(&apply(worker, "up", &to("1.34.3"))).is(0, &["pods evicted", "up is applied"]);
    assert_at(cluster, worker, "1.34.3");
    control_plane.run("quantyctl rollback --accept-data-loss").is(2, &["would break skew with the kubelet of w1"]);
    worker.run(&apply(worker, "down", &to("1.31.4"))).is(2, &["only a rollback goes down"]);
    worker.sh("quantyctl rollback");
    assert_at(cluster, worker, "1.31.4");
    worker.sh("mount --bind /usr /usr; mount -o remount,bind,ro /usr");
    worker.run("quantyctl retry up").is(0, &["/opt/quanty/bin/kubelet shadows /usr/bin/kubelet"]);
    assert_eq!(worker.sh("/proc/$(pgrep -x kubelet)/exe --version"), "Kubernetes v1.34.3");
    worker.sh("quantyctl rollback; test ! -e /opt/quanty");
    assert_at(cluster, worker, "1.31.4");
    cluster.settle();

    cluster.kubectl("create configmap too-late");
    control_plane.run("quantyctl rollback").is(2, &["v1.34.3 has served", "--accept-data-loss"]);
    control_plane.run("quantyctl rollback --accept-data-loss").is(0, &["up is rolled-back", "objects were put back"]);
    assert_at(cluster, control_plane, "1.33.4");
    assert!(!control_plane.holds("kubectl get configmap too-late"));
    assert_controllers_follow(cluster, "after-restore");
    cluster.settle();
}

pub fn a_single_node_is_killed_in_its_hops_and_gets_there(cluster: &Cluster) {
    let node = cluster.node("cp1");
    provide(cluster, &LATER);
    cluster.kubectl("taint node cp1 node-role.kubernetes.io/control-plane-");
    cluster.kubectl("create deployment app --replicas 2 --image registry.k8s.io/pause:3.10");
    let check = "[[check]]\ncommand = ['sh', '-c', '! rm /root/fail']";
    let command = apply(node, "up", &(to("1.34.3") + check));
    node.run(&format!("touch /root/fail; {command}")).is(1, &["up is rolled-back", "up-1.32.3 is rolled-back"]);
    node.run("quantyctl upgrade").is(2, &["quantyctl retry up"]);
    assert_at(cluster, node, "1.31.4");

    for (point, reboots, ends_at) in [
        ("write /etc/kubernetes/manifests/kube-scheduler.yaml", false, "1.31.4"),
        ("start kubelet.service", true, "1.31.4"),
        ("restart kubelet.service", true, "1.31.4"),
        ("have kubeadm record v1.33.4", false, "1.32.3"),
    ] {
        cluster.settle();
        let running = pause_at(node, point, "quantyctl retry up").unwrap();
        if reboots {
            node.reboot()
        } else {
            drop(node.sh("systemctl kill -s KILL quanty"))
        }
        running.wait();
        eventually("the hop is undone", || {
            node.holds("quantyctl status --json | jq -e 'all(.changes[]; .state | test(\"ing\") | not)'")
        });
        assert_at(cluster, node, ends_at);
        assert_eq!(state(node, "up"), "rolled-back");
        println!("killed at \"{point}\": back at {ends_at}");
    }
    cluster.settle();
    node.run("quantyctl retry up").is(0, &["up is applied"]);
    assert_at(cluster, node, "1.34.3");

    // The new kubelet is broken, so nothing runs after a reboot.
    node.sh("cp /usr/bin/false /usr/bin/kubelet.new; mv /usr/bin/kubelet{.new,}");
    node.reboot();
    node.run("quantyctl rollback --accept-data-loss").is(0, &["up is rolled-back"]);
    assert_at(cluster, node, "1.33.4");
    cluster.settle();
}

pub fn three_control_planes_take_a_minor_in_turn(cluster: &Cluster) {
    provide(cluster, &LATER[..2]);
    let first = cluster.node("cp1");
    first.run(&apply(first, "far", &to("1.33.4"))).is(2, &["would break skew with the API server of cp"]);
    for (name, command) in
        [("cp1", ""), ("cp1", "quantyctl rollback"), ("cp1", "quantyctl retry up"), ("cp2", ""), ("cp3", "")]
    {
        let node = cluster.node(name);
        node.sh(&if command.is_empty() { apply(node, "up", &to("1.32.3")) } else { command.into() });
        assert_at(cluster, node, if command.contains("rollback") { "1.31.4" } else { "1.32.3" });
        cluster.settle();
    }
    assert!(cluster.kubectl("get daemonset -n kube-system kube-proxy -o wide").contains("v1.32.3"));
    cluster.on_each(|node| _ = node.sh("etcdutl snapshot status /var/lib/quanty/changes/up/saved/etcd-snapshot.db"));
    first.run("quantyctl rollback --accept-data-loss").is(2, &["cannot do here"]);
}
