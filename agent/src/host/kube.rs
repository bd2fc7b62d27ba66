//! The API server.

use std::{io::Read, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use reqwest::{Method, RequestBuilder, StatusCode, header};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Mutex;

pub use super::objects::*;
use super::{
    kube_client::{CALL_LIMIT, Connection, build_direct_client, build_routed_connection},
    kubeconfig::{self, Login},
    within,
};

/// For a reply that keeps coming, over a slow link.
const TRANSFER_LIMIT: Duration = Duration::from_secs(300);
pub const MAX_REPLY_BYTES: usize = 64 << 20;

pub struct Kube {
    server: String,
    client: reqwest::Client,
    /// Used instead of `client` if the kubeconfig has a `proxy-url` or a `tls-server-name`.
    routed: Option<Connection>,
    login: Option<Login>,
    token: Mutex<Option<String>>,
}

/// The API server answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{message} ({code})")]
struct Rejection {
    code: StatusCode,
    message: String,
}

pub fn rejection(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Rejection>().map(|rejection| rejection.code)
}

impl Kube {
    pub fn new(kubeconfig: &Path) -> Result<Self> {
        let config = kubeconfig::load(kubeconfig)?;
        let describe_failure = || format!("cannot use the kubeconfig {}", kubeconfig.display());
        Ok(Self {
            client: build_direct_client(&config).with_context(describe_failure)?,
            routed: build_routed_connection(&config).with_context(describe_failure)?,
            server: config.server,
            login: config.login,
            token: Mutex::default(),
        })
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<reqwest::Response> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.call(self.request(method, path).header("content-type", kind), body).await
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        match &self.routed {
            Some(Connection { client, base_url }) => client.request(method, format!("{base_url}{path}")),
            None => self.client.request(method, format!("{}{path}", self.server)),
        }
    }

    pub async fn stream(&self, path: &str, limit: Duration) -> Result<reqwest::Response> {
        self.call(self.request(Method::GET, path).timeout(limit), None).await
    }

    /// Leaves the pod's other conditions alone.
    pub async fn set_condition(&self, pod: &Pod, condition: Value) -> Result<()> {
        let Metadata { name, namespace, uid, .. } = &pod.metadata;
        let request = self.request(Method::PATCH, &format!("/api/v1/namespaces/{namespace}/pods/{name}/status"));
        let patch = json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } });
        self.call(request.header("content-type", "application/strategic-merge-patch+json"), Some(&patch))
            .await
            .map(drop)
    }

    async fn call(&self, mut request: RequestBuilder, body: Option<&Value>) -> Result<reqwest::Response> {
        if let Some(login) = &self.login {
            let mut token = self.token.lock().await;
            request = request.bearer_auth(match &*token {
                // A tokenFile is rotated in place, so only a program's token is cached.
                Some(token) if matches!(login, Login::Exec(_)) => token,
                _ => token.insert(login.token().await?),
            });
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        let response = request.send().await.map_err(|error| anyhow::Error::from(error).root_cause().to_string());
        let response =
            response.map_err(|cause| anyhow::anyhow!("the API server at {} is unreachable: {cause}", self.server))?;
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        // A token from a program may last only minutes.
        self.token.lock().await.take_if(|_| code == StatusCode::UNAUTHORIZED);
        let status: Value = response.json().await.unwrap_or_default();
        let causes = status["details"]["causes"].as_array().into_iter().flatten();
        let messages: Vec<&str> = [&status].into_iter().chain(causes).filter_map(|it| it["message"].as_str()).collect();
        Err(Rejection { code, message: messages.join(" ") }.into())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let request = self.request(Method::GET, path).header(header::ACCEPT_ENCODING, "gzip").timeout(TRANSFER_LIMIT);
        let response = within(CALL_LIMIT, async { Ok(self.call(request, None).await) }).await;
        let mut response = response.with_context(|| format!("the API server at {} is unreachable", self.server))??;
        let read = async {
            let mut body = Vec::new();
            while body.len() <= MAX_REPLY_BYTES
                && let Some(chunk) = within(CALL_LIMIT, async { Ok(response.chunk().await?) }).await?
            {
                body.extend(chunk);
            }
            if response.headers().contains_key(header::CONTENT_ENCODING) {
                let packed = std::mem::take(&mut body);
                flate2::read::GzDecoder::new(&packed[..]).take(MAX_REPLY_BYTES as u64 + 1).read_to_end(&mut body)?;
            }
            ensure!(body.len() <= MAX_REPLY_BYTES, "it is larger than {} MiB", MAX_REPLY_BYTES >> 20);
            Ok(serde_json::from_slice(&body)?)
        };
        read.await.with_context(|| format!("cannot read {path}"))
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        self.send(Method::PATCH, path, Some(patch)).await.map(drop)
    }

    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T> {
        self.send(Method::POST, path, Some(object)).await?.json().await.with_context(|| format!("cannot read {path}"))
    }

    /// An object that is not there is deleted already.
    pub async fn delete(&self, path: &str) -> Result<()> {
        let deleted = self.send(Method::DELETE, path, None).await.map(drop);
        deleted.or_else(|error| if rejection(&error) == Some(StatusCode::NOT_FOUND) { Ok(()) } else { Err(error) })
    }

    pub async fn is_ready(&self) -> Result<()> {
        self.probe("/readyz").await.context("the API server is not ready")
    }

    /// The same credentials, for a direct connection to another server.
    pub fn at(self, server: String) -> Self {
        Self { server, routed: None, ..self }
    }

    pub async fn node(&self, name: &str) -> Result<Node> {
        self.get(&format!("/api/v1/nodes/{name}")).await
    }

    /// Fails with a conflict if the Node has changed since it was read.
    pub async fn patch_node(&self, node: &Node, annotations: Value, spec: Value) -> Result<()> {
        let metadata = json!({ "resourceVersion": node.metadata.resource_version, "annotations": annotations });
        self.patch(&format!("/api/v1/nodes/{}", node.metadata.name), &json!({ "metadata": metadata, "spec": spec }))
            .await
    }

    /// `path` has a query.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            let page: List<T> = self.get(&format!("{path}&limit=500&continue={next}")).await?;
            items.extend(page.items);
            match page.metadata["continue"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => next = token.into(),
                None => return Ok(items),
            }
        }
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list("/api/v1/nodes?").await
    }

    /// For a path whose answer is not JSON.
    pub async fn probe(&self, path: &str) -> Result<()> {
        self.send(Method::GET, path, None).await.map(drop)
    }

    pub async fn has_one_node(&self) -> Result<bool> {
        Ok(self.get::<List<Node>>("/api/v1/nodes?limit=2").await?.items.len() == 1)
    }

    pub async fn count_control_planes(&self) -> Result<usize> {
        Ok(self.list::<Node>("/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane").await?.len())
    }

    /// Served from the API server's cache, so it costs the same in a cluster of any size, and may lag by a moment.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>> {
        let path = format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}");
        Ok(self.get::<List<Pod>>(&path).await?.items)
    }

    /// The uid keeps a retry from hitting a replacement of the same name.
    pub async fn evict(&self, pod: &Pod) -> Result<()> {
        let Metadata { name, namespace, uid, .. } = &pod.metadata;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": { "name": name, "namespace": namespace },
            "deleteOptions": { "preconditions": { "uid": uid } },
        });
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
        self.send(Method::POST, &path, Some(&eviction)).await.map(drop)
    }
}

#[derive(Deserialize)]
struct List<T> {
    metadata: Value,
    items: Vec<T>,
}
