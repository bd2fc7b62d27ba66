//! Distributions other than kubeadm, as rebuilt layouts: the real kubelet and containerd on a real cluster, under units
//! and files that are arranged as each distribution arranges them.

use quanty_vm::{
    KUBERNETES,
    cluster::{Cluster, provide_kubernetes},
    eventually,
    node::Node,
};

use super::{
    in_place::containers,
    runtime::{CRUN, apply, assert_unchanged, footprint},
};

const CONFIG: &str = "/root/kubeadm/config.yaml";

fn stand_in(name: &str, version: &str) -> String {
    include_str!("../../files/embedding").replace("@NAME@", name).replace("@VERSION@", version)
}

/// Takes the worker off kubeadm's unit, and starts the given one. `files` is a script that arranges the rest.
fn arrange<'a>(cluster: &'a Cluster, unit: &str, service: &str, files: &str) -> &'a Node {
    let node = cluster.node("w1");
    node.sh("test -d /root/kubeadm || { mkdir /root/kubeadm; mv /var/lib/kubelet/*.{yaml,env} /usr/lib/systemd/system/kubelet.service* /root/kubeadm; }
        for unit in /etc/systemd/system/{kubelet,k3s,rke2,k0s,snap}*.service; do test ! -e $unit || { systemctl stop ${unit##*/}; rm $unit; }; done
        systemctl stop kubelet || true; systemctl disable --now containerd; rm -rf /etc/kubernetes/manifests");
    node.write(&format!("/etc/systemd/system/{unit}.service"), &format!("[Service]\nKillMode=process\nDelegate=yes\nRestart=always\n{service}\n[Install]\nWantedBy=multi-user.target\n"));
    node.sh(&format!("put() {{ mkdir -p ${{1%/*}}; cat >$1; }}\n{files}\nsystemctl enable {unit}"));
    node.reboot_until(&format!("systemctl is-active {unit}"));
    node.wait_until("pgrep -x kube-proxy");
    cluster.settle();
    node
}

fn max_pods_become(cluster: &Cluster, count: &str) {
    eventually("the Node says so", || cluster.kubectl("get node w1 -o jsonpath={.status.capacity.pods}") == count);
}

fn change_and_return(cluster: &Cluster, node: &Node, distribution: &str) {
    assert_eq!(node.json("quantyctl inspect --json")["distribution"], distribution);
    let (before, running) = (footprint(node), containers(node));
    let is_built_in = ["k3s", "rke2", "k0s"].contains(&distribution);
    node.run(&apply(node, "store", "store.kind = 'etcd'")).is(2, &["cannot apply [store] on"]);
    node.sh(&apply(node, &format!("{distribution}-tuned"), "kubelet.maxPods = 55"));
    max_pods_become(cluster, "55");
    // A node in a container cannot restart containerd under its pods.
    assert!(is_built_in || containers(node) == running);

    node.sh(&apply(node, distribution, CRUN));
    let proxy_runs_on = |socket: &str| {
        node.wait_until(&format!(
            "test $(pgrep -cx kube-proxy) = 1 && ps -o args= $(ps -o ppid= $(pgrep -x kube-proxy)) | grep {socket}"
        ))
    };
    proxy_runs_on("quanty-runtime");
    node.reboot_until("pgrep -x kube-proxy");
    proxy_runs_on("quanty-runtime");
    max_pods_become(cluster, "55");
    node.sh(&format!("quantyctl rollback; quantyctl rollback {distribution}-tuned"));
    proxy_runs_on("-v quanty-runtime");
    max_pods_become(cluster, "110");
    assert!(!cluster.is_cordoned(node));
    assert_unchanged(node, &before);
}

fn with_containerd(service: &str) -> String {
    format!("{service}\n[Unit]\nWants=containerd.service\nAfter=containerd.service")
}

pub fn kubespray(cluster: &Cluster) {
    let service =
        "EnvironmentFile=-/etc/kubernetes/kubelet.env\nExecStart=/usr/bin/kubelet $KUBE_LOG_LEVEL $KUBELET_ARGS";
    let files = format!(
        r#"sed 's/^containerRuntimeEndpoint:/containerRuntimeEndpoint :/' {CONFIG} | put /etc/kubernetes/kubelet-config.yaml
        printf 'KUBELET_ARGS="--config=/etc/kubernetes/kubelet-config.yaml \\\n--kubeconfig=/etc/kubernetes/kubelet.conf"\n' | put /etc/kubernetes/kubelet.env"#
    );
    let node = arrange(cluster, "kubelet", &with_containerd(service), &files);
    change_and_return(cluster, node, "kubespray");
    node.sh(&format!("{}; quantyctl rollback", apply(node, "renewed", "credentials.renew = ['kubelet']")));
}

/// The kubelet has no static pods, and logs in through a program. A service account stands in for the cloud's identity.
pub fn eks(cluster: &Cluster) {
    cluster.kubectl("create serviceaccount node");
    cluster.kubectl("create clusterrolebinding node --clusterrole cluster-admin --serviceaccount default:node");
    let token = cluster.kubectl("create token node --duration 2h");
    let service = "EnvironmentFile=/etc/eks/kubelet/environment\nExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS";
    let files = format!(
        r#"grep -v -e staticPodPath -e rotateCertificates {CONFIG} | put /etc/kubernetes/kubelet/config.json
        printf '#!/bin/sh\necho %q\n' '{{"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": {{"token": "{token}"}}}}' | put /usr/local/bin/aws; chmod +x /usr/local/bin/aws
        sed '/client-key:/d; s|client-certificate:.*|exec: {{apiVersion: client.authentication.k8s.io/v1beta1, command: aws, args: [eks, get-token]}}|' /etc/kubernetes/kubelet.conf | put /var/lib/kubelet/kubeconfig
        echo 'NODEADM_KUBELET_ARGS=--config=/etc/kubernetes/kubelet/config.json --kubeconfig=/var/lib/kubelet/kubeconfig' | put /etc/eks/kubelet/environment"#
    );
    change_and_return(cluster, arrange(cluster, "kubelet", &with_containerd(service), &files), "eks");
}

pub fn aks(cluster: &Cluster) {
    let service = format!(
        "Environment=KUBELET_CONTAINERD_FLAGS=--container-runtime-endpoint=unix:///run/containerd/containerd.sock\n\
         EnvironmentFile=/etc/default/kubelet\nExecStartPre=test -S /run/containerd/containerd.sock\n\
         ExecStart=/usr/bin/kubelet --kubeconfig /etc/kubernetes/kubelet.conf --config {CONFIG} $KUBELET_CONTAINERD_FLAGS $KUBELET_FLAGS"
    );
    let files = "echo KUBELET_FLAGS=--max-pods=110 | put /etc/default/kubelet";
    change_and_return(cluster, arrange(cluster, "kubelet", &with_containerd(&service), files), "aks");
}

pub fn gke_and_an_unknown_layout(cluster: &Cluster) {
    let service = "EnvironmentFile=/etc/default/kubelet\nExecStart=/home/kubernetes/bin/kubelet $KUBELET_OPTS";
    let files = format!(
        "put /home/kubernetes/bin/kubelet </usr/bin/kubelet; chmod +x /home/kubernetes/bin/kubelet
        echo KUBELET_OPTS=--config {CONFIG} --kubeconfig=/etc/kubernetes/kubelet.conf | put /etc/default/kubelet"
    );
    change_and_return(cluster, arrange(cluster, "kubelet", &with_containerd(service), &files), "gke");

    let node = arrange(cluster, "kubelet", &with_containerd(&service.replace("/home/kubernetes", "/usr")), "");
    node.run(&apply(node, "unknown", CRUN)).is(2, &["`distribution` in /etc/quanty/config.toml"]);
    node.write("/etc/quanty/config.toml", "distribution = 'plain'\n");
    change_and_return(cluster, node, "plain");
    node.sh("rm /etc/quanty/config.toml");
}

fn rancher(cluster: &Cluster, name: &str) {
    provide_kubernetes("1.33.4");
    let (node, asset) = (cluster.node("w1"), if name == "k3s" { "k3s" } else { "rke2.linux-amd64" });
    let (program, release) = (format!("/usr/local/bin/{name}"), format!("{KUBERNETES}+{name}r1"));
    node.write(&program, &stand_in(name, "1.33.4"));
    node.write(&format!("/srv/{name}/v{release}/{asset}"), &stand_in(name, KUBERNETES));
    let files = format!(
        "agent=/var/lib/rancher/{name}/agent; put $agent/kubelet.kubeconfig </etc/kubernetes/kubelet.conf; mkdir -p $agent/pod-manifests
        grep -v -e staticPodPath -e containerRuntimeEndpoint {CONFIG} | put $agent/etc/kubelet.conf.d/00-{name}-defaults.conf
        printf 'kubelet-arg:\\n  - v=1\\n' | put /etc/rancher/{name}/config.yaml
        cd /srv/{name}/*; sha256sum {asset} >sha256sum-amd64.txt"
    );
    arrange(cluster, &format!("{name}-agent"), &format!("ExecStart={program} agent"), &files);
    change_and_return(cluster, node, name);

    let is_at = |version: &str| {
        eventually("the Node says so", || {
            cluster.kubectl("get node w1 -o jsonpath={.status.nodeInfo.kubeletVersion}") == format!("v{version}")
        })
    };
    node.sh(&apply(
        node,
        &format!("{name}-up"),
        &format!("[kubernetes]\nversion = '{release}'\nmirror = 'file:///srv/{name}'"),
    ));
    is_at(KUBERNETES);
    node.sh("quantyctl rollback");
    is_at("1.33.4");
}

pub fn k3s(cluster: &Cluster) {
    rancher(cluster, "k3s");
}

pub fn rke2(cluster: &Cluster) {
    rancher(cluster, "rke2");
}

pub fn k0s(cluster: &Cluster) {
    cluster.node("w1").write("/usr/local/bin/k0s", &stand_in("k0s", KUBERNETES));
    let files = format!(
        "put /var/lib/k0s/kubelet.conf </etc/kubernetes/kubelet.conf; grep -v staticPodPath {CONFIG} | put /var/lib/k0s/kubelet-config.yaml"
    );
    let service = "ExecStart=/usr/local/bin/k0s worker --kubelet-extra-args=--v=1";
    change_and_return(cluster, arrange(cluster, "k0sworker", service, &files), "k0s");
}

pub fn microk8s(cluster: &Cluster) {
    cluster.node("w1").write("/usr/local/bin/kubelite", &stand_in("kubelite", KUBERNETES));
    let files = format!(
        r"cd /var; put snap/microk8s/current/credentials/kubelet.config </etc/kubernetes/kubelet.conf; mkdir -p snap/microk8s/common; ln -sfn /run/containerd snap/microk8s/common/run
        printf '%s\n' '--kubeconfig=${{SNAP_DATA}}/credentials/kubelet.config' --config={CONFIG} '--container-runtime-endpoint=${{SNAP_COMMON}}/run/containerd.sock' |
            put snap/microk8s/current/args/kubelet"
    );
    let node = arrange(
        cluster,
        "snap.microk8s.daemon-kubelite",
        &with_containerd("ExecStart=/usr/local/bin/kubelite"),
        &files,
    );
    change_and_return(cluster, node, "microk8s");
}
