//! A runtime extension for Cluster API. It updates a Machine in place by making Rollouts in the Machine's own cluster.

mod claim;
mod deploy;
mod hooks;
mod https;
mod management;
mod target;
mod update;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::Result;
use quanty_api::Version;

pub use self::deploy::manifest;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value = "0.0.0.0:9443")]
    listen: SocketAddr,
    /// In PEM. These files are read again whenever they change
    #[arg(long)]
    cert: PathBuf,
    #[arg(long)]
    key: PathBuf,
    /// Admit only callers with a certificate from this authority
    #[arg(long)]
    client_ca: Option<PathBuf>,
    /// The releases that a plan may pass through. The ExtensionConfig's setting `versions` adds to them
    #[arg(long, value_delimiter = ',')]
    versions: Vec<Version>,
    /// Where nodes get the releases [default: the official ones]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
}

pub async fn serve(options: Options) -> Result<()> {
    let options = Arc::new(options);
    https::serve(&options, hooks::router(options.clone())).await
}
