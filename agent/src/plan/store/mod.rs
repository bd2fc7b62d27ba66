//! Plans `[store]`.

mod kinds;
mod units;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use quanty_api::{Change, StoreKind, StoreSpec};
use serde_json::{Value, json};

use super::{Need, Plan, Role, Step};
use crate::{
    host::{
        disk,
        etcd::{Credentials, Endpoint},
        process::flag,
        program,
    },
    inspect::{Facts, StaticPod, store::StoreFacts},
    store::{Act, NewStore, Stacked, Swap, manifest},
};

/// More than a store is known to take.
const WRITES_A_SECOND: u64 = 20_000;

/// Where the new store goes, and what it replaces.
struct Site<'a> {
    facts: &'a Facts,
    store: &'a StoreFacts,
    spec: &'a StoreSpec,
    /// Names the units and the directories.
    id: String,
    home: PathBuf,
    data_dir: PathBuf,
    /// The old store's command line, if this node runs it.
    old_command: Option<Vec<String>>,
    /// What the new store serves with, and what its clients call it with.
    server: Credentials,
    client: Credentials,
}

impl Site<'_> {
    fn url(&self, port: u16) -> String {
        format!("https://127.0.0.1:{port}")
    }

    /// The store has three ports in a row: for clients, for peers, and for the standby's clients.
    fn standby_port(&self) -> u16 {
        self.spec.port + 2
    }
}

pub fn swap(plan: &mut Plan, facts: &Facts, change: &Change, spec: &StoreSpec) -> Result<()> {
    let api_server = facts.api_server().context("this node runs no API server; a store swap is for a control plane")?;
    let store = facts.store.as_ref().map_err(|why| anyhow::anyhow!("{why}"))?;
    let etcd = facts.static_pod("etcd").filter(|_| store.stacked_manifest.is_some());
    ensure!(
        !facts.is_managed_control_plane(),
        "a KubeadmControlPlane manages this node and its etcd, and would replace the machine; the store cannot be swapped"
    );
    refuse_what_cannot_work(store, spec, api_server)?;

    let site = site(facts, store, change, spec, etcd)?;
    ensure!(
        !site.data_dir.starts_with(&site.home),
        "an undo deletes {}; choose a store.data_dir outside it",
        site.home.display()
    );
    let recipe = kinds::recipe(&site)?;
    ensure!(
        recipe.seed.is_some()
            || spec.kind == StoreKind::Etcd
            || store.revision / WRITES_A_SECOND < spec.timeout.as_secs(),
        "the new store would need {} writes to pass the old one's revision; give it a store.seed, or a longer store.timeout",
        store.revision
    );
    let stacked = etcd.map(|etcd| stacked(&site, etcd)).transpose()?;
    let program_dir = spec.from.as_ref().map(|_| format!("{}/bin:", site.home.display())).unwrap_or_default();
    let new = NewStore {
        unit: format!("{}.service", site.id),
        endpoint: Endpoint { url: site.url(spec.port), credentials: Some(site.client.clone()) },
        port: spec.port,
        home: site.home.clone(),
        data_dir: site.data_dir.clone(),
        search_path: program_dir + program::PATH,
        is_etcd: spec.kind == StoreKind::Etcd,
        seed: recipe.seed.clone(),
    };
    let swap = Swap {
        change: change.name.to_string(),
        party: store.party.clone(),
        api_manifest: api_server.manifest.clone(),
        prefix: store.prefix.clone(),
        old: store.endpoint.clone(),
        old_servers: store.servers.clone(),
        live: stacked.is_some() && new.seed.is_some(),
        follower_unit: format!("{}-follower.service", site.id),
        has_etcdutl: new.is_etcd || facts.programs.contains_key("etcdutl"),
        kubeadm: kubeadm_sections(store, stacked.as_ref(), &new.endpoint),
        timeout: spec.timeout,
        stacked,
        new,
    };
    needs(plan, &site, &swap, &recipe);
    steps(plan, &site, &swap, &recipe, etcd)?;
    describe(plan, &swap);
    plan.store = Some(swap);
    Ok(())
}

