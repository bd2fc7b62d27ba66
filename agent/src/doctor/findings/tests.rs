use std::time::Duration;

use quanty_api::Finding;
use serde_json::json;

use super::{
    certificates::{Status, classify_validity},
    list_findings,
};
use crate::doctor::observation::*;

const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const RUNTIME_CONFIG: &str = "/opt/quanty/runtime-swap/config.toml";
const RUNTIME_UNIT: &str = "quanty-runtime-swap.service";
const MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const SERVING_CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver.crt";

fn from_days(day_count: u64) -> Duration {
    Duration::from_secs(day_count * 86_400)
}

fn build_change(name: &str, state: &str) -> OpenChange {
    let status = json!({ "name": name, "state": state, "digest": "", "history": [] });
    OpenChange { status: serde_json::from_value(status).unwrap(), depends_on_store: name.starts_with("store") }
}

fn build_written_file(path: &str, change: &str, drift: Option<Drift>) -> WrittenFile {
    WrittenFile { path: path.into(), change: change.parse().unwrap(), is_committed: false, drift }
}

/// A healthy node on which a store swap, a runtime swap and a certificate renewal are open, in that order.
fn build_observation() -> Observation {
    let history = History {
        changes: ["certs", "swap", "store"].map(|name| build_change(name, "applied")).into(),
        written_files: vec![
            build_written_file(RUNTIME_CONFIG, "swap", None),
            build_written_file(&format!("/etc/systemd/system/{RUNTIME_UNIT}"), "swap", None),
            build_written_file(SERVING_CERTIFICATE, "certs", None),
        ],
        damaged_records: Vec::new(),
    };
    let node = Some(NodeState { name: "w1".into(), ..NodeState::default() });
    Observation {
        now: from_days(400),
        history,
        services: Services { node, ..Services::default() },
        ..Default::default()
    }
}

fn build_symptoms(log_line: &str, config_path: &str, flags: &[&str]) -> Symptoms {
    let config = ConfigFile { path: config_path.into(), flags: flags.iter().map(ToString::to_string).collect() };
    Symptoms { error: "no answer".into(), logs: vec![log_line.into()], config_files: vec![config] }
}

fn build_stopped_unit(unit: &str) -> UnitFailure {
    UnitFailure { unit: unit.into(), is_stopped: true, symptoms: Symptoms::default() }
}

fn build_failed_unit(unit: &str, symptoms: Symptoms) -> UnitFailure {
    UnitFailure { unit: unit.into(), is_stopped: false, symptoms }
}

fn build_store_failure(lost_data_directory: Option<&str>) -> StoreFailure {
    StoreFailure {
        change: "store".parse().unwrap(),
        is_committed: false,
        failure: build_stopped_unit("quanty-store-store.service"),
        lost_data_directory: lost_data_directory.map(Into::into),
        is_served: false,
    }
}

fn build_certificate(path: &str, owner: CertificateOwner, validity: Result<Validity, String>) -> Certificate {
    Certificate { path: path.into(), pair_file: None, pair_target: None, owner, validity }
}

/// Adds the effects of an API server that is down.
fn add_control_plane_outage(observation: &mut Observation, log_line: &str) {
    observation.services.node = None;
    observation.services.api_server_error = Some("connection refused".into());
    for name in ["kube-apiserver", "kube-scheduler"] {
        let symptoms = build_symptoms(log_line, MANIFEST, &["--audit-log-pth"]);
        observation.services.static_pods.push(StaticPodFailure {
            name: name.into(),
            manifest: MANIFEST.into(),
            symptoms,
        });
    }
}

fn get_node_state(observation: &mut Observation) -> &mut NodeState {
    observation.services.node.as_mut().unwrap()
}

#[track_caller]
fn assert_only_finding(observation: &Observation, implicated: Option<&str>, next: &str) -> Finding {
    let findings = list_findings(observation);
    let [finding] = &findings[..] else { panic!("expected one finding: {findings:#?}") };
    assert_eq!((finding.implicated.as_deref(), &*finding.next), (implicated, next), "{finding:#?}");
    finding.clone()
}

#[test]
fn open_changes_alone_are_no_finding() {
    assert_eq!(list_findings(&build_observation()), []);
}

