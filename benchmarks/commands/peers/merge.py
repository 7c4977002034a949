"""Merges an adapter into its base model with peft: `python merge.py ADAPTER DTYPE`."""

import sys

from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

adapter, dtype = sys.argv[1:]
name = PeftConfig.from_pretrained(adapter).base_model_name_or_path
base = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained("model")
AutoProcessor.from_pretrained(name).save_pretrained("model")
