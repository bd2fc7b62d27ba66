//! `quantyctl bundle`. It runs on any machine, as any user.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use quanty_api::{Change, Sha256, Source, drop_secrets};
use reqwest::Url;

use super::{
    bundle::{self, Head, Manifest, Packed, Piece},
    piece, signature,
};
use crate::{
    host::{
        archive, disk,
        download::{Link, Span},
    },
    inspect::text_of,
    plan::{merge, secrets::looks_secret},
    releases::{self, Mirror, Release},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("signer").required(true))]
pub struct Options {
    pub file: PathBuf,
    /// Where to write it [default: NAME.bundle]
    #[arg(long, short)]
    output: Option<PathBuf>,
    /// The secret key, from `minisign -G`. QUANTY_KEY_PASSWORD may have its password
    #[arg(long, group = "signer")]
    key: Option<PathBuf>,
    /// For nodes that have no trusted key
    #[arg(long, group = "signer")]
    unsigned: bool,
    /// A channel's nodes refuse a lower one than they have seen [default: the seconds since 1970]
    #[arg(long)]
    sequence: Option<u64>,
    /// The only channel that may offer it: the nodes' source.channel, or the last segment of their source.url [default: the output's file name]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    channel: Option<String>,
    /// Pack files that look like secrets. A bundle is not encrypted
    #[arg(long)]
    allow_secrets: bool,
    /// Add deltas against an earlier bundle, or against a file with the name of one in this bundle
    #[arg(long, value_name = "PATH")]
    delta_from: Vec<PathBuf>,
    /// For [kubernetes]: the nodes' processors
    #[arg(long, default_value = releases::ARCHITECTURE, value_parser = ["amd64", "arm64"])]
    architecture: String,
    /// For [kubernetes]: whose programs the nodes run
    #[arg(long, default_value = "kubeadm", value_parser = ["kubeadm", "k3s", "rke2"])]
    distribution: String,
}

/// Files are kept in `work` under their checksums.
struct Packer<'a> {
    link: Link<'a>,
    work: &'a Path,
    say: &'a dyn Fn(String),
}

pub fn url_of(path: &Path) -> Result<Url> {
    Url::from_file_path(std::path::absolute(path)?).map_err(|()| anyhow!("{} is not a path", path.display()))
}

fn checksum(path: &Path) -> Result<Sha256> {
    let found = disk::checksum(path)?.with_context(|| format!("{} is missing", path.display()))?;
    found.parse().map_err(anyhow::Error::msg)
}

/// Each download, with a label that its other versions share.
fn labelled(change: &Change, releases: &[Release]) -> Vec<(String, Source)> {
    let last = |path: &str| path.rsplit('/').next().unwrap_or(path).split([':', '@']).next().unwrap_or(path).to_owned();
    let runtime = change.runtime.iter().map(|spec| (last(spec.program()), spec.from.clone()));
    let store = change.store.iter().map(|spec| (last(spec.program()), spec.from.clone()));
    let files = change.files.iter().map(|file| (last(&file.path), file.from.clone()));
    let images = change.images.iter().map(|image| (last(&image.name), image.from.clone()));
    let named = runtime.chain(store).chain(files).chain(images).filter_map(|(label, from)| Some((label, from?)));
    named.chain(releases.iter().flat_map(|release| release.programs.clone())).collect()
}

