"""Reads back what the loggers wrote."""

import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path

BLOCK = 32768


@dataclass
class OfflineRun:
    folder: Path
    records: list

    @property
    def run(self):
        return self.of_type("run")[0]

    @property
    def config(self):
        updates = [self.run.config, *self.of_type("config")]
        return {_key(item): json.loads(item.value_json) for u in updates for item in u.update}

    @property
    def history(self):
        return [
            {_key(item): json.loads(item.value_json) for item in row.item}
            for row in self.of_type("history")
        ]

    def of_type(self, name):
        return [getattr(r, name) for r in self.records if r.WhichOneof("record_type") == name]


def _key(item):
    return item.key or ".".join(item.nested_key)


def offline_runs(run_dir):
    """One for each start, oldest first."""
    files = sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    return [OfflineRun(file.parent, list(_records(file.read_bytes()))) for file in files]


def _records(data):
    """A .wandb file is a LevelDB log of protobuf records, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pending = 7, b""
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


def tensorboard_scalars(run_dir, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(run_dir) / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]
