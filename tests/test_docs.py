"""The manual's code samples run, and its API reference is whole."""

import re
from pathlib import Path

import pytest
import torch

import robgrad_fast as rf

ROOT = Path(__file__).parents[1]
# A fragment that cannot run alone is marked `py`.
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.name: page.read_text("utf-8") for page in sorted(ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if SAMPLE.search(text)])
def test_a_pages_samples_run_in_order(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for sample in SAMPLE.finditer(PAGES[name]):
        # Padded, so that a traceback gives the page's own line number.
        source = "\n" * PAGES[name].count("\n", 0, sample.start(1)) + sample[1]
        exec(compile(source, ROOT / "docs" / name, "exec"), namespace)


def test_the_readmes_change_trains_a_model():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.heads = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

        def forward(self, x):
            return self.heads(self.trunk(x)).unbind(1)

    torch.manual_seed(0)
    model, x = Model(), torch.randn(32, 4)
    namespace = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.2),
        "loss_fn": torch.nn.functional.mse_loss,
        "loader": [(x, (x[:, 0], x[:, 1]))] * 100,
    }
    diff = (ROOT / "README.md").read_text("utf-8").split("```diff\n")[1].split("```")[0]
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != "-"), namespace)
    assert namespace["weights"].shape == (2,)
    assert max(namespace["losses"]) < 1e-3


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: robgrad_fast\.(\w+)", PAGES["api.md"], re.MULTILINE)
    assert set(listed) - {"integrations"} == set(rf.__all__)
