//! Bad input, which must get a clear error and change nothing.

use quanty_vm::cluster::Cluster;

use super::runtime::{CRUN, apply, assert_unchanged, footprint};

pub fn bad_changes_are_refused_and_change_nothing(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let (before, history) = (footprint(node), node.sh("quantyctl history"));
    for (text, parts) in [
        ("name = \"a\"\n[runtime\n".to_owned(), &["/root/bad.toml", "line 2"][..]),
        (CRUN.replace("oci_runtime", "oci_runtim"), &["line 5", "unknown field `oci_runtim`", "`oci_runtime`"]),
        (CRUN.replace("\"crun\"", "\"../../etc/x\""), &["not a valid name"]),
        (CRUN.replace("containerd", "docker"), &["unknown variant `docker`", "cri-o"]),
        (format!("{CRUN}data_dir = '/var/lib/../../etc'"), &["without `..`"]),
    ] {
        node.write("/root/bad.toml", &text);
        node.run("quantyctl apply /root/bad.toml").is(2, parts);
        let put =
            "curl -sS --unix-socket /run/quanty/api.sock -X PUT --data-binary @/root/bad.toml localhost/v1/changes/a";
        assert_eq!(node.json(put)["status"], 400);
    }
    node.run("quantyctl apply /dev/zero").is(2, &["at most 4 MiB"]);
    node.run("quantyctl apply /root/none.toml").is(2, &["cannot read /root/none.toml"]);
    node.run("quantyctl rollback ../x").is(2, &["not a valid name"]);
    node.run("quantyctl upgrade unheard-of").is(2, &["no change named unheard-of"]);
    node.run("setpriv --reuid=65534 quantyctl status").is(2, &["takes root"]);
    node.run("curl -sS --path-as-is --unix-socket /run/quanty/api.sock localhost/v1/changes/..%2F..")
        .is(0, &["not a valid name"]);
    for (change, cause) in [
        (format!("{CRUN}data_dir = '/var/lib/etcd'"), "/var/lib/etcd already exists"),
        (format!("{CRUN}data_dir = '/var/lib/quanty/data'"), "deleted when quanty is removed"),
        ("[runtime]\nkind = 'cri-o'".into(), "crio is not on this node"),
        (format!("{CRUN}[[check]]\ncommand = ['/root/absent']"), "/root/absent is not a program"),
    ] {
        apply(node, "unfit", &change);
        node.run("quantyctl plan /root/unfit.toml").is(2, &[cause]);
    }
    assert_eq!(node.sh("quantyctl history"), history);
    assert_unchanged(node, &before);
}

pub fn downloads_are_verified(cluster: &Cluster) {
    let node = cluster.node("cp1");
    node.sh("mkdir -p /root/www/x; cd /root/www; cp /usr/bin/true containerd; touch x/readme; \
         tar -czf climbs.tgz -P -C x ../containerd; tar -czf empty.tgz x; tar -czf whole.tgz containerd; head -c 3000 whole.tgz >cut.tgz; \
         cp /vm/kubernetes/1.31.4/images/kube-proxy.tar .; tar -xf kube-proxy.tar -C x; \
         sed -i 's|registry.k8s.io/kube-proxy:v1.31.4|example.org/app:2|' x/manifest.json; sed -i 's/PATH=/PATH=:/' x/config.json; \
         tar -C x -cf app.tar manifest.json config.json layer.tar; \
         systemd-run --unit=www busybox httpd -f -p 127.0.0.1:8099 -h /root/www");
    node.wait_until("curl -fsI localhost:8099/app.tar");
    let (before, history) = (footprint(node), node.sh("quantyctl history"));
    let from = |file: &str, summed: &str| {
        let sum = node.sh(&format!("sha256sum </root/www/{summed} | cut -c-64"));
        format!("from = {{ url = 'http://localhost:8099/{file}?signature=secret', sha256 = '{sum}' }}")
    };
    for (file, summed, cause) in [
        ("whole.tgz", "cut.tgz", "but the Change expects"),
        ("absent.tgz", "cut.tgz", "404"),
        ("climbs.tgz", "climbs.tgz", "\"../containerd\" leaves the archive's directory"),
        ("empty.tgz", "empty.tgz", "no program named containerd"),
        ("cut.tgz", "cut.tgz", "not a whole tar"),
    ] {
        let refused = node.run(&apply(node, "fetched", &format!("{CRUN}{}", from(file, summed)))).is(2, &[file, cause]);
        assert!(!refused.stderr.contains("secret"));
    }
    assert_eq!(node.sh("quantyctl history"), history);
    assert_eq!(node.sh("find /var/lib/quanty -name 'scratch*'"), "");
    assert_unchanged(node, &before);

    let has_app = "ctr -n k8s.io images ls -q | grep -x example.org/app:2";
    node.run(&apply(
        node,
        "misnamed",
        &format!("[[image]]\nname = 'example.org/other:2'\n{}", from("kube-proxy.tar", "kube-proxy.tar")),
    ))
    .is(1, &["under that name"]);
    apply(node, "app", &format!("[[image]]\nname = 'example.org/app:2'\n{}", from("app.tar", "app.tar")));
    node.sh("quantyctl stage /root/app.toml; systemctl stop www");
    assert!(!node.holds(has_app));
    node.sh(&format!("quantyctl upgrade; {has_app}; quantyctl rollback"));
    assert!(!node.holds(has_app));
}
