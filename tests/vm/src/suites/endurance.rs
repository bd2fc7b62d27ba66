//! An hour of random changes, undos and faults, under a client that writes and watches.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use quanty_vm::{WORKLOAD, cluster::Cluster, eventually, node::Node, witness::Witness};

use super::{
    api::TOKEN,
    runtime::{RUNS_PODS_WITH, apply},
    store::{ETCD, assert_served_by},
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    KillDaemon,
    Rollback,
    Reboot,
    Unplug,
    RebootAnother,
    UnplugAnother,
}

/// A node's changes, oldest first. Each is named for its kind and its round.
struct History(Vec<(String, String)>);

impl History {
    fn of(node: &Node) -> Self {
        let rows = node.sh("quantyctl history --json | jq -r '.changes[] | .name + \" \" + .state'");
        Self(
            rows.lines()
                .filter_map(|row| row.split_once(' '))
                .map(|(name, state)| (name.into(), state.into()))
                .collect(),
        )
    }

    fn newest(&self, kinds: &[&str], states: &[&str]) -> Option<&str> {
        let is_wanted = |(name, state): &&(String, String)| {
            kinds.iter().any(|kind| name.starts_with(kind)) && states.contains(&state.as_str())
        };
        self.0.iter().rfind(is_wanted).map(|(name, _)| name.as_str())
    }

    fn in_force(&self, kinds: &[&str]) -> Option<&str> {
        self.newest(kinds, &["applied", "committed"])
    }

    fn oci_runtime(&self) -> &str {
        self.in_force(&["crun", "runc"]).map_or("runc", |name| &name[..4])
    }
}

fn max_pods(change: &str) -> usize {
    111 + change.rsplit('-').next().unwrap().parse::<usize>().unwrap()
}

/// Stages a change. Returns its name, and how long it takes, roughly.
fn stage(node: &Node, history: &History, round: usize, random: &mut Rng) -> (String, f64) {
    let other_runtime = if history.oci_runtime() == "runc" { "crun" } else { "runc" };
    let mut kinds = vec!["files", "kubelet", "renew", "failing", other_runtime, other_runtime];
    kinds
        .extend(["store"; 3].into_iter().filter(|_| node.is_control_plane() && history.in_force(&["store"]).is_none()));
    let kind = random.choice(kinds).unwrap();
    let name = format!("{kind}-{round}");
    let files: String = (0..100).map(|n| format!("[[file]]\npath = '/etc/site/{n}'\ncontent = '{name}'\n")).collect();
    let (change, seconds) = match kind {
        "files" => (files, 0.7),
        "kubelet" => (format!("kubelet.maxPods = {}", max_pods(&name)), 4.0),
        "renew" => ("credentials.renew = ['kubelet']".into(), 4.0),
        "failing" => (format!("kubelet.maxPods = 100\n{files}[[check]]\ncommand = ['false']"), 8.0),
        "store" => (ETCD.into(), 6.0),
        _ => (format!("runtime = {{ kind = 'containerd', oci_runtime = '/usr/bin/{kind}' }}"), 14.0),
    };
    node.sh(&apply(node, &name, &change).replace(" apply ", " stage "));
    (name, seconds)
}

/// A verb of quantyctl's, a change, and how long that takes.
fn choose(node: &Node, round: usize, random: &mut Rng) -> (&'static str, String, f64) {
    let history = History::of(node);
    let undone = history.0.last().filter(|(_, state)| state == "rolled-back");
    match (random.u8(..10), history.newest(&[""], &["applied"]), undone) {
        (0..4, Some(name), _) => ("rollback", name.into(), if name.starts_with("files") { 0.7 } else { 7.0 }),
        // After a commit, the store could not be swapped in the same way again.
        (4, Some(name), _) if history.in_force(&["store"]).is_none() => ("commit", name.into(), 0.3),
        (5, _, Some((name, _))) => ("retry", name.clone(), 7.0),
        _ => {
            let (name, seconds) = stage(node, &history, round, random);
            ("upgrade", name, seconds)
        }
    }
}

fn strike(fault: Fault, node: &Node, another: &Node, outage: Duration) {
    let victim = if matches!(fault, Fault::RebootAnother | Fault::UnplugAnother) { another } else { node };
    match fault {
        Fault::None => {}
        Fault::KillDaemon => _ = node.run("systemctl kill --kill-whom=main --signal=KILL quanty"),
        Fault::Rollback => _ = node.run("quantyctl rollback"),
        Fault::Reboot | Fault::RebootAnother => victim.reboot_until("test -S /run/quanty/api.sock"),
        Fault::Unplug | Fault::UnplugAnother => {
            victim.unplug();
            sleep(outage);
            victim.plug();
        }
    }
}

