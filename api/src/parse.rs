//! Reads a Change, and checks the rules that span several of its keys.

use std::{collections::BTreeSet, path::Path, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;
use sha2::Digest;
use url::Url;

use crate::{Change, FileSpec, RuntimeKind, RuntimeSpec, StoreKind, StoreSpec, Table, without_secrets};

pub const MAX_CHANGE_BYTES: usize = 4 << 20;
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

/// An error gives the number of its line and not the line itself, which may hold a secret.
pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().unwrap_or_default().start);
        let is_too_deep = ["cannot recurse", "recursion limit"].iter().any(|start| error.message().starts_with(start));
        let message = if is_too_deep {
            "TOML may be nested at most 80 levels deep".into()
        } else {
            without_value(error.message())
        };
        format!("line {}: {message}", before.filter(|byte| *byte == b'\n').count() + 1)
    })
}

/// Quotes no value, and gives the number for the nesting limit.
pub fn describe_json_error(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.strip_prefix("recursion limit exceeded") {
        Some(position) => format!("JSON may be nested at most 127 levels deep{position}"),
        None => without_value(&message),
    }
}

/// serde quotes a string that is in the wrong place, such as a URL with a login where a table belongs.
pub fn without_value(message: &str) -> String {
    let parts =
        message.split_once(": string \"").and_then(|(kind, rest)| Some((kind, rest.rsplit_once("\", expected")?.1)));
    parts.map_or(message.into(), |(kind, expected)| format!("{kind}: a string, expected{expected}"))
}

/// The usual error quotes the text, which may have a password.
pub fn read_url<'de, D: Deserializer<'de>>(from: D) -> Result<Url, D::Error> {
    String::deserialize(from)?.parse().map_err(|error| D::Error::custom(format!("not a URL: {error}")))
}

pub fn read_optional_url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Url>, D::Error> {
    #[derive(Deserialize)]
    struct Given(#[serde(deserialize_with = "read_url")] Url);
    Ok(Option::deserialize(from)?.map(|Given(url)| url))
}

impl Change {
    /// Reads TOML, or the same fields as JSON.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_CHANGE_BYTES {
            return Err(format!("a Change may be at most {} MiB; put large content in `from`", MAX_CHANGE_BYTES >> 20));
        }
        let text = str::from_utf8(bytes).map_err(|error| format!("not UTF-8 text ({error}); save it as UTF-8"))?;
        // A file's content must not depend on how the Change was saved. One that needs a CR has it as `\r`.
        let text = &text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let change: Self = if text.trim_start().starts_with('{') {
            serde_json::from_slice(text.as_bytes())
                .map_err(|error| format!("JSON parse error: {}", describe_json_error(&error)))?
        } else {
            parse_toml(text)?
        };
        change.validate()?;
        Ok(change)
    }

    /// As [`Change::parse`], for fields that come from inside another document.
    pub fn from_fields(fields: Table) -> Result<Self, String> {
        let change: Self = serde_json::from_value(fields.into()).map_err(|error| without_value(&error.to_string()))?;
        change.validate().map(|()| change)
    }

    /// Identifies the meaning of a Change, whatever its layout. Absent sections do not count.
    pub fn digest(&self) -> String {
        // Only a Change that fails validation has no TOML form. The NUL keeps its fallback distinct from any TOML text.
        let canonical = toml::to_string(self).unwrap_or_else(|_| format!("\0{self:?}"));
        format!("sha256:{}", hex::encode(sha2::Sha256::digest(canonical)))
    }

    pub fn validate(&self) -> Result<(), String> {
        let (lone, combined) =
            ([self.store.is_some(), self.kubernetes.is_some()], self.runtime.is_some() || self.changes_in_place());
        let has_core = lone.contains(&true) || combined;
        if !has_core && self.images.is_empty() && self.checks.is_empty() {
            return Err(format!(
                "{} asks for nothing: add a section such as [runtime], [kubelet] or [[file]]",
                self.name
            ));
        }
        let mirror = self.kubernetes.iter().filter_map(|spec| spec.mirror.as_ref());
        for url in self.downloads().map(|source| &source.url).chain(mirror) {
            match url.scheme() {
                "https" | "http" => {}
                "file" if url.to_file_path().is_ok() => {}
                _ => return Err(format!("{}: use https://, http:// or file:///absolute/path", without_secrets(url))),
            }
        }
        for check in &self.checks {
            validate_command("check.command", &check.command)?;
            validate_timeout("check.timeout", check.timeout)?;
        }
        validate_timeout("drain.timeout", self.drain.timeout)?;
        if lone == [true; 2] || (lone.contains(&true) && combined) {
            let section = if lone[0] { "store" } else { "kubernetes" };
            return Err(format!(
                "[{section}] stands alone, but for [[image]], [[check]] and [drain]: make two Changes"
            ));
        }
        if self.credentials.as_ref().is_some_and(|it| it.renew.is_empty()) {
            return Err("credentials.renew must have \"kubelet\", \"control-plane\" or both".into());
        }
        validate_kubelet(&self.kubelet)?;
        let mut paths = BTreeSet::new();
        for file in &self.files {
            file.validate().map_err(|why| format!("file {}: {why}", file.path))?;
            if !paths.insert(Path::new(&*file.path)) {
                return Err(format!("file {} is there twice; make one entry of the two", file.path));
            }
        }
        self.store.as_ref().map_or(Ok(()), StoreSpec::validate)?;
        self.runtime.as_ref().map_or(Ok(()), RuntimeSpec::validate)
    }
}

