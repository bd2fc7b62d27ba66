//! A simulated fleet, in which nodes act, fail and go away in a seeded order.

use quanty_api::Version;
use serde_json::{Value, json};

use super::*;
use crate::rollouts::model::{Assignment, Node};

struct Machine {
    name: String,
    node: Node,
    assignment: Assignment,
    health: Option<Result<(), String>>,
    fails: bool,
    starts: usize,
}

struct Simulation {
    rollouts: Vec<Rollout>,
    machines: Vec<Machine>,
    random: fastrand::Rng,
    /// Each start of an apply or an undo.
    log: Vec<String>,
}

fn version(minor: u64) -> Option<Version> {
    format!("1.{minor}.0").parse().ok()
}

impl Machine {
    fn minor(&self) -> u64 {
        self.node.version.as_ref().unwrap().minor()
    }

    /// One step of what a daemon does. Returns whether it started something.
    fn act(&mut self, target: Option<u64>) -> bool {
        let status = &mut self.assignment.status;
        if let Some(report) = status.reports.iter_mut().find(|it| it.state.in_flight()) {
            let is_applied = report.state == State::Applying && !self.fails;
            report.failure = (report.state == State::Applying && self.fails).then(|| "it broke".into());
            (report.state, status.busy) = (if is_applied { State::Applied } else { State::RolledBack }, false);
            self.node.version =
                report.job.minor.or(target).filter(|_| is_applied).map_or(self.node.version.clone(), version);
            return false;
        }
        let Some(Order { action, job, turn }) = self.assignment.spec.order.clone() else { return false };
        let report = status.reports.iter_mut().find(|it| it.job == job);
        match (action, report.as_ref().map(|it| it.state)) {
            (Action::Stage, None) => {
                status.reports.retain(|it| (&it.job.name, it.job.minor) != (&job.name, job.minor));
                status.reports.push(JobReport { job, turn, state: State::Staged, failure: None });
            }
            (Action::Discard, Some(State::Staged)) => status.reports.retain(|it| it.job != job),
            (Action::Apply, Some(State::Applied)) => self.health = Some(Ok(())),
            (Action::Apply, Some(State::Staged)) | (Action::Undo, Some(State::Applied)) => {
                let report = report.unwrap();
                (report.state, report.turn) =
                    (if action == Action::Apply { State::Applying } else { State::RollingBack }, turn);
                (status.busy, self.health, self.starts) = (true, None, self.starts + 1);
            }
            _ => {}
        }
        status.busy
    }
}

impl Simulation {
    fn new(seed: u64, control_planes: usize, workers: usize, specs: &[Value]) -> Self {
        let rollout = |(number, spec)| {
            let metadata = json!({ "name": format!("r{number}"), "uid": format!("r{number}") });
            Rollout::read(&json!({ "metadata": metadata, "spec": spec, "status": { "enrolled": true } })).unwrap()
        };
        let rollouts: Vec<Rollout> = specs.iter().enumerate().map(rollout).collect();
        let machine = |number: usize| {
            let mut assignment = Assignment::default();
            (assignment.spec.rollouts, assignment.status.version) =
                (rollouts.iter().map(|it| it.uid.clone()).collect(), "1".into());
            let node = Node {
                is_ready: true,
                is_control_plane: number < control_planes,
                version: version(30),
                ..Node::default()
            };
            Machine { name: format!("n{number}"), node, assignment, health: None, fails: false, starts: 0 }
        };
        let machines = (0..control_planes + workers).map(machine).collect();
        Self { rollouts, machines, random: fastrand::Rng::with_seed(seed), log: Vec::new() }
    }

    /// Returns the first Rollout's phase. With `flaps`, nodes go away and come back, and all are back at the end.
    fn run(&mut self, budget: usize, flaps: bool) -> Phase {
        let target = self.rollouts[0].change.as_ref().unwrap().0.kubernetes.as_ref().map(|it| it.version.minor());
        for round in 0..400 * self.machines.len() {
            self.pass();
            let (is_early, chosen) = (round < 100 * self.machines.len(), self.random.usize(..self.machines.len()));
            let machine = &mut self.machines[chosen];
            if flaps {
                machine.node.is_ready = !is_early || machine.node.is_ready ^ (self.random.u8(..10) == 0);
            }
            if machine.node.is_ready && machine.act(target) {
                self.log.push(machine.name.clone());
            }
            let busy: Vec<_> = self.machines.iter().filter(|it| it.assignment.status.busy).collect();
            assert!(busy.len() <= budget && busy.iter().filter(|it| it.node.is_control_plane).count() <= 1);
            for api_server in self.machines.iter().filter(|it| it.node.is_control_plane).map(Machine::minor) {
                let fits = |it: &Machine| match it.node.is_control_plane {
                    true => it.minor().abs_diff(api_server) <= 1,
                    false => (it.minor()..=it.minor() + 3).contains(&api_server),
                };
                assert!(self.machines.iter().all(fits), "skew is broken");
            }
        }
        self.rollouts[0].status.phase
    }

