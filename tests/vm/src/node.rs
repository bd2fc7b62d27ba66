//! One node: a runc container that boots systemd, unless it has become a virtual machine.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use crate::{
    eventually, home, images,
    shell::{checked, run, write},
};

const COMMAND_LIMIT: &str = "400";
/// Printed before a condition, to tell its own failure from one of runc or ssh.
const START_MARKER: &str = "condition-started";
/// From here up, a status means a timeout, a program that cannot be run, a signal, or a lost connection.
const FIRST_RESERVED_EXIT_STATUS: i32 = 124;
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_CHROOT SYS_PTRACE SYS_ADMIN SYS_BOOT SYS_NICE \
    MKNOD LEASE AUDIT_WRITE SETFCAP BPF";
const TUNABLES: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

#[derive(Clone)]
pub struct Node {
    /// cp1, cp2, … or w1, w2, …
    pub name: String,
    /// Also the name of the network namespace that holds the cluster's bridge.
    pub(crate) cluster: String,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts the exit status, and that the output has each of `parts`.
    #[track_caller]
    pub fn is(self, code: i32, parts: &[&str]) -> Self {
        let text = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "the exit status, after:\n{text}");
        for part in parts {
            assert!(text.contains(part), "{part:?} is missing from:\n{text}");
        }
        self
    }
}

pub struct Running(Child);

