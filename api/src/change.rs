//! A Change: what a user asks of a node.

use std::{fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{AbsolutePath, FileMode, ImageName, Name, Sha256, UnitName, Version};

/// Settings of any shape.
pub type Table = serde_json::Map<String, serde_json::Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub name: Name,
    pub runtime: Option<RuntimeSpec>,
    pub store: Option<StoreSpec>,
    pub kubernetes: Option<KubernetesSpec>,
    pub credentials: Option<Credentials>,
    /// Any fields of a KubeletConfiguration.
    #[serde(default, skip_serializing_if = "Table::is_empty")]
    pub kubelet: Table,
    #[serde(default, rename = "file", skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSpec>,
    #[serde(default, rename = "image")]
    pub images: Vec<Image>,
    #[serde(default, rename = "check")]
    pub checks: Vec<Check>,
    #[serde(default)]
    pub drain: Drain,
}

impl Change {
    /// The checksum of the archive that an `[[image]]` gives for this image.
    pub fn archive_of(&self, image: &str) -> Option<&Sha256> {
        let wanted: ImageName = image.parse().ok()?;
        self.images.iter().find(|it| it.name == wanted)?.from.as_ref().map(|source| &source.sha256)
    }

    /// For a copy that others will read.
    pub fn drop_url_secrets(&mut self) {
        let programs =
            self.runtime.iter_mut().map(|it| &mut it.from).chain(self.store.iter_mut().map(|it| &mut it.from));
        let files = self.files.iter_mut().map(|it| &mut it.from).chain(self.images.iter_mut().map(|it| &mut it.from));
        let mirror = self.kubernetes.iter_mut().filter_map(|spec| spec.mirror.as_mut());
        programs.chain(files).flatten().map(|source| &mut source.url).chain(mirror).for_each(drop_secrets);
    }

    /// Everything that staging has to fetch.
    pub fn downloads(&self) -> impl Iterator<Item = &Source> {
        let programs = self.runtime.iter().filter_map(|runtime| runtime.from.as_ref());
        let programs = programs.chain(self.store.iter().filter_map(|store| store.from.as_ref()));
        let files = self.files.iter().filter_map(|file| file.from.as_ref());
        programs.chain(files).chain(self.images.iter().filter_map(|image| image.from.as_ref()))
    }

    /// Whether it has a section that leaves running containers alone.
    pub fn changes_in_place(&self) -> bool {
        !self.kubelet.is_empty() || !self.files.is_empty() || self.credentials.is_some()
    }

    pub fn renews(&self, whose: Renewal) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| credentials.renew.contains(&whose))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// An https, http or file URL.
    #[serde(deserialize_with = "crate::read_url")]
    #[schemars(with = "String")]
    pub url: Url,
    pub sha256: Sha256,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_secrets(&self.url))
    }
}

/// Leaves out the password and the query, which is where signed URLs carry their secret.
pub fn without_secrets(url: &Url) -> String {
    format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
}

pub fn drop_secrets(url: &mut Url) {
    *url = without_secrets(url).parse().unwrap_or(url.clone());
}

/// A new container runtime, installed beside the old one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RuntimeSpec {
    pub kind: RuntimeKind,
    /// An archive of the runtime's programs. Without it, those on the node are used.
    pub from: Option<Source>,
    /// What starts containers, such as /usr/bin/crun. A bare name is looked up in the archive, then on the node.
    pub oci_runtime: Option<String>,
    /// The driver that both the runtime and the kubelet will use. The default is the kubelet's present one.
    pub cgroup_driver: Option<CgroupDriver>,
    /// Where images and containers go. The default is beside the old runtime's.
    pub data_dir: Option<AbsolutePath>,
    /// How long the runtime may take to start, and then to bring the node's pods back.
    #[serde(default = "minutes::<3>", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// Kind custom: the command that runs the runtime.
    pub command: Option<Vec<String>>,
    /// Kind custom: where it serves CRI.
    pub socket: Option<AbsolutePath>,
    /// Kind custom: the command that gives it `{image}` from `{archive}` or `{layout}`.
    pub image_import: Option<Vec<String>>,
    /// Kind custom: the command that saves `{image}` to `{archive}`.
    pub image_export: Option<Vec<String>>,
}

