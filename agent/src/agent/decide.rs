//! Which change a request means, and whether it may go ahead. Records come oldest first.

use quanty_api::{Name, State};

use crate::{engine::Deadline, error::Refusal, journal::Record};

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    Start(&'a Record),
    /// It is done or under way, so the caller only has to wait.
    Already(&'a Record),
}

/// What a request names: a change, or the obvious one, and the digest that its sender reviewed.
#[derive(Clone, Default)]
pub struct Target {
    pub name: Option<Name>,
    pub digest: Option<String>,
    /// Set when another control plane asks: then the request joins that call, and never makes one.
    pub round: Option<u32>,
    pub deadline: Option<Deadline>,
}

impl Target {
    pub fn named(name: &Name) -> Self {
        Self { name: Some(name.clone()), ..Self::default() }
    }

    fn find<'a>(&self, records: &'a [Record], obvious: Option<&'a Record>, none: &str) -> Result<&'a Record, Refusal> {
        let record = match &self.name {
            Some(name) => records.iter().find(|record| record.name() == name).ok_or_else(|| unknown(name))?,
            None => obvious.ok_or_else(|| Refusal::Conflict(none.into()))?,
        };
        match &self.digest {
            Some(digest) if *digest != record.status.digest => Err(Refusal::DigestMismatch(format!(
                "{} is now {}, not {digest}; review it again",
                record.name(),
                record.status.digest
            ))),
            _ => Ok(record),
        }
    }
}

pub fn unknown(name: &Name) -> Refusal {
    Refusal::NotFound(format!("there is no change named {name}; `quantyctl history` lists them"))
}

fn conflict<T>(why: String) -> Result<T, Refusal> {
    Err(Refusal::Conflict(why))
}

pub fn refuse_if_busy(records: &[Record]) -> Result<(), Refusal> {
    match records.iter().find(|record| record.state().in_flight()) {
        Some(busy) => {
            conflict(format!("{} is {}; wait for it, or run `quantyctl rollback`", busy.name(), busy.state()))
        }
        None => Ok(()),
    }
}

fn refuse_if_unsettled(records: &[Record]) -> Result<(), Refusal> {
    refuse_if_busy(records)?;
    match records.iter().find(|record| record.state() == State::Stuck) {
        Some(stuck) => {
            conflict(format!("{} is stuck; see `quantyctl status`, then run `quantyctl rollback`", stuck.name()))
        }
        None => Ok(()),
    }
}

/// A new attempt would replace the plan that holds the pending steps.
pub fn refuse_if_pending(record: &Record) -> Result<(), Refusal> {
    if !record.status.uncordon_pending {
        return Ok(());
    }
    let cause = record.status.pending_error.as_deref().unwrap_or("the API server has not answered yet");
    conflict(format!(
        "{} has a pending uncordon ({cause}); try again when the API server is back. A Change of another name can start now",
        record.name()
    ))
}

/// Whether a Change with this name and digest may be staged. Returns the record that it would replace or repeat.
pub fn stage<'a>(records: &'a [Record], name: &Name, digest: &str) -> Result<Option<&'a Record>, Refusal> {
    let existing = records.iter().find(|record| record.name() == name);
    if existing.is_some_and(|record| record.status.digest == digest) {
        return Ok(existing);
    }
    refuse_if_busy(records)?;
    existing.map_or(Ok(()), refuse_if_pending)?;
    match existing {
        Some(record) if !matches!(record.state(), State::Staged | State::RolledBack) => {
            conflict(format!("a different change named {name} is {}; give this one another name", record.state()))
        }
        _ => Ok(existing),
    }
}

/// Every change that is still open, and the last one attempted.
pub fn open(records: &[Record]) -> impl Iterator<Item = &Record> {
    let last = records.iter().rfind(|record| record.attempted.is_some());
    let is_open = |it: &Record| it.state() == State::Staged || it.state().undoable() || it.status.uncordon_pending;
    records.iter().filter(move |record| is_open(record) || Some(*record) == last)
}

pub fn staged_last(records: &[Record]) -> Option<&Record> {
    records.iter().max_by_key(|record| record.staged)
}

