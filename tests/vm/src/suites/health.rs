//! `applied` is verified: what was healthy before a change is healthy after it.

use quanty_vm::{cluster::Cluster, node::Node};

use super::{
    runtime::{apply, assert_unchanged, footprint},
    undo::get_change,
};

/// Asserts that the change failed with `message`, and with `log` among the lines that it shows.
#[track_caller]
pub fn assert_failure(node: &Node, name: &str, message: &str, log: &str) {
    let change = get_change(node, name);
    assert_eq!(change["state"], "rolled-back", "{change}");
    assert!(change["failure"]["message"].as_str().unwrap().contains(message), "{change}");
    assert!(change["failure"]["logs"].to_string().contains(log), "{change}");
}

pub fn a_kubelet_that_is_cut_off_from_the_api_server_is_undone(cluster: &Cluster) {
    let node = cluster.node("w1");
    let before = footprint(node);
    let wrong_port = node.sh("sed s/:6443/:6444/ /etc/kubernetes/kubelet.conf");
    let change =
        format!("[[file]]\npath = '/etc/kubernetes/kubelet.conf'\ncontent = {wrong_port:?}\nrestart = ['kubelet']");
    node.run(&apply(node, "port", &change)).is(1, &[]);
    assert_failure(node, "port", "6444 is unreachable", "");

    // quanty still reaches the API server here, and only the Lease shows that the kubelet does not.
    let change =
        "[[file]]\npath = '/etc/default/kubelet'\ncontent = 'HTTPS_PROXY=http://127.0.0.1:9'\nrestart = ['kubelet']";
    node.run(&apply(node, "proxy", change)).is(1, &[]);
    assert_failure(node, "proxy", "Lease", "");
    assert_unchanged(node, &before);
    cluster.settle();
}

pub fn a_file_that_breaks_the_pod_network_is_undone(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.run(&apply(node, "cni", "[[file]]\npath = '/etc/cni/net.d/10-vm.conflist'\ncontent = '{'")).is(1, &[]);
    assert_failure(node, "cni", "NetworkReady", "");
    cluster.settle();
}

pub fn a_change_that_breaks_cluster_dns_is_undone(cluster: &Cluster) {
    let node = cluster.node("w1");
    cluster.assert_dns_resolves();
    let rule = "OUTPUT -t raw -p udp --dport 53 -j DROP";
    let unit = format!("[Service]\nRemainAfterExit=yes\nExecStart=iptables -I {rule}\nExecStop=iptables -D {rule}\n");
    let change =
        format!("[[file]]\npath = '/etc/systemd/system/firewall.service'\ncontent = {unit:?}\nrestart = ['firewall']");
    node.run(&apply(node, "firewall", &change)).is(1, &[]);
    assert_failure(node, "firewall", "does not resolve", "");
    cluster.assert_dns_resolves();
}

pub fn a_daemon_set_pod_that_stops_being_ready_is_named(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("mkdir /etc/agent; echo good >/etc/agent/config");
    cluster.apply(
        r#"
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      terminationGracePeriodSeconds: 0
      volumes: [{name: config, hostPath: {path: /etc/agent}}]
      containers:
        - name: agent
          image: localhost/busybox:1
          volumeMounts: [{name: config, mountPath: /config}]
          command: [sh, -c, 'while read word </config/config; [ "$word" = good ]; do sleep 0.1; done; echo bad configuration; exit 1']"#,
    );
    cluster.settle();
    node.sh(
        "printf '[Service]\\nExecStart=sleep infinity\\n' >/etc/systemd/system/other.service; systemctl daemon-reload",
    );
    node.run(&apply(node, "agent", "[[file]]\npath = '/etc/agent/config'\ncontent = 'bad'\nrestart = ['other']"))
        .is(1, &[]);
    assert_failure(node, "agent", "DaemonSet default/agent", "bad configuration");
    cluster.kubectl("delete daemonset agent");
    cluster.settle();
}

pub fn a_kubelet_with_another_root_directory_takes_a_setting(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("echo KUBELET_EXTRA_ARGS=--root-dir=/var/data/kubelet >/etc/default/kubelet; systemctl restart kubelet");
    node.wait_until("test -d /var/data/kubelet/pods && curl -fs localhost:10248/healthz");
    node.sh(&apply(node, "rooted", "kubelet.maxPods = 173"));
    cluster.node("cp1").wait_until("kubectl get node w1 -o jsonpath={.status.capacity.pods} | grep -x 173");
    node.sh("quantyctl rollback");
}
