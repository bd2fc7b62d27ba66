//! Bundles and the channel. cp1 publishes, with keys from the real minisign, and w1 follows.

use std::process::Command;

use quanty_vm::{cluster::Cluster, eventually, file_server::FileServer, node::Node};

use super::{
    api::{HELD, TOKEN, curl},
    runtime::{apply, assert_unchanged, footprint, state},
    versions::{provide, to},
};

const SETTINGS: &str = "/etc/quanty/config.d/test.toml";

struct Site<'a> {
    publisher: &'a Node,
    node: &'a Node,
    server: FileServer,
}

pub fn minisign(node: &Node, arguments: &str) {
    let output =
        Command::new("minisign").args(arguments.split(' ')).current_dir(node.file("/srv/www")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn note(text: &str) -> String {
    format!("[[file]]\npath = '/etc/site/note'\ncontent = '{text}'\n")
}

impl<'a> Site<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let publisher = cluster.node("cp1");
        publisher.sh("mkdir -p /srv/www; chmod 777 /srv/www");
        for name in ["site", "other"] {
            minisign(publisher, &format!("-GWf -p {name}.pub -s {name}.key"));
        }
        publisher.sh("chmod 644 /srv/www/*.key");
        let server = FileServer::start(cluster, publisher.file("/srv/www"), None);
        let site = Self { publisher, node: cluster.node("w1"), server };
        site.configure("", "");
        site
    }

    fn url(&self, file: &str) -> String {
        format!("http://{}/{file}", self.server.address)
    }

    fn configure(&self, top: &str, source: &str) {
        let key = self.publisher.sh("tail -1 /srv/www/site.pub");
        self.node.write(SETTINGS, &format!("{top}\n[source]\ntrusted_keys = ['{key}']\n{source}"));
    }

    fn follow(&self, top: &str, source: &str) {
        self.configure(top, &format!("url = '{}'\ninterval = '1s'\n{source}", self.url("channel")));
        self.node.run("quantyctl poll").is(0, &["/channel"]);
    }

    /// As a user who is not root.
    fn pack(&self, name: &str, change: &str, options: &str) {
        self.publisher.write(&format!("/srv/www/{name}.toml"), &format!("name = '{name}'\n{change}"));
        self.publisher.sh(&format!("cd /srv/www; setpriv --reuid 65534 quantyctl bundle {name}.toml {options}"));
    }

    fn publish(&self, name: &str, change: &str, sequence: u32) {
        self.pack(name, change, &format!("--key site.key --sequence {sequence} --output channel"));
    }

    fn await_state(&self, name: &str, wanted: &str) {
        eventually(&format!("{name} is {wanted}"), || state(self.node, name) == wanted);
    }

    /// A Change that takes /opt/site/blob from what `script` prints.
    fn blob(&self, file: &str, script: &str) -> String {
        let sum = self.publisher.sh(&format!("cd /srv/www; ({script}) >{file}; sha256sum <{file} | cut -c-64"));
        format!("[[file]]\npath = '/opt/site/blob'\nfrom = {{ url = 'file:///srv/www/{file}', sha256 = '{sum}' }}\n")
    }

    fn sent(&self) -> u64 {
        std::mem::take(&mut self.server.state().sent)
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.node.run(&format!("rm -r {SETTINGS} /srv/*.bundle"));
        self.publisher.run("rm -r /srv/www");
    }
}