impl FileSpec {
    fn validate(&self) -> Result<(), String> {
        let sources = [self.content.is_some(), self.from.is_some(), self.merge.is_some()];
        let is_kernels = ["/proc", "/sys", "/dev"].iter().any(|dir| Path::new(&*self.path).starts_with(dir));
        match &self.merge {
            _ if sources.iter().filter(|is_set| **is_set).count() != 1 => {
                Err("give exactly one of `content`, `from` and `merge`".into())
            }
            _ if self.path.ends_with(['/', '.']) || is_kernels => Err("the path must name a file on a disk".into()),
            Some(_) if self.format().is_none() => Err("set `format` to \"toml\", \"yaml\" or \"json\"".into()),
            Some(table) => validate_table(table),
            None => Ok(()),
        }
    }
}

fn validate_kubelet(settings: &Table) -> Result<(), String> {
    for key in settings.keys() {
        match key.as_str() {
            "apiVersion" | "kind" => return Err(format!("kubelet.{key} is no setting; leave it out")),
            "containerRuntimeEndpoint" | "cgroupDriver" => {
                return Err(format!("kubelet.{key} would strand the running containers; change it with [runtime]"));
            }
            _ => {}
        }
    }
    validate_table(settings).map_err(|why| format!("kubelet: {why}"))
}

/// A Change in JSON must mean what it could mean in TOML.
fn validate_table(table: &Table) -> Result<(), String> {
    fn is_plain(value: &Value) -> bool {
        match value {
            Value::Null => false,
            Value::Number(number) => number.is_i64() || number.is_f64(),
            Value::Array(items) => items.iter().all(is_plain),
            Value::Object(table) => table.iter().all(|(key, value)| !key.starts_with("$__toml") && is_plain(value)),
            Value::Bool(_) | Value::String(_) => true,
        }
    }
    match table.iter().find(|(_, value)| !is_plain(value)) {
        Some((key, _)) => Err(format!("{key} has a null, a date or a number out of range; write it as a string")),
        None => Ok(()),
    }
}

impl StoreSpec {
    fn validate(&self) -> Result<(), String> {
        validate_timeout("store.timeout", self.timeout)?;
        for (key, command) in [("store.command", &self.command), ("store.seed", &self.seed)] {
            command.as_ref().map_or(Ok(()), |command| validate_command(key, command))?;
        }
        match self.kind {
            _ if !(1024..=65533).contains(&self.port) => Err("store.port must be from 1024 to 65533".into()),
            StoreKind::Custom if self.command.is_none() => Err("store: kind \"custom\" needs `command`".into()),
            StoreKind::Etcd | StoreKind::Quantykube if self.command.is_some() || self.seed.is_some() => {
                Err("store: `command` and `seed` go only with kind \"custom\"".into())
            }
            _ => Ok(()),
        }
    }
}

impl RuntimeSpec {
    fn validate(&self) -> Result<(), String> {
        validate_timeout("runtime.timeout", self.timeout)?;
        let commands =
            [("command", &self.command), ("image_import", &self.image_import), ("image_export", &self.image_export)];
        for (key, command) in commands {
            command.as_ref().map_or(Ok(()), |command| validate_command(&format!("runtime.{key}"), command))?;
        }
        let has_custom_keys = self.socket.is_some() || commands.iter().any(|(_, command)| command.is_some());
        match self.kind {
            RuntimeKind::Custom if self.command.is_none() || self.socket.is_none() => {
                Err("runtime: kind \"custom\" needs `command` and `socket`".into())
            }
            RuntimeKind::Custom | RuntimeKind::Quantykube if self.oci_runtime.is_some() => {
                Err("runtime: `oci_runtime` goes only with the kinds \"containerd\" and \"cri-o\"".into())
            }
            RuntimeKind::Custom => Ok(()),
            _ if has_custom_keys => {
                Err("runtime: `command`, `socket`, `image_import` and `image_export` go only with kind \"custom\""
                    .into())
            }
            _ => Ok(()),
        }
    }
}

