//! What quantyctl takes. The comments are its help.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use quanty_api::Name;

use crate::{journal::steps, ota::pack};

/// Changes this Kubernetes node in place, and puts it back.
#[derive(Parser)]
#[command(name = "quantyctl", version)]
#[command(
    after_help = "Exit status: 0 done; 1 failed and put back; 2 refused, nothing touched; 3 stuck; 4 partly done, run it again."
)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Answer any question with yes
    #[arg(long, short, global = true)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Say what this node is
    Inspect,
    /// Show what a Change would do, and change nothing. A FILE of - is standard input
    Plan {
        file: PathBuf,
        /// Show every diff in full, also secrets and files that not all users can read
        #[arg(long)]
        show_secrets: bool,
    },
    /// Download and verify a Change, or a bundle from a path or a URL, and disturb nothing
    Stage { file: PathBuf },
    /// Apply a staged change [default: the one staged last]
    Upgrade {
        name: Option<Name>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Stage a Change, then apply it
    Apply {
        file: PathBuf,
        #[command(flatten)]
        limit: Limit,
    },
    /// Undo a change, also in flight and without the daemon [default: the one attempted last]
    Rollback {
        name: Option<Name>,
        /// Go back even if writes are lost: to the standby of a store that is gone, or to the snapshot from before a minor
        #[arg(long)]
        accept_data_loss: bool,
        /// Go on although stored files of the change are damaged. A file whose saved copy is damaged stays as it is
        #[arg(long)]
        skip_damaged: bool,
    },
    /// Apply a change again after it was rolled back
    Retry {
        name: Name,
        #[command(flatten)]
        limit: Limit,
    },
    /// End the rollback window of a change and those before it [default: the one applied last]
    Commit { name: Option<Name> },
    /// Forget a change that is staged, rolled back, or too damaged to roll back
    Discard { name: Name },
    /// Keep any change from starting. A rollback ignores it
    Hold {
        name: Name,
        /// Let it expire once the node has been on for this long, such as 2h
        #[arg(long = "for", value_name = "DURATION")]
        length: Option<humantime::Duration>,
        /// What the status says about it
        #[arg(long)]
        reason: Option<String>,
    },
    /// Lift a hold
    Release { name: Name },
    /// Have the daemon poll its channel now
    Poll,
    /// Pack a Change and its downloads into one signed file. This needs no node, and no root
    Bundle(pack::Options),
    /// Print the signature of a Change, for a Rollout. This needs no node, and no root
    Sign {
        file: PathBuf,
        /// The secret key, from `minisign -G`. QUANTY_KEY_PASSWORD may have its password
        #[arg(long)]
        key: PathBuf,
    },
    /// Install quanty on the host of a privileged pod that shares its processes
    #[command(hide = true)]
    FromPod {
        /// Uninstall it instead, and then remove this image
        #[arg(long, value_name = "IMAGE")]
        leave: Option<String>,
    },
    #[command(name = steps::READ_JOURNAL, hide = true)]
    ReadJournal { attempt: u64 },
    /// Show the open changes, and the last one attempted
    Status,
    /// List every change
    History,
    /// Say why this node is unwell, and what to run next. Exits with 1 if it is
    Doctor,
    /// Put the programs and units in place and start the service, where no package has
    Install,
    /// Remove quanty's state, and stop its service
    #[command(group = clap::ArgGroup::new("fate").required(true))]
    Uninstall {
        /// First undo every change that is not committed
        #[arg(long, group = "fate")]
        revert: bool,
        /// Leave the node as it runs now
        #[arg(long, group = "fate")]
        keep: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Limit {
    /// Undo it unless it is applied within this time, such as 20m
    #[arg(long, value_name = "DURATION")]
    pub deadline: Option<humantime::Duration>,
}

/// For the manual page and the shells' completions.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}
