//! Writes text into systemd units so that it stays text.

/// One word of a setting. Variables in it are still expanded by a command line.
pub fn word(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-=:,+${}".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' => "%%".to_owned(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", c as u32),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// A setting that takes the rest of its line as one path, and knows no quotes. Paths have no line breaks.
pub fn path(path: &std::path::Path) -> String {
    path.to_string_lossy().replace('%', "%%")
}

/// A command line whose arguments reach the program exactly as given.
pub fn command(words: &[String]) -> String {
    // systemd expands no variables in the program's own path, so it takes no escapes there either.
    let literal =
        |(index, text): (usize, &String)| if index == 0 { word(text) } else { word(&text.replace('$', "$$")) };
    words.iter().enumerate().map(literal).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_in_an_argument_is_interpreted() {
        let words =
            ["/bin/x", "--a=b", "", ";", "$HOME", "50%", "a \"b\"\\", "x\nExecStartPost=/bin/y"].map(String::from);
        assert_eq!(command(&words), r#"/bin/x --a=b "" ";" $$HOME "50%%" "a \"b\"\\" "x\x0aExecStartPost=/bin/y""#);
    }
}
