import re
from pathlib import Path

import pytest

from docs.write_recipe_page import page

ROOT = Path(__file__).parents[1]


def test_the_recipe_page_is_current():
    assert (ROOT / "docs/recipe.md").read_text() == page(), "run `make docs`"


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
