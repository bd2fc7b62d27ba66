//! Changes that leave running containers alone.

use std::time::Instant;

use quanty_vm::{cluster::Cluster, eventually, node::Node};

use super::runtime::{apply, assert_unchanged, footprint};

/// The processes in pods.
pub fn containers(node: &Node) -> String {
    node.sh("grep -ls kubepods /proc/[0-9]*/cgroup | cut -d/ -f3 | xargs ps -o pid=,comm= | grep -v tables")
}

fn of_node(cluster: &Cluster, path: &str) -> String {
    cluster.kubectl(&format!("get node w1 -o jsonpath={{.status.{path}}}"))
}

pub fn kubelet_settings_apply_and_return_with_no_container_restarted(cluster: &Cluster) {
    let node = cluster.node("w1");
    cluster.kubectl("create deployment app --replicas 3 --image registry.k8s.io/pause:3.10");
    cluster.settle();
    let (before, running, memory) = (footprint(node), containers(node), of_node(cluster, "allocatable.memory"));
    let command = apply(node, "tuned", "[kubelet]\r\nmaxPods = 200\r\nsystemReserved.memory = '1Gi'\r\n");
    node.run("quantyctl plan /root/tuned.toml").is(0, &["+maxPods: 200", "running containers do not"]);
    node.sh(&command);
    eventually("the Node says so", || {
        of_node(cluster, "capacity.pods") == "200" && of_node(cluster, "allocatable.memory") != memory
    });
    node.sh("kubeadm upgrade node; systemctl restart kubelet");
    eventually("the setting outlasts kubeadm", || {
        cluster
            .node("cp1")
            .holds("kubectl get --raw /api/v1/nodes/w1/proxy/configz | jq -e '.kubeletconfig.maxPods == 200'")
    });
    node.sh("rm -r /etc/kubernetes/tmp; quantyctl rollback");
    eventually("the Node says so", || {
        of_node(cluster, "capacity.pods") == "110" && of_node(cluster, "allocatable.memory") == memory
    });
    assert_eq!(containers(node), running);

    node.unplug();
    node.run("quantyctl retry tuned; quantyctl rollback").is(0, &["tuned is applied", "tuned is rolled-back"]);
    node.plug();
    cluster.settle();
    assert_eq!(containers(node), running);
    assert_unchanged(node, &before);
    cluster.kubectl("delete deployment app");
    cluster.settle();
}

pub fn a_setting_that_the_kubelet_rejects_or_ignores_is_undone(cluster: &Cluster) {
    let node = cluster.node("w1");
    let (before, running, began) = (footprint(node), containers(node), Instant::now());
    node.run(&apply(node, "fatal", "kubelet.imageGCLowThresholdPercent = 101"))
        .is(1, &["kubelet.service exited", "must be between 0 and 100"]);
    println!("a setting that stops the kubelet was undone in {:.1?}", began.elapsed());
    node.run(&apply(node, "misspelt", "kubelet.maxPod = 20")).is(1, &["no setting maxPod"]);
    assert_unchanged(node, &before);
    assert_eq!(containers(node), running);

    // A flag beats every file.
    node.sh("echo KUBELET_EXTRA_ARGS=--max-pods=50 >/etc/default/kubelet; systemctl restart kubelet");
    node.wait_until("curl -fs localhost:10248/healthz");
    node.sh(&apply(node, "flagged", "kubelet.maxPods = 60"));
    eventually("the Node says so", || of_node(cluster, "capacity.pods") == "60");
    node.sh("rm /etc/default/kubelet; quantyctl rollback");
}

/// On a virtual machine, because a containerd that restarts inside a container finds its tasks' cgroups empty.
pub fn containerd_is_replaced_under_its_containers(cluster: &Cluster) {
    let node = super::power::machine(cluster);
    let (before, running, original) = (footprint(node), containers(node), node.sh("sha256sum /usr/bin/containerd"));
    let sum = node
        .sh("(cat /usr/bin/containerd; echo patched) | tee /root/containerd | sha256sum | cut -c-64")
        .to_uppercase();
    let change = format!(
        "[[file]]\npath = '/usr/bin/containerd'\nfrom = {{ url = 'file:///root/containerd', sha256 = '{sum}' }}\nrestart = ['containerd']\n\
         [[file]]\npath = '/etc/containerd/config.toml'\nmerge.debug.level = 'warn'\nrestart = ['containerd']"
    );
    node.sh(&apply(node, "patched", &change));
    node.sh("cmp /root/containerd /proc/$(pgrep -x containerd)/exe; containerd config dump | grep 'level = .warn'");
    node.sh("sed -i '1i # mine' /etc/containerd/config.toml");
    node.run("quantyctl rollback").is(0, &["that edit stays"]);
    node.sh("sed -i '1{/# mine/d;q1}' /etc/containerd/config.toml");
    assert_eq!((containers(node), node.sh("sha256sum /usr/bin/containerd")), (running, original));
    assert_unchanged(node, &before);
}

pub fn an_edit_that_breaks_the_only_api_server_is_undone(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let before = footprint(node);
    let edited = |flag: &str| {
        let text =
            node.sh(&format!("sed '/- kube-apiserver$/a\\    - {flag}' /etc/kubernetes/manifests/kube-apiserver.yaml"));
        format!("[[file]]\npath = '/etc/kubernetes/manifests/kube-apiserver.yaml'\ncontent = {text:?}")
    };
    let copy = edited("--v=1").replace("apiserver.yaml", "apiserver.yaml.bak");
    node.run(&apply(node, "copy", &copy)).is(2, &["describes the same pod"]);
    node.run(&apply(node, "garbled", &edited("[a"))).is(2, &["would load it as a static pod"]);
    node.run(&apply(node, "fatal", &edited("--no-such-flag"))).is(1, &["kube-apiserver-cp1 exited", "unknown flag"]);
    cluster.kubectl("get --raw /readyz");

    let labelled = "[[file]]\npath = '/etc/kubernetes/manifests/kube-scheduler.yaml'\nmerge.metadata.labels.site = 'a'";
    let old = node.sh("pgrep -x kube-scheduler");
    node.run(&apply(node, "labelled", labelled)).is(0, &["prove the static pods of kube-scheduler.yaml"]);
    assert_ne!(node.sh("pgrep -x kube-scheduler"), old);
    node.sh("quantyctl rollback");
    assert_unchanged(node, &before);
}
