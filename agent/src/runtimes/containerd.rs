//! containerd: what its configuration says, and the configuration for a second one beside it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use quanty_api::CgroupDriver;
use toml::{Table, Value};

use super::{Mirror, Recipe, Setup, Site, get, get_paths, get_text, set, text, words};

const RUNC_SHIM: &str = "io.containerd.runc.v2";
/// The others keep state outside containerd's root, where two containerds would collect each other's layers.
const SELF_CONTAINED_SNAPSHOTTERS: [&str; 4] = ["overlayfs", "native", "btrfs", "erofs"];

/// That of containerd 2.3, which made a plugin of each listener.
const NEWEST_FORMAT: i64 = 4;

/// What `containerd config dump` and `containerd config default` print.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub effective: Table,
    pub defaults: Table,
}

/// Version 3 of the format, from containerd 2, split the CRI plugin in three.
struct Keys {
    runtime: [&'static str; 2],
    pause_image: &'static [&'static str],
    registry: [&'static str; 3],
    snapshotter: &'static [&'static str],
}

fn format_of(config: &Table) -> i64 {
    config.get("version").and_then(Value::as_integer).unwrap_or(2)
}

impl Keys {
    fn of(config: &Table) -> Self {
        const CRI: &str = "io.containerd.grpc.v1.cri";
        const IMAGES: &str = "io.containerd.cri.v1.images";
        if format_of(config) >= 3 {
            Self {
                runtime: ["plugins", "io.containerd.cri.v1.runtime"],
                pause_image: &["plugins", IMAGES, "pinned_images", "sandbox"],
                registry: ["plugins", IMAGES, "registry"],
                snapshotter: &["plugins", IMAGES, "snapshotter"],
            }
        } else {
            Self {
                runtime: ["plugins", CRI],
                pause_image: &["plugins", CRI, "sandbox_image"],
                registry: ["plugins", CRI, "registry"],
                snapshotter: &["plugins", CRI, "containerd", "snapshotter"],
            }
        }
    }

    fn runtime<'k>(&self, keys: &[&'k str]) -> Vec<&'k str> {
        [&self.runtime, keys].concat()
    }

    fn registry<'k>(&self, key: &'k str) -> Vec<&'k str> {
        [&self.registry[..], &[key]].concat()
    }
}

impl Config {
    fn default_handler(&self) -> String {
        let keys = Keys::of(&self.effective).runtime(&["containerd", "default_runtime_name"]);
        get_text(&self.effective, &keys).unwrap_or("runc".into())
    }

    pub fn snapshotter(&self) -> String {
        get_text(&self.effective, Keys::of(&self.effective).snapshotter).unwrap_or("overlayfs".into())
    }

    /// The directories that hold a `REGISTRY/hosts.toml` for each registry.
    pub fn registry_dirs(&self) -> Vec<PathBuf> {
        let path = get_text(&self.effective, &Keys::of(&self.effective).registry("config_path"));
        path.iter().flat_map(std::env::split_paths).collect()
    }

    /// `hosts` has each registry's name with its `hosts.toml`.
    pub fn setup(&self, hosts: &[(String, Table)]) -> Setup {
        let (config, keys, defaults) = (&self.effective, Keys::of(&self.effective), Setup::default());
        let one_plugin_dir = get_text(config, &keys.runtime(&["cni", "bin_dir"])).map(|dir| vec![dir.into()]);
        let plugin_dirs = one_plugin_dir.or(get_paths(config, &keys.runtime(&["cni", "bin_dirs"])));
        let handler = self.default_handler();
        let binary = get_text(config, &keys.runtime(&["containerd", "runtimes", &handler, "options", "BinaryName"]));

        let mut mirrors = Vec::new();
        for (registry, mirror) in get(config, &keys.registry("mirrors")).and_then(Value::as_table).into_iter().flatten()
        {
            let urls = mirror.get("endpoint").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
            mirrors.extend(urls.map(|url| mirror_at(registry, url, false)));
        }
        for (registry, file) in hosts {
            let skips = |host: &Value| host.get("skip_verify").and_then(Value::as_bool) == Some(true);
            let hosts = file.get("host").and_then(Value::as_table).into_iter().flatten();
            mirrors.extend(hosts.map(|(url, host)| mirror_at(registry, url, skips(host))));
        }
        Setup {
            pause_image: get_text(config, keys.pause_image).unwrap_or(defaults.pause_image),
            cni_config_dir: get_text(config, &keys.runtime(&["cni", "conf_dir"]))
                .map_or(defaults.cni_config_dir, Into::into),
            cni_plugin_dirs: plugin_dirs.unwrap_or(defaults.cni_plugin_dirs),
            mirrors,
            oci_runtime: binary.or(Some("runc".into())),
            data_dir: get_text(config, &["root"]).map(Into::into),
        }
    }
}

fn mirror_at(registry: &str, url: &str, skip_verify: bool) -> Mirror {
    let location = url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/');
    let location = location.trim_end_matches("/v2").replacen("/v2/", "/", 1);
    Mirror { registry: registry.into(), location, plain_http: url.starts_with("http://"), skip_verify }
}

/// The commands that import and export an image.
pub fn image_commands(socket: &Path, snapshotter: &str, version: &str) -> (Option<Vec<String>>, Option<Vec<String>>) {
    let ctr = |arguments: &[&str]| {
        Some(words(&[&["ctr", "--address", &text(socket), "--namespace", "k8s.io", "images"], arguments].concat()))
    };
    // From 2.0, the daemon unpacks for no other snapshotter unless it was set up to. 1.6 lacks the flag.
    let is_local = snapshotter != "overlayfs" && !version.trim_start_matches('v').starts_with("1.6");
    let import =
        [&["import", "--snapshotter", snapshotter][..], if is_local { &["--local"] } else { &[] }, &["{archive}"]];
    (ctr(&import.concat()), ctr(&["export", "{archive}", "{image}"]))
}

