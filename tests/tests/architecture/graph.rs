//! Which module uses which: each path is followed to the module that defines its item.

use std::collections::BTreeMap;
use std::path::Path;

use crate::source::{self, Module, ReadFile, Segments};

/// The modules of one crate, and their uses of each other.
pub struct Graph {
    pub modules: BTreeMap<Segments, Module>,
    /// By the using and the used module, one of the paths that make the use.
    pub edges: BTreeMap<(Segments, Segments), String>,
}

/// What a name or path stands for.
#[derive(Clone)]
enum Meaning {
    Module(Segments),
    /// An item of this module.
    Item(Segments),
}

/// The lookups in progress, by module and name. Globs can lead in a circle.
type Pending = Vec<(Segments, String)>;

impl Graph {
    pub fn new(root: &Path, read: ReadFile<'_>) -> Self {
        let mut graph = Self { modules: source::read_crate(root, read), edges: BTreeMap::new() };
        let mut edges = BTreeMap::new();
        for (from, module) in &graph.modules {
            let imports = module.used.iter().map(|path| (path, true));
            for (path, is_import) in imports.chain(module.named.iter().map(|path| (path, false))) {
                for to in graph.uses(from, path, is_import).into_iter().filter(|to| to != from) {
                    edges.entry((from.clone(), to)).or_insert_with(|| path.join("::"));
                }
            }
        }
        graph.edges = edges;
        graph
    }

    /// The modules that a path leads through, and the one that defines what it ends at.
    fn uses(&self, from: &Segments, path: &[String], is_import: bool) -> Vec<Segments> {
        let steps = (1..=path.len()).map_while(|len| self.resolve(from, &path[..len], &mut vec![]));
        let uses = steps.filter_map(|meaning| match meaning {
            // In code, a lone name that is also a module's is that of a variable or a function.
            Meaning::Module(_) if path.len() == 1 && !is_import => None,
            Meaning::Module(module) | Meaning::Item(module) => Some(module),
        });
        uses.collect()
    }

    /// `None` for what is local, or belongs to another crate.
    fn resolve(&self, from: &Segments, path: &[String], pending: &mut Pending) -> Option<Meaning> {
        let mut at = from.clone();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => at.clear(),
                "self" => {}
                "super" => drop(at.pop()),
                _ => match self.look_up(&at, name, pending) {
                    Some(Meaning::Module(module)) => at = module,
                    Some(item) => return Some(item),
                    None if index == 0 => return None,
                    // A macro defines it there, or it is re-exported from another crate.
                    None => return Some(Meaning::Item(at)),
                },
            }
        }
        Some(Meaning::Module(at))
    }

    fn look_up(&self, at: &Segments, name: &str, pending: &mut Pending) -> Option<Meaning> {
        let (module, child) = (&self.modules[at], [at.as_slice(), &[name.into()]].concat());
        let lookup = (at.clone(), name.to_owned());
        if self.modules.contains_key(&child) {
            return Some(Meaning::Module(child));
        } else if module.defined.contains(name) {
            return Some(Meaning::Item(at.clone()));
        } else if pending.contains(&lookup) {
            return None;
        }
        pending.push(lookup);
        let found = match module.imports.get(name) {
            Some(path) => self.resolve(at, path, pending),
            None => module.globs.iter().find_map(|glob| match self.resolve(at, glob, pending)? {
                Meaning::Module(source) => self.look_up(&source, name, pending),
                Meaning::Item(_) => None,
            }),
        };
        pending.pop();
        found
    }
}
