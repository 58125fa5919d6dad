"""What happens before what: a model of streams, written from the manual alone.

Every task, and every point on the host, is a node of a graph. Two uses of one element are ordered
if the first is an ancestor of the second. Nothing is summarised and nothing is forgotten.
The first letter of a stream's name stands for its device.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

RACE, REUSED = "stream.race", "memory.reused-too-soon"
TOO_SOON, REFILLED = "copy.read-too-soon", "copy.source-refilled"
PARTLY = "copy.source-partly-written"
ROWS = [[0, 1], [2, 3], [0, 2], [3, 1], [3, 0]]  # Subscripts name these as `s_rows[n]`.
_TABLES = dict.fromkeys(("s_rows", "u_rows"), np.array(ROWS))


class Unspecified(Exception):
    """The manual allows more than one verdict, so the program is not used."""


class Hazard(Exception):
    """The program must have raised by the end of this step."""

    def __init__(self, rules, earlier):
        self.rules, self.earlier = rules, earlier


@dataclass(frozen=True)
class View:
    name: str
    subscript: str = ""

    def __str__(self):
        return self.name + self.subscript


@dataclass
class Use:
    node: int
    how: str  # "kernel", "upload" and "download" are queued. "blocking" and "host" are not.
    writes: bool
    cells: set
    stream: str
    step: int
    target: View | None
    dropped: bool = False


@dataclass
class Memory:
    """A tensor's storage. Its `owner` is the stream that allocated it, or None if it is pinned."""

    owner: str | None
    values: np.ndarray
    uses: dict = field(default_factory=lambda: defaultdict(list))  # By element.
    lent: set = field(default_factory=set)
    captured: bool = False

    def cells(self, view):
        numbers = np.arange(self.values.size).reshape(self.values.shape)
        return np.asarray(eval("numbers" + view.subscript, _TABLES | {"numbers": numbers}))


