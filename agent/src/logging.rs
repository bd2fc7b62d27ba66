//! Logging to journald, at the level that the settings select.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    sync::OnceLock,
    time::{Duration, Instant},
};

use serde::Deserialize;
use tracing::{debug, level_filters::LevelFilter, warn};
use tracing_subscriber::{Registry, filter::Targets, layer::SubscriberExt, reload};

use crate::settings::Settings;

const MAX_REMEMBERED_ERRORS: usize = 32;
/// An error that comes and goes is logged at most this often.
const MIN_REPEAT_INTERVAL: Duration = Duration::from_secs(3600);

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

fn build_filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    // The debug output of libraries can contain URLs with credentials.
    Targets::new().with_default(level.min(LevelFilter::INFO)).with_target(env!("CARGO_CRATE_NAME"), level)
}

/// Does nothing without journald, or if logging is initialized already.
pub fn init_journald() {
    let Ok(journald) = tracing_journald::layer() else { return };
    // Invalid settings are reported when the agent loads them.
    let level = Settings::of_node().map(|settings| settings.log_level).unwrap_or_default();
    let (filter, handle) = reload::Layer::new(build_filter(level));
    let subscriber = tracing_subscriber::registry().with(filter).with(journald.with_field_prefix(None));
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        FILTER.get_or_init(|| handle);
    }
}

pub fn set_level(level: LogLevel) {
    if let Some(Err(error)) = FILTER.get().map(|handle| handle.reload(build_filter(level))) {
        warn!("cannot apply log_level: {error}; restart quanty.service");
    }
}

/// Deduplicates the errors of one retry loop.
#[derive(Default)]
pub struct ErrorLog {
    /// The hash of each message, and when it was logged.
    logged: VecDeque<(u64, Instant)>,
}

impl ErrorLog {
    /// Logs `message` as a warning the first time, and at the debug level after that.
    pub fn log_error(&mut self, message: &str) {
        if self.insert_message(message) { warn!("{message}") } else { debug!("{message}") }
    }

    /// Returns whether `message` is new. Digits are ignored, because ports and resource versions vary between retries.
    pub fn insert_message(&mut self, message: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        message
            .chars()
            .filter(|character| !character.is_ascii_digit())
            .for_each(|character| character.hash(&mut hasher));
        let hash = hasher.finish();
        if self.logged.iter().any(|(logged_hash, _)| *logged_hash == hash) {
            return false;
        }
        self.logged.truncate(MAX_REMEMBERED_ERRORS - 1);
        self.logged.push_front((hash, Instant::now()));
        true
    }

    /// After a success, an error that returns is logged again.
    pub fn record_success(&mut self) {
        self.logged.retain(|(_, logged_at)| logged_at.elapsed() < MIN_REPEAT_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternating_and_recurring_errors_are_new_only_once() {
        let mut log = ErrorLog::default();
        let messages = ["version 9 expired", "connection refused", "version 10 expired", "connection refused"];
        assert_eq!(messages.map(|message| log.insert_message(message)), [true, true, false, false]);
        log.record_success();
        assert!(!log.insert_message("connection refused"));
    }

    #[test]
    fn the_debug_level_excludes_libraries() {
        let filter = build_filter(LogLevel::Debug);
        assert!(filter.would_enable(module_path!(), &tracing::Level::DEBUG));
        assert!(!filter.would_enable("hyper_util::client", &tracing::Level::DEBUG));
        assert!(!build_filter(LogLevel::Warn).would_enable(module_path!(), &tracing::Level::INFO));
    }
}