fn refuse_what_cannot_work(store: &StoreFacts, spec: &StoreSpec, api_server: &StaticPod) -> Result<()> {
    ensure!(
        flag(&api_server.command_line(), "etcd-servers-overrides").is_none(),
        "the API server keeps some resources in another store, with --etcd-servers-overrides; quanty moves only one"
    );
    let edited = manifest::with_store(&store.api_manifest, &Endpoint { url: "edited".into(), credentials: None });
    ensure!(
        store.stacked_manifest.is_some() || edited.contains("- --etcd-servers=edited\n"),
        "{} must have --etcd-servers=… on a line of its own",
        api_server.manifest.display()
    );
    ensure!(!store.has_alarm, "the store has raised an alarm; see `etcdctl alarm list`, mend its cause, and disarm it");
    ensure!(
        store.absent_members.is_empty(),
        "all control planes must take part, but {}",
        store.absent_members.join(", and ")
    );
    ensure!(
        store.api_servers <= store.party.members.len().max(1),
        "{} API servers use this store, and quanty can move together only those that each run a member of it",
        store.api_servers
    );
    ensure!(
        store.party.is_alone() || spec.kind == StoreKind::Etcd,
        "with several control planes, the new store must be of kind \"etcd\""
    );
    ensure!(
        !store.party.members.iter().any(|it| it.host.contains(':')),
        "quanty cannot take over the port of a store on IPv6"
    );
    Ok(())
}

fn site<'a>(
    facts: &'a Facts,
    store: &'a StoreFacts,
    change: &Change,
    spec: &'a StoreSpec,
    etcd: Option<&StaticPod>,
) -> Result<Site<'a>> {
    let id = format!("quanty-store-{}", change.name);
    let old_command = etcd.map(StaticPod::command_line);
    let (server, client) = match &old_command {
        Some(command) => {
            let file =
                |name| flag(command, name).map(PathBuf::from).with_context(|| format!("the old etcd has no --{name}"));
            let server = Credentials {
                authority: file("trusted-ca-file")?,
                certificate: file("cert-file")?,
                key: file("key-file")?,
            };
            (server, store.endpoint.credentials.clone().context("the API server has no certificate for its store")?)
        }
        None => {
            // kubeadm mounts this directory into the API server.
            let dir = Path::new("/etc/kubernetes/pki").join(&id);
            let pair = |name: &str| Credentials {
                authority: dir.join("etcd/ca.crt"),
                certificate: dir.join(format!("{name}.crt")),
                key: dir.join(format!("{name}.key")),
            };
            (pair("etcd/server"), pair("apiserver-etcd-client"))
        }
    };
    let old_data = old_command.as_deref().and_then(|command| flag(command, "data-dir"));
    let beside_old = old_data.map_or(Path::new("/var/lib"), |dir| disk::parent(Path::new(dir))).join(&id);
    let data_dir = spec.data_dir.as_ref().map_or(beside_old, |dir| PathBuf::from(&**dir));
    Ok(Site {
        facts,
        store,
        spec,
        home: facts.install_dir.join(format!("store-{}", change.name)),
        id,
        data_dir,
        old_command,
        server,
        client,
    })
}

