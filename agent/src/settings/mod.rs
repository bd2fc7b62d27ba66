//! The node's settings: /etc/quanty/config.toml, then config.d/*.toml in order. None is needed.

pub mod fallback;
pub mod overlay;
mod snapshot;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use quanty_api::{AbsolutePath, Table, parse_toml, validate_command};
use reqwest::Url;
use serde::Deserialize;

use self::{
    fallback::LoadedSettings,
    snapshot::{DiskReader, Snapshot},
};
use crate::{
    distribution::{self, Distribution},
    journal::Journal,
    logging::LogLevel,
    ota::{signature::Key, timing::Window},
    plan::merge,
};

pub const DIRECTORY: &str = "/etc/quanty";
const DURATIONS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3650 * 24 * 3600);

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    install_dir: Option<AbsolutePath>,
    /// These two are found out unless they are set.
    pub kubelet_unit: Option<String>,
    distribution: Option<String>,
    /// The default depends on where an offer comes from.
    pub approval: Option<Approval>,
    #[serde(rename = "window")]
    pub windows: Vec<Window>,
    #[serde(with = "humantime_serde")]
    pub deadline: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub commit_after: Option<Duration>,
    pub yurthub_listen: Option<SocketAddr>,
    pub log_level: LogLevel,
    pub hooks: Hooks,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    Required,
    #[serde(alias = "auto")]
    Automatic,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Hooks {
    pub before_drain: Option<Vec<String>>,
    pub after_proof: Option<Vec<String>>,
    #[serde(with = "humantime_serde")]
    pub timeout: Option<Duration>,
}

/// The channel, and how every download is made.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Source {
    #[serde(deserialize_with = "quanty_api::read_optional_url")]
    pub url: Option<Url>,
    /// Read it with [`Source::get_channel`], which applies the default.
    pub channel: Option<String>,
    pub trusted_keys: Vec<Key>,
    #[serde(with = "humantime_serde")]
    pub interval: Option<Duration>,
    #[serde(deserialize_with = "quanty_api::read_optional_url")]
    pub report_url: Option<Url>,
    /// For each second.
    pub rate_limit: Option<ByteSize>,
    #[serde(deserialize_with = "quanty_api::read_optional_url")]
    pub proxy: Option<Url>,
    pub ca_file: Option<AbsolutePath>,
    /// The content of `ca_file` when the settings were loaded.
    #[serde(skip)]
    pub ca_pem: Option<Arc<str>>,
}

impl Source {
    /// Returns the channel name that an offer must be signed for: `channel`, or else the last segment of `url`.
    pub fn get_channel(&self) -> String {
        let get_last_segment = || {
            let segment = self.url.as_ref()?.path_segments()?.rfind(|segment| !segment.is_empty())?;
            // The conversion to a path decodes percent escapes.
            let path = Url::parse(&format!("file:///{segment}")).ok()?.to_file_path().ok()?;
            Some(path.file_name()?.display().to_string())
        };
        self.channel.clone().or_else(get_last_segment).unwrap_or_default()
    }
}

impl Settings {
    /// Returns the settings in use: those in [`DIRECTORY`], or the last valid ones while those are invalid.
    pub fn of_node() -> Result<Self> {
        let (LoadedSettings::Current(settings, _) | LoadedSettings::LastValid(settings, _)) =
            fallback::load_with_fallback(Path::new(DIRECTORY), &Journal::system())?;
        Ok(settings)
    }

    /// Loads the settings in [`DIRECTORY`], and fails if they are invalid.
    pub fn load_from_node() -> Result<Self> {
        Self::load(Path::new(DIRECTORY))
    }

    pub fn load(directory: &Path) -> Result<Self> {
        snapshot::load_settings(directory, &DiskReader).map(|(settings, _)| settings)
    }

    /// `validate_file` is an additional check of each file's settings.
    fn parse_snapshot(snapshot: &Snapshot, validate_file: fn(&Self) -> Result<()>) -> Result<Self> {
        let mut all = Table::new();
        for (path, text) in &snapshot.files {
            // Read alone first, so that a mistake is named with its file and line.
            let read = || {
                let settings = parse_toml::<Self>(text).map_err(anyhow::Error::msg)?;
                settings.validate()?;
                validate_file(&settings)?;
                parse_toml::<Table>(text).map_err(anyhow::Error::msg)
            };
            merge::into(&mut all, &read().with_context(|| format!("correct {path}"))?);
        }
        let whole = || {
            let mut settings: Self = serde_json::from_value(all.into())?;
            settings.source.ca_pem = snapshot.ca_pem.as_deref().map(Into::into);
            let (source, deadline) = (&settings.source, settings.deadline.unwrap_or_default());
            ensure!(source.url.is_none() || !source.trusted_keys.is_empty(), "source.url needs source.trusted_keys");
            let fits = settings.windows.iter().all(|window| window.length() > deadline);
            ensure!(fits, "every window must be longer than `deadline`, or nothing could start in it");
            Ok(settings)
        };
        whole().with_context(|| format!("correct the settings in {}", snapshot.directory.display()))
    }

    fn validate_time_zones(&self) -> Result<()> {
        self.windows.iter().try_for_each(Window::validate_time_zone)
    }

