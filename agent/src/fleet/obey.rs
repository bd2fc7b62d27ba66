//! Carries out the controller's order. It can touch only what it has staged itself.

use anyhow::{Context, Result, bail};
use quanty_api::{
    Change, KubernetesSpec, Origin, State,
    fleet::{Action, Job, Order, Preflight},
};
use reqwest::StatusCode;
use serde_json::json;

use super::{
    Assignment, Member, Spec,
    ledger::{Entry, Ledger},
    write,
};
use crate::{
    agent::Target,
    host::{download::Link, kube::rejection},
    inspect,
    ota::signature,
    releases::{ARCHITECTURE, Mirror},
    settings::Settings,
    stage::Offer,
};

/// The Change of a job, if this node trusts it. A hop is derived here, so one signature covers all of them.
async fn change_for(spec: &Spec, job: &Job) -> Result<Change> {
    let (change, source) =
        (Change::from_fields(spec.change.clone()).map_err(anyhow::Error::msg)?, Settings::of_node()?.source);
    if !source.trusted_keys.is_empty() {
        let verified = signature::verify(&source.trusted_keys, change.digest().as_bytes(), spec.signature.as_deref());
        verified.context("the Change is refused")?;
    }
    let Some((minor, whole)) =
        job.minor.zip(change.kubernetes.clone()).filter(|(minor, it)| *minor < it.version.minor())
    else {
        return Ok(change);
    };
    let version = match whole.via.iter().filter(|it| it.minor() == minor).max() {
        Some(version) => version.clone(),
        None => {
            let mirror = Mirror::new(Link(&source), &whole, inspect::kubelet().await?.distribution.name, ARCHITECTURE)?;
            mirror.newest(minor).await.with_context(|| format!("name a release of 1.{minor} in kubernetes.via"))?
        }
    };
    let name = format!("{:.40}-1.{minor}", change.name).parse().map_err(anyhow::Error::msg)?;
    Ok(Change { name, kubernetes: Some(KubernetesSpec { version, ..whole }), ..change })
}

impl Member<'_> {
    /// Returns whether nothing is left to do.
    pub(super) async fn obey(&mut self, assignment: &Assignment, is_gated: bool) -> Result<bool> {
        let Some(Order { action, job, turn }) = &assignment.spec.order else { return Ok(true) };
        let agent = self.agent;
        if matches!(action, Action::Plan | Action::PlanWithoutSkew) {
            let planned =
                async { agent.rehearse(&change_for(&assignment.spec, job).await?, *action == Action::Plan).await };
            let (passed, findings) = match planned.await {
                Ok(plan) if plan.apply.is_empty() => (true, vec!["the node already is as the Change asks".into()]),
                Ok(plan) => (true, [plan.interrupts, plan.irreversible].concat()),
                Err(error) => (false, vec![format!("{error:#}")]),
            };
            self.preflight = Some(Preflight { job: job.clone(), passed, findings });
            return Ok(true);
        }
        let mut ledger = Ledger::open(&agent.journal)?;
        if action.needs_change() && ledger.find(job).is_none() {
            // The controller may not have heard of it when it ordered another try.
            if !assignment.spec.change.contains_key("store") && ledger.reports()?.iter().any(|it| it.turns_down(job)) {
                return Ok(true);
            }
            let mut newer = self.assignment.clone();
            tokio::select! {
                entry = self.stage(&assignment.spec, job) => ledger.record(entry?)?,
                _ = newer.wait_for(|it| it.as_ref().map(Assignment::edition) != Some(assignment.edition())) => return Ok(false),
            }
        }
        let Some(entry) = ledger.find(job) else { return Ok(true) };
        let Some(status) = ledger.status(entry)? else { return Ok(true) };
        let target = Target { digest: Some(status.digest.clone()), ..Target::named(&status.name) };
        match (action, status.state) {
            (Action::Apply, State::Staged) => {
                if is_gated || !claim(assignment).await? {
                    return Ok(false);
                }
                ledger.record(Entry { job: job.clone(), turn: *turn, name: status.name, digest: status.digest })?;
                agent.upgrade(&target, false).await?;
            }
            (Action::Undo, state) if state.undoable() => {
                if (is_gated && state == State::Applied) || !claim(assignment).await? {
                    return Ok(false);
                }
                agent.rollback(&target, Default::default()).await?;
            }
            (Action::Discard, State::Staged) => {
                if ledger.count(&status.name) == 1 {
                    agent.discard(&target).await?;
                }
                ledger.forget(job)?;
            }
            (Action::Commit, State::Applied) => {
                let mut earlier = agent.changes(false)?.into_iter().take_while(|it| it.name != status.name);
                if let Some(local) = earlier.find(|it| it.commit_deletes_data && ledger.count(&it.name) == 0) {
                    bail!(
                        "this would also commit {}, which deletes a store's data; commit that on the node",
                        local.name
                    );
                }
                agent.commit(&target).await?;
            }
            _ => {}
        }
        Ok(true)
    }

    async fn stage(&self, spec: &Spec, job: &Job) -> Result<Entry> {
        let change = change_for(spec, job).await?;
        self.agent.reopen(&change.name).await?;
        let staged = self.agent.stage(Offer { change: &change, origin: Origin::Cluster, bundle: None }).await?;
        Ok(Entry { job: job.clone(), turn: 0, name: staged.name, digest: staged.digest })
    }
}

/// Returns whether the order still stands. From then on, the controller counts this node as busy.
async fn claim(assignment: &Assignment) -> Result<bool> {
    let metadata = json!({ "resourceVersion": assignment.metadata.resource_version });
    match write(assignment, json!({ "metadata": metadata, "status": { "busy": true } })).await {
        Err(error) if rejection(&error) == Some(StatusCode::CONFLICT) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
