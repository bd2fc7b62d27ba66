//! Findings about certificates. All that have the same remedy are one finding.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use super::Analysis;
use crate::doctor::observation::{Certificate, CertificateOwner, Validity};

const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 86_400);
const REJOIN: &str = "join the node again, with `kubeadm token create --print-join-command` from a control plane";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    NotYetValid,
    Valid,
    Expiring,
    Expired,
}

pub(super) fn classify_validity(validity: Validity, now: Duration) -> Status {
    // A short-lived certificate is always close to its expiry.
    let warning_period = EXPIRY_WARNING.min(validity.not_after.saturating_sub(validity.not_before) / 20);
    if now > validity.not_after {
        Status::Expired
    } else if now < validity.not_before {
        Status::NotYetValid
    } else if now + warning_period > validity.not_after {
        Status::Expiring
    } else {
        Status::Valid
    }
}

fn format_time(unix_time: Duration) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + unix_time).to_string()
}

impl Analysis<'_> {
    /// Returns the owners of the certificates that cannot be used now.
    pub(super) fn report_certificates(&mut self) -> BTreeSet<CertificateOwner> {
        let mut invalid_owners = BTreeSet::new();
        let mut renewal_owners = BTreeSet::new();
        let mut expiries = Vec::new();
        let mut future_starts = Vec::new();
        for certificate in &self.observation.credentials.certificates {
            let validity = match &certificate.validity {
                Ok(validity) => *validity,
                Err(error) => {
                    self.report_unreadable_certificate(certificate, error);
                    invalid_owners.insert(certificate.owner);
                    continue;
                }
            };
            let subject = format!("the certificate in {}", certificate.path.display());
            let status = classify_validity(validity, self.observation.now);
            match status {
                Status::Valid => continue,
                Status::Expiring => expiries.push(format!("{subject} expires at {}", format_time(validity.not_after))),
                Status::Expired => expiries.push(format!("{subject} expired at {}", format_time(validity.not_after))),
                Status::NotYetValid => {
                    future_starts.push(format!("{subject} is not valid until {}", format_time(validity.not_before)));
                }
            }
            if status != Status::Expiring {
                invalid_owners.insert(certificate.owner);
            }
            if status != Status::NotYetValid {
                renewal_owners.insert(certificate.owner);
            }
            self.mark_reported(certificate);
        }
        if !future_starts.is_empty() {
            self.add_finding(future_starts.join("; "), None, "set the clock; see `timedatectl`".into());
        }
        if !expiries.is_empty() {
            self.add_finding(expiries.join("; "), None, self.format_renewal(&renewal_owners));
        }
        invalid_owners
    }

    fn report_unreadable_certificate(&mut self, certificate: &Certificate, error: &str) {
        let path = certificate.pair_file.as_ref().unwrap_or(&certificate.path).display();
        let (subject, next) = match certificate.owner {
            CertificateOwner::ControlPlane => ("the certificate", "restore that file from a backup".into()),
            CertificateOwner::Kubelet if certificate.pair_file.is_some() && self.observation.credentials.can_sign => {
                ("the kubelet's client certificate", self.format_renewal(&[CertificateOwner::Kubelet].into()))
            }
            CertificateOwner::Kubelet => {
                ("the kubelet's client certificate", format!("restore that file from a backup, or {REJOIN}"))
            }
        };
        self.add_finding(format!("{subject} in {path} is empty or unreadable: {error}"), None, next);
        self.mark_reported(certificate);
    }

    fn mark_reported(&mut self, certificate: &Certificate) {
        self.reported_files.insert(certificate.path.clone());
        self.reported_files.extend(certificate.pair_target.clone());
    }

    fn format_renewal(&self, owners: &BTreeSet<CertificateOwner>) -> String {
        if !self.observation.credentials.can_sign {
            if owners.contains(&CertificateOwner::ControlPlane) {
                return "renew them where the CA's key is kept, because this node has no ca.key".into();
            }
            // Without the CA's key, the kubelet's certificate comes from the API server.
            if self.observation.services.node.is_none() {
                return REJOIN.into();
            }
        }
        let format_owner = |owner: &CertificateOwner| match owner {
            CertificateOwner::ControlPlane => "control-plane",
            CertificateOwner::Kubelet => "kubelet",
        };
        let owners: Vec<&str> = owners.iter().map(format_owner).collect();
        let timestamp = format_time(self.observation.now).replace(|character: char| !character.is_ascii_digit(), "");
        format!("printf 'name = \"renew-{timestamp}\"\\ncredentials.renew = {owners:?}' | quantyctl apply -")
    }
}
