//! Carries a plan forwards or backwards, and keeps the journal ahead of the node.

mod report;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use quanty_api::{EventKind, Failure, State};
use tokio_util::sync::CancellationToken;
use tracing::warn;

pub use self::report::Report;
use crate::{
    error::output_of,
    host::{disk, within},
    journal::{
        ChangeDir, Journal, Lock, Record, saved,
        steps::{self, Entry, StepLog},
    },
    plan::{Mark, Plan, Role, Step, Task},
    store::snapshot,
};

/// How long an undo waits for images that it can do without.
const IMAGE_LIMIT: Duration = Duration::from_secs(300);

/// How long a recovery keeps asking whether the point of no return was passed, before the change counts as stuck.
const DIRECTION_TIMEOUT: Duration = if cfg!(test) { Duration::from_millis(100) } else { Duration::from_secs(60) };

/// Does the steps. The real one is in [`crate::run`]; tests put faults here.
pub trait Runner {
    async fn run(&self, step: &Step, report: &Report) -> Result<()>;
    /// Whether the plan's point of no return was passed. It may take other nodes to tell.
    async fn is_past_return(&self, report: &Report) -> Result<bool>;
    /// The last log lines of the units behind a step that failed.
    async fn logs(&self, step: &Step) -> Vec<String>;
}

/// An apply that has not ended by then is undone.
#[derive(Clone, Copy)]
pub struct Deadline {
    set_at: Instant,
    length: Duration,
}

impl Deadline {
    pub fn after(length: Duration) -> Self {
        Self { set_at: Instant::now(), length }
    }

    async fn passing(deadline: Option<Self>) -> anyhow::Error {
        let Some(Self { set_at, length }) = deadline else { return std::future::pending().await };
        tokio::time::sleep(length.saturating_sub(set_at.elapsed())).await;
        anyhow!("the deadline of {} has passed", humantime::format_duration(length))
    }
}

pub struct Operation {
    pub deadline: Option<Deadline>,
    dir: ChangeDir,
    record: Record,
    /// False while the record on the disk lags behind this one.
    is_saved: bool,
    pub plan: Plan,
    journal: Journal,
    /// Open while it applies.
    log: Option<StepLog>,
    report: Report,
    /// Last, so that it is released only after sled has closed.
    lock: Lock,
}

impl Operation {
    /// Makes a plan undoable, and then declares it begun. Until that last write, the node counts as untouched.
    pub fn begin(
        journal: &Journal,
        lock: Lock,
        mut record: Record,
        attempt: u64,
        plan: Plan,
        report: Report,
    ) -> Result<Self> {
        let dir = journal.dir(record.name());
        dir.prepare(&plan)?;
        let log = Some(StepLog::create(journal, &lock, attempt)?);
        record.attempt(attempt);
        let mut operation =
            Self { deadline: None, dir, record, is_saved: true, plan, journal: journal.clone(), log, report, lock };
        operation.enter(State::Applying)?;
        Ok(operation)
    }

    /// Takes up a change that was attempted before.
    pub fn open(journal: &Journal, lock: Lock, record: Record, mut plan: Plan, report: Report) -> Self {
        if !record.has_checksums() {
            plan.migrate_undo();
        }
        let dir = journal.dir(record.name());
        // Whoever wrote the record may have died before syncing it.
        Self { deadline: None, plan, dir, record, is_saved: false, journal: journal.clone(), log: None, report, lock }
    }

    pub fn name(&self) -> &quanty_api::Name {
        self.record.name()
    }

    pub fn into_lock(self) -> Lock {
        self.lock
    }

    fn enter(&mut self, state: State) -> Result<()> {
        self.record.enter(state);
        self.save()?;
        (self.report.send)(EventKind::State { state });
        Ok(())
    }

    pub fn status(&self) -> &quanty_api::ChangeStatus {
        &self.record.status
    }

    pub fn save(&mut self) -> Result<()> {
        self.record.status.notes.append(self.report.notes.get_mut());
        let saved = self.dir.save_record(&self.record);
        self.is_saved = saved.is_ok();
        saved
    }

    /// Applies the plan, and undoes it if a step fails, the deadline passes or `cancel` fires.
    pub async fn apply(&mut self, runner: &impl Runner, cancel: &CancellationToken) -> Result<()> {
        self.apply_from(Mark(0), runner, cancel).await
    }

