//! Asks a local program how it is, as the kubelet's probes do.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

const LIMIT: Duration = Duration::from_secs(2);

/// It sends no secret, so it need not know who answers. `identity` is a client's certificate and key, in PEM.
pub async fn get(url: &str, identity: Option<&[u8]>) -> Result<reqwest::Response> {
    let mut client = reqwest::Client::builder().tls_danger_accept_invalid_certs(true).tls_info(true).no_proxy();
    if let Some(pem) = identity {
        client = client.identity(reqwest::Identity::from_pem(pem)?);
    }
    let client = client.redirect(reqwest::redirect::Policy::none()).timeout(LIMIT).build()?;
    let response = client.get(url).send().await;
    response.map_err(|error| anyhow!("{url} does not answer: {}", anyhow::Error::from(error).root_cause()))
}

pub async fn check(url: &str) -> Result<()> {
    let status = get(url, None).await?.status();
    ensure!(status.as_u16() < 400, "{url} answers {status}");
    Ok(())
}
