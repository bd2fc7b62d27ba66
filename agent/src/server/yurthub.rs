//! The routes of OpenYurt's YurtHub, with its status codes and its bodies of bare text.

use axum::{
    Extension, Json,
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Desk, Problem, changes::pinned, problem::Bare};
use crate::pods::{
    cache,
    upgrade::{self, Request, Verdict},
};

fn respond(verdict: Verdict<String>) -> Response {
    match verdict {
        // YurtHub labels it so, although it is not JSON.
        Ok(text) => ([(header::CONTENT_TYPE, "application/json")], text).into_response(),
        Err((code, text)) => (code, Extension(Bare), text).into_response(),
    }
}

pub async fn pods(State(desk): State<Desk>) -> Result<Response, Problem> {
    Ok(match desk.call(async |agent| Ok(cache::read(&agent.journal))).await? {
        Ok(items) => {
            Json(json!({ "kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items })).into_response()
        }
        Err(_) => respond(Err((StatusCode::INTERNAL_SERVER_ERROR, "Get pod list failed".into()))),
    })
}

fn request(Path((namespace, name)): Path<(String, String)>, headers: &HeaderMap) -> Request {
    Request { namespace, name, revision: pinned(headers) }
}

pub async fn upgrade(desk: State<Desk>, pod: Path<(String, String)>, headers: HeaderMap) -> Result<Response, Problem> {
    let request = request(pod, &headers);
    desk.call(async move |agent| Ok(upgrade::replace(agent, &request).await)).await.map(respond)
}

pub async fn pull(desk: State<Desk>, pod: Path<(String, String)>, headers: HeaderMap) -> Result<Response, Problem> {
    let request = request(pod, &headers);
    desk.call(async move |_| Ok(upgrade::request_pull(&request).await)).await.map(respond)
}
