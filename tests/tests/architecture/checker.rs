//! The checker itself, on made-up crates.

use std::path::Path;

use crate::graph::Graph;
use crate::rules::{self, Layer};

/// A crate of these files, whose root is `lib.rs`.
fn files(files: &[(&str, &str)]) -> Graph {
    let text = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path);
    Graph::new(Path::new("lib.rs"), &|path| text(path).map(|(_, text)| text.to_string()))
}

fn one_file(text: &str) -> Graph {
    files(&[("lib.rs", text)])
}

/// The part of each breach that names the modules.
fn pairs(breaches: Vec<String>) -> Vec<String> {
    breaches.iter().map(|line| line.split(": ").next().unwrap().to_owned()).collect()
}

/// The circles of a crate in which `b` uses `a`, and `a` has this body.
fn circles_with(body: &str) -> Vec<String> {
    pairs(rules::circles(&one_file(&format!(
        "pub use b::{{B, B as Renamed}};
         pub use b::inner::*;
         pub struct Root;
         mod a {{ pub struct A; {body} }}
         mod b {{ use crate::a::A; pub struct B; pub mod inner {{ pub fn deep() {{}} }} }}"
    ))))
}

#[test]
fn finds_a_circle_however_the_use_is_written() {
    for body in [
        "use crate::b::B;",
        "use super::b;",
        "use crate::{Root, b::{self as other}};",
        "use crate::b::*;",
        "use crate::B;",
        "use super::Renamed;",
        "use crate::deep;",
        "use super::*; fn f(_: B) {}",
        "fn f() { use crate::b::B; }",
        "fn f() { crate::b::inner::deep() }",
        "fn f(_: Vec<super::B>) {}",
        "fn f() { println!(\"{:?}\", [crate::b::B]) }",
        "macro_rules! m { () => { $crate::B } }",
        "#[derive(Parser)] struct S { #[arg(value_parser = crate::deep)] field: u8 }",
        "mod child { use super::super::b::B; }",
        "#[cfg(not(test))] use crate::b::B;",
        "#[cfg(any(test, unix))] use crate::b::B;",
    ] {
        assert_eq!(circles_with(body), ["a -> b", "b -> a"], "{body}");
    }
}

#[test]
fn sees_no_circle_in_ancestors_tests_comments_or_other_crates() {
    for body in [
        "use crate::Root;",
        "use super::*; fn f(b: Root) -> Root { b }",
        "mod child { use super::A; } use child::*;",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "#[cfg(all(test, unix))] use crate::b::B;",
        "impl A { #[cfg(test)] fn f(_: crate::B) {} }",
        "/// See [`crate::b::B`].\nconst TEXT: &str = \"crate::b::B\";",
        "use elsewhere::b::B; fn f() { b::B }",
    ] {
        assert_eq!(circles_with(body), [""; 0], "{body}");
    }
}

#[test]
fn names_every_step_of_a_long_circle_in_nested_files_and_nothing_else() {
    let graph = files(&[
        ("lib.rs", "mod outer; #[cfg(test)] mod absent;"),
        ("outer/mod.rs", "mod a; mod b; #[path = \"third.rs\"] mod c; mod d;"),
        ("outer/a.rs", "mod leaf;"),
        ("outer/a/leaf.rs", "use crate::outer::b;"),
        ("outer/b.rs", "use super::{c, d};"),
        ("outer/third.rs", "use super::a;"),
        ("outer/d.rs", ""),
    ]);
    assert_eq!((graph.modules.len(), graph.edges.len()), (7, 8));
    assert_eq!(
        rules::circles(&graph),
        [
            "outer::a -> outer::b: outer/a/leaf.rs names crate::outer::b",
            "outer::b -> outer::c: outer/b.rs names super::c",
            "outer::c -> outer::a: outer/third.rs names super::a",
        ]
    );
}

#[test]
fn finds_uses_that_point_up_or_between_independent_modules_and_modules_in_no_layer() {
    let layers = [
        Layer { modules: &["top", "beside"], independent: false },
        Layer { modules: &["left", "right"], independent: true },
        Layer { modules: &["bottom"], independent: false },
    ];
    let graph = one_file(
        "pub use top::Top;
         mod top { pub struct Top; use crate::{beside, left, bottom}; }
         mod beside {}
         mod left { use crate::{bottom, right}; mod child { use crate::left; } }
         mod right {}
         mod bottom { mod child { fn f(_: crate::Top) {} } }
         mod stray {}",
    );
    let breaches = pairs(rules::upward_uses(&graph, &layers));
    assert_eq!(breaches, ["stray is in no layer", "bottom -> top", "left -> right"]);
}

#[test]
fn counts_the_files_that_implement_a_type() {
    let graph = files(&[
        ("lib.rs", "mod a; mod b; mod c; impl Engine {} mod inline { impl super::Engine {} }"),
        ("a.rs", "impl<T> Drop for crate::Engine<T> {}"),
        ("b.rs", "impl From<Engine> for Other {}"),
        ("c.rs", "#[cfg(test)] impl Engine {}"),
    ]);
    assert_eq!(
        rules::files_implementing(&graph, "Engine"),
        ["a.rs", "lib.rs"].map(Path::new).into()
    );
}

#[test]
fn finds_a_crate_that_is_named_where_it_may_not_be() {
    let graph = one_file(
        "mod free { use tokio::time; }
         mod a { use tokio as runtime; }
         mod b { fn f() { ::tokio::spawn(g()); } }
         mod c { fn f() { tokio::select! {} } }
         mod d { #[cfg(test)] use tokio::time; /** Not tokio. */ fn f() {} }",
    );
    assert_eq!(
        rules::mentions(&graph, "tokio", |module| module != ["free"]),
        ["lib.rs names tokio", "lib.rs names tokio::spawn", "lib.rs names tokio::select"]
    );
}
