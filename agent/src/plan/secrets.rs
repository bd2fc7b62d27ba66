//! Detects secrets in configuration files, to mask them in diffs and to choose the mode of a new file.

use std::path::Path;

use similar::DiffableStr;

/// A false positive costs a diff one line, but can make a new file unreadable for its service.
#[derive(Clone, Copy, PartialEq)]
enum Matching {
    /// Any name that mentions a secret, such as `authorization-mode`.
    Broad,
    /// Only an assignment to a name that denotes the secret itself, such as `db_password`.
    Strict,
}

/// Whether the file name in `path`, or the content `text`, indicates a credential.
pub fn looks_secret(path: &Path, text: &str) -> bool {
    let has_secret_value = || {
        let settings: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])).collect();
        let settings = settings.join("\n");
        mask_lines(&settings, Matching::Strict) != split_lines(&settings)
    };
    // Package managers read public `*.key` files as an unprivileged user.
    text.contains("PRIVATE KEY") || (has_secret_file_name(path) && !text.contains("PUBLIC KEY")) || has_secret_value()
}

fn has_secret_file_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = match name.rsplit_once('.') {
        Some((stem, "txt" | "csv" | "env" | "json" | "toml" | "yaml" | "yml" | "pem")) => stem,
        _ => &name,
    };
    let last_word = stem.rsplit(['.', '-', '_']).next().unwrap_or(stem).trim_end_matches('s');
    ["key", "token", "secret", "password", "credential", "psk", "shadow", "netrc", "keytab", "p12", "pfx"]
        .contains(&last_word)
}

