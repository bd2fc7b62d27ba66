//! Calls the API: the daemon's if it answers, or else the same routes inside this process.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::Body,
    http::{Method, Request, Response, header},
};
use futures_util::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use quanty_api::{Event, Problem};
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::sleep};
use tower::ServiceExt;

use crate::{
    agent::Agent,
    host::within,
    journal::Journal,
    server::{self, Caller},
};

/// A daemon that takes longer than this to say that it is alive is taken for hung.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// How many health checks a daemon that holds the lock must miss before a rollback kills it.
const MISSES_BEFORE_KILL: usize = 3;

#[derive(Clone)]
pub enum Client {
    Daemon(Arc<Path>),
    InProcess(Router),
}

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub path: String,
    pub digest: Option<String>,
    pub body: Vec<u8>,
}

impl Call {
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        Self { method, path: path.into(), digest: None, body: Vec::new() }
    }
}

impl Client {
    pub async fn connect() -> Self {
        let journal = Journal::system();
        let daemon = Self::Daemon(journal.socket().into());
        if daemon.is_alive().await {
            return daemon;
        }
        crate::logging::init_journald();
        let agent = Agent::new(journal);
        // This keeps the last valid settings current while no daemon runs. `status` shows their error.
        agent.check_settings();
        Self::InProcess(server::router(agent, Caller::Root))
    }

    /// A rollback in this process kills a daemon that holds the lock, so such a daemon gets more time to answer.
    pub async fn connect_for_rollback() -> Self {
        let is_locked = || Journal::system().try_lock().is_ok_and(|lock| lock.is_none());
        let mut client = Self::connect().await;
        for _ in 1..MISSES_BEFORE_KILL {
            if matches!(client, Self::Daemon(_)) || !is_locked() {
                break;
            }
            client = Self::connect().await;
        }
        client
    }

    async fn is_alive(&self) -> bool {
        within(ANSWER_LIMIT, self.send(Call::new(Method::GET, "/healthz"))).await.is_ok()
    }

    async fn send(&self, call: Call) -> Result<Response<Body>> {
        let request = Request::builder().method(call.method).uri(call.path).header(header::HOST, "localhost");
        let request = call.digest.into_iter().fold(request, |request, digest| request.header(header::IF_MATCH, digest));
        let request = request.body(Body::from(call.body))?;
        match self {
            Self::InProcess(router) => Ok(router.clone().oneshot(request).await?),
            Self::Daemon(socket) => {
                let stream = TokioIo::new(UnixStream::connect(socket).await?);
                let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
                tokio::spawn(connection);
                Ok(sender.send_request(request).await?.map(Body::new))
            }
        }
    }

    /// The outer error means that the daemon died or hung before it had answered.
    pub async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<Result<T, Problem>> {
        let answer = async {
            let (parts, body) = self.send(call).await?.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await?;
            anyhow::Ok(if parts.status.is_success() {
                Ok(serde_json::from_slice(&body)?)
            } else {
                Err(serde_json::from_slice(&body)?)
            })
        };
        let hung = async {
            loop {
                sleep(ANSWER_LIMIT).await;
                // One miss may be a busy machine.
                if !self.is_alive().await && !self.is_alive().await {
                    break;
                }
            }
        };
        tokio::select! {
            answer = answer => answer.context("quantyd did not answer"),
            () = hung => anyhow::bail!("quantyd stopped answering"),
        }
    }

    pub async fn events(&self) -> Result<impl Stream<Item = Event> + use<>> {
        let chunks =
            within(ANSWER_LIMIT, self.send(Call::new(Method::GET, "/v1/events"))).await?.into_body().into_data_stream();
        let complete_lines = |pending: &mut Vec<u8>, chunk: Result<axum::body::Bytes, _>| {
            pending.extend(chunk.unwrap_or_default());
            let end = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            let lines: Vec<u8> = pending.drain(..end).collect();
            let events = lines
                .split(|byte| *byte == b'\n')
                .filter_map(|line| serde_json::from_slice(line.strip_prefix(b"data:")?).ok());
            std::future::ready(Some(stream::iter(events.collect::<Vec<Event>>())))
        };
        Ok(chunks.scan(Vec::new(), complete_lines).flatten())
    }
}
