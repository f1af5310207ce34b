"""Say what happened in a step, from the pictures before it and after it."""

from collections.abc import Iterator, Sequence

from fusedlab.faults.graph import Graph, GraphName, GraphNode, GraphSave, SaveState
from fusedlab.lab.stepping.run import GraphMoment

_MAX_SAVERS = 3  # in one step. A model's forward has more, and they are only counted.
_INVALID = {
    SaveState.OVERWRITTEN: "can no longer read it",
    SaveState.CHANGED: "its check cannot notice this change",
}


def narrate(now: GraphMoment, before: GraphMoment | None) -> str:
    if node := now.graph.node(now.running):
        return _of_node(node, now, before.graph if before else now.graph)
    if now.has_raised:
        return "This statement raises."
    if now.flows is not None:
        return "Backward starts. It runs each node once, from the last to the first."
    graph, old = now.graph, before.graph if before else Graph()
    parts = (_writes, _names, _saves, _invalidated)
    if sentences := [sentence for part in parts for sentence in part(graph, old)]:
        return " ".join(sentences)
    return "No name, storage or node changes." if graph == old else "Nothing is written or saved."


def _writes(graph: Graph, old: Graph) -> Iterator[str]:
    for storage in graph.storages:
        earlier, name = old.storage(storage.number), _storage_name(graph, storage.number)
        if earlier and earlier.version != storage.version:
            yield f"The write takes {name} to version {storage.version}."
        elif earlier and repr(earlier.values) != repr(storage.values):
            yield f"The values of {name} change, and its version stays at {storage.version}."


def _names(graph: Graph, old: Graph) -> Iterator[str]:
    def has_stayed(name: GraphName) -> bool:
        earlier = old.name(name.text)
        return earlier is not None and earlier.storage == name.storage

    fresh, others, owners = [], [], dict[int, str]()
    for name in sorted(graph.names, key=has_stayed, reverse=True):
        owner = owners.setdefault(name.storage, name.text)
        if (earlier := old.name(name.text)) and has_stayed(name):
            if earlier.grad_fn != name.grad_fn:
                node = graph.node(name.grad_fn)
                if node or name.grad_fn is None:
                    others.append(f"`{name.text}.grad_fn` moves to {node.name if node else None}.")
        elif owner != name.text:
            others.append(f"`{name.text}` shares the storage of `{owner}`.")
        elif old.storage(name.storage):
            others.append(f"`{name.text}` points to a storage that was there already.")
        else:
            fresh.append(f"`{name.text}`")
    if fresh:
        yield f"{_and(fresh)} {'gets a new storage' if len(fresh) == 1 else 'get new storages'}."
    yield from others
    if gone := [f"`{name.text}`" for name in old.names if not graph.name(name.text)]:
        yield f"{_and(gone)} {'names' if len(gone) == 1 else 'name'} no tensor now."


def _saves(graph: Graph, old: Graph) -> Iterator[str]:
    new = {
        node: _tensors(node, SaveState.HELD) for node in graph.nodes if not old.node(node.number)
    }
    savers = {node: saves for node, saves in new.items() if saves}
    if len(savers) > _MAX_SAVERS:
        yield f"{len(savers)} of the new nodes in the picture save tensors."
    else:
        yield from (f"{node.name} saves {_listed(graph, saves)}." for node, saves in savers.items())


def _invalidated(graph: Graph, old: Graph) -> Iterator[str]:
    for node in graph.nodes:
        known = earlier.saves if (earlier := old.node(node.number)) else ()
        for state, outcome in _INVALID.items():
            if saves := [saved for saved in _tensors(node, state) if saved not in known]:
                yield f"{node.name} saved {_listed(graph, saves)}, and {outcome}."


def _of_node(node: GraphNode, now: GraphMoment, old: Graph) -> str:
    is_freed = any(saved.state is SaveState.FREED for saved in node.saves)
    if now.has_raised:
        for saved in _tensors(node, SaveState.OVERWRITTEN):
            if box := now.graph.storage(saved.storage):
                return (
                    f"{node.name} needs version {saved.version}, finds {box.version}, and raises."
                )
        return f"{node.name} {'has freed what it saved, and ' * is_freed}raises."
    if node.leaf:
        leaf = f"`{node.leaf}`" if now.graph.name(node.leaf) else "a leaf with no name"
        return f"The gradient has reached {leaf}, and is added into its `.grad`."
    had = _tensors(old.node(node.number) or node, SaveState.HELD, *_INVALID)
    if not had:
        return f"{node.name} needs no saved storage to pass the gradient on."
    changed = ", with changed values" * any(saved.state is SaveState.CHANGED for saved in had)
    return (
        f"{node.name} reads {_listed(old, had)}{changed}, passes the gradient on, "
        f"and {'frees' if is_freed else 'keeps'} what it saved."
    )


def _tensors(node: GraphNode, *states: SaveState) -> list[GraphSave]:
    return [saved for saved in node.saves if saved.state in states and saved.constant is None]


def _listed(graph: Graph, saves: Sequence[GraphSave]) -> str:
    """Each storage once, and those with no name together."""
    versions = {saved.storage: saved.version for saved in saves}
    named = {name.storage for name in graph.names}
    copies = [storage.number for storage in graph.storages if storage.is_copy]
    unnamed = [n for n in versions if n is not None and n not in named and n not in copies]
    parts = [
        f"{_storage_name(graph, number)} at version {version}"
        for number, version in versions.items()
        if number in named or unnamed == [number]
    ]
    parts += ["a copy of the old values"] * any(number in copies for number in versions)
    parts += [f"{len(unnamed)} storages with no name"] * (len(unnamed) > 1)
    parts += ["a tensor that is kept out of sight, as by a checkpoint"] * (None in versions)
    return _and(parts)


def _storage_name(graph: Graph, number: int | None) -> str:
    names = (f"`{name.text}`" for name in graph.names if name.storage == number)
    return next(names, "a storage with no name")


def _and(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
