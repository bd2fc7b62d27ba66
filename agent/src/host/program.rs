//! Runs other programs, always with a time limit and never through a shell.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use super::{pace, supervisor};
use crate::error::ProgramFailed;

/// Where programs are looked up, whatever the caller's own PATH is.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";
pub const LOG_LINES: usize = 15;
/// The program of the unit tests has no supervisor command.
const IS_SUPERVISED: bool = !cfg!(test);
const KEPT_BYTES: usize = 1 << 20;
const KEPT_LINE_CHARS: usize = 600;

pub fn find(name: &str) -> Option<PathBuf> {
    PATH.split(':').map(|dir| Path::new(dir).join(name)).find(|path| path.is_file())
}

pub struct Program {
    name: String,
    command: Command,
    input: Vec<u8>,
    fills: Option<PathBuf>,
}

pub struct Ending {
    pub failure: Option<String>,
    pub out: String,
    pub err: String,
}

/// Ends a program together with its children when its step is cancelled or times out.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            // On SIGTERM, the supervisor kills all its descendants. These calls fail only if the group is gone.
            let _ = killpg(leader, if IS_SUPERVISED { Signal::SIGTERM } else { Signal::SIGKILL });
            let _ = killpg(leader, Signal::SIGCONT);
        }
    }
}

impl Program {
    pub fn new(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let mut words = words.into_iter();
        let program = words.next().map(|word| word.as_ref().to_owned()).unwrap_or_default();
        let mut command = Command::new(if IS_SUPERVISED { OsStr::new("/proc/self/exe") } else { &program });
        if IS_SUPERVISED {
            command.arg(supervisor::COMMAND).arg(std::process::id().to_string()).arg(&program);
        }
        command.args(words).env_clear().env("PATH", PATH).env("HOME", "/root").current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { name: program.display().to_string(), command, input: Vec::new(), fills: None }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(self, input: Vec<u8>) -> Self {
        Self { input, ..self }
    }

    /// For one that writes much there.
    pub fn filling(self, directory: &Path) -> Self {
        Self { fills: Some(directory.into()), ..self }
    }

    /// Returns the standard output.
    pub async fn run(self, limit: Duration) -> Result<String> {
        let Ending { failure, out, err } = self.run_to_its_end(limit).await?;
        let output = || last_lines(&format!("{out}\n{err}"));
        failure.map(|message| ProgramFailed { message, output: output() }.into()).map_or(Ok(out), Err)
    }

    pub async fn run_to_its_end(mut self, limit: Duration) -> Result<Ending> {
        let name = &self.name;
        let mut child = self.command.spawn().with_context(|| format!("cannot run {name}"))?;
        let mut group = Group(child.id().map(|leader| Pid::from_raw(leader.cast_signed())));
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (mut out, mut err) = (VecDeque::new(), VecDeque::new());
        let outcome = {
            let feed = async {
                if let Some(mut stdin) = stdin {
                    // A program may end without reading its input.
                    let _ = stdin.write_all(&self.input).await;
                }
            };
            let mut pipes =
                std::pin::pin!(async { tokio::join!(feed, keep_end(stdout, &mut out), keep_end(stderr, &mut err)) });
            let paced = async {
                match group.0.zip(self.fills.as_deref()) {
                    Some((group, directory)) => pace::hold_to_disk(group, directory).await,
                    None => std::future::pending().await,
                }
            };
            let ended = async {
                tokio::select! {
                    _ = &mut pipes => child.wait().await,
                    status = child.wait() => {
                        // Something that it left running may hold the pipes open for good.
                        let _ = tokio::time::timeout(Duration::from_millis(200), pipes).await;
                        status
                    }
                }
            };
            tokio::select! {
                outcome = tokio::time::timeout(limit, ended) => outcome,
                never = paced => match never {},
            }
        };
        let [out, err] = [out, err].map(|bytes| String::from_utf8_lossy(&Vec::from(bytes)).into_owned());
        let failure = match outcome {
            Ok(status) => {
                group.0 = None;
                let status = status.with_context(|| format!("cannot wait for {name}"))?;
                if status.code() == Some(supervisor::SPAWN_FAILED.into())
                    && let Some(message) = err.strip_prefix(supervisor::ERROR_PREFIX)
                {
                    bail!("{}", message.trim_end());
                }
                (!status.success()).then(|| format!("{name} failed with {status}"))
            }
            Err(_) => Some(format!("{name} did not finish within {}", humantime::format_duration(limit))),
        };
        Ok(Ending { failure, out, err })
    }
}

async fn keep_end(pipe: Option<impl AsyncRead + Unpin>, kept: &mut VecDeque<u8>) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = vec![0; 16 << 10];
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        kept.extend(&buffer[..length]);
        kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
    }
}

pub fn last_lines(text: &str) -> Vec<String> {
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let printable = |line: &&str| line.chars().filter(|c| !c.is_control()).take(KEPT_LINE_CHARS).collect();
    lines[lines.len().saturating_sub(LOG_LINES)..].iter().map(printable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::output_of;

    const LIMIT: Duration = Duration::from_secs(20);

    #[tokio::test]
    async fn a_failure_carries_its_output_apart_from_its_message() {
        let error = Program::new(["sh", "-c", "seq 100; echo secret >&2; exit 3"]).run(LIMIT).await.unwrap_err();
        assert_eq!(error.to_string(), "sh failed with exit status: 3");
        assert_eq!(output_of(&error)[LOG_LINES - 2..], ["100", "secret"]);
    }

    #[tokio::test]
    async fn neither_endless_output_nor_a_background_child_holds_it_up() {
        let error = Program::new(["yes"]).run(Duration::from_millis(100)).await.unwrap_err();
        assert_eq!(error.to_string(), "yes did not finish within 100ms");
        let output = Program::new(["sh", "-c", "cat; sleep 4 &"]).input(b"in".into()).run(Duration::from_secs(3)).await;
        assert_eq!(output.unwrap(), "in");
    }
}
