//! Checks the parts of the harness that other tests' assertions rest on.

use std::panic::catch_unwind;

use quanty_vm::cluster::Cluster;

pub fn coredns_resolves_services(cluster: &Cluster) {
    cluster.assert_dns_resolves();
}

pub fn a_condition_that_cannot_be_evaluated_panics(cluster: &Cluster) {
    let node = cluster.node("cp1");
    assert!(node.holds("true") && !node.holds("false"));
    for script in ["misspelled", "misspelled | grep x", "! misspelled", "/no/such/program", "timeout 0.1 sleep 9"] {
        assert!(catch_unwind(|| node.holds(script)).is_err(), "{script}");
    }
    node.kill();
    assert!(catch_unwind(|| node.holds("false")).is_err() && !node.succeeds("true"));
    node.boot();
    cluster.settle();
}