pub fn an_offer_waits_for_the_site_and_stays_off_after_a_rollback(cluster: &Cluster) {
    let (site, post) = (Site::new(cluster), &format!("-X POST {TOKEN}"));
    let node = site.node;
    site.publish("first", &format!("{}[kubelet]\nmaxPods = 99", note("one")), 10);
    site.publisher.sh("cd /srv/www; tar -xf channel; cp channel old");
    minisign(site.publisher, "-V -p site.pub -m manifest.json");
    node.run("quantyctl poll").is(2, &["follows no channel"]);
    site.follow("", &format!("report_url = '{}'", site.url("reports")));
    site.await_state("first", "staged");
    let upgrade = || curl(node, TOKEN, "/v1/status").1["upgrade"].take();
    let offer = upgrade();
    assert_eq!([&offer["change"], &offer["waits_for"]], ["first", "approval"]);
    assert!(offer["can_start"] == true && offer["interrupts"].to_string().contains("kubelet"), "{offer}");
    node.run("curl -s localhost:10280/metrics").is(0, &["quanty_pending_offers 1"]);

    assert_eq!(curl(node, &format!("-X PUT {TOKEN}"), "/v1/holds/driving?reason=moving").0, 200);
    assert!(upgrade()["can_start"] == false && upgrade()["blocked_by"][0] == "the hold driving (moving)");
    assert_eq!(curl(node, post, "/v1/upgrade").0, 409);
    node.run("systemctl restart quanty; quantyctl upgrade").is(2, &["quantyctl release driving"]);
    assert_eq!(curl(node, &format!("-X DELETE {TOKEN}"), "/v1/holds/driving").0, 200);
    node.unplug();
    assert_eq!(curl(node, post, "/v1/upgrade?wait=true").1["state"], "applied");
    assert_eq!(node.sh("cat /etc/site/note; quantyctl hold late --for 1s >/dev/null"), "one");
    assert_eq!(curl(node, post, "/v1/rollback?wait=true").1["state"], "rolled-back");
    node.run("test ! -e /etc/site; curl -s localhost:10280/metrics").is(0, &["state=\"applying\",next=\"applied\"} 1"]);
    node.plug();
    let is_told = |report: &serde_json::Value| {
        let mut changes = report["changes"].as_array().unwrap().iter();
        report["node"] == "w1" && changes.any(|it| it["name"] == "first" && it["state"] == "rolled-back")
    };
    eventually("the rollback is reported", || site.server.state().posted.iter().any(is_told));

    // Scenario 17.
    site.follow("approval = 'automatic'", "");
    node.reboot();
    node.wait_until("quantyctl status | grep 'first was rolled back, and stays off until `quantyctl retry first`'");
    assert_eq!(state(node, "first"), "rolled-back");
    site.publish("second", &note("two"), 11);
    site.await_state("second", "applied");
    assert_eq!(state(node, "first"), "rolled-back");
    node.sh("quantyctl rollback; quantyctl discard first");
    site.publisher.sh("cd /srv/www; mv old channel");
    node.wait_until("quantyctl status | grep 'has sequence 10, and this node has taken 11'");
    assert_eq!(state(node, "first"), "");
    cluster.settle();
}

impl Site<'_> {
    /// Waits until `expected` is in `quantyctl status` and in `field` of the last report, and checks that `metric` is 1.
    fn wait_for_error(&self, expected: &str, field: &str, metric: &str) {
        self.node.wait_until(&format!("quantyctl status | grep -F '{expected}'"));
        eventually(&format!("{field} contains {expected}"), || {
            self.server.state().posted.last().is_some_and(|report| report[field].to_string().contains(expected))
        });
        self.node.run("curl -s localhost:10280/metrics").is(0, &[&format!("quanty_{metric} 1")]);
    }

    fn follow_with_reports(&self) {
        self.follow("approval = 'automatic'", &format!("report_url = '{}'", self.url("reports")));
    }
}

