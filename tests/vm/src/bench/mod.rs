//! Times quanty beside the steps that an operator would script, on the same machine in the same run.

mod chart;
mod history;
mod idle;
mod interfaces;
mod runtime;
mod scale;
mod store;
mod upgrade;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use quanty_vm::node::Node;

const ROUNDS: usize = 3;

pub fn run(package: &Path, names: &[String]) {
    let benchmarks = [
        ("runtime", runtime::run as fn(&Path)),
        ("drains", runtime::other_drains),
        ("interfaces", interfaces::run),
        ("history", history::run),
        ("store-one", store::one),
        ("store-three", store::three),
        ("idle", idle::run),
        ("rollout", upgrade::rollout),
        ("scale", scale::run),
        ("upgrade", upgrade::run),
    ];
    for (name, benchmark) in benchmarks {
        if names.is_empty() || names.iter().any(|wanted| name.contains(wanted)) {
            println!("\n== {name}");
            benchmark(package);
        }
    }
}

/// Prints each round and the median, and returns the median in seconds.
fn report(what: &str, rounds: &[Duration]) -> f64 {
    let mut seconds: Vec<f64> = rounds.iter().map(Duration::as_secs_f64).collect();
    let each = format!("{seconds:.3?}");
    seconds.sort_by(f64::total_cmp);
    let median = seconds[seconds.len() / 2];
    println!("{what:<58} {median:>7.3} s  {each}");
    median
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// By the node's own clock, since reaching a node takes longer than many commands.
fn time_on(node: &Node, script: &str) -> Duration {
    let micros =
        node.sh(&format!("began=$EPOCHREALTIME; {{ {script}\n}} >&2; echo $((${{EPOCHREALTIME/.}} - ${{began/.}}))"));
    Duration::from_micros(micros.parse().unwrap())
}
