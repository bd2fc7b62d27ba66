//! Reads files and parts of files, from a disk or over a bad link.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    net::IpAddr,
    ops::Range,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::body::Bytes;
use quanty_api::without_secrets;
use reqwest::{Certificate, Client, NoProxy, Proxy, StatusCode, Url, header, redirect::Policy};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::disk;
use crate::{error::Refusal, settings};

pub const MAX_BYTES: u64 = 32 << 30;
/// A connection that brings less than [`TRICKLE_BYTES`] in this time is taken for dead.
const STALL: Duration = Duration::from_secs(15);
const TRICKLE_BYTES: u64 = 2048;
/// How long a download that has brought something waits for its link to return.
const OUTAGE: Duration = Duration::from_secs(30);
/// A download must not be what fills the node's disk.
const KEEP_FREE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Link<'a>(pub &'a settings::Source);

/// Part of a file. An end of `u64::MAX` is wherever the file ends.
pub struct Span<'a> {
    pub url: &'a Url,
    pub range: Range<u64>,
    /// The size that the whole file must have.
    pub total: Option<u64>,
    /// Whether the Change has the file's checksum. Only then is a redirect to plain HTTP followed.
    pub is_pinned: bool,
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Returns whether `next` is plain HTTP, and is less protected than one of the `previous` URLs.
fn is_insecure_redirect(previous: &[Url], next: &Url) -> bool {
    let is_more_protected = |url: &Url| url.scheme() == "https" || (is_loopback(url) && !is_loopback(next));
    next.scheme() == "http" && previous.iter().any(is_more_protected)
}

enum Stream {
    File(File),
    Web(reqwest::Response),
}

struct Reader {
    stream: Stream,
    position: u64,
    wanted: Range<u64>,
    total: Option<u64>,
    rate: Option<u64>,
    /// When the bytes so far are paid for, under the rate limit.
    paid_at: Instant,
    /// The time by which the position must have passed this one.
    pulse: (Instant, u64),
}

impl Reader {
    async fn receive(&mut self) -> Result<Option<Bytes>> {
        let response = match &mut self.stream {
            Stream::Web(response) => response,
            Stream::File(file) => {
                let mut chunk = Vec::with_capacity(64 << 10);
                return Ok((file.take(64 << 10).read_to_end(&mut chunk)? > 0).then(|| chunk.into()));
            }
        };
        sleep_until(self.paid_at).await;
        if self.position >= self.pulse.1 {
            self.pulse = (Instant::now() + STALL, self.position + TRICKLE_BYTES);
        }
        let chunk = timeout_at(self.pulse.0, response.chunk()).await.map_err(|_| anyhow!("the server has stalled"))?;
        let chunk = chunk.map_err(reqwest::Error::without_url)?;
        if let Some((chunk, rate)) = chunk.as_ref().zip(self.rate) {
            let cost = Duration::from_secs_f64(chunk.len() as f64 / rate as f64);
            self.paid_at = (self.paid_at + cost).max(Instant::now());
        }
        Ok(chunk)
    }

    /// A server that knows no ranges sends more than was asked for, at both ends.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.position < self.wanted.end {
            let Some(chunk) = self.receive().await? else { break };
            let [from, to] = [self.wanted.start, self.wanted.end]
                .map(|at| at.saturating_sub(self.position).min(chunk.len() as u64) as usize);
            self.position += chunk.len() as u64;
            if from < to {
                return Ok(Some(chunk.slice(from..to)));
            }
        }
        Ok(None)
    }
}

