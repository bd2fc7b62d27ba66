//! Accepts connections, within limits that keep idle ones from using up the daemon.

use std::{collections::VecDeque, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::task::{AbortHandle, JoinSet};

/// For each listener, so that the TCP port cannot crowd out root's socket.
const MAX_CONNECTIONS: usize = 2048;
const HEADER_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 16 << 10;

pub async fn serve(mut listener: impl Listener, router: Router) {
    // Dropping the first ends them all. The second has them in the order of their age.
    let (mut connections, mut open) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let (stream, _) = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        // The oldest gives way, so that whoever holds connections open cannot lock others out.
        open.retain(|it| !it.is_finished());
        open.drain(..open.len().saturating_sub(MAX_CONNECTIONS - 1)).for_each(|oldest| oldest.abort());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_LIMIT)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        open.push_back(connections.spawn(connection));
    }
}
