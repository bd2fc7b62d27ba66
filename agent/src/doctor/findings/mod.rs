//! Turns an observation into findings, without I/O. Each cause is reported once, and its effects are left out.

mod certificates;
mod changes;
mod evidence;
mod services;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use quanty_api::{Finding, Name};

pub use self::evidence::split_words;
use super::observation::Observation;

const MIN_FREE_BYTES: u64 = 100 << 20;
const MIN_FREE_BYTES_IN_RUN: u64 = 1 << 20;

struct Analysis<'a> {
    observation: &'a Observation,
    findings: Vec<Finding>,
    /// The files that a finding already names as its cause. Their drift is no further finding.
    reported_files: BTreeSet<PathBuf>,
}

/// The most urgent findings come first.
pub fn list_findings(observation: &Observation) -> Vec<Finding> {
    let mut analysis = Analysis { observation, findings: Vec::new(), reported_files: BTreeSet::new() };
    analysis.report_unfinished_changes();
    analysis.report_volumes();
    let invalid_certificates = analysis.report_certificates();
    // A change in flight stops services, cordons the node and rewrites files on purpose.
    if !observation.history.changes.iter().any(|change| change.status.state.in_flight()) {
        analysis.report_services(&invalid_certificates);
        analysis.report_cordon();
        analysis.report_drift();
    }
    analysis.report_damaged_records();
    if let Some(error) = &observation.settings_error {
        let next = "correct the settings, then run: quantyctl doctor";
        analysis.add_finding(format!("quanty's settings are invalid: {error}"), None, next.into());
    }
    for error in &observation.inspection_errors {
        analysis.add_finding(error.clone(), None, "fix that error, then run: quantyctl doctor".into());
    }
    analysis.findings
}

impl Analysis<'_> {
    fn add_finding(&mut self, problem: String, implicated: Option<&Name>, next: String) {
        self.findings.push(Finding { problem, logs: Vec::new(), implicated: implicated.cloned(), next });
    }

    fn report_volumes(&mut self) {
        for volume in &self.observation.volumes {
            let path = volume.path.display();
            let min_free_bytes = if volume.path == Path::new("/run") { MIN_FREE_BYTES_IN_RUN } else { MIN_FREE_BYTES };
            if volume.is_read_only {
                self.add_finding(format!("the disk that holds {path} is read-only"), None, "dmesg --level=err".into());
            } else if volume.free_bytes < min_free_bytes {
                let problem = format!("the disk that holds {path} is full, with {} bytes free", volume.free_bytes);
                let next =
                    format!("free some space; `du -xh $(stat -c %m {path}) | sort -h | tail` shows what uses it");
                self.add_finding(problem, None, next);
            }
        }
    }
}
