//! What quantyctl prints. Results go to standard output, and progress to standard error.

use std::io::{IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use quanty_api::{
    ChangeStatus, Changes, Diagnosis, Event, EventKind, Failure, Finding, Hold, NodeInfo, Origin, Preview,
    SourceStatus, Standby, State, Status,
};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GREEN: Style = AnsiColor::Green.on_default();
const RED: Style = AnsiColor::Red.on_default();

/// Drops the colours where nobody sees them. A closed terminal is no reason to stop.
pub fn print(text: &str) {
    let _ = anstream::stdout().write_all(text.as_bytes());
}

pub fn warn(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

fn lines<T: std::fmt::Display>(prefix: &str, items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| format!("{prefix}{item}\n")).collect()
}

fn section(title: &str, body: String) -> String {
    if body.is_empty() { body } else { format!("\n{BOLD}{title}{BOLD:#}\n{body}") }
}

pub fn node(node: &NodeInfo) -> String {
    let (kubelet, runtime) = (&node.kubelet, &node.runtime);
    let role = if node.control_plane { "control plane" } else { "worker" };
    let running = if kubelet.running { "running" } else { "not running" };
    let described = [&runtime.name, &runtime.version, &runtime.unit, &runtime.oci_runtime].into_iter().flatten();
    let described = described.cloned().reduce(|all, part| format!("{all}, {part}")).unwrap_or("does not answer".into());
    let rows = [
        ("node", format!("{} ({} {role})", node.name, node.distribution)),
        ("kubelet", format!("{}, {}, {running}", kubelet.version, kubelet.unit)),
        ("cgroups", format!("v{}, {} driver", node.cgroup_version, kubelet.cgroup_driver)),
        ("runtime", described),
        ("socket", runtime.endpoint.clone()),
        ("store", node.store.endpoints.join(", ")),
        ("API server", if node.api_server_reachable { "reachable" } else { "unreachable" }.into()),
    ];
    lines("", rows.iter().filter(|(_, value)| !value.is_empty()).map(|(label, value)| format!("{label:<11} {value}")))
}

pub fn format_diffs(preview: &Preview) -> String {
    let coloured = |line: &str| match line.bytes().next() {
        _ if line.starts_with("--- ") || line.starts_with("+++ ") => format!("{BOLD}{line}{BOLD:#}"),
        Some(b'+') => format!("{GREEN}{line}{GREEN:#}"),
        Some(b'-') => format!("{RED}{line}{RED:#}"),
        _ => line.to_owned(),
    };
    let diffs: Vec<String> = preview.files.iter().map(|file| lines("", file.diff.lines().map(coloured))).collect();
    section("Files", diffs.join("\n"))
}

pub fn preview(preview: &Preview) -> String {
    if preview.steps.is_empty() {
        return format!("{}: the node already is as this Change asks\n", preview.name);
    }
    let numbered = |steps: &[String]| lines("", (1..).zip(steps).map(|(number, step)| format!("{number:>4}. {step}")));
    [
        format!("{}: preflight passed ({})\n", preview.name, preview.digest),
        format_diffs(preview),
        section("Steps", numbered(&preview.steps)),
        section("Undo", numbered(&preview.undo)),
        section("Interrupts", lines("  - ", &preview.interrupts)),
        section("Cannot be undone", lines("  - ", &preview.irreversible)),
        section("Notes", lines("  - ", &preview.notes)),
    ]
    .concat()
}

fn failure(label: &str, failure: &Failure) -> String {
    format!("  {RED}{label}{RED:#} {}: {}\n{}", failure.step, failure.message, lines("    | ", &failure.logs))
}

pub fn change(change: &ChangeStatus) -> String {
    let name = &change.name;
    let next = match change.state {
        State::Staged => format!("`quantyctl upgrade {name}` applies it"),
        State::Applied => format!("`quantyctl rollback {name}` undoes it, until `quantyctl commit {name}`"),
        State::RolledBack => format!("`quantyctl retry {name}` tries it again"),
        State::Stuck => "mend what is left, then run `quantyctl rollback` again; any cordon stays until then".into(),
        State::Applying | State::RollingBack | State::Committed => String::new(),
    };
    let pending = [
        change.uncordon_pending.then(|| "the cordon is lifted once the API server answers".to_owned()),
        change.cleanup_pending.then(|| "the cleanup is not complete, and quantyd retries it".to_owned()),
        change.pending_error.as_ref().map(|error| format!("last error: {error}")),
    ];
    [
        format!("{BOLD}{name}{BOLD:#} is {}\n", change.state),
        change.failure.iter().map(|it| failure("failed to", it)).collect(),
        change.left.iter().map(|it| failure("could not", it)).collect(),
        lines("  standby: ", change.standby.iter().map(standby)),
        lines("  note: ", change.notes.iter().chain(pending.iter().flatten())),
        lines("  ", Some(next).filter(|next| !next.is_empty())),
    ]
    .concat()
}

pub fn format_discarded(change: &ChangeStatus) -> String {
    let pending = change.uncordon_pending.then_some("it stays listed until its pending uncordon has succeeded");
    let is_damaged = change.state.undoable();
    let notes = change.notes.iter().filter(|_| is_damaged).map(String::as_str).chain(pending);
    format!("{} is discarded\n{}", change.name, lines("  note: ", notes))
}

fn standby(standby: &Standby) -> String {
    let path = if standby.keeps_revisions { "live" } else { "restart" };
    format!(
        "complete up to revision {}, {:.1} s ago; an undo takes the {path} path",
        standby.revision, standby.lag_seconds
    )
}

pub fn holds(holds: &[Hold]) -> String {
    if holds.is_empty() { "no hold is left\n".into() } else { lines("nothing starts because of ", holds) }
}

fn source(source: &SourceStatus) -> String {
    let state = match (&source.fetching, &source.error, &source.reached_at) {
        (Some(name), ..) => format!("fetching {name}"),
        (_, Some(error), _) => format!("{RED}{error}{RED:#}"),
        (_, _, Some(at)) => match source.offer.as_ref().zip(source.offer_state) {
            Some((_, State::Applied | State::Committed)) => format!("up to date at {at}"),
            Some((name, state)) => format!("reached at {at}; its offer {name} is {state}"),
            None => format!("reached at {at}"),
        },
        _ => "not reached yet".into(),
    };
    format!("channel {}: {state}", source.url)
}

pub fn status(status: &Status) -> String {
    let site = lines("nothing starts because of ", &status.holds) + &lines("", status.source.iter().map(source));
    let errors = status.damaged_records.iter().chain(&status.settings_error);
    let site = site + &lines("", errors.map(|error| format!("{RED}{error}{RED:#}")));
    if status.changes.is_empty() {
        return format!("no change is staged or applied\n{site}");
    }
    let running = status.progress.iter().filter_map(|event| match &event.kind {
        EventKind::StepStarted { step, number, of } => Some(format!("step {number} of {of}: {step}")),
        _ => None,
    });
    let is_next = |it: &&ChangeStatus| it.state == State::Staged && Some(&it.name) == status.upgrade.change.as_ref();
    let blockers = status.changes.iter().filter(is_next).flat_map(|next| {
        let causes = status.upgrade.blocked_by.iter().skip(status.holds.len());
        let offered = status.upgrade.waits_for.iter().filter(|_| next.origin != Origin::Local);
        let offered =
            offered.map(move |what| format!("{} comes from the {}, and waits for {what}", next.name, next.origin));
        offered.chain(causes.map(move |why| format!("{} cannot start now: {why}", next.name)))
    });
    status.changes.iter().map(change).collect::<String>() + &lines("", running.chain(blockers)) + &site
}

pub fn diagnosis(diagnosis: &Diagnosis) -> String {
    let describe = |Finding { problem, logs, implicated, next }: &Finding| {
        let cause =
            implicated.as_ref().map_or("no change is implicated".into(), |it| format!("the change {it} is implicated"));
        format!("{RED}{problem}{RED:#}\n{}  {cause}\n  next: {BOLD}{next}{BOLD:#}\n", lines("    | ", logs))
    };
    diagnosis.findings.iter().map(describe).reduce(|all, one| all + "\n" + &one).unwrap_or("this node is well\n".into())
}

pub fn history(history: &Changes) -> String {
    let width = history.changes.iter().map(|change| change.name.len()).max().unwrap_or(0).max("NAME".len());
    let row = |change: &ChangeStatus| {
        let since = change.history.last().map_or("", |transition| &transition.at);
        let cause =
            change.failure.as_ref().map(|it| format!("failed to {}: {}", it.step, it.message)).unwrap_or_default();
        format!("{:<width$}  {:<12}  {since}  {cause}", change.name, change.state.to_string()).trim_end().to_owned()
    };
    format!("{:<width$}  {:<12}  SINCE\n{}", "NAME", "STATE", lines("", history.changes.iter().map(row)))
}

pub fn commit(changes: &[ChangeStatus]) -> String {
    let describe = |change: &ChangeStatus| {
        let deleted =
            change.commit_deletes.iter().map(String::as_str).chain(["its downloads, and the saved copies of files"]);
        format!("After a commit, {} cannot be rolled back. It deletes:\n{}", change.name, lines("  - ", deleted))
    };
    changes.iter().map(describe).collect()
}

/// One line for each step. On a terminal, the line is there while the step runs.
#[derive(Default)]
pub struct Progress {
    running: String,
}

impl Progress {
    pub fn show(&mut self, event: &Event) {
        self.finish();
        match &event.kind {
            EventKind::State { state } if state.in_flight() => {
                warn(&format!("{BOLD}{}: {state}{BOLD:#}\n", event.change))
            }
            EventKind::State { .. } => self.running.clear(),
            EventKind::StepStarted { step, number, of } => self.running = format!("[{number:>2}/{of}] {step}"),
            EventKind::Progress { message } => warn(&format!("        {DIM}{message}{DIM:#}\n")),
            EventKind::StepFinished { millis, error, .. } => {
                let ending = match error {
                    None => format!(" {DIM}({:.1} s){DIM:#}", *millis as f64 / 1000.0),
                    Some(error) => format!(": {RED}{error}{RED:#}"),
                };
                warn(&format!("{}{ending}\n", std::mem::take(&mut self.running)));
            }
        }
        // With wrapping off, so that one erasure clears it.
        draw(&format!("\x1b[?7l{}\x1b[?7h", self.running));
    }

    pub fn finish(&self) {
        draw("\r\x1b[K");
    }
}

fn draw(control: &str) {
    let mut terminal = std::io::stderr();
    if terminal.is_terminal() {
        let _ = terminal.write_all(control.as_bytes());
    }
}
