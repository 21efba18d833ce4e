"""The imports that readers have been shown keep working, wherever their modules now lie."""

import pytest

RELEASED = """
from firewing.base.settings import project_root, settings
from firewing.base.sizes import format_size, parse_size
from firewing.checkpoint.census import take_census
from firewing.checkpoint.sources import locate
from firewing.checkpoint.verification import lock_folder
from firewing.loading import packer
from firewing.loading.target import target_catalog
from firewing.ops.backend import forms, tuned, using
from firewing.research.ablations import direct_read_rate
from firewing.research.charts import chart_of, medians, picture, table
from firewing.research.diaries import question
from firewing.research.draft_experiments import draft_speed, draft_work, speedups, time_formats
from firewing.research.evaluation.comparisons import compare_runs
from firewing.research.evaluation.prompts import Question, read_questions
from firewing.research.evaluation.running import run_prompts, shipped_prompts
from firewing.research.evidence import evidence_folder, new_evidence, read_evidence, read_index, recorded, save_evidence
from firewing.research.frontier import measured_frontier, predicted_frontier, target_speeds
from firewing.research.plan import make_plan
from firewing.research.proposals import record_proposals
from firewing.research.provenance import describe_model
from firewing.research.rates import machine_profile
from firewing.research.runs import run_fresh
from firewing.research.scores import read_scores
from firewing.research.walks import split_walks
"""


@pytest.mark.parametrize("line", RELEASED.strip().splitlines(), ids=lambda line: line.split()[1])
def test_released_import(line):
    exec(line, names := {})
    assert set(line.partition(" import ")[2].split(", ")) <= set(names)
