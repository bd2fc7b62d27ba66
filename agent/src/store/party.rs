//! How one control plane calls the others to a swap or its undo: through a key in the store that serves them all.
//!
//! Whoever can write that key can already run anything on these nodes, by writing a pod.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use quanty_api::{Change, Name};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Swap;
use crate::host::{
    etcd::{self, Endpoint, Etcd, Keys},
    retry, within,
};

pub const CALLED_OFF: &str = "another control plane has called it off";
const REQUEST: &str = "/quanty/call/request";
const CALL: &str = "/quanty/call";
/// How long a daemon has to notice a call.
const NOTICE_LIMIT: Duration = Duration::from_secs(15);
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const QUORUM_LIMIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Party {
    /// In the same order on every node. Empty if this node runs no member of the store.
    pub members: Vec<Member>,
    pub me: usize,
    /// Of the swap. An undo has a round of its own.
    pub round: Round,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub host: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub id: u32,
    /// The member that copies, and proposes the decision.
    pub coordinator: usize,
}

impl Party {
    pub fn is_alone(&self) -> bool {
        self.members.len() <= 1
    }

    pub fn others(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.members.iter().enumerate().filter(|(index, _)| *index != self.me)
    }

    pub fn new_round(&self) -> Result<Round> {
        Ok(Round {
            id: getrandom::u32().map_err(|error| anyhow!("cannot draw a number: {error}"))?,
            coordinator: self.me,
        })
    }
}

impl Member {
    /// This member's counterpart to a local endpoint.
    pub fn at(&self, local: &Endpoint) -> Endpoint {
        let port = local.url.rsplit(':').next().unwrap_or_default();
        Endpoint { url: format!("https://{}:{port}", self.host), ..local.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Swap(Box<Change>),
    Undo { name: Name, accept_data_loss: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Request {
    round: Round,
    purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Preparing,
    Ready,
    Refused(String),
}

/// A call that this node has made or heard.
#[derive(Clone)]
pub struct Call {
    store: Etcd,
    party: Party,
    pub round: Round,
    pub purpose: Purpose,
    /// Of the request's key.
    revision: i64,
    lease: i64,
}

impl Call {
    pub async fn current(store: &Etcd, party: &Party) -> Result<Option<Self>> {
        let Some(entry) = store.get(REQUEST).await? else { return Ok(None) };
        let Request { round, purpose } = serde_json::from_slice(&entry.value)
            .context("another control plane made a call that this quanty cannot read")?;
        Ok(Some(Self {
            store: store.clone(),
            party: party.clone(),
            round,
            purpose,
            revision: entry.mod_revision,
            lease: entry.lease,
        }))
    }

    /// Joins the call with this purpose, and makes one if there is none. With `only`, it joins that round or fails.
    pub async fn make(
        store: &Etcd,
        party: &Party,
        purpose: Purpose,
        only: Option<u32>,
        lasts: Duration,
    ) -> Result<Self> {
        if only.is_none() {
            let request = Request { round: party.new_round()?, purpose: purpose.clone() };
            // The keys go by themselves if everyone dies.
            let lease = i64::from(request.round.id) + 1;
            store.grant(lease, (lasts + NOTICE_LIMIT).as_secs().cast_signed()).await?;
            store.write_if(REQUEST, 0, vec![etcd::put(REQUEST, serde_json::to_vec(&request)?, lease)]).await?;
        }
        let call = Self::current(store, party).await?.filter(|call| only.is_none_or(|round| call.round.id == round));
        let call = call.context("the control plane that called for this has given up")?;
        let is_same = match (&call.purpose, &purpose) {
            (Purpose::Undo { name, .. }, Purpose::Undo { name: wanted, .. }) => name == wanted,
            (theirs, ours) => theirs == ours,
        };
        ensure!(is_same, "the control planes are busy with another change to the store; try again when it has ended");
        Ok(call)
    }

    fn answer_key(&self, member: usize) -> String {
        format!("{CALL}/{}/{member}", self.round.id)
    }

    pub async fn is_answered(&self) -> Result<bool> {
        Ok(self.store.get(&self.answer_key(self.party.me)).await?.is_some())
    }

    pub async fn is_open(&self) -> Result<bool> {
        Ok(self.store.get(REQUEST).await?.is_some_and(|entry| entry.mod_revision == self.revision))
    }

    pub async fn answer(&self, answer: &Answer) -> Result<()> {
        let key = self.answer_key(self.party.me);
        let put = vec![etcd::put(&*key, serde_json::to_vec(answer)?, self.lease)];
        // A first word must not replace the answer that a command on this node has just given.
        let (guard, revision) = if matches!(answer, Answer::Preparing) { (&*key, 0) } else { (REQUEST, self.revision) };
        self.store.write_if(guard, revision, put).await
    }

    /// Says that this node is ready, and waits until all are. Otherwise the call ends.
    pub async fn assemble(&self, limit: Duration) -> Result<()> {
        self.answer(&Answer::Ready).await?;
        let began = Instant::now();
        let wait = async {
            for (index, member) in self.party.others() {
                loop {
                    // A standby that carries the call has no quorum while the members that are through move theirs.
                    let answer = retry(QUORUM_LIMIT, async || self.store.get(&self.answer_key(index)).await).await?;
                    match answer.map(|entry| serde_json::from_slice(&entry.value)).transpose()? {
                        Some(Answer::Ready) => break,
                        Some(Answer::Refused(why)) => bail!("{} refuses: {why}", member.name),
                        _ if !self.is_open().await.unwrap_or(true) => bail!(CALLED_OFF),
                        None if began.elapsed() > NOTICE_LIMIT => {
                            bail!("quanty on {} does not answer; all control planes must take part", member.name)
                        }
                        _ => sleep(POLL).await,
                    }
                }
            }
            Ok(())
        };
        let outcome = within(limit, wait).await;
        if outcome.is_err() && self.round.coordinator == self.party.me {
            self.abandon().await;
        }
        outcome
    }

    /// The same call, in a store that has moved to another address.
    pub fn through(&self, store: &Etcd) -> Self {
        Self { store: store.clone(), ..self.clone() }
    }

    /// If this fails, the call's keys run out by themselves.
    pub async fn abandon(&self) {
        let _ = self.end().await;
    }

    pub async fn end(&self) -> Result<()> {
        self.store.write_if(REQUEST, self.revision, vec![etcd::delete(Keys::under(CALL))]).await
    }
}

/// Tells a node that was away that a swap was given up, after the store that held its ballot is gone.
pub(super) fn abandoned_key(round: u32) -> String {
    format!("/quanty/abandoned/{round}")
}

impl Swap {
    /// The new store through any member, since this node's own may be the broken one.
    pub async fn new_store_anywhere(&self) -> Result<Etcd> {
        let mut outcome = within(ANSWER_LIMIT, self.new_store()).await;
        for (_, member) in self.party.others() {
            if outcome.is_err() {
                outcome = within(ANSWER_LIMIT, self.new_store_at(&member.at(&self.new.endpoint))).await.or(outcome);
            }
        }
        outcome
    }

    /// Where a call about the undo may be heard. The standby has a copy of one that was made in the new store.
    pub async fn meeting_place(&self) -> Result<Etcd> {
        self.new_store_anywhere().await.or_else(|_| Etcd::new(self.standby()))
    }
}
