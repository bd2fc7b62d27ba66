//! `/v1/holds`.

use std::time::Duration;

use axum::{
    Json,
    body::Bytes,
    extract::{Path, Query, State},
};
use quanty_api::{Hold, Name};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Desk, Problem};
use crate::agent::Agent;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldRequest {
    reason: Option<String>,
    /// Such as "2h". Without it, the hold lasts until it is released.
    #[serde(default, rename = "for", with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    length: Option<Duration>,
}

/// The request may be the query or the body.
pub async fn hold(
    State(desk): State<Desk>,
    Path(name): Path<Name>,
    Query(query): Query<HoldRequest>,
    body: Bytes,
) -> Result<Json<Hold>, Problem> {
    let body = if body.is_empty() { &b"{}"[..] } else { &body };
    let Json(HoldRequest { reason, length }) = Json::from_bytes(body).map_err(Problem::bad_request)?;
    let work = async move |agent: &Agent| agent.journal.hold(&name, reason.or(query.reason), length.or(query.length));
    desk.call(work).await.map(Json)
}

pub async fn release(State(desk): State<Desk>, Path(name): Path<Name>) -> Result<Json<Vec<Hold>>, Problem> {
    desk.call(async move |agent| agent.journal.release(&name).and_then(|()| agent.journal.holds())).await.map(Json)
}

pub async fn list(State(desk): State<Desk>) -> Result<Json<Vec<Hold>>, Problem> {
    desk.call(async |agent| agent.journal.holds()).await.map(Json)
}
