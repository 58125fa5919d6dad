"""Random programs, each step both a line of PyTorch and some actions on the model.

A program grows step by step, and wherever the model sees a hazard, some wait is put before that
step. So it is clean. Half of the programs then lose one wait, or have it misdirected.
"""

import random
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tests.torch_backend.ordering.model import ROWS, Hazard, Model, Unspecified, View, judge

DEVICES = {"s": 0, "u": 1}
FLOOD = 300  # More slices, streams or copies than any fixed limit is likely to remember.
# Subscripts of a 4 x 4 tensor, by the shape that they give.
DENSE = {
    (4, 4): [""],
    (2, 4): ["[:2]", "[1:3]", "[2:]"],
    (4,): [f"[{row}]" for row in range(4)],
    (): [f"[{row}, {column}]" for row in range(4) for column in range(4)],
}
STRIDED = {
    (4, 4): [".T"],
    (2, 4): ["[::2]", "[1::2]", ".T[:2]", ".T[1::2]"],
    (4,): [".diagonal()", *(f"[:, {column}]" for column in range(4))],
    (2, 2): ["[:2, :2]", "[:2, 2:]", "[2:, :2]", "[1:3, 1:3]", "[::2, ::2]", "[1::2, ::2]"],
}


@dataclass(frozen=True)
class Step:
    line: str
    actions: tuple
    stream: str | None = None  # The current stream, where it matters.
    orders: bool = False  # Whether its whole purpose is to put other steps in order.

    def code(self, read=None):
        line = self.line if read is None else f"assert {self.line} == {read}"
        return f"with torch.npu.stream({self.stream}): {line}" if self.stream else line


@dataclass(frozen=True)
class Capture:
    graph: str
    stream: str
    sides: tuple
    body: tuple
    bare: bool  # `torch.npu.graph` synchronises the device first, and `capture_begin` does not.
    orders = False

    @property
    def steps(self):
        forks = [wait_stream(side, self.stream) for side in self.sides]
        return [*forks, *self.body, *(wait_stream(self.stream, side) for side in self.sides)]

    @property
    def actions(self):
        inside = [action for step in self.steps for action in step.actions]
        capture = Model.capture, self.graph, self.stream, inside
        return [capture] if self.bare else [(Model.synchronize, self.stream[0]), capture]

    def code(self, read=None):
        head, lines = f"graph({self.graph}, stream={self.stream})", [s.code() for s in self.steps]
        if self.bare:
            head = f"stream({self.stream})"
            lines = [f"{self.graph}.capture_begin()", *lines, f"{self.graph}.capture_end()"]
        return f"with torch.npu.{head}:\n" + textwrap.indent("\n".join(lines or ["pass"]), "    ")


def order(line, *action, stream=None):
    return Step(line, (action,), stream, orders=True)


def wait_stream(stream, other):
    return order(f"{stream}.wait_stream({other})", Model.wait_stream, stream, other)


def record(event, stream):
    return order(f"{event}.record({stream})", Model.record, event, stream)


def synchronize(device):
    return order(f"torch.npu.synchronize({DEVICES[device]})", Model.synchronize, device)


def work(line, how, stream, target, sources, compute, first=None):
    actions = [first] * bool(first) + [(Model.work, how, stream, target, sources, compute)]
    return Step(line, tuple(actions), stream)


def same(values):
    return values


def prelude(steps):
    """Makes the streams, events, graphs and indices that the steps name."""
    lines = []
    text = "\n".join(step.code() for step in steps)
    for name in sorted(set(re.findall(r"\b(?:[sug]\d+|[su]_\w+)\b", text))):
        device = DEVICES.get(name[0])
        if name.endswith("_rows"):
            made = f"torch.tensor({ROWS}).npu({device})"
        elif name.endswith("_flag"):
            made = f"torch.ones(1).npu({device})"
        elif name.endswith("_gate"):
            made = "torch.npu.ExternalEvent()"
        elif "_" in name or device is None:
            made = "torch.npu.NPUGraph()" if device is None else "torch.npu.Event()"
        elif int(name[1:]) >= 10:  # A flood needs more streams than PyTorch's pool has.
            lines.append("from sim_npu.torch_backend import backend")
            made = f"torch.npu.Stream.of(backend.device({device}).stream(), {device})"
        else:
            made = f"torch.npu.{'default_stream' if name[1:] == '0' else 'Stream'}({device})"
        lines.append(f"{name} = {made}")
    return "\n".join(dict.fromkeys(lines))


