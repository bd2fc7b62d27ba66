//! What can go wrong while one store follows another.

use quanty_vm::{cluster::Cluster, node::Node, witness::Witness};

use super::{
    runtime::apply,
    store::{API_SERVER, ETCD, ETCDCTL, assert_served_by},
    store_crashes::pause_at,
};

/// Runs the engine in quantyctl, which no watchdog ends while it is paused.
fn paused(node: &Node, point: &str, command: &str, meanwhile: impl FnOnce()) -> quanty_vm::node::Outcome {
    node.sh("systemctl stop quanty.socket quanty-http.socket quanty.service");
    let running = pause_at(node, point, command).expect("it reaches that point");
    meanwhile();
    node.sh("pkill -CONT -x quantyctl");
    let outcome = running.wait();
    node.sh("systemctl start quanty");
    outcome
}

pub fn what_cannot_work_is_refused(cluster: &Cluster) {
    let node = cluster.node("cp1");
    apply(node, "refused", ETCD);
    let etcdctl = format!("{ETCDCTL}2379");
    let api_server = "/etc/kubernetes/manifests/kube-apiserver.yaml";
    let alarm = |action: &str| {
        let curl =
            "curl -fsS --cacert ca.crt --cert server.crt --key server.key https://127.0.0.1:2379/v3/maintenance/alarm";
        format!(
            r#"cd /etc/kubernetes/pki/etcd; {curl} -d '{{"action": "{action}", "alarm": "NOSPACE", "memberID": "1"}}'"#
        )
    };
    // The kubelet is stopped, so that it does not act on the manifests.
    node.sh(&format!("systemctl stop kubelet; cp -a {api_server} /root/api.yaml"));
    for (cause, mend, message) in [
        (alarm("ACTIVATE"), alarm("DEACTIVATE"), "has raised an alarm"),
        (
            format!("{etcdctl} user add root:x; {etcdctl} user grant-role root root; {etcdctl} auth enable"),
            format!("{etcdctl} --user root:x auth disable; {etcdctl} user delete root"),
            "authentication on",
        ),
        (
            format!(
                "sed -i 's|.*--etcd-servers=.*|&\\n    - --etcd-servers-overrides=/events#https://127.0.0.1:1|' {api_server}"
            ),
            format!("cp -a /root/api.yaml {api_server}"),
            "--etcd-servers-overrides",
        ),
        (format!("cp {api_server} {api_server}.bak"), format!("rm {api_server}.bak"), "kube-apiserver.yaml.bak"),
        (
            "systemd-run --unit=squatter -p Type=forking busybox httpd -p 127.0.0.1:2580".into(),
            "systemctl stop squatter".into(),
            "port 2580 is in use",
        ),
    ] {
        node.sh(&cause);
        let outcome = node.run("quantyctl apply /root/refused.toml");
        node.sh(&mend);
        outcome.is(2, &[message]);
    }
    node.sh("systemctl start kubelet");
    assert_served_by(node, None);
}