pub fn invalid_settings_do_not_cut_a_node_off_its_channel(cluster: &Cluster) {
    const EXTRA_SETTINGS: &str = "/etc/quanty/config.d/window.toml";
    let site = Site::new(cluster);
    let node = site.node;
    let window = "[[window]]\nstart = '00:00'\nend = '00:00'\n";
    let write_settings = |text: &str| format!("[[file]]\npath = '{EXTRA_SETTINGS}'\ncontent = {text:?}\n");
    site.publish("no-zone", &write_settings(window), 1);
    site.follow_with_reports();
    site.wait_for_error(&format!("invalid after writing {EXTRA_SETTINGS}"), "source_error", "source_failing");
    node.run("quantyctl upgrade").is(2, &[EXTRA_SETTINGS, "time_zone"]);
    let download = site.blob("window", "echo unknown_key = 1").replace("/opt/site/blob", EXTRA_SETTINGS);
    site.publish("download", &download, 2);
    site.wait_for_error("the offer download cannot start", "source_error", "source_failing");
    assert!(!node.file(EXTRA_SETTINGS).exists());

    node.write(EXTRA_SETTINGS, window);
    node.sh("systemctl restart quanty");
    site.wait_for_error("the last valid ones are in use", "settings_error", "settings_invalid");
    node.run("quantyctl poll").is(2, &["polling http", EXTRA_SETTINGS, "time_zone"]);
    assert_eq!(node.sh("stat -c %a /var/lib/quanty/last-valid-settings.json"), "600");
    site.publish("fix", &write_settings(&format!("log_level = 'debug'\n{window}time_zone = 'UTC'")), 3);
    site.await_state("fix", "applied");
    node.wait_until("quantyctl status | grep 'up to date'");
    node.run("curl -s localhost:10280/metrics").is(0, &["quanty_settings_invalid 0", "quanty_source_failing 0"]);

    // The server has no TLS. The first failure is a warning, and its repeats are at the debug level.
    site.follow("", &format!("report_url = 'https://{}/reports'", site.server.address));
    let count_log_lines = |priority: &str| {
        node.sh(&format!("journalctl -q -u quanty -p {priority}..{priority} | grep -c source.report_url || true"))
    };
    eventually("a repeated error is logged", || count_log_lines("info") != "0");
    assert_eq!(count_log_lines("warning"), "1");
    node.sh("quantyctl rollback fix");
    node.sh(&format!("rm {EXTRA_SETTINGS}"));
}

pub fn an_offer_that_is_not_applied_is_reported(cluster: &Cluster) {
    let site = Site::new(cluster);
    let node = site.node;
    let build_release = |text: &str| note(text).replace("site/note", "release");
    site.pack("staging", &build_release("staging"), "--key site.key --sequence 200 --channel staging --output channel");
    site.follow_with_reports();
    site.wait_for_error("staging is signed for the channel", "source_error", "source_failing");
    assert_eq!(state(node, "staging"), "");
    for (name, sequence) in [("shop-v1", 100), ("shop-v2", 101)] {
        site.publish(name, &build_release(name), sequence);
        site.await_state(name, "applied");
    }
    node.run("quantyctl status").is(0, &["up to date"]);

    site.publish("shop-v1", &build_release("shop-v1"), 102);
    site.wait_for_error("shop-v1 is already applied, but /etc/release has changed", "source_error", "source_failing");
    node.run(&apply(node, "shop-v1", &build_release("shop-v1"))).is(2, &["/etc/release has changed since"]);
    node.sh("quantyctl rollback shop-v2");
    node.run("quantyctl status").is(0, &["up to date"]);
    site.publish("shop-v2", &build_release("shop-v2"), 103);
    site.wait_for_error("shop-v2 was rolled back, and stays off", "source_error", "source_failing");
    node.sh("quantyctl retry shop-v2; quantyctl commit --yes");
    node.run("quantyctl status").is(0, &["up to date"]);
    site.publish("shop-v1", &build_release("shop-v1"), 104);
    site.wait_for_error("shop-v1 is already committed, but /etc/release has changed", "source_error", "source_failing");
    assert_eq!(node.sh("cat /etc/release; rm /etc/release"), "shop-v2");
}

