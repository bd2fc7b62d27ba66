//! A cluster of nodes, set up by kubeadm, with quanty installed from its package.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    KUBERNETES, WORKLOAD, home, images,
    node::{Node, ip},
    shell::run,
};

const TOKEN: &str = "abcdef.0123456789abcdef";
const CERTIFICATE_KEY: &str = "abababababababababababababababababababababababababababababababab";

#[derive(Clone, Copy)]
pub struct Shape {
    pub control_planes: u8,
    pub workers: u8,
    pub version: &'static str,
    /// Whether kubeadm deploys CoreDNS. Its two pods would disturb the tests that count or drain pods.
    pub has_dns: bool,
}

impl Shape {
    pub const fn new(control_planes: u8, workers: u8) -> Self {
        Self { control_planes, workers, version: KUBERNETES, has_dns: false }
    }

    pub const fn with_dns(self) -> Self {
        Self { has_dns: true, ..self }
    }
}

/// Removed when dropped.
pub struct Cluster {
    pub(crate) id: String,
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// The cluster of this name, as far as it exists.
    pub fn find(name: &str) -> Self {
        // Network namespaces and cgroups are global, so two checkouts on one machine need different prefixes.
        let prefix = std::env::var("QUANTY_VM_PREFIX").unwrap_or("quanty".into());
        let id = format!("{prefix}-{name}");
        let names =
            fs::read_dir(dir(&id)).into_iter().flatten().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        Self { nodes: names.map(|name| Node { name, cluster: id.clone() }).collect(), id }
    }

    /// The nodes alone, before kubeadm. Replaces any cluster of this name.
    pub fn boot(name: &str, shape: Shape, package: &Path) -> Self {
        let id = Self::find(name).id.clone();
        let kubernetes = images::kubernetes(shape.version);
        let names =
            (1..=shape.control_planes).map(|n| format!("cp{n}")).chain((1..=shape.workers).map(|n| format!("w{n}")));
        let cluster = Self { nodes: names.map(|name| Node { name, cluster: id.clone() }).collect(), id };
        run!("ip", "netns", "add", &cluster.id);
        for command in ["link set lo up", "link add br0 up type bridge", "addr add 10.77.0.1/24 dev br0"] {
            ip(&cluster.id, command);
        }
        cluster.on_each(|node| {
            node.create(&cluster.nodes, &kubernetes);
            if shape.has_dns {
                // CoreDNS forwards to the node's resolver, and exits if a loopback address leads back to itself.
                node.write("/etc/resolv.conf", &format!("nameserver {}\n", node.address()));
            }
            node.boot();
            let parts = if node.is_control_plane() { "kube-*" } else { "kube-proxy" };
            let archives = format!("/vm/images/*.tar /vm/kubernetes/{}/images/{parts}.tar", shape.version);
            node.sh(&format!("for archive in {archives}; do ctr -n k8s.io images import $archive; done"));
            install(node, package);
        });
        if shape.has_dns {
            cluster.import_dns_image(shape.version);
        }
        cluster
    }

    pub fn up(name: &str, shape: Shape, package: &Path) -> Self {
        let cluster = Self::boot(name, shape, package);

        let first = cluster.node("cp1");
        first.write("/root/kubeadm.yaml", &Self::kubeadm_config(shape));
        first.sh("kubeadm init --config /root/kubeadm.yaml --upload-certs --ignore-preflight-errors=all");
        for node in &cluster.nodes[1..] {
            let role = if node.is_control_plane() {
                format!("--control-plane --certificate-key {CERTIFICATE_KEY}")
            } else {
                String::new()
            };
            let trust = "--discovery-token-unsafe-skip-ca-verification --ignore-preflight-errors=all";
            node.sh(&format!("kubeadm join {}:6443 --token {TOKEN} {trust} {role}", first.address()));
        }
        cluster.settle();
        cluster
    }

    pub fn kubeadm_config(shape: Shape) -> String {
        let config = include_str!("../files/kubeadm.yaml").replace("@VERSION@", shape.version);
        let config = config.replace("@SKIPPED_PHASES@", if shape.has_dns { "" } else { "addon/coredns" });
        config.replace("@TOKEN@", TOKEN).replace("@CERTIFICATE_KEY@", CERTIFICATE_KEY)
    }

