//! The container logs that the runtime writes under /var/log/pods. Reading them needs no API server.

use std::{
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use anyhow::{Context, Result};

use super::{cri::proto::Sandbox, disk, program};

const DIRECTORY: &str = "/var/log/pods";
const TAIL_BYTES: u64 = 64 << 10;

/// The last lines from the newest run of `container`: none if it has no log, and the error if that is unreadable.
pub fn read_last_lines(sandbox: &Sandbox, container: &str) -> Vec<String> {
    let pod_directory = Path::new(DIRECTORY).join(format!("{}_{}", sandbox.pod().replace('/', "_"), sandbox.uid()));
    read_newest_log(&pod_directory.join(container)).unwrap_or_else(|error| vec![format!("{error:#}")])
}

fn read_newest_log(directory: &Path) -> Result<Vec<String>> {
    let logs = disk::list(directory)?.into_iter().filter_map(|path| Some((parse_restart_count(&path)?, path)));
    let Some((_, path)) = logs.max() else { return Ok(Vec::new()) };
    let text = read_tail(&path).with_context(|| format!("cannot read {}", path.display()))?;
    // Each line starts with its time, its stream and a flag for partial lines.
    let messages: Vec<&str> = text.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect();
    Ok(program::last_lines(&messages.join("\n")))
}

/// A run's log is RESTART_COUNT.log. Its rotated parts have a further suffix.
fn parse_restart_count(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.strip_suffix(".log")?.parse().ok()
}

fn read_tail(path: &Path) -> std::io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    let offset = file.metadata()?.len().saturating_sub(TAIL_BYTES);
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let whole_lines = if offset == 0 { &text } else { text.split_once('\n').map_or("", |(_, rest)| rest) };
    Ok(whole_lines.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_with_the_highest_restart_count_is_read() {
        let directory = tempfile::tempdir().unwrap();
        let write_log = |name: &str, message: &str| {
            let line = format!("2025-01-01T00:00:00Z stderr F {message}\n");
            std::fs::write(directory.path().join(name), line.repeat(5000)).unwrap();
        };
        assert!(read_newest_log(&directory.path().join("missing")).unwrap().is_empty());
        write_log("9.log", "earlier run");
        write_log("10.log", "newest run");
        write_log("10.log.20250101-000000", "rotated part");
        assert_eq!(read_newest_log(directory.path()).unwrap(), ["newest run"; program::LOG_LINES]);
    }
}
