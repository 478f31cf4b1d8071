"""Moving a module's long subroutines to modules of their own, which are compiled only once.

The kernels of one graph mostly multiply and transpose matrices of the same few shapes. Those
functions are half of their code.
"""

import hashlib
import re

_SHORTEST = 100  # lines. A shorter function compiles about as quickly as a module is set up.
# As `FunctionBody.shared` defines them.
_SUBROUTINE = re.compile(r"^define internal void (@\w+)\((ptr %p0[^)]*)\)(.*?^})", re.M | re.S)
_GLOBAL = re.compile(r"@[\w.]+")


def split_module(text: str) -> tuple[str, dict[str, str]]:
    """Return the module with declarations in place of its long subroutines, and a module for each.

    Those are listed by name. It is a hash of the code, so equal subroutines give equal modules.
    """
    intrinsics = {x[1]: x[0] for x in re.finditer(r"^declare [^@]*(@llvm[\w.]+).*", text, re.M)}
    attributes = re.findall(r"^attributes .*", text, re.M)
    names: dict[str, str] = {}
    modules = {}

    def moved(match: re.Match[str]) -> str:
        old, parameters, body = match.groups()
        used = dict.fromkeys(_GLOBAL.findall(body))
        if body.count("\n") < _SHORTEST or used.keys() - intrinsics.keys():
            return match[0]
        names[old] = "@plait_" + hashlib.sha256((parameters + body).encode()).hexdigest()[:24]
        header = f"void {names[old]}({parameters})"
        lines = [*map(intrinsics.__getitem__, used), f"define {header}{body}", *attributes]
        modules[names[old][1:]] = "\n".join(lines)
        # The loader reserves room for a call through the GOT, but aborts on one through a PLT.
        return f"declare {header} nonlazybind"

    text = _SUBROUTINE.sub(moved, text)
    return _GLOBAL.sub(
        lambda match: names.get(match[0], match[0]), text
    ) if names else text, modules
