//! Reads the certificates of the kubelet and the control plane.

use std::path::Path;

use super::convert_to_unix_time;
use crate::{
    doctor::observation::{Certificate, CertificateOwner, Credentials, Validity},
    host::{certificate, kubeconfig},
    inspect::{self, Facts},
};

pub fn read_credentials(facts: &Facts) -> Credentials {
    let found = inspect::credentials::inspect(facts);
    let mut certificates = Vec::new();
    if let Some(certificate) = read_client_certificate(&facts.kubelet.kubeconfig, CertificateOwner::Kubelet) {
        certificates.push(Certificate { pair_target: found.kubelet_pair, ..certificate });
    }
    for path in &found.files {
        certificates.push(read_certificate(path, CertificateOwner::ControlPlane));
    }
    for path in &found.kubeconfigs {
        certificates.extend(read_client_certificate(path, CertificateOwner::ControlPlane));
    }
    Credentials { certificates, can_sign: found.can_sign }
}

/// None for a kubeconfig that authenticates with a token.
fn read_client_certificate(path: &Path, owner: CertificateOwner) -> Option<Certificate> {
    match kubeconfig::load(path) {
        Ok(config) if config.login.is_some() => None,
        Ok(config) => Some(Certificate { pair_file: config.pair_file, ..read_certificate(path, owner) }),
        Err(error) => Some(Certificate {
            path: path.into(),
            pair_file: None,
            pair_target: None,
            owner,
            validity: Err(format!("{error:#}")),
        }),
    }
}

fn read_certificate(path: &Path, owner: CertificateOwner) -> Certificate {
    let validity = match certificate::read(path) {
        Ok(found) => Ok(Validity {
            not_before: convert_to_unix_time(found.not_before),
            not_after: convert_to_unix_time(found.not_after),
        }),
        Err(error) => Err(format!("{error:#}")),
    };
    Certificate { path: path.into(), pair_file: None, pair_target: None, owner, validity }
}
