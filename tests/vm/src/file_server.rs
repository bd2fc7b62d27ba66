//! A static file server on a cluster's bridge, behind a link that can be made bad. It also answers as a proxy.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::Value;

use crate::cluster::Cluster;

#[derive(Default)]
pub struct State {
    /// A connection is closed once it has carried this many bytes of a file.
    pub cut_after: Option<u64>,
    pub cuts: usize,
    pub ignores_ranges: bool,
    /// With the headers.
    pub sent: u64,
    pub posted: Vec<Value>,
}

pub struct FileServer {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl FileServer {
    /// `/endless` and `/stalled` are as their names say. `identity` has a certificate and its key, for HTTPS.
    pub fn start(cluster: &Cluster, directory: PathBuf, identity: Option<&Path>) -> Self {
        let listener = cluster.on_network(|| TcpListener::bind("10.77.0.1:0").unwrap());
        let server = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let tls = identity.map(|path| {
            #[expect(deprecated, reason = "the provider that quanty itself uses")]
            let provider = rustls::crypto::ring::default_provider();
            let (chain, key) =
                (CertificateDer::from_pem_file(path).unwrap(), PrivateKeyDer::from_pem_file(path).unwrap());
            let config =
                rustls::ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
            Arc::new(config.unwrap().with_no_client_auth().with_single_cert(vec![chain], key).unwrap())
        });
        let state = server.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (directory, state, tls) = (directory.clone(), state.clone(), tls.clone());
                std::thread::spawn(move || match tls.map(|config| rustls::ServerConnection::new(config).unwrap()) {
                    Some(session) => answer(rustls::StreamOwned::new(session, stream), &directory, &state),
                    None => answer(stream, &directory, &state),
                });
            }
        });
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn answer(stream: impl Read + Write, directory: &Path, state: &Mutex<State>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let lines: Vec<String> = stream.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    if header("POST ").is_some() {
        let body = stream.by_ref().take(header("content-length: ").unwrap().parse().unwrap());
        let posted = serde_json::from_reader(body)?;
        state.lock().unwrap().posted.push(posted);
        return stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n");
    }
    let name = header("GET ").and_then(|rest| rest.split(' ').next()?.rsplit('/').next()).unwrap_or_default();
    let mut stream = stream.into_inner();
    let Ok(mut file) = File::open(directory.join(name)) else {
        let is_odd = ["endless", "stalled"].contains(&name);
        write!(stream, "HTTP/1.1 {}\r\n\r\n", if is_odd { "200 OK" } else { "404 Not Found" })?;
        match name {
            "endless" => drop(io::copy(&mut io::repeat(b'x'), &mut stream)),
            "stalled" => std::thread::sleep(Duration::from_secs(120)),
            _ => {}
        }
        return Ok(());
    };
    let (total, cut_after) = (file.metadata()?.len(), state.lock().unwrap().cut_after);
    let range =
        header("range: bytes=").and_then(|it| it.split_once('-')).filter(|_| !state.lock().unwrap().ignores_ranges);
    let (start, end) = range.map_or((0, total), |(first, last)| {
        (first.parse().unwrap(), last.parse().map_or(total, |it: u64| total.min(it + 1)))
    });
    let status =
        range.map_or("200 OK".into(), |_| format!("206 Partial\r\ncontent-range: bytes {start}-{}/{total}", end - 1));
    let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", end - start);
    file.seek(SeekFrom::Start(start))?;
    let length = cut_after.unwrap_or(u64::MAX).min(end - start);
    state.lock().unwrap().cuts += usize::from(length < end - start);
    let (mut reply, mut buffer) = (head.as_bytes().chain(file.take(length)), vec![0; 64 << 10]);
    while let count @ 1.. = reply.read(&mut buffer)? {
        state.lock().unwrap().sent += count as u64;
        stream.write_all(&buffer[..count])?;
    }
    stream.flush()
}
