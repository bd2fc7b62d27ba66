//! Decides where new connections to a local port go, with one rule in a NAT chain of quanty's own.
//! Connections that are open stay where they are.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{etcd::OWN_ADDRESS, program::Program};

const CHAIN: &str = "QUANTY-STORE";
const HOOKS: [&str; 2] = ["OUTPUT", "PREROUTING"];
const LIMIT: Duration = Duration::from_secs(30);
/// Nothing listens on tcpmux's port.
pub const NOWHERE: u16 = 1;

/// Input for `iptables-restore --noflush`, which replaces the chain in one step.
pub fn rules(port: u16, to: u16, with_hooks: bool) -> String {
    let hooks: String = HOOKS.iter().filter(|_| with_hooks).map(|hook| format!("-I {hook} -j {CHAIN}\n")).collect();
    let rule = format!(
        "-A {CHAIN} ! -s {OWN_ADDRESS} -p tcp --dport {port} -m addrtype --dst-type LOCAL -j DNAT --to-destination :{to}\n"
    );
    format!("*nat\n:{CHAIN} - [0:0]\n{}{hooks}COMMIT\n", if port == to { "" } else { &rule })
}

async fn restore(rules: String) -> Result<()> {
    let restore = Program::new(["iptables-restore", "--wait", "--noflush"]).input(rules.into());
    restore.run(LIMIT).await.map(drop).context("cannot set the NAT rule for the store's port")
}

async fn iptables(arguments: &[&str]) -> Result<String> {
    Program::new([&["iptables", "--wait", "--table", "nat"], arguments].concat()).run(LIMIT).await
}

pub async fn install(port: u16, to: u16) -> Result<()> {
    let is_hooked = iptables(&["--check", HOOKS[0], "--jump", CHAIN]).await.is_ok();
    restore(rules(port, to, !is_hooked)).await
}

/// The quick way, once the chain is installed.
pub async fn switch(port: u16, to: u16) -> Result<()> {
    restore(rules(port, to, false)).await
}

pub async fn remove() -> Result<()> {
    if iptables(&["--flush", CHAIN]).await.is_err() && iptables(&["--list-rules", CHAIN]).await.is_err() {
        return Ok(());
    }
    for hook in HOOKS {
        // Each start of the store's socket unit adds one.
        while iptables(&["--delete", hook, "--jump", CHAIN]).await.is_ok() {}
    }
    iptables(&["--delete-chain", CHAIN]).await.map(drop).with_context(|| format!("cannot remove the NAT chain {CHAIN}"))
}
