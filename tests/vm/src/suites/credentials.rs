//! Renewing certificates.

use quanty_vm::{cluster::Cluster, node::Node};

use super::{
    in_place::containers,
    runtime::{apply, assert_unchanged, footprint},
    store::{API_SERVER, ETCD, assert_controllers_follow},
};

const KUBELET: &str = "credentials.renew = ['kubelet']";
const BOTH: &str = "credentials.renew = ['kubelet', 'control-plane']";
const SERIAL: &str = "openssl x509 -noout -serial -in /var/lib/kubelet/pki/kubelet-client-current.pem";

fn served(node: &Node, port: u16) -> String {
    node.sh(&format!(
        "openssl s_client -connect $(hostname):{port} </dev/null 2>/dev/null | openssl x509 -noout -serial"
    ))
}

pub fn a_kubelets_certificate_is_renewed_with_no_container_restarted(cluster: &Cluster) {
    let node = cluster.node("w1");
    let (running, old, old_serving) = (containers(node), node.sh(SERIAL), served(node, 10250));
    node.sh(&apply(node, "renewed", KUBELET));
    assert_ne!(served(node, 10250), old_serving);
    assert_ne!(node.sh(SERIAL), old);
    node.unplug();
    let rollback = node.run("quantyctl rollback").is(0, &["renewed is rolled-back"]);
    assert!(!rollback.stdout.contains("did not"), "{}", rollback.stdout);
    node.run("quantyctl retry renewed").is(2, &["gets its certificate from the API server"]);
    node.plug();
    assert_eq!((containers(node), node.sh(SERIAL), served(node, 10250)), (running, old, old_serving));
}

pub fn the_control_plane_serves_with_its_new_certificates(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let serials = || [served(node, 6443), served(node, 2379), node.sh(SERIAL)];
    let (before, old, api_server) = (footprint(node), serials(), node.sh(API_SERVER));
    let command = apply(node, "renewed", BOTH);
    let said = node.sh(&format!(
        "(quantyctl plan /root/renewed.toml; {command}; quantyctl status --json; journalctl -u quanty) 2>&1"
    ));
    assert!(said.contains("renewed is applied") && !said.contains("BEGIN") && !said.contains("LS0tLS1"), "{said}");
    assert!(serials().iter().zip(&old).all(|(new, old)| new != old));
    assert_controllers_follow(cluster, "after-renewal");
    node.sh("quantyctl rollback");
    assert_eq!((serials(), node.sh(API_SERVER)), (old, api_server));
    assert_unchanged(node, &before);
    cluster.settle();
}

pub fn a_swapped_stores_certificates_are_renewed(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let renew = |name: &str, port: u16| {
        let serial =
            format!("openssl s_client -connect 127.0.0.1:{port} </dev/null 2>/dev/null | openssl x509 -noout -serial");
        let old = node.sh(&serial);
        node.sh(&apply(node, name, BOTH));
        assert_ne!(node.sh(&serial), old);
    };
    node.sh(&format!("{}; quantyctl commit --yes", apply(node, "stacked", ETCD)));
    renew("first", 2579);
    // A store that replaces an external one has an authority of its own.
    node.sh(&apply(node, "external", &format!("{ETCD}port = 2679")));
    renew("second", 2679);
}

pub fn a_node_whose_certificates_have_expired_comes_back(cluster: &Cluster) {
    let node = cluster.node("cp1");
    node.sh("cd /etc/kubernetes/pki; expire() { openssl x509 -in $1 -CA $2.crt -CAkey $2.key -not_before 20200101000000Z -not_after 20210101000000Z; }
        for name in apiserver:ca apiserver-etcd-client:etcd/ca etcd/server:etcd/ca; do expire ${name%:*}.crt ${name#*:} >/tmp/c; cp /tmp/c ${name%:*}.crt; done
        pair=/var/lib/kubelet/pki/kubelet-client-current.pem; (expire $pair ca; openssl pkey -in $pair) >/tmp/c; cp /tmp/c $pair");
    node.reboot();
    node.run("quantyctl doctor").is(1, &["apiserver.crt expired", "kubelet.conf expired"]);
    node.run("quantyctl doctor --json | jq -r '.findings[0].next' | sh").is(0, &["is applied"]);
    cluster.settle();
    node.sh("quantyctl doctor");
}

/// It reads admin.conf once, as a manager of a virtual IP address does.
const KUBECONFIG_READER: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: reader, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
    - name: reader
      image: localhost/busybox:1
      command: [sh, -c, "trap exit TERM; cat /admin.conf >/read.conf; httpd -f -p 8001 & wait"]
      volumeMounts: [{name: kubeconfig, mountPath: /admin.conf}]
  volumes: [{name: kubeconfig, hostPath: {path: /etc/kubernetes/admin.conf}}]
"#;

pub fn no_consumer_stays_on_an_old_certificate(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let is_reader_current = "curl -fs localhost:8001/read.conf | cmp - /etc/kubernetes/admin.conf";
    let get_embedded = || {
        node.sh("awk '/client-certificate-data/ {print $2}' /etc/kubernetes/kubelet.conf | base64 -d | openssl x509 -noout -serial")
    };
    node.write("/etc/kubernetes/manifests/reader.yaml", KUBECONFIG_READER);
    node.sh("mv /etc/kubernetes/kubelet.conf /root/; kubeadm init phase kubeconfig kubelet --config /root/kubeadm.yaml; systemctl restart kubelet");
    node.wait_until(is_reader_current);
    cluster.settle();
    let get_serials =
        || [get_embedded(), node.sh(SERIAL), served(node, 10250), node.sh("sha256sum /etc/kubernetes/admin.conf")];
    let old = get_serials();

    node.run(&apply(node, "consumers", BOTH)).is(0, &["kube-system/reader-cp1"]);
    assert!(get_serials().iter().zip(&old).all(|(new, old)| new != old));
    node.sh(is_reader_current);
    node.sh("quantyctl rollback");
    assert_eq!(get_serials(), old);
    node.sh(is_reader_current);
    node.sh(
        "rm /etc/kubernetes/manifests/reader.yaml; mv /root/kubelet.conf /etc/kubernetes/; systemctl restart kubelet",
    );
    cluster.settle();
}
