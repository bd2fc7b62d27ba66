//! Builds the HTTP client for a kubeconfig's `server`, `proxy-url` and `tls-server-name`.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{
    ClientBuilder, Proxy, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{HOST, HeaderMap},
};
use rustls::{ClientConfig, pki_types::ServerName};

use super::{kubeconfig::Kubeconfig, tls};

/// An API server that takes longer than this to connect is taken for unreachable.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
pub const CALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Connection {
    pub client: reqwest::Client,
    /// The prefix of each request's URL.
    pub base_url: String,
}

/// Resolves every name to the addresses of one host.
struct FixedHost(String);

impl Resolve for FixedHost {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        // The client replaces port 0 with the port of the URL.
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

fn create_builder(tls_config: ClientConfig) -> ClientBuilder {
    let builder = reqwest::Client::builder().tls_backend_preconfigured(tls_config).no_proxy();
    builder.connect_timeout(CONNECT_LIMIT).timeout(CALL_LIMIT)
}

/// Ignores `proxy-url` and `tls-server-name`, which describe the route to `server` only.
pub fn build_direct_client(config: &Kubeconfig) -> Result<reqwest::Client> {
    Ok(create_builder(tls::client_config(&config.authority, &config.certificate, &config.key)?).build()?)
}

/// None if `config` needs no more than the direct client.
pub fn build_routed_connection(config: &Kubeconfig) -> Result<Option<Connection>> {
    if config.proxy_url.is_none() && config.tls_server_name.is_none() {
        return Ok(None);
    }
    let mut tls_config = tls::client_config(&config.authority, &config.certificate, &config.key)?;
    if let Some(name) = &config.tls_server_name {
        tls::require_server_name(&mut tls_config, &config.authority, name.clone())?;
    }
    let (mut builder, mut base_url) = (create_builder(tls_config), config.server.clone());
    if let Some(proxy_url) = &config.proxy_url {
        // The library's error would quote the proxy's password.
        builder = builder.proxy(Proxy::all(proxy_url.clone()).ok().context("proxy-url is not the URL of a proxy")?);
    } else if let Some(ServerName::DnsName(name)) = &config.tls_server_name {
        // The client takes SNI from the URL, so the URL gets the name and the resolver supplies the server's address.
        let mut url: Url = config.server.parse().context("server is not a URL")?;
        let host = url.host_str().context("server has no host")?.to_owned();
        let authority = url.port().map_or(host.clone(), |port| format!("{host}:{port}"));
        url.set_host(Some(name.as_ref())).context("tls-server-name is not a host name")?;
        builder = builder
            .dns_resolver(FixedHost(host.trim_matches(['[', ']']).into()))
            .default_headers(HeaderMap::from_iter([(HOST, authority.parse()?)]));
        base_url = url.as_str().trim_end_matches('/').into();
    }
    Ok(Some(Connection { client: builder.build()?, base_url }))
}

#[cfg(test)]
mod tests;
