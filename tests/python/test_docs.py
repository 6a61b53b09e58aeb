"""Runs the manual's Python samples, and checks its links.

A page's samples run in order, in one namespace that starts with `torch`, `recoup`, a small `model`
and `train_step()`. A sample that cannot run has `<!-- not run: reason -->` on the line before it.
The `recoup` commands in shell samples are parsed, but not run.
"""

import dataclasses
import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

import recoup
from recoup import cli
from recoup.estimating import machines

ROOT = Path(__file__).parents[2]
PAGES = [
    *(ROOT / folder / "README.md" for folder in (".", "tests", "bench")),
    *sorted((ROOT / "docs").glob("*.md")),
]
NOT_RUN = re.compile(r"\s*<!-- not run: \S.* -->\s*")
WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def samples_of(page):
    """Each sample, compiled so that a traceback gives its line in the page, and whether it runs."""
    lines = page.read_text(encoding="utf-8").splitlines()
    for token in tokens_of(page):
        if token.type == "fence" and token.info.strip() == "python":
            fence = token.map[0]
            code = compile("\n" * (fence + 1) + token.content, str(page), "exec")
            yield code, not (fence and NOT_RUN.fullmatch(lines[fence - 1]))


def run_samples(page):
    torch.manual_seed(0)
    names = {"__name__": "sample", "torch": torch, "recoup": recoup, "model": Model()}

    def train_step():
        names["model"](torch.randn(2, 128, WIDTH)).square().mean().backward()
        names["model"].zero_grad()

    names["train_step"] = train_step
    try:
        for code, runs in samples_of(page):
            if runs:
                exec(code, names)
    finally:
        for value in names.values():
            if isinstance(value, nn.Module) and (handle := recoup.handle_of(value)):
                handle.remove()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    run_samples(page)


def test_a_broken_sample_fails_unless_it_is_marked(tmp_path):
    page, sample = tmp_path / "page.md", "```python\nrecoup.apply(model, budget=0.5)\n```\n"
    page.write_text(f"<!-- not run: it is wrong -->\n{sample}")
    run_samples(page)
    page.write_text(sample)
    with pytest.raises(ValueError, match="ambiguous"):
        run_samples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_are_understood(page):
    fences = [t for t in tokens_of(page) if t.type == "fence" and t.info.strip() in ("sh", "bash")]
    lines = "".join(fence.content for fence in fences).replace("\\\n", " ").splitlines()
    for line in [line for line in lines if line.startswith("recoup ")]:
        try:
            cli.build_parser().parse_args(shlex.split(line, comments=True)[1:])
        except SystemExit as stop:
            assert stop.code == 0, line


def test_every_public_name_is_on_the_interface_page():
    text = (ROOT / "docs" / "python-interface.md").read_text(encoding="utf-8")
    names = {*recoup.__all__, *recoup.compat.__all__, *recoup.fsdp.__all__, *vars(recoup.Handle)}
    for function in (recoup.apply, recoup.estimate):
        names.update(inspect.signature(function).parameters)
    for record in (recoup.Stats, recoup.BlockStats, recoup.Estimate):
        names.update(field.name for field in dataclasses.fields(record))
    public = {name for name in names if not name.startswith("_")}
    assert public - set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text)))) == set()


def test_table_of_gpus_gives_the_figures_that_are_used():
    text = (ROOT / "docs" / "estimating.md").read_text(encoding="utf-8")
    for name, machine in machines.GPUS.items():
        (row,) = re.findall(rf"^\| `{name}` \|(.*)", text, re.M)
        figures = [
            float(re.match(r" [\d.,]+", cell)[0].replace(",", "")) for cell in row.split("|")[:7]
        ]
        assert machines.from_data_sheet(machine.name, *figures) == machine


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    targets = [t.attrGet("href") or t.attrGet("src") for t in inline]
    for target in [target for target in targets if target and "://" not in target]:
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), target
