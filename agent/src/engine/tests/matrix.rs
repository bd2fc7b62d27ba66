//! The crash matrix. Its cases come from the moments that a run without faults passes: before and after each step,
//! and at each sync inside one.

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
};

use super::{
    node::{Job, Node, World},
    power::{self, Fault},
};
use crate::{engine::*, plan::tests::one_of_each_kind};

const FAULTS: [Fault; 3] = [Fault::Failure, Fault::Death, Fault::PowerCut];

/// A plan, with what a run without faults showed.
struct Subject {
    plan: Plan,
    old: World,
    new: World,
    /// Those of the apply, and those of the undo.
    moments: [usize; 2],
}

/// The faults for the apply and then for each recovery from it, and the same for the undo.
type Case = [Vec<Vec<(usize, Fault)>>; 2];

impl Subject {
    fn all() -> Vec<Self> {
        let study = |plan: Plan| {
            let node = Node::new(|_| false);
            let old = node.world();
            assert_eq!(node.run(Job::Apply, Some(&plan), &[]), Ok(Some(State::Applied)));
            let (new, applying) = (node.world(), power::arm(&[]).len());
            assert_eq!(node.run(Job::Rollback, None, &[]), Ok(Some(State::RolledBack)));
            assert_ne!(old, new);
            Self { plan, old, new, moments: [applying, power::arm(&[]).len()] }
        };
        one_of_each_kind().into_iter().map(study).collect()
    }

    fn single_faults(&self) -> impl Iterator<Item = Case> {
        let strikes = |moments: usize| (0..moments).flat_map(|at| FAULTS.map(|fault| vec![vec![(at, fault)]]));
        let in_undo = strikes(self.moments[1]).map(|faults| [Vec::new(), faults]);
        strikes(self.moments[0]).map(|faults| [faults, Vec::new()]).chain(in_undo)
    }

    /// Recoveries are struck too, and a process may see a failure before it dies.
    fn random_faults(&self, random: &mut fastrand::Rng) -> Case {
        let mut process = |moments: usize| {
            let first = (random.usize(..moments * 5 / 4), FAULTS[random.usize(..3)]);
            vec![first, (first.0 + 1 + random.usize(..self.moments[1]), FAULTS[random.usize(1..3)])]
        };
        self.moments.map(|moments| vec![process(moments), process(self.moments[1]), process(self.moments[1] / 8 + 1)])
    }

    fn try_case(&self, case: &Case, seed: u64, omits: fn(&Path) -> bool) -> Result<(), String> {
        let (node, mut random) = (Node::new(omits), fastrand::Rng::with_seed(seed));
        for (first, faults) in [Job::Apply, Job::Rollback].into_iter().zip(case) {
            let (mut next, mut faults, mut reported) = (Some(first), faults.iter(), None);
            let mut tries = 0..8;
            while let Some(job) = next {
                tries.next().ok_or_else(|| format!("it never comes to rest: {:?}", node.record().status))?;
                reported =
                    node.run(job, Some(&self.plan), faults.next().map_or(&[], |it| it)).unwrap_or_else(|fault| {
                        if fault == Fault::PowerCut {
                            node.reboot(&mut random);
                        }
                        None
                    });
                next = match node.record().status {
                    status if status.state.in_flight() => Some(Job::Recover),
                    status if status.state == State::Stuck => Some(Job::Rollback),
                    status => status.uncordon_pending.then_some(Job::CatchUp),
                };
            }
            self.check(&node)?;
            // What a person was told must outlast the next power cut.
            if let Some(state) = reported {
                node.reboot(&mut random);
                if node.record().state() != state {
                    return Err(format!("it said {state}, and says {} after a reboot", node.record().state()));
                }
                self.check(&node)?;
            }
            if node.record().state() != State::Applied {
                break;
            }
        }
        Ok(())
    }

    fn check(&self, node: &Node) -> Result<(), String> {
        let (state, found) = (node.record().state(), node.world());
        let wanted = if state == State::Applied { &self.new } else { &self.old };
        match found.keys().chain(wanted.keys()).find(|key| found.get(*key) != wanted.get(*key)) {
            Some(key) => Err(format!("it is {state}, but {key} is {:?}, not {:?}", found.get(key), wanted.get(key))),
            None => Ok(()),
        }
    }
}

/// Every single fault, then random ones up to `least` cases. Returns how many ran, or the first that failed.
fn run(least: usize, omits: fn(&Path) -> bool) -> Result<usize, String> {
    let (subjects, mut random) = (Subject::all(), fastrand::Rng::with_seed(1));
    let mut cases: Vec<_> = subjects.iter().flat_map(|it| it.single_faults().map(move |case| (it, case))).collect();
    let more = least.saturating_sub(cases.len()).max(300);
    cases.extend(subjects.iter().cycle().take(more).map(|it| (it, it.random_faults(&mut random))));
    random.shuffle(&mut cases);
    let next = AtomicUsize::new(0);
    let work = || {
        while let (number, Some((subject, case))) = {
            let number = next.fetch_add(1, Ordering::Relaxed);
            (number, cases.get(number))
        } {
            let outcome = std::panic::catch_unwind(|| subject.try_case(case, number as u64, omits));
            if let Err(why) = outcome.unwrap_or(Err("the test itself panicked".into())) {
                next.store(cases.len(), Ordering::Relaxed);
                return Err(format!(
                    "case {number}, {case:?}, of the plan that would {}: {why}",
                    subject.plan.apply[0].step
                ));
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(work);
        work().and(other.join().unwrap()).map(|()| cases.len())
    })
}

#[test]
fn every_crash_ends_wholly_old_or_wholly_new() {
    let least = std::env::var("QUANTY_CRASH_CASES").map_or(1000, |cases| cases.parse().unwrap());
    println!("{} cases", run(least, |_| false).unwrap());
}

#[test]
fn the_matrix_notices_a_missing_sync() {
    let omissions: [fn(&Path) -> bool; 4] = [
        |path| path.is_file() && !path.to_string_lossy().contains("/lib/quanty/"),
        |path| path.is_dir() && !path.to_string_lossy().contains("/lib/quanty"),
        |path| path.ends_with("changes/x"),
        // Without this one, no intent reaches the disk.
        |path| path.ends_with("journal/db"),
    ];
    for omits in omissions {
        let error = run(0, omits).unwrap_err();
        let inconsistencies = [": it is ", ": it said "];
        assert!(inconsistencies.iter().any(|inconsistency| error.contains(inconsistency)), "{error}");
    }
}
