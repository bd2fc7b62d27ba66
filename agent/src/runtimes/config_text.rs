//! Serializes a runtime's configuration.

use anyhow::Result;
use serde::Serialize;
use toml_edit::{DocumentMut, Value, visit_mut, visit_mut::VisitMut};

/// Uses no triple-quoted string: the TOML parser of containerd 1.7 rejects one whose value ends in a quote.
pub fn serialize_config(config: &impl Serialize) -> Result<String> {
    let mut document: DocumentMut = toml::to_string(config)?.parse()?;
    let mut rewriter = BasicStrings(Ok(()));
    rewriter.visit_document_mut(&mut document);
    rewriter.0?;
    Ok(document.to_string())
}

/// Rewrites triple-quoted strings as basic strings, and keeps the first error.
struct BasicStrings(Result<(), toml_edit::TomlError>);

impl VisitMut for BasicStrings {
    fn visit_value_mut(&mut self, value: &mut Value) {
        let Value::String(string) = value else { return visit_mut::visit_value_mut(self, value) };
        if self.0.is_ok() && ["\"\"\"", "'''"].iter().any(|quotes| string.display_repr().starts_with(quotes)) {
            // A JSON string is a basic string, except that TOML also escapes DEL.
            let escaped = serde_json::Value::from(string.value().as_str()).to_string().replace('\u{7f}', "\\u007F");
            self.0 = escaped.parse().map(|basic| *value = basic);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_are_escaped_in_basic_strings() {
        let config = serde_json::json!({ "root": "/data/a'b\"", "table": { "list": ["a\nb", "plain"] } });
        let text = serialize_config(&config).unwrap();
        assert_eq!(text, "root = \"/data/a'b\\\"\"\n\n[table]\nlist = [\"a\\nb\", \"plain\"]\n");
        assert_eq!(toml::from_str::<serde_json::Value>(&text).unwrap(), config);
    }
}
