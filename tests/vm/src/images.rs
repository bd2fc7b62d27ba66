//! What nodes are made from: a Debian root, Kubernetes' programs, and container images built from both.

use std::{
    env::consts::ARCH,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    home,
    shell::{checked, run, write},
};

const PACKAGES: &str = "systemd,systemd-sysv,dbus,containerd,runc,crun,etcd-server,etcd-client,containernetworking-plugins,\
    iptables,conntrack,iproute2,busybox-static,curl,procps,ca-certificates,jq,ethtool,attr,dnf,rpm,udev,kmod,dropbear-bin";
const MASKED: &str = "etcd systemd-sysctl systemd-binfmt systemd-modules-load proc-sys-fs-binfmt_misc.automount \
    sys-kernel-debug.mount sys-kernel-tracing.mount console-getty getty.target apt-daily.timer apt-daily-upgrade.timer \
    fstrim.timer systemd-udevd systemd-udev-trigger systemd-udevd-control.socket systemd-udevd-kernel.socket";
const FILES: [(&str, &str); 6] = [
    ("usr/local/sbin/vm-init", include_str!("../files/init")),
    ("etc/containerd/config.toml", include_str!("../files/containerd.toml")),
    ("usr/lib/systemd/system/kubelet.service", include_str!("../files/kubelet.service")),
    ("usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf", include_str!("../files/10-kubeadm.conf")),
    ("etc/resolv.conf", "nameserver 127.0.0.1\n"),
    ("etc/machine-id", ""),
];
const COMPONENTS: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
const COREDNS_VERSION: &str = "1.13.1";
const COREDNS_MAIN: &str = include_str!("../files/coredns.go");
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

fn architecture() -> &'static str {
    if ARCH == "aarch64" { "arm64" } else { "amd64" }
}