pub fn a_bad_bundle_is_refused_and_changes_nothing(cluster: &Cluster) {
    let site = Site::new(cluster);
    let (node, change) = (site.node, site.blob("zeros", "head -c 50000000 /dev/zero"));
    let (before, history) = (footprint(node), node.sh("quantyctl history"));
    let stalled = node.start(&format!("quantyctl stage {}", site.url("stalled")));
    for options in ["--key site.key -o good", "--key other.key -o foreign", "--unsigned -o unsigned"] {
        site.pack("blob", &change, options);
    }
    site.publisher.sh(
        "cd /srv/www; head -c -2000 good >truncated; head -c 1700 good >stub; sed s/site.blob/site-blob/ good >edited
        cp good flipped; printf x | dd of=flipped bs=1 seek=$(($(stat -c %s good) - 1600)) conv=notrunc
        tar -xf good; sed -i s/:50000000,/:10000000,/ manifest.json",
    );
    minisign(site.publisher, "-S -s site.key -m manifest.json");
    site.publisher.sh("cd /srv/www; tar -b 1 -cf bomb manifest.json.minisig manifest.json *.zst");
    for (file, cause) in [
        ("foreign", "a key that is not in source.trusted_keys"),
        ("unsigned", "it is not signed"),
        ("edited", "changed after it was signed"),
        ("flipped", "gave content with SHA-256"),
        ("truncated", "cut short"),
        ("stub", "cut short"),
        ("bomb", "expands beyond its declared 10000000 bytes"),
        ("endless", "is not a bundle"),
        ("blob.toml", "is not a bundle"),
        ("absent", "404"),
    ] {
        node.run(&format!("quantyctl stage {}", site.url(file))).is(2, &[cause]);
    }
    stalled.wait().is(2, &["cannot fetch"]);
    assert_eq!(node.sh("find /var/lib/quanty/incoming-* -type f; quantyctl history"), history);
    assert_unchanged(node, &before);

    site.publisher.sh("cd /srv/www; openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=site \
        -addext subjectAltName=IP:10.77.0.1 -addext basicConstraints=CA:FALSE >tls.pem");
    let www = site.publisher.file("/srv/www");
    let secure = FileServer::start(cluster, www.clone(), Some(&www.join("tls.pem")));
    let stage = |url: &str| node.run(&format!("quantyctl stage {url} && quantyctl discard blob"));
    stage(&format!("https://{}/good", secure.address)).is(2, &["certificate"]);
    node.write("/root/ca.pem", &site.publisher.sh("openssl x509 -in /srv/www/tls.pem"));
    site.configure("", "ca_file = '/root/ca.pem'");
    stage(&format!("https://{}/good", secure.address)).is(0, &["blob is staged"]);
    site.configure("", &format!("proxy = '{}'", site.url("")));
    site.server.state().ignores_ranges = true;
    stage("http://updates.invalid/good").is(0, &["blob is staged"]);

    std::fs::copy(www.join("good"), node.file("/srv/stick.bundle")).unwrap();
    node.unplug();
    node.run("quantyctl plan /srv/stick.bundle").is(0, &["write /opt/site/blob"]);
    node.sh("quantyctl apply /srv/stick.bundle; cmp -n 50000000 /opt/site/blob /dev/zero; quantyctl rollback");
    node.plug();
    node.sh("test ! -e /opt/site/blob; quantyctl discard blob");
}

