"""Format the output of `bayesctr inspect`."""

from typing import Any

from bayesctr.formatting.terminal import Column, format_table, to_printable

_NOTE_BY_PRESET = {
    "best": "These effects are those of the SFM, which is one model in the ensemble.",
    "ffm": "These effects cover only the linear weights, not the field-aware interactions.",
}
_EFFECT_COLUMNS = [Column("Effect", "right", min_width=7), Column("90% interval", min_width=14)]
_LEVEL_COLUMNS = [Column("Levels", "right", min_width=10), Column("Pruned", "right", min_width=10)]


def format_importance_table(importance: dict[str, Any]) -> str:
    """Format the effects of fields and field pairs, the level counts and the tuned settings.

    An effect is the standard deviation, over the training rows, of a field's or a pair's
    contribution to the logit. A level is one value of a field, with its own parameters.

    Args:
        importance: Result of `bayesctr.workflows.inspection.summarize_importance`.
    """
    field_rows = [
        [
            to_printable(field["name"]),
            *_format_effect_cells(field),
            f"{field['levels']:,}",
            f"{field['pruned_levels']:,}",
            field["kind"],
        ]
        for field in importance["fields"]
    ]
    pair_rows = [
        [to_printable(" × ".join(pair["names"])), *_format_effect_cells(pair)]
        for pair in importance["pairs"]
    ]
    # The two tables share the width of their first column, so that their columns align.
    names = ["Field", *(row[0] for row in field_rows + pair_rows)]
    name_width = max(map(len, names))

    lines = ["An effect is the standard deviation of a term of the logit over the training rows."]
    if note := _NOTE_BY_PRESET.get(importance["preset"]):
        lines.append(note)
    field_columns = [
        Column("Field", min_width=name_width),
        *_EFFECT_COLUMNS,
        *_LEVEL_COLUMNS,
        Column("Kind"),
    ]
    lines += ["", format_table(field_columns, field_rows)]
    if pair_rows:
        pair_columns = [Column("Pair", min_width=name_width), *_EFFECT_COLUMNS]
        lines += ["", format_table(pair_columns, pair_rows)]
    lines += [
        "",
        f"{importance['levels']:,} levels are retained, "
        f"and {importance['pruned_levels']:,} are pruned.",
    ]
    lines += [f"Training chose {to_printable(choice)}." for choice in importance["choices"]]
    return "\n".join(lines)


def _format_effect_cells(item: dict[str, Any]) -> list[str]:
    """Return the effect and interval cells for an item of the `fields` or the `pairs` list."""
    interval = "none" if item["low"] is None else f"{item['low']:.3f} to {item['high']:.3f}"
    return [f"{item['effect']:.3f}", interval]
