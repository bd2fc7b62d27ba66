//! Turns each command into calls of the API, and sees them through when the daemon is lost.

use std::{io::IsTerminal, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::http::Method;
use futures_util::StreamExt;
use quanty_api::{ChangeStatus, Changes, Diagnosis, Hold, Name, Problem, SourceStatus, State, Status};
use serde::{Serialize, de::DeserializeOwned};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    arguments::{Command, Limit},
    client::{Call, Client},
    input::{self, Input},
    render::{self, Progress, print, warn},
    setup,
};
use crate::{agent::RollbackOptions, error::PartialFailure, host::systemd::Systemd, journal::Journal};

/// The API said no, or the change did not end as asked.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.detail)]
pub struct Answer(pub Problem);

/// The doctor has printed its findings.
#[derive(Debug, thiserror::Error)]
#[error("this node is unwell")]
pub struct Unwell;

const LEAVES_CORDON: &str = "this leaves the node cordoned";

pub struct Session {
    pub client: Client,
    pub json: bool,
    pub yes: bool,
}

impl Session {
    pub async fn run(mut self, command: Command) -> Result<()> {
        let get = |path: &str| Call::new(Method::GET, path);
        let change = match command {
            Command::Inspect => return self.query(get("/v1/node"), render::node).await,
            Command::Status => return self.query(get("/v1/status"), render::status).await,
            Command::History => return self.query(get("/v1/changes"), render::history).await,
            Command::Doctor => return self.doctor().await,
            Command::Install => return setup::install(setup::open_programs()?).await.map(|said| warn(&said)),
            Command::Uninstall { revert, .. } => return self.uninstall(revert).await,
            Command::Plan { file, show_secrets } => {
                let path = format!("/v1/plan?show_secrets={show_secrets}");
                let call = Call { body: input::read(&file)?.change().await?, ..Call::new(Method::POST, path) };
                return self.query(call, render::preview).await;
            }
            Command::Discard { name } => {
                let call = Call::new(Method::DELETE, format!("/v1/changes/{name}"));
                return self.query(call, render::format_discarded).await;
            }
            Command::Hold { name, length, reason } => {
                let body = serde_json::json!({ "for": length.map(|it| it.to_string()), "reason": reason }).to_string();
                let call = Call { body: body.into(), ..Call::new(Method::PUT, format!("/v1/holds/{name}")) };
                return self.query(call, |hold: &Hold| render::holds(std::slice::from_ref(hold))).await;
            }
            Command::Release { name } => {
                let call = Call::new(Method::DELETE, format!("/v1/holds/{name}"));
                return self.query(call, |left: &Vec<Hold>| render::holds(left)).await;
            }
            Command::Poll => {
                let say =
                    |source: &SourceStatus| format!("polling {}; `quantyctl status` shows the outcome\n", source.url);
                return self.query(Call::new(Method::POST, "/v1/poll"), say).await;
            }
            Command::Bundle(_) | Command::Sign { .. } | Command::FromPod { .. } | Command::ReadJournal { .. } => {
                bail!("this needs no daemon")
            }
            Command::Stage { file } => self.stage(&file).await?,
            Command::Apply { file, limit } => {
                let staged = self.stage(&file).await?;
                self.show_upgrade_diffs(&staged).await?;
                self.start("upgrade", staged.name, Some(staged.digest), limit).await?
            }
            Command::Upgrade { name: Some(name), limit } => self.start("upgrade", name, None, limit).await?,
            Command::Upgrade { name: None, limit } => {
                let status: Status = self.call(get("/v1/status")).await?;
                self.start("upgrade", status.upgrade.change.context("nothing is staged")?, None, limit).await?
            }
            Command::Retry { name, limit } => self.start("retry", name, None, limit).await?,
            Command::Rollback { name, accept_data_loss, skip_damaged } => {
                self.rollback(name, RollbackOptions { accept_data_loss, skip_damaged }).await?
            }
            Command::Commit { name } => self.commit(name).await?,
        };
        self.show(&change, render::change);
        Ok(())
    }

    fn show<T: Serialize>(&self, value: &T, render: fn(&T) -> String) {
        print(&if self.json { render::json(value) } else { render(value) });
    }

    async fn query<T: Serialize + DeserializeOwned>(&mut self, call: Call, render: fn(&T) -> String) -> Result<()> {
        let value = self.call(call).await?;
        self.show(&value, render);
        Ok(())
    }

    /// Every call is safe to repeat, so one that the daemon died on goes to its successor, or runs here.
    async fn call<T: DeserializeOwned>(&mut self, call: Call) -> Result<T> {
        let answer = match self.client.call(call.clone()).await {
            Ok(answer) => answer,
            Err(_) => {
                self.client = Client::connect().await;
                let is_read_only = call.method == Method::GET;
                self.client.call(call).await.map_err(|error| match is_read_only {
                    true => error,
                    false => PartialFailure::wrap("the request may have taken effect; see `quantyctl status`", &error),
                })?
            }
        };
        answer.map_err(|problem| Answer(problem).into())
    }

