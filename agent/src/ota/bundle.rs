//! A bundle: a tar archive of a signature, the manifest that it signs, and the pieces that the manifest lists.
//!
//! The entries have a fixed order. So a node checks the signature before it fetches anything large, and then fetches
//! only the pieces that it lacks.

use anyhow::{Context, Result, bail, ensure};
use quanty_api::{Change, MAX_CHANGE_BYTES, Sha256, without_secrets};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use super::signature::{self, Key};
use crate::{
    error::Refusal,
    host::download::{Link, MAX_BYTES, Span},
    releases::Release,
    settings::Settings,
};

pub const FORMAT: u32 = 1;
pub const SIGNATURE: &str = "manifest.json.minisig";
pub const MANIFEST: &str = "manifest.json";
pub const MAX_MANIFEST_BYTES: u64 = 2 * MAX_CHANGE_BYTES as u64;
const BLOCK: usize = 512;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// A channel's offers count upwards.
    pub sequence: u64,
    /// The only channel that may offer it. Bundles of quanty 0.1.0 have none.
    pub channel: Option<String>,
    pub change: Change,
    pub releases: Vec<Release>,
    pub files: Vec<Packed>,
}

#[derive(Serialize, Deserialize)]
pub struct Packed {
    /// The same for every version of the file.
    pub label: String,
    pub sha256: Sha256,
    pub bytes: u64,
    /// Any one of them gives the file.
    pub pieces: Vec<Piece>,
}

/// A zstd frame.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    /// For a delta, the file that it refers to.
    pub base: Option<Sha256>,
    pub sha256: Sha256,
    pub bytes: u64,
}

/// The start of a bundle, which is all that a poll fetches.
pub struct Head {
    url: Url,
    pub signature: Option<String>,
    manifest_at: u64,
    manifest_bytes: u64,
    total: Option<u64>,
}

pub struct Bundle {
    url: Url,
    pub manifest: Manifest,
    pub signer: Option<Key>,
    pieces_at: u64,
}

pub fn is_bundle(start: &[u8]) -> bool {
    start.starts_with(MANIFEST.as_bytes()) && start.contains(&0)
}

fn with_header(bytes: u64) -> u64 {
    BLOCK as u64 + bytes.min(MAX_BYTES).next_multiple_of(BLOCK as u64)
}

/// The size of the entry that `bytes` begin with, if it has this name.
fn entry(bytes: &[u8], name: &str) -> Option<u64> {
    let header = tar::Header::from_byte_slice(bytes.get(..BLOCK)?);
    header.size().ok().filter(|_| *header.path_bytes() == *name.as_bytes())
}

impl Head {
    pub async fn fetch(link: Link<'_>, url: &Url) -> Result<Self> {
        let (bytes, total) = link.read(url, 0..3 * BLOCK as u64).await?;
        let signature = entry(&bytes, SIGNATURE).and_then(|size| bytes.get(BLOCK..)?.get(..size as usize));
        let header_at = if signature.is_some() { 2 * BLOCK } else { 0 };
        let size = bytes.get(header_at..).and_then(|rest| entry(rest, MANIFEST));
        let Some(manifest_bytes) = size.filter(|size| (1..=MAX_MANIFEST_BYTES).contains(size)) else {
            bail!(Refusal::Invalid(format!("{} is not a bundle; `quantyctl bundle` makes one", without_secrets(url))));
        };
        let signature = signature.map(|text| String::from_utf8_lossy(text).into_owned());
        Ok(Self { url: url.clone(), signature, manifest_at: (header_at + BLOCK) as u64, manifest_bytes, total })
    }

    pub async fn verify(self, link: Link<'_>) -> Result<Bundle> {
        let signature = self.signature.clone();
        self.open(link, |text| Ok(signature::verify(&link.0.trusted_keys, text, signature.as_deref())?.cloned())).await
    }

    /// `signer` comes first, so that nothing is parsed that it has not passed.
    pub async fn open(self, link: Link<'_>, signer: impl Fn(&[u8]) -> Result<Option<Key>>) -> Result<Bundle> {
        let (text, _) = link.read(&self.url, self.manifest_at..self.manifest_at + self.manifest_bytes).await?;
        let refused = format!("the bundle {} is refused", without_secrets(&self.url));
        let cut_short = || Refusal::Invalid("it is cut short, or has something added; copy it again".into());
        let check = || {
            ensure!(text.len() as u64 == self.manifest_bytes, cut_short());
            let (signer, value) = (signer(&text)?, serde_json::from_slice::<serde_json::Value>(&text)?);
            ensure!(value["format"] == FORMAT, "it has format {}; install a newer quanty", value["format"]);
            let manifest: Manifest = serde_json::from_value(value)?;
            manifest.change.validate().map_err(Refusal::Invalid)?;
            let pieces_at = self.manifest_at - BLOCK as u64 + with_header(self.manifest_bytes);
            let bundle = Bundle { url: self.url, manifest, signer, pieces_at };
            ensure!(self.total.is_none_or(|total| total == bundle.total()), cut_short());
            Ok(bundle)
        };
        check().context(refused)
    }
}

impl Bundle {
    /// By this node's settings, and only if they trust it.
    pub async fn fetch(url: &Url) -> Result<Self> {
        let source = Settings::of_node()?.source;
        Head::fetch(Link(&source), url).await?.verify(Link(&source)).await
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.manifest.files.iter().flat_map(|file| &file.pieces)
    }

    /// A tar archive ends with two empty blocks.
    fn total(&self) -> u64 {
        self.pieces_at + self.pieces().map(|piece| with_header(piece.bytes)).sum::<u64>() + 2 * BLOCK as u64
    }

    pub fn span(&self, piece: &Piece) -> Span<'_> {
        let before: u64 =
            self.pieces().take_while(|it| it.sha256 != piece.sha256).map(|it| with_header(it.bytes)).sum();
        let start = self.pieces_at + before + BLOCK as u64;
        Span {
            url: &self.url,
            range: start..start + piece.bytes.min(MAX_BYTES),
            total: Some(self.total()),
            is_pinned: false,
        }
    }
}
