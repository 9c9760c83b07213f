"""The words that make a common program run another or write a file. No wildcard allows them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import dropwhile, pairwise

from callboard.rules import programs

_AWK = r"--.*|-[^Fv].*|(?!-).*(system|@|(?<!\|)\|(?!\|)).*|(?>.*?print).*>.*"
_OF_PROGRAM = {
    **dict.fromkeys(("awk", "gawk", "mawk"), _AWK),
    **dict.fromkeys(("fd", "fdfind"), r"-[a-zA-Z]*[xX].*|--exec.*"),
    "find": r"-(exec|execdir|ok|okdir|delete|fls|fprint[0f]?)",
    "git": r"--(ou(?!rs$)|ex(e|=|$)|ext-d|extc|upl|rece|op|config).*",  # it takes abbreviations
    "rg": r"--(pre|hostname-bin)(=.*)?",
    "sed": r"(?!-[nErsuz]*e?$|--(quiet|silent|regexp-extended)$)-.*",
    "sort": r"-[a-zA-Z]*o.*|--(o|co).*",
    "tree": r"-[a-zA-Z]*[oR].*",
}
_OF_GIT_COMMAND = {
    **dict.fromkeys(("rebase", "difftool"), r"-[a-zA-Z]*x.*"),
    "bisect": "run",
    "clone": r"-[a-zA-Z]*[cu].*",
    "grep": r"-\w*O.*",
    "submodule": "foreach",
}
# Text up to a delimiter. Versions of sed disagree about one that is between brackets.
_UP_TO = r"(?:[^{0}\\\[\n]|\\.|\[\^?+(?:\[:\w+:\]|[^{0}\\\[\]\n])++\])*+[{0}]"
_LINES = rf"(?:[\d$+~, ]|/{_UP_TO.format('/')})*+!?"
_SWAP = "|".join(rf"s[{each}]{_UP_TO.format(each) * 2}[\dgpI]*+" for each in "/|#,")
_PLAIN_SED = rf"(?:{_LINES}(?:[pdq=]|{_SWAP}) *(?:;|$))++"  # it only prints, drops and replaces


def words_of(words: Sequence[str]) -> list[str]:
    name, rest = programs.name_of(words[0]), words[1:]
    forms = [_OF_PROGRAM[name]] if name in _OF_PROGRAM else []
    if name == "git":
        forms += (form for command, form in _OF_GIT_COMMAND.items() if command in rest)
        forms += ["-c"] if rest and rest[0].startswith("-") else []
    found = [word for word in rest if any(re.fullmatch(form, word, re.S) for form in forms)]
    operands = [*dropwhile(lambda word: re.fullmatch(r"-.*[^-]", word), rest)]
    if name == "uniq":  # its second file is its output
        found += operands[1:]
    elif name == "sed":
        scripts = operands[:1] + [b for a, b in pairwise(rest) if re.fullmatch(r"-\w*e", a)]
        found += (script for script in scripts if not re.fullmatch(_PLAIN_SED, script))
    for inner in filter(None, programs.run_by((*words,))):
        found.append((inner if isinstance(inner, str) else inner[0]) or words[-1])
    return found
