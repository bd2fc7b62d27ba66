//! The routes under `/v1` that show and make changes.

use std::{convert::Infallible, time::Duration};

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequestParts, Path, Query, State},
    http::{StatusCode, header, request::Parts},
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
};
use futures_util::{Stream, StreamExt};
use quanty_api::{self as api, Change, Changes, Name, NodeInfo, Preview, SourceStatus, Status};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_stream::wrappers::BroadcastStream;

use super::{Caller, Desk, Problem};
use crate::{
    agent::{Agent, RollbackOptions, Target},
    engine::Deadline,
    error::{PartialFailure, Refusal},
};

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Response> {
        let name = <Option<Path<Name>>>::from_request_parts(parts, state).await.map_err(IntoResponse::into_response)?;
        Ok(Self { name: name.map(|Path(name)| name), digest: pinned(&parts.headers), ..Self::default() })
    }
}

/// What `If-Match` pins a call to. `*` pins nothing.
pub fn pinned(headers: &header::HeaderMap) -> Option<String> {
    let tag = String::from_utf8_lossy(headers.get(header::IF_MATCH)?.as_bytes()).replace('"', "");
    (tag != "*").then_some(tag)
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    #[serde(default)]
    wait: bool,
    #[serde(default)]
    accept_data_loss: bool,
    #[serde(default)]
    skip_damaged: bool,
    #[serde(default, with = "humantime_serde")]
    deadline: Option<Duration>,
}

