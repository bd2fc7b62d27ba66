//! The cluster tests. Those of one suite share a cluster, and each leaves it as it found it.

pub mod api;
pub mod cluster_api;
mod credentials;
mod doctor;
mod edges;
mod endurance;
pub mod fleet;
mod harness;
mod health;
mod in_place;
mod input;
mod layouts;
mod local_edits;
mod manual;
pub mod nested;
mod ota;
mod packages;
mod power;
mod registry;
mod repair;
pub mod runtime;
pub mod store;
mod store_crashes;
mod store_kinds;
mod store_process;
mod store_traps;
mod undo;
pub mod versions;
mod yurthub;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    process::ExitCode,
    sync::Mutex,
    time::Instant,
};

use quanty_vm::cluster::{Cluster, Shape};

/// Most of a test is waiting, so two clusters share two cores well.
const SUITES_AT_ONCE: usize = 2;

struct Suite {
    name: &'static str,
    shape: Shape,
    tests: Vec<Test>,
}

type Test = (&'static str, fn(&Cluster));

macro_rules! suite {
    ($name:literal, $shape:expr, [$($test:path),* $(,)?]) => {
        Suite { name: $name, shape: $shape, tests: vec![$((stringify!($test), $test)),*] }
    };
}

const fn on_oldest(control_planes: u8, workers: u8) -> Shape {
    Shape { version: "1.31.4", ..Shape::new(control_planes, workers) }
}

/// Those that CI runs come first, the longest of them at the top.
#[rustfmt::skip]
fn suites() -> Vec<Suite> {
    vec![
        suite!("pair", Shape::new(1, 1), [
            in_place::kubelet_settings_apply_and_return_with_no_container_restarted,
            in_place::a_setting_that_the_kubelet_rejects_or_ignores_is_undone,
            credentials::a_kubelets_certificate_is_renewed_with_no_container_restarted,
            undo::a_damaged_file_affects_only_its_own_change,
            undo::no_child_process_outlives_its_operation,
            undo::only_a_rollback_kills_a_daemon_that_is_slow,
            undo::a_hook_is_told_that_the_change_is_stuck,
            undo::a_commit_needs_yes_for_earlier_changes_and_survives_damage,
            repair::rollback_works_whatever_became_of_sled,
            repair::a_file_goes_back_on_another_disk_that_is_full,
            repair::a_hundred_rounds_leave_every_file_as_it_was,
            repair::the_doctor_names_the_cause_the_change_and_the_next_command,
            ota::an_offer_waits_for_the_site_and_stays_off_after_a_rollback,
            ota::a_bad_bundle_is_refused_and_changes_nothing,
            ota::a_link_that_is_cut_costs_little_and_a_delta_less,
            ota::windows_hooks_and_deadlines_decide_without_a_person,
            ota::invalid_settings_do_not_cut_a_node_off_its_channel,
            ota::an_offer_that_is_not_applied_is_reported,
            yurthub::an_app_replaces_a_pod_and_lists_pods_offline,
            edges::a_users_link_or_pipe_leads_no_write_astray,
            edges::secret_files_and_unusual_paths_are_handled,
            edges::whoever_holds_every_connection_locks_nobody_out,
            edges::a_runtime_behind_a_socket_unit_is_found,
            edges::input_past_a_limit_is_refused,
            edges::a_change_from_long_ago_is_listed_counted_and_retried,
            api::a_crowd_on_the_port_does_not_hold_up_a_rollback,
            packages::an_upgrade_keeps_the_undo_and_a_revert_leaves_nothing,
            packages::dnf_installs_upgrades_and_removes_the_rpm,
            packages::one_command_installs_the_bare_programs,
        ]),
        suite!("fleet", Shape::new(1, 2), [
            manual::every_example_works,
            fleet::a_failure_stops_the_rollout_and_a_local_rollback_is_not_fought,
            fleet::an_ota_rollout_waits_for_each_node,
            fleet::only_a_rollout_makes_a_node_act_and_a_node_speaks_only_for_itself,
            fleet::an_ota_daemon_set_waits_for_each_node,
            cluster_api::the_hooks_change_a_file_and_refuse_what_is_forged,
        ]),
        suite!("workers", Shape::new(1, 2), [
            runtime::a_worker_moves_to_crun_and_back_within_its_budget,
            runtime::rollback_works_with_everything_broken,
            runtime::a_budget_that_allows_nothing_ends_the_drain_at_its_deadline,
        ]),
        suite!("store", Shape::new(1, 0), [
            store::swap_undo_and_swap_again_go_unnoticed,
            store_traps::what_cannot_work_is_refused,
            store_traps::a_frozen_api_server_is_thawed_without_quanty,
            store::commit_asks_before_it_deletes_the_old_data,
        ]),
        suite!("single", on_oldest(1, 0), [
            input::bad_changes_are_refused_and_change_nothing,
            input::downloads_are_verified,
            api::the_token_decides_when_and_nothing_else,
            api::a_second_change_is_refused_while_one_runs,
            api::the_package_will_not_leave_in_the_middle_of_a_change,
            versions::a_single_node_takes_a_minor_and_returns,
        ]),

        suite!("long-workers", Shape::new(1, 2), [
            runtime::a_runtime_that_fails_leaves_the_node_as_it_was,
            runtime::an_operators_cordon_stays,
            runtime::a_failing_check_leaves_the_node_as_it_was,
            runtime::a_pod_remade_elsewhere_under_its_name_is_left_alone,
            runtime::a_cancelled_or_killed_change_leaves_no_cordon,
            runtime::torn_network_records_hold_up_no_swap_and_no_undo,
            runtime::kubelet_and_runtime_end_on_one_cgroup_driver,
            runtime::images_collected_after_staging_are_not_missed,
            runtime::archives_and_custom_runtimes_stack_and_commit,
            runtime::the_control_plane_moves_and_returns,
        ]),
        suite!("long-undo", Shape::new(1, 1), [
            undo::an_uninstall_that_stops_after_a_rollback_says_so,
            undo::a_swap_with_a_file_that_the_old_runtime_rejects_is_rolled_back,
            undo::a_failed_cleanup_is_reported_and_retried,
            undo::expired_certificates_are_renewed_with_an_uncordon_pending,
            credentials::no_consumer_stays_on_an_old_certificate,
            undo::a_lost_store_is_recovered_under_a_later_change,
        ]),
        suite!("long-health", Shape::new(1, 1).with_dns(), [
            health::a_kubelet_that_is_cut_off_from_the_api_server_is_undone,
            health::a_file_that_breaks_the_pod_network_is_undone,
            health::a_change_that_breaks_cluster_dns_is_undone,
            health::a_daemon_set_pod_that_stops_being_ready_is_named,
            health::a_kubelet_with_another_root_directory_takes_a_setting,
        ]),
        suite!("long-edits", Shape { version: "1.33.4", ..Shape::new(1, 1) }.with_dns(), [
            local_edits::an_upgrade_keeps_edits_patches_and_working_addons,
        ]),
        suite!("long-components", Shape { version: "1.33.4", ..Shape::new(1, 0) }.with_dns(), [
            local_edits::a_component_that_exits_on_the_new_version_fails_the_upgrade,
        ]),
        suite!("long-hops-refusal", Shape { version: "1.32.3", ..Shape::new(1, 0) }, [
            local_edits::a_refused_rollback_does_not_end_an_upgrade_of_several_hops,
        ]),
        suite!("long-single", on_oldest(1, 0), [runtime::a_single_node_moves_survives_a_reboot_and_returns]),
        suite!("long-pair", Shape::new(1, 1), [
            in_place::an_edit_that_breaks_the_only_api_server_is_undone,
            credentials::the_control_plane_serves_with_its_new_certificates,
            packages::the_nodes_run_on_without_quanty,
        ]),
        suite!("long-ota", on_oldest(1, 1), [
            ota::a_limited_download_goes_on_after_a_reboot,
            ota::a_bundle_upgrades_kubernetes_without_its_mirror,
        ]),
        suite!("long-fleet-bare", Shape::new(1, 2), [fleet::a_bare_cluster_swaps_runtime_and_store_and_is_left_bare]),
        suite!("long-fleet-faults", Shape::new(1, 5), [
            fleet::a_node_that_is_off_is_deferred_and_catches_up,
            fleet::a_deleted_rollout_starts_nothing_new,
            fleet::a_dark_node_stops_the_rollout_and_a_deleted_one_does_not,
        ]),
        suite!("long-fleet-chain", on_oldest(1, 2), [fleet::one_rollout_takes_three_minors]),
        suite!("long-fleet-trio", on_oldest(3, 1), [fleet::one_rollout_takes_three_minors]),
        suite!("long-fleet-store", Shape::new(3, 0), [fleet::a_store_swap_goes_to_all_control_planes]),
        suite!("long-cluster-api", Shape { version: "1.33.4", ..Shape::new(1, 1) }, [
            cluster_api::the_hooks_upgrade_a_worker_or_leave_it_as_it_was,
        ]),
        suite!("long-credentials", Shape::new(1, 0), [
            credentials::a_node_whose_certificates_have_expired_comes_back,
            credentials::a_swapped_stores_certificates_are_renewed,
        ]),
        suite!("long-doctor", Shape::new(1, 1), [
            doctor::each_fault_of_a_worker_is_one_finding,
            doctor::each_fault_of_a_control_plane_is_one_finding,
        ]),
        suite!("long-etcd-process", on_oldest(1, 0), [store_process::variables_are_expanded_and_look_alikes_are_ignored]),
        suite!("long-harness", Shape::new(1, 1).with_dns(), [
            harness::coredns_resolves_services,
            harness::a_condition_that_cannot_be_evaluated_panics,
        ]),
        suite!("long-hops-pair", on_oldest(1, 1), [versions::a_control_plane_walks_and_a_worker_jumps]),
        suite!("long-hops-single", on_oldest(1, 0), [versions::a_single_node_is_killed_in_its_hops_and_gets_there]),
        suite!("long-hops-trio", on_oldest(3, 0), [versions::three_control_planes_take_a_minor_in_turn]),
        suite!("long-layouts", Shape::new(1, 1), [
            layouts::kubespray,
            layouts::eks,
            layouts::aks,
            layouts::gke_and_an_unknown_layout,
            layouts::k3s,
            layouts::rke2,
            layouts::k0s,
            layouts::microk8s,
        ]),
        suite!("long-machine", Shape::new(1, 1), [
            power::a_full_disk_is_refused_or_undone,
            power::a_clock_that_jumps_changes_nothing,
        ]),
        suite!("long-power-few", Shape::new(1, 1), [power::a_few_power_cuts]),
        suite!("long-power-files", Shape::new(1, 1), [power::many_power_cuts_in_a_change_of_files]),
        suite!("long-power-pods", Shape::new(1, 1), [
            in_place::containerd_is_replaced_under_its_containers,
            power::power_cuts_under_a_kubelet,
        ]),
        suite!("long-endurance", Shape::new(1, 2), [endurance::random_changes_and_faults_lose_nothing]),
        suite!("long-cgroup-v2", Shape::new(1, 1), [nested::the_harness_boots_a_node_and_runs_a_pod_under_cgroup_v2]),
        suite!("long-registry", Shape::new(1, 1), [registry::images_are_pulled_with_and_without_a_secret]),
        suite!("long-cargo", Shape::new(1, 1), [packages::cargo_install_gives_a_working_node]),
        suite!("long-store", Shape::new(1, 0), [
            store_traps::leases_and_compactions_reach_the_copy,
            store_traps::a_copy_that_fails_or_diverges_is_not_trusted,
            store_crashes::quantyd_dies_inside_a_cutover,
            store_kinds::a_store_without_etcds_extras_is_entered_and_left_live,
            store_kinds::a_store_that_cannot_keep_revisions_takes_the_restart_path,
            // Last, since it leaves the revision a billion higher.
            store::a_destroyed_store_is_left_only_when_the_loss_is_accepted,
        ]),
        suite!("long-external", Shape::new(1, 0), [store_kinds::an_external_store_is_left_and_returned_to]),
        suite!("long-upgrade", Shape { version: "1.33.4", ..Shape::new(1, 0) }, [
            store::a_reboot_and_a_kubeadm_upgrade_stay_on_the_new_store,
        ]),
        suite!("long-trio-swap", Shape::new(3, 0), [store::three_control_planes_move_together]),
        suite!("long-trio-loss", Shape::new(3, 0), [
            store::three_control_planes_refuse_without_one,
            store::three_control_planes_survive_the_loss_of_the_new_store,
        ]),
        suite!("long-daemon", Shape::new(1, 0), [store_crashes::quantyd_dies_at_every_step]),
        suite!("long-node", Shape::new(1, 0), [store_crashes::the_node_dies_at_every_step]),
        suite!("long-trio-coordinator", Shape::new(3, 0), [store_crashes::the_coordinator_dies_at_every_stage]),
        suite!("long-trio-member", Shape::new(3, 0), [store_crashes::another_member_dies_at_every_stage]),
    ]
}

pub fn run(package: &Path, names: &[String]) -> ExitCode {
    let mut suites = suites();
    for suite in &mut suites {
        let is_wanted = |test: &str| match names {
            [] => !suite.name.starts_with("long"),
            _ => names.iter().any(|name| {
                format!("{}::{test}", suite.name).contains(name)
                    && (name.contains("long") || !suite.name.starts_with("long"))
            }),
        };
        suite.tests.retain(|(test, _)| is_wanted(test));
    }
    let (queue, results) = (Mutex::new(suites.into_iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..SUITES_AT_ONCE {
            scope.spawn(|| {
                while let Some(suite) = next() {
                    let passed = run_suite(&suite, package);
                    results.lock().unwrap().extend(passed);
                }
            });
        }
    });
    let results = results.into_inner().unwrap();
    let passed = results.iter().filter(|passed| **passed).count();
    println!("{passed} passed, {} failed", results.len() - passed);
    if passed == results.len() && passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_suite(suite: &Suite, package: &Path) -> Vec<bool> {
    let mut cluster = None;
    let run_test = |(name, test): &Test| {
        let began = Instant::now();
        let run = || test(cluster.get_or_insert_with(|| Cluster::up(suite.name, suite.shape, package)));
        let passed = catch_unwind(AssertUnwindSafe(run)).is_ok();
        println!(
            "test {}::{name} ... {} ({} s)",
            suite.name,
            if passed { "ok" } else { "FAILED" },
            began.elapsed().as_secs()
        );
        // What a failed test leaves behind would only make the next one fail.
        for node in cluster.take_if(|_| !passed).iter().flat_map(|cluster| &cluster.nodes) {
            println!(
                "-- quanty on {}:\n{}",
                node.name,
                node.run("journalctl -q -o short-precise -n 30 -u 'quanty*.service' -p info SYSLOG_IDENTIFIER=quantyd")
                    .stdout
            );
        }
        passed
    };
    suite.tests.iter().map(run_test).collect()
}
