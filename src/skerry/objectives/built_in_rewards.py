"""The rewards that need no file. Each gives 1 or 0. All but `pattern` look only at what follows any reasoning."""

import json as json_format
import re
from decimal import Decimal
from typing import Any

_END_OF_THOUGHT = "</think>"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def _said(completion: Any) -> str:
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition(_END_OF_THOUGHT)[2].strip()


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _expected_number(answer: Any) -> Decimal:
    expected = Decimal(str(answer)) if type(answer) in (int, float) else _last_number(str(answer))
    if expected is None:
        raise ValueError(f"the row's answer has no number in it: {str(answer)[:80]!r}")
    return expected


def _is_blank(answer: Any) -> bool:
    """A table has an empty cell where JSON has no key."""
    return answer is None or not str(answer).strip()


def _is_json(text: str) -> bool:
    fenced = _FENCED.fullmatch(text)
    try:
        return isinstance(json_format.loads(fenced[1] if fenced else text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False


def exact(completions: list[Any], answer: list[Any]) -> list[bool | None]:
    pairs = zip(completions, answer, strict=True)
    return [None if _is_blank(wanted) else _said(own) == _said(str(wanted)) for own, wanted in pairs]


def number(completions: list[Any], answer: list[Any], cut_off: list[bool]) -> list[bool | None]:
    """An unfinished answer has no last number. A model would learn to list numbers, and be cut off at the right one."""
    said = [None if is_cut else _last_number(_said(own)) for own, is_cut in zip(completions, cut_off, strict=True)]
    return [
        None if _is_blank(wanted) else own == _expected_number(wanted) for own, wanted in zip(said, answer, strict=True)
    ]


def json(completions: list[Any]) -> list[bool]:
    return [_is_json(_said(own)) for own in completions]


def pattern(regex: str, completions: list[Any]) -> list[bool]:
    """It looks at all of an answer, as it may ask for reasoning."""
    texts = (own if isinstance(own, str) else own[-1]["content"] for own in completions)
    return [bool(re.search(regex, text, re.DOTALL)) for text in texts]