    /// Runs work on the network of the cluster's bridge. Sockets and threads that it makes stay there.
    pub fn on_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = fs::File::open(format!("/run/netns/{}", self.id)).unwrap();
        let enter = || nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn on_each(&self, work: impl Fn(&Node) + Sync) {
        std::thread::scope(|scope| self.nodes.iter().for_each(|node| drop(scope.spawn(|| work(node)))));
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> &Node {
        self.nodes.iter().find(|node| node.name == name).unwrap_or_else(|| panic!("{} has no node {name}", self.id))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.node("cp1").sh(&format!("kubectl --request-timeout=60s {arguments}"))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.kubectl(&format!("apply -f - <<'END'\n{manifest}\nEND"));
    }

    /// Waits until every node and every pod is ready, and every DaemonSet and Deployment is complete.
    #[track_caller]
    pub fn settle(&self) {
        let ready = r#"(.status.conditions // [] | any(.type == "Ready" and .status == "True")) and .metadata.deletionTimestamp == null"#;
        self.node("cp1").wait_until(&format!(
            r#"set -o pipefail; kubectl --request-timeout=5s get nodes,pods,daemonsets,deployments -A -o json | jq -e '.items
            | (map(select(.kind == "Node")) | length == {}) and all(
                if .kind == "DaemonSet" then .status.numberReady > 0 and .status.numberReady == .status.desiredNumberScheduled
                elif .kind == "Deployment" then (.status.readyReplicas // 0) == .spec.replicas
                else {ready} end)'"#,
            self.nodes.len()
        ));
    }

    /// Gives every node the CoreDNS image that the kubeadm of `version` deploys.
    pub fn import_dns_image(&self, version: &str) {
        provide_dns_image(version);
        let import = format!("ctr -n k8s.io images import /vm/kubernetes/{version}/images/coredns.tar");
        self.on_each(|node| _ = node.sh(&import));
    }

    /// Waits until every node resolves `kubernetes.default` to its cluster IP through the kube-dns Service.
    #[track_caller]
    pub fn assert_dns_resolves(&self) {
        let server = self.kubectl("-n kube-system get service kube-dns -o jsonpath={.spec.clusterIP}");
        let expected = self.kubectl("-n default get service kubernetes -o jsonpath={.spec.clusterIP}");
        let lookup = format!("busybox nslookup -type=a kubernetes.default.svc.cluster.local {server}");
        for node in &self.nodes {
            node.wait_until(&format!("{lookup} | grep -Fx 'Address: {expected}'"));
        }
    }

    /// Starts the workload afresh, which spreads it evenly over the workers.
    pub fn run_workload(&self) {
        self.kubectl("delete deployment web --ignore-not-found");
        self.settle();
        self.apply(WORKLOAD);
        self.settle();
    }

    pub fn pods_on(&self, node: &Node, selector: &str) -> usize {
        self.kubectl(&format!("get pods -o name -l {selector} --field-selector spec.nodeName={}", node.name))
            .lines()
            .count()
    }

    pub fn is_cordoned(&self, node: &Node) -> bool {
        self.kubectl(&format!("get node {} -o jsonpath={{.spec.unschedulable}}", node.name)) == "true"
    }
}

pub fn install(node: &Node, package: &Path) {
    fs::copy(package, node.file("/root/quanty.deb")).unwrap();
    for beside in fs::read_dir(package.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path()) {
        let to = match beside.extension().and_then(|extension| extension.to_str()) {
            Some("rpm") => "/root/quanty.rpm",
            Some("tar") => "/root/image.tar",
            _ if beside.ends_with("kubectl-quanty") => "/root/kubectl-quanty",
            _ => continue,
        };
        fs::copy(beside, node.file(to)).unwrap();
    }
    node.sh("apt-get install --yes --reinstall --no-install-recommends /root/quanty.deb");
}

/// Makes another version's programs and images appear in /vm/kubernetes on every node.
pub fn provide_kubernetes(version: &str) {
    images::kubernetes(version);
}

/// Makes /vm/kubernetes/VERSION/images/coredns.tar appear on every node. The first call needs Go 1.24 or later.
pub fn provide_dns_image(version: &str) {
    images::build_dns_image(version);
}

fn dir(id: &str) -> PathBuf {
    home().join("clusters").join(id)
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.on_each(Node::destroy);
        let _ = Command::new("ip").args(["netns", "delete", &self.id]).output();
        let _ = Command::new("rm").args(["-rf", "--one-file-system"]).arg(dir(&self.id)).output();
    }
}
