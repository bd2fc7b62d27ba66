mod formats;
mod matrix;
mod node;
pub mod power;

use std::{fs, path::PathBuf};

use self::{
    node::{Job, Node},
    power::Fault,
};
use super::*;
use crate::store::Act;

fn plan() -> Plan {
    let (mut plan, path) = (Plan::default(), PathBuf::from("/etc/site.d/new.conf"));
    let replace =
        |from: &str, to: &str| Step::ReplaceText { path: "/etc/site.toml".into(), from: from.into(), to: to.into() };
    let cordoned = plan.then(Step::Cordon);
    let written = plan.then(Step::WriteFile { path: path.clone(), content: "new".into(), mode: 0o644 });
    plan.then(replace("1", "2"));
    plan.undo(written, Role::Required, Step::RestoreFile { path });
    plan.undo(written, Role::Required, replace("2", "1"));
    plan.undo(cordoned, Role::Deferrable, Step::Uncordon);
    plan.undo(cordoned, Role::Cleanup, Step::EndUnit { unit: "new".into() });
    plan
}

/// A fault at the first moment of `job` that starts with these words.
fn at(job: Job, words: &str, fault: Fault) -> [(usize, Fault); 1] {
    let node = Node::new(|_| false);
    node.run(Job::Apply, Some(&plan()), &[]).unwrap();
    if job == Job::Rollback {
        node.run(job, None, &[]).unwrap();
    }
    [(power::arm(&[]).iter().position(|moment| moment.starts_with(words)).unwrap(), fault)]
}

#[test]
fn recovery_undoes_only_as_much_as_had_begun() {
    let (fault, node) = (at(Job::Apply, "after: cordon", Fault::Death), Node::new(|_| false));
    node.run(Job::Apply, Some(&plan()), &fault).unwrap_err();
    node.run(Job::Recover, None, &[]).unwrap();
    assert_eq!(node.ran.take(), ["uncordon the node", "stop new and all its processes"]);
    assert_eq!(node.record().status.failure.unwrap().step, "cordon the node");
}

#[test]
fn the_files_are_back_before_the_kubelet_starts() {
    let (fault, node) = (at(Job::Apply, "after: update", Fault::PowerCut), Node::new(|_| false));
    let before = node.files();
    node.run(Job::Apply, Some(&plan()), &fault).unwrap_err();
    node.reboot(&mut fastrand::Rng::with_seed(1));
    assert_eq!(node.files(), before);
}

#[test]
fn the_plan_alone_undoes_a_change_whose_journal_is_damaged() {
    let damages: [fn(PathBuf); 4] = [
        |dir| fs::remove_dir_all(dir).unwrap(),
        |dir| fs::write(dir.join("db"), [0xa5; 8192]).and(fs::write(dir.join("conf"), [0xa5; 64])).unwrap(),
        |dir| fs::write(dir.join("snap.0000000000000001.generating"), "").unwrap(),
        |dir| fs::File::options().write(true).open(dir.join("db")).and_then(|db| db.set_len(160)).unwrap(),
    ];
    for damage in damages {
        let (fault, node) = (at(Job::Apply, "after: update", Fault::Death), Node::new(|_| false));
        let before = node.world();
        node.run(Job::Apply, Some(&plan()), &fault).unwrap_err();
        damage(node.journal.state_dir.join("journal"));
        assert_eq!(node.run(Job::Recover, None, &[]), Ok(Some(State::RolledBack)));
        assert_eq!(node.world(), before);
    }
}

#[test]
fn a_stuck_undo_tries_the_rest_but_removes_nothing_and_keeps_the_cordon() {
    let (fault, node) = (at(Job::Rollback, "before: put back", Fault::Failure), Node::new(|_| false));
    node.run(Job::Apply, Some(&plan()), &[]).unwrap();
    assert_eq!(node.run(Job::Rollback, None, &fault), Ok(Some(State::Stuck)));
    assert_eq!(node.ran.take(), [format!("update {}/etc/site.toml", node.root.display())]);
    let left = &node.record().status.left[0];
    assert_eq!((&*left.message, &*left.logs[0]), ("injected", "a log line"));
}

