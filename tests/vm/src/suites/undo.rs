//! An undo is dependable, and what quanty says about it is true.

use quanty_vm::{cluster::Cluster, node::Node};
use serde_json::Value;

use super::runtime::{CRUN, apply, assert_unchanged, footprint, state};

const CHANGES: &str = "/var/lib/quanty/changes";

pub fn write_file(path: &str) -> String {
    format!("[[file]]\npath = '{path}'\ncontent = 'new'\n")
}

pub fn get_change(node: &Node, name: &str) -> Value {
    node.json(&format!("quantyctl history --json | jq '.changes[] | select(.name == \"{name}\")'"))
}

pub fn a_damaged_file_affects_only_its_own_change(cluster: &Cluster) {
    let node = cluster.node("w1");
    for name in ["ended", "first", "second", "third"] {
        node.sh(&format!(
            "echo old >/root/{name}.conf; {}",
            apply(node, name, &write_file(&format!("/root/{name}.conf")))
        ));
        if name == "ended" {
            node.sh("quantyctl commit --yes");
        }
    }
    node.sh(&format!(
        "cd {CHANGES}; : >ended/record.json; echo note >notes.txt; cp -r first first.bak; echo OLD >third/saved/0"
    ));
    node.sh("quantyctl status; quantyctl history");

    node.run("quantyctl doctor").is(1, &["third/saved/0 is damaged"]);
    node.run("quantyctl rollback").is(2, &["third/saved/0 is damaged", "--skip-damaged"]);
    assert_eq!((state(node, "third"), node.sh("cat /root/third.conf")), ("applied".into(), "new".into()));
    node.sh("quantyctl rollback second");
    node.run("quantyctl rollback third --skip-damaged").is(0, &["/root/third.conf", "stays as it is"]);
    assert_eq!(node.sh("cat /root/second.conf /root/third.conf"), "old\nnew");

    node.sh(&format!("sed -i s/applied/applieD/ {CHANGES}/first/record.json"));
    node.run("quantyctl rollback").is(2, &["first/record.json is damaged", "name the change"]);
    node.run("quantyctl rollback first").is(2, &["--skip-damaged"]);
    node.run("quantyctl uninstall --revert --yes").is(2, &["first/record.json is damaged"]);
    node.sh(&apply(node, "fourth", "[[file]]\npath = '/root/first.conf'\ncontent = 'newer'"));
    node.run("quantyctl rollback first --skip-damaged").is(2, &["quantyctl rollback fourth"]);
    node.run("quantyctl status").is(0, &["first/record.json is damaged"]);
    node.sh(&format!("rm {CHANGES}/fourth/record.json"));
    node.run("quantyctl rollback fourth").is(2, &["--skip-damaged"]);
    node.sh("quantyctl rollback fourth --skip-damaged");
    node.sh("quantyctl rollback first --skip-damaged");
    assert_eq!(node.sh("cat /root/first.conf"), "old");

    node.sh(&format!("quantyctl retry second; truncate -s 99 {CHANGES}/second/plan.json"));
    node.run("quantyctl rollback second").is(2, &["plan.json is damaged", "quantyctl discard second"]);
    node.sh(&format!("quantyctl discard second; quantyctl discard ended; rm -r /var/lib/quanty/displaced {CHANGES}/notes.txt {CHANGES}/first.bak"));
    assert_eq!(node.sh("cat /root/second.conf"), "new");
}

pub fn no_child_process_outlives_its_operation(cluster: &Cluster) {
    let node = cluster.node("w1");
    let check =
        |script: &str| format!("{}[[check]]\ncommand = ['sh', '-c', '{script}']", write_file("/root/child.conf"));
    let count_children = || node.sh("pgrep -cf '^sleep 98765' || true");

    node.sh(&apply(node, "detached", &check("setsid -f sleep 98765; sleep 98765 &")));
    assert_eq!(count_children(), "0");
    node.sh("quantyctl rollback");

    node.sh("systemctl stop quanty.socket quanty-http.socket quanty");
    let command = apply(node, "orphaned", &check("setsid -f sleep 98765; sleep 98765"));
    node.sh(&format!(
        "{command} & until [ $(pgrep -cf '^sleep 98765') = 2 ]; do sleep 0.05; done; kill -KILL $!; quantyctl rollback"
    ));
    assert_eq!(count_children(), "0");
    node.sh("systemctl start quanty");
}

pub fn only_a_rollback_kills_a_daemon_that_is_slow(cluster: &Cluster) {
    let node = cluster.node("w1");
    let check = "[[check]]\ncommand = ['sh', '-c', 'until rm /root/proceed; do sleep 0.1; done']";
    let pid = node.sh("systemctl show -P MainPID quanty");
    let applying = node.start(&apply(node, "slow", &(write_file("/root/slow.conf") + check)));
    node.wait_until("test -e /root/slow.conf");
    node.sh(&format!("kill -STOP {pid}"));
    let repeated = node.start("quantyctl upgrade slow");
    node.sh(&format!("sleep 3; kill -CONT {pid}; touch /root/proceed"));
    applying.wait().is(0, &[]);
    repeated.wait().is(0, &["quantyctl does the work itself"]);
    assert_eq!((state(node, "slow"), node.sh("systemctl show -P MainPID quanty")), ("applied".into(), pid));
    node.sh("quantyctl rollback");
}

