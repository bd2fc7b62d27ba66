//! The extension's program, on loopback and with no cluster.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

struct Extension {
    process: Child,
    address: String,
    dir: tempfile::TempDir,
}

fn certify(dir: &tempfile::TempDir, name: &str) {
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    assert!(Command::new("openssl").args(request.split(' ')).current_dir(dir).output().unwrap().status.success());
}

impl Extension {
    fn start(options: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        ["tls", "core"].into_iter().for_each(|name| certify(&dir, name));
        let arguments = format!("extension --listen 127.0.0.1:0 --cert tls.crt --key tls.key {options}");
        let mut command = Command::new(env!("CARGO_BIN_EXE_quanty-controller"));
        command.args(arguments.split(' ')).env_clear().env("HOME", dir.path()).current_dir(&dir).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let said = BufReader::new(process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { address: said.rsplit(' ').next().unwrap().into(), process, dir }
    }

    /// Nothing, if the handshake fails.
    fn post(&self, options: &[&str], path: &str, request: Value) -> Option<Value> {
        let url = format!("https://{}/hooks.runtime.cluster.x-k8s.io/v1alpha1/{path}?timeout=10s", self.address);
        let mut curl = Command::new("curl");
        curl.args([
            "-fs",
            "--noproxy",
            "*",
            "--cacert",
            "tls.crt",
            "-H",
            "Content-Type:",
            "-d",
            &request.to_string(),
            &url,
        ]);
        serde_json::from_slice(&curl.args(options).current_dir(&self.dir).output().unwrap().stdout).ok()
    }
}

impl Drop for Extension {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn plans_need_no_cluster_and_a_new_certificate_no_restart() {
    let extension = Extension::start("--versions v1.33.2,v1.33.4");
    let plan = |from: &str| {
        let request = json!({ "fromControlPlaneKubernetesVersion": from, "toKubernetesVersion": "1.34.3" });
        extension.post(&[], "generateupgradeplan/quanty-plan", request).unwrap()
    };
    assert_eq!(plan("v1.32.1")["controlPlaneUpgrades"], json!([{ "version": "v1.33.4" }, { "version": "1.34.3" }]));
    certify(&extension.dir, "tls");
    let refused = plan("v1.31.1");
    assert!(refused["status"] == "Failure" && refused["message"].to_string().contains("1.32"), "{refused}");

    // A "no" would have the machine replaced, so an outage must be an error.
    let side = json!({ "machine": { "metadata": { "name": "a", "namespace": "b" }, "spec": {} } });
    let answer = extension.post(&[], "canupdatemachine/quanty-can-update", json!({ "current": side, "desired": side }));
    assert_eq!(answer.unwrap()["status"], "Failure");
}

#[test]
fn with_an_authority_only_its_callers_get_in() {
    let extension = Extension::start("--client-ca core.crt");
    let discover = |options: &[&str]| extension.post(options, "discovery", json!({}));
    assert_eq!([discover(&[]), discover(&["--cert", "tls.crt", "--key", "tls.key"])], [None, None]);
    assert_eq!(
        discover(&["--cert", "core.crt", "--key", "core.key"]).unwrap()["handlers"].as_array().unwrap().len(),
        4
    );
}
