"""Public packing problems, where a checkout has them beside it."""

import csv
import itertools

import pytest
from harness import ROOT, execute

PROBLEMS = sorted((ROOT.parent / "shared" / "data" / "packing").glob("?.1048576.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda path: path.name[0])
def test_a_hard_problem_packs_without_overlap_within_a_tenth_of_its_capacity(problem):
    output = execute(ROOT / "target" / "release" / "examples" / "pack", problem).stdout
    blocks = [{key: int(value) for key, value in row.items()} for row in csv.DictReader(output.splitlines())]
    assert [",".join(line.split(",")[:4]) for line in output.splitlines()] == problem.read_text().splitlines()
    for a, b in itertools.combinations(blocks, 2):
        together = a["lower"] < b["upper"] and b["lower"] < a["upper"]
        assert not together or a["offset"] + a["size"] <= b["offset"] or b["offset"] + b["size"] <= a["offset"]
    assert max(block["offset"] + block["size"] for block in blocks) <= 1.10 * 1048576
