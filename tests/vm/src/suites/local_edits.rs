//! An upgrade loses nothing that is local to the node, and leaves the add-ons working.

use quanty_vm::{cluster::Cluster, node::Node};

use super::{
    health::assert_failure,
    runtime::{apply, state},
    undo::get_change,
    versions::{assert_at, provide, to},
};

const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const ETCDCTL: &str = "etcdctl --cacert /etc/kubernetes/pki/etcd/ca.crt --cert /etc/kubernetes/pki/etcd/server.crt --key /etc/kubernetes/pki/etcd/server.key";

/// As operators do it: flags, a volume, a proxy variable, a resource request and a comment.
pub fn add_audit_and_encryption(node: &Node) {
    node.write("/etc/site/audit.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, verbs: [create], resources: [{resources: [secrets]}]}]\n");
    node.write(
        "/etc/site/encryption.yaml",
        "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n- resources: [secrets]\n  \
         providers: [{aescbc: {keys: [{name: a, secret: YWFhYWFhYWFhYWFhYWFhYQ==}]}}, {identity: {}}]\n",
    );
    let flags = "    # For the auditors.\n    - --audit-policy-file=/etc/site/audit.yaml\n    - --audit-log-path=/etc/site/audit.log\n    \
                 - --encryption-provider-config=/etc/site/encryption.yaml\n";
    let edited = (node.sh(&format!("cat {API_SERVER}")) + "\n")
        .replace("    - kube-apiserver\n", &format!("    - kube-apiserver\n{flags}"))
        .replace("cpu: 250m", "cpu: 260m")
        .replace("    volumeMounts:\n", "    env: [{name: NO_PROXY, value: 10.0.0.0/8}]\n    volumeMounts:\n    - {mountPath: /etc/site, name: site}\n")
        .replace("  volumes:\n", "  volumes:\n  - {name: site, hostPath: {path: /etc/site}}\n");
    node.sh(&apply(node, "hardened", &format!("[[file]]\npath = '{API_SERVER}'\ncontent = {edited:?}")));
    node.sh("kubectl create secret generic before --from-literal key=plain-before");
}

#[track_caller]
pub fn assert_audit_and_encryption_work(node: &Node) {
    assert_eq!(node.sh("kubectl get secret before -o jsonpath={.data.key} | base64 -d"), "plain-before");
    let name = node.sh("echo after-$RANDOM");
    node.sh(&format!("kubectl create secret generic {name} --from-literal key=plain-after"));
    let stored = node.sh(&format!("{ETCDCTL} get /registry/secrets/default/{name} | tr -cd '[:print:]'"));
    assert!(stored.contains("k8s:enc:aescbc") && !stored.contains("plain-after"), "{stored}");
    node.wait_until(&format!("grep '\"name\":\"{name}\"' /etc/site/audit.log"));
    node.sh(&format!(
        "grep 'cpu: 260m' {API_SERVER}; grep -a NO_PROXY=10.0.0.0/8 /proc/$(pgrep -x kube-apiserver)/environ"
    ));
}

fn get_addon_images(cluster: &Cluster) -> String {
    cluster.kubectl("-n kube-system get daemonset/kube-proxy deployment/coredns -o jsonpath='{..containers[0].image}'")
}

fn get_max_pods(cluster: &Cluster, node: &Node) -> String {
    cluster.kubectl(&format!("get --raw /api/v1/nodes/{}/proxy/configz | jq .kubeletconfig.maxPods", node.name))
}

/// Makes the node's kubelet the file of a package, as on a node that was set up with apt.
fn install_kubelet_package(node: &Node) {
    node.write(
        "/root/package/DEBIAN/control",
        "Package: kubelet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: kubelet\n",
    );
    node.sh("install -D /usr/bin/kubelet /root/package/usr/bin/kubelet; dpkg-deb -Znone --build /root/package /root/kubelet.deb; dpkg -i /root/kubelet.deb");
}

