//! The API server. Objects come as plain JSON, and each caller keeps only the fields that it reads.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{Stream, StreamExt};
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::watcher,
};
use quanty_api::fleet;
use serde_json::{Value, json};

const CALL_LIMIT: Duration = Duration::from_secs(15);
/// What one page takes in memory is most of what the controller needs.
const PAGE: u32 = 100;

/// Its API version, kind and plural.
#[derive(Clone, Copy)]
pub struct Kind<'a>(pub &'a str, pub &'a str, pub &'a str);

const RBAC: &str = "rbac.authorization.k8s.io/v1";
pub const ROLLOUT: Kind = Kind(fleet::API_VERSION, "Rollout", "rollouts");
pub const ASSIGNMENT: Kind = Kind(fleet::API_VERSION, "Assignment", "assignments");
pub const NODE: Kind = Kind("v1", "Node", "nodes");
pub const POD: Kind = Kind("v1", "Pod", "pods");
pub const EVENT: Kind = Kind("v1", "Event", "events");
pub const NAMESPACE: Kind = Kind("v1", "Namespace", "namespaces");
pub const SECRET: Kind = Kind("v1", "Secret", "secrets");
pub const SERVICE_ACCOUNT: Kind = Kind("v1", "ServiceAccount", "serviceaccounts");
pub const DEPLOYMENT: Kind = Kind("apps/v1", "Deployment", "deployments");
pub const DAEMON_SET: Kind = Kind("apps/v1", "DaemonSet", "daemonsets");
pub const REPLICA_SET: Kind = Kind("apps/v1", "ReplicaSet", "replicasets");
pub const STATEFUL_SET: Kind = Kind("apps/v1", "StatefulSet", "statefulsets");
pub const REVISION: Kind = Kind("apps/v1", "ControllerRevision", "controllerrevisions");
pub const LEASE: Kind = Kind("coordination.k8s.io/v1", "Lease", "leases");
pub const ROLE: Kind = Kind(RBAC, "Role", "roles");
pub const ROLE_BINDING: Kind = Kind(RBAC, "RoleBinding", "rolebindings");
pub const CLUSTER_ROLE: Kind = Kind(RBAC, "ClusterRole", "clusterroles");
pub const CLUSTER_ROLE_BINDING: Kind = Kind(RBAC, "ClusterRoleBinding", "clusterrolebindings");
pub const DEFINITION: Kind = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");

impl Kind<'_> {
    /// `fields` are those beside the API version and the kind.
    pub fn object(self, mut fields: Value) -> Value {
        (fields["apiVersion"], fields["kind"]) = (self.0.into(), self.1.into());
        fields
    }

    pub fn reference(self, name: &str, uid: &str) -> Value {
        self.object(json!({ "name": name, "uid": uid }))
    }
}

#[derive(Clone)]
pub struct Cluster(pub Client);

/// The objects of one kind, in one namespace or in all.
pub struct Objects {
    api: Api<DynamicObject>,
    kind: String,
}

pub enum Seen {
    Changed(Value),
    Deleted(Value),
    /// A full list begins, or has ended. Whatever it left out is gone.
    ListBegun,
    ListEnded,
}

impl Cluster {
    pub fn all(&self, kind: Kind) -> Objects {
        self.within("", kind)
    }

    pub fn own(&self, kind: Kind) -> Objects {
        self.within(fleet::NAMESPACE, kind)
    }

    pub fn within(&self, namespace: &str, Kind(api_version, kind, plural): Kind) -> Objects {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let [group, version, api_version, kind, plural] = [group, version, api_version, kind, plural].map(String::from);
        let (client, resource) = (self.0.clone(), ApiResource { group, version, api_version, kind, plural });
        let api = match namespace {
            "" => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, namespace, &resource),
        };
        Objects { api, kind: resource.kind }
    }

    /// An Event is a courtesy, so it may fail.
    pub async fn tell(&self, namespace: &str, about: Value, is_warning: bool, reason: &str, message: &str) {
        println!("{} {}: {reason}: {message}", text(&about["kind"]), text(&about["name"]));
        let event = EVENT.object(json!({
            "metadata": { "generateName": format!("{}.", text(&about["name"])).replace('.', "-") },
            "involvedObject": about,
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": { "component": "quanty-controller" },
            "firstTimestamp": crate::now(),
            "lastTimestamp": crate::now(),
            "count": 1,
        }));
        let _ = self.within(namespace, EVENT).create(event).await;
    }
}

#[derive(Debug)]
struct Rejection(u16, String);

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Rejection {}

