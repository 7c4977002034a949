"""Reads `generation.json_schema`, and turns it into a grammar for llguidance."""

import json
import re
from functools import lru_cache
from typing import Any

from nemo_vlm.config.errors import UserError, require

# Enough for indented JSON. Without a limit, a model that is stuck would write spaces forever.
_WHITESPACE = r" {1,2}|\n[ \t]{0,40}"
# A JSON object with none of these is more likely an example of an answer than a schema.
_TOP_LEVEL_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def schema_text(schema: Any) -> Any:
    """Returns a dict or a pydantic model as JSON text, and any other value unchanged."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, dict):
        return schema
    try:
        return json.dumps(schema, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"generation.json_schema is not JSON: {error}.") from None


@lru_cache(maxsize=16)
def check_schema(text: str) -> None:
    """Raises a `UserError` unless `text` is a JSON Schema that can be enforced in full."""
    from llguidance import LLMatcher

    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"generation.json_schema is not valid JSON: {error}.") from None
    require(
        isinstance(schema, dict) and _TOP_LEVEL_KEYWORDS & schema.keys(),
        'generation.json_schema has no "type", so it would allow any answer. Give a JSON Schema, '
        'such as {"type": "object", "properties": {"total": {"type": "number"}}}.',
    )
    is_error, messages = LLMatcher.validate_grammar_with_warnings(json_grammar(text))
    if is_error:
        # llguidance locates the error in the grammar, which the user never sees.
        cause = re.sub(r"(?s)^.*?compile JSON schema: |\n +\d+ \|.*", "", messages[0])
        raise UserError(
            f"generation.json_schema cannot be enforced: {' '.join(cause.split()):.300}\n"
            "Change that part of it. docs/evaluate.md lists the keywords that are not supported."
        )


def json_grammar(text: str, preamble: str = "") -> str:
    """Returns the Lark grammar of an answer that follows a schema.

    Args:
        text: The JSON Schema.
        preamble: Defines the rule `preamble`, if anything may come before the JSON.
    """
    options = {"whitespace_pattern": _WHITESPACE, "json_allow_general_unicode_escapes": True}
    schema = json.loads(text) | {"x-guidance": options}
    # Some chat templates teach a model to begin its answer with a space.
    start = rf"start: {'preamble' if preamble else ''} /[ \n]{{1,3}}/? value"
    return f"{start}\n{preamble}\nvalue: %json {json.dumps(schema)}"
