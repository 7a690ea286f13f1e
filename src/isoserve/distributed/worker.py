"""The process of a rank other than 0. It runs each step that it is sent, and keeps no state but its cache."""

import logging
from collections import deque
from contextlib import suppress

import msgspec
import numpy as np

from isoserve.backends.base import Adapter
from isoserve.backends.devices import resolved
from isoserve.backends.links import CpuLink, GpuLink
from isoserve.backends.stored import Array
from isoserve.config import Config
from isoserve.distributed.collectives import SharedMemory, join_process_group, join_store
from isoserve.distributed.handshake import local_host
from isoserve.distributed.messages import (
    Attach,
    Attached,
    CaptureGraphs,
    Detach,
    Done,
    EndUpdate,
    Failed,
    Join,
    Loaded,
    LoadToDevice,
    Message,
    NewTensor,
    PageData,
    Poison,
    ReadPages,
    Release,
    Run,
    Sizes,
    WritePages,
    decode,
    encode,
    unpack_images,
)
from isoserve.distributed.rank import Rank, find_sources
from isoserve.errors import SetupError
from isoserve.ipc.channel import Channel
from isoserve.ipc.child import run_as_child
from isoserve.logs import start_logging
from isoserve.request import Sampling
from isoserve.weights.lora import LowRank
from isoserve.weights.updates.inputs import NamedArrays

logger = logging.getLogger("isoserve")
# Rank 0 does the sampling.
_NO_SAMPLING = Sampling(max_tokens=0)


def _start(channel: Channel) -> Rank:
    join: Join = decode(channel.receive())
    config = msgspec.json.decode(join.config, type=Config)
    ranks = config.tensor_parallel_size
    link: CpuLink | GpuLink
    if join.store:
        link = join_process_group(config, join_store(join.store, ranks), local_host(channel), join.rank)
    else:
        assert join.memory is not None
        link = SharedMemory(join.memory)
    if config.distributed_executor_backend == "ray":
        # Rank 0 could check only its own node's GPUs.
        resolved(config)
    rank = Rank(config, find_sources(config), join.rank, link)
    channel.send(encode(rank.needs()[0]))
    channel.send(encode(_load(rank, decode(channel.receive()))))
    return rank


def _load(rank: Rank, sizes: Sizes) -> Loaded:
    [info] = rank.load(sizes)
    return Loaded(info, rank.partial_digest)


class _UpdateWithdrawn(Exception):
    """Rank 0 has refused one of an update's tensors."""


def _new_tensors(channel: Channel, message: NewTensor | EndUpdate) -> NamedArrays:
    while isinstance(message, NewTensor):
        values = np.frombuffer(message.data, message.numpy_type).reshape(message.shape)
        yield message.name, Array(message.dtype, values)
        message = decode(channel.receive())
    if not message.keep:
        raise _UpdateWithdrawn


def _change(channel: Channel, rank: Rank, message: Message) -> Loaded | Done | Failed:
    """Applies a message that changes what the rank holds, and returns the answer."""
    try:
        match message:
            case Sizes():
                return _load(rank, message)
            case LoadToDevice():
                rank.load_to_device()
            case Release(weights):
                rank.release(weights)
            case NewTensor() | EndUpdate():
                tensors = _new_tensors(channel, message)
                with suppress(_UpdateWithdrawn):
                    try:
                        rank.update_weights(tensors)
                    finally:
                        # After an error, the rest of the update is still in the channel.
                        deque(tensors, maxlen=0)
    except (SetupError, MemoryError) as error:
        return Failed(str(error) or "There is too little memory for the weights.")
    return Done()


def _attach(rank: Rank, message: Attach) -> Adapter:
    return rank.attach(
        {
            name: LowRank(
                np.frombuffer(a, np.float32).reshape(size, -1), np.frombuffer(b, np.float32).reshape(-1, size)
            )
            for name, (size, a, b) in message.factors.items()
        }
    )


def _serve(channel: Channel, rank: Rank) -> None:
    batch = rank.batch
    adapters: dict[int | None, Adapter] = {}
    bound: dict[int, int | None] = {}
    while True:
        match decode(channel.receive()):
            case Run(program, spans, images):
                for span in spans:
                    slot, start, count, _ = span.rows
                    batch.tokens[slot, start : start + count] = np.frombuffer(span.tokens, np.int32)
                    entries = rank.cache_layouts[program].visible_entries(start, start + count)
                    for index, pages in zip(entries, span.page_tables, strict=True):
                        tables = batch.page_tables[slot][index]
                        tables[:] = np.frombuffer(pages, np.int32).reshape(tables.shape)
                    if bound.get(slot, -1) != span.adapter:
                        batch.bind(
                            slot,
                            _NO_SAMPLING,
                            0,
                            "raw_logprobs",
                            None if span.adapter is None else adapters[span.adapter],
                        )
                        bound[slot] = span.adapter
                rank.programs[program].run(
                    batch, [span.rows for span in spans], images and unpack_images(images)
                )
            case CaptureGraphs(max_sequences):
                rank.capture_graphs(max_sequences)
            case ReadPages(program, page_numbers):
                channel.send(encode(PageData(rank.programs[program].read_pages(page_numbers))))
            case WritePages(program, page_numbers, data):
                rank.programs[program].write_pages(page_numbers, data)
            case Poison(program, page):
                rank.programs[program].poison(page)
            case Attach(number) as message:
                try:
                    adapters[number] = _attach(rank, message)
                    channel.send(encode(Attached()))
                except MemoryError:
                    channel.send(
                        encode(Failed("There is too little memory for this adapter; unload another."))
                    )
                del message
            case Detach(number):
                adapters.pop(number, None)
            case message:
                channel.send(encode(_change(channel, rank, message)))
                batch, bound = rank.batch, {}


def _main(channel: Channel) -> None:
    start_logging()
    if not logger.isEnabledFor(logging.DEBUG):
        # Rank 0 gives the same warnings.
        logger.setLevel(logging.ERROR)
    try:
        rank = _start(channel)
    except (SetupError, RuntimeError) as error:
        if not isinstance(error, SetupError):
            # Rank 0 may still be waiting for this one in gloo, and not reading.
            logger.error("A rank can't start: %s", error)
        channel.send(encode(Failed(str(error))))
        # Exiting now would make rank 0 report a lost rank instead of this reason.
        channel.receive()
        return
    level = logging.ERROR if rank.backend.gpu_memory() else logging.DEBUG
    try:
        _serve(channel, rank)
    except RuntimeError:
        # On a CPU this is the loss of another rank, which rank 0 reports. On a GPU it may be this one's own.
        logger.log(level, "A rank stops.", exc_info=True)


if __name__ == "__main__":
    run_as_child(_main)
