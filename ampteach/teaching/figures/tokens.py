"""A figure of which token ids a tokenizer uses, for lesson 07."""

from torch import Tensor

from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture

_SPACINGS = {256: 2, 512: 4}  # of bf16 numbers, from each id on


@style.styled
def plot_tokens(broken: Tensor, fixed: Tensor, title: str) -> Picture:
    """For the token ids of two runs, how many different ones lie at or below each id."""
    figure = style.new_figure(title)
    axes = figure.subplots()
    totals = []
    for variant, label, tokens in (("broken", "as it is", broken), ("fixed", "patched", fixed)):
        ids = tokens.unique().tolist()
        totals.append(f"{label}: {len(ids):,} different ids")
        axes.step(ids, range(1, len(ids) + 1), where="post", **style.line(variant, totals[-1]))
    above = axes.get_xaxis_transform()
    for start, spacing in _SPACINGS.items():
        axes.axvline(start, ymax=0.7, color=style.BLACK, ls=":", lw=1)
        axes.text(
            start + 8, 0.03, f"from {start} on, bf16's\nspacing is {spacing}", transform=above
        )
    axes.set(xlabel="token id", ylabel="different ids in use, up to this id")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", reverse=True)
    return style.finish(figure, f"The count of ids in use, up to each id. {'; '.join(totals)}.")
