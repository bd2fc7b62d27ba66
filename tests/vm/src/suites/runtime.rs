//! Swapping the container runtime.

use quanty_vm::{api::Api, cluster::Cluster, eventually, node::Node};

use super::store_crashes::pause_at;

pub const CRUN: &str = "name = \"crun\"\n\n[runtime]\nkind = \"containerd\"\noci_runtime = \"/usr/bin/crun\"\n";
/// Prints which OCI runtimes started the node's live containers, from the state that each of them keeps.
pub const RUNS_PODS_WITH: &str = "shopt -s nullglob; for state in /run/containerd/runc/k8s.io/*/ /run/quanty-runtime-*/oci/k8s.io/*/; do \
    if [ -e $state/state.json ]; then echo runc; elif [ -e $state/status ]; then echo crun; fi; done | sort -u";
const WEB: &str = "/api/v1/namespaces/default/pods?labelSelector=app%3Dweb";

/// One pod on each worker holds a port of the host, and another has one mapped to it.
const PORT_HOLDERS: &str = r#"
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: host-network}
spec:
  selector: {matchLabels: {app: host-network}}
  template:
    metadata: {labels: {app: host-network}}
    spec:
      hostNetwork: true
      containers:
        - {name: c, image: "localhost/busybox:1", imagePullPolicy: Never, command: [sh, -c, "trap exit TERM; echo $RANDOM$RANDOM >/id; httpd -f -p 9090 & wait"]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: host-port}
spec:
  selector: {matchLabels: {app: host-port}}
  template:
    metadata: {labels: {app: host-port}}
    spec:
      containers:
        - name: c
          image: localhost/busybox:1
          imagePullPolicy: Never
          command: [sh, -c, "trap exit TERM; echo $RANDOM$RANDOM >/id; httpd -f -p 80 & wait"]
          ports: [{containerPort: 80, hostPort: 9091}]
"#;

/// Every file that a change may touch, and every unit and mount of quanty's making.
pub fn footprint(node: &Node) -> String {
    node.sh("find /etc /opt /var/lib/kubelet/*.* -printf '%p %m %U:%G %l\\n' | sort; \
         find /etc/systemd /etc/kubernetes /etc/containerd /var/lib/kubelet/*.* -type f | sort | xargs sha256sum; \
         find /var/lib /run -maxdepth 1 -name 'quanty-*'; grep quanty- /proc/mounts || true; \
         systemctl list-units --all --plain --no-legend 'quanty-runtime-*' 'quanty-st*'")
}

#[track_caller]
pub fn assert_unchanged(node: &Node, before: &str) {
    let after = footprint(node);
    let only_in = |a: &str, b: &str| {
        a.lines().filter(|line| !b.lines().any(|other| other == *line)).collect::<Vec<_>>().join("\n")
    };
    assert!(
        after == before,
        "{} changed.\nGone:\n{}\nNew:\n{}",
        node.name,
        only_in(before, &after),
        only_in(&after, before)
    );
}

/// Gives a Change a name of its own, and returns the command that applies it.
pub fn apply(node: &Node, name: &str, change: &str) -> String {
    let body = change.strip_prefix("name = \"crun\"\n").unwrap_or(change);
    node.write(&format!("/root/{name}.toml"), &format!("name = \"{name}\"\n{body}"));
    format!("quantyctl apply /root/{name}.toml")
}

pub fn state(node: &Node, name: &str) -> String {
    node.sh(&format!("quantyctl history --json | jq -r '.changes[] | select(.name == \"{name}\") | .state'"))
}

/// The kubelet is on `unit`, and no container, shim, address or port rule belongs to a pod that it does not have.
#[track_caller]
fn assert_runs_only_on(node: &Node, unit: &str, oci_runtime: &str) {
    let runtime = &node.json("quantyctl inspect --json")["runtime"];
    assert_eq!(runtime["unit"], format!("{unit}.service"));
    assert_eq!(node.sh(RUNS_PODS_WITH), oci_runtime);
    let socket = runtime["endpoint"].as_str().unwrap().trim_start_matches("unix://").replace("/var/run", "/run");
    let strays = node.sh(&format!(
        "(pgrep -af '^[^ ]*containerd-shim' | grep -v -- '-address {socket}'; \
          iptables -t nat -S | grep -sohE '[0-9a-f]{{64}}' - /proc/[0-9]*/cgroup /var/lib/cni/networks/vm/10.* | sort -u >/tmp/seen; \
          ctr -a {socket} -n k8s.io containers ls -q | grep -vxFf - /tmp/seen) || true"
    ));
    assert_eq!(strays, "", "left behind on {}", node.name);
}

