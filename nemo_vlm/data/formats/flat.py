"""Reads the `flat` format, in which the question and the answer are columns of a row."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nemo_vlm.config.run import Columns, DataConfig
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.formats.choices import index_to_letter, pop_options, with_options
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.messages import TURN_KEYS, Message, parse_messages
from nemo_vlm.data.formats.pairs import CHOSEN, PAIR_KEYS, REJECTED
from nemo_vlm.data.formats.solutions import SOLUTION_KEYS
from nemo_vlm.data.formats.values import (
    RecordFields,
    as_json,
    as_list,
    as_text,
    is_empty,
    normalize_key,
    parse_if_json,
)

IMAGE_KEYS = ("image", "images", "image_path", "image_url", "img", "pdf", "pdf_path")
VIDEO_KEYS = ("video", "videos", "video_path")
FILE_KEYS = ("file_name", "filename", "file")  # an image or a video, by its extension
QUESTION_KEYS = ("question", "prompt", "query", "instruction")
ANSWER_KEYS = ("answer", "response", "completion", "caption", "output")
REFERENCES = "answers"  # a list of correct answers, as in VQAv2, TextVQA and DocVQA
PROBLEM = "problem"  # EasyR1's and R1-V's question
ONE_ITEM_LIST = "the answer is a list of one item, which is trained on as JSON"
_NO_QUESTION = "no question; set data.columns.question, or data.prompt to ask every row the same"


def configured_columns(columns: Columns) -> list[str]:
    """Returns every column name that is set in `data.columns`."""
    single = filter(None, (columns.question, columns.answers))
    return [*(columns.image or ()), *(columns.video or ()), *single, *(columns.answer or ())]


def reads_chosen(data: DataConfig) -> bool:
    """Returns whether the answer comes from a pair's `chosen`, which may hold several turns."""
    return data.holds == "pairs" or [*map(normalize_key, data.columns.answer or ())] == [CHOSEN]


def known_columns(columns: Columns) -> set[str]:
    """Returns the column names, default or configured, by which a header row is recognized."""
    defaults = (*TURN_KEYS, *IMAGE_KEYS, *VIDEO_KEYS, *FILE_KEYS, *QUESTION_KEYS, *ANSWER_KEYS)
    configured = map(normalize_key, configured_columns(columns))
    return {*defaults, PROBLEM, REFERENCES, *PAIR_KEYS, *configured}


def _has_column(names: Collection[str], column: str) -> bool:
    """Returns whether the column is among `names`, or is a path that starts at one of them."""
    return normalize_key(column) in names or normalize_key(column.partition(".")[0]) in names


def _question_keys(names: Collection[str], data: DataConfig) -> tuple[str, ...]:
    """Returns the keys that may hold the question. `problem` does so only as a last resort."""
    skips_problem = data.prompt or "caption" in names or data.has_first_rules
    return QUESTION_KEYS if skips_problem else (*QUESTION_KEYS, PROBLEM)


def _applicable_columns(names: Collection[str], columns: Columns) -> Columns:
    """Drops the column names inherited from an earlier run that this file does not have."""
    for key in columns.inherited:
        configured = getattr(columns, key, None) or ()
        if not all(
            _has_column(names, n)
            for n in ([configured] if isinstance(configured, str) else configured)
        ):
            columns = replace(columns, **{key: None})  # type: ignore[arg-type]
    return columns


def columns_error(names: Collection[str], data: DataConfig) -> str | None:
    """Returns why rows with these column names cannot be read, or None if they can."""
    columns = _applicable_columns(names, data.columns)
    absent = [name for name in configured_columns(columns) if not _has_column(names, name)]
    has_turns = data.format != "flat" and any(key in names for key in TURN_KEYS)
    if has_turns and not (columns.answer and absent):
        return None
    has_answer = (
        columns.answer
        or columns.answers
        or _first_present(names, (*ANSWER_KEYS, REFERENCES, *SOLUTION_KEYS))
    )
    is_pair = any(key in names for key in REJECTED)
    if absent:
        error = f"data.columns names {absent[0]!r}, which is not there"
    elif data.holds == "pairs" or (data.holds == "feedback" and is_pair):
        if is_pair and (has_answer or CHOSEN in names):
            return None  # each side may include the question
        error = "no chosen and rejected, which preference training needs"
    elif reads_chosen(data) and CHOSEN in names:
        return None
    elif data.holds != "prompts" and not has_answer:
        fix = (
            "for preference pairs use objective=dpo, or data.columns.answer=chosen"
            if is_pair
            else "set data.columns.answer"
        )
        error = f"no conversations, messages, answer or caption; {fix}"
    elif not _has_question(names, data) and (columns.answer or "caption" not in names):
        error = _NO_QUESTION
    else:
        return None
    return _with_found_columns(error, names)


