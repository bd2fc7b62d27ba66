//! The longest gap between acknowledged writes while the store is swapped.

use std::{
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use quanty_vm::{
    cluster::{Cluster, Shape},
    node::Node,
    witness::{Testimony, Witness},
};

use super::{ROUNDS, chart, report};
use crate::suites::{
    runtime::apply,
    store::{ETCD, ETCDCTL, await_everywhere},
};

/// What the chart shows before and after a pause.
const MARGIN: Duration = Duration::from_secs(5);

fn witnessed(cluster: &Cluster, work: impl FnOnce()) -> Testimony {
    let witness = Witness::start(cluster);
    work();
    witness.finish()
}

/// Returns the median gaps of the swap and of its undo.
fn with_quanty(cluster: &Cluster, name: &str) -> [f64; 2] {
    let node = cluster.node("cp1");
    let size = node.sh(&format!("{ETCDCTL}2379 endpoint status -w json | jq '.[0].Status.dbSize / 1000000 | floor'"));
    let [mut swaps, mut undos, mut swap_times, mut undo_times] = [const { Vec::new() }; 4];
    let (mut failed, mut broken) = (0, 0);
    for round in 0..ROUNDS {
        let swap = if round == 0 { apply(node, name, ETCD) } else { format!("quantyctl retry {name}") };
        for (command, state, gaps, times) in [
            (&*swap, "applied", &mut swaps, &mut swap_times),
            ("quantyctl rollback", "rolled-back", &mut undos, &mut undo_times),
        ] {
            let testimony = witnessed(cluster, || {
                let began = Instant::now();
                node.sh(command);
                times.push(began.elapsed());
            });
            await_everywhere(cluster, name, state);
            testimony.assert_nothing_lost();
            let at = SystemTime::UNIX_EPOCH.elapsed().unwrap() - testimony.longest_gap_began.unwrap().elapsed()
                + testimony.longest_gap / 2;
            let stage = node
                .sh(&format!("journalctl -q -o cat -r -n1 -u quanty --until @{:.3} CHANGE={name}", at.as_secs_f64()));
            println!("  {:.3} s, after \"{stage}\"", testimony.longest_gap.as_secs_f64());
            gaps.push(testimony.longest_gap);
            (failed, broken) = (failed + testimony.failed_writes, broken + testimony.watch_breaks);
        }
    }
    let gaps = [
        report(&format!("quantyctl apply, {size} MB, longest gap"), &swaps),
        report(&format!("quantyctl rollback, {size} MB, longest gap"), &undos),
    ];
    report(&format!("quantyctl apply, {size} MB, whole command"), &swap_times);
    report(&format!("quantyctl rollback, {size} MB, whole command"), &undo_times);
    let memory = node.sh("awk '/VmHWM/ { print int($2 / 1024) }' /proc/$(systemctl show quanty -P MainPID)/status");
    println!("failed writes: {failed}; broken watches: {broken}; quantyd's peak memory: {memory} MiB");
    gaps
}

/// Adds values of 100 kB that do not compress, outside the API server's keys so that its cache stays the same.
fn grow(node: &Node, megabytes: u32) {
    node.sh(&format!(
        r#"cd /etc/kubernetes/pki/etcd; value=$(head -c 100000 /dev/urandom | base64 -w0)
        for batch in $(seq {megabytes}); do
            for n in 0 1 2 3 4 5 6 7 8 9; do echo "{{\"requestPut\": {{\"key\": \"$(echo -n /bulk/{megabytes}/$batch/$n | base64)\", \"value\": \"$value\"}}}}"; done |
                paste -sd, | sed 's/^/{{"success": [/; s/$/]}}/' |
                curl -fsS --cacert ca.crt --cert server.crt --key server.key https://127.0.0.1:2379/v3/kv/txn -d @- >/dev/null
        done"#
    ));
    // As the API server does every five minutes. Until then, all of it is history that a resumed watch makes etcd read.
    node.sh(&format!("sleep 6; {ETCDCTL}2379 compact --physical --command-timeout=60s $({ETCDCTL}2379 get x -w json | jq .header.revision)"));
}

fn compare(runbook: f64, [swap, undo]: [f64; 2]) {
    println!(
        "the gap is {:.0} times shorter for the swap, and {:.0} times for the undo",
        runbook / swap,
        runbook / undo
    );
}

pub fn one(package: &Path) {
    let by_hand = runbook(package, 1);
    let runbook = report("runbook, longest gap", &[by_hand.longest_gap]);
    // A cluster each, so that they differ in size only, and not in what the witness has left behind.
    let [small, large] = [8, 1000].map(|megabytes| {
        let cluster = Cluster::up("bench", Shape::new(1, 0), package);
        grow(cluster.node("cp1"), megabytes);
        with_quanty(&cluster, "next")
    });
    compare(runbook, small);
    // The client goes on for as long as the runbook's did.
    let cluster = Cluster::up("bench", Shape::new(1, 0), package);
    let [swap, undo] = [apply(cluster.node("cp1"), "drawn", ETCD), "quantyctl rollback".into()].map(|command| {
        witnessed(&cluster, || {
            std::thread::sleep(MARGIN);
            cluster.node("cp1").sh(&command);
            std::thread::sleep(by_hand.longest_gap + MARGIN);
        })
    });
    chart::draw(&[("By hand", &by_hand), ("quantyctl apply", &swap), ("quantyctl rollback", &undo)]);
    println!(
        "from the small store to the large one, the gap grows {:.2} times for the swap, and {:.2} for the undo",
        large[0] / small[0],
        large[1] / small[1]
    );
}

pub fn three(package: &Path) {
    let runbook = report("runbook, longest gap", &[runbook(package, 3).longest_gap]);
    compare(runbook, with_quanty(&Cluster::up("bench", Shape::new(3, 0), package), "three"));
}

/// Stop the API servers, snapshot, restore, start the new store, point the API servers at it. It has no idle waits.
fn runbook(package: &Path, control_planes: u8) -> Testimony {
    let cluster = Cluster::up("bench", Shape::new(control_planes, 0), package);
    let members: Vec<String> =
        cluster.nodes.iter().map(|node| format!("{}=http://{}:2480", node.name, node.address())).collect();
    let testimony = witnessed(&cluster, || {
        std::thread::sleep(MARGIN);
        cluster.on_each(|node| {
            node.sh("mv /etc/kubernetes/manifests/kube-apiserver.yaml /root; while pgrep -x kube-apiserver >/dev/null; do sleep 0.05; done");
        });
        let first = cluster.node("cp1");
        first.sh(&format!("{ETCDCTL}2379 snapshot save /var/lib/etcd.snapshot"));
        cluster.on_each(|node| {
            if node.name != first.name {
                std::fs::copy(first.file("/var/lib/etcd.snapshot"), node.file("/var/lib/etcd.snapshot")).unwrap();
            }
            let (name, peer, members) = (&node.name, format!("http://{}:2480", node.address()), members.join(","));
            node.sh(&format!(
                "pki=/etc/kubernetes/pki/etcd; member='--name {name} --data-dir /var/lib/etcd-next --initial-cluster {members} --initial-advertise-peer-urls {peer}'
                etcdutl snapshot restore /var/lib/etcd.snapshot $member
                systemd-run --quiet --unit etcd-next -p Type=notify etcd $member --listen-peer-urls {peer} \
                    --listen-client-urls https://127.0.0.1:2479 --advertise-client-urls https://127.0.0.1:2479 \
                    --client-cert-auth --cert-file $pki/server.crt --key-file $pki/server.key --trusted-ca-file $pki/ca.crt
                sed -i 's|--etcd-servers=.*|--etcd-servers=https://127.0.0.1:2479|' /root/kube-apiserver.yaml
                mv /root/kube-apiserver.yaml /etc/kubernetes/manifests"
            ));
        });
        first.wait_until("kubectl --request-timeout=2s get --raw /readyz");
        std::thread::sleep(MARGIN);
    });
    println!("the runbook failed {} writes", testimony.failed_writes);
    testimony
}
