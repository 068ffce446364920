"""Plants faults in a copy of the engine, one at a time, and checks that the simulator finds each."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
COPY = TARGET / "planted"


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "a commit leaves no redo record",
        "state/journal.rs",
        "file.count.store(targets.len() as u64, Release);",
        "",
    ),
    Fault(
        "a new link goes on from where the old one was",
        "peers/conn.rs",
        "= (SendCursor::new(&self.log), !self",
        "= (self.cursor, !self",
    ),
    Fault(
        "peers are not told when a port clears",
        "datapath/backpressure.rs",
        "peers.resend_map(bound.ip());",
        "if congested { peers.resend_map(bound.ip()); }",
    ),
    Fault(
        "credit wakes no sender",
        "datapath/commit.rs",
        "if news.made_room {",
        "if false {",
    ),
    Fault(
        "a socket that has been read grants no room",
        "datapath/backpressure.rs",
        "if sockets[id].receive.ledger.has_waiters() {",
        "if false {",
    ),
    Fault(
        "a request for room outlives its link",
        "datapath/grants.rs",
        "Event::Void => void(sockets, peers, id, cx.now),",
        "Event::Void => {}",
    ),
    Fault(
        "a message passes those in its port's backlog",
        "peers/queues.rs",
        "if self.backlogs().has(port) { 0 }",
        "if false { 0 }",
    ),
    Fault(
        "a pause gives no credit back",
        "engine/tending.rs",
        "if tables.peers[id].pause.is_some() {",
        "if false {",
    ),
    Fault(
        "a forgotten connection loses its sequence numbers",
        "engine/teardown.rs",
        "Sequences::Kept",
        "Sequences::Lost",
    ),
    Fault(
        "a kernel's last messages are not read before its link is closed",
        "engine/actions.rs",
        "while let Some(row) = tables.links.find(kind, link) {",
        "while let Some(row) = tables.links.find(kind, link).filter(|_| false) {",
    ),
    Fault(
        "a new daemon does not repeat the last one's wake-ups",
        "engine/recovery.rs",
        "sockets.wake_after_restart(&committed, id);",
        "",
    ),
    Fault(
        "a new daemon shows what an operation held back",
        "engine/recovery.rs",
        "tables.sockets.recover_gates();",
        "",
    ),
    Fault(
        "a thread may begin a request that was refused for it",
        "datapath/operations/verdicts.rs",
        "socket.page.revoked.store(socket.receive.mark().delivered, SeqCst);",
        "",
    ),
]


def copy_sources() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, names.split("\0")):
        (COPY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, COPY / name)


def simulate() -> list[str]:
    """What each failing test of the simulator says."""
    env = {**os.environ, "CARGO_TARGET_DIR": str(TARGET / "planted-build"), "RUST_BACKTRACE": "0"}
    test = ["cargo", "test", "--quiet", "--package", "rdsd", "--lib"]
    build = subprocess.run([*test, "--no-run"], cwd=COPY, env=env, capture_output=True, text=True)
    if build.returncode:
        sys.exit(f"the copy does not build:\n{build.stderr}")
    run = subprocess.run([*test, "sim::"], cwd=COPY, env=env, capture_output=True, text=True)
    failures = re.findall(r"thread '(sim::\S+)'.* panicked at .*\n(.*)", run.stdout)
    if run.returncode and not failures:
        sys.exit(f"the simulator failed without a verdict:\n{run.stdout}{run.stderr}")
    return [f"{name}: {message[:100]}" for name, message in failures]


def main() -> None:
    copy_sources()
    if failures := simulate():
        sys.exit(f"the simulator fails with no fault planted: {failures}")
    missed = 0
    for fault in FAULTS:
        path = COPY / "rdsd/src" / fault.file
        source = path.read_text()
        if source.count(fault.right) != 1:
            sys.exit(f"{fault.file} must have this exactly once: {fault.right}")
        path.write_text(source.replace(fault.right, fault.wrong))
        failures = simulate()
        path.write_text(source)
        print(f"{'found' if failures else 'MISSED'}: {fault.what}", flush=True)
        print("".join(f"    {failure}\n" for failure in failures[:2]), end="", flush=True)
        missed += not failures
    sys.exit(f"the simulator missed {missed} of {len(FAULTS)} faults" if missed else 0)


if __name__ == "__main__":
    main()
