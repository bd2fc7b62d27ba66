//! Makes a Rollout from flags, which are also the wizard's answers.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use quanty_api::{Amount, Change, MAX_CHANGE_BYTES, RolloutSpec, Strategy, Table, Version, parse_toml};
use quanty_controller::{cluster::ROLLOUT, rollouts::model::Rollout};
use serde_json::{Value, json};

#[derive(Clone, Copy, ValueEnum)]
pub enum When {
    Auto,
    Ota,
}

#[derive(Default, clap::Args)]
#[command(group = clap::ArgGroup::new("change"))]
pub struct Draft {
    /// A Change in TOML or JSON, or a Rollout in YAML. - is standard input
    #[arg(long, short, group = "change")]
    pub filename: Option<PathBuf>,
    /// Upgrade Kubernetes to this version
    #[arg(long, group = "change", value_name = "VERSION")]
    pub kubernetes: Option<Version>,
    /// Where its releases are
    #[arg(long, requires = "kubernetes", value_name = "URL")]
    pub mirror: Option<String>,
    /// Move to a new containerd that starts containers with this program
    #[arg(long, group = "change", value_name = "PATH")]
    pub oci_runtime: Option<String>,
    /// Move the API server to a store of this kind
    #[arg(long, group = "change", value_name = "KIND")]
    pub store: Option<String>,
    /// Renew certificates: kubelet, control-plane, or both with a comma
    #[arg(long, group = "change", value_delimiter = ',', value_name = "WHOSE")]
    pub renew: Vec<String>,
    /// [default: that of the Change]
    #[arg(long)]
    pub name: Option<String>,
    /// Only nodes with these labels, such as site=north,ring=1
    #[arg(long, short = 'l', value_delimiter = ',')]
    pub selector: Vec<String>,
    #[arg(long, ignore_case = true)]
    pub strategy: Option<When>,
    /// A number or a percentage [default: 1]
    #[arg(long)]
    pub max_unavailable: Option<String>,
    /// A node that goes first
    #[arg(long, value_name = "NODE")]
    pub canary: Vec<String>,
    /// How long each changed node is watched [default: 5s]
    #[arg(long)]
    pub soak: Option<humantime::Duration>,
    /// A file with the output of `quantyctl sign`
    #[arg(long)]
    pub signature: Option<PathBuf>,
}

fn read(path: &Path) -> Result<String> {
    let (file, mut text) = (if path == Path::new("-") { Path::new("/dev/stdin") } else { path }, String::new());
    let read =
        std::fs::File::open(file).and_then(|file| file.take(MAX_CHANGE_BYTES as u64 + 1).read_to_string(&mut text));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() <= MAX_CHANGE_BYTES, "{} is larger than {} MiB", path.display(), MAX_CHANGE_BYTES >> 20);
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// A Rollout with the fields of a Change as they were written, without its defaults.
fn parse(text: &str) -> Result<Value> {
    let as_yaml = serde_saphyr::from_str::<Value>(text);
    if text.lines().any(|line| line.starts_with("apiVersion:"))
        || as_yaml.as_ref().is_ok_and(|it| it["kind"] == "Rollout")
    {
        let object = as_yaml.map_err(|error| anyhow!("{}", error.without_snippet()))?;
        ensure!(object["kind"] == "Rollout", "it is no Rollout");
        return Ok(object);
    }
    let change = Change::parse(text.as_bytes()).map_err(anyhow::Error::msg)?;
    let fields: Table = serde_json::from_str(text).or_else(|_| parse_toml(text)).map_err(anyhow::Error::msg)?;
    Ok(around(&change.name, fields.into()))
}

fn around(name: &str, change: Value) -> Value {
    json!({ "metadata": { "name": name }, "spec": { "change": change } })
}

impl Draft {
    fn change(&self) -> Result<Option<Value>> {
        Ok(Some(if let Some(path) = &self.filename {
            parse(&read(path)?).with_context(|| format!("correct {}", path.display()))?
        } else if let Some(version) = &self.kubernetes {
            let mut spec = json!({ "version": version });
            self.mirror.iter().for_each(|mirror| spec["mirror"] = json!(mirror));
            around(&format!("to-{}", version.to_string().replace('+', "-")), json!({ "kubernetes": spec }))
        } else if let Some(path) = &self.oci_runtime {
            let name = format!("move-to-{}", path.rsplit('/').next().unwrap_or(path));
            around(&name, json!({ "runtime": { "kind": "containerd", "oci_runtime": path } }))
        } else if let Some(kind) = &self.store {
            around(&format!("store-{kind}"), json!({ "store": { "kind": kind } }))
        } else if !self.renew.is_empty() {
            let today = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
            around(&format!("renew-{today:.10}"), json!({ "credentials": { "renew": self.renew } }))
        } else {
            return Ok(None);
        }))
    }

    /// Nothing, if no flag names a change.
    pub fn rollout(&self) -> Result<Option<Value>> {
        let Some(mut object) = self.change()? else { return Ok(None) };
        let mut spec: RolloutSpec =
            serde_json::from_value(object["spec"].take()).context("correct the Rollout's spec")?;
        for pair in &self.selector {
            let is_plain = |(key, _): &(&str, &str)| !key.ends_with('!');
            let (key, value) =
                pair.split_once('=').filter(is_plain).with_context(|| format!("{pair:?} is not label=value"))?;
            spec.node_selector.insert(key.trim().into(), value.trim_start_matches('=').trim().into());
        }
        spec.strategy =
            self.strategy.map_or(spec.strategy, |it| if let When::Ota = it { Strategy::Ota } else { Strategy::Auto });
        if let Some(text) = &self.max_unavailable {
            spec.max_unavailable = text.parse().map_or(Amount::Text(text.clone()), Amount::Number);
        }
        spec.canaries.extend(self.canary.iter().cloned());
        spec.soak = self.soak.map(Into::into).or(spec.soak);
        spec.signature = self.signature.as_deref().map(read).transpose()?.or(spec.signature);
        self.name.iter().for_each(|name| object["metadata"]["name"] = json!(name));
        object["spec"] = json!(spec);
        Rollout::read(&object).context("it is being deleted")?.change.map_err(anyhow::Error::msg)?;
        Ok(Some(ROLLOUT.object(object)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_has_the_digest_that_quantyctl_signs() {
        let text = "name = 'a'\n[kubelet]\nmaxPods = 9\n[[file]]\npath = '/a'\ncontent = \"x\\r\\n\"\nmode = '644'";
        let written = serde_saphyr::to_string(&ROLLOUT.object(parse(text).unwrap())).unwrap();
        let (_, digest) = Rollout::read(&parse(&written).unwrap()).unwrap().change.unwrap();
        assert_eq!(digest, Change::parse(text.as_bytes()).unwrap().digest());
    }

    #[test]
    fn the_manuals_rollouts_are_valid() {
        let examples =
            include_str!("../../docs/fleet.md").split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
        let rollouts: Vec<&str> = examples.filter(|text| text.contains("kind: Rollout")).collect();
        assert!(!rollouts.is_empty());
        for text in rollouts {
            assert_eq!(Rollout::read(&parse(text).unwrap()).unwrap().change.err(), None);
        }
    }
}
