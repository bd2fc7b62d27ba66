//! The kinds of store: how each is run, and how it gets its first data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use quanty_api::StoreKind;

use super::Site;
use crate::{
    host::process::flag,
    plan::{text, words},
    store::SEEDED,
};

/// A lease that expires deletes all its keys in one revision, and a copy must replay that as one transaction.
pub const MAX_TXN_OPS: &str = "--max-txn-ops=1000000";

pub struct Recipe {
    pub command: Vec<String>,
    pub seed: Option<Vec<String>>,
    /// A path that exists as long as the store has its data.
    pub sign_of_data: PathBuf,
    pub needs: Vec<String>,
}

pub fn recipe(site: &Site) -> Result<Recipe> {
    let (spec, name) = (site.spec, site.spec.program());
    let program = match &spec.from {
        _ if name.starts_with('/') => name.into(),
        Some(_) => text(&site.home.join("bin").join(name)),
        None => site
            .facts
            .programs
            .get(name)
            .cloned()
            .with_context(|| format!("{name} is not on this node; install it, or name an archive in store.from"))?,
    };
    let mut recipe = match spec.kind {
        StoreKind::Etcd => etcd(site, program),
        StoreKind::Quantykube => {
            let data = "{data_dir}/store.db";
            let serve = ["serve", "--data", data, "--socket", "{data_dir}/store.sock", "--listen", "127.0.0.1:{port}"];
            let migrate = [
                "migrate",
                "--from",
                "{source}",
                "--etcd-ca",
                "{source_ca}",
                "--etcd-cert",
                "{source_cert}",
                "--etcd-key",
                "{source_key}",
            ];
            Recipe {
                command: words(
                    &[&[&*program][..], &serve, &["--cert", "{cert}", "--key", "{key}", "--client-ca", "{ca}"]]
                        .concat(),
                ),
                // It reads only from a store that has TLS over TCP.
                seed: site
                    .store
                    .endpoint
                    .url
                    .starts_with("https://")
                    .then(|| words(&[&[&*program][..], &migrate, &["--data", data]].concat())),
                sign_of_data: site.data_dir.join("store.db"),
                needs: Vec::new(),
            }
        }
        StoreKind::Custom => Recipe {
            command: [program].into_iter().chain(spec.command.iter().flatten().skip(1).cloned()).collect(),
            seed: spec.seed.clone(),
            sign_of_data: site.data_dir.join(SEEDED),
            needs: [&spec.command, &spec.seed]
                .into_iter()
                .flatten()
                .filter_map(|command| command.first().cloned())
                .collect(),
        },
    };
    recipe.needs.retain(|name| name.starts_with('/') || spec.from.is_none());
    for word in recipe.command.iter_mut().chain(recipe.seed.iter_mut().flatten()) {
        *word = placeholders(site).iter().fold(word.clone(), |word, (name, value)| word.replace(name, value));
    }
    Ok(recipe)
}

fn placeholders(site: &Site) -> Vec<(&'static str, String)> {
    let source = &site.store.endpoint;
    let mut values = vec![
        ("{data_dir}", text(&site.data_dir)),
        ("{port}", site.spec.port.to_string()),
        ("{ca}", text(&site.server.authority)),
        ("{cert}", text(&site.server.certificate)),
        ("{key}", text(&site.server.key)),
        ("{source}", source.url.split_once("://").map_or(&*source.url, |(_, address)| address).into()),
    ];
    if let Some(files) = &source.credentials {
        values.extend([
            ("{source_ca}", text(&files.authority)),
            ("{source_cert}", text(&files.certificate)),
            ("{source_key}", text(&files.key)),
        ]);
    }
    values
}