pub fn an_upgrade_keeps_edits_patches_and_working_addons(cluster: &Cluster) {
    let (control_plane, worker) = (cluster.node("cp1"), cluster.node("w1"));
    provide(cluster, &["1.34.3"]);
    cluster.import_dns_image("1.34.3");
    add_audit_and_encryption(control_plane);
    cluster.on_each(|node| _ = node.sh("printf '# Small shop.\\nmaxPods: 99\\n' >>/var/lib/kubelet/config.yaml"));
    cluster.kubectl("-n kube-system set env daemonset/kube-proxy NO_PROXY=10.0.0.0/8");
    install_kubelet_package(worker);
    control_plane.write("/etc/site/patches/kube-scheduler.yaml", "metadata: {annotations: {site: patched}}\n");
    cluster.kubectl("-n kube-system rollout status daemonset/kube-proxy");
    cluster.settle();
    let images = get_addon_images(cluster);
    let command = apply(control_plane, "up", &(to("1.34.3") + "patches = '/etc/site/patches'"));

    // 1.34 names the port of the probes, and this node has another one there.
    control_plane.sh(&format!("cp {SCHEDULER} /root/scheduler.yaml; sed 's/10259/10260/; /- kube-scheduler$/a\\    - --secure-port=10260' /root/scheduler.yaml >/tmp/s; cp /tmp/s {SCHEDULER}"));
    control_plane.run(&command).is(2, &["livenessProbe.httpGet.port", "this node: 10260", "kubeadm next: probe-port"]);
    control_plane.sh(&format!("cp /root/scheduler.yaml {SCHEDULER}"));
    control_plane.wait_until("curl -fsk https://127.0.0.1:10259/livez");
    cluster.settle();

    control_plane.run("quantyctl plan /root/up.toml").is(0, &["pending until it is staged"]);
    control_plane
        .run(&command)
        .is(0, &["+    image: registry.k8s.io/kube-apiserver:v1.34.3", "command[--audit-log-path]"]);
    assert_at(cluster, control_plane, "1.34.3");
    assert_audit_and_encryption_work(control_plane);
    control_plane.sh(&format!("grep 'site: patched' {SCHEDULER}; grep 'Small shop' /var/lib/kubelet/config.yaml"));
    cluster.kubectl("-n kube-system get daemonset kube-proxy -o yaml | grep NO_PROXY");
    assert!(get_addon_images(cluster).split(' ').zip(images.split(' ')).all(|(new, old)| new != old));
    cluster.assert_dns_resolves();

    worker.sh(&apply(worker, "up", &to("1.34.3")));
    assert_at(cluster, worker, "1.34.3");
    assert_eq!([control_plane, worker].map(|node| get_max_pods(cluster, node)), ["99"; 2]);
    assert_eq!(worker.sh("apt-mark showhold"), "kubelet");
    assert_eq!(worker.sh("quantyctl rollback >&2; apt-mark showhold"), "");
    assert_at(cluster, worker, "1.33.4");

    let snapshot = "/var/lib/quanty/changes/up/saved/store.snapshot";
    control_plane.sh(&format!("cp {snapshot} /root/snapshot; truncate -s 0 {snapshot}"));
    control_plane.run("quantyctl rollback --accept-data-loss").is(2, &["store.snapshot is damaged"]);
    assert_eq!(state(control_plane, "up"), "applied");
    control_plane.sh(&format!("cp /root/snapshot {snapshot}; quantyctl rollback --accept-data-loss"));
    assert_eq!(get_addon_images(cluster), images);
    assert_audit_and_encryption_work(control_plane);
}

/// How long the step that failed took, from the daemon's log.
fn get_failed_step_seconds(node: &Node, name: &str) -> f64 {
    let step = get_change(node, name)["failure"]["step"].as_str().unwrap().to_owned();
    let log = node.sh(&format!("journalctl -q -o short-unix -p info CHANGE={name}"));
    let lines: Vec<&str> = log.lines().collect();
    let index = lines.iter().position(|line| line.contains(&step) && !line.contains(": done in")).unwrap();
    let get_time = |line: &str| line.split(' ').next().unwrap().parse::<f64>().unwrap();
    let previous_step = lines[..index].iter().rfind(|line| line.contains(": done in")).unwrap();
    get_time(lines[index]) - get_time(previous_step)
}

pub fn a_component_that_exits_on_the_new_version_fails_the_upgrade(cluster: &Cluster) {
    let node = cluster.node("cp1");
    provide(cluster, &["1.34.3"]);
    cluster.import_dns_image("1.34.3");
    let images = get_addon_images(cluster);
    // 1.34 has removed this gate.
    let gate = "PodDisruptionConditions";

    node.sh(&format!("cp {SCHEDULER} /root/scheduler.yaml; sed '/- kube-scheduler$/a\\    - --feature-gates={gate}=true' /root/scheduler.yaml >/tmp/s; cp /tmp/s {SCHEDULER}"));
    node.wait_until(&format!("pgrep -f '^kube-scheduler.*{gate}'"));
    cluster.settle();
    node.run(&apply(node, "scheduler", &to("1.34.3"))).is(1, &["the snapshot from before it"]);
    assert_failure(node, "scheduler", "kube-scheduler-cp1 exited", gate);
    println!("the scheduler's exit failed its step after {:.1} s", get_failed_step_seconds(node, "scheduler"));
    node.sh(&format!("cp /root/scheduler.yaml {SCHEDULER}"));
    node.wait_until(&format!("! pgrep -f '^kube-scheduler.*{gate}' && curl -fsk https://127.0.0.1:10259/livez"));

    node.sh(&format!(
        r#"kubectl -n kube-system get configmap kube-proxy -o json | jq '.data["config.conf"] += "\nfeatureGates: {{{gate}: true}}\n"' | kubectl replace -f -"#
    ));
    cluster.settle();
    node.run(&apply(node, "proxy", &to("1.34.3"))).is(1, &[]);
    assert_failure(node, "proxy", "kube-proxy-", gate);
    assert_at(cluster, node, "1.33.4");
    assert_eq!(get_addon_images(cluster), images);
    cluster.settle();
    node.wait_until("curl -fs localhost:10256/healthz");
    cluster.assert_dns_resolves();
}

pub fn a_refused_rollback_does_not_end_an_upgrade_of_several_hops(cluster: &Cluster) {
    let node = cluster.node("cp1");
    provide(cluster, &["1.33.4", "1.34.3"]);
    let upgrading = node.start(&apply(node, "up", &to("1.34.3")));
    node.wait_until("quantyctl history | grep 'up-1.33.4.*applying'");
    node.run("quantyctl rollback typo").is(2, &["no change named typo"]);
    let stale = "curl -s -o /dev/null -w '%{http_code}' --unix-socket /run/quanty/api.sock -H 'If-Match: other' -X POST localhost/v1/rollback";
    assert_eq!(node.sh(stale), "412");
    upgrading.wait().is(0, &[]);
    assert_at(cluster, node, "1.34.3");
}