#[test]
fn a_not_ready_node_is_reported_by_its_cause_if_that_is_known() {
    let mut observation = build_observation();
    get_node_state(&mut observation).not_ready_reason = Some("PLEG is not healthy".into());
    assert!(assert_only_finding(&observation, None, "kubectl describe node w1").problem.contains("PLEG"));
    observation.services.network = Some(NetworkFailure { error: "no CNI".into(), config_directory: "/cni".into() });
    assert_only_finding(
        &observation,
        None,
        "restore the CNI configuration in /cni, or restart the pod that installs it",
    );
    observation.history.written_files.push(build_written_file("/cni/10.conflist", "certs", None));
    assert_only_finding(&observation, Some("certs"), "quantyctl rollback certs");
}

#[test]
fn a_missing_oci_runtime_explains_static_pods_that_do_not_start() {
    let mut observation = build_observation();
    observation.services.missing_oci_runtime = Some("runc".into());
    add_control_plane_outage(&mut observation, "");
    assert_only_finding(&observation, None, "install runc again");
}

#[test]
fn a_cordon_is_reported_with_its_author() {
    let mut observation = build_observation();
    get_node_state(&mut observation).cordon = Some(Cordon::ByOther(Some("kured".into())));
    let finding = assert_only_finding(&observation, None, "if its maintenance is over, run: kubectl uncordon w1");
    assert!(finding.problem.contains("by kured"));
    get_node_state(&mut observation).cordon = Some(Cordon::ByChange("certs".parse().unwrap()));
    assert_only_finding(&observation, Some("certs"), "kubectl uncordon w1");
    observation.history.changes[0] = build_change("certs", "stuck");
    assert_only_finding(&observation, Some("certs"), "fix that error, then run: quantyctl rollback certs");
}

#[test]
fn stopped_units_are_started_and_implicate_no_change() {
    let mut observation = build_observation();
    add_control_plane_outage(&mut observation, "");
    observation.services.kubelet = Some(build_stopped_unit("kubelet.service"));
    assert_only_finding(&observation, None, "systemctl start kubelet.service");
    observation.services.runtime = Some(build_stopped_unit(RUNTIME_UNIT));
    assert_only_finding(&observation, None, &format!("systemctl start {RUNTIME_UNIT} kubelet.service"));
    observation.services.kubelet = Some(build_failed_unit("kubelet.service", Symptoms::default()));
    assert_only_finding(&observation, None, &format!("systemctl start {RUNTIME_UNIT}"));
}

#[test]
fn a_change_in_flight_explains_the_units_that_it_stopped() {
    let mut observation = build_observation();
    observation.history.changes[0] = build_change("certs", "applying");
    observation.services.kubelet = Some(build_stopped_unit("kubelet.service"));
    assert_only_finding(&observation, Some("certs"), "quantyctl status");
}

#[test]
fn the_remedy_for_a_bad_file_depends_on_who_wrote_it() {
    let mut observation = build_observation();
    let log_line = format!("E0108 10:00:00 run.go:72] failed to load, path: {KUBELET_CONFIG}, error: bad");
    let symptoms = build_symptoms(&log_line, KUBELET_CONFIG, &[]);
    observation.services.kubelet = Some(build_failed_unit("kubelet.service", symptoms));
    let correction = format!("correct {KUBELET_CONFIG}, then run: systemctl restart kubelet.service");
    assert_only_finding(&observation, None, &correction);

    observation.history.written_files.insert(0, build_written_file(KUBELET_CONFIG, "swap", None));
    assert_only_finding(&observation, Some("swap"), "quantyctl rollback certs && quantyctl rollback swap");
    observation.history.written_files[0].is_committed = true;
    assert_only_finding(&observation, None, &correction);
    observation.history.written_files[0].drift = Some(Drift::Edited);
    assert!(assert_only_finding(&observation, Some("swap"), &correction).problem.contains("was edited after swap"));
}

#[test]
fn only_an_error_that_names_the_whole_path_is_evidence() {
    let mut observation = build_observation();
    for log_line in [
        format!("I0108 10:00:00 serving.go:1] no error in {SERVING_CERTIFICATE}"),
        format!("level=info msg=\"failover uses {SERVING_CERTIFICATE}\""),
        format!("Loaded {SERVING_CERTIFICATE}"),
        format!("E0108 10:00:00 run.go:1] cannot read {SERVING_CERTIFICATE}.bak"),
    ] {
        let symptoms = build_symptoms(&log_line, KUBELET_CONFIG, &[]);
        observation.services.kubelet = Some(build_failed_unit("kubelet.service", symptoms));
        assert_only_finding(
            &observation,
            None,
            "fix the error in its log, then run: systemctl restart kubelet.service",
        );
    }
}

