"""What `make run` decides before it installs anything."""

import pytest

from scripts.install import unsupported, uv_variables


@pytest.mark.parametrize(
    ("system", "machine", "version", "python", "advice"),
    [
        ("Linux", "x86_64", "2.36", (3, 15), "PYTHON=python3.14"),
        ("Linux", "x86_64", "2.36", (3, 10), "PYTHON=python3.14"),
        ("Darwin", "x86_64", "15.1", (3, 12), "cpu.Dockerfile"),
        ("Darwin", "arm64", "13.6", (3, 12), "macOS 14"),
        ("Linux", "x86_64", "", (3, 12), "glibc"),
        ("Windows", "AMD64", "", (3, 12), "WSL"),
    ],
)
def test_a_platform_without_torch_gets_one_line_of_advice(system, machine, version, python, advice):
    (line,) = unsupported(system, machine, version, python).splitlines()
    assert advice in line


@pytest.mark.parametrize("python", [(3, 11), (3, 14)])
@pytest.mark.parametrize("host", [("Linux", "aarch64", "2.28"), ("Darwin", "arm64", "26.0.1")])
def test_supported_platforms(host, python):
    assert unsupported(*host, python) is None


def test_pips_mirror_is_uvs_and_its_variables_beat_its_files():
    listed = """\
:env:.index-url='http://from-variable/simple'
global.index-url='http://from-file/simple'
global.find-links='\\n/a\\n/b'
global.timeout='60'
"""
    found = uv_variables(listed)
    assert found["UV_DEFAULT_INDEX"] == "http://from-variable/simple"
    assert found["UV_FIND_LINKS"] == "/a,/b"
