//! Reads the fields that kubeadm's `kubeletconfiguration` patches set.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PatchedField {
    /// The keys that lead to it from the document's root.
    pub keys: Vec<String>,
    /// Null if the patch removes it.
    pub value: Value,
}

/// `text` has one or more YAML documents, each a merge patch or a JSON patch.
pub fn list_patched_fields(text: &str) -> Result<Vec<PatchedField>> {
    let patches: Vec<Value> =
        serde_saphyr::from_multiple(text).map_err(|error| anyhow!("{}", error.without_snippet()))?;
    let mut fields = Vec::new();
    for patch in patches {
        match patch {
            Value::Array(operations) => fields.extend(operations.iter().filter_map(parse_operation)),
            Value::Object(_) => collect_leaves(Vec::new(), patch, &mut fields),
            _ => {}
        }
    }
    Ok(fields)
}

fn parse_operation(operation: &Value) -> Option<PatchedField> {
    let pointer = operation["path"].as_str().filter(|_| operation["op"] != "test")?;
    let keys = pointer.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~")).collect();
    Some(PatchedField { keys, value: operation["value"].clone() })
}

fn collect_leaves(keys: Vec<String>, value: Value, fields: &mut Vec<PatchedField>) {
    let Value::Object(table) = value else { return fields.push(PatchedField { keys, value }) };
    for (key, value) in table {
        collect_leaves([&keys[..], &[key]].concat(), value, fields);
    }
}

/// Sets the field at `keys` to `value`, or removes it if that is null. An item of a list is left alone.
pub fn set_field(document: &mut Value, keys: &[String], value: &Value) {
    let (Some(table), Some((key, rest))) = (document.as_object_mut(), keys.split_first()) else { return };
    match (rest, value) {
        ([], Value::Null) => _ = table.remove(key),
        ([], _) => _ = table.insert(key.clone(), value.clone()),
        (_, Value::Null) if !table.contains_key(key) => {}
        _ => set_field(table.entry(key).or_insert_with(|| Value::Object(Default::default())), rest, value),
    }
}

/// Gives the field at `keys` the value that it has in `source`. A list is copied whole.
pub fn copy_field(source: &Value, destination: &mut Value, keys: &[String]) {
    let (mut value, mut depth) = (source, 0);
    while depth < keys.len() && !value.is_array() {
        value = &value[&keys[depth]];
        depth += 1;
    }
    set_field(destination, &keys[..depth], value);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_kinds_of_patch_change_only_the_fields_that_they_name() {
        let text = "maxPods: 5\nevictionHard: {memory.available: 1Gi}\n---\n\
                    [{op: remove, path: /gone}, {op: add, path: /clusterDNS/-, value: b}]";
        let fields = list_patched_fields(text).unwrap();
        let patched = json!({ "maxPods": 5, "evictionHard": { "memory.available": "1Gi" }, "clusterDNS": ["a", "b"] });
        let mut local = json!({ "maxPods": 9, "gone": 1, "evictionHard": { "nodefs.available": "5%" }, "mine": 1 });
        fields.iter().for_each(|field| copy_field(&patched, &mut local, &field.keys));
        let eviction = json!({ "nodefs.available": "5%", "memory.available": "1Gi" });
        assert_eq!(local, json!({ "maxPods": 5, "evictionHard": eviction, "mine": 1, "clusterDNS": ["a", "b"] }));
    }
}
