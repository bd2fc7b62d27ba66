//! The controller, Rollouts and `kubectl quanty`.

use quanty_vm::{
    cluster::Cluster,
    eventually,
    node::{Node, Outcome},
    witness::Witness,
};
use serde_json::{Value, json};

use super::{
    api::{TOKEN, curl},
    ota::minisign,
    packages::assert_no_trace,
    runtime::{RUNS_PODS_WITH, state},
    store::assert_served_by,
    versions::{LATER, assert_at, provide},
    yurthub::daemon_set,
};

const MANIFEST: &str = include_str!("../../../../deploy/quanty.yaml");
const CONTROLLER: &str = "-n quanty-system -l app.kubernetes.io/name=quanty-controller";

/// Does nothing on a cluster that has it.
pub fn deploy(cluster: &Cluster) {
    if !cluster.node("cp1").holds("kubectl get crd rollouts.quanty.io") {
        cluster.on_each(|node| _ = node.sh("ctr -n k8s.io images import /root/image.tar"));
        cluster.apply(MANIFEST);
        cluster.settle();
        let answered = "kubectl get assignments -n quanty-system -o jsonpath={..status.version} | wc -w";
        cluster.node("cp1").wait_until(&format!("test $({answered}) = {}", cluster.nodes.len()));
    }
}

pub fn plugin(cluster: &Cluster, arguments: &str) -> Outcome {
    cluster.node("cp1").run(&format!("PATH=/root:$PATH kubectl quanty {arguments}"))
}

pub fn roll_out(cluster: &Cluster, name: &str, spec: Value) {
    deploy(cluster);
    let rollout =
        json!({ "apiVersion": "quanty.io/v1alpha1", "kind": "Rollout", "metadata": { "name": name }, "spec": spec });
    cluster.apply(&rollout.to_string());
}

/// Waits until `kubectl get` shows a line with each of `parts`.
#[track_caller]
pub fn await_line(cluster: &Cluster, name: &str, parts: &[&str]) {
    let (began, mut line) = (std::time::Instant::now(), String::new());
    while !parts.iter().all(|part| line.contains(part)) {
        assert!(began.elapsed().as_secs() < 240, "{parts:?} never came; it shows {line}");
        std::thread::sleep(std::time::Duration::from_millis(400));
        line = cluster
            .node("cp1")
            .run(&format!("kubectl --request-timeout=5s get rollouts.quanty.io {name} --no-headers"))
            .stdout;
    }
}

/// It takes as long as it takes, while something moves.
#[track_caller]
pub fn await_end(cluster: &Cluster, name: &str) {
    let mut last = String::new();
    loop {
        let outcome = plugin(cluster, &format!("status --watch {name}"));
        if outcome.code != 124 || std::mem::replace(&mut last, outcome.stdout.clone()) == outcome.stdout {
            outcome.is(0, &[]);
            return;
        }
    }
}

/// Writes /etc/NAME. It waits on a node while that has /root/wait, and then fails if it has /root/fail.
fn gated(name: &str) -> Value {
    let check = "while test -e /root/wait; do sleep 0.1; done; test ! -e /root/fail";
    let change = json!({ "file": [{ "path": format!("/etc/{name}"), "content": "hunter2" }], "check": [{ "command": ["sh", "-c", check], "timeout": "5m" }] });
    json!({ "change": change, "soak": "0s" })
}

fn with(mut spec: Value, key: &str, value: Value) -> Value {
    spec[key] = value;
    spec
}

/// Otherwise the first worker to have it staged goes first.
fn from_w1(spec: Value) -> Value {
    with(spec, "canaries", json!(["w1"]))
}

fn states(cluster: &Cluster, name: &str) -> Vec<String> {
    cluster.nodes.iter().map(|node| state(node, name)).collect()
}

fn await_state(node: &Node, name: &str, wanted: &str) {
    eventually(&format!("{name} is {wanted} on {}", node.name), || state(node, name) == wanted);
}

fn undo(cluster: &Cluster, name: &str) {
    plugin(cluster, &format!("undo --wait {name}")).is(0, &["Undone"]);
    cluster.kubectl(&format!("delete rollout {name}"));
}

