//! Other processes, as /proc shows them.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result};
use nix::{sys::signal::Signal, unistd::Pid};
use procfs::process::Process;

use super::{Look, wait_for};

const STATIC_POD_UID_LENGTH: usize = 32;

pub fn command_line(pid: u32) -> Result<Vec<String>> {
    let words = Process::new(pid.cast_signed()).and_then(|process| process.cmdline());
    words.with_context(|| format!("cannot read the command line of process {pid}"))
}

/// Every value of a flag, written `--name=value` or `--name value`. As in Kubernetes, `_` counts as `-`.
pub fn flag_values<'a>(words: &'a [String], name: &str) -> Vec<&'a str> {
    let is_flag = |word: &str| word.starts_with('-') && word.trim_start_matches('-').replace('_', "-") == name;
    let value_at = |(index, word): (usize, &'a String)| match word.split_once('=') {
        Some((flag, value)) => is_flag(flag).then_some(value),
        None => words.get(index + 1).filter(|_| is_flag(word)).map(String::as_str),
    };
    words.iter().enumerate().filter_map(value_at).collect()
}

/// The value in effect, which is the last one.
pub fn flag<'a>(words: &'a [String], name: &str) -> Option<&'a str> {
    flag_values(words, name).pop()
}

/// Every live process, with the cgroups that it is in: one under cgroup v2, several under v1.
pub fn cgroups() -> Result<Vec<(u32, Vec<String>)>> {
    let processes = procfs::process::all_processes().context("cannot list /proc")?;
    let describe = |process: Process| {
        let paths = process.cgroups().ok()?.into_iter().map(|cgroup| cgroup.pathname).collect();
        (process.stat().ok()?.state != 'Z').then_some((process.pid.cast_unsigned(), paths))
    };
    Ok(processes.flatten().filter_map(describe).collect())
}

/// Only slices stand above a unit of the system. A user, or a cluster in a container, may have one of the same name.
fn unit_of(cgroup: &str) -> Option<&str> {
    cgroup.split('/').find(|part| !part.is_empty() && !part.ends_with(".slice"))
}

pub fn in_unit(unit: &str) -> Result<Vec<u32>> {
    let is_member = |paths: &Vec<String>| paths.iter().any(|path| unit_of(path) == Some(unit));
    Ok(cgroups()?.into_iter().filter(|(_, paths)| is_member(paths)).map(|(pid, _)| pid).collect())
}

/// The kubelet that a unit's program has started, if it starts one.
pub fn kubelet_in(unit: &str) -> Result<Option<u32>> {
    let is_kubelet = |pid: &u32| name_and_stopped(*pid).is_some_and(|(name, _)| name == "kubelet");
    Ok(in_unit(unit)?.into_iter().find(is_kubelet))
}

/// The processes of static pods on the host's network that run `command`, as a manifest gives it.
///
/// Any user can start a process with the same command line, but only root can start a static pod.
pub fn running(command: &[String]) -> Result<Vec<u32>> {
    let read_network = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let is_match = |process: &Process| {
        runs_command(process, command)
            && read_network(&process.pid.to_string()) == read_network("self")
            && process
                .cgroups()
                .is_ok_and(|cgroups| cgroups.0.iter().any(|cgroup| is_static_pod_cgroup(&cgroup.pathname)))
    };
    let processes = procfs::process::all_processes().context("cannot list /proc")?;
    Ok(processes.flatten().filter(is_match).map(|process| process.pid.cast_unsigned()).collect())
}

fn runs_command(process: &Process, command: &[String]) -> bool {
    let Ok(words) = process.cmdline() else { return false };
    if command.is_empty() || words.len() != command.len() {
        return false;
    }
    // The kubelet leaves a reference to a variable of the image or the runtime as it is.
    let is_same_word = |(template, word): (&String, &String)| {
        template == word
            || (template.contains('$')
                && read_environment(process.pid.cast_unsigned())
                    .is_ok_and(|environment| expand_variables(template, &environment) == *word))
    };
    command.iter().zip(&words).all(is_same_word)
}

pub fn read_environment(pid: u32) -> Result<BTreeMap<String, String>> {
    let variables = Process::new(pid.cast_signed()).and_then(|process| process.environ());
    let variables = variables.with_context(|| format!("cannot read the environment of process {pid}"))?;
    Ok(variables.iter().map(|(name, value)| (name.display().to_string(), value.display().to_string())).collect())
}

/// Expands `$(NAME)` as the kubelet does: `$$` is an escaped `$`, and a reference to an unset variable stays.
fn expand_variables(word: &str, environment: &BTreeMap<String, String>) -> String {
    let mut expanded = String::new();
    let mut rest = word;
    while let Some((literal, after_dollar)) = rest.split_once('$') {
        expanded += literal;
        let reference = after_dollar.strip_prefix('(').and_then(|text| text.split_once(')'));
        if let Some((name, after_reference)) = reference {
            expanded += &environment.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
            rest = after_reference;
        } else {
            expanded.push('$');
            rest = after_dollar.strip_prefix('$').unwrap_or(after_dollar);
        }
    }
    expanded + rest
}

