//! The kinds of error that a caller tells apart. All others are plain `anyhow` errors.

/// A request that was turned down before anything was touched.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub enum Refusal {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    DigestMismatch(String),
}

/// A request that failed after it had changed something. Every other error of a request means that nothing was touched.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PartialFailure(pub String);

impl PartialFailure {
    /// `summary` says what has been done, and what to do next.
    pub fn wrap(summary: &str, error: &anyhow::Error) -> anyhow::Error {
        Self(format!("{summary}: {error:#}")).into()
    }
}

/// A program that failed. Its output stays out of the message, because only root may read it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ProgramFailed {
    pub message: String,
    pub output: Vec<String>,
}

/// What the program behind `error` printed last, if a program is behind it.
pub fn output_of(error: &anyhow::Error) -> Vec<String> {
    error.downcast_ref::<ProgramFailed>().map(|failed| failed.output.clone()).unwrap_or_default()
}
