//! The process between quanty and each program that it runs. It makes sure that nothing outlives the call.
//!
//! It is quanty's own program under a hidden command. It adopts every orphan below it, and kills all its descendants
//! when the program exits, when it is told to stop, and when its parent dies, even by SIGKILL.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::{Pid, getpid, getppid},
};
use tokio::signal::unix::{SignalKind, signal};

pub const COMMAND: &str = "supervise";
/// With this exit status and this prefix on standard error, the program was not started.
pub const SPAWN_FAILED: u8 = 127;
pub const ERROR_PREFIX: &str = "quanty supervisor: ";

/// Does the supervisor's job if this process was started as `supervise PARENT_PID PROGRAM ARGUMENT…`.
pub fn run_if_requested() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next()? != COMMAND {
        return None;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(supervise(arguments.collect())));
    Some(match outcome {
        // As a shell reports a signal.
        Ok(status) => ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8),
        Err(error) => {
            eprintln!("{ERROR_PREFIX}{error:#}");
            ExitCode::from(SPAWN_FAILED)
        }
    })
}

async fn supervise(arguments: Vec<OsString>) -> Result<ExitStatus> {
    let [parent_pid, program, arguments @ ..] = &arguments[..] else { bail!("expected a pid and a program") };
    let mut terminate = signal(SignalKind::terminate())?;
    // The kernel sends this one if the parent dies while the process group is stopped.
    let mut hangup = signal(SignalKind::hangup())?;
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    ensure!(*parent_pid == *getppid().to_string(), "the parent process has exited");

    let child = tokio::process::Command::new(program).args(arguments).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.display()))?;
    let status = tokio::select! {
        status = child.wait() => status,
        _ = terminate.recv() => Ok(ExitStatus::from_raw(Signal::SIGTERM as i32)),
        _ = hangup.recv() => Ok(ExitStatus::from_raw(Signal::SIGHUP as i32)),
    };
    kill_descendants().context("cannot kill the remaining child processes")?;
    Ok(status?)
}

/// The children of a killed process become children of this one, and are killed in the next round.
fn kill_descendants() -> Result<()> {
    while waitpid(None, Some(WaitPidFlag::WNOHANG)) != Err(Errno::ECHILD) {
        let processes = procfs::process::all_processes()?.flatten().filter_map(|process| process.stat().ok());
        let children: Vec<Pid> =
            processes.filter(|stat| stat.ppid == getpid().as_raw()).map(|stat| Pid::from_raw(stat.pid)).collect();
        // A child keeps its pid until it is reaped here, so neither call can hit another process.
        children.iter().try_for_each(|child| kill(*child, Signal::SIGKILL))?;
        children.iter().try_for_each(|child| waitpid(*child, None).map(drop))?;
    }
    Ok(())
}
