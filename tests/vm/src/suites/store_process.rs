//! How a store swap identifies the process of etcd's static pod.

use quanty_vm::{cluster::Cluster, node::Node};

use super::{
    runtime::apply,
    store::{ETCD, assert_served_by},
};

const MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";

/// Starts an unprivileged process with the command line that `print_words` prints, one word on each line.
fn start_look_alike(node: &Node, unit: &str, print_words: &str) {
    node.sh(&format!("{print_words} | tail -n +2 >/var/tmp/{unit}.arguments"));
    // echo accepts any arguments, and blocks on the full pipe.
    let script = format!(
        "mapfile -t arguments </var/tmp/{unit}.arguments
        {{ head -c 65536 /dev/zero; exec -a etcd /usr/bin/echo \"${{arguments[@]}}\"; }} | sleep infinity"
    );
    node.write(&format!("/var/tmp/{unit}.sh"), &script);
    node.sh(&format!("systemd-run --uid=nobody --unit={unit} bash /var/tmp/{unit}.sh"));
}

pub fn variables_are_expanded_and_look_alikes_are_ignored(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let address = node.address();
    let original_pid = node.sh("pgrep -x etcd");
    node.sh(&format!(
        r"sed -i -e '/^    - --/s/{address}/$(NODE_IP)/' -e 's/^    image: .*/&\n    env: [{{name: NODE_IP, value: {address}}}]/' {MANIFEST}"
    ));
    node.wait_until(&format!("pgrep -x etcd | grep -vx {original_pid}"));
    assert_served_by(node, None);

    start_look_alike(node, "literal", &format!(r"sed -n '/^    - etcd$/,/^    image:/s/^    - //p' {MANIFEST}"));
    start_look_alike(node, "expanded", r"tr '\0' '\n' </proc/$(pgrep -x etcd)/cmdline");
    let look_alikes_run = "test $(pgrep -c -u nobody -f '^etcd --') = 2";
    node.wait_until(look_alikes_run);

    node.sh(&apply(node, "variables", ETCD));
    node.sh("cmp /opt/quanty/store-variables/standby/etcd /usr/bin/etcd");
    assert_served_by(node, Some("variables"));
    node.sh("quantyctl rollback");
    assert_served_by(node, None);
    node.sh(look_alikes_run);
    node.sh("systemctl stop literal expanded");
}
