//! Answers another control plane's call to swap the store, or to undo that.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use quanty_api::{Origin, State};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::{Agent, RollbackOptions, Target};
use crate::{
    host::etcd::Etcd,
    inspect::{self, StaticPod},
    settings::{Approval, Settings},
    stage::Offer,
    store::{
        Swap,
        party::{Answer, Call, Party, Purpose},
    },
};

/// Only kubeadm's layout has a store that several nodes run.
const MANIFESTS: &str = "/etc/kubernetes/manifests";
const INTERVAL: Duration = Duration::from_secs(1);
/// Each look is a call to the store, and on a control plane that is most of an idle daemon's work.
const LISTEN_INTERVAL: Duration = Duration::from_secs(3);
const IDLE_INTERVAL: Duration = Duration::from_secs(5);

fn static_pod(name: &str) -> Option<StaticPod> {
    inspect::static_pods(Path::new(MANIFESTS)).into_iter().find(|it| it.pod.metadata.name == name)
}

impl Agent {
    pub async fn listen_to_peers(&self) {
        let mut last_round = None;
        loop {
            let listen = async {
                let Some(store) = self.place_to_listen().await? else { return Ok(IDLE_INTERVAL) };
                loop {
                    if let Some(call) = Call::current(&store, &Party::default()).await?
                        && last_round.replace(call.round) != Some(call.round)
                    {
                        self.hear(&store, call).await.inspect_err(|error| warn!("{error:#}"))?;
                        return anyhow::Ok(INTERVAL);
                    }
                    sleep(LISTEN_INTERVAL).await;
                }
            };
            sleep(listen.await.inspect_err(|error| debug!("{error:#}")).unwrap_or(INTERVAL)).await;
        }
    }

    fn open_swap(&self) -> Result<Option<Swap>> {
        // A change whose plan is damaged takes part in no call, and must not keep another from doing so.
        let mut records = self.journal.records()?.into_iter().rev().filter(|record| record.state().undoable());
        Ok(records.find_map(|record| self.journal.dir(record.name()).plan().ok()?.store))
    }

    async fn place_to_listen(&self) -> Result<Option<Etcd>> {
        let Some(api_server) = static_pod("kube-apiserver") else { return Ok(None) };
        match self.open_swap()? {
            Some(swap) if swap.party.is_alone() => Ok(None),
            Some(swap) => swap.meeting_place().await.map(Some),
            None if static_pod("etcd").is_some() => Etcd::new(&inspect::store::endpoint(&api_server)?.1).map(Some),
            None => Ok(None),
        }
    }

    async fn hear(&self, heard_in: &Etcd, call: Call) -> Result<()> {
        let (store, party) = match self.open_swap()? {
            // An answer written to the standby would set it apart from the store that it follows.
            Some(swap) if matches!(call.purpose, Purpose::Undo { .. }) => (swap.meeting_place().await?, swap.party),
            Some(swap) => (heard_in.clone(), swap.party),
            None => (
                heard_in.clone(),
                inspect::store::party(heard_in, &static_pod("etcd").context("this node runs no etcd")?).await?,
            ),
        };
        let Some(call) = Call::current(&store, &party).await?.filter(|it| it.round == call.round && !party.is_alone())
        else {
            return Ok(());
        };
        if call.round.coordinator == party.me || call.is_answered().await? {
            return Ok(());
        }
        info!("another control plane calls for a change to the store");
        call.answer(&Answer::Preparing).await?;
        let target = |name: &quanty_api::Name| Target { round: Some(call.round.id), ..Target::named(name) };
        let take_part = async {
            match &call.purpose {
                Purpose::Swap(change) => {
                    ensure!(change.store.is_some(), "control planes call each other only to swap the store");
                    change.validate().map_err(anyhow::Error::msg)?;
                    let known = self.change(&change.name).ok().filter(|it| it.digest == change.digest());
                    let settings = Settings::of_node()?;
                    // The call comes through the cluster's store, with no signature and no approval.
                    let is_guarded =
                        !settings.source.trusted_keys.is_empty() || settings.approval == Some(Approval::Required);
                    ensure!(known.is_some() || !is_guarded, "its settings take no Change from others; stage it there");
                    let origin = known.map_or(Origin::Local, |it| it.origin);
                    let retry = self.stage(Offer { change, origin, bundle: None }).await?.state == State::RolledBack;
                    self.upgrade(&target(&change.name), retry).await
                }
                Purpose::Undo { name, accept_data_loss } => {
                    let is_swap = self.journal.dir(name).plan().is_ok_and(|plan| plan.store.is_some());
                    ensure!(is_swap, "it has no store swap named {name} to undo");
                    let options = RollbackOptions { accept_data_loss: *accept_data_loss, ..Default::default() };
                    self.rollback(&target(name), options).await
                }
            }
        };
        match take_part.await {
            Err(error) => call.answer(&Answer::Refused(format!("{error:#}"))).await,
            Ok(name) if self.change(&name)?.state.in_flight() => Ok(()),
            Ok(name) => {
                call.answer(&Answer::Refused(format!("{name} is already {} there", self.change(&name)?.state))).await
            }
        }
    }
}