pub fn a_failure_stops_the_rollout_and_a_local_rollback_is_not_fought(cluster: &Cluster) {
    let [first, second] = ["w1", "w2"].map(|name| cluster.node(name));
    first.sh("touch /root/wait");
    second.sh("touch /root/fail");
    roll_out(cluster, "note", from_w1(gated("note")));
    await_state(first, "note", "applying");
    cluster.node("cp1").sh("pkill -KILL -f '^/usr/bin/quanty-controller run'");
    first.sh("rm /root/wait");
    await_line(cluster, "note", &["Failed", "1/3", "w2 is rolled-back: could not run the check"]);
    assert_eq!(states(cluster, "note"), ["staged", "applied", "rolled-back"]);
    assert!(!second.holds("test -e /etc/note"));
    cluster.node("cp1").run("kubectl describe rollout note").is(0, &["Stalled", "w1 has its turn"]);

    second.sh("rm /root/fail; quantyctl hold busy");
    plugin(cluster, "resume note").is(0, &[]);
    await_line(cluster, "note", &["Waiting", "2/3", "w2 waits for the release of the hold busy"]);
    first.sh("quantyctl rollback");
    await_line(cluster, "note", &["Stopped", "w1 was rolled back on the node"]);
    second.sh("quantyctl release busy");
    cluster.kubectl(&format!("delete pod {CONTROLLER}"));
    plugin(cluster, "resume note").is(0, &[]);
    plugin(cluster, "status --watch note").is(1, &["Stopped"]);
    plugin(cluster, "skip note w1").is(0, &[]);
    await_end(cluster, "note");
    assert_eq!(states(cluster, "note"), ["applied", "rolled-back", "applied"]);
    undo(cluster, "note");
    let undone_at =
        |node: &str| cluster.node(node).sh("quantyctl history --json | jq -r '.changes[-1].history[-1].at'");
    assert!(undone_at("w2") < undone_at("cp1"), "the undo did not go in reverse");
    cluster.on_each(|node| assert!(!node.holds("test -e /etc/note")));
}

pub fn an_ota_rollout_waits_for_each_node(cluster: &Cluster) {
    deploy(cluster);
    let (admin, signed) = (cluster.node("cp1"), cluster.node("w2"));
    admin.write("/srv/www/edge.toml", "name = 'edge'\n[[file]]\npath = '/etc/edge'\ncontent = ''\n");
    minisign(admin, "-GWf -p site.pub -s site.key");
    signed.write(
        "/etc/quanty/config.toml",
        &format!("source.trusted_keys = ['{}']", admin.sh("tail -1 /srv/www/site.pub")),
    );
    plugin(cluster, "plan -f /srv/www/edge.toml").is(1, &["cp1, w1: passed", "w2: REFUSED", "it is not signed"]);
    assert_eq!(states(cluster, "edge"), [""; 3]);

    // The wizard's fourth kind of change, and then each default.
    let keys = r"for keys in j j j '\r' '\r' '\r' '\r' '\r'; do sleep 0.4; printf $keys; done";
    admin
        .run(&format!("({keys}) | script -qec '/root/kubectl-quanty create -o yaml' /dev/null"))
        .is(0, &["2 × worker at v1.34.3", "kind: Rollout", "- kubelet"]);

    admin.sh("quantyctl sign /srv/www/edge.toml --key /srv/www/site.key >/root/edge.sig");
    plugin(
        cluster,
        "create -f /srv/www/edge.toml --signature /root/edge.sig --strategy ota -o yaml | kubectl apply -f -",
    )
    .is(0, &[]);
    for (done, node) in cluster.nodes.iter().enumerate() {
        await_line(cluster, "edge", &["Waiting", &format!("{done}/3"), "waits for `quantyctl upgrade`"]);
        assert_eq!(state(node, "edge"), "staged");
        assert_eq!(curl(node, &format!("-X POST {TOKEN}"), "/v1/upgrade?wait=true").1["state"], "applied");
    }
    await_end(cluster, "edge");
    plugin(cluster, "commit edge").is(1, &["--yes"]);
    plugin(cluster, "commit edge --yes --wait").is(0, &["Committed"]);
    assert_eq!(states(cluster, "edge"), ["committed"; 3]);
    signed.sh("rm /etc/quanty/config.toml");
}

