"""The public names of poolalgo.torch, written out as a promise."""

import inspect
import pickle

import poolalgo as pa
import poolalgo.torch as pt
from tests.support import ROOT
from tests.test_api import MEMBERS, members_of, signature_of

PAGE = (ROOT / "docs" / "api.md").read_text()
VECTOR = "__getitem__(column); __iter__(); capacity; count; data; dtype; padded(fill); trim(); wrap(data, count)"


def without_stream(signature):
    return signature.replace(", stream=None", "")


def test_it_has_each_algorithm_with_its_signature():
    rows = PAGE.partition("\n## Algorithms\n")[2].partition("\n## ")[0].splitlines()
    promised = [without_stream(row.split("`")[1]) for row in rows if row.startswith("| `") and "for_range" not in row]
    functions = [name for name in pt.__all__ if name.islower()]
    assert sorted(name + signature_of(getattr(pt, name)) for name in functions) == sorted(promised)
    assert pickle.loads(pickle.dumps(pt.sort)) is pt.sort and pt.sort.__doc__ == pa.sort.__doc__


def test_its_classes():
    assert members_of(pt.Vector) == VECTOR and members_of(pt.Random) == without_stream(MEMBERS[pa.Random])
    assert signature_of(pt.Random) == "(seed, *, device=None)" and "`Random(seed, *, device=None)`" in PAGE
    assert [member for member in VECTOR.split("; ")[2:] if f"`Vector.{member}`" not in PAGE] == []


def test_nothing_else_is_public():
    public = [name for name, item in vars(pt).items() if name[0] != "_" and not inspect.ismodule(item)]
    assert sorted(public) == sorted(pt.__all__) and {*filter(str.istitle, public)} == {"Random", "Vector"}
