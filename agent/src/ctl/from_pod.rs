//! What the manifest's DaemonSet runs. It only installs the service, because an undo must work when no container can.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};

use super::{Client, Session, render::warn, setup};
use crate::{
    host::{cri::Cri, disk},
    inspect,
};

pub fn run(leave: Option<String>) -> Result<()> {
    let (programs, own) = (setup::open_programs()?, disk::checksum(&std::env::current_exe()?)?);
    // This takes a process with one thread.
    setns(disk::open(Path::new("/proc/1/ns/mnt"))?, CloneFlags::CLONE_NEWNS).context("cannot enter the host")?;
    ensure!(Path::new("/run/systemd/system").exists(), "the host runs no systemd, or the pod lacks hostPID");
    crate::async_runtime()?.block_on(async {
        let installed = setup::own_files().into_iter().find(|path| path.ends_with("quantyctl"));
        if setup::is_packaged() {
            warn("quanty comes from a package here, and is left alone\n");
        } else if leave.is_some() {
            Session { client: Client::connect().await, json: false, yes: false }.uninstall(false).await?;
        } else if installed.map(|path| disk::checksum(&path)).transpose()?.flatten() != own || !is_enabled() {
            // It runs again whenever the pod is recreated, also in the middle of a runtime swap.
            warn(&setup::install(programs).await?);
        }
        if let Some(image) = leave {
            let cri = Cri::new(inspect::kubelet().await?.socket());
            cri.remove_image(&image).await.unwrap_or_else(|error| warn(&format!("{image} stays: {error:#}\n")));
        }
        Ok(())
    })
}

fn is_enabled() -> bool {
    Path::new("/etc/systemd/system/multi-user.target.wants/quanty.service").exists()
}
