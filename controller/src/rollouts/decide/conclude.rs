//! Undoes or commits a Rollout.

use quanty_api::{
    RolloutPhase as Phase, State,
    fleet::{Action, JobReport},
};

use super::{DEFERRED, Mood, Run};
use crate::rollouts::model::Member;

impl<'a> Run<'a, '_> {
    pub(super) fn withdraw_offers(&mut self) {
        for member in self.members.clone() {
            if let Some(report) = member.reports(self.rollout).find(|it| it.state == State::Staged) {
                self.order(member, Action::Discard, &report.job, 0);
            }
        }
    }

    pub(super) fn commit(&mut self) -> Phase {
        let mut left = 0;
        for member in self.members.clone() {
            let Some(report) = member.reports(self.rollout).rfind(|it| it.state == State::Applied) else { continue };
            left += 1;
            self.order(member, Action::Commit, &report.job, 0);
            self.note(Mood::Changing, member, "has yet to commit");
        }
        self.count(self.members.len() - left);
        if left == 0 { Phase::Committed } else { Phase::Committing }
    }

    pub(super) fn undo(&mut self) -> Phase {
        let newest =
            |member: &Member<'a>| Some((*member, member.reports(self.rollout).rfind(|it| it.state.undoable())?));
        let mut left: Vec<(Member, &JobReport)> = self.members.iter().filter_map(newest).collect();
        // Turns alone do not order the nodes that started by themselves.
        let rank = |(member, report): &(Member, &JobReport)| {
            let is_upgrade = self.rollout.change.as_ref().is_ok_and(|(change, _)| change.kubernetes.is_some());
            (report.job.minor.unwrap_or(u64::MAX), is_upgrade && !member.node.is_control_plane)
        };
        left.sort_by_key(|it| std::cmp::Reverse((rank(it), it.1.turn)));
        let current = left.iter().find(|(member, _)| member.node.is_ready).map(rank);
        let is_due: Vec<bool> = left.iter().map(|it| Some(rank(it)) >= current).collect();
        self.count(self.members.len() - left.len());

        let mut phase = Phase::Undoing;
        for (member, report) in &left {
            if let Some(cause) = report.failure.as_ref().filter(|_| !report.state.in_flight()) {
                self.note(
                    Mood::Failed,
                    *member,
                    format!("is {}: {cause}; mend that and roll it back there, or skip it", report.state),
                );
                phase = Phase::Failed;
            }
        }
        for (index, (member, report)) in left.iter().copied().enumerate() {
            let is_next =
                phase == Phase::Undoing && !self.rollout.spec.paused && (index == 0 || !self.rollout.swaps_store());
            if report.state.in_flight() {
                self.order(member, Action::Undo, &report.job, 0);
                self.note(Mood::Changing, member, format!("is {}", report.state));
            } else if is_next && !member.node.is_ready && !self.is_blocked(member) {
                // The change itself may be why it is not ready.
                self.order(member, Action::Undo, &report.job, 0);
                self.note(Mood::Deferred, member, DEFERRED);
            } else if is_next && is_due[index] {
                self.start(member, Action::Undo, &report.job, Action::Discard);
            } else {
                // It does nothing to an applied change, and keeps the node from an older Rollout's undo.
                self.order(member, Action::Discard, &report.job, 0);
            }
        }
        self.withdraw_offers();
        let is_open = left.is_empty() && self.note_the_rest();
        match phase {
            Phase::Undoing if left.is_empty() && !is_open => Phase::Undone,
            Phase::Undoing if self.rollout.spec.paused => Phase::Paused,
            Phase::Undoing if self.has(&[Mood::Refused]) => Phase::Stopped,
            phase => phase,
        }
    }

    /// Returns whether a node may still come to have the change.
    fn note_the_rest(&mut self) -> bool {
        let (rollout, mut is_open) = (self.rollout, false);
        for member in self.fleet.members.iter().copied().filter(|it| it.is_in(rollout)) {
            let has = |state: State| member.reports(rollout).any(|it| it.state == state);
            let has_turn = member.order().is_some_and(|it| it.job.rollout == rollout.uid && it.action.disturbs());
            if has(State::Committed) || has(State::Applied) {
                self.note(Mood::Waiting, member, "keeps the change, because it has committed it or is skipped");
            } else if !rollout.skips(member.name) && (has(State::Staged) || has_turn) {
                self.note(Mood::Deferred, member, "has yet to give up the change");
                is_open = true;
            }
        }
        is_open
    }
}
