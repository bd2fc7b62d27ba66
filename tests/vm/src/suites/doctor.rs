//! Breaks a node by hand while innocent changes are open, and checks doctor's one finding and its remedy.

use quanty_vm::{cluster::Cluster, eventually, node::Node};
use serde_json::Value;

use super::{
    runtime::{CRUN, apply},
    store::ETCD,
};

const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

#[track_caller]
fn read_findings(node: &Node) -> Vec<Value> {
    let outcome = node.run("quantyctl doctor --json");
    let diagnosis: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let findings = diagnosis["findings"].as_array().unwrap_or_else(|| panic!("{outcome:?}")).clone();
    assert_eq!(outcome.code, i32::from(!findings.is_empty()), "{outcome:?}");
    findings
}

/// Asserts that `findings` is a single finding whose problem contains `problem`, and returns its `next`.
#[track_caller]
fn assert_only_finding(findings: &[Value], problem: &str, implicated: Option<&str>) -> String {
    let [finding] = findings else { panic!("expected one finding about {problem:?}: {findings:#?}") };
    assert!(finding["problem"].as_str().unwrap().contains(problem), "{problem:?} is missing from {finding:#}");
    assert_eq!(finding["implicated"].as_str(), implicated, "{finding:#}");
    finding["next"].as_str().unwrap().to_owned()
}

/// For a fault that takes time to show. Returns the first findings in which `text` appears.
#[track_caller]
fn wait_for_findings(node: &Node, text: &str) -> Vec<Value> {
    let mut findings = Vec::new();
    eventually(&format!("doctor reports {text:?}"), || {
        findings = read_findings(node);
        findings.iter().any(|finding| finding.to_string().contains(text))
    });
    findings
}

#[track_caller]
fn wait_until_healthy(node: &Node) {
    node.wait_until("quantyctl doctor");
}

pub fn each_fault_of_a_worker_is_one_finding(cluster: &Cluster) {
    let node = cluster.node("w1");
    wait_until_healthy(node);
    check_missing_oci_runtime(node, "runc");
    node.sh(&apply(node, "innocent", CRUN));
    wait_until_healthy(node);
    check_missing_oci_runtime(node, "crun");
    check_cordon(cluster, node);
    check_stopped_units(node);
    check_kubelet_config_typo(node);
    check_empty_kubelet_certificate(node);
    check_invalid_settings_and_damaged_plan(node);
    check_missing_cni_config(cluster, node);
    node.sh("quantyctl rollback innocent");
}

fn check_missing_oci_runtime(node: &Node, program: &str) {
    let path = node.sh(&format!("command -v {program}"));
    node.sh(&format!("mv {path} /root/oci-runtime"));
    assert_only_finding(&read_findings(node), &format!("{program} is missing"), None);
    node.sh(&format!("mv /root/oci-runtime {path}"));
}

fn check_cordon(cluster: &Cluster, node: &Node) {
    cluster.kubectl("cordon w1");
    let next = assert_only_finding(&read_findings(node), "cordoned by kubectl", None);
    assert!(next.ends_with("kubectl uncordon w1"), "{next}");
    cluster.kubectl("annotate node w1 quanty.io/cordoned-by=innocent");
    assert_only_finding(&read_findings(node), "cordoned by quanty", Some("innocent"));
    cluster.kubectl("annotate node w1 quanty.io/cordoned-by-");
    cluster.kubectl("uncordon w1");
}

fn check_stopped_units(node: &Node) {
    for (units, problem) in [
        ("kubelet.service", "the kubelet is down"),
        ("quanty-runtime-innocent.service", "the runtime is dead"),
        ("quanty-runtime-innocent.service kubelet.service", "the runtime is dead"),
    ] {
        node.sh(&format!("systemctl stop {units}"));
        let next = assert_only_finding(&read_findings(node), problem, None);
        assert_eq!(next, format!("systemctl start {units}"));
        node.sh(&next);
        wait_until_healthy(node);
    }
}

fn check_kubelet_config_typo(node: &Node) {
    // The first is not YAML. The second is, so only the kubelet's log can name the file.
    for typo in ["maxPods: [", "maxPods: many"] {
        node.sh(&format!("cp {KUBELET_CONFIG} /root/config.yaml; echo '{typo}' >>{KUBELET_CONFIG}"));
        node.sh("systemctl restart kubelet");
        node.wait_until("! systemctl is-active kubelet");
        let next = assert_only_finding(&read_findings(node), "the kubelet is down", None);
        assert_eq!(next, format!("correct {KUBELET_CONFIG}, then run: systemctl restart kubelet.service"));
        node.sh(&format!("cp /root/config.yaml {KUBELET_CONFIG}; systemctl restart kubelet"));
        wait_until_healthy(node);
    }
}

