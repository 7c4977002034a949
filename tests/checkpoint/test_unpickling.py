"""`.metadata` as other releases of Python write it."""

import copyreg
import pickle

import pytest
import torch
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, TensorProperties

from nemo_vlm.checkpoint.unpickling import load_metadata


def write(file, reduce_member):
    """Pickles a tensor's properties, with `reduce_member` as the enum's `__reduce__`."""
    properties = TensorProperties(torch.bfloat16, memory_format=torch.channels_last)
    with file.open("wb") as stream:
        pickler = pickle.Pickler(stream)
        pickler.dispatch_table = copyreg.dispatch_table | {_MEM_FORMAT_ENCODING: reduce_member}
        pickler.dump(properties)
    return properties


def test_an_enum_that_was_pickled_by_name_loads(tmp_path):
    """Debian 12's Python 3.11.2 pickles enums this way."""
    written = write(tmp_path / "file", lambda member: (getattr, (type(member), member.name)))
    assert load_metadata(tmp_path / "file") == written


@pytest.mark.parametrize(
    "arguments", [(_MEM_FORMAT_ENCODING, "__class__"), (TensorProperties, "__init__")]
)
def test_no_other_attribute_can_be_read(tmp_path, arguments):
    write(tmp_path / "file", lambda _: (getattr, arguments))
    with pytest.raises(pickle.UnpicklingError, match=arguments[1]):
        load_metadata(tmp_path / "file")
