//! The distributions: how each is known, how its kubelet gets a flag, and what quanty can change on it.

use anyhow::{Result, bail};
use quanty_api::Change;

#[derive(Debug, PartialEq)]
pub struct Distribution {
    pub name: &'static str,
    /// Those that may run its kubelet.
    pub units: &'static [&'static str],
    /// What its unit's command line or environment files have, where several share a unit.
    sign: &'static str,
    pub host: KubeletHost,
    /// Only a control plane has it.
    pub admin_kubeconfig: &'static str,
    sections: &'static [&'static str],
}

/// What starts the kubelet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KubeletHost {
    Systemd,
    /// k3s or RKE2, which read /etc/rancher/NAME/config.yaml.d.
    Rancher,
    K0s,
    /// MicroK8s, which reads [`KUBELITE_ARGUMENTS`].
    Kubelite,
}

pub const KUBEADM_ADMIN: &str = "/etc/kubernetes/admin.conf";
pub const KUBELITE_ARGUMENTS: &str = "/var/snap/microk8s/current/args/kubelet";

const fn with_own_kubelet(name: &'static str, sign: &'static str) -> Distribution {
    let (units, sections): (&[&str], &[&str]) = (&["kubelet.service"], &["runtime", "kubelet"]);
    Distribution { name, units, sign, host: KubeletHost::Systemd, admin_kubeconfig: KUBEADM_ADMIN, sections }
}

const fn embedding(
    name: &'static str,
    host: KubeletHost,
    units: &'static [&'static str],
    admin_kubeconfig: &'static str,
) -> Distribution {
    let sections: &[&str] = if matches!(host, KubeletHost::Rancher) {
        &["runtime", "kubelet", "kubernetes"]
    } else {
        &["runtime", "kubelet"]
    };
    Distribution { name, units, sign: "", host, admin_kubeconfig, sections }
}

/// Kubespray comes before kubeadm, which it drives.
pub static ALL: [Distribution; 11] = [
    Distribution {
        sections: &["runtime", "kubelet", "credentials"],
        ..with_own_kubelet("kubespray", "/etc/kubernetes/kubelet.env")
    },
    Distribution {
        sections: &["runtime", "kubelet", "credentials", "kubernetes", "store"],
        ..with_own_kubelet("kubeadm", "KUBELET_KUBEADM_ARGS")
    },
    with_own_kubelet("eks", "NODEADM_KUBELET_ARGS"),
    with_own_kubelet("aks", "KUBELET_CONTAINERD_FLAGS"),
    with_own_kubelet("gke", "/home/kubernetes/"),
    embedding("k3s", KubeletHost::Rancher, &["k3s.service", "k3s-agent.service"], "/etc/rancher/k3s/k3s.yaml"),
    embedding(
        "rke2",
        KubeletHost::Rancher,
        &["rke2-server.service", "rke2-agent.service"],
        "/etc/rancher/rke2/rke2.yaml",
    ),
    embedding("k0s", KubeletHost::K0s, &["k0sworker.service", "k0scontroller.service"], "/var/lib/k0s/pki/admin.conf"),
    embedding(
        "microk8s",
        KubeletHost::Kubelite,
        &["snap.microk8s.daemon-kubelite.service"],
        "/var/snap/microk8s/current/credentials/client.config",
    ),
    // Only the settings name this one.
    Distribution { units: &[], ..with_own_kubelet("plain", "") },
    Distribution { units: &[], sections: &[], ..with_own_kubelet("unknown", "") },
];

pub fn named(name: &str) -> Option<&'static Distribution> {
    ALL.iter().find(|it| it.name == name)
}

/// `evidence` is what systemd says of the unit.
pub fn recognize(unit: &str, evidence: &str) -> &'static Distribution {
    // A site may have given the kubelet's own unit another name.
    let runs_in = |it: &Distribution| it.units.contains(&unit) || !it.sign.is_empty();
    ALL.iter().find(|it| runs_in(it) && evidence.contains(it.sign)).unwrap_or(&ALL[ALL.len() - 1])
}

impl Distribution {
    /// Files, images and checks go anywhere.
    pub fn admit(&self, change: &Change) -> Result<()> {
        let asked = [
            ("runtime", change.runtime.is_some()),
            ("store", change.store.is_some()),
            ("kubernetes", change.kubernetes.is_some()),
            ("kubelet", !change.kubelet.is_empty()),
            ("credentials", change.credentials.is_some()),
        ];
        match asked.into_iter().find(|(section, is_asked)| *is_asked && !self.sections.contains(section)) {
            Some((section, _)) if self.sections.is_empty() => bail!(
                "[{section}] needs to know how this node was set up; say so with `distribution` in \
                 /etc/quanty/config.toml, where \"plain\" is a kubelet that `kubelet_unit` runs directly"
            ),
            Some((section, _)) => bail!("quanty cannot apply [{section}] on {}; use its own tools for that", self.name),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_table_is_what_preflight_enforces() {
        let page = include_str!("../../docs/distributions.md");
        let row = |start: &str| {
            let line = page.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("no row {start}"));
            line.split('|').skip(2).map(|cell| cell.trim().trim_matches(['`', '[', ']'])).collect::<Vec<_>>()
        };
        for distribution in &ALL {
            let cells = row("| `distribution`").into_iter().zip(row(&format!("| `{}`", distribution.name)));
            let mut offered: Vec<_> =
                cells.filter(|(name, cell)| *name != "file" && !["no", ""].contains(cell)).map(|it| it.0).collect();
            let mut enforced = distribution.sections.to_vec();
            assert_eq!((offered.sort(), offered), (enforced.sort(), enforced), "{}", distribution.name);
        }
    }
}
