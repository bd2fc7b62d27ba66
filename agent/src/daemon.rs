//! quantyd: the systemd service.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use listenfd::ListenFd;
use sd_notify::NotifyState;
use tokio::{
    net::{TcpListener, UnixListener},
    time::sleep,
};
use tracing::error;

use crate::{
    agent::{Agent, detach},
    fleet,
    host::disk,
    journal::{Journal, steps},
    logging, ota, pods,
    server::{self, Caller, listen},
    store,
};

const SETTLE_INTERVAL: Duration = Duration::from_secs(1);
const SETTLE_RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// Changes this Kubernetes node in place, and puts it back. systemd runs it; people use quantyctl.
#[derive(Parser)]
#[command(name = "quantyd", version)]
struct Arguments {
    #[command(subcommand)]
    job: Option<Job>,
}

#[derive(Subcommand)]
enum Job {
    /// Put back the files of a change that a power cut interrupted, and exit
    RestoreFiles,
    /// Copy the writes of a swapped store to its standby
    Follow { change: quanty_api::Name },
    /// Thaw the API server whenever a cutover has left it frozen for two seconds
    Thaw { change: quanty_api::Name },
    #[command(name = steps::READ_JOURNAL, hide = true)]
    ReadJournal { attempt: u64 },
}

/// For the manual page.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let job = Arguments::parse().job;
    // This edits the environment, so it comes before any thread.
    let sockets = ListenFd::from_env();
    logging::init_journald();
    let outcome = crate::async_runtime().map_err(Into::into).and_then(|runtime| {
        let agent = Agent::new(Journal::system());
        match job {
            Some(Job::RestoreFiles) => runtime.block_on(agent.restore_files()),
            Some(Job::Follow { change }) => runtime.block_on(store::standby::follow(&agent.journal, &change)),
            Some(Job::Thaw { change }) => store::thaw_when_forgotten(&agent.journal, &change),
            Some(Job::ReadJournal { attempt }) => steps::print_last_intent(attempt),
            None => runtime.block_on(serve(agent, sockets)),
        }
    });
    outcome.inspect_err(|error| eprintln!("quantyd: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// SIGTERM ends the daemon at once, like a crash. The next start undoes a change that was in flight.
async fn serve(agent: Agent, mut sockets: ListenFd) -> Result<()> {
    ensure!(sockets.len() > 0, "no socket came from systemd; run `systemctl start quanty.service`");
    if let Err(error) = server::create_token() {
        error!("{error:#}; the TCP port will admit nobody");
    }
    for index in 0..sockets.len() {
        if let Ok(Some(listener)) = sockets.take_unix_listener(index) {
            listener.set_nonblocking(true)?;
            let (listener, router) = (UnixListener::from_std(listener)?, server::router(agent.clone(), Caller::Root));
            tokio::spawn(listen::serve(listener, router));
        } else if let Some(listener) = sockets.take_tcp_listener(index).context("a socket is neither Unix nor TCP")? {
            listener.set_nonblocking(true)?;
            let (listener, router) =
                (TcpListener::from_std(listener)?, server::router(agent.clone(), Caller::Loopback));
            tokio::spawn(listen::serve(listener, router));
        }
    }
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            while sd_notify::notify(&[NotifyState::Watchdog]).is_ok() {
                sleep(limit / 3).await;
            }
        });
    }
    sd_notify::notify(&[NotifyState::Ready])?;
    if let Err(error) = disk::make_private_dir(&agent.journal.state_dir) {
        error!("{error:#}; the last valid settings cannot be saved");
    }
    // Both errors come up again in the loops below, which log them.
    let _ = (agent.reread_settings(), agent.reread_changes());
    in_background(&agent, async |agent| agent.listen_to_peers().await);
    in_background(&agent, async |agent| agent.keep_schedule().await);
    in_background(&agent, async |agent| ota::channel::follow(agent).await);
    in_background(&agent, async |agent| fleet::serve(agent).await);
    in_background(&agent, async |agent| {
        tokio::join!(ota::report::keep_posting(agent), pods::cache::keep(agent), serve_as_yurthub(agent));
    });

    // A reboot clears the mark, so the first round does not go by it.
    loop {
        let settling = agent.clone();
        if let Err(error) = detach(async move || settling.settle().await.and(settling.reread_changes())).await? {
            error!("{error:#}");
            sleep(SETTLE_RETRY_INTERVAL).await;
        }
        agent.journal.await_unsettled().await;
        sleep(SETTLE_INTERVAL).await;
    }
}

/// None of these ends by itself. A daemon that has lost one would look well, so it exits, and systemd starts it anew.
fn in_background(agent: &Agent, work: impl AsyncFnOnce(&Agent) + Send + 'static) {
    let agent = agent.clone();
    let task = detach(async move || work(&agent).await);
    tokio::spawn(async {
        error!("a background task has ended: {:?}", task.await);
        std::process::exit(1);
    });
}

/// The port is open only while the settings ask for it.
async fn serve_as_yurthub(agent: &Agent) {
    let mut settings = agent.live.settings.subscribe();
    loop {
        let address = settings.borrow_and_update().yurthub_listen;
        let serve = async {
            let Some(address) = address else { return std::future::pending().await };
            match TcpListener::bind(address).await {
                Ok(listener) => listen::serve(listener, server::router(agent.clone(), Caller::YurtHub)).await,
                Err(error) => error!("cannot listen on {address}: {error}; correct yurthub_listen"),
            }
            sleep(SETTLE_RETRY_INTERVAL).await;
        };
        tokio::select! {
            _ = settings.wait_for(|now| now.yurthub_listen != address) => {}
            () = serve => {}
        }
    }
}
