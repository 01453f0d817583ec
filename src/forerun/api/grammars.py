"""What a request says about the form of its answer, as the one grammar that the core enforces.

llguidance is imported where it is used, so that an engine that is asked for no grammar can do without it.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.api import checks, lark
from forerun.api.lark import MAX_GRAMMAR_LENGTH
from forerun.errors import RequestError
from forerun.grammar.forcing import is_forcing_bounded
from forerun.grammar.sandbox import CpuLimitError, Sandbox

MAX_GBNF_LENGTH = 2**15  # Converting it takes quadratic time.
MAX_STRUCTURES = 1024

# llguidance's own `is_lark_syntax` takes quadratic time on blank lines.
_LARK_START = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)


class GrammarContext(NamedTuple):
    """What converting and validating a grammar needs from the frontend."""

    speller: lark.Speller
    sandbox: Sandbox


class Grammar:
    def __init__(self, field: str, expression: str) -> None:
        self.field = field  # of the request, for errors
        self.expression = expression
        self._checked: dict[str, str] = {}

    def serialised(self, preamble: str, context: GrammarContext) -> str:
        """Validation runs in the sandbox, once for a whole batch."""
        if preamble not in self._checked:
            grammar = checks.text(self.field, f"start: {preamble} {self.expression}", MAX_GRAMMAR_LENGTH)
            # If the grammar spells a marker, llguidance would force the marker's token, and then reject it.
            if context.speller.is_spelt_in(grammar) or not is_forcing_bounded(grammar):
                grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
            if problem := _find_error(grammar, context.sandbox):
                raise RequestError(f"{self.field} cannot be enforced: {gist(problem)}")
            self._checked[preamble] = grammar
        return self._checked[preamble]


def _find_error(grammar: str, sandbox: Sandbox) -> str:
    """A slow grammar is left for the core to validate, where it blocks no thread and an abort can stop it."""
    try:
        return sandbox.submit("validate_grammars", [grammar], skip_last_tier=True).result()[0]
    except CpuLimitError:
        return ""
    except RequestError as error:
        return str(error)


def gist(problem: str) -> str:
    """llguidance's message, without the lines of the composed grammar that it quotes."""
    if "grammar.symbols.len() <" in problem[:200]:  # This limit is only an assertion there.
        return "it is too large, at over 65,000 symbols"
    lines = (line.strip() for line in problem[:2000].replace("<non-verbose/>", "").splitlines())
    told = " ".join(line for line in lines if line.strip("^") and not line.partition(" | ")[0].isdecimal())
    return (told.partition("): ")[2] if told.startswith("at ") else told)[:500]


def read_grammar(values: Mapping[str, Any], get_context: Callable[[], GrammarContext]) -> Grammar | None:
    """From sampling parameters. An empty string is the same as none."""
    given = [name for name in FIELDS if values[name] not in (None, "")]
    if not given:
        return None
    if len(given) > 1:
        raise RequestError(f"A request may have one grammar, and this one has {' and '.join(given)}")
    (name,) = given
    return Grammar(name, _READERS[name](values[name], get_context()))


def json_object(name: str, given: Any) -> dict[str, Any]:
    """A JSON object, or the text of one."""
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        value = json.loads(checks.text(name, text, MAX_GRAMMAR_LENGTH).removeprefix("\ufeff"))
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be a JSON object, not {checks.shown(value)}")
    return value


def drop_invalid_patterns(schemas: dict[str, dict[str, Any]], sandbox: Sandbox) -> dict[str, dict[str, Any]]:
    """Remove all patterns from each tool schema that llguidance refuses. Leniency does not cover a pattern's syntax."""

    def without_patterns(part: dict[str, Any]) -> dict[str, Any]:
        part.pop("patternProperties", None)
        return {key: value for key, value in part.items() if key != "pattern" or not isinstance(value, str)}

    texts = {name: text for name, schema in schemas.items() if '"pattern' in (text := json.dumps(schema))}
    if not texts:
        return schemas
    grammars = [f"start: {lark.json_value(schemas[name], lenient=True)}" for name in texts]
    try:
        errors = sandbox.submit("validate_grammars", grammars).result()
    except RequestError as error:
        raise RequestError(f"tools cannot be enforced: {gist(str(error))}") from None
    invalid_names = itertools.compress(texts, errors)
    return schemas | {name: json.loads(texts[name], object_hook=without_patterns) for name in invalid_names}


def _json_schema(given: Any, context: GrammarContext) -> str:
    return lark.json_value(json_object("json_schema", given))


def _regex(given: Any, context: GrammarContext) -> str:
    from llguidance import regex_to_lark

    # As in a JSON schema's patterns, \d and \w are ASCII. This only rewrites escapes, so it needs no sandbox.
    return f"/{regex_to_lark(checks.text('regex', given, MAX_GRAMMAR_LENGTH), use_ascii='dw')}/"


def _ebnf(given: Any, context: GrammarContext) -> str:
    source = checks.text("ebnf", given, MAX_GRAMMAR_LENGTH).removeprefix("\ufeff").replace("\r\n", "\n")
    if not re.search(r"\broot\s*::=", source) and _LARK_START.search(source):
        lark.check_embedded_schemas(source)
        return lark.nested(source)
    checks.text("ebnf in GBNF syntax", source, MAX_GBNF_LENGTH)
    try:
        return lark.nested(context.sandbox.submit("convert_gbnf", source).result())
    except RequestError as error:
        raise RequestError(f"ebnf is not valid GBNF: {error}") from None


def _structural_tag(given: Any, context: GrammarContext) -> str:
    """Free text, in which a trigger commits the answer to one of the structures that begin with it."""
    speller = context.speller
    tag = json_object("structural_tag", given)
    if "structures" not in tag:
        raise RequestError("structural_tag must have structures and triggers; the form with format is not supported")
    triggers = [
        checks.text("each trigger of structural_tag", trigger, MAX_GRAMMAR_LENGTH)
        for trigger in checks.items("structural_tag.triggers", tag.get("triggers"), MAX_STRUCTURES)
    ]
    options = []
    for item in checks.items("structural_tag.structures", tag["structures"], MAX_STRUCTURES):
        structure = checks.fields("each structure of structural_tag", item)
        begin, end = (
            checks.text(f"a structure's {name} in structural_tag", structure.get(name, ""), MAX_GRAMMAR_LENGTH)
            for name in ("begin", "end")
        )
        trigger = next((trigger for trigger in triggers if trigger and begin.startswith(trigger)), None)
        if trigger is None:
            raise RequestError(f"structural_tag has no trigger that starts {checks.shown(begin)}")
        value = lark.json_value(json_object("a structure's schema in structural_tag", structure.get("schema", {})))
        rest = speller.literal(begin.removeprefix(trigger))
        options.append(f"{speller.through(trigger)} {rest} {value} {speller.literal(end)}")
    if not options:
        raise RequestError("structural_tag has no structures")
    return f"{lark.either(options)}* {lark.ANY_TEXT}"


_READERS = {"json_schema": _json_schema, "regex": _regex, "ebnf": _ebnf, "structural_tag": _structural_tag}
FIELDS = tuple(_READERS)
