//! Logins for image registries, from a pod's pull secrets.

use base64::prelude::*;
use serde_json::Value;

use super::{
    cri::proto::Login,
    kube::{Kube, Pod},
};

/// As for the kubelet, a secret that is missing only leaves the pull without it.
pub async fn login_of(kube: &Kube, pod: &Pod, image: &str) -> Option<Login> {
    for secret in &pod.spec.image_pull_secrets {
        let path = format!("/api/v1/namespaces/{}/secrets/{}", pod.metadata.namespace, secret.name);
        if let Some(login) = kube.get(&path).await.ok().and_then(|secret| login(&secret, image)) {
            return Some(login);
        }
    }
    None
}

fn login(secret: &Value, image: &str) -> Option<Login> {
    let decode = |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok();
    let config: Value = serde_json::from_str(&decode(&secret["data"][".dockerconfigjson"])?).ok()?;
    let covers = |server: &str| {
        let server = server.rsplit("://").next().unwrap_or(server).trim_end_matches('/');
        let server = server.trim_end_matches("/v1").trim_end_matches("/v2").replace("index.docker.io", "docker.io");
        image.strip_prefix(&server).is_some_and(|rest| rest.starts_with('/'))
    };
    let (_, entry) = config["auths"].as_object()?.iter().filter(|it| covers(it.0)).max_by_key(|it| it.0.len())?;
    let spelled_out = || Some(format!("{}:{}", entry["username"].as_str()?, entry["password"].as_str()?));
    let pair = decode(&entry["auth"]).filter(|pair| !pair.is_empty()).or_else(spelled_out)?;
    pair.split_once(':').map(|(username, password)| Login { username: username.into(), password: password.into() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let auths = json!({ "auths": {
            "https://index.docker.io/v1/": { "auth": BASE64_STANDARD.encode("hub:a:b") },
            "example.org": { "username": "site", "password": "c" },
        }});
        let secret = json!({ "data": { ".dockerconfigjson": BASE64_STANDARD.encode(auths.to_string()) } });
        let found = ["docker.io/library/a:1", "example.org/a:1", "example.org.example.net/a:1"]
            .map(|image| login(&secret, image).map(|it| it.username + " " + &it.password));
        assert_eq!(found, [Some("hub a:b".into()), Some("site c".into()), None]);
    }
}