#[test]
fn a_unit_that_a_change_installed_is_restarted_before_it_is_rolled_back() {
    let mut observation = build_observation();
    observation.services.runtime = Some(build_failed_unit(RUNTIME_UNIT, build_symptoms("panic", RUNTIME_CONFIG, &[])));
    let next = format!(
        "fix the error in its log, then run: systemctl restart {RUNTIME_UNIT}; \
         if it still fails, run: quantyctl rollback certs && quantyctl rollback swap"
    );
    assert_only_finding(&observation, Some("swap"), &next);
}

#[test]
fn a_flag_in_a_static_pods_log_leads_to_its_manifest() {
    let mut observation = build_observation();
    add_control_plane_outage(&mut observation, "Error: unknown flag: --audit-log-pth");
    let next = format!("correct {MANIFEST}; the kubelet restarts the pod by itself");
    assert_eq!(assert_only_finding(&observation, None, &next).logs, ["Error: unknown flag: --audit-log-pth"]);
}

#[test]
fn a_store_is_started_if_it_has_its_data_and_rolled_back_alone_if_not() {
    let mut observation = build_observation();
    add_control_plane_outage(&mut observation, &format!("F0108 10:00:00 cannot serve {SERVING_CERTIFICATE}"));
    observation.services.stores = vec![build_store_failure(None)];
    assert_only_finding(&observation, None, "systemctl start quanty-store-store.service");
    observation.services.stores = vec![build_store_failure(Some("/data"))];
    assert_only_finding(&observation, Some("store"), "quantyctl rollback store --accept-data-loss");
    observation.history.changes[1] = build_change("store-two", "applied");
    let next =
        "quantyctl rollback certs && quantyctl rollback store-two && quantyctl rollback store --accept-data-loss";
    assert_only_finding(&observation, Some("store"), next);
}

#[test]
fn expired_certificates_are_one_finding() {
    let mut observation = build_observation();
    let expired = Validity { not_before: from_days(1), not_after: from_days(365) };
    observation.credentials.can_sign = true;
    observation.credentials.certificates = vec![
        build_certificate("/kubelet.conf", CertificateOwner::Kubelet, Ok(expired)),
        build_certificate(SERVING_CERTIFICATE, CertificateOwner::ControlPlane, Ok(expired)),
    ];
    observation.services.kubelet = Some(build_failed_unit("kubelet.service", Symptoms::default()));
    add_control_plane_outage(&mut observation, "");
    let next = r#"printf 'name = "renew-19710205000000"\ncredentials.renew = ["control-plane", "kubelet"]' | quantyctl apply -"#;
    let problem = assert_only_finding(&observation, None, next).problem;
    assert!(problem.contains("kubelet.conf expired") && problem.contains("apiserver.crt expired"), "{problem}");
}

#[test]
fn a_certificate_is_judged_by_its_own_lifetime() {
    for (not_after, now, expected) in [
        (365, 300, Status::Valid),
        (7, 6, Status::Valid),
        (365, 360, Status::Expiring),
        (365, 366, Status::Expired),
        (365, 0, Status::NotYetValid),
    ] {
        let validity = Validity { not_before: from_days(1), not_after: from_days(not_after) };
        assert_eq!(classify_validity(validity, from_days(now)), expected, "day {now} of {not_after}");
    }
}

#[test]
fn invalid_settings_and_damaged_records_hide_nothing() {
    let mut observation = build_observation();
    observation.settings_error = Some("window.toml: missing field".into());
    observation.history.damaged_records.push(DamagedRecord { change: None, error: "plan.json is damaged".into() });
    observation.services.kubelet = Some(build_stopped_unit("kubelet.service"));
    let problems: Vec<String> = list_findings(&observation).into_iter().map(|finding| finding.problem).collect();
    let expected = [
        "the kubelet is down: kubelet.service is stopped",
        "plan.json is damaged",
        "quanty's settings are invalid: window.toml: missing field",
    ];
    assert_eq!(problems, expected);
}
