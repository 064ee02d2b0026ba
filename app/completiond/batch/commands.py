"""The commands on data, as `cli` takes them. Each imports what it needs only once it runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.batch.questions.question import Question
    from completiond.batch.runner import Options

Load = Callable[..., Settings]
"""Given a model's name or None, and any settings that beat the flags. A command that takes this in
place of the settings finds the model among its own arguments."""
_TABLES = "A .csv, .tsv, .jsonl, .parquet, .xlsx or .txt file, a folder or a glob."
_INPUTS = Annotated[list[str], Argument(metavar="IN... [MODEL]", help=_TABLES)]
_OUT = Option("--output", "-o", metavar="OUT", help="A table, or a folder for several.")
_TEXT = Annotated[
    str | None, Option(metavar="COLUMN", help="Score it as a document. [default: text]")
]
_STRIDE = Annotated[
    int | None, Option(min=1, metavar="N", help="Tokens scored in each further window.")
]
_FIRST_TOKENS = Annotated[
    int | None, Option(min=1, metavar="N", help="Score only so much of a document's start.")
]
_SHEET = Annotated[str | None, Option(metavar="NAME", help="Of an .xlsx input.")]
_ENCODING = Annotated[
    str | None, Option(metavar="NAME", help="Of an input that is not Unicode, such as cp1252.")
]
_QUOTING = Annotated[
    Literal["csv", "none"] | None,
    Option(help="Whether marks enclose cells or are text, if a TSV file does not tell."),
]
_URL = Annotated[
    list[str] | None, Option(metavar="URL", help="Use this server, and load no model. Repeatable.")
]
_CONCURRENCY = Annotated[int, Option(min=1, help="Requests in flight, for each server.")]
_ANY_FINGERPRINT = Annotated[
    bool, Option("--any-fingerprint", help="Finish an output of another model or release.")
]


def run(
    settings: Settings,
    source: Annotated[str, Argument(metavar="IN.jsonl", help="One request a line.")],
    output: Annotated[str, Option("--output", "-o", metavar="OUT.jsonl", help="One reply a line.")],
    url: _URL = None,
    concurrency: _CONCURRENCY = 256,
    retry_errors: Annotated[
        bool, Option("--retry-errors", help="Do the output's failed lines again.")
    ] = False,
    any_fingerprint: _ANY_FINGERPRINT = False,
) -> int:
    """Answer a file of requests.

    However it is stopped, the same command goes on where it was. A line that is refused gets an
    error line, and the exit status is 1 only if all are.
    """
    from completiond.batch.files.paths import File
    from completiond.batch.run import run_file

    options = _options(settings, url, concurrency, any_fingerprint)
    return int(not run_file(File.at(source), File.at(output), options, retry_errors=retry_errors))


def score(
    load: Load,
    inputs: _INPUTS,
    output: Annotated[str, _OUT],
    text: _TEXT = None,
    context: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Text with {column} in it, not scored.")
    ] = None,
    continuation: Annotated[
        list[str] | None,
        Option(metavar="TEMPLATE", help="Scored after the context. Repeat it to rank several."),
    ] = None,
    by: Annotated[
        Literal["row", "word", "token"], Option(help="What a row of OUT stands for.")
    ] = "row",
    bits: Annotated[bool, Option("--bits", help="Add the surprisal, in bits.")] = False,
    entropy: Annotated[
        bool, Option("--entropy", help="Add each word's or token's entropy.")
    ] = False,
    correct_words: Annotated[
        bool, Option("--correct-words", help="Add logprobs that charge a word for its own end.")
    ] = False,
    stride: _STRIDE = None,
    first_tokens: _FIRST_TOKENS = None,
    chat: Annotated[bool, Option("--chat", help="Send the context as a user's message.")] = False,
    join: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Neighbouring rows that agree in it are one text's words."),
    ] = None,
    sheet: _SHEET = None,
    encoding: _ENCODING = None,
    quoting: _QUOTING = None,
    url: _URL = None,
    concurrency: _CONCURRENCY = 256,
    any_fingerprint: _ANY_FINGERPRINT = False,
) -> int:
    """Write tables again, with scores added.

    However it is stopped, the same command goes on where it was. A row that cannot be scored gets
    an error. The exit status is 1 if all do, or if a file cannot be read.
    """
    from completiond.batch.questions.score import Flags, Score
    from completiond.batch.questions.words import JoinedWords

    flags = Flags(
        *(text, context, continuation or (), by, bits, entropy, correct_words),
        *(stride, first_tokens, chat, join),
    )
    inputs, model = _without_model(inputs)
    options = _options(load(model), url, concurrency, any_fingerprint)
    question = JoinedWords(flags) if join else Score(flags)
    return _answer(inputs, output, question, options, sheet, encoding, quoting)


def generate(
    load: Load,
    inputs: _INPUTS,
    output: Annotated[str, _OUT],
    prompt: Annotated[str, Option(metavar="TEMPLATE", help="Text with {column} in it.")],
    field: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A request field, such as max_tokens=200. Repeatable."),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    sheet: _SHEET = None,
    encoding: _ENCODING = None,
    quoting: _QUOTING = None,
    url: _URL = None,
    concurrency: _CONCURRENCY = 256,
    any_fingerprint: _ANY_FINGERPRINT = False,
) -> int:
    """Write tables again, with a completion added.

    It reads, resumes and fails as `score` does.
    """
    from completiond.batch.questions.generate import Generate

    inputs, model = _without_model(inputs)
    options = _options(load(model), url, concurrency, any_fingerprint)
    question = Generate(prompt, field or (), chat=chat)
    return _answer(inputs, output, question, options, sheet, encoding, quoting)


def compare(
    load: Load,
    source: Annotated[str, Argument(metavar="IN", help=_TABLES)],
    reference: Annotated[str, Argument(metavar="REFERENCE", help="A model, or a server's URL.")],
    candidates: Annotated[list[str], Argument(metavar="CANDIDATE...", help="The same.")],
    output: Annotated[str | None, _OUT] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    text: _TEXT = None,
    stride: _STRIDE = None,
    first_tokens: _FIRST_TOKENS = None,
    sheet: _SHEET = None,
    encoding: _ENCODING = None,
    quoting: _QUOTING = None,
    concurrency: _CONCURRENCY = 256,
    any_fingerprint: _ANY_FINGERPRINT = False,
) -> int:
    """Measure how far models are from a reference.

    Settings for one model follow it after commas, as in gpt2,dtype=bfloat16. With -o it resumes as
    `score` does.
    """
    from completiond.batch.questions.compare import Compare
    from completiond.batch.runner import Options
    from completiond.batch.sending.targets import named_targets

    targets = named_targets([reference, *candidates], load)
    options = Options([target for _, target in targets], concurrency, any_fingerprint)
    question = Compare(targets, text, stride, first_tokens, as_json=as_json)
    return _answer([source], output, question, options, sheet, encoding, quoting)


def _without_model(arguments: list[str]) -> tuple[list[str], str | None]:
    from completiond.batch.files.corpus import names_a_model

    *others, last = arguments
    return (others, last) if others and names_a_model(last) else (arguments, None)


def _options(
    settings: Settings, urls: list[str] | None, concurrency: int, any_fingerprint: bool
) -> "Options":
    from completiond.batch.runner import Options
    from completiond.batch.sending.targets import choose_target

    return Options(
        [choose_target(list(filter(None, urls or ())), settings)], concurrency, any_fingerprint
    )


def _answer(
    inputs: list[str], output: str | None, question: "Question", options: "Options", *reading: Any
) -> int:
    """`reading` has the last fields of a `Source`."""
    from completiond.batch.answering import answer_tables
    from completiond.batch.tables.table import Source

    def read(file: Any) -> Source:
        return Source(file, question.columns, *reading)

    return int(not answer_tables(inputs, output, question, read, options))


COMMANDS = (run, score, generate, compare)
