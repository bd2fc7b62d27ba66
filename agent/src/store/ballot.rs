//! How control planes agree on a cutover while their API servers are frozen.
//!
//! They vote with leases in the store that they are moving to. Granting a lease under a chosen id succeeds only once,
//! is as durable as any write, and takes no revision, so the copy stays exact. Its time to live carries a flag.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;

use super::party::Party;
use crate::host::etcd::Etcd;

/// The top bytes of each id: "qu".
const TAG: i64 = 0x7175;
/// A decision must outlast a node's longest absence. This is 31 years.
const DECISION_TTL: i64 = 1_000_000_000;
const VOTE_TTL: i64 = 3600;

#[derive(Clone, Copy)]
pub enum Topic {
    /// The member's own part of the target is up.
    Present = 1,
    /// From the coordinator: the copy has caught up. Carries whether the API servers must restart.
    CaughtUp,
    /// The member stays fenced, also through a reboot, until it knows the decision.
    Ready,
    /// From the coordinator.
    Go,
    /// The member's API server is frozen or stopped.
    Still,
    Decision,
    /// Held by whoever writes to the standby.
    Turn,
}

pub fn owns(lease: i64) -> bool {
    lease >> 48 == TAG
}

pub fn lease_id(round: u32, topic: Topic, member: usize) -> i64 {
    TAG << 48 | i64::from(round) << 16 | (topic as i64) << 8 | member as i64
}

pub struct Ballot<'a> {
    pub store: Etcd,
    pub party: &'a Party,
    pub round: u32,
}

impl Ballot<'_> {
    /// A lone control plane has nobody to tell.
    pub async fn vote(&self, topic: Topic, flag: bool) -> Result<()> {
        if !self.party.is_alone() {
            self.store.grant(lease_id(self.round, topic, self.party.me), VOTE_TTL + i64::from(flag)).await?;
        }
        Ok(())
    }

    pub async fn vote_of(&self, member: usize, topic: Topic) -> Result<Option<bool>> {
        Ok(self
            .store
            .lease(lease_id(self.round, topic, member), false)
            .await?
            .map(|lease| lease.granted_ttl > VOTE_TTL))
    }

    /// The name of another member that has not voted, if there is one.
    pub async fn missing(&self, topic: Topic) -> Result<Option<&str>> {
        let votes = try_join_all(self.party.others().map(|(member, _)| self.vote_of(member, topic))).await?;
        Ok(self.party.others().zip(votes).find(|(_, vote)| vote.is_none()).map(|((_, member), _)| &*member.name))
    }

    /// Whether the cutover holds, once someone has decided.
    pub async fn decision(&self) -> Result<Option<bool>> {
        let lease = self.store.lease(lease_id(self.round, Topic::Decision, 0), false).await?;
        Ok(lease.map(|lease| lease.granted_ttl > DECISION_TTL))
    }

    /// The first proposal wins. Returns that one.
    pub async fn decide(&self, holds: bool) -> Result<bool> {
        if self.party.is_alone()
            || self.store.grant(lease_id(self.round, Topic::Decision, 0), DECISION_TTL + i64::from(holds)).await?
        {
            return Ok(holds);
        }
        self.decision().await?.context("the decision is not readable yet")
    }
}
