//! The project's front door. Each task installs what it needs, and says so.

mod image;
mod machine;
mod package;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{machine::Root, package::Profile};

const USAGE: &str = "usage: cargo xtask TASK
  demo             boot a cluster, swap a runtime, break the node and repair it
  test             formatting, lints, unit tests and cluster tests
  test NAME...     only the cluster tests whose names contain a NAME
  package          build the .deb, the .rpm, the image, the manifests and the plugin into target/packages/
  manifests        generate the files in deploy/
  bench [NAME...]  time quanty beside the manual steps
  vm ARGUMENT...   keep a cluster for trying things by hand: up, exec, down";

const CLIPPY_WRAPPER: &str = "xtask/clippy-wrapper";

fn main() -> Result<()> {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        ["package"] => {
            package::build(Profile::Release)?;
            run(Command::new("find").arg(Profile::Release.get_package_directory()?).args(["-type", "f"]))
        }
        ["manifests"] => manifests(),
        ["test"] => test(),
        ["bench", ..] => build_and_run_harness(Profile::Release, &arguments),
        ["demo"] | ["test", ..] => build_and_run_harness(Profile::Test, &arguments),
        ["vm", ..] => build_and_run_harness(Profile::Test, &arguments[1..]),
        _ => bail!(USAGE),
    }
}

fn manifests() -> Result<()> {
    package::install_build_tools()?;
    package::compile(Profile::Test)?;
    for (file, command) in package::MANIFESTS {
        let controller = Profile::Test.get_program_directory()?.join("quanty-controller");
        std::fs::write(file, output(Command::new(controller).args(command))? + "\n")?;
    }
    Ok(())
}

fn test() -> Result<()> {
    machine::install(&["curl", "lintian", "openssl", "rpmlint", "shellcheck", "tzdata"])?;
    package::install_build_tools()?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(Command::new("shellcheck")
        .args([".ci/run", CLIPPY_WRAPPER, "tests/vm/files/init", "tests/vm/files/embedding"])
        .args(package::SCRIPTS))?;
    run_concurrently(package::compile_node_programs, check_code)?;
    let packages = package::assemble(Profile::Test)?;
    match Root::with_namespaces() {
        Ok(root) => {
            run_concurrently(|| packages.lint(), || run_harness(&root, Profile::Test, &packages.deb, &["test"]))
        }
        Err(why) if std::env::var_os("CI").is_some() => Err(why.context("CI may not skip the cluster tests")),
        Err(why) => {
            packages.lint()?;
            println!("SKIPPED: every cluster test, because {why:#}. Formatting, lints and unit tests passed.");
            Ok(())
        }
    }
}

fn build_cargo_with_clippy(subcommand: &str) -> Result<Command> {
    let mut command = cargo();
    command.args([subcommand, "--locked", "--workspace"]);
    command.env("RUSTC_WORKSPACE_WRAPPER", std::path::absolute(CLIPPY_WRAPPER)?);
    Ok(command)
}

/// Compiles and lints every target, and runs the unit tests.
fn check_code() -> Result<()> {
    run(build_cargo_with_clippy("build")?.arg("--all-targets")).context("the build or clippy did not pass")?;
    // Without optimisation, the agent's futures need a larger stack.
    run(build_cargo_with_clippy("test")?.arg("--tests").env("RUST_MIN_STACK", "33554432"))
        .context("the unit tests did not pass")
}

fn build_and_run_harness(profile: Profile, arguments: &[&str]) -> Result<()> {
    run_harness(&Root::with_namespaces()?, profile, &package::build(profile)?.deb, arguments)
}

fn run_harness(root: &Root, profile: Profile, deb: &Path, arguments: &[&str]) -> Result<()> {
    machine::install(&["ca-certificates", "curl", "debian-archive-keyring", "iproute2", "mmdebstrap", "runc"])?;
    if arguments.first() == Some(&"test") {
        machine::install(&["e2fsprogs", "minisign", "openssh-client"])?;
    }
    if arguments.iter().any(|name| name.contains("long")) {
        machine::install(&[if cfg!(target_arch = "aarch64") { "qemu-system-arm" } else { "qemu-system-x86" }])?;
    }
    let harness = profile.get_program_directory()?.join("quanty-vm");
    run(root.command(harness).arg("--package").arg(deb).args(arguments))
}

/// Waits for both tasks, and returns the errors of both.
fn run_concurrently(first: impl FnOnce() -> Result<()> + Send, second: impl FnOnce() -> Result<()>) -> Result<()> {
    std::thread::scope(|scope| {
        let thread = scope.spawn(first);
        let second_result = second();
        match (thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second_result) {
            (Err(first_error), Err(second_error)) => bail!("{first_error:#}; {second_error:#}"),
            (first_result, second_result) => first_result.and(second_result),
        }
    })
}

fn target_dir() -> Result<PathBuf> {
    Ok(std::path::absolute(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))?)
}

fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{} failed with {status}", command.get_program().display());
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