impl Packer<'_> {
    /// The earlier versions of each label.
    async fn bases(&self, paths: &[PathBuf]) -> Result<Vec<(String, PathBuf)>> {
        let mut bases = Vec::new();
        for path in paths {
            if !archive::starts_with(path, bundle::MANIFEST.as_bytes())? {
                bases.push((path.file_name().unwrap_or_default().display().to_string(), path.clone()));
                continue;
            }
            let old = Head::fetch(self.link, &url_of(path)?).await?.open(self.link, |_| Ok(None)).await?;
            for file in old.manifest.files.iter().filter(|file| file.bytes <= piece::MAX_DELTA_BYTES) {
                let whole = file.pieces.iter().find(|it| it.base.is_none()).context("it has only deltas")?;
                let (compressed, expanded) = (self.work.join(&whole.sha256), self.work.join(&file.sha256));
                self.link.fetch(&old.span(whole), &whole.sha256, &compressed, drop).await?;
                piece::expand(&compressed, None, file, &expanded)?;
                bases.push((file.label.clone(), expanded));
            }
        }
        Ok(bases)
    }

    fn piece(&self, label: &str, file: &Path, base: Option<&Path>) -> Result<Piece> {
        let draft = self.work.join("draft");
        piece::compress(file, base, &draft)?;
        let (sha256, bytes) = (checksum(&draft)?, draft.metadata()?.len());
        disk::rename(&draft, &self.work.join(&sha256))?;
        let form = if base.is_some() { "as a delta" } else { "whole" };
        (self.say)(format!("{label}: {} of {}, {form}", ByteSize(bytes), ByteSize(file.metadata()?.len())));
        Ok(Piece { base: base.map(checksum).transpose()?, sha256, bytes })
    }

    async fn pack(
        &self,
        label: String,
        source: &Source,
        is_pinned: bool,
        bases: &[(String, PathBuf)],
    ) -> Result<Packed> {
        let file = self.work.join(&source.sha256);
        let span = Span { url: &source.url, range: 0..u64::MAX, total: None, is_pinned };
        self.link.fetch(&span, &source.sha256, &file, drop).await?;
        let (bytes, mut pieces) = (file.metadata()?.len(), vec![self.piece(&label, &file, None)?]);
        for (_, base) in bases.iter().filter(|(name, _)| *name == label) {
            if bytes.max(base.metadata()?.len()) > piece::MAX_DELTA_BYTES {
                (self.say)(format!("{label}: too large for a delta"));
            } else if checksum(base)? != source.sha256 {
                pieces.push(self.piece(&label, &file, Some(base))?);
            }
        }
        Ok(Packed { label, sha256: source.sha256.clone(), bytes, pieces })
    }
}

/// `download_directory` contains each download of `change` under its checksum.
fn refuse_secrets(change: &Change, download_directory: &Path) -> Result<()> {
    for file in &change.files {
        let text = match (&file.from, file.merge.as_ref().zip(file.format())) {
            (Some(source), _) => text_of(&download_directory.join(&source.sha256)).unwrap_or_default(),
            (_, Some((patch, format))) => merge::edit("", format, patch)?,
            _ => file.content.clone().unwrap_or_default(),
        };
        ensure!(
            !looks_secret(Path::new(&*file.path), &text),
            "{} looks like a secret, and a bundle is not encrypted; deliver it another way, or pass --allow-secrets",
            file.path
        );
    }
    Ok(())
}

/// Returns where the bundle is. It appears in one step, so it can be written straight into a served directory.
pub async fn pack(mut change: Change, options: &Options, say: &dyn Fn(String)) -> Result<PathBuf> {
    let key = options.key.as_deref().map(signature::open_secret_key).transpose()?;
    let output = std::path::absolute(options.output.clone().unwrap_or(format!("{}.bundle", change.name).into()))?;
    let work = tempfile::tempdir_in(disk::parent(&output));
    let work = work.with_context(|| format!("cannot write in {}", disk::parent(&output).display()))?;
    let packer = Packer { link: Link(&Default::default()), work: work.path(), say };

    let mut releases = Vec::new();
    if let Some(spec) = &change.kubernetes {
        let mirror = Mirror::new(packer.link, spec, &options.distribution, &options.architecture)?;
        for version in spec.via.iter().chain([&spec.version]) {
            releases.push(mirror.release(version.clone()).await?);
        }
        say("Kubernetes' images are not packed: a control plane pulls them, unless an [[image]] with `from` provides each".into());
    }
    for image in change.images.iter().filter(|image| image.from.is_none()) {
        say(format!("{} has no `from`, so a node pulls it while staging", image.name));
    }
    let (wanted, bases) = (labelled(&change, &releases), packer.bases(&options.delta_from).await?);
    for (label, _) in bases.iter().filter(|(label, _)| !wanted.iter().any(|(it, _)| it == label)) {
        say(format!("{label}: no file of this name is in the bundle, so there is no delta"));
    }
    let mut files = Vec::new();
    for (label, source) in BTreeMap::from_iter(wanted.into_iter().map(|it| (it.1.sha256.clone(), it))).into_values() {
        let is_pinned = change.downloads().any(|download| download.sha256 == source.sha256);
        files.push(packer.pack(label, &source, is_pinned, &bases).await?);
    }
    if !options.allow_secrets {
        refuse_secrets(&change, work.path())?;
    }

    change.drop_url_secrets();
    releases.iter_mut().flat_map(|it| it.programs.values_mut()).for_each(|source| drop_secrets(&mut source.url));
    let sequence = options.sequence.map_or_else(|| SystemTime::UNIX_EPOCH.elapsed().map(|it| it.as_secs()), Ok)?;
    let channel =
        options.channel.clone().unwrap_or_else(|| output.file_name().unwrap_or_default().display().to_string());
    if key.is_some() {
        say(format!("only nodes that follow the channel {channel:?} accept it as an offer"));
    }
    let manifest = Manifest { format: bundle::FORMAT, sequence, channel: Some(channel), change, releases, files };
    let draft = work.path().join("draft");
    write(&manifest, key.as_ref(), work.path(), &draft)
        .with_context(|| format!("cannot write {}", output.display()))?;
    disk::rename(&draft, &output).map(|()| output)
}

