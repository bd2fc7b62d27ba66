//! Anything that serves etcd's API.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream, UnixStream},
    sync::mpsc,
};
use tokio_rustls::TlsConnector;
use tonic::{Code, Streaming, transport::Channel};

use self::proto::{
    auth_client::AuthClient, cluster_client::ClusterClient, kv_client::KvClient, lease_client::LeaseClient,
    maintenance_client::MaintenanceClient, watch_client::WatchClient, *,
};
use super::{retry, tls, within};

pub mod proto {
    tonic::include_proto!("etcdserverpb");
}

/// quanty calls a local store from this address, by which a fence knows to let it through.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 113);
/// No real member has this id, which reads "quanty" in ASCII.
const FENCE_MEMBER: u64 = 0x7175_616e_7479;
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const CALL_LIMIT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 12 << 20;
/// A larger reply is dropped unread, so that the caller can ask for fewer keys.
const MAX_PAGE_BYTES: usize = 3 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// `https://`, `http://`, `unixs://` or `unix://`
    pub url: String,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The keys from `start` up to `end`.
#[derive(Clone, Debug)]
pub struct Keys {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl Keys {
    pub fn all() -> Self {
        Self { start: vec![0], end: vec![0] }
    }

    /// Those in a directory such as `/registry`.
    pub fn under(directory: &str) -> Self {
        Self { start: format!("{directory}/").into(), end: format!("{directory}0").into() }
    }

