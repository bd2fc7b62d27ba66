//! Polls the channel, which is the URL of one bundle, and stages what is new.

use std::time::Duration;

use anyhow::{Result, ensure};
use quanty_api::{Origin, SourceStatus, State, without_secrets};
use reqwest::Url;
use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use super::{
    bundle::{Bundle, Head},
    seen::{self, Admission},
    status::{self, TrackedOffer},
};
use crate::{
    agent::{Agent, Target},
    error::Refusal,
    host::download::Link,
    journal::time_for_people,
    settings::Source,
    stage::Offer,
};

const INTERVAL: Duration = Duration::from_secs(15 * 60);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_SHUN: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
struct Poller {
    /// That of the offer seen last, and what became of it.
    signature: Option<String>,
    is_taken: bool,
    /// A bad offer is fetched again less and less often, because the link may be metered.
    shunned: Option<(Instant, String)>,
    refusals: u32,
    failures: u32,
}

pub async fn follow(agent: &Agent) {
    let mut settings = agent.live.settings.subscribe();
    loop {
        let source = settings.borrow_and_update().source.clone();
        let status = source.url.as_ref().map(|url| SourceStatus { url: without_secrets(url), ..Default::default() });
        status::update_status(agent, |channel| (channel.offer, channel.poll_error) = (None, None));
        agent.live.source.send_replace(status);
        // What a download has brought so far is kept when new settings end it.
        tokio::select! {
            _ = settings.wait_for(|now| now.source != source) => {}
            () = poll_forever(agent, &source) => {}
            () = track_open_changes(agent) => {}
        }
    }
}

/// Keeps the offer's state current between polls, for the report.
async fn track_open_changes(agent: &Agent) {
    let mut open = agent.live.open.subscribe();
    while open.changed().await.is_ok() {
        status::refresh_status(agent);
    }
}

fn tell(agent: &Agent, edit: impl FnOnce(&mut SourceStatus)) {
    agent.live.source.send_modify(|status| status.as_mut().map_or((), edit));
}

async fn poll_forever(agent: &Agent, source: &Source) {
    let Some(url) = &source.url else { return std::future::pending().await };
    let (mut poller, interval) = (Poller::default(), source.interval.unwrap_or(INTERVAL));
    loop {
        let error = poller.poll(agent, source, url, interval).await.err().map(|error| format!("{error:#}"));
        poller.failures = if error.is_some() { (poller.failures + 1).min(20) } else { 0 };
        if let Some(error) = &error {
            debug!("the poll failed: {error}");
        }
        status::update_status(agent, |channel| channel.poll_error = error);
        tell(agent, |status| status.fetching = None);
        let retry = poller.failures.checked_sub(1).map(|before| FIRST_RETRY * (1 << before));
        tokio::select! {
            () = sleep(retry.map_or(interval, |retry| retry.min(interval))) => {}
            () = agent.live.poll_now.notified() => poller.shunned = None,
        }
    }
}

impl Poller {
    async fn poll(&mut self, agent: &Agent, source: &Source, url: &Url, interval: Duration) -> Result<()> {
        let head = Head::fetch(Link(source), url).await?;
        if head.signature != self.signature {
            *self = Self { signature: head.signature.clone(), ..Self::default() };
            status::update_status(agent, |channel| channel.offer = None);
        }
        if let Some((until, why)) = &self.shunned {
            ensure!(Instant::now() > *until, "{why}");
        }
        if !self.is_taken {
            let outcome = take(agent, source, head).await;
            if let Some(error) =
                outcome.as_ref().err().filter(|it| matches!(it.downcast_ref(), Some(Refusal::Invalid(_))))
            {
                let length = interval.saturating_mul(2u32.saturating_pow(self.refusals)).min(LONGEST_SHUN);
                self.refusals += 1;
                self.shunned = Some((Instant::now() + length, format!("{error:#}")));
            }
            outcome?;
            self.is_taken = true;
        }
        tell(agent, |status| status.reached_at = Some(time_for_people()));
        Ok(())
    }
}

async fn take(agent: &Agent, source: &Source, head: Head) -> Result<()> {
    let bundle = head.verify(Link(source)).await?;
    match seen::admit_offer(&agent.journal, source, &bundle.manifest)? {
        Admission::Stage => stage_offer(agent, &bundle).await?,
        Admission::AlreadyStaged => {}
    }
    seen::note(&agent.journal, &bundle, true)?;
    let offer = TrackedOffer::new(&bundle.manifest.change)?;
    status::update_status(agent, |channel| channel.offer = Some(offer));
    Ok(())
}

async fn stage_offer(agent: &Agent, bundle: &Bundle) -> Result<()> {
    let change = &bundle.manifest.change;
    // From here on, the offer before it no longer starts by itself.
    seen::note(&agent.journal, bundle, false)?;

    tell(agent, |status| status.fetching = Some(change.name.clone()));
    agent.stage(Offer { change, origin: Origin::Channel, bundle: Some(bundle) }).await?;
    info!(change = &*change.name, "the channel offers {}", change.name);
    let is_pending = |it: &quanty_api::ChangeStatus| it.origin == Origin::Channel && it.state == State::Staged;
    for withdrawn in agent.changes(false)?.into_iter().filter(|it| is_pending(it) && it.name != change.name) {
        agent.discard(&Target::named(&withdrawn.name)).await?;
    }
    Ok(())
}
