//! A plan as a person reviews it.

use std::{collections::BTreeMap, path::PathBuf};

use quanty_api::{Change, FileDiff, Preview};
use similar::{Algorithm, DiffableStr, capture_diff_slices, group_diff_ops, udiff::UnifiedHunkHeader};

use super::{
    Plan, Step, Task,
    secrets::{hide_secrets, sounds_secret, split_lines},
};

const CONTEXT_LINES: usize = 3;

/// `before` has the present content of each file that the plan edits, if it exists.
pub fn preview(change: &Change, plan: &Plan, before: &BTreeMap<PathBuf, String>) -> Preview {
    build_preview(change, plan, before, |path, old, new| {
        let name = path.display().to_string();
        let has_key = [new].into_iter().chain(old).any(|text| text.contains("PRIVATE KEY"));
        let is_secret = has_key || path.file_name().is_some_and(|name| sounds_secret(&name.to_string_lossy()));
        if is_secret || plan.private_files.contains(path) {
            return format!("+++ {name}\n(hidden); `quantyctl plan --show-secrets` shows it\n");
        }
        // A manifest's variables may be secrets of any name, and they precede the image that an upgrade changes.
        let is_manifest = path.parent().is_some_and(|directory| directory.ends_with("manifests"));
        unified(&name, old, new, if is_manifest { 0 } else { CONTEXT_LINES }, hide_secrets)
    })
}

/// As [`preview`], but hides nothing.
pub fn preview_unmasked(change: &Change, plan: &Plan, before: &BTreeMap<PathBuf, String>) -> Preview {
    let copy_lines = |text: &str| split_lines(text).into_iter().map(String::from).collect();
    build_preview(change, plan, before, |path, old, new| {
        unified(&path.display().to_string(), old, new, CONTEXT_LINES, copy_lines)
    })
}

fn build_preview(
    change: &Change,
    plan: &Plan,
    before: &BTreeMap<PathBuf, String>,
    format_diff: impl Fn(&PathBuf, Option<&String>, &String) -> String,
) -> Preview {
    let mut after = before.clone();
    let mut steps = Vec::new();
    for task in &plan.apply {
        match &task.step {
            Step::RestoreFile { path } => match before.get(path) {
                Some(content) => drop(after.insert(path.clone(), content.clone())),
                None => drop(after.remove(path)),
            },
            Step::ReplaceText { path, from, to } => {
                after.entry(path.clone()).and_modify(|text| *text = text.replace(from, to));
            }
            step => after.extend(step.text().map(|(path, text)| (path.clone(), text.clone()))),
        }
        steps.push(task.step.to_string());
    }
    // quanty's own record only repeats the Change.
    after.retain(|path, _| !path.ends_with(crate::runtimes::RECORD));
    let diff = |(path, new): (&PathBuf, &String)| {
        let old = before.get(path);
        (old != Some(new)).then(|| FileDiff { path: path.clone(), diff: format_diff(path, old, new) })
    };
    Preview {
        name: change.name.clone(),
        digest: change.digest(),
        steps,
        undo: plan.undo.iter().map(|Task { step, .. }| step.to_string()).collect(),
        files: after.iter().filter_map(diff).collect(),
        interrupts: plan.interrupts.clone(),
        irreversible: plan.irreversible.clone(),
        notes: plan.notes.clone(),
    }
}

/// Secrets are found in the whole files, since a value's key may be outside the lines that a diff shows.
fn unified(
    name: &str,
    old: Option<&String>,
    new: &str,
    context_lines: usize,
    format_lines: fn(&str) -> Vec<String>,
) -> String {
    let texts = [old.map_or("", String::as_str), new];
    let [shown_before, shown_after] = texts.map(format_lines);
    let mut diff = format!("--- {}\n+++ {name}\n", if old.is_some() { name } else { "/dev/null" });
    // `TextDiff` would bring every algorithm into the program, several times.
    let [before, after] = texts.map(str::tokenize_lines);
    for hunk in group_diff_ops(capture_diff_slices(Algorithm::Myers, &before, &after), context_lines) {
        diff += &format!("{}\n", UnifiedHunkHeader::new(&hunk));
        let lines = hunk.iter().flat_map(|operation| operation.iter_changes(&shown_before, &shown_after));
        diff.extend(lines.map(|line| format!("{}{}\n", line.tag(), line.value())));
    }
    diff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_also_far_below_its_key() {
        let file = |last: &str| format!("token: |\n{}  {last}\nsize: {}\n", "  hunter2\n".repeat(9), last.len());
        let lines = " (hidden)\n".replace(' ', "   ").repeat(3) + "-  (hidden)\n-size: 1\n+  (hidden)\n+size: 2\n";
        assert_eq!(
            unified("/a", Some(&file("a")), &file("bb"), CONTEXT_LINES, hide_secrets),
            format!("--- /a\n+++ /a\n@@ -8,5 +8,5 @@\n{lines}")
        );
    }
}
