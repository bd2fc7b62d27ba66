//! Renews the kubelet's certificate, and proves that certificates are in use.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use reqwest::{StatusCode, Url, tls::TlsInfo};
use serde_json::{Value, json};

use super::{Host, kubeadm, node_health::LeaseChecker};
use crate::{
    host::{
        certificate, disk, health,
        kube::Kube,
        kubeconfig,
        process::{self, flag},
        process_clock, read_yaml, retry, sockets,
    },
    inspect::{self, StaticPod},
    plan::{CertificateProof, Kubeadm},
};

const LIMIT: Duration = Duration::from_secs(90);
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const KUBELET_PORT: u16 = 10250;

/// A certificate and its key, in PEM.
async fn issue_pair(host: &Host, signer: Option<&Kubeadm>) -> Result<[Vec<u8>; 2]> {
    let Some(call) = signer else { return request(host).await };
    let printed = tempfile::NamedTempFile::new_in(&host.journal.run_dir)?;
    std::fs::write(&printed, kubeadm::output(&host.journal, call).await?)?;
    kubeconfig::load(printed.path()).map(|kubeconfig| [kubeconfig.certificate, kubeconfig.key])
}

pub async fn renew_kubelets(host: &Host, path: &Path, signer: Option<&Kubeadm>) -> Result<()> {
    disk::write(path, &issue_pair(host, signer).await?.concat(), 0o600)
}

/// Replaces the two values in the text of the kubeconfig at `path`, so that all else in it stays as it is.
pub async fn renew_embedded(host: &Host, path: &Path, signer: Option<&Kubeadm>) -> Result<()> {
    let pair = issue_pair(host, signer).await?;
    let kubeconfig: Value = read_yaml(path)?;
    let mut text = disk::read_text(path)?.unwrap_or_default();
    for (key, pem) in ["client-certificate-data", "client-key-data"].into_iter().zip(pair) {
        let old = inspect::credentials::find_current_user(&kubeconfig).and_then(|user| user[key].as_str());
        let old = old.filter(|old| !old.is_empty() && text.contains(old));
        let old = old.with_context(|| format!("{} must have its {key} on one line", path.display()))?;
        text = text.replace(old, &BASE64_STANDARD.encode(pem));
    }
    disk::write(path, text.as_bytes(), 0o600)
}

/// As the kubelet asks for one, so that the controller manager approves it.
async fn request(host: &Host) -> Result<[Vec<u8>; 2]> {
    let (kube, key) = (host.kube().await?.0, KeyPair::generate()?);
    let mut subject = CertificateParams::default();
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    subject.distinguished_name.push(DnType::CommonName, format!("system:node:{}", host.plan.node));
    let spec = json!({
        "request": BASE64_STANDARD.encode(subject.serialize_request(&key)?.pem()?),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    });
    let created: Value =
        kube.create(REQUESTS, &json!({ "metadata": { "generateName": "quanty-" }, "spec": spec })).await?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    let issued = async || {
        let request: Value = kube.get(&format!("{REQUESTS}/{name}")).await?;
        let certificate = request["status"]["certificate"].as_str();
        Ok(BASE64_STANDARD
            .decode(certificate.with_context(|| format!("nobody has signed {name}; see `kubectl get csr`"))?)?)
    };
    Ok([retry(LIMIT, issued).await?, key.serialize_pem().into()])
}

pub async fn prove(host: &Host, proof: &CertificateProof) -> Result<()> {
    if let Some(manifest) = &proof.api_manifest {
        control_plane(host, proof, &StaticPod::read(manifest)?).await?;
    }
    if let Some((url, certificate)) = &proof.kubelet_serving {
        retry(LIMIT, async || certificate::read(certificate)).await?;
        serves(url, certificate, None).await?;
        // The kubelet syncs neither file, and would not start on an empty one.
        [certificate, &certificate.with_extension("key"), disk::parent(certificate)]
            .into_iter()
            .try_for_each(disk::sync)?;
    }
    if proof.of_kubelet {
        // The kubelet has just restarted, so it renews its Lease over a new connection.
        let pid = host.systemd().await?.main_pid(&proof.kubelet).await.unwrap_or_default();
        let mut lease = LeaseChecker::new(&host.plan.node, pid.map(process_clock::get_start_time).transpose()?);
        retry(LIMIT, async || lease.check(&Kube::new(&host.plan.kubeconfig)?).await).await?;
        host.offline.take();
    }
    Ok(())
}

async fn control_plane(host: &Host, proof: &CertificateProof, api_server: &StaticPod) -> Result<()> {
    let (command, url, (_, store)) =
        (api_server.command_line(), api_server.url(), inspect::store::endpoint(api_server)?);
    serves(&url, Path::new(flag(&command, "tls-cert-file").unwrap_or_default()), None).await?;
    if let Some(client) = store.credentials.as_ref().filter(|_| store.url.starts_with("https://127.0.0.1:")) {
        let (own, pem) =
            (disk::parent(&client.certificate).join("etcd/server.crt"), [&client.certificate, &client.key]);
        if own.exists() {
            serves(&store.url, &own, Some(&pem.map(|path| std::fs::read(path).unwrap_or_default()).concat())).await?;
        }
    }
    // The API server reads its client certificates at each handshake, and would otherwise make none for months.
    let ports: Vec<u16> =
        store.url.parse::<Url>().ok().and_then(|it| it.port()).into_iter().chain([KUBELET_PORT]).collect();
    process::running(&command)?.into_iter().try_for_each(|pid| sockets::cut_calls(pid, &ports))?;
    for path in &proof.kubeconfigs {
        let kube = Kube::new(path)?.at(url.clone());
        let calls = async || {
            kube.probe("/api").await?;
            if path.ends_with("admin.conf") {
                kube.is_ready().await?;
                kube.probe(&format!("/api/v1/nodes/{}/proxy/healthz", host.plan.node)).await?;
            }
            Ok(())
        };
        retry(LIMIT, calls).await.with_context(|| format!("{} does not work", path.display()))?;
    }
    for port in &proof.guarded_ports {
        // To turn a stranger away, the program has to ask the API server with its own certificate.
        let turns_away = async || {
            let status = health::get(&format!("https://127.0.0.1:{port}/metrics"), None).await?.status();
            ensure!(
                status == StatusCode::FORBIDDEN || status.is_success(),
                "the program on port {port} cannot call the API server"
            );
            Ok(())
        };
        retry(LIMIT, turns_away).await?;
    }
    host.offline.take();
    Ok(())
}

async fn serves(url: &str, file: &Path, identity: Option<&[u8]>) -> Result<()> {
    let wanted = certificate::read(file)?.der;
    let handshake = async || {
        let response = health::get(&format!("{url}/version"), identity).await?;
        let served = response.extensions().get::<TlsInfo>().and_then(TlsInfo::peer_certificate);
        ensure!(served == Some(&wanted), "{url} does not serve with {}", file.display());
        Ok(())
    };
    retry(LIMIT, handshake).await
}
