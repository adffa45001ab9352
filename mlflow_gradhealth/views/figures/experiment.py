"""The figure of an experiment."""

from collections.abc import Sequence

from ...analytics.verdict import Verdict
from .sheet import STATUS_COLOURS, Figure, Sheet, empty, numbers, scale, short, text

_SYMBOLS = {"healthy": "circle", "unknown": "circle-open", "warning": "diamond", "critical": "x"}


def outcomes(verdicts: Sequence[Verdict], addresses: Sequence[str]) -> Figure:
    """Peak learning rate against final loss, coloured by health. A click on a point leads to its address."""
    runs = [(v, address) for v, address in zip(verdicts, addresses, strict=True) if v.peak_lr is not None]
    if not runs:
        return empty("No run has a learning rate on record yet.")
    sheet = Sheet(height=230)
    panel = sheet.panel()
    rates = [verdict.peak_lr for verdict, _ in runs]
    losses = [verdict.final_loss for verdict, _ in runs if verdict.final_loss is not None]
    panel.x |= (scale(rates) if all(rates) else {"tickformat": ".3~g"}) | {"title": {"text": "Peak learning rate"}}
    panel.y |= scale(losses) | {"title": {"text": "Final training loss"}}
    for status, symbol in _SYMBOLS.items():
        marker = {"color": STATUS_COLOURS[status], "symbol": symbol, "size": 11, "opacity": 0.85}
        groups: dict[str, list[tuple[Verdict, str]]] = {}
        for verdict, address in runs:
            if verdict.status == status:
                loss = verdict.final_loss
                place = "NaN or not seen" if loss is None else "0" if not loss and panel.y["type"] == "log" else "%{y}"
                groups.setdefault(place, []).append((verdict, address))
        for place, group in groups.items():
            x = numbers([verdict.peak_lr for verdict, _ in group])
            points = {
                "marker": marker,
                "text": [_name(verdict) for verdict, _ in group],
                "customdata": [address for _, address in group],
                "hovertemplate": f"%{{text}}<br>rate %{{x}}, loss {place}<extra></extra>",
            }
            if place == "%{y}":
                y = numbers([verdict.final_loss for verdict, _ in group])
                panel.add("scatter", status, x=x, y=y, mode="markers", **points)
            else:
                panel.pinned(status, x, 0 if place == "0" else 1, **points)
    if len(losses) < len(runs):
        corner = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "xanchor": "right", "yanchor": "middle"}
        sheet.layout["annotations"].append(corner | {"text": "NaN", "showarrow": False})
    sheet.layout["margin"]["t"], sheet.layout["legend"]["y"] = 36, 1.03
    return sheet.figure()


def _name(verdict: Verdict) -> str:
    name = text(short(verdict.run["run_name"] or verdict.run["run_id"]))
    return f"{name}: {text(verdict.first['rule'])}" if verdict.first else name