#[track_caller]
fn assert_as_it_was(cluster: &Cluster, node: &Node, before: &str) {
    assert!(!cluster.is_cordoned(node));
    cluster.settle();
    assert_unchanged(node, before);
    assert_runs_only_on(node, "containerd", "runc");
}

/// What the two pods of [`PORT_HOLDERS`] answer, which is new with each container.
fn port_holders(node: &Node) -> [String; 2] {
    [9090, 9091].map(|port| {
        let fetch = format!("curl -fsS -m 2 http://{}:{port}/id", node.address());
        node.wait_until(&fetch);
        node.sh(&fetch)
    })
}

fn start_port_holders(cluster: &Cluster) {
    cluster.apply(PORT_HOLDERS);
    cluster.run_workload();
}

#[track_caller]
fn assert_ports_moved(node: &Node, before: [String; 2]) -> [String; 2] {
    let after = port_holders(node);
    assert!(after[0] != before[0] && after[1] != before[1], "an old container still answers");
    after
}

pub fn a_worker_moves_to_crun_and_back_within_its_budget(cluster: &Cluster) {
    start_port_holders(cluster);
    let (node, api) = (cluster.node("w1"), Api::new(cluster, cluster.node("cp1")));
    let (before, ports, pods) = (footprint(node), port_holders(node), api.record(WEB));
    assert!(cluster.pods_on(node, "app=web") >= 5);
    let command = apply(node, "crun", CRUN);

    node.run("quantyctl plan /root/crun.toml")
        .is(0, &["+BinaryName = \"/usr/bin/crun\"", "-containerRuntimeEndpoint", "drained"]);
    assert_unchanged(node, &before);
    node.run(&command).is(0, &["pods evicted", "crun is applied"]);
    assert_eq!(pods.fewest_ready(), 18);
    assert!(!cluster.is_cordoned(node));
    assert_eq!(cluster.pods_on(node, "app=web"), 0);
    cluster.settle();
    assert_runs_only_on(node, "quanty-runtime-crun", "crun");
    let ports = assert_ports_moved(node, ports);

    // What is already true is not done again, under this name or another.
    let kubelet = node.sh("pgrep -x kubelet");
    node.run(&command).is(0, &["crun is applied"]);
    apply(node, "same", CRUN);
    node.run("quantyctl plan /root/same.toml").is(0, &["already is"]);
    assert_eq!(node.sh("pgrep -x kubelet"), kubelet);

    cluster.run_workload();
    assert!(cluster.pods_on(node, "app=web") >= 5);
    let pods = api.record(WEB);
    node.run("quantyctl rollback").is(0, &["crun is rolled-back"]);
    assert_eq!(pods.fewest_ready(), 18);
    assert_as_it_was(cluster, node, &before);
    assert_ports_moved(node, ports);
    node.run("quantyctl rollback").is(0, &["crun is rolled-back"]);
    node.run(&command).is(2, &["quantyctl retry crun"]);
}

