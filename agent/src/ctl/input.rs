//! What a FILE argument may be: a Change, or a bundle at a path or a URL.

use std::{io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use quanty_api::{Change, MAX_CHANGE_BYTES, Name};
use reqwest::Url;

use crate::ota::{
    bundle::{Bundle, is_bundle},
    pack::url_of,
};

pub enum Input {
    Change(Name, Vec<u8>),
    Bundle(Url),
}

impl Input {
    pub async fn change(self) -> Result<Vec<u8>> {
        match self {
            Self::Change(_, text) => Ok(text),
            Self::Bundle(url) => Ok(serde_json::to_vec(&Bundle::fetch(&url).await?.manifest.change)?),
        }
    }
}

fn read_start(file: &Path) -> Result<Vec<u8>> {
    let (path, mut bytes) = (if file == Path::new("-") { Path::new("/dev/stdin") } else { file }, Vec::new());
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_CHANGE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", file.display())).map(|_| bytes)
}

fn parse(file: &Path, bytes: &[u8]) -> Result<Change> {
    Change::parse(bytes).map_err(|why| anyhow!("{}: {why}", file.display()))
}

pub fn read_change(file: &Path) -> Result<Change> {
    parse(file, &read_start(file)?)
}

pub fn read(file: &Path) -> Result<Input> {
    if let Some(url) = file.to_str().filter(|text| text.contains("://")) {
        return Ok(Input::Bundle(url.parse().context("that is not a URL")?));
    }
    let bytes = read_start(file)?;
    if is_bundle(&bytes) {
        ensure!(file.is_file(), "a bundle cannot come through a pipe; give its path or its URL");
        return Ok(Input::Bundle(url_of(&file.canonicalize()?)?));
    }
    Ok(Input::Change(parse(file, &bytes)?.name, bytes))
}
