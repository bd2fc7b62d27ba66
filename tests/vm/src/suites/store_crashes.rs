//! Kills quantyd, or its whole node, at each step of a store swap and of its undo.
//!
//! The steps are read from a run that goes well, so a new one is covered without a new test.

use std::time::Duration;

use quanty_vm::{
    cluster::Cluster,
    eventually,
    node::{Node, Running},
    witness::Witness,
};

use super::{
    runtime::{apply, state},
    store::{ETCD, await_calm, await_everywhere},
};

/// For a whole matrix. On a busy machine, an election can end a cutover before the stage to pause at.
const MAX_RETRY_COUNT: usize = 3;
const PAUSED: &str = "ps -C quantyd,quantyctl -o stat= | grep -q T";

/// Starts a command, and returns once quanty on this node has stopped itself at `point`. None if it never gets there.
pub fn pause_at(node: &Node, point: &str, command: &str) -> Option<Running> {
    pause_one(node, point, node, command)
}

fn pause_one(victim: &Node, point: &str, from: &Node, command: &str) -> Option<Running> {
    victim.sh(&format!("cat >/run/quanty/pause-at <<'END'\n{point}\nEND"));
    let mut running = from.start(command);
    eventually("it pauses or ends", || {
        victim.holds(PAUSED)
            || (running.has_ended() && victim.holds("! quantyctl status | grep -E ' is (applying|rolling-back)'"))
    });
    victim.sh("rm -f /run/quanty/pause-at");
    if victim.holds(PAUSED) {
        return Some(running);
    }
    // On a busy machine, an election can make it give up and stay where it was. A refusal would be a fault.
    let outcome = running.wait();
    assert!(outcome.code <= 1, "{outcome:?}");
    None
}

/// The steps, and the stages inside them, that a node's daemon has logged since `cursor`.
fn points(node: &Node, cursor: &str) -> Vec<String> {
    let log =
        node.sh(&format!("journalctl -q -o cat -u quanty.service -p info --after-cursor '{cursor}' CHANGE=crash"));
    let mut points: Vec<String> = Vec::new();
    for line in log.lines().filter(|line| !line.starts_with("crash is")) {
        let (name, is_step) = line.split_once(": done in").map_or((line, false), |(step, _)| (step, true));
        if (is_step || !name.contains(char::is_numeric)) && !points.iter().any(|known| known == name) {
            points.push(name.into());
        }
    }
    points
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Daemon,
    Node,
}

/// The command always comes from cp1, which makes that the coordinator.
fn bring_to(cluster: &Cluster, wanted: &str) {
    let first = cluster.node("cp1");
    if state(first, "crash") != wanted {
        first.sh(if wanted == "applied" { "quantyctl retry crash" } else { "quantyctl rollback crash" });
        await_everywhere(cluster, "crash", wanted);
    }
}

/// Waits until every node has come to rest in the same state, on the store that goes with it.
fn await_agreement(cluster: &Cluster) -> String {
    await_calm(cluster);
    // A node that returns to an undo that was called off without it asks for it again.
    let mut ended = String::new();
    eventually("all agree", || {
        let states: Vec<String> = cluster.nodes.iter().map(|node| state(node, "crash")).collect();
        ended.clone_from(&states[0]);
        states.iter().all(|state| *state == ended) && (ended == "applied" || ended == "rolled-back")
    });
    await_everywhere(cluster, "crash", &ended);
    ended
}