    pub fn one(key: &str) -> Self {
        Self { start: key.into(), end: Vec::new() }
    }
}

pub fn put(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>, lease: i64) -> Operation {
    Operation { request: Some(operation::Request::Put(Put { key: key.into(), value: value.into(), lease })) }
}

pub fn delete(keys: Keys) -> Operation {
    Operation { request: Some(operation::Request::Delete(Delete { key: keys.start, range_end: keys.end })) }
}

/// Holds if `key` was last changed at `revision`, or is absent for 0.
pub fn changed_at(key: &[u8], revision: i64) -> Compare {
    const MOD_REVISION: i32 = 2;
    Compare { target: MOD_REVISION, key: key.into(), mod_revision: Some(revision) }
}

/// What a store answered, where it was not what was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message())]
struct Rejection(tonic::Status);

fn rejected_with(error: &anyhow::Error, test: impl Fn(&tonic::Status) -> bool) -> bool {
    error.downcast_ref::<Rejection>().is_some_and(|Rejection(status)| test(status))
}

pub fn is_compacted(error: &anyhow::Error) -> bool {
    rejected_with(error, |status| status.message().contains("compacted"))
}

pub fn is_too_large(error: &anyhow::Error) -> bool {
    rejected_with(error, |status| status.message().contains("length too large"))
}

pub fn is_unimplemented(error: &anyhow::Error) -> bool {
    rejected_with(error, |status| status.code() == Code::Unimplemented)
}

/// For calls that not every store has.
fn if_implemented<T: Default>(outcome: Result<T>) -> Result<T> {
    outcome.or_else(|error| if is_unimplemented(&error) { Ok(T::default()) } else { Err(error) })
}

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

async fn dial(url: String, tls: Option<TlsConnector>) -> io::Result<TokioIo<Box<dyn Connection>>> {
    let (scheme, address) = url.split_once("://").unwrap_or(("http", &url));
    let (stream, host): (Box<dyn Connection>, _) = if scheme.starts_with("unix") {
        (Box::new(UnixStream::connect(address).await?), "localhost")
    } else {
        let address = address.trim_end_matches('/');
        let stream = match address.parse::<SocketAddr>() {
            Ok(SocketAddr::V4(local)) if local.ip().is_loopback() => {
                let socket = TcpSocket::new_v4()?;
                socket.bind((OWN_ADDRESS, 0).into())?;
                socket.connect(local.into()).await?
            }
            _ => TcpStream::connect(address).await?,
        };
        stream.set_nodelay(true)?;
        (Box::new(stream), address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']))
    };
    let Some(tls) = tls.filter(|_| scheme.ends_with('s')) else { return Ok(TokioIo::new(stream)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(TokioIo::new(Box::new(tls.connect(name, stream).await?)))
}

#[derive(Clone)]
pub struct Etcd {
    url: Arc<str>,
    channel: Channel,
}

impl Etcd {
    /// Connects at the first call, and again whenever the connection was lost.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let connector = |files: &Credentials| {
            let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
            let mut config =
                tls::client_config(&read(&files.authority)?, &read(&files.certificate)?, &read(&files.key)?)?;
            config.alpn_protocols = vec![b"h2".into()];
            anyhow::Ok(TlsConnector::from(Arc::new(config)))
        };
        let (url, tls) = (endpoint.url.clone(), endpoint.credentials.as_ref().map(connector).transpose()?);
        let channel = tonic::transport::Endpoint::from_static("http://localhost")
            .connect_timeout(CONNECT_LIMIT)
            .connect_with_connector_lazy(tower::service_fn(move |_| dial(url.clone(), tls.clone())));
        Ok(Self { url: endpoint.url.as_str().into(), channel })
    }

    async fn call<T>(&self, what: &str, call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> Result<T> {
        let reply = within(CALL_LIMIT, async { Ok(call.await.map_err(Rejection)?.into_inner()) }).await;
        reply.with_context(|| format!("the store at {} failed to {what}", self.url))
    }

    fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    /// At the newest revision for 0, and without a limit for 0.
    pub async fn range(&self, keys: &Keys, revision: i64, limit: i64) -> Result<RangeReply> {
        let request = RangeRequest { key: keys.start.clone(), range_end: keys.end.clone(), limit, revision };
        let most = if limit > 1 { MAX_PAGE_BYTES } else { MAX_REPLY_BYTES };
        self.call("read", self.kv().max_decoding_message_size(most).range(request)).await
    }

    pub async fn get(&self, key: &str) -> Result<Option<KeyValue>> {
        Ok(self.range(&Keys::one(key), 0, 0).await?.kvs.pop())
    }

    /// No write that any member has acknowledged is newer.
    pub async fn revision(&self) -> Result<i64> {
        Ok(self.range(&Keys::one("/quanty"), 0, 0).await?.header.unwrap_or_default().revision)
    }

    /// Returns the revision afterwards, unless a comparison failed.
    pub async fn transact(&self, request: TxnRequest) -> Result<Option<i64>> {
        let reply = self.call("write", self.kv().txn(request)).await?;
        Ok(reply.header.filter(|_| reply.succeeded).map(|header| header.revision))
    }

    pub async fn write(&self, operations: Vec<Operation>) -> Result<i64> {
        self.transact(TxnRequest { compare: Vec::new(), success: operations })
            .await?
            .context("the store refused a write")
    }

    pub async fn write_if(&self, key: &str, revision: i64, operations: Vec<Operation>) -> Result<()> {
        self.transact(TxnRequest { compare: vec![changed_at(key.as_bytes(), revision)], success: operations })
            .await
            .map(drop)
    }

    pub async fn compact(&self, revision: i64) -> Result<()> {
        let outcome = self.call("compact", self.kv().compact(CompactRequest { revision })).await;
        outcome.map(drop).or_else(|error| if is_compacted(&error) { Ok(()) } else { Err(error) })
    }

    /// From `revision` on, or from now for 0.
    pub async fn watch(&self, keys: &Keys, revision: i64) -> Result<Watch> {
        let (requests, stream) = mpsc::channel(2);
        let create = WatchCreate {
            key: keys.start.clone(),
            range_end: keys.end.clone(),
            start_revision: revision,
            fragment: true,
        };
        requests.send(WatchRequest { create: Some(create) }).await?;
        // The store cuts its replies at its own --max-request-bytes, whatever that is.
        let mut client = WatchClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        let replies = self.call("watch", client.watch(tokio_stream::wrappers::ReceiverStream::new(stream))).await?;
        let mut watch = Watch { url: self.url.clone(), _requests: requests, replies };
        within(CALL_LIMIT, watch.next()).await?;
        Ok(watch)
    }

    fn leases_client(&self) -> LeaseClient<Channel> {
        LeaseClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    /// Returns whether the lease is new. Granting takes no revision.
    pub async fn grant(&self, id: i64, ttl: i64) -> Result<bool> {
        match self.call("grant a lease", self.leases_client().lease_grant(GrantRequest { ttl, id })).await {
            Err(error) if rejected_with(&error, |status| status.message().contains("already exists")) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Returns the lease's time to live, unless it is gone.
    pub async fn renew(&self, id: i64) -> Result<Option<i64>> {
        let renewal = async {
            let mut replies =
                self.leases_client().lease_keep_alive(tokio_stream::once(LeaseId { id })).await?.into_inner();
            Ok(tonic::Response::new(replies.message().await?.ok_or(tonic::Status::unavailable("it hung up"))?))
        };
        Ok(Some(self.call("renew a lease", renewal).await?.ttl).filter(|ttl| *ttl > 0))
    }

    pub async fn lease(&self, id: i64, keys: bool) -> Result<Option<LeaseState>> {
        let state =
            self.call("describe a lease", self.leases_client().lease_time_to_live(LeaseQuery { id, keys })).await?;
        Ok(Some(state).filter(|state| state.granted_ttl > 0))
    }

    /// Empty for a store that cannot list them.
    pub async fn leases(&self) -> Result<Vec<i64>> {
        let list = if_implemented(self.call("list its leases", self.leases_client().lease_leases(Empty {})).await)?;
        Ok(list.leases.into_iter().map(|lease| lease.id).collect())
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        let mut client = ClusterClient::new(self.channel.clone());
        Ok(if_implemented(self.call("list its members", client.member_list(Empty {})).await)?.members)
    }

    /// Returns the members afterwards. Safe to repeat, as a call that timed out may still have counted.
    pub async fn add_learner(&self, peer_url: &str) -> Result<Vec<Member>> {
        let request = MemberAddRequest { peer_urls: vec![peer_url.into()], is_learner: true };
        match self.call("add a member", ClusterClient::new(self.channel.clone()).member_add(request)).await {
            Err(error) if rejected_with(&error, |it| it.message().contains("already exists")) => self.members().await,
            reply => Ok(reply?.members),
        }
    }

    pub async fn promote(&self, id: u64) -> Result<()> {
        match self
            .call("promote a member", ClusterClient::new(self.channel.clone()).member_promote(MemberId { id }))
            .await
        {
            Err(error) if rejected_with(&error, |it| it.message().ends_with("only promote a learner member")) => Ok(()),
            reply => reply.map(drop),
        }
    }

    /// Once it answers.
    pub async fn awaited(endpoint: &Endpoint) -> Result<Self> {
        let store = Self::new(endpoint)?;
        retry(Duration::from_secs(120), async || store.revision().await).await.map(|_| store)
    }

    pub async fn size(&self) -> Result<u64> {
        let mut client = MaintenanceClient::new(self.channel.clone());
        Ok(if_implemented(self.call("give its status", client.status(Empty {})).await)?.db_size.unsigned_abs())
    }

    async fn alarms(&self, action: AlarmAction) -> Result<Vec<Alarm>> {
        let mut request = AlarmRequest::default();
        if action != AlarmAction::Get {
            request = AlarmRequest { action: action.into(), member_id: FENCE_MEMBER, alarm: AlarmKind::Corrupt.into() };
        }
        let mut client = MaintenanceClient::new(self.channel.clone());
        Ok(self.call("handle an alarm", client.alarm(request)).await?.alarms)
    }

    pub async fn has_alarm(&self) -> Result<bool> {
        Ok(if_implemented(self.alarms(AlarmAction::Get).await)?.iter().any(|it| it.alarm() != AlarmKind::None))
    }

    /// Makes every member of an etcd refuse every write from here on in its log, also after a restart, and even the
    /// expiry of a lease. That is what its CORRUPT alarm does. It takes no revision.
    pub async fn fence(&self) -> Result<()> {
        self.alarms(AlarmAction::Activate).await.map(drop)
    }

    /// Leaves any real alarm raised.
    pub async fn unfence(&self) -> Result<()> {
        if if_implemented(self.alarms(AlarmAction::Get).await)?.iter().any(|it| it.member_id == FENCE_MEMBER) {
            self.alarms(AlarmAction::Deactivate).await?;
        }
        Ok(())
    }

    pub async fn has_authentication(&self) -> Result<bool> {
        let mut client = AuthClient::new(self.channel.clone());
        match if_implemented(self.call("say whether it has users", client.auth_status(Empty {})).await) {
            Err(error)
                if rejected_with(&error, |it| {
                    it.code() == Code::PermissionDenied || it.message().contains("user name")
                }) =>
            {
                Ok(true)
            }
            outcome => Ok(outcome?.enabled),
        }
    }

    /// Hands each piece to `take`, with the number of bytes still to come.
    pub async fn snapshot(&self, mut take: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        let mut chunks =
            self.call("begin a snapshot", MaintenanceClient::new(self.channel.clone()).snapshot(Empty {})).await?;
        while let Some(chunk) =
            self.call("send its snapshot", async { chunks.message().await.map(tonic::Response::new) }).await?
        {
            take(&chunk.blob, chunk.remaining_bytes)?;
        }
        Ok(())
    }
}

pub struct Watch {
    url: Arc<str>,
    /// The watch lasts as long as this side of it stays open.
    _requests: mpsc::Sender<WatchRequest>,
    replies: Streaming<WatchReply>,
}

impl Watch {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<WatchReply> {
        let ended = || format!("the store at {} ended a watch", self.url);
        match self.replies.message().await.map_err(Rejection).with_context(ended)? {
            Some(reply) if reply.compact_revision > 0 => {
                Err(Rejection(tonic::Status::out_of_range("its history was compacted"))).with_context(ended)
            }
            Some(reply) if reply.canceled => bail!("{}: {}", ended(), reply.cancel_reason),
            reply => reply.with_context(ended),
        }
    }
}
