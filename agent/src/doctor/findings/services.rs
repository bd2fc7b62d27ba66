//! Findings about the runtime, the kubelet, the store, the control plane and the Node.

use std::{collections::BTreeSet, path::Path};

use quanty_api::Finding;

use super::{
    Analysis,
    evidence::{Cause, classify_written_file, find_cause},
};
use crate::{
    doctor::observation::{CertificateOwner, NetworkFailure, StaticPodFailure, StoreFailure, UnitFailure},
    runtimes::UNIT_DIR,
};

impl Analysis<'_> {
    /// Follows the dependencies upwards, and skips each service that depends on one that is already reported.
    pub(super) fn report_services(&mut self, invalid_certificates: &BTreeSet<CertificateOwner>) {
        let services = &self.observation.services;
        let is_kubelet_certificate_invalid = invalid_certificates.contains(&CertificateOwner::Kubelet);
        let is_control_plane_certificate_invalid = invalid_certificates.contains(&CertificateOwner::ControlPlane);

        if let Some(runtime) = &services.runtime {
            self.report_runtime(runtime);
        } else if let Some(kubelet) = &services.kubelet
            && (kubelet.is_stopped || !is_kubelet_certificate_invalid)
        {
            self.report_unit("the kubelet is down", kubelet);
        }
        if let Some(program) = &services.missing_oci_runtime {
            let problem = format!("the OCI runtime {program} is missing or not executable, so no container can start");
            self.add_finding(problem, None, format!("install {program} again"));
        }
        if let Some(network) = &services.network {
            self.report_network(network);
        }
        for store in &services.stores {
            if store.failure.is_stopped || store.lost_data_directory.is_some() || !is_control_plane_certificate_invalid
            {
                self.report_store(store);
            }
        }

        let can_run_pods =
            services.runtime.is_none() && services.kubelet.is_none() && services.missing_oci_runtime.is_none();
        if !can_run_pods || !services.stores.is_empty() || is_control_plane_certificate_invalid {
            return;
        }
        if let Some(pod) = services.static_pods.iter().find(|pod| matches!(&*pod.name, "etcd" | "kube-apiserver")) {
            return self.report_static_pod(pod);
        }
        if is_kubelet_certificate_invalid {
            return;
        }
        if let Some(error) = &services.api_server_error {
            return self.add_finding(error.clone(), None, "check the network and the control plane".into());
        }
        for pod in &services.static_pods {
            self.report_static_pod(pod);
        }
        if let Some(node) = &services.node
            && let Some(reason) = &node.not_ready_reason
            && services.network.is_none()
        {
            let next = format!("kubectl describe node {}", node.name);
            self.add_finding(format!("the node is NotReady: {reason}"), None, next);
        }
    }

    fn report_runtime(&mut self, runtime: &UnitFailure) {
        let mut finding = self.explain_unit_failure("the runtime is dead", runtime);
        // A kubelet that crashed for lack of its runtime restarts by itself. One that was stopped does not.
        if let Some(kubelet) = &self.observation.services.kubelet
            && kubelet.is_stopped
            && kubelet.unit != runtime.unit
        {
            finding.problem += &format!("; {} is stopped too", kubelet.unit);
            let separator = if runtime.is_stopped { " " } else { "; then run: systemctl start " };
            finding.next += &format!("{separator}{}", kubelet.unit);
        }
        self.findings.push(finding);
    }

    fn report_unit(&mut self, summary: &str, failure: &UnitFailure) {
        let finding = self.explain_unit_failure(summary, failure);
        self.findings.push(finding);
    }

    fn explain_unit_failure(&mut self, summary: &str, failure: &UnitFailure) -> Finding {
        let UnitFailure { unit, is_stopped, symptoms } = failure;
        if *is_stopped {
            let problem = format!("{summary}: {unit} is stopped");
            return Finding { problem, logs: Vec::new(), implicated: None, next: format!("systemctl start {unit}") };
        }
        let history = &self.observation.history;
        let restart = format!(", then run: systemctl restart {unit}");
        let mut finding = Finding {
            problem: format!("{summary}: {}", symptoms.error),
            logs: symptoms.logs.clone(),
            implicated: None,
            next: format!("fix the error in its log{restart}"),
        };
        let cause = find_cause(symptoms, &history.written_files);
        let unit_file = Path::new(UNIT_DIR).join(unit);
        if matches!(cause, Cause::Unknown)
            && let Some(file) = history.written_files.iter().find(|file| file.path == unit_file && !file.is_committed)
        {
            // The unit that fails exists only because of this change.
            finding.implicated = Some(file.change.clone());
            finding.next += &format!("; if it still fails, run: {}", history.format_rollback(&file.change));
        }
        self.attribute_finding(finding, cause, &restart)
    }

    /// Rewrites `finding` for its `cause`. `follow_up` is what to do after a file has been corrected.
    fn attribute_finding(&mut self, mut finding: Finding, cause: Cause, follow_up: &str) -> Finding {
        let history = &self.observation.history;
        match cause {
            Cause::Unknown => {}
            Cause::OtherFile(path) => finding.next = format!("correct {}{follow_up}", path.display()),
            Cause::ChangedFile(file) => {
                finding.problem += &format!("; {} wrote {}", file.change, file.path.display());
                finding.implicated = Some(file.change.clone());
                finding.next = history.format_rollback(&file.change);
            }
            Cause::DriftedFile(file) => {
                finding.problem.extend(file.describe_drift().map(|drift| format!("; {drift}")));
                finding.implicated = Some(file.change.clone());
                finding.next = format!("correct {}{follow_up}", file.path.display());
                self.reported_files.insert(file.path.clone());
            }
        }
        finding
    }

    fn report_network(&mut self, network: &NetworkFailure) {
        let directory = network.config_directory.display();
        let finding = Finding {
            problem: network.error.clone(),
            logs: Vec::new(),
            implicated: None,
            next: format!("restore the CNI configuration in {directory}, or restart the pod that installs it"),
        };
        let written_files = self.observation.history.written_files.iter();
        let cni_files = written_files.filter(|file| file.path.starts_with(&network.config_directory));
        let cause = cni_files.max_by_key(|file| file.drift.is_some()).map_or(Cause::Unknown, classify_written_file);
        let finding = self.attribute_finding(finding, cause, "");
        self.findings.push(finding);
    }

    fn report_store(&mut self, store: &StoreFailure) {
        let history = &self.observation.history;
        let Some(directory) = &store.lost_data_directory else {
            let mut finding = self.explain_unit_failure("the store is down", &store.failure);
            if !store.failure.is_stopped && !store.is_committed && !store.is_served {
                // No ordinary rollback works while the store is down.
                finding.implicated = Some(store.change.clone());
                finding.next = format!(
                    "fix the error in its log, then run: systemctl restart {}; if its data is corrupt, run: {}",
                    store.failure.unit,
                    history.format_lossy_rollback(&store.change)
                );
            }
            return self.findings.push(finding);
        };
        let next = if store.is_committed {
            format!("restore {} from a backup, then run: systemctl start {}", directory.display(), store.failure.unit)
        } else if store.is_served {
            history.format_rollback(&store.change)
        } else {
            history.format_lossy_rollback(&store.change)
        };
        let problem = format!("the store's data in {} is gone: {}", directory.display(), store.failure.symptoms.error);
        self.add_finding(problem, (!store.is_committed).then_some(&store.change), next);
    }

    fn report_static_pod(&mut self, pod: &StaticPodFailure) {
        let manifest = pod.manifest.display();
        let finding = Finding {
            problem: format!("the static pod {} is down: {}", pod.name, pod.symptoms.error),
            logs: pod.symptoms.logs.clone(),
            implicated: None,
            next: if pod.symptoms.logs.is_empty() {
                format!("check {manifest}, and the kubelet's log for why it does not run")
            } else {
                format!("fix the error in its log; its manifest is {manifest}")
            },
        };
        let cause = find_cause(&pod.symptoms, &self.observation.history.written_files);
        let finding = self.attribute_finding(finding, cause, "; the kubelet restarts the pod by itself");
        self.findings.push(finding);
    }
}
