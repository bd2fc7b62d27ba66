//! Carries a node's own edits over an upgrade: those to the control plane's manifests, and to the kubelet's config.yaml.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use quanty_api::{FileFormat, Version};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use similar::TextMerge;

use super::{
    kubelet_patches::{self, PatchedField},
    merge,
    secrets::hide_secrets,
    three_way::{self, Conflict},
};
use crate::inspect::upgrade::{KubeletConfigFacts, RenderedManifest};

/// kubeadm sets it for each node, and it is not in the ConfigMap.
const ENDPOINT_KEY: &str = "containerRuntimeEndpoint";

#[derive(Debug)]
pub struct MergedManifest {
    pub text: String,
    /// The fields in which a local edit is kept.
    pub kept_fields: Vec<String>,
}

fn parse_yaml(text: &str) -> Result<Value> {
    merge::parse(text, FileFormat::Yaml).map(Value::Object)
}

/// The manifest for `version`: what kubeadm writes, with the edits that `local` has.
///
/// `is_outdated` says that someone has edited the ClusterConfiguration since the manifest was written.
pub fn merge_manifest(
    path: &Path,
    local: &str,
    is_outdated: bool,
    rendered: &RenderedManifest,
    version: &Version,
) -> Result<MergedManifest> {
    let local_value = parse_yaml(local).with_context(|| format!("{} is not valid YAML", path.display()))?;
    let (new, unpatched) = (parse_yaml(&rendered.new)?, parse_yaml(&rendered.unpatched)?);
    let merge_from = |base: &str| anyhow::Ok(three_way::merge(&parse_yaml(base)?, &local_value, &new, &unpatched));
    // With this base, an extra flag that the manifest lacks counts as added to the ClusterConfiguration.
    let merged = merge_from(&rendered.base_without_extras)?;
    if !merged.conflicts.is_empty() {
        bail!(
            "{} has local edits that conflict with what kubeadm {version} writes:\n{}\n\
             Set each field to kubeadm's present value, or give it its value in a file of kubernetes.patches",
            path.display(),
            format_conflicts(&merged.conflicts, "kubeadm now", "kubeadm next")
        );
    }
    let mut ambiguous_fields = merge_from(&rendered.base)?.kept_fields;
    ambiguous_fields.retain(|field| !merged.kept_fields.contains(field));
    ensure!(
        is_outdated || ambiguous_fields.is_empty(),
        "{} differs from the extraArgs, extraVolumes or extraEnvs in the ConfigMap kube-system/kubeadm-config, in {}. \
         Make the two agree, or give each field its value in a file of kubernetes.patches",
        path.display(),
        ambiguous_fields.join(", ")
    );
    ensure!(
        merged.value == new || version.minor() >= 32,
        "{} has local edits ({}), which kubeadm before 1.32 would overwrite; put them in kubernetes.patches",
        path.display(),
        merged.kept_fields.join(", ")
    );
    let text = format_merged(&merged.value, [&rendered.base, local, &rendered.new])?;
    Ok(MergedManifest { text, kept_fields: merged.kept_fields })
}

/// A merge of the lines keeps comments and layout. It is used if it means the same as the merge of the fields.
fn format_merged(value: &Value, [base, local, new]: [&str; 3]) -> Result<String> {
    let local = local.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = TextMerge::from_lines(base, local.as_str(), new);
    let candidates = [
        (!lines.is_conflicted()).then(|| lines.to_string()),
        Some(new.to_owned()),
        Some(serde_saphyr::to_string(value)?),
    ];
    let has_same_meaning = |text: &String| parse_yaml(text).is_ok_and(|parsed| parsed == *value);
    candidates.into_iter().flatten().find(has_same_meaning).context("the merged file cannot be written as YAML")
}