impl RuntimeSpec {
    pub fn program(&self) -> &str {
        self.command.iter().flatten().next().map_or(self.kind.program(), String::as_str)
    }
}

impl RuntimeKind {
    pub const NAMED: [Self; 3] = [Self::Containerd, Self::CriO, Self::Quantykube];

    pub fn program(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "crio",
            Self::Quantykube => "quantykube",
            Self::Custom => "",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeKind {
    Containerd,
    CriO,
    Quantykube,
    Custom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

impl fmt::Display for CgroupDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A new store behind the API server, run by systemd.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StoreSpec {
    pub kind: StoreKind,
    /// An archive of the store's programs. Without it, those on the node are used.
    pub from: Option<Source>,
    /// The default is beside the old store's.
    pub data_dir: Option<AbsolutePath>,
    /// The first of three free ports.
    #[serde(default = "default_store_port")]
    pub port: u16,
    /// How long each part of the copy may take.
    #[serde(default = "minutes::<15>", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// Kind custom: the command that serves `{data_dir}` on `{port}`, with `{cert}`, `{key}` and `{ca}`.
    pub command: Option<Vec<String>>,
    /// Kind custom: the command that fills `{data_dir}` with the old store's keys under their revisions.
    pub seed: Option<Vec<String>>,
}

impl StoreSpec {
    pub fn program(&self) -> &str {
        match self.kind {
            StoreKind::Etcd => "etcd",
            StoreKind::Quantykube => "quantykube",
            StoreKind::Custom => self.command.iter().flatten().next().map_or("", String::as_str),
        }
    }
}

fn default_store_port() -> u16 {
    2579
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StoreKind {
    Etcd,
    Quantykube,
    Custom,
}

/// Another version of the kubelet, kubeadm, kubectl and, where this node runs it, the control plane.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KubernetesSpec {
    pub version: Version,
    /// What a control plane passes on its way. The default is the mirror's newest release of each minor.
    #[serde(default)]
    pub via: Vec<Version>,
    /// It has the layout of the official releases, which are the default.
    #[serde(default, deserialize_with = "crate::read_optional_url")]
    #[schemars(with = "Option<String>")]
    pub mirror: Option<Url>,
    /// A directory for kubeadm's `--patches`.
    pub patches: Option<AbsolutePath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub renew: Vec<Renewal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Renewal {
    /// Its client certificate.
    Kubelet,
    /// Its certificates and kubeconfigs, and the store's. Not the authorities.
    ControlPlane,
}

/// A file to write. It has exactly one of `content`, `from` and `merge`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSpec {
    pub path: AbsolutePath,
    pub content: Option<String>,
    pub from: Option<Source>,
    /// Keys to set in a TOML, YAML or JSON file. Tables are merged, and anything else is replaced.
    pub merge: Option<Table>,
    /// For `merge`, where the file's name does not say.
    pub format: Option<FileFormat>,
    /// The default is the file's present mode. A new file gets 0644, or 0600 if it looks secret.
    pub mode: Option<FileMode>,
    /// The units to restart once every file is written, if this one changed.
    #[serde(default)]
    pub restart: Vec<UnitName>,
}

impl FileSpec {
    pub fn format(&self) -> Option<FileFormat> {
        self.format.or(match self.path.rsplit('.').next()?.to_ascii_lowercase().as_str() {
            "toml" => Some(FileFormat::Toml),
            "yaml" | "yml" => Some(FileFormat::Yaml),
            "json" | "conflist" => Some(FileFormat::Json),
            _ => None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Toml,
    Yaml,
    Json,
}

/// An image that must be on the node before anything is disturbed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Image {
    pub name: ImageName,
    /// An OCI or `docker save` archive that holds the image. Without it, the image is pulled.
    pub from: Option<Source>,
}

/// The site's own proof. Failing it undoes the change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub command: Vec<String>,
    #[serde(default = "minutes::<1>", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Drain {
    pub mode: DrainMode,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    pub delete_emptydir_data: bool,
    pub delete_unmanaged_pods: bool,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            mode: DrainMode::Auto,
            timeout: minutes::<10>(),
            delete_emptydir_data: false,
            delete_unmanaged_pods: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DrainMode {
    /// Only when containers have to stop, and the cluster has another node.
    Auto,
    Always,
    Never,
}

fn minutes<const N: u64>() -> Duration {
    Duration::from_secs(N * 60)
}
