//! The store behind this node's API server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use serde_json::Value;

use super::StaticPod;
use crate::{
    host::{
        etcd::{Credentials, Endpoint, Etcd, Keys},
        kube::Kube,
        process::{flag, flag_values},
    },
    store::{
        cluster_configuration,
        party::{Member, Party},
    },
};

pub struct StoreFacts {
    pub api_manifest: String,
    pub servers: String,
    pub endpoint: Endpoint,
    pub prefix: String,
    /// The manifest of the etcd that this node runs for it, if it does.
    pub stacked_manifest: Option<String>,
    pub party: Party,
    pub bytes: u64,
    pub revision: u64,
    /// How many API servers use it, or will when their nodes are back.
    pub api_servers: usize,
    pub has_alarm: bool,
    /// Why each member that did not answer did not.
    pub absent_members: Vec<String>,
    pub kubeadm_etcd: Value,
    pub socket_proxy: Option<PathBuf>,
}

/// All the servers as the API server has them, and the first as quanty calls it.
pub fn endpoint(api_server: &StaticPod) -> Result<(String, Endpoint)> {
    let command = api_server.command_line();
    let servers = flag_values(&command, "etcd-servers").join(",");
    let url =
        servers.split(',').next().filter(|url| !url.is_empty()).context("the API server has no --etcd-servers")?;
    let file = |name| flag(&command, name).map(PathBuf::from);
    let credentials = || {
        Some(Credentials {
            authority: file("etcd-cafile")?,
            certificate: file("etcd-certfile")?,
            key: file("etcd-keyfile")?,
        })
    };
    let endpoint = Endpoint { url: url.into(), credentials: credentials() };
    Ok((servers, endpoint))
}

pub fn prefix(api_server: &StaticPod) -> String {
    format!("/{}", flag(&api_server.command_line(), "etcd-prefix").unwrap_or("registry").trim_matches('/'))
}

pub async fn party(store: &Etcd, etcd: &StaticPod) -> Result<Party> {
    let mut members = Vec::new();
    for member in store.members().await? {
        ensure!(
            !member.is_learner && !member.name.is_empty(),
            "a member is still joining the store; wait for it, or remove it"
        );
        let host =
            member.peer_urls.first().and_then(|url| Some(url.split_once("://")?.1.rsplit_once(':')?.0.to_owned()));
        members.push(Member {
            host: host.with_context(|| format!("the member {} has no address", member.name))?,
            name: member.name,
        });
    }
    members.sort_by(|a, b| a.name.cmp(&b.name));
    let command = etcd.command_line();
    let me = members.iter().position(|member| Some(&*member.name) == flag(&command, "name"));
    let mut party =
        Party { me: me.context("this node's etcd is not among the store's members")?, members, ..Party::default() };
    party.round = party.new_round()?;
    Ok(party)
}

pub async fn inspect(api_server: &StaticPod, etcd: Option<&StaticPod>) -> Result<StoreFacts> {
    let (servers, endpoint) = endpoint(api_server)?;
    let store = Etcd::new(&endpoint)?;
    ensure!(
        !store.has_authentication().await?,
        "the store has etcd's authentication on, and its users would not be copied; turn it off first"
    );
    let serves_it = |etcd: &&StaticPod| {
        let command = etcd.command_line();
        let mut urls = flag(&command, "listen-client-urls").unwrap_or_default().split(',');
        servers.starts_with("https://127.0.0.1:") && urls.any(|url| url.replace("0.0.0.0", "127.0.0.1") == servers)
    };
    let etcd = etcd.filter(serves_it);
    let party = match etcd {
        Some(etcd) => party(&store, etcd).await?,
        None => Party { round: Party::default().new_round()?, ..Party::default() },
    };
    let ask = async |(_, member): (usize, &Member)| {
        let answer = async { Etcd::new(&member.at(&endpoint))?.size().await };
        answer.await.err().map(|error| format!("{} is unreachable ({error:#})", member.name))
    };
    let prefix = prefix(api_server);
    let text = |pod: &StaticPod| {
        std::fs::read_to_string(&pod.manifest).with_context(|| format!("cannot read {}", pod.manifest.display()))
    };
    let kube = Kube::new(Path::new(crate::distribution::KUBEADM_ADMIN))?;
    let announced = store.range(&Keys::under(&format!("{prefix}/masterleases")), 0, 100).await?.kvs.len();
    Ok(StoreFacts {
        api_manifest: text(api_server)?,
        stacked_manifest: etcd.map(text).transpose()?,
        bytes: store.size().await?,
        revision: store.revision().await?.unsigned_abs(),
        api_servers: announced.max(kube.count_control_planes().await?),
        has_alarm: store.has_alarm().await?,
        absent_members: join_all(party.others().map(ask)).await.into_iter().flatten().collect(),
        kubeadm_etcd: cluster_configuration(&kube).await?.0["etcd"].take(),
        socket_proxy: ["/usr/lib", "/lib"]
            .iter()
            .map(|lib| Path::new(lib).join("systemd/systemd-socket-proxyd"))
            .find(|it| it.exists()),
        servers,
        endpoint,
        prefix,
        party,
    })
}
