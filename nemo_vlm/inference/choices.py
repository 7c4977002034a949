"""Reads the options of a multiple-choice question, and which of them an answer picks."""

import re
from string import ascii_uppercase

_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):]\s+")
_LEADING = re.compile(r"\(?([A-Za-z])(?:[.):](?!\w)|\Z|\n)")
_STATED = re.compile(r"(?i:answer|option|choice)(?: is)?:?\s*\(?([A-Z])(?:[.,):](?!\w)|\Z|\n)")


def read_options(question: str) -> dict[str, str]:
    """Returns each option's text by its letter, if the question lists them from A on."""
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        if label[1] == "A" and len(labels) < 2:  # an earlier "A." ended a sentence
            labels = [label]
        elif label[1] == ascii_uppercase[len(labels) : len(labels) + 1]:
            labels.append(label)
    if len(labels) < 2:
        return {}
    ends = [label.start() for label in labels[1:]] + [len(question)]
    return {
        label[1]: question[label.end() : end].partition("\n")[0].strip()
        for label, end in zip(labels, ends, strict=True)
    }


def chosen(answer: str, options: dict[str, str]) -> str | None:
    """Returns the letter that an answer is, begins with, states, or whose option it repeats."""
    answer = answer.replace("*", "").strip()
    if answer in options:
        return answer
    for letter, text in options.items():
        if text.rstrip(".,;").casefold() == answer.rstrip(".").casefold():
            return letter
    found = [*_STATED.findall(answer)[-1:], *(m[1] for m in [_LEADING.match(answer)] if m)]
    return next((letter.upper() for letter in found if letter.upper() in options), None)
