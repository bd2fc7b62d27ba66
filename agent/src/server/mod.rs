//! The local HTTP API.

mod access;
mod changes;
mod holds;
pub mod listen;
mod metrics;
#[cfg(test)]
mod openapi;
mod problem;
mod yurthub;

use std::sync::Arc;

use anyhow::Result;
use axum::{
    Json, Router,
    extract::DefaultBodyLimit,
    handler::Handler,
    http::{Method, StatusCode, header},
    middleware,
    response::{IntoResponse, Response},
    routing::{MethodFilter, MethodRouter, on},
};
use quanty_api::{self as api, ChangeStatus, Changes, NodeInfo, Preview, Status};
use schemars::JsonSchema;
use tokio::sync::Semaphore;

use self::access::Access;
pub use self::{
    access::{Caller, create_token},
    problem::Problem,
};
use crate::agent::{Agent, detach};

struct Route {
    path: &'static str,
    access: Access,
    handler: MethodRouter<Desk>,
    #[cfg(test)]
    description: openapi::Description,
}

/// A test makes the OpenAPI document from `Reply` and `summary`, so that the root programs hold no schemas.
#[cfg_attr(not(test), expect(unused_variables, clippy::extra_unused_type_parameters))]
fn route<Reply: JsonSchema, T: 'static>(
    (method, path): (Method, &'static str),
    access: Access,
    handler: impl Handler<T, Desk>,
    summary: &'static str,
) -> Route {
    Route {
        path,
        access,
        handler: on(MethodFilter::try_from(method.clone()).unwrap_or(MethodFilter::GET), handler),
        #[cfg(test)]
        description: (method, summary, schemars::SchemaGenerator::subschema_for::<Reply>),
    }
}

const OPENAPI: &str = include_str!("../../../docs/openapi.json");

/// The one list from which both the router and the OpenAPI document are made.
#[rustfmt::skip]
fn routes() -> Vec<Route> {
    use Access::*;
    use changes::*;
    const GET: Method = Method::GET;
    const POST: Method = Method::POST;
    vec![
        route::<String, _>((GET, "/healthz"), Anyone, async || "ok\n", "Whether the daemon answers"),
        route::<String, _>((GET, "/metrics"), Anyone, metrics::serve, "Prometheus metrics"),
        route::<serde_json::Value, _>((GET, "/openapi.json"), Token, async || ([(header::CONTENT_TYPE, "application/json")], OPENAPI), "This document"),
        route::<Status, _>((GET, "/v1/status"), Token, status, "Open changes, and whether an upgrade can start"),
        route::<Changes, _>((GET, "/v1/changes"), Token, list, "Every change, oldest first"),
        route::<ChangeStatus, _>((GET, "/v1/changes/{name}"), Token, one, "One change"),
        route::<api::Event, _>((GET, "/v1/events"), Token, events, "Progress, as server-sent events"),
        route::<ChangeStatus, _>((POST, "/v1/upgrade"), Token, upgrade::<false>, "Apply the change staged last"),
        route::<ChangeStatus, _>((POST, "/v1/rollback"), Token, rollback, "Undo the change attempted last"),
        route::<ChangeStatus, _>((POST, "/v1/changes/{name}/upgrade"), Token, upgrade::<false>, "Apply a staged change"),
        route::<ChangeStatus, _>((POST, "/v1/changes/{name}/rollback"), Token, rollback, "Undo a change"),
        route::<ChangeStatus, _>((POST, "/v1/changes/{name}/retry"), Token, upgrade::<true>, "Apply a change that was rolled back"),
        route::<api::Hold, _>((Method::PUT, "/v1/holds/{name}"), Token, holds::hold, "Keep any change from starting"),
        route::<Vec<api::Hold>, _>((Method::DELETE, "/v1/holds/{name}"), Token, holds::release, "Lift a hold, and list the others"),
        route::<Vec<api::Hold>, _>((GET, "/v1/holds"), Token, holds::list, "The holds in force"),
        route::<api::SourceStatus, _>((POST, "/v1/poll"), Token, poll, "Poll the channel now"),
        route::<serde_json::Value, _>((GET, "/pods"), YurtHub, yurthub::pods, "This node's pods, also offline"),
        route::<String, _>((POST, "/openyurt.io/v1/namespaces/{ns}/pods/{pod}/upgrade"), YurtHub, yurthub::upgrade, "Replace an outdated DaemonSet pod"),
        route::<String, _>((POST, "/openyurt.io/v1/namespaces/{ns}/pods/{pod}/imagepull"), YurtHub, yurthub::pull, "Pull the images of its successor"),
        route::<ChangeStatus, _>((POST, "/v1/bundles"), Root, stage_bundle, "Stage the bundle at a URL"),
        route::<ChangeStatus, _>((POST, "/v1/changes/{name}/commit"), Root, commit, "End the rollback window"),
        route::<ChangeStatus, _>((Method::PUT, "/v1/changes/{name}"), Root, stage, "Stage a Change"),
        route::<ChangeStatus, _>((Method::DELETE, "/v1/changes/{name}"), Root, discard, "Forget a change that is not on the node"),
        route::<Preview, _>((POST, "/v1/plan"), Root, plan, "What a Change would do"),
        route::<NodeInfo, _>((GET, "/v1/node"), Root, inspect, "What this node is"),
        route::<api::Diagnosis, _>((GET, "/v1/doctor"), Root, doctor, "Why this node is unwell"),
    ]
}

pub fn router(agent: Agent, caller: Caller) -> Router {
    let add = |router: Router, route: Route| {
        let guard = middleware::from_fn_with_state((caller, route.access), access::guard);
        let desk = Desk { agent: agent.clone(), caller, turns: Arc::new(Semaphore::new(CALLS_AT_ONCE)) };
        router.route(route.path, route.handler.route_layer(guard).with_state(desk))
    };
    let is_served = |route: &Route| caller != Caller::YurtHub || route.access == Access::YurtHub;
    let router = routes().into_iter().filter(is_served).fold(Router::new(), add);
    router.layer(DefaultBodyLimit::max(api::MAX_CHANGE_BYTES)).layer(middleware::map_response(problem::from_bare_error))
}

/// Each call takes a thread. With so few for each route and listener, no flood can take those that a rollback needs.
const CALLS_AT_ONCE: usize = 4;

/// One route on one listener.
#[derive(Clone)]
struct Desk {
    agent: Agent,
    caller: Caller,
    turns: Arc<Semaphore>,
}

impl Desk {
    /// Runs an operation to its end, even if the caller hangs up.
    async fn call<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&Agent) -> Result<T> + Send + 'static,
    ) -> Result<T, Problem> {
        let (agent, turn) = (self.agent.clone(), self.turns.clone().acquire_owned().await);
        Ok(detach(async move || (work(&agent).await, turn).0).await.map_err(anyhow::Error::from)??)
    }

    fn reply(&self, change: ChangeStatus) -> Response {
        let code = if change.state.in_flight() { StatusCode::ACCEPTED } else { StatusCode::OK };
        (code, [(header::ETAG, format!("\"{}\"", change.digest))], Json(self.caller.view(change))).into_response()
    }
}
