//! The optional, unprivileged part of quanty. It decides which node goes when, and never touches a host.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod cluster;
pub mod cluster_api;
pub mod daemon_sets;
pub mod leader;
pub mod manifest;
mod mirror;
pub mod rollouts;

use tokio::sync::Notify;

use self::{
    cluster::{Cluster, NODE},
    mirror::{Mirror, follow},
    rollouts::model::Node,
};

/// The leader's work. Nodes are most of what it receives, so both parts share one watch of them.
pub async fn lead(cluster: &Cluster) {
    let (nodes, news) = (Mirror::new(Node::read).into(), [&Notify::new(), &Notify::new()]);
    tokio::join!(
        follow(cluster.all(NODE).watch(), &nodes, &news),
        rollouts::run(cluster, &nodes, news[0]),
        daemon_sets::run(cluster, &nodes, news[1]),
    );
}

#[expect(deprecated, reason = "the provider that the daemon uses")]
fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn install_tls_provider() {
    // This fails only when one is installed already.
    let _ = tls_provider().install_default();
}

/// To the second, as Kubernetes keeps it.
fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
