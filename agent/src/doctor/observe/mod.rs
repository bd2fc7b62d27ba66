//! Reads the state of the node. Calls that can hang run concurrently, each under a short timeout.

mod certificates;
mod cluster;
mod history;
mod static_pods;
mod units;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use self::history::Plans;
use super::observation::{Observation, Volume};
use crate::{
    host::{disk, systemd::Systemd},
    inspect::{self, Facts},
    journal::Journal,
    settings::Settings,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn observe_node(journal: &Journal) -> Observation {
    let (history, plans) = history::read_history(journal);
    let mut observation = Observation {
        now: convert_to_unix_time(SystemTime::now()),
        settings_error: Settings::load_from_node().err().map(|error| format!("{error:#}")),
        history,
        ..Observation::default()
    };
    let mut directories = vec![journal.state_dir.clone(), "/etc".into(), "/var/log".into(), "/run".into()];
    directories.extend(plans.list_swaps().map(|(_, swap)| swap.new.data_dir.clone()));
    match observe_services(journal, &plans, &mut observation).await {
        Ok(data_directories) => directories.extend(data_directories),
        Err(error) => observation.inspection_errors.push(format!("{error:#}")),
    }
    measure_volumes(directories, &mut observation);
    observation
}

/// Returns the data directories of the kubelet and the runtime.
async fn observe_services(journal: &Journal, plans: &Plans, observation: &mut Observation) -> Result<Vec<PathBuf>> {
    let systemd = Systemd::connect().await?;
    // `settings_error` already reports settings that are invalid.
    let settings = Settings::of_node().unwrap_or_default();
    match inspect::inspect_host(&journal.state_dir, settings.clone()).await {
        Ok(facts) => Ok(probe_services(&systemd, &facts, plans, observation).await),
        Err(error) => {
            let unit = inspect::find_unit(&systemd, &settings).await?;
            observation.services.kubelet = Some(units::describe_unreadable_kubelet(&unit, &error).await);
            observation.services.stores = units::probe_open_stores(&systemd, plans).await?;
            Ok(Vec::new())
        }
    }
}

async fn probe_services(
    systemd: &Systemd,
    facts: &Facts,
    plans: &Plans,
    observation: &mut Observation,
) -> Vec<PathBuf> {
    let (runtime, kubelet, stores, static_pods, node) = tokio::join!(
        units::probe_runtime(systemd, facts, plans),
        units::probe_kubelet(systemd, &facts.kubelet),
        units::probe_stores(systemd, facts, plans),
        static_pods::probe_control_plane(facts),
        cluster::read_node_state(&facts.kubelet),
    );
    observation.credentials = certificates::read_credentials(facts);
    let Observation { services, inspection_errors, .. } = observation;
    let runtime = record_error(runtime, inspection_errors);
    services.runtime = runtime.failure;
    services.missing_oci_runtime = runtime.missing_oci_runtime;
    services.network = runtime.network;
    services.kubelet = record_error(kubelet, inspection_errors);
    services.stores = record_error(stores, inspection_errors);
    // Listing the pods fails whenever the runtime does.
    if services.runtime.is_none() {
        services.static_pods = record_error(static_pods, inspection_errors);
    }
    match node {
        Ok(node) => services.node = Some(node),
        Err(error) => services.api_server_error = Some(format!("{error:#}")),
    }
    [facts.kubelet.root_dir()].into_iter().chain(runtime.data_directory).collect()
}

fn record_error<T: Default>(result: Result<T>, errors: &mut Vec<String>) -> T {
    result.unwrap_or_else(|error| {
        errors.push(format!("{error:#}"));
        T::default()
    })
}

fn measure_volumes(directories: Vec<PathBuf>, observation: &mut Observation) {
    let mut devices = BTreeSet::new();
    for path in directories {
        match disk::volume(&path) {
            Ok(disk::Volume { device, free_bytes, is_read_only }) if devices.insert(device) => {
                observation.volumes.push(Volume { path, free_bytes, is_read_only });
            }
            Ok(_) => {}
            Err(error) => observation.inspection_errors.push(format!("{error:#}")),
        }
    }
}

/// A time before the epoch counts as the epoch.
fn convert_to_unix_time(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}