pub fn only_a_rollout_makes_a_node_act_and_a_node_speaks_only_for_itself(cluster: &Cluster) {
    cluster.kubectl("label node w1 ring=1 --overwrite");
    roll_out(
        cluster,
        "ring",
        with(with(gated("ring"), "nodeSelector", json!({ "ring": "1" })), "strategy", json!("OTA")),
    );
    await_line(cluster, "ring", &["Waiting", "0/1"]);
    let (other, admin) = (cluster.node("w2"), cluster.node("cp1"));
    let as_kubelet = |command: &str| {
        other.run(&format!("kubectl --kubeconfig /etc/kubernetes/kubelet.conf -n quanty-system {command}"))
    };
    as_kubelet("get assignments --field-selector metadata.name=w2").is(0, &["w2"]);
    for command in [
        "get assignments",
        "get assignments --field-selector metadata.name=w1",
        "get rollouts",
        "auth can-i patch assignments/w1 --subresource status",
        "auth can-i patch assignments/w2",
    ] {
        as_kubelet(command).is(1, &[]);
    }
    let forge = |node: &str| {
        let pem = "/var/lib/kubelet/pki/kubelet-client-current.pem";
        let url = format!(
            "https://{}:6443/apis/quanty.io/v1alpha1/namespaces/quanty-system/assignments/{node}/status",
            admin.address()
        );
        let patch = r#"-X PATCH -H 'Content-Type: application/merge-patch+json' -d '{"status": {"reports": 7}}'"#;
        other.sh(&format!(
            "curl -so /dev/null -w %{{http_code}} --cacert /etc/kubernetes/pki/ca.crt -E {pem} {patch} {url}"
        ))
    };
    assert_eq!([forge("w1"), forge("w2")], ["403", "200"]);

    admin.sh(
        "kubectl create clusterrole labeller --verb get,patch --resource nodes; kubectl create serviceaccount labeller
        kubectl create clusterrolebinding labeller --clusterrole labeller --serviceaccount default:labeller",
    );
    let token = cluster.kubectl("create token labeller");
    let login = format!(
        "--kubeconfig /dev/null -s https://cp1:6443 --certificate-authority /etc/kubernetes/pki/ca.crt --token {token}"
    );
    admin.sh(&format!("kubectl {login} label node w2 ring=1"));
    plugin(cluster, &format!("create --store etcd {login}")).is(1, &["forbidden"]);
    admin
        .run(&format!("kubectl {login} -n quanty-system patch assignment w2 --type merge -p {{}}"))
        .is(1, &["forbidden"]);
    cluster.node("w1").sh("quantyctl upgrade");
    await_line(cluster, "ring", &["Complete", "1/1"]);
    assert_eq!(states(cluster, "ring"), ["", "applied", ""]);
    undo(cluster, "ring");
}

/// Each node's pod and the value in it, once there is exactly one.
fn pod_on(cluster: &Cluster, set: &str, node: &str) -> String {
    let fields = "{range .items[*]}{.spec.containers[0].env[0].value} {.metadata.name}{end}";
    cluster.kubectl(&format!("get pods -l app={set} --field-selector spec.nodeName={node} -o jsonpath='{fields}'"))
}

pub fn an_ota_daemon_set_waits_for_each_node(cluster: &Cluster) {
    deploy(cluster);
    let (node, strategy) = (cluster.node("w1"), "apps.openyurt.io/update-strategy: OTA");
    cluster.apply(&daemon_set("meter", strategy, "old"));
    cluster.settle();
    cluster.apply(&daemon_set("meter", strategy, "new"));
    let outdated = format!(
        r#"curl -s {TOKEN} localhost:10280/pods | jq -er '.items[] | select(.status.conditions[]? | .type == "PodNeedUpgrade" and .status == "True").metadata.name'"#
    );
    node.wait_until(&outdated);
    let pod = node.sh(&outdated);
    assert_eq!(pod_on(cluster, "meter", "w1"), format!("old {pod}"));
    assert_eq!(
        curl(node, &format!("-X POST {TOKEN}"), &format!("/openyurt.io/v1/namespaces/default/pods/{pod}/upgrade")).0,
        200
    );
    eventually("its successor runs", || pod_on(cluster, "meter", "w1").starts_with("new"));
    assert!(pod_on(cluster, "meter", "w2").starts_with("old"));
    cluster.apply(&daemon_set("meter", "apps.openyurt.io/update-strategy: auto", "new"));
    eventually("the other follows by itself", || pod_on(cluster, "meter", "w2").starts_with("new"));
    cluster.kubectl("delete daemonset meter");
}

