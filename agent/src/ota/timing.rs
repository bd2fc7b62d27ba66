//! When an offer may start with nobody's word.

use std::{
    path::{Component, Path},
    time::Duration,
};

use anyhow::{Result, ensure};
use jiff::{
    SignedDuration, Timestamp, ToSpan, ZonedDateTime,
    civil::{Time, Weekday},
    tz::TimeZone,
};
use quanty_api::Origin;
use serde::Deserialize;

use crate::settings::{Approval, Settings};

const TZDATA_DIRECTORY: &str = "/usr/share/zoneinfo";
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// Those on which it opens. The default is all.
    days: Option<Vec<Day>>,
    start: Time,
    /// On the next day, unless it is after `start`.
    end: Time,
    /// The node's own is often UTC by accident, so there is no default.
    time_zone: Zone,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Day(Weekday);

impl TryFrom<String> for Day {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut days = Weekday::Monday.cycle_forward().zip(DAYS);
        let found = days.find(|(_, name)| text.len() >= 3 && name.starts_with(&text.to_lowercase()));
        found.map(|(day, _)| Self(day)).ok_or(format!("{text:?} is not a day such as \"sat\""))
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
struct Zone {
    name: String,
    /// `None` if this node has no time zone of that name.
    rules: Option<TimeZone>,
}

impl From<String> for Zone {
    fn from(name: String) -> Self {
        if ["UTC", "Etc/UTC"].iter().any(|utc| name.eq_ignore_ascii_case(utc)) {
            return Self { name, rules: Some(TimeZone::UTC) };
        }
        // jiff locates tzdata once per process, so it misses a later installation.
        let rules = TimeZone::get(&name).ok().or_else(|| read_time_zone(Path::new(TZDATA_DIRECTORY), &name));
        Self { name, rules }
    }
}

fn read_time_zone(directory: &Path, name: &str) -> Option<TimeZone> {
    let is_inside = Path::new(name).components().all(|component| matches!(component, Component::Normal(_)));
    let content = is_inside.then(|| std::fs::read(directory.join(name)))?.ok()?;
    TimeZone::tzif(name, &content).ok()
}

impl Window {
    pub fn validate_time_zone(&self) -> Result<()> {
        let Zone { name, rules } = &self.time_zone;
        ensure!(rules.is_some(), "{name:?} is not a time zone such as \"Europe/Berlin\", or tzdata is not installed");
        Ok(())
    }

    pub fn length(&self) -> Duration {
        let length = self.start.duration_until(self.end);
        (length + SignedDuration::from_hours(if length.is_positive() { 0 } else { 24 })).unsigned_abs()
    }

    /// The first opening that has more than `needed` left after `now`.
    fn next(&self, now: Timestamp, needed: Duration) -> Option<ZonedDateTime> {
        let zone = self.time_zone.rules.as_ref()?;
        let dates = now.to_zoned_datetime(zone.clone()).date().yesterday().ok()?.series(1.day()).take(16);
        let mut dates = dates.filter(|date| self.days.as_ref().is_none_or(|days| days.contains(&Day(date.weekday()))));
        dates.find_map(|date| {
            let start = date.to_datetime(self.start);
            let [opens, closes] =
                [start, start.checked_add(self.length()).ok()?].map(|at| zone.to_zoned_datetime(at).ok());
            let (opens, closes) = (opens?, closes?.timestamp());
            (opens.timestamp().max(now).checked_add(needed).ok()? < closes).then_some(opens)
        })
    }
}

/// What an offer still waits for.
pub fn waits_for(settings: &Settings, origin: Origin, now: Timestamp) -> Option<String> {
    match (origin, settings.approval) {
        (Origin::Local, _) | (_, Some(Approval::Required)) | (Origin::Channel, None) => return Some("approval".into()),
        _ if settings.windows.is_empty() => return None,
        _ => {}
    }
    let needed = settings.deadline.unwrap_or_default();
    match settings.windows.iter().filter_map(|window| window.next(now, needed)).min() {
        Some(opens) if opens.timestamp() <= now => None,
        Some(opens) => Some(format!("the window that opens at {}", opens.strftime("%F %R %Z"))),
        None if settings.windows.iter().any(|window| window.time_zone.rules.is_none()) => {
            Some("a window, whose time zone needs tzdata".into())
        }
        None => Some("a window, and none has a day".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(settings: &str, origin: Origin, now: &str) -> String {
        waits_for(&toml::from_str(settings).unwrap(), origin, now.parse().unwrap()).unwrap_or("go".into())
    }

    #[test]
    fn only_the_cluster_starts_a_change_by_default_and_the_node_has_the_last_word() {
        let all =
            |settings| [Origin::Local, Origin::Channel, Origin::Cluster].map(|it| said(settings, it, "2027-01-01T00Z"));
        assert_eq!(all(""), ["approval", "approval", "go"]);
        assert_eq!(all("approval = 'automatic'"), ["approval", "go", "go"]);
        assert_eq!(all("approval = 'required'"), ["approval"; 3]);
    }

    #[test]
    fn a_time_zone_file_is_found_once_it_is_installed() {
        let directory = tempfile::tempdir().unwrap();
        assert!(read_time_zone(directory.path(), "Tokyo").is_none());
        std::fs::copy("/usr/share/zoneinfo/Asia/Tokyo", directory.path().join("Tokyo")).unwrap();
        assert!(read_time_zone(directory.path(), "Tokyo").is_some());
        assert!(read_time_zone(directory.path(), "/usr/share/zoneinfo/Asia/Tokyo").is_none());
    }

    #[test]
    fn a_window_follows_its_zone_across_midnight_and_daylight_saving() {
        let night = "window = [{ days = ['Sat'], start = '23:00', end = '04:00', time_zone = 'Europe/Berlin' }]";
        let at = |now| said(night, Origin::Cluster, now);
        assert_eq!(at("2027-01-02T21:59Z"), "the window that opens at 2027-01-02 23:00 CET");
        assert_eq!([at("2027-01-02T22:00Z"), at("2027-01-03T02:59Z")], ["go", "go"]);
        assert_eq!(at("2027-01-03T03:00Z"), "the window that opens at 2027-01-09 23:00 CET");
        // In this night, the clocks go forward.
        assert_eq!(at("2027-03-28T01:59Z"), "go");
        assert_eq!(at("2027-03-28T02:00Z"), "the window that opens at 2027-04-03 23:00 CEST");

        let hurried = format!("deadline = '1h'\n{night}");
        assert_eq!(said(&hurried, Origin::Cluster, "2027-01-03T01:59Z"), "go");
        assert_ne!(said(&hurried, Origin::Cluster, "2027-01-03T02:01Z"), "go");
    }
}
