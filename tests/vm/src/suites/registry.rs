//! Pulls from a real registry, which runs on the node itself: containerd takes `localhost` for plain HTTP.

use std::process::Command;

use quanty_vm::{cluster::Cluster, node::Node};

use super::runtime::{CRUN, RUNS_PODS_WITH, apply};

const OPEN: &str = "localhost:5000/app:1";
const LOCKED: &str = "localhost:5001/app:1";
const IMAGES: &str = "ctr -n k8s.io images";

/// Two ports serve one image, which the node then no longer has. The second asks for a password.
fn serve(node: &Node) {
    let download =
        Command::new("apt-get").args(["download", "docker-registry"]).current_dir(node.file("/root")).output();
    assert!(download.as_ref().unwrap().status.success(), "{download:?}");
    node.sh(&format!(
        r#"cd /root; dpkg -x docker-registry_*.deb registry
        echo '{{version: 0.1, storage: {{filesystem: {{rootdirectory: /var/lib/registry}}}}}}' >registry.yaml
        perl -e 'print "site:", crypt("secret", q($2b$05$abcdefghijklmnopqrstuu))' >logins
        serve() {{ systemd-run --quiet "$@" /root/registry/usr/bin/docker-registry serve /root/registry.yaml; }}
        serve -E REGISTRY_HTTP_ADDR=localhost:5000
        serve -E REGISTRY_HTTP_ADDR=localhost:5001 -E REGISTRY_AUTH_HTPASSWD_REALM=site -E REGISTRY_AUTH_HTPASSWD_PATH=/root/logins
        until {IMAGES} push --plain-http {OPEN} localhost/busybox:1; do sleep 0.2; done
        {IMAGES} rm --sync $({IMAGES} ls | grep -F "$({IMAGES} ls | awk '/^localhost.busybox/ {{print $3}}')" | cut -d' ' -f1)"#
    ));
    node.wait_until("test $(curl -so /dev/null -w '%{http_code}' localhost:5001/v2/) = 401");
}

pub fn images_are_pulled_with_and_without_a_secret(cluster: &Cluster) {
    let node = cluster.node("w1");
    serve(node);
    let has = |image: &str| node.holds(&format!("{IMAGES} ls -q | grep -Fx {image}"));
    let wanting = |name: &str, image: &str| node.run(&apply(node, name, &format!("[[image]]\nname = '{image}'")));
    wanting("locked", LOCKED).is(2, &[LOCKED, "name an archive of it"]);
    wanting("open", OPEN).is(0, &["pulling"]);
    assert!(has(OPEN) && !has(LOCKED));
    node.sh(&format!("{IMAGES} rm --sync $({IMAGES} ls -q | grep ^localhost:5000)"));

    cluster.kubectl("create secret docker-registry site --docker-server localhost:5001 --docker-username site --docker-password secret");
    let overrides = r#"{"spec": {"nodeName": "w1", "imagePullSecrets": [{"name": "site"}]}}"#;
    cluster.kubectl(&format!(
        "run app --image {LOCKED} --overrides '{overrides}' --command -- sh -c 'trap exit TERM; sleep 9999 & wait'"
    ));
    cluster.settle();
    // As `discard_unpacked_layers` does. The image runs, and cannot be exported.
    node.sh(&format!(
        "ctr -n k8s.io content rm $(ctr -n k8s.io content get $({IMAGES} ls | awk '$1 == \"{LOCKED}\" {{print $3}}') | jq -r '.layers[].digest')"
    ));
    assert!(!node.holds(&format!("{IMAGES} export /root/app.tar {LOCKED}")));
    // The pause image has the same layer here, and is in no registry.
    let from = format!(
        "{{url = 'file:///vm/images/pause.tar', sha256 = '{}'}}",
        node.sh("sha256sum </vm/images/pause.tar | cut -c-64")
    );
    let change =
        format!("{CRUN}[drain]\nmode = 'never'\n[[image]]\nname = 'registry.k8s.io/pause:3.10'\nfrom = {from}");
    node.run(&apply(node, "crun", &change)).is(0, &[&format!("copied {LOCKED}")]);
    assert_eq!(node.sh(RUNS_PODS_WITH), "crun");
}
