//! Builds the .deb and the .rpm, from one tree of files.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, machine, output, run, run_concurrently, target_dir};

pub const SCRIPTS: [&str; 3] = ["packaging/deb/postinst", "packaging/deb/prerm", "packaging/deb/postrm"];
/// Each with the controller's arguments that print it.
pub const MANIFESTS: [(&str, &[&str]); 2] =
    [("deploy/quanty.yaml", &["manifest"]), ("deploy/cluster-api.yaml", &["manifest", "--cluster-api"])];
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// That of RHEL 9. Ubuntu 22.04 has 2.35.
const OLDEST_GLIBC: u32 = 34;

pub struct Packages {
    pub deb: PathBuf,
    pub rpm: PathBuf,
}

/// How the programs that do not go on a node are compiled. quantyd and quantyctl are the same for both.
#[derive(Clone, Copy)]
pub enum Profile {
    Release,
    /// Without optimisation, which takes minutes that no test needs.
    Test,
}

impl Profile {
    pub fn get_program_directory(self) -> Result<PathBuf> {
        Ok(target_dir()?.join(match self {
            Self::Release => "release",
            Self::Test => "debug",
        }))
    }

    pub fn get_package_directory(self) -> Result<PathBuf> {
        Ok(target_dir()?.join(match self {
            Self::Release => "packages",
            Self::Test => "test-packages",
        }))
    }
}

pub fn install_build_tools() -> Result<()> {
    machine::install(&["binutils", "gcc", "libc6-dev", "rpm"])
}

pub fn compile(profile: Profile) -> Result<()> {
    let name = match profile {
        Profile::Release => "release",
        Profile::Test => "dev",
    };
    run(cargo().args(["build", "--locked", "--profile", name, "--workspace", "--bins", "--examples"]))
}

/// Separately, so that they get no feature of a library that only the other programs need.
pub fn compile_node_programs() -> Result<()> {
    run(cargo().args(["build", "--locked", "--profile", "node", "--package", "quanty", "--bins"]))
}

pub fn build(profile: Profile) -> Result<Packages> {
    install_build_tools()?;
    run_concurrently(compile_node_programs, || compile(profile))?;
    assemble(profile)
}

/// Packs the programs that were compiled last.
pub fn assemble(profile: Profile) -> Result<Packages> {
    let (target, tools, output_directory) =
        (target_dir()?, profile.get_program_directory()?, profile.get_package_directory()?);
    let tree = target.join("tree");
    if tree.exists() {
        fs::remove_dir_all(&tree)?;
    }
    fs::create_dir_all(&output_directory)?;
    let node_directory = target.join("node");
    let programs = ["quantyd", "quantyctl"].map(|name| node_directory.join(name));
    programs.iter().try_for_each(|program| place(program, &tree.join("usr/bin/"), 0o755))?;
    for unit in fs::read_dir("units")? {
        let unit = unit?.path();
        let to = if unit.ends_with("quanty.sysusers") { "sysusers.d/quanty.conf" } else { "systemd/system/" };
        place(&unit, &tree.join("usr/lib").join(to), 0o644)?;
    }
    let (share, docs) = (tree.join("usr/share"), tree.join("usr/share/doc/quanty"));
    run(Command::new(tools.join("examples/manual")).arg(&share))?;
    place("CHANGELOG.md", &docs.join("changelog"), 0o644)?;
    run(Command::new("gzip").arg("-9nr").arg(share.join("man")).arg(docs.join("changelog")))?;
    // Whoever stands at a broken node may have no network.
    run(Command::new("cp").args(["-r", "README.md", "docs"]).arg(&docs))?;
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&tree))?;

    let glibc = glibc_needed(&programs)?;
    if glibc > OLDEST_GLIBC {
        let message = format!("these packages need glibc 2.{glibc}; for RHEL 9 or Ubuntu 22.04, build on Debian 12");
        ensure!(std::env::var_os("CI").is_none(), message);
        eprintln!("{message}");
    }
    place("LICENSE", &docs.join("LICENSE"), 0o644)?;
    let rpm = rpm(&target, &tree, &output_directory)?;
    fs::remove_file(docs.join("LICENSE"))?;
    // For a workstation, which has no use for the service.
    for program in [tools.join("kubectl-quanty"), node_directory.join("quantyctl")] {
        place(program, &output_directory.join(""), 0o755)?;
    }
    MANIFESTS.iter().try_for_each(|(file, _)| place(file, &output_directory.join(""), 0o644))?;
    let [daemon, client] = programs;
    crate::image::build(&target, &[tools.join("quanty-controller"), client, daemon], &output_directory)?;
    Ok(Packages { deb: deb(&tree, glibc, &output_directory)?, rpm })
}