class Model:
    def __init__(self):
        self.parents, self.host = [()], 0
        self.tails, self.events = defaultdict(int), defaultdict(int)
        self.tensors, self.graphs, self.replays = {}, {}, defaultdict(int)
        self.step, self.replaying, self.held = -1, None, False
        self.refilled = []  # Pending uploads whose source has changed, and what it held before.
        self.blocking_refill = False  # If a blocking copy changes it, that is also a race.
        self.fragmented = set()  # Streams of which we cannot tell what block they hand out next.

    def run(self, step):
        """Takes one step, and returns what the host reads in it, if anything."""
        self.step, self.blocking_refill = self.step + 1, False
        read = [action(self, *args) for action, *args in step.actions][-1]
        # A refilled source is noticed at a wait: at the latest, at the wait for its copy.
        for upload, memory, cell, before in self.refilled:
            if upload.node in self.ancestors(self.host):
                if memory.values.flat[cell] == before:
                    raise Unspecified("The source has its old bytes.")
                if self.replaced_unread(upload):
                    raise Unspecified("An upload that is replaced unread does no harm.")
                raise Hazard({REFILLED}, upload)
        return read

    def replaced_unread(self, upload):
        memory = self.memory(upload.target.name)
        return all(
            next((use.writes for use in memory.uses[cell] if use.node > upload.node), False)
            for cell in memory.cells(upload.target).flat
        )

    # Order.

    def node(self, *parents):
        self.parents.append(parents)
        return len(self.parents) - 1

    def ancestors(self, *nodes):
        seen, todo = set(nodes), list(nodes)
        while todo:
            for parent in self.parents[todo.pop()]:
                if parent not in seen:
                    seen.add(parent)
                    todo.append(parent)
        return seen

    def queue(self, stream, *after):
        self.tails[stream] = self.node(self.tails[stream], self.host, *after)
        return self.tails[stream]

    def block(self, *after):
        if after and self.held:
            raise Unspecified("The host may wait for ever.")
        self.host = self.node(self.host, *after)
        return self.host

    def record(self, event, stream):
        self.events[event] = self.queue(stream)

    def wait_event(self, stream, event):
        self.queue(stream, self.events[event])

    def wait_stream(self, stream, other):
        self.queue(stream, self.tails[other])

    def synchronize_event(self, event):
        self.block(self.events[event])

    def synchronize_stream(self, stream):
        self.block(self.tails[stream])

    def synchronize(self, device):
        self.block(*(tail for stream, tail in self.tails.items() if stream[0] == device))

    def hold(self, held):
        """A stream stops at an event, or an idle stream records it. Neither orders two streams."""
        self.held = held

    # Work.

    def work(self, how, stream, target, sources, compute):
        """Reads `sources` and writes the result to `target`, or gives it to the host."""
        if how == "host":
            node = self.block()
        else:  # A blocking copy waits for the current stream alone.
            node = self.block(self.tails[stream]) if how == "blocking" else self.queue(stream)
        views = [(view, False) for view in sources] + [(target, True)] * bool(target)
        places = [(self.memory(view.name), view, writes) for view, writes in views]
        places = [(memory, memory.cells(view), writes) for memory, view, writes in places]
        result = compute(*(m.values.flat[cells] for m, cells, writes in places if not writes))
        if not np.all(np.abs(result) < 2**24):
            raise Unspecified("The result is uninitialised, or would be rounded.")
        by = self.replaying or stream, self.step, target
        uses = [(m, Use(node, how, writes, set(c.flat), *by)) for m, c, writes in places]
        self.check(uses, node)
        for memory, use in uses:
            for cell in use.cells:
                memory.uses[cell].append(use)
        if not target:
            return np.asarray(result).tolist()
        memory, cells, _ = places[-1]
        memory.values.flat[cells.ravel()] = np.broadcast_to(result, cells.shape).ravel()

    def check(self, uses, node):
        before, rules, culprit = self.ancestors(node), set(), None
        for memory, use in uses:
            for cell in sorted(use.cells):
                for earlier in memory.uses[cell]:
                    if earlier.node in before or not (earlier.writes or use.writes):
                        continue
                    if self.held and use.how == "host" and use.writes:
                        raise Unspecified(
                            "A copy that is held back follows what the host does now."
                        )
                    if not memory.owner and not earlier.writes and use.how != "download":
                        self.blocking_refill |= use.how == "blocking"
                        self.refilled.append((earlier, memory, cell, memory.values.flat[cell]))
                    else:
                        rules |= self.rules(memory, earlier, use)
                        culprit = earlier
        if rules == {PARTLY}:
            raise Unspecified("That is a warning, and what arrives is undefined.")
        if rules:
            others = (use for memory, _ in uses for each in memory.uses.values() for use in each)
            if any(use.dropped and use.node not in before for use in others):
                rules.add(REUSED)  # The block as a whole is still in its old use.
            raise Hazard(rules - {PARTLY}, culprit)

    def rules(self, memory, earlier, use):
        """The names that the manual has for two uses in no set order."""
        if not memory.owner:
            return {TOO_SOON} if use.how == "host" else {RACE, TOO_SOON, REFILLED}
        if earlier.dropped:
            if memory.owner in self.fragmented:
                raise Unspecified("The new tensor may have another block.")
            return {REUSED}
        orders = [(earlier, use)] + [(use, earlier)] * self.held
        partly = any(a.how == "download" and a.cells - b.cells for a, b in orders)
        return {PARTLY if partly else RACE}

    # Memory.

    def memory(self, name):
        if name not in self.tensors:
            raise Unspecified(f"There is no {name}.")
        return self.tensors[name]

    def allocate(self, name, stream, shape):
        self.tensors[name] = Memory(stream, np.full(shape, math.nan, np.float32))

    def record_stream(self, name, stream):
        self.memory(name).lent.add(stream)

    def recycle(self, name, writer):
        """Drops a tensor. The next that its stream allocates has its name and its block."""
        memory = self.memory(name)
        if memory.captured:
            raise Unspecified("A graph uses that tensor.")
        if memory.lent:  # The block is held back until those streams have come this far.
            self.fragmented.add(memory.owner)
        if writer != memory.owner in self.fragmented:
            raise Unspecified("The new tensor may have another block.")
        done = self.ancestors(*(self.tails[stream] for stream in memory.lent))
        for uses in memory.uses.values():
            uses[:] = [use for use in uses if use.node not in done]
            for use in uses:
                use.dropped = True
        memory.values[...], memory.lent = math.nan, set()

    # Graphs.

    def capture(self, graph, stream, actions):
        """Nothing runs, and no stream is ordered, but results get their memory."""
        if self.held:
            raise Unspecified("The streams that capture may be held.")
        self.graphs[graph] = stream, [each for each in actions if each[0] is not Model.allocate]
        for action, *args in actions:
            if action is Model.allocate:
                self.allocate(*args)
            elif action is Model.work:
                for view in (args[2], *args[3]):
                    self.memory(view.name).captured = True

    def replay(self, graph, stream):
        """The graph's branches are its own: the streams that captured them take no part."""
        if graph not in self.graphs:
            raise Unspecified(f"There is no {graph}.")
        root, actions = self.graphs[graph]
        start = self.queue(stream)
        if self.replays[graph] not in self.ancestors(start):
            raise Unspecified("The device may run the replays of one graph in turn.")
        outside, self.tails, self.replaying = self.tails, defaultdict(lambda: start), stream
        for action, *args in actions:
            action(self, *args)
        outside[stream] = self.replays[graph] = self.tails[root]
        self.tails, self.replaying = outside, None


@dataclass
class Verdict:
    """`reads` has what the host reads in each step, up to the last that may be reached.

    `raises` maps each step that may raise to the rules that it may name. One of them must.
    """

    reads: list = field(default_factory=list)
    raises: dict = field(default_factory=dict)


def judge(steps):
    model, verdict = Model(), Verdict()
    for number, step in enumerate(steps):
        hazard = None
        try:
            verdict.reads.append(model.run(step))
        except Hazard as caught:
            hazard = caught
        if model.refilled:  # From here on, nothing that the host reads is defined.
            verdict.reads[number:], verdict.raises[number] = [None], {REFILLED}
            verdict.raises[number] |= {RACE} if model.blocking_refill else set()
        if hazard:
            verdict.reads[number:] = [None]
            verdict.raises[number] = hazard.rules | verdict.raises.get(number, set())
            if model.held:  # Work that is held back may be checked only when it runs.
                if [each.actions for each in steps[number + 1 :][:1]] != [((Model.hold, False),)]:
                    raise Unspecified("Later hazards may be seen first.")
                verdict.reads.append(None)
                verdict.raises[number + 1] = verdict.raises[number]
            return verdict
    if model.refilled or model.held:
        raise Unspecified("Some work is never waited for.")
    return verdict
