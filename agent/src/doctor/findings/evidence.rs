//! Traces a program's failure to a file. That a change once restarted the program is no evidence against the change.

use std::path::Path;

use crate::doctor::observation::{Symptoms, WrittenFile};

const ERROR_WORDS: [&str; 8] = ["error", "fail", "fatal", "panic", "invalid", "unknown", "cannot", "not defined"];
const BENIGN_LEVELS: [&str; 5] = ["level=debug", "level=info", "level=warn", r#""level":"info""#, r#""level":"warn""#];

pub enum Cause<'a> {
    /// A change wrote the file, and someone has edited or removed it since.
    DriftedFile(&'a WrittenFile),
    /// The file is as a change wrote it, and that change can be rolled back.
    ChangedFile(&'a WrittenFile),
    OtherFile(&'a Path),
    Unknown,
}

/// Splits a log line or a configuration file, so that each path and each flag name is one word.
pub fn split_words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|character: char| !character.is_alphanumeric() && !"/-_.@+".contains(character));
    words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty())
}

/// A healthy program also logs the paths that it reads, so only its errors count.
fn is_error_line(line: &str) -> bool {
    // klog starts a line with its severity and the date, as in E0108.
    if let [severity @ (b'I' | b'W' | b'E' | b'F'), b'0' | b'1', b'0'..=b'9', ..] = line.as_bytes() {
        return matches!(severity, b'E' | b'F');
    }
    let line = line.to_lowercase();
    ERROR_WORDS.iter().any(|word| line.contains(word)) && !BENIGN_LEVELS.iter().any(|level| line.contains(level))
}

pub fn find_cause<'a>(symptoms: &'a Symptoms, written_files: &'a [WrittenFile]) -> Cause<'a> {
    let error_lines = symptoms.logs.iter().filter(|line| is_error_line(line)).chain([&symptoms.error]);
    let words: Vec<&str> = error_lines.flat_map(|line| split_words(line)).collect();
    let is_named = |path: &Path| words.iter().any(|word| Path::new(word) == path);
    let named_config = symptoms
        .config_files
        .iter()
        .find(|file| is_named(&file.path))
        .or_else(|| symptoms.config_files.iter().find(|file| file.flags.iter().any(|flag| words.contains(&&**flag))))
        .map(|file| file.path.as_path());

    let is_suspect = |file: &&WrittenFile| named_config.map_or_else(|| is_named(&file.path), |path| file.path == path);
    if let Some(file) = written_files.iter().filter(is_suspect).max_by_key(|file| file.drift.is_some()) {
        return classify_written_file(file);
    }
    if let Some(path) = named_config {
        return Cause::OtherFile(path);
    }
    let is_config = |file: &&WrittenFile| symptoms.config_files.iter().any(|config| config.path == file.path);
    written_files.iter().filter(is_config).find(|file| file.drift.is_some()).map_or(Cause::Unknown, Cause::DriftedFile)
}

pub fn classify_written_file(file: &WrittenFile) -> Cause<'_> {
    match file.drift {
        Some(_) => Cause::DriftedFile(file),
        None if file.is_committed => Cause::OtherFile(&file.path),
        None => Cause::ChangedFile(file),
    }
}
