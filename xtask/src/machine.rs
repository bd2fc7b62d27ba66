//! What the tasks need of this machine: Debian packages, root, and namespaces.

use std::{ffi::OsStr, process::Command};

use anyhow::{Context, Result};

use crate::{output, run};

/// A way to run commands as root. Compiling stays with the user.
pub struct Root {
    through_sudo: bool,
}

impl Root {
    fn find() -> Result<Self> {
        let through_sudo = output(Command::new("id").arg("-u"))? != "0";
        if through_sudo {
            run(Command::new("sudo").arg("true")).context("this user is not root, and cannot use sudo")?;
        }
        Ok(Self { through_sudo })
    }

    pub fn with_namespaces() -> Result<Self> {
        let root = Self::find()?;
        output(root.command("unshare").args(["--net", "--mount", "--pid", "--fork", "true"]))
            .context("root cannot make namespaces here")?;
        Ok(root)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        if !self.through_sudo {
            return Command::new(program);
        }
        // sudo's own PATH would hide micromamba.
        let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
        let mut sudo = Command::new("sudo");
        sudo.args(["--preserve-env=QUANTY_VM_HOME,QUANTY_VM_PREFIX", "env", &path]).arg(program);
        sudo
    }
}

pub fn install(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &&str| {
        let status = output(Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]));
        // Docker's containerd.io package brings a runc, and Debian's would replace it.
        status.is_ok_and(|status| status.starts_with("installed"))
            || output(Command::new(package).arg("--version")).is_ok()
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    println!("Installing with apt: {}", missing.join(", "));
    let root = Root::find().with_context(|| format!("install these packages first: {}", missing.join(" ")))?;
    let apt = |arguments: &[&str]| {
        run(root.command("env").args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(arguments))
    };
    // One broken source should not stop an install from the others.
    apt(&["update"]).unwrap_or_else(|error| eprintln!("{error}"));
    apt(&[&["install", "--yes", "--no-install-recommends"], &missing[..]].concat())
}
