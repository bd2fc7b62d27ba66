//! The certificates on a node.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Facts, Kubelet, StaticPod};
use crate::host::{authority, certificate, disk, kubeconfig, process::flag, read_yaml};

const KUBECONFIGS: [&str; 4] = ["admin.conf", "super-admin.conf", "controller-manager.conf", "scheduler.conf"];
const CERTIFICATES: [&str; 7] = [
    "apiserver",
    "apiserver-kubelet-client",
    "apiserver-etcd-client",
    "front-proxy-client",
    "etcd/server",
    "etcd/peer",
    "etcd/healthcheck-client",
];

#[derive(Default)]
pub struct Certificates {
    /// kubeadm's directory, then that of a store to which quanty gave an authority of its own.
    pub directories: Vec<PathBuf>,
    /// The `.crt` files in them that kubeadm can renew.
    pub files: Vec<PathBuf>,
    pub kubeconfigs: Vec<PathBuf>,
    /// Whether this node has the key of the cluster's authority.
    pub can_sign: bool,
    /// The file with the kubelet's certificate and key. Behind any link, which the kubelet moves when it rotates them.
    pub kubelet_pair: Option<PathBuf>,
    /// Whether the kubelet's kubeconfig holds a certificate itself, as kubeadm first writes it.
    pub is_kubelet_certificate_embedded: bool,
    pub kubelet_serving: ServingCertificate,
}

/// Where the certificate that the kubelet serves with comes from.
#[derive(Default)]
pub enum ServingCertificate {
    #[default]
    Unknown,
    /// The kubelet has made it, and serves it at `url`.
    SelfSigned {
        certificate: PathBuf,
        url: String,
    },
    /// The kubelet asks the API server for one, and renews it.
    Rotated,
    Foreign(PathBuf),
}

impl Certificates {
    /// The files that `kubeadm certs renew` writes.
    pub fn list_control_plane_paths(&self) -> Vec<PathBuf> {
        self.files.iter().chain(&self.kubeconfigs).cloned().collect()
    }
}

fn get_certificate_directory(kubelet: &Kubelet) -> &Path {
    Path::new(flag(&kubelet.words, "cert-dir").unwrap_or("/var/lib/kubelet/pki"))
}

fn find_serving_certificate(kubelet: &Kubelet) -> ServingCertificate {
    let get_setting = |name: &str, key: &str| {
        let configured =
            kubelet.config.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
        flag(&kubelet.words, name).map(String::from).or(configured).filter(|value| !value.is_empty())
    };
    let has_bare_flag = kubelet.words.iter().any(|word| word == "--rotate-server-certificates");
    if has_bare_flag
        || get_setting("rotate-server-certificates", "serverTLSBootstrap").is_some_and(|value| value == "true")
    {
        return ServingCertificate::Rotated;
    }
    if let Some(path) = get_setting("tls-cert-file", "tlsCertFile") {
        return ServingCertificate::Foreign(path.into());
    }
    let path = get_certificate_directory(kubelet).join("kubelet.crt");
    match certificate::read(&path) {
        // The kubelet names its authority HOST-ca@TIME.
        Ok(found) if !found.issuer.contains("-ca@") => ServingCertificate::Foreign(path),
        Err(_) if !path.exists() => ServingCertificate::Unknown,
        _ => {
            let address = get_setting("address", "address").filter(|address| !["0.0.0.0", "::"].contains(&&**address));
            let port = get_setting("port", "port").unwrap_or("10250".into());
            let url = format!("https://{}", authority(address.as_deref().unwrap_or("127.0.0.1"), port));
            ServingCertificate::SelfSigned { certificate: path, url }
        }
    }
}

/// The `user` entry that a kubeconfig's current context selects.
pub fn find_current_user(kubeconfig: &Value) -> Option<&Value> {
    let find = |list: &str, name: &Value| kubeconfig[list].as_array()?.iter().find(|entry| entry["name"] == *name);
    let context = find("contexts", &kubeconfig["current-context"])?;
    Some(&find("users", &context["context"]["user"])?["user"])
}

pub fn inspect(facts: &Facts) -> Certificates {
    let command = facts.api_server().map(StaticPod::command_line).unwrap_or_default();
    let store = flag(&command, "etcd-certfile").filter(|file| file.contains("/quanty-store-"));
    let directories: Vec<PathBuf> = flag(&command, "tls-cert-file")
        .into_iter()
        .chain(store)
        .map(|file| disk::parent(Path::new(file)).into())
        .collect();
    let files = directories.iter().flat_map(|dir| CERTIFICATES.map(|name| dir.join(format!("{name}.crt"))));
    let kubeconfigs = KUBECONFIGS.map(|name| Path::new("/etc/kubernetes").join(name));
    let kubeconfig: Value = read_yaml(&facts.kubelet.kubeconfig).unwrap_or_default();
    let is_embedded = find_current_user(&kubeconfig)
        .is_some_and(|user| user["client-certificate-data"].is_string() && user["client-key-data"].is_string());
    let named_pair = kubeconfig::load(&facts.kubelet.kubeconfig).ok().and_then(|kubeconfig| kubeconfig.pair_file);
    // A kubelet that rotates its certificate prefers this file to an embedded one.
    let rotated_pair = get_certificate_directory(&facts.kubelet).join("kubelet-client-current.pem");
    let pair = named_pair.or((is_embedded && rotated_pair.exists()).then_some(rotated_pair));
    Certificates {
        files: files.filter(|path| path.exists()).collect(),
        kubeconfigs: kubeconfigs.into_iter().filter(|path| !command.is_empty() && path.exists()).collect(),
        can_sign: directories.first().is_some_and(|dir| dir.join("ca.key").exists()),
        kubelet_pair: pair.and_then(|path| disk::behind_links(&path).ok()),
        is_kubelet_certificate_embedded: is_embedded,
        kubelet_serving: find_serving_certificate(&facts.kubelet),
        directories,
    }
}