class Writer:
    """Writes a clean program. Methods that make a step may give None, if they have nothing."""

    def __init__(self, rng, devices):
        self.rng, self.devices, self.count = rng, "su"[:devices], 0
        self.streams = [f"{d}{n}" for d in self.devices for n in range(5 - devices)]
        self.steps, self.model, self.capturing = [], Model(), False
        self.pick = rng.choice

    def number(self):
        """A number that has not been used, for a name or a value."""
        self.count += 1
        return self.count

    def rewind(self, steps):
        self.steps, self.model = list(steps), Model()
        for step in steps:
            self.model.run(step)

    def add(self, step):
        """Adds a step and the waits that it needs, or else nothing."""
        kept = list(self.steps)
        for _ in range(8):
            try:
                self.model.run(step)
                if not self.model.refilled:
                    return self.steps.append(step)
                earlier = self.model.refilled[0][0]
            except Hazard as hazard:
                earlier = hazard.earlier
            except Unspecified:
                break
            try:
                self.rewind(self.mend(step, earlier))
            except (Hazard, Unspecified):
                break
        self.rewind(kept)

    # Waits.

    def host_wait(self, stream):
        """One of the ways in which the host comes to know that a stream has finished."""
        flag, action = f"{stream[0]}_flag", (Model.synchronize_stream, stream)
        ways = [
            order(f"{stream}.synchronize()", *action),
            order(f"assert any({stream}.query() for _ in range(99))", *action),
            order(f"{flag}.item()", *action, stream=stream),
            order(f"{flag}.copy_(torch.ones(1))", *action, stream=stream),
            synchronize(stream[0]),
        ]
        if self.devices == "s":  # The manual does not say what it does to other devices.
            ways.append(order("torch.npu.empty_cache()", Model.synchronize, "s"))
        return self.pick(ways)

    def event_wait(self, event, stream):
        """Makes a stream wait for an event, or the host if there is no stream."""
        if stream:
            line = self.pick([f"{stream}.wait_event({event})", f"{event}.wait({stream})"])
            return order(line, Model.wait_event, stream, event)
        lines = f"{event}.synchronize()", f"assert any({event}.query() for _ in range(99))"
        return order(self.pick(lines), Model.synchronize_event, event)

    def mend(self, step, earlier):
        """The steps so far, with a wait that puts `step` after an earlier use."""
        steps, other, chance = list(self.steps), earlier.stream, self.rng.random()
        waiter = step.stream if self.capturing or self.rng.random() < 0.8 else None
        if step.actions[0][0] is Model.recycle and chance < 0.5:
            name = step.actions[0][1]
            steps.append(order(f"{name}.record_stream({other})", Model.record_stream, name, other))
        elif self.rng.random() < 0.4:  # The event leaves out what that stream has done since.
            event = f"{other[0]}_done{self.number()}"
            steps.insert(earlier.step + 1, record(event, other))
            steps.append(self.event_wait(event, waiter))
        elif not waiter:
            steps.append(self.host_wait(other))
        elif chance < 0.8:
            steps.append(wait_stream(waiter, other))
        else:
            third = self.pick(self.streams)
            steps += [wait_stream(third, other), wait_stream(waiter, third)]
        return steps

    def stray_wait(self, stream):
        """A wait that nothing asked for. These events are recorded many times, or never."""
        other = self.pick(self.streams)
        event = f"{other[0]}_event"
        ways = [record(event, other), self.event_wait(event, self.pick([stream, stream, None]))]
        return self.pick([*ways, *ways, wait_stream(stream, other), self.host_wait(stream)])

    # Operands.

    def view(self, stream, shape, but=(), dense=False):
        """Part of a tensor on that stream's device, or of a pinned one if there is no stream."""
        subscripts = DENSE.get(shape, []) + ([] if dense else STRIDED.get(shape, []))
        names = [
            name
            for name, memory in self.model.tensors.items()
            if (memory.owner or " ")[0] == (stream or " ")[0]
            and name not in [view.name for view in but]
            and (memory.values.shape == shape or memory.values.size >= 16)
        ]
        name = self.pick(names)
        whole = self.model.tensors[name].values.shape
        if whole == shape != (4, 4):
            return View(name)
        return View(
            name, "[:4]" * (len(self.model.tensors[name].values) > 4) + self.pick(subscripts)
        )

    def shape(self, dense=False):
        return self.pick([(4, 4), (2, 4), (4,), (4,), ()] + [(2, 2)] * (not dense))

    def declare(self, stream, rows=4):
        name, start = f"{'t' if stream else 'p'}{self.number()}", 100 * self.count
        line = f"{name} = torch.arange({start}., {start + 4 * rows}).view(-1, 4)"
        line += ".npu()" if stream else ".pin_memory()"
        values = np.arange(start, start + 4 * rows).reshape(-1, 4)
        how, first = "blocking" if stream else "host", (Model.allocate, name, stream, (rows, 4))
        self.add(work(line, how, stream, View(name), [], lambda: values, first))
        return name

    def result(self, line, how, stream, shape, sources, compute):
        name = f"{'p' if how == 'download' else 't'}{self.number()}"
        first = Model.allocate, name, None if how == "download" else stream, shape
        return work(f"{name} = {line}", how, stream, View(name), sources, compute, first)

    # Steps.

    def kernel(self, stream):
        shape, n = self.shape(), self.number()
        a = self.view(stream, shape)
        b = self.view(stream, shape, but=[a])
        on = "kernel", stream
        return self.pick(
            [
                work(f"{a}.fill_({n})", *on, a, [], lambda: n),
                work(f"{a}.zero_()", *on, a, [], lambda: 0),
                work(f"{a}.add_({n})", *on, a, [a], lambda x: x + n),
                work(f"{a}.sub_({b})", *on, a, [a, b], np.subtract),
                work(f"{a}.copy_({b})", *on, a, [b], same),
                work(f"torch.neg({b}, out={a})", *on, a, [b], np.negative),
                self.result(f"{a} + {b}", *on, shape, [a, b], np.add),
                self.result(f"{a}.clone()", *on, shape, [a], same)
                if shape != (4, 4)
                else self.result(f"{a}.amax(0)", *on, (4,), [a], lambda x: x.max(0)),
                self.result(f"{a}.sum()", *on, (), [a], np.sum),
            ]
        )

    def indexed(self, stream):
        whole, n = self.view(stream, (4, 4)), self.number()
        b = self.view(stream, (2, 4), but=[whole])
        index = f"{stream[0]}_rows[{self.rng.randrange(len(ROWS))}]"
        a, on = View(whole.name, f"{whole.subscript}[{index}]"), ("kernel", stream)
        spread = f"{index}[:, None].expand(2, 4)"
        return self.pick(
            [
                work(f"{a} = {b}", *on, a, [b], same),
                work(f"{whole}.index_copy_(0, {index}, {b})", *on, a, [b], same),
                work(f"{whole}.scatter_(0, {spread}, {b})", *on, a, [b], same),
                work(f"{whole}.index_add_(0, {index}, {b})", *on, a, [a, b], np.add),
                work(f"{whole}.index_fill_(0, {index}, {n})", *on, a, [], lambda: n),
                self.result(f"{a}", *on, (2, 4), [a], same),
                self.result(f"{whole}.index_select(0, {index})", *on, (2, 4), [a], same),
                self.result(f"{whole}.gather(0, {spread})", *on, (2, 4), [a], same),
            ]
        )

    def copy(self, stream):
        """The pinned side has no gaps, or PyTorch would stage it through pageable memory."""
        shape = self.shape(dense=True)
        a, p = self.view(stream, shape), self.view(None, shape, dense=True)
        up, down = ("upload", stream), ("download", stream)
        ways = [
            work(f"{a}.copy_({p}, non_blocking=True)", *up, a, [p], same),
            work(f"{p}.copy_({a}, non_blocking=True)", *down, p, [a], same),
        ] * 2
        ways.append(self.result(f"{p}.to('npu', non_blocking=True)", *up, shape, [p], same))
        if not self.capturing and shape != (4, 4) and ".T" not in a.subscript:
            ways.append(self.result(f"{a}.to('cpu', non_blocking=True)", *down, shape, [a], same))
        return self.pick(ways)

    def blocking_copy(self, stream):
        shape, n, on = self.shape(dense=True), self.number(), ("blocking", stream)
        a, p = self.view(stream, shape), self.view(None, shape, dense=True)
        return self.pick(
            [
                work(f"{a}.{self.pick(['tolist', 'cpu().tolist'])}()", *on, None, [a], same),
                work(f"{(one := self.view(stream, ()))}.item()", *on, None, [one], same),
                work(f"{a}.copy_(torch.full({shape}, {n}.))", *on, a, [], lambda: n),
                work(f"{a}.copy_({p})", *on, a, [p], same),
                work(f"{p}.copy_({a})", *on, p, [a], same),
            ]
        )

    def host(self, stream):
        p, n, on = self.view(None, self.shape()), self.number(), ("host", None)
        return self.pick(
            [
                work(f"{p}.tolist()", *on, None, [p], same),
                work(f"{p}.sum().item()", *on, None, [p], np.sum),
                work(f"{p}.fill_({n})", *on, p, [], lambda: n),
                work(f"{p}.copy_(torch.tensor({n}.))", *on, p, [], lambda: n),
                work(f"{p}.add_({n})", *on, p, [p], lambda x: x + n),
            ]
        )

    def recycle(self, stream):
        name, n = self.view(stream, (4, 4)).name, self.number()
        a, owner = View(name), self.model.tensors[name].owner
        if self.model.tensors[name].values.shape != (4, 4):
            return None
        b, p = (self.view(each, (4, 4), but=[a], dense=True) for each in (stream, None))
        if self.rng.random() < 0.25:  # Any stream may be the first to write the new tensor.
            line = f"del {name}; torch.npu.set_stream({owner}); {name} = torch.empty_like({b}); "
            line += f"torch.npu.set_stream({stream}); {name}.fill_({n})"
            return work(line, "kernel", stream, a, [], lambda: n, (Model.recycle, name, stream))
        line, how, *rest = self.pick(
            [
                (f"torch.full((4, 4), {n}., device='npu')", "kernel", [], lambda: n),
                (f"{b} + {n}", "kernel", [b], lambda x: x + n),
                (f"torch.full((4, 4), {n}.).npu()", "blocking", [], lambda: n),
                (f"{p}.to('npu', non_blocking=True)", "upload", [p], same),
            ]
        )
        first = Model.recycle, name, owner
        return work(f"del {name}; {name} = {line}", how, owner, a, *rest, first)

    def capture(self, stream):
        usable = [each for each in self.streams if each[0] == stream[0] and each[1:] != "0"]
        root, *sides = self.rng.sample(usable, self.rng.randint(1, len(usable)))
        outside, streams = list(self.steps), self.streams
        # The body is written as if it ran now, on idle devices.
        self.rewind([*outside, *map(synchronize, self.devices)])
        self.streams, self.capturing, start = [root, *sides], True, len(self.steps)
        self.write(self.rng.randint(1, 4), [self.kernel] * 3 + [self.indexed, self.copy])
        body = tuple(self.steps[start:])
        self.streams, self.capturing = streams, False
        self.rewind(outside)
        bare = self.devices != "s" or self.rng.random() < 0.6
        self.add(Capture(f"g{self.number()}", root, tuple(sides), body, bare))
        return self.replay(stream)

    def replay(self, stream):
        graphs = [name for name, (root, _) in self.model.graphs.items() if root[0] == stream[0]]
        if graphs:
            graph = self.pick(graphs)
            if last := [step for step in self.steps if step.code().endswith(f"{graph}.replay()")]:
                self.add(wait_stream(stream, last[-1].stream))
            return Step(f"{graph}.replay()", ((Model.replay, graph, stream),), stream)

    def write(self, count, kinds):
        for _ in range(count):
            if step := self.pick(kinds)(self.pick(self.streams)):
                self.add(step)

    def flood(self, pool, pinned):
        """Hundreds of like steps with no wait between them, and then a use of one of their rows."""
        kind = self.pick(["slices", "readers", "streams", "uploads", "downloads"])
        stream, last = self.rng.sample([each for each in self.streams if each[0] == "s"], 2)
        first = View(pool, "[4]")
        for row in range(4, 4 + FLOOD):
            a, p = View(pool, f"[{row}]"), View(pinned, f"[{row}]")
            if kind in ("streams", "readers"):
                stream = f"s{row + 10}"
            if kind == "uploads":
                step = work(f"{a}.copy_({p}, non_blocking=True)", "upload", stream, a, [p], same)
            elif kind == "downloads":
                step = work(f"{p}.copy_({a}, non_blocking=True)", "download", stream, p, [a], same)
            elif kind == "readers" and a != first:
                step = work(f"{a}.add_({first})", "kernel", stream, a, [a, first], np.add)
            elif kind != "readers":
                step = work(f"{a}.neg_()", "kernel", stream, a, [a], np.negative)
            else:
                continue
            self.add(step)
        end, row = len(self.steps), 4 + self.pick([1, self.rng.randrange(FLOOD)])
        if kind in ("streams", "readers") and (kind == "readers" or self.rng.random() < 0.5):
            for each in self.rng.sample(range(4, 4 + FLOOD), FLOOD):
                self.add(wait_stream(last, f"s{each + 10}"))
            a = first if kind == "readers" else View(pool, "[4:]")
        else:
            a = View(pinned if "load" in kind else pool, f"[{row}]")
        on = ("host", None) if a.name == pinned else ("kernel", last)
        self.add(work(f"{a}.add_(1)", *on, a, [a], lambda x: x + 1))
        return end

    def program(self, long):
        """Returns the steps, and the range of them in which a wait may be spoiled."""
        for device in self.devices:
            for _ in range(2):
                self.declare(self.pick([each for each in self.streams if each[0] == device]))
        self.declare(None)
        if long:
            big = self.declare("s0", 4 + FLOOD), self.declare(None, 4 + FLOOD)
        # Each program has only some kinds of step, so that those meet often.
        groups = [
            [self.indexed] * 2,
            [self.copy, self.copy, self.host, self.host],
            [self.copy, self.copy, self.host, self.host, self.host, self.blocking_copy],
            [self.blocking_copy] * 2,
            [self.recycle] * 2,
            [self.capture, self.replay, self.replay],
            [self.stray_wait] * 2,
        ]
        chosen = self.rng.sample(groups, self.rng.randint(1, 4))
        kinds = [self.kernel] * 2 + [kind for group in chosen for kind in group]
        self.write(self.rng.randint(4, 12), kinds)
        start = self.flood(*big) if long else 0
        self.write(3 * long, kinds)
        end = len(self.steps)
        for device in self.devices:
            self.add(synchronize(device))
        for name, memory in list(self.model.tensors.items()):
            how = ("blocking", f"{memory.owner[0]}0") if memory.owner else ("host", None)
            self.add(work(f"{name}.tolist()", *how, None, [View(name)], same))
        return self.steps, range(start, end)

    def spoil(self, steps, within):
        """Yields the program with one wait left out or misdirected, for each wait."""
        for at in self.rng.sample(within, len(within)):
            step = steps[at]
            if isinstance(step, Capture):
                for body in without_one(step.body, lambda each: each.orders):
                    yield [*steps[:at], replace(step, body=tuple(body)), *steps[at + 1 :]]
            elif step.orders:
                wrong = [self.stray_wait(self.pick(self.streams))] * (self.rng.random() < 0.4)
                yield [*steps[:at], *wrong, *steps[at + 1 :]]


