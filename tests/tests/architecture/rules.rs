//! The rules. Each function returns a line for every breach, which says where it is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::graph::Graph;
use crate::source::Segments;

/// Top-level modules of the same rank.
pub struct Layer {
    pub modules: &'static [&'static str],
    /// Whether they may not use each other either.
    pub independent: bool,
}

fn evidence(graph: &Graph, from: &Segments, path: &str) -> String {
    format!("{} names {path}", graph.modules[from].file.display())
}

/// The uses that take part in a circle of sibling modules, each with its subtree. A module and its
/// ancestors may use each other freely.
pub fn circles(graph: &Graph) -> Vec<String> {
    let mut between_siblings = BTreeMap::new();
    for ((from, to), path) in &graph.edges {
        let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        if let (Some(user), Some(used)) = (from.get(..=shared), to.get(..=shared)) {
            between_siblings.entry((user, used)).or_insert_with(|| evidence(graph, from, path));
        }
    }
    let leads_to = |start, goal| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(at) = next.pop() {
            let onward = between_siblings.keys().filter(|(user, _)| *user == at);
            next.extend(onward.map(|&(_, used)| used).filter(|&used| seen.insert(used)));
        }
        seen.contains(goal)
    };
    let circular = between_siblings.iter().filter(|&(&(user, used), _)| leads_to(used, user));
    circular
        .map(|((user, used), why)| format!("{} -> {}: {why}", user.join("::"), used.join("::")))
        .collect()
}

/// Top-level modules that are in none of `layers`, which come top first, and uses that point up.
pub fn upward_uses(graph: &Graph, layers: &[Layer]) -> Vec<String> {
    let rank = |name: &String| layers.iter().position(|layer| layer.modules.contains(&&**name));
    let mut breaches = Vec::new();
    for module in graph.modules.keys() {
        if let [name] = &module[..]
            && rank(name).is_none()
        {
            breaches.push(format!("{name} is in no layer"));
        }
    }
    for ((from, to), path) in &graph.edges {
        let (Some(user), Some(used)) = (from.first(), to.first()) else { continue };
        let (Some(users_rank), Some(useds_rank)) = (rank(user), rank(used)) else { continue };
        let sideways = useds_rank == users_rank && user != used;
        if useds_rank < users_rank || sideways && layers[users_rank].independent {
            breaches.push(format!("{user} -> {used}: {}", evidence(graph, from, path)));
        }
    }
    breaches
}

/// The files with an `impl` block for a type, trait implementations too.
pub fn files_implementing<'a>(graph: &'a Graph, kind: &str) -> BTreeSet<&'a Path> {
    let modules = graph.modules.values().filter(|module| module.implemented.contains(kind));
    modules.map(|module| module.file.as_path()).collect()
}

/// The paths with `name` in them, in the modules that `is_checked` picks.
pub fn mentions(graph: &Graph, name: &str, is_checked: impl Fn(&[String]) -> bool) -> Vec<String> {
    let checked = graph.modules.iter().filter(|(path, _)| is_checked(path));
    let paths = checked
        .flat_map(|(from, module)| module.used.union(&module.named).map(move |path| (from, path)));
    paths
        .filter(|(_, path)| path.iter().any(|segment| segment == name))
        .map(|(from, path)| evidence(graph, from, &path.join("::")))
        .collect()
}
