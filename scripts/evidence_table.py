"""Print docs/evidence.md: every claim on every device that docs/records/ has a record from."""

import sys

from ampteach import cases
from ampteach.cases.declaration import Claim
from ampteach.cases.verification import records

HEAD = """\
# Evidence by device

`make evidence` writes this page from the [records](verify.md#the-record) in `docs/records/`.
A cell gives the verdict, the number of seeds on which the claim held, and the median figure.
To add your device, see [comparing two records](verify.md#comparing-two-records).

The EPYC's figures at the small size, and for `init_scale` at full size, are those of the current
code. The H100's, the Xeon's and the other full-size ones were recorded with the code of commit
1855f6b. So later claims are "not run" there, and the emulation then added a convolution's bias
before rounding. The H100's two ranks shared one card, and used the course's own synchronised
BatchNorm, not
[`nn.SyncBatchNorm`](ranks.md).
"""


def cell(entry: records.Entry | None, claim: Claim) -> str:
    if entry is None or not entry.is_about(claim):
        return "not run"
    verdict = "holds" if entry.status == "pass" else "**fails**"
    return f"{verdict}: {entry.summary()}" + (f" ({entry.set_up})" if entry.set_up else "")


def page() -> str:
    devices: dict[str, dict[records.Key, records.Entry]] = {}
    for record in records.read_bundled():
        devices.setdefault(record.device, {}).update(record.claims)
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
