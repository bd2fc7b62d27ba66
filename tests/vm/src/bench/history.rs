//! What the length of a node's history costs each command.

use std::{fs, path::Path};

use quanty_vm::{
    cluster::{Cluster, Shape},
    node::Node,
};
use serde_json::Value;

use super::{report, time_on};
use crate::suites::{api::TOKEN, runtime::apply};

const ROUNDS: usize = 9;

pub fn run(package: &Path) {
    let cluster = Cluster::up("bench", Shape::new(1, 1), package);
    let node = cluster.node("w1");
    for past in [10, 10_000] {
        lengthen(node, past);
        let curl = |path: &str| format!("curl -fsS {TOKEN} localhost:10280{path} -o /dev/null");
        let commands = [
            ("quantyctl apply", "quantyctl apply /root/$name.toml".to_owned()),
            ("quantyctl status", "quantyctl status".into()),
            ("quantyctl rollback", "quantyctl rollback".into()),
            ("POST retry", curl("/v1/changes/$name/retry?wait=true -X POST")),
            ("quantyctl commit", "quantyctl commit".into()),
            ("GET /v1/status", curl("/v1/status")),
            ("GET /metrics", curl("/metrics")),
            ("quantyctl history", "quantyctl history >/dev/null".into()),
            ("quantyctl doctor", "quantyctl doctor".into()),
        ];
        let round = |round: usize| {
            let name = format!("new-{past}-{round}");
            apply(node, &name, &format!("[[file]]\npath = '/etc/counter'\ncontent = '{name}'"));
            commands.each_ref().map(|(_, script)| time_on(node, &script.replace("$name", &name)))
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        for (at, (what, _)) in commands.iter().enumerate() {
            report(&format!("{past} past changes, {what}"), &rounds.iter().map(|it| it[at]).collect::<Vec<_>>());
        }
    }
}

/// Commits one change, and copies what that leaves under further names.
fn lengthen(node: &Node, count: u64) {
    node.sh("quantyctl uninstall --keep; quantyctl install");
    node.sh(&(apply(node, "first", &format!("[[file]]\npath = '/etc/counter'\ncontent = '{count}'"))
        + "; quantyctl commit --yes"));
    let changes = node.file("/var/lib/quanty/changes");
    let stored: Value = serde_json::from_slice(&fs::read(changes.join("first/record.json")).unwrap()).unwrap();
    let mut record = stored["content"].clone();
    node.sh("systemctl stop quanty");
    for number in 2..=count {
        let (name, dir) = (format!("old-{number}"), changes.join(format!("old-{number}")));
        (record["status"]["name"], record["staged"], record["attempted"]) =
            (name.into(), (2 * number).into(), (2 * number + 1).into());
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("record.json"), serde_json::to_vec_pretty(&record).unwrap()).unwrap();
        fs::copy(changes.join("first/written.json"), dir.join("written.json")).unwrap();
    }
    node.sh("sync -f /var/lib/quanty; touch /run/quanty/unsettled; systemctl start quanty");
    node.wait_until("test ! -e /run/quanty/unsettled");
}
