//! Every step that plans are made of: its fields, its words, and what carries it out.
//!
//! - A step is safe to repeat, and safe after it was cut off halfway.
//! - Plans are stored, so its name and fields are a format: add to them, and never change what they mean.
//! - Anyone who may read the status sees its words, so they hold no content and no arguments.

use std::{fmt, path::PathBuf, slice, time::Duration};

use anyhow::Result;
use quanty_api::{CgroupDriver, Check, Drain, Sha256, State};
use serde::{Deserialize, Serialize};

use crate::{
    engine::Report,
    host::{archive, disk, packages},
    inspect::{
        addons::{AddonField, Addons},
        health::DnsQuery,
    },
    plan::{CertificateProof, Content, Kubeadm, KubeletConfigMerge, KubeletProof, NodeCheck, Proof, StaticPodProof},
    run::{self, Host, UNIT_START_LIMIT},
    runtimes::Runtime,
    store::{Act, snapshot::Snapshot},
};

/// Makes the enum, its `Display` and its `run` from one list.
macro_rules! steps {
    (|$host:ident, $report:ident| $(
        $(#[$doc:meta])*
        $name:ident $({ $($field:ident: $type:ty),* })? $(($whole:ident: $whole_type:ty))?
            => ($($words:tt)*), $run:expr;
    )*) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "do", rename_all = "kebab-case")]
        pub enum Step {
            $($(#[$doc])* $name $({ $($field: $type),* })? $(($whole_type))?,)*
        }

        impl fmt::Display for Step {
            #[expect(unused_variables)]
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$name $({ $($field),* })? $(($whole))? => write!(f, $($words)*),)* }
            }
        }

        impl Step {
            pub async fn run(&self, $host: &Host, $report: &Report) -> Result<()> {
                match self { $(Self::$name $({ $($field),* })? $(($whole))? => $run,)* }
            }
        }
    };
}

