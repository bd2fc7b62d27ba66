//! Writes the manual pages and the shells' completions below a directory that stands for /usr/share.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual DIRECTORY")?);
    let dir = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    for command in [quanty::ctl::command(), quanty::daemon::command()] {
        clap_mangen::generate_to(command, dir("man/man1")?)?;
    }
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "quantyctl"),
        (Shell::Zsh, "zsh/vendor-completions", "_quantyctl"),
        (Shell::Fish, "fish/vendor_completions.d", "quantyctl.fish"),
    ] {
        let mut file = fs::File::create(dir(directory)?.join(name))?;
        clap_complete::generate(shell, &mut quanty::ctl::command(), "quantyctl", &mut file);
    }
    Ok(())
}