    /// Makes a call while showing its progress. The outer error means that the daemon was lost.
    async fn follow(&self, call: Call) -> Result<Result<ChangeStatus, Problem>> {
        if let Client::InProcess(_) = self.client {
            warn("quantyd does not answer, so quantyctl does the work itself\n");
            // Once a signal has a handler, it no longer ends the process. So closing the terminal stops nothing.
            drop(signal(SignalKind::hangup())?);
        }
        let (mut events, mut progress) = (Box::pin(self.client.events().await?), Progress::default());
        let mut answer = Box::pin(self.client.call(call));
        let answer = loop {
            tokio::select! {
                biased;
                Some(event) = events.next() => progress.show(&event),
                answer = &mut answer => break answer,
            }
        };
        progress.finish();
        answer
    }

    async fn stage(&mut self, file: &Path) -> Result<ChangeStatus> {
        let call = match input::read(file)? {
            Input::Change(name, body) => Call { body, ..Call::new(Method::PUT, format!("/v1/changes/{name}")) },
            Input::Bundle(url) => {
                let body = serde_json::json!({ "url": url }).to_string().into();
                Call { body, ..Call::new(Method::POST, "/v1/bundles") }
            }
        };
        match self.follow(call.clone()).await {
            Ok(answer) => answer.map_err(|problem| Answer(problem).into()),
            Err(_) => self.call(call).await,
        }
    }

    /// The manifests of an upgrade are known only once it is staged, so an earlier `plan` could not show them.
    async fn show_upgrade_diffs(&mut self, staged: &ChangeStatus) -> Result<()> {
        if staged.state != State::Staged {
            return Ok(());
        }
        let change = Journal::system().dir(&staged.name).change()?;
        if change.kubernetes.is_some() {
            let call = Call { body: serde_json::to_vec(&change)?, ..Call::new(Method::POST, "/v1/plan") };
            warn(&render::format_diffs(&self.call(call).await?));
        }
        Ok(())
    }

    async fn start(&mut self, verb: &str, name: Name, digest: Option<String>, limit: Limit) -> Result<ChangeStatus> {
        let deadline = limit.deadline.map(|it| format!("&deadline={}ms", it.as_millis())).unwrap_or_default();
        let path = format!("/v1/changes/{name}");
        let mut answer =
            self.follow(Call { digest, ..Call::new(Method::POST, format!("{path}/{verb}?wait=true{deadline}")) }).await;
        // Asking again could start a second attempt. So after the daemon is lost, this only sees the first one end.
        while let Err(lost) = answer {
            self.reconnect(lost, Client::connect()).await?;
            answer = match self.follow(Call::new(Method::GET, format!("{path}?wait=true"))).await {
                Ok(Ok(change)) if change.state == State::Staged => {
                    bail!("{name} had not begun; try again")
                }
                Ok(Err(problem)) => {
                    bail!(PartialFailure(format!("the outcome of {name} is unknown: {}", problem.detail)))
                }
                Ok(Ok(change)) if !matches!(change.state, State::Applied | State::Committed) => {
                    Ok(Err(crate::server::Problem::outcome(change).0))
                }
                other => other,
            };
        }
        self.conclude(answer?).await
    }

    async fn rollback(&mut self, name: Option<Name>, options: RollbackOptions) -> Result<ChangeStatus> {
        let RollbackOptions { accept_data_loss, skip_damaged } = options;
        let base = name.map_or("/v1".into(), |name| format!("/v1/changes/{name}"));
        let query = format!("wait=true&accept_data_loss={accept_data_loss}&skip_damaged={skip_damaged}");
        let call = Call::new(Method::POST, format!("{base}/rollback?{query}"));
        loop {
            match self.follow(call.clone()).await {
                Ok(answer) => return self.conclude(answer).await,
                Err(lost) => self.reconnect(lost, Client::connect_for_rollback()).await?,
            }
        }
    }

    async fn reconnect(&mut self, lost: anyhow::Error, connect: impl Future<Output = Client>) -> Result<()> {
        if let Client::InProcess(_) = self.client {
            return Err(PartialFailure::wrap("the outcome is unknown; see `quantyctl status`", &lost));
        }
        warn(&format!("{lost:#}\n"));
        self.client = connect.await;
        Ok(())
    }

    async fn conclude(&self, answer: Result<ChangeStatus, Problem>) -> Result<ChangeStatus> {
        let change = answer.as_ref().map_or_else(|problem| problem.change.as_deref(), Some);
        if matches!(self.client, Client::InProcess(_)) && change.is_some_and(|change| change.uncordon_pending) {
            wake_daemon().await;
        }
        answer.map_err(|problem| Answer(problem).into())
    }

