//! What each node is to do next. A pure function of what the cluster says, so a new leader just goes on.

mod conclude;
mod forward;

use std::collections::BTreeMap;

use quanty_api::{
    NodeNote, RolloutPhase as Phase, RolloutStatus, State,
    fleet::{Action, Job, JobReport, Order},
};

use super::model::{Member, Rollout};

const DEFERRED: &str = "is not ready, and catches up when it is";
const MOST_NOTES: usize = 20;

/// The order is that in which they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mood {
    Failed,
    RolledBack,
    Dark,
    Refused,
    Changing,
    Soaking,
    Staging,
    Waiting,
    Deferred,
    Offered,
}

#[derive(Default)]
pub struct Decisions<'a> {
    /// With the Rollout that has a use for the node, even if only later.
    pub orders: BTreeMap<&'a str, (Order, &'a str)>,
    /// By the Rollout's name. Conditions are left to the caller.
    pub statuses: BTreeMap<&'a str, RolloutStatus>,
}

struct Fleet<'a> {
    members: &'a [Member<'a>],
    decisions: Decisions<'a>,
    /// Those that are changing or down.
    control_planes_out: Vec<&'a str>,
    last_turn: u64,
}

/// One Rollout's part of a pass.
struct Run<'a, 'f> {
    fleet: &'f mut Fleet<'a>,
    rollout: &'a Rollout,
    members: Vec<Member<'a>>,
    /// How many more of them may start.
    slots: usize,
    has_dark_node: bool,
    notes: Vec<(Mood, &'a str, String)>,
    status: RolloutStatus,
}

pub fn decide<'a>(rollouts: &[&'a Rollout], members: &'a [Member<'a>]) -> Decisions<'a> {
    let turns =
        members.iter().flat_map(|it| it.status().reports.iter().map(|it| it.turn).chain(it.order().map(|it| it.turn)));
    let out = members.iter().filter(|it| it.node.is_control_plane && (it.is_out() || !it.node.is_ready));
    let mut fleet = Fleet {
        members,
        decisions: Decisions::default(),
        control_planes_out: out.map(|it| it.name).collect(),
        last_turn: turns.max().unwrap_or(0),
    };
    fleet.keep_turns(rollouts);
    // A node serves the first Rollout that wants it. Changes come off in the reverse of the order they went on in.
    let mut ranked = rollouts.to_vec();
    ranked.sort_by_key(|it| (&it.created, &it.name));
    let (undone, others): (Vec<_>, Vec<_>) = ranked.into_iter().partition(|it| it.spec.undo);
    let (rehearsed, others): (Vec<_>, Vec<_>) = others.into_iter().partition(|it| it.spec.dry_run);
    for rollout in rehearsed.into_iter().chain(undone.into_iter().rev()).chain(others) {
        if rollout.status.enrolled && !rollout.status.phase.is_final() {
            let status = Run::new(&mut fleet, rollout).finish();
            fleet.decisions.statuses.insert(&rollout.name, status);
        }
    }
    for member in members {
        let is_wanted = |uid: &str| {
            rollouts.iter().any(|it| it.uid == uid && !it.status.phase.is_final() && !it.skips(member.name))
        };
        let is_orphan = |it: &&JobReport| it.state == State::Staged && !is_wanted(&it.job.rollout);
        if let Some(report) = member.status().reports.iter().find(is_orphan) {
            let order = Order { action: Action::Discard, job: report.job.clone(), turn: 0 };
            fleet.decisions.orders.entry(member.name).or_insert((order, ""));
        }
    }
    fleet.decisions
}

impl<'a> Fleet<'a> {
    /// A node keeps its order while it works on it, and then until it has proved healthy.
    fn keep_turns(&mut self, rollouts: &[&'a Rollout]) {
        for member in self.members {
            let Some(order) = member.order().filter(|order| order.action.disturbs()) else { continue };
            let Some(rollout) = rollouts.iter().find(|it| it.uid == order.job.rollout) else { continue };
            let is_overruled = (rollout.spec.undo && order.action == Action::Apply) || rollout.skips(member.name);
            if !is_overruled && (member.status().busy || (member.is_soaking() && member.health != Some(&Ok(())))) {
                self.decisions.orders.insert(member.name, (order.clone(), &rollout.name));
            }
        }
    }
}

impl<'a, 'f> Run<'a, 'f> {
    fn new(fleet: &'f mut Fleet<'a>, rollout: &'a Rollout) -> Self {
        let mut members: Vec<Member> =
            fleet.members.iter().filter(|it| it.is_in(rollout) && !rollout.skips(it.name)).copied().collect();
        // A mistake shows on a worker before it can take the API server away.
        members.sort_by_key(|it| (!rollout.spec.canaries.iter().any(|name| name == it.name), it.node.is_control_plane));
        let budget = (rollout.spec.max_unavailable.hundredths_of(members.len()).unwrap_or(0) / 100).max(1);
        let is_ordered_out =
            |it: &Member| fleet.decisions.orders.get(it.name).is_some_and(|(order, _)| order.action.disturbs());
        let slots = budget.saturating_sub(members.iter().filter(|it| it.is_out() || is_ordered_out(it)).count());
        let status = RolloutStatus { observed_generation: rollout.generation, enrolled: true, ..Default::default() };
        Self { fleet, rollout, members, slots, has_dark_node: false, notes: Vec::new(), status }
    }

