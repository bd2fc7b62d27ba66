//! kubectl's flags for choosing a cluster and a user.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kube::config::{self, KubeConfigOptions, Kubeconfig};
use quanty_controller::cluster::Cluster;

#[derive(clap::Args)]
#[command(next_help_heading = "As for kubectl")]
pub struct Connection {
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    #[arg(long, global = true)]
    context: Option<String>,
    #[arg(long, global = true)]
    cluster: Option<String>,
    #[arg(long, global = true)]
    user: Option<String>,
    #[arg(long, short, global = true)]
    server: Option<String>,
    #[arg(long, global = true)]
    token: Option<String>,
    #[arg(long = "as", global = true)]
    as_user: Option<String>,
    #[arg(long, global = true)]
    as_group: Vec<String>,
    #[arg(long, global = true)]
    certificate_authority: Option<String>,
    #[arg(long, global = true)]
    client_certificate: Option<String>,
    #[arg(long, global = true)]
    client_key: Option<String>,
    #[arg(long, global = true)]
    tls_server_name: Option<String>,
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
    #[arg(long, global = true)]
    request_timeout: Option<humantime::Duration>,
    /// Has no effect, since a Rollout is in no namespace
    #[arg(long, short, global = true)]
    namespace: Option<String>,
}

impl Connection {
    pub async fn open(self) -> Result<Cluster> {
        let options = KubeConfigOptions { context: self.context, cluster: self.cluster, user: self.user };
        let mut file = match self.kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            Ok(file) if !file.contexts.is_empty() => file,
            _ if self.server.is_some() => Kubeconfig::from_yaml(
                "{current-context: a, contexts: [{name: a, context: {cluster: a}}], clusters: [{name: a, cluster: {}}]}",
            )?,
            read => read.context("cannot read the kubeconfig")?,
        };
        for cluster in file.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()) {
            cluster.server = self.server.clone().or(cluster.server.take());
            cluster.tls_server_name = self.tls_server_name.clone().or(cluster.tls_server_name.take());
            cluster.insecure_skip_tls_verify = self.insecure_skip_tls_verify.or(cluster.insecure_skip_tls_verify);
            if self.certificate_authority.is_some() {
                (cluster.certificate_authority, cluster.certificate_authority_data) =
                    (self.certificate_authority.clone(), None);
            }
        }
        let mut config =
            kube::Config::from_custom_kubeconfig(file, &options).await.context("cannot use the kubeconfig")?;
        if self.token.is_some() || self.client_certificate.is_some() {
            let (token, client_certificate, client_key) =
                (self.token.map(Into::into), self.client_certificate, self.client_key);
            config.auth_info = config::AuthInfo { token, client_certificate, client_key, ..Default::default() };
        }
        if self.as_user.is_some() {
            (config.auth_info.impersonate, config.auth_info.impersonate_groups) = (self.as_user, Some(self.as_group));
        }
        config.read_timeout = self
            .request_timeout
            .map(Into::into)
            .filter(|it: &std::time::Duration| !it.is_zero())
            .or(config.read_timeout);
        Ok(Cluster(config.try_into()?))
    }
}