/// A pod's cgroup is named after its UID, which is a hash for a static pod and a UUID for any other.
fn is_static_pod_cgroup(cgroup: &str) -> bool {
    // A user may create cgroups of any name below user.slice.
    if cgroup.split('/').any(|component| component == "user.slice") {
        return false;
    }
    // Only the outermost pod counts, since a container may be allowed to create cgroups below its own.
    let mut words = cgroup.split(['/', '-', '.']).skip_while(|word| *word != "kubepods");
    let uid = words.find_map(|word| word.strip_prefix("pod"));
    uid.is_some_and(|uid| uid.len() == STATIC_POD_UID_LENGTH && uid.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

pub fn cgroup_version() -> u8 {
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() { 2 } else { 1 }
}

/// The name of a process's program, and whether a signal has stopped it.
pub fn name_and_stopped(pid: u32) -> Option<(String, bool)> {
    let stat = Process::new(pid.cast_signed()).ok()?.stat().ok()?;
    Some((stat.comm, matches!(stat.state, 'T' | 't')))
}

/// Waits until `find` finds none. Each that it does find is sent `insist`.
pub async fn await_end(find: impl Fn() -> Result<Vec<u32>>, insist: Option<Signal>, limit: Duration) -> Result<()> {
    let none_left = async || {
        let left = find()?;
        insist.into_iter().for_each(|insist| left.iter().for_each(|pid| signal(*pid, insist)));
        Ok(if left.is_empty() { Look::Done(()) } else { Look::Waiting(format!("processes {left:?} are still there")) })
    };
    wait_for(limit, none_left).await
}

/// A process that has already ended needs no signal.
pub fn signal(pid: u32, signal: Signal) {
    if pid > 1 {
        let _ = nix::sys::signal::kill(Pid::from_raw(pid.cast_signed()), signal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_as_the_kubelet_reads_them() {
        let words =
            ["kubelet", "--config=/a", "--config-dir", "/d", "--root_dir=/r=1", "--config", "/b"].map(String::from);
        assert_eq!(flag(&words, "config"), Some("/b"));
        assert_eq!(flag(&words, "config-dir"), Some("/d"));
        assert_eq!(flag(&words, "root-dir"), Some("/r=1"));
        assert_eq!(flag(&words, "kubelet"), None);
    }

    #[test]
    fn a_users_unit_does_not_pass_for_the_systems() {
        assert_eq!(unit_of("/system.slice/kubelet.service"), Some("kubelet.service"));
        assert_eq!(unit_of("/a.slice/a-b.slice/k3s.service/below"), Some("k3s.service"));
        assert_eq!(unit_of("/user.slice/user-1.slice/user@1.service/app.slice/k3s.service"), Some("user@1.service"));
        assert_eq!(unit_of("/system.slice/docker-1.scope/kubelet.slice/kubelet.service"), Some("docker-1.scope"));
    }

    #[test]
    fn a_process_outside_a_static_pod_is_ignored() {
        let own_command = command_line(std::process::id()).unwrap();
        assert!(runs_command(&Process::myself().unwrap(), &own_command));
        assert_eq!(running(&own_command).unwrap(), [0; 0]);
    }

    #[test]
    fn static_pods_are_recognized_under_both_cgroup_drivers() {
        let hash = "0123456789abcdef0123456789abcdef";
        let uuid = "01234567-89ab-cdef-0123-456789abcdef";
        for (cgroup, expected) in [
            (format!("/kubepods/burstable/pod{hash}/id"), true),
            (format!("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{hash}.slice/id.scope"), true),
            (format!("/system.slice/containerd.service/kubepods-pod{hash}.slice:cri-containerd:id"), true),
            (format!("/kubepods/pod{uuid}/id"), false),
            (format!("/kubepods.slice/kubepods-pod{}.slice/id.scope", uuid.replace('-', "_")), false),
            (format!("/kubepods/pod{uuid}/id/kubepods/pod{hash}"), false),
            (format!("/user.slice/user-1.slice/user@1.service/kubepods/pod{hash}"), false),
            ("/system.slice/etcd.service".into(), false),
        ] {
            assert_eq!(is_static_pod_cgroup(&cgroup), expected, "{cgroup}");
        }
    }

    #[test]
    fn variables_expand_as_in_a_pod_manifest() {
        let environment = [("IP".into(), "10.0.0.1".into())].into();
        for (word, expected) in [
            ("--urls=https://$(IP):1,$(IP)", "--urls=https://10.0.0.1:1,10.0.0.1"),
            ("$$(IP) $(UNSET) $IP $(IP $", "$(IP) $(UNSET) $IP $(IP $"),
        ] {
            assert_eq!(expand_variables(word, &environment), expected);
        }
    }
}