/// The status with which the API server said no, if it answered.
pub fn rejection(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Rejection>().map(|it| it.0)
}

impl Objects {
    async fn call<T>(&self, what: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let outcome = match tokio::time::timeout(CALL_LIMIT, call).await {
            Ok(Err(kube::Error::Api(status))) => Err(Rejection(status.code, status.message).into()),
            Ok(outcome) => outcome.map_err(Into::into),
            Err(_) => Err(anyhow!("the API server does not answer")),
        };
        outcome.with_context(|| format!("cannot {}", what.replace("{}", &self.kind)))
    }

    pub async fn get(&self, name: &str) -> Result<Option<Value>> {
        match self.call(&format!("read the {{}} {name}"), self.api.get(name)).await {
            Err(error) if rejection(&error) == Some(404) => Ok(None),
            outcome => Ok(Some(json!(outcome?))),
        }
    }

    /// Keeps what `keep` makes of each object, a page at a time.
    pub async fn list<T>(&self, query: ListParams, mut keep: impl FnMut(Value) -> Option<T>) -> Result<Vec<T>> {
        // The API server's cache gives no pages.
        let (mut query, mut kept) =
            (if query.resource_version.is_some() { query } else { query.limit(PAGE) }, Vec::new());
        loop {
            let page = self.call("list each {}", self.api.list(&query)).await?;
            kept.extend(page.items.into_iter().filter_map(|object| keep(json!(object))));
            query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if query.continue_token.is_none() {
                return Ok(kept);
            }
        }
    }

    /// Nothing, if one of its name exists.
    pub async fn create(&self, object: Value) -> Result<Option<Value>> {
        match self.call("create a {}", self.api.create(&PostParams::default(), &serde_json::from_value(object)?)).await
        {
            Err(error) if rejection(&error) == Some(409) => Ok(None),
            outcome => Ok(Some(json!(outcome?))),
        }
    }

    /// Fails with a conflict unless the object still has the resourceVersion in its metadata.
    pub async fn replace(&self, object: Value) -> Result<Value> {
        let (name, object) = (name(&object).to_owned(), serde_json::from_value(object)?);
        let options = PostParams::default();
        Ok(json!(self.call(&format!("write the {{}} {name}"), self.api.replace(&name, &options, &object)).await?))
    }

    pub async fn patch(&self, name: &str, patch: Value) -> Result<Value> {
        let (options, patch) = (PatchParams::default(), Patch::Merge(patch));
        Ok(json!(self.call(&format!("write the {{}} {name}"), self.api.patch(name, &options, &patch)).await?))
    }

    pub async fn patch_status(&self, name: &str, patch: Patch<Value>) -> Result<Value> {
        let (what, options) = (format!("write the status of the {{}} {name}"), PatchParams::default());
        Ok(json!(self.call(&what, self.api.patch_status(name, &options, &patch)).await?))
    }

    /// Spares a successor of the same name.
    pub async fn delete_exactly(&self, name: &str, uid: &str) -> Result<()> {
        let preconditions = Preconditions { uid: Some(uid.into()), resource_version: None };
        self.delete_with(name, DeleteParams::background().preconditions(preconditions)).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.delete_with(name, DeleteParams::background()).await
    }

    async fn delete_with(&self, name: &str, options: DeleteParams) -> Result<()> {
        match self.call(&format!("delete the {{}} {name}"), self.api.delete(name, &options)).await {
            Err(error) if rejection(&error) == Some(404) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// It never ends: after an error it goes on, with a new list if need be.
    pub fn watch(self) -> impl Stream<Item = Seen> + Unpin {
        let (config, kind) = (watcher::Config::default().page_size(PAGE), self.kind);
        Box::pin(watcher(self.api, config).filter_map(move |event| {
            let complaint = event.as_ref().err().map(|error| format!("cannot watch each {kind}: {error}"));
            async move {
                if let Some(complaint) = complaint {
                    eprintln!("{complaint}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Some(match event.ok()? {
                    watcher::Event::Apply(object) | watcher::Event::InitApply(object) => Seen::Changed(json!(object)),
                    watcher::Event::Delete(object) => Seen::Deleted(json!(object)),
                    watcher::Event::Init => Seen::ListBegun,
                    watcher::Event::InitDone => Seen::ListEnded,
                })
            }
        }))
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub fn controller(object: &Value) -> &Value {
    items(&object["metadata"]["ownerReferences"]).iter().find(|it| it["controller"] == true).unwrap_or(&Value::Null)
}
