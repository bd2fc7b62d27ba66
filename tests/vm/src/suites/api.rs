//! The local API, and what it lets each caller do.

use quanty_vm::{cluster::Cluster, node::Node};
use serde_json::Value;

use super::runtime::{apply, state};

pub const TOKEN: &str = r#"-H "Authorization: Bearer $(cat /etc/quanty/token)""#;
/// Runs until /root/go exists.
pub const HELD: &str = "[[check]]\ncommand = ['sh', '-c', 'until rm /root/go; do sleep 0.05; done']";

/// The status code and the body of a request to the TCP port.
pub fn curl(node: &Node, options: &str, path: &str) -> (u16, Value) {
    let reply =
        node.sh(&format!("curl -sS -m 60 -w '\\n%{{http_code}} %{{content_type}}' {options} 'localhost:10280{path}'"));
    let (body, last) = reply.rsplit_once('\n').unwrap();
    let (code, kind) = last.split_once(' ').unwrap();
    let is_yurthubs = !path.starts_with("/v1") && code != "401";
    assert_eq!(kind == "application/problem+json", code >= "400" && !is_yurthubs, "{reply}");
    (code.parse().unwrap(), serde_json::from_str(body).unwrap_or(body.into()))
}

pub fn the_token_decides_when_and_nothing_else(cluster: &Cluster) {
    let node = cluster.node("cp1");
    assert_eq!(node.sh("stat -c '%a %U:%G' /etc/quanty/token /run/quanty/api.sock"), "640 root:quanty\n600 root:root");
    apply(node, "leaky", "[[check]]\ncommand = ['sh', '-c', 'test -e /root/pass || { echo hunter2; exit 1; }']");
    node.sh("quantyctl stage /root/leaky.toml");

    // The document lists every route, so a new one is covered here without a new test.
    let (_, document) = curl(node, TOKEN, "/openapi.json");
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (path, method) =
                (path.replace("{name}", "leaky").replace(['{', '}'], ""), format!("-X {}", method.to_uppercase()));
            let expected = if ["/healthz", "/metrics"].contains(&&*path) { 200 } else { 401 };
            for wrong in ["", "-H 'Authorization: Bearer wrong'"] {
                assert_eq!(curl(node, &format!("{method} {wrong}"), &path).0, expected, "{method} {path}");
            }
            if expected == 401 && operation["security"].is_null() {
                assert_eq!(curl(node, &format!("{method} {TOKEN}"), &path).0, 403, "{method} {path}");
            }
        }
    }
    let post = &format!("-X POST {TOKEN}");
    assert_eq!(curl(node, &format!("-X PUT -d @/root/leaky.toml {TOKEN}"), "/v1/changes/leaky").0, 403);
    assert_eq!(curl(node, post, "/v1/changes/leaky/commit").0, 403);
    assert_eq!(curl(node, post, "/v1/upgrade?wiat=true").0, 400);
    assert_eq!(curl(node, TOKEN, "/v1/nothing").0, 404);
    assert_eq!(curl(node, &format!("{post} -H 'If-Match: \"sha256:0\"'"), "/v1/upgrade").0, 412);
    assert_eq!(state(node, "leaky"), "staged");

    let (_, status) = curl(node, TOKEN, "/v1/status");
    assert_eq!((&status["upgrade"]["change"], &status["upgrade"]["can_start"]), (&"leaky".into(), &true.into()));
    let events = node.start(&format!("curl -sN -m 60 -D /tmp/listening {TOKEN} localhost:10280/v1/events > >(sed /rolled-back/q >/tmp/events; pkill -P $$ curl) & wait"));
    node.wait_until("test -s /tmp/listening");
    let (code, failed) = curl(node, post, "/v1/upgrade?wait=true");
    assert_eq!((code, &failed["change"]["state"]), (500, &"rolled-back".into()));
    events.wait();
    let events = node.sh("cat /tmp/events");
    assert!(events.contains(r#""event":"step-started""#), "{events}");
    for seen in ["/v1/status", "/v1/changes", "/v1/changes/leaky"]
        .map(|path| curl(node, TOKEN, path).1)
        .iter()
        .chain([&failed, &events.into()])
    {
        assert!(seen.to_string().contains("exit status: 1") && !seen.to_string().contains("hunter2"), "{seen}");
    }
    node.run("quantyctl status").is(0, &["hunter2"]);

    assert_eq!(curl(node, post, "/v1/upgrade").0, 409);
    node.sh("touch /root/pass");
    let pinned = format!("{post} -H 'If-Match: {}'", failed["change"]["digest"]);
    assert_eq!(curl(node, &pinned, "/v1/changes/leaky/retry?wait=true").1["state"], "applied");
    assert_eq!(curl(node, post, "/v1/upgrade").0, 200);
    assert!(curl(node, "", "/metrics").1.as_str().unwrap().contains("quanty_changes{state=\"applied\"} 1"));
    for _ in 0..2 {
        assert_eq!(curl(node, post, "/v1/rollback?wait=true").1["state"], "rolled-back");
    }

    // systemd holds the port while the daemon is down, and a request starts it.
    node.sh("systemctl stop quanty.service");
    assert_eq!(curl(node, "", "/healthz").0, 200);
    node.run("systemctl show quanty -p Type -p WatchdogUSec; journalctl -u quanty CHANGE=leaky")
        .is(0, &["Type=notify", "=30s", "leaky is applied"]);
}

pub fn a_second_change_is_refused_while_one_runs(cluster: &Cluster) {
    let node = cluster.node("cp1");
    apply(node, "waiting", "[[check]]\ncommand = ['true']");
    let (first, third) = (apply(node, "first", HELD), apply(node, "third", HELD));
    node.sh("quantyctl stage /root/waiting.toml");
    // Its terminal goes away, and the change goes on.
    node.sh(&format!("{first} & until quantyctl status | grep -q 'step 1 of 1'; do sleep 0.05; done; kill -HUP $!"));
    node.run(&third).is(2, &["first is applying"]);
    node.run("quantyctl upgrade waiting").is(2, &["first is applying"]);
    assert_eq!(curl(node, &format!("-X POST {TOKEN}"), "/v1/changes/waiting/upgrade").0, 409);
    assert_eq!(curl(node, &format!("-X POST {TOKEN}"), "/v1/upgrade").0, 202);
    node.run("touch /root/go; quantyctl upgrade").is(0, &["first is applied"]);
    assert_eq!([state(node, "waiting"), state(node, "third")], ["staged", ""]);
    node.sh("quantyctl rollback; quantyctl discard waiting");
    assert_eq!(state(node, "waiting"), "");
}

pub fn the_package_will_not_leave_in_the_middle_of_a_change(cluster: &Cluster) {
    let node = cluster.node("cp1");
    let applying = node.start(&apply(node, "held", HELD));
    node.wait_until("quantyctl status | grep 'held is applying'");
    node.run("dpkg --remove quanty").is(1, &["in the middle of a change"]);
    node.sh("touch /root/go");
    applying.wait().is(0, &[]);
    node.run("dpkg --remove quanty").is(0, &["cannot be rolled back"]);
    node.run("dpkg --install /root/quanty.deb; systemctl is-enabled quanty; quantyctl rollback")
        .is(0, &["held is rolled-back"]);
}

pub fn a_crowd_on_the_port_does_not_hold_up_a_rollback(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh(&apply(node, "crowded", "[[file]]\npath = '/etc/crowded'\ncontent = ''"));
    let spec = r#"{"spec": {"nodeName": "w1", "hostNetwork": true, "terminationGracePeriodSeconds": 0}}"#;
    let script = "for path in healthz metrics v1/status pods; do wget -qSO /dev/null 127.0.0.1:10280/$path 2>&1; done; \
        wget -qSO /dev/null --post-data x 127.0.0.1:10280/v1/rollback 2>&1; true";
    cluster.kubectl(&format!(
        "run nosy --image localhost/busybox:1 --restart Never --overrides '{spec}' --command -- sh -c '{script}'"
    ));
    cluster.kubectl("wait pod/nosy --for=jsonpath={.status.phase}=Succeeded --timeout 60s");
    let codes = node.sh("grep -hoP 'F +HTTP/1.1 \\K\\d+' /var/log/pods/default_nosy_*/*/0.log | xargs");
    assert_eq!(codes, "200 200 401 401 401");
    cluster.kubectl("delete pod nosy");
    node.run("setpriv --reuid 65534 --regid 65534 --clear-groups cat /etc/quanty/token").is(1, &["Permission denied"]);

    // The connections are still open when the rollback has ended, so it did not wait for them to time out.
    let rolled_back = node.sh(&format!(
        "ulimit -n 2000; for _ in {{1..1000}}; do exec {{fd}}<>/dev/tcp/127.0.0.1/10280; done
        for _ in 1 2 3 4; do curl -sT /dev/zero -m 20 -H Expect: {TOKEN} localhost:10280/v1/holds/large >/dev/null & done
        curl -fsS -X POST {TOKEN} 'localhost:10280/v1/rollback?wait=true' | jq -r .state
        test $(ss -Htn state established sport 10280 | wc -l) -ge 1000; wait"
    ));
    assert_eq!(rolled_back, "rolled-back");
    node.sh("test ! -e /etc/crowded; quantyctl status --json | jq -e '.holds == []'");
}