/// `clientKeyData`, `client-key-data` and `CLIENT_KEY_DATA` all give `client`, `key` and `data`.
fn split_identifier(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

pub fn sounds_secret(name: &str) -> bool {
    let lowercase = name.to_lowercase();
    let fragments = ["passw", "passphrase", "token", "secret", "auth", "cookie", "key", "credential", "shadow"];
    fragments.iter().any(|fragment| lowercase.contains(fragment))
        || split_identifier(name).iter().any(|word| ["psk", "pass", "pwd"].contains(&word.as_str()))
}

fn denotes_secret(name: &str) -> bool {
    let mut words = split_identifier(name);
    words.pop_if(|word| word == "data");
    let Some(last_word) = words.last() else { return false };
    let joined = words.concat();
    let suffixes = ["password", "passwd", "passphrase", "token", "secret", "credential"];
    let key_kinds = ["api", "access", "auth", "client", "encryption", "license", "private", "secret", "shared"];
    ["psk", "pass", "pwd", "auth", "cookie"].contains(&last_word.as_str())
        || suffixes.iter().any(|suffix| joined.trim_end_matches('s').ends_with(suffix))
        || joined.strip_suffix("key").is_some_and(|prefix| key_kinds.iter().any(|kind| prefix.ends_with(kind)))
}

impl Matching {
    fn matches_name(self, name: &str) -> bool {
        match self {
            Self::Broad => sounds_secret(name),
            Self::Strict => denotes_secret(name),
        }
    }
}

/// The offset of the `://` of the first URL that has a login or a secret parameter, or that is a webhook.
fn find_secret_url(line: &str) -> Option<usize> {
    let is_url_end = |letter: char| letter.is_whitespace() || "\"'".contains(letter);
    let is_secret = |offset: &usize| {
        let rest = &line[offset + 3..];
        let url = rest.split(is_url_end).next().unwrap_or(rest);
        let (host, path) = url.split_once('/').unwrap_or((url, ""));
        let mut parameters = url.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
        let is_webhook =
            host.starts_with("hooks.") || line[..offset + 3 + url.len()].to_lowercase().contains("webhook");
        host.contains('@') || (is_webhook && !path.is_empty()) || parameters.any(|(name, _)| denotes_secret(name))
    };
    // Bounds the time for a minified file, which is one long line.
    line.match_indices("://").map(|(offset, _)| offset).take(100).find(is_secret)
}

/// The offset at which the secret in a line begins: at the value of a secret's name, or in a URL.
fn find_secret(line: &str, matching: Matching) -> Option<usize> {
    let is_separator = |c: char| c.is_whitespace() || "=:,\"'[]{}|>".contains(c);
    let mut words = Vec::new();
    for (at, letter) in line.char_indices().filter(|(_, letter)| !is_separator(*letter)) {
        if line[..at].chars().next_back().is_none_or(is_separator) {
            words.push((at, line[at..].split(is_separator).next().unwrap_or(&line[at..at + letter.len_utf8()])));
        }
    }
    let named = words.windows(2).find(|pair| {
        let ((name_offset, name), (value_offset, value)) = (pair[0], pair[1]);
        let is_path = value.starts_with('/')
            && (value.contains('.') || ["file", "path", "dir"].iter().any(|it| name.contains(it)));
        let is_candidate = match matching {
            Matching::Broad => sounds_secret(name) || (name == "Environment" && value != "PATH"),
            Matching::Strict => {
                let separator = &line[name_offset + name.len()..value_offset];
                let is_assignment = separator.contains(['=', ':']) && !separator.contains([',', '{']);
                (is_assignment || name.starts_with("--") || line.starts_with("machine ")) && denotes_secret(name)
            }
        };
        is_candidate && !name.contains('/') && !is_path && value.parse::<bool>().is_err() && !value.starts_with("--")
    });
    named.map(|pair| pair[1].0).into_iter().chain(find_secret_url(line)).min()
}

/// As the diff splits it, which also takes a lone CR for the end of a line.
pub fn split_lines(file: &str) -> Vec<&str> {
    file.tokenize_lines().into_iter().map(|line| line.trim_end_matches(['\r', '\n'])).collect()
}

/// Plans get pasted into tickets.
pub fn hide_secrets(file: &str) -> Vec<String> {
    mask_lines(file, Matching::Broad)
}

fn mask_lines(file: &str, matching: Matching) -> Vec<String> {
    // The indentation of a line that names a secret and leaves its value to those below, and whether all of them are it.
    let mut announced: Option<(usize, bool)> = None;
    // Whether a string of TOML that spans lines is open, and is a secret. Its lines need no indentation.
    let mut in_secret_string = false;
    let hide = |text: &str| {
        let opens_or_closes = (text.matches("\"\"\"").count() + text.matches("'''").count()) % 2 == 1;
        if in_secret_string {
            in_secret_string = !opens_or_closes;
            return "(hidden)".into();
        }
        in_secret_string = opens_or_closes && matching.matches_name(text);
        let (body, indent) = (text.trim(), text.len() - text.trim_start().len());
        let is_value = announced.is_some_and(|(above, is_text)| {
            let is_item = (indent > above || body.starts_with('-')) && !body.contains(": ") && !body.ends_with(':');
            (is_text && indent > above) || is_item || body.starts_with("value:")
        });
        if is_value && !body.is_empty() {
            return format!("{}(hidden)", &text[..indent]);
        }
        let opens = body.ends_with([':', '|', '>', '-', '[']) || body.contains("name:");
        if !body.is_empty() {
            announced = (opens && matching.matches_name(body)).then(|| (indent, body.contains(['|', '>', '['])));
        }
        match find_secret(text, matching) {
            Some(at) => format!("{}(hidden)", text[..at].trim_end_matches(['"', '\''])),
            None => text.into(),
        }
    };
    split_lines(file).into_iter().map(hide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_in_every_syntax_and_settings_are_not() {
        for secret in [
            "password = \"hunter2\"",
            "    client-key-data: hunter2",
            "\"auth\": \"hunter2\",",
            "  - name: DB_PASSWORD\n    value: hunter2",
            "token: |\n  aGVsbG8=\n  x: hunter2",
            "ExecStart=/usr/local/bin/k3s agent --token hunter2",
            "secret: /hunter2",
            "password = \"\"\"\na\nhunter2\"\"\"",
            "machine example.org login me password hunter2",
            "Environment=ANYTHING=hunter2",
            "tokens:\n- hunter2",
            "psk=hunter2",
            "DB_PASS=hunter2",
            "pwd: hunter2",
            "wpa_passphrase=hunter2",
            "webhook=https://example.org/T0/hunter2",
            "api_url: https://hooks.example.org/services/hunter2",
            "url = 'https://example.org/a?access_token=hunter2'",
            "proxy = \"http://me:hunter2@proxy\"",
            "login = { user = \"me\", password = \"hunter2\" }",
        ] {
            assert!(!hide_secrets(secret).concat().contains("hunter2"), "{secret}");
        }
        let plain = "maxPods: 200\n    - --tls-private-key-file=/pki/a.key\nauthentication:\n  anonymous:";
        assert_eq!(hide_secrets(plain).join("\n"), plain);
    }

    #[test]
    fn credentials_look_secret() {
        for text in [
            "-----BEGIN EC PRIVATE KEY-----\nAAAA\n-----END EC PRIVATE KEY-----\n",
            "users:\n- name: a\n  user:\n    client-key-data: AAAA\n",
            "users:\n- name: a\n  user:\n    token: abc.def\n",
            "{\"auths\": {\"example.org\": {\"auth\": \"AAAA\"}}}",
            "env:\n- name: DB_PASSWORD\n  value: hunter2\n",
            "[Service]\nEnvironment=\"API_KEY=hunter2\"\n",
            "[Service]\nEnvironment=HTTPS_PROXY=http://me:hunter2@proxy\n",
            "ExecStart=/usr/bin/k3s agent --token hunter2",
            "token: |\n  hunter2\n",
            "ssid=shop\r\npsk=hunter2\r\n",
            "machine example.org login me password hunter2",
            "webhook = 'https://example.org/T0/hunter2'",
        ] {
            assert!(looks_secret(Path::new("/etc/site/app.conf"), text), "{text}");
        }
        for name in ["tls.key", "token", "server-key.pem", "tokens.csv", ".netrc", "credentials.json"] {
            assert!(looks_secret(&Path::new("/etc/site").join(name), "AAAA"), "{name}");
        }
    }

    #[test]
    fn ordinary_configuration_does_not_look_secret() {
        for (name, text) in [
            (
                "config.toml",
                "[grpc]\ntcp_tls_key = \"\"\n[plugins.cri.image_decryption]\nkey_model = \"node\"\n\
                [plugins.cri.registry.auths]\n[plugins.cri.x509_key_pair_streaming]\ntls_key_file = \"\"\n",
            ),
            (
                "config.yaml",
                "authentication:\n  webhook:\n    cacheTTL: 0s\nauthorization:\n  mode: Webhook\n  webhook:\n    \
                cacheAuthorizedTTL: 0s\ntlsPrivateKeyFile: /pki/kubelet.key\n",
            ),
            (
                "refresh-token.service",
                "# password: see the manual\n[Unit]\nDescription=Refresh the token daily\n[Service]\n\
                Environment=\"KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml\"\nEnvironment=LANG=C\n",
            ),
            (
                "kube-apiserver.yaml",
                "spec:\n  containers:\n  - command:\n    - --authorization-mode=Node,RBAC\n    \
                - --enable-bootstrap-token-auth=true\n    - --kubelet-client-key=/pki/client.key\n    \
                - --client-cert-auth=true\n  tolerations:\n  - key: dedicated\n",
            ),
            ("vendor.key", "-----BEGIN PGP PUBLIC KEY BLOCK-----\nAAAA\n"),
            ("keyboard", "XKBLAYOUT=us\nbypass=1\n"),
        ] {
            assert!(!looks_secret(&Path::new("/etc").join(name), text), "{name}");
        }
    }
}
