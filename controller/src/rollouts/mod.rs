//! Watches Rollouts, Nodes and Assignments, has [`decide`] look at all of them, and writes what differs.

mod assign;
mod decide;
mod health;
mod hops;
pub mod model;
mod soak;
mod status;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use quanty_api::{RolloutPhase, RolloutStatus};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use self::{
    assign::Write,
    model::{Assignment, Member, Node, Rollout},
    soak::Soaks,
};
use crate::{
    cluster::{ASSIGNMENT, Cluster, ROLLOUT, rejection},
    mirror::{Mirror, follow},
};

const AT_ONCE: usize = 16;
/// So that a pause or a failure is never far behind.
const WRITES_IN_A_PASS: usize = 128;
const BETWEEN_PASSES: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(500);

struct Controller<'a> {
    cluster: &'a Cluster,
    rollouts: RefCell<Mirror<Rollout>>,
    nodes: &'a RefCell<Mirror<Node>>,
    assignments: RefCell<Mirror<Assignment>>,
    news: &'a Notify,
}

/// What a leader knows that the cluster does not. A successor only starts the soaks anew.
#[derive(Default)]
struct Memory {
    soaks: Soaks,
    /// Nodes whose last write may or may not have arrived.
    uncertain: Vec<String>,
    statuses_written_at: BTreeMap<String, Instant>,
}

pub(crate) async fn run(cluster: &Cluster, nodes: &RefCell<Mirror<Node>>, news: &Notify) {
    let controller = Controller {
        cluster,
        rollouts: Mirror::new(Rollout::read).into(),
        nodes,
        assignments: Mirror::new(Assignment::read).into(),
        news,
    };
    let readers = [news];
    tokio::join!(
        follow(cluster.all(ROLLOUT).watch(), &controller.rollouts, &readers),
        follow(cluster.own(ASSIGNMENT).watch(), &controller.assignments, &readers),
        controller.work(),
    );
}

impl Controller<'_> {
    async fn work(&self) {
        let mut memory = Memory::default();
        loop {
            let is_whole = self.rollouts.borrow().is_whole()
                && self.nodes.borrow().is_whole()
                && self.assignments.borrow().is_whole();
            let has_more =
                is_whole && self.pass(&mut memory).await.unwrap_or_else(|error| (eprintln!("{error:#}"), true).1);
            sleep(BETWEEN_PASSES).await;
            let _ = timeout(if has_more { TICK } else { Duration::MAX }, self.news.notified()).await;
        }
    }

    /// Returns whether another is due even if nothing changes.
    async fn pass(&self, memory: &mut Memory) -> Result<bool> {
        // A turn that was given and not known of would be given twice.
        while let Some(name) = memory.uncertain.last() {
            let object = self.cluster.own(ASSIGNMENT).get(name).await?;
            object.into_iter().for_each(|it| self.assignments.borrow_mut().learn_written(it));
            memory.uncertain.pop();
        }
        memory.soaks.follow(members(&self.nodes.borrow(), &self.assignments.borrow()), &self.rollouts.borrow().objects);
        memory.soaks.check(self.cluster).await;
        let (writes, statuses) = self.compare(memory);
        let mut has_more = !writes.is_empty() || !memory.soaks.is_empty();
        let mut outcomes =
            stream::iter(&writes).map(async |it| (&it.node, it.make(self.cluster).await)).buffer_unordered(AT_ONCE);
        while let Some((name, outcome)) = outcomes.next().await {
            match outcome {
                Ok(Some(object)) => self.assignments.borrow_mut().learn_written(object),
                Ok(None) => {}
                Err(error) if rejection(&error) == Some(409) => {}
                Err(error) => {
                    eprintln!("{error:#}");
                    memory.uncertain.push(name.clone());
                }
            }
        }
        for (rollout, wanted) in statuses {
            let written_at = memory.statuses_written_at.get(&rollout.uid).copied();
            has_more = true;
            // Progress is written once a second. Someone may be waiting for the end.
            let has_ended = wanted.phase != rollout.status.phase
                && (wanted.phase == RolloutPhase::Complete || wanted.phase.is_final());
            if rollout.status.enrolled != wanted.enrolled
                || has_ended
                || written_at.is_none_or(|at| at.elapsed() >= 2 * TICK)
            {
                memory.statuses_written_at.insert(rollout.uid.clone(), Instant::now());
                match status::write(self.cluster, &rollout, &wanted).await {
                    Ok(()) => {
                        let mut rollouts = self.rollouts.borrow_mut();
                        let known = rollouts.objects.get_mut(&rollout.name).filter(|it| it.uid == rollout.uid);
                        known.into_iter().for_each(|it| it.status = wanted.clone());
                    }
                    Err(error) => eprintln!("{error:#}"),
                }
            }
        }
        memory.statuses_written_at.retain(|_, at| at.elapsed() < 2 * TICK);
        Ok(has_more)
    }

    /// The writes that the cluster needs, as it is known now.
    fn compare(&self, memory: &Memory) -> (Vec<Write>, Vec<(Rollout, RolloutStatus)>) {
        let (rollouts, nodes, assignments) = (self.rollouts.borrow(), self.nodes.borrow(), self.assignments.borrow());
        let rollouts: Vec<&Rollout> = rollouts.objects.values().collect();
        let members: Vec<Member> =
            members(&nodes, &assignments).map(|it| Member { health: memory.soaks.health_of(&it), ..it }).collect();
        let decisions = decide::decide(&rollouts, &members);

        let is_new =
            |(name, node): &(&String, &Node)| assignments.objects.get(*name).is_none_or(|it| it.owner != node.uid);
        let introductions = nodes.objects.iter().filter(is_new).map(|(name, node)| Write::introduce(name, node));
        // Turns come first, so that staging a large fleet does not hold them up.
        let order_of = |member: &Member| decisions.orders.get(member.name).map(|(order, _)| order);
        let (urgent, others): (Vec<&Member>, Vec<&Member>) =
            members.iter().partition(|it| it.is_out() || order_of(it).is_some_and(|order| order.action.disturbs()));
        let updates = urgent.into_iter().chain(others).filter_map(|it| Write::update(it, order_of(it), &rollouts));
        let writes = updates.chain(introductions).take(WRITES_IN_A_PASS).collect();

        let is_known = members.len() == nodes.objects.len();
        let status_of = |rollout: &&Rollout| {
            let enrolled = is_known && !members.iter().any(|it| it.is_yet_to_join(rollout));
            let decided = decisions.statuses.get(&*rollout.name).cloned();
            let wanted = status::with_conditions(
                decided.unwrap_or_else(|| status::at_start(rollout, enrolled)),
                &rollout.status,
            );
            (wanted != rollout.status).then(|| ((*rollout).clone(), wanted))
        };
        (writes, rollouts.iter().filter(|it| !it.status.phase.is_final()).filter_map(status_of).collect())
    }
}

fn members<'a>(nodes: &'a Mirror<Node>, assignments: &'a Mirror<Assignment>) -> impl Iterator<Item = Member<'a>> {
    nodes.objects.iter().filter_map(|(name, node)| {
        let assignment = assignments.objects.get(name).filter(|it| it.owner == node.uid)?;
        Some(Member { name, node, assignment, health: None })
    })
}
