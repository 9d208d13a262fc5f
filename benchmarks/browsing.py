"""How heavy each lesson of the site is, and how long its controls take to answer."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch
from timing import against

BUILDER = Path(__file__).parent.parent / "scripts/build_site.py"
# Seconds from each stop of each control until the frame with its answer has been painted.
SWEEP = """async () => {
    const times = [];
    for (const chooser of document.querySelectorAll('.widget .control [name]')) {
        chooser.scrollIntoView();
        const slider = chooser.type === 'range';
        for (let stop = 0; stop <= (slider ? +chooser.max : chooser.length - 1); stop++) {
            const began = performance.now();
            chooser[slider ? 'value' : 'selectedIndex'] = stop;
            chooser.dispatchEvent(new Event('input'));
            await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
            times.push((performance.now() - began) / 1000);
        }
    }
    return times;
}"""


def site(device: torch.device) -> None:
    from playwright.sync_api import sync_playwright

    print("\nThe site in Chromium: MB with all that a lesson loads, and seconds to answer a move")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        subprocess.run([sys.executable, BUILDER, folder], check=True, capture_output=True)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        loaded: set[str] = set()
        page.on("request", lambda request: loaded.add(request.url))
        for lesson in sorted(Path(folder).glob("notebooks/[0-9]*.html")):
            loaded.clear()
            page.goto(lesson.as_uri())
            files = (url2pathname(urlparse(url).path) for url in loaded if url.startswith("file"))
            size = sum(Path(file).stat().st_size for file in files) / 1e6
            times = page.evaluate(SWEEP)
            moves = f"; {against(times, ' s', 0.1)}; slowest {max(times):.2f}" if times else ""
            print(f"  {lesson.stem}: {size:.2f} MB, target 1{moves}")
