"""Reads the address of a data set on the Hugging Face Hub, and words the Hub's refusals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config
from nemo_vlm.config.run import DataSource
from nemo_vlm.config.schema import Settings

SCHEME = "hf://"
_BOUND = r"(?:-?\d+%?)?"
_ADDRESS = re.compile(
    r"hf://(?:datasets/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/:\[\]]+))?"
    r"(?:/(?P<subset>[^:@\[\]]+))?"
    rf"(?::(?P<split>[\w.]+))?(?:\[(?P<start>{_BOUND}):(?P<stop>{_BOUND})\])?"
)


@dataclass(frozen=True)
class Address:
    """Holds the parts of `hf://org/name@revision/subset:split[start:stop]`."""

    repository: str
    revision: str = ""
    subset: str = ""
    split: str = ""
    start: str = ""  # a record's number or a percentage, as datasets writes them
    stop: str = ""

    def __str__(self) -> str:
        marked = zip("@/:", (self.revision, self.subset, self.split), strict=True)
        text = SCHEME + self.repository + "".join(mark + part for mark, part in marked if part)
        return f"{text}[{self.start}:{self.stop}]" if self.start or self.stop else text


def is_on_hub(source: DataSource) -> bool:
    return source.path.startswith(SCHEME)


def read_address(text: str, key: str) -> Address:
    if not (match := _ADDRESS.fullmatch(text.rstrip("/"))):
        raise UserError(
            f"{key}: {text} is not a data set's address. Write hf://org/name, or in full "
            "hf://org/name@revision/subset:split[:1000]"
        )
    return Address(**match.groupdict(default=""))


def exact_name(source: DataSource) -> str:
    """Returns a name that gives the same records at any later time, if the Hub has them."""
    if not source.commit:
        return source.path
    return str(replace(read_address(source.path, "data"), revision=source.commit))


def pin_commits(data: Settings, stored: Path | None) -> None:
    """Gives each data set in `data` its commit: the one in a run's `stored` config, or today's."""
    unpinned = [
        (f"data.{split}", source)
        for split in ("train", "val")
        for source in data.get(split) or ()
        if source["path"].startswith(SCHEME) and not source.get("commit")
    ]
    commits = {}  # by repository and revision, so that all splits are of one commit
    with suppress(UserError):  # the checks of a restart say what is wrong
        if unpinned and stored:
            before = read_config(stored).data
            for known in filter(is_on_hub, (*before.train, *before.val)):
                address = read_address(known.path, "data")
                commits[address.repository, address.revision] = known.commit
    for key, source in unpinned:
        address = read_address(source["path"], key)
        name = address.repository, address.revision
        source["commit"] = commits[name] = commits.get(name) or find_commit(source["path"], key)


def find_commit(text: str, key: str) -> str:
    """Asks the Hub where the address's revision stands. Offline, the cache says where it stood."""
    from huggingface_hub import HfApi

    address = read_address(text, key)
    with explaining(f"{key}={text}", f"datasets/{address.repository}"):
        where: dict[str, Any] = {"repo_type": "dataset", "revision": address.revision or None}
        return HfApi().resolve_revision(address.repository, **where).resolved


@contextmanager
def explaining(setting: str, page: str) -> Iterator[None]:
    """Turns a failure to reach the repository at `page` into a message about the user's setting."""
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login`"
    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError:
        fault = f"It is gated. Ask for access at {constants.ENDPOINT}/{page}, and {log_in}."
    except errors.RevisionNotFoundError:
        fault = "The Hub has no such revision of it. Name a branch, a tag or a commit."
    except errors.RepositoryNotFoundError:
        fault = f"The Hub has no such name. Check it or, if it is private, {log_in}."
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
        fault = (
            "The Hub cannot be reached, and the cache lacks it. Check the network and "
            "HF_HUB_OFFLINE, or first run nemo-vlm-check-data where there is a network."
        )
    except Exception as error:  # the client raises its HTTP library's errors too
        cause = getattr(error, "server_message", None) or str(error).strip() or repr(error)
        fault = cause.splitlines()[0].rstrip(".")
        fault += f". Check the name, the network and the disk, and {log_in}."
    else:
        return
    raise UserError(f"{setting}: {fault}")
