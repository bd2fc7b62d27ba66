use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use quanty_controller::{cluster::Cluster, cluster_api, lead, leader::Leadership, manifest};
use tokio::signal::unix::{SignalKind, signal};

/// Decides which node of a fleet goes when.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Carry out Rollouts, and OpenYurt's DaemonSet strategies
    Run {
        /// This replica's name in the leader election
        #[arg(long)]
        identity: String,
    },
    /// Serve Cluster API's hooks for in-place updates and upgrade plans
    Extension(cluster_api::Options),
    /// Print the manifest
    Manifest {
        /// That of the extension, for a management cluster
        #[arg(long)]
        cluster_api: bool,
        #[arg(long, default_value = manifest::IMAGE)]
        image: String,
    },
    /// Do nothing, as a DaemonSet's pod must once it has installed quanty
    #[command(hide = true)]
    Idle,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    quanty_controller::install_tls_provider();
    let mut termination = signal(SignalKind::terminate())?;
    match Arguments::parse().command {
        Command::Run { identity } => {
            let cluster = Cluster(kube::Client::try_default().await.context("cannot find a kubeconfig")?);
            let mut leadership = Leadership::new(&cluster, identity);
            tokio::select! {
                () = leadership.run(async || lead(&cluster).await) => {}
                _ = termination.recv() => {}
            }
            leadership.resign().await;
        }
        Command::Extension(options) => tokio::select! {
            outcome = cluster_api::serve(options) => outcome?,
            _ = termination.recv() => {}
        },
        Command::Manifest { image, cluster_api } => {
            let objects = if cluster_api { cluster_api::manifest(&image) } else { manifest::fleet(&image) };
            print!("{}", manifest::yaml(&objects)?);
        }
        Command::Idle => _ = termination.recv().await,
    }
    Ok(())
}