fn matrix(cluster: &Cluster, victim: &str, blow: Blow, is_wanted: impl Fn(&str) -> bool) {
    let (first, victim) = (cluster.node("cp1"), cluster.node(victim));
    let logged_while = |command: &str, wanted: &str| {
        let cursor = victim.sh("journalctl -q -n0 --show-cursor | cut -d' ' -f3");
        first.sh(command);
        await_everywhere(cluster, "crash", wanted);
        points(victim, &cursor).into_iter().filter(|point| is_wanted(point)).collect::<Vec<_>>()
    };
    let start = apply(first, "crash", &format!("{ETCD}timeout = '40s'"));
    let there =
        logged_while(if state(first, "crash").is_empty() { &start } else { "quantyctl retry crash" }, "applied");
    let back = logged_while("quantyctl rollback", "rolled-back");
    let decision = if victim.name == first.name { "deciding" } else { "awaiting the decision" };
    for stage in [decision, "handing over"].map(String::from) {
        assert!(there.contains(&stage) && back.contains(&stage), "{stage:?} is not in both {there:?} and {back:?}");
    }
    let mut cases: Vec<(&str, &str, String)> =
        there.into_iter().map(|point| ("rolled-back", "quantyctl retry crash", point)).collect();
    cases.extend(back.into_iter().map(|point| ("applied", "quantyctl rollback crash", point)));
    // The stages of the cutover itself come first, so that a run that is cut short has seen those.
    cases.sort_by_key(|(.., point)| CUTOVER.iter().position(|stage| stage == point).unwrap_or(CUTOVER.len()));
    if let Ok(only) = std::env::var("QUANTY_VM_POINTS") {
        cases.retain(|(_, command, point)| only.split(';').any(|part| format!("{command} at {point}").contains(part)));
    }
    assert!(!cases.is_empty());
    let point_count = cases.len();
    let mut kill_count = 0;
    let mut retry_count = 0;
    println!("{point_count} points to kill {} at", victim.name);

    while !cases.is_empty() {
        // Whichever way the last case ended is where some other case begins.
        let now = state(first, "crash");
        let (from, command, point) = cases.remove(cases.iter().position(|(from, ..)| *from == now).unwrap_or(0));
        bring_to(cluster, from);
        let witness = Witness::at_intervals(cluster, Duration::from_millis(100));
        let Some(running) = pause_one(victim, &point, first, command) else {
            println!("`{command}` did not pass \"{point}\" on {} this time", victim.name);
            await_agreement(cluster);
            // Other points may be conditional, or have a random name, but every cutover passes these stages.
            if CUTOVER.contains(&&*point) {
                retry_count += 1;
                assert!(retry_count <= MAX_RETRY_COUNT, "`{command}` does not pause at {point:?}");
                cases.insert(0, (from, command, point));
            }
            continue;
        };
        kill_count += 1;
        match blow {
            Blow::Daemon => drop(victim.sh("systemctl kill -s KILL quanty")),
            Blow::Node => victim.reboot(),
        }
        running.wait();
        let ended = await_agreement(cluster);
        println!("{blow:?} of {} killed in `{command}` at \"{point}\": {ended}", victim.name);
        witness.finish().assert_nothing_lost();
    }
    assert!(2 * kill_count > point_count, "only {kill_count} of {point_count} points were reached");
    bring_to(cluster, "rolled-back");
}

const CUTOVER: [&str; 6] = [
    "deciding",
    "handing over",
    "awaiting the decision",
    "copying the last writes",
    "fencing the source",
    "freezing the API server",
];

pub fn quantyd_dies_inside_a_cutover(cluster: &Cluster) {
    matrix(cluster, "cp1", Blow::Daemon, |point| CUTOVER[..2].contains(&point));
}

pub fn quantyd_dies_at_every_step(cluster: &Cluster) {
    matrix(cluster, "cp1", Blow::Daemon, |_| true);
}

pub fn the_node_dies_at_every_step(cluster: &Cluster) {
    matrix(cluster, "cp1", Blow::Node, |_| true);
}

/// The steps that touch only a node's own files and units are left to the tests of one node.
fn involves_others(point: &str) -> bool {
    !["write ", "put back ", "remove ", "reload ", "stop quanty-", "load "].iter().any(|verb| point.starts_with(verb))
}

pub fn the_coordinator_dies_at_every_stage(cluster: &Cluster) {
    matrix(cluster, "cp1", Blow::Node, involves_others);
}

pub fn another_member_dies_at_every_stage(cluster: &Cluster) {
    matrix(cluster, "cp2", Blow::Node, involves_others);
}