def require_question(names: Collection[str], data: DataConfig) -> None:
    """Raises if a pair has no question column. Call it if the sides hold only answers."""
    if not (_has_question(names, data) or data.has_first_rules):
        raise SampleError(_with_found_columns(_NO_QUESTION, names))


def _has_question(names: Collection[str], data: DataConfig) -> bool:
    configured = _applicable_columns(names, data.columns).question
    return bool(configured or data.prompt or _first_present(names, _question_keys(names, data)))


def _with_found_columns(error: str, names: Collection[str]) -> str:
    return f"{error} (found: {', '.join(filter(None, names)):.200})"


def matches(row: RecordFields, names: Collection[str], data: DataConfig) -> bool:
    """Accepts every record, so that `parse` can say which column is missing."""
    return True


def parse(
    row: RecordFields, names: Collection[str], data: DataConfig, tracker: KeyTracker
) -> list[Message]:
    """Pops a row's question, options, history and answer, and returns them as turns.

    `names` holds all of the row's columns, including those that are null and so not in `row`.
    """
    if error := columns_error(names, data):
        raise SampleError(error)
    columns = _applicable_columns(names, data.columns)
    question_key = _first_present(
        names, [columns.question] if columns.question else _question_keys(names, data)
    )
    question = row.get(question_key)
    if columns.answer and len(columns.answer) > 1:
        fields = {name: row.get(normalize_key(name)) for name in columns.answer}
        answer: Any = "" if all(map(is_empty, fields.values())) else as_json(fields)
    elif reads_chosen(data) and CHOSEN in names:
        answer = None
    else:
        answer_keys = [key for key in ANSWER_KEYS if key != references_key(names, data)]
        answer = row.pop(_first_present(names, columns.answer or answer_keys), None)
        if isinstance(answer, list) and len(answer) == 1 and not isinstance(answer[0], dict | list):
            tracker.warnings.append(ONE_ITEM_LIST)
        references = parse_references(row.get(references_key(names, data)), tracker)
        if is_empty(answer) and not columns.answer and references:
            answer = Counter(references).most_common(1)[0][0]
    for key in (question_key, *map(normalize_key, columns.answer or ())):
        row.pop(key, None)

    if is_empty(question) or not isinstance(question, list | dict):
        text = as_text(question)
        if question_key == "instruction" and "input" in row:  # the Alpaca format
            text = "\n".join(filter(None, [text, as_text(row.pop("input"))]))
        options = pop_options(row, answer, tracker.max_nesting)
        answer = index_to_letter(answer, options, data)
        prompt = [Message("user", [with_options(text, options)])]
    else:
        prompt = prompt_messages(question, f"{question_key}.", tracker)
    return [*_pop_history(row, tracker), *prompt, Message("assistant", [as_text(answer)], True)]


def references_key(names: Collection[str], data: DataConfig) -> str:
    """Returns the key that holds the list of correct answers."""
    return normalize_key(_applicable_columns(names, data.columns).answers or REFERENCES)


def parse_references(value: Any, tracker: KeyTracker) -> list[str]:
    """Returns the correct answers in a list of texts, or of dicts that each have an `answer`."""
    if isinstance(value, str):
        with suppress(SampleError):  # then it is one answer in brackets
            value = as_list(value, tracker.max_nesting) or value
    if isinstance(value, dict):  # a dict of lists, as in Hugging Face datasets and SQuAD
        value = value.get("answer", value.get("text"))
    items = value if isinstance(value, list) else [value]
    items = [item.get("answer", item) if isinstance(item, dict) else item for item in items]
    return [as_text(item) for item in items if not is_empty(item)]


def prompt_messages(turns: Any, path: str, tracker: KeyTracker) -> list[Message]:
    """Reads a prompt that is a list of turns, as in TRL. None of them is supervised."""
    if isinstance(turns, dict) or not all(isinstance(turn, dict) for turn in turns):
        raise SampleError(f"a question should be text or a list of turns, not {turns!r:.60}")
    messages = parse_messages(turns, path, tracker)
    for message in messages:
        message.supervised = False
    return messages


def _pop_history(row: RecordFields, tracker: KeyTracker) -> list[Message]:
    """Pops the earlier [question, answer] pairs that LLaMA-Factory and ms-swift store."""
    history = row.get("history")
    if isinstance(history, str) and history.startswith(("[[", "[]")):
        history = parse_if_json(history, tracker.max_nesting)
    if not isinstance(history, list):
        return []  # an unrelated column of this name, such as a patient's history
    del row["history"]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise SampleError(f"history should be [question, answer] pairs, not {history!r:.60}")
    return parse_messages([{"user": q, "assistant": a} for q, a in history], "history.", tracker)


def _first_present(names: Collection[str], keys: Collection[str]) -> str:
    """Returns the first of `keys` that is in `names` once normalized, or an empty string."""
    return next((key for key in map(normalize_key, keys) if key in names), "")
