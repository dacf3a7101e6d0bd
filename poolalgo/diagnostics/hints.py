"""For a line of Python that waited, the poolalgo call that would not. A guess from the line's text."""

import linecache
import re
import sys
from types import FrameType

_SELECT = "pa.select(x, mask) keeps the length on the GPU"
_INDEXED = r"[\w)\]]\["
_INSIDE = r"([^\[\]]|\[[^\[\]]*\])*"  # What may stand between brackets, one more pair of them included.
_MASK = rf"{_INDEXED}{_INSIDE}([<>~&|]|[=!]=|mask|is(nan|inf|finite)){_INSIDE}\]"
_STORE = r"\s*[-+*/]?=(?!=)"
_BY_TEXT = {
    _MASK + _STORE: "pa.transform(lambda x, mask: np.where(mask, new, x), x, mask, out=x)",
    rf"{_MASK}(?!{_STORE})|\b(compress|extract|masked_select)\(": _SELECT,
    r"\b(nonzero|flatnonzero|argwhere)\(|\bwhere\([^,]*\)\s*(\[|$)": "pa.nonzero(mask)",
    r"\bunique\(": "pa.unique(x)",
    r"\bunique_consecutive\(": "pa.run_length_encode(x)",
    r"\bisin\(": "pa.isin(x, test)",
    r"\bmultinomial\(": "pa.sample(weights, random, n)",
    r"\bbincount\(": "pa.bincount(x, length)",
    r"\bhistogram\(": "pa.histogram(x, bins, range)",
    r"\brepeat(_interleave)?\(": "pa.expand(counts, capacity), then pa.gather",
    r"\b(argpartition|partition|topk)\(": "pa.top_k(x, k)",
    r"\b(arg|lex)sort\(": "pa.argsort(x)",
    r"\bsort\(": "pa.sort(x)",
    r"\.trim\(": "pass the Vector itself: every algorithm takes one",
    r"^\s*while\b": "pa.capture(step).replay(times, while_nonzero=flag) tests on the GPU",
    r"\.(get|item|tolist|cpu)\(|\b(asnumpy|to_host|float|int|bool|print)\(|^\s*(el)?if\b": (
        "pa.fetch(x) queues the copy: read its Future later"
    ),
    r"\.result\(": "read the Future later, once it is done(), or await it",
    r"[sS]ynchronize\(": "stream.wait(other) orders work on the GPU, and stream.done() only asks",
}


def needs_gradients(frame: FrameType) -> bool:
    """Whether the frame's line names a tensor that autograd follows, or a module that makes such."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "nn") or torch is None:
        return False
    names = re.findall(r"(?<![.\w])\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0))
    for x in (frame.f_locals.get(name, frame.f_globals.get(name)) for name in names):
        tensors = x.parameters() if isinstance(x, torch.nn.Module) else [x] if isinstance(x, torch.Tensor) else []
        if any(tensor.requires_grad for tensor in tensors):
            return torch.is_grad_enabled()
    return False


def hints(source: str, calls: list[str], with_gradients: bool = False) -> list[str]:
    """`calls` are the waits that an audit found on the line. Our algorithms would cut `with_gradients` ones off."""
    source = source.partition("  #")[0][:300]
    found = [hint for pattern, hint in _BY_TEXT.items() if re.search(pattern, source)]
    if any("staging full" in call for call in calls):
        found.append("configure a larger staging=")
    elif any("upload" in call for call in calls):
        found.append("pa.asarray(x) uploads through pinned memory")
    if not found and re.search(rf"{_INDEXED}[a-zA-Z_][\w.]*\]", source):  # Of all indices only a mask waits.
        found.append(_SELECT)
    return [hint for hint in found if not (with_gradients and re.match(r"pa\.(?!fetch|asarray)", hint))]
