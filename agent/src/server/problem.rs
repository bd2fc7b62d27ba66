//! Errors, as `application/problem+json`.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use quanty_api::{ChangeStatus, MAX_CHANGE_BYTES};

use crate::error::{PartialFailure, Refusal};

const CONTENT_TYPE: &str = "application/problem+json";

pub struct Problem(pub quanty_api::Problem);

impl Problem {
    pub fn new(code: StatusCode, detail: String) -> Self {
        let title = code.canonical_reason().unwrap_or_default().into();
        Self(quanty_api::Problem { status: code.as_u16(), title, detail, change: None })
    }

    pub fn bad_request(why: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why.to_string())
    }

    /// A change that was attempted, and did not end as asked.
    pub fn outcome(change: ChangeStatus) -> Self {
        let cause = change.left.first().or(change.failure.as_ref());
        let cause =
            cause.map(|failure| format!(": could not {}: {}", failure.step, failure.message)).unwrap_or_default();
        let mut problem =
            Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{} is {}{cause}", change.name, change.state));
        problem.0.change = Some(Box::new(change));
        problem
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        let code = match error.downcast_ref() {
            Some(Refusal::Invalid(_)) => StatusCode::BAD_REQUEST,
            Some(Refusal::NotFound(_)) => StatusCode::NOT_FOUND,
            Some(Refusal::Conflict(_)) => StatusCode::CONFLICT,
            Some(Refusal::DigestMismatch(_)) => StatusCode::PRECONDITION_FAILED,
            None if error.is::<PartialFailure>() => StatusCode::INTERNAL_SERVER_ERROR,
            None => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(code, format!("{error:#}"))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let code = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (code, [(header::CONTENT_TYPE, CONTENT_TYPE)], Json(self.0)).into_response()
    }
}

/// Marks an error that is bare text on purpose.
#[derive(Clone)]
pub struct Bare;

/// Gives the router's own errors, such as an unknown path or a bad query, the same form as all others.
pub async fn from_bare_error(response: Response) -> Response {
    let code = response.status();
    let has_form = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == CONTENT_TYPE);
    if code.is_success() || has_form || response.extensions().get::<Bare>().is_some() {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let detail = match code {
        StatusCode::PAYLOAD_TOO_LARGE => format!("a request may be at most {} MiB", MAX_CHANGE_BYTES >> 20),
        _ if text.is_empty() => "/openapi.json lists the paths and methods".into(),
        _ => String::from_utf8_lossy(&text).into_owned(),
    };
    Problem::new(code, detail).into_response()
}
