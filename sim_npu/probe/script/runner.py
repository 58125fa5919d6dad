"""Asks a real Ascend NPU the questions on which sim-npu's rules rest by inference.

It needs Python 3.8 or later and torch_npu. It uses the first two devices that
ASCEND_RT_VISIBLE_DEVICES lists, or the only one. Each question is asked in a process of its own.
The answers go to one JSON file, with the chip and the versions but no names of hosts, users or
files, and nothing is sent anywhere. Run it again to go on where it stopped.

Some questions may hang or fault a device. They come last, and --safe leaves them out: use that on
a machine that others are using.

Compare the answers on any machine, with `sim-npu probe answers.json`.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, Sequence

from sim_npu.probe.script.asking import QUESTIONS
from sim_npu.probe.script.outcomes import NOT_ASKED, VALUE, Answer, machine, told
from sim_npu.probe.script.processes import STOPPING, ask_apart, save

FORMAT, VERSION = "sim-npu probe", 1
SETTINGS = (
    *("ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE", "INF_NAN_MODE_ENABLE", "HCCL_BUFFSIZE"),
    *("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_NO_NPU_MEMORY_CACHING", "STREAMS_PER_DEVICE"),
    *("TRITON_ALL_BLOCKS_PARALLEL", "TRITON_INTERPRET", "RANK_TABLE_FILE"),
    *("INF_NAN_MODE_FORCE_DISABLE", "HCCL_OP_EXPANSION_MODE"),
)
"""The questions are about the defaults, so these are unset."""
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HCCL_SOCKET_IFNAME": "lo",
    "HCCL_IF_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
}
WARNING_SECONDS = 10


class Stop(Exception):
    """A reason not to ask, which the user can mend."""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help="ask these, even if they have answers; 'triton_*' is a pattern")
    add("--answers", default="answers.json", help="the file to save in (default: %(default)s)")
    add("--safe", action="store_true", help="leave out what may hang or fault a device")
    add("--seconds", type=float, default=180, help="each question's limit (default: %(default)s)")
    add("--list", action="store_true", help="show the questions, and ask none")
    add("--verbose", action="store_true", help="show what the questions' processes print")
    options = parser.parse_args(argv)
    if not 0 < options.seconds <= 86400:
        parser.error("--seconds must be above 0, and at most a day")
    for pattern in options.names:
        if not fnmatch.filter(QUESTIONS, pattern):
            parser.error(f"there is no question {pattern!r}; --list shows them")
    return options


def chosen(patterns: Sequence[str]) -> list[str]:
    """The risky ones come last."""
    names = [x for x in QUESTIONS if any(fnmatch.fnmatch(x, each) for each in patterns or ["*"])]
    return sorted(names, key=lambda name: (QUESTIONS[name].risky, QUESTIONS[name].devices))


def describe(answer: Answer) -> str:
    if answer["kind"] == VALUE:
        return json.dumps(answer["value"])
    return f"{answer['kind']}: {answer.get('text', '')}"


def opened(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    """The record of this machine, with the answers that it has given before."""
    survey = ask_apart(machine, 1, options.seconds, options.verbose)
    if survey["kind"] != VALUE:
        raise Stop(f"Cannot ask anything: {survey['text']}. It needs torch_npu and a free device.")
    record = {"format": FORMAT, "version": VERSION, **survey["value"], "answers": {}}
    if path.exists():
        try:
            old = json.loads(path.read_bytes())
            same = all(old[key] == record[key] for key in ("format", "version", "chip", "versions"))
            record["answers"] = {x: dict(y, kind=y["kind"]) for x, y in old["answers"].items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            same = False
        if not same:
            raise Stop(f"{path} is not from this chip and these versions. Name another --answers.")
    return record


def warn(names: list[str]) -> None:
    print(f"\nThe last {len(names)} may hang or fault the device: {', '.join(names)}.")
    if sys.stdout.isatty():
        print(f"Press Ctrl-C within {WARNING_SECONDS} seconds to leave them out, as --safe does.")
        time.sleep(WARNING_SECONDS)


def ask_all(path: Path, options: argparse.Namespace) -> None:
    record = opened(path, options)
    answers = record["answers"]
    known = {name for name, each in answers.items() if each["kind"] != NOT_ASKED}
    names = [name for name in chosen(options.names) if options.names or name not in known]
    risky = [name for name in names if QUESTIONS[name].risky and not options.safe]
    print(f"{record['chip']}: {len(names)} questions.")
    if known and not options.names:
        print(f"It keeps the {len(known)} answers in {path.name}. Delete that to start afresh.")
    if risky:
        print(f"The last {len(risky)} may hang or fault the device. --safe leaves them out.")
    save(path, record)
    for name in names:
        each = QUESTIONS[name]
        if [name] == risky[:1]:
            warn(risky)
        if each.risky and options.safe:
            result = told(NOT_ASKED, "--safe left it out")
        elif each.devices > record["devices"]:
            result = told(NOT_ASKED, "it needs two devices")
        else:
            result = ask_apart(each.ask, each.devices, options.seconds, options.verbose)
        if result["kind"] != NOT_ASKED or name not in known:
            answers[name] = result
            save(path, record)
        print(f"{name:<24}{describe(result)[:120]}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    if options.list:
        for name in chosen(options.names):
            print(f"{name:<24}{'(risky) ' * QUESTIONS[name].risky}{QUESTIONS[name].claim}")
        return 0
    for name in SETTINGS:
        os.environ.pop(name, None)
    os.environ.update(LOOPBACK)
    for number in STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    path = Path(options.answers).expanduser()
    try:
        ask_all(path.resolve(), options)
    except KeyboardInterrupt:
        print(f"\nStopped. The answers so far are in {path}. Run this again to go on.")
        return 130
    except Stop as reason:
        print(reason, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Cannot go on with {path}: {error.strerror}.", file=sys.stderr)
        return 2
    print(f"\nThe answers are in {path}. Compare them with: sim-npu probe {path}")
    return 0
