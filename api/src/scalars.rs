//! Strings that are checked once, when they are read, and can be trusted afterwards.

use std::{fmt, ops::Deref, path::Path, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                $check(text).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;
            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                Path::new(&self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

checked_string!(
    /// The name of a change: up to 50 lower-case letters, digits, dots and dashes.
    Name,
    name
);
checked_string!(
    /// A SHA-256 checksum in hexadecimal.
    Sha256,
    sha256
);
checked_string!(
    /// An absolute path without `..`.
    AbsolutePath,
    absolute_path
);
checked_string!(
    /// An image reference, completed as the kubelet completes it.
    ImageName,
    image_name
);

checked_string!(
    /// Permissions in octal, such as "0644".
    FileMode,
    file_mode
);
checked_string!(
    /// A systemd unit. Without a suffix, it is a service.
    UnitName,
    unit_name
);

impl FileMode {
    pub fn bits(&self) -> u32 {
        u32::from_str_radix(self, 8).unwrap_or_default()
    }
}

/// A name ends up in unit names, directories and socket paths, which hold only 107 bytes.
const MAX_NAME_LEN: usize = 50;

fn name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = text.len() <= MAX_NAME_LEN
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || c == '-' || c == '.');
    valid.then(|| text.to_owned()).ok_or_else(|| {
        format!(
            "{text:?} is not a valid name: use up to {MAX_NAME_LEN} lower-case letters, digits, dots and dashes, \
             with a letter or digit at each end"
        )
    })
}

fn sha256(text: &str) -> Result<String, String> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.strip_prefix("sha256:").unwrap_or(&lower);
    let valid = digits.len() == 64 && digits.chars().all(|c| c.is_ascii_hexdigit());
    valid.then(|| digits.to_owned()).ok_or_else(|| format!("{text:?} is not a SHA-256: expected 64 hexadecimal digits"))
}

fn absolute_path(text: &str) -> Result<String, String> {
    if text.contains(char::is_control) {
        return Err(format!("the path {text:?} has a control character, such as a newline or a tab; remove it"));
    }
    let valid = text.starts_with('/') && !text.split('/').any(|part| part == "..");
    valid.then(|| text.to_owned()).ok_or_else(|| format!("{text:?} must be an absolute path without `..`"))
}

fn file_mode(text: &str) -> Result<String, String> {
    let digits = text.trim().trim_start_matches("0o");
    let bits = u32::from_str_radix(digits, 8).ok().filter(|bits| *bits <= 0o7777 && digits.len() >= 3);
    bits.map(|bits| format!("{bits:04o}")).ok_or_else(|| format!("{text:?} is not a mode in octal, such as \"0644\""))
}

fn unit_name(text: &str) -> Result<String, String> {
    const SUFFIXES: [&str; 6] = [".service", ".socket", ".timer", ".path", ".mount", ".target"];
    let unit = format!("{text}{}", if SUFFIXES.iter().any(|suffix| text.ends_with(suffix)) { "" } else { ".service" });
    let valid = !text.is_empty()
        && unit.len() <= 255
        && text.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c));
    valid
        .then_some(unit)
        .ok_or_else(|| format!("{text:?} is not a unit such as containerd.service, of up to 255 bytes"))
}

fn image_name(text: &str) -> Result<String, String> {
    let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    if !valid {
        return Err(format!("{text:?} is not an image name such as example.org/app:2"));
    }
    let (registry, path) = match text.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", text),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    let tag = if path.contains(':') { "" } else { ":latest" };
    Ok(format!("{registry}/{library}{path}{tag}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_their_directory() {
        for bad in ["", "..", "../x", "a/b", "-x", "x-", "A", "a b", "a\n", &"a".repeat(51)] {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
        assert_eq!(&*"to-1.34".parse::<Name>().unwrap(), "to-1.34");
    }

    #[test]
    fn image_names_are_completed() {
        for (short, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("org/app:2", "docker.io/org/app:2"),
            ("docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("localhost/app", "localhost/app:latest"),
            ("host:5000/app", "host:5000/app:latest"),
            ("example.org/app@sha256:ab", "example.org/app@sha256:ab"),
        ] {
            assert_eq!(&*short.parse::<ImageName>().unwrap(), full);
        }
        assert!("--help".parse::<ImageName>().is_err());
    }
}
