//! The server and the credential that a kubeconfig selects.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use base64::prelude::*;
use reqwest::Url;
use rustls::pki_types::ServerName;
use serde_json::{Value, json};

use super::{disk, program::Program, read_yaml};

/// Fields that change the connection or the identity, so that ignoring one would be wrong.
const UNSUPPORTED_CLUSTER_FIELDS: [&str; 1] = ["insecure-skip-tls-verify"];
const UNSUPPORTED_USER_FIELDS: [&str; 7] =
    ["as", "as-uid", "as-groups", "as-user-extra", "auth-provider", "username", "password"];

/// The byte strings are PEM.
pub struct Kubeconfig {
    pub server: String,
    pub proxy_url: Option<Url>,
    pub tls_server_name: Option<ServerName<'static>>,
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    /// The one file that has both the certificate and the key, as a kubelet keeps them.
    pub pair_file: Option<PathBuf>,
    /// Instead of a certificate, or in addition to one.
    pub login: Option<Login>,
}

/// The source of a bearer token.
pub enum Login {
    Token(String),
    TokenFile(PathBuf),
    /// The `exec` field: a program that prints a token, as on EKS and GKE.
    Exec(Value),
}

impl Login {
    /// In the order of precedence of client-go, which runs no program for a user that has other credentials.
    fn select_source(user: &Value, directory: &Path, has_certificate: bool) -> Option<Self> {
        let token_file = get_string(user, "tokenFile").map(|file| Self::TokenFile(directory.join(file)));
        let token = get_string(user, "token").map(|token| Self::Token(token.into()));
        let exec = (user["exec"].is_object() && !has_certificate).then(|| Self::Exec(user["exec"].clone()));
        token_file.or(token).or(exec)
    }

    pub async fn token(&self) -> Result<String> {
        let exec = match self {
            Self::Token(token) => return Ok(token.clone()),
            Self::TokenFile(path) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read the tokenFile {}", path.display()))?;
                return Ok(text.trim().into());
            }
            Self::Exec(exec) => exec,
        };
        let command = exec["command"].as_str().context("the kubeconfig's `exec` has no command")?;
        let items = |key: &str| exec[key].as_array().into_iter().flatten();
        let request =
            json!({ "apiVersion": exec["apiVersion"], "kind": "ExecCredential", "spec": { "interactive": false } });
        let mut program = Program::new([command].into_iter().chain(items("args").filter_map(Value::as_str)));
        for (name, value) in items("env").filter_map(|it| it["name"].as_str().zip(it["value"].as_str())) {
            program = program.env(name, value);
        }
        // Its output is a secret, so no error has it.
        let printed =
            program.env("KUBERNETES_EXEC_INFO", request.to_string()).run_to_its_end(Duration::from_secs(10)).await?.out;
        let reply: Value = serde_json::from_str(&printed).unwrap_or_default();
        reply["status"]["token"].as_str().map(String::from).with_context(|| format!("{command} gave no token"))
    }
}

/// An empty string counts as absent.
fn get_string<'a>(entry: &'a Value, field: &str) -> Option<&'a str> {
    entry[field].as_str().filter(|text| !text.is_empty())
}

fn refuse_fields(entry: &Value, fields: &[&str]) -> Result<()> {
    let unset = [Value::Null, json!(false), json!(""), json!([]), json!({})];
    match fields.iter().find(|field| !unset.contains(&entry[**field])) {
        Some(field) => bail!(
            "quanty does not support `{field}`; use certificate-authority with a client certificate, token, tokenFile or exec"
        ),
        None => Ok(()),
    }
}

/// The error does not quote `text`, which may have a password.
fn parse_proxy_url(text: &str) -> Result<Url> {
    // `socks5h` has the proxy resolve the server's name, as client-go does for `socks5`.
    let text = text.strip_prefix("socks5://").map_or(text.into(), |rest| format!("socks5h://{rest}"));
    let url =
        Url::parse(&text).ok().filter(|url| ["http", "https", "socks5h"].contains(&url.scheme()) && url.has_host());
    url.context("`proxy-url` must be an http, https or socks5 URL")
}

fn parse_server_name(text: &str) -> Result<ServerName<'static>> {
    text.to_owned()
        .try_into()
        .with_context(|| format!("`tls-server-name` {text:?} is not a host name or an IP address"))
}

pub fn load(path: &Path) -> Result<Kubeconfig> {
    let config: Value = read_yaml(path)?;
    let select = || {
        let entry = |kind: &str, name: &Value| {
            let mut entries = config[format!("{kind}s")].as_array().into_iter().flatten();
            let found = entries.find(|entry| entry["name"] == *name).map(|entry| entry[kind].clone());
            found.with_context(|| format!("it has no {kind} named {name}"))
        };
        let pem = |entry: &Value, key: &str| -> Result<Vec<u8>> {
            if let Some(data) = entry[format!("{key}-data")].as_str() {
                return BASE64_STANDARD.decode(data).ok().with_context(|| format!("{key}-data is not base64"));
            }
            let file = disk::parent(path).join(entry[key].as_str().with_context(|| format!("it has no {key}"))?);
            std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))
        };
        let context = entry("context", &config["current-context"])?;
        let (cluster, user) = (entry("cluster", &context["cluster"])?, entry("user", &context["user"])?);
        let server = cluster["server"].as_str().context("it names no server")?.trim_end_matches('/').to_owned();
        let pair_file = user["client-certificate"].as_str().filter(|file| user["client-key"] == *file);
        refuse_fields(&cluster, &UNSUPPORTED_CLUSTER_FIELDS)?;
        refuse_fields(&user, &UNSUPPORTED_USER_FIELDS)?;
        let has_certificate =
            get_string(&user, "client-certificate").or(get_string(&user, "client-certificate-data")).is_some();
        let login = Login::select_source(&user, disk::parent(path), has_certificate);
        let uses_certificate = has_certificate || login.is_none();
        anyhow::Ok(Kubeconfig {
            server,
            proxy_url: get_string(&cluster, "proxy-url").map(parse_proxy_url).transpose()?,
            tls_server_name: get_string(&cluster, "tls-server-name").map(parse_server_name).transpose()?,
            authority: pem(&cluster, "certificate-authority")?,
            certificate: if uses_certificate { pem(&user, "client-certificate")? } else { Vec::new() },
            key: if uses_certificate { pem(&user, "client-key")? } else { Vec::new() },
            login,
            pair_file: pair_file.map(|file| disk::parent(path).join(file)),
        })
    };
    select().with_context(|| format!("cannot use the kubeconfig {}", path.display()))
}
