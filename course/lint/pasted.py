"""Rules for mistakes that come from copying a script from a guide, a web page or a word processor."""

import re
import unicodedata
from collections.abc import Iterator

from course.lint.findings import Finding, error_if, found
from course.lint.job import Job

_REPLACEMENTS = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d", "- or --"),
    **dict.fromkeys("\u2018\u2019\u201a\u2032\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u2033\u00ab\u00bb", '"'),
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", "a plain space"),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2028\u2060\ufeff\x1b", ""),
    **{"\uff1a": ":", "\uff0c": ",", "\uff1d": "=", "\uff03": "#", "\u02dc": "~", "\u223c": "~"},
    **{"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl"},
}
_CHARACTER = re.compile(f"[{''.join(_REPLACEMENTS)}]")
_ENTITY = re.compile(r"&(?:amp|gt|lt|quot|nbsp|ndash|#\d{2,4});")
_PROMPT = re.compile(r"(?:\([\w.-]{1,40}\) )?(?:\[[\w.-]+@[^]]{1,200}\] ?|[\w.-]+@[\w.-]+:\S{0,200}?)?\$ ")
_BRACKETED = r"(?<![<\w])<[A-Za-z][\w .@/-]{0,60}(?<! )>|(?<=_)<\w{1,60}>"
_PLACEHOLDER = re.compile(
    r"(?i)(?<![a-z])your[_-]?(?:user|account|project|e?-?mail|name|alloc|partition|net|env|token|group|script)\w{0,30}"
    r"|/path/to/|(?<![a-z])(?:change|replace|fix)[_-]?me(?![a-z])|\{\{ ?\w{1,40} ?\}\}"
    r"|/\[(?:user_?(?:name|id)?|project\w{0,9})\]|(?-i:/USERNAME(?:/|$)|^ENV_?NAME$)"
    r"|(?:project|proj|hf)_?\d{0,9}x{3,}"
)
_PLACEHOLDER_VALUE = re.compile(
    r"(?i)<[^<>]*+>?|^\[[a-z_ -]+\]$|^\{\w+\}$|^\.\.\.$|^_{3,}$|^\?+$|x{4,}|^x{3}$|@example\.|^(?:todo|account_?name)$"
)
_MUST_EXIST = ("account", "partition", "qos", "reservation")


def characters(job: Job) -> Iterator[Finding]:
    refused = {problem.line for problem in job.script.problems}
    names = {d.line: d.name for d in job.script.directives}
    for number, line in enumerate(job.lines, 1):
        directive = re.match(r"\W{0,3}SBATCH[^#]*", line) if job.body.is_code(number) else None
        if directive and not line.startswith(("##", "# ")) and (odd := _CHARACTER.search(directive[0])):
            if number in refused or names.get(number) in _MUST_EXIST:
                yield _character(number, odd[0], certain=True)
            elif names.get(number) not in ("comment", "job-name"):
                yield _character(number, odd[0], certain=False)
    for command in job.commands:
        for at, word in enumerate(command.words):
            if (odd := _CHARACTER.search(word.bare)) and (at == 0 or command.name not in ("echo", "printf")):
                # Within a word, it may be part of a real file's name.
                yield _character(word.line, odd[0], odd.start() == 0 or (at == 0 and not command.assigns))


def _character(line: int, character: str, certain: bool) -> Finding:
    name = f"{unicodedata.name(character, 'escape').lower()} (U+{ord(character):04X})"
    fix = (
        f"Type {_REPLACEMENTS[character]} in its place."
        if _REPLACEMENTS[character]
        else "Delete it, or type the line again."
    )
    message = f"This line has the character {name}, which sbatch and the shell do not treat as a plain character."
    return found(error_if(certain), "pasted-character", line, message, fix)


def markup(job: Job) -> Iterator[Finding]:
    for number, line in enumerate(job.lines, 1):
        if not job.body.is_code(number) or not job.commands:
            continue
        if line.startswith("```"):
            yield found("error", "pasted-markup", number, "This marks a code block in Markdown.", "Delete the line.")
        elif _PROMPT.match(line):
            message = "The line begins with a terminal's prompt."
            yield found("error", "pasted-markup", number, message, "Delete the $ and everything before it.")
        elif line.startswith("<<<<<<< "):
            yield found("error", "pasted-markup", number, "This marks a conflict in git.", "Keep one of the versions.")
        elif entity := _ENTITY.search(re.split(r"""["'#]""", line, maxsplit=1)[0]):
            fix = "Type the character that it represents."
            yield found("error", "pasted-markup", number, f"{entity[0]} comes from a web page's source.", fix)


def placeholders(job: Job) -> Iterator[Finding]:
    def placeholder(line: int, text: str, certain: object) -> Finding:
        message = f"{text[:60]!r} looks like a placeholder that was never filled in."
        return found(error_if(certain), "placeholder", line, message, "Put your own value in its place.")

    for directive in job.script.directives:
        value = directive.value or ""
        if directive.name != "comment" and (_PLACEHOLDER.search(value) or _PLACEHOLDER_VALUE.search(value)):
            yield placeholder(directive.line, value, directive.name in _MUST_EXIST)
    for problem in job.script.problems:
        line = job.lines[problem.line - 1]
        if line.startswith("#SBATCH") and (match := re.search(_BRACKETED, line) or _PLACEHOLDER.search(line)):
            yield placeholder(problem.line, match[0], problem.certain)
    for number, line in job.command_lines:
        unquoted = re.sub(r""""[^"]*+"?|'[^']*+'?|#.*""", "", line)
        if match := re.search(_BRACKETED, unquoted):  # the shell reads these brackets as redirections
            yield placeholder(number, match[0], True)
    for command in job.commands:
        for word in command.words if command.name not in ("echo", "printf", "sed", "grep") else ():
            text = re.sub(r"https?://\S+", "", word.text)
            if "{{" not in word.bare:  # in quotes, braces may belong to a prompt's template
                text = text.replace("{{", "")
            elided = re.fullmatch(r"\.\.\.|\u2026", word.bare) if command.is_python else None
            if match := _PLACEHOLDER.search(text) or re.search(rf"^\w+=({_BRACKETED})$", text) or elided:
                yield placeholder(word.line, match[0], False)