    async fn commit(&mut self, name: Option<Name>) -> Result<ChangeStatus> {
        let Changes { mut changes } = self.call(Call::new(Method::GET, "/v1/changes?recent=true")).await?;
        let last =
            changes.iter().rfind(|it| matches!(it.state, State::Applied | State::Committed)).map(|it| it.name.clone());
        let name = name.or(last).context("no change is applied, so there is nothing to commit")?;
        changes.truncate(
            changes.iter().position(|it| it.name == name && it.state == State::Applied).map_or(0, |at| at + 1),
        );
        changes.retain(|change| change.state == State::Applied);
        if !changes.is_empty() {
            warn(&render::commit(&changes));
            let danger = if changes.iter().any(|change| change.commit_deletes_data) {
                Some("this deletes a store's data")
            } else {
                (changes.len() > 1).then_some("this also commits earlier changes")
            };
            self.confirm("Commit?", danger)?;
        }
        let digest = changes.pop().map(|change| change.digest);
        self.call(Call { digest, ..Call::new(Method::POST, format!("/v1/changes/{name}/commit")) }).await
    }

    async fn doctor(&mut self) -> Result<()> {
        let diagnosis: Diagnosis = self.call(Call::new(Method::GET, "/v1/doctor")).await?;
        self.show(&diagnosis, render::diagnosis);
        ensure!(diagnosis.findings.is_empty(), Unwell);
        Ok(())
    }

    pub async fn uninstall(&mut self, revert: bool) -> Result<()> {
        if let Some(damaged) = Journal::system().find_damaged_records()?.into_iter().find(|damaged| damaged.has_plan) {
            let (name, error) = (damaged.name, damaged.error);
            bail!("{error}; first run `quantyctl rollback {name} --skip-damaged` or `quantyctl discard {name}`");
        }
        let Changes { changes } = self.call(Call::new(Method::GET, "/v1/changes")).await?;
        let fate = |change: &ChangeStatus| match change.state {
            State::Committed => Some(format!("{} is committed, and stays\n", change.name)),
            state if state.undoable() && revert => Some(format!("{} is undone first\n", change.name)),
            State::Stuck => Some(format!("{} stays half undone, and so does any cordon\n", change.name)),
            state => state.undoable().then(|| format!("{} stays, and can no longer be rolled back\n", change.name)),
        };
        warn(&changes.iter().filter_map(fate).collect::<String>());
        let leaves_stuck = !revert && changes.iter().any(|change| change.state == State::Stuck);
        let danger = if leaves_stuck {
            Some("this leaves a change half undone")
        } else {
            changes.iter().any(|change| change.uncordon_pending).then_some(LEAVES_CORDON)
        };
        self.confirm("Uninstall quanty?", danger)?;

        let mut undone = Vec::new();
        let outcome = async {
            for change in changes.into_iter().rev().filter(|change| revert && change.state.undoable()) {
                self.rollback(Some(change.name.clone()), RollbackOptions::default()).await?;
                undone.push(change.name.to_string());
            }
            let Changes { changes } = self.call(Call::new(Method::GET, "/v1/changes")).await?;
            if changes.iter().any(|change| change.uncordon_pending) {
                ensure!(
                    self.yes || danger == Some(LEAVES_CORDON),
                    "{LEAVES_CORDON}; try again when the API server is back, or say so with --yes"
                );
                warn("the node stays cordoned; once the API server is back, run: kubectl uncordon NODE\n");
            }
            setup::remove().await.map(|said| warn(&said))
        };
        match outcome.await {
            // A stuck change has an exit status of its own.
            Err(error) if !undone.is_empty() && !is_stuck(&error) => Err(PartialFailure::wrap(
                &format!("quanty is still installed, after it rolled back {}", undone.join(", ")),
                &error,
            )),
            outcome => outcome,
        }
    }

    /// Without a terminal there is nobody to ask. That counts as yes, unless there is a danger.
    fn confirm(&self, question: &str, danger: Option<&str>) -> Result<()> {
        if self.yes || !std::io::stdin().is_terminal() {
            return danger.filter(|_| !self.yes).map_or(Ok(()), |danger| bail!("{danger}; say so with --yes"));
        }
        warn(&format!("{question} [y/N] "));
        match std::io::stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => bail!("nothing was changed"),
        }
    }
}

fn is_stuck(error: &anyhow::Error) -> bool {
    let change = error.downcast_ref().and_then(|Answer(problem)| problem.change.as_ref());
    change.is_some_and(|change| change.state == State::Stuck)
}

/// Only the daemon stays around to lift the cordon.
async fn wake_daemon() {
    let start = async { Systemd::connect().await?.start("quanty.service", Duration::from_secs(5)).await };
    if let Err(error) = start.await {
        warn(&format!("{error:#}; the cordon stays until it does\n"));
    }
}
