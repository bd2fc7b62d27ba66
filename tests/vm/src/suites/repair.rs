//! What an operator has on a broken node.

use quanty_vm::cluster::Cluster;

use super::{
    runtime::{CRUN, apply, assert_unchanged, footprint},
    store_crashes::pause_at,
};

pub fn rollback_works_whatever_became_of_sled(cluster: &Cluster) {
    let node = cluster.node("w1");
    let before = footprint(node);
    let change = "[[file]]\npath = '/etc/hostname'\ncontent = 'x'\n[[file]]\npath = '/etc/site/new'\ncontent = 'x'";
    node.sh(&format!("{}; quantyctl rollback", apply(node, "sled", change)));
    // sled is read only after a crash during an apply. The failure names the step only if sled could be trusted.
    for (damage, failed_step) in [
        ("true", "write /etc/site/new"),
        ("rm -r $PWD", "apply the change"),
        ("truncate -s 160 db", "apply the change"),
        ("head -c 9000 /dev/urandom | tee db conf >snap.0000000000000001", "apply the change"),
        ("touch snap.0000000000000001.generating", "write /etc/site/new"),
    ] {
        let applying = pause_at(node, "write /etc/site/new", "quantyctl retry sled").unwrap();
        assert_eq!(node.sh("cat /etc/hostname"), "x");
        node.sh(&format!("(cd /var/lib/quanty/journal; {damage}); systemctl kill -s KILL quanty"));
        applying.wait();
        node.run("systemctl start quanty; quantyctl rollback").is(0, &["sled is rolled-back"]);
        let failure = node.json("quantyctl history --json | jq '.changes[] | select(.name == \"sled\") | .failure'");
        assert_eq!(failure["step"], failed_step, "after `{damage}`");
        assert_unchanged(node, &before);
    }
}

pub fn a_file_goes_back_on_another_disk_that_is_full(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("mkdir /root/small; mount -t tmpfs -o size=64k tmpfs /root/small; echo old >/root/small/file");
    node.sh(&apply(node, "small", "[[file]]\npath = '/root/small/file'\ncontent = 'new'"));
    node.run("cat /dev/zero >/root/small/fill").is(1, &["No space left"]);
    assert_eq!(node.sh("quantyctl rollback >&2; cat /root/small/file; umount /root/small"), "old");
}

pub fn a_hundred_rounds_leave_every_file_as_it_was(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh(r"mkdir /var/site; cd /var/site; printf '\xef\xbb\xbf# why\r\na = 1\r\n' >a.toml; head -c 99999 /dev/urandom >blob; ln -s blob link
        chown 12:34 a.toml blob; chmod 2750 blob; setfattr -n user.site -v 1 a.toml blob; setfattr -n security.site -v label blob");
    let listing =
        "cd /var/site; find . -printf '%p %m %U:%G %l\\n' | sort; sha256sum a.toml blob; getfattr -dm- a.toml blob";
    let before = node.sh(listing);
    let change = "[[file]]\npath = '/var/site/a.toml'\nmerge.a = 2\n[[file]]\npath = '/var/site/link'\ncontent = 'x'\nmode = '0600'\n\
                  [[file]]\npath = '/var/site/x/y/z'\ncontent = ''";
    node.sh(&apply(node, "rounds", change));
    node.run(listing)
        .is(0, &["./a.toml 644 12:34", "./blob 600 12:34", "./link 777 0:0 blob", "security.site=\"label\""]);
    node.sh("quantyctl rollback; for _ in $(seq 99); do quantyctl retry rounds; quantyctl rollback; done");
    assert_eq!(node.sh(listing), before);
}

pub fn the_doctor_names_the_cause_the_change_and_the_next_command(cluster: &Cluster) {
    let node = cluster.node("w1");
    let await_health = || node.wait_until("quantyctl doctor | grep 'is well'");
    await_health();
    node.sh("echo KUBELET_EXTRA_ARGS=--no-such-flag >/etc/default/kubelet; systemctl restart kubelet");
    node.wait_until("! systemctl is-active kubelet");
    node.run("quantyctl doctor").is(
        1,
        &[
            "the kubelet is down",
            "unknown flag: --no-such-flag",
            "no change is implicated",
            "next: correct /etc/default/kubelet, then run: systemctl restart kubelet",
        ],
    );
    node.sh("rm /etc/default/kubelet; systemctl restart kubelet");
    await_health();

    // A read-only /usr does not stand in the way.
    node.sh("mount --bind /usr /usr; mount -o remount,bind,ro /usr");
    node.run(&apply(node, "in-usr", "[[file]]\npath = '/usr/bin/x'\ncontent = ''"))
        .is(2, &["/usr/bin/x is on a read-only"]);
    node.sh(&apply(node, "ailing", CRUN));
    await_health();
    node.sh("echo broken >/opt/quanty/runtime-ailing/config.toml; systemctl kill --kill-whom=main -s KILL quanty-runtime-ailing");
    node.wait_until("journalctl -u quanty-runtime-ailing | grep 'failed to load TOML'");
    node.run("quantyctl doctor").is(
        1,
        &[
            "config.toml was edited after ailing wrote it",
            "the runtime is dead",
            "failed to load TOML",
            "ailing is implicated",
            "next: correct /opt/quanty/runtime-ailing/config.toml",
        ],
    );
    node.sh("quantyctl rollback ailing; umount --lazy /usr; rm -rf /var/lib/quanty/displaced");
    await_health();

    node.sh("cd /var/lib/kubelet/pki; cp kubelet-client-current.pem /root/good.pem
        openssl req -x509 -key /root/good.pem -subj /CN=old -not_before 20200101000000Z -not_after 20210101000000Z >/root/old.pem
        openssl pkey -in /root/good.pem | cat /root/old.pem - >kubelet-client-current.pem");
    let said = node.run("quantyctl doctor");
    node.sh("cat /root/good.pem >/var/lib/kubelet/pki/kubelet-client-current.pem");
    said.is(1, &["kubelet.conf expired at 2021-01-01", "join the node again"]);
}
