//! Puts the site's hooks around a plan.

use std::time::Duration;

use quanty_api::{Check, State};

use super::{Mark, Need, Plan, Role, Step};
use crate::settings::Hooks;

const TIMEOUT: Duration = Duration::from_secs(300);

pub fn add(plan: &mut Plan, hooks: &Hooks) {
    if plan.apply.is_empty() {
        return;
    }
    let hook = |command: &Vec<String>, state| Step::Hook {
        hook: Check { command: command.clone(), timeout: hooks.timeout.unwrap_or(TIMEOUT) },
        state,
    };
    let first = Mark(plan.apply.iter().position(|task| task.step == Step::Cordon).unwrap_or(0));
    if let Some(command) = &hooks.before_drain {
        plan.insert_step(first, Role::Required, hook(command, State::Applying));
    }
    if let Some(command) = &hooks.after_proof {
        plan.then_as(Role::Optional, hook(command, State::Applied));
        // What the first hook paused must go on again, however the change ends.
        plan.undo(first, Role::Optional, hook(command, State::RolledBack));
    }
    let programs = hooks.before_drain.iter().chain(&hooks.after_proof).filter_map(|command| command.first());
    plan.needs.extend(programs.cloned().map(Need::Program));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{tests::one_of_each_kind, words};

    #[test]
    fn every_undo_step_still_follows_the_same_step() {
        let hooks = Hooks { before_drain: Some(words(&["a"])), after_proof: Some(words(&["b"])), timeout: None };
        let anchors = |plan: &Plan| -> Vec<_> {
            let marks = plan.point_of_no_return.into_iter().chain(plan.undo.iter().map(|task| task.after));
            marks.map(|Mark(at)| plan.apply[at].step.clone()).collect()
        };
        for bare in one_of_each_kind() {
            let mut plan = bare.clone();
            add(&mut plan, &hooks);
            assert_eq!(anchors(&plan)[..anchors(&bare).len()], anchors(&bare));
            let at = |wanted: fn(&Step) -> bool| plan.apply.iter().position(|task| wanted(&task.step));
            let after_hook = at(|step| matches!(step, Step::Hook { .. })).unwrap() + 1;
            assert_eq!(after_hook, at(|step| *step == Step::Cordon).unwrap_or(1));
        }
    }
}