fn stacked(site: &Site, etcd: &StaticPod) -> Result<Stacked> {
    let (command, manifest) = (etcd.command_line(), etcd.manifest.clone());
    let data_dir = flag(&command, "data-dir").unwrap_or_default();
    let is_mounted_as_is = etcd.pod.spec.volumes.iter().any(|volume| volume["hostPath"]["path"] == data_dir);
    ensure!(is_mounted_as_is, "{} must mount its --data-dir from the same path on the host", manifest.display());
    // kubeadm has one path for all control planes, so the name comes from what they agreed on.
    let standby_dir = disk::parent(Path::new(data_dir)).join(format!("etcd-{:08x}", site.store.party.round.id));
    if let Some(variable) =
        etcd.pod.spec.containers.iter().flat_map(|it| &it.env).find(|it| it.name.starts_with("ETCD_"))
    {
        bail!("{} sets {}, and only flags carry over to the new store; make it one", manifest.display(), variable.name);
    }
    ensure!(flag(&command, "wal-dir").is_none(), "the standby cannot be made from an etcd that has a --wal-dir");
    ensure!(!site.data_dir.starts_with(data_dir), "a commit deletes {data_dir}; choose a store.data_dir outside it");
    let text = site.store.stacked_manifest.as_deref().unwrap_or_default();
    let manifest_after_undo = manifest::with_data_dir(text, data_dir, &standby_dir.to_string_lossy());
    let manifest_after_undo = match flag(&command, "max-txn-ops") {
        Some(_) => manifest_after_undo,
        None => manifest::with_flag(&manifest_after_undo, kinds::MAX_TXN_OPS),
    };
    let moved = manifest_after_undo.matches(&*standby_dir.to_string_lossy()).count();
    ensure!(
        moved == 3,
        "{} must have its data directory on a line each for the flag, the mount and the volume",
        manifest.display()
    );
    Ok(Stacked {
        port: site
            .store
            .servers
            .rsplit(':')
            .next()
            .and_then(|port| port.parse().ok())
            .context("--etcd-servers has no port")?,
        data_dir: data_dir.into(),
        standby_unit: format!("{}-standby.service", site.id),
        standby: Endpoint { url: site.url(site.standby_port()), ..site.store.endpoint.clone() },
        socket_unit: format!("{}-proxy.socket", site.id),
        proxy_unit: format!("{}-proxy.service", site.id),
        manifest,
        command,
        standby_dir,
        manifest_after_undo,
    })
}

fn kubeadm_sections(store: &StoreFacts, stacked: Option<&Stacked>, new: &Endpoint) -> [Value; 2] {
    let called = if stacked.is_some() { &store.endpoint } else { new };
    let files = called.credentials.as_ref();
    let external = json!({ "external": {
        "endpoints": [called.url],
        "caFile": files.map(|it| &it.authority),
        "certFile": files.map(|it| &it.certificate),
        "keyFile": files.map(|it| &it.key),
    } });
    let mut after_undo = store.kubeadm_etcd.clone();
    if let Some((stacked, local)) = stacked.zip(after_undo.get_mut("local").and_then(Value::as_object_mut)) {
        local.insert("dataDir".into(), json!(stacked.standby_dir));
    }
    [external, after_undo]
}

fn needs(plan: &mut Plan, site: &Site, swap: &Swap, recipe: &kinds::Recipe) {
    let bytes = site.store.bytes + (256 << 20);
    plan.needs.extend(recipe.needs.iter().cloned().map(Need::Program));
    plan.needs.extend([Need::Absent(site.home.clone()), Need::Absent(site.data_dir.clone())]);
    plan.needs.extend([
        Need::Space(site.data_dir.clone(), bytes),
        Need::Space(site.facts.state_dir.clone(), site.store.bytes),
    ]);
    plan.needs.extend((site.spec.port..=site.standby_port()).map(Need::Port));
    match &swap.stacked {
        Some(stacked) => {
            plan.needs
                .extend([Need::Program("iptables-restore".into()), Need::Space(stacked.standby_dir.clone(), bytes)]);
        }
        None => {
            plan.needs.extend([Need::Program("kubeadm".into()), Need::Absent(disk::parent(&site.client.key).into())])
        }
    }
}

