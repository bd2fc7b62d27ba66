//! A container runtime, over CRI.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use quanty_api::CgroupDriver;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use self::proto::{image_service_client::ImageServiceClient, runtime_service_client::RuntimeServiceClient, *};
use super::within;

pub mod proto {
    tonic::include_proto!("runtime.v1");
}

/// A runtime that cannot give its version in this time is taken for dead.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// The kubelet's own limit. Giving up kills the CNI plugin that is at work.
const SANDBOX_LIMIT: Duration = Duration::from_secs(120);
const PULL_LIMIT: Duration = Duration::from_secs(3600);
/// The kubelet's own limit.
const MAX_REPLY_BYTES: usize = 16 << 20;

pub struct Cri {
    socket: PathBuf,
    channel: Channel,
}

impl Cri {
    /// Connects at the first call, and again whenever the connection was lost.
    pub fn new(socket: &Path) -> Self {
        let path = socket.to_owned();
        let connector = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector);
        Self { socket: socket.to_owned(), channel }
    }

    fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    fn image_service(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    async fn call<T>(
        &self,
        what: &str,
        limit: Duration,
        call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    ) -> Result<T> {
        let reply = async { Ok(call.await.map_err(|status| anyhow!("{}", status.message()))?.into_inner()) };
        within(limit, reply).await.with_context(|| format!("the runtime at {} failed to {what}", self.socket.display()))
    }

    /// The process that serves the socket.
    pub async fn pid(&self) -> Result<u32> {
        let credentials = UnixStream::connect(&self.socket).await.and_then(|stream| stream.peer_cred());
        let pid = credentials.ok().and_then(|credentials| credentials.pid());
        Ok(pid.with_context(|| format!("nothing serves {}", self.socket.display()))?.cast_unsigned())
    }

    pub async fn version(&self) -> Result<VersionReply> {
        self.call("answer", ANSWER_LIMIT, self.runtime().version(Empty {})).await
    }

    /// Why the runtime could not run a pod now, if it says so.
    pub async fn complaint(&self) -> Result<Option<String>> {
        let reply = self.call("give its status", ANSWER_LIMIT, self.runtime().status(Empty {})).await?;
        let mut conditions = reply.status.unwrap_or_default().conditions.into_iter();
        let unmet = conditions.find(|it| !it.status && matches!(&*it.r#type, "RuntimeReady" | "NetworkReady"));
        Ok(unmet.map(|condition| format!("the runtime is not {}: {}", condition.r#type, condition.message)))
    }

    /// Only newer runtimes say.
    pub async fn cgroup_driver(&self) -> Option<CgroupDriver> {
        let reply = self.call("give its configuration", CALL_LIMIT, self.runtime().runtime_config(Empty {})).await;
        Some(match reply.ok()?.linux?.cgroup_driver() {
            proto::CgroupDriver::Systemd => CgroupDriver::Systemd,
            proto::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        })
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        Ok(self.call("list its pods", CALL_LIMIT, self.runtime().list_pod_sandbox(Empty {})).await?.items)
    }

    pub async fn sandbox_status(&self, id: &str) -> Result<SandboxStatus> {
        let reply =
            self.call("describe a pod", CALL_LIMIT, self.runtime().pod_sandbox_status(Id { id: id.into() })).await;
        Ok(reply?.status.unwrap_or_default())
    }

    /// Where a pod's probes go. One on the host's network has no address of its own.
    pub async fn get_pod_address(&self, sandbox_id: &str) -> String {
        let network = self.sandbox_status(sandbox_id).await.ok().and_then(|status| status.network);
        network.map(|network| network.ip).filter(|ip| !ip.is_empty()).unwrap_or("127.0.0.1".into())
    }

    pub async fn run_sandbox(&self, config: SandboxConfig) -> Result<String> {
        let request = RunSandbox { config: Some(config) };
        Ok(self.call("start a pod", CALL_LIMIT, self.runtime().run_pod_sandbox(request)).await?.id)
    }

    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        self.call("stop a pod", SANDBOX_LIMIT, self.runtime().stop_pod_sandbox(Id { id: id.into() })).await?;
        self.call("remove a pod", SANDBOX_LIMIT, self.runtime().remove_pod_sandbox(Id { id: id.into() }))
            .await
            .map(drop)
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.call("list its containers", CALL_LIMIT, self.runtime().list_containers(Empty {})).await?.containers)
    }

    pub async fn get_container_status(&self, id: &str) -> Result<ContainerExit> {
        let reply =
            self.call("describe a container", CALL_LIMIT, self.runtime().container_status(Id { id: id.into() })).await;
        Ok(reply?.status.unwrap_or_default())
    }

    pub async fn run_container(&self, request: CreateContainerRequest) -> Result<String> {
        let id = self.call("create a container", CALL_LIMIT, self.runtime().create_container(request)).await?;
        self.call("start a container", CALL_LIMIT, self.runtime().start_container(id.clone())).await?;
        Ok(id.id)
    }

    pub async fn stop_container(&self, id: &str, grace_seconds: u32) -> Result<()> {
        let request = StopContainerRequest { container_id: id.into(), timeout: grace_seconds.into() };
        let limit = CALL_LIMIT + Duration::from_secs(grace_seconds.into());
        self.call("stop a container", limit, self.runtime().stop_container(request)).await.map(drop)
    }

    pub async fn images(&self) -> Result<Vec<Image>> {
        Ok(self.call("list its images", CALL_LIMIT, self.image_service().list_images(Empty {})).await?.images)
    }

    pub async fn image(&self, name: &str) -> Result<Option<Image>> {
        Ok(self.call("describe an image", CALL_LIMIT, self.image_service().image_status(named(name))).await?.image)
    }

    pub async fn pull(&self, name: &str, auth: Option<Login>) -> Result<()> {
        let request = PullRequest { image: named(name).image, auth };
        self.call(&format!("pull {name}"), PULL_LIMIT, self.image_service().pull_image(request)).await.map(drop)
    }

    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.call("remove an image", CALL_LIMIT, self.image_service().remove_image(named(name))).await.map(drop)
    }
}

fn named(image: &str) -> ImageRequest {
    ImageRequest { image: Some(ImageSpec { image: image.into(), ..ImageSpec::default() }) }
}

impl Sandbox {
    /// `namespace/name`
    pub fn pod(&self) -> String {
        self.metadata.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name)).unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.as_ref().map_or("", |pod| &pod.uid)
    }

    pub fn is_static(&self) -> bool {
        self.annotations.get("kubernetes.io/config.source").is_some_and(|source| source == "file")
    }
}