impl Link<'_> {
    /// `is_pinned` is that of [`Span`].
    pub fn build_client(self, url: &Url, is_pinned: bool) -> Result<Client> {
        let mut client = Client::builder().connect_timeout(STALL).read_timeout(STALL);
        if !is_pinned {
            client = client.redirect(Policy::custom(|attempt| {
                if is_insecure_redirect(attempt.previous(), attempt.url()) {
                    return attempt.error("the server redirects to plain http://; make it redirect to https://");
                }
                Policy::default().redirect(attempt)
            }));
        }
        if is_loopback(url) {
            // Loopback is trusted without TLS, so its traffic must not leave the machine.
            client = client.no_proxy();
        } else if let Some(proxy) = &self.0.proxy {
            client = client.proxy(Proxy::all(proxy.clone())?.no_proxy(NoProxy::from_env()));
        }
        if let Some(pem) = &self.0.ca_pem {
            client = client.tls_certs_merge(Certificate::from_pem_bundle(pem.as_bytes())?);
        }
        Ok(client.build()?)
    }

    async fn open(self, url: &Url, wanted: Range<u64>, is_pinned: bool) -> Result<Reader> {
        let (stream, position, total) = if url.scheme() == "file" {
            let path = url.to_file_path().map_err(|()| anyhow!("it is not a local path"))?;
            let metadata = path.metadata()?;
            ensure!(metadata.is_file(), "it is not a regular file");
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(wanted.start))?;
            (Stream::File(file), wanted.start, Some(metadata.len()))
        } else {
            let mut request = self.build_client(url, is_pinned)?.get(url.clone());
            if wanted != (0..u64::MAX) {
                let last = if wanted.end == u64::MAX { String::new() } else { (wanted.end - 1).to_string() };
                request = request.header(header::RANGE, format!("bytes={}-{last}", wanted.start));
            }
            let response = request.send().await.map_err(reqwest::Error::without_url)?;
            let (position, total) = match response.status() {
                StatusCode::OK => (0, response.content_length()),
                StatusCode::PARTIAL_CONTENT => {
                    let range = response.headers().get(header::CONTENT_RANGE).and_then(|it| it.to_str().ok());
                    (wanted.start, range.and_then(|it| it.rsplit('/').next()?.parse().ok()))
                }
                StatusCode::RANGE_NOT_SATISFIABLE => bail!(Refusal::Invalid("it is cut short, or was replaced".into())),
                status => bail!("the server says {status}"),
            };
            (Stream::Web(response), position, total)
        };
        let (rate, now) = (self.0.rate_limit.map(|it| it.as_u64()), Instant::now());
        Ok(Reader { stream, position, wanted, total, rate, paid_at: now, pulse: (now, 0) })
    }

    /// Fewer bytes if the file ends sooner, and the size of the whole file if that is known.
    pub async fn read(self, url: &Url, range: Range<u64>) -> Result<(Vec<u8>, Option<u64>)> {
        let read = async {
            let (mut reader, mut bytes) = (self.open(url, range, false).await?, Vec::new());
            while let Some(chunk) = reader.next().await? {
                bytes.extend(chunk);
            }
            anyhow::Ok((bytes, reader.total))
        };
        read.await.with_context(|| format!("cannot fetch {}", without_secrets(url)))
    }

    /// A file of a few lines, such as a checksum.
    pub async fn text(self, url: &Url) -> Result<String> {
        const MOST: u64 = 64 << 10;
        let (bytes, _) = self.read(url, 0..MOST + 1).await?;
        ensure!(bytes.len() as u64 <= MOST, "{} is larger than {MOST} bytes", without_secrets(url));
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    }

    /// Completes `to` from wherever an earlier try left it, and leaves it only if it has this checksum.
    pub async fn fetch(self, span: &Span<'_>, sha256: &str, to: &Path, progress: impl Fn(u64)) -> Result<()> {
        if disk::checksum(to)?.as_deref() == Some(sha256) {
            return Ok(());
        }
        let shown = without_secrets(span.url);
        let mut file = File::options().create(true).append(true).open(to);
        let file = file.as_mut().map_err(|error| anyhow!("cannot create {}: {error}", to.display()))?;
        let (mut moved_at, mut had) = (None, file.metadata()?.len());
        while let Err(error) = self.extend(span, file, to, &progress).await {
            let has = file.metadata()?.len();
            if has >= std::mem::replace(&mut had, has) + TRICKLE_BYTES {
                moved_at = Some(Instant::now());
            } else if moved_at.is_some() {
                sleep(Duration::from_secs(1)).await;
            }
            if let Some(Refusal::Invalid(_)) = error.downcast_ref() {
                disk::remove(to)?;
            } else if !error.is::<Refusal>()
                && moved_at.is_some_and(|at| at.elapsed() < OUTAGE)
                && span.url.scheme() != "file"
            {
                continue;
            }
            return Err(error.context(format!("cannot fetch {shown}")));
        }
        let actual = disk::checksum(to)?.unwrap_or_default();
        if actual != sha256 {
            disk::remove(to)?;
            bail!(Refusal::Invalid(format!(
                "{shown} gave content with SHA-256 {actual}, but the Change expects {sha256}; check the file and the checksum"
            )));
        }
        Ok(())
    }

    async fn extend(self, span: &Span<'_>, file: &mut File, path: &Path, progress: &impl Fn(u64)) -> Result<()> {
        let mut length = file.metadata()?.len();
        let rest = span.range.start + length..span.range.end;
        if rest.is_empty() {
            return Ok(());
        }
        let (mut reader, most) = (self.open(span.url, rest, span.is_pinned).await?, length + room_at(path)?);
        let is_same = span.total.zip(reader.total).is_none_or(|(expected, found)| expected == found);
        ensure!(is_same, Refusal::Conflict("it was replaced meanwhile; try again".into()));
        admit(reader.total.map_or(0, |total| total.min(span.range.end).saturating_sub(span.range.start)), most)?;
        while let Some(chunk) = reader.next().await? {
            length += chunk.len() as u64;
            admit(length, most)?;
            file.write_all(&chunk).with_context(|| format!("cannot write {}", path.display()))?;
            progress(length);
        }
        let end = if span.range.end == u64::MAX { reader.total.unwrap_or(0) } else { span.range.end };
        ensure!(reader.position >= end, "it ends early");
        Ok(())
    }
}

