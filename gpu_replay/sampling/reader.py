"""Runs a sampling request: plans it once, keeps its queue, and turns failures into errors."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch.autograd.graph import increment_version

from ..backends import Backend, Faults, Indexes, Sampler
from ..backends.portable import survey
from ..errors import NotEnoughData, integer, real
from ..runtime.arrays import Array
from ..runtime.device import Fault, untraced
from ..store.anchors import EPOCHS, ONLINE, ORDERED, PRIORITIZED, Anchors
from ..store.episodes import NEVER, Index, Queue, Rule
from ..store.schema import accept_ids
from ..store.storage import MASSES, Storage
from ..writing.writer import Writer
from . import recipes
from .batches import Batch
from .recipes import Arguments, Recipe, Request

MAX_PLANS = 256


_LATE = "an earlier call failed on the device, and its batch has `valid` false and NaN in it: "


def _shortage(storage: Storage, anchors: Anchors, late: bool) -> NotEnoughData:
    if anchors.whole:
        what = "too few whole, finished episodes to fill the batch"
    else:
        what = f"no valid window of {anchors.length} rows"
        what += " inside an episode" if anchors.inside else ""
        if anchors.ahead == NEVER:
            what += " that is finished"
        elif anchors.behind or anchors.ahead:
            what += " with the rows that are read around it"
        what += " and a priority above 0" if anchors.by == PRIORITIZED else ""
    if late:
        return NotEnoughData(_LATE + what)
    facts, longest = survey.totals(storage), survey.longest(storage).live
    return NotEnoughData(
        f"{what}: the buffer holds {facts.rows} rows and {facts.whole_episodes} whole, finished "
        f"episodes, and its longest episode has {longest} live rows"
    )


def _misfit(storage: Storage, anchors: Anchors, late: bool) -> ValueError:
    if anchors.whole:
        what = f"an episode is longer than max_length={anchors.length}, and none is ever cut"
        what += "" if late else f": the longest has {survey.longest(storage).whole} rows"
    else:
        end = "its episode's end or " if anchors.inside and not anchors.padded else ""
        what = (
            f"read: no window of {anchors.length} rows starts at one of the ids. It is padding, "
            f"or needs an evicted row, or runs past {end}the newest row"
        )
    return ValueError(_LATE + what if late else what)


class Kind:
    """What the calls with the same anchors share."""

    def __init__(self, storage: Storage, anchors: Anchors, late: bool) -> None:
        self.late = late
        """The backend leaves failures for `poll`."""
        errors = (partial(error, storage, anchors) for error in (_shortage, _misfit))
        self.faults = Faults(*(Fault(storage.device, error) for error in errors))
        if anchors.by in (ONLINE, ORDERED, EPOCHS):
            storage.progress_of(anchors)
        self.proven = not storage.device.readable
        """A call has succeeded, so later ones do not wait for the device."""

    def poll(self, late: bool = True) -> None:
        self.faults.empty.poll(late)
        self.faults.misfit.poll(late)


class Plan(NamedTuple):
    recipe: Recipe
    batch_size: int
    kind: Kind
    batch: Batch
    run: Sampler


class Reader:
    """The sampling side of a buffer."""

    def __init__(self, writer: Writer) -> None:
        self.device = writer.device
        self._kinds: dict[Anchors, Kind] = {}
        self._writer = writer
        self._plans: dict[tuple[Request, int], Plan] = {}
        self.layout = ""
        """Changes with the fields, so that compiled code is compiled again."""
        self._clock = itertools.count(1)

    @untraced
    def sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        with self.device:
            plan = self._plan(request, batch_size)
            tensors = None if out is None else plan.batch.unwrap(out)
            values = self._run(plan, arguments, tensors)
            if tensors:
                increment_version(tensors)  # So autograd notices if it needed the old batch.
        return plan.batch.finish(values, arguments, out)

    def fill(
        self, request: Request, batch_size: int, arguments: Arguments, out: Sequence[torch.Tensor]
    ) -> None:
        """`sample` into tensors that have the right shapes and dtypes, and any strides."""
        dense = [tensor.contiguous() for tensor in out]
        with self.device:
            self._run(self._plan(request, batch_size), arguments, dense)
        for tensor, result in zip(out, dense, strict=True):
            if result is not tensor:
                tensor.copy_(result)

    def prepare(self, request: Request) -> Recipe:
        """Allocate all the lasting state that `request` needs."""
        with self.device:
            recipe = self._recipe(request)[1]
            self._kind(recipe)
            self._indexes(recipe.anchors)
            return recipe

    def population(self, anchors: Anchors) -> Any:
        """The number of valid windows, as an array: this does not wait for the device."""
        with self.device:
            anchors = anchors.uniform
            return survey.offered(self._storage, anchors, self._queue(anchors.rule))

    @untraced
    def count(self, request: Request) -> int:
        """`survey.count` for a request."""
        with self.device:
            try:
                backend, recipe = self._recipe(request)
            except NotEnoughData:
                return 0
            return self._offered(backend.storage, recipe.anchors)

    def poll(self) -> None:
        """Wait for the device, and raise an error that it has reported, if there is one."""
        self.device.wait()
        for fault in self._writer.faults.values():
            fault.poll()
        for kind in self._kinds.values():
            kind.poll()

    def forget(self) -> None:
        """The storage was replaced."""
        self._plans.clear()
        self._kinds.clear()
        self.layout = repr([(key, str(f), f.role) for key, f in self._writer.fields.items()])

    def _recipe(self, request: Request) -> tuple[Backend, Recipe]:
        backend = self._writer.backend
        recipe = recipes.build(backend.storage.columns if backend else None, request)
        if backend is None:
            raise NotEnoughData("the buffer is empty: its longest episode has 0 rows")
        return backend, recipe

    def _plan(self, request: Request, batch_size: int) -> Plan:
        try:
            return self._plans[request, batch_size]
        except (KeyError, TypeError):  # Options that cannot be hashed get their error below.
            pass
        batch_size = integer("batch_size", batch_size)
        backend, recipe = self._recipe(request)
        kind = self._kind(recipe)
        batch = Batch(recipe.outputs(batch_size), self.device.torch)
        run = backend.sampler(recipe, batch_size, kind.faults)
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        plan = self._plans[request, batch_size] = Plan(recipe, batch_size, kind, batch, run)
        return plan

    def _kind(self, recipe: Recipe) -> Kind:
        anchors = recipe.anchors
        if anchors not in self._kinds:
            self.device.forbid_capture("the first sample of a kind")
            self._kinds[anchors] = Kind(self._storage, anchors, self._backend.defers)
        if anchors.by == PRIORITIZED:
            priorities = self._storage.prioritize()
            if priorities.alpha is None:
                self.device.forbid_capture("the first prioritized sample")
                self._storage.note_change([MASSES])
            priorities.fix(recipe.number)
        return self._kinds[anchors]

    @property
    def _backend(self) -> Backend:
        assert self._writer.backend is not None
        return self._writer.backend

    @property
    def _storage(self) -> Storage:
        return self._backend.storage

    def _indexes(self, anchors: Anchors) -> Indexes:
        if anchors.by == PRIORITIZED:
            return None, self._tree(anchors)
        queue = self._queue(anchors.rule)
        return queue, self._queue(anchors.turn_rule) if anchors.stride > 1 else queue

    def _queue(self, rule: Rule | None) -> Queue | None:
        if rule is None:
            return None
        storage = self._storage
        queue = storage.queues.get(rule)
        if queue is None:
            self.device.forbid_capture("indexing a new window length")
            queue = storage.queues[rule] = survey.build_queue(storage, rule)
        return self._use(queue)

    def _tree(self, anchors: Anchors) -> Index:
        storage = self._storage
        tree = storage.trees.get(anchors)
        if tree is None:
            self.device.forbid_capture("indexing a new window length")
            storage.make_room(storage.trees)
            tree = storage.trees[anchors] = self._backend.tree(anchors)
        return self._use(tree)

    def _use[T: Index](self, index: T) -> T:
        index.used = next(self._clock)
        if self.device.capturing:
            index.captured = True
        return index

    def _offered(self, storage: Storage, anchors: Anchors) -> int:
        return survey.count(storage, anchors, self._queue(anchors.rule))

    def _run(self, plan: Plan, arguments: Arguments, out: list[torch.Tensor] | None) -> list[Array]:
        recipe, batch_size, kind, _, run = plan
        anchors, device = recipe.anchors, self.device
        if kind.late:
            kind.poll()
        if anchors.given:
            ids = accept_ids(arguments.ids, device.torch if device.remote else None)
            arguments = arguments._replace(ids=ids)
        elif type(arguments.beta) is not float and arguments.beta is not None:
            arguments = arguments._replace(beta=self.beta(arguments.beta))
        if not kind.proven:
            self._prove(recipe, batch_size)
        values = run(self._indexes(anchors), arguments, out)
        if not kind.proven or (kind.late and not device.remote):
            device.wait()
            kind.poll(late=False)
            kind.proven = True
        return values

    def beta(self, beta: Any) -> Any:
        """A float or, if only the device can see it, a float32 tensor without dimensions."""
        if not isinstance(beta, torch.Tensor):
            return float(beta)
        if self.device.remote and (not beta.is_cpu or self.device.torch.type == "cpu"):
            return beta.detach().to(self.device.torch, torch.float32).reshape(())
        if self.device.capturing:
            raise RuntimeError(
                f"beta: a CUDA graph cannot replay host input, here on {beta.device}"
            )
        return real("beta", beta.item(), 0, 100)

    def _prove(self, recipe: Recipe, batch_size: int) -> None:
        """Until a kind first succeeds, wait for the device and fail before anything is written."""
        storage, anchors = self._storage, recipe.anchors
        self.device.forbid_capture("the first sample of a kind")
        if not anchors.given and self._offered(storage, anchors) < recipe.needed(batch_size):
            raise _shortage(storage, anchors, late=False)
        if anchors.whole and survey.longest(storage).whole > anchors.length:
            raise _misfit(storage, anchors, late=False)
