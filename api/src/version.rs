//! Kubernetes versions, and the hops between them.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Such as 1.34.3 or v1.34.3+k3s1.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub struct Version(semver::Version);

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().trim_start_matches(['v', 'V']).parse::<semver::Version>();
        let version = parsed.ok().filter(|it| it.major == 1 && it.minor < 1000);
        version.map(Self).ok_or_else(|| format!("{text:?} is not a version with its patch release, such as 1.34.3"))
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl Version {
    pub fn minor(&self) -> u64 {
        self.0.minor
    }

    pub fn patch(&self) -> u64 {
        self.0.patch
    }

    /// Two builds of one release that differ in a word, such as +fips and +base, are each above the other.
    pub fn is_above(&self, other: &Self) -> bool {
        let is_word = |part: &str| part.parse::<u64>().is_err() && !part.is_empty();
        let difference = self.0.build.split('.').zip(other.0.build.split('.')).find(|(ours, theirs)| ours != theirs);
        let is_unordered = difference.is_some_and(|(ours, theirs)| is_word(ours) && is_word(theirs));
        self > other || (self.0.cmp_precedence(&other.0).is_eq() && is_unordered)
    }

    /// The newest minor of an API server that a kubelet of this version may use.
    fn newest_api_server(&self) -> u64 {
        self.minor() + if self.minor() < 25 { 2 } else { 3 }
    }

    /// Kubernetes' skew policy, for a kubelet of this version.
    pub fn may_use(&self, api_server: &Self) -> bool {
        (self.minor()..=self.newest_api_server()).contains(&api_server.minor())
    }
}

/// The versions to go through, in order. Workers take a hop once the control plane has reached it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hops {
    pub control_plane: Vec<Version>,
    pub workers: Vec<Version>,
}

