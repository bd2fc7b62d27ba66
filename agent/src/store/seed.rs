//! Gives the new store its first data, and starts it.

use std::{io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, bail};

use super::{
    Mover, SEEDED, Stacked, UNIT_LIMIT,
    party::{CALLED_OFF, Call},
};
use crate::host::{
    Look, disk,
    etcd::{self, Etcd},
    pace::PacedFile,
    process,
    program::Program,
    sockets,
    vigil::Vigil,
    wait_for,
};

/// Its executable will run as root, so a matching command line is not enough: it must also hold the client port.
fn find_etcd_process(stacked: &Stacked) -> Result<u32> {
    for pid in process::running(&stacked.command)? {
        if sockets::is_listening(pid, stacked.port)? {
            return Ok(pid);
        }
    }
    bail!(
        "no static pod runs the command of {} and listens on port {}; see `pgrep -af etcd`",
        stacked.manifest.display(),
        stacked.port
    )
}

impl Mover<'_> {
    /// A store that this node does not run has given it no certificate to serve with.
    pub(super) async fn make_certificates(&self) -> Result<()> {
        let credentials = self.swap.new.endpoint.credentials.as_ref().context("the new store has no certificates")?;
        let directory = disk::parent(&credentials.certificate).to_string_lossy();
        let version = Program::new(["kubeadm", "version", "--output=short"]).run(UNIT_LIMIT).await?;
        for certificate in ["etcd-ca", "etcd-server", "apiserver-etcd-client"] {
            // Without a version, kubeadm would ask the internet for one.
            let phase = [
                "kubeadm",
                "init",
                "phase",
                "certs",
                certificate,
                "--cert-dir",
                &directory,
                "--kubernetes-version",
                version.trim(),
            ];
            Program::new(phase).run(UNIT_LIMIT).await?;
        }
        disk::sync_file_system(Path::new(&*directory))
    }

    /// Makes sure, while nothing is at stake, that the old store can be fenced and later run as the standby.
    pub(super) fn study_old_store(&self) -> Result<()> {
        let Some(stacked) = &self.swap.stacked else { return Ok(()) };
        let pid = find_etcd_process(stacked)?;
        let program = self.swap.new.standby_program();
        disk::remove(&program)?;
        disk::make_dir(disk::parent(&program))?;
        std::fs::copy(format!("/proc/{pid}/exe"), &program)
            .with_context(|| format!("cannot write {}", program.display()))?;
        disk::sync_file_system(&program)
    }

    /// Never trusts what an earlier try left.
    pub(super) async fn seed(&self, old: &Etcd) -> Result<Etcd> {
        let (swap, new) = (self.swap, &self.swap.new);
        self.systemd.end(&new.unit).await?;
        disk::remove(&new.data_dir)?;
        // It goes into the old store wherever a copy would otherwise lack it, or remove it.
        let seal = || vec![etcd::put(swap.seal_key(), "", 0)];
        if swap.stacked.is_some() || new.seed.is_some() {
            old.write(seal()).await?;
        }
        self.report.stage("seeding the new store");
        // etcdutl makes it itself.
        if !new.is_etcd || new.seed.is_none() {
            disk::make_private_dir(&new.data_dir)?;
        }
        if let Some(command) = &new.seed {
            self.fill(&new.data_dir, command, old).await?;
            return self.start_new("").await;
        }
        let mut store = self.start_new("").await?;
        if new.is_etcd {
            let member = ["quanty", &format!("https://127.0.0.1:{}", new.port + 1)];
            self.bump(&store, &new.unit, &new.data_dir, member, old.revision().await?).await?;
            store = self.start_new("").await?;
        }
        store.write(seal()).await?;
        Ok(store)
    }

    /// Runs a command that writes a data directory, and may need a `{snapshot}` of a store.
    async fn fill(&self, data_dir: &Path, command: &[String], from: &Etcd) -> Result<()> {
        let (new, scratch) = (&self.swap.new, self.journal.scratch()?);
        let path = scratch.path().join("snapshot.db");
        if command.iter().any(|word| word.contains("{snapshot}")) {
            let (mut file, mut copied) = (PacedFile::create(&path)?, 0);
            let save = |bytes: &[u8], remaining: u64| {
                copied += bytes.len() as u64;
                self.report
                    .now_and_then(|| format!("snapshot: {} of {} MiB", copied >> 20, (copied + remaining) >> 20));
                file.write_all(bytes).with_context(|| format!("cannot write {}", path.display()))
            };
            from.snapshot(save).await?;
            self.report.progress(format!("restoring a snapshot of {} MiB", copied >> 20));
        }
        let words = command.iter().map(|word| word.replace("{snapshot}", &path.to_string_lossy()));
        Program::new(words).env("PATH", &new.search_path).filling(data_dir).run(self.swap.timeout).await.map(drop)
    }

    /// Raises a lone etcd's revision in one go, by restoring it from its own snapshot. Leaves it stopped.
    pub(super) async fn bump(
        &self,
        store: &Etcd,
        unit: &str,
        data_dir: &Path,
        [name, peer_url]: [&str; 2],
        by: i64,
    ) -> Result<()> {
        let fresh = data_dir.with_added_extension("partial");
        disk::remove(&fresh)?;
        let restore = ["etcdutl", "snapshot", "restore", "{snapshot}", "--mark-compacted"].map(String::from);
        let options = [
            format!("--bump-revision={by}"),
            format!("--data-dir={}", fresh.display()),
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
        ];
        self.fill(&fresh, &[&restore[..], &options].concat(), store).await?;
        disk::sync_file_system(&fresh)?;
        self.systemd.end(unit).await?;
        disk::exchange(&fresh, data_dir)?;
        disk::remove(&fresh)
    }

    /// `environment` is for this first start only.
    async fn start_new(&self, environment: &str) -> Result<Etcd> {
        let new = &self.swap.new;
        disk::write(&new.seeding(), environment.as_bytes(), 0o600)?;
        self.systemd.start(&new.unit, UNIT_LIMIT).await?;
        let store = Etcd::new(&new.endpoint)?;
        Vigil::over(self.systemd, &new.unit)
            .await?
            .await_answer(self.swap.timeout, async || store.size().await)
            .await?;
        disk::sync_file_system(&new.data_dir)?;
        if !new.is_etcd {
            disk::write(&new.data_dir.join(SEEDED), b"", 0o600)?;
        }
        disk::remove(&new.seeding())?;
        Ok(store)
    }

    /// Joins the coordinator's store, which sends the data. As a learner at first, so that it never loses its quorum.
    pub(super) async fn join(&self, call: &Call) -> Result<Etcd> {
        let (party, new) = (&self.swap.party, &self.swap.new);
        let member = |index: usize| party.members.get(index).context("the party has no such member");
        let (me, first) = (member(party.me)?, Etcd::new(&member(party.round.coordinator)?.at(&new.endpoint))?);
        let peer_url = format!("https://{}:{}", me.host, new.port + 1);
        self.report.stage("joining the new store");
        let added = self.insist(call, async || first.add_learner(&peer_url).await).await?;
        let id =
            added.iter().find(|it| it.peer_urls.contains(&peer_url)).context("the store has not added this node")?.id;
        let entry = |it: &etcd::proto::Member| {
            let name = party
                .members
                .iter()
                .find(|known| it.peer_urls.iter().any(|url| url.contains(&format!("//{}:", known.host))));
            Some(format!("{}={}", name?.name, it.peer_urls.first()?))
        };
        let cluster: Vec<String> = added.iter().filter_map(entry).collect();
        let store = self
            .start_new(&format!("ETCD_INITIAL_CLUSTER={}\nETCD_INITIAL_CLUSTER_STATE=existing\n", cluster.join(",")))
            .await?;
        self.insist(call, async || first.promote(id).await).await?;
        Ok(store)
    }

    /// Repeats something that depends on other members, for as long as they keep the call open.
    pub(super) async fn insist<T>(&self, call: &Call, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let look = async || match attempt().await {
            Ok(value) => Ok(Look::Done(value)),
            Err(_) if call.is_open().await.is_ok_and(|open| !open) => bail!(CALLED_OFF),
            Err(error) => {
                tokio::time::sleep(Duration::from_millis(100)).await;
                Ok(Look::Waiting(format!("{error:#}")))
            }
        };
        wait_for(self.swap.timeout, look).await
    }
}
