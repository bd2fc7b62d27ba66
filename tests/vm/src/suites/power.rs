//! Power cuts, full disks and wrong clocks, on a worker that is a virtual machine.

use quanty_vm::{cluster::Cluster, eventually, node::Node};

use super::runtime::{CRUN, RUNS_PODS_WITH, apply, state};

/// Its kubelet and runtime do not run, because under emulation they would take most of each boot.
fn bare_machine(cluster: &Cluster) -> &Node {
    let node = cluster.node("w1");
    if !node.holds("test -e /dev/vda") {
        node.sh("mkdir /etc/site; for n in $(seq 8); do seq $n 9000 >/etc/site/$n; done; systemctl disable kubelet containerd");
        node.become_machine();
    }
    node
}

pub fn machine(cluster: &Cluster) -> &Node {
    let node = bare_machine(cluster);
    node.sh("systemctl enable --now containerd kubelet; sync");
    node.wait_until("pgrep -x kube-proxy");
    cluster.settle();
    node
}

/// Everything that either change touches, by content.
fn disk(node: &Node) -> String {
    node.sh("find /etc/systemd /etc/kubernetes /etc/site /opt /var/lib/kubelet/*.* -printf '%p %m\\n' | sort; find /var/lib -maxdepth 1 -name 'quanty-*'; \
         find /etc/systemd /etc/kubernetes /etc/site /opt /var/lib/kubelet/*.* -type f | sort | xargs sha256sum")
}

fn many_files() -> String {
    let file = |n: u32| format!("[[file]]\npath = '/etc/site/{n}'\ncontent = '{}'\n", n.to_string().repeat(500));
    (1..=16).map(file).collect()
}

/// The change's state, once nothing is left to do.
fn at_rest(node: &Node, name: &str) -> String {
    let status =
        node.json(&format!("curl -fsS --unix-socket /run/quanty/api.sock 'localhost/v1/changes/{name}?wait=true'"));
    if status["uncordon_pending"] == true {
        node.wait_until("! quantyctl status | grep 'cordon is lifted once'");
    }
    status["state"].as_str().unwrap().into()
}

fn cut_at_random(cluster: &Cluster, node: &Node, name: &str, change: &str, cuts: usize) {
    let has_pods = node.holds("systemctl is-enabled kubelet");
    // Returns once the change has begun, with what the console will say at its end.
    let begin = |verb: &str| {
        let (record, id) = (format!("/var/lib/quanty/changes/{name}/record.json"), fastrand::u64(..));
        let running = node.start(&format!(
            "touch /run/begun; (quantyctl {verb} {name} &>/dev/null; echo ended-{id} >/dev/console) &
            until [ {record} -nt /run/begun ]; do sleep 0.05; done; echo begun-{id} >/dev/console; wait"
        ));
        (node.await_on_console(&format!("begun-{id}")), format!("ended-{id}"), running)
    };
    let timed = |verb: &str| {
        let (began, ending, running) = begin(verb);
        let takes = node.await_on_console(&ending) - began;
        running.wait();
        (takes, disk(node))
    };
    let old = disk(node);
    node.sh(&apply(node, name, change));
    let new = disk(node);
    let ((back, undone), (there, redone)) = (timed("rollback"), timed("retry"));
    assert!(old == undone && new == redone && old != new);

    let (mut now, mut seen, mut spans, mut random) =
        (at_rest(node, name), 0, [there, back], fastrand::Rng::with_seed(1));
    while seen < cuts {
        let undoes = seen % 2 == 0;
        if undoes != (now == "applied") {
            node.sh(&format!("quantyctl {} {name}", if undoes { "retry" } else { "rollback" }));
        }
        let (verb, span) = (if undoes { "rollback" } else { "retry" }, &mut spans[usize::from(undoes)]);
        let (delay, (.., running)) = (span.mul_f64(random.f64()), begin(verb));
        std::thread::sleep(delay);
        node.kill();
        drop(running);
        node.boot();
        now = at_rest(node, name);
        let ended = &*now;
        assert!(ended == "applied" || ended == "rolled-back", "{}", node.sh("quantyctl status"));
        assert_eq!(disk(node), if ended == "applied" { &*new } else { &*old }, "it says {ended}");
        assert!(!cluster.is_cordoned(node));
        let runtime = if ended == "applied" && change == CRUN { "crun" } else { "runc" };
        eventually("kube-proxy runs", || {
            !has_pods || (node.succeeds("pgrep -x kube-proxy") && node.sh(RUNS_PODS_WITH) == runtime)
        });
        let was_inside = node.holds("journalctl -b | grep -m1 -E 'quantyd.*(recovering it|is rolling-back)'");
        println!(
            "{name}: power cut {delay:.1?} into {verb}{}: {ended}",
            if was_inside { "" } else { ", after its end" }
        );
        // A cut that came too late is checked like any other, but does not count.
        if was_inside { seen += 1 } else { *span = delay.max(*span / 2) }
    }
    node.sh(&format!("quantyctl rollback {name}"));
}

