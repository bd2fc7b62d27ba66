//! Kubernetes' skew policy, for one node that moves.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use quanty_api::Version;
use serde::{Deserialize, Serialize};

use crate::inspect::versions::Versions;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub from: Version,
    pub to: Version,
    /// Set on a control plane.
    pub admin_kubeconfig: Option<PathBuf>,
    pub has_snapshot: bool,
}

/// Refuses to take this node to `version` among the others.
pub fn check(version: &Version, is_control_plane: bool, others: &Versions) -> Result<()> {
    for (node, api_server) in &others.api_servers {
        let fits = if is_control_plane {
            version.minor().abs_diff(api_server.minor()) <= 1
        } else {
            version.may_use(api_server)
        };
        ensure!(fits, "{version} here would break skew with the API server of {node}, which is at {api_server}");
    }
    for (node, kubelet) in &others.kubelets {
        // Another control plane's kubelet moves with its own API server.
        let fits =
            kubelet.may_use(version) || (kubelet > version && others.api_servers.iter().any(|(it, _)| it == node));
        ensure!(
            fits,
            "{version} here would break skew with the kubelet of {node}, which is at {kubelet}; move that first"
        );
    }
    Ok(())
}

impl Hop {
    /// Whether the undo of a hop that has served must go back to the snapshot. `others` is unknown while offline.
    pub fn undo_loses_data(&self, others: Option<&Versions>, accept_data_loss: bool) -> Result<bool> {
        let Self { from, to, .. } = self;
        others.map_or(Ok(()), |others| check(from, self.admin_kubeconfig.is_some(), others))?;
        let api_servers = others.map_or(&[][..], |others| &others.api_servers);
        // Until the last API server has moved, all write what the old one can read.
        if self.admin_kubeconfig.is_none()
            || from.minor() == to.minor()
            || api_servers.iter().any(|(_, it)| it.minor() == from.minor())
        {
            return Ok(false);
        }
        let cause = format!("{to} has served, and may have stored what {from} cannot read");
        match (self.has_snapshot && api_servers.is_empty(), accept_data_loss) {
            // Offline, the other API servers may well be at the old minor still.
            (false, true) if others.is_none() => Ok(false),
            (false, false) if others.is_none() => {
                bail!("{cause}, and no API server answers; go back all the same with --accept-data-loss")
            }
            (false, _) => bail!("{cause}; going back takes a restore of the whole store, which quanty cannot do here"),
            (true, false) => bail!(
                "{cause}. `quantyctl rollback --accept-data-loss` goes back to the snapshot from before it, and loses every write since"
            ),
            (true, true) => Ok(true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(minor: u64) -> Version {
        format!("1.{minor}.0").parse().unwrap()
    }

    fn cluster(api_servers: &[u64], workers: &[u64]) -> Versions {
        let named = |role: &str, minors: &[u64]| {
            minors.iter().map(|it| (format!("{role}{it}"), version(*it))).collect::<Vec<_>>()
        };
        Versions {
            api_servers: named("cp", api_servers),
            kubelets: [named("cp", api_servers), named("w", workers)].concat(),
        }
    }

    #[test]
    fn a_node_moves_only_within_skew() {
        let fits =
            |minor, is_control_plane, others: &Versions| check(&version(minor), is_control_plane, others).is_ok();
        let seen_by_worker = Versions { kubelets: Vec::new(), ..cluster(&[34], &[]) };
        assert_eq!([30, 31, 34, 35].map(|minor| fits(minor, false, &seen_by_worker)), [false, true, true, false]);
        assert_eq!([31, 32, 34, 35].map(|minor| fits(minor, true, &cluster(&[33], &[]))), [false, true, true, false]);
        assert_eq!([30, 31, 34, 35].map(|minor| fits(minor, true, &cluster(&[], &[31]))), [false, true, true, false]);
    }

    #[test]
    fn a_minor_that_has_served_goes_back_only_with_its_snapshot() {
        let hop = Hop { from: version(33), to: version(34), admin_kubeconfig: Some("/a".into()), has_snapshot: true };
        let said = |others: Option<Versions>, accept| {
            format!("{:?}", hop.undo_loses_data(others.as_ref(), accept).map_err(|it| it.to_string()))
        };
        assert!(said(None, false).contains("--accept-data-loss"));
        assert_eq!(said(Some(cluster(&[], &[33])), true), "Ok(true)");
        assert_eq!(said(Some(cluster(&[33, 34], &[33])), false), "Ok(false)");
        assert!(said(Some(cluster(&[34], &[])), true).contains("cannot do here"));
        assert!(said(Some(cluster(&[], &[34])), true).contains("skew"));
    }
}
