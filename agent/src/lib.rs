//! Everything of quanty that runs as root.
//!
//! Data moves one way: [`inspect`] gathers facts, [`plan`] turns them and a Change into steps, and the [`engine`]
//! records each step in the [`journal`] and has [`run`] carry it out. [`host`] holds the outside systems.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod agent;
pub mod ctl;
pub mod daemon;
mod distribution;
mod doctor;
mod engine;
mod error;
mod fleet;
mod host;
mod inspect;
mod journal;
mod logging;
mod ota;
mod plan;
mod pods;
mod releases;
mod run;
mod runtimes;
mod server;
mod settings;
mod stage;
mod steps;
mod store;

#[cfg(test)]
mod fuzz;

pub use host::supervisor::run_if_requested as supervise_if_requested;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The future that runs a step is large, above all in an unoptimised build. Only the pages in use take memory.
const THREAD_STACK_BYTES: usize = 16 << 20;

/// One thread serves the sockets and timers. Work that may block gets a thread of its own, from [`agent::detach`].
fn async_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // This fails only when a provider is already installed.
    let _ = host::tls::provider().install_default();
    tokio::runtime::Builder::new_current_thread().enable_all().thread_stack_size(THREAD_STACK_BYTES).build()
}
