//! The extension's manifest, for a management cluster. That has cert-manager, which Cluster API itself needs.

use serde_json::{Value, json};

use crate::{
    cluster::{DEPLOYMENT, Kind, NAMESPACE, SERVICE_ACCOUNT},
    manifest::{grant, metadata, rules, unprivileged, workload},
};

/// Of the namespace too. A management cluster may have a fleet of its own, whose uninstall must leave this alone.
const NAME: &str = "quanty-extension";

pub fn manifest(image: &str) -> Vec<Value> {
    let mut container = unprivileged(image, &["extension", "--cert=/tls/tls.crt", "--key=/tls/tls.key"]);
    container["volumeMounts"] = json!([{ "name": "tls", "mountPath": "/tls", "readOnly": true }]);
    container["readinessProbe"] = json!({ "tcpSocket": { "port": 9443 }, "periodSeconds": 2 });
    let pod = json!({
        "serviceAccountName": NAME,
        "tolerations": [{ "key": "node-role.kubernetes.io/control-plane", "operator": "Exists" }],
        "containers": [container],
        "volumes": [{ "name": "tls", "secret": { "secretName": NAME } }],
    });
    let own = |api_version, kind, spec: Value| {
        Kind(api_version, kind, "").object(json!({ "metadata": metadata(NAME, NAME), "spec": spec }))
    };
    let access = rules(&[
        ("cluster.x-k8s.io", "machines", "get patch"),
        ("bootstrap.cluster.x-k8s.io", "kubeadmconfigs", "get"),
        ("", "secrets", "get"),
    ]);
    let mut registration = metadata("quanty", "");
    registration["annotations"] = json!({ "runtime.cluster.x-k8s.io/inject-ca-from-secret": format!("{NAME}/{NAME}") });

    let mut objects = vec![
        NAMESPACE.object(json!({ "metadata": metadata(NAME, "") })),
        SERVICE_ACCOUNT.object(json!({ "metadata": metadata(NAME, NAME) })),
    ];
    objects.extend(grant((NAME, NAME), "", access));
    objects.extend([
        workload(DEPLOYMENT, NAME, NAME, json!({ "replicas": 1 }), pod),
        own(
            "v1",
            "Service",
            json!({ "selector": { "app.kubernetes.io/name": NAME }, "ports": [{ "port": 443, "targetPort": 9443 }] }),
        ),
        own("cert-manager.io/v1", "Issuer", json!({ "selfSigned": {} })),
        own(
            "cert-manager.io/v1",
            "Certificate",
            json!({
                "secretName": NAME,
                "dnsNames": [format!("{NAME}.{NAME}.svc")],
                "issuerRef": { "kind": "Issuer", "name": NAME },
            }),
        ),
        Kind("runtime.cluster.x-k8s.io/v1beta2", "ExtensionConfig", "").object(json!({
            "metadata": registration,
            "spec": { "clientConfig": { "service": { "namespace": NAME, "name": NAME, "port": 443 } } },
        })),
    ]);
    objects
}