pub fn leases_and_compactions_reach_the_copy(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let (old, new, standby) = (format!("{ETCDCTL}2379"), format!("{ETCDCTL}2579"), format!("{ETCDCTL}2581"));
    let grant = |store: &str, seconds: u32| node.sh(&format!("{store} lease grant {seconds} | cut -d' ' -f2"));
    let attach = |store: &str, lease: &str| {
        node.sh(&format!("for batch in $(seq 10); do (echo; seq -f \"put /many/$batch/%g x --lease={lease}\" 100; echo; echo) | {store} txn >/dev/null; done"))
    };
    // Its holder keeps it alive at the source only, and the copy outlasts it many times over.
    let short = grant(&old, 3);
    node.sh(&format!("{old} put /short x --lease={short}; systemd-run --unit=holder {old} lease keep-alive {short}"));
    let (mut keyless, many) = (String::new(), grant(&old, 600));
    attach(&old, &many);
    let outcome = paused(node, "catching up", &apply(node, "leases", ETCD), || {
        keyless = grant(&old, 600);
        node.sh(&format!("{old} lease revoke {many}"));
    });
    assert!(!outcome.is(0, &[]).stderr.contains("seeding again"));
    node.sh(&format!(
        "{new} lease timetolive {keyless} | grep 'granted with TTL(600s)'; test -z \"$({new} get --prefix /many)\""
    ));
    node.sh(&format!("sleep 7; {standby} get /short | grep x; systemctl stop holder"));

    // The same again for the standby, with a real expiry, and a compaction.
    attach(&new, &grant(&new, 4));
    node.wait_until(&format!("test -z \"$({standby} get --prefix /many)$({standby} get /short)\""));
    let revision = node.sh(&format!("{new} put /x x -w json | jq .header.revision"));
    node.sh(&format!("{new} compact {revision}"));
    node.wait_until(&format!("{standby} get /x --rev=2 2>&1 | grep compacted"));
    node.run("quantyctl status").is(0, &["an undo takes the live path"]);

    // A standby whose place in the history is compacted away gets the contents anew, and the undo still has them.
    node.sh(&format!("systemctl stop quanty-store-leases-follower; {new} put /x y; {new} put /x z"));
    node.sh(&format!(
        "{new} compact $({new} put /y y -w json | jq .header.revision); systemctl start quanty-store-leases-follower"
    ));
    node.wait_until("quantyctl status | grep 'an undo takes the restart path'");
    let witness = Witness::start(cluster);
    node.run("quantyctl rollback").is(0, &["stopping the API server"]);
    witness.finish().assert_nothing_lost();
    assert_eq!(node.sh(&format!("{old} get /x --print-value-only")), "z");
    assert_served_by(node, None);
}

pub fn a_copy_that_fails_or_diverges_is_not_trusted(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let witness = Witness::start(cluster);
    node.write("/usr/local/bin/etcdutl", "#!/bin/sh\n/usr/bin/etcdutl \"$@\"\ntruncate -s 20000 /var/lib/quanty-store-*/member/snap/db\necho out of space >&2\nexit 1\n");
    node.run(&apply(node, "halfway", ETCD)).is(1, &["out of space"]);
    node.sh("rm /usr/local/bin/etcdutl");
    assert_served_by(node, None);

    let meddle = || drop(node.sh(&format!("{ETCDCTL}2579 put /registry/configmaps/default/forged x")));
    paused(node, "catching up", "quantyctl retry halfway", meddle).is(0, &["seeding again", "halfway is applied"]);
    assert_eq!(node.sh(&format!("{ETCDCTL}2579 get /registry/configmaps/default/forged")), "");
    node.sh("quantyctl rollback");

    let compact = || {
        drop(
            node.sh(&format!("sleep 1; {ETCDCTL}2379 compact $({ETCDCTL}2379 put /x x -w json | jq .header.revision)")),
        )
    };
    paused(node, "comparing the copy", "quantyctl retry halfway", compact)
        .is(0, &["compacted", "seeding again", "halfway is applied"]);
    node.sh("quantyctl rollback");
    witness.finish().assert_nothing_noticed();
}

pub fn a_frozen_api_server_is_thawed_without_quanty(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let (api_server, witness) = (node.sh(API_SERVER), Witness::start(cluster));
    // Thawed before the fence, it writes on to the old store, and the cutover that resumes must not miss that.
    let outcome = paused(node, "fencing the source", &apply(node, "hung", ETCD), || {
        node.wait_until(&format!("ps -o stat= {api_server} | grep -v T"));
        cluster.kubectl("create configmap while-hung");
    });
    if outcome.code == 0 {
        node.sh("quantyctl rollback");
    }
    assert_served_by(node, None);
    cluster.kubectl("delete configmap while-hung");
    witness.finish().assert_nothing_lost();
    assert_eq!(node.sh(API_SERVER), api_server);
}
