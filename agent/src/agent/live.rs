//! What the daemon's background tasks share. They wait for it to change, so an idle daemon reads no journal.

use std::{
    path::Path,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;
use quanty_api::{ChangeStatus, SourceStatus};
use tokio::sync::{Notify, watch};

use super::{Agent, decide};
use crate::{
    logging::{self, ErrorLog},
    ota::status::ChannelState,
    settings::{
        self, Settings,
        fallback::{self, LoadedSettings},
    },
};

#[derive(Default)]
pub struct Live {
    /// The last that were valid.
    pub settings: watch::Sender<Settings>,
    /// Why the settings files are invalid.
    pub settings_error: watch::Sender<Option<String>>,
    /// Its lock also serializes reloads, so that older settings never replace newer ones.
    settings_log: Mutex<ErrorLog>,
    /// The open changes, and the last one attempted.
    pub open: watch::Sender<Vec<ChangeStatus>>,
    pub source: watch::Sender<Option<SourceStatus>>,
    pub channel: Mutex<ChannelState>,
    pub poll_now: Notify,
    /// A pod of quanty's has been seen on this node.
    pub fleet_arrived: Notify,
}

fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}

impl Agent {
    /// Fails only if the settings files are invalid and there are no last valid settings.
    pub fn reread_settings(&self) -> Result<()> {
        let mut log = self.live.settings_log.lock().unwrap_or_else(PoisonError::into_inner);
        let (settings, error) = match fallback::load_with_fallback(Path::new(settings::DIRECTORY), &self.journal) {
            Ok(LoadedSettings::Current(settings, snapshot)) => {
                match fallback::save_copy(&self.journal, &settings, &snapshot) {
                    Ok(()) => log.record_success(),
                    Err(error) => log.log_error(&format!("cannot save the last valid settings: {error:#}")),
                }
                (settings, None)
            }
            Ok(LoadedSettings::LastValid(settings, error)) => {
                let message = format!("the settings are invalid, and the last valid ones are in use: {error:#}");
                if self.live.settings_error.borrow().as_ref() != Some(&message) {
                    log.log_error(&message);
                }
                (settings, Some(message))
            }
            Err(error) => {
                let message = format!("the settings are invalid, so no change can start: {error:#}");
                publish(&self.live.settings_error, Some(message));
                return Err(error);
            }
        };
        if settings.log_level != self.live.settings.borrow().log_level {
            logging::set_level(settings.log_level);
        }
        publish(&self.live.settings, settings);
        publish(&self.live.settings_error, error);
        Ok(())
    }

    /// Reloads the settings, and returns why their files are invalid.
    pub fn check_settings(&self) -> Option<String> {
        let failure = self.reread_settings().err().map(|error| format!("{error:#}"));
        self.live.settings_error.borrow().clone().or(failure)
    }

    pub fn reread_changes(&self) -> Result<()> {
        let records = self.journal.records()?;
        publish(&self.live.open, decide::open(&records).map(|record| record.status.clone()).collect());
        Ok(())
    }
}
