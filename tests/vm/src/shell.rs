//! Commands and files on the machine that hosts the nodes.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

/// `run!(program, argument, …)` returns the output, and panics if the program fails.
macro_rules! run {
    ($program:expr $(, $argument:expr)* $(,)?) => {
        $crate::shell::checked(std::process::Command::new($program)$(.arg($argument))*)
    };
}
pub(crate) use run;

#[track_caller]
pub fn checked(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn write(path: impl AsRef<Path>, text: &str) {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    if text.starts_with("#!") {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
}