    /// After a crash, goes back before the point of no return, and forwards after it.
    pub async fn recover(&mut self, runner: &impl Runner, cancel: &CancellationToken) -> Result<()> {
        let Some(point) = self.plan.point_of_no_return.filter(|_| self.record.state() == State::Applying) else {
            return self.undo(runner).await;
        };
        match self.is_past_return(runner).await {
            Ok(true) => {
                let log = StepLog::create(&self.journal, &self.lock, self.record.order());
                self.log = log.inspect_err(|error| warn!("{error:#}; going on with the plan alone")).ok();
                self.apply_from(point, runner, cancel).await
            }
            Ok(false) => self.undo(runner).await,
            // A guess could start a reverse cutover on one control plane while the others go forward.
            Err(error) => {
                self.record.status.left = vec![failure("determine which store is in use".into(), &error)];
                self.enter(State::Stuck)
            }
        }
    }

    /// Retries errors. A single attempt has no timeout, since it may wait for the other control planes.
    async fn is_past_return(&self, runner: &impl Runner) -> Result<bool> {
        let started = Instant::now();
        loop {
            match runner.is_past_return(&self.report).await {
                Err(error) if started.elapsed() < DIRECTION_TIMEOUT => {
                    warn!("cannot determine which store is in use: {error:#}; retrying");
                    tokio::time::sleep(DIRECTION_TIMEOUT / 30).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn apply_from(&mut self, Mark(first): Mark, runner: &impl Runner, cancel: &CancellationToken) -> Result<()> {
        let tasks = self.plan.apply.clone();
        for (position, task) in tasks.iter().enumerate().skip(first) {
            self.record.reached = Some(Mark(position));
            let outcome = tokio::select! {
                biased;
                () = cancel.cancelled() => None,
                late = Deadline::passing(self.deadline) => {
                    self.record.status.failure = Some(failure(task.step.to_string(), &late));
                    None
                }
                outcome = self.attempt(runner, Mark(position), &tasks) => Some(outcome),
            };
            match outcome.map(|outcome| outcome.or_else(|failure| self.excuse(task, failure))) {
                Some(Ok(())) => {}
                stopped => {
                    let status = &mut self.record.status;
                    status.failure = stopped.and_then(Result::err).or(status.failure.take());
                    return self.undo(runner).await;
                }
            }
        }
        if let Err(error) = self.note_what_was_written().and_then(|()| self.become_applied()) {
            // Recovery would undo a change whose success is not on the disk, so the sooner the better.
            self.record.status.history.pop_if(|last| last.state == State::Applied);
            self.record.status.failure = Some(failure("record the outcome".into(), &error));
            return self.undo(runner).await;
        }
        Ok(())
    }

    /// Lets an undo, and the doctor, tell quanty's version of a file from someone else's.
    fn note_what_was_written(&self) -> Result<()> {
        let paths = self.plan.apply.iter().flat_map(|task| task.step.owns());
        // Nothing is known of a file that is only partly quanty's, whatever an earlier change wrote to it.
        let shared = self.plan.apply.iter().flat_map(|task| task.step.edits()).map(|path| Ok((path.clone(), None)));
        let owned = paths.map(|path| Ok((path.clone(), disk::checksum_regular_file(path)?)));
        saved::save_written(&self.dir, &shared.chain(owned).collect::<Result<_>>()?)
    }

    fn become_applied(&mut self) -> Result<()> {
        self.report.notes.get_mut().extend(self.plan.notes.iter().cloned());
        self.record.status.commit_deletes.clone_from(&self.plan.commit_deletes);
        self.record.status.commit_deletes_data = self.plan.commit_deletes_data;
        self.enter(State::Applied)
    }

    /// Whether an undo that could not cross back over the point of no return has left a finished change as it was.
    async fn is_still_applied(&self, runner: &impl Runner) -> bool {
        let mut states = self.record.status.history.iter().rev().map(|transition| transition.state);
        self.plan.point_of_no_return.is_some()
            && states.find(|state| !matches!(state, State::RollingBack | State::Stuck)) == Some(State::Applied)
            && runner.is_past_return(&self.report).await.unwrap_or_else(|error| {
                warn!("cannot determine which store is in use: {error:#}");
                false
            })
    }

    /// Lets a failure pass if the task's role allows that.
    fn excuse(&mut self, task: &Task, failure: Failure) -> Result<(), Failure> {
        match task.role {
            Role::Optional => self.report.note(format!("did not {}: {}", failure.step, failure.message)),
            Role::Deferrable => {
                self.record.status.uncordon_pending = true;
                self.record.status.pending_error = Some(format!("could not {}: {}", failure.step, failure.message));
            }
            Role::Required | Role::Prerequisite | Role::Cleanup => return Err(failure),
        }
        Ok(())
    }

    /// Declares the undo begun, so that it is finished whatever becomes of this process.
    pub fn begin_undo(&mut self) {
        self.log = None;
        if self.record.state() == State::RollingBack {
            return;
        }
        if let Err(error) = self.dir.release_reserve() {
            warn!("{error:#}");
        }
        if self.record.reached.is_none() && self.record.state() == State::Applying {
            self.record.reached = steps::reached(&self.journal, &self.lock, self.record.order());
            let step = self.record.reached.and_then(|Mark(position)| self.plan.apply.get(position));
            let step = step.map_or("apply the change".into(), |task| task.step.to_string());
            self.record.status.failure = Some(failure(step, &anyhow!("quanty was stopped, or the node lost power")));
        }
        let status = &mut self.record.status;
        (status.left, status.notes, status.commit_deletes) = Default::default();
        (status.uncordon_pending, status.commit_deletes_data) = (false, false);
        status.pending_error = None;
        self.report.notes.get_mut().clear();
        // A node on a failing disk needs its undo all the more.
        if let Err(error) = self.enter(State::RollingBack) {
            warn!("{error:#}; undoing all the same");
        }
    }

    fn undo_tasks(&self) -> Vec<Task> {
        self.plan.select_undo_tasks(self.record.reached)
    }

    pub async fn undo(&mut self, runner: &impl Runner) -> Result<()> {
        self.begin_undo();
        let mut tasks = self.undo_tasks();
        let hook_index = tasks.iter().position(|task| matches!(task.step, Step::Hook { .. })).unwrap_or(tasks.len());
        let mut left = Vec::new();
        let mut end_state = State::RolledBack;
        for (index, task) in tasks[..hook_index].iter().enumerate() {
            if end_state == State::Stuck && matches!(task.role, Role::Deferrable | Role::Cleanup) {
                continue;
            }
            if !self.is_saved {
                // Until this works, a crash would leave a record that knows of no undo.
                self.save().unwrap_or_else(|error| warn!("{error:#}"));
            }
            let outcome = self.attempt(runner, Mark(index), &tasks).await;
            if let Err(failure) = outcome.or_else(|failure| self.excuse(task, failure)) {
                left.push(failure);
                end_state = State::Stuck;
                if task.role == Role::Prerequisite {
                    if self.is_still_applied(runner).await {
                        end_state = State::Applied;
                    }
                    break;
                }
            }
        }
        // The hook ends every undo, and is told the state in which the change really ends.
        for index in hook_index..tasks.len() {
            if let Step::Hook { state, .. } = &mut tasks[index].step {
                *state = end_state;
            }
            let outcome = self.attempt(runner, Mark(index), &tasks).await;
            left.extend(outcome.or_else(|failure| self.excuse(&tasks[index], failure)).err());
        }
        self.note_served_hop();
        self.record.status.left = left;
        if end_state == State::Applied { self.become_applied() } else { self.enter(end_state) }
    }

    /// An upgrade that failed after its API server had started is undone on the store that this server wrote to.
    fn note_served_hop(&self) {
        let Some((hop, snapshot)) = self.plan.hop.as_ref().zip(snapshot::find_file(&self.dir)) else { return };
        let start = self.plan.apply.iter().position(|task| matches!(task.step, Step::ProveStaticPods(_)));
        let has_started = start.is_some_and(|start| self.record.reached.is_none_or(|reached| reached >= Mark(start)));
        if has_started && self.record.status.failure.is_some() {
            self.report.note(format!(
                "kube-apiserver {} may have written to the store before the undo; the snapshot from before it is {}",
                hop.to,
                snapshot.display()
            ));
        }
    }

    /// The part of an undo that can be done before any service is up. Returns whether it ran any step.
    pub async fn restore_files(&mut self, runner: &impl Runner) -> bool {
        if self.plan.point_of_no_return.is_some() {
            return false;
        }
        self.begin_undo();
        let mut tasks = self.undo_tasks();
        tasks.retain(|task| task.role == Role::Required && task.step.restores_file());
        for task in &tasks {
            // The whole undo follows, and reports what fails.
            if let Err(error) = runner.run(&task.step, &self.report).await {
                warn!("cannot {}: {error:#}", task.step);
            }
        }
        if let Err(error) = self.save() {
            warn!("{error:#}");
        }
        !tasks.is_empty()
    }

    /// Repeats what had to wait for the API server.
    pub async fn catch_up(&mut self, runner: &impl Runner) -> Result<()> {
        let is_undone = matches!(self.record.state(), State::RolledBack | State::Stuck);
        let tasks = if is_undone { self.undo_tasks() } else { self.plan.apply.clone() };
        for task in tasks.iter().filter(|task| task.role == Role::Deferrable) {
            self.run_pending_step(runner, &task.step).await?;
        }
        self.record.status.uncordon_pending = false;
        self.record.status.pending_error = None;
        self.save()
    }

    /// Runs a step that the daemon retries until it succeeds. Its error goes into the status.
    async fn run_pending_step(&mut self, runner: &impl Runner, step: &Step) -> Result<()> {
        let Err(error) = runner.run(step, &self.report).await else { return Ok(()) };
        let message = format!("could not {step}: {error:#}");
        if self.record.status.pending_error.as_ref() != Some(&message) {
            warn!("{}: {message}", self.name());
            self.record.status.pending_error = Some(message.clone());
            self.save()?;
        }
        Err(anyhow!(message))
    }

    /// The record comes first: a change must never look undoable once part of its rollback data is gone.
    ///
    /// A step that fails ends the call, since later steps may remove what it would have stopped. The next call resumes there.
    pub async fn commit(&mut self, runner: &impl Runner) -> Result<()> {
        if self.record.state() != State::Committed {
            (self.record.status.commit_deletes, self.record.status.commit_deletes_data) = Default::default();
            self.record.status.cleanup_pending = true;
            self.enter(State::Committed)?;
        }
        for step in self.plan.commit.clone().iter().skip(self.record.committed_step_count) {
            self.run_pending_step(runner, step).await?;
            self.record.committed_step_count += 1;
            self.save()?;
        }
        // These checksums serve only `doctor` from here on, so their damage must not block the commit.
        let mut written = saved::written(&self.dir).unwrap_or_else(|error| {
            self.report.note(format!("{error:#}; `doctor` cannot detect later edits to this change's files"));
            saved::Written::new()
        });
        written.extend(self.plan.commit.iter().filter_map(|step| Some((step.removes()?.clone(), None))));
        saved::save_written(&self.dir, &written)?;
        self.record.status.cleanup_pending = false;
        self.record.status.pending_error = None;
        self.save()?;
        self.dir.forget()
    }

    async fn attempt(&self, runner: &impl Runner, at: Mark, tasks: &[Task]) -> Result<(), Failure> {
        let (task, began) = (&tasks[at.0], Instant::now());
        let step = task.step.to_string();
        (self.report.send)(EventKind::StepStarted { step: step.clone(), number: at.0 + 1, of: tasks.len() });
        let record = |entry| self.log.as_ref().map_or(Ok(()), |log| log.record(at, entry));
        let is_nicety =
            self.record.state() == State::RollingBack && task.role == Role::Optional && task.step.moves_images();
        let run = async {
            // An apply must not get ahead of its journal.
            record(Entry::Intent)?;
            report::pause_if_asked(&step);
            within(if is_nicety { IMAGE_LIMIT } else { Duration::MAX }, runner.run(&task.step, &self.report)).await
        };
        let outcome = run.await;
        let _ = record(if outcome.is_ok() { Entry::Done } else { Entry::Failed });
        let (millis, error) =
            (began.elapsed().as_millis() as u64, outcome.as_ref().err().map(|error| format!("{error:#}")));
        (self.report.send)(EventKind::StepFinished { step: step.clone(), millis, error });
        let Err(error) = outcome else { return Ok(()) };
        let mut failure = failure(step, &error);
        if failure.logs.is_empty() && !matches!(task.role, Role::Optional | Role::Deferrable) {
            failure.logs = runner.logs(&task.step).await;
        }
        Err(failure)
    }
}

fn failure(step: String, error: &anyhow::Error) -> Failure {
    Failure { step, message: format!("{error:#}"), logs: output_of(error) }
}

#[cfg(test)]
pub mod tests;
