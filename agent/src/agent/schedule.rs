//! What the daemon does by the clock: it starts a channel's offer in its window, and commits after `commit_after`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use quanty_api::{ChangeStatus, Origin, State};
use tokio::time::timeout;
use tracing::warn;

use super::{Agent, Target};
use crate::{
    host::disk,
    ota::{seen, status, timing},
    settings::Settings,
};

const TICK: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(30);

fn find_staged_offer(open: &[ChangeStatus]) -> Option<&ChangeStatus> {
    open.iter().rfind(|change| change.state == State::Staged && change.origin == Origin::Channel)
}

impl Agent {
    pub async fn keep_schedule(&self) {
        let (mut open, mut last_error) = (self.live.open.subscribe(), None);
        loop {
            let get_digest = |open: &[ChangeStatus]| find_staged_offer(open).map(|offer| offer.digest.clone());
            let offer_digest = get_digest(&open.borrow());
            let error = self.tick().await.err().map(|error| format!("{error:#}"));
            if error.is_none() && last_error.is_some() {
                status::update_status(self, |channel| channel.start_error = None);
            }
            error.iter().filter(|_| error != last_error).for_each(|error| warn!("{error}"));
            match error {
                // The attempt that failed may itself have changed what is open, so only another offer ends the delay.
                Some(_) => drop(timeout(RETRY, open.wait_for(|open| get_digest(open) != offer_digest)).await),
                None => drop(timeout(TICK, open.changed()).await),
            }
            last_error = error;
        }
    }

    async fn tick(&self) -> Result<()> {
        self.reread_settings()?;
        let (settings, open) = (self.live.settings.borrow().clone(), self.live.open.borrow().clone());
        let due = self.due_for_commit(&settings, &open)?;
        if !self.journal.holds()?.is_empty() || open.iter().any(|it| it.state.in_flight()) {
            return Ok(());
        }
        let pinned = |it: &ChangeStatus| Target { digest: Some(it.digest.clone()), ..Target::named(&it.name) };
        let offer = find_staged_offer(&open);
        if let Some(offer) =
            offer.filter(|it| timing::waits_for(&settings, it.origin, jiff::Timestamp::now()).is_none())
        {
            let is_newest = seen::newest(&self.journal, &settings.source)?.is_some_and(|it| it.digest == offer.digest);
            ensure!(
                is_newest,
                "{} does not start: a newer offer has replaced it, or its key or channel is no longer in the settings",
                offer.name
            );
            self.upgrade(&pinned(offer), false).await.inspect_err(|error| {
                let start_error = Some((offer.digest.clone(), format!("{error:#}")));
                status::update_status(self, |channel| channel.start_error = start_error);
            })?;
        } else if let Some(due) = due {
            if let Some(finding) = crate::doctor::diagnose(&self.journal).await.findings.first() {
                bail!("{} is not committed while the node is unwell: {}", due.name, finding.problem);
            }
            self.commit(&pinned(due)).await?;
        }
        Ok(())
    }

    /// Only a person deletes a store's data, and a commit takes all earlier changes with it.
    fn due_for_commit<'a>(&self, settings: &Settings, open: &'a [ChangeStatus]) -> Result<Option<&'a ChangeStatus>> {
        let Some(wait) = settings.commit_after else { return Ok(None) };
        let mut due = None;
        for change in open.iter().filter(|it| it.state == State::Applied).take_while(|it| !it.commit_deletes_data) {
            let (note, now) = (self.journal.dir(&change.name).note("applied-at.json"), self.journal.running_time()?);
            let applied_at = disk::read_json::<u64>(&note).unwrap_or_else(|error| {
                warn!("{error:#}; commit_after starts again for {}", change.name);
                None
            });
            match applied_at {
                Some(since) if now.saturating_sub(since) > wait.as_secs() => due = Some(change),
                None if disk::parent(&note).exists() => disk::write_json(&note, &now)?,
                _ => {}
            }
        }
        Ok(due)
    }
}
