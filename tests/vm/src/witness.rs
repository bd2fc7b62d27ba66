//! A client that writes and watches through the API servers, and then says what it saw.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use reqwest::Method;
use serde_json::{Value, json};

use crate::{api::Api, cluster::Cluster, eventually};

const PATH: &str = "/api/v1/namespaces/default/configmaps";
const WRITERS: usize = 4;

/// When each write was acknowledged, in order.
#[derive(Default)]
pub struct Timeline(pub Vec<Instant>);

impl std::fmt::Debug for Timeline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} writes", self.0.len())
    }
}

#[derive(Debug, Default)]
pub struct Testimony {
    /// The longest that any one API server acknowledged nothing.
    pub longest_gap: Duration,
    pub longest_gap_began: Option<Instant>,
    /// The sum of the first API server's gaps that were longer than two seconds.
    pub time_away: Duration,
    pub acknowledged: Timeline,
    /// When each write was acknowledged that is gone afterwards.
    pub lost: Vec<Instant>,
    /// Acknowledged writes that the watch never delivered.
    pub missed: usize,
    pub failed_writes: usize,
    pub first_failure: Option<String>,
    /// Resource versions that did not increase, in replies or in the watch.
    pub backwards: usize,
    pub watch_breaks: usize,
}

impl Testimony {
    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        assert!(
            !self.acknowledged.0.is_empty() && self.lost.is_empty() && self.missed == 0 && self.backwards == 0,
            "{self:?}"
        );
    }

    #[track_caller]
    pub fn assert_nothing_noticed(&self) {
        self.assert_nothing_lost();
        assert!(self.failed_writes == 0 && self.watch_breaks == 0, "{self:?}");
    }
}

#[derive(Default)]
struct Notes {
    /// By name: when, and by which API server.
    acknowledged: BTreeMap<String, (Instant, usize)>,
    seen: BTreeSet<String>,
    testimony: Testimony,
}

pub struct Witness {
    apis: Vec<Api>,
    query: String,
    notes: Arc<Mutex<Notes>>,
    stop: Arc<AtomicBool>,
    writers: Vec<JoinHandle<()>>,
}

fn version_of(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().and_then(|version| version.parse().ok()).unwrap_or(0)
}

fn names_in(list: &Value) -> impl Iterator<Item = String> {
    list["items"].as_array().into_iter().flatten().map(|item| item["metadata"]["name"].as_str().unwrap().to_owned())
}

impl Witness {
    /// Each writer waits 20 ms between writes.
    pub fn start(cluster: &Cluster) -> Self {
        Self::at_intervals(cluster, Duration::from_millis(20))
    }

    pub fn at_intervals(cluster: &Cluster, interval: Duration) -> Self {
        let servers: Vec<_> = cluster.nodes.iter().filter(|node| node.is_control_plane()).collect();
        let run = format!("{:x}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros());
        let mut witness = Self {
            apis: servers.iter().map(|node| Api::new(cluster, node)).collect(),
            query: format!("{PATH}?labelSelector=witness%3D{run}"),
            notes: Arc::default(),
            stop: Arc::default(),
            writers: Vec::new(),
        };
        let (api, query, notes) = (witness.apis[0].clone(), witness.query.clone(), Arc::downgrade(&witness.notes));
        let version = version_of(&api.get(&query).unwrap());
        thread::spawn(move || watch(&api, &query, version, &notes));
        for writer in 0..WRITERS {
            let server = writer % servers.len();
            let (api, notes, stop, run) =
                (Api::new(cluster, servers[server]), witness.notes.clone(), witness.stop.clone(), run.clone());
            witness.writers.push(thread::spawn(move || {
                let mut newest = 0;
                for serial in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let name = format!("witness-{run}-{writer}-{serial}");
                    let request = api
                        .request(Method::POST, PATH)
                        .json(&json!({ "metadata": { "name": name, "labels": { "witness": run } } }));
                    let reply = request.send().and_then(|reply| reply.json::<Value>());
                    let mut notes = notes.lock().unwrap();
                    match reply {
                        Ok(object) if object["kind"] == "ConfigMap" => {
                            notes.acknowledged.insert(name, (Instant::now(), server));
                            notes.testimony.backwards += usize::from(version_of(&object) <= newest);
                            newest = version_of(&object);
                        }
                        other => {
                            notes.testimony.failed_writes += 1;
                            notes
                                .testimony
                                .first_failure
                                .get_or_insert(format!("{:?}", other.map(|status| status["message"].clone())));
                        }
                    }
                    drop(notes);
                    thread::sleep(interval);
                }
            }));
        }
        witness.await_writes();
        witness
    }

    /// Waits until every API server has acknowledged a write from now on.
    fn await_writes(&self) {
        let since = Instant::now();
        eventually("every API server takes writes", || {
            let notes = self.notes.lock().unwrap();
            (0..self.apis.len()).all(|server| notes.acknowledged.values().any(|(at, by)| *by == server && *at > since))
        });
    }

    pub fn finish(mut self) -> Testimony {
        self.await_writes();
        self.stop.store(true, Ordering::Relaxed);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        let mut stored = BTreeSet::new();
        eventually("the writes can be listed", || {
            self.apis[0].get(&self.query).map(|list| stored.extend(names_in(&list))).is_ok()
        });
        let missed = || {
            let notes = self.notes.lock().unwrap();
            notes.acknowledged.keys().filter(|name| stored.contains(*name) && !notes.seen.contains(*name)).count()
        };
        let deadline = Instant::now() + Duration::from_secs(20);
        while missed() > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
        let missed = missed();
        let mut notes = self.notes.lock().unwrap();
        let gaps = |server: usize| {
            let times: BTreeSet<Instant> =
                notes.acknowledged.values().filter(|(_, by)| *by == server).map(|(at, _)| *at).collect();
            times
                .iter()
                .zip(times.iter().skip(1))
                .map(|(earlier, later)| (*later - *earlier, *earlier))
                .collect::<Vec<_>>()
        };
        let (longest_gap, began) = (0..self.apis.len()).flat_map(gaps).max().unwrap();
        Testimony {
            longest_gap,
            longest_gap_began: Some(began),
            time_away: gaps(0).into_iter().map(|(gap, _)| gap).filter(|gap| gap.as_secs() >= 2).sum(),
            acknowledged: Timeline(
                notes.acknowledged.values().map(|(at, _)| *at).collect::<BTreeSet<_>>().into_iter().collect(),
            ),
            lost: notes
                .acknowledged
                .iter()
                .filter(|(name, _)| !stored.contains(*name))
                .map(|(_, (at, _))| *at)
                .collect(),
            missed,
            ..std::mem::take(&mut notes.testimony)
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// Resumes where it broke off, and lists again only when it is told to, as a controller does.
fn watch(api: &Api, query: &str, mut version: u64, notes: &std::sync::Weak<Mutex<Notes>>) -> Option<()> {
    loop {
        for event in api.watch(query, &version.to_string()).into_iter().flatten() {
            let notes = notes.upgrade()?;
            if event["type"] == "ERROR" {
                if let Ok(list) = api.get(query) {
                    notes.lock().unwrap().seen.extend(names_in(&list));
                    version = version_of(&list);
                }
                break;
            }
            let mut notes = notes.lock().unwrap();
            notes.seen.insert(event["object"]["metadata"]["name"].as_str()?.to_owned());
            notes.testimony.backwards += usize::from(version_of(&event["object"]) <= version);
            version = version_of(&event["object"]);
        }
        notes.upgrade()?.lock().unwrap().testimony.watch_breaks += 1;
        thread::sleep(Duration::from_millis(200));
    }
}
