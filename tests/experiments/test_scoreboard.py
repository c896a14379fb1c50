import math

import pandas as pd
import pytest
import torch

from experiments import scoreboard
from experiments.scoreboard import data, equations, report, training


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    data.write_stand_in(folder := tmp_path_factory.mktemp("data"))
    return data.read(folder, 200)


@pytest.mark.parametrize("name", scoreboard.ENTRIES)
def test_every_problem_trains_and_is_scored(sets, name):
    entry = scoreboard.ENTRIES[name]
    problem = entry.problem(sets)
    before = [param.clone() for param in problem.parameters()]
    assert training.train(problem, "Auto, all", entry.optimizer, 1e-3, 2) > 0
    assert not all(map(torch.equal, before, problem.parameters()))
    row = training.evaluate(problem)
    assert 0 < row["test_error"] <= row["test_worst"] * (1 + 1e-12) < math.inf
    assert row["test_error"] != row["validation_error"]


@pytest.mark.parametrize("kind", [equations.Poisson, equations.Helmholtz, equations.Burgers])
def test_the_known_solution_satisfies_its_equation(kind):
    problem = kind(None)
    points = problem.points(200).double().requires_grad_()
    assert problem.residual(problem.solution(points), points).abs().median() < 1e-5
    *starts, ends = problem.sides()
    assert problem.solution(ends).abs().max() < 1e-5
    for start in starts:
        torch.testing.assert_close(problem.solution(start), -torch.sin(math.pi * start[:, 0]))


def test_the_table_has_ratios_costs_and_marks():
    errors = {training.PLAIN: [2, 8], "wins": [1, 1], "ties": [4, 9], "fails": [9, math.inf]}
    runs = pd.DataFrame(
        {"method": method, "test_error": error, "test_worst": 1.0}
        for method, seeds in errors.items()
        for error in seeds
    ).assign(problem="p", rate=0.01, held_out=True, shared_unit=False)
    times = pd.DataFrame({"problem": "p", "method": list(errors), "step_ms": [2, 3, 2, 8]})
    runs = pd.concat([runs, runs.assign(problem="q", shared_unit=True)])
    times = pd.concat([times, times.assign(problem="q", step_ms=[1, 6, 1, 4])])
    assert report.by_problem(runs, times, "test_error")["p *"].tolist() == [
        *("0.01", "4 (2.0 ms)", "0.25↓ (1.5×)", "1.50 (1.0×)", "diverged↑ (4.0×)")
    ]
    assert report.by_problem(runs, times, "test_worst").columns.tolist() == ["q *"]
    summary = report.summary(runs, times)
    assert summary.index.tolist() == ["wins", training.PLAIN, "ties", "fails"]
    assert summary.loc["wins"].tolist() == [
        *("3.0×", "0.25", "2, 0", "1.0 (1.0)", "1.00", "0, 0", "2.5 (2.5)")
    ]


def test_the_rate_is_the_plain_means_best_on_the_validation_set(command, monkeypatch):
    def train(problem, method, optimizer, rate, count):
        problem.rate = rate
        return 1e-3

    def evaluate(problem):
        test = dict.fromkeys(["test_error", "test_worst"], problem.rate)
        return test | {"validation_error": 1 / problem.rate}

    monkeypatch.setattr(scoreboard, "ENTRIES", {"Adult": scoreboard.ENTRIES["Adult"]})
    monkeypatch.setattr(scoreboard, "train", train)
    monkeypatch.setattr(scoreboard, "evaluate", evaluate)
    rows = command("scoreboard", "--quick").query("purpose == 'score' and method != 'plain mean'")
    assert rows.rate.tolist() == [3e-3] * len(training.METHODS)


def test_the_quick_run_scores_and_times_every_method(command, monkeypatch, capsys):
    entries = {name: scoreboard.ENTRIES[name] for name in ("Poisson", "Adult")}
    monkeypatch.setattr(scoreboard, "ENTRIES", entries)
    rows = command("scoreboard", "--quick")
    counts = rows.groupby(["problem", "purpose"]).method.nunique()
    assert counts.tolist() == [len(training.METHODS) + 1] * 4
    assert capsys.readouterr().out.count("Adult *") == 2


def test_a_missing_subfolder_is_named(refusal, tmp_path):
    (tmp_path / "mnist").mkdir()
    assert "no subfolder fashion, adult, qm9" in refusal("scoreboard", "--data", tmp_path)