#[test]
fn the_last_hook_is_told_the_state_in_which_an_undo_ends() {
    for role in [Role::Required, Role::Prerequisite] {
        let mut plan = plan();
        let hook = quanty_api::Check { command: vec!["true".into()], timeout: Duration::MAX };
        plan.undo[0].role = role;
        plan.undo(Mark(0), Role::Optional, Step::Hook { hook, state: State::RolledBack });
        let (fault, node) = (at(Job::Rollback, "before: put back", Fault::Failure), Node::new(|_| false));
        node.run(Job::Apply, Some(&plan), &[]).unwrap();
        for (faults, state) in [(&fault[..], State::Stuck), (&[], State::RolledBack)] {
            assert_eq!(node.run(Job::Rollback, None, faults), Ok(Some(state)));
            assert_eq!(node.ran.take().pop(), Some(format!("QUANTY_STATE={state}")));
        }
    }
}

#[test]
fn a_damaged_copy_is_detected_and_never_restored() {
    let mut plan = Plan::default();
    let path = PathBuf::from("/etc/site.toml");
    let written = plan.then(Step::WriteFile { path: path.clone(), content: "new".into(), mode: 0o644 });
    plan.undo(written, Role::Required, Step::RestoreFile { path });
    let node = Node::new(|_| false);
    node.run(Job::Apply, Some(&plan), &[]).unwrap();
    let dir = node.journal.dir(&node.name);
    dir.verify_undo_files(&node.record()).unwrap();

    for name in ["plan.json", "written.json", "saved/index.json", "saved/0"] {
        let path = dir.0.join(name);
        let intact = fs::read(&path).unwrap();
        fs::write(&path, &intact[..intact.len() - 1]).unwrap();
        assert!(dir.verify_undo_files(&node.record()).is_err(), "{name} is truncated");
        fs::remove_file(&path).unwrap();
        assert!(dir.verify_undo_files(&node.record()).is_err(), "{name} is missing");
        fs::write(&path, intact).unwrap();
    }
    fs::write(saved::copy(&dir, 0), "a = 7\n").unwrap();
    assert_eq!(node.run(Job::Rollback, None, &[]), Ok(Some(State::Stuck)));
    assert_eq!(fs::read_to_string(node.root.join("etc/site.toml")).unwrap(), "new");
}

#[test]
fn a_recovery_that_cannot_tell_its_direction_does_not_guess() {
    let mut plan = Plan::default();
    plan.point_of_no_return = Some(plan.then(Step::Store { act: Act::Move }));
    plan.undo(Mark(0), Role::Prerequisite, Step::Store { act: Act::Return });
    let after_move = {
        let node = Node::new(|_| false);
        node.run(Job::Apply, Some(&plan), &[]).unwrap();
        power::arm(&[]).iter().position(|moment| moment.starts_with("after: copy the store")).unwrap()
    };
    for (error_count, state) in [(1, State::Applied), (usize::MAX, State::Stuck)] {
        let node = Node::new(|_| false);
        node.run(Job::Apply, Some(&plan), &[(after_move, Fault::Death)]).unwrap_err();
        node.direction_errors.set(error_count);
        assert_eq!(node.run(Job::Recover, None, &[]), Ok(Some(state)));
        assert_eq!(node.world()["store"], "new");
    }
}

#[test]
fn a_commit_resumes_at_the_step_that_failed() {
    let mut plan = plan();
    plan.commit = ["a", "b", "c"].map(|unit| Step::EndUnit { unit: unit.into() }).into();
    let apply = || {
        let node = Node::new(|_| false);
        node.run(Job::Apply, Some(&plan), &[]).unwrap();
        node
    };
    let before_second = {
        let node = apply();
        node.run(Job::Commit, None, &[]).unwrap();
        power::arm(&[]).iter().position(|moment| moment.starts_with("before: stop b")).unwrap()
    };
    let node = apply();
    node.run(Job::Commit, None, &[(before_second, Fault::Failure)]).unwrap();
    let status = node.record().status;
    assert!(status.cleanup_pending && status.pending_error.unwrap().contains("stop b"));

    node.run(Job::Commit, None, &[]).unwrap();
    assert_eq!(node.ran.take(), ["stop b and all its processes", "stop c and all its processes"]);
    assert!(!node.record().status.cleanup_pending && !node.journal.dir(&node.name).has_plan());
}