/// Callers with only the token read this too, so secrets are hidden.
fn format_conflicts(conflicts: &[Conflict], base_label: &str, new_label: &str) -> String {
    let format_conflict = |conflict: &Conflict| {
        let format_value = |value: &Option<Value>| {
            let Some(value) = value else { return "(absent)".to_owned() };
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            // With its field's name, since that may be what marks it as a secret.
            let line = format!("{}: {text}", conflict.field);
            if hide_secrets(&line).concat() == line.replace('\n', "") { text } else { "(hidden)".into() }
        };
        let base = (!base_label.is_empty()).then(|| format!("    {base_label}: {}\n", format_value(&conflict.base)));
        let (local, new) = (format_value(&conflict.local), format_value(&conflict.new));
        format!("  {}\n{}    this node: {local}\n    {new_label}: {new}", conflict.field, base.unwrap_or_default())
    };
    conflicts.iter().map(format_conflict).collect::<Vec<_>>().join("\n")
}

/// The step that puts the node's edits back into the config.yaml that kubeadm has just written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletConfigMerge {
    pub path: PathBuf,
    /// What kubeadm would write if the node had no edits.
    pub base: Value,
    /// The file before the upgrade.
    pub local: String,
    /// The fields that kubernetes.patches sets. A patch wins over a local edit.
    pub patched_fields: Vec<PatchedField>,
    /// The result, if kubeadm writes just what its ConfigMap and the patches have now.
    pub expected: String,
}

impl KubeletConfigMerge {
    /// None if the file has no edits and no patches. Also returns the fields in which they are kept.
    pub fn plan(facts: &KubeletConfigFacts, endpoint: &str) -> Result<Option<(Self, Vec<String>)>> {
        let path = facts.path.display();
        if facts.local == facts.config_map && facts.patched_fields.is_empty() {
            return Ok(None);
        }
        let local = parse_yaml(&facts.local).with_context(|| format!("{path} is not valid YAML"))?;
        let shared =
            parse_yaml(&facts.config_map).context("the ConfigMap kube-system/kubelet-config is not valid YAML")?;
        let mut base = shared.clone();
        if facts.is_config_map_newer {
            // A key that only the ConfigMap has was added there, and not removed here.
            retain_keys_of(&mut base, &local);
        }
        if facts.is_config_map_newer && !facts.is_config_map_edited {
            // A new kubeadm adds only empty fields, so any other may have been removed from the file by hand.
            let mut missing_fields = list_missing_fields(&shared, &local);
            missing_fields.retain(|field| field != ENDPOINT_KEY);
            ensure!(
                missing_fields.is_empty(),
                "{path} lacks {}, which kubeadm has since written to the ConfigMap kube-system/kubelet-config. \
                 To take the ConfigMap's values, run `kubeadm upgrade node phase kubelet-config`. To keep the node's, run `touch {path}`",
                missing_fields.join(", ")
            );
        }
        // A value that the kubelet does not use is no edit worth keeping.
        if let Some(local_endpoint) = local.get(ENDPOINT_KEY).filter(|value| *value != endpoint) {
            base[ENDPOINT_KEY] = local_endpoint.clone();
        }
        if facts.is_config_map_edited {
            let mut conflicts =
                three_way::merge(&Value::Object(Default::default()), &local, &shared, &shared).conflicts;
            conflicts.retain(|conflict| conflict.field != ENDPOINT_KEY);
            ensure!(
                conflicts.is_empty(),
                "the ConfigMap kube-system/kubelet-config was edited after {path} was written, and they differ:\n{}\n\
                 To take the ConfigMap's values, run `kubeadm upgrade node phase kubelet-config`. To keep the node's, run `touch {path}`",
                format_conflicts(&conflicts, "", "ConfigMap")
            );
        }
        let mut kept_fields = three_way::merge(&base, &local, &shared, &shared).kept_fields;
        kept_fields.retain(|field| field != ENDPOINT_KEY);
        let mut step = Self {
            path: facts.path.clone(),
            base,
            local: facts.local.clone(),
            patched_fields: facts.patched_fields.clone(),
            expected: String::new(),
        };
        let mut patched = shared;
        for field in &facts.patched_fields {
            kubelet_patches::set_field(&mut patched, &field.keys, &field.value);
        }
        step.expected = step.merge(&format_merged(&patched, [&facts.config_map; 3])?)?;
        Ok(Some((step, kept_fields)))
    }

