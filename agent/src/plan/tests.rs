use quanty_api::{CgroupDriver, RuntimeKind};
use serde_json::json;

use super::*;
use crate::{
    host::systemd::Service,
    inspect::{Cluster, Kubelet, Named, RuntimeFacts, StaticPod, credentials::Certificates, store::StoreFacts},
    runtimes::{Runtime, containerd},
};

const CONTAINERD_1: &str = r#"
    version = 2
    root = "/data/containerd"
    imports = ["/etc/containerd/config.toml"]
    grpc.address = "/run/containerd/containerd.sock"
    metrics.address = "127.0.0.1:1338"
    [plugins."io.containerd.grpc.v1.cri"]
    sandbox_image = "example.org/pause:1"
    max_concurrent_downloads = 3
    enable_cdi = false
    cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/site.d" }
    registry.mirrors."docker.io".endpoint = ["https://mirror.example.org/v2/hub"]
    registry.mirrors."edge:5000".endpoint = ["http://edge:5000"]
    registry.configs."example.org".auth.password = "hunter2"
    containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", runtime_path = "", options.SystemdCgroup = true }
    containerd.runtimes.gvisor = { runtime_type = "io.containerd.runsc.v1" }
"#;
const DEFAULTS: &str = "[plugins.'io.containerd.grpc.v1.cri']\nmax_concurrent_downloads = 3\nenable_cdi = true";

pub fn facts() -> Facts {
    let config = containerd::Config { effective: CONTAINERD_1.parse().unwrap(), defaults: DEFAULTS.parse().unwrap() };
    let runtime = RuntimeFacts {
        runtime: Runtime { unit: "containerd.service".into(), socket: "/run/c.sock".into(), ..Runtime::default() },
        kind: Some(RuntimeKind::Containerd),
        service: Service { environment: vec!["HTTPS_PROXY=http://me:hunter2@proxy".into()], ..Service::default() },
        setup: config.setup(&[]),
        containerd: Some(config),
        ..RuntimeFacts::default()
    };
    Facts {
        name: "w1".into(),
        cgroup_version: 2,
        install_dir: "/opt/quanty".into(),
        state_dir: "/var/lib/quanty".into(),
        programs: ["containerd", "crio", "etcd", "quantyd", "quantykube", "runc", "test"]
            .map(|name| (name.into(), format!("/usr/bin/{name}")))
            .into(),
        hooks: Default::default(),
        has_image_policy: false,
        kubelet: Kubelet {
            distribution: crate::distribution::named("kubeadm").unwrap(),
            unit: "kubelet.service".into(),
            service: Service { command: vec!["/usr/bin/kubelet".into(), "$ARGS".into()], ..Service::default() },
            running: true,
            node_name: "w1".into(),
            kubeconfig: "/etc/kubernetes/kubelet.conf".into(),
            words: words(&["/usr/bin/kubelet", "--max-pods=30"]),
            version: None,
            config_file: None,
            config: Default::default(),
            health_url: None,
            endpoint: "unix:///run/c.sock".into(),
            has_image_endpoint: false,
            cgroup_driver: CgroupDriver::Systemd,
            cgroup_root: "/".into(),
            static_pod_dir: Some("/etc/kubernetes/manifests".into()),
        },
        static_pods: Vec::new(),
        runtime: Ok(runtime),
        cluster: Ok(Cluster::default()),
        store: Err("none".into()),
        named: Named {
            certificates: Certificates {
                kubelet_pair: Some("/var/lib/kubelet/pki/client.pem".into()),
                ..Default::default()
            },
            ..Default::default()
        },
    }
}

pub fn change(body: &str) -> Change {
    Change::parse(format!("name = 'x'\n{body}").as_bytes()).unwrap()
}

const CRUN: &str = "[runtime]\nkind = 'containerd'\noci_runtime = '/usr/bin/crun'";

fn static_pod(name: &str, flags: &[&str]) -> (StaticPod, String) {
    let flags: String = flags.iter().map(|flag| format!("    - --{flag}\n")).collect();
    let text = format!(
        "metadata: {{name: {name}}}\nspec:\n  containers:\n  - image: example.org/{name}:v1.33.4\n    command:\n    - {name}\n{flags}    \
         volumeMounts:\n    - mountPath: /var/lib/etcd\n  volumes:\n  - hostPath:\n      path: /var/lib/etcd\n"
    );
    let manifest = format!("/etc/kubernetes/manifests/{name}.yaml").into();
    (StaticPod { manifest, pod: serde_saphyr::from_str(&text).unwrap() }, text)
}

