"""Records what a run has had to do to stay within its memory, for its ranks and its launchers."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from nemo_vlm.atomic import atomic_write

RECORD = "memory.json"
# A launcher names a file here, in which its ranks say which record to watch.
WATCH_VARIABLE = "NEMO_VLM_WATCH"


@dataclass(frozen=True)
class MemoryRecovery:
    count: int = 0  # how often the run has run out of memory
    restarts: int = 0  # those of them after which all ranks had to start again
    pack_length: int | None = None
    recompute: bool = False  # of every layer
    generates_by_pack: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Returns the defaults if the record is missing or damaged, which only costs retries."""
        try:
            found = json.loads((folder / RECORD).read_bytes())
            counts, length = (int(found["count"]), int(found["restarts"])), found["pack_length"]
            by_pack = bool(found.get("generates_by_pack"))
            return cls(*counts, length and int(length), bool(found["recompute"]), by_pack)
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def counted(self, restarts: bool) -> Self:
        return replace(self, count=self.count + 1, restarts=self.restarts + restarts)

    def after_a_kill(self) -> Self:
        """A killed rank cannot say what it was computing, so all is tightened, in two goes."""
        if self.pack_length != 1:
            return replace(self, pack_length=1)
        return replace(self, recompute=True, generates_by_pack=True)

    def write(self, folder: Path) -> None:
        with atomic_write(folder / RECORD, cache=True) as partial:  # ranks may write at once
            partial.write_text(json.dumps(asdict(self)) + "\n")

    def __str__(self) -> str:
        packs = f"packs of at most {self.pack_length or 0:,} tokens"
        packs = "a pack for each sample" if self.pack_length == 1 else packs
        changes = [packs] * bool(self.pack_length) + ["full recompute"] * self.recompute
        changes += ["generation a pack at a time"] * self.generates_by_pack
        return " and ".join(changes)
