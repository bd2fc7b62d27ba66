//! quantyctl: the command line.

mod arguments;
mod client;
mod from_pod;
mod input;
mod render;
mod session;
mod setup;

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use axum::http::StatusCode;
use clap::Parser;
use quanty_api::State;

pub use self::arguments::command;
use self::{
    arguments::{Arguments, Command},
    client::Client,
    render::{print, warn},
    session::{Answer, Session, Unwell},
};
use crate::{
    agent::detach,
    error::PartialFailure,
    journal::steps,
    ota::{pack, signature},
};

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    PutBack = 1,
    Refused = 2,
    Stuck = 3,
    PartlyDone = 4,
}

pub fn main() -> ExitCode {
    let Arguments { command, json, yes } = Arguments::parse();
    let outcome = match command {
        Command::Bundle(options) => bundle(&options, json),
        Command::Sign { file, key } => sign(&file, &key),
        Command::ReadJournal { attempt } => steps::print_last_intent(attempt),
        Command::FromPod { leave } => from_pod::run(leave),
        command => crate::async_runtime().map_err(Into::into).and_then(|runtime| {
            ensure!(nix::unistd::geteuid().is_root(), "this takes root; run it with sudo");
            // On a thread of its own, so that a terminal that takes no output cannot stop an undo in this process.
            let session = async move || {
                let is_rollback = matches!(command, Command::Rollback { .. } | Command::Uninstall { revert: true, .. });
                let client = if is_rollback { Client::connect_for_rollback().await } else { Client::connect().await };
                Session { client, json, yes }.run(command).await
            };
            let outcome = runtime.block_on(async { detach(session).await? });
            runtime.shutdown_timeout(Duration::from_secs(1));
            outcome
        }),
    };
    ExitCode::from(outcome.map_or_else(|error| explain(error, json), |()| Exit::Done) as u8)
}

fn bundle(options: &pack::Options, json: bool) -> Result<()> {
    let say = |line: String| warn(&format!("{line}\n"));
    let path = crate::async_runtime()?.block_on(pack::pack(input::read_change(&options.file)?, options, &say))?;
    print(&if json { render::json(&serde_json::json!({ "path": path })) } else { format!("{}\n", path.display()) });
    Ok(())
}

fn sign(file: &Path, key: &Path) -> Result<()> {
    let digest = input::read_change(file)?.digest();
    signature::sign(&signature::open_secret_key(key)?, digest.as_bytes()).map(|text| print(&text))
}

fn explain(error: anyhow::Error, json: bool) -> Exit {
    if error.is::<Unwell>() {
        return Exit::PutBack;
    }
    let status = if error.is::<PartialFailure>() { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
    let describe = |error| crate::server::Problem::new(status, format!("{error:#}")).0;
    let problem = error.downcast().map_or_else(describe, |Answer(problem)| problem);
    if json {
        print(&render::json(&problem));
    }
    match &problem.change {
        Some(change) => warn(&render::change(change)),
        None => warn(&format!("quantyctl: {}\n", problem.detail)),
    }
    match problem.change.map(|change| change.state) {
        None if problem.status == StatusCode::INTERNAL_SERVER_ERROR => Exit::PartlyDone,
        None => Exit::Refused,
        Some(State::RolledBack | State::Applied) => Exit::PutBack,
        Some(_) => Exit::Stuck,
    }
}
