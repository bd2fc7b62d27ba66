//! Times each node's soak, and then looks at its workloads until they are well.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::{
    AT_ONCE, TICK,
    health::{self, Workload},
    model::{Member, Rollout},
};
use crate::cluster::Cluster;

/// By node and turn.
#[derive(Default)]
pub struct Soaks(BTreeMap<(String, u64), Soak>);

struct Soak {
    began: Instant,
    length: Duration,
    baseline: Vec<Workload>,
    is_node_ready: bool,
    checked_at: Option<Instant>,
    health: Option<Result<(), String>>,
}

impl Soaks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn health_of(&self, member: &Member) -> Option<&Result<(), String>> {
        let turn = member.order().filter(|_| member.is_soaking())?.turn;
        self.0.get(&(member.name.to_owned(), turn))?.health.as_ref()
    }

    pub fn follow<'a>(&mut self, members: impl Iterator<Item = Member<'a>>, rollouts: &BTreeMap<String, Rollout>) {
        let mut before = std::mem::take(&mut self.0);
        for member in members.filter(Member::is_soaking) {
            let Some(order) = member.order() else { continue };
            let length =
                rollouts.values().find(|it| it.uid == order.job.rollout).map(Rollout::soak).unwrap_or_default();
            let (key, is_node_ready) = ((member.name.to_owned(), order.turn), member.node.is_ready);
            let mut soak = before.remove(&key).unwrap_or_else(|| {
                let baseline = member.assignment.baseline.clone();
                Soak { began: Instant::now(), length, baseline, is_node_ready, checked_at: None, health: None }
            });
            if !is_node_ready {
                soak.health = Some(Err("is not ready".into()));
            }
            self.0.insert(key, Soak { length, is_node_ready, ..soak });
        }
    }

    pub async fn check(&mut self, cluster: &Cluster) {
        let is_due = |soak: &Soak| {
            let is_over = soak.is_node_ready && soak.began.elapsed() >= soak.length;
            is_over && soak.health != Some(Ok(())) && soak.checked_at.is_none_or(|at| at.elapsed() >= TICK)
        };
        let check = async |((node, _), soak): (&(String, u64), &mut Soak)| {
            let health = health::check(cluster, node, &soak.baseline).await;
            (soak.health, soak.checked_at) = (Some(health.map_err(|error| format!("{error:#}"))), Some(Instant::now()));
        };
        stream::iter(self.0.iter_mut().filter(|(_, soak)| is_due(soak)))
            .map(check)
            .buffer_unordered(AT_ONCE)
            .count()
            .await;
    }
}