/// Without a name this means the change staged last, whatever its state, so that a repeat never starts another.
pub fn upgrade<'a>(records: &'a [Record], target: &Target, retry: bool) -> Result<Decision<'a>, Refusal> {
    let record = target.find(records, staged_last(records), "nothing is staged")?;
    let name = record.name();
    match record.state() {
        State::Applying | State::Applied | State::Committed => Ok(Decision::Already(record)),
        _ if record.is_discarded => conflict(format!(
            "{name} is discarded, and is removed once its uncordon is done; stage it again then, or give it another name"
        )),
        State::RolledBack if !retry => {
            conflict(format!("{name} was rolled back; `quantyctl retry {name}` tries it again"))
        }
        State::Staged if retry => conflict(format!("{name} has not been tried yet; run `quantyctl upgrade {name}`")),
        _ => refuse_if_unsettled(records).map(|()| Decision::Start(record)),
    }
}

/// Without a name this means the change attempted last, whatever its state, so that a repeat never undoes another.
///
/// Later changes must be undone first, except those in `independent`.
pub fn rollback<'a>(records: &'a [Record], target: &Target, independent: &[Name]) -> Result<Decision<'a>, Refusal> {
    let last = records.iter().rfind(|record| record.attempted.is_some());
    // An older change, named in a rollback that did not finish, comes before that.
    let unfinished = records.iter().find(|record| record.state().in_flight() || record.state() == State::Stuck);
    let record =
        target.find(records, unfinished.or(last), "no change has been attempted, so there is nothing to undo")?;
    let name = record.name();
    if target.name.is_none() && record.overtaken && record.state() == State::Applied {
        return conflict(format!(
            "the change attempted last is undone; `quantyctl rollback {name}` reaches the one before"
        ));
    }
    // An undo that has begun has passed this check.
    let has_begun = matches!(record.state(), State::RollingBack | State::Stuck);
    let is_newer = |other: &&Record| other.state().undoable() && other.order() > record.order();
    let newer = records.iter().filter(is_newer).rfind(|other| !has_begun && !independent.contains(other.name()));
    match (record.state(), newer) {
        (State::RolledBack, _) => Ok(Decision::Already(record)),
        (State::Staged, _) => conflict(format!("{name} was never applied; `quantyctl discard {name}` removes it")),
        (State::Committed, _) => conflict(format!("{name} is committed, and its way back is gone; apply a new change")),
        (_, Some(newer)) => {
            conflict(format!("changes roll back newest first; run `quantyctl rollback {}`", newer.name()))
        }
        (_, None) => Ok(Decision::Start(record)),
    }
}

/// A change, and all applied before it: their way back leads through it.
pub fn commit<'a>(records: &'a [Record], target: &Target) -> Result<(&'a Record, Vec<&'a Record>), Refusal> {
    let last = records.iter().rfind(|record| matches!(record.state(), State::Applied | State::Committed));
    let record = target.find(records, last, "no change is applied, so there is nothing to commit")?;
    refuse_if_unsettled(records)?;
    if !matches!(record.state(), State::Applied | State::Committed) {
        return conflict(format!("{} is {}; only an applied change can be committed", record.name(), record.state()));
    }
    let is_open = |it: &Record| it.state() == State::Applied || it.status.cleanup_pending;
    let open: Vec<_> = records.iter().filter(|it| is_open(it) && it.order() <= record.order()).collect();
    open.iter().copied().try_for_each(refuse_if_pending)?;
    Ok((record, open))
}

pub fn discard<'a>(records: &'a [Record], target: &Target) -> Result<&'a Record, Refusal> {
    let record = target.find(records, None, "name the change to discard")?;
    match record.state() {
        State::Staged | State::RolledBack => Ok(record),
        state => conflict(format!(
            "{} is {state} and still needed; only what is off the node can be discarded",
            record.name()
        )),
    }
}

#[cfg(test)]
mod tests {
    use State::*;
    use quanty_api::Change;

    use super::*;

