//! Checks the manual's examples. quantyctl and curl commands must succeed, files are read by the program that they
//! are for, and the arguments of quanty's other programs must parse. Other shell lines are checked only for syntax.

use std::{fs, path::Path};

use quanty_vm::{cluster::Cluster, node::Node};

use super::{fleet::deploy, ota::minisign};

/// Where [`minisign`] writes its keys.
const WORKING_DIRECTORY: &str = "/srv/www";
/// Makes an HTTP error fail the command.
const SHELL_SETUP: &str = r#"PATH=/root:$PATH; sudo() { "$@"; }; curl() { command curl --fail-with-body "$@"; }"#;

fn pages() -> Vec<(String, String)> {
    let docs = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path().display().to_string());
    let paths = docs
        .filter(|path| path.ends_with(".md"))
        .chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(Into::into));
    paths.map(|path| (fs::read_to_string(&path).unwrap(), path)).map(|(text, path)| (path, text)).collect()
}

fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn assert_links_lead_somewhere(path: &str, text: &str) {
    for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
    {
        let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { path.into() } else { Path::new(path).with_file_name(file) };
        let target = fs::read_to_string(target).unwrap_or_else(|_| panic!("{path} links to {link}"));
        let mut headings = target.lines().filter(|line| line.starts_with('#'));
        assert!(wanted.is_empty() || headings.any(|it| anchor(it) == wanted), "{path} links to {link}");
    }
}

/// Returns the path of a Change that writes one file.
fn write_example_change(node: &Node, file_name: &str, name: &str) -> String {
    let path = format!("{WORKING_DIRECTORY}/{file_name}");
    node.write(&path, &format!("name = '{name}'\n[[file]]\npath = '/etc/{name}'\ncontent = ''\n"));
    path
}

/// Runs the commands of one example in order, on a node that has one applied and one staged change.
fn run_commands(node: &Node, controller: &Node, example: &str) {
    for file_name in example.split_whitespace().filter(|word| word.ends_with(".toml") && !word.contains('/')) {
        write_example_change(node, file_name, "example-argument");
    }
    node.sh(&format!("quantyctl apply {}", write_example_change(node, "applied.toml", "example-applied")));
    node.sh(&format!("quantyctl stage {}", write_example_change(node, "staged.toml", "example-staged")));
    for line in example.lines() {
        run_command(node, controller, line);
    }
    node.sh(r#"rm -rf /var/lib/quanty/holds
        list() { quantyctl history --json | jq -r ".changes | reverse[] | select($1) | .name" | grep ^example-; }
        for name in $(list '.state == "applied"'); do quantyctl rollback $name; done
        for name in $(list true); do quantyctl discard $name; done"#);
}

fn run_command(node: &Node, controller: &Node, line: &str) {
    let line = line.split(" #").next().unwrap().trim().trim_start_matches("sudo ");
    let run_line = |suffix: &str| node.sh(&format!("{SHELL_SETUP}; cd {WORKING_DIRECTORY}; {line} {suffix}"));
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["quantyctl" | "curl", ..] => _ = run_line(""),
        // It prints the Rollout instead of starting it.
        ["kubectl", "quanty", "create", ..] => _ = run_line("--output yaml"),
        ["kubectl", "quanty", ..] => assert_arguments_parse(node, &format!("PATH=/root:$PATH {line}")),
        ["quanty-controller", ref arguments @ ..] => {
            let program = "/proc/$(pgrep -of ^/usr/bin/quanty-controller)/exe";
            assert_arguments_parse(controller, &format!("{program} {}", arguments.join(" ")));
        }
        ["cargo", "xtask", task, ..] => {
            assert!(include_str!("../../../../xtask/src/main.rs").contains(&format!("\n  {task} ")), "{line}")
        }
        _ => {}
    }
}

/// For a command that would prompt, serve or change the cluster. Without a kubeconfig, it fails after parsing.
fn assert_arguments_parse(node: &Node, command: &str) {
    let outcome = node.run(&format!("KUBECONFIG=/nonexistent {command}"));
    assert!(matches!(outcome.code, 1 | 2) && !outcome.stderr.contains("try '--help'"), "{command}: {outcome:?}");
}

pub fn every_example_works(cluster: &Cluster) {
    deploy(cluster);
    let (node, mut count) = (cluster.node("cp1"), 0);
    fs::create_dir_all(node.file("/usr/share/zoneinfo/Europe")).unwrap();
    fs::copy("/usr/share/zoneinfo/Europe/Berlin", node.file("/usr/share/zoneinfo/Europe/Berlin")).unwrap();
    let controller = cluster.nodes.iter().find(|it| it.holds("pgrep -f ^/usr/bin/quanty-controller")).unwrap();
    node.sh(&format!("mkdir -p {WORKING_DIRECTORY}"));
    minisign(node, "-GWf -p site.pub -s site.key");
    for (path, text) in pages() {
        assert_links_lead_somewhere(&path, &text);
        for block in text.split("```").skip(1).step_by(2) {
            let (language, example) = block.split_once('\n').unwrap();
            // One in a list is indented as far as its closing fence.
            let example = &format!("\n{example}").replace(&example[example.rfind('\n').unwrap()..], "\n")[1..];
            node.write("/root/example", example);
            count += 1;
            match language {
                "toml" if example.starts_with("name") => {
                    _ = node.sh("/root/kubectl-quanty create -f /root/example -o yaml")
                }
                "toml" => {
                    _ = node
                        .sh("cp /root/example /etc/quanty/config.toml; quantyctl inspect; rm /etc/quanty/config.toml")
                }
                "yaml" if example.contains("kind: Rollout") => {
                    _ = cluster.kubectl("create --dry-run=server --validate=strict -f /root/example")
                }
                "yaml" => {
                    assert!(serde_saphyr::from_multiple::<serde_json::Value>(example).is_ok(), "{path}: {example}")
                }
                "sh" => {
                    node.sh("bash -n /root/example");
                    run_commands(node, controller, example);
                }
                other => assert_eq!(other, "text", "{path} has an example that nothing reads"),
            }
        }
    }
    node.sh(&format!("rm -r {WORKING_DIRECTORY} /root/example"));
    assert!(count > 20, "only {count} examples were found");
}
