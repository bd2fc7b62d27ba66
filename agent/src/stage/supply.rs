//! Gets each download in the cheapest way: from the node itself, as a delta, or whole.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use procfs::Current;
use quanty_api::Source;

use super::Offer;
use crate::{
    engine::Report,
    error::Refusal,
    host::{
        POLL, disk,
        download::{self, Link, Span},
        program,
    },
    journal::{ChangeDir, Journal},
    ota::piece,
    settings::{self, Settings},
};

pub struct Supply<'a> {
    pub(super) journal: &'a Journal,
    pub(super) offer: Offer<'a>,
    pub(super) dir: &'a ChangeDir,
    pub(super) report: &'a Report,
    source: settings::Source,
    /// Outlasts a failure and a reboot, so that the next try goes on from there.
    incoming: PathBuf,
    /// Both are set at the first download. The second has files on the node, by checksum.
    turn: Option<File>,
    stock: BTreeMap<String, PathBuf>,
}

impl<'a> Supply<'a> {
    pub fn new(journal: &'a Journal, offer: Offer<'a>, dir: &'a ChangeDir, report: &'a Report) -> Result<Self> {
        let incoming = journal.state_dir.join(format!("incoming-{}", offer.origin));
        let source = Settings::of_node()?.source;
        Ok(Self { journal, offer, dir, report, source, incoming, turn: None, stock: BTreeMap::new() })
    }

    /// Each origin downloads one change at a time, so a slow channel never holds up a person.
    async fn take_turn(&mut self) -> Result<()> {
        let turn = self.journal.lock_file(&format!("incoming-{}", self.offer.origin))?;
        while let Err(fs::TryLockError::WouldBlock) = turn.try_lock() {
            self.report.now_and_then(|| "waiting for another download".into());
            tokio::time::sleep(POLL).await;
        }
        self.turn = Some(turn);
        let packed = self.offer.bundle.iter().flat_map(|bundle| &bundle.manifest.files);
        let pieces = packed.flat_map(|file| file.pieces.iter().map(|piece| &piece.sha256).chain([&file.sha256]));
        let wanted: Vec<_> = pieces.chain(self.offer.change.downloads().map(|it| &it.sha256)).collect();
        let is_wanted =
            |path: &PathBuf| wanted.iter().any(|sha256| path.file_stem().is_some_and(|it| *it == ***sha256));
        // A mirror names a release's programs only later.
        if self.offer.bundle.is_some() || self.offer.change.kubernetes.is_none() {
            disk::list(&self.incoming)?.iter().filter(|it| !is_wanted(it)).try_for_each(|it| disk::remove(it))?;
        }
        disk::make_dir(&self.incoming)
    }

    fn take_stock(&mut self) -> Result<()> {
        for change in self.journal.list_current_dirs()? {
            let named = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), path));
            self.stock.extend(disk::list(&change.0.join("downloads"))?.into_iter().filter_map(named));
        }
        let change = self.offer.change;
        let targets = change.files.iter().filter(|file| file.from.is_some()).map(|file| PathBuf::from(&*file.path));
        let names = change.kubernetes.iter().flat_map(|_| ["kubelet", "kubeadm", "kubectl", "k3s", "rke2"]);
        for path in targets.chain(names.filter_map(program::find)).filter(|path| path.is_file()) {
            self.stock.extend(disk::checksum(&path)?.map(|sha256| (sha256, path)));
        }
        Ok(())
    }

    pub async fn fetch(&mut self, source: &Source) -> Result<()> {
        let to = self.dir.download(&source.sha256);
        if to.exists() {
            return Ok(());
        }
        if self.turn.is_none() {
            self.take_turn().await?;
            self.take_stock()?;
        }
        let whole = self.incoming.join(&source.sha256);
        let is_whole = |path: &Path| disk::checksum(path).is_ok_and(|it| it.as_deref() == Some(&*source.sha256));
        if let Some(had) = self.stock.get(&*source.sha256).filter(|had| is_whole(had)) {
            self.report.progress(format!("this node has {source} already"));
            disk::remove(&whole)?;
            // A link to a file that is in use would change with it.
            let is_own = had.starts_with(&self.journal.state_dir);
            let placed = if is_own { fs::hard_link(had, &whole) } else { fs::copy(had, &whole).map(drop) };
            placed.with_context(|| format!("cannot write {}", whole.display()))?;
        }
        // Also a copy from the node, whose original may have changed meanwhile.
        if !is_whole(&whole) {
            self.download(source, &whole).await?;
        }
        disk::sync(&whole)?;
        disk::make_dir(disk::parent(&to))?;
        fs::hard_link(&whole, &to).with_context(|| format!("cannot write {}", to.display()))?;
        disk::sync(disk::parent(&to))
    }

    async fn download(&self, source: &Source, to: &Path) -> Result<()> {
        let link = Link(&self.source);
        let progress = |bytes: u64| self.report.now_and_then(|| format!("{} MiB so far", bytes >> 20));
        let Some(bundle) = self.offer.bundle else {
            self.report.progress(format!("fetching {source}"));
            let is_pinned = self.offer.change.downloads().any(|download| download.sha256 == source.sha256);
            let span = Span { url: &source.url, range: 0..u64::MAX, total: None, is_pinned };
            return link.fetch(&span, &source.sha256, to, progress).await;
        };
        let lacking =
            || Refusal::Invalid(format!("the bundle lacks {source}; for a release, name it in kubernetes.via"));
        let packed = bundle.manifest.files.iter().find(|it| it.sha256 == source.sha256).ok_or_else(lacking)?;
        // A delta is applied in memory.
        let has_memory = procfs::Meminfo::current()?.mem_available.is_some_and(|free| free / 4 > packed.bytes);
        let base = |sha256: &str| {
            let is_intact = |path: &&PathBuf| disk::checksum(path).is_ok_and(|it| it.as_deref() == Some(sha256));
            self.stock.get(sha256).filter(|_| has_memory).filter(is_intact)
        };
        let usable = packed.pieces.iter().filter_map(|piece| match &piece.base {
            Some(sha256) => Some((piece, Some(base(sha256)?))),
            None => Some((piece, None)),
        });
        let (piece, base) = usable.min_by_key(|(piece, _)| piece.bytes).ok_or_else(lacking)?;
        let form = if base.is_some() { "a delta" } else { "whole" };
        self.report.progress(format!("fetching {}, {form}: {} bytes", packed.label, piece.bytes));
        let compressed = self.incoming.join(format!("{}.zst", piece.sha256));
        let missing = piece.bytes.saturating_sub(compressed.metadata().map_or(0, |it| it.len()));
        download::admit(packed.bytes, download::room_at(to)?.saturating_sub(missing))
            .with_context(|| format!("cannot unpack {} into {}", packed.label, self.incoming.display()))?;
        link.fetch(&bundle.span(piece), &piece.sha256, &compressed, progress).await?;
        let expanded = piece::expand(&compressed, base.map(PathBuf::as_path), packed, to);
        disk::remove(&compressed)?;
        expanded
    }

    pub fn finish(self) -> Result<()> {
        self.turn.as_ref().map_or(Ok(()), |_| disk::remove(&self.incoming))
    }
}
