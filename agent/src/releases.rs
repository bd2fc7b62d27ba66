//! The releases that a node passes on its way to a version, as a mirror has them.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use quanty_api::{KubernetesSpec, Source, Version, plan_hops, without_secrets};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::{
    distribution::KubeletHost,
    error::Refusal,
    host::{
        disk,
        download::{Link, is_loopback},
    },
    inspect::{Facts, versions},
    journal::ChangeDir,
    settings::Settings,
};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub version: Version,
    pub programs: BTreeMap<String, Source>,
    /// Those that this node will run. Staging learns them from the release's kubeadm.
    pub images: Vec<String>,
}

pub fn list_of(dir: &ChangeDir) -> PathBuf {
    dir.0.join("releases.json")
}

/// That of the API server where this node runs one as a pod, and otherwise the kubelet's.
pub fn present_version(facts: &Facts) -> Result<Version> {
    let by_kubeadm = facts.api_server().filter(|_| facts.kubelet.distribution.host == KubeletHost::Systemd);
    let version = by_kubeadm.map_or(facts.kubelet.version.clone(), |it| versions::of_image(&it.pod));
    version.context("this node's version is in neither the API server's image tag nor the kubelet's --version")
}

/// Asks the mirror only for a change that is not staged.
pub async fn ahead(facts: &Facts, spec: &KubernetesSpec, dir: &ChangeDir) -> Result<Vec<Release>> {
    let (present, settings) = (present_version(facts)?, Settings::of_node()?);
    let mirror = Mirror::new(Link(&settings.source), spec, facts.kubelet.distribution.name, ARCHITECTURE)?;
    let is_staged = dir.change().is_ok_and(|staged| staged.kubernetes.as_ref() == Some(spec));
    let staged: Vec<Release> = if is_staged { disk::read_json(&list_of(dir))?.unwrap_or_default() } else { Vec::new() };
    let mut known: Vec<Version> = spec.via.iter().chain(staged.iter().map(|it| &it.version)).cloned().collect();
    let mut hops = vec![spec.version.clone()];
    if facts.is_control_plane() || spec.version < present {
        for minor in present.minor() + 1..spec.version.minor() {
            if !known.iter().any(|it| it.minor() == minor) {
                known.push(
                    mirror
                        .newest(minor)
                        .await
                        .with_context(|| format!("name a release of 1.{minor} in kubernetes.via"))?,
                );
            }
        }
        hops = plan_hops(&present, None, &spec.version, &known).map_err(|why| anyhow!(why))?.control_plane;
        // The kubelet may still be behind.
        hops.extend(hops.is_empty().then(|| spec.version.clone()));
    }
    let mut releases = Vec::new();
    for version in hops.into_iter().filter(|it| *it != present || facts.kubelet.version.as_ref() != Some(it)) {
        releases.push(match staged.iter().find(|it| it.version == version) {
            Some(release) => release.clone(),
            None => mirror.release(version).await?,
        });
    }
    Ok(releases)
}

pub struct Mirror<'a> {
    link: Link<'a>,
    base: Url,
    distribution: &'a str,
    architecture: &'a str,
}

impl<'a> Mirror<'a> {
    pub fn new(link: Link<'a>, spec: &KubernetesSpec, distribution: &'a str, architecture: &'a str) -> Result<Self> {
        let official = match distribution {
            "k3s" => "https://github.com/k3s-io/k3s/releases/download",
            "rke2" => "https://github.com/rancher/rke2/releases/download",
            _ => "https://dl.k8s.io/release",
        };
        Ok(Self { link, base: spec.mirror.clone().map_or_else(|| official.parse(), Ok)?, distribution, architecture })
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path().trim_end_matches('/')));
        url
    }

    /// The scheme is checked here and not in `new`, because a staged release or a bundle needs no request.
    async fn fetch_text(&self, path: &str) -> Result<String> {
        ensure!(
            self.base.scheme() != "http" || is_loopback(&self.base),
            Refusal::Invalid(format!(
                "kubernetes.mirror, {}, is plain HTTP, so the network could replace programs that run as root; \
                 use https:// or file://, or stage a signed bundle",
                without_secrets(&self.base)
            ))
        );
        self.link.text(&self.url(path)).await
    }

    /// A directory needs no index.
    pub async fn newest(&self, minor: u64) -> Result<Version> {
        let directory = self.base.to_file_path().ok().filter(|_| self.base.scheme() == "file");
        let entries = directory.map(|path| disk::list(&path)).transpose()?.unwrap_or_default();
        let listed = entries.iter().filter_map(|path| path.file_name()?.to_str()?.parse::<Version>().ok());
        match listed.filter(|it| it.minor() == minor).max() {
            Some(version) => Ok(version),
            None => self.fetch_text(&format!("stable-1.{minor}.txt")).await?.parse().map_err(anyhow::Error::msg),
        }
    }

    pub async fn release(&self, version: Version) -> Result<Release> {
        let architecture = self.architecture;
        let sums = format!("{version}/sha256sum-{architecture}.txt");
        let official = |name| {
            let path = format!("{version}/bin/linux/{architecture}/{name}");
            (name, format!("{path}.sha256"), path)
        };
        let files = match self.distribution {
            "k3s" => vec![("k3s", sums, format!("{version}/k3s-{architecture}").replace("-amd64", ""))],
            "rke2" => vec![("rke2", sums, format!("{version}/rke2.linux-{architecture}"))],
            _ => ["kubeadm", "kubectl", "kubelet"].map(official).into(),
        };
        let mut programs = BTreeMap::new();
        for (name, sums, path) in files {
            let (text, file) = (self.fetch_text(&sums).await?, path.rsplit('/').next());
            let sha256 = checksum_in(&text, file.unwrap_or_default())
                .with_context(|| format!("the mirror's {sums} has no checksum of {name}"))?;
            programs.insert(name.into(), Source { url: self.url(&path), sha256 });
        }
        Ok(Release { version, programs, images: Vec::new() })
    }
}

/// From a bare checksum, or from what `sha256sum` prints.
fn checksum_in(text: &str, file: &str) -> Option<quanty_api::Sha256> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sha256 = words.next()?.parse().ok()?;
        words.next().is_none_or(|name| name.rsplit(['/', '*']).next() == Some(file)).then_some(sha256)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_however_it_was_saved() {
        let (ours, other) = ("ab".repeat(32), "cd".repeat(32));
        for text in [ours.clone(), ours.to_uppercase() + "\r\n", format!("{other}  k3s-images.tar\n{ours} *dist/k3s\n")]
        {
            assert_eq!(checksum_in(&text, "k3s").as_deref(), Some(&*ours));
        }
        assert_eq!(checksum_in("<html>", "k3s"), None);
    }
}
