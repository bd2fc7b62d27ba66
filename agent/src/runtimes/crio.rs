//! CRI-O. Its images are moved with skopeo, which shares its storage library.

use std::path::Path;

use anyhow::Result;
use quanty_api::CgroupDriver;
use toml::{Table, Value};

use super::{Recipe, Setup, Site, get_paths, get_text, set, text, words};

/// From what `crio status config` prints.
pub fn setup(config: &Table) -> Setup {
    let defaults = Setup::default();
    Setup {
        pause_image: get_text(config, &["crio", "image", "pause_image"]).unwrap_or(defaults.pause_image),
        cni_config_dir: get_text(config, &["crio", "network", "network_dir"])
            .map_or(defaults.cni_config_dir, Into::into),
        cni_plugin_dirs: get_paths(config, &["crio", "network", "plugin_dirs"]).unwrap_or(defaults.cni_plugin_dirs),
        mirrors: Vec::new(),
        oci_runtime: get_text(config, &["crio", "runtime", "default_runtime"])
            .map(|name| get_text(config, &["crio", "runtime", "runtimes", &name, "runtime_path"]).unwrap_or(name)),
        data_dir: get_text(config, &["crio", "root"]).map(Into::into),
    }
}

/// The commands that import and export an image. The `docker save` format is the one that every export has.
pub fn image_commands(config: &Table) -> (Option<Vec<String>>, Option<Vec<String>>) {
    let [driver, root, run_root] = ["storage_driver", "root", "runroot"].map(|key| get_text(config, &["crio", key]));
    let (driver, root, run_root) =
        (driver.unwrap_or("overlay".into()), root.unwrap_or_default(), run_root.unwrap_or_default());
    let stored = format!("containers-storage:[{driver}@{root}+{run_root}]{{image}}");
    let copy =
        |from: &str, to: &str| Some(words(&["skopeo", "--insecure-policy", "copy", "--remove-signatures", from, to]));
    (copy("docker-archive:{archive}", &stored), copy(&stored, "docker-archive:{archive}:{image}"))
}

pub(super) fn recipe(site: &Site) -> Result<Recipe> {
    let (setup, socket, config_file) = (&site.old.setup, site.run_dir.join("crio.sock"), site.home.join("crio.conf"));
    let oci_runtime = site.spec.oci_runtime.as_deref().unwrap_or("crun");
    let handler = Path::new(oci_runtime).file_name().unwrap_or_default().to_string_lossy();
    let in_run_dir = |name: &str| text(&site.run_dir.join(name));
    let systemd = site.cgroup_driver == CgroupDriver::Systemd;

    let mut config = Table::new();
    for (keys, value) in [
        (&["root"][..], text(&site.data_dir.join("storage"))),
        (&["runroot"], in_run_dir("storage")),
        (&["storage_driver"], "overlay".into()),
        (&["version_file"], in_run_dir("version")),
        (&["clean_shutdown_file"], text(&site.data_dir.join("clean.shutdown"))),
        (&["api", "listen"], text(&socket)),
        (&["nri", "nri_listen"], in_run_dir("nri.sock")),
        (&["image", "pause_image"], setup.pause_image.clone()),
        (&["network", "network_dir"], text(&setup.cni_config_dir)),
        (&["runtime", "cgroup_manager"], site.cgroup_driver.to_string()),
        (&["runtime", "container_exits_dir"], in_run_dir("exits")),
        (&["runtime", "container_attach_socket_dir"], in_run_dir("")),
        (&["runtime", "default_runtime"], handler.to_string()),
        (&["runtime", "runtimes", &handler, "runtime_root"], in_run_dir("oci")),
        (&["runtime", "runtimes", &handler, "monitor_cgroup"], if systemd { "system.slice" } else { "pod" }.into()),
    ] {
        set(&mut config, &[&["crio"], keys].concat(), value);
    }
    if oci_runtime.starts_with('/') {
        set(&mut config, &["crio", "runtime", "runtimes", &handler, "runtime_path"], oci_runtime);
    }
    set(
        &mut config,
        &["crio", "network", "plugin_dirs"],
        setup.cni_plugin_dirs.iter().map(|dir| text(dir)).collect::<Vec<_>>(),
    );

    let registries = Path::new("/etc/containers/registries.conf.d").join(format!("90-{}.conf", site.id));
    let mut files = vec![(registries, toml::to_string(&registry_settings(setup))?)];
    if !site.facts.has_image_policy {
        // CRI-O pulls nothing without a policy. This one asks what containerd asks: no signature.
        let policy = site.home.join("policy.json");
        set(&mut config, &["crio", "image", "signature_policy"], text(&policy));
        files.push((policy, "{\"default\": [{\"type\": \"insecureAcceptAnything\"}]}\n".into()));
    }
    files.push((config_file.clone(), toml::to_string(&config)?));

    let (import, export) = image_commands(&config);
    Ok(Recipe {
        // A packaged CRI-O's drop-ins would take back the settings above.
        command: words(&[&site.main_program()?, "--config", &text(&config_file), "--config-dir", ""]),
        needs: site.needs(["skopeo", "conmon", "pinns", oci_runtime]),
        notes: Vec::new(),
        notifies: true,
        socket,
        import,
        export,
        files,
    })
}

/// containerd's mirrors, and its rule that a name without a registry means Docker Hub.
fn registry_settings(setup: &Setup) -> Table {
    let mut settings = toml::toml! { unqualified-search-registries = ["docker.io"] };
    let registries = setup.mirrors.chunk_by(|a, b| a.registry == b.registry);
    // CRI-O has no counterpart to containerd's mirror for every registry.
    let named = registries.filter_map(|mirrors| {
        Some((&mirrors.first()?.registry, mirrors)).filter(|(name, _)| !["*", "_default"].contains(&name.as_str()))
    });
    let entries: Vec<Value> = named
        .map(|(registry, mirrors)| {
            let mirrors = mirrors.iter().map(|mirror| {
                let (location, insecure) = (&*mirror.location, mirror.plain_http || mirror.skip_verify);
                toml::toml! { location = location insecure = insecure }
            });
            let (registry, mirrors) = (&**registry, mirrors.collect::<Vec<_>>());
            toml::toml! { location = registry mirror = mirrors }.into()
        })
        .collect();
    if !entries.is_empty() {
        settings.insert("registry".into(), entries.into());
    }
    settings
}
