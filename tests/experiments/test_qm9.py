import math

import pandas as pd
import pytest
import torch

from experiments import molecules, qm9


@pytest.fixture
def folder(tmp_path):
    molecules.write_stand_in(tmp_path)
    return tmp_path


def test_energies_become_atomisation_energies_in_mev(tmp_path):
    header = ",".join(["Elements", "XYZ_Ang", *molecules.COLUMNS.values()])
    atoms = "\"['C','H','H','H','H']\",\"[[0.,0,0],[1,0,0],[0,1,0],[0,0,1],[-1,0,0]]\""
    methane = (
        "0.,13.21,-0.3877,0.1171,35.3641,0.044749,-40.47893,-40.476062,-40.475117,-40.498597,6.469"
    )
    for name in molecules.FILES:
        (tmp_path / name).write_text(f"{header}\n{atoms},{methane}\n")
    expected = [0, 13.21, -10550, 3186.5, 35.364, 1217.7, -17172, -17287, -17390, -16152, 6.469]
    assert molecules.read(tmp_path, 1, 1)[0].targets[0].tolist() == pytest.approx(
        expected, rel=1e-4
    )


def test_the_sets_are_disjoint_and_the_same_for_every_seed(folder):
    first = molecules.read(folder, 200, 50)
    assert [len(part.atoms) for part in first] == [200, 50, 50]
    assert len({atoms.numpy().tobytes() for part in first for atoms in part.atoms}) == 300
    torch.manual_seed(1)
    torch.testing.assert_close(molecules.read(folder, 10, 50)[1:], first[1:])


def test_a_prediction_ignores_pose_atom_order_and_the_rest_of_the_batch():
    elements, positions = torch.eye(5)[[1, 0, 0, 3]], torch.randn(4, 3)
    moved = positions @ torch.linalg.qr(torch.randn(3, 3)).Q + 1
    poses = (elements, positions), (elements.flip(0), moved.flip(0)), (elements, 2 * positions)
    batch, model = [molecules.describe(*pose) for pose in poses], qm9.AtomNetwork()
    original, same, stretched = model(batch)
    torch.testing.assert_close([same, model(batch[:1])[0]], [original, original])
    assert (stretched - original).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("HOMO_au", None, "qm9_part2.csv has an empty or infinite value in molecule 8"),
        ("HOMO_au", math.inf, "qm9_part2.csv has an empty or infinite value in molecule 8"),
        ("HOMO_au", "0,5", "qm9_part2.csv: could not convert"),
        ("Elements", "['C','S','H','H','H','H']", "'S' is not"),
        ("Elements", "['C']", "the molecule ['C']"),
        ("XYZ_Ang", "[[0,0", "at [[0,0"),
    ],
)
def test_a_bad_molecule_is_named(refusal, folder, column, value, message):
    table = pd.read_csv(folder / "qm9_part2.csv", dtype=object)
    table.loc[7, column] = value
    table.to_csv(folder / "qm9_part2.csv", index=False)
    assert message in refusal("qm9", "--quick", "--data", folder)


def test_too_few_molecules_are_refused(refusal, folder):
    assert "300 molecules, but the three sets need 30000" in refusal("qm9", "--data", folder)


def test_the_scores_compare_mean_errors_with_single_task():
    runs = [
        (qm9.SINGLE, 0, 2),
        (qm9.SINGLE, 1, 2),
        ("b", 0, 2),
        ("b", 1, 4),
        ("a", 0, 1),
        ("a", 1, None),
        (qm9.MATRIX_FREE, 0, 1),
    ]
    rows = pd.DataFrame(runs, columns=["method", "seed", "test_mae"])
    rows = rows.merge(pd.DataFrame({"target": molecules.TARGETS}), "cross")
    scores = qm9.summarise(rows.assign(test_loss=1.0, step_ms=1.0))[1]
    assert scores.loc[["b", "a"], ["MR", "delta M%"]].values.tolist() == [[1, 50], [2, math.inf]]


def test_the_quick_run_takes_the_best_setting(command):
    rows = command("qm9", "--quick")
    single = rows[rows.method == qm9.SINGLE].set_index("target")
    assert single.weight.to_dict() == dict.fromkeys(molecules.TARGETS, 1)
    grid = rows[rows.method == "RobGrad"].set_index(["alpha", "beta", "target"]).validation_mae
    best = (
        grid.div(single.validation_mae, level="target").groupby(["alpha", "beta"]).mean().idxmin()
    )
    exact, free = (
        grid.sort_index().loc[best],
        rows[rows.method == qm9.MATRIX_FREE].set_index("target"),
    )
    assert set(zip(free.alpha, free.beta, strict=True)) == {best}
    assert free.validation_mae.to_dict() == pytest.approx(exact.to_dict(), rel=1e-2)
    assert rows.method.nunique() == 11


def test_the_test_set_sways_no_choice(command, monkeypatch, capsys):
    """The validation set favours the largest alpha and beta, and the test set the smallest."""
    scales = []

    def robgrad(alpha=0.1, beta=1.0, loss_scales=None):
        scales.append(loss_scales)
        return alpha * beta

    def train(data, count, method, matrix_free=False):
        size = method if isinstance(method, float) else 2.0
        errors = {"validation_mae": 1 / size, "test_mae": size, "validation_loss": 3.0}
        rest = {"test_loss": 5.0, "step_ms": 1.0, "weight": 1.0}
        return ({"target": target} | errors | rest for target in molecules.TARGETS)

    monkeypatch.setattr(qm9.rf, "RobGrad", robgrad)
    monkeypatch.setattr(qm9, "train", train)
    command("qm9", "--quick")
    printed = capsys.readouterr().out
    assert "RobGrad, chosen on the validation set: alpha = 100, beta = 100" in printed
    assert "scaled, chosen on the validation set: alpha = 1, beta = 100" in printed
    assert scales[-1] == [3.0] * 11
