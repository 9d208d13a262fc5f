"""A notice that shows while any cell runs, since a busy kernel hears nothing from its widgets."""

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

_NOTICE = '<b role="status">A cell is running. Until it ends, the figure shows no change.</b>'


def busy_notice(picture: widgets.DOMWidget) -> widgets.HTML:
    """It is empty between cells. During one it says that changes wait, and dims `picture`."""
    notice = widgets.HTML()
    picture.add_class(name := f"ampteach-{notice.model_id}")
    if (shell := get_ipython()) is not None:
        text = f"<style>.{name} img {{ opacity: .25 }}</style>{_NOTICE}"
        shell.events.register("pre_run_cell", lambda _: setattr(notice, "value", text))
        shell.events.register("post_run_cell", lambda _: setattr(notice, "value", ""))
    return notice
