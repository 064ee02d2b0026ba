"""The commands on data, as `cli` takes them. Each imports what it needs only once it runs."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from completiond.settings import Settings

_URL = Annotated[str | None, Option(help="Use this server, and load no model.")]
_CONCURRENCY = Annotated[int, Option(min=1, help="Requests in flight.")]
_ANY_FINGERPRINT = Annotated[
    bool, Option("--any-fingerprint", help="Finish an output of another model or release.")
]


def run(
    settings: Settings,
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="One request a line.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="One reply a line.")
    ],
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
    from completiond.batch.run import run_file
    from completiond.batch.targets import choose_target

    target, model = choose_target(url, settings)
    flags = {"retry_errors": retry_errors, "any_fingerprint": any_fingerprint}
    return 0 if run_file(source, output, target, concurrency, model, **flags) else 1


def score(
    settings: Settings,
    source: Annotated[
        Path, Argument(metavar="TABLE", help="A .csv, .tsv, .jsonl, .parquet, .xlsx or .txt file.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="Any of those but .txt.")],
    text: Annotated[
        str | None, Option(metavar="COLUMN", help="Score it as a document. [default: text]")
    ] = None,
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
    sheet: Annotated[str | None, Option(metavar="NAME", help="Of an .xlsx TABLE.")] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of a TABLE that is not Unicode, such as cp1252.")
    ] = None,
    quoting: Annotated[
        Literal["csv", "none"] | None,
        Option(help="Whether marks enclose cells or are text, if a TSV file does not tell."),
    ] = None,
    url: _URL = None,
    concurrency: _CONCURRENCY = 256,
    any_fingerprint: _ANY_FINGERPRINT = False,
) -> int:
    """Write a table again, with scores added.

    However it is stopped, the same command goes on where it was. A row that cannot be scored gets
    an error, and the exit status is 1 only if all do.
    """
    from completiond.batch.question import Question
    from completiond.batch.score import score_table
    from completiond.batch.tables.table import Source
    from completiond.batch.targets import choose_target

    question = Question(
        text,
        context,
        continuation or [],
        by,
        bits=bits,
        entropy=entropy,
        correct_words=correct_words,
    )
    table = Source(source, question.columns, sheet, encoding, quoting)
    target, model = choose_target(url, settings)
    scored = score_table(
        table, output, question, target, concurrency, model, any_fingerprint=any_fingerprint
    )
    return 0 if scored else 1


COMMANDS = (run, score)
