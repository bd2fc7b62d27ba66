//! Evicts pods as fast as their disruption budgets allow.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use quanty_api::Drain;
use reqwest::StatusCode;
use tokio::{
    sync::{Mutex, RwLock},
    time::{Instant, sleep, timeout},
};

use crate::{
    engine::Report,
    host::{
        POLL,
        cri::Cri,
        kube::{self, Kube, Pod},
    },
    plan::drain::{Fate, fate},
    runtimes::Runtime,
};

const MOST_REASONS: usize = 10;
const SLOWEST_POLL: Duration = Duration::from_secs(2);
/// The API server sleeps for half a second on an eviction that meets another write to its budget. The next pod need not.
const TURN_LIMIT: Duration = Duration::from_millis(150);

pub struct Evictions<'a> {
    kube: &'a Kube,
    node: &'a str,
    /// If set, a pod counts as gone once it has no container running there.
    cri: Option<Cri>,
    pods: Vec<&'a Pod>,
    /// Those that are still here. By uid, because a pod of the same name may be made anew, here or elsewhere.
    remaining: RefCell<BTreeMap<&'a String, Standing>>,
    moved_at: Cell<Instant>,
    /// A refusal that no waiting will change.
    failure: OnceCell<String>,
    /// Each call holds it for reading. One that was cut off could charge the budget, and leave its pod running.
    calls: RwLock<()>,
}

#[derive(PartialEq)]
enum Standing {
    Waiting,
    Refused(String),
    Accepted,
}

/// Pods of one controller share a budget, so they ask in turn, and after a refusal all of them wait.
///
/// The turn goes round, since a budget that refuses a healthy pod may let an unhealthy one go.
#[derive(Default)]
struct Queue {
    turn: Mutex<()>,
    pause: Cell<Option<Duration>>,
}

fn queue_of(pod: &Pod) -> &str {
    pod.controller().map_or(&pod.metadata.uid, |owner| &owner.uid)
}

impl<'a> Evictions<'a> {
    pub fn new(kube: &'a Kube, node: &'a str, pods: &'a [Pod], spec: &Drain, runtime: Option<&Runtime>) -> Self {
        let pods: Vec<&Pod> = pods.iter().filter(|pod| fate(pod, spec) == Fate::Evicted).collect();
        let standing = |pod: &Pod| if pod.is_terminating() { Standing::Accepted } else { Standing::Waiting };
        Self {
            kube,
            node,
            cri: runtime.map(|runtime| Cri::new(&runtime.socket)),
            remaining: RefCell::new(pods.iter().map(|pod| (&pod.metadata.uid, standing(pod))).collect()),
            moved_at: Instant::now().into(),
            failure: OnceCell::new(),
            calls: RwLock::default(),
            pods,
        }
    }

    pub fn is_done(&self) -> bool {
        self.remaining.borrow().is_empty()
    }

    pub async fn run(self, deadline: Instant, stall: Duration, report: &Report) -> Result<()> {
        let queues: BTreeMap<&str, Queue> = self.pods.iter().map(|pod| (queue_of(pod), Queue::default())).collect();
        let evictions = async {
            stream::iter(&self.pods).for_each_concurrent(None, |pod| self.evict(pod, &queues[queue_of(pod)])).await;
            std::future::pending().await
        };
        let end = async {
            self.await_departures(deadline, stall, report).await;
            let _no_more_calls = self.calls.write().await;
            if let Some(failure) = self.failure.get() {
                bail!("{failure}");
            }
            ensure!(self.is_done(), "the drain ran out of time: {}", self.explain());
            Ok(())
        };
        tokio::select! {
            biased;
            never = evictions => never,
            outcome = end => outcome,
        }
    }

    /// It grows with the wait.
    fn pause(&self, at_least: Duration) -> Duration {
        (self.moved_at.get().elapsed() / 40).max(at_least).clamp(POLL, SLOWEST_POLL)
    }

