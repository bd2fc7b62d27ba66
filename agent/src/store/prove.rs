//! The steps after a cutover that go through the API server.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{
    Mover, Position,
    party::{Call, Purpose},
};
use crate::{
    distribution::KUBEADM_ADMIN,
    host::{
        etcd::{self, Etcd, Keys},
        kube::Kube,
        process::flag,
        retry,
    },
};

const LIMIT: Duration = Duration::from_secs(180);
pub const KUBEADM_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";

/// kubeadm's ClusterConfiguration, and the resourceVersion that it was read at.
pub async fn cluster_configuration(kube: &Kube) -> Result<(Value, Value)> {
    let map: Value = kube.get(KUBEADM_CONFIG).await?;
    let text = map["data"]["ClusterConfiguration"].as_str().context("kubeadm-config has no ClusterConfiguration")?;
    let configuration: Value = serde_saphyr::from_str(text)
        .ok()
        .filter(Value::is_object)
        .context("kubeadm's ClusterConfiguration is not valid")?;
    Ok((configuration, map["metadata"]["resourceVersion"].clone()))
}

impl Mover<'_> {
    /// This node's own, whatever is in front of the others.
    fn own_api_server(&self) -> Result<Kube> {
        let (pod, kube) = (self.swap.api_pod()?, Kube::new(Path::new(KUBEADM_ADMIN))?);
        Ok(if flag(&pod.command_line(), "advertise-address").is_some() { kube.at(pod.url()) } else { kube })
    }

    /// Writes through the API server, and finds that write in the store that should have it.
    pub(super) async fn prove(&self) -> Result<()> {
        let (swap, kube, is_new) = (self.swap, self.own_api_server()?, self.position()? == Position::New);
        let store = Etcd::new(if is_new { &swap.new.endpoint } else { &swap.old })?;
        let name = format!("quanty-proof-{}", swap.party.me);
        let (maps, key) =
            ("/api/v1/namespaces/kube-system/configmaps", format!("{}/configmaps/kube-system/{name}", swap.prefix));
        let attempt = async || {
            kube.is_ready().await?;
            kube.delete(&format!("{maps}/{name}")).await?;
            let written: Value = kube.create(maps, &json!({ "metadata": { "name": name } })).await?;
            let stored = store.get(&key).await?.map(|entry| entry.mod_revision.to_string());
            kube.delete(&format!("{maps}/{name}")).await?;
            ensure!(
                written["metadata"]["resourceVersion"].as_str() == stored.as_deref(),
                "the API server writes to another store"
            );
            // Whoever gets here first ends the call that led here, since its coordinator may have died.
            let led_here = |call: &Call| match &call.purpose {
                Purpose::Swap(_) => call.round == swap.party.round,
                Purpose::Undo { name, .. } => !is_new && **name == *swap.change,
            };
            match Call::current(&store, &swap.party).await?.filter(led_here) {
                Some(call) => call.end().await,
                None => Ok(()),
            }
        };
        retry(LIMIT, attempt).await?;
        if !is_new {
            store.write(vec![etcd::delete(Keys::one(&swap.seal_key()))]).await?;
        }
        Ok(())
    }

    /// `kubeadm upgrade` writes the manifests anew from this, and would bring back the old etcd on stale data.
    pub(super) async fn tell_kubeadm(&self) -> Result<()> {
        let [after_swap, after_undo] = &self.swap.kubeadm;
        let wanted = match self.position()? {
            Position::New => after_swap,
            Position::Returned => after_undo,
            _ => return Ok(()),
        };
        let kube = self.own_api_server()?;
        let attempt = async || {
            let (mut configuration, version) = cluster_configuration(&kube).await?;
            if std::mem::replace(&mut configuration["etcd"], wanted.clone()) != *wanted {
                let data = json!({ "ClusterConfiguration": serde_saphyr::to_string(&configuration)? });
                kube.patch(KUBEADM_CONFIG, &json!({ "metadata": { "resourceVersion": version }, "data": data }))
                    .await?;
            }
            anyhow::Ok(())
        };
        retry(LIMIT, attempt).await
    }
}