pub fn control_plane() -> Facts {
    let url = "https://127.0.0.1:2379";
    let (api_server, api_manifest) = static_pod(
        "kube-apiserver",
        &[&format!("etcd-servers={url}"), "etcd-cafile=/a", "etcd-certfile=/b", "etcd-keyfile=/c"],
    );
    let (etcd, etcd_manifest) =
        static_pod("etcd", &["data-dir=/var/lib/etcd", "trusted-ca-file=/a", "cert-file=/b", "key-file=/c"]);
    let store = StoreFacts {
        api_manifest,
        servers: url.into(),
        endpoint: crate::inspect::store::endpoint(&api_server).unwrap().1,
        prefix: "/registry".into(),
        stacked_manifest: Some(etcd_manifest),
        party: Default::default(),
        bytes: 0,
        revision: 1_000_000_000,
        api_servers: 1,
        has_alarm: false,
        absent_members: Vec::new(),
        kubeadm_etcd: json!({}),
        socket_proxy: Some("/proxy".into()),
    };
    Facts { static_pods: vec![api_server, etcd], store: Ok(store), ..facts() }
}

/// What the crash matrix runs. A new kind of change joins it with one line here.
pub fn one_of_each_kind() -> Vec<Plan> {
    let from = format!("from = {{ url = 'file:///x', sha256 = '{}' }}", crate::host::disk::checksum_of("\x7fELF"));
    let files = format!(
        "kubelet.maxPods = 40\ndrain.mode = 'always'\ncredentials.renew = ['kubelet']\n\
         [[file]]\npath = '/etc/site.toml'\nmerge.a = 2\nmode = '0600'\nrestart = ['site']\n\
         [[file]]\npath = '/etc/site.d/new/tool'\n{from}"
    );
    let mut worker = facts();
    let source = change(&format!("{CRUN}\n{from}")).downloads().next().unwrap().clone();
    let programs = ["kubeadm", "kubelet"].map(|name| (name.into(), source.clone())).into();
    worker.named.releases =
        vec![crate::releases::Release { version: "1.34.3".parse().unwrap(), programs, images: Vec::new() }];
    worker.kubelet.version = "1.31.4".parse().ok();
    let changes = [
        (worker, "kubernetes.version = '1.34.3'".into()),
        (facts(), format!("{CRUN}\n{from}\n[[file]]\npath = '/etc/containerd/config.toml'\ncontent = 'rejected'")),
        (control_plane(), "store.kind = 'etcd'".into()),
        (facts(), files),
    ];
    changes.iter().map(|(facts, body)| plan(facts, &change(body)).unwrap()).collect()
}

fn written(plan: &Plan, name: &str) -> String {
    let content = plan.apply.iter().find_map(|task| match &task.step {
        Step::WriteFile { path, content, .. } if path.ends_with(name) => Some(content.clone()),
        _ => None,
    });
    content.unwrap_or_else(|| panic!("{name} is not written"))
}

#[test]
fn a_second_containerd_keeps_the_sites_choices_and_shares_nothing() {
    let plan = plan(&facts(), &change(CRUN)).unwrap();
    let config: serde_json::Value = toml::from_str(&written(&plan, "config.toml")).unwrap();
    let cri = &config["plugins"]["io.containerd.grpc.v1.cri"];
    assert_eq!(config["root"], "/data/quanty-runtime-x");
    assert_eq!(config["grpc"], json!({ "address": "/run/quanty-runtime-x/containerd.sock" }));
    assert!(config["metrics"].is_null() && config["imports"].is_null() && cri["max_concurrent_downloads"].is_null());
    assert_eq!((&cri["sandbox_image"], &cri["enable_cdi"]), (&json!("example.org/pause:1"), &json!(false)));
    assert_eq!(cri["registry"]["configs"]["example.org"]["auth"]["password"], "hunter2");
    let options = json!({ "SystemdCgroup": true, "Root": "/run/quanty-runtime-x/oci", "BinaryName": "/usr/bin/crun" });
    assert_eq!(cri["containerd"]["runtimes"]["runc"]["options"], options);
    assert_eq!(cri["containerd"]["runtimes"]["gvisor"], json!({ "runtime_type": "io.containerd.runsc.v1" }));
    assert!(written(&plan, "quanty-runtime-x.service").contains("HTTPS_PROXY=http://me:hunter2@proxy"));
}

#[test]
fn a_containerd_whose_listeners_are_plugins_gets_sockets_of_its_own() {
    let with = |effective: &str| {
        let mut facts = facts();
        facts.runtime.as_mut().unwrap().containerd.as_mut().unwrap().effective = effective.parse().unwrap();
        plan(&facts, &change(CRUN))
    };
    let plan = with("version = 4\nplugins.'io.containerd.server.v1.grpc'.address = '/run/c.sock'").unwrap();
    let config: serde_json::Value = toml::from_str(&written(&plan, "config.toml")).unwrap();
    for (listener, name) in [("grpc", "containerd.sock"), ("ttrpc", "containerd.sock.ttrpc")] {
        let address = &config["plugins"][format!("io.containerd.server.v1.{listener}")]["address"];
        assert_eq!(*address, format!("/run/quanty-runtime-x/{name}"));
    }
    assert!(with("version = 5").unwrap_err().to_string().contains("version 5"));
}