    async fn evict(&self, pod: &Pod, queue: &Queue) {
        let uid = &pod.metadata.uid;
        let is_due = || self.remaining.borrow().get(uid).is_some_and(|it| *it != Standing::Accepted);
        while is_due() {
            let turn = queue.turn.lock().await;
            if let Some(pause) = queue.pause.get() {
                sleep(pause).await;
            }
            let _call = self.calls.read().await;
            // The budget would be charged for a successor of the same name, before its uid is looked at.
            if !is_due() {
                return;
            }
            let (began, mut call) = (Instant::now(), pin!(self.kube.evict(pod)));
            let early = timeout(TURN_LIMIT, &mut call).await;
            drop(turn);
            let standing = match if let Ok(outcome) = early { outcome } else { call.await } {
                // Any other refusal may mean that the pod is gone, which the next listing shows.
                Err(error) if kube::rejection(&error) != Some(StatusCode::NOT_FOUND) => {
                    if error.to_string().contains("more than one PodDisruptionBudget") {
                        self.failure.get_or_init(|| format!("pod {} cannot be evicted: {error}", pod.id()));
                    }
                    // An API server that is slow to refuse is busy, perhaps with the pods that replace these.
                    queue.pause.set(Some(self.pause(4 * began.elapsed().min(TURN_LIMIT))));
                    Standing::Refused(format!("{error:#}"))
                }
                _ => {
                    queue.pause.set(None);
                    self.moved_at.set(Instant::now());
                    Standing::Accepted
                }
            };
            if let Some(known) = self.remaining.borrow_mut().get_mut(uid) {
                *known = standing;
            }
        }
    }

    /// How many pods have yet to be accepted, and how many are still here.
    fn count(&self) -> (usize, usize) {
        let remaining = self.remaining.borrow();
        (remaining.values().filter(|it| **it != Standing::Accepted).count(), remaining.len())
    }

    /// Until all are gone, or the drain has failed or run out of time.
    async fn await_departures(&self, deadline: Instant, stall: Duration, report: &Report) {
        let (total, mut before, mut listed_at) = (self.pods.len(), self.count(), Instant::now());
        while !self.is_done() && self.failure.get().is_none() {
            let began = Instant::now();
            // While budgets hold pods back, no departure can end the drain.
            if self.count().0 == 0 || listed_at.elapsed() > SLOWEST_POLL / 2 {
                self.forget_departed().await;
                listed_at = Instant::now();
            }
            let now = self.count();
            if now.0 != before.0 {
                report.progress(format!("{} of {total} pods evicted", total - now.0));
            }
            if std::mem::replace(&mut before, now) != now {
                self.moved_at.set(Instant::now());
            } else if Instant::now() >= deadline || self.moved_at.get().elapsed() >= stall {
                return;
            }
            if !self.is_done() {
                sleep(self.pause(began.elapsed())).await;
            }
        }
    }

    /// An API server that fails now is asked again, until the deadline.
    async fn forget_departed(&self) {
        if let Some(cri) = &self.cri
            && let Ok(containers) = cri.containers().await
        {
            let running = containers.iter().filter(|container| container.is_running());
            let busy: BTreeSet<_> =
                running.filter_map(|container| container.labels.get("io.kubernetes.pod.uid")).collect();
            self.remaining.borrow_mut().retain(|uid, it| busy.contains(uid) || *it != Standing::Accepted);
        }
        if let Ok(pods) = self.kube.pods_on(self.node).await {
            let present: BTreeSet<&String> = pods.iter().map(|pod| &pod.metadata.uid).collect();
            self.remaining.borrow_mut().retain(|uid, _| present.contains(uid));
        }
    }

    /// One pod speaks for all of its controller, so that a large Deployment cannot hide another budget.
    fn explain(&self) -> String {
        let (remaining, mut refused, mut stopping) = (self.remaining.borrow(), BTreeMap::new(), None);
        for pod in &self.pods {
            match remaining.get(&pod.metadata.uid) {
                Some(Standing::Accepted) => stopping = Some(format!("pod {} is still terminating", pod.id())),
                Some(Standing::Refused(why)) => drop(refused.insert(queue_of(pod), format!("pod {}: {why}", pod.id()))),
                _ => {}
            }
        }
        let reasons: Vec<String> = refused.into_values().take(MOST_REASONS).chain(stopping).collect();
        format!("{}; pods left: {}", reasons.join("; "), remaining.len())
    }
}
