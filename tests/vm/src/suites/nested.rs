//! The harness itself on a host with cgroup v2, whatever this machine has: it runs inside a virtual machine.

use std::path::Path;

use quanty_vm::cluster::{Cluster, Shape};
use serde_json::json;

pub fn the_harness_boots_a_node_and_runs_a_pod_under_cgroup_v2(cluster: &Cluster) {
    let host = cluster.node("w1");
    host.sh("systemctl disable kubelet containerd quanty");
    host.take_harness();
    host.become_machine();
    host.sh("test -e /sys/fs/cgroup/cgroup.controllers");
    host.run("modprobe -a overlay veth bridge nf_tables; quanty-vm --package /root/quanty.deb nested").is(0, &[]);
}

/// With the kubelet that kubeadm would set up. A control plane would take too long under emulation.
pub fn run_a_pod(package: &Path) {
    let cluster = Cluster::boot("nested", Shape::new(0, 1), package);
    let node = cluster.node("w1");
    let container = json!({ "name": "web", "image": "localhost/busybox:1", "command": ["httpd", "-f", "-h", "/etc"], "resources": { "limits": { "memory": "64Mi" } } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "web" }, "spec": { "containers": [container] } });
    node.write("/etc/kubernetes/manifests/web.yaml", &pod.to_string());
    node.write("/root/kubeadm.yaml", &Cluster::kubeadm_config(Shape::new(0, 1)));
    node.sh("kubeadm init phase certs ca --config /root/kubeadm.yaml; kubeadm init phase kubeconfig kubelet --config /root/kubeadm.yaml
        kubeadm init phase kubelet-start --config /root/kubeadm.yaml");
    node.wait_until("curl -fsS -m 5 http://10.244.21.2/hostname | grep web-w1");
    assert_eq!(node.sh("cat /sys/fs/cgroup/$(cut -d: -f3- /proc/$(pgrep -x httpd)/cgroup)/memory.max"), "67108864");
    assert_eq!(node.json("quantyctl inspect --json")["cgroup_version"], 2);
}