#[test]
fn a_preview_shows_no_secret() {
    let change = change(CRUN);
    let preview = preview::preview(&change, &plan(&facts(), &change).unwrap(), &Default::default());
    let text = serde_json::to_string(&preview).unwrap();
    assert!(text.contains("password = (hidden)") && !text.contains("hunter2"), "{text}");
}

#[test]
fn cri_o_gets_the_old_runtimes_settings_in_its_own_terms() {
    let plan = plan(&facts(), &change("[runtime]\nkind = 'cri-o'")).unwrap();
    let config: serde_json::Value = toml::from_str(&written(&plan, "crio.conf")).unwrap();
    assert_eq!(config["crio"]["network"], json!({ "network_dir": "/etc/cni/site.d", "plugin_dirs": ["/usr/lib/cni"] }));
    assert_eq!(config["crio"]["image"]["pause_image"], "example.org/pause:1");
    assert_eq!(config["crio"]["runtime"]["cgroup_manager"], "systemd");
    let registries: serde_json::Value = toml::from_str(&written(&plan, "90-quanty-runtime-x.conf")).unwrap();
    let hub =
        json!({ "location": "docker.io", "mirror": [{ "location": "mirror.example.org/hub", "insecure": false }] });
    assert_eq!(registries["registry"][0], hub);
}

#[test]
fn quantykube_takes_the_kubelet_to_cgroupfs_and_needs_cgroup_v2() {
    let change = change("[runtime]\nkind = 'quantykube'");
    let plan = plan(&facts(), &change).unwrap();
    assert!(written(&plan, "quanty-runtime-x.service").contains(
        "ExecStart=/usr/bin/quantykube runtime --root /data/quanty-runtime-x --socket /run/quanty-runtime-x/quantykube.sock \
         --cni-conf /etc/cni/site.d --cni-bin /usr/lib/cni --plain-http edge:5000\n"
    ));
    assert!(written(&plan, "zz-quanty.conf").contains(
        "ExecStart=/usr/bin/kubelet $ARGS --container-runtime-endpoint=unix:///run/quanty-runtime-x/quantykube.sock \
         --cgroup-driver=cgroupfs\n"
    ));
    let error = super::plan(&Facts { cgroup_version: 1, ..facts() }, &change).unwrap_err();
    assert!(error.to_string().contains("cgroup v2"));
}

#[test]
fn what_is_already_true_takes_no_step() {
    for body in ["kind = 'containerd'", "kind = 'containerd'\noci_runtime = '/usr/bin/runc'"] {
        assert_eq!(plan(&facts(), &change(&format!("[runtime]\n{body}"))).unwrap().apply, []);
    }
}

#[test]
fn a_swap_does_not_begin_without_the_api_server() {
    let error = plan(&Facts { cluster: Err("unreachable".into()), ..facts() }, &change(CRUN)).unwrap_err();
    assert_eq!(format!("{error:#}"), "a kubelet on a new runtime starts no pods without the API server: unreachable");
}

#[test]
fn pods_are_sorted_as_kubectl_sorts_them() {
    use drain::{Fate, fate};
    let owned = |kind: &str| json!({ "ownerReferences": [{ "kind": kind, "controller": true }] });
    let scratch = json!({ "volumes": [{ "emptyDir": {} }] });
    let key = |pod: serde_json::Value| match fate(&serde_json::from_value(pod).unwrap(), &Default::default()) {
        Fate::Stays => "stays",
        Fate::Evicted => "evicted",
        Fate::Blocks { key, .. } => key,
    };
    assert_eq!(key(json!({ "metadata": owned("ReplicaSet") })), "evicted");
    assert_eq!(key(json!({ "metadata": owned("DaemonSet"), "spec": scratch })), "stays");
    assert_eq!(key(json!({ "metadata": { "annotations": { "kubernetes.io/config.mirror": "1" } } })), "stays");
    assert_eq!(key(json!({ "metadata": owned("ReplicaSet"), "spec": scratch })), "delete_emptydir_data");
    assert_eq!(key(json!({})), "delete_unmanaged_pods");
    assert_eq!(key(json!({ "status": { "phase": "Succeeded" } })), "stays");
}

#[test]
fn a_revision_that_writing_cannot_reach_in_time_is_refused() {
    let planned = |keys: &str| {
        let text = format!("name = 'next'\n[store]\nkind = 'custom'\ncommand = ['/bin/store']\n{keys}");
        plan(&control_plane(), &Change::parse(text.as_bytes()).unwrap()).map(drop).map_err(|it| it.to_string())
    };
    assert!(planned("").unwrap_err().contains("1000000000 writes"));
    assert_eq!(planned("timeout = '24h'"), Ok(()));
    assert_eq!(planned("seed = ['/bin/seed']"), Ok(()));
}
