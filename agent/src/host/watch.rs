//! Follows a list of the API server's objects, through outages and restarts.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quanty_api::Table;
use reqwest::StatusCode;
use serde_json::Value;
use tokio::{sync::Notify, time::sleep};
use tracing::{debug, info};

use super::kube::{Kube, MAX_REPLY_BYTES, rejection};
use crate::logging::ErrorLog;

const RETRY: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(10);
const UNWELCOME: Duration = Duration::from_secs(300);
/// The server ends each watch after this, so one that lasts longer has lost its link.
const WATCH_SECONDS: u64 = 300;

pub enum Seen {
    All(Vec<Value>),
    Changed(Value),
    Deleted(Value),
}

#[derive(Default)]
pub struct Follower {
    /// Going on from here costs a metered link nothing, where a new list would.
    version: Option<String>,
    retry: Duration,
}

impl Follower {
    /// `connect` gives a client and a path that has a query.
    ///
    /// A server that says no is asked less often than one that is away, until `wake` says that this may have changed.
    pub async fn run(
        mut self,
        connect: impl AsyncFn() -> Result<(Kube, String)>,
        mut tell: impl FnMut(Seen) -> Result<()>,
        wake: &Notify,
    ) {
        let mut error_log = ErrorLog::default();
        loop {
            let follow = async {
                let (kube, path) = connect().await?;
                loop {
                    let resource = path.split('?').next().unwrap_or_default();
                    self.follow(&kube, &path, &mut tell).await.with_context(|| format!("cannot watch {resource}"))?;
                    error_log.record_success();
                    sleep(RETRY.start).await;
                }
            };
            let Err(error): Result<std::convert::Infallible> = follow.await;
            let is_unwelcome = matches!(rejection(&error), Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND));
            let message = format!("{error:#}");
            if !is_unwelcome {
                error_log.log_error(&message);
            } else if error_log.insert_message(&message) {
                // This is normal in a cluster without the controller, so it is no warning.
                info!("{message}");
            } else {
                debug!("{message}");
            }
            self.retry = (self.retry * 3 / 2).clamp(RETRY.start, if is_unwelcome { UNWELCOME } else { RETRY.end });
            tokio::select! {
                () = sleep(self.retry) => {}
                () = wake.notified() => self.retry = Duration::ZERO,
            }
        }
    }

    async fn follow(&mut self, kube: &Kube, path: &str, tell: &mut impl FnMut(Seen) -> Result<()>) -> Result<()> {
        let version_of = |object: &Value| object["metadata"]["resourceVersion"].as_str().map(String::from);
        if self.version.is_none() {
            let mut list: Value = kube.get::<Table>(path).await?.into();
            tell(Seen::All(serde_json::from_value::<Option<_>>(list["items"].take())?.unwrap_or_default()))?;
            self.version = version_of(&list);
        }
        let from = self.version.as_deref().unwrap_or_default();
        let watch =
            format!("{path}&watch=1&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={from}");
        let opened = kube.stream(&watch, Duration::from_secs(WATCH_SECONDS + 10)).await;
        let mut response = opened.inspect_err(|error| drop(self.version.take_if(|_| rejection(error).is_some())))?;
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            pending.extend(chunk);
            ensure!(
                pending.len() <= MAX_REPLY_BYTES,
                "the watch has sent an event of over {} MiB",
                MAX_REPLY_BYTES >> 20
            );
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let mut event: Value =
                    serde_json::from_slice::<Table>(&pending.drain(..=end).collect::<Vec<u8>>())?.into();
                let object = event["object"].take();
                // Until this one is handled, the next try must list.
                let (version, _) = (version_of(&object), self.version.take());
                match event["type"].as_str() {
                    Some("ADDED" | "MODIFIED") => tell(Seen::Changed(object))?,
                    Some("DELETED") => tell(Seen::Deleted(object))?,
                    Some("BOOKMARK") => {}
                    _ => bail!("the watch has ended: {}", object["message"]),
                }
                (self.version, self.retry) = (version, RETRY.start);
            }
        }
        Ok(())
    }
}