    /// `new` is what kubeadm has written. Where that and a local edit meet, it is one of kubeadm's defaults or a patch.
    pub fn merge(&self, new: &str) -> Result<String> {
        let (local_value, new_value) = (parse_yaml(&self.local)?, parse_yaml(new)?);
        let mut value = three_way::merge(&self.base, &local_value, &new_value, &new_value).value;
        for field in &self.patched_fields {
            kubelet_patches::copy_field(&new_value, &mut value, &field.keys);
        }
        // Setting the changed keys in the node's own text keeps its comments. That cannot remove a key.
        let edited = value.as_object().and_then(|table| merge::edit(&self.local, FileFormat::Yaml, table).ok());
        match edited.filter(|text| parse_yaml(text).is_ok_and(|parsed| parsed == value)) {
            Some(text) => Ok(text),
            None => format_merged(&value, [new; 3]),
        }
    }
}

/// Returns the fields of `shared` that are not empty, and that `local` does not have.
fn list_missing_fields(shared: &Value, local: &Value) -> Vec<String> {
    let mut fields = Vec::new();
    for (key, value) in shared.as_object().into_iter().flatten() {
        let is_empty =
            [json!(null), json!(false), json!(0), json!(""), json!("0"), json!("0s"), json!([])].contains(value);
        if value.is_object() {
            fields.extend(list_missing_fields(value, &local[key]).into_iter().map(|field| format!("{key}.{field}")));
        } else if !is_empty && local.get(key).is_none() {
            fields.push(key.clone());
        }
    }
    fields
}