pub(super) fn recipe(site: &Site) -> Result<Recipe> {
    let old = site.old.containerd.clone().unwrap_or_default();
    let (snapshotter, format) = (old.snapshotter(), format_of(&old.effective));
    // A containerd that ignores the key for its socket takes that of the one in use.
    ensure!(
        format <= NEWEST_FORMAT,
        "containerd's configuration has version {format}; use kind \"custom\", or a newer quanty"
    );
    ensure!(
        SELF_CONTAINED_SNAPSHOTTERS.contains(&&*snapshotter),
        "two containerds cannot share the {snapshotter} snapshotter; use kind \"custom\" with a configuration of your own"
    );
    let (socket, config_file) = (site.run_dir.join("containerd.sock"), site.home.join("config.toml"));
    let (import, export) = image_commands(&socket, &snapshotter, &site.old.version.runtime_version);
    let listeners = [
        &["metrics", "address"][..],
        &["grpc", "tcp_address"],
        &["plugins", "io.containerd.server.v1.metrics", "address"],
        &["plugins", "io.containerd.server.v1.grpc-tcp", "address"],
    ]
    .map(|keys| get_text(&old.effective, keys));
    Ok(Recipe {
        command: words(&[&site.main_program()?, "--config", &text(&config_file)]),
        files: vec![(config_file, super::config_text::serialize_config(&configure(site, &old, &socket))?)],
        needs: site.needs(["ctr"].into_iter().chain(site.spec.oci_runtime.as_deref())),
        notes: listeners
            .iter()
            .flatten()
            .map(|address| format!("the old containerd keeps the port at {address}"))
            .collect(),
        notifies: true,
        socket,
        import,
        export,
    })
}

/// What the site chose stays. What two containerds cannot share is moved or left out.
fn configure(site: &Site, old: &Config, socket: &Path) -> Table {
    let (keys, setup) = (Keys::of(&old.effective), &site.old.setup);
    let mut config = Table::new();
    config.insert("version".into(), format_of(&old.effective).into());
    config.extend(chosen(&old.effective, Some(&old.defaults)));
    for shared in ["imports", "ttrpc", "metrics", "proxy_plugins"] {
        config.remove(shared);
    }
    set(&mut config, &["root"], text(&site.data_dir));
    set(&mut config, &["state"], text(&site.run_dir));
    if format_of(&old.effective) < NEWEST_FORMAT {
        set(&mut config, &["grpc", "address"], text(socket));
    } else {
        set(&mut config, &["plugins", "io.containerd.server.v1.grpc", "address"], text(socket));
        set(&mut config, &["plugins", "io.containerd.server.v1.ttrpc", "address"], text(socket) + ".ttrpc");
    }
    set(&mut config, &["plugins", "io.containerd.nri.v1.nri", "socket_path"], text(&site.run_dir.join("nri.sock")));

    // Stated even where they are defaults, because another version has other defaults.
    set(&mut config, keys.pause_image, &*setup.pause_image);
    set(&mut config, &keys.runtime(&["cni", "conf_dir"]), text(&setup.cni_config_dir));
    if get(&config, &keys.runtime(&["cni", "bin_dirs"])).is_none() {
        // A list needs containerd 2.1, so take the directory that has plugins in it.
        let dirs = &setup.cni_plugin_dirs;
        let dir = site.old.filled_cni_plugin_dir.as_ref().or(dirs.first());
        set(&mut config, &keys.runtime(&["cni", "bin_dir"]), dir.map(|dir| text(dir)).unwrap_or_default());
    }

    let default_handler = old.default_handler();
    let handlers = get(&old.effective, &keys.runtime(&["containerd", "runtimes"])).and_then(Value::as_table).cloned();
    let handlers = handlers.unwrap_or_else(|| toml::toml! { runc = { runtime_type = "io.containerd.runc.v2" } });
    for (name, handler) in handlers {
        // containerd takes a handler whole, and fills in none of its defaults.
        let mut handler = handler.as_table().map(|handler| chosen(handler, None)).unwrap_or_default();
        if get_text(&handler, &["runtime_type"]).is_some_and(|shim| shim == RUNC_SHIM) {
            set(&mut handler, &["options", "SystemdCgroup"], site.cgroup_driver == CgroupDriver::Systemd);
            set(&mut handler, &["options", "Root"], text(&site.run_dir.join("oci")));
        }
        if let Some(program) = site.spec.oci_runtime.as_deref().filter(|_| name == default_handler) {
            set(&mut handler, &["options", "BinaryName"], program);
        }
        set(&mut config, &keys.runtime(&["containerd", "runtimes", &name]), handler);
    }
    config
}

/// The settings that differ from `defaults`, or that are not blank where there is no default. Ports and paths that the
/// old containerd holds are left out.
fn chosen(table: &Table, defaults: Option<&Table>) -> Table {
    let is_blank = |value: &Value| [Value::from(""), 0.into(), false.into(), Value::Array(vec![])].contains(value);
    let keep = |(key, value): (&String, &Value)| {
        let default = defaults.and_then(|defaults| defaults.get(key));
        let kept = match value {
            _ if ["address", "tcp_address", "stream_server_port", "root_path"].contains(&&**key) => None,
            Value::Table(inner) => {
                Some(chosen(inner, default.and_then(Value::as_table))).filter(|it| !it.is_empty()).map(Value::Table)
            }
            _ => default.map_or(!is_blank(value), |default| default != value).then(|| value.clone()),
        };
        Some((key.clone(), kept?))
    };
    table.iter().filter_map(keep).collect()
}
