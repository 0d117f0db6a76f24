"""A trainer's end of one distributed model: it starts each operation, and raises where all trainers do."""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from hashbag import _engine
from hashbag._engine import Order, Parcels
from hashbag.ranks.headers import Header, Op, disagree, explain, rebuild
from hashbag.ranks.job import Job
from hashbag.ranks.link import Bulk
from hashbag.ranks.member import Member
from hashbag.ranks.shards import ShardOptimizer, Shards
from hashbag.tables.stages import stage

Doing = Callable[[], str]
"""Describes an operation for an error message."""


def digest(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class World:
    def __init__(
        self, job: Job, shards: Shards, exchange: _engine.Exchange, bulk: Bulk | None = None
    ) -> None:
        self.job = job
        self.shards = shards
        self.member = Member(job, shards, bulk)
        self.client = shards.client = _engine.Client(shards.store, shards.ranks, exchange)
        self.tables = list(range(len(shards.specs)))
        self.owns_rows = any(job.rank in shards.owners(table) for table in self.tables)
        job.models += 1
        self._number = job.models
        self._opened = 0
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._operations = 0
        self._unusable: str | None = None
        if not job.is_trainer:
            self._unusable = f"rank {job.rank} is a memory rank, which only calls hashbag.serve"
        elif job.size > job.trainers:
            job.dismiss, job.drain = self.dismiss, self.member.drain

    def fail(self, error: Exception) -> NoReturn:
        """Stands in for the operation that this rank cannot start, so that the other trainers raise too."""
        self._agree(Header(Op.FAIL), error)
        raise error

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """For what comes before an operation."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def lookup(
        self, order: Order, later: Order | None, doing: tuple[object, ...], training: bool, for_backward: bool
    ) -> None:
        """Brings the owners' replies to `order`, and sends them the requests of `later`."""
        with self.checking():
            dispatch = self.client.dispatch(order, later)
            now, ahead, replies = dispatch.now, dispatch.ahead, order.new_replies()
        header = Header(Op.LOOKUP, digest(doing), order.ticket, training=training, gradient=for_backward)
        headers = self._agree(header, lambda: "".join(map(str, doing)), now, ahead)
        with self._committed():
            self.client.confirm(dispatch)
            self.member.lookup(headers, now, ahead, replies)

    def use_idle_time(self) -> Callable[[], None]:
        """A task for a background thread: it finds rows and plans until the next operation starts."""
        operation = self._operations

        def task() -> None:
            if self._operations == operation:
                self.member.drain(counted=False)
            while self._operations == operation and self.member.owner.work():
                pass

        return task

    def open_optimizer(
        self, holder: object, own: ShardOptimizer | None, algorithm: _engine.Algorithm, tables: list[int]
    ) -> int:
        """Gives it a number on all ranks, which keep its state for as long as `holder` lives."""
        number = self._opened + 1
        self.call("open_optimizer", number=number, algorithm=algorithm.name, tables=tables)
        assert own is not None  # a memory rank has raised by now
        self._opened = number
        self._optimizers[number], self.shards.optimizers[number] = holder, own
        return number

    def step(self, number: int, groups: list[dict[str, Any]], count: int, scale: float) -> bool:
        """Returns whether any trainer had a gradient."""
        tables = self.shards.optimizers[number].tables
        with self.checking(), stage("pack_gradients"):
            sent, settings = self.client.pack_step(tables, groups, count, scale)

        def doing() -> str:
            shown = [{name: value for name, value in group.items() if name != "params"} for group in groups]
            return f"step {count} of optimizer {number} with {shown} and gradient scale {scale}"

        header = Header(Op.STEP, digest(number, settings), number, gradient=self.client.has_gradient(tables))
        headers = self._agree(header, doing, sent)
        if not any(header.gradient for header in headers):
            return False
        with self._committed():
            self.client.confirm_gradients(tables, False)
            refusal = self.member.step(headers, sent)
        if refusal:
            raise refusal
        self.client.drop_gradients(tables)
        return True

    def squared_norm(self, tables: list[int], scales: list[float]) -> float:
        """Of these tables' gradients, each times its scale."""
        with self.checking(), stage("pack_gradients"):
            sent, settings = self.client.pack_norm(tables, scales)
        header = Header(Op.NORM, digest(tables, settings))
        headers = self._agree(
            header, lambda: f"clipping {self._named({'tables': tables})} with scales {scales}", sent
        )
        with self._committed():
            self.client.confirm_gradients(tables, True)
            return self.member.squared_norm(headers, sent)

    def vote(self, question: str, answer: int) -> list[int]:
        """Every trainer's answer."""
        if self.job.trainers == 1:
            return [answer]
        return [
            header.name for header in self._agree(Header(Op.VOTE, digest(question), answer), lambda: question)
        ]

    def call(self, name: str, own: Sequence[Any] | None = None, about: str = "", **common: Any) -> list[Any]:
        """Runs a method of Shards with `own[rank]` on each rank, and returns each one's answer.

        `about` says more that the trainers must agree on.
        """
        self._agree(
            Header(Op.CALL, digest(name, common, about)), lambda: f"{name} {self._named(common)}{about}"
        )
        request = {"name": name, "common": common, "optimizers": list(self._optimizers)}
        with self._committed():
            answers = self.member.call([request | {"own": part} for part in own or [None] * self.job.size])
        for rank, answer in enumerate(answers):
            if "error" in answer:
                raise rebuild(answer["error"], rank)
        return [answer["result"] for answer in answers]

    def pause(self) -> None:
        """Has the memory ranks stop following."""
        self._agree(Header(Op.DISMISS), lambda: "hashbag.dismiss")

    def dismiss(self) -> None:
        if self._unusable is None:
            self.pause()
            self._end("the model has been dismissed")

    def _agree(
        self,
        header: Header,
        doing: Doing | Exception,
        sent: Parcels | None = None,
        ahead: Parcels | None = None,
    ) -> list[Header]:
        """Returns the trainers' headers, or raises on all trainers."""
        if self._unusable:
            raise RuntimeError(f"the tables cannot be used here: {self._unusable}")
        self._operations += 1
        absent = [-1] * self.job.size
        sizes = zip(sent.sizes() if sent else absent, ahead.sizes() if ahead else absent, strict=True)
        op, key, name, _, _, training, gradient = header
        key |= self._number << 32
        with self._committed(), stage("agree"):
            transfer, received = self.member.start_headers(
                [Header(op, key, name, size, later, training, gradient) for size, later in sizes]
            )
            transfer.wait()
            self.member.drain()
            headers = self.member.trainers_headers(received)
            if not disagree(headers):
                return headers
            error = explain(self.member.link, doing)
        raise error

    @contextlib.contextmanager
    def _committed(self) -> Iterator[None]:
        """For what the other ranks count on. After a failure here the ranks are out of step for good."""
        try:
            yield
        except BaseException as error:
            self._end(f"an earlier operation broke off with {error!r}")
            raise

    def _end(self, reason: str) -> None:
        self._unusable = reason
        if self.job.dismiss == self.dismiss:
            self.job.dismiss = self.job.drain = None

    def _named(self, common: dict[str, Any]) -> str:
        tables = common.get("tables", [common["table"]] if "table" in common else [])
        rest = {name: value for name, value in common.items() if not name.startswith("table")}
        return f"of tables {[self.shards.specs[table].name for table in tables]}" + (
            f" with {rest}" if rest else ""
        )
