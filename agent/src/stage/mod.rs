//! Gathers and verifies everything that a change needs, so that applying and undoing it need no network.

mod supply;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use quanty_api::{Change, Origin, Source};

pub use self::supply::Supply;
use crate::{
    engine::Report,
    host::{archive, cri::Cri, disk, program::Program},
    inspect::{Facts, StaticPod, inspect, upgrade},
    journal::{ChangeDir, Journal, checksummed},
    ota::bundle::Bundle,
    plan::{self, text},
    releases::{self, Release},
    run::images,
};

const EXPORTS_AT_ONCE: usize = 3;
const NOTES_FILE: &str = "images/notes.json";

/// What staging could not do. It stays in the change's status.
pub fn read_notes(dir: &ChangeDir) -> Result<Vec<String>> {
    Ok(disk::read_json(&dir.0.join(NOTES_FILE))?.unwrap_or_default())
}

/// What is to be staged, and who asks.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub change: &'a Change,
    pub origin: Origin,
    /// Then everything comes from it.
    pub bundle: Option<&'a Bundle>,
}

pub async fn gather(supply: &mut Supply<'_>) -> Result<()> {
    let Supply { journal, offer, dir, report, .. } = *supply;
    let change = offer.change;
    for source in change.downloads() {
        supply.fetch(source).await?;
    }
    let unusable = |source: &Source| format!("{source} cannot be used");
    let runtime = change.runtime.iter().map(|spec| (&spec.from, spec.program()));
    for (from, program) in runtime.chain(change.store.iter().map(|spec| (&spec.from, spec.program()))) {
        if let Some(source) = from {
            archive::survey_programs(&dir.download(&source.sha256), program).with_context(|| unusable(source))?;
        }
    }
    for source in change.images.iter().filter_map(|image| image.from.as_ref()) {
        archive::survey(&dir.download(&source.sha256)).with_context(|| unusable(source))?;
    }
    if change.images.is_empty() && change.runtime.is_none() && change.store.is_none() && change.kubernetes.is_none() {
        return Ok(());
    }
    let mut facts = inspect(&journal.state_dir).await?;
    if let Some(spec) = &change.kubernetes {
        if let Some(bundle) = offer.bundle {
            // With these two in place, the mirror is not asked.
            dir.save_change(change)?;
            disk::write_json(&releases::list_of(dir), &bundle.manifest.releases)?;
        }
        facts.add_named(change, dir).await?;
        // A hop that skew forbids is refused before its downloads.
        plan::plan(&facts, change)?;
        let mut releases = facts.named.releases.clone();
        for release in &mut releases {
            gather_release(&facts, release, supply).await?;
        }
        disk::write_json(&releases::list_of(dir), &releases)?;
        facts.named.releases = releases;
        // Only now can the manifests be merged, and a conflict is refused before the images are saved.
        facts.named.upgrade = upgrade::inspect(&facts, spec, dir).await?;
        plan::plan(&facts, change)?;
    }
    save_images(journal, &facts, dir, change, report).await
}

async fn gather_release(facts: &Facts, release: &mut Release, supply: &mut Supply<'_>) -> Result<()> {
    let Supply { journal, dir, .. } = *supply;
    let version = release.version.to_string();
    for (name, source) in &release.programs {
        supply.fetch(source).await?;
        let path = dir.download(&source.sha256);
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let asking: &[&str] = match &**name {
            "kubeadm" => &["version", "--output=short"],
            "kubectl" => &["version", "--client"],
            _ => &["--version"],
        };
        let said = Program::new([&[&*text(&path)], asking].concat()).run(Duration::from_secs(30)).await;
        let said = said.with_context(|| format!("{source} does not run on this node"))?;
        // Nothing on a node depends on the version of kubectl.
        ensure!(
            name == "kubectl" || said.split_whitespace().any(|word| word == version),
            "{source} is not {version}; mend the mirror"
        );
    }
    let Some(kubeadm) = release.programs.get("kubeadm").filter(|_| facts.api_server().is_some()) else { return Ok(()) };
    let call = plan::kubeadm::list_images(facts, &release.version, &dir.download(&kubeadm.sha256))?;
    let listed = crate::run::kubeadm::output(journal, &call).await?;
    release.images = listed.lines().filter(|image| plan::kubeadm::will_run(facts, image)).map(String::from).collect();
    Ok(())
}

/// Keeps a copy of each image that no container may be using, which the kubelet is free to delete meanwhile.
async fn save_images(
    journal: &Journal,
    facts: &Facts,
    dir: &ChangeDir,
    change: &Change,
    report: &Report,
) -> Result<()> {
    let mut names: Vec<&str> =
        change.images.iter().filter(|image| image.from.is_none()).map(|image| &*image.name).collect();
    names.extend(facts.named.releases.iter().flat_map(|release| &release.images).map(String::as_str));
    let current = facts.runtime()?;
    names.extend(change.runtime.as_ref().map(|_| &*current.setup.pause_image));
    let is_replaced =
        |it: &&StaticPod| change.kubernetes.is_some() || (change.store.is_some() && it.pod.metadata.name == "etcd");
    let replaced = facts.static_pods.iter().filter(is_replaced).flat_map(|it| &it.pod.spec.containers);
    names.extend(replaced.map(|container| &*container.image));
    names.retain(|name| change.archive_of(name).is_none());
    names.sort();
    names.dedup();
    let cri = Cri::new(&current.runtime.socket);
    let changes = journal.list_current_dirs()?;
    let save = async |name: &str| {
        if cri.image(name).await?.is_none() {
            report.progress(format!("pulling {name}"));
            cri.pull(name, None)
                .await
                .with_context(|| format!("{name} is not on this node; name an archive of it in [[image]]"))?;
        }
        let path = dir.image(name);
        disk::make_dir(disk::parent(&path))?;
        // The hop before has saved what this one replaces, and a release's tags never move.
        let is_releases = change.kubernetes.is_some() && !change.images.iter().any(|image| *image.name == *name);
        let earlier = changes.iter().filter(|_| is_releases).map(|earlier| earlier.image(name));
        let mut intact = earlier.filter(|copy| copy.exists() && dir.verify_image(copy).is_ok());
        if !intact.any(|copy| std::fs::hard_link(copy, &path).is_ok())
            && let Err(error) = images::export(&current.runtime, name, &path).await
        {
            disk::remove(&path)?;
            return Ok(Some(format!(
                "no copy of {name} was saved, so it is pulled again if the node loses it: {error:#}"
            )));
        }
        disk::sync(&path)?;
        checksummed::write(&path.with_added_extension("sha256"), &disk::checksum(&path)?)?;
        report.progress(format!("saved {name}"));
        anyhow::Ok(None)
    };
    let notes: Vec<Option<String>> =
        stream::iter(names).map(save).buffer_unordered(EXPORTS_AT_ONCE).try_collect().await?;
    let notes: Vec<String> = notes.into_iter().flatten().collect();
    if notes.is_empty() { Ok(()) } else { disk::write_json(&dir.0.join(NOTES_FILE), &notes) }
}
