"""Print docs/evidence.md: every claim on every device that docs/records/ has a record from."""

import math
import sys
from pathlib import Path

from ampteach import cases
from ampteach.cases import records
from ampteach.cases.declaration import Claim

RECORDS = Path(__file__).parent.parent / "docs/records"
HEAD = """\
# Evidence by device

`make evidence` writes this page from the [records](verify.md#the-record) in `docs/records/`.
A cell gives the verdict, the number of seeds on which the claim held, and the median figure.
To add your device, see [comparing two records](verify.md#comparing-two-records).
"""


def cell(entry: records.Entry | None, claim: Claim) -> str:
    bounds = tuple(x if math.isfinite(x) else None for x in (claim.low, claim.high))
    if entry is None or (entry.text, entry.bounds) != (claim.text, bounds):  # or of an older claim
        return "not run"
    verdict = "holds" if entry.status == "pass" else "**fails**"
    return f"{verdict}: {entry.summary()}" + (f" ({entry.set_up})" if entry.set_up else "")


def page() -> str:
    found = [records.read(path) for path in sorted(RECORDS.glob("*.json"))]
    devices: dict[str, dict[records.Key, records.Entry]] = {}
    for record in found:
        devices.setdefault(record.device, {}).update(record.claims)
    if not any(record.is_gpu for record in found):
        devices["any GPU"] = {}
    rows = [["Case", "Claim", "Figure", *devices], ["---"] * (3 + len(devices))]
    for size, names in cases.SIZES.items():
        for name in names:
            label = f"`{name}`" if size == "small" else f"`{name}`, {size} size"
            for claim in cases.find(name, size).claims:
                cells = [cell(ran.get((size, name, claim.name)), claim) for ran in devices.values()]
                rows.append([label, claim.text, claim.figure, *cells])
    return "\n".join([HEAD, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