pub fn rollback_works_with_everything_broken(cluster: &Cluster) {
    let node = cluster.node("w1");
    cluster.apply(PORT_HOLDERS);
    let before = footprint(node);
    for (name, daemon) in [
        ("frozen", "systemctl kill --signal=STOP quanty"),
        ("dead", "systemctl stop quanty.socket quanty-http.socket quanty.service"),
    ] {
        node.run(&apply(node, name, CRUN)).is(0, &[]);
        cluster.run_workload();
        let ports = port_holders(node);
        // As a cordon that quanty could not lift would be.
        cluster.kubectl(r#"patch node w1 -p '{"metadata": {"annotations": {"quanty.io/cordoned-by": "x"}}, "spec": {"unschedulable": true}}'"#);
        node.unplug();
        node.sh(daemon);
        node.sh(&format!("echo broken >/opt/quanty/runtime-{name}/config.toml; systemctl kill --kill-whom=main -s KILL quanty-runtime-{name}"));
        assert!(node.sh("pgrep -c httpd").parse::<u32>().unwrap() >= 5, "the containers outlive their runtime");

        node.run("quantyctl rollback").is(0, &["does the work itself", "is rolled-back", "the cordon is lifted once"]);
        assert!(!node.holds("pgrep httpd"));
        assert_eq!(node.sh("tr '\\0' ' ' </proc/$(pgrep -x kubelet)/cmdline | grep -c quanty || true"), "0");
        assert_unchanged(node, &before);

        node.plug();
        node.sh("systemctl kill --signal=CONT quanty");
        eventually("the cordon is lifted", || !cluster.is_cordoned(node));
        assert_ports_moved(node, ports);
        assert_as_it_was(cluster, node, &before);
    }
}

pub fn a_runtime_that_fails_leaves_the_node_as_it_was(cluster: &Cluster) {
    let node = cluster.node("w2");
    node.write("/usr/local/bin/no-start", "#!/bin/sh\necho 'cannot open the licence file' >&2\nexit 1\n");
    node.write("/usr/local/bin/no-pods", "#!/bin/sh\necho 'no such syscall' >&2\nexit 1\n");
    // It passes the trial, which is in no pod's cgroup, and so fails only after the switch.
    node.write(
        "/usr/local/bin/no-real-pods",
        "#!/bin/sh\ngrep -qs kubepods config.json && echo 'pods are not supported' >&2 && exit 1\nexec crun \"$@\"\n",
    );
    let (before, kubelet) = (footprint(node), node.sh("pgrep -x kubelet"));

    let custom = "[runtime]\nkind = 'custom'\ncommand = ['no-start']\nsocket = '/run/none.sock'";
    node.run(&apply(node, "no-start", custom)).is(2, &["kube-proxy", "came from no registry", "image_import"]);
    node.run(&apply(node, "no-start", &format!("{custom}\nimage_import = ['true']")))
        .is(1, &["failed to start quanty-runtime-no-start", "cannot open the licence file"]);
    node.run(&apply(node, "no-pods", &CRUN.replace("/usr/bin/crun", "no-pods")))
        .is(1, &["failed to run a trial container"]);
    node.run(&apply(node, "missing", &CRUN.replace("bin/crun", "bin/youki")))
        .is(2, &["/usr/bin/youki is not a program"]);
    assert_eq!(node.sh("pgrep -x kubelet"), kubelet, "these are caught before the kubelet is disturbed");
    assert_as_it_was(cluster, node, &before);

    let late = CRUN.replace("/usr/bin/crun", "no-real-pods") + "timeout = '8s'";
    node.run(&apply(node, "no-real-pods", &late))
        .is(1, &["failed to prove", "quanty-proof-w2 is not running", "RunPodSandbox"]);
    assert_as_it_was(cluster, node, &before);
}

pub fn a_failing_check_leaves_the_node_as_it_was(cluster: &Cluster) {
    let node = cluster.node("w2");
    let before = footprint(node);
    let check = "[[check]]\ncommand = ['sh', '-c', 'test -e /root/fixed || { echo the till is offline; exit 7; }']";
    node.run(&apply(node, "checked", &format!("{CRUN}{check}"))).is(1, &["exit status: 7", "the till is offline"]);
    node.run("quantyctl status")
        .is(0, &["checked is rolled-back", "failed to run the check sh", "the till is offline"]);
    assert_as_it_was(cluster, node, &before);

    // An edit by someone else survives the undo, or is kept where the status says.
    node.run("touch /root/fixed; quantyctl retry checked").is(0, &["checked is applied"]);
    node.sh(
        "echo '# mine' | tee -a /var/lib/kubelet/config.yaml >>/etc/systemd/system/kubelet.service.d/zz-quanty.conf",
    );
    node.run("quantyctl rollback").is(0, &["zz-quanty.conf was edited", "/var/lib/quanty/displaced/"]);
    node.sh("grep -q mine /var/lib/quanty/displaced/*; grep -q mine /var/lib/kubelet/config.yaml; sed -i '/# mine/d' /var/lib/kubelet/config.yaml");
    assert_as_it_was(cluster, node, &before);
}

/// Holds one pod on a node, under a budget that allows no eviction.
fn pin_pod(cluster: &Cluster, node: &Node) {
    cluster.apply(&format!(
        r#"
apiVersion: apps/v1
kind: Deployment
metadata: {{name: pinned, labels: {{test: pinned}}}}
spec:
  selector: {{matchLabels: {{app: pinned}}}}
  template:
    metadata: {{labels: {{app: pinned}}}}
    spec:
      nodeName: {}
      terminationGracePeriodSeconds: 0
      containers: [{{name: c, image: "registry.k8s.io/pause:3.10"}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{name: never, labels: {{test: pinned}}}}
spec: {{maxUnavailable: 0, selector: {{matchLabels: {{app: pinned}}}}}}"#,
        node.name
    ));
    cluster.settle();
}

fn unpin_pod(cluster: &Cluster) {
    cluster.kubectl("delete deployment,pdb -l test=pinned");
}

pub fn a_budget_that_allows_nothing_ends_the_drain_at_its_deadline(cluster: &Cluster) {
    let node = cluster.node("w2");
    pin_pod(cluster, node);
    let (before, kubelet) = (footprint(node), node.sh("pgrep -x kubelet"));
    let change = format!("{CRUN}[drain]\ntimeout = '3s'");
    node.run(&apply(node, "blocked", &change)).is(1, &["ran out of time", "pod default/pinned-", "budget never"]);
    assert_eq!(node.sh("pgrep -x kubelet"), kubelet);
    assert_as_it_was(cluster, node, &before);
    unpin_pod(cluster);
}

pub fn a_pod_remade_elsewhere_under_its_name_is_left_alone(cluster: &Cluster) {
    let node = cluster.node("w2");
    let run_on = |node: &str| {
        let spec = format!(r#"{{"spec": {{"nodeName": "{node}", "terminationGracePeriodSeconds": 0}}}}"#);
        cluster.kubectl(&format!("run twin --image registry.k8s.io/pause:3.10 -l app=twin-{node} --overrides '{spec}' -o jsonpath={{.metadata.uid}}"))
    };
    run_on("w2");
    cluster.kubectl("create pdb twin --selector app=twin-w2 --min-available 1");
    cluster.settle();
    let change = "[[check]]\ncommand = ['true']\n[drain]\nmode = 'always'\n";
    node.run(&apply(node, "unmanaged", change)).is(2, &["default/twin has no controller", "delete_unmanaged_pods"]);

    let draining = node.start(&apply(node, "twin", &format!("{change}delete_unmanaged_pods = true")));
    eventually("the drain begins", || cluster.is_cordoned(node));
    // Held still, the drain next asks about a name that means another pod.
    node.sh("systemctl kill --signal=STOP quanty");
    cluster.kubectl("delete pod twin");
    let uid = run_on("w1");
    node.sh("systemctl kill --signal=CONT quanty");
    draining.wait().is(0, &["twin is applied"]);
    assert_eq!(cluster.kubectl("get pod twin -o jsonpath={.metadata.uid}{.metadata.deletionTimestamp}"), uid);
    node.sh("quantyctl rollback");
    cluster.kubectl("delete pod,pdb twin");
}

pub fn a_cancelled_or_killed_change_leaves_no_cordon(cluster: &Cluster) {
    let node = cluster.node("w2");
    let before = footprint(node);
    pin_pod(cluster, node);
    let applying = node.start(&apply(node, "cancelled", CRUN));
    eventually("the drain begins", || cluster.is_cordoned(node));
    node.run("quantyctl rollback").is(0, &["cancelled is rolled-back"]);
    applying.wait().is(1, &["cancelled is rolled-back"]);
    assert_as_it_was(cluster, node, &before);
    unpin_pod(cluster);

    // A check that never ends holds the change at the point where the most has to be undone.
    let endless = format!("{CRUN}[[check]]\ncommand = ['sleep', '600']\ntimeout = '10m'");
    for (name, interruption) in
        [("killed", "systemctl kill -s KILL quanty"), ("frozen", "systemctl kill -s STOP quanty"), ("rebooted", "")]
    {
        let applying = node.start(&apply(node, name, &endless));
        node.wait_until("pgrep -fx 'sleep 600'");
        if interruption.is_empty() {
            node.reboot();
            applying.wait();
        } else {
            node.sh(interruption);
            applying.wait().is(1, &["is rolled-back", "quanty was stopped"]);
        }
        eventually("it is undone", || state(node, name) == "rolled-back" && !cluster.is_cordoned(node));
        assert_as_it_was(cluster, node, &before);
    }
}

/// Killing a node loses no write, so the test tears the records as a power cut does.
pub fn torn_network_records_hold_up_no_swap_and_no_undo(cluster: &Cluster) {
    start_port_holders(cluster);
    let node = cluster.node("w1");
    let tear = "for record in $(grep -lE 'host-port|undo-proof' /var/lib/cni/results/vm-*); do \
        truncate -s 0 $record; touch -d '1 minute ago' $record; done; test ! -s ${record:?}";
    let (before, ports) = (footprint(node), port_holders(node));
    node.sh(tear);
    node.run(&apply(node, "torn", CRUN)).is(0, &["torn is applied"]);
    let ports = assert_ports_moved(node, ports);

    let undoing = pause_at(node, "put back /etc/kubernetes/manifests/quanty-proof.yaml", "quantyctl rollback");
    node.sh(tear);
    node.reboot();
    undoing.expect("it reaches that point").wait();
    eventually("it is undone", || state(node, "torn") == "rolled-back" && !cluster.is_cordoned(node));
    assert_ports_moved(node, ports);
    assert_as_it_was(cluster, node, &before);
}

pub fn an_operators_cordon_stays(cluster: &Cluster) {
    let node = cluster.node("w2");
    cluster.kubectl("cordon w2");
    node.run(&apply(node, "cordoned", "[[check]]\ncommand = ['true']\n[drain]\nmode = 'always'")).is(0, &[]);
    assert!(cluster.is_cordoned(node));
    node.sh("quantyctl rollback");
    assert!(cluster.is_cordoned(node));
    cluster.kubectl("uncordon w2");
}

/// A containerd that the user configures, on the given cgroup driver.
fn custom_containerd(node: &Node, systemd_cgroup: bool) -> String {
    node.sh(&format!(
        "sed 's/SystemdCgroup = true/SystemdCgroup = {systemd_cgroup}/' /etc/containerd/config.toml >/root/containerd.toml"
    ));
    let ctr = "'ctr', '-a', '/run/custom.sock', '-n', 'k8s.io', 'images'";
    format!(
        "[runtime]\nkind = 'custom'\nsocket = '/run/custom.sock'\n\
         command = ['containerd', '-c', '/root/containerd.toml', '--root={{data_dir}}', '--state={{run_dir}}', '-a', '/run/custom.sock']\n\
         image_import = [{ctr}, 'import', '{{archive}}']\nimage_export = [{ctr}, 'export', '{{archive}}', '{{image}}']\n"
    )
}

pub fn kubelet_and_runtime_end_on_one_cgroup_driver(cluster: &Cluster) {
    let node = cluster.node("w2");
    let (before, kubelet) = (footprint(node), node.sh("pgrep -x kubelet"));
    node.run(&apply(node, "mismatch", &custom_containerd(node, false)))
        .is(1, &["uses the cgroupfs cgroup driver", "kubelet would use systemd"]);
    assert_eq!(node.sh("pgrep -x kubelet"), kubelet);

    node.run(&apply(node, "cgroupfs", "[runtime]\nkind = 'containerd'\ncgroup_driver = 'cgroupfs'"))
        .is(0, &["cgroupfs cgroup driver"]);
    assert_eq!(node.json("quantyctl inspect --json")["kubelet"]["cgroup_driver"], "cgroupfs");
    node.sh("grep -q ':/kubepods/besteffort/pod' /proc/$(pgrep -x kube-proxy)/cgroup");
    node.sh("quantyctl rollback");
    assert_as_it_was(cluster, node, &before);
}

pub fn images_collected_after_staging_are_not_missed(cluster: &Cluster) {
    let node = cluster.node("w2");
    cluster.apply(PORT_HOLDERS);
    cluster.settle();
    let before = footprint(node);
    let remove = |pattern: &str| {
        format!(
            "ctr -n k8s.io images ls | awk '/{pattern}/ {{print $3}}' >/tmp/ids; ctr -n k8s.io images ls | grep -Ff /tmp/ids | cut -d' ' -f1 | xargs ctr -n k8s.io images rm --sync"
        )
    };
    node.sh("ctr -n k8s.io images import /vm/images/etcd.tar");
    apply(node, "collected", &format!("{CRUN}[[image]]\nname = 'registry.k8s.io/etcd:3.5.16-0'"));
    node.sh("quantyctl stage /root/collected.toml");
    // Removing them by hand stands in for the kubelet, which collects only every five minutes.
    node.sh(&remove("etcd|pause"));
    node.run("quantyctl upgrade").is(0, &["collected is applied"]);
    node.sh("ctr -a /run/quanty-runtime-collected/containerd.sock -n k8s.io images ls -q | grep -x registry.k8s.io/etcd:3.5.16-0");

    node.sh(&remove("busybox|kube-proxy"));
    node.run("quantyctl rollback").is(0, &["copied localhost/busybox:1"]);
    assert_as_it_was(cluster, node, &before);
    node.run(&apply(node, "nowhere", "[[image]]\nname = 'localhost:1/absent:1'"))
        .is(2, &["localhost:1/absent:1 is not on this node"]);
}

pub fn archives_and_custom_runtimes_stack_and_commit(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("tar -C /usr -cf /root/containerd.tar bin/{containerd,ctr,containerd-shim-runc-v2,crun}");
    let sum = node.sh("sha256sum </root/containerd.tar | cut -c-64");
    let packed = format!(
        "[runtime]\nkind = 'containerd'\noci_runtime = 'crun'\nfrom = {{ url = 'file:///root/containerd.tar', sha256 = '{sum}' }}"
    );
    node.run(&apply(node, "packed", &packed)).is(0, &["shadow /usr/bin/containerd"]);
    node.sh("pgrep -f '^/opt/quanty/runtime-packed/.*containerd-shim'");
    let on_packed = footprint(node);

    node.run(&apply(node, "custom", &custom_containerd(node, true))).is(0, &[]);
    node.run("quantyctl rollback packed").is(2, &["newest first"]);
    node.sh("quantyctl rollback");
    cluster.settle();
    assert_runs_only_on(node, "quanty-runtime-packed", "crun");
    assert!(
        footprint(node)
            .lines()
            .filter(|it| !it.contains("overlay") && !it.contains("shm"))
            .eq(on_packed.lines().filter(|it| !it.contains("overlay") && !it.contains("shm")))
    );

    node.sh("quantyctl retry custom");
    node.run("quantyctl commit --yes")
        .is(0, &["packed cannot be rolled back", "/var/lib/quanty-runtime-packed", "custom is committed"]);
    assert_eq!(state(node, "packed"), "committed");
    assert_eq!(
        node.sh("ls /opt/quanty; ls /var/lib/quanty/changes/packed"),
        "runtime-custom\nrecord.json\nvalue-checksums.json\nwritten.json"
    );
    node.run("quantyctl rollback").is(2, &["is committed"]);
    node.wait_until("quantyctl doctor");
    assert_runs_only_on(node, "quanty-runtime-custom", "runc");
}

pub fn the_control_plane_moves_and_returns(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let before = footprint(node);
    node.run(&apply(node, "crun", CRUN)).is(0, &["crun is applied"]);
    assert!(!cluster.is_cordoned(node));
    cluster.settle();
    assert_runs_only_on(node, "quanty-runtime-crun", "crun");
    node.run("quantyctl rollback").is(0, &["crun is rolled-back"]);
    assert_as_it_was(cluster, node, &before);
}

/// On Kubernetes 1.31, where kubeadm keeps the socket in a flag and an annotation.
pub fn a_single_node_moves_survives_a_reboot_and_returns(cluster: &Cluster) {
    let node = cluster.node("cp1");
    cluster.kubectl("taint node cp1 node-role.kubernetes.io/control-plane-");
    cluster.run_workload();
    let (before, names) = (footprint(node), cluster.kubectl("get pods -o name"));
    let recorded = || {
        cluster.kubectl(r"get node cp1 -o jsonpath='{.metadata.annotations.kubeadm\.alpha\.kubernetes\.io/cri-socket}'")
    };
    let command = apply(node, "crun", CRUN);
    node.run("quantyctl plan /root/crun.toml")
        .is(0, &["only node, so every pod restarts in place", "API server restarts in place"]);
    node.run(&command).is(0, &["crun is applied"]);
    assert_eq!(cluster.kubectl("get pods -o name"), names, "no pod is evicted");
    assert_eq!(node.sh("pgrep -c httpd"), "20");
    assert_eq!(recorded(), "unix:///run/quanty-runtime-crun/containerd.sock");
    node.sh("grep quanty-runtime-crun /var/lib/kubelet/kubeadm-flags.env");
    cluster.settle();
    assert_runs_only_on(node, "quanty-runtime-crun", "crun");

    node.reboot();
    node.wait_until("test $(pgrep -c httpd) = 20");
    assert_eq!(node.sh(RUNS_PODS_WITH), "crun");
    // The cluster's only API server and store now live in containers of a dead runtime.
    node.sh("echo broken >/opt/quanty/runtime-crun/config.toml; systemctl kill --kill-whom=main -s KILL quanty-runtime-crun");
    node.run("quantyctl rollback").is(0, &["by force", "crun is rolled-back"]);
    assert_eq!(node.sh("pgrep -c httpd"), "20");
    assert_eq!(recorded(), "unix:///var/run/containerd/containerd.sock");
    assert_as_it_was(cluster, node, &before);
}
