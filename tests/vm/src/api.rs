//! A client of a cluster's API server, from outside its nodes.

use std::{
    io::{BufRead, BufReader},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use base64::prelude::*;
use reqwest::{Certificate, Identity, Method, blocking::RequestBuilder};
use serde_json::Value;

use crate::{cluster::Cluster, node::Node};

#[derive(Clone)]
pub struct Api {
    client: reqwest::blocking::Client,
    server: String,
}

impl Api {
    pub fn new(cluster: &Cluster, server: &Node) -> Self {
        #[expect(deprecated, reason = "the provider that quanty itself uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = std::fs::read_to_string(cluster.node("cp1").file("/etc/kubernetes/admin.conf")).unwrap();
        let pem = |key: &str| {
            let encoded = config.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix("-data: "));
            BASE64_STANDARD.decode(encoded.unwrap()).unwrap()
        };
        let builder = reqwest::blocking::Client::builder()
            .tls_certs_only([Certificate::from_pem(&pem("certificate-authority")).unwrap()])
            .identity(Identity::from_pem(&[pem("client-certificate"), pem("client-key")].concat()).unwrap())
            .no_proxy()
            .connect_timeout(Duration::from_secs(70))
            .timeout(Duration::from_secs(70));
        // The client makes its connections on a thread of its own, which inherits the namespace of the one that builds it.
        Self {
            client: cluster.on_network(|| builder.build().unwrap()),
            server: format!("https://{}:6443", server.address()),
        }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.server))
    }

    pub fn get(&self, path: &str) -> reqwest::Result<Value> {
        self.request(Method::GET, path).send()?.error_for_status()?.json()
    }

    /// The events after `version`, until the watch breaks. `path` has a query already.
    pub fn watch(&self, path: &str, version: &str) -> reqwest::Result<impl Iterator<Item = Value> + use<>> {
        let request = self.request(Method::GET, &format!("{path}&watch=1&resourceVersion={version}"));
        let response = request.timeout(Duration::from_secs(3600)).send()?.error_for_status()?;
        Ok(BufReader::new(response).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()))
    }

    /// Records every event from now on, after one event for each object that exists.
    pub fn record(&self, path: &str) -> Recording {
        let list = self.get(path).unwrap();
        let existing = list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| (Instant::now(), serde_json::json!({ "type": "LISTED", "object": it })));
        let recording = Recording(Arc::new(Mutex::new(existing.collect())));
        let (events, weak) = (
            self.watch(path, list["metadata"]["resourceVersion"].as_str().unwrap()).unwrap(),
            Arc::downgrade(&recording.0),
        );
        std::thread::spawn(move || {
            events
                .map_while(|event| weak.upgrade().map(|all| all.lock().unwrap().push((Instant::now(), event))))
                .count()
        });
        recording
    }
}

pub struct Recording(Arc<Mutex<Vec<(Instant, Value)>>>);

impl Recording {
    /// For pods: the fewest that were ready at any moment.
    pub fn fewest_ready(&self) -> usize {
        let (mut ready, mut fewest) = (std::collections::BTreeSet::new(), None);
        for (_, event) in self.0.lock().unwrap().iter() {
            let pod = &event["object"];
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
            if is_ready && event["type"] != "DELETED" && pod["metadata"]["deletionTimestamp"].is_null() {
                ready.insert(pod["metadata"]["uid"].to_string());
            } else {
                ready.remove(&pod["metadata"]["uid"].to_string());
            }
            if event["type"] != "LISTED" {
                fewest = Some(ready.len().min(fewest.unwrap_or(usize::MAX)));
            }
        }
        fewest.expect("the watch saw no event")
    }

    /// For a node: how long its first cordon lasted, once it has ended.
    pub fn cordon(&self) -> Option<Duration> {
        let events = self.0.lock().unwrap();
        let is_cordoned = |event: &Value| event["object"]["spec"]["unschedulable"] == true;
        let mut from_cordon = events.iter().skip_while(|(_, event)| !is_cordoned(event));
        let (began, _) = from_cordon.next()?;
        Some(from_cordon.find(|(_, event)| !is_cordoned(event))?.0 - *began)
    }
}
