//! `/metrics`. It needs no token, so it names no change.

use axum::{extract::State, http::header, response::IntoResponse};
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
        info::Info,
    },
    registry::Registry,
};

use quanty_api::Origin;

use super::{Desk, Problem};
use crate::{agent::Agent, journal::Shelf, ota};

fn gauge(count: usize) -> ConstGauge {
    ConstGauge::new(count as i64)
}

pub async fn serve(State(desk): State<Desk>) -> Result<impl IntoResponse, Problem> {
    let text = desk.call(async |agent| render(agent)).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn render(agent: &Agent) -> anyhow::Result<String> {
    let (records, holds) = (agent.journal.records()?, agent.journal.holds()?);
    let [committed, undone, failed] =
        [Shelf::Committed, Shelf::Undone, Shelf::Failed].map(|it| agent.journal.count(it));
    let changes = Family::<[(&str, String); 1], Gauge>::default();
    for state in quanty_api::State::ALL {
        let shelved = match state {
            quanty_api::State::Committed => committed,
            quanty_api::State::RolledBack => undone + failed,
            _ => 0,
        };
        let count = shelved + records.iter().filter(|record| record.state() == state).count();
        changes.get_or_create(&[("state", state.to_string())]).set(count as i64);
    }
    let failed = failed + records.iter().filter(|record| record.status.failure.is_some()).count();
    let offers =
        records.iter().filter(|it| it.state() == quanty_api::State::Staged && it.status.origin != Origin::Local);
    let source_fails = ota::status::refresh_status(agent).is_some_and(|status| status.error.is_some());
    let settings_invalid = agent.check_settings().is_some();

    let mut registry = Registry::with_prefix("quanty");
    registry.register("build", "The version of quantyd", Info::new([("version", crate::VERSION)]));
    registry.register("changes", "Changes by state", changes);
    registry.register("failed_changes", "Changes whose last attempt failed", gauge(failed));
    registry.register("pending_offers", "Staged changes from the channel or the cluster", gauge(offers.count()));
    registry.register("holds", "Holds in force", gauge(holds.len()));
    let help = "Whether the last poll of the channel failed, or its offer needs an operator";
    registry.register("source_failing", help, gauge(source_fails.into()));
    registry.register("settings_invalid", "Whether the settings files are invalid", gauge(settings_invalid.into()));
    registry.register("failed_steps", "Steps that failed", agent.events.failed_steps.clone());
    registry.register("duration_seconds", "Time spent applying or rolling back", agent.events.durations.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}