fn steps(plan: &mut Plan, site: &Site, swap: &Swap, recipe: &kinds::Recipe, etcd: Option<&StaticPod>) -> Result<()> {
    use Role::*;
    let units = units::all(site, swap, recipe)?;
    let begun = plan.mark();
    for file in &units {
        plan.write(file.path.clone(), file.content.clone(), 0o644);
    }
    if let Some(source) = &site.spec.from {
        let program = site.spec.program().to_owned();
        plan.then(Step::InstallPrograms { download: source.sha256.clone(), program, into: site.home.clone() });
    }
    if swap.stacked.is_none() {
        plan.then(Step::Store { act: Act::MakeCertificates });
    }
    plan.then(Step::ReloadUnits);
    let moved = plan.then(Step::Store { act: Act::Move });
    plan.point_of_no_return = Some(moved);
    let has_moved = plan.mark();
    for act in [Act::StartStandby, Act::Prove, Act::TellKubeadm] {
        plan.then(Step::Store { act });
    }

    plan.undo(begun, Prerequisite, Step::Store { act: Act::Settle });
    if let Some((etcd, current)) =
        etcd.and_then(|it| it.pod.spec.containers.first()).zip(site.facts.runtime.as_ref().ok())
    {
        plan.undo(
            has_moved,
            Optional,
            Step::LoadImage { runtime: current.runtime.clone(), image: etcd.image.clone(), download: None },
        );
    }
    plan.undo(moved, Prerequisite, Step::Store { act: Act::Return });
    plan.undo(moved, Required, Step::Store { act: Act::Prove });
    plan.undo(moved, Required, Step::Store { act: Act::TellKubeadm });

    let way_back = [Some(&swap.follower_unit), swap.stacked.as_ref().map(|it| &it.standby_unit)];
    let end_way_back = way_back.into_iter().flatten().map(|unit| Step::EndUnit { unit: unit.clone() });
    for step in
        end_way_back.clone().chain([Step::EndUnit { unit: swap.new.unit.clone() }, Step::Store { act: Act::Retire }])
    {
        plan.undo(begun, Cleanup, step);
    }
    let certificates = swap.stacked.is_none().then(|| disk::parent(&site.client.key).to_owned());
    for path in certificates.into_iter().chain([site.home.clone()]) {
        plan.undo(begun, Cleanup, Step::Remove { path });
    }
    for file in units.iter().rev() {
        plan.undo(begun, Cleanup, Step::RestoreFile { path: file.path.clone() });
    }
    plan.undo(begun, Cleanup, Step::ReloadUnits);

    let old_data = swap
        .stacked
        .iter()
        .flat_map(|it| [it.standby_dir.clone(), it.data_dir.clone(), disk::parent(&swap.new.standby_program()).into()]);
    let files = units.iter().filter(|file| file.until_commit).map(|file| file.path.clone());
    plan.commit = end_way_back
        .chain(files.chain(old_data).map(|path| Step::Remove { path }))
        .chain([Step::ReloadUnits])
        .collect();
    Ok(())
}

fn describe(plan: &mut Plan, swap: &Swap) {
    plan.interrupts.push(match swap.live {
        true => "live path: the API server keeps running, and its clients wait for a fraction of a second".into(),
        false => {
            "restart path: the API server stops for the last of the copy, and its clients list everything again".into()
        }
    });
    if !swap.party.is_alone() {
        let others: Vec<&str> = swap.party.others().map(|(_, member)| &*member.name).collect();
        plan.interrupts.push(format!("{} take part, at the same moment", others.join(" and ")));
    }
    if !swap.live {
        plan.irreversible.push("objects get new, higher resourceVersions".into());
    }
    plan.notes
        .push("kubeadm treats the store as external, and so neither upgrades it nor renews its certificates".into());
    match &swap.stacked {
        Some(stacked) => {
            let (old, standby) = (stacked.data_dir.display(), stacked.standby_dir.display());
            plan.notes.push("the store has no plain-HTTP metrics port; its client port serves /metrics".into());
            plan.irreversible
                .push(format!("after an undo, etcd runs on a copy of its data; {old} is never written again"));
            plan.commit_deletes =
                vec![format!("the old store's data in {old}"), format!("the standby's data in {standby}")];
            plan.commit_deletes_data = true;
        }
        None => {
            plan.notes.push(format!("the old store at {} is the standby, and gets a copy of each write", swap.old.url))
        }
    }
}
