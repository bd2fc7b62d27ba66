//! A stand-in for QuantyKube, which cannot be had here: a proxy in front of a real etcd that refuses the calls that
//! QuantyKube lacks.

use std::{path::PathBuf, sync::Arc};

use hyper::{Request, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tonic::body::Body;

const IMPLEMENTED: [&str; 13] = [
    "Range",
    "Put",
    "DeleteRange",
    "Txn",
    "Compact",
    "Watch",
    "LeaseGrant",
    "LeaseRevoke",
    "LeaseKeepAlive",
    "LeaseTimeToLive",
    "Status",
    "Alarm",
    "MemberList",
];

#[derive(clap::Args)]
pub struct Options {
    /// Where etcd listens.
    #[arg(long)]
    socket: PathBuf,
    #[arg(long)]
    listen: String,
    #[arg(long)]
    cert: PathBuf,
    #[arg(long)]
    key: PathBuf,
    #[arg(long)]
    client_ca: PathBuf,
}

pub fn serve(options: Options) {
    #[expect(deprecated, reason = "the provider that quanty itself uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let certificates = |path| CertificateDer::pem_file_iter(path).unwrap().map(Result::unwrap).collect::<Vec<_>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&options.client_ca));
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let key = PrivateKeyDer::from_pem_file(&options.key).unwrap();
    let mut config =
        builder.with_client_cert_verifier(verifier).with_single_cert(certificates(&options.cert), key).unwrap();
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));

    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let listener = TcpListener::bind(&options.listen).await.unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(relay(acceptor.clone(), stream, options.socket.clone()));
        }
    });
}

async fn relay(acceptor: tokio_rustls::TlsAcceptor, stream: TcpStream, socket: PathBuf) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let upstream = TokioIo::new(UnixStream::connect(socket).await.ok()?);
    let (etcd, connection) = client::conn::http2::handshake(TokioExecutor::new(), upstream).await.ok()?;
    tokio::spawn(connection);
    let forward = service_fn(move |request: Request<Incoming>| {
        let mut etcd = etcd.clone();
        async move {
            if !IMPLEMENTED.contains(&request.uri().path().rsplit('/').next().unwrap_or_default()) {
                return Ok(tonic::Status::unimplemented("not in this store").into_http());
            }
            etcd.send_request(request).await.map(|reply| reply.map(Body::new))
        }
    });
    let client = TokioIo::new(acceptor.accept(stream).await.ok()?);
    server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(client, forward).await.ok()
}