steps! { |host, report|
    /// `mode` is for a new file. What was there before is saved with the plan.
    WriteFile { path: PathBuf, content: String, mode: u32 }
        => ("write {}", path.display()), disk::write(path, content.as_bytes(), *mode);
    /// As `WriteFile`, but a `mode` also holds for a file that exists.
    PlaceFile { path: PathBuf, content: Content, mode: Option<u32> }
        => ("write {}", path.display()), run::files::place(host, path, content, *mode);
    RestoreFile { path: PathBuf }
        => ("put back {}", path.display()), host.restore_file(path, report);
    /// Unlike `Remove`, it has the file saved with the plan.
    DeleteFile { path: PathBuf } => ("delete {}", path.display()), disk::remove(path);
    /// Its undo is the opposite replacement, which leaves later edits by others alone. The file may be missing.
    ReplaceText { path: PathBuf, from: String, to: String }
        => ("update {}", path.display()), run::files::replace_text(path, from, to);
    InstallPrograms { download: Sha256, program: String, into: PathBuf }
        => ("unpack the programs into {}", into.display()),
        archive::install_programs(&host.dir.download(download), program, into);
    Remove { path: PathBuf }
        => ("remove {}", path.display()), disk::settle_write(path).and_then(|()| disk::remove(path));

    ReloadUnits => ("reload systemd's units"), host.systemd().await?.reload().await;
    StartUnit { unit: String } => ("start {unit}"), host.systemd().await?.start(unit, UNIT_START_LIMIT).await;
    StopUnit { unit: String } => ("stop {unit}"), host.systemd().await?.stop(unit).await;
    RestartUnit { unit: String } => ("restart {unit}"), host.systemd().await?.restart(unit, UNIT_START_LIMIT).await;
    /// Fails if the unit does, within a second.
    ProveUnit { unit: String } => ("prove that {unit} stays up"), run::probe::stays_up(host.systemd().await?, unit).await;
    EndUnit { unit: String } => ("stop {unit} and all its processes"), host.systemd().await?.end(unit).await;

    StartRuntime { runtime: Runtime, timeout: Duration }
        => ("start {runtime}"), run::probe::start(host.systemd().await?, runtime, *timeout).await;
    /// From the archive that was downloaded or saved at staging, or else from a registry.
    LoadImage { runtime: Runtime, image: String, download: Option<Sha256> }
        => ("load {image} into {runtime}"), run::images::load(host, runtime, image, download.as_ref()).await;
    RemoveImage { runtime: Runtime, image: String }
        => ("remove {image} from {runtime}"), run::images::remove(runtime, image).await;
    /// Copies the images that containers use, and as many of `also` as it can.
    CopyImages { from: Runtime, to: Runtime, also: Vec<String>, except: Vec<String> }
        => ("copy the images that {to} lacks from {from}"), run::images::copy(host, from, to, also, except, report).await;
    ProbeRuntime { runtime: Runtime, image: String, cgroup_driver: CgroupDriver }
        => ("run a trial container on {runtime}"),
        run::probe::run_container(&host.journal, runtime, image, *cgroup_driver).await;
    RemovePods { runtime: Runtime }
        => ("stop and remove the pods on {runtime}"), run::pods::remove(&runtime.socket, None).await;
    RemoveStaticPods { socket: PathBuf, pods: Vec<String> }
        => ("stop {}", pods.join(", ")), run::pods::remove(socket, Some(pods)).await;
    /// Ends every pod's processes and networks by force, except those that `spare` knows.
    SweepPods { spare: Option<Runtime>, cgroup_root: String, cni_plugin_dirs: Vec<PathBuf> }
        => ("clear away leftover containers and pod addresses"),
        run::pods::sweep(spare.as_ref(), cgroup_root, cni_plugin_dirs, report).await;
    MoveTornCniRecords => ("set aside CNI records that a power cut tore"),
        run::pods::move_torn_cni_records(&host.journal.displaced(), report);

    Cordon => ("cordon the node"), run::node::cordon(host).await;
    /// With `until_stopped_on`, it ends once that runtime has stopped the pods, and the next kubelet tidies up.
    Drain { drain: Drain, until_stopped_on: Option<Runtime> }
        => ("drain the node"), run::drain::drain(host, drain, until_stopped_on.as_ref(), report).await;
    /// A drain before an undo: only on a node that is well, and only while it makes progress.
    Evacuate { drain: Drain, runtime: Runtime, kubelet: String }
        => ("drain the node first"), run::drain::evacuate(host, drain, runtime, kubelet, report).await;
    Uncordon => ("uncordon the node"), run::node::uncordon(host).await;
    /// An absent one counts as empty.
    ReplaceAnnotation { key: String, from: String, to: String }
        => ("update the Node's {key}"), run::node::replace_annotation(host, key, from, to).await;
    /// In the `data` or the `spec` of an object at this path of the API, as its administrator. It may be missing.
    ReplaceInObject { object: String, from: String, to: String }
        => ("update {}", object.rsplit("/namespaces/").next().unwrap_or(object)),
        run::kubeadm::replace_in_object(object, from, to).await;

    /// What it works on is in [`crate::plan::Plan::store`].
    Store { act: Act } => ("{act}"), host.mover(report).await?.run(*act).await;
    Kubeadm(call: Kubeadm) => ("have kubeadm {}", call.purpose), run::kubeadm::run(&host.journal, call).await;
    /// With `signer`, this node signs it. Otherwise the API server is asked.
    RenewKubeletCertificate { path: PathBuf, signer: Option<Kubeadm> }
        => ("renew the kubelet's client certificate"), run::credentials::renew_kubelets(host, path, signer.as_ref()).await;
    RenewEmbeddedCertificate { path: PathBuf, signer: Option<Kubeadm> }
        => ("renew the certificate in {}", path.display()), run::credentials::renew_embedded(host, path, signer.as_ref()).await;
    MergeKubeletConfig(merge: KubeletConfigMerge)
        => ("merge the local edits into {}", merge.path.display()), run::kubeadm::merge_kubelet_config(merge);
    RestoreAddons { fields: Vec<AddonField> }
        => ("restore kube-proxy and CoreDNS"), run::addons::restore(host, fields, report).await;
    SetPackageHold { packages: Vec<String>, is_held: bool }
        => ("{} the packages {}", if *is_held { "hold" } else { "unhold" }, packages.join(", ")),
        packages::set_deb_hold(packages, *is_held).await;
    SaveEtcdSnapshot(snapshot: Snapshot) => ("take a snapshot of the store"), snapshot.save_for_etcdutl(&host.dir).await;
    SaveStore(snapshot: Snapshot) => ("take a snapshot of the store"), snapshot.save(&host.dir).await;
    /// Does nothing unless someone has accepted the loss.
    RestoreStore { snapshot: Snapshot, kubelet: String, socket: PathBuf, writers: Vec<String> }
        => ("go back to the snapshot, if the loss was accepted"),
        host.restore_store(snapshot, kubelet, socket, writers, report).await;

    ProveCertificates(proof: CertificateProof)
        => ("prove a fresh handshake with each certificate"), run::credentials::prove(host, proof).await;
    Prove(proof: Proof) => ("prove that pods run on {}", proof.runtime), run::prove::prove(host, proof, report).await;
    ProveKubelet(proof: KubeletProof)
        => ("prove that the kubelet works{}", if proof.settings.is_empty() { "" } else { ", with the new settings" }),
        run::kubelet::prove(host, proof, report).await;
    ProveStaticPods(proof: StaticPodProof)
        => ("prove the static pods of {}", file_names(&proof.manifests)), run::static_pods::prove(host, proof).await;
    VerifyNode(check: NodeCheck)
        => ("verify that the node is as healthy as before"), run::node_health::verify(host, check).await;
    VerifyAddons(addons: Addons)
        => ("verify the rollout of kube-proxy and CoreDNS"), run::addons::verify(host, addons, report).await;
    VerifyDns(query: DnsQuery) => ("verify that cluster DNS answers"), run::node_health::verify_dns(host, query).await;
    Check(check: Check)
        => ("run the check {}", program_of(check)), host.site_program(check).run(check.timeout).await.map(drop);
    /// It is told `state`.
    Hook { hook: Check, state: State }
        => ("run the hook {}", program_of(hook)),
        host.site_program(hook).env("QUANTY_STATE", state.to_string()).run(hook.timeout).await.map(drop);
}

