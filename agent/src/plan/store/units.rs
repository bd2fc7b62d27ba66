//! The units of a swapped store. Their conditions make a boot do the right thing at any point of a swap.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Site, kinds};
use crate::{
    host::process::flag,
    plan::unit_file::{command, path, word},
    runtimes::UNIT_DIR,
    store::Swap,
};

pub struct File {
    pub path: PathBuf,
    pub content: String,
    /// Whether it belongs to the way back.
    pub until_commit: bool,
}

fn unit(name: &str, content: String, until_commit: bool) -> File {
    File { path: Path::new(UNIT_DIR).join(name), content: format!("# Written by quanty.\n{content}"), until_commit }
}

fn at_boot(name: &str, units: &[&str], until_commit: bool) -> File {
    unit(&format!("multi-user.target.d/{name}.conf"), format!("[Unit]\nWants={}\n", units.join(" ")), until_commit)
}

/// Not `Type=notify`: a member that waits for its quorum would hold up the boot.
fn service(description: &str, conditions: &str, words: &[String], extra: &str) -> String {
    format!(
        "[Unit]\nDescription={description}\nAfter=network-online.target\nWants=network-online.target\nStartLimitIntervalSec=0\n{conditions}\n\
         [Service]\nType=exec\nExecStart={}\nRestart=always\nRestartSec=1\nLimitNOFILE=65536\n{extra}",
        command(words)
    )
}

pub fn all(site: &Site, swap: &Swap, recipe: &kinds::Recipe) -> Result<Vec<File>> {
    let (new, id) = (&swap.new, &site.id);
    let conditions = format!(
        "RequiresMountsFor={}\nConditionPathExists=!{}\n",
        word(&new.data_dir.to_string_lossy()),
        path(&new.fenced())
    );
    // systemd skips a unit's conditions when it restarts it after a crash, which is when this one matters.
    let test = site.facts.programs.get("test").context("`test` is not among this node's programs")?;
    let has_data = [test, "-e", &recipe.sign_of_data.to_string_lossy(), "-o", "-e", &new.seeding().to_string_lossy()]
        .map(String::from);
    let environment = format!(
        "ExecCondition={}\nEnvironment={}\nEnvironmentFile=-{}\nOOMScoreAdjust=-999\n",
        command(&has_data),
        word(&format!("PATH={}", new.search_path)),
        path(&new.seeding())
    );
    let quantyd = site.facts.programs.get("quantyd").context("quantyd is not among this node's programs")?;
    let follow = [quantyd.clone(), "follow".into(), swap.change.clone()];
    let when_there = format!("ConditionFileIsExecutable={}\n", path(Path::new(quantyd)));
    let mut files = vec![
        // First, so that undo knows which directories above it are quanty's.
        File {
            path: new.home.join("README"),
            content: format!("The store that {} runs. It needs the files here.\n", new.unit),
            until_commit: false,
        },
        unit(
            &new.unit,
            service("Store behind the Kubernetes API server", &conditions, &recipe.command, &environment),
            false,
        ),
        unit(
            &swap.follower_unit,
            service("Copies the store's writes to its standby", &when_there, &follow, "Restart=on-failure\n"),
            true,
        ),
    ];
    let (mut lasting, mut way_back) = (vec![&*new.unit], vec![&*swap.follower_unit]);

    if let Some(stacked) = &swap.stacked {
        // While etcd's manifest is there, the static pod has either the original data or this copy.
        let conditions = format!(
            "ConditionPathExists={}\nConditionPathExists=!{}\n",
            path(&stacked.standby_dir.join("member")),
            path(&stacked.manifest)
        );
        let words = kinds::standby(site, &stacked.command, &new.standby_program(), &stacked.standby_dir);
        files.push(unit(
            &stacked.standby_unit,
            service("Standby for the store behind the API server", &conditions, &words, ""),
            true,
        ));

        let rules = new.redirect_rules();
        let addresses = flag(&stacked.command, "listen-client-urls")
            .unwrap_or_default()
            .split(',')
            .filter_map(|url| url.split_once("://"));
        let socket = format!(
            "[Unit]\nDescription=The old store's port\nConditionPathExists={}\nBefore=kubelet.service\n\n\
             [Socket]\n{}FreeBind=yes\nNoDelay=yes\nExecStartPre=-{}\n",
            path(&rules),
            addresses.map(|(_, address)| format!("ListenStream={address}\n")).collect::<String>(),
            command(&[
                site.facts.programs.get("iptables-restore").cloned().unwrap_or_default(),
                "--wait".into(),
                "--noflush".into(),
                rules.display().to_string()
            ]),
        );
        let proxy = site
            .store
            .socket_proxy
            .as_ref()
            .context("systemd-socket-proxyd is not on this node; install all of systemd")?;
        let proxy =
            command(&[proxy.display().to_string(), "--connections-max=8192".into(), format!("127.0.0.1:{}", new.port)]);
        files.extend([

            unit(&stacked.socket_unit, socket, false),
            unit(&stacked.proxy_unit, format!("[Unit]\nDescription=Forwards the old store's port\n\n[Service]\nExecStart={proxy}\nLimitNOFILE=65536\n"), false),
        ]);
        lasting.push(&stacked.socket_unit);
        way_back.push(&stacked.standby_unit);
    }
    files.extend([at_boot(id, &lasting, false), at_boot(&format!("{id}-standby"), &way_back, true)]);
    Ok(files)
}
