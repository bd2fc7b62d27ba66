//! Serves HTTPS with whatever certificate is on the disk now.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::Options;

const MAX_CONNECTIONS: usize = 512;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
/// Cluster API waits at most 30 s, and each call has a connection of its own.
const CONNECTION_LIMIT: Duration = Duration::from_secs(35);

/// The certificate, the key and the callers' authority.
type Files = [Option<Vec<u8>>; 3];

fn read(options: &Options) -> Result<Files> {
    let read = |path: &Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    Ok([Some(read(&options.cert)?), Some(read(&options.key)?), options.client_ca.as_deref().map(read).transpose()?])
}

fn acceptor([certificate, key, authority]: &Files) -> Result<TlsAcceptor> {
    let certificates = |pem: &[u8]| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let provider = Arc::new(crate::tls_provider());
    let callers = match authority {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(pem)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
        }
    };
    let chain = certificates(certificate.as_deref().unwrap_or_default())?;
    let key = PrivateKeyDer::from_pem_slice(key.as_deref().unwrap_or_default())?;
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_client_cert_verifier(callers).with_single_cert(chain, key)?).into())
}

pub async fn serve(options: &Options, router: Router) -> Result<()> {
    let unusable = || format!("cannot serve with {} and {}", options.cert.display(), options.key.display());
    let mut files = read(options)?;
    let mut current = acceptor(&files).with_context(unusable)?;
    let listener = TcpListener::bind(options.listen).await;
    let mut listener = listener.with_context(|| format!("cannot listen on {}", options.listen))?;
    println!("listening on {}", TcpListener::local_addr(&listener)?);
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (slot, (stream, _)) = (slots.clone().acquire_owned().await?, Listener::accept(&mut listener).await);
        if let Some(newer) = read(options).ok().filter(|newer| *newer != files) {
            // While a pair is half replaced, the old one serves on.
            match acceptor(&newer).with_context(unusable) {
                Ok(acceptor) => current = acceptor,
                Err(error) => eprintln!("{error:#}"),
            }
            files = newer;
        }
        let (handshake, service) = (current.accept(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(timeout(CONNECTION_LIMIT, async move {
            let (_slot, stream) = (slot, timeout(HANDSHAKE_LIMIT, handshake).await.ok()?.ok()?);
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_LIMIT).keep_alive(false);
            http.serve_connection(TokioIo::new(stream), service).await.ok()
        }));
    }
}