    fn records(states: &[(&str, State)]) -> Vec<Record> {
        let record = |(number, (name, state)): (u64, &(&str, State))| {
            let change = Change::parse(format!("name = '{name}'\n[[check]]\ncommand = ['true']").as_bytes()).unwrap();
            let mut record = Record::new(&change, Default::default(), number * 2, Vec::new());
            record.attempted = (*state != Staged).then_some(number * 2 + 1);
            record.enter(*state);
            record
        };
        (1..).zip(states).map(record).collect()
    }

    fn named(name: &str) -> Target {
        Target { name: Some(name.parse().unwrap()), ..Target::default() }
    }

    fn rollback<'a>(records: &'a [Record], target: &Target) -> Result<Decision<'a>, Refusal> {
        super::rollback(records, target, &[])
    }

    fn said(decision: Result<Decision, Refusal>) -> String {
        match decision {
            Ok(Decision::Start(record)) => format!("start {}", record.name()),
            Ok(Decision::Already(record)) => format!("already {}", record.name()),
            Err(refusal) => refusal.to_string(),
        }
    }

    #[test]
    fn a_repeated_request_never_reaches_another_change() {
        let any = Target::default();
        assert_eq!(said(upgrade(&records(&[("a", Staged), ("b", Staged)]), &any, false)), "start b");
        assert_eq!(said(upgrade(&records(&[("a", Staged), ("b", Applied)]), &any, false)), "already b");
        assert_eq!(said(rollback(&records(&[("a", Applied), ("b", Applied), ("c", Staged)]), &any)), "start b");
        assert_eq!(said(rollback(&records(&[("a", Applied), ("b", RolledBack)]), &any)), "already b");
        assert_eq!(said(rollback(&records(&[("a", Applied), ("b", RolledBack)]), &named("a"))), "start a");
        assert_eq!(said(rollback(&records(&[("a", Stuck), ("b", RolledBack)]), &any)), "start a");
    }

    #[test]
    fn refusals_name_the_next_command() {
        let both = records(&[("a", Applied), ("b", Applied)]);
        assert!(said(rollback(&both, &named("a"))).contains("quantyctl rollback b"));
        assert!(said(upgrade(&records(&[("a", RolledBack)]), &named("a"), false)).contains("quantyctl retry a"));
        assert!(said(upgrade(&records(&[("a", Stuck), ("b", Staged)]), &named("b"), false)).contains("a is stuck"));
        assert!(
            said(upgrade(&records(&[("a", Applying), ("b", Staged)]), &named("b"), false)).contains("a is applying")
        );
        assert!(matches!(stage(&both, both[0].name(), "other"), Err(Refusal::Conflict(_))));
        let stale = Target { digest: Some("sha256:0".into()), ..named("a") };
        assert!(matches!(rollback(&both, &stale), Err(Refusal::DigestMismatch(_))));
    }

    #[test]
    fn a_discarded_change_cannot_start_again() {
        let mut all = records(&[("a", RolledBack)]);
        all[0].is_discarded = true;
        assert!(said(upgrade(&all, &named("a"), true)).contains("a is discarded"));
    }

    #[test]
    fn an_independent_later_change_does_not_have_to_be_undone_first() {
        let all = records(&[("store", Applied), ("certs", Applied), ("other", Applied)]);
        let decide = |independent: &[&str]| {
            let independent: Vec<Name> = independent.iter().map(|name| name.parse().unwrap()).collect();
            said(super::rollback(&all, &named("store"), &independent))
        };
        assert_eq!(decide(&["certs", "other"]), "start store");
        assert!(decide(&["other"]).contains("quantyctl rollback certs"));
        let stuck = records(&[("store", Stuck), ("certs", Applied)]);
        assert_eq!(said(rollback(&stuck, &Target::default())), "start store");
    }

    #[test]
    fn a_commit_takes_older_changes_with_it() {
        let all = records(&[("a", Applied), ("b", RolledBack), ("c", Applied), ("d", Applied)]);
        let (_, open) = commit(&all, &named("c")).unwrap();
        assert_eq!(open.iter().map(|record| record.name().to_string()).collect::<Vec<_>>(), ["a", "c"]);
    }
}
