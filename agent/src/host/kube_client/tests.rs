use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, mpsc},
    thread,
};

use anyhow::Result;
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::host::{kube::Kube, kubeconfig, tls};

fn read_request_head(stream: &mut impl Read) -> io::Result<String> {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    Ok(head)
}

fn spawn_listener(handle: impl Fn(TcpStream) -> io::Result<()> + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    // A client that rejects the certificate ends its connection with an error.
    thread::spawn(move || listener.incoming().for_each(|stream| drop(handle(stream.unwrap()))));
    address
}

/// A TLS server that replies with the SNI and the request head that it received.
struct Server {
    address: SocketAddr,
    directory: TempDir,
}

impl Server {
    fn start(certificate_name: &str) -> Self {
        let certified = rcgen::generate_simple_self_signed([certificate_name.to_owned()]).unwrap();
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("ca.crt"), certified.cert.pem()).unwrap();
        fs::write(directory.path().join("ca.key"), certified.signing_key.serialize_pem()).unwrap();
        let key = PrivateKeyDer::Pkcs8(certified.signing_key.serialize_der().into());
        let builder = ServerConfig::builder_with_provider(tls::provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(builder.with_single_cert(vec![certified.cert.der().clone()], key).unwrap());
        let address = spawn_listener(move |stream| {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            let head = read_request_head(&mut stream)?;
            let body = json!({ "head": head, "sni": stream.conn.server_name() }).to_string();
            write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
            stream.flush()
        });
        Self { address, directory }
    }

    fn create_client(&self, mut cluster: Value, user: Value) -> Result<Kube> {
        cluster["server"] = format!("https://{}", self.address).into();
        cluster["certificate-authority"] = "ca.crt".into();
        let config = json!({
            "current-context": "a",
            "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
            "clusters": [{ "name": "a", "cluster": cluster }],
            "users": [{ "name": "a", "user": user }],
        });
        let path = self.directory.path().join("kubeconfig");
        fs::write(&path, config.to_string()).unwrap();
        Kube::new(&path)
    }

    async fn send_request(&self, cluster: Value) -> Result<Value> {
        self.create_client(cluster, json!({ "token": "abc" }))?.get("/echo").await
    }
}

/// Tunnels to `upstream`. The receiver gets what `handshake` returns for each connection.
fn start_proxy(
    upstream: SocketAddr,
    handshake: fn(&mut TcpStream) -> io::Result<String>,
) -> (SocketAddr, mpsc::Receiver<String>) {
    let (sender, receiver) = mpsc::channel();
    let address = spawn_listener(move |mut client| {
        sender.send(handshake(&mut client)?).unwrap();
        let server = TcpStream::connect(upstream)?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            thread::spawn(move || io::copy(&mut from, &mut to));
        }
        Ok(())
    });
    (address, receiver)
}

fn accept_http_connect(client: &mut TcpStream) -> io::Result<String> {
    let head = read_request_head(client)?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    Ok(head)
}

/// Without authentication, to an IPv4 address.
fn accept_socks5(client: &mut TcpStream) -> io::Result<String> {
    client.read_exact(&mut [0; 3])?;
    client.write_all(&[5, 0])?;
    let mut request = [0; 10];
    client.read_exact(&mut request)?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let [_, _, _, _, address @ .., port_high, port_low] = request;
    Ok(SocketAddr::from((address, u16::from_be_bytes([port_high, port_low]))).to_string())
}

#[tokio::test]
async fn tls_server_name_is_verified_and_sent_as_sni() {
    let server = Server::start("api.test");
    let reply = server.send_request(json!({ "tls-server-name": "api.test" })).await.unwrap();
    assert_eq!(reply["sni"], "api.test");
    assert!(reply["head"].as_str().unwrap().contains(&format!("host: {}\r\n", server.address)), "{reply}");

    let by_address = Server::start("127.0.0.1");
    for (server, cluster) in [
        (&server, json!({})),
        (&by_address, json!({ "tls-server-name": "api.test" })),
        (&by_address, json!({ "tls-server-name": "127.0.0.2" })),
    ] {
        let message = format!("{:#}", server.send_request(cluster).await.unwrap_err());
        assert!(message.contains("not valid for name"), "{message}");
    }
}

#[tokio::test]
async fn an_http_proxy_url_is_used_with_its_login() {
    let server = Server::start("api.test");
    let (proxy, requests) = start_proxy(server.address, accept_http_connect);
    let cluster = json!({ "proxy-url": format!("http://me:pw@{proxy}"), "tls-server-name": "api.test" });
    server.send_request(cluster).await.unwrap();
    let head = requests.try_recv().unwrap();
    assert!(head.starts_with(&format!("CONNECT {} ", server.address)) && head.contains("Basic bWU6cHc="), "{head}");
}

#[tokio::test]
async fn a_socks5_proxy_url_is_used_except_for_another_server() {
    let server = Server::start("127.0.0.1");
    let (proxy, requests) = start_proxy(server.address, accept_socks5);
    let cluster = json!({ "proxy-url": format!("socks5://{proxy}") });
    let kube = server.create_client(cluster, json!({ "token": "abc" })).unwrap();
    kube.probe("/echo").await.unwrap();
    assert_eq!(requests.try_recv().unwrap(), server.address.to_string());

    kube.at(format!("https://{}", server.address)).probe("/echo").await.unwrap();
    assert!(requests.try_recv().is_err());
}

#[tokio::test]
async fn token_file_is_read_for_each_request() {
    let server = Server::start("127.0.0.1");
    let kube = server.create_client(json!({}), json!({ "tokenFile": "token", "token": "stale" })).unwrap();
    for token in ["first", "rotated"] {
        fs::write(server.directory.path().join("token"), format!("{token}\n")).unwrap();
        let reply: Value = kube.get("/echo").await.unwrap();
        assert!(reply["head"].as_str().unwrap().contains(&format!("Bearer {token}\r\n")), "{reply}");
    }
}

#[test]
fn a_client_certificate_is_kept_beside_a_token() {
    let server = Server::start("127.0.0.1");
    let user = json!({ "token": "abc", "client-certificate": "ca.crt", "client-key": "ca.key" });
    server.create_client(json!({}), user).unwrap();
    let config = kubeconfig::load(&server.directory.path().join("kubeconfig")).unwrap();
    assert!(!config.certificate.is_empty() && config.login.is_some());
}

#[test]
fn unsupported_fields_are_refused_by_name() {
    let server = Server::start("127.0.0.1");
    let assert_refused = |cluster: Value, user: Value, field: &str| {
        let message = format!("{:#}", server.create_client(cluster, user).err().unwrap());
        assert!(message.contains(&format!("`{field}`")) && !message.contains("hunter2"), "{message}");
    };
    for field in ["as", "as-uid", "as-groups", "as-user-extra", "auth-provider", "username", "password"] {
        assert_refused(json!({}), json!({ "token": "abc", field: "hunter2" }), field);
    }
    for (field, value) in [
        ("insecure-skip-tls-verify", json!(true)),
        ("proxy-url", json!("ftp://me:hunter2@127.0.0.1")),
        ("tls-server-name", json!("a b")),
    ] {
        assert_refused(json!({ field: value }), json!({ "token": "abc" }), field);
    }
    let unset = json!({ "insecure-skip-tls-verify": false, "proxy-url": "" });
    server.create_client(unset, json!({ "token": "abc", "as-user-extra": {}, "as": "" })).unwrap();
}
