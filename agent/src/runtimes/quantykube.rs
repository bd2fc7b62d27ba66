//! QuantyKube's runtime.

use anyhow::{Result, ensure};
use quanty_api::CgroupDriver;

use super::{Recipe, Site, text, words};

pub(super) fn recipe(site: &Site) -> Result<Recipe> {
    ensure!(site.facts.cgroup_version == 2, "QuantyKube's runtime needs cgroup v2, and this node boots with v1");
    ensure!(
        site.cgroup_driver == CgroupDriver::Cgroupfs,
        "QuantyKube's runtime has only the cgroupfs driver; remove runtime.cgroup_driver"
    );
    let (setup, program, root) = (&site.old.setup, site.main_program()?, text(&site.data_dir));
    let socket = site.run_dir.join("quantykube.sock");
    let mut command = words(&[&program, "runtime", "--root", &root, "--socket", &text(&socket)]);
    command.extend(words(&["--cni-conf", &text(&setup.cni_config_dir)]));
    if let Some(dir) = site.old.filled_cni_plugin_dir.as_ref().or(setup.cni_plugin_dirs.first()) {
        command.extend(words(&["--cni-bin", &text(dir)]));
    }
    let (own, others): (Vec<_>, Vec<_>) = setup.mirrors.iter().partition(|mirror| mirror.location == mirror.registry);
    let plain_http: Vec<&str> = own.iter().filter(|mirror| mirror.plain_http).map(|mirror| &*mirror.registry).collect();
    if !plain_http.is_empty() {
        command.extend(words(&["--plain-http", &plain_http.join(",")]));
    }
    Ok(Recipe {
        import: Some(words(&[&program, "import", "--root", &root, "{layout}", "{image}"])),
        notes: others
            .iter()
            .map(|it| format!("QuantyKube has no mirrors: it pulls from {} itself", it.registry))
            .collect(),
        command,
        socket,
        ..Recipe::default()
    })
}