pub fn room_at(path: &Path) -> Result<u64> {
    Ok(disk::volume(path)?.free_bytes.saturating_sub(KEEP_FREE_BYTES))
}

pub fn admit(bytes: u64, room: u64) -> Result<(), Refusal> {
    match bytes {
        ..=MAX_BYTES if bytes <= room => Ok(()),
        ..=MAX_BYTES => {
            Err(Refusal::Invalid(format!("it needs {bytes} bytes or more, and only {room} are free to use")))
        }
        _ => Err(Refusal::Invalid(format!("it is larger than the limit of {} GiB", MAX_BYTES >> 30))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pinned_download_follows_an_insecure_redirect() {
        crate::async_runtime().unwrap().block_on(async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let port = listener.local_addr().unwrap().port();
            // An IPv4-mapped address does not count as loopback, but reaches the same listener.
            let location = format!("http://[::ffff:127.0.0.1]:{port}/file");
            tokio::spawn(async move {
                use tokio::io::{AsyncReadExt, AsyncWriteExt};
                while let Ok((mut stream, _)) = listener.accept().await {
                    let mut request = [0; 4096];
                    let length = stream.read(&mut request).await.unwrap();
                    let status = if request[..length].starts_with(b"GET /file") { "200 OK" } else { "302 Found" };
                    let headers = format!("location: {location}\r\ncontent-length: 2\r\nconnection: close");
                    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\nok").as_bytes()).await.unwrap();
                }
            });
            let (link, url) = (Link(&Default::default()), format!("http://127.0.0.1:{port}/start").parse().unwrap());
            assert!(format!("{:#}", link.text(&url).await.unwrap_err()).contains("redirects to plain http://"));

            let directory = tempfile::tempdir().unwrap();
            let (path, sha256) = (directory.path().join("file"), disk::checksum_of("ok"));
            for is_pinned in [false, true] {
                let span = Span { url: &url, range: 0..u64::MAX, total: None, is_pinned };
                assert_eq!(link.fetch(&span, &sha256, &path, drop).await.is_ok(), is_pinned);
            }
        });
    }

    #[test]
    fn a_redirect_must_not_lose_transport_security() {
        for (previous, next, expected) in [
            ("https://a.invalid", "http://a.invalid", true),
            ("https://a.invalid", "http://127.0.0.1", true),
            ("http://a.invalid https://b.invalid", "http://a.invalid", true),
            ("http://[::1]", "http://a.invalid", true),
            ("http://localhost", "http://localhost.invalid", true),
            ("http://localhost", "http://127.0.0.1:81", false),
            ("http://a.invalid", "http://b.invalid", false),
            ("https://a.invalid", "https://b.invalid", false),
        ] {
            let previous: Vec<Url> = previous.split(' ').map(|url| url.parse().unwrap()).collect();
            assert_eq!(is_insecure_redirect(&previous, &next.parse().unwrap()), expected, "{previous:?} to {next}");
        }
    }
}