fn write(manifest: &Manifest, key: Option<&minisign::SecretKey>, pieces: &Path, to: &Path) -> Result<()> {
    let mut archive = tar::Builder::new(std::fs::File::create(to)?);
    let mut append = |name: &str, bytes: u64, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes);
        archive.append_data(&mut header, name, content)
    };
    let text = serde_json::to_vec(manifest)?;
    ensure!(text.len() as u64 <= bundle::MAX_MANIFEST_BYTES, "its manifest is too large; put large content in `from`");
    if let Some(signature) = key.map(|key| signature::sign(key, &text)).transpose()? {
        append(bundle::SIGNATURE, signature.len() as u64, &mut signature.as_bytes())?;
    }
    append(bundle::MANIFEST, text.len() as u64, &mut &text[..])?;
    for piece in manifest.files.iter().flat_map(|file| &file.pieces) {
        append(&format!("{}.zst", piece.sha256), piece.bytes, &mut disk::open(&pieces.join(&piece.sha256))?)?;
    }
    Ok(archive.into_inner()?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;
    use crate::plan::tests::change;

    const PRIVATE_KEY: &str = "-----BEGIN PRIVATE KEY-----\nYWJj\n-----END PRIVATE KEY-----\n";

    /// Packs `text` as `directory`/shops.bundle, and returns the manifest that a node reads from it.
    fn pack_change(directory: &Path, text: &str, arguments: &[&str]) -> Result<Manifest, String> {
        let output = directory.join("shops.bundle");
        let command_line = [&["bundle", "change.toml", "--unsigned", "-o", output.to_str().unwrap()], arguments];
        let matches = Options::augment_args(clap::Command::new("bundle")).get_matches_from(command_line.concat());
        let result = crate::async_runtime().unwrap().block_on(async {
            let path = pack(change(text), &Options::from_arg_matches(&matches)?, &drop).await?;
            let link = Link(&Default::default());
            Head::fetch(link, &url_of(&path)?).await?.verify(link).await
        });
        result.map(|bundle| bundle.manifest).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn the_channel_defaults_to_the_file_name() {
        let directory = tempfile::tempdir().unwrap();
        for (arguments, expected) in [(&[][..], "shops.bundle"), (&["--channel", "staging"], "staging")] {
            let manifest = pack_change(directory.path(), "[[file]]\npath = '/a'\ncontent = 'a'", arguments).unwrap();
            assert_eq!(manifest.channel.as_deref(), Some(expected));
        }
    }

    #[test]
    fn a_secret_is_packed_only_with_allow_secrets() {
        let directory = tempfile::tempdir().unwrap();
        let download = directory.path().join("download");
        std::fs::write(&download, PRIVATE_KEY).unwrap();
        for body in [
            format!("content = {PRIVATE_KEY:?}"),
            format!("merge = {{ tls = {PRIVATE_KEY:?} }}"),
            format!(
                "from = {{ url = 'file://{}', sha256 = '{}' }}",
                download.display(),
                disk::checksum_of(PRIVATE_KEY)
            ),
        ] {
            let text = format!("[[file]]\npath = '/etc/app.json'\n{body}");
            let message = pack_change(directory.path(), &text, &[]).err().expect(&body);
            assert!(message.contains("/etc/app.json") && message.contains("--allow-secrets"), "{message}");
            assert!(!directory.path().join("shops.bundle").exists());
            pack_change(directory.path(), &text, &["--allow-secrets"]).unwrap();
            std::fs::remove_file(directory.path().join("shops.bundle")).unwrap();
        }
    }

    #[test]
    fn a_plain_http_mirror_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        // An IPv4-mapped address does not count as loopback, but stays on this machine.
        let mirror = format!("http://[::ffff:127.0.0.1]:{}", listener.local_addr().unwrap().port());
        let text = format!("[kubernetes]\nversion = '1.34.3'\nmirror = '{mirror}'");
        assert!(pack_change(directory.path(), &text, &[]).err().unwrap().contains("use https://"));
    }
}