impl SandboxStatus {
    pub fn on_host_network(&self) -> bool {
        let options = self.linux.and_then(|linux| linux.namespaces?.options);
        options.is_some_and(|options| options.network() == NamespaceMode::Node)
    }
}

impl Container {
    pub fn name(&self) -> &str {
        self.metadata.as_ref().map_or("", |metadata| &metadata.name)
    }

    /// How often the kubelet has restarted it.
    pub fn attempt(&self) -> u32 {
        self.metadata.as_ref().map_or(0, |metadata| metadata.attempt)
    }

    pub fn is_running(&self) -> bool {
        self.state() == ContainerState::Running
    }
}

impl Image {
    /// Runtimes differ on whether an id has the `sha256:` prefix.
    pub fn bare_id(&self) -> &str {
        self.id.trim_start_matches("sha256:")
    }

    /// Runtimes differ on whether a container names its image by id or by digest.
    pub fn is_used_by(&self, container: &Container) -> bool {
        container.image_ref.trim_start_matches("sha256:") == self.bare_id()
            || self.repo_digests.contains(&container.image_ref)
    }

    /// Every name that a pod may know it by.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.repo_tags.iter().chain(self.registry_digests())
    }

    /// Whether it was loaded from a file, so that no registry is known to have it.
    pub fn is_side_loaded(&self) -> bool {
        self.registry_digests().next().is_none()
    }

    /// containerd makes up an `import-DATE@digest` name for what it imports.
    fn registry_digests(&self) -> impl Iterator<Item = &String> {
        self.repo_digests.iter().filter(|name| !name.trim_start_matches("docker.io/library/").starts_with("import-"))
    }
}
