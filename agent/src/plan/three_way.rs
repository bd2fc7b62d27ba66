//! A three-way merge of Kubernetes documents, field by field.
//!
//! Lists whose items have an identity, such as flags, volumes and variables, are merged item by item.

use serde_json::{Map, Value};

/// A field that both sides have changed, in different ways. None stands for an absent field.
#[derive(Debug, PartialEq)]
pub struct Conflict {
    pub field: String,
    pub base: Option<Value>,
    pub local: Option<Value>,
    pub new: Option<Value>,
}

#[derive(Debug, Default)]
pub struct Merged {
    /// Has the local side of each conflict.
    pub value: Value,
    /// The fields in which a local edit is kept.
    pub kept_fields: Vec<String>,
    pub conflicts: Vec<Conflict>,
}

/// The versions of one field. `unpatched` is `new` as it would be without the user's patches.
#[derive(Clone, Copy)]
struct Versions<'a> {
    base: Option<&'a Value>,
    local: Option<&'a Value>,
    new: Option<&'a Value>,
    unpatched: Option<&'a Value>,
}

/// Where `new` differs from `unpatched`, the user has asked for that value, and it replaces a local edit.
pub fn merge(base: &Value, local: &Value, new: &Value, unpatched: &Value) -> Merged {
    let mut merged = Merged::default();
    let versions = Versions { base: Some(base), local: Some(local), new: Some(new), unpatched: Some(unpatched) };
    merged.value = merged.merge_field("", versions).unwrap_or_default();
    merged
}

impl Merged {
    fn merge_field(&mut self, field: &str, versions: Versions) -> Option<Value> {
        let Versions { base, local, new, unpatched } = versions;
        if local == base || local == new {
            return new.cloned();
        }
        match (local, new) {
            (Some(Value::Object(_)), Some(Value::Object(_))) => {
                let entries = [base, local, new, unpatched].map(list_object_entries);
                let merged =
                    self.merge_entries(&entries, |key| format!("{field}.{key}").trim_start_matches('.').into());
                return Some(Value::Object(Map::from_iter(merged)));
            }
            (Some(Value::Array(_)), Some(Value::Array(_))) => {
                let list_name = field.rsplit('.').next().unwrap_or(field);
                if let [Some(base), Some(local), Some(new), Some(unpatched)] =
                    [base, local, new, unpatched].map(|list| group_items(list_name, list))
                {
                    let merged = self.merge_entries(&[base, local, new, unpatched], |key| format!("{field}[{key}]"));
                    let ungroup = |(_, group): (String, Value)| match group {
                        Value::Array(items) => items,
                        item => vec![item],
                    };
                    return Some(merged.into_iter().flat_map(ungroup).collect());
                }
            }
            _ => {}
        }
        if new != unpatched {
            return new.cloned();
        }
        if new == base {
            self.kept_fields.push(field.into());
        } else {
            self.conflicts.push(Conflict {
                field: field.into(),
                base: base.cloned(),
                local: local.cloned(),
                new: new.cloned(),
            });
        }
        local.cloned()
    }

    /// Keeps the local order, which matters for variables. A new entry goes after the one that precedes it in `new`.
    fn merge_entries(
        &mut self,
        [base, local, new, unpatched]: &[Entries; 4],
        format_field: impl Fn(&str) -> String,
    ) -> Entries {
        let mut keys: Vec<&String> = local.iter().map(|(key, _)| key).collect();
        let mut insert_index = 0;
        for (key, _) in new {
            match keys.iter().position(|known| *known == key) {
                Some(index) => insert_index = index + 1,
                None => {
                    keys.insert(insert_index, key);
                    insert_index += 1;
                }
            }
        }
        let merge_entry = |key: &String| {
            let [base, local, new, unpatched] = [base, local, new, unpatched]
                .map(|entries| entries.iter().find(|(known, _)| known == key).map(|(_, value)| value));
            Some((key.clone(), self.merge_field(&format_field(key), Versions { base, local, new, unpatched })?))
        };
        keys.into_iter().filter_map(merge_entry).collect()
    }
}

type Entries = Vec<(String, Value)>;

fn list_object_entries(object: Option<&Value>) -> Entries {
    object.and_then(Value::as_object).cloned().into_iter().flatten().collect()
}

