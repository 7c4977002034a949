"""Merges an adapter into its base model with peft: `python merge.py ADAPTER`."""

import sys

from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

adapter = sys.argv[1]
name = PeftConfig.from_pretrained(adapter).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(name), adapter)
model.merge_and_unload().save_pretrained("model")
AutoProcessor.from_pretrained(name).save_pretrained("model")
