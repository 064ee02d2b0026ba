"""What a constraint accepts, byte by byte and without a child process."""

from completiond.engines.grammar.translate import build, translate
from completiond.engines.grammar.worker import load_vocabulary

_BYTES = load_vocabulary([chr(byte) for byte in range(256)], special=[])


def byte_matcher(kind, source):
    return build(_BYTES, translate(_BYTES, kind, source))


def accepts(kind, source, text):
    matcher = byte_matcher(kind, source)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def accepted(matcher, alphabet, longest):
    """Every string over the alphabet that it accepts, up to a length."""
    found = {""} if matcher.is_accepting() else set()
    for letter in alphabet if longest and not matcher.is_stopped() else "":
        data = list(letter.encode())
        if matcher.validate_tokens(data) == len(data):
            further = matcher.deep_copy()
            further.consume_tokens(data)
            found |= {letter + rest for rest in accepted(further, alphabet, longest - 1)}
    return found
