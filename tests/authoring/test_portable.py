import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import course
from course.authoring import Wrong, must_work_in_a_job


@pytest.fixture
def cells(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell(ipython_dir=str(Path.cwd()))

    def run(*sources):
        for source in sources:
            shell.run_cell(source, store_history=False).raise_error()
        return shell.user_ns

    return run


def test_an_answer_takes_what_it_uses_from_other_cells_and_nothing_else(cells):
    names = cells(
        "import math, functools, concurrent.futures\nimport os.path as p",
        "from pathlib import Path\nfrom math import floor as down",
        "SCALE = {'a': (2, 0.5)}\nHOME = Path('a b')\n%env A=1\nraise_if_copied = object()",
        "class Half:\n    def of(self, x):\n        return x * SCALE['a'][1]",
        "@functools.cache\ndef even(n):\n    return n == 0 or odd(n - 1)\n\nodd = lambda n: n != 0 and even(n - 1)",
        "def mine(x, up=math.ceil):\n    concurrent.futures.Future, open, exit\n"
        "    return [up(Half().of(x)), down(1.5), even(x), p.basename(HOME), Path('c').name]\n"
        "print(mine(3))\nanswer = mine",
    )
    Path("parts.py").write_text(text := course.source(answer=names["answer"]))
    shown = subprocess.check_output([sys.executable, "-c", "from parts import answer; print(answer(3))"], text=True)
    assert shown == "[2, 1, False, 'a b', 'c']\n"
    assert "raise_if_copied" not in text


def test_a_variable_that_cannot_be_copied_is_named_by_the_check(cells):
    names = cells("import random\nstate = random.Random(0)", "def draw():\n    return state.random()")
    with pytest.raises(Wrong, match="`draw` uses the notebook's variable `state`"):
        must_work_in_a_job(names["draw"])
