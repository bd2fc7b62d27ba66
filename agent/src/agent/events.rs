//! Sends progress to the system log and to whoever listens.

use std::{sync::Arc, time::Instant};

use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};
use quanty_api::{Event, EventKind, Name, State};
use tokio::sync::{broadcast, watch};
use tracing::{info, warn};

use crate::engine::Report;

const BUCKETS: [f64; 8] = [0.25, 1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0];
const BACKLOG: usize = 256;

type Labels = [(&'static str, String); 2];

#[derive(Clone)]
pub struct Events {
    all: broadcast::Sender<Event>,
    step: Arc<watch::Sender<Option<Event>>>,
    /// The state in flight, and when it was entered.
    flight: Arc<watch::Sender<Option<(State, Instant)>>>,
    pub durations: Family<Labels, Histogram, fn() -> Histogram>,
    pub failed_steps: Counter,
}

impl Events {
    pub fn new() -> Self {
        Self {
            all: broadcast::Sender::new(BACKLOG),
            step: Arc::default(),
            flight: Arc::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            failed_steps: Counter::default(),
        }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.all.subscribe()
    }

    pub fn running_step(&self) -> Option<Event> {
        self.step.borrow().clone()
    }

    pub fn report(&self, change: &Name) -> Report {
        let (events, change) = (self.clone(), change.clone());
        Report::new(move |kind| events.send(Event { change: change.clone(), kind }))
    }

    fn send(&self, event: Event) {
        let change = &*event.change;
        match &event.kind {
            EventKind::State { state } => {
                info!(change, "{change} is {state}");
                self.step.send_replace(None);
                if let Some((was, since)) =
                    self.flight.send_replace(state.in_flight().then(|| (*state, Instant::now())))
                {
                    let labels = [("state", was.to_string()), ("next", state.to_string())];
                    self.durations.get_or_create(&labels).observe(since.elapsed().as_secs_f64());
                }
            }
            EventKind::StepStarted { .. } => drop(self.step.send_replace(Some(event.clone()))),
            EventKind::Progress { message } => info!(change, "{message}"),
            EventKind::StepFinished { step, millis, error: None } => info!(change, "{step}: done in {millis} ms"),
            EventKind::StepFinished { step, error: Some(error), .. } => {
                self.failed_steps.inc();
                warn!(change, "{step}: {error}");
            }
        }
        // Nobody has to listen.
        let _ = self.all.send(event);
    }
}