pub fn validate_command(key: &str, command: &[String]) -> Result<(), String> {
    match command.first() {
        Some(program) if !program.is_empty() && !command.iter().any(|word| word.contains('\0')) => Ok(()),
        _ => Err(format!("{key} must be a program and its arguments, such as [\"/usr/bin/true\"]")),
    }
}

fn validate_timeout(key: &str, timeout: Duration) -> Result<(), String> {
    let valid = !timeout.is_zero() && timeout <= MAX_TIMEOUT;
    valid.then_some(()).ok_or_else(|| format!("{key} must be more than 0s and at most 7 days"))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const CLEAN: &str = "name = \"a\"\n[runtime]\nkind = \"containerd\"\n\
        from = { url = \"https://example.org/c.tgz\", sha256 = \"SUM\" }\n[drain]\ntimeout = \"90s\"\n";

    fn clean() -> String {
        CLEAN.replace("SUM", &"ab".repeat(32))
    }

    fn error(text: &str) -> String {
        Change::parse(text.as_bytes()).unwrap_err()
    }

    #[test]
    fn a_change_means_the_same_however_it_was_saved() {
        let expected = Change::parse(clean().as_bytes()).unwrap();
        assert_eq!(expected.drain.timeout, Duration::from_secs(90));
        for text in [
            format!("\u{feff}{}", clean().replace('\n', "\r\n")),
            CLEAN.replace("SUM", &format!("SHA256:{} ", "AB".repeat(32))),
            clean().replace("90s", "1m 30s"),
            serde_json::to_string_pretty(&expected).unwrap(),
        ] {
            assert_eq!(Change::parse(text.as_bytes()).unwrap().digest(), expected.digest(), "{text}");
        }
        assert_ne!(Change::parse(clean().replace("90s", "91s").as_bytes()).unwrap().digest(), expected.digest());
    }

    #[test]
    fn a_files_content_and_a_version_mean_the_same_however_they_were_typed() {
        let parsed = |text: &str| Change::parse(text.as_bytes()).unwrap();
        let file = "name = 'a'\n[[file]]\npath = '/a'\ncontent = '''\nx\ny\n'''\n";
        assert_eq!(parsed(&file.replace('\n', "\r\n")).files[0].content.as_deref(), Some("x\ny\n"));
        assert_eq!(
            parsed("name = 'a'\nkubernetes.version = 'v1.34.3'"),
            parsed("name = 'a'\nkubernetes.version = '1.34.3'")
        );
    }

    /// An API server sorts keys, and a signature must survive that.
    #[test]
    fn the_order_of_keys_is_no_part_of_a_digest() {
        let digest =
            |keys: &str| Change::parse(format!("name = 'a'\nkubelet = {{ {keys} }}").as_bytes()).unwrap().digest();
        assert_eq!(digest("b = 1, a = 2"), digest("a = 2, b = 1"));
    }

    /// Stored changes and signatures depend on the digest, and so on the exact output of the `toml` crate.
    #[test]
    fn the_digest_of_every_section_is_that_of_version_0_1_0() {
        // Not validated, since no valid Change has all sections.
        let change: Change = parse_toml(include_str!("../fixtures/every-section.toml")).unwrap();
        assert_eq!(change.digest(), "sha256:68c46da7f51e694a0a242eede50977161a26695eb54e5f836d005e50ddcec757");
    }

    #[test]
    fn changes_that_toml_cannot_represent_have_distinct_digests() {
        let digests = ["a", "b"].map(|name| {
            let change: Change =
                serde_json::from_value(serde_json::json!({ "name": name, "kubelet": { "a": [null] } })).unwrap();
            assert!(toml::to_string(&change).is_err());
            change.digest()
        });
        assert_ne!(digests[0], digests[1]);
    }

    #[test]
    fn nesting_limits_are_those_in_the_messages() {
        let nest = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
        let parse = |text: String| parse_toml::<toml::Table>(&text).map(drop);
        let too_deep = Err("line 1: TOML may be nested at most 80 levels deep".to_owned());
        assert_eq!(parse(format!("a = {}", nest(80))), Ok(()));
        assert_eq!(parse(format!("a = {}", nest(81))), too_deep);
        assert_eq!(parse(format!("{}a = 1", "a.".repeat(100))), too_deep);
        let json = |depth: usize| format!(r#"{{"name": "a", "kubelet": {{"a": {}}}}}"#, nest(depth - 2));
        Change::parse(json(127).as_bytes()).unwrap();
        assert!(error(&json(128)).contains("at most 127 levels deep at line 1"));
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line_and_the_valid_keys() {
        let message = error(&clean().replace("timeout", "timeuot"));
        for part in ["line 6", "timeuot", "delete_emptydir_data"] {
            assert!(message.contains(part), "{message}");
        }
    }

    #[test]
    fn bad_changes_say_why() {
        for (text, cause) in [
            ("name = \"a\"".to_owned(), "asks for nothing"),
            ("name = ".to_owned(), "line 1"),
            (clean().replace("https:", "ftp:"), "use https://"),
            (clean().replace("https://", "file://"), "file:///absolute/path"),
            (clean().replace("containerd", "custom"), "needs `command` and `socket`"),
            (clean().replace("[drain]", "socket = \"/s\"\n[drain]"), "only with kind \"custom\""),
            (clean().replace("90s", "0s"), "drain.timeout"),
            (clean().replace("90s", "500000years"), "drain.timeout"),
            (clean() + "[[check]]\ncommand = []", "check.command"),
            (clean() + "[store]\nkind = 'etcd'", "[store] stands alone"),
            ("name = 'a'\n[store]\nkind = 'etcd'\nport = 65535".to_owned(), "store.port"),
            (clean() + "[kubernetes]\nversion = '1.34.3'", "[kubernetes] stands alone"),
            ("name = 'a'\nkubernetes.version = '1.34'".to_owned(), "patch release"),
            (clean() + "[[file]]\npath = \"/a\\tb\"\ncontent = ''", "has a control character"),
            (clean() + "[[file]]\npath = '/a'", "exactly one of"),
            (clean() + "[[file]]\npath = '/a.conf'\nmerge.a = 1", "set `format`"),
            (clean() + "[[file]]\npath = '/a.toml'\nmerge.a = 1979-05-27", "write it as a string"),
            (clean() + "[[file]]\npath = '/proc/sys/a'\ncontent = ''", "a file on a disk"),
            (clean() + "[[file]]\npath = '/a'\ncontent = ''\nmode = '0998'", "in octal"),
            (clean() + "[[file]]\npath = '/a/b'\ncontent = ''\n[[file]]\npath = '/a//b'\ncontent = ''", "twice"),
            (clean() + "[kubelet]\ncgroupDriver = 'systemd'", "[runtime]"),
            (r#"{"name": "a", "kubelet": {"maxPods": null}}"#.to_owned(), "maxPods has a null"),
            (CLEAN.to_owned(), "64 hexadecimal digits"),
            (" ".repeat(MAX_CHANGE_BYTES + 1), "at most 4 MiB"),
        ] {
            assert!(error(&text).contains(cause), "{}", error(&text));
        }
        assert!(Change::parse(b"\xff\xfen\0").unwrap_err().contains("UTF-8"));
    }

    #[test]
    fn an_error_quotes_no_url() {
        for from in ["'https://me:hunter2@a'", "{ url = '//me:hunter2@a' }"] {
            let message = error(&format!("name = 'a'\nruntime.from = {from}"));
            assert!(message.starts_with("line 2") && !message.contains("hunter2"), "{message}");
        }
        assert!(!error(r#"{"name": "a", "runtime": "hunter2"}"#).contains("hunter2"));
    }

    #[test]
    fn a_source_is_shown_without_its_secrets() {
        let text = clean().replace("example.org/c.tgz", "me:pw@example.org:8/c.tgz?signature=s");
        let change = Change::parse(text.as_bytes()).unwrap();
        assert_eq!(change.downloads().next().unwrap().to_string(), "https://example.org:8/c.tgz");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_change_is_refused_or_survives_storage(at in 0..clean().len(), byte: u8) {
            let mut bytes = clean().into_bytes();
            bytes[at] = byte;
            if let Ok(change) = Change::parse(&bytes) {
                prop_assert_eq!(Change::parse(&serde_json::to_vec(&change).unwrap()), Ok(change));
            }
        }
    }
}
