//! YurtHub's routes. Here the test sets the conditions that a controller would.

use quanty_vm::{cluster::Cluster, eventually};
use serde_json::json;

use super::api::{TOKEN, curl};

/// One pod on each worker.
pub fn daemon_set(name: &str, annotations: &str, value: &str) -> String {
    format!(
        r#"
apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: {name}, annotations: {{{annotations}}}}}
spec:
  updateStrategy: {{type: OnDelete}}
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{{name: c, image: "registry.k8s.io/pause:3.10", env: [{{name: PIN, value: {value}}}]}}]"#
    )
}

pub fn an_app_replaces_a_pod_and_lists_pods_offline(cluster: &Cluster) {
    let node = cluster.node("w1");
    cluster.apply(&daemon_set("meter", "", "hunter2"));
    cluster.settle();
    let pod = cluster.kubectl("get pods -l app=meter -o jsonpath={.items[0].metadata.name}");
    let post = |options: &str, pod: &str, verb: &str| {
        let path = format!("/openyurt.io/v1/namespaces/default/pods/{pod}/{verb}");
        let (code, body) = curl(node, &format!("-X POST {TOKEN} {options}"), &path);
        format!("{code} {}", body.as_str().unwrap())
    };
    assert!(post("", &pod, "upgrade").starts_with("403 Pre check update pod failed"));
    assert!(post("", "absent", "upgrade").starts_with("500 Get pod failed"));
    let mark = |image: &str| {
        let patch = json!({ "status": { "conditions": [
            { "type": "PodNeedUpgrade", "status": "True", "message": "controllerrevision: next" },
            { "type": "quanty.io/NextImages", "status": "True", "message": image },
        ]}});
        cluster.kubectl(&format!("patch pod {pod} --subresource status -p '{patch}'"));
    };
    let await_reason = |reason: &str| {
        eventually(reason, || curl(node, TOKEN, "/pods").1.to_string().contains(reason));
    };
    mark("localhost/absent:1");
    assert_eq!(post("", &pod, "imagepull"), format!("200 Image pre-pull requested for pod default/{pod}"));
    await_reason("PullImageFail");
    assert!(post("", &pod, "upgrade").contains("image is not ready, reason: PullImageFail"));
    mark("localhost/busybox:1");
    post("", &pod, "imagepull");
    await_reason("PullImageSuccess");

    node.unplug();
    node.sh("systemctl restart quanty");
    let pods = curl(node, TOKEN, "/pods").1;
    assert_eq!(pods["kind"], "PodList");
    assert!(pods.to_string().contains("PodNeedUpgrade") && !pods.to_string().contains("hunter2"), "{pods}");
    assert_eq!(post("", &pod, "upgrade"), "503 OTA upgrade is not allowed when node is disconnected to cloud");
    node.plug();
    assert!(post("-H 'If-Match: other'", &pod, "upgrade").starts_with("412"));
    node.sh("quantyctl hold busy");
    assert!(post("", &pod, "upgrade").contains("the hold busy"));
    node.sh("quantyctl release busy; ! curl -s localhost:10267/pods");

    node.write("/etc/quanty/config.toml", "yurthub_listen = '127.0.0.1:10267'");
    node.wait_until("curl -fs localhost:10267/pods | grep -q meter");
    let upgrade = format!("-X POST localhost:10267/openyurt.io/v1/namespaces/default/pods/{pod}/upgrade");
    let from_page = format!("-H 'Origin: https://example.org' {upgrade}");
    for (request, code) in [("localhost:10267/v1/status", "404"), (&from_page, "403")] {
        assert_eq!(node.sh(&format!("curl -so /dev/null -w %{{http_code}} {request}")), code);
    }
    assert_eq!(
        node.sh(&format!("curl -s {upgrade}; rm /etc/quanty/config.toml")),
        format!("Start updating pod default/{pod}")
    );
    eventually("the pod is gone", || !curl(node, TOKEN, "/pods").1.to_string().contains(&pod));
    node.wait_until("! curl -s localhost:10267/pods");
    cluster.kubectl("delete daemonset meter");
}
