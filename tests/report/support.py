from xml.etree import ElementTree

import circleopt
from circleopt import nodes as op
from circleopt.nodes import i32
from circleopt.report.html import History, render
from tests.support import model, tensor

HOSTILE = "</title></svg><img src=x id=injected>\"'&amp;\x1b\udc80"


def page_of(module, title="model", **options):
    history = History(module)
    return render(history, circleopt.optimize(module, listeners=[history], **options), title)


def parsed(page):
    """The page's body, which is well-formed enough for an XML parser."""
    return ElementTree.fromstring(page[page.index("<body>") : page.index("</html>")])


def hostile_model():
    x = tensor(2, 3, name=HOSTILE)
    turned = op.Transpose(x, i32([1, 0]), name=f"{HOSTILE}t")
    custom = op.Custom([turned], custom_code=HOSTILE)
    return model(x, op.Out(custom, 0, name=f"{HOSTILE}y", type=x.type))