    fn pass(&mut self) {
        let members: Vec<Member> = self
            .machines
            .iter()
            .map(|it| Member { name: &it.name, node: &it.node, assignment: &it.assignment, health: it.health.as_ref() })
            .collect();
        let mut decisions = decide(&self.rollouts.iter().collect::<Vec<_>>(), &members);
        let orders: Vec<_> =
            members.iter().map(|it| decisions.orders.remove(it.name).map(|(order, _)| order)).collect();
        let statuses: Vec<_> =
            self.rollouts.iter().map(|it| decisions.statuses.remove(&*it.name).unwrap_or(it.status.clone())).collect();
        self.machines.iter_mut().zip(orders).for_each(|(machine, order)| machine.assignment.spec.order = order);
        self.rollouts.iter_mut().zip(statuses).for_each(|(rollout, status)| rollout.status = status);
    }

    fn starts(&self) -> Vec<usize> {
        self.machines.iter().map(|it| it.starts).collect()
    }
}

fn check(max_unavailable: usize) -> Value {
    json!({ "change": { "check": [{ "command": ["true"] }] }, "maxUnavailable": max_unavailable })
}

#[test]
fn four_minors_keep_skew_and_budget_while_nodes_come_and_go() {
    let upgrade = json!({ "change": { "kubernetes": { "version": "1.34.0" } }, "maxUnavailable": "40%" });
    for seed in 0..20 {
        let mut fleet = Simulation::new(seed, 3, 4, std::slice::from_ref(&upgrade));
        assert_eq!(fleet.run(2, true), Phase::Complete, "seed {seed}: {:?}", fleet.rollouts[0].status);
        assert_eq!(fleet.starts(), [4, 4, 4, 2, 2, 2, 2]);
    }
}

#[test]
fn two_rollouts_share_one_budget() {
    for seed in 0..20 {
        let mut fleet = Simulation::new(seed, 2, 4, &[check(1), check(1)]);
        assert_eq!(fleet.run(1, true), Phase::Complete);
        assert_eq!(fleet.starts(), [2; 6]);
    }
}

#[test]
fn a_change_that_fails_reaches_only_the_first_node_or_the_canary() {
    for canary in ["absent", "n3"] {
        let mut fleet = Simulation::new(1, 1, 4, &[check(4)]);
        fleet.rollouts[0].spec.canaries = vec![canary.into()];
        fleet.machines.iter_mut().for_each(|it| it.fails = true);
        assert_eq!(fleet.run(1, false), Phase::Failed);
        assert!(fleet.log.len() == 1 && (canary == "absent" || fleet.log == [canary]), "{:?}", fleet.log);

        fleet.machines.iter_mut().for_each(|it| it.fails = false);
        fleet.rollouts[0].spec.retries += 1;
        assert_eq!(fleet.run(4, false), Phase::Complete);
    }
}

#[test]
fn an_undo_goes_in_reverse_and_waits_for_a_node_that_is_away() {
    for seed in 0..10 {
        let mut fleet = Simulation::new(seed, 2, 4, &[check(1)]);
        assert_eq!(fleet.run(1, true), Phase::Complete);
        let mut expected = std::mem::take(&mut fleet.log);
        expected.retain(|name| name != "n4");
        expected.reverse();
        (fleet.rollouts[0].spec.undo, fleet.machines[4].node.is_ready) = (true, false);
        assert_eq!(fleet.run(1, false), Phase::Undoing);
        assert_eq!(fleet.log, expected);
        fleet.machines[4].node.is_ready = true;
        assert_eq!(fleet.run(1, false), Phase::Undone);
    }
}

#[test]
fn ota_offers_to_every_worker_and_one_control_plane_until_a_pause() {
    let mut fleet = Simulation::new(1, 3, 2, &[check(1)]);
    fleet.rollouts[0].spec.strategy = quanty_api::Strategy::Ota;
    let offers =
        |fleet: &Simulation| fleet.machines.iter().map(|it| it.assignment.status.reports.len()).collect::<Vec<_>>();
    assert_eq!((fleet.run(0, false), offers(&fleet)), (Phase::Waiting, vec![1, 0, 0, 1, 1]));
    fleet.rollouts[0].spec.paused = true;
    assert_eq!((fleet.run(0, false), offers(&fleet)), (Phase::Paused, vec![0; 5]));
}
