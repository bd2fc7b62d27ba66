//! `kubectl quanty`: writes Rollouts, and steers them.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod connect;
mod draft;
mod plan;
mod status;
mod uninstall;
mod wizard;

use std::{
    io::{IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use quanty_api::RolloutPhase;
use quanty_controller::{
    cluster::{Cluster, NODE, ROLLOUT, name, rejection},
    rollouts::model::Rollout,
};
use serde_json::{Value, json};

/// Changes the nodes of a cluster in place, and puts them back. Without a command, it asks what to do.
#[derive(Parser)]
#[command(name = "kubectl-quanty", bin_name = "kubectl quanty", version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Answer any question with yes
    #[arg(long, short, global = true)]
    yes: bool,
    #[command(flatten)]
    connection: connect::Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Write a Rollout. It asks its questions unless the flags name a change
    #[command(alias = "wizard")]
    Create {
        #[command(flatten)]
        draft: draft::Draft,
        /// Print it, and create nothing
        #[arg(long, short)]
        output: Option<Format>,
        /// Follow it to its end
        #[arg(long)]
        wait: bool,
    },
    /// Run every node's preflight, and touch none
    Plan(draft::Draft),
    /// List the Rollouts, or show one
    Status {
        name: Option<String>,
        /// Follow it until it ends. Exits with 1 if it needs a person
        #[arg(long, short, requires = "name")]
        watch: bool,
        #[arg(long, short, conflicts_with = "watch")]
        output: Option<Format>,
    },
    /// Let the nodes that are changing finish, and start no other
    Pause { name: String },
    /// Go on after a pause, or try the node that failed again
    Resume { name: String },
    /// Leave nodes as they are, and stop waiting for them
    Skip {
        name: String,
        #[arg(required = true)]
        nodes: Vec<String>,
    },
    /// Roll every node back, in reverse order
    Undo {
        name: String,
        #[arg(long)]
        wait: bool,
    },
    /// End the rollback window on every node
    Commit {
        name: String,
        #[arg(long)]
        wait: bool,
    },
    /// Remove quanty from the cluster, and from each host that has no package of it
    #[command(group = clap::ArgGroup::new("fate").required(true))]
    Uninstall {
        /// First undo every Rollout that is not committed
        #[arg(long, group = "fate")]
        revert: bool,
        /// Leave the nodes as they run now
        #[arg(long, group = "fate")]
        keep: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Yaml,
    Json,
}

impl Format {
    fn print(self, value: &Value) -> Result<()> {
        say(match self {
            Self::Yaml => serde_saphyr::to_string(value)?,
            Self::Json => format!("{value:#}"),
        }
        .trim_end());
        Ok(())
    }
}

/// A closed pipe is no reason to stop.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Without a terminal there is nobody to ask, so it takes --yes.
fn confirm(yes: bool, what: &str) -> Result<()> {
    ensure!(yes || std::io::stdin().is_terminal(), "{what}; say so with --yes");
    ensure!(yes || dialoguer::Confirm::new().with_prompt(format!("{what}. Go on?")).interact()?, "nothing was changed");
    Ok(())
}

async fn find(cluster: &Cluster, name: &str) -> Result<(Rollout, Value)> {
    let object = cluster.all(ROLLOUT).get(name).await?;
    let found = object.and_then(|object| Some((Rollout::read(&object)?, object)));
    found.with_context(|| format!("there is no Rollout named {name}; `kubectl quanty status` lists them"))
}

async fn create(cluster: &Cluster, rollout: Value) -> Result<String> {
    let created = cluster.all(ROLLOUT).create(rollout).await?;
    Ok(name(&created.context("a Rollout of this name exists; choose another with --name")?).to_owned())
}

/// `edit` gives the fields of the spec to set. It sees the Rollout anew if another write came between.
async fn steer(cluster: &Cluster, name: &str, edit: impl Fn(&Rollout) -> Value) -> Result<()> {
    loop {
        let (rollout, object) = find(cluster, name).await?;
        ensure!(!rollout.status.phase.is_final(), "{name} is {}, which is final", rollout.status.phase);
        let patch =
            json!({ "metadata": { "resourceVersion": object["metadata"]["resourceVersion"] }, "spec": edit(&rollout) });
        match cluster.all(ROLLOUT).patch(name, patch).await {
            Err(error) if rejection(&error) == Some(409) => {}
            outcome => return outcome.map(drop),
        }
    }
}

async fn run(Arguments { command, yes, connection }: Arguments) -> Result<()> {
    let command = command.unwrap_or(Command::Create { draft: Default::default(), output: None, wait: false });
    if let Command::Create { draft, output: Some(format), .. } = &command
        && let Some(rollout) = draft.rollout()?
    {
        return format.print(&rollout);
    }
    let cluster = &connection.open().await?;
    let (name, done, wait) = match command {
        Command::Create { draft, output, wait } => match draft.rollout()? {
            Some(rollout) => (create(cluster, rollout).await?, "created", wait),
            None => return wizard::run(cluster, draft, output).await,
        },
        Command::Plan(draft) => {
            return plan::run(cluster, draft.rollout()?.context("name a change, as with --filename")?).await;
        }
        Command::Status { name: Some(name), watch: true, .. } => return status::follow(cluster, &name).await,
        Command::Status { name, output, .. } => return status::show(cluster, name.as_deref(), output).await,
        Command::Uninstall { revert, .. } => return uninstall::run(cluster, revert, yes).await,
        Command::Pause { name } => {
            steer(cluster, &name, |_| json!({ "paused": true })).await.map(|()| (name, "paused", false))?
        }
        Command::Resume { name } => {
            let retries = |it: &Rollout| it.spec.retries + u32::from(it.status.phase.needs_a_person());
            steer(cluster, &name, |it| json!({ "paused": null, "retries": retries(it) })).await?;
            (name, "resumed", false)
        }
        Command::Skip { name, nodes } => {
            ensure!(
                !find(cluster, &name).await?.0.swaps_store(),
                "a store is swapped on all control planes, or on none"
            );
            for node in &nodes {
                cluster.all(NODE).get(node).await?.with_context(|| format!("there is no node named {node}"))?;
            }
            let all =
                |it: &Rollout| it.spec.skip.iter().chain(&nodes).cloned().collect::<std::collections::BTreeSet<_>>();
            steer(cluster, &name, |it| json!({ "skip": all(it) })).await?;
            (name, "skips them", false)
        }
        Command::Undo { name, wait } => {
            steer(cluster, &name, |_| json!({ "undo": true, "paused": null, "commit": null })).await?;
            (name, "is being undone", wait)
        }
        Command::Commit { name, wait } => {
            let (rollout, _) = find(cluster, &name).await?;
            let phase = rollout.status.phase;
            ensure!(
                matches!(phase, RolloutPhase::Complete | RolloutPhase::Committing),
                "{name} is {phase}; finish it, or skip its other nodes"
            );
            confirm(
                yes,
                &format!(
                    "After this, neither {name} nor any change before it can be undone, and what they replaced is deleted, a store's data included"
                ),
            )?;
            steer(cluster, &name, |_| json!({ "commit": true })).await?;
            (name, "is being committed", wait)
        }
    };
    say(format_args!("rollout.quanty.io/{name} {done}"));
    if wait { status::follow(cluster, &name).await } else { Ok(()) }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    quanty_controller::install_tls_provider();
    let Err(error) = run(Arguments::parse()).await else { return ExitCode::SUCCESS };
    let lacks_rollouts = rejection(&error) == Some(404);
    eprintln!("error: {error:#}{}", if lacks_rollouts { "; run `kubectl apply -f quanty.yaml` first" } else { "" });
    ExitCode::FAILURE
}
