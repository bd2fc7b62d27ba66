//! What the management cluster says, within the namespace of one Machine.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use kube::config::Kubeconfig;
use quanty_api::RuntimeKind;
use serde_json::Value;

use super::claim::Abilities;
use crate::{
    cluster::{ASSIGNMENT, Cluster, Kind, NODE, Objects, SECRET, name, rejection, text},
    rollouts::model::Assignment,
};

pub struct Management {
    cluster: Cluster,
    namespace: String,
}

/// Names come from callers, and end up in paths.
fn checked(name: &str) -> Result<&str> {
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c));
    ensure!(
        is_plain && name.len() <= 253 && name.starts_with(char::is_alphanumeric),
        "the request has an invalid name"
    );
    Ok(name)
}

impl Management {
    pub async fn connect(object: &Value) -> Result<Self> {
        let namespace = checked(text(&object["metadata"]["namespace"]))?.into();
        let client = kube::Client::try_default()
            .await
            .ok()
            .context("the extension has no kubeconfig for the management cluster")?;
        Ok(Self { cluster: Cluster(client), namespace })
    }

    pub fn objects(&self, kind: Kind) -> Objects {
        self.cluster.within(&self.namespace, kind)
    }

    pub async fn get(&self, kind: Kind<'_>, name: &str) -> Result<Option<Value>> {
        self.objects(kind).get(checked(name)?).await
    }

    async fn secret(&self, name: &str, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.get(SECRET, name).await?.and_then(|secret| BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()))
    }

    pub async fn workload_cluster(&self, machine: &Value) -> Result<Cluster> {
        let name = format!("{}-kubeconfig", text(&machine["spec"]["clusterName"]));
        let bytes = self.secret(&name, "value").await?.context("the cluster has no kubeconfig Secret yet")?;
        // The parser's errors would quote the Secret.
        let file =
            Kubeconfig::from_yaml(&String::from_utf8_lossy(&bytes)).ok().context("the kubeconfig Secret is damaged")?;
        // Whoever writes that Secret must not get at this pod's own files and credential.
        let is_self_contained = file.auth_infos.iter().filter_map(|it| it.auth_info.as_ref()).all(|user| {
            user.exec.is_none()
                && user.auth_provider.is_none()
                && [&user.token_file, &user.client_key, &user.client_certificate] == [&None; 3]
        });
        ensure!(is_self_contained, "the kubeconfig Secret refers to a file or a program");
        let config = kube::Config::from_custom_kubeconfig(file, &Default::default()).await;
        Ok(Cluster(config.ok().context("the kubeconfig Secret is incomplete")?.try_into()?))
    }

    /// What all of the nodes can do, if quanty can change all of them. With `or_all`, a set that has no node
    /// is judged by the whole cluster.
    pub async fn abilities(
        &self,
        machine: &Value,
        is_its: impl Fn(&Value) -> bool,
        or_all: bool,
    ) -> Result<Option<Abilities>> {
        let cluster = self.workload_cluster(machine).await?;
        let read = |it: Value| {
            let status = Assignment::read(&it)?.status;
            (!status.version.is_empty() && !status.needs_signature)
                .then(|| (name(&it).to_owned(), (status.runtimes, status.has_own_runtime)))
        };
        let willing: BTreeMap<_, _> = match cluster.own(ASSIGNMENT).list(Default::default(), read).await {
            Err(error) if rejection(&error) == Some(404) => return Ok(None),
            listed => listed?.into_iter().collect(),
        };
        let mut nodes =
            cluster.all(NODE).list(Default::default(), |it| Some((is_its(&it), name(&it).to_owned()))).await?;
        if !or_all || nodes.iter().any(|(is_its, _)| *is_its) {
            nodes.retain(|(is_its, _)| *is_its);
        }
        let each: Option<Vec<_>> = nodes.iter().map(|(_, name)| willing.get(name)).collect();
        let shared = |each: Vec<&(Vec<_>, bool)>| Abilities {
            runtimes: RuntimeKind::NAMED.into_iter().filter(|kind| each.iter().all(|it| it.0.contains(kind))).collect(),
            has_own_runtime: each.iter().any(|it| it.1),
        };
        Ok(each.filter(|each| !each.is_empty()).map(shared))
    }
}
