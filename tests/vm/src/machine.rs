//! A node as a virtual machine, with a kernel and an ext4 of its own. Only there does a power cut lose the page cache.

use std::{
    env::consts::ARCH,
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    KUBERNETES, eventually, home, images,
    node::{Node, ip},
    shell::{checked, run},
};

impl Node {
    pub(crate) fn is_machine(&self) -> bool {
        self.dir().join("disk.img").exists()
    }

    /// Gives the node this program, and what that downloads, so that it can boot a worker of its own.
    pub fn take_harness(&self) {
        let (release, to) = (images::kubernetes(KUBERNETES), self.file("/var/tmp/quanty-vm"));
        let parts = ["bin/kubelet", "bin/kubeadm", "bin/kubectl", "images/kube-proxy.tar", "complete"];
        fs::create_dir_all(&to).unwrap();
        for path in parts.map(|part| release.join(part)).into_iter().chain([images::base()]) {
            let path = path.strip_prefix(home()).unwrap();
            checked(Command::new("cp").current_dir(home()).args(["-a", "--parents"]).arg(path).arg(&to));
        }
        fs::copy(std::env::current_exe().unwrap(), self.file("/usr/local/bin/quanty-vm")).unwrap();
    }

    /// Shuts the container down, and boots what was on its disk.
    pub fn become_machine(&self) {
        let dir = self.dir();
        run!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", dir.join("key"));
        self.write("/root/.ssh/authorized_keys", &fs::read_to_string(dir.join("key.pub")).unwrap());
        let network = format!(
            "[Unit]\nBefore=kubelet.service\n\
             [Service]\nExecStart=sh -c 'ip addr add {}/24 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.1; \
             exec dropbear -FRs'\n[Install]\nWantedBy=multi-user.target\n",
            self.address()
        );
        self.write("/etc/systemd/system/vm-network.service", &network);
        self.sh("mkdir -p /etc/dropbear; systemctl enable vm-network; systemctl stop kubelet containerd");
        self.kill();
        run!("cp", "-aT", dir.join("var"), dir.join("rootfs/var"));
        run!("mkfs.ext4", "-q", "-d", dir.join("rootfs"), dir.join("disk.img"), "8G");
        ip(&self.cluster, &format!("link delete {}", self.name));
        ip(&self.cluster, &format!("tuntap add {} mode tap", self.name));
        ip(&self.cluster, &format!("link set {} master br0 up", self.name));
        self.boot();
    }

    pub(crate) fn power_on(&self) {
        let dir = self.dir();
        let boot_file = |start: &str| {
            let files = fs::read_dir(dir.join("rootfs/boot")).unwrap().map(|entry| entry.unwrap().path());
            files.into_iter().find(|path| path.file_name().unwrap().to_string_lossy().starts_with(start)).unwrap()
        };
        let mut qemu = Command::new("ip");
        qemu.args(["netns", "exec", &self.cluster, &format!("qemu-system-{ARCH}")]);
        // Inside another virtual machine, /dev/kvm can open and yet boot nothing.
        let accelerator = std::env::var("QUANTY_VM_ACCEL").unwrap_or("tcg".into());
        qemu.args([
            "-accel",
            &accelerator,
            "-cpu",
            if ARCH == "aarch64" { "cortex-a57" } else { "Nehalem" },
            "-m",
            "1536",
            "-display",
            "none",
        ]);
        qemu.args(["-machine", if ARCH == "aarch64" { "virt" } else { "q35" }, "-daemonize", "-pidfile"])
            .arg(dir.join("qemu.pid"));
        qemu.arg("-kernel").arg(boot_file("vmlinuz")).arg("-initrd").arg(boot_file("initrd"));
        qemu.args(["-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off cryptomgr.notests"]);
        qemu.args(["-serial", &format!("file:{}/console.log", dir.display())]);
        qemu.args(["-drive", &format!("file={}/disk.img,format=raw,if=virtio", dir.display())]);
        checked(qemu.args(["-nic", &format!("tap,ifname={},script=no,model=virtio-net-pci", self.name)]));
    }

    /// What the kernel had not written to the disk is gone.
    pub(crate) fn cut_power(&self) {
        let Ok(pid) = fs::read_to_string(self.dir().join("qemu.pid")) else { return };
        let (pid, command) =
            (pid.trim(), || fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default());
        if command().contains(&*self.dir().to_string_lossy()) {
            kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
            // Its last thread holds the locks, also once the first one is a zombie.
            let threads = || fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
            eventually("QEMU has ended", || {
                threads() <= 1 && !fs::exists(format!("/proc/{pid}/fd/0")).unwrap_or(false)
            });
            fs::remove_file(self.dir().join("qemu.pid")).unwrap();
        }
    }

    /// Quicker to hear than anything over the network.
    pub fn await_on_console(&self, text: &str) -> Instant {
        let began = Instant::now();
        while !String::from_utf8_lossy(&fs::read(self.dir().join("console.log")).unwrap()).contains(text) {
            assert!(began.elapsed().as_secs() < 400, "{} never said {text}", self.name);
            std::thread::sleep(Duration::from_millis(5));
        }
        Instant::now()
    }

    /// The remote shell gets one line, so the arguments are quoted for it.
    pub(crate) fn over_ssh(&self, words: &[&str]) -> Command {
        let mut ssh = Command::new("ip");
        ssh.args(["netns", "exec", &self.cluster, "ssh", "-F", "none", "-i"]).arg(self.dir().join("key"));
        for option in [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=error",
            "ConnectTimeout=20",
            "KexAlgorithms=curve25519-sha256",
            "ServerAliveInterval=20",
        ] {
            ssh.args(["-o", option]);
        }
        let quoted = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
        ssh.arg(format!("root@{}", self.address())).args(quoted).stdin(Stdio::null());
        ssh
    }
}