pub fn a_bare_cluster_swaps_runtime_and_store_and_is_left_bare(cluster: &Cluster) {
    cluster.on_each(|node| _ = node.sh("apt-get purge --yes quanty"));
    deploy(cluster);
    cluster.kubectl("create deployment app --replicas 4 --image registry.k8s.io/pause:3.10");
    cluster.settle();
    plugin(cluster, "plan --oci-runtime /usr/bin/crun").is(0, &["passed", "drained"]);
    // Each node is drained in turn, the controller's own among them.
    plugin(cluster, "create --oci-runtime /usr/bin/crun").is(0, &[]);
    await_end(cluster, "move-to-crun");
    cluster.on_each(|node| assert_eq!(node.sh(RUNS_PODS_WITH), "crun"));
    plugin(cluster, "create --store etcd --wait").is(0, &["Complete"]);
    assert_served_by(cluster.node("cp1"), Some("store-etcd"));
    plugin(cluster, "undo store-etcd --wait").is(0, &["Undone"]);
    plugin(cluster, "undo move-to-crun").is(0, &[]);
    await_end(cluster, "move-to-crun");
    assert_served_by(cluster.node("cp1"), None);
    plugin(cluster, "uninstall --revert --yes").is(0, &["quanty is gone"]);
    cluster.settle();
    cluster.on_each(|node| {
        assert_eq!(node.sh(RUNS_PODS_WITH), "runc");
        assert_eq!(node.sh("ctr -n k8s.io images ls -q | grep quanty || true"), "");
        // The kubelet tidies up a moment after a pod, and containerd collects unused layers when it next has a reason to.
        let collect = "ctr -n k8s.io leases delete --sync $(ctr -n k8s.io leases create)";
        node.wait_until(&format!("{collect}; ! find /var/lib/kubelet /var/lib/containerd -iname '*quanty*' | grep ."));
        assert_no_trace(node);
    });
    let everything = "get $(kubectl api-resources --verbs list -o name | grep -v events | paste -sd,) -A -o yaml";
    assert_eq!(cluster.kubectl(&format!("{everything} 2>/dev/null | grep -i quanty || true")), "");
}

pub fn a_store_swap_goes_to_all_control_planes(cluster: &Cluster) {
    roll_out(cluster, "next", json!({ "change": { "store": { "kind": "etcd" } } }));
    let witness = Witness::at_intervals(cluster, std::time::Duration::from_millis(200));
    await_end(cluster, "next");
    cluster.on_each(|node| assert_served_by(node, Some("next")));
    undo(cluster, "next");
    cluster.on_each(|node| assert_served_by(node, None));
    witness.finish().assert_nothing_lost();
}

fn await_not_ready(cluster: &Cluster, node: &str) {
    cluster.kubectl(&format!("wait node/{node} --for condition=Ready=Unknown --timeout 120s --request-timeout 0"));
}

