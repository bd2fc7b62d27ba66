//! Client TLS with a cluster's own authority and certificate.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is a fraction of aws-lc's size to audit")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Each argument is PEM. A client may have no certificate.
pub fn client_config(authority: &[u8], certificate: &[u8], key: &[u8]) -> Result<ClientConfig> {
    let roots = parse_roots(authority)?;
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<Vec<_>, _>>();
    let chain = chain.context("the client certificate is not PEM")?;
    let builder = ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    if certificate.is_empty() {
        return Ok(builder.with_no_client_auth());
    }
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the client key is not PEM")?;
    Ok(builder.with_client_auth_cert(chain, key)?)
}

fn parse_roots(authority: &[u8]) -> Result<Arc<RootCertStore>> {
    let certificates = CertificateDer::pem_slice_iter(authority).collect::<Result<Vec<_>, _>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.context("the authority's certificate is not PEM")?);
    Ok(Arc::new(roots))
}

/// Makes `config` require a certificate from `authority` for `name`, whichever host it connects to.
pub fn require_server_name(config: &mut ClientConfig, authority: &[u8], name: ServerName<'static>) -> Result<()> {
    let verifier = WebPkiServerVerifier::builder_with_provider(parse_roots(authority)?, provider().into()).build()?;
    config.dangerous().set_certificate_verifier(Arc::new(FixedNameVerifier { verifier, name }));
    Ok(())
}

/// The standard verifier, with `name` substituted for the host of the URL.
#[derive(Debug)]
struct FixedNameVerifier {
    verifier: Arc<WebPkiServerVerifier>,
    name: ServerName<'static>,
}

impl ServerCertVerifier for FixedNameVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verifier.verify_server_cert(certificate, intermediates, &self.name, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}
