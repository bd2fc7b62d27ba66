//! Takes a Rollout towards its end.

use quanty_api::{
    RolloutPhase as Phase, State, Strategy,
    fleet::{Action, Job, JobReport},
};

use super::{DEFERRED, Mood, Run};
use crate::rollouts::{
    hops::{self, Step},
    model::Member,
};

fn is_on(state: Option<State>) -> bool {
    matches!(state, Some(State::Applied | State::Committed))
}

impl<'a> Run<'a, '_> {
    /// None, for a Change that is no Kubernetes upgrade.
    pub(super) fn steps(&mut self) -> Result<Vec<Step>, String> {
        let Some(spec) = self.rollout.change.as_ref().ok().and_then(|(change, _)| change.kubernetes.as_ref()) else {
            return Ok(Vec::new());
        };
        let is_above = |it: &Member| it.node.version.as_ref().is_some_and(|version| *version > spec.version);
        if self.members.iter().all(|it| is_above(it) && it.reports(self.rollout).next().is_none()) {
            return Err(format!("every node is above {}; only an undo goes down", spec.version));
        }
        let lowest = |of_control_planes: bool| {
            let group = self.members.iter().filter(|it| it.node.is_control_plane == of_control_planes);
            group.filter_map(|it| it.node.version.as_ref()).min().map(|it| it.min(&spec.version))
        };
        let mut steps = hops::steps(spec, lowest(true), lowest(false))?;
        // A kubelet reports its new version before its hop has ended.
        let last = |of_control_planes| Step { of_control_planes, version: spec.version.clone(), is_last: true };
        steps.extend(steps.is_empty().then(|| last(false)));
        Ok(steps)
    }

    /// Those who have yet to take a step, or to make the change if it has none.
    fn lagging(&self, job: &Job, step: Option<&Step>) -> Vec<Member<'a>> {
        let minor = step.and_then(Step::minor);
        // An earlier try that worked counts.
        let is_made = |it: &JobReport| it.job.digest == job.digest && it.job.minor == minor && is_on(Some(it.state));
        let is_lagging = |member: &&Member<'a>| {
            let is_there = |step: &Step| member.node.version.as_ref().is_some_and(|it| step.is_reached_by(it));
            step.is_none_or(|step| step.of_control_planes == member.node.is_control_plane && !is_there(step))
                && !member.reports(self.rollout).any(is_made)
        };
        self.members.iter().filter(is_lagging).copied().collect()
    }

    pub(super) fn rehearse(&mut self, job: &Job, steps: &[Step]) -> Phase {
        self.status.plan = steps.iter().map(Step::to_string).collect();
        let (mut answered, mut is_over) = (0, true);
        for member in self.members.clone() {
            let step = steps.iter().find(|step| step.of_control_planes == member.node.is_control_plane);
            let job = Job { minor: step.and_then(Step::minor), ..job.clone() };
            let comes_later = !member.node.is_control_plane && steps.iter().any(|step| step.of_control_planes);
            match member.status().preflight.as_ref().filter(|it| it.job == job) {
                Some(preflight) if preflight.passed => answered += 1,
                Some(preflight) => {
                    self.note(Mood::Refused, member, format!("refuses: {}", preflight.findings.join("; ")))
                }
                None if !member.node.is_ready => self.note(Mood::Deferred, member, "is not ready"),
                None => {
                    is_over = false;
                    self.order(member, if comes_later { Action::PlanWithoutSkew } else { Action::Plan }, &job, 0);
                    self.note(Mood::Staging, member, "has not answered yet");
                }
            }
        }
        self.count(answered);
        if is_over { Phase::Planned } else { Phase::Progressing }
    }

    /// Notes the nodes that are under way or have gone wrong. Returns the phase in which that leaves the Rollout, if any.
    fn survey(&mut self, job: &Job) -> Option<Phase> {
        let mut halt = self.rollout.spec.paused.then_some(Phase::Paused);
        for member in self.members.clone() {
            for report in member.reports(self.rollout) {
                let (is_current, cause) = (report.job.digest == job.digest, report.failure.as_deref());
                match (report.state, cause) {
                    (State::Applying | State::RollingBack, _) => {
                        self.note(Mood::Changing, member, format!("is {}", report.state))
                    }
                    (State::Stuck, _) | (State::RolledBack, Some(_))
                        if report.state == State::Stuck || (is_current && report.job.retries == job.retries) =>
                    {
                        self.note(Mood::Failed, member, format!("is {}: {}", report.state, cause.unwrap_or_default()));
                        halt = Some(Phase::Failed);
                    }
                    (State::RolledBack, None) if is_current && !self.rollout.swaps_store() => {
                        self.note(Mood::RolledBack, member, "was rolled back on the node; retry it there, or skip it");
                        halt = halt.or((self.rollout.spec.strategy == Strategy::Auto).then_some(Phase::Stopped));
                    }
                    (State::RolledBack, None) if is_current && report.job.retries == job.retries => {
                        self.note(Mood::RolledBack, member, "is rolled back");
                        halt = halt.or(Some(Phase::Stopped));
                    }
                    _ => {}
                }
            }
            if member.is_soaking_for(job) {
                let why = member.health.and_then(|health| health.as_ref().err());
                self.note(Mood::Soaking, member, why.map_or("soaks".into(), |why| format!("is changed, but {why}")));
            }
        }
        halt
    }

    pub(super) fn has(&self, moods: &[Mood]) -> bool {
        self.notes.iter().any(|(mood, ..)| moods.contains(mood))
    }

    pub(super) fn advance(&mut self, job: &Job, steps: &[Step]) -> Phase {
        let halt = self.survey(job);
        let stages: Vec<Option<&Step>> = if steps.is_empty() { vec![None] } else { steps.iter().map(Some).collect() };
        let mut left: Vec<_> = stages.into_iter().map(|step| (step, self.lagging(job, step))).collect();
        left.retain(|(_, lagging)| !lagging.is_empty());
        self.status.plan = left.iter().filter_map(|(step, _)| step.map(Step::to_string)).collect();
        let unfinished =
            left.iter().flat_map(|(_, lagging)| lagging).chain(self.members.iter().filter(|it| it.is_soaking_for(job)));
        let unfinished: std::collections::BTreeSet<&str> = unfinished.map(|it| it.name).collect();
        self.count(self.members.len() - unfinished.len());

        let is_moving = self.has(&[Mood::Changing, Mood::Soaking]);
        match (halt, left.into_iter().next()) {
            (Some(phase), _) => {
                // An offer could otherwise still be taken.
                if self.rollout.spec.strategy == Strategy::Ota {
                    self.withdraw_offers();
                }
                return phase;
            }
            (None, Some((step, lagging))) => {
                self.take_step(&Job { minor: step.and_then(Step::minor), ..job.clone() }, step, lagging)
            }
            (None, None) if is_moving => {}
            (None, None) => return if self.rollout.spec.commit { self.commit() } else { Phase::Complete },
        }
        let is_stalled = self.has(&[Mood::Dark]) || !self.has(&[Mood::Changing, Mood::Soaking, Mood::Staging]);
        if is_stalled { Phase::Waiting } else { Phase::Progressing }
    }

    fn take_step(&mut self, job: &Job, step: Option<&Step>, mut lagging: Vec<Member<'a>>) {
        let rollout = self.rollout;
        let is_peer = |it: &Member| step.is_none_or(|step| step.of_control_planes == it.node.is_control_plane);
        let is_canary = |it: &Member| is_peer(it) && rollout.spec.canaries.iter().any(|name| name == it.name);
        let is_on_other_step =
            |it: &Member| !is_peer(it) || it.order().is_some_and(|order| order.job.minor != job.minor);
        let is_proved = self.members.iter().any(|it| is_peer(it) && is_on(it.state_of(job)) && !it.is_out());
        if self.members.iter().any(|it| it.is_out() && is_on_other_step(it)) {
            self.slots = 0;
        } else if !is_proved && !self.members.iter().any(is_canary) {
            self.slots = self.slots.min(usize::from(!self.members.iter().any(Member::is_out)));
        }
        let awaits_canaries =
            lagging.iter().any(is_canary) || self.members.iter().any(|it| is_canary(it) && it.is_out());

        let is_unwilling = |it: &Member<'a>| !rollout.swaps_store() && it.reports(rollout).any(|it| it.turns_down(job));
        lagging.retain(|it| !is_unwilling(it) && it.state_of(job).is_none_or(|state| state == State::Staged));
        let (due, later): (Vec<Member>, Vec<Member>) =
            lagging.into_iter().partition(|it| !awaits_canaries || is_canary(it));
        if rollout.spec.strategy == Strategy::Ota {
            return self.offer(job, due);
        }
        let can_go = |it: &Member| it.node.is_ready && it.status().waits_for.is_none();
        let has_workers_left = due.iter().any(|it| !it.node.is_control_plane && can_go(it) && it.refusal().is_none());
        // The other control planes hear the call of the first.
        let are_all_set =
            due.len() == self.members.len() && due.iter().all(|it| can_go(it) && it.state_of(job).is_some());
        for (index, member) in due.into_iter().enumerate() {
            let is_next = match rollout.swaps_store() {
                true => index == 0 && are_all_set,
                false => !member.node.is_control_plane || !has_workers_left || member.is_out(),
            };
            if is_next && member.state_of(job).is_some() {
                self.start(member, Action::Apply, job, Action::Stage);
            } else if self.stage(member, job) {
                self.is_available(member);
            }
        }
        later.into_iter().for_each(|member| _ = self.stage(member, job));
    }

    /// Returns whether the node has it staged.
    fn stage(&mut self, member: Member<'a>, job: &Job) -> bool {
        if !self.order(member, Action::Stage, job, 0) || member.refusal().is_some() {
            return false;
        }
        match member.state_of(job) {
            Some(_) => return true,
            None if !member.node.is_ready => self.note(Mood::Deferred, member, DEFERRED),
            None if member.status().version.is_empty() => {
                self.note(Mood::Waiting, member, "has not answered yet; does quanty run on it?")
            }
            None => self.note(Mood::Staging, member, "is staging"),
        }
        false
    }

    /// A node may take an offer at any time, so only one control plane has one.
    fn offer(&mut self, job: &Job, members: Vec<Member<'a>>) {
        let control_planes = members.iter().filter(|it| it.node.is_control_plane && !self.rollout.swaps_store());
        let first = control_planes.min_by_key(|it| it.state_of(job).is_none()).map(|it| it.name);
        for member in members {
            if member.node.is_control_plane
                && first.is_some_and(|first| first != member.name || self.is_blocked(member))
            {
                self.order(member, Action::Discard, job, 0);
            } else if self.stage(member, job) {
                self.note(Mood::Offered, member, "waits for `quantyctl upgrade` or POST /v1/upgrade");
            }
        }
    }
}