/// Scenario 19, and the same for a DaemonSet.
pub fn a_node_that_is_off_is_deferred_and_catches_up(cluster: &Cluster) {
    deploy(cluster);
    let (away, strategy) =
        (cluster.node("w3"), "apps.openyurt.io/update-strategy: auto, apps.openyurt.io/max-unavailable: '2'");
    cluster.apply(&daemon_set("agent", strategy, "old"));
    cluster.settle();
    away.unplug();
    await_not_ready(cluster, "w3");
    let workers =
        json!({ "matchExpressions": [{ "key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist" }] });
    roll_out(cluster, "late", with(with(gated("late"), "nodeSelector", workers), "maxUnavailable", json!("50%")));
    cluster.apply(&daemon_set("agent", strategy, "new"));
    await_line(cluster, "late", &["Waiting", "4/5", "w3 is not ready, and catches up"]);
    let is_new = |node: &str| pod_on(cluster, "agent", node).starts_with("new");
    eventually("the other pods are replaced", || ["w1", "w2", "w4", "w5"].into_iter().all(is_new));
    assert!(!is_new("w3") && state(away, "late").is_empty());
    away.plug();
    await_line(cluster, "late", &["Complete", "5/5"]);
    eventually("its pod is replaced", || is_new("w3"));
    cluster.kubectl("delete daemonset/agent rollout/late");
}

/// Scenario 21.
pub fn a_deleted_rollout_starts_nothing_new(cluster: &Cluster) {
    let (node, mut spec) = (cluster.node("w1"), from_w1(gated("doomed")));
    node.sh("touch /root/wait /root/fail");
    spec["change"]["drain"] = json!({ "mode": "always" });
    roll_out(cluster, "doomed", spec);
    node.wait_until("quantyctl status | grep 'run the check'");
    assert!(cluster.is_cordoned(node));
    cluster.kubectl("delete rollout doomed");
    node.sh("rm /root/wait");
    eventually("the offers are withdrawn", || states(cluster, "doomed") == ["", "rolled-back", "", "", "", ""]);
    assert!(!cluster.is_cordoned(node));
    node.sh("rm /root/fail; test ! -e /etc/doomed");
}

/// Scenario 20.
pub fn a_dark_node_stops_the_rollout_and_a_deleted_one_does_not(cluster: &Cluster) {
    let node = cluster.node("w2");
    node.sh("touch /root/wait");
    roll_out(cluster, "dark", from_w1(gated("dark")));
    await_state(node, "dark", "applying");
    node.kill();
    await_line(cluster, "dark", &["Waiting", "1/6", "w2 is not ready in the middle of a change"]);
    cluster.kubectl(r#"patch rollout dark --type merge -p '{"spec": {"maxUnavailable": 3}}'"#);
    cluster.kubectl("wait rollout/dark --for jsonpath={.status.observedGeneration}=2");
    await_line(cluster, "dark", &["Waiting", "1/6"]);
    assert_eq!(["w3", "w4", "w5", "cp1"].map(|name| state(cluster.node(name), "dark")), ["staged"; 4]);
    cluster.kubectl("delete node w2");
    await_line(cluster, "dark", &["Complete", "5/5"]);
}

pub fn to_newest() -> Value {
    json!({ "change": { "kubernetes": { "version": LATER[2], "mirror": "file:///srv/k8s" } } })
}

pub fn one_rollout_takes_three_minors(cluster: &Cluster) {
    provide(cluster, &LATER);
    deploy(cluster);
    cluster.kubectl("create deployment app --replicas 2 --image registry.k8s.io/pause:3.10");
    plugin(cluster, "plan --kubernetes 1.34.3 --mirror file:///srv/k8s")
        .is(0, &["1. control planes to v1.32", "4. workers to v1.34.3"]);
    roll_out(cluster, "newest", to_newest());
    await_end(cluster, "newest");
    cluster.settle();
    let mut flights = Vec::new();
    for node in &cluster.nodes {
        assert_at(cluster, node, LATER[2]);
        let hops = node.sh("journalctl -o cat SYSLOG_IDENTIFIER=quantyd | grep -c '^drain the node: done'");
        assert_eq!(hops, if node.is_control_plane() { "3" } else { "1" }, "the drains of {}", node.name);
        let spans = node.sh("quantyctl history --json | jq -r '.changes[].history[-2:] | map(.at) | join(\" \")'");
        flights.extend(
            spans.lines().map(|line| line.split_once(' ').map(|(from, to)| [from, to].map(String::from)).unwrap()),
        );
    }
    flights.sort();
    assert!(flights.windows(2).all(|pair| pair[0][1] < pair[1][0]), "two nodes changed at once: {flights:?}");
}