pub fn a_few_power_cuts(cluster: &Cluster) {
    cut_at_random(cluster, bare_machine(cluster), "files", &many_files(), 2);
}

pub fn many_power_cuts_in_a_change_of_files(cluster: &Cluster) {
    cut_at_random(cluster, bare_machine(cluster), "files", &many_files(), 44);
}

pub fn power_cuts_under_a_kubelet(cluster: &Cluster) {
    let node = machine(cluster);
    cut_at_random(cluster, node, "kubelet", &format!("kubelet.maxPods = 99\n{}", many_files()), 2);
    cut_at_random(cluster, node, "crun", CRUN, 4);
}

pub fn a_full_disk_is_refused_or_undone(cluster: &Cluster) {
    let node = bare_machine(cluster);
    // Root's own reserve too, to the last block.
    let fill = "for size in 256M 16M 1M 64K 4K; do while fallocate -l $size $(mktemp -p /root/fill || echo /); do :; done; done 2>/dev/null";
    let before = disk(node);
    apply(node, "tight", &format!("drain.mode = 'always'\n{}", many_files()));
    node.sh(&format!(
        "quantyctl stage /root/tight.toml; mkdir /root/fill; fallocate -l 4M /root/spare; {fill}; rm /root/spare"
    ));
    node.run("quantyctl upgrade").is(2, &["/etc/site/", "needs", "bytes", "make room"]);
    node.run("quantyctl doctor").is(1, &["/var/lib/quanty is full", "no change is implicated", "du -xh"]);
    assert!(!cluster.is_cordoned(node));
    node.sh("rm /root/fill/*");

    let filling = format!("{}[[check]]\ncommand = ['bash', '-c', '{fill}']", many_files());
    node.run(&apply(node, "filling", &filling)).is(1, &["No space left", "filling is rolled-back"]);
    assert_eq!(disk(node), before);
    node.sh("rm -r /root/fill; systemctl restart quanty");
    assert_eq!(state(node, "filling"), "rolled-back");
}

pub fn a_clock_that_jumps_changes_nothing(cluster: &Cluster) {
    let node = bare_machine(cluster);
    let before = disk(node);
    // quanty's own unit may not set the clock.
    let jump = |years: &str, then: &str| {
        format!(
            "[[check]]\ncommand = ['sh', '-c', 'systemd-run --wait date -s \"{years} years\"; {then}']\ntimeout = '8s'\n"
        )
    };
    node.sh(&apply(node, "forwards", &(many_files() + &jump("+20", "sleep 1"))));
    node.run(&apply(node, "backwards", &jump("-40", "sleep 600"))).is(1, &["did not finish within 8s"]);
    node.run("quantyctl doctor").is(1, &["is not valid until", "set the clock"]);
    node.sh(&apply(node, "earlier", "[[file]]\npath = '/etc/site/1'\ncontent = ''"));
    node.run("quantyctl rollback forwards").is(2, &["newest first"]);
    node.sh("quantyctl rollback; quantyctl rollback forwards; date -s '+20 years'");
    assert_eq!(disk(node), before);
}