/// With nobody's help, the node comes to rest, and is as its history says.
fn assert_whole(cluster: &Cluster, node: &Node) {
    node.wait_until(
        "quantyctl history --json | jq -e '.changes | all(.state != \"applying\" and .state != \"rolling-back\" and (.uncordon_pending | not))'",
    );
    let history = History::of(node);
    assert_eq!(history.newest(&[""], &["stuck"]), None, "{}", node.sh("quantyctl status"));
    assert_eq!(history.in_force(&["failing"]), None);
    let files = node.sh("grep -hs . /etc/site/* | sort | uniq -c | xargs");
    assert_eq!(files, history.in_force(&["files"]).map(|name| format!("100 {name}")).unwrap_or_default());
    let capacity = history.in_force(&["kubelet"]).map_or(110, max_pods);
    cluster.node("cp1").wait_until(&format!(
        "test $(kubectl --request-timeout=5s get node {} -o jsonpath={{.status.capacity.pods}}) = {capacity}",
        node.name
    ));
    eventually("its pods run on the runtime that the history names", || {
        node.sh(RUNS_PODS_WITH) == history.oci_runtime()
    });
    if node.is_control_plane() {
        assert_served_by(node, history.in_force(&["store"]));
    }
    node.wait_until("quantyctl doctor");
    assert!(!cluster.is_cordoned(node));
}

/// Returns what to count it as.
fn play_round(cluster: &Cluster, round: usize, began: Instant, random: &mut Rng) -> [String; 3] {
    use Fault::*;
    let at = random.usize(..cluster.nodes.len());
    let [node, another] =
        [at, at + random.usize(1..cluster.nodes.len())].map(|at| &cluster.nodes[at % cluster.nodes.len()]);
    let (verb, name, seconds) = choose(node, round, random);
    let fault = random
        .choice([None, None, KillDaemon, KillDaemon, Rollback, Reboot, Reboot, Unplug, RebootAnother, UnplugAnother])
        .unwrap();
    let (delay, outage) = (Duration::from_secs_f64(random.f64() * seconds), Duration::from_secs(random.u64(2..30)));
    print!("{:>5} s, {}: {verb} {name}, {fault:?} after {delay:.1?}: ", began.elapsed().as_secs(), node.name);

    let running = node.start(&match random.bool() && verb != "commit" {
        true => format!("curl -fsS -X POST {TOKEN} 'localhost:10280/v1/changes/{name}/{verb}?wait=true'"),
        false if verb == "commit" => format!("quantyctl commit {name} --yes"),
        false => format!("quantyctl {verb} {name}"),
    });
    sleep(delay);
    strike(fault, node, another, outage);
    let outcome = running.wait();
    assert_whole(cluster, node);
    cluster.settle();

    let state = super::runtime::state(node, &name);
    println!("{state}");
    if matches!(fault, None) && !name.starts_with("failing") {
        outcome.is(0, &[]);
    }
    [format!("{verb} {}", name.split('-').next().unwrap()), format!("fault {fault:?}"), format!("ended {state}")]
}

pub fn random_changes_and_faults_lose_nothing(cluster: &Cluster) {
    let setting = |name: &str, default: u64| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (mut random, length) = (Rng::with_seed(setting("QUANTY_VM_SEED", 1)), setting("QUANTY_VM_MINUTES", 60) * 60);
    cluster.apply(&WORKLOAD.replace("replicas: 20", "replicas: 6"));
    cluster.settle();
    let (witness, began) = (Witness::at_intervals(cluster, Duration::from_secs(2)), Instant::now());
    let (mut tally, mut failed) = (BTreeMap::<String, usize>::new(), Vec::new());
    for round in (1..).take_while(|_| began.elapsed().as_secs() < length) {
        // A run is too long to end at its first finding.
        match catch_unwind(AssertUnwindSafe(|| play_round(cluster, round, began, &mut random))) {
            Ok(seen) => seen.into_iter().for_each(|it| *tally.entry(it).or_default() += 1),
            Err(_) => {
                failed.push(round);
                assert!(failed.len() < 5, "the rounds {failed:?} failed");
                let mend = "journalctl -q -n 30 -t quantyd; quantyctl doctor || true; quantyctl status | grep ' is stuck' && quantyctl rollback";
                cluster.on_each(|node| println!("-- {}:\n{}", node.name, node.run(mend).stdout));
            }
        }
    }
    let testimony = witness.finish();
    println!("{tally:#?}\n{testimony:?}");
    cluster.on_each(|node| assert_whole(cluster, node));
    testimony.assert_nothing_lost();
    assert!(failed.is_empty(), "the rounds {failed:?} failed");
}