/// Control planes take every minor, each in its newest `available` release. Workers, of which `workers` is the oldest,
/// take the fewest hops that skew allows.
pub fn plan_hops(
    control_plane: &Version,
    workers: Option<&Version>,
    target: &Version,
    available: &[Version],
) -> Result<Hops, String> {
    if let Some(ahead) = [control_plane].into_iter().chain(workers).find(|it| *it != target && !target.is_above(it)) {
        return Err(format!("{target} is below {ahead}; only a rollback goes down"));
    }
    let newest_of = |minor: u64| {
        let newest = available.iter().filter(|it| it.minor() == minor).max().cloned();
        newest.ok_or_else(|| format!("a control plane cannot skip 1.{minor}, and no release of it is known"))
    };
    let between = (control_plane.minor() + 1..target.minor()).map(newest_of);
    let last = (control_plane != target).then(|| Ok(target.clone()));
    let mut hops = Hops { control_plane: between.chain(last).collect::<Result<_, _>>()?, workers: Vec::new() };

    let Some(mut reached) = workers else { return Ok(hops) };
    if !reached.may_use(control_plane) {
        return Err(format!("a kubelet at {reached} is already out of skew with a control plane at {control_plane}"));
    }
    while reached != target {
        let mut stops = [control_plane].into_iter().chain(&hops.control_plane);
        reached = stops.rfind(|it| reached.may_use(it)).unwrap_or(target);
        hops.workers.push(reached.clone());
    }
    Ok(hops)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn versions(text: &str) -> Vec<Version> {
        text.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    /// The first of Cluster API's rules that a plan breaks. R1 holds by type, and R9 by R7 and R8 for these inputs.
    fn broken_rule(from: &Version, workers: Option<&Version>, target: &Version, hops: &Hops) -> Option<u8> {
        fn each(first: &Version, steps: &[Version], holds: impl Fn(&Version, &Version) -> bool) -> bool {
            [first].into_iter().chain(steps).zip(steps).all(|(before, step)| holds(before, step))
        }
        let (steps, oldest) = (&hops.control_plane, workers.unwrap_or(target));
        let rules = [
            (2, from != target || steps.is_empty()),
            (3, each(from, steps, |before, step| step.is_above(before))),
            (4, each(from, steps, |before, step| step.minor() <= before.minor() + 1)),
            (5, steps.last().unwrap_or(from) == target),
            (6, oldest != target || hops.workers.is_empty()),
            (7, steps.is_empty() || hops.workers.iter().all(|it| it == from || steps.contains(it))),
            (8, each(oldest, &hops.workers, |before, step| step.is_above(before))),
            (10, each(oldest, &hops.workers, |before, step| step.minor() <= before.minor() + 3)),
            (11, hops.workers.last().unwrap_or(oldest) == target),
        ];
        rules.into_iter().find(|(_, holds)| !holds).map(|(rule, _)| rule)
    }

    #[test]
    fn cluster_apis_cases_get_its_plans() {
        let available = versions("1.28.7 1.29.9 1.30.5 1.31.8 1.32.1 1.32.6 1.33.4 1.34.9");
        for (from, workers, target, control_plane_hops, worker_hops) in [
            ("1.32.6", "1.32.6", "1.32.9", "1.32.9", "1.32.9"),
            ("1.31.8", "1.31.8", "1.34.2", "1.32.6 1.33.4 1.34.2", "1.34.2"),
            ("1.30.5", "1.30.5", "1.34.2", "1.31.8 1.32.6 1.33.4 1.34.2", "1.33.4 1.34.2"),
            ("1.27.3", "1.27.3", "1.34.2", "1.28.7 1.29.9 1.30.5 1.31.8 1.32.6 1.33.4 1.34.2", "1.30.5 1.33.4 1.34.2"),
            ("1.33.4", "1.30.5", "1.34.2", "1.34.2", "1.33.4 1.34.2"),
            ("1.34.2", "1.32.6", "1.34.2", "", "1.34.2"),
            ("1.32.6", "", "1.34.2", "1.33.4 1.34.2", ""),
            ("1.33.4+fips", "1.33.4+fips", "1.33.4+base", "1.33.4+base", "1.33.4+base"),
        ] {
            let hops = plan_hops(&versions(from)[0], versions(workers).first(), &versions(target)[0], &available);
            assert_eq!(hops, Ok(Hops { control_plane: versions(control_plane_hops), workers: versions(worker_hops) }));
        }
    }

    #[test]
    fn the_rules_judge_cluster_apis_cases_as_it_does() {
        for (from, workers, control_plane_hops, worker_hops, rule) in [
            ("1.32.6", "1.32.6", "1.33.4 1.34.2", "1.33.4 1.34.2", None),
            ("1.34.2", "1.33.4", "1.34.2", "", Some(2)),
            ("1.33.4", "1.33.4", "1.33.4 1.34.2", "", Some(3)),
            ("1.32.6", "1.32.6", "1.34.2", "", Some(4)),
            ("1.32.6", "1.32.6", "1.33.4 1.34.1", "", Some(5)),
            ("1.33.4", "", "1.34.2", "1.34.2", Some(6)),
            ("1.32.6", "1.32.6", "1.33.4 1.34.2", "1.33.1 1.34.2", Some(7)),
            ("1.33.4", "1.30.5", "1.34.2", "1.34.2", Some(10)),
            ("1.32.6", "1.32.6", "1.33.4 1.34.2", "1.33.4", Some(11)),
        ] {
            let hops = Hops { control_plane: versions(control_plane_hops), workers: versions(worker_hops) };
            assert_eq!(broken_rule(&versions(from)[0], versions(workers).first(), &versions("1.34.2")[0], &hops), rule);
        }
    }

    #[test]
    fn what_cannot_be_planned_says_why() {
        for (case, cause) in
            [("1.34.0 1.34.0 1.31.0", "below"), ("1.31.0 1.31.0 1.33.0", "skip 1.32"), ("1.34.0 1.30.0 1.34.0", "skew")]
        {
            let [from, workers, target] = &versions(case)[..] else { unreachable!() };
            assert!(plan_hops(from, Some(workers), target, &[]).unwrap_err().contains(cause));
        }
        assert_eq!(" V1.34.3\r".parse::<Version>(), "1.34.3".parse());
        assert!("1.34".parse::<Version>().unwrap_err().contains("patch release"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_plan_keeps_every_rule_with_the_fewest_hops_from_any_midway_state(
            oldest in 25..40u64, lag in 0..=3u64, ahead in 0..9u64, patch in 0..9u64,
        ) {
            let version = |minor: u64, patch: u64| format!("1.{minor}.{patch}").parse::<Version>().unwrap();
            let available: Vec<Version> = (25..60).flat_map(|minor| [version(minor, 9), version(minor, 2)]).collect();
            let (mut workers, mut from, target) = (version(oldest, 0), version(oldest + lag, patch), version(oldest + lag + ahead, 9));
            while workers != target {
                let hops = plan_hops(&from, Some(&workers), &target, &available).unwrap();
                prop_assert_eq!(broken_rule(&from, Some(&workers), &target, &hops), None);
                prop_assert_eq!(hops.workers.len() as u64, (target.minor() - workers.minor()).div_ceil(3).max(1));
                if hops.workers[0] == from { workers = from.clone() } else { from = hops.control_plane[0].clone() }
                prop_assert!(workers.may_use(&from));
            }
        }
    }
}
