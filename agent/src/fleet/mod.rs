//! Watches this node's Assignment, and reports in it. Without a controller there is none, and nothing happens.

mod ledger;
mod obey;

use std::{path::Path, time::Duration};

use anyhow::Result;
use quanty_api::{
    EventKind, Origin, RuntimeKind, Table,
    fleet::{API_VERSION, AssignmentStatus, NAMESPACE, Order, Preflight},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::warn;

use self::ledger::Ledger;
use crate::{
    agent::Agent,
    host::{
        disk,
        kube::Kube,
        program,
        watch::{Follower, Seen},
    },
    inspect,
    logging::ErrorLog,
    ota::timing,
    runtimes::UNIT_DIR,
    settings::Settings,
};

const TICK: Duration = Duration::from_secs(2);
const RETRY: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(60);

#[derive(Clone, Deserialize)]
struct Assignment {
    metadata: Metadata,
    spec: Spec,
    /// Whatever is there, the next report replaces it.
    #[serde(default)]
    status: Value,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    generation: i64,
    resource_version: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Spec {
    order: Option<Order>,
    change: Table,
    signature: Option<String>,
}

impl Assignment {
    fn edition(&self) -> (String, i64) {
        (self.metadata.uid.clone(), self.metadata.generation)
    }
}

fn collection() -> String {
    format!("/apis/{API_VERSION}/namespaces/{NAMESPACE}/assignments")
}

pub async fn serve(agent: &Agent) {
    let (latest, assignment) = watch::channel(None);
    let connect = async || {
        let kubelet = inspect::kubelet().await?;
        let path = format!("{}?fieldSelector=metadata.name%3D{}", collection(), kubelet.node_name);
        Ok((Kube::new(&kubelet.kubeconfig)?, path))
    };
    let tell = |seen: Seen| {
        let object = match seen {
            Seen::All(mut all) => all.pop(),
            Seen::Changed(object) => Some(object),
            Seen::Deleted(_) => None,
        };
        let unreadable = |error: &_| warn!("cannot read this node's Assignment: {error}; is quanty here too old?");
        latest.send_replace(object.and_then(|it| serde_json::from_value(it).inspect_err(unreadable).ok()));
        Ok(())
    };
    let member = Member { agent, assignment, attempt: Attempt::default(), preflight: None };
    tokio::join!(Follower::default().run(connect, tell, &agent.live.fleet_arrived), member.run());
}

/// How far this node has got with the present order.
#[derive(Default)]
struct Attempt {
    edition: (String, i64),
    is_done: bool,
    refusal: Option<(Instant, String)>,
    pause: Duration,
}

struct Member<'a> {
    agent: &'a Agent,
    assignment: watch::Receiver<Option<Assignment>>,
    attempt: Attempt,
    preflight: Option<Preflight>,
}

impl Member<'_> {
    async fn run(mut self) {
        let (mut open, mut events) = (self.agent.live.open.subscribe(), self.agent.events.subscribe());
        let mut error_log = ErrorLog::default();
        loop {
            let Some(assignment) = self.assignment.borrow_and_update().clone() else {
                let _ = self.assignment.changed().await;
                continue;
            };
            let waits_for = self.waits_for();
            let reported = self.round(&assignment, &waits_for).await;
            match &reported {
                Ok(()) => error_log.record_success(),
                Err(error) => error_log.log_error(&format!("cannot update this node's Assignment: {error:#}")),
            }
            loop {
                tokio::select! {
                    _ = self.assignment.changed() => break,
                    _ = open.changed() => break,
                    event = events.recv() => if event.is_ok_and(|it| matches!(it.kind, EventKind::State { .. })) {
                        break;
                    },
                    () = sleep(TICK) => if reported.is_err() || !self.attempt.is_done || waits_for != self.waits_for() {
                        break;
                    },
                }
            }
        }
    }

    /// The node has the last word.
    fn waits_for(&self) -> Option<String> {
        let look = || {
            let hold = self.agent.journal.holds()?.first().map(|hold| format!("the release of the hold {}", hold.name));
            anyhow::Ok(hold.or(timing::waits_for(&Settings::of_node()?, Origin::Cluster, jiff::Timestamp::now())))
        };
        look().unwrap_or_else(|error| Some(format!("a person to {error:#}")))
    }

    async fn round(&mut self, assignment: &Assignment, waits_for: &Option<String>) -> Result<()> {
        if self.attempt.edition != assignment.edition() {
            self.attempt = Attempt { edition: assignment.edition(), ..Attempt::default() };
        }
        let is_due = self.attempt.refusal.as_ref().is_none_or(|(at, _)| at.elapsed() >= self.attempt.pause);
        if !self.attempt.is_done && is_due {
            match self.obey(assignment, waits_for.is_some()).await {
                Ok(is_done) => (self.attempt.is_done, self.attempt.refusal) = (is_done, None),
                Err(error) => {
                    self.attempt.pause = (self.attempt.pause * 2).clamp(RETRY.start, RETRY.end);
                    self.attempt.refusal = Some((Instant::now(), format!("{:.1000}", format!("{error:#}"))));
                }
            }
        }
        let status = AssignmentStatus { waits_for: waits_for.clone(), ..self.status()? };
        if AssignmentStatus::deserialize(&assignment.status).ok().as_ref() != Some(&status) {
            write(assignment, json!({ "metadata": { "uid": assignment.metadata.uid }, "status": status })).await?;
        }
        Ok(())
    }

    fn status(&self) -> Result<AssignmentStatus> {
        let reports = Ledger::open(&self.agent.journal)?.reports()?;
        // The open changes may be some seconds old, and the reports are not.
        let is_local_busy =
            self.agent.live.open.borrow().iter().any(|it| it.origin != Origin::Cluster && it.state.in_flight());
        Ok(AssignmentStatus {
            observed_generation: self.attempt.edition.1,
            version: crate::VERSION.into(),
            runtimes: RuntimeKind::NAMED.into_iter().filter(|kind| program::find(kind.program()).is_some()).collect(),
            has_own_runtime: disk::list(Path::new(UNIT_DIR))?
                .iter()
                .any(|it| it.to_string_lossy().contains("/quanty-runtime-")),
            needs_signature: !self.agent.live.settings.borrow().source.trusted_keys.is_empty(),
            busy: is_local_busy || reports.iter().any(|report| report.state.in_flight()),
            waits_for: None,
            refusal: self.attempt.refusal.clone().map(|(_, why)| why),
            reports,
            preflight: self.preflight.clone(),
        })
    }
}

async fn write(assignment: &Assignment, patch: Value) -> Result<()> {
    let kube = Kube::new(&inspect::kubelet().await?.kubeconfig)?;
    kube.patch(&format!("{}/{}/status", collection(), assignment.metadata.name), &patch).await
}