fn file_names(paths: &[PathBuf]) -> String {
    paths.iter().filter_map(|path| path.file_name()?.to_str()).collect::<Vec<_>>().join(", ")
}

fn program_of(check: &Check) -> &str {
    check.command.first().map_or("", String::as_str)
}

impl Step {
    /// The files whose content the step changes.
    pub fn edits(&self) -> &[PathBuf] {
        match self {
            Self::ReplaceText { path, .. } | Self::DeleteFile { path } => slice::from_ref(path),
            _ => self.owns(),
        }
    }

    /// Those among them whose whole content is quanty's doing.
    pub fn owns(&self) -> &[PathBuf] {
        match self {
            Self::WriteFile { path, .. }
            | Self::PlaceFile { path, .. }
            | Self::MergeKubeletConfig(KubeletConfigMerge { path, .. })
            | Self::RenewEmbeddedCertificate { path, .. }
            | Self::RenewKubeletCertificate { path, .. } => slice::from_ref(path),
            Self::Kubeadm(call) => &call.edits,
            _ => &[],
        }
    }

    /// The text that the step writes, and where.
    pub fn text(&self) -> Option<(&PathBuf, &String)> {
        match self {
            Self::WriteFile { path, content, .. } | Self::PlaceFile { path, content: Content::Text(content), .. } => {
                Some((path, content))
            }
            Self::MergeKubeletConfig(merge) => Some((&merge.path, &merge.expected)),
            _ => None,
        }
    }

    pub fn removes(&self) -> Option<&PathBuf> {
        if let Self::Remove { path } = self { Some(path) } else { None }
    }

    /// Whether the step puts a file back, which can be done early in a boot.
    pub fn restores_file(&self) -> bool {
        matches!(self, Self::RestoreFile { .. } | Self::ReplaceText { .. })
    }

    pub fn moves_images(&self) -> bool {
        matches!(self, Self::LoadImage { .. } | Self::CopyImages { .. })
    }

    /// The units whose logs explain a failure of the step.
    pub fn units(&self) -> Vec<&str> {
        match self {
            Self::StartUnit { unit }
            | Self::StopUnit { unit }
            | Self::RestartUnit { unit }
            | Self::ProveUnit { unit } => vec![unit],
            Self::ProveKubelet(proof) => vec![&proof.unit],
            Self::StartRuntime { runtime, .. } | Self::ProbeRuntime { runtime, .. } | Self::RemovePods { runtime } => {
                vec![&runtime.unit]
            }
            Self::Prove(proof) => vec![&proof.runtime.unit, &proof.kubelet],
            _ => Vec::new(),
        }
    }
}
