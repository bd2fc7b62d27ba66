//! The proof that a restarted kubelet works, with the settings that it should have.
//!
//! It starts no test pod: on a full node, the kubelet would evict another pod to make room for a static one.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use quanty_api::Table;
use serde_json::Value;
use tokio::{net::UnixStream, time::Instant};

use super::{
    Host,
    components::ApiServerDeadline,
    prove::{check_components, check_units, missed},
};
use crate::{
    engine::Report,
    error::ProgramFailed,
    host::{
        Look,
        cri::Cri,
        health, process,
        program::{self, Program},
        vigil::Vigil,
        wait_for,
    },
    plan::KubeletProof,
};

const LIMIT: Duration = Duration::from_secs(120);
/// Time for a kubelet that is up to admit its pods again, or to turn some away. It lists them only after a second.
const SETTLE: Duration = Duration::from_millis(1500);
/// The kubelet has it here whatever its `--root-dir` is.
const DEVICE_PLUGIN_SOCKET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";

pub async fn prove(host: &Host, proof: &KubeletProof, report: &Report) -> Result<()> {
    let (systemd, unit, cri) = (host.systemd().await?, &proof.unit, Cri::new(&proof.socket));
    let (mut vigils, mut up_since, mut shortfall) = ([Vigil::over(systemd, unit).await?], None, None);
    let mut api_deadline = ApiServerDeadline::default();
    let look = async || {
        if let Some(why) = check_units(&mut vigils, proof.is_undo).await? {
            (up_since, shortfall) = (None, None);
            return Ok(Look::Waiting(why));
        }
        if let Err(error) = is_up(proof).await {
            return Ok(Look::Waiting(format!("{error:#}")));
        }
        if up_since.get_or_insert_with(Instant::now).elapsed() < SETTLE {
            return Ok(Look::Waiting("the kubelet has only just started".into()));
        }
        let listed = match proof.requires_api_server {
            true => host.fetch_node_and_pods().await.map(|(_, _, pods)| pods),
            false => host.pods().await.map(|(_, pods)| pods),
        };
        let mut pods = match listed {
            Ok(pods) => pods,
            Err(error) if proof.requires_api_server => {
                return api_deadline.check(format!("{error:#}")).map(Look::Waiting);
            }
            Err(error) => {
                report.note(format!("the node's pods were not verified: {error:#}"));
                return Ok(Look::Done(()));
            }
        };
        api_deadline.reset();
        pods.retain(|pod| !pod.is_mirror() && proof.ready_before.contains(&pod.id()));
        if let Some(pod) = pods.iter().find(|pod| pod.status.is_turned_away()).filter(|_| !proof.is_undo) {
            bail!("the kubelet turned pod {} away: {}", pod.id(), pod.status.reason);
        }
        let containers = cri.containers().await.unwrap_or_default().into_iter();
        let running: BTreeSet<String> = containers.filter(|it| it.is_running()).map(|it| it.id).collect();
        shortfall = missed(&pods, &proof.ready_before, &running);
        if shortfall.is_some() && !proof.is_undo {
            check_components(&cri, &proof.ready_before).await?;
        }
        Ok(shortfall.clone().map_or(Look::Done(()), Look::Waiting))
    };
    let began = Instant::now();
    match (wait_for(LIMIT, look).await, shortfall) {
        (Err(_), Some(note)) if proof.is_undo && began.elapsed() >= LIMIT => report.note(note),
        (outcome, _) => outcome?,
    }
    if proof.settings.is_empty() {
        return Ok(());
    }
    match process::kubelet_in(unit)? {
        Some(kubelet) => compare(&proof.settings, &settings_of(kubelet).await?),
        None => {
            report.note(format!("the kubelet is part of {unit}'s own program, so its settings were not read back"));
            Ok(())
        }
    }
}

/// The health port answers early. The socket for device plugins opens only once the cgroups and reservations are set.
async fn is_up(proof: &KubeletProof) -> Result<()> {
    UnixStream::connect(DEVICE_PLUGIN_SOCKET)
        .await
        .with_context(|| format!("the kubelet does not serve {DEVICE_PLUGIN_SOCKET}"))?;
    match &proof.health_url {
        Some(url) => health::check(url).await,
        None => Ok(()),
    }
}

/// A node has no credential for its own kubelet's /configz, which also needs the API server. So this runs that very
/// process's program with its arguments once more, in a way that makes it print its settings and give up.
async fn settings_of(pid: u32) -> Result<Value> {
    let arguments = process::command_line(pid)?.into_iter().skip(1);
    let giving_up = ["--v=5", "--logging-format=text", "--lock-file=", "--exit-on-lock-contention"].map(String::from);
    let program = Program::new([format!("/proc/{pid}/exe")].into_iter().chain(arguments).chain(giving_up));
    let log = program.run_to_its_end(LIMIT).await?.err;
    let printed =
        log.split_once("\"KubeletConfiguration\" configuration=<").and_then(|(_, rest)| rest.split_once("\n >"));
    printed.and_then(|(json, _)| serde_json::from_str(json).ok()).ok_or_else(|| {
        ProgramFailed { message: "the kubelet did not print its settings".into(), output: program::last_lines(&log) }
            .into()
    })
}

fn compare(wanted: &Table, used: &Value) -> Result<()> {
    // The run that prints them has its own logging, and hides the headers.
    for (key, value) in wanted.iter().filter(|(key, _)| !["logging", "staticPodURLHeader"].contains(&key.as_str())) {
        let found =
            field(used, key).with_context(|| format!("this kubelet has no setting {key}; check its spelling"))?;
        ensure!(agrees(value, found), "the kubelet does not use the new {key}; check the spelling of its keys");
    }
    Ok(())
}

/// They are printed under the names of Go's fields.
fn field<'a>(settings: &'a Value, key: &str) -> Option<&'a Value> {
    let name = if key == "resolvConf" { "ResolverConfig" } else { key };
    settings.as_object()?.iter().find(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

fn agrees(wanted: &Value, used: &Value) -> bool {
    match (wanted, used) {
        (Value::Object(table), _) => {
            table.iter().all(|(key, value)| field(used, key).is_some_and(|it| agrees(value, it)))
        }
        (Value::Array(items), Value::Null) => items.is_empty(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| agrees(a, b)),
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::String(a), Value::String(b)) => {
            a == b || humantime::parse_duration(a).is_ok_and(|a| humantime::parse_duration(b) == Ok(a))
        }
        _ => wanted == used,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn settings_are_compared_by_their_meaning() {
        let used = json!({ "MaxPods": 200, "SyncFrequency": "1m30s", "ResolverConfig": "/r", "SystemReserved": { "memory": "1Gi" } });
        let said = |wanted: Value| {
            compare(wanted.as_object().unwrap(), &used).map_or_else(|it| it.to_string(), |()| "ok".into())
        };
        assert_eq!(said(json!({ "maxPods": 200, "syncFrequency": "90s", "resolvConf": "/r" })), "ok");
        assert!(said(json!({ "maxPod": 200 })).contains("no setting maxPod"));
        assert!(said(json!({ "systemReserved": { "memory": "2Gi" } })).contains("does not use the new systemReserved"));
    }
}