fn retain_keys_of(value: &mut Value, other: &Value) {
    if let (Value::Object(table), Value::Object(other)) = (value, other) {
        table.retain(|key, _| other.contains_key(key));
        table.iter_mut().for_each(|(key, value)| retain_keys_of(value, &other[key]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: &str = "kind: Pod\nspec:\n  containers:\n  - name: a\n    command:\n    - a\n    - --x=1\n    - --y=1\n    - --z=1\n    image: old\n";

    fn merge_into(local: &str, new: &str, version: &str) -> Result<String, String> {
        let rendered = RenderedManifest {
            base: BASE.into(),
            base_without_extras: BASE.into(),
            new: new.into(),
            unpatched: new.into(),
        };
        let merged = merge_manifest(Path::new("/a.yaml"), local, false, &rendered, &version.parse().unwrap());
        merged.map(|merged| merged.text).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_manifest_keeps_its_edits_and_comments_however_it_was_saved() {
        let edit = |text: &str| text.replace("    - a\n", "    - a\n    # For the auditors.\n    - --audit=on\n");
        let new = BASE.replace("old", "new");
        assert_eq!(merge_into(BASE, &new, "1.34.3"), Ok(new.clone()));
        assert_eq!(merge_into(&edit(BASE), &new, "1.34.3"), Ok(edit(&new)));
        assert_eq!(
            merge_into(&format!("\u{feff}{}", edit(BASE).replace('\n', "\r\n")), &new, "1.34.3"),
            Ok(edit(&new))
        );
        assert!(merge_into(&edit(BASE), &new, "1.31.4").unwrap_err().contains("[--audit]"));

        // Neighbouring lines conflict as text, but not as fields.
        let merged = merge_into(&BASE.replace("z=1", "z=2"), &new, "1.34.3").unwrap();
        assert_eq!(parse_yaml(&merged).unwrap(), parse_yaml(&new.replace("z=1", "z=2")).unwrap());
    }

    #[test]
    fn an_extra_flag_that_the_manifest_lacks_is_applied_only_if_it_is_newer() {
        for base in [BASE.replace("x=1", "x=2"), BASE.replace("--x=1", "--w=1\n    - --x=1")] {
            let new = base.replace("old", "new");
            let rendered =
                RenderedManifest { base, base_without_extras: BASE.into(), new: new.clone(), unpatched: new.clone() };
            let merge_local = |local: &str, is_outdated| {
                merge_manifest(Path::new("/a.yaml"), local, is_outdated, &rendered, &"1.34.3".parse().unwrap())
            };
            assert_eq!(merge_local(BASE, true).unwrap().text, new);
            assert_eq!(merge_local(&rendered.base, false).unwrap().text, new);
            assert!(merge_local(BASE, false).unwrap_err().to_string().contains("differs from the extraArgs"));
        }
    }

    #[test]
    fn a_conflict_shows_each_value_but_no_secret() {
        let error = merge_into(&BASE.replace("x=1", "x=2"), &BASE.replace("x=1", "x=3"), "1.34.3").unwrap_err();
        assert!(error.contains("kubeadm now: --x=1\n    this node: --x=2\n    kubeadm next: --x=3"), "{error}");
        let with_token = |value: &str| BASE.replace("--y=1", &format!("--y=1\n    - --token={value}"));
        let error = merge_into(&with_token("hunter2"), &with_token("other"), "1.34.3").unwrap_err();
        assert!(error.contains("[--token]") && !error.contains("hunter2"), "{error}");
    }

    fn build_kubelet_facts(is_config_map_newer: bool, is_config_map_edited: bool) -> KubeletConfigFacts {
        KubeletConfigFacts {
            path: "/config.yaml".into(),
            local: "maxPods: 200 # tills\nmine: 1\n".into(),
            config_map: "added: 0\nmaxPods: 110\n".into(),
            is_config_map_newer,
            is_config_map_edited,
            patched_fields: Vec::new(),
        }
    }

    fn plan_kubelet_merge(facts: &KubeletConfigFacts) -> Result<KubeletConfigMerge> {
        KubeletConfigMerge::plan(facts, "unix:///a").map(|planned| planned.unwrap().0)
    }

    #[test]
    fn a_key_that_may_have_been_removed_by_hand_is_not_put_back() {
        let config_map = "maxPods: 110\nstaticPodPath: /pods\nlogging: {verbosity: 0}\n".into();
        let facts = KubeletConfigFacts { config_map, ..build_kubelet_facts(true, false) };
        assert!(plan_kubelet_merge(&facts).unwrap_err().to_string().contains("lacks staticPodPath, which"));
    }

    #[test]
    fn a_patch_wins_only_in_its_own_fields_and_shows_in_the_diff() {
        let patched_fields = kubelet_patches::list_patched_fields("maxPods: 300").unwrap();
        let step = plan_kubelet_merge(&KubeletConfigFacts { patched_fields, ..build_kubelet_facts(false, false) });
        let (step, expected) = (step.unwrap(), "maxPods: 300 # tills\nmine: 1\n");
        assert_eq!(step.expected, expected);
        assert_eq!(step.merge("added: 0\nmaxPods: 300\nmine: 0\n").unwrap(), expected);
    }

    #[test]
    fn the_kubelets_edits_survive_and_the_config_maps_additions_arrive() {
        let plan = |is_newer, is_edited| plan_kubelet_merge(&build_kubelet_facts(is_newer, is_edited));
        let written = "added: 0\ndefault: 1\nmaxPods: 110\nmine: 0\n";
        assert_eq!(
            plan(true, false).unwrap().merge(written).unwrap(),
            "maxPods: 200 # tills\nmine: 1\nadded: 0\ndefault: 1\n"
        );
        // The file is the newer one, so the key was removed from it.
        assert_eq!(plan(false, false).unwrap().merge(written).unwrap(), "maxPods: 200 # tills\nmine: 1\ndefault: 1\n");
        assert!(plan(true, true).unwrap_err().to_string().contains("this node: 200\n    ConfigMap: 110"));
    }
}
