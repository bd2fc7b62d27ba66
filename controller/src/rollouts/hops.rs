//! Cuts a Kubernetes upgrade into steps, from the versions that the nodes have now.

use std::fmt;

use quanty_api::{KubernetesSpec, Version, plan_hops};

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub of_control_planes: bool,
    pub version: Version,
    /// Otherwise each node chooses the patch release, from `via` or its mirror.
    pub is_last: bool,
}

impl Step {
    pub fn minor(&self) -> Option<u64> {
        (!self.is_last).then(|| self.version.minor())
    }

    pub fn is_reached_by(&self, version: &Version) -> bool {
        if self.is_last { version >= &self.version } else { version.minor() >= self.version.minor() }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = if self.of_control_planes { "control planes" } else { "workers" };
        match self.minor() {
            Some(minor) => write!(f, "{who} to v1.{minor}"),
            None => write!(f, "{who} to {}", self.version),
        }
    }
}

/// Each version is the lowest of its kind. Without control planes, each worker checks the skew by itself.
pub fn steps(
    spec: &KubernetesSpec,
    control_plane: Option<&Version>,
    workers: Option<&Version>,
) -> Result<Vec<Step>, String> {
    let target = &spec.version;
    let step = |of_control_planes, version: &Version| Step {
        of_control_planes,
        version: version.clone(),
        is_last: version == target,
    };
    let Some(control_plane) = control_plane else { return Ok(vec![step(false, target)]) };
    let minors: Vec<Version> =
        (control_plane.minor()..target.minor()).flat_map(|it| format!("1.{it}.0").parse()).collect();
    // A worker that reports before the control plane does must not look ahead of it.
    let workers = workers.map(|it| it.min(control_plane));
    let hops = plan_hops(control_plane, workers, target, &minors)?;
    let mut steps: Vec<Step> = hops.control_plane.iter().map(|it| step(true, it)).collect();
    steps.extend(hops.workers.iter().map(|it| step(false, it)));
    // The sort is stable, so at each version the control planes stay first.
    steps.sort_by_key(|step| (step.is_last, step.version.minor()));
    Ok(steps)
}