pub fn a_hook_is_told_that_the_change_is_stuck(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.write("/etc/quanty/config.toml", "hooks.after_proof = ['sh', '-c', 'echo $QUANTY_STATE >>/root/states']");
    node.write(
        "/etc/systemd/system/site.service",
        "[Service]\nExecStartPre=test ! -e /run/broken\nExecStart=sleep infinity\n",
    );
    node.sh("systemctl daemon-reload; systemctl start site");
    node.sh(&apply(node, "hooked", &(write_file("/root/site.conf") + "restart = ['site']")));
    node.run("touch /run/broken; quantyctl rollback").is(3, &[]);
    node.sh("rm /run/broken; quantyctl rollback");
    assert_eq!(node.sh("cat /root/states"), "applied\nstuck\nrolled-back");
    node.sh(
        "systemctl stop site; rm /etc/quanty/config.toml /etc/systemd/system/site.service; systemctl daemon-reload",
    );
}

pub fn a_commit_needs_yes_for_earlier_changes_and_survives_damage(cluster: &Cluster) {
    let node = cluster.node("w1");
    for name in ["earlier", "later"] {
        node.sh(&apply(node, name, &write_file(&format!("/root/{name}.conf"))));
    }
    node.run("quantyctl commit").is(2, &["earlier changes", "--yes"]);
    assert_eq!(state(node, "earlier"), "applied");
    node.sh(&format!(": >{CHANGES}/later/written.json; quantyctl commit --yes"));
    assert_eq!([state(node, "earlier"), state(node, "later")], ["committed"; 2]);
}

pub fn a_swap_with_a_file_that_the_old_runtime_rejects_is_rolled_back(cluster: &Cluster) {
    let node = cluster.node("w1");
    let before = footprint(node);
    node.sh(&apply(node, "both", &format!("{CRUN}[[file]]\npath = '/etc/containerd/config.toml'\nmerge.version = 3")));
    node.reboot_until("systemctl is-active kubelet quanty-runtime-both");
    node.sh("quantyctl rollback both");
    assert_unchanged(node, &before);
    cluster.settle();
}

pub fn a_failed_cleanup_is_reported_and_retried(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh(&apply(node, "one", CRUN));
    node.sh(&apply(node, "two", &CRUN.replace("/usr/bin/crun", "/usr/sbin/runc")));
    // A file that is a mount point cannot be removed.
    let unit = "/etc/systemd/system/quanty-runtime-one.service";
    node.run(&format!("mount --bind {unit} {unit}; quantyctl commit --yes")).is(4, &["is not complete", unit]);
    let change = get_change(node, "two");
    assert_eq!((&change["state"], &change["cleanup_pending"]), (&"committed".into(), &true.into()));
    assert!(change["pending_error"].as_str().unwrap().contains(unit), "{change}");
    node.sh(&format!("umount {unit}"));
    node.wait_until(&format!("test ! -e {unit} && test ! -e {CHANGES}/two/plan.json"));
    assert_eq!(get_change(node, "two")["cleanup_pending"], false);
}

pub fn an_uninstall_that_stops_after_a_rollback_says_so(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh(&apply(node, "drained", &format!("drain.mode = 'always'\n{}", write_file("/root/drained.conf"))));
    node.unplug();
    node.run("quantyctl uninstall --revert").is(4, &["still installed", "rolled back drained"]);
    assert!(get_change(node, "drained")["pending_error"].as_str().unwrap().contains("unreachable"));

    // Neither a repair nor the freeing of disk space waits for the uncordon.
    node.sh(&apply(node, "repair", &write_file("/root/repair.conf")));
    node.sh(&format!("quantyctl rollback; quantyctl discard drained; test ! -e {CHANGES}/drained/saved/0"));
    node.plug();
    node.wait_until(&format!("test ! -e {CHANGES}/drained"));
    assert!(!cluster.is_cordoned(node));
}

pub fn expired_certificates_are_renewed_with_an_uncordon_pending(cluster: &Cluster) {
    let node = cluster.node("cp1");
    node.sh(&apply(node, "drained", &format!("drain.mode = 'always'\n{}", write_file("/root/drained.conf"))));
    node.sh("cd /etc/kubernetes/pki; openssl x509 -in apiserver.crt -CA ca.crt -CAkey ca.key -not_before 20200101000000Z -not_after 20210101000000Z >/tmp/c
        cp /tmp/c apiserver.crt");
    node.wait_until("kubectl get nodes 2>&1 | grep 'has expired'");
    node.sh("quantyctl rollback drained");
    assert_eq!(get_change(node, "drained")["uncordon_pending"], true);
    node.sh(&apply(node, "renewal", "credentials.renew = ['control-plane']"));
    node.wait_until("quantyctl status --json | jq -e 'all(.changes[]; .uncordon_pending | not)'");
    node.sh("quantyctl commit --yes");
}

pub fn a_lost_store_is_recovered_under_a_later_change(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let get_serial = || node.sh("openssl x509 -noout -serial -in /etc/kubernetes/pki/apiserver.crt");
    node.sh(&apply(node, "moved", super::store::ETCD));
    node.sh(&apply(node, "certificates", "credentials.renew = ['control-plane']"));
    let serial = get_serial();
    cluster.kubectl("create configmap kept");
    node.run("quantyctl rollback moved --accept-data-loss").is(2, &["quantyctl rollback certificates"]);

    node.sh("sleep 2; rm -rf /var/lib/quanty-store-moved; systemctl kill -s KILL quanty-store-moved");
    node.run("quantyctl rollback moved").is(2, &["--accept-data-loss"]);
    node.sh("quantyctl rollback moved --accept-data-loss");
    cluster.kubectl("delete configmap kept");
    assert_eq!((state(node, "certificates"), get_serial()), ("applied".into(), serial));
    node.sh("quantyctl rollback certificates");
    cluster.settle();
}