impl Running {
    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub fn wait(self) -> Outcome {
        let output = self.0.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Outcome { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Node {
    fn id(&self) -> String {
        format!("{}-{}", self.cluster, self.name)
    }

    pub(crate) fn dir(&self) -> PathBuf {
        home().join("clusters").join(&self.cluster).join(&self.name)
    }

    fn runc(&self) -> Command {
        let mut runc = Command::new("runc");
        runc.arg("--root").arg(home().join("runc"));
        runc
    }

    pub fn is_control_plane(&self) -> bool {
        self.name.starts_with("cp")
    }

    /// cp1 is host 11 and w1 is host 21, in the node network and the pod network alike.
    fn number(&self) -> u8 {
        self.name.trim_start_matches(char::is_alphabetic).parse::<u8>().unwrap()
            + if self.is_control_plane() { 10 } else { 20 }
    }

    pub fn address(&self) -> String {
        format!("10.77.0.{}", self.number())
    }

    /// Where a path on the node's disk is on this machine.
    pub fn file(&self, path: &str) -> PathBuf {
        // /var is a plain directory, because containerd's overlay snapshotter cannot sit on an overlay.
        let top = if path.starts_with("/var/") { self.dir() } else { self.dir().join("rootfs") };
        top.join(path.trim_start_matches('/'))
    }

    pub fn write(&self, path: &str, text: &str) {
        if self.is_machine() {
            let local = self.dir().join("upload");
            write(&local, text);
            checked(self.over_ssh(&["dd", &format!("of={path}"), "conv=fsync"]).stdin(File::open(local).unwrap()));
        } else {
            write(self.file(path), text);
        }
    }

    pub fn exec(&self) -> Command {
        let mut runc = self.runc();
        runc.args(["exec", &self.id()]);
        runc
    }

    pub fn start(&self, script: &str) -> Running {
        let words = ["timeout", "--kill-after=5", COMMAND_LIMIT, "bash", "-ec", script];
        let mut command = if self.is_machine() { self.over_ssh(&words) } else { self.exec() };
        if !self.is_machine() {
            command.args(words);
        }
        Running(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub fn run(&self, script: &str) -> Outcome {
        self.start(script).wait()
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let Outcome { code, stdout, stderr } = self.run(script);
        assert_eq!(code, 0, "on {}: {script}\n{stdout}{stderr}", self.name);
        stdout.trim().to_owned()
    }

    /// Evaluates a condition. Panics if the node cannot be reached, a command is missing, or the script times out.
    #[track_caller]
    pub fn holds(&self, script: &str) -> bool {
        let outcome = self.run(&format!("echo {START_MARKER}\n{script}"));
        // A pipeline or `!` hides the exit status of a command that was not found.
        let was_evaluated = outcome.stdout.starts_with(START_MARKER)
            && (0..FIRST_RESERVED_EXIT_STATUS).contains(&outcome.code)
            && !outcome.stderr.contains(": command not found");
        assert!(was_evaluated, "cannot evaluate on {}: {script}\n{outcome:?}", self.name);
        outcome.code == 0
    }

    /// For polling, where the node may be down. Use [`Self::holds`] to assert that something is false.
    pub fn succeeds(&self, script: &str) -> bool {
        self.run(script).code == 0
    }

    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        eventually(&format!("on {}: {script}", self.name), || self.succeeds(script));
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.sh(script)).unwrap()
    }

    pub(crate) fn create(&self, everyone: &[Node], kubernetes: &Path) {
        let (dir, base, id) = (self.dir(), images::base(), self.id());
        for part in ["upper", "work", "rootfs"] {
            fs::create_dir_all(dir.join(part)).unwrap();
        }
        let layers = format!("lowerdir={}/root,upperdir={1}/upper,workdir={1}/work", base.display(), dir.display());
        run!("mount", "-t", "overlay", "overlay", "-o", layers, dir.join("rootfs"));
        run!("cp", "-a", base.join("root/var"), dir.join("var"));
        for program in ["kubelet", "kubeadm", "kubectl"] {
            run!("cp", kubernetes.join("bin").join(program), self.file("/usr/bin"));
        }
        self.write("/etc/hostname", &format!("{}\n", self.name));
        let hosts: String = everyone.iter().map(|node| format!("{} {}\n", node.address(), node.name)).collect();
        self.write("/etc/hosts", &format!("127.0.0.1 localhost\n{hosts}"));
        let ipam = json!({ "type": "host-local", "subnet": format!("10.244.{}.0/24", self.number()) });
        let plugins = json!([
            { "type": "bridge", "bridge": "cni0", "isGateway": true, "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ]);
        self.write(
            "/etc/cni/net.d/10-vm.conflist",
            &json!({ "cniVersion": "1.0.0", "name": "vm", "plugins": plugins }).to_string(),
        );
        for (name, value) in TUNABLES {
            write(dir.join("tunables").join(name), &format!("{value}\n"));
        }
        write(dir.join("config.json"), &self.container(&base).to_string());

        run!("ip", "netns", "add", &id);
        ip(&self.cluster, &format!("link add {} master br0 up type veth peer eth0 netns {id}", self.name));
        for command in [
            "link set lo up",
            &format!("addr add {}/24 dev eth0", self.address()),
            "link set eth0 up",
            "route add default via 10.77.0.1",
        ] {
            ip(&id, command);
        }
        for other in everyone.iter().filter(|other| other.name != self.name) {
            ip(&id, &format!("route add 10.244.{}.0/24 via {}", other.number(), other.address()));
        }
        run!("ip", "netns", "exec", &id, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward");
    }

    fn container(&self, base: &Path) -> Value {
        let mount = |at: &str, kind: &str, options: &[&str]| json!({ "destination": at, "type": kind, "source": kind, "options": options });
        let bind = |at: &str, source: PathBuf, mode: &str| json!({ "destination": at, "type": "bind", "source": source, "options": ["rbind", mode] });
        let capabilities: Vec<String> = CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")).collect();
        let mut namespaces = ["pid", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({ "type": kind })).to_vec();
        namespaces.push(json!({ "type": "network", "path": format!("/run/netns/{}", self.id()) }));
        json!({
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": { "path": "rootfs" },
            "process": {
                "args": ["/usr/local/sbin/vm-init"], "cwd": "/", "user": { "uid": 0, "gid": 0 },
                "env": [format!("PATH={}", images::PATH), "container=runc", "KUBECONFIG=/etc/kubernetes/admin.conf"],
                "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
            },
            "mounts": [
                mount("/proc", "proc", &[]),
                mount("/dev", "tmpfs", &["mode=755"]),
                mount("/dev/pts", "devpts", &["newinstance", "ptmxmode=0666", "mode=0620"]),
                mount("/dev/shm", "tmpfs", &[]),
                mount("/sys", "sysfs", &["ro"]),
                mount("/sys/fs/cgroup", "cgroup", &["rw"]),
                mount("/run", "tmpfs", &["mode=755"]),
                mount("/tmp", "tmpfs", &[]),
                bind("/var", self.dir().join("var"), "rw"),
                bind("/vm/images", base.join("images"), "ro"),
                bind("/vm/kubernetes", home().join("kubernetes"), "ro"),
                bind("/vm/tunables", self.dir().join("tunables"), "rw"),
            ],
            "linux": {
                // Under cgroup v2, a cgroup with processes in it, such as the caller's, can hand down no controllers.
                "cgroupsPath": format!("{}{}", if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() { "/" } else { "" }, self.id()),
                "resources": { "devices": [{ "allow": true, "access": "rwm" }] },
                "readonlyPaths": ["/proc/sys"],
                "namespaces": namespaces,
            },
        })
    }

    pub fn boot(&self) {
        if self.is_machine() {
            self.power_on()
        } else {
            self.start_container()
        }
        self.wait_until(if self.is_machine() { "true" } else { "systemctl is-active containerd" });
    }

    fn start_container(&self) {
        let console = File::options().create(true).append(true).open(self.dir().join("console.log")).unwrap();
        let mut runc = self.runc();
        runc.args(["run", "--detach", "--bundle"]).arg(self.dir()).arg(self.id());
        let status = runc.stdin(Stdio::null()).stdout(console.try_clone().unwrap()).stderr(console).status().unwrap();
        assert!(status.success(), "{} did not boot: see {}/console.log", self.name, self.dir().display());
    }

    /// Kills every process at once. A container keeps its page cache, and a machine does not.
    pub fn kill(&self) {
        self.cut_power();
        self.runc().args(["delete", "--force", &self.id()]).output().unwrap();
    }

    pub fn reboot(&self) {
        self.kill();
        self.boot();
    }

    /// For a container that may have no containerd.service.
    pub fn reboot_until(&self, script: &str) {
        self.kill();
        self.start_container();
        self.wait_until(script);
    }

    pub fn unplug(&self) {
        ip(&self.cluster, &format!("link set {} nomaster", self.name));
    }

    pub fn plug(&self) {
        ip(&self.cluster, &format!("link set {} master br0", self.name));
    }

    pub(crate) fn destroy(&self) {
        self.kill();
        // Each may be missing after a creation that failed.
        let _ = Command::new("umount").arg("--lazy").arg(self.dir().join("rootfs")).output();
        let _ = Command::new("ip").args(["netns", "delete", &self.id()]).output();
    }
}

pub(crate) fn ip(namespace: &str, command: &str) {
    checked(Command::new("ip").args(["-n", namespace]).args(command.split(' ')));
}
