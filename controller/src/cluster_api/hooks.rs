//! The hooks. A request may hold a join token, so none is ever logged or quoted.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    routing::post,
};
use base64::prelude::*;
use quanty_api::{Version, plan_hops};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Options, claim, management::Management, update};
use crate::cluster::{name, text};

const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";
/// Each hook, with the name of its handler.
const HANDLERS: [(&str, &str); 4] = [
    ("CanUpdateMachine", "quanty-can-update"),
    ("CanUpdateMachineSet", "quanty-can-update-set"),
    ("UpdateMachine", "quanty-update"),
    ("GenerateUpgradePlan", "quanty-plan"),
];
const TIMEOUT: Duration = Duration::from_secs(25);
/// Six objects of the 1.5 MiB that etcd takes.
const MAX_REQUEST_BYTES: usize = 9 << 20;

pub fn router(options: Arc<Options>) -> Router {
    Router::new().route(&format!("/{API_VERSION}/{{*hook}}"), post(answer)).with_state(options)
}

/// Only status 200 counts as an answer, also for a refusal.
async fn answer(State(options): State<Arc<Options>>, Path(path): Path<String>, body: Body) -> Json<Value> {
    /// It bounds the memory that callers can take.
    static TURNS: Semaphore = Semaphore::const_new(8);
    let handled = HANDLERS.iter().find(|(hook, handler)| path == format!("{}/{handler}", hook.to_lowercase()));
    let hook = handled.map(|(hook, _)| *hook).or((path == "discovery").then_some("Discovery"));
    let reply = async {
        let (hook, _turn) = (hook.context("there is no such handler; Discovery lists them")?, TURNS.acquire().await);
        let bytes = tokio::time::timeout(TIMEOUT / 5, axum::body::to_bytes(body, MAX_REQUEST_BYTES)).await;
        let bytes =
            bytes.ok().and_then(Result::ok).context("a request may be at most 9 MiB, and must arrive within 5 s")?;
        let request =
            serde_json::from_slice(&bytes).ok().filter(Value::is_object).context("the request is no JSON object")?;
        dispatch(&options, hook, request).await
    };
    let outcome =
        tokio::time::timeout(TIMEOUT - Duration::from_secs(2), reply).await.context("a cluster does not answer");
    let (mut reply, status) = match outcome.flatten() {
        Ok(reply) => (reply, "Success"),
        Err(error) => (json!({ "message": format!("{error:#}") }), "Failure"),
    };
    let kind = format!("{}Response", hook.unwrap_or_default());
    (reply["apiVersion"], reply["kind"], reply["status"]) = (API_VERSION.into(), kind.into(), status.into());
    Json(reply)
}

async fn dispatch(options: &Options, hook: &str, request: Value) -> Result<Value> {
    ensure!(
        request["kind"].is_null() || request["kind"] == format!("{hook}Request"),
        "the request is no {hook}Request"
    );
    match hook {
        "Discovery" => {
            let describe = |(hook, name)| {
                let hook = json!({ "apiVersion": API_VERSION, "hook": hook });
                // With Ignore, an outage would read as an update that has finished.
                json!({ "name": name, "requestHook": hook, "timeoutSeconds": TIMEOUT.as_secs(), "failurePolicy": "Fail" })
            };
            Ok(json!({ "handlers": HANDLERS.map(describe) }))
        }
        "GenerateUpgradePlan" => plan(options, &request),
        "UpdateMachine" => update::advance(options, &request["desired"]).await,
        _ => can_update(&request, hook == "CanUpdateMachineSet").await,
    }
}

fn plan(options: &Options, request: &Value) -> Result<Value> {
    let parse = |key: &str| {
        let given = request.get(key).filter(|it| !it.is_null() && *it != "");
        given
            .map(|it| text(it).parse::<Version>().ok().with_context(|| format!("{key} is no version such as v1.34.3")))
            .transpose()
    };
    let keys = ["fromControlPlaneKubernetesVersion", "toKubernetesVersion"];
    let (Some(from), Some(target)) = (parse(keys[0])?, parse(keys[1])?) else {
        bail!("{} are needed", keys.join(" and "))
    };
    let mut known = options.versions.clone();
    for word in text(&request["settings"]["versions"]).split([',', ' ']).filter(|word| !word.is_empty()) {
        known.push(word.parse().ok().context("the setting `versions` must be a list such as v1.33.4,v1.34.3")?);
    }
    let hops = plan_hops(&from, parse("fromWorkersKubernetesVersion")?.as_ref(), &target, &known)
        .map_err(anyhow::Error::msg)?;
    // The caller compares these two as strings, so they go back as they were spelled.
    let step = |version: &Version| match [&from, &target].iter().position(|given| *given == version) {
        Some(at) => json!({ "version": request[keys[at]] }),
        None => json!({ "version": version }),
    };
    let [control_plane, workers] =
        [hops.control_plane, hops.workers].map(|hops| hops.iter().map(step).collect::<Value>());
    Ok(json!({ "controlPlaneUpgrades": control_plane, "workersUpgrades": workers }))
}

async fn can_update(request: &Value, is_set: bool) -> Result<Value> {
    let (owner, config) =
        if is_set { ("machineSet", "bootstrapConfigTemplate") } else { ("machine", "bootstrapConfig") };
    let spec =
        |object: &Value| if is_set { object["spec"]["template"]["spec"].clone() } else { object["spec"].clone() };
    let machine = &request["current"][owner];
    ensure!(
        machine["spec"].is_object() && request["desired"][owner]["spec"].is_object(),
        "the request lacks a {owner}"
    );
    let management = Management::connect(machine).await?;
    let is_its = |node: &Value| match &node["metadata"]["annotations"] {
        notes if is_set => notes["cluster.x-k8s.io/owner-name"] == name(machine),
        notes => {
            notes["cluster.x-k8s.io/machine"] == name(machine)
                || node["spec"]["providerID"] == text(&machine["spec"]["providerID"])
        }
    };
    let Some(abilities) = management.abilities(machine, is_its, is_set).await? else {
        return Ok(json!({ "message": "quanty does not run on its nodes, or they take only signed Changes" }));
    };

    let patch = |fields: Value| {
        let whole =
            if is_set { json!({ "spec": { "template": { "spec": fields } } }) } else { json!({ "spec": fields }) };
        json!({ "patchType": "JSONMergePatch", "patch": BASE64_STANDARD.encode(whole.to_string()) })
    };
    let ([current, desired], mut reply) = (["current", "desired"].map(|side| &request[side]), json!({}));
    if claim::can_reach(&spec(&current[owner])["version"], &spec(&desired[owner])["version"], !is_set) {
        reply[format!("{owner}Patch")] = patch(json!({ "version": spec(&desired[owner])["version"] }));
    }
    if text(&desired[config]["kind"]).starts_with("KubeadmConfig") {
        let (now, wanted) = (spec(&current[config]), spec(&desired[config]));
        let is_past_gate = text(&spec(&desired[owner])["version"]).parse::<Version>().is_ok_and(|it| it.minor() >= 36);
        if let Some(fields) = claim::of_bootstrap(&now, &wanted, &abilities, is_past_gate) {
            reply[format!("{config}Patch")] = patch(fields);
        }
    }
    Ok(reply)
}
