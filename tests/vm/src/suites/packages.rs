//! Installing quanty, and leaving.

use std::process::Command;

use quanty_vm::{cluster::Cluster, node::Node};

use super::{
    runtime::{CRUN, RUNS_PODS_WITH, apply},
    store::{ETCD, assert_served_by},
};

const NOTE: &str = "[[file]]\npath = '/etc/site/note'\ncontent = 'new'\n";
const REINSTALL: &str = "apt-get install --yes /root/quanty.deb";

#[track_caller]
pub fn assert_no_trace(node: &Node) {
    let names = "find /etc /usr /opt /var/lib /run -iname '*quanty*' -not -path '/run/systemd/*'";
    assert_eq!(node.sh(&format!("{names}; grep quanty /etc/group || true; pgrep -l quanty || true")), "");
}

fn run_a_change(node: &Node) {
    let applied = node.run(&apply(node, "note", NOTE)).is(0, &["note is applied"]);
    assert!(!applied.stderr.contains("does the work itself"), "the daemon is not running");
    assert_eq!(node.sh("cat /etc/site/note; stat -c %G /etc/quanty/token"), "newquanty");
}

pub fn an_upgrade_keeps_the_undo_and_a_revert_leaves_nothing(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh(&apply(node, "crun", CRUN));
    run_a_change(node);
    node.sh("cd /root; dpkg-deb -R quanty.deb next; sed -i 's/^Version:.*/&+next/' next/DEBIAN/control; dpkg-deb -Znone -b next");
    node.run("apt-get install --yes /root/next.deb").is(0, &["1 upgraded"]);
    node.run("quantyctl uninstall").is(2, &["--revert", "--keep"]);
    node.run("quantyctl uninstall --revert").is(0, &["note is undone first", "now remove its package"]);
    node.sh("test ! -e /etc/site; apt-get purge --yes quanty");
    assert_no_trace(node);
    assert_eq!(node.sh(RUNS_PODS_WITH), "runc");
    node.sh(REINSTALL);
}

pub fn dnf_installs_upgrades_and_removes_the_rpm(cluster: &Cluster) {
    let node = cluster.node("w1");
    // The node is Debian, so rpm is told what is there already.
    node.write(
        "/root/base.spec",
        "Name: base\nVersion: 1\nRelease: 1\nSummary: -\nLicense: -\nProvides: systemd dbus /bin/sh\n%description\n%files\n",
    );
    node.sh(r"apt-get purge --yes quanty; cd /root; rpm -qpR quanty.rpm | grep -E '^(lib|ld-|rtld)' | sed 's/^/Provides: /' >provided
        sed -i '/^License/r provided' base.spec; rpmbuild --quiet -bb --define '_rpmdir /root' base.spec; rpm -i */base-1-1.*.rpm");
    let dnf = "dnf --assumeyes --releasever=9 --disablerepo='*'";
    node.sh(&format!("{dnf} install /root/quanty.rpm"));
    run_a_change(node);
    node.sh(&format!(
        "{dnf} reinstall /root/quanty.rpm; systemctl is-active quanty; test -e /usr/share/man/man1/quantyctl.1.gz"
    ));
    node.sh(&format!("quantyctl uninstall --revert; test ! -e /etc/site; {dnf} remove quanty"));
    assert_no_trace(node);
    node.sh(REINSTALL);
}

fn install_by_command(node: &Node, programs: &str) {
    node.sh("apt-get purge --yes quanty");
    node.run(&format!("{programs}/quantyctl install; rm -r {programs}")).is(0, &["from /usr/local/bin"]);
    node.reboot();
    run_a_change(node);
    node.run("quantyctl uninstall --revert").is(0, &["quanty is gone"]);
    assert_no_trace(node);
    node.sh(REINSTALL);
}

pub fn one_command_installs_the_bare_programs(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("mkdir /root/bin; cp /usr/bin/quanty* /root/bin");
    install_by_command(node, "/root/bin");
}

/// Builds the last commit from nothing, which takes minutes.
pub fn cargo_install_gives_a_working_node(cluster: &Cluster) {
    let (node, url) = (cluster.node("w1"), format!("file://{}", std::env::current_dir().unwrap().display()));
    let mut cargo = Command::new("cargo");
    cargo.current_dir("/").env_remove("CARGO_TARGET_DIR").args([
        "install",
        "--quiet",
        "--locked",
        "--profile",
        "node",
        "--git",
        &url,
        "quanty",
        "--root",
    ]);
    assert!(cargo.arg(node.file("/root/.cargo")).status().unwrap().success());
    install_by_command(node, "/root/.cargo/bin");
}

/// Leaves the cluster without quanty, so it comes last.
pub fn the_nodes_run_on_without_quanty(cluster: &Cluster) {
    let (control_plane, worker) = (cluster.node("cp1"), cluster.node("w1"));
    control_plane.sh(&apply(control_plane, "kept", ETCD));
    worker.sh(&apply(worker, "kept", CRUN));
    cluster.kubectl("create deployment app --image registry.k8s.io/pause:3.10");
    control_plane.run("quantyctl uninstall --keep").is(0, &["kept stays"]);
    control_plane.sh("test $(pgrep -cx etcd) = 1; apt-get remove --yes quanty; apt-get install --yes /root/quanty.deb; systemctl is-active quanty");
    control_plane.sh("apt-get purge --yes quanty; test -d /var/lib/etcd/member");
    worker.run("apt-get remove --yes quanty").is(0, &["cannot be rolled back"]);
    cluster.on_each(Node::reboot);
    assert_served_by(control_plane, Some("kept"));
    worker.wait_until("test $(pgrep -cf 'sleep 2147483647$') -ge 3");
    cluster.settle();
    assert_eq!(worker.sh(RUNS_PODS_WITH), "crun");
}
