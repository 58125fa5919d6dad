"""The native routines that every kernel calls, which check each access and keep a ledger of them.

Programs run in turn. The ledger's flags for a byte say what the running program and those before
it have done there, and whether it holds poison. So races between programs are seen as they happen,
a load sees the poison that the launch has stored, and at the end the flags are its footprint.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.triton.compiler.code import Array, Code, Record, Term, Variable
from sim_npu.torch_backend.triton.compiler.shared import (
    ADDRESS,
    BUCKETS,
    CHANGED,
    DEAD,
    EARLIER,
    PAGE,
    PAGE_ROOM,
    POISON,
    READ,
    SLACK,
    STRAY,
    TAG,
    UPDATED,
    WRITTEN,
    Entry,
    Event,
    Page,
    State,
    stray_taint,
)

_OWN = READ | WRITTEN | UPDATED
_BYTES = 32
"""The width of a vector."""
_POLL_BYTES, _BYTES_A_ROUND = 1 << 26, 256


def _entry(state: Record, number: Term) -> Record:
    return Record(state.regions + number * ctypes.sizeof(Entry), Entry)


def _page(state: Record, number: Term) -> Record:
    return Record(state.pages + number * PAGE_ROOM, Page)


def _flags(page: Record) -> Array:
    return Array(page.address + ctypes.sizeof(Page), "i8")


def _bucket(state: Record, region: Term, number: Term) -> Variable:
    return Variable(Array(state.buckets, "i32").after((number + region * 40503) & (BUCKETS - 1)))


def _end_of_run(items: Array, first: Term, stop: Term | int, step: Term) -> Term:
    """Where the items from `first` on cease to rise by `step`. It reads `SLACK` past the last."""
    code, count = first.code, min(SLACK * 8 // int(items.type[1:]), _BYTES)
    vector = f"<{count} x {items.type}>"
    steps = code.do(vector, f"insertelement {vector} poison, {step}, i32 0")
    steps = code.do(vector, f"shufflevector {steps}, {steps}, <{count} x i32> zeroinitializer")
    at, breaks = code.variable(first + 1), code.variable(0, f"i{count}")

    def unbroken() -> Term:
        rises = items.after(at.value, vector)[0] - items.after(at.value - 1, vector)[0]
        differ = code.do(f"<{count} x i1>", f"icmp ne {rises}, {steps.text}")
        breaks.value = differ.cast("bitcast", f"i{count}")
        return breaks.value.eq(0) & (at.value + count < stop)

    with code.repeat(unbroken):
        at.value += count
    unbroken_lanes = breaks.value.intrinsic("cttz", code.number(0, "i1")).wide()
    return (at.value + unbroken_lanes).intrinsic("smin", stop)


class _Routines:
    """Each method writes the function of its name. Their first parameter is the state."""

    def __init__(self) -> None:
        self.code = Code()

    @contextlib.contextmanager
    def _define(self, result: str, name: str, *types: str) -> Iterator[list[Term]]:
        with self.code.function(result, name, "ptr", *types) as (state, *parameters):
            self.state = Record(state, State)
            yield parameters

    def _call(self, result: str, name: str, *arguments: Term | int) -> Term:
        return self.code.call(result, name, self.state.address, *arguments)

    def tell(self) -> None:
        """Calls Python. An exception there stops the kernel, and is raised when that returns."""
        code = self.code
        code.declare("format", '@format = private constant [5 x i8] c"LLLL\\00"')
        code.declare("host", "declare ptr @PyObject_CallFunction(ptr, ptr, ...)")
        with (
            self._define("void", "tell", *["i64"] * 4) as message,
            code.when(self.state.stop.eq(0)),
        ):
            host, words = self.state.host.cast("inttoptr", "ptr"), ", ".join(map(str, message))
            call = f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({host}, ptr @format, {words})"
            result = code.do("ptr", call)
            self.state.stop |= result.cast("ptrtoint", "i64").eq(0).wide()
            code.call("void", "Py_DecRef", result)

    def report(self) -> None:
        with self._define("void", "report", *["i64"] * 4) as (event, site, *numbers):
            reported = Variable(
                Array(self.state.reported, "i8").after(site * len(Event) + event - 1)
            )
            with self.code.when(reported.value.eq(0)):
                reported.value = 1
                self._call("void", "tell", event, site, *numbers)

    def going(self) -> None:
        """Whether a loop may go round again."""
        with self._define("i1", "going"):
            state = self.state
            state.rounds += 1
            with self.code.when(
                (work := state.moved + state.rounds * _BYTES_A_ROUND) > state.poll_at
            ):
                state.poll_at = work + _POLL_BYTES
                self._call("void", "tell", Event.POLL, 0, 0, 0)
            self.code.leave(state.stop.eq(0))

    def carve(self) -> None:
        """A piece of scratch memory. A kernel cannot see into this, and takes it to be fresh."""
        with self.code.function("ptr", "carve", "ptr", "i64") as (scratch, offset):
            self.code.leave(Array(scratch, "i8").at(offset))

    def region(self) -> None:
        """The number of the region that a pointer belongs to."""
        code = self.code
        with self._define("i64", "region", "i64") as (pointer,):
            state, tag = self.state, pointer.apply("lshr", TAG)
            with code.when(tag.ne(0)):
                code.leave((tag < state.region_count).choose(tag, 0))

            def take_if_inside(number: Term) -> None:
                entry = _entry(state, number)
                with code.when((entry.start <= pointer) & (pointer < entry.stop)):
                    state.found = number
                    code.leave(number)

            take_if_inside(state.found)
            with code.loop(1, state.region_count) as number:
                take_if_inside(number)
            self._call("void", "tell", Event.FIND, 0, pointer, 0)
            code.leave(state.found)

    def _copy_poison(self, entry: Record, first: Term, flags: Array) -> None:
        """From the region's shadow into the flags of the page that starts at its byte `first`."""
        code, span = self.code, entry.span
        stop, at = (entry.stop - entry.start).intrinsic("smin", first + PAGE), code.variable(first)
        with code.repeat(lambda: at.value < stop):
            part = at.value // span
            mark, end = (
                code.variable(Array(entry.marks, "i8")[part]),
                code.variable((part + 1) * span),
            )
            with (
                code.when(entry.rows.ne(0)),
                code.when((row := Array(entry.rows, "i32")[part].wide()).ne(0)),
            ):
                grain = entry.grain
                mark.value = Array(entry.detail, "i8")[(row * span + at.value % span) // grain]
                end.value = (at.value // grain + 1) * grain
            with code.when(mark.value.has(Mark.POISON)):
                flags.after(at.value - first).fill(
                    POISON, end.value.intrinsic("smin", stop) - at.value
                )
            at.value = end.value

    def page(self) -> None:
        """The flags of a region's page, as the running program sees them."""
        code = self.code
        with self._define("ptr", "page", "i64", "i64") as (region, number):
            state = self.state
            bucket = _bucket(state, region, number)
            at = code.variable(bucket.value.wide())
            with code.repeat(lambda: at.value.ne(0)):
                page = _page(state, at.value)
                with code.when(page.region.eq(region) & page.number.eq(number)):
                    flags = _flags(page)
                    with code.when(page.serial.ne(state.serial)):
                        page.serial = state.serial
                        with code.loop(0, PAGE, width=_BYTES) as n:
                            flags[n] = flags[n] & ~_OWN | (flags[n] & _OWN) << EARLIER
                    code.leave(flags.start)
                at.value = page.next
            with code.when(state.page_count.eq(state.page_room)):
                self._call("void", "tell", Event.GROW, 0, 0, 0)
                with code.when(state.stop.ne(0)):
                    code.leave(_flags(_page(state, code.number(0))).start)
            page = _page(state, state.page_count)
            page.region, page.number, page.serial = region, number, state.serial
            page.next, bucket.value = bucket.value.wide(), state.page_count.cast("trunc", "i32")
            state.page_count += 1
            (flags := _flags(page)).fill(0, PAGE)
            with code.when((entry := _entry(state, region)).span.ne(0)):
                self._copy_poison(entry, number * PAGE, flags)
            code.leave(flags.start)

    def _race(self, site: Term, region: Term, address: Term, flags: Term) -> None:
        self._call("void", "report", Event.RACE, site, address | region << TAG, flags.wide())

    def read(self, name: str, flag: int, rivals: int) -> None:
        """Some bytes within one page. The first is `skip` bytes into the access's lanes."""
        code = self.code
        with self._define("void", name, *["i64"] * 6, *["ptr"] * 3) as parameters:
            site, region, address, skip, nbytes, shift, *places = parameters
            flags, data, taints = (Array(each, "i8") for each in places)
            seen = code.variable(0, "i8")
            with code.loop(0, nbytes, width=_BYTES) as n:
                seen.value |= flags[n]
                flags[n] |= flag
            data.after(skip).copy_from(Array(address, "i8"), nbytes)
            with (
                code.when(seen.value.has(rivals << EARLIER) & self.state.ordered.eq(0)),
                code.loop(0, nbytes) as n,
                code.when(flags[n].has(rivals << EARLIER)),
                code.when((flags[n] & (CHANGED | WRITTEN)).eq(CHANGED)),  # Or it reads its own.
            ):
                self._race(site, region, address + n, flags[n] & rivals << EARLIER)
            with code.when(seen.value.has(POISON)):
                self.state.tainted = 1
                taint = region.intrinsic("smin", STRAY - 1).cast("trunc", "i8")
                with code.loop(0, nbytes) as n, code.when(flags[n].has(POISON)):
                    taints[(skip + n) >> shift] = taint

    def write(self, name: str, flag: int, rivals: int) -> None:
        """As `read`. A store that leaves a byte as it was cannot race."""
        code = self.code
        with self._define("void", name, *["i64"] * 6, *["ptr noalias"] * 3) as parameters:
            site, region, address, skip, nbytes, shift, *places = parameters
            flags, data, taints = (Array(Term(code, "ptr", each.text), "i8") for each in places)
            memory, data, met = Array(address, "i8"), data.after(skip), code.variable(0, "i8")
            with code.loop(0, nbytes, width=_BYTES) as n:
                old = flags[n]
                changes = memory[n].ne(data[n])
                met.value |= changes.choose(old, 0)
                flags[n] = (changes | old.has(POISON)).choose(old | CHANGED, old) & ~POISON | flag
            with (
                code.when(met.value.has(rivals << EARLIER) & self.state.ordered.eq(0)),
                code.loop(0, nbytes) as n,
                code.when(flags[n].has(rivals << EARLIER) & memory[n].ne(data[n])),
            ):
                self._race(site, region, address + n, flags[n] & rivals << EARLIER)
            memory.copy_from(data, nbytes)
            with (
                code.when(self.state.tainted.ne(0)),
                code.loop(0, nbytes) as n,
                code.when((taint := taints[(skip + n) >> shift].wide()).ne(0)),
            ):
                flags[n] |= POISON
                _entry(self.state, region).taint = taint
                with code.when(taint >= STRAY):
                    self._call("void", "report", Event.STRAY_STORED, site, taint, 0)

    @contextlib.contextmanager
    def _runs(self, pointers: Array, lanes: Term, shift: Term) -> Iterator[tuple[Term, Term]]:
        """Goes through the runs of live lanes that are neighbours in memory: first lane, count."""
        code = self.code
        end = code.variable(0)
        with code.repeat(lambda: end.value < lanes):
            first = end.value
            pointer = pointers[first]
            step = pointer.eq(DEAD).choose(code.number(0), code.number(1) << shift)
            end.value = _end_of_run(pointers, first, lanes, step)
            with code.when(pointer.ne(DEAD)):
                yield first, end.value - first

    def access(self, name: str, piece: str, *, loads: bool) -> None:
        """A block's lanes, each of `1 << shift` bytes. Those that stray are left out.

        A load gives them `filler` for their bytes, and the site's taint.
        """
        code = self.code
        with self._define("void", name, *["i64"] * 4, *["ptr"] * 3) as parameters:
            site, lanes, shift, filler, pointers, data, taints = parameters
            state = self.state
            kinds = [Event.OUTSIDE, Event.PADDING] if loads else [Event.OUTSIDE]
            strays = {kind: (code.variable(0), code.variable(0)) for kind in kinds}
            if loads:
                with code.when(state.tainted.ne(0)):
                    Array(taints, "i8").fill(0, lanes)
            with self._runs(Array(pointers, "i64"), lanes, shift) as (first, count):
                pointer = Array(pointers, "i64")[first]
                region, address = self._call("i64", "region", pointer), pointer & ADDRESS
                entry = _entry(state, region)
                start = entry.start
                low = (code.number(0) - ((address - start) >> shift)).clamp(0, count)
                high = ((entry.stop - address) >> shift).clamp(low, count)
                with code.when((high - low).ne(count)):
                    edge = ((entry.limit - address) >> shift).clamp(high, count) if loads else high
                    parts = [(Event.OUTSIDE, code.number(0), low), (Event.OUTSIDE, edge, count)]
                    for kind, begin, end in (
                        [*parts, (Event.PADDING, high, edge)] if loads else parts
                    ):
                        where, total = strays[kind]
                        with code.when(begin < end):
                            named = (address + (begin << shift)) | region << TAG
                            where.value = total.value.eq(0).choose(named, where.value)
                            total.value += end - begin
                            if loads:
                                state.tainted = 1
                                taint = stray_taint(site).cast("trunc", "i8")
                                Array(taints, "i8").after(first + begin).fill(taint, end - begin)
                                gap = Array(data, "i8").after((first + begin) << shift)
                                gap.fill(filler.cast("trunc", "i8"), (end - begin) << shift)
                at, stop = code.variable(address + (low << shift)), address + (high << shift)
                state.moved += stop - at.value
                with code.repeat(lambda: at.value < stop):
                    offset = at.value - start
                    nbytes = (stop - at.value).intrinsic("smin", code.number(PAGE) - offset % PAGE)
                    flags = Array(self._call("ptr", "page", region, offset // PAGE), "i8")
                    place = site, region, at.value, at.value - address + (first << shift), nbytes
                    self._call("void", piece, *place, shift, flags.at(offset % PAGE), data, taints)
                    at.value += nbytes
            for kind, (where, total) in strays.items():
                with code.when(total.value.ne(0)):
                    self._call("void", "report", kind, site, where.value, total.value)

    def collect(self) -> None:
        """Writes the runs of bytes with equal flags, as region, start, stop and flags.

        It returns how many there are, which may be more than there is `room` for. It may be
        called again, also for only some of the pages.
        """
        code = self.code
        with self._define("i64", "collect", "ptr", "i64") as (rows, room):
            state, count = self.state, code.variable(0)
            last = [code.variable(0) for _ in range(4)]
            with code.loop(1, state.page_count) as number:
                page = _page(state, number)
                flags, region, base = _flags(page), page.region, page.number * PAGE
                _bucket(state, region, page.number).value = 0
                some = code.variable(0, "i8")
                with code.loop(0, PAGE, width=_BYTES) as n:
                    uses = (flags[n] | flags[n].apply("lshr", EARLIER)) & _OWN
                    flags[n] = uses.has(WRITTEN | UPDATED).choose(uses | flags[n] & POISON, uses)
                    some.value |= flags[n]
                _entry(state, region).uses |= some.value.wide()
                end = code.variable(0)
                with code.repeat(lambda: end.value < PAGE):
                    begin = end.value
                    same = flags[begin].wide()
                    end.value = _end_of_run(flags, begin, PAGE, code.number(0, "i8"))
                    with code.when(same.ne(0)):
                        was = [each.value for each in last]
                        joins = was[0].eq(region) & was[2].eq(base + begin) & was[3].eq(same)
                        count.value += (~joins).wide()
                        row = region, joins.choose(was[1], base + begin), base + end.value, same
                        for column, (variable, word) in enumerate(zip(last, row, strict=True)):
                            variable.value = word
                            with code.when(count.value <= room):
                                Array(rows, "i64")[(count.value - 1) * 4 + column] = word
            code.leave(count.value)


def source() -> str:
    routines = _Routines()
    routines.tell()
    routines.report()
    routines.going()
    routines.carve()
    routines.region()
    routines.page()
    routines.read("read_piece", READ, WRITTEN | UPDATED)
    routines.write("write_piece", WRITTEN, READ | WRITTEN | UPDATED)
    routines.read("fetch_piece", UPDATED, WRITTEN)
    routines.write("update_piece", UPDATED, READ | WRITTEN)
    routines.access("load", "read_piece", loads=True)
    routines.access("store", "write_piece", loads=False)
    routines.access("fetch", "fetch_piece", loads=True)
    routines.access("update", "update_piece", loads=False)
    routines.collect()
    return str(routines.code)
