//! Runs the cluster tests, the demo and the benchmarks. `cargo xtask` builds the package and calls this as root.

mod bench;
mod demo;
mod limited_store;
mod suites;

use std::{mem::ManuallyDrop, os::unix::process::CommandExt, path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};
use quanty_vm::cluster::{Cluster, Shape, install};

#[derive(Parser)]
struct Arguments {
    /// The .deb to install on every node
    #[arg(long, default_value = "")]
    package: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo,
    /// Run the tests whose names contain one of NAMES. The long ones run only for a name with `long` in it
    Test {
        names: Vec<String>,
    },
    Bench {
        names: Vec<String>,
    },
    /// Runs on a test node: a store that has only the calls that QuantyKube has
    #[command(hide = true)]
    LimitedStore(limited_store::Options),
    /// Runs on a test node: boots a node there, and runs a pod on it
    #[command(hide = true)]
    Nested,
    /// Boot a cluster, and leave it running
    Up {
        #[arg(long, default_value = "1")]
        control_planes: u8,
        #[arg(long, default_value = "2")]
        workers: u8,
    },
    /// Install the package again on that cluster
    Install,
    /// Run a command on one of its nodes
    Exec {
        node: String,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Remove it, or the cluster that an interrupted run left under another name
    Down {
        #[arg(default_value = KEPT)]
        name: String,
    },
}

const KEPT: &str = "kept";

fn main() -> ExitCode {
    let Arguments { package, command } = Arguments::parse();
    let package = PathBuf::from(package);
    let kept = || ManuallyDrop::new(Cluster::find(KEPT));
    match command {
        Command::Demo => demo::run(&package),
        Command::Test { names } => return suites::run(&package, &names),
        Command::Bench { names } => bench::run(&package, &names),
        Command::Up { control_planes, workers } => {
            std::mem::forget(Cluster::up(KEPT, Shape::new(control_planes, workers), &package))
        }
        Command::LimitedStore(options) => limited_store::serve(options),
        Command::Nested => suites::nested::run_a_pod(&package),
        Command::Install => kept().on_each(|node| install(node, &package)),
        Command::Exec { node, command } => {
            panic!("cannot run runc: {}", kept().node(&node).exec().args(command).exec())
        }
        Command::Down { name } => drop(Cluster::find(&name)),
    }
    ExitCode::SUCCESS
}
