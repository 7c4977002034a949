"""One save, as an asynchronous request of megatron-core's distributed checkpointing.

megatron-core plans the save and writes the tensors. The ending is ours: its own leaves the
other ranks waiting when rank 0 meets a full disk, and knows nothing of manifests.
"""

import errno
import mmap
import os
import pickle
import queue
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nemo_vlm.device.backend  # noqa: F401

# isort: split
import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

from nemo_vlm.checkpoint import folders
from nemo_vlm.checkpoint.manifest import MANIFEST, Entry, seal, write_manifest
from nemo_vlm.checkpoint.tensors import METADATA
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.progress import Advance, unseen
from nemo_vlm.parallel.pieces import Piece
from nemo_vlm.parallel.waiting import gather, on_rank_zero

# Left empty, this is filled by spawning a multiprocessing Manager, which imports __main__ again
# and outlives a killed run. Our writers report through shared memory, and never use it.
filesystem_async._results_queue = queue.SimpleQueue()


@dataclass
class _Written:
    """What one rank's writer did."""

    places: list[Any] = field(default_factory=list)  # torch's WriteResults
    entries: dict[str, Entry] = field(default_factory=dict)
    fault: str | None = None


class Save(TorchDistSaveShardedStrategy):
    """All ranks make one together. Rank 0 adds `files` and a copy of all that `extras` holds."""

    def __init__(self, path: Path, files: Callable[[], dict[str, bytes]], extras: Path | None):
        super().__init__("torch_dist", 1, thread_count=1)
        self.path, self.folder = path, folders.partial(path)
        self.files, self.extras = files, extras
        self.contents: dict[str, bytes] = {}
        self.size = 0  # of this rank's tensors, in bytes
        self.advance: Advance = unseen  # a byte counts half once written, and half once hashed

    def request(self, pieces: Iterable[Piece]) -> AsyncRequest:
        """Copy the pieces, so that training may go on, and plan their writing."""
        on_rank_zero(self._begin)
        kept = (piece for piece in pieces if piece.replica == 0 and piece.data.numel())
        shards = {str(number): _shard(piece) for number, piece in enumerate(kept)}
        self.size = sum(shard.data.nbytes for shard in shards.values())
        return self.async_save(shards, self.folder)

    def _get_save_and_finalize_callbacks(self, writer: Any, planned: Any) -> AsyncRequest:
        self.writer, self.metadata = writer, planned[1]
        blocks = sum(len(tensors) for _, _, (_, tensors) in writer.write_buckets)
        self.mailbox = mmap.mmap(-1, 2**20 + 2**10 * blocks)  # shared with a forked writer
        self.owner = os.getpid()
        return AsyncRequest(self._write, (), [self._finish])

    def _begin(self) -> None:
        if self.path.exists() and not (self.path / MANIFEST).exists():
            raise UserError(f"{self.path} exists and is not a checkpoint. Move it away.")
        self.contents = self.files()
        try:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
        except OSError as error:
            raise self._abandon(_explain(error)) from None

    def _write(self) -> None:
        """Runs in a forked process if the save is in the background."""
        if os.getpid() != self.owner:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        written = _Written()
        try:
            files = self._write_extras() if self.contents else []
            for bucket in self.writer.write_buckets:
                written.places += self._write_tensors(bucket)
                files.append(Path(bucket[0]))
            written.entries = seal(self.folder, files, self._half_done)
        except Exception as error:
            written.fault = _explain(error)
        pickle.dump(written, self.mailbox)

    def _write_extras(self) -> list[Path]:
        files = [self.folder / name for name in self.contents]
        for file, content in zip(files, self.contents.values(), strict=True):
            file.write_bytes(content)
        if self.extras:
            for source in filter(Path.is_file, self.extras.rglob("*")):
                files.append(self.folder / source.relative_to(self.extras))
                files[-1].parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, files[-1])
        return files

    def _write_tensors(self, bucket: Any) -> list[Any]:
        file, key, (others, tensors) = bucket
        bucket = (file, key, (others, self._checked(tensors)))
        results: queue.Queue[tuple[int, Any]] = queue.Queue()
        waiting: queue.Queue[int] = queue.Queue()
        waiting.put(0)
        transforms = [self.writer.transforms]
        self.writer.write_preloaded_data(transforms, 0, bucket, results, waiting, use_fsync=False)
        _, places = results.get()
        if isinstance(places, Exception):
            raise places
        return places

    def _checked(self, tensors: Iterable[Any]) -> Iterator[Any]:
        for item, tensor in tensors:
            if not tensor.isfinite().all():
                raise UserError(f"{item.index.fqn} holds NaN or infinite values. Lower optim.lr")
            yield item, tensor
            self._half_done(tensor.nbytes)

    def _half_done(self, size: int) -> None:
        self.advance(size // 2)

    def _finish(self) -> None:
        self.writer.write_buckets = None  # the copy of the tensors
        with self.mailbox:
            self.mailbox.seek(0)
            try:
                written = pickle.load(self.mailbox)
            except pickle.UnpicklingError:
                written = _Written(
                    fault="the process that was writing it died, perhaps for lack of memory. "
                    "Try checkpoint.background=false"
                )
        everyone = gather(written, patient=True)
        on_rank_zero(lambda: self._publish(everyone))

    def _publish(self, everyone: list[_Written]) -> None:
        if fault := next((written.fault for written in everyone if written.fault), None):
            raise self._abandon(fault)
        del self.metadata.all_local_plans  # megatron-core's cache, larger than all the rest
        self.writer.storage_meta = lambda: None  # it would record this machine's path
        try:
            self.writer.finish(self.metadata, [written.places for written in everyone])
            save_config(CheckpointingConfig(self.backend, self.version), str(self.folder))
            entries = seal(self.folder, [self.folder / METADATA, self.folder / "metadata.json"])
            for written in everyone:
                entries |= written.entries
            write_manifest(self.folder, entries)
            folders.publish(self.path)
        except OSError as error:
            raise self._abandon(_explain(error)) from None

    def _abandon(self, fault: str) -> UserError:
        shutil.rmtree(self.folder, ignore_errors=True)
        return UserError(
            f"Could not save {self.path}: {fault}, then resume with the same run_dir. "
            "Earlier checkpoints are whole."
        )


def _shard(piece: Piece) -> ShardedTensor:
    data = piece.data.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    shape, offset = tuple(piece.shape), tuple(piece.offset)
    # With no axis_fragmentations, blocks may have any sizes, and a rank several of one tensor.
    return ShardedTensor(piece.name, data, data.dtype, tuple(data.shape), shape, offset, None)


def _explain(error: Exception) -> str:
    """The cause, then the fix."""
    cause: BaseException | None = error
    while cause is not None:  # torch buries the system's error under one of its own
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"the disk is full ({cause.strerror}). Free some space"
        cause = cause.__context__
    return str(error) if isinstance(error, UserError) else f"{error}. Check the disk"
