//! What users write and what quanty answers. Plain data, with no I/O.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod change;
pub mod fleet;
mod node;
pub mod openyurt;
mod parse;
mod rollout;
mod scalars;
mod status;
mod version;

pub use change::*;
pub use node::*;
pub use parse::*;
pub use rollout::*;
pub use scalars::*;
pub use status::*;
pub use version::*;