/// Fills a directory once, however many clusters ask at the same time.
fn cached(directory: PathBuf, fill: impl FnOnce(&Path)) -> PathBuf {
    fs::create_dir_all(directory.parent().unwrap()).unwrap();
    let lock = File::create(directory.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !directory.join("complete").exists() {
        run!("rm", "-rf", "--one-file-system", &directory);
        fill(&directory);
        write(directory.join("complete"), "");
    }
    directory
}

/// Has the nodes' file system in `root`, and the images that need no Kubernetes in `images`.
pub fn base() -> PathBuf {
    let recipe = Sha256::digest(format!("{PACKAGES}{MASKED}{FILES:?}"));
    cached(home().join(format!("base-{}", hex::encode(&recipe[..4]))), |base| {
        println!("Downloading Debian 13 with containerd, crun and etcd into {}", base.display());
        let root = base.join("root");
        fs::create_dir_all(base).unwrap();
        let keyring = "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg";
        run!(
            "mmdebstrap",
            "--variant=apt",
            keyring,
            format!("--include={PACKAGES},linux-image-cloud-{}", architecture()),
            "trixie",
            &root
        );
        for (path, text) in FILES {
            write(root.join(path), text);
        }
        run!("chroot", &root, "systemctl", "enable", "kubelet");
        checked(Command::new("chroot").arg(&root).args(["systemctl", "mask"]).args(MASKED.split_whitespace()));

        let pause = ["sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"];
        let images = base.join("images");
        image(
            &root,
            &images.join("pause.tar"),
            &["registry.k8s.io/pause:3.10", "registry.k8s.io/pause:3.10.1"],
            &[],
            &pause,
        );
        image(&root, &images.join("busybox.tar"), &["localhost/busybox:1"], &[], &["sh"]);
        let etcd = ["etcd", "etcdctl"].map(|name| (format!("usr/local/bin/{name}"), root.join("usr/bin").join(name)));
        image(&root, &images.join("etcd.tar"), &["registry.k8s.io/etcd:3.5.16-0"], &etcd, &[]);
    })
}

/// Has one version's programs in `bin`, and its images in `images`.
pub fn kubernetes(version: &str) -> PathBuf {
    let root = base().join("root");
    cached(home().join("kubernetes").join(version), |prefix| {
        println!("Downloading Kubernetes {version} into {}", prefix.display());
        if Command::new("micromamba").arg("--version").output().is_ok() {
            let (server, client) =
                (format!("kubernetes-server={version}"), format!("kubernetes-client={}", crate::KUBERNETES));
            run!("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", server, client);
        } else {
            COMPONENTS
                .iter()
                .chain(&["kubelet", "kubeadm", "kubectl"])
                .for_each(|name| download(version, name, prefix));
        }
        let multi = "usr/sbin/xtables-nft-multi";
        let mut iptables = libraries(&root, multi);
        for name in ["iptables", "ip6tables"]
            .iter()
            .flat_map(|name| ["", "-save", "-restore"].map(|end| format!("{name}{end}")))
        {
            iptables.push((format!("usr/sbin/{name}"), root.join(multi)));
        }
        let extras = [format!("usr/lib/{ARCH}-linux-gnu/xtables"), format!("lib/{ARCH}-linux-gnu/libm.so.6")];
        iptables.extend(extras.map(|path| (path.clone(), root.join(path))));
        for name in COMPONENTS {
            let mut files = if name == "kube-proxy" { iptables.clone() } else { Vec::new() };
            files.push((format!("usr/local/bin/{name}"), prefix.join("bin").join(name)));
            let tag = format!("registry.k8s.io/{name}:v{version}");
            image(&root, &prefix.join(format!("images/{name}.tar")), &[&tag], &files, &[]);
        }
    })
}

/// Builds CoreDNS from its Go module, and returns the path of the program.
fn build_coredns() -> PathBuf {
    let recipe = Sha256::digest(format!("{COREDNS_VERSION}{COREDNS_MAIN}"));
    let directory = cached(home().join(format!("coredns-{}", hex::encode(&recipe[..4]))), |directory| {
        println!("Building CoreDNS {COREDNS_VERSION} with Go in {}", directory.display());
        let module = format!("module coredns\ngo 1.24.0\nrequire github.com/coredns/coredns v{COREDNS_VERSION}\n");
        write(directory.join("go.mod"), &module);
        write(directory.join("main.go"), COREDNS_MAIN);
        // Optimisation and debug information would only make the build slower.
        let flags = ["-mod=mod", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"];
        checked(Command::new("go").current_dir(directory).env("CGO_ENABLED", "0").arg("build").args(flags));
    });
    directory.join("coredns")
}

/// Adds `images/coredns.tar` to the directory of a Kubernetes `version`, with the tag that its kubeadm deploys.
pub fn build_dns_image(version: &str) {
    let prefix = kubernetes(version);
    cached(prefix.join("coredns"), |directory| {
        let kubeadm = prefix.join("bin/kubeadm");
        let image_list = run!(kubeadm, "config", "images", "list", format!("--kubernetes-version=v{version}"));
        let tag = image_list.lines().find(|line| line.contains("/coredns:")).expect("kubeadm lists no CoreDNS image");
        let archive = directory.join("coredns.tar");
        image(&base().join("root"), &archive, &[tag], &[("coredns".into(), build_coredns())], &["/coredns"]);
        // Another cluster may be importing every archive in `images`, so this one appears there atomically.
        fs::rename(archive, prefix.join("images/coredns.tar")).unwrap();
    });
}

fn download(version: &str, name: &str, prefix: &Path) {
    let url = format!("https://dl.k8s.io/release/v{version}/bin/linux/{}/{name}", architecture());
    let path = prefix.join("bin").join(name);
    run!("curl", "-fsSL", "--retry", "3", "--create-dirs", "-o", &path, &url);
    let expected = run!("curl", "-fsSL", "--retry", "3", format!("{url}.sha256"));
    assert_eq!(hex::encode(Sha256::digest(fs::read(&path).unwrap())), expected.trim(), "the checksum of {url}");
    run!("chmod", "755", &path);
}

/// The shared libraries and the loader that a program needs, by their paths in an image.
fn libraries(root: &Path, program: &str) -> Vec<(String, PathBuf)> {
    let listing = run!("chroot", root, "ldd", format!("/{program}"));
    listing
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('/'))
        .map(|path| (path.into(), root.join(path)))
        .collect()
}

/// Writes a one-layer image in `docker save` format, on busybox and glibc.
fn image(root: &Path, to: &Path, names: &[&str], files: &[(String, PathBuf)], entrypoint: &[&str]) {
    let mut all: std::collections::BTreeMap<_, _> =
        libraries(root, "usr/bin/true").into_iter().chain(files.iter().cloned()).collect();
    let glibc = ["libresolv.so.2", "libpthread.so.0", "libdl.so.2"].map(|name| format!("lib/{ARCH}-linux-gnu/{name}"));
    all.extend(glibc.map(|path| (path.clone(), root.join(path))));
    all.insert("bin/busybox".into(), root.join("usr/bin/busybox"));

    let mut layer = tar::Builder::new(Vec::new());
    layer.sparse(false);
    for (name, source) in all {
        if source.is_dir() { layer.append_dir_all(name, source) } else { layer.append_path_with_name(source, name) }
            .unwrap();
    }
    for applet in ["sh", "sleep", "true", "cat", "httpd", "wget"] {
        let mut header = header(0);
        header.set_entry_type(tar::EntryType::Symlink);
        layer.append_link(&mut header, format!("bin/{applet}"), "busybox").unwrap();
    }
    let layer = layer.into_inner().unwrap();
    let config = json!({
        "architecture": architecture(),
        "os": "linux",
        "config": { "Entrypoint": entrypoint, "Env": [format!("PATH={PATH}")] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(Sha256::digest(&layer)))] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"] }]);

    fs::create_dir_all(to.parent().unwrap()).unwrap();
    let mut archive = tar::Builder::new(File::create(to).unwrap());
    for (name, content) in [
        ("layer.tar", layer),
        ("config.json", config.to_string().into()),
        ("manifest.json", manifest.to_string().into()),
    ] {
        archive.append_data(&mut header(content.len()), name, &content[..]).unwrap();
    }
    archive.finish().unwrap();
}

fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size as u64);
    header.set_mode(0o644);
    header
}
