//! Keeps the last valid settings in use while the files are invalid, so that a fix can still arrive through the channel.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::{
    Settings,
    snapshot::{DiskReader, Snapshot, load_settings},
};
use crate::{host::disk, journal::Journal};

pub enum LoadedSettings {
    Current(Settings, Snapshot),
    /// The files are invalid, for the given reason.
    LastValid(Settings, anyhow::Error),
}

fn get_copy_path(journal: &Journal) -> PathBuf {
    journal.state_dir.join("last-valid-settings.json")
}

/// Fails if the files in `directory` are invalid and no copy is saved. It never substitutes the defaults.
pub fn load_with_fallback(directory: &Path, journal: &Journal) -> Result<LoadedSettings> {
    let error = match load_settings(directory, &DiskReader) {
        Ok((settings, snapshot)) => return Ok(LoadedSettings::Current(settings, snapshot)),
        Err(error) => error,
    };
    match load_copy(journal) {
        Ok(Some(settings)) => Ok(LoadedSettings::LastValid(settings, error)),
        Ok(None) => Err(error),
        Err(copy_error) => Err(anyhow!("{error:#}; the last valid settings cannot be loaded: {copy_error:#}")),
    }
}

fn load_copy(journal: &Journal) -> Result<Option<Settings>> {
    let snapshot = disk::read_json::<Snapshot>(&get_copy_path(journal))?;
    // If tzdata has been removed since, the windows stay closed and the channel still works.
    snapshot.map(|snapshot| Settings::parse_snapshot(&snapshot, |_| Ok(()))).transpose()
}

/// Saves `snapshot` as the last valid settings. It writes only if they differ from the saved copy.
pub fn save_copy(journal: &Journal, settings: &Settings, snapshot: &Snapshot) -> Result<()> {
    let path = get_copy_path(journal);
    // The defaults accept unsigned Rollouts, so they must not replace a first settings file that has a typo.
    if *settings == Settings::default() {
        return if path.exists() { disk::remove(&path) } else { Ok(()) };
    }
    let is_saved = disk::read_json::<Snapshot>(&path).is_ok_and(|saved| saved.as_ref() == Some(snapshot));
    // A command that runs after an uninstall must not create the state directory again.
    if is_saved || !journal.state_dir.exists() {
        return Ok(());
    }
    let lock = journal.lock_file("settings")?;
    match lock.try_lock() {
        // Another caller is saving the same files.
        Err(std::fs::TryLockError::WouldBlock) => return Ok(()),
        result => result?,
    }
    // An outdated copy may trust a key that has been revoked, so it is removed if it cannot be replaced.
    disk::write_json(&path, snapshot).or_else(|error| disk::remove(&path).and(Err(error)))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;
    use crate::settings::{Approval, tests::CA_PEM};

    struct Fixture {
        directory: tempfile::TempDir,
        journal: Journal,
    }

    impl Fixture {
        fn new() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let journal = Journal { state_dir: directory.path().join("state"), run_dir: directory.path().join("run") };
            fs::create_dir(&journal.state_dir).unwrap();
            Self { directory, journal }
        }

        /// Writes `text` as config.toml and loads it as the daemon does. Returns the settings and their error.
        fn reload_settings(&self, text: &str) -> Result<(Settings, Option<String>)> {
            fs::write(self.directory.path().join("config.toml"), text).unwrap();
            Ok(match load_with_fallback(self.directory.path(), &self.journal)? {
                LoadedSettings::Current(settings, snapshot) => {
                    save_copy(&self.journal, &settings, &snapshot).unwrap();
                    (settings, None)
                }
                LoadedSettings::LastValid(settings, error) => (settings, Some(format!("{error:#}"))),
            })
        }
    }

    #[test]
    fn invalid_settings_fall_back_to_the_newest_valid_ones() {
        let fixture = Fixture::new();
        fixture.reload_settings("approval = 'automatic'").unwrap();
        fixture.reload_settings("approval = 'required'").unwrap();
        let (settings, error) = fixture.reload_settings("aproval = 'automatic'").unwrap();
        assert!(settings.approval == Some(Approval::Required));
        assert!(error.unwrap().contains("config.toml: line 1"));
        assert_eq!(get_copy_path(&fixture.journal).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn invalid_settings_never_fall_back_to_the_defaults() {
        let fixture = Fixture::new();
        assert!(fixture.reload_settings("aproval = 'required'").is_err());
        fixture.reload_settings("approval = 'automatic'").unwrap();
        fixture.reload_settings("# empty").unwrap();
        assert!(fixture.reload_settings("aproval = 'required'").is_err());

        fs::write(get_copy_path(&fixture.journal), "{").unwrap();
        let message = format!("{:#}", fixture.reload_settings("aproval = 'required'").err().unwrap());
        assert!(message.contains("config.toml") && message.contains("last-valid-settings.json"), "{message}");
    }

    #[test]
    fn the_copy_includes_the_ca_file() {
        let fixture = Fixture::new();
        let ca_path = fixture.directory.path().join("ca.pem");
        let text = format!("source.ca_file = '{}'", ca_path.display());
        fs::write(&ca_path, CA_PEM).unwrap();
        assert_eq!(fixture.reload_settings(&text).unwrap().1, None);
        fs::remove_file(&ca_path).unwrap();
        let (settings, error) = fixture.reload_settings(&text).unwrap();
        assert_eq!(settings.source.ca_pem.as_deref(), Some(CA_PEM));
        assert!(error.unwrap().contains("source.ca_file"));
    }

    #[test]
    fn a_copy_with_a_missing_time_zone_loads_and_its_window_stays_closed() {
        let fixture = Fixture::new();
        let text = "window = [{ start = '00:00', end = '00:00', time_zone = 'Removed/Zone' }]";
        let snapshot = Snapshot { directory: "/".into(), files: vec![("a.toml".into(), text.into())], ca_pem: None };
        disk::write_json(&get_copy_path(&fixture.journal), &snapshot).unwrap();
        let (settings, error) = fixture.reload_settings(text).unwrap();
        assert!(error.unwrap().contains("tzdata"));
        let reason = crate::ota::timing::waits_for(&settings, quanty_api::Origin::Cluster, jiff::Timestamp::now());
        assert!(reason.unwrap().contains("tzdata"));
    }
}