    fn validate(&self) -> Result<()> {
        let (source, hooks) = (&self.source, &self.hooks);
        let names = distribution::ALL.each_ref().map(|it| it.name).join(", ");
        ensure!(self.distribution.is_none() || self.distribution().is_some(), "`distribution` must be one of {names}");
        for (key, duration) in [
            ("deadline", self.deadline),
            ("commit_after", self.commit_after),
            ("hooks.timeout", hooks.timeout),
            ("source.interval", source.interval),
        ] {
            ensure!(duration.is_none_or(|it| DURATIONS.contains(&it)), "{key} must be from 1s to 10 years");
        }
        for command in hooks.before_drain.iter().chain(&hooks.after_proof) {
            validate_command("a hook", command).map_err(|why| anyhow!(why))?;
        }
        let is_web = |url: &Url| matches!(url.scheme(), "https" | "http");
        let is_file = |url: &Url| url.scheme() == "file" && url.to_file_path().is_ok();
        ensure!(source.url.iter().all(|it| is_web(it) || is_file(it)), "source.url must be an https, http or file URL");
        ensure!(
            source.report_url.iter().chain(&source.proxy).all(is_web),
            "source.report_url and source.proxy must begin with https:// or http://"
        );
        ensure!(source.channel.as_deref() != Some(""), "source.channel must not be empty");
        ensure!(source.rate_limit.is_none_or(|it| it.as_u64() >= 1000), "source.rate_limit must be at least 1kB");
        ensure!(
            self.yurthub_listen.is_none_or(|address| address.ip().is_loopback()),
            "yurthub_listen asks for no token, so it must be a loopback address such as 127.0.0.1:10267"
        );
        Ok(())
    }

    /// Where the programs and configuration that a change installs go.
    pub fn install_dir(&self) -> PathBuf {
        self.install_dir.as_deref().unwrap_or("/opt/quanty").into()
    }

    pub fn distribution(&self) -> Option<&'static Distribution> {
        distribution::named(self.distribution.as_ref()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::disk;

    pub const CA_PEM: &str = "\
-----BEGIN CERTIFICATE-----
MIIBdTCCARugAwIBAgIUBAs7y4gQKSNFH81XrBCW+aUnY/EwCgYIKoZIzj0EAwIw
DzENMAsGA1UEAwwEdGVzdDAgFw0yNzAxMDkxNTQ1MDBaGA8yMTI2MTIxNjE1NDUw
MFowDzENMAsGA1UEAwwEdGVzdDBZMBMGByqGSM49AgEGCCqGSM49AwEHA0IABIsO
YJTjuRSpGfvmhaJ4Rc6skwZTWvjjx/t/z0s9jhrF2m7xZl+UuO/qdBn8HwqcksLo
t00+8DZGGvUThwZgo3ijUzBRMB0GA1UdDgQWBBSYMkb9q5Ct5pLM/3RVEAwp0FTD
7zAfBgNVHSMEGDAWgBSYMkb9q5Ct5pLM/3RVEAwp0FTD7zAPBgNVHRMBAf8EBTAD
AQH/MAoGCCqGSM49BAMCA0gAMEUCIQDGvKReMMkCjneSOfEko8pHcug0MMDXN2p3
ZUeOruS8ogIgcY7g0LmnrgtVP9wUYslDmS/B7bpQ1/71T4n8tiyGb80=
-----END CERTIFICATE-----
";

    #[test]
    fn later_files_win_and_mistakes_name_their_file() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| disk::write(&dir.path().join(name), text.as_bytes(), 0o644).unwrap();
        write("config.toml", "\u{feff}install_dir = '/a'\r\nkubelet_unit = 'k.service'\r\n");
        write("config.d/10.toml", "install_dir = '/b'");
        write("config.d/20.toml.bak", "install_dir = '/c'");
        let settings = Settings::load(dir.path()).unwrap();
        assert_eq!(
            (settings.install_dir().to_str(), settings.kubelet_unit.as_deref()),
            (Some("/b"), Some("k.service"))
        );

        write("config.d/30.toml", "instal_dir = '/d'");
        let message = format!("{:#}", Settings::load(dir.path()).err().unwrap());
        assert!(message.contains("30.toml") && message.contains("install_dir"), "{message}");
    }

    fn load(text: &str) -> Result<Settings, String> {
        let dir = tempfile::tempdir().unwrap();
        disk::write(&dir.path().join("config.toml"), text.as_bytes(), 0o644).unwrap();
        Settings::load(dir.path()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn the_manuals_settings_load() {
        let page = include_str!("../../../docs/ota.md");
        let examples: Vec<&str> = page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        assert!(examples.len() > 1);
        for example in examples {
            assert_eq!(load(example).err(), None, "{example}");
        }
    }

    #[test]
    fn unsafe_or_useless_settings_say_why() {
        for (text, cause) in [
            ("source.url = 'https://example.org/a'", "needs source.trusted_keys"),
            ("source.trusted_keys = ['RWQ']", "minisign public key"),
            ("source.proxy = 'proxy:3128'", "must begin with"),
            ("source.proxy = 'http://me:a/b@proxy'", "line 1: not a URL"),
            ("source.channel = ''", "source.channel"),
            ("source.ca_file = '/'", "not a regular file"),
            ("log_level = 'loud'", "debug"),
            ("source.interval = '0s'", "source.interval"),
            ("yurthub_listen = '0.0.0.0:10267'", "loopback"),
            ("hooks.before_drain = []", "a program and its arguments"),
            ("deadline = '2h'\n[[window]]\nstart = '02:00'\nend = '03:00'\ntime_zone = 'UTC'", "longer than"),
            ("[[window]]\nstart = '02:00'\nend = '03:00'\ntime_zone = 'Mars/Olympus'", "tzdata"),
        ] {
            assert!(load(text).err().unwrap().contains(cause), "{:?}", load(text).err());
        }
    }
}
