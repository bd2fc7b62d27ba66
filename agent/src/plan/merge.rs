//! Sets keys in a TOML, YAML or JSON file, and keeps its comments and layout.

use anyhow::{Context, Result, anyhow, ensure};
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use quanty_api::{FileFormat, Table};
use serde::Serialize;
use serde_json::Value;
use similar::{Algorithm, capture_diff_slices};

pub const MAX_FILE_BYTES: usize = 16 << 20;
/// The syntax trees take up to this much for a value, even for a TOML table that is two bytes of text.
const MEMORY_PER_VALUE: u64 = 2 << 10;
const MEMORY_PER_TEXT_BYTE: u64 = 16;

/// The file may be valid, but is too large or too complex to parse.
#[derive(Debug, thiserror::Error)]
#[error("{0}; give the whole file as `content` or `from`")]
struct LimitExceeded(String);

fn check_size(text: &str, subject: &str) -> Result<(), LimitExceeded> {
    if text.len() <= MAX_FILE_BYTES {
        return Ok(());
    }
    Err(LimitExceeded(format!(
        "{subject} has {} bytes, and a merge takes at most {} MiB",
        text.len(),
        MAX_FILE_BYTES >> 20
    )))
}

/// The OOM killer spares quantyd, so a merge that does not fit in `available_bytes` would kill the node's pods.
pub fn check_memory(text: &str, available_bytes: u64) -> Result<()> {
    // Estimates the number of values without parsing.
    let value_count = text.matches(['\n', ',', '.', '[', '{']).count() as u64;
    let required_bytes = value_count * MEMORY_PER_VALUE + text.len() as u64 * MEMORY_PER_TEXT_BYTE;
    ensure!(
        required_bytes <= available_bytes,
        LimitExceeded(format!(
            "a merge may need {} MiB of memory, and {} MiB are available",
            required_bytes >> 20,
            available_bytes >> 20
        ))
    );
    Ok(())
}

fn convert_yaml_error(error: serde_saphyr::Error) -> anyhow::Error {
    let message = error.without_snippet().to_string();
    if !["budget breached", "recursion limit"].iter().any(|phrase| message.contains(phrase)) {
        return anyhow!(message);
    }
    let limits = "64 levels of nesting, 1,000,000 parser events, and 50,000 anchors or aliases";
    LimitExceeded(format!("it exceeds the limits for YAML, which are {limits} ({message})")).into()
}

/// Tables are merged, and anything else is replaced.
pub fn into(target: &mut Table, patch: &Table) {
    for (key, value) in patch {
        match (target.get_mut(key), value) {
            (Some(Value::Object(target)), Value::Object(patch)) => into(target, patch),
            _ => drop(target.insert(key.clone(), value.clone())),
        }
    }
}

/// The part of a patch that would change something.
pub fn news(present: &Table, patch: &Table) -> Table {
    let new = |(key, value): (&String, &Value)| match (present.get(key), value) {
        (Some(Value::Object(present)), Value::Object(patch)) => {
            Some(news(present, patch)).filter(|it| !it.is_empty()).map(|it| (key.clone(), it.into()))
        }
        (present, _) => (present != Some(value)).then(|| (key.clone(), value.clone())),
    };
    patch.iter().filter_map(new).collect()
}

/// Errors give no text of the file, which may hold keys.
pub fn parse(text: &str, format: FileFormat) -> Result<Table> {
    let text = text.trim_start_matches('\u{feff}');
    let parsed: Option<Table> = match format {
        _ if text.trim().is_empty() => None,
        FileFormat::Toml => Some(quanty_api::parse_toml(text).map_err(anyhow::Error::msg)?),
        FileFormat::Yaml => serde_saphyr::from_str(text).map_err(convert_yaml_error)?,
        FileFormat::Json => {
            serde_json::from_str(text).map_err(|error| anyhow!(quanty_api::describe_json_error(&error)))?
        }
    };
    Ok(parsed.unwrap_or_default())
}

