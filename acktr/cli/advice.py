"""Rewording the library's advice, which gives Python's keywords, for a command with flags."""

import re
from collections.abc import Mapping

_VERBS = r"Pass|Give|Set|Turn|Lower|Raise|Use|Leave|See"
# Only advice is reworded. What states the problem may quote paths, values and tracebacks.
_ADVICE = re.compile(rf"(?:^|(?<=[.?] ))(?:(?:If|From replay)[^.,\n]*, )?(?i:{_VERBS}) .*?(?:\.(?=\s|$)|$)", re.M)
_QUOTED = re.compile(r"""(`[^`]*`|(?<![\w=])'[^']*'|"[^"]*")""")
_KEYWORD = r"(?<!\S)([a-z_]+)=(True|False|'[^']*'|\d+(?:\.\d+)?)?(?=[,.;]?(?:\s|$))"
_NAME = re.compile(r"(?<!\S)[a-z]+(?:_[a-z0-9]+)+(?=[,.;]?(?:\s|$))|(?<=\b[Ss]et )[a-z]+|(?<=\b[Tt]urn )[a-z]+")
_PYTHON = re.compile(rf"{_KEYWORD}|\bACKTR[.(]|\bfactory\b|\ba function\b")


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    """`flags` maps each keyword that the command has a flag for to how that is typed, as env to "--env ENV"."""
    return _ADVICE.sub(lambda sentence: _reworded(sentence[0], flags), message)


def _reworded(sentence: str, flags: Mapping[str, str]) -> str:
    def keyword(found: re.Match[str]) -> str:
        if found[1] not in flags or found[2] is None:
            return flags.get(found[1], found[0])
        flag = flags[found[1]].split()[0]
        return flag if found[2] == "True" else f"{flag} {'false' if found[2] == 'False' else found[2]}"

    def name(found: re.Match[str]) -> str:
        return flags[found[0]].split()[0] if flags.get(found[0], "").startswith("--") else found[0]

    if "--" in sentence and not re.search(_KEYWORD + r" \(--|=True", sentence):
        return sentence  # it was written for the command line
    text = re.sub(r" \(--[a-z-]+\)", "", sentence)
    text = re.sub(_KEYWORD, keyword, text)
    text = "".join(part if odd % 2 else _NAME.sub(name, part) for odd, part in enumerate(_QUOTED.split(text)))
    if text != sentence:  # there is a way with flags, so Python's can go
        text = re.sub(r" to ACKTR( or ACKTR)?(\.load)?|; ACKTR\.load takes it too|, or [a-z_]+=(?=\.)", "", text)
    needs_python = "--" not in text and _PYTHON.search(text.partition(", or ")[0])
    return f"From Python, {text[0].lower()}{text[1:]}" if needs_python else text
