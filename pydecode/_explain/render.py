"""The tables of an explanation."""

from collections.abc import Sequence

from pydecode._display.tables import Cell, Table
from pydecode._display.wording import describe, percent, quoted, shortened
from pydecode._explain.candidates import Candidate, ExplainedRow
from pydecode._explain.trace import Stage

_STAGE_HEADINGS = ["stage", "tokens", "mass kept", "model's mass", "entropy"]
TOKEN_HEADINGS = ["token", "id", "rank", "before"]


def stage_table(explanation: ExplainedRow) -> Table:
    """List what each edit and stage kept."""
    rows = [_stage_cells(stage) for stage in explanation.stages]
    return Table(_STAGE_HEADINGS, align="<>>>>", rows=rows)


def token_table(explanation: ExplainedRow) -> Table:
    """List each token's probability before and after."""
    rows = []
    for token in explanation.tokens:
        if token.removed_by:
            outcome = Cell(f"removed by {token.removed_by}", style="removed")
        elif token.id == explanation.drawn:
            outcome = Cell("drawn", style="drawn")
        else:
            outcome = Cell("")
        rows.append([*token_cells(token), probability_cell(token.after), outcome])
    return Table([*TOKEN_HEADINGS, "after", "outcome"], align="<>>>><", rows=rows)


def compared_stage_table(explanations: Sequence[ExplainedRow], labels: Sequence[str]) -> Table:
    """List the model's own distribution once, and then every config's stages under its label."""
    rows = [[Cell(""), *_stage_cells(explanations[0].stages[0])]]
    for label, explanation in zip(labels, explanations, strict=True):
        model_stage, *stages = explanation.stages
        if not stages:  # a config that changes nothing still gets a line
            stages = [model_stage]
        rows.append([Cell(label), *_stage_cells(stages[0])])
        rows += [[Cell(""), *_stage_cells(stage)] for stage in stages[1:]]
    return Table(["config", *_STAGE_HEADINGS], align="<<>>>>", rows=rows)


def compared_token_table(
    explanations: Sequence[ExplainedRow], labels: Sequence[str], tokens: Sequence[Candidate]
) -> Table:
    """List the tokens, with a column of outcomes for each config."""
    rows = []
    for token in tokens:
        outcomes = [_outcome_cell(explanation, token.id) for explanation in explanations]
        rows.append([*token_cells(token), *outcomes])
    return Table([*TOKEN_HEADINGS, *labels], align="<>>>" + ">" * len(labels), rows=rows)


def notes(explanations: Sequence[ExplainedRow]) -> list[str]:
    """Say what the tables cannot."""
    for explanation in explanations:
        xtc_is_random = 0 < (explanation.config.xtc_probability or 0) < 1
        if xtc_is_random and explanation.drawn is None:
            return ["XTC acts by chance, so this view changes from call to call. A seed fixes it."]
    return []


def token_cells(token: Candidate) -> list[Cell]:
    """Return the cells under `TOKEN_HEADINGS`."""
    return [
        Cell(shortened(quoted(token.id, token.text), 40), style="code"),
        Cell(str(token.id)),
        Cell(f"{token.rank:,}"),
        probability_cell(token.before),
    ]


def probability_cell(probability: float) -> Cell:
    """Return a percentage with its bar."""
    return Cell(percent(probability), bar=probability)


def _stage_cells(stage: Stage) -> list[Cell]:
    return [
        Cell(describe(stage.name, stage.settings), style="code"),
        Cell(f"{stage.kept:,}"),
        Cell(percent(stage.mass)),
        Cell(percent(stage.model_mass)),
        Cell(f"{stage.entropy:.3f}"),
    ]


def _outcome_cell(explanation: ExplainedRow, token_id: int) -> Cell:
    token = explanation.token(token_id)
    if token.removed_by:
        return Cell(f"({token.removed_by})", style="removed")
    if token_id == explanation.drawn:
        return Cell(f"drawn {percent(token.after)}", bar=token.after, style="drawn")
    return probability_cell(token.after)