pub fn edit(text: &str, format: FileFormat, patch: &Table) -> Result<String> {
    check_size(text, "it")?;
    let mut expected = parse(text, format).map_err(|error| {
        if error.is::<LimitExceeded>() {
            return error;
        }
        error.context(format!("it is not valid {}", format!("{format:?}").to_uppercase()))
    })?;
    let (patch, was_empty) = (news(&expected, patch), expected.is_empty());
    if patch.is_empty() {
        return Ok(text.into());
    }
    into(&mut expected, &patch);
    let plain = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let edited = match format {
        FileFormat::Toml => {
            let mut document: toml_edit::DocumentMut = plain.parse()?;
            edit_toml(document.as_table_mut(), &patch)?;
            document.to_string()
        }
        FileFormat::Yaml if was_empty => {
            let comments: String =
                plain.lines().filter(|line| line.starts_with('#')).map(|line| format!("{line}\n")).collect();
            comments + &serde_saphyr::to_string(&patch)?
        }
        FileFormat::Yaml => {
            let file: yaml_edit::YamlFile = plain.parse().ok().context("its YAML cannot be edited")?;
            edit_yaml(&file.document().and_then(|it| it.as_mapping()).context("it is not a mapping")?, &patch)?;
            file.to_string()
        }
        FileFormat::Json => {
            let root = CstRootNode::parse(&plain, &Default::default())?;
            edit_json(&root.object_value_or_set(), &patch);
            root.to_string()
        }
    };
    let mark = if text.starts_with('\u{feff}') { "\u{feff}" } else { "" };
    let edited = format!("{mark}{}", restore_line_endings(text.trim_start_matches('\u{feff}'), &plain, &edited));
    check_size(&edited, "the merged file")?;
    // A second parser has the last word, so that no anchor or odd layout makes an edit mean something else.
    ensure!(
        parse(&edited, format).is_ok_and(|found| found == expected),
        "these keys cannot be set without changing others; give the whole file as `content`"
    );
    Ok(edited)
}

/// `plain` is `original` with LF line endings, and `edited` is derived from `plain`. An unchanged or replaced line
/// keeps its ending, and an inserted line gets that of the line before it.
fn restore_line_endings(original: &str, plain: &str, edited: &str) -> String {
    let crlf_count = original.len() - plain.len();
    if crlf_count == 0 {
        return edited.into();
    }
    if crlf_count == plain.matches('\n').count() {
        return edited.replace('\n', "\r\n");
    }
    let [original_lines, plain_lines, edited_lines] =
        [original, plain, edited].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
    let (mut result, mut is_crlf) = (String::new(), false);
    for operation in capture_diff_slices(Algorithm::Myers, &plain_lines, &edited_lines) {
        let mut old_lines = original_lines[operation.old_range()].iter();
        for line in &edited_lines[operation.new_range()] {
            if let Some(old_line) = old_lines.next().filter(|old_line| old_line.ends_with('\n')) {
                is_crlf = old_line.ends_with("\r\n");
            }
            result += &line.replace('\n', if is_crlf { "\r\n" } else { "\n" });
        }
    }
    result
}

fn edit_toml(table: &mut dyn toml_edit::TableLike, patch: &Table) -> Result<()> {
    for (key, value) in patch {
        let item = table.entry(key).or_insert(toml_edit::Item::None);
        if let Value::Object(patch) = value {
            if !item.is_table_like() {
                let mut new = toml_edit::Table::new();
                new.set_implicit(!patch.is_empty());
                table.insert(key, new.into());
            }
            edit_toml(
                table.get_mut(key).and_then(|it| it.as_table_like_mut()).context("a table went missing")?,
                patch,
            )?;
        } else {
            let mut new = value.serialize(toml_edit::ser::ValueSerializer::new())?;
            if let Some(old) = item.as_value() {
                new.decor_mut().clone_from(old.decor());
            }
            *item = new.into();
        }
    }
    Ok(())
}

fn edit_yaml(mapping: &yaml_edit::Mapping, patch: &Table) -> Result<()> {
    for (key, value) in patch {
        match (mapping.get_mapping(key), value) {
            (Some(inner), Value::Object(patch)) => edit_yaml(&inner, patch)?,
            // JSON is YAML, and in it a string such as "no" stays a string.
            _ => {
                let holder: yaml_edit::Document = format!("it: {value}").parse().ok().context("a value is not YAML")?;
                mapping.set(key, holder.get("it").context("a value is not YAML")?);
            }
        }
    }
    Ok(())
}

fn edit_json(object: &CstObject, patch: &Table) {
    fn input(value: &Value) -> CstInputValue {
        match value {
            Value::String(text) => text.into(),
            Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
            Value::Object(table) => {
                CstInputValue::Object(table.iter().map(|(key, it)| (key.clone(), input(it))).collect())
            }
            bare => CstInputValue::Number(bare.to_string()),
        }
    }
    for (key, value) in patch {
        match (object.object_value(key), value, object.get(key)) {
            (Some(inner), Value::Object(patch), _) => edit_json(&inner, patch),
            (_, _, Some(property)) => property.set_value(input(value)),
            (_, _, None) => drop(object.append(key, input(value))),
        }
    }
}

#[cfg(test)]
mod tests {
    use FileFormat::*;

    use super::*;

    fn merged(text: &str, format: FileFormat, patch: &str) -> String {
        edit(text, format, &toml::from_str(patch).unwrap()).unwrap_or_else(|error| format!("{error:#}"))
    }