fn check_empty_kubelet_certificate(node: &Node) {
    node.sh(&format!("cp {KUBELET_CERTIFICATE} /root/client.pem; : >{KUBELET_CERTIFICATE}"));
    let problem = format!("client certificate in {KUBELET_CERTIFICATE} is empty");
    assert_only_finding(&read_findings(node), &problem, None);
    node.sh("systemctl restart kubelet");
    node.wait_until("! systemctl is-active kubelet");
    assert_only_finding(&read_findings(node), &problem, None);
    node.sh(&format!("cat /root/client.pem >{KUBELET_CERTIFICATE}; systemctl restart kubelet"));
    wait_until_healthy(node);
}

fn check_invalid_settings_and_damaged_plan(node: &Node) {
    let plan = "/var/lib/quanty/changes/innocent/plan.json";
    node.write("/etc/quanty/config.d/typo.toml", "no_such_setting = 1\n");
    node.sh(&format!("cp {plan} /root/plan.json; : >{plan}; systemctl stop kubelet"));
    let findings = read_findings(node);
    assert_eq!(findings.len(), 3, "{findings:#?}");
    assert_only_finding(&findings[..1], "kubelet.service is stopped", None);
    assert_only_finding(&findings[1..2], plan, Some("innocent"));
    assert_only_finding(&findings[2..], "/etc/quanty/config.d/typo.toml", None);
    node.sh(&format!("rm /etc/quanty/config.d/typo.toml; cp /root/plan.json {plan}; systemctl start kubelet"));
    wait_until_healthy(node);
}

fn check_missing_cni_config(cluster: &Cluster, node: &Node) {
    node.sh("cp /etc/cni/net.d/10-vm.conflist /root; rm /etc/cni/net.d/10-vm.conflist");
    cluster.kubectl("wait node w1 --for condition=Ready=false --timeout 60s");
    let next = assert_only_finding(&read_findings(node), "NetworkReady", None);
    assert!(next.contains("CNI configuration in /etc/cni/net.d"), "{next}");
    node.sh("cp /root/10-vm.conflist /etc/cni/net.d");
    wait_until_healthy(node);
}

pub fn each_fault_of_a_control_plane_is_one_finding(cluster: &Cluster) {
    let node = cluster.node("cp1");
    node.sh(&apply(node, "swap", ETCD));
    node.sh(&apply(node, "certs", "credentials.renew = ['kubelet', 'control-plane']"));
    wait_until_healthy(node);
    check_api_server_flag_typo(node);
    check_stopped_and_lost_store(node);
    check_renewal_of_empty_kubelet_certificate(node);

    node.sh("quantyctl commit --yes; systemctl stop quanty-store-swap");
    let next = assert_only_finding(&read_findings(node), "the store is down", None);
    node.sh(&next);
    wait_until_healthy(node);
}

fn check_api_server_flag_typo(node: &Node) {
    node.sh(&format!("cp {API_SERVER_MANIFEST} /root/manifest.yaml"));
    node.sh(&format!(r"sed -i 's|- kube-apiserver$|&\n    - --audit-log-pth=/x|' {API_SERVER_MANIFEST}"));
    let findings = wait_for_findings(node, "unknown flag: --audit-log-pth");
    let next = assert_only_finding(&findings, "the static pod kube-apiserver is down", None);
    assert!(next.starts_with(&format!("correct {API_SERVER_MANIFEST}")), "{next}");
    node.sh(&format!("cp /root/manifest.yaml {API_SERVER_MANIFEST}"));
    wait_until_healthy(node);
}

fn check_stopped_and_lost_store(node: &Node) {
    node.sh("systemctl stop quanty-store-swap");
    let start = assert_only_finding(&read_findings(node), "the store is down", None);
    assert_eq!(start, "systemctl start quanty-store-swap.service");

    node.sh(&format!("mv /var/lib/quanty-store-swap/member /var/lib/member; {start}"));
    let next = assert_only_finding(&read_findings(node), "/var/lib/quanty-store-swap is gone", Some("swap"));
    assert_eq!(next, "quantyctl rollback swap --accept-data-loss");
    node.sh(&format!("mv /var/lib/member /var/lib/quanty-store-swap; {start}"));
    wait_until_healthy(node);
}

fn check_renewal_of_empty_kubelet_certificate(node: &Node) {
    node.sh(&format!(": >{KUBELET_CERTIFICATE}"));
    let next = assert_only_finding(&read_findings(node), "the kubelet's client certificate", None);
    node.run(&next).is(0, &["is applied"]);
    wait_until_healthy(node);
}
