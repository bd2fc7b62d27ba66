//! Real kubeadm clusters on one machine. Each node is a runc container that boots systemd, on a network with no way
//! out. Nothing in a node is a fake.
//!
//! This is test code, so it panics when something fails.

pub mod api;
pub mod cluster;
pub mod file_server;
mod images;
mod machine;
pub mod node;
mod shell;
pub mod witness;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

pub const KUBERNETES: &str = "1.34.3";
pub const WORKLOAD: &str = include_str!("../files/workload.yaml");

/// Holds the nodes' disks, and what is downloaded once for all of them.
fn home() -> PathBuf {
    std::env::var_os("QUANTY_VM_HOME").map_or("/var/tmp/quanty-vm".into(), PathBuf::from)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