/// The items of a list by their identity. Several of one identity, such as a repeated flag, form one array.
/// None for a list whose items have none.
fn group_items(list_name: &str, list: Option<&Value>) -> Option<Entries> {
    let mut groups: Vec<(String, Vec<Value>)> = Vec::new();
    let mut flag_awaiting_value = None;
    for item in list.and_then(Value::as_array).into_iter().flatten() {
        let key = match list_name {
            "command" | "args" => {
                let word = item.as_str()?;
                let previous_flag = flag_awaiting_value.take();
                if word.starts_with('-') {
                    flag_awaiting_value = (!word.contains('=')).then(|| word.to_owned());
                    word.split('=').next()?.to_owned()
                } else {
                    previous_flag.unwrap_or(word.to_owned())
                }
            }
            "containers" | "initContainers" | "volumes" | "env" => item["name"].as_str()?.to_owned(),
            "volumeMounts" => item["mountPath"].as_str()?.to_owned(),
            "ports" => item["containerPort"].as_u64()?.to_string(),
            _ => return None,
        };
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, items)) => items.push(item.clone()),
            None => groups.push((key, vec![item.clone()])),
        }
    }
    let to_value = |items: Vec<Value>| <[Value; 1]>::try_from(items).map_or_else(Value::Array, |[item]| item);
    Some(groups.into_iter().map(|(key, items)| (key, to_value(items))).collect())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn build_pod(image: &str, flags: &[&str]) -> Value {
        let command = [&["kube-apiserver"], flags].concat();
        json!({ "spec": { "containers": [{ "name": "a", "image": image, "command": command }], "volumes": [{ "name": "certs" }] } })
    }

    #[test]
    fn local_edits_and_the_new_versions_changes_are_both_kept() {
        let base = build_pod("old", &["--a=1", "--dropped=1", "--removed-by-hand=1"]);
        let mut local =
            build_pod("old", &["--audit-log-path", "/a", "--issuer=x", "--issuer=y", "--a=2", "--dropped=1"]);
        local["spec"]["volumes"] = json!([{ "name": "certs" }, { "name": "audit" }]);
        local["spec"]["containers"][0]["env"] = json!([{ "name": "Z" }, { "name": "HTTPS_PROXY", "value": "$(Z)" }]);
        let new = build_pod("new", &["--a=1", "--added=1", "--removed-by-hand=1"]);

        let merged = merge(&base, &local, &new, &new);
        let mut expected = local.clone();
        expected["spec"]["containers"][0]["image"] = json!("new");
        expected["spec"]["containers"][0]["command"] =
            json!(["kube-apiserver", "--audit-log-path", "/a", "--issuer=x", "--issuer=y", "--a=2", "--added=1"]);
        assert_eq!((&merged.value, &merged.conflicts[..]), (&expected, &[][..]));
        assert!(merged.kept_fields.contains(&"spec.containers[a].command[--removed-by-hand]".into()), "{merged:?}");
    }

    #[test]
    fn a_field_that_both_sides_change_is_a_conflict_unless_a_patch_sets_it() {
        let (base, local, new) = (build_pod("old", &["--a=1"]), build_pod("old", &["--a=2"]), build_pod("new", &[]));
        let conflict = Conflict {
            field: "spec.containers[a].command[--a]".into(),
            base: Some(json!("--a=1")),
            local: Some(json!("--a=2")),
            new: None,
        };
        assert_eq!(merge(&base, &local, &new, &new).conflicts, [conflict]);

        let patched = build_pod("new", &["--a=3"]);
        let merged = merge(&base, &local, &patched, &new);
        assert_eq!((merged.value, merged.conflicts), (patched, Vec::new()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each flag is absent or has one of two values, in each of the three versions.
        #[test]
        fn no_edit_of_either_side_is_lost_without_a_conflict(values in prop::collection::vec([0..3u8, 0..3u8, 0..3u8], 0..6)) {
            let format_flag = |index: usize, value: u8| (value > 0).then(|| format!("--flag{index}={value}"));
            let [base, local, new] = [0, 1, 2].map(|side| {
                let flags: Vec<String> = values.iter().enumerate().filter_map(|(index, sides)| format_flag(index, sides[side])).collect();
                build_pod("image", &flags.iter().map(String::as_str).collect::<Vec<_>>())
            });
            let merged = merge(&base, &local, &new, &new);
            let command = merged.value["spec"]["containers"][0]["command"].as_array().unwrap();
            prop_assert_eq!(&command[0], "kube-apiserver");
            for (index, [base, local, new]) in values.into_iter().enumerate() {
                let name = format!("--flag{index}");
                let is_conflict = merged.conflicts.iter().any(|conflict| conflict.field.contains(&name));
                prop_assert_eq!(is_conflict, base != local && base != new && local != new);
                let found: Vec<&str> = command.iter().filter_map(Value::as_str).filter(|word| word.starts_with(&name)).collect();
                prop_assert_eq!(found, Vec::from_iter(format_flag(index, if local == base { new } else { local })));
            }
        }
    }
}
