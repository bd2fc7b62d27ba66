//! The systems outside quanty, one module each. Nothing here knows about changes or plans.

pub mod archive;
pub mod certificate;
pub mod cni;
pub mod cri;
pub mod disk;
pub mod dns;
pub mod download;
pub mod etcd;
pub mod health;
pub mod kube;
mod kube_client;
pub mod kubeconfig;
pub mod location;
mod objects;
pub mod pace;
pub mod packages;
pub mod pod_logs;
pub mod process;
pub mod process_clock;
pub mod program;
pub mod redirect;
pub mod registry;
pub mod sockets;
pub mod supervisor;
pub mod systemd;
pub mod tls;
pub mod vigil;
pub mod watch;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout_at};

/// How often to look at something that sends no event.
pub const POLL: Duration = Duration::from_millis(25);

/// One look at something awaited.
pub enum Look<T> {
    Done(T),
    /// Not yet, and why.
    Waiting(String),
}

/// Looks until `look` is done or fails. Past the limit, the error says what was still awaited.
pub async fn wait_for<T>(limit: Duration, mut look: impl AsyncFnMut() -> Result<Look<T>>) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut reason = "no answer".to_owned();
    while Instant::now() < deadline {
        match timeout_at(deadline, look()).await {
            Ok(Ok(Look::Done(value))) => return Ok(value),
            Ok(Ok(Look::Waiting(why))) => reason = why,
            Ok(Err(error)) => return Err(error),
            Err(_) => break,
        }
        sleep(POLL).await;
    }
    Err(anyhow!("after {}, {reason}", humantime::format_duration(limit)))
}

/// Tries until `attempt` works. Past the limit, the error is that of the last try.
pub async fn retry<T>(limit: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    wait_for(limit, async || Ok(attempt().await.map_or_else(|error| Look::Waiting(format!("{error:#}")), Look::Done)))
        .await
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.map_err(|_| anyhow!("no answer within {}", humantime::format_duration(limit)))?
}

/// `host:port`, as a URL has it.
pub fn authority(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Reads a YAML or JSON file. Errors give the line, but never quote it: these files hold keys.
pub fn read_yaml<T: DeserializeOwned>(path: &std::path::Path) -> Result<T> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_saphyr::from_str(&text)
        .map_err(|error| anyhow!("{} is not valid: {}", path.display(), error.without_snippet()))
}
