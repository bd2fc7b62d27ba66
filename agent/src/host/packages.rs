//! The packages that own files on this node, and whether an update would replace those files.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail};

use super::{
    disk,
    program::{self, Program},
    retry,
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// dpkg does not wait for its lock, which an unattended update may hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const RPM_DATABASES: [&str; 2] = ["/usr/lib/sysimage/rpm", "/var/lib/rpm"];
const RPM_SETTINGS: [&str; 2] = ["/etc/dnf/dnf.conf", "/etc/yum.conf"];
const RPM_REPOSITORIES: &str = "/etc/yum.repos.d";
const RPM_LOCK_FILES: [&str; 4] = [
    "/etc/dnf/plugins/versionlock.list",
    "/etc/dnf/versionlock.toml",
    "/etc/yum/pluginconf.d/versionlock.list",
    "/etc/zypp/locks",
];

/// The names of packages that the next update may replace.
#[derive(Default)]
pub struct UnheldPackages {
    pub deb: Vec<String>,
    pub rpm: Vec<String>,
}

pub async fn find_unheld(paths: &[&str]) -> Result<UnheldPackages> {
    let mut unheld = UnheldPackages::default();
    if paths.is_empty() {
        return Ok(unheld);
    }
    if program::find("dpkg-query").is_some() {
        let owners = query_owners(&["dpkg-query", "--search"], paths, "no path found").await?;
        let names = owners.lines().filter_map(|line| Some(line.split_once(": ")?.0)).filter(|name| !name.contains(' '));
        for name in names {
            let selection = Program::new(["dpkg-query", "--show", "--showformat=${db:Status-Want}", name]);
            if selection.run(TIMEOUT).await? != "hold" {
                unheld.deb.push(name.into());
            }
        }
    }
    let has_database =
        RPM_DATABASES.iter().any(|path| disk::list(Path::new(path)).is_ok_and(|files| !files.is_empty()));
    if has_database && program::find("rpm").is_some() {
        let command = ["rpm", "--query", "--queryformat=%{NAME}\\n", "--file"];
        let owners = query_owners(&command, paths, "is not owned").await?;
        let repositories = disk::list(Path::new(RPM_REPOSITORIES))?.into_iter().filter(|path| path.is_file());
        let settings = read_all(RPM_SETTINGS.map(Into::into).into_iter().chain(repositories))?;
        let locks = read_all(RPM_LOCK_FILES.map(Into::into))?;
        let names = owners.lines().filter(|name| !name.contains(' '));
        unheld.rpm = names.filter(|name| !is_rpm_held(name, &settings, &locks)).map(String::from).collect();
    }
    unheld.deb.dedup();
    unheld.rpm.dedup();
    Ok(unheld)
}

/// Both package managers fail if a path belongs to no package, and then print `unowned_message`.
async fn query_owners(command: &[&str], paths: &[&str], unowned_message: &str) -> Result<String> {
    let ending = Program::new([command, paths].concat()).env("LC_ALL", "C").run_to_its_end(TIMEOUT).await?;
    let has_unowned_path = [&ending.out, &ending.err].iter().any(|output| output.contains(unowned_message));
    match ending.failure.filter(|_| !has_unowned_path) {
        Some(failure) => {
            bail!("cannot find the packages that own {}: {failure}; repair the package database", paths.join(", "))
        }
        None => Ok(ending.out),
    }
}

fn read_all(paths: impl IntoIterator<Item = std::path::PathBuf>) -> Result<String> {
    let texts = paths.into_iter().filter_map(|path| disk::read_text(&path).transpose());
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
}

/// `settings` is dnf's configuration with its repositories, and `locks` has the files of the version locks.
fn is_rpm_held(name: &str, settings: &str, locks: &str) -> bool {
    let is_locked = locks.lines().any(|line| !line.trim_start().starts_with('#') && line.contains(name));
    let (excluding, others): (Vec<&str>, Vec<&str>) =
        settings.split("\n[").partition(|section| is_excluded(name, section));
    let is_global = excluding.iter().any(|section| section.trim_start_matches('[').starts_with("main]"));
    // An exclusion in one repository does not keep another from updating the package.
    let is_kubernetes_repository = |section: &&str| {
        let is_enabled = !section.lines().any(|line| line.replace(' ', "") == "enabled=0");
        let mut lines = section.lines().filter(|line| !line.trim_start().starts_with('#'));
        is_enabled && lines.any(|line| ["kubernetes", "k8s"].iter().any(|word| line.to_lowercase().contains(word)))
    };
    is_locked || is_global || (!excluding.is_empty() && !others.iter().any(is_kubernetes_repository))
}

fn is_excluded(name: &str, section: &str) -> bool {
    let assignments = section.lines().filter_map(|line| line.split_once('='));
    let exclusions = assignments.filter(|(key, _)| ["exclude", "excludepkgs"].contains(&key.trim()));
    let mut patterns = exclusions.flat_map(|(_, value)| value.split([' ', ',', '\t']));
    patterns.any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix)))
}

/// As `apt-mark hold` and `apt-mark unhold` do.
pub async fn set_deb_hold(packages: &[String], is_held: bool) -> Result<()> {
    let selection = if is_held { "hold" } else { "install" };
    let input: String = packages.iter().map(|name| format!("{name} {selection}\n")).collect();
    let set = async || Program::new(["dpkg", "--set-selections"]).input(input.clone().into()).run(TIMEOUT).await;
    retry(LOCK_TIMEOUT, set).await.map(drop).context("check whether apt or dpkg is running")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exclusion_or_a_version_lock_holds_an_rpm() {
        for settings in ["exclude=kubelet kubeadm", "excludepkgs = a,kube*"] {
            assert!(is_rpm_held("kubelet", settings, ""), "{settings}");
        }
        assert!(!is_rpm_held("kubelet", "[fedora]\nexclude=kube*\n[kubernetes]\nenabled=1", ""));
        assert!(is_rpm_held("kubelet", "[main]\nexclude=kube*\n[kubernetes]\nenabled=1", ""));
        assert!(is_rpm_held("kubelet", "[fedora]\n[kubernetes]\nexclude=kube*", ""));
        assert!(is_rpm_held("kubelet", "", "kubelet-0:1.33.4-150500.1.1.*"));
        assert!(!is_rpm_held("kubelet", "#exclude=kubelet\nexclude=kubeadm\nname=kubelet", "# kubelet"));
    }
}