    fn finish(mut self) -> RolloutStatus {
        for member in self.members.clone().into_iter().filter(|it| it.status().busy && !it.node.is_ready) {
            self.note(Mood::Dark, member, "is not ready in the middle of a change; wait for it, or skip it");
            self.has_dark_node = true;
        }
        let outcome = match &self.rollout.change {
            _ if self.rollout.spec.undo && !self.rollout.spec.dry_run => Ok(self.undo()),
            Ok(_) if self.members.is_empty() => Err("it has no node; its selector is read only when it starts".into()),
            Ok((change, digest)) => {
                let (rollout, retries) = (self.rollout.uid.clone(), self.rollout.spec.retries);
                let job = Job { rollout, retries, name: change.name.clone(), digest: digest.clone(), minor: None };
                self.steps().map(|steps| {
                    if self.rollout.spec.dry_run { self.rehearse(&job, &steps) } else { self.advance(&job, &steps) }
                })
            }
            Err(why) => Err(why.clone()),
        };
        self.notes.sort();
        let more = match self.notes.len() {
            0 | 1 => String::new(),
            count => format!(" (and {} more)", count - 1),
        };
        let summary = self.notes.first().map(|(_, name, why)| format!("{name} {why}{more}")).unwrap_or_default();
        let (phase, message) = outcome.map_or_else(|why| (Phase::Invalid, why), |phase| (phase, summary));
        let show = |(mood, name, message): (Mood, &str, String)| NodeNote {
            name: name.into(),
            state: format!("{mood:?}"),
            message,
        };
        RolloutStatus {
            phase,
            message,
            nodes: self.notes.into_iter().take(MOST_NOTES).map(show).collect(),
            ..self.status
        }
    }

    fn note(&mut self, mood: Mood, member: Member<'a>, why: impl Into<String>) {
        self.notes.push((mood, member.name, why.into()));
    }

    fn count(&mut self, done: usize) {
        self.status.progress = format!("{done}/{}", self.members.len());
    }

    /// Returns whether the node is this Rollout's, and has no other order.
    fn order(&mut self, member: Member<'a>, action: Action, job: &Job, turn: u64) -> bool {
        if let Some((_, other)) = self.fleet.decisions.orders.get(member.name) {
            if *other != self.rollout.name {
                self.note(Mood::Waiting, member, format!("waits for the Rollout {other}"));
            }
            return false;
        }
        let order = Order { action, job: job.clone(), turn };
        if let Some(why) = member.refusal().filter(|_| member.order() == Some(&order)) {
            self.note(Mood::Refused, member, format!("refuses: {why}"));
        }
        self.fleet.decisions.orders.insert(member.name, (order, &self.rollout.name));
        true
    }

    /// Says why not, unless it is only not its turn.
    fn is_available(&mut self, member: Member<'a>) -> bool {
        match &member.status().waits_for {
            _ if !member.node.is_ready => self.note(Mood::Deferred, member, DEFERRED),
            Some(what) => self.note(Mood::Waiting, member, format!("waits for {what}")),
            None if member.status().busy
                && member.order().is_some_and(|it| it.job.rollout == self.rollout.uid && it.action.disturbs()) =>
            {
                self.note(Mood::Changing, member, "has its turn")
            }
            None if member.status().busy => self.note(Mood::Waiting, member, "is busy with another change"),
            None => return true,
        }
        false
    }

    /// Says so, if the node must wait for another control plane.
    fn is_blocked(&mut self, member: Member<'a>) -> bool {
        let other = self
            .fleet
            .control_planes_out
            .iter()
            .find(|it| member.node.is_control_plane && **it != member.name)
            .copied();
        other
            .inspect(|other| {
                self.note(Mood::Waiting, member, format!("waits for {other}, which is changing or not ready"))
            })
            .is_some()
    }

    /// Gives the node its turn if it has it already, or if a slot is free. Until it is busy, a turn can be taken back.
    fn start(&mut self, member: Member<'a>, action: Action, job: &Job, otherwise: Action) {
        let given = member.order().filter(|order| order.action == action && order.job == *job);
        let may_start = self.is_available(member)
            && !self.has_dark_node
            && (given.is_some() || (self.slots > 0 && !member.is_out()))
            && !self.is_blocked(member);
        let turn = given.map_or(self.fleet.last_turn + 1, |order| order.turn);
        if !may_start {
            self.order(member, otherwise, job, 0);
        } else if self.order(member, action, job, turn) {
            if member.refusal().is_none() {
                self.note(Mood::Changing, member, "has its turn");
            }
            if given.is_none() {
                (self.slots, self.fleet.last_turn) = (self.slots - 1, turn);
                self.fleet.control_planes_out.extend(member.node.is_control_plane.then_some(member.name));
            }
        }
    }
}

#[cfg(test)]
mod tests;
