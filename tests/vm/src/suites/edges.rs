//! The edges of a node: its other users, odd runtimes, input past a limit, and a long past.

use quanty_vm::cluster::Cluster;

use super::{
    api::{TOKEN, curl},
    runtime::apply,
};

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn a_users_link_or_pipe_leads_no_write_astray(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("install -d -o nobody /srv/app; echo precious >/root/precious; echo old | tee /srv/app/a >/srv/app/b");
    let file = |name: &str| format!("[[file]]\npath = '/srv/app/{name}'\ncontent = 'new'\n");
    node.sh(&format!("{AS_NOBODY} ln -s /root /srv/app/away"));
    node.run(&apply(node, "astray", &file("away/precious"))).is(2, &["/srv/app/away is a link that root does not own"]);

    node.sh(&apply(node, "swapped", &(file("a") + &file("b"))));
    node.sh(&format!(
        "{AS_NOBODY} sh -c 'cd /srv/app; rm -f a b; ln -s /root/precious a; mkfifo b'; quantyctl rollback"
    ));
    assert_eq!(
        node.sh("cat /root/precious /srv/app/[ab]; rm -r /srv/app; quantyctl discard astray >&2"),
        "precious\nold\nold"
    );
}

pub fn secret_files_and_unusual_paths_are_handled(cluster: &Cluster) {
    let node = cluster.node("w1");
    let format_entry = |name: &str| format!("[[file]]\npath = '/srv/files/{name}'\ncontent = 'pin=2'\n");
    node.sh("mkdir /srv/files; cd /srv/files; touch source mounted; mount --bind source mounted
        echo pin=1 >private; chmod 600 private; echo password=hunter2 >/root/download");
    apply(node, "paths", &format_entry("mounted"));
    node.run("quantyctl plan /root/paths.toml").is(2, &["/srv/files/mounted is a mount point"]);

    let sha256 = node.sh("umount /srv/files/mounted; sha256sum </root/download | cut -c-64");
    let download =
        format!("[[file]]\npath = '/srv/files/new'\nfrom = {{ url = 'file:///root/download', sha256 = '{sha256}' }}");
    let long_name = "n".repeat(250);
    let entries = ["private", &long_name, "parent/child"].map(format_entry).concat();
    let command = apply(node, "paths", &(entries + &download));
    assert!(!node.sh("quantyctl plan /root/paths.toml").contains("pin=1"));
    node.run("quantyctl plan --show-secrets /root/paths.toml").is(0, &["-pin=1"]);
    node.sh(&command);
    assert_eq!(node.sh(&format!("cd /srv/files; stat -c %a new {long_name}")), "600\n644");

    // The undo gets ENOTDIR for `parent/child`, and must keep a copy of the edited file with the long name.
    node.sh(&format!("cd /srv/files; rm -r parent; touch parent; echo edited >{long_name}; quantyctl rollback"));
    assert_eq!(node.sh("cd /srv/files; echo $(ls -A); cat private"), "mounted parent private source\npin=1");
    node.sh("rm -r /srv/files /root/download /var/lib/quanty/displaced/nnn*; rmdir /var/lib/quanty/displaced");
}

pub fn whoever_holds_every_connection_locks_nobody_out(cluster: &Cluster) {
    let node = cluster.node("w1");
    // Each of them has been answered, and so is open for ten more seconds.
    node.sh(&format!(
        "ulimit -n 4000; for _ in {{1..2100}}; do exec {{fd}}<>/dev/tcp/127.0.0.1/10280; printf 'GET /healthz HTTP/1.1\\r\\n\\r\\n' >&$fd; done
        curl -fsS {TOKEN} localhost:10280/v1/holds; test $(ss -Htn state established sport 10280 | wc -l) -ge 2047"
    ));
    assert_eq!(curl(node, "", "/healthz").0, 200);
}

pub fn a_runtime_behind_a_socket_unit_is_found(cluster: &Cluster) {
    let node = cluster.node("w1");
    node.sh("systemd-run --quiet --unit relay --socket-property ListenStream=/run/relay.sock /usr/lib/systemd/systemd-socket-proxyd /run/containerd/containerd.sock
        systemctl stop kubelet; echo KUBELET_EXTRA_ARGS=--container-runtime-endpoint=unix:///var/run/relay.sock >/etc/default/kubelet");
    let found = node.json("quantyctl inspect --json");
    node.sh("rm /etc/default/kubelet; systemctl stop relay.socket relay.service; systemctl start kubelet");
    assert_eq!(found["runtime"]["unit"], "relay.service");
    cluster.settle();
}

pub fn input_past_a_limit_is_refused(cluster: &Cluster) {
    let node = cluster.node("w1");
    let refused = |change: &str, cause: &str| _ = node.run(&apply(node, "large", change)).is(2, &[cause]);
    refused(&format!("kubelet.a = {}", "[".repeat(100_000)), "80 levels");
    node.run("(echo '{\"name\": \"a\", \"kubelet\": {\"a\":'; yes [ | head -100000) | quantyctl plan -")
        .is(2, &["127 levels"]);
    node.write("/root/deep.yaml", &format!("a: {}{}", "[".repeat(100), "]".repeat(100)));
    refused("[[file]]\npath = '/root/deep.yaml'\nmerge.b = 1", "64 levels");
    node.sh("truncate -s 17M /root/deep.yaml");
    refused("[[file]]\npath = '/root/deep.yaml'\nmerge.b = 1", "up to 16 MiB");
    let sum = node.sh("cd /root; echo >x; tar czf x.tgz --transform \"s/x/$(yes x | head -70000 | tr -d '\\n')/\" x; sha256sum x.tgz | cut -c-64");
    refused(&format!("[[image]]\nname = 'a'\nfrom = {{ url = 'file:///root/x.tgz', sha256 = '{sum}' }}"), "64 KiB");
    node.run("quantyctl hold a --reason $(yes x | head -501 | tr -d '\\n')").is(2, &["500 bytes"]);
    node.run("for n in {0..100}; do quantyctl hold h$n >/dev/null; done").is(2, &["100 holds"]);
    node.sh("rm -r /var/lib/quanty/holds /root/deep.yaml; quantyctl discard large");
}

pub fn a_change_from_long_ago_is_listed_counted_and_retried(cluster: &Cluster) {
    let node = cluster.node("w1");
    let undone = "curl -s localhost:10280/metrics | awk '/^quanty_changes.*rolled-back/ {print $2}'";
    let before: usize = node.sh(undone).parse().unwrap();
    node.sh(r#"for n in {1..15}; do printf 'name = "past-%s"\nfile = [{ path = "/etc/past", content = "%s" }]' $n $n | quantyctl apply -; quantyctl rollback; done"#);
    node.wait_until("test -d /var/lib/quanty/past/undone/past-5");
    assert_eq!(node.sh(undone), (before + 15).to_string());
    node.run("quantyctl history; quantyctl rollback past-1").is(0, &["past-2 ", "past-1 is rolled-back"]);
    assert_eq!(node.sh("quantyctl retry past-2 >&2; cat /etc/past; quantyctl rollback >&2; quantyctl discard past-3 >&2; test ! -e /etc/past"), "2");
    assert_eq!(node.sh(undone), (before + 14).to_string());
}
