//! What quantyd costs while it has nothing to do but follow a channel.

use std::{path::Path, time::Duration};

use quanty_vm::{
    cluster::{Cluster, Shape},
    file_server::FileServer,
    node::Node,
};

const CHANGES: usize = 1000;
const SETTLING: Duration = Duration::from_secs(15);
const SAMPLE: Duration = Duration::from_secs(60);
/// Any valid key does, since this channel has no offer.
const KEY: &str = "RWQAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

pub fn run(package: &Path) {
    let cluster = Cluster::up("bench-idle", Shape::new(1, 1), package);
    let server = FileServer::start(&cluster, cluster.node("cp1").file("/srv"), None);
    cluster.on_each(|node| {
        let url = format!("http://{}/channel", server.address);
        node.write("/etc/quanty/config.toml", &format!("[source]\nurl = '{url}'\ntrusted_keys = ['{KEY}']"));
        measure(node, "after its start");
        for first in (0..CHANGES).step_by(10) {
            node.sh(&format!(
                r#"for n in $(seq {first} {}); do
                    printf 'name = "c%s"\n[[file]]\npath = "/etc/counter"\ncontent = "%s"' $n $n | quantyctl apply -
                done; quantyctl commit --yes"#,
                first + 9
            ));
        }
        node.sh("quantyctl status; quantyctl doctor; curl -s localhost:10280/metrics");
        measure(node, &format!("after {CHANGES} changes"));
    });
}

fn measure(node: &Node, when: &str) {
    let read = |program: &str, files: &str| {
        node.sh(&format!("cd /proc/$(pgrep -x quantyd); awk '{program} END {{printf \"%.0f\", sum}}' {files}"))
            .parse::<f64>()
            .unwrap()
    };
    std::thread::sleep(SETTLING);
    let busy = || (node.sh("pgrep -x quantyd"), read("{sum += $1}", "task/*/schedstat"));
    let before = busy();
    std::thread::sleep(SAMPLE);
    let after = busy();
    assert_eq!(before.0, after.0, "quantyd restarted");
    let [private, resident] = ["RssAnon", "VmRSS"].map(|key| read(&format!("/{key}/ {{sum = $2}}"), "status") / 1024.0);
    let share = (after.1 - before.1) / SAMPLE.as_nanos() as f64 * 100.0;
    println!("{} {when}: {private:.2} MiB private, {resident:.2} MiB resident, {share:.3}% of a core", node.name);
}