    #[test]
    fn only_the_named_keys_change() {
        let patch = "a.x = 2\na.new = 'no'\nb.c.d = [1]";
        for (format, before, after) in [
            (
                Toml,
                "# top\n[a]\n  x   = 1 # why\n  y = 1\n",
                "# top\n[a]\n  x   = 2 # why\n  y = 1\nnew = \"no\"\n\n[b.c]\nd = [1]\n",
            ),
            (
                Yaml,
                "# top\na:\n    x: 1 # why\n    y: 'q'\n",
                "# top\na:\n    x: 2 # why\n    y: 'q'\n    new: \"no\"\nb: {\"c\":{\"d\":[1]}}\n",
            ),
            (
                Json,
                "{\n\t\"z\": [1,2],\n\t\"a\": {\n\t\t\"x\": 1\n\t}\n}\n",
                "{\n\t\"z\": [1,2],\n\t\"a\": {\n\t\t\"x\": 2,\n\t\t\"new\": \"no\"\n\t},\n\t\"b\": {\n\t\t\"c\": {\n\t\t\t\"d\": [1]\n\t\t}\n\t}\n}\n",
            ),
        ] {
            assert_eq!(merged(before, format, patch), after);
            assert_eq!(merged(after, format, patch), after);
            let from_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(merged(&from_windows(before), format, patch), from_windows(after));
            for odd in ["", "\n", before.trim_end()] {
                assert_eq!(parse(&merged(odd, format, patch), format).unwrap()["b"]["c"]["d"][0], 1, "{odd:?}");
            }
        }
    }

    #[test]
    fn a_value_of_any_shape_replaces_one_of_any_other() {
        let patch = "list = ['c']\nscalar.a = 1\ntable = 3\nempty.a = 1\ninline.deep.a = 1";
        for (format, text) in [
            (Toml, "list = ['a']\nscalar = 1\ninline = { z = 1 }\n[table]\na = 1\n[empty]\n"),
            (Yaml, "list:\n- a\n- b\nscalar: |\n  text\ntable:\n  a: 1\nempty: {}\ninline: {z: 1}\n"),
        ] {
            let edited = merged(text, format, patch);
            assert!(parse(&edited, format).is_ok_and(|it| it["inline"]["z"] == 1 && it["table"] == 3), "{edited}");
        }
    }

    #[test]
    fn what_cannot_be_merged_says_why_and_quotes_nothing() {
        assert!(merged("base: &b\n  x: 1\nother: *b\n", Yaml, "base.x = 2").contains("as `content`"));
        for (format, text) in [(Toml, "a = 1\nb = hunter2"), (Yaml, "a: 1\nb: [hunter2"), (Json, "{\n\"b\": hunter2")] {
            let message = merged(text, format, "a = 2");
            assert!(
                message.contains("is not valid") && message.contains("line 2") && !message.contains("hunter2"),
                "{message}"
            );
        }
    }

    #[test]
    fn mixed_line_endings_change_only_on_edited_lines() {
        for (format, before, after) in [
            (Yaml, "a: 1\nb: 1\r\nc: 1\nd: 1\r\n", "a: 1\nb: 2\r\nc: 1\nd: 1\r\ne: 3\r\n"),
            (Toml, "a = 1\r\nb = 1\nc = 1\r\nd = 1\n", "a = 1\r\nb = 2\nc = 1\r\nd = 1\ne = 3\n"),
            (Json, "{\n  \"b\": 1,\r\n  \"e\": 1\n}\r\n", "{\n  \"b\": 2,\r\n  \"e\": 3\n}\r\n"),
        ] {
            assert_eq!(merged(before, format, "b = 2\ne = 3"), after);
        }
    }

    #[test]
    fn a_merge_that_does_not_fit_in_memory_is_refused() {
        let dense = format!("a = [{}]", "{b.c=1},".repeat(100_000));
        check_memory(&"x".repeat(dense.len()), 300 << 20).unwrap();
        let message = check_memory(&dense, 300 << 20).unwrap_err().to_string();
        assert!(message.contains("598 MiB of memory, and 300 MiB are available"), "{message}");
    }

    #[test]
    fn a_refusal_names_its_limit() {
        let nest = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
        let comment = |bytes: usize| format!("a = 1\n#{}\n", "x".repeat(bytes - 8));
        for (format, text, expected) in [
            (Toml, comment(MAX_FILE_BYTES + 1), "it has 16777217 bytes, and a merge takes at most 16 MiB"),
            (Toml, comment(MAX_FILE_BYTES), "the merged file has 16777222 bytes"),
            (Toml, format!("a = {}", nest(100)), "80 levels"),
            (Json, format!("{{\"a\": {}}}", nest(200)), "127 levels"),
            (Yaml, format!("a: {}", nest(100)), "64 levels"),
            (Yaml, format!("a: {}", nest(1000)), "64 levels"),
        ] {
            let message = merged(&text, format, "b = 2");
            assert!(message.contains(expected) && !message.contains("not valid YAML"), "{message:.300}");
        }
    }
}
