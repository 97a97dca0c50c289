"""Which module imports which, read from the source."""

import ast
from collections import deque


def sources(root, *packages):
    """Each module's syntax tree, by its name."""
    paths = [path for package in packages for path in sorted((root / package).rglob("*.py"))]
    names = [".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    return {name: ast.parse(path.read_text()) for name, path in zip(names, paths, strict=True)}


def graph(trees, *, for_types):
    """What each module imports, inside functions too. `for_types` counts what only a type checker imports."""

    def imported(node):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                assert not level, "imports are absolute"
                yield from (name if (name := f"{module}.{alias.name}") in trees else module for alias in aliases)
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) if not for_types:
                pass
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from imported(child)

    return {name: set(imported(tree)) for name, tree in trees.items()}


def within(module, parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def chain(imports, start, forbidden):
    """The shortest way from `start` to a module in `forbidden`, or None. A module brings its package with it."""
    ways, seen = deque([[start]]), {start}
    while ways:
        way = ways.popleft()
        if within(way[-1], forbidden):
            return way
        package = {way[-1].rpartition(".")[0]} & imports.keys()
        for module in sorted((imports.get(way[-1], set()) | package) - seen):
            seen.add(module)
            ways.append([*way, module])
    return None
