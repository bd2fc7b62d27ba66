//! Reads X.509 certificates. Nothing here verifies one.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::kubeconfig;

pub struct Certificate {
    pub der: Vec<u8>,
    /// Its issuer's distinguished name.
    pub issuer: String,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

/// The first certificate in a PEM file, or the client's in a kubeconfig.
pub fn read(path: &Path) -> Result<Certificate> {
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let der = match CertificateDer::from_pem_slice(&text) {
        Ok(der) => Some(der),
        Err(_) => CertificateDer::from_pem_slice(&kubeconfig::load(path)?.certificate).ok(),
    };
    let parse = |der: CertificateDer| {
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).ok()?;
        let validity = parsed.validity();
        let [not_before, not_after] = [validity.not_before, validity.not_after]
            .map(|time| SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().max(0).unsigned_abs()));
        Some(Certificate { der: der.to_vec(), issuer: parsed.issuer().to_string(), not_before, not_after })
    };
    der.and_then(parse).with_context(|| format!("{} holds no certificate", path.display()))
}