pub fn a_link_that_is_cut_costs_little_and_a_delta_less(cluster: &Cluster) {
    const BYTES: u64 = 200_000_000;
    let site = Site::new(cluster);
    let (node, large) = (site.node, site.blob("large", &format!("head -c {BYTES} /dev/urandom")));
    site.publish("large", &large, 1);
    site.server.state().cut_after = Some(BYTES / 21 + 1000);
    let peak = || node.sh("awk '/VmHWM/ {print $2}' /proc/$(pgrep -x quantyd)/status").parse::<u64>().unwrap();
    node.sh("systemctl restart quanty");
    let before = peak();
    site.follow("", "");
    node.wait_until("ls /var/lib/quanty/changes/large");
    let cuts = site.server.state().cuts;
    let (sent, grown) = (site.sent(), peak() - before);
    println!("{cuts} cuts: {sent} bytes sent for {BYTES}, and the peak memory grew by {grown} KiB");
    assert!(cuts >= 20 && sent < BYTES * 11 / 10 && grown < 20 << 10);

    site.publish("again", &large, 2);
    site.await_state("large", "");
    assert!(site.sent() < 100_000);

    site.publish("one", &site.blob("one", "head -c 3000000 large"), 3);
    site.await_state("one", "staged");
    node.sh("quantyctl upgrade; quantyctl commit");
    site.sent();
    let edited = site.blob("two", "head -c 1000000 one; echo new; tail -c 2000000 one");
    site.pack("two", &edited, "--key site.key --sequence 4 --delta-from channel --output channel");
    site.await_state("two", "staged");
    assert!(site.sent() < 100_000);
    node.sh("quantyctl upgrade; grep -aq new /opt/site/blob; quantyctl rollback");
}

pub fn windows_hooks_and_deadlines_decide_without_a_person(cluster: &Cluster) {
    let site = Site::new(cluster);
    let node = site.node;
    node.write("/usr/share/zoneinfo/Asia/Tokyo", "");
    std::fs::copy("/usr/share/zoneinfo/Asia/Tokyo", node.file("/usr/share/zoneinfo/Asia/Tokyo")).unwrap();
    let settings = |opens: &str, more: &str| {
        let at = |offset: &str| node.sh(&format!("TZ=Asia/Tokyo date -d '{opens} {offset}' +%H:%M"));
        let hook = "['sh', '-c', 'echo $QUANTY_CHANGE $QUANTY_STATE $(cat /etc/nightly) >>/root/hooks']";
        let window = format!("[[window]]\nstart = '{}'\nend = '{}'\ntime_zone = 'Asia/Tokyo'", at(""), at("+1 hour"));
        format!("approval = 'automatic'\n{more}\nhooks = {{ before_drain = {hook}, after_proof = {hook} }}\n{window}")
    };
    site.publish("nightly", &note("new").replace("site/note", "nightly"), 1);
    site.follow(&settings("+2 hours", ""), "");
    node.wait_until(
        "quantyctl status | grep 'nightly comes from the channel, and waits for the window that opens at .* JST'",
    );
    site.follow(&settings("-5 minutes", "commit_after = '1s'"), "");
    site.await_state("nightly", "committed");
    node.run(&format!(
        "{} --deadline 2s",
        apply(node, "slow", &format!("{}{HELD}", note("slow").replace("site/note", "nightly")))
    ))
    .is(1, &["the deadline of 2s has passed"]);
    let told = "nightly applying\nnightly applied new\nslow applying new\nslow rolled-back new";
    assert_eq!(node.sh("cat /root/hooks"), told);
}

pub fn a_limited_download_goes_on_after_a_reboot(cluster: &Cluster) {
    const BYTES: u64 = 60_000_000;
    let site = Site::new(cluster);
    site.publish("slow", &site.blob("slow", &format!("head -c {BYTES} /dev/urandom")), 1);
    site.follow("", "rate_limit = '4MB'");
    site.node.wait_until("find /var/lib/quanty/incoming-channel -size +30M | grep .");
    site.node.run("quantyctl status").is(0, &["fetching slow"]);
    site.node.reboot();
    site.await_state("slow", "staged");
    assert!(site.sent() < BYTES * 13 / 10);
}

pub fn a_bundle_upgrades_kubernetes_without_its_mirror(cluster: &Cluster) {
    let site = Site::new(cluster);
    provide(cluster, &["1.32.3"]);
    site.publisher.sh(&apply(site.publisher, "minor", &to("1.32.3")));
    site.node.sh("rm -r /srv/k8s");
    site.publish("minor", &to("1.32.3"), 1);
    site.follow("approval = 'automatic'", "");
    site.await_state("minor", "applied");
    site.node.run("kubelet --version").is(0, &["v1.32.3"]);
}