/// The old etcd's flags, with `changed` in the place of those of the same names. Its metrics port is taken.
fn like_old(old: &[String], program: String, changed: Vec<String>) -> Vec<String> {
    let name = |word: &str| word.split('=').next().unwrap_or_default().to_owned();
    let dropped =
        ["--listen-metrics-urls", "--listen-client-http-urls", "--initial-cluster", "--initial-cluster-state"];
    let dropped: Vec<String> = dropped.into_iter().chain(changed.iter().map(String::as_str)).map(name).collect();
    let mut is_dropped = false;
    let keeps = |word: &&String| {
        // A word without dashes is the value of the flag before it.
        is_dropped = if word.starts_with('-') { dropped.contains(&name(word)) } else { is_dropped };
        !is_dropped
    };
    [program].into_iter().chain(old.iter().skip(1).filter(keeps).cloned()).chain(changed).collect()
}

/// The old etcd's URLs, on another port.
fn moved(old: &[String], name: &str, port: u16) -> String {
    let urls = flag(old, name).unwrap_or_default().split(',').filter_map(|url| url.rsplit_once(':'));
    format!("--{name}={}", urls.map(|(host, _)| format!("{host}:{port}")).collect::<Vec<_>>().join(","))
}

fn etcd(site: &Site, program: String) -> Recipe {
    let (port, data_dir) = (site.spec.port, "--data-dir={data_dir}".to_owned());
    let (command, seed) = match &site.old_command {
        Some(old) => {
            let peer = moved(old, "initial-advertise-peer-urls", port + 1);
            let clients = ["listen-client-urls", "advertise-client-urls"].map(|name| moved(old, name, port));
            let changed =
                [data_dir.clone(), peer.clone(), moved(old, "listen-peer-urls", port + 1), MAX_TXN_OPS.into()];
            let name = flag(old, "name").unwrap_or("default");
            let cluster = format!("--initial-cluster={name}={}", peer.split_once('=').map_or("", |(_, url)| url));
            let restore = ["etcdutl", "snapshot", "restore", "{snapshot}"].map(String::from);
            let token = format!("--initial-cluster-token=quanty-{:08x}", site.store.party.round.id);
            let seed = restore.into_iter().chain([data_dir, format!("--name={name}"), cluster, peer, token]).collect();
            (like_old(old, program, [&changed[..], &clients].concat()), Some(seed))
        }
        None => {
            let (clients, peers) = (site.url(port), site.url(port + 1));
            let tls = |prefix: &str| {
                ["cert-file={cert}", "key-file={key}", "trusted-ca-file={ca}", "client-cert-auth"]
                    .map(|flag| format!("--{prefix}{flag}"))
            };
            let urls = [
                ("listen-client", &clients),
                ("advertise-client", &clients),
                ("listen-peer", &peers),
                ("initial-advertise-peer", &peers),
            ];
            // The old store's quota is not known. This is the most that etcd recommends.
            let fixed = [
                program,
                "--name=quanty".into(),
                data_dir,
                format!("--initial-cluster=quanty={peers}"),
                "--quota-backend-bytes=8589934592".into(),
            ];
            let urls = urls.map(|(name, url)| format!("--{name}-urls={url}"));
            (
                [
                    &fixed[..],
                    &urls,
                    &tls(""),
                    &tls("peer-"),
                    &[MAX_TXN_OPS.into(), "--experimental-watch-progress-notify-interval=5s".into()],
                ]
                .concat(),
                None,
            )
        }
    };
    Recipe { command, seed, sign_of_data: site.data_dir.join("member/snap/db"), needs: vec!["etcdutl".into()] }
}

/// The old etcd itself, with its own name and peers, on a copy of its data and a port that only quanty calls.
pub fn standby(site: &Site, old: &[String], program: &Path, data_dir: &Path) -> Vec<String> {
    let changed = vec![
        format!("--data-dir={}", data_dir.display()),
        format!("--listen-client-urls={}", site.url(site.standby_port())),
        MAX_TXN_OPS.into(),
        format!(
            "--max-request-bytes={}",
            flag(old, "max-request-bytes").and_then(|it| it.parse().ok()).unwrap_or(0u64).max(10 << 20)
        ),
    ];
    like_old(old, text(program), changed)
}
