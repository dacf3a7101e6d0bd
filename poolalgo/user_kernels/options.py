"""The user's NVRTC options: one spelling for each, and a refusal of those that give nothing to launch."""

import re
from typing import Any

from poolalgo.errors import ArgumentError, ArgumentTypeError

_LONG_NAMES = {
    "-D": "--define-macro",
    "-U": "--undefine-macro",
    "-I": "--include-path",
    "-G": "--device-debug",
    "-arch": "--gpu-architecture",
    "-dc": "--device-c",
    "-default-device": "--device-as-default-execution-space",
    "-dlto": "--dlink-time-opt",
    "-fdevice-syntax-only": "--fdevice-syntax-only",
    "-include": "--pre-include",
    "-lineinfo": "--generate-line-info",
    "-optix-ir": "--optix-ir",
    "-rdc": "--relocatable-device-code",
    "-std": "--std",
    "-Xptxas": "--ptxas-options",
}
_WITH_A_VALUE = {
    "--define-macro",
    "--gpu-architecture",
    "--include-path",
    "--pre-include",
    "--ptxas-options",
    "--std",
    "--undefine-macro",
}
_NAME_AND_VALUE = re.compile(r"^(-[DUI]|[^= ]*)[= ]*(.*)")
_REFUSED = {
    "--(device-c|dlink-time-opt|relocatable-device-code=true)": "gives code that still has to be linked: leave it out",
    "--(fdevice-syntax-only|optix-ir|gpu-architecture=(?!sm_).*)": "gives no cubin to launch: leave it out",
    r"--std=c\+\+(03|11|14)": "is too old for poolalgo's headers: use c++17 or later",
}


def checked(options: Any) -> tuple[str, ...]:
    """Those that poolalgo has to understand come back as "--long-name" or "--long-name=value", the rest as given."""
    if not isinstance(options, tuple | list):
        raise ArgumentTypeError(f"options is a {type(options).__name__}: pass a tuple of str, such as ('-DN=3',)")
    for option in options:
        if not isinstance(option, str):
            raise ArgumentTypeError(f"options has a {type(option).__name__}: each must be a str, such as '-DN=3'")
        if not option.strip() or not option.isprintable():
            raise ArgumentError(f"options has {option!r}, which is empty or holds a control character")
    found, rest = [], map(str.strip, options)
    for given in rest:
        ((name, value),) = _NAME_AND_VALUE.findall(given)
        name = _LONG_NAMES.get(name, name)
        if name in _WITH_A_VALUE and not (value := value or next(rest, "")):
            raise ArgumentError(f"the option {given!r} needs a value")
        option = f"{name}={value}" if value else name
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, option):
                raise ArgumentError(f"the option {given!r} {reason}")
        found.append(option)
    return tuple(found)
