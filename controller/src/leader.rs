//! Leader election on a Lease. It compares no clocks: a lease is stale once it has looked the same for long enough.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::cluster::{Cluster, LEASE, Objects, text};

const NAME: &str = "quanty-controller";
const LASTS: Duration = Duration::from_secs(15);
/// A leader that cannot renew stops after this, before another may start.
const GIVE_UP: Duration = Duration::from_secs(10);
const RENEW: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_secs(1);

pub struct Leadership {
    leases: Objects,
    identity: String,
    /// The lease's spec as it was last seen, and since when.
    seen: (Value, Instant),
}

impl Leadership {
    pub fn new(cluster: &Cluster, identity: String) -> Self {
        Self { leases: cluster.own(LEASE), identity, seen: (Value::Null, Instant::now()) }
    }

    /// Runs `work` from its start each time that this replica comes to lead.
    pub async fn run(&mut self, work: impl AsyncFn()) {
        loop {
            let asked_at = Instant::now();
            if self.take().await.inspect_err(|error| eprintln!("{error:#}")).unwrap_or(false) {
                println!("{} leads", self.identity);
                tokio::select! {
                    biased;
                    () = self.keep(asked_at) => {}
                    () = work() => {}
                }
            }
            sleep(RETRY).await;
        }
    }

    async fn keep(&mut self, mut renewed_at: Instant) {
        let mut pause = RENEW;
        loop {
            let asked_at = Instant::now() + pause;
            match timeout_at(renewed_at + GIVE_UP, async { (sleep(pause).await, self.take().await).1 }).await {
                Ok(Ok(true)) => (renewed_at, pause) = (asked_at, RENEW),
                Ok(Err(_)) => pause = RETRY,
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    async fn take(&mut self) -> Result<bool> {
        let now = format!("{:.6}", jiff::Timestamp::now());
        let spec =
            json!({ "holderIdentity": self.identity, "leaseDurationSeconds": LASTS.as_secs(), "renewTime": now });
        let Some(mut lease) = self.leases.get(NAME).await? else {
            let lease = LEASE.object(json!({ "metadata": { "name": NAME }, "spec": spec }));
            return Ok(self.leases.create(lease).await?.is_some());
        };
        if lease["spec"] != self.seen.0 {
            self.seen = (lease["spec"].clone(), Instant::now());
        }
        if !["", &self.identity].contains(&text(&lease["spec"]["holderIdentity"])) && self.seen.1.elapsed() < LASTS {
            return Ok(false);
        }
        lease["spec"] = spec;
        self.leases.replace(lease).await.map(|_| true)
    }

    /// Lets a successor start at once. If this fails, it waits for the lease to run out.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease =
                self.leases.get(NAME).await.ok()?.filter(|it| it["spec"]["holderIdentity"] == self.identity)?;
            lease["spec"]["holderIdentity"] = "".into();
            self.leases.replace(lease).await.ok()
        };
        let _ = timeout(RETRY, resign).await;
    }
}