/// Into a directory if `to` ends with a slash.
pub fn place(from: impl AsRef<Path>, to: &Path, mode: u32) -> Result<()> {
    let from = from.as_ref();
    let to =
        if to.to_string_lossy().ends_with('/') { to.join(from.file_name().unwrap_or_default()) } else { to.into() };
    run(Command::new("install").args(["-D", "-m", &format!("{mode:o}")]).arg(from).arg(to))
}

fn rpm(target: &Path, tree: &Path, output_directory: &Path) -> Result<PathBuf> {
    let mut rpmbuild = Command::new("rpmbuild");
    for (name, value) in [
        ("_topdir", target.join("rpm")),
        ("_dbpath", target.join("rpm/db")),
        ("_rpmdir", output_directory.into()),
        ("_build_name_fmt", "%%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm".into()),
        ("_binary_payload", "w6.gzdio".into()),
        ("_buildhost", "localhost".into()),
        ("quanty_version", VERSION.into()),
        ("tree", tree.into()),
        ("scripts", std::path::absolute("packaging/deb")?),
    ] {
        rpmbuild.args(["--define", &format!("{name} {}", value.display())]);
    }
    output(rpmbuild.args(["-bb", "packaging/rpm/quanty.spec"]))?;
    Ok(output_directory.join(format!("quanty-{VERSION}-1.{}.rpm", std::env::consts::ARCH)))
}

fn deb(tree: &Path, glibc: u32, output_directory: &Path) -> Result<PathBuf> {
    place("packaging/deb/copyright", &tree.join("usr/share/doc/quanty/"), 0o644)?;
    place("packaging/deb/lintian-overrides", &tree.join("usr/share/lintian/overrides/quanty"), 0o644)?;
    SCRIPTS.iter().try_for_each(|script| place(script, &tree.join("DEBIAN/"), 0o755))?;
    let sums =
        output(Command::new("find").current_dir(tree).args(["usr", "-type", "f", "-exec", "md5sum", "{}", "+"]))?;
    fs::write(tree.join("DEBIAN/md5sums"), sums + "\n")?;
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let size = output(Command::new("du").args(["-sk", "usr"]).current_dir(tree))?;
    let control = fs::read_to_string("packaging/deb/control")?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", size.trim_end_matches("\tusr"))
        .replace("@GLIBC@", &format!("2.{glibc}"));
    fs::write(tree.join("DEBIAN/control"), control)?;
    let deb = output_directory.join(format!("quanty_{VERSION}_{architecture}.deb"));
    output(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).arg(tree).arg(&deb))?;
    Ok(deb)
}

impl Packages {
    pub fn lint(&self) -> Result<()> {
        run(Command::new("lintian").args(["--allow-root", "--fail-on", "error,warning"]).arg(&self.deb))?;
        run(Command::new("rpmlint").args(["--strict", "--config", "packaging/rpm/rpmlint.toml"]).arg(&self.rpm))
    }
}

/// The minor of the newest glibc whose symbols the programs use, which depends on the machine that built them.
fn glibc_needed(programs: &[PathBuf]) -> Result<u32> {
    let headers = output(Command::new("objdump").arg("--private-headers").args(programs))?;
    let minors =
        headers.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse().ok());
    minors.max().context("the programs name no glibc version")
}
