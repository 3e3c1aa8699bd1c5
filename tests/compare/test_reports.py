import json
import random

import pytest

from zerostream.compare import report
from zerostream.compare.tables import markdown
from zerostream.core.errors import RequestError

pytest.importorskip("pydantic")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_loads_whole_however_an_editor_saved_it(comparison, path, encoding):
    path.write_text(json.dumps(json.loads(comparison.dumps()), indent=2), encoding=encoding, newline="\r\n")
    assert report.load(path) == comparison


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[1]", "not a zerostream report"),
        (lambda text: text + " " * report.MAX_BYTES, "too large"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "from a newer zerostream"),
        (lambda text: text.replace('"comparison"', '"poem"'), "kind is missing or unknown"),
        (lambda text: text.replace('"device"', '"devise"'), "context.device: Field required"),
        (lambda text: text.replace('"low": 1.0', '"low": -1'), "arms.0.speedup: .* must be positive"),
        (lambda text: text.replace('"step_seconds": 0.08', '"step_seconds": NaN'), "finite number"),
    ],
)
def test_a_damaged_report_gets_a_clear_message(comparison, path, damage, message):
    path.write_text(damage(comparison.dumps()))
    with pytest.raises(RequestError, match=f"^saved.json .*{message}"):
        report.load(path)


def leaves(node):
    for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(value, dict | list) and key != "codebooks":
            yield from leaves(value)


def test_any_one_wrong_value_is_refused_or_shown_as_text(comparison, path):
    views = pytest.importorskip("zerostream.frontends.page.views")
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        content = json.loads(comparison.dumps())
        node, key = chance.choice(list(leaves(content)))
        node[key] = chance.choice([None, 0, -1, 1e300, 10**400, "", [], {}, "<script>\n| x |", "<script>", "\ud800"])
        path.write_text(json.dumps(content))
        try:
            loaded = report.load(path)
        except RequestError:
            outcomes.add("refused")
        else:
            outcomes.add("shown")
            assert "<script>" not in views.report_html(loaded, "") + markdown(loaded)
            assert (loaded.dumps() + markdown(loaded)).encode()
    assert outcomes == {"refused", "shown"}


def test_the_markdown_names_skips_and_random_weights(comparison):
    text = markdown(comparison)
    assert "- steady_graph was skipped: CUDA graphs need a GPU." in text
    assert "numerical agreement and not quality" in text
