//! Reading a crate: its modules, and the paths that each one names. Test-only code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::buffer::{Cursor, TokenBuffer};
use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ImplItem, Item, Lit, Meta, Token, Type, UseTree};

/// The segments of a path. A module's own path starts below the crate root, which is empty.
pub type Segments = Vec<String>;

/// What one module says, without its submodules.
#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// The names of the items that it defines.
    pub defined: BTreeSet<String>,
    /// The paths of its `use` declarations, by the name that each brings in.
    pub imports: BTreeMap<String, Segments>,
    /// The paths before each `::*`.
    pub globs: Vec<Segments>,
    /// The paths of every `use`, those inside functions too.
    pub used: BTreeSet<Segments>,
    /// Every other path, in code, attributes and macros.
    pub named: BTreeSet<Segments>,
    /// The types that it has `impl` blocks for.
    pub implemented: BTreeSet<String>,
}

/// Gives a file's text, if there is such a file.
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// Every module of the crate whose root file is `root`.
pub fn read_crate(root: &Path, read: ReadFile<'_>) -> BTreeMap<Segments, Module> {
    let mut reader = Reader { read, modules: BTreeMap::new() };
    reader.file(Vec::new(), root, root.parent().unwrap());
    reader.modules
}

struct Reader<'a> {
    read: ReadFile<'a>,
    modules: BTreeMap<Segments, Module>,
}

impl Reader<'_> {
    /// `folder` is where the files of the module's children are.
    fn file(&mut self, path: Segments, file: &Path, folder: &Path) {
        let text = (self.read)(file).unwrap_or_else(|| panic!("cannot read {}", file.display()));
        let parsed = syn::parse_file(&text).unwrap_or_else(|e| panic!("{}: {e}", file.display()));
        if !is_test_only(&parsed.attrs) {
            self.items(path, file, folder, &parsed.items);
        }
    }

    fn items(&mut self, path: Segments, file: &Path, folder: &Path, items: &[Item]) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items.iter().filter(|item| !is_test_only(attributes(item))) {
            match item {
                Item::Mod(child) => self.child(&path, file, folder, child),
                Item::Use(import) => each_import(&import.tree, Vec::new(), &mut |name, path| {
                    module.used.insert(path.clone());
                    match name {
                        Some(name) => drop(module.imports.insert(name, path)),
                        None => module.globs.push(path),
                    }
                }),
                _ => {
                    module.defined.extend(defined_name(item));
                    module.visit_item(item);
                }
            }
        }
        self.modules.insert(path, module);
    }

    fn child(&mut self, parent: &[String], file: &Path, folder: &Path, child: &syn::ItemMod) {
        let name = child.ident.unraw().to_string();
        let (path, own_folder) =
            ([parent, std::slice::from_ref(&name)].concat(), folder.join(&name));
        if let Some((_, items)) = &child.content {
            self.items(path, file, &own_folder, items);
        } else if let Some(given) = path_attribute(&child.attrs) {
            let file = file.with_file_name(given);
            self.file(path, &file, file.parent().unwrap());
        } else {
            let flat = folder.join(format!("{name}.rs"));
            let file = if (self.read)(&flat).is_some() { flat } else { own_folder.join("mod.rs") };
            self.file(path, &file, &own_folder);
        }
    }
}

impl Module {
    /// Finds the paths in the body of a macro or attribute, which has no known grammar.
    fn scan(&mut self, mut cursor: Cursor<'_>) {
        let mut path = Vec::new();
        while let Some((_, next)) = cursor.token_tree() {
            if let Some((ident, _)) = cursor.ident() {
                path.push(ident.unraw().to_string());
                if let Some(rest) = skip_separator(next) {
                    cursor = rest;
                    continue;
                }
            } else if let Some((inside, ..)) = cursor.any_group() {
                self.scan(inside);
            }
            if !path.is_empty() {
                self.named.insert(std::mem::take(&mut path));
            }
            cursor = next;
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !is_test_only(attributes(item)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_only(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_impl(&mut self, block: &syn::ItemImpl) {
        if let Type::Path(kind) = &*block.self_ty {
            self.implemented.extend(kind.path.segments.last().map(|last| last.ident.to_string()));
        }
        visit::visit_item_impl(self, block);
    }

    fn visit_item_use(&mut self, import: &syn::ItemUse) {
        each_import(&import.tree, Vec::new(), &mut |_, path| _ = self.used.insert(path));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.named.insert(path.segments.iter().map(|one| one.ident.unraw().to_string()).collect());
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` uses nothing of `a`.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(TokenBuffer::new2(call.tokens.clone()).begin());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        // `cfg(feature = "tokio")` and its kind name no item.
        if !list.path.is_ident("cfg") {
            self.visit_path(&list.path);
            self.scan(TokenBuffer::new2(list.tokens.clone()).begin());
        }
    }
}

/// The cursor after a `::`, if it is at one.
fn skip_separator(cursor: Cursor<'_>) -> Option<Cursor<'_>> {
    let (first, cursor) = cursor.punct()?;
    let (second, cursor) = cursor.punct()?;
    ((first.as_char(), second.as_char()) == (':', ':')).then_some(cursor)
}

/// Calls `found` with each path in a `use` tree, and the name that it brings in. A glob has none.
fn each_import(tree: &UseTree, prefix: Segments, found: &mut dyn FnMut(Option<String>, Segments)) {
    let extended = |ident: &syn::Ident| match ident.unraw().to_string() {
        name if name == "self" && !prefix.is_empty() => prefix.clone(),
        name => [prefix.clone(), vec![name]].concat(),
    };
    match tree {
        UseTree::Path(step) => each_import(&step.tree, extended(&step.ident), found),
        UseTree::Name(leaf) => found(extended(&leaf.ident).pop(), extended(&leaf.ident)),
        UseTree::Rename(leaf) => found(Some(leaf.rename.to_string()), extended(&leaf.ident)),
        UseTree::Glob(_) => found(None, prefix),
        UseTree::Group(group) => {
            group.items.iter().for_each(|tree| each_import(tree, prefix.clone(), found));
        }
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|parts| parts.iter().any(needs_test)),
            _ => matches!(condition, Meta::Path(path) if path.is_ident("test")),
        }
    }
    attributes.iter().any(|attribute| needs_test(&attribute.meta))
}

fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Union(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

fn defined_name(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(ident.unraw().to_string())
}
