//! Edits to static pod manifests that keep their layout.

use std::path::{Path, PathBuf};

use crate::host::etcd::Endpoint;

/// Where a manifest waits while its pod must not run. The kubelet skips a name that starts with a dot.
pub fn set_aside(manifest: &Path) -> PathBuf {
    manifest.with_file_name(format!(".{}.quanty-aside", manifest.file_name().unwrap_or_default().display()))
}

/// Points an API server at a store. A second `--etcd-servers` would add to the first, so the old flags go.
pub fn with_store(manifest: &str, servers: &Endpoint) -> String {
    const FLAGS: [&str; 4] = ["--etcd-cafile=", "--etcd-certfile=", "--etcd-keyfile=", "--etcd-servers="];
    let files = servers.credentials.iter().flat_map(|files| [&files.authority, &files.certificate, &files.key]);
    let mut flags: Vec<String> =
        FLAGS.iter().zip(files).map(|(flag, path)| format!("{flag}{}", path.display())).collect();
    flags.push(format!("--etcd-servers={}", servers.url));
    let edit = |line: &str| match line.split_once("- ") {
        Some((indent, item))
            if indent.trim().is_empty()
                && FLAGS.iter().any(|flag| item.trim_start_matches(['"', '\'']).starts_with(flag)) =>
        {
            flags.drain(..).map(|flag| format!("{indent}- {}\n", scalar(&flag))).collect()
        }
        _ => line.to_owned(),
    };
    manifest.split_inclusive('\n').map(edit).collect()
}

fn scalar(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-=:,".contains(c));
    if is_plain { text.into() } else { serde_json::Value::from(text).to_string() }
}

/// Adds a flag to etcd's.
pub fn with_flag(manifest: &str, flag: &str) -> String {
    let edit = |line: &str| match line.split_once("- ").filter(|(_, item)| item.contains("--data-dir=")) {
        Some((indent, _)) => format!("{line}{indent}- {flag}\n"),
        None => line.to_owned(),
    };
    manifest.split_inclusive('\n').map(edit).collect()
}

/// Moves etcd's flag, mount and volume to another directory.
pub fn with_data_dir(manifest: &str, from: &str, to: &str) -> String {
    let edit = |line: &str| match line.trim_end().trim_end_matches(['"', '\'']).strip_suffix(from) {
        Some(before) if before.ends_with([' ', '=', '"', '\'']) => {
            format!("{before}{to}{}", &line[before.len() + from.len()..])
        }
        _ => line.to_owned(),
    };
    manifest.split_inclusive('\n').map(edit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::etcd::Credentials;

    #[test]
    fn the_stores_flags_are_replaced_and_come_back() {
        let before = "  - command: # mine\n    - --a=1\n    - --etcd-servers=unix:///run/kine.sock\n    - --z=1\n";
        let credentials = Credentials { authority: "/ca".into(), certificate: "/a b".into(), key: "/key".into() };
        let after =
            with_store(before, &Endpoint { url: "https://127.0.0.1:2579".into(), credentials: Some(credentials) });
        assert_eq!(
            after,
            "  - command: # mine\n    - --a=1\n    - --etcd-cafile=/ca\n    - \"--etcd-certfile=/a b\"\n    - --etcd-keyfile=/key\n    \
             - --etcd-servers=https://127.0.0.1:2579\n    - --z=1\n"
        );
        assert_eq!(with_store(&after, &Endpoint { url: "unix:///run/kine.sock".into(), credentials: None }), before);
    }

    #[test]
    fn only_the_data_directory_moves() {
        let manifest = "- --data-dir=/etcd\r\npath: \"/etcd\"\npath: /pki/etcd\npath: /etcd-certs\n";
        assert_eq!(
            with_data_dir(manifest, "/etcd", "/b"),
            "- --data-dir=/b\r\npath: \"/b\"\npath: /pki/etcd\npath: /etcd-certs\n"
        );
    }
}
