//! Which of a DaemonSet's outdated pods go now, under the `auto` strategy.

use std::collections::BTreeMap;

use quanty_api::Amount;

const MOST_AT_ONCE: usize = 250;

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub is_node_ready: bool,
    pub is_current: bool,
    pub is_available: bool,
    pub is_terminating: bool,
}

/// `desired` counts the nodes that should have a pod, so that one between two pods still counts as unavailable.
pub fn choose<'a>(pods: &'a [Pod], desired: usize, max_unavailable: Option<&str>) -> Result<Vec<&'a Pod>, String> {
    let mut nodes: BTreeMap<&str, Vec<&Pod>> = BTreeMap::new();
    pods.iter().for_each(|pod| nodes.entry(&pod.node).or_default().push(pod));
    let amount = max_unavailable.filter(|text| !["0", "0%"].contains(text)).unwrap_or("10%");
    let budget = Amount::Text(amount.into()).hundredths_of(desired.max(nodes.len()))?.div_ceil(100);
    let (mut unavailable, mut broken, mut candidates) = (desired.saturating_sub(nodes.len()), Vec::new(), Vec::new());
    for mut here in nodes.into_values().filter(|here| here.iter().all(|pod| pod.is_node_ready)) {
        here.retain(|pod| !pod.is_terminating);
        match here[..] {
            [pod] if pod.is_current => unavailable += usize::from(!pod.is_available),
            [pod] if pod.is_available => candidates.push(pod),
            [pod] => broken.push(pod),
            _ => unavailable += 1,
        }
    }
    candidates.truncate(budget.saturating_sub(unavailable));
    Ok(broken.into_iter().chain(candidates).take(MOST_AT_ONCE).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a node: an outdated pod, a `c`urrent one, a `s`tarting, `b`roken or `t`erminating one, or `x` offline.
    fn chosen(nodes: &str, desired: usize, max_unavailable: Option<&str>) -> Result<String, String> {
        let pod = |(index, letter): (usize, char)| Pod {
            name: letter.into(),
            uid: String::new(),
            node: format!("{index:03}"),
            is_node_ready: letter != 'x',
            is_current: "cs".contains(letter),
            is_available: !"sb".contains(letter),
            is_terminating: letter == 't',
        };
        let pods: Vec<Pod> = nodes.chars().enumerate().map(pod).collect();
        Ok(choose(&pods, desired, max_unavailable)?.iter().map(|pod| &*pod.name).collect())
    }

    #[test]
    fn the_budget_is_openyurts() {
        let fleet = "o".repeat(19) + "xxxx";
        for amount in [None, Some("0"), Some("0%"), Some("3")] {
            assert_eq!(chosen(&fleet, 23, amount).unwrap(), "ooo");
        }
        assert_eq!(chosen("ooocstb", 7, Some("3")).unwrap(), "bo");
        assert_eq!(chosen("oo", 3, Some("1")).unwrap(), "");
        assert!(["", "2.5%", "two"].iter().all(|amount| chosen("o", 1, Some(amount)).is_err()));
    }
}
