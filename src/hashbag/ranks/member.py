"""What every rank does in each operation, once the headers agree. Trainers also bring messages."""

import array
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

from hashbag import _engine
from hashbag._engine import Parcels
from hashbag.ranks.headers import Header, flatten
from hashbag.ranks.job import Job
from hashbag.ranks.link import Bulk, Link, Traffic, Transfer
from hashbag.ranks.shards import Shards
from hashbag.tables.stages import stage


class Member:
    def __init__(self, job: Job, shards: Shards, bulk: Bulk | None) -> None:
        self.job = job
        self.link = Link(job.table_group, bulk)
        self.shards = shards
        self.owner = _engine.Owner(shards.store, shards.ranks, None)
        self._traffic_before = Traffic()
        self._unawaited: Transfer | None = None
        self._arriving: tuple[Transfer, Parcels, bool] | None = None
        self._arriving_lock = threading.Lock()

    def start_headers(self, headers: Sequence[Header]) -> tuple[Transfer, Any]:
        self._traffic_before = dataclasses.replace(self.link.traffic)
        return self.link.start_rows(headers)

    def trainers_headers(self, received: Any) -> list[Header]:
        return [Header(*row) for row in received.tolist()[: self.job.trainers]]

    def drain(self, counted: bool = True) -> None:
        """Completes what earlier operations left under way. Any thread may call it."""
        with self._arriving_lock:
            if self._unawaited is not None:
                self._unawaited.wait(counted)
                self._unawaited = None
            if self._arriving is not None:
                transfer, requests, training = self._arriving
                transfer.wait(counted)
                self._arriving = None
                self.owner.receive(requests, training)

    def still_arriving(self) -> bool:
        return self._arriving is not None and not self._arriving[0].done()

    def lookup(
        self,
        headers: list[Header],
        now: Parcels | None = None,
        ahead: Parcels | None = None,
        replies: Parcels | None = None,
    ) -> None:
        """Fills `replies`. The requests for a later lookup are still on their way when it returns."""
        training = bool(headers[0].training)
        if any(header.size >= 0 for header in headers):
            with stage("exchange_ids"):
                transfer, requests = self._start([header.size for header in headers], now)
                transfer.wait()
                self.owner.receive(requests, training)
        with stage("pool"):
            vectors = self.owner.serve([(h.name, bool(h.gradient)) for h in headers], training, replies)
        with stage("exchange_vectors"):
            self.link.start(vectors, replies, bulk=True).wait()
        if any(header.ahead >= 0 for header in headers):
            with stage("exchange_ids"):
                self._arriving = (*self._start([header.ahead for header in headers], ahead), training)

    def step(self, headers: list[Header], sent: Parcels | None = None) -> Exception | None:
        """Returns the error of a step that no rank took. Waits for other owners only to judge `max_rows`."""
        optimizer = self.shards.optimizers[headers[0].name]
        with stage("exchange_gradients"):
            transfer, gradients = self._start([header.size for header in headers], sent, bulk=True)
            if not optimizer.has_rows_here and not optimizer.limited:
                self._unawaited = transfer
                return None
            transfer.wait()
        with stage("update"):
            rows = self.owner.begin_step(gradients, optimizer.native)
            refusal = self._judge(optimizer.tables, optimizer.limited, rows) if optimizer.limited else None
            self.owner.finish_step(refusal is None)
        return refusal

    def squared_norm(self, headers: list[Header], sent: Parcels | None = None) -> float:
        with stage("exchange_gradients"):
            transfer, gradients = self._start([header.size for header in headers], sent, bulk=True)
            transfer.wait()
        bits = array.array("q", array.array("d", [self.owner.squared_norm(gradients)]).tobytes())
        parts = array.array("q", [part for (part,) in self.link.swap_rows([bits] * self.link.size)])
        return sum(array.array("d", parts.tobytes()))

    def call(self, requests: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        """Runs one of Shards' methods on every rank, and returns each one's answer to this rank."""
        asked = self.link.swap(requests or [None] * self.link.size)[: self.job.trainers]
        name = asked[0]["name"]
        self.shards.keep_optimizers({number for request in asked for number in request["optimizers"]})
        self.shards.traffic = self._traffic_before
        self.owner.settle(name in Shards.WRITERS)
        try:
            results = getattr(self.shards, name)([request["own"] for request in asked], **asked[0]["common"])
            answers = [{"result": result} for result in results]
        except Exception as error:
            answers = [{"error": flatten(error)}] * self.job.trainers
        replies: list[dict[str, Any]] = self.link.swap(answers + [None] * (self.link.size - len(answers)))
        if name == "stats":  # measuring is not traffic
            self.link.traffic = self._traffic_before
        return replies

    def _start(self, sizes: list[int], sent: Parcels | None, bulk: bool = False) -> tuple[Transfer, Parcels]:
        received = self.link.parcels([max(size, 0) for size in sizes], sent)
        return self.link.start(sent, received, bulk), received

    def _judge(self, tables: list[int], limited: list[int], rows: list[int]) -> Exception | None:
        by_rank = self.link.swap_rows([[rows[position] for position in limited]] * self.link.size)
        try:
            for position, counts in zip(limited, zip(*by_rank, strict=True), strict=True):
                self.shards.store.check_rows(tables[position], sum(counts))
        except _engine.TableFullError as error:
            return error
        return None
