//! Steps that move images, through an archive, with the commands of each runtime's kind.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use quanty_api::Sha256;

use super::Host;
use crate::{
    engine::Report,
    error::{ProgramFailed, output_of},
    host::{Look, archive, cri::Cri, disk, program::Program, registry, wait_for},
    journal::{Journal, checksummed},
    runtimes::Runtime,
};

const COMMAND_LIMIT: Duration = Duration::from_secs(3600);
/// A runtime learns of an import a moment after the command has ended.
const APPEAR_LIMIT: Duration = Duration::from_secs(3);
/// One can be exported while another is unpacked.
const AT_ONCE: usize = 2;

async fn run(runtime: &Runtime, command: &[String], image: &str, archive: &Path, layout: &Path) -> Result<()> {
    let (archive, layout) = (archive.to_string_lossy(), layout.to_string_lossy());
    let words = command
        .iter()
        .map(|word| word.replace("{archive}", &archive).replace("{layout}", &layout).replace("{image}", image));
    Program::new(words).env("PATH", runtime.search_path()).run(COMMAND_LIMIT).await.map(drop)
}

pub async fn export(runtime: &Runtime, image: &str, archive: &Path) -> Result<()> {
    let command = runtime.export.as_ref().with_context(|| format!("{runtime} has no way to export an image"))?;
    run(runtime, command, image, archive, archive).await.with_context(|| format!("cannot export it from {runtime}"))
}

async fn import(journal: &Journal, runtime: &Runtime, image: &str, archive: &Path) -> Result<()> {
    let command = runtime.import.as_ref().with_context(|| format!("{runtime} has no way to import an image"))?;
    let layout = journal.scratch()?;
    if command.iter().any(|word| word.contains("{layout}")) {
        archive::unpack(archive, layout.path())?;
    }
    run(runtime, command, image, archive, layout.path())
        .await
        .with_context(|| format!("cannot import it into {runtime}"))?;
    let cri = Cri::new(&runtime.socket);
    let appeared = async || {
        let missing =
            || Look::Waiting(format!("{runtime} has no {image}; check that the archive holds it under that name"));
        Ok(cri.image(image).await?.map_or_else(missing, |_| Look::Done(())))
    };
    wait_for(APPEAR_LIMIT, appeared).await
}

/// Falls back on a registry, and gives both reasons if that fails too.
async fn or_pull(host: &Host, copied: Result<()>, cri: &Cri, image: &str) -> Result<()> {
    let Err(not_copied) = copied else { return Ok(()) };
    let login = async {
        let (kube, pods) = host.pods().await.ok()?;
        let user = pods.iter().find(|pod| !pod.spec.image_pull_secrets.is_empty() && pod.asks_for(image))?;
        registry::login_of(&kube, user, image).await
    };
    cri.pull(image, login.await).await.map_err(|not_pulled| {
        let message = format!("{image} can be neither copied ({not_copied:#}) nor pulled ({not_pulled:#})");
        ProgramFailed { message, output: output_of(&not_copied) }.into()
    })
}

/// Runtimes do not sync what they unpack, and after a power cut would start containers from empty files.
fn sync(runtime: &Runtime) -> Result<()> {
    runtime.data_dir.as_deref().filter(|dir| dir.exists()).map_or(Ok(()), disk::sync_file_system)
}

pub async fn load(host: &Host, runtime: &Runtime, image: &str, download: Option<&Sha256>) -> Result<()> {
    if let Some(sha256) = download {
        let archive = host.dir.download(sha256);
        checksummed::verify_file(&archive, Some(sha256))?;
        import(&host.journal, runtime, image, &archive).await?;
        return sync(runtime);
    }
    let (cri, saved) = (Cri::new(&runtime.socket), host.dir.image(image));
    if cri.image(image).await?.is_some() {
        return Ok(());
    }
    let copied = async {
        ensure!(saved.exists(), "no copy was saved");
        host.dir.verify_image(&saved)?;
        import(&host.journal, runtime, image, &saved).await
    };
    or_pull(host, copied.await, &cri, image).await?;
    sync(runtime)
}

/// CRI removes an image with all its names, so one that is also known otherwise stays.
pub async fn remove(runtime: &Runtime, name: &str) -> Result<()> {
    let cri = Cri::new(&runtime.socket);
    let Some(image) = cri.image(name).await? else { return Ok(()) };
    ensure!(image.repo_tags.iter().all(|tag| tag == name), "it has other names too");
    ensure!(!cri.containers().await?.iter().any(|container| image.is_used_by(container)), "a container uses it");
    cri.remove_image(name).await
}

pub async fn copy(
    host: &Host,
    from: &Runtime,
    to: &Runtime,
    also: &[String],
    except: &[String],
    report: &Report,
) -> Result<()> {
    let (source, target) = (Cri::new(&from.socket), Cri::new(&to.socket));
    source.version().await?;
    let (images, containers, present) = tokio::try_join!(source.images(), source.containers(), target.images())?;
    let (journal, mut missing) = (&host.journal, Vec::new());
    // Only newer runtimes say by which name a container asked for its image.
    let has_digests = images.iter().any(|image| image.names().any(|name| name.contains('@')));
    let pods = if has_digests { host.pods().await.map(|(_, pods)| pods).unwrap_or_default() } else { Vec::new() };
    for image in &images {
        let users: Vec<_> = containers.iter().filter(|container| image.is_used_by(container)).collect();
        let twin = present.iter().find(|other| other.bare_id() == image.bare_id());
        let names = image.names().filter(|name| twin.is_none_or(|twin| !twin.names().any(|had| had == *name)));
        for name in names.filter(|name| !except.contains(name) && (!users.is_empty() || also.contains(name))) {
            // Not every runtime keeps a digest through an archive, and that matters only to a pod that gives one.
            let by_digest = name.contains('@');
            let asked_for =
                users.iter().any(|user| user.image.as_ref().is_some_and(|it| it.user_specified_image.contains('@')));
            if !by_digest || asked_for || pods.iter().any(|pod| pod.asks_for(name)) || image.repo_tags.is_empty() {
                missing.push((name, !users.is_empty()));
            }
        }
    }

    let copy_one = async |(name, in_use): &(&String, bool)| {
        let scratch = journal.scratch()?;
        let archive = scratch.path().join("image.tar");
        let copied = async {
            export(from, name, &archive).await?;
            import(journal, to, name, &archive).await
        };
        let outcome = or_pull(host, copied.await, &target, name).await;
        match &outcome {
            Ok(()) => report.progress(format!("copied {name}")),
            Err(error) if !in_use => report.note(format!("no pod here uses it, but {error}")),
            Err(_) => return outcome,
        }
        Ok(())
    };
    let outcomes: Vec<Result<()>> = stream::iter(&missing).map(copy_one).buffer_unordered(AT_ONCE).collect().await;
    let errors: Vec<anyhow::Error> = outcomes.into_iter().filter_map(Result::err).collect();
    if let Some(first) = errors.first() {
        let message = errors.iter().map(|error| format!("{error:#}")).collect::<Vec<_>>().join("; ");
        bail!(ProgramFailed { message, output: output_of(first) });
    }
    if !missing.is_empty() {
        sync(to)?;
    }
    Ok(())
}
