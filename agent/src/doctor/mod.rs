//! Says why a node is unwell, whether a change is implicated, and what to do next. Changes nothing.
//!
//! [`observe`] does all the I/O and fills an [`observation::Observation`]. [`findings`] is a pure function of that.

mod findings;
mod observation;
mod observe;

use quanty_api::Diagnosis;

use crate::journal::Journal;

/// A part that cannot be examined is a finding, and does not hide the others.
pub async fn diagnose(journal: &Journal) -> Diagnosis {
    Diagnosis { findings: findings::list_findings(&observe::observe_node(journal).await) }
}