#[derive(Deserialize)]
pub struct Listing {
    #[serde(default)]
    recent: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BundleRequest {
    /// An https, http or file URL.
    #[serde(deserialize_with = "api::read_url")]
    #[schemars(with = "String")]
    url: reqwest::Url,
}

pub async fn status(State(desk): State<Desk>) -> Result<Json<Status>, Problem> {
    let status = desk.call(async |agent| agent.status().await).await?;
    Ok(Json(Status { changes: status.changes.into_iter().map(|change| desk.caller.view(change)).collect(), ..status }))
}

pub async fn list(State(desk): State<Desk>, Query(listing): Query<Listing>) -> Result<Json<Changes>, Problem> {
    let changes = desk.call(async move |agent| agent.changes(!listing.recent)).await?;
    Ok(Json(Changes { changes: changes.into_iter().map(|change| desk.caller.view(change)).collect() }))
}

pub async fn one(
    State(desk): State<Desk>,
    Query(options): Query<Options>,
    Path(name): Path<Name>,
) -> Result<Response, Problem> {
    let change = if options.wait { desk.agent.outcome(&name).await? } else { desk.agent.change(&name)? };
    Ok((StatusCode::OK, desk.reply(change)).into_response())
}

pub async fn events(State(desk): State<Desk>) -> Sse<impl Stream<Item = Result<sse::Event, Infallible>>> {
    // A listener that falls behind misses events, and holds nothing up.
    let encode = async |event: Result<api::Event, _>| sse::Event::default().json_data(event.ok()?).ok().map(Ok);
    Sse::new(BroadcastStream::new(desk.agent.events.subscribe()).filter_map(encode)).keep_alive(KeepAlive::default())
}

pub async fn inspect(State(desk): State<Desk>) -> Result<Json<NodeInfo>, Problem> {
    desk.call(async |agent| agent.inspect().await).await.map(Json)
}

pub async fn doctor(State(desk): State<Desk>) -> Result<Json<api::Diagnosis>, Problem> {
    desk.call(async |agent| Ok(crate::doctor::diagnose(&agent.journal).await)).await.map(Json)
}

#[derive(Deserialize)]
pub struct PlanOptions {
    #[serde(default)]
    show_secrets: bool,
}

pub async fn plan(
    State(desk): State<Desk>,
    Query(options): Query<PlanOptions>,
    body: Bytes,
) -> Result<Json<Preview>, Problem> {
    desk.call(async move |agent| {
        agent.preview(&Change::parse(&body).map_err(Refusal::Invalid)?, options.show_secrets).await
    })
    .await
    .map(Json)
}

pub async fn stage(State(desk): State<Desk>, Path(name): Path<Name>, body: Bytes) -> Result<Response, Problem> {
    let work = async move |agent: &Agent| {
        let change = Change::parse(&body).map_err(Refusal::Invalid)?;
        anyhow::ensure!(
            change.name == name,
            Refusal::Invalid(format!("the path says {name}, but the Change says {}", change.name))
        );
        agent.stage_local(&change, None).await
    };
    Ok(desk.reply(desk.call(work).await?))
}

pub async fn stage_bundle(State(desk): State<Desk>, body: Bytes) -> Result<Response, Problem> {
    let Json(BundleRequest { url }) = Json::from_bytes(&body).map_err(Problem::bad_request)?;
    Ok(desk.reply(desk.call(async move |agent| agent.stage_bundle(&url).await).await?))
}

pub async fn poll(State(desk): State<Desk>) -> Result<Response, Problem> {
    let none = || Problem::new(StatusCode::CONFLICT, "quantyd follows no channel; set source.url".into());
    let live = &desk.agent.live;
    // The channel may have been set a moment ago, and then its new poller starts with a poll.
    let before = live.settings.borrow().source.clone();
    desk.call(async |agent| agent.reread_settings()).await?;
    let source = live.settings.borrow().source.clone();
    let url = source.url.as_ref().map(api::without_secrets);
    if url.is_some() && source == before {
        live.poll_now.notify_one();
    }
    if let Some(error) = live.settings_error.borrow().clone() {
        let polling = url.map(|url| format!("polling {url}, but ")).unwrap_or_default();
        return Err(Problem::new(StatusCode::CONFLICT, polling + &error));
    }
    let url = url.ok_or_else(none)?;
    let status = live.source.borrow().clone().filter(|it| it.url == url);
    Ok((StatusCode::ACCEPTED, Json(status.unwrap_or(SourceStatus { url, ..Default::default() }))).into_response())
}

pub async fn discard(State(desk): State<Desk>, target: Target) -> Result<Response, Problem> {
    Ok(desk.reply(desk.call(async move |agent| agent.discard(&target).await).await?))
}

pub async fn commit(State(desk): State<Desk>, target: Target) -> Result<Response, Problem> {
    Ok(desk.reply(desk.call(async move |agent| agent.commit(&target).await).await?))
}

pub async fn upgrade<const RETRY: bool>(
    State(desk): State<Desk>,
    Query(options): Query<Options>,
    target: Target,
) -> Result<Response, Problem> {
    if options.deadline.is_some_and(|length| length.is_zero()) {
        return Err(Problem::bad_request("a deadline must be more than 0s"));
    }
    let target = Target { deadline: options.deadline.map(Deadline::after), ..target };
    let name = desk.call(async move |agent| agent.upgrade(&target, RETRY).await).await?;
    conclude(desk, name, options, &[api::State::Applied, api::State::Committed]).await
}

pub async fn rollback(
    State(desk): State<Desk>,
    Query(options): Query<Options>,
    target: Target,
) -> Result<Response, Problem> {
    let Options { accept_data_loss, skip_damaged, .. } = options;
    if (accept_data_loss || skip_damaged) && desk.caller != Caller::Root {
        let detail = "only root may accept data loss or skip damaged files, through quantyctl";
        return Err(Problem::new(StatusCode::FORBIDDEN, detail.into()));
    }
    let accepted = RollbackOptions { accept_data_loss, skip_damaged };
    let name = desk.call(async move |agent| agent.rollback(&target, accepted).await).await?;
    conclude(desk, name, options, &[api::State::RolledBack]).await
}

/// Answers at once, or with the outcome. An outcome other than the one wanted is an error, so that `curl -f` fails.
async fn conclude(desk: Desk, name: Name, options: Options, wanted: &[api::State]) -> Result<Response, Problem> {
    let change = if options.wait { desk.agent.outcome(&name).await } else { desk.agent.change(&name) };
    let summary = format!("the operation on {name} has begun, but its outcome cannot be read; see `quantyctl status`");
    let change = change.map_err(|error| PartialFailure::wrap(&summary, &error))?;
    if wanted.contains(&change.state) || (change.state.in_flight() && !options.wait) {
        return Ok(desk.reply(change));
    }
    Err(Problem::outcome(desk.caller.view(change)))
}
