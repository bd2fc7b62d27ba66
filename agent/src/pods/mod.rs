//! This node's pods, for apps that decide when a DaemonSet's pod is replaced.

pub mod cache;
mod pull;
pub mod upgrade;
