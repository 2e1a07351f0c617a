//! What `docs/internals/architecture.md` says of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path below the crate, such as `engine::remove::send`.
type Module = Vec<String>;

/// Every file of `src/`, without its comments, strings and tests.
fn sources() -> BTreeMap<Module, String> {
    let mut files = BTreeMap::new();
    read_folder(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut files,
    );
    files
}

fn read_folder(folder: &Path, module: &[String], files: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = [module, std::slice::from_ref(&name)].concat();
        match name.as_str() {
            _ if path.is_dir() => read_folder(&path, &child, files),
            "tests" | "properties" | "differential" | "main" => {}
            "mod" | "lib" => drop(files.insert(module.to_vec(), code_of(&path))),
            _ => drop(files.insert(child, code_of(&path))),
        }
    }
}

fn code_of(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    let lines = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap()
        .lines();
    let code = Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//")));
    code.join("\n")
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_')
}

/// The paths that a file's `use` statements name, from the crate's root.
fn imports(module: &Module, code: &str, all: &BTreeMap<Module, String>) -> Vec<Module> {
    let statements = code.split(';').filter_map(|statement| {
        let (before, tree) = statement.rsplit_once("use ")?;
        (before.is_empty() || before.ends_with([' ', '\n'])).then_some(tree)
    });
    let from_root = |path: Module| {
        let supers = path.iter().take_while(|name| *name == "super").count();
        match path.first()?.as_str() {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([module, &path[1..]].concat()),
            "super" => Some([&module[..module.len() - supers], &path[supers..]].concat()),
            _ => all
                .contains_key(&[module, &path[..1]].concat())
                .then(|| [&module[..], &path].concat()),
        }
    };
    statements
        .flat_map(paths_in)
        .filter_map(from_root)
        .collect()
}

/// `a::{b, c::d}` is `a::b` and `a::c::d`.
fn paths_in(tree: &str) -> Vec<Module> {
    let (mut paths, mut path, mut open) = (Vec::new(), Module::new(), Vec::new());
    for piece in format!("{tree},").split_inclusive(['{', '}', ',']) {
        let before = path.len();
        path.extend(
            words(piece)
                .filter(|word| !word.is_empty())
                .take_while(|word| *word != "as")
                .map(String::from),
        );
        if piece.ends_with('{') {
            open.push(path.len());
            continue;
        }
        paths.extend((path.len() > before).then(|| path.clone()));
        open.pop_if(|_| piece.ends_with('}'));
        path.truncate(open.last().copied().unwrap_or(0));
    }
    paths
}

/// The file that defines what a path names, through any `pub use` of a folder.
fn defined_in(path: &Module, all: &BTreeMap<Module, String>) -> Module {
    let depth = (0..=path.len())
        .rfind(|depth| all.contains_key(&path[..*depth]))
        .unwrap();
    let file = path[..depth].to_vec();
    let is_passed_on = |used: &Module| {
        used.starts_with(&file) && used.len() > depth + 1 && used.last() == path.get(depth)
    };
    match imports(&file, &all[&file], all)
        .into_iter()
        .find(is_passed_on)
    {
        Some(origin) => defined_in(&origin, all),
        None => file,
    }
}

/// What is left of the modules when those that are in no circle have been taken away.
/// Within each folder, a subfolder counts as one.
fn circles(all: &BTreeMap<Module, String>) -> BTreeSet<(String, String)> {
    let mut edges = BTreeSet::new();
    for (from, code) in all {
        for to in imports(from, code, all)
            .iter()
            .map(|path| defined_in(path, all))
        {
            if let Some(fork) = from.iter().zip(&to).position(|(one, other)| one != other) {
                edges.insert((from[..=fork].join("/"), to[..=fork].join("/")));
            }
        }
    }
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|(next, _)| next == to) && before.iter().any(|(_, last)| last == from)
        });
        if edges == before {
            return edges;
        }
    }
}

#[test]
fn the_rules_know_nothing_of_tokio_http_clocks_or_the_disk() {
    let impure = "async await tokio tower http hyper Client Instant SystemTime Clock fs redb Store Mutex tracing fastrand engine cluster triggers upstream";
    let rules = Vec::from_iter(
        sources()
            .into_iter()
            .filter(|(module, _)| module.starts_with(&["rules".into()])),
    );
    assert!(rules.len() > 20);
    for (module, code) in rules {
        let code = code.split('"').step_by(2).collect::<String>();
        assert_eq!(
            words(&code).find(|word| impure.split(' ').any(|it| it == *word)),
            None,
            "{module:?}"
        );
        assert!(!code.contains("::now("), "{module:?}");
    }
}

#[test]
fn only_four_files_of_the_engine_send_a_removal() {
    let senders = [
        "deregister_at_agent",
        "add_failing_check",
        "deregister_in_catalog",
        "remove_unchanged",
        "remove_if_unchanged",
    ];
    let mut sources = sources();
    sources.retain(|_, code| words(code).any(|word| senders.contains(&word)));
    let files = sources
        .keys()
        .map(|module| module.join("/"))
        .filter(|file| !file.starts_with("consul/"));
    assert_eq!(
        Vec::from_iter(files),
        [
            "engine/batch/transactions",
            "engine/eject",
            "engine/register",
            "engine/remove/send"
        ]
    );
}

#[test]
fn no_files_or_folders_import_each_other_in_a_circle() {
    assert_eq!(circles(&sources()), BTreeSet::new());
}

#[test]
fn a_circle_is_found_even_through_a_folders_own_exports() {
    let files = [
        ("", ""),
        ("a", "mod x; pub use x::{One, Two};"),
        ("a/x", "use super::y::Three;"),
        ("a/y", "use crate::{a::Two, b::Four};"),
        ("b", ""),
    ];
    let module = |path: &str| Vec::from_iter(path.split_terminator('/').map(String::from));
    let all = BTreeMap::from(files.map(|(path, code)| (module(path), code.to_owned())));
    assert_eq!(
        circles(&all),
        [("a/x".into(), "a/y".into()), ("a/y".into(), "a/x".into())].into()
    );
}
