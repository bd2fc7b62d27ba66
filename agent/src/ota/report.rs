//! Posts how the node stands to `source.report_url`, whenever that changes.

use std::time::Duration;

use anyhow::Result;
use quanty_api::{ChangeStatus, NodeReport};
use reqwest::Url;
use tokio::time::sleep;

use crate::{agent::Agent, host::download::Link, logging::ErrorLog, settings::Source};

const RETRY: std::ops::Range<Duration> = Duration::from_secs(2)..Duration::from_secs(600);

pub async fn keep_posting(agent: &Agent) {
    let live = &agent.live;
    let (mut settings, mut open, mut channel) =
        (live.settings.subscribe(), live.open.subscribe(), live.source.subscribe());
    let mut settings_error = live.settings_error.subscribe();
    let (mut posted, mut retry, mut error_log) = (None, RETRY.start, ErrorLog::default());
    loop {
        let source = settings.borrow_and_update().source.clone();
        let report = NodeReport {
            node: nix::unistd::gethostname().unwrap_or_default().display().to_string(),
            changes: open.borrow_and_update().iter().cloned().map(ChangeStatus::without_logs).collect(),
            source_error: channel.borrow_and_update().as_ref().and_then(|status| status.error.clone()),
            settings_error: settings_error.borrow_and_update().clone(),
        };
        let mut pause = Duration::MAX;
        if let Some(news) = source.report_url.clone().map(|url| (url, report)).filter(|it| Some(it) != posted.as_ref())
        {
            match post(&source, &news.0, &news.1).await {
                Ok(()) => {
                    error_log.record_success();
                    (posted, retry) = (Some(news), RETRY.start);
                }
                Err(error) => {
                    error_log.log_error(&format!("cannot post to source.report_url: {error:#}"));
                    (pause, retry) = (retry, RETRY.end.min(retry * 2));
                }
            }
        }
        tokio::select! {
            () = sleep(pause) => {}
            _ = settings.changed() => {}
            _ = settings_error.changed() => {}
            _ = open.changed() => {}
            _ = channel.changed() => {}
        }
    }
}

async fn post(source: &Source, url: &Url, report: &NodeReport) -> Result<()> {
    let sent = Link(source).build_client(url, false)?.post(url.clone()).json(report).send().await;
    Ok(sent.and_then(reqwest::Response::error_for_status).map(drop).map_err(reqwest::Error::without_url)?)
}