def hold_back(rng, steps):
    """Often stops one stream for a few steps, so that work runs in another order than it came."""
    last = max(judge(steps).raises, default=None)
    for _ in range(rng.choice([0, 4])):
        end = 1 + rng.choice([rng.randrange(last or len(steps)), last or 0])
        start = max(0, end - rng.randint(2, 6))
        if stream := rng.choice(steps[start:end]).stream:
            gate, idle = f"{stream[0]}_gate", f"{stream[0]}9"
            hold = Step(f"{gate}.wait({stream})", ((Model.hold, True),))
            release = Step(f"{gate}.record({idle})", ((Model.hold, False),))
            with suppress(Unspecified):
                judge(held := [*steps[:start], hold, *steps[start:end], release, *steps[end:]])
                return held
    return steps


def without_one(steps, wanted=bool):
    return ([*steps[:at], *steps[at + 1 :]] for at, step in enumerate(steps) if wanted(step))


@dataclass
class Program:
    seed: int
    devices: int
    steps: list
    twin: list | None = None  # For a program with a hazard, the clean one that it was made from.


def generate(seed):
    """Odd seeds give a program that is one wait short of clean. Two seeds in 50 give long ones."""
    rng = random.Random(seed)
    devices = rng.choice([1, 1, 1, 2])
    while True:
        writer = Writer(rng, devices)
        clean, within = writer.program(long=seed % 50 < 2)
        if seed % 2 == 0:
            return Program(seed, devices, hold_back(rng, clean))
        for steps in writer.spoil(clean, within):
            with suppress(Unspecified):
                if judge(steps).raises:
                    return Program(seed, devices, hold_back(rng, steps), clean)
