"""Seeds that users saved with release 3df9f27 give the same text on the embedded engine."""

import pytest

pytestmark = pytest.mark.embedded
PROMPT = "The lighthouse keeper opened the log and wrote"
SAVED = [
    ({"seed": 0}, [' some notes.\n\n"The fabled Crystal Palace is to open next month']),
    (
        {"seed": -9223372036854775808, "temperature": 1.4, "top_p": 0.9},
        [" down what he or she called\nthe yellow spot saw - 'This ves,'"],
    ),
    (
        {"seed": 7, "top_k": 20, "min_p": 0.05},
        [" down the time and the direction. This was the last thing I saw him do"],
    ),
    (
        {
            "seed": 1099511627776,
            "repetition_penalty": 1.3,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.4,
        },
        [", with fecal matter rising. After an interval of sixty minutes he turned upon himself"],
    ),
    (
        {"seed": 3, "n": 2, "min_tokens": 12, "logit_bias": {"0": 9, "260": -3}},
        [
            " a few words. He took a log pack and put it into a crate",
            ' down the precise description of horizontal ribbons: "(a)medal insignia (',
        ],
    ),
    ({"seed": 5, "guided_regex": "( [a-z]{2,6}){4}\\."}, [" famili aslgrw aslom wwchwy."]),
]


@pytest.mark.parametrize(("fields", "texts"), SAVED)
def test_a_saved_seed(server, fields, texts):
    choices = server.complete(PROMPT, max_tokens=16, **fields)["choices"]
    assert [choice["text"] for choice in choices] == texts
