"""Refuse a stored run whose experiment now computes something else, and show the difference.

JAX functions are compared by their traced operations, and their numbers up to rounding. `evaluate`
need not be one, so it is compared by its instructions and the values that it names. A newer
library, JAX or processor is no edit, though it may trace to other operations. Where an edit cannot
be told from such an upgrade, there is a warning in place of the refusal:

- for a number that only the upgraded package uses, unless it is new in the script;
- under another Python, for an edit that only exchanges names or numbers outside the functions;
- for data within 10% of the old, which could be a new sample of a simulated target.
"""

import ast
import difflib
import io
import tokenize
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bptt_fit import experiments
from bptt_fit.errors import InputError
from bptt_fit.runs.identity import fingerprint, release
from bptt_fit.runs.identity.programs import USER, Change, Circumstances, package_of
from bptt_fit.store.header import Header

_MOST_SHOWN = 8  # of the differences, and of the script's lines


def require_unedited(stored: Header, now: Mapping[str, Any], script: Path | None) -> None:
    """Compare the last entry of the run's provenance with this process's, `now`.

    `script` is the file that defines the experiment, if there is one.
    """
    then = stored.provenance[-1]
    if then["x64"] != now["x64"]:
        old, new = ("float64" if side["x64"] else "float32" for side in (then, now))
        found = [Change(f"the precision (jax_enable_x64): {old} there and {new} here")]
    elif "fingerprint" in then:
        there, here = then["fingerprint"], now["fingerprint"]
        if stored.status != "finished":  # so no result of the check is in it
            there, here = ({k: x[k] for k in x if k != fingerprint.CHECK} for x in (there, here))
        found = list(dict.fromkeys(fingerprint.changes(there, here, _circumstances(then, now))))
    else:
        found = _changed_statements(then, now, script)

    if certain := [change.text for change in found if change.certain]:
        lines = [
            f"the experiment has been edited since {stored.path} was saved. To go on with that "
            "run anyway, pass --allow-edits (allow_edits=True). To start again, choose another "
            "path (--out) or move that file away. If nothing was edited, seed what the script "
            "draws at random. What differs:",
            *_some(certain),
            *_some(_script_changes(then["script"], now["script"])),
        ]
        raise InputError("\n    ".join(lines))
    if found:
        warnings.warn(
            f"{stored.path} was saved under other packages or on another processor, and something "
            f"differs now ({found[0].text}). If you changed that yourself, the run is out of date: "
            "choose another path (--out).",
            stacklevel=2,
        )


def _circumstances(then: Mapping[str, Any], now: Mapping[str, Any]) -> Circumstances:
    before, after = _words(then["script"]), _words(now["script"])
    new = (Counter(after) - Counter(before)).keys()
    numbers = (ast.literal_eval(word) for kind, word in new if kind == tokenize.NUMBER)
    typed = frozenset(float(abs(number)) for number in numbers)
    return Circumstances(then["environment"] != now["environment"], before != after, typed)


def _words(script: str | None) -> list[tuple[int, str]]:
    """Without comments and layout."""
    kinds, words = (tokenize.NAME, tokenize.NUMBER, tokenize.OP, tokenize.STRING), []
    with suppress(tokenize.TokenError, SyntaxError):  # a lambda's source may end in mid-statement
        for token in tokenize.generate_tokens(io.StringIO(script or "").readline):
            if token.type in kinds:
                words.append((token.type, token.string))
    return words


def _changed_statements(
    then: Mapping[str, Any], now: Mapping[str, Any], script: Path | None
) -> list[Change]:
    # A notebook's cells cannot be read back, and an installed script changes with its package.
    if not (script and script.is_file() and package_of(str(script)) == USER):
        return []
    if str(script.parent) in experiments.__path__:  # in a clone too
        return []
    lost = release.lost_statements(then["code"], now["script"], script.parent)
    added = release.added_statements(then["code"], then["script"] or "", now["script"])
    return [
        *(Change(f"`{statement.splitlines()[0]}` has changed or gone") for statement in lost),
        *(Change(f"`{statement.splitlines()[0]}` is new") for statement in added),
    ]


def _script_changes(there: str | None, here: str | None) -> list[str]:
    diff = difflib.unified_diff((there or "").splitlines(), (here or "").splitlines(), n=0)
    changed = [line for line in list(diff)[2:] if not line.startswith("@@")]
    return [f"{line[0]} {line[1:].strip()}" for line in changed if line[1:].strip()]


def _some(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_SHOWN:
        return lines
    return [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
