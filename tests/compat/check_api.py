"""Checks that each library crate still has the public Rust API of a release.

Additions and deprecations pass. cargo-semver-checks finds most breaks. It sees neither the types in
a signature nor what is re-exported from another crate, so those are compared here.
usage: check_api.py CARGO_SEMVER_CHECKS RELEASE_FOLDER
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CARGO = os.environ.get("CARGO", "cargo")
FLAGS = (
    "-Z unstable-options --output-format json --cap-lints allow "
    "--document-private-items --document-hidden-items"
)
REEXPORT = "re-export"


def document(root: Path, env: dict[str, str]) -> dict[str, Path]:
    """Runs rustdoc on a workspace, and gives the JSON file of each library that is published."""
    env = {**os.environ, **env, "RUSTDOC": str(HERE / "rustdoc-json"), "RUSTDOCFLAGS": FLAGS}
    command = [CARGO, "metadata", "--no-deps", "--format-version=1"]
    workspace = json.loads(subprocess.check_output(command, cwd=root, env=env))
    files = {
        package["name"]: Path(workspace["target_directory"]) / f"doc/{target['name']}.json"
        for package in workspace["packages"]
        for target in package["targets"]
        if package["publish"] != [] and "lib" in target["kind"]
    }
    # These give the dependencies the features that `make lint` has checked them with already.
    targets = ["--workspace", "--all-features", "--lib", "--examples"]
    subprocess.run([CARGO, "doc", "--locked", "--no-deps", *targets], cwd=root, env=env, check=True)
    return files


class Crate:
    """One file of rustdoc's JSON."""

    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_text())
        self.aliases: dict[int, str] = {}

    def use_names_of(self, release: "Crate") -> None:
        """Calls a renamed type by its released name, if it is still exported under that."""
        released = {item["name"] for item in release.json["index"].values()}
        for item in self.public(list(self.json["index"])):
            use = item["inner"].get("use")
            target = use and self.json["index"].get(str(use["id"]))
            if target and use["name"] in released and target["name"] != use["name"]:
                self.aliases[use["id"]] = use["name"]

    def signatures(self) -> dict[str, object]:
        """The types in each public item, by every path that reaches it."""
        root = self.json["index"][str(self.json["root"])]
        return dict(self.walk(root, root["name"], ""))

    def public(self, ids: list[int | None]) -> Iterator[Any]:
        items = (self.json["index"].get(str(number)) for number in ids)
        return (item for item in items if item and item["visibility"] in ("public", "default"))

    def walk(self, item: Any, path: str, owner: str) -> Iterator[tuple[str, object]]:
        ((kind, inner),) = item["inner"].items()
        if kind == "function":
            inputs = [parameter for _name, parameter in inner["sig"]["inputs"]]
            yield path, self.plain([inputs, inner["sig"]["output"]], owner)
        elif kind == "struct_field":
            yield path, self.plain(inner, owner)
        elif kind in ("constant", "static", "assoc_const", "type_alias"):
            yield path, self.plain(inner["type"], owner)
        else:
            if kind in ("struct", "enum", "union"):
                owner = self.aliases.get(item["id"], item["name"])
            for member in self.public(self.members(kind, inner)):
                if use := member["inner"].get("use"):
                    yield from self.follow(use, path)
                else:
                    yield from self.walk(member, f"{path}::{member['name']}", owner)

    def members(self, kind: str, inner: Any) -> list[int | None]:
        if kind in ("module", "trait"):
            return list(inner["items"])
        if kind not in ("struct", "enum", "union", "variant"):
            return []
        found = [*inner.get("variants", []), *inner.get("fields", [])]
        match inner.get("kind"):
            case {"tuple": fields} | {"plain": {"fields": fields}} | {"struct": {"fields": fields}}:
                found += fields
        for block in self.public(inner.get("impls", [])):
            if block["inner"]["impl"]["trait"] is None:
                found += block["inner"]["impl"]["items"]
        return found

    def follow(self, use: Any, module: str) -> Iterator[tuple[str, object]]:
        path = module if use["is_glob"] else f"{module}::{use['name']}"
        target = self.json["index"].get(str(use["id"]))
        if target and target["crate_id"] == 0:
            yield from self.walk(target, path, "")
        else:
            yield f"{module}::{use['name']}", REEXPORT

    def plain(self, node: Any, owner: str) -> object:
        """A type without what may change freely: ids, lifetimes, and how a path is spelled."""
        match node:
            case {"generic": "Self"} if owner:
                return owner
            case {"resolved_path": path}:
                return self.plain(path, owner)
            case {"id": number, "path": spelled, "args": args}:
                defined = self.json["paths"].get(str(number))
                name = defined["path"][-1] if defined else spelled.split("::")[-1]
                name = self.aliases.get(number, name)
                arguments = self.plain(args, owner)
                return [name, arguments] if arguments and name != owner else name
            case dict():
                kept = {k: self.plain(v, owner) for k, v in node.items() if k != "lifetime"}
                return {key: value for key, value in kept.items() if value}
            case list():
                return [value for value in (self.plain(item, owner) for item in node) if value]
        return node


def type_changes(old_file: Path, new_file: Path) -> list[str]:
    release, current = Crate(old_file), Crate(new_file)
    current.use_names_of(release)
    old, new = release.signatures(), current.signatures()
    if not old:
        return [f"{old_file} has no public item that could be compared"]
    return [
        f"{path} was\n    {json.dumps(was)}\n  and is\n    {json.dumps(new[path])}"
        if path in new
        else f"{path} is gone"
        for path, was in old.items()
        if path not in new or (new[path] != was and REEXPORT not in (was, new[path]))
    ]


def main() -> None:
    tool, release = sys.argv[1], Path(sys.argv[2])
    old = document(release, {"CARGO_TARGET_DIR": str(release / "target")})
    new = document(HERE.parent.parent, {})
    if not old:
        sys.exit(f"{release} has no library")
    broken = [name for name in old if name not in new]
    for name in sorted(old.keys() & new.keys()):
        print(f"== {name}", flush=True)
        files = ["--baseline-rustdoc", str(old[name]), "--current-rustdoc", str(new[name])]
        command = [tool, "semver-checks", "--release-type", "minor", *files]
        status = subprocess.run(command, check=False).returncode
        changes = type_changes(old[name], new[name])
        for change in changes:
            print(f"  {change}", flush=True)
        if status or changes:
            broken.append(name)
    if broken:
        sys.exit(f"The released API is broken in: {', '.join(broken)}")
    print(f"The released API of {len(old)} crates is intact.")


if __name__ == "__main__":
    main()
